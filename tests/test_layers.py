"""Layers and optimizers: numerics, variables, and training under each transform."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from table.case import floats
from table.cases.nn_convolution import conv, conv_transpose

import pullback as pb
import pullback.numpy as jnp
from pullback import layers, nn, optimizers

EAGER_AND_JIT = pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])
to_channels_first, to_channels_last = (
    lambda x: np.moveaxis(x, -1, 1),
    lambda x: np.moveaxis(x, 1, -1),
)
to_oi_layout = lambda kernel: np.moveaxis(kernel, (-1, -2), (0, 1))
to_depthwise_layout = lambda kernel: to_oi_layout(kernel.reshape(*kernel.shape[:-2], 1, -1))
pad_spatial = lambda x, *pairs: np.pad(x, [(0, 0), (0, 0), *pairs])

# (layer class, args, options, input shape, weight shapes, channels-first oracle)
CONVOLUTIONS = [
    (layers.Conv1D, (6, 3), {"groups": 2, "dilation_rate": 2, "padding": "causal"}, (2, 7, 4),
     [(3, 2, 6), (6,)], lambda x, k,
     b: conv(pad_spatial(x, (4, 0)), to_oi_layout(k), b, 1, 0, 2, 2)),
    (layers.Conv2D, (2, (3, 2), 2, "same"), {}, (1, 4, 5, 3), [(3, 2, 3, 2), (2,)],
     lambda x, k, b: conv(pad_spatial(x, (0, 1), (0, 1)), to_oi_layout(k), b, 2)),
    (layers.Conv3D, (2, 2), {"use_bias": False, "activation": "relu"}, (1, 3, 2, 3, 2),
     [(2, 2, 2, 2, 2)], lambda x, k: conv(x, to_oi_layout(k)).clip(0)),
    (layers.Conv1DTranspose, (2, 3, 2), {}, (2, 4, 3), [(3, 2, 3), (2,)],
     lambda x, k, b: conv_transpose(x, to_oi_layout(k), b, 2)),
    (layers.Conv2DTranspose, (2, 3, 2, "same"), {}, (1, 3, 2, 1), [(3, 3, 2, 1), (2,)],
     lambda x, k, b: conv_transpose(x, to_oi_layout(k), b, 2)[..., :-1, :-1]),
    (layers.Conv1DTranspose, (2, 3, 2, "same", 0), {}, (2, 4, 3), [(3, 2, 3), (2,)],
     lambda x, k, b: conv_transpose(x, to_oi_layout(k), b, 2, 1)),
    (layers.Conv3DTranspose, (1, 2, 2), {"output_padding": 1}, (1, 2, 1, 2, 2),
     [(2, 2, 2, 1, 2), (1,)], lambda x, k, b: conv_transpose(x, to_oi_layout(k), b, 2, 0, 1)),
    (layers.DepthwiseConv2D, (2,), {"depth_multiplier": 2}, (1, 3, 4, 3), [(2, 2, 3, 2), (6,)],
     lambda x, k, b: conv(x, to_depthwise_layout(k), b, groups=3)),
    (layers.SeparableConv1D, (5, 3, 2), {"depth_multiplier": 2}, (2, 7, 3),
     [(3, 3, 2), (1, 6, 5), (5,)],
     lambda x, d, p,
     b: conv(conv(x, to_depthwise_layout(d), stride=2, groups=3), to_oi_layout(p), b)),
    (layers.MaxPooling2D, (2, None, "same"), {}, (1, 3, 4, 2), [],
     lambda x: nn.max_pool(x, 2, ceil_mode=True)),
    (layers.AveragePooling1D, (3, 1, "same"), {}, (2, 5, 2), [],
     lambda x: nn.avg_pool(x, 3, 1, 1, count_include_pad=False)),
    (layers.GlobalAveragePooling2D, (), {}, (2, 3, 4, 5), [], lambda x: x.mean((2, 3))),
    (layers.GlobalMaxPooling1D, (), {"keepdims": True}, (2, 3, 4), [],
     lambda x: x.max(2, keepdims=True)),
    (layers.Flatten, (), {}, (2, 3, 4), [], lambda x: to_channels_last(x).reshape(2, 12)),
]  # fmt: skip


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=lambda case: case[0].__name__)
def test_spatial_layers_in_both_data_formats(case):
    layer_class, args, options, shape, shapes, oracle = case
    x, weights = floats(*shape), [floats(*shape) for shape in shapes]
    reference = np.asarray(oracle(to_channels_first(x), *weights))
    for data_format, inputs, expected in (
        ("channels_last", x, to_channels_last(reference)),
        ("channels_first", to_channels_first(x), reference),
    ):
        layer = layer_class(*args, data_format=data_format, **options)
        layer.build((None, *inputs.shape[1:]))
        layer.set_weights(weights)
        assert_allclose(layer(inputs), expected, 1e-5, 1e-5)


def test_grouped_convolution_gradient():
    layer, x = layers.Conv1D(32, 3, groups=4, padding="same"), floats(4, 10, 128)
    with pb.GradientTape() as tape:
        kernel, bias = tape.gradient(layer(x), layer.trainable_variables)
    assert_array_equal(bias, np.full(32, 40))
    assert_allclose(kernel[1], np.repeat(x.sum((0, 1)).reshape(4, 32).T, 8, 1), atol=1e-4)


def test_dense_and_embedding():
    dense, x = layers.Dense(200, "tanh", kernel_regularizer="l2"), floats(2, 3, 100, dtype=float)
    y, (kernel, bias) = dense(x), dense.get_weights()
    assert y.dtype == np.float32 and not bias.any()
    assert 0.99 < abs(kernel).max() / np.sqrt(6 / 300) <= 1
    assert_allclose(y, np.tanh(x @ kernel), atol=1e-5)
    assert_allclose(dense.losses, [0.01 * (kernel**2).sum()], 1e-5)
    table = layers.Embedding(300, 2, name="words")
    assert_array_equal(table(np.uint8([[4, 255]])), table.get_weights()[0][[[4, 255]]])
    for index in -1, 300:
        with pytest.raises(IndexError, match=f"`words` has input_dim=300.* index {index}"):
            pb.jit(table)(jnp.array([0, index]))


@EAGER_AND_JIT
def test_normalization(transform):
    x, layer = floats(6, 3, 4), layers.BatchNormalization(1, momentum=0.75)
    standardize = lambda mean, variance: (x - mean) / np.sqrt(variance + 1e-3)
    moments = lambda axes: (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
    mean, variance = moments((0, 2))
    train = transform(lambda: layers.Sequential([layer])(x, training=True))
    assert_allclose(train(), standardize(mean, variance), atol=1e-5)
    assert_allclose(transform(layer)(x), standardize(mean / 4, 0.75 + variance / 4), atol=1e-5)
    assert [len(layer.trainable_variables), len(layer.non_trainable_variables)] == [2, 2]
    frozen = layers.Sequential([layer], trainable=False)
    assert_array_equal(frozen(x, training=True), layer(x))
    assert frozen.trainable_variables == []
    layer_norm = transform(layers.LayerNormalization((1, 2)))
    assert_allclose(layer_norm(x), standardize(*moments((1, 2))), atol=1e-5)


@EAGER_AND_JIT
def test_dropout_resamples_mask_when_passed_as_argument(transform):
    layer, x = layers.Dropout(0.25, seed=1), jnp.ones((40, 50))
    assert_array_equal(layer(x), x)
    masks = transform(pb.grad(lambda x, layer: layer(x, training=True).sum()))
    a, b = np.asarray(masks(x, layer)), np.asarray(masks(x, layer))
    assert_allclose(np.unique(a), [0, 4 / 3])
    assert abs((a == 0).mean() - 0.25) < 0.04 and (a != b).any()
    rows = layers.Dropout(0.5, noise_shape=(None, 1))(x, training=True, key=pb.random.key(0))
    assert (rows == rows[:, :1]).all() and rows.std() > 0


class Residual(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = {"norm": layers.BatchNormalization(), "squash": jnp.tanh}

    def build(self, input_shape):
        self.dense = layers.Dense(input_shape[-1])
        self.gain = self.add_weight(input_shape[-1:], name="gain")

    def call(self, x):
        return x + self.gain * self.parts["squash"](self.parts["norm"](self.dense(x)))


def make_model():
    layers.set_random_seed(3)
    return layers.Sequential(
        [layers.Dense(4), Residual(), layers.Activation("gelu"), layers.Dense(1)]
    )


def train(model, optimizer, x):
    with pb.GradientTape() as tape:
        loss = ((model(x, training=True) - x[:, :1]) ** 2).mean()
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def test_jitted_training_matches_eager():
    x, runs = floats(8, 3), []
    for mode in "eager", "closure", "arguments", "model as an argument":
        model, optimizer = make_model(), optimizers.SGD(0.05, momentum=0.5)
        if "argument" in mode:
            model(x)
        if mode == "arguments":
            optimizer.build(model.trainable_variables)
        step, args = {
            "eager": (train, (model, optimizer, x)),
            "closure": (pb.jit(lambda x, m=model, o=optimizer: train(m, o, x)), (x,)),
            "arguments": (pb.jit(train), (model, optimizer, x)),
        }.get(mode, (pb.jit(lambda m, x, o=optimizer: train(m, o, x)), (model, x)))
        losses = [step(*args) for _ in range(4)]
        optimizer.learning_rate = 0.01
        losses += [step(*args) for _ in range(2)]
        assert losses[-1] < losses[0] and optimizer.iterations == 6
        runs.append(np.concatenate([losses, *[w.ravel() for w in model.get_weights()]]))
    for run in runs[1:]:
        assert_allclose(run, runs[0], atol=1e-5)


def test_model_is_pytree():
    model, x = make_model(), floats(8, 3)
    with pb.GradientTape() as tape:
        tape_gradients = tape.gradient(model(x), model.trainable_variables)
    gradients = pb.grad(lambda m: m(x).sum())(model)
    for actual, expected in zip(gradients.trainable_variables, tape_gradients, strict=True):
        assert_allclose(actual, expected, 1e-5)
    assert "  layers[3]=Dense(" in repr(gradients) and "bias=float32[1] (norm 8)" in repr(gradients)
    assert ".layers[1].parts['norm'].gamma" in repr(pb.view(model))

    other = make_model()
    other.build((None, 3))
    assert not any(x.any() for x in pb.tree.leaves(pb.tree.map(jnp.subtract, model, other)))
    for clone in copy.deepcopy(model), pb.jit(lambda m: m)(model):
        assert_array_equal(clone(x), model(x))
    dense = model.layers[0]
    assert_array_equal(pickle.loads(pickle.dumps(dense))(x), dense(x))


def test_batch_norm_statistics_are_returned_as_aux():
    layer, x = layers.BatchNormalization(momentum=0.0), floats(8, 3)
    layer(x)
    _, updated_layer = pb.grad(lambda m: (m(x, training=True).sum(), m), has_aux=True)(layer)
    assert_allclose(updated_layer.moving_mean, x.mean(0), atol=1e-6)
    assert_array_equal(layer.moving_mean, updated_layer.moving_mean)


def build_layer(layer, *shape):
    layer.build(shape)
    return layer


class LayerWithoutSuperInit(layers.Layer):
    def __init__(self):
        pass


ones = np.ones
ERROR_CASES = [
    (lambda: layers.Conv1D(32, 3, groups=4, name="mixer")(ones((4, 9, 130))),
     "`mixer`.*groups=4.*130"),
    (lambda: layers.Conv1D(30, 3, groups=4), "groups=4.*30 filters"),
    (lambda: layers.Conv2D(1, 3, name="c")(ones((8, 8, 3))), r"`c`.*height, width.*x\[None\]"),
    (lambda: layers.Conv2D(1, 5, name="c")(ones((1, 4, 8, 3))), r"`c`.*\[5,5\].*\[4,8\]"),
    (lambda: layers.Conv2D(1, (3, 3, 3)), "kernel_size=.*2 spatial axes"),
    (lambda: layers.Conv2D(1, 3, padding="causal"), "'valid' or 'same'"),
    (lambda: build_layer(layers.Dense(2, name="d"), 1, 3)(ones((1, 4))),
    "`d` was built for 3.*got 4"),
    (lambda: layers.Dense(2)([[1.0]]), r"jnp\.array"),
    (lambda: layers.Dense(0), "positive integer `units`"),
    (lambda: layers.Dense(2, "rleu"), "'rleu'.*relu"),
    (lambda: layers.Dropout(1.0), "rate"),
    (lambda: layers.Reshape((-1, 4))(ones((2, 6))), "cannot reshape"),
    (lambda: layers.Sequential([layers.Flatten]), "instances"),
    (lambda: LayerWithoutSuperInit()(ones(2)), r"super\(\).__init__"),
    (lambda: pb.grad(lambda m: m(ones(2)).sum())(layers.Dense(1)), "only a copy.*Call it once"),
    (lambda: pb.jit(train)(build_layer(layers.Dense(1), 2), optimizers.Adam(), ones((1, 2))),
    "build"),
    (lambda: optimizers.SGD().apply([None], [pb.Variable(1.0)]), "no gradients"),
    (lambda: optimizers.SGD().apply([ones(1)], [pb.Variable(ones(2))]), "same order"),
    (lambda: optimizers.SGD().apply([1.0], [jnp.ones(())]), "Optax"),
    (lambda: nn.conv(ones((1, 8, 8, 3)), ones((4, 3, 2, 2))), "8 channels.*expects 3.*moveaxis"),
    (lambda: nn.conv(ones((1, 1, 8)), ones((1, 1, 2)), None, 2, "same"), "stride=1"),
    (lambda: nn.conv(ones((1, 1, 8)), ones((2, 1, 2)), ones(1)), r"bias of shape \[2\]"),
    (lambda: nn.conv_transpose(ones((1, 3)), ones((1, 1, 2)), output_padding=1), "less than"),
    (lambda: nn.max_pool(ones((1, 1, 8)), 2, padding=2), "at most half"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("invalid_call", "pattern"), ERROR_CASES, ids=[pattern for _, pattern in ERROR_CASES]
)
def test_invalid_usage_raises_with_source_line(invalid_call, pattern):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"(?s){pattern}") as exc_info:
        invalid_call()
    assert "test_layers.py:" in str(exc_info.value)


def apply_updates(optimizer, gradients, **options):
    v = pb.Variable(np.ones(2), **options)
    for gradient in gradients:
        optimizer.apply_gradients([(np.asarray(gradient, float), v)])
    return v.numpy()


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_matches_reference_formula(amsgrad):
    gradients = floats(5, 2, dtype=float) / np.arange(1, 6)[:, None] ** 2
    w, m, v, v_max = 1, 0, 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.5 * v + 0.5 * g * g
        v_max = np.maximum(v_max, v) if amsgrad else v
        w = w * (1 - 0.125 * 0.25) - 0.125 * (1 - 0.5**t) ** 0.5 / (1 - 0.9**t) * m / (
            v_max**0.5 + 1e-7
        )
    adam = optimizers.Adam(0.125, beta_2=0.5, amsgrad=amsgrad, weight_decay=0.25)
    assert_allclose(apply_updates(adam, gradients), w, 1e-12)


def test_sgd_and_common_optimizer_options():
    SGD, g = optimizers.SGD, [[3, -4]]
    assert_allclose(apply_updates(SGD(1, 0.5), g * 2), [1 - 7.5, 1 + 10])
    assert_allclose(apply_updates(SGD(1, 0.5, nesterov=True), g * 2), [1 - 9.75, 1 + 13])
    assert_allclose(apply_updates(SGD(lambda step: 1 / (step + 1)), g * 2), [1 - 4.5, 1 + 6])
    assert_allclose(apply_updates(SGD(1, clipvalue=1), g), [0, 2])
    assert_allclose(apply_updates(SGD(1, clipnorm=1), g), [0.4, 1.8], 1e-6)
    assert_allclose(apply_updates(SGD(1), g, constraint=nn.relu), [0, 5])
    a, b, c = pb.Variable(0.0), pb.Variable(0.0), pb.Variable(7.0)
    SGD(1, global_clipnorm=1).apply([3.0, None, 4.0], [a, c, b])
    assert_allclose([a.numpy(), b.numpy(), c.numpy()], [-0.6, -0.8, 7], 1e-6)
