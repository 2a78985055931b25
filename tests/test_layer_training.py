"""Freezing, batch statistics, dropout and optimizers give what they give outside any transform."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import layers, optimizers

X = jnp.asarray(np.random.default_rng(0).normal(3, 1, (6, 4)), jnp.float32)


def build_model(*middle):
    model = layers.Sequential([layers.Dense(8), *middle, layers.Dense(1)])
    model(X)
    return model


def compute_loss(model, x=X, **options):
    return (model(x, training=True, **options) ** 2).mean()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float64, jnp.int32])
def test_numpy_float64_scalar_combines_like_a_python_float(dtype):
    x, scale = jnp.ones(3, dtype), np.sqrt(64)
    results = x / scale, scale * x, jnp.where(x > 0, x, scale), pb.jit(jnp.multiply)(x, scale)
    assert {y.dtype for y in results} == {(x * 8.0).dtype}
    assert jnp.sqrt(np.float64(2)).item() == np.sqrt(2)
    assert (x * np.full(3, 8.0)).dtype == jnp.float64


@pytest.mark.parametrize("select", [lambda layer: layer, lambda layer: layer.kernel])
def test_freezing_after_a_jitted_step_takes_effect(select):
    model, optimizer = build_model(), optimizers.SGD(0.01)

    @pb.jit
    def run_step():
        with pb.GradientTape() as tape:
            loss = compute_loss(model)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model)

    for trainable in True, False, True:
        select(model.layers[0]).trainable = trainable
        before = model.layers[0].kernel.numpy()
        run_step()
        assert np.array_equal(before, model.layers[0].kernel.numpy()) != trainable


@pytest.mark.parametrize(
    "transform",
    [pb.grad, pb.jacfwd, lambda f: pb.jit(pb.value_and_grad(f)), lambda f: pb.grad(pb.jit(f))],
)
def test_derivative_keeps_batch_statistics(transform):
    model = build_model(layers.BatchNormalization(momentum=0.5))
    expected = copy.deepcopy(model)
    compute_loss(expected)
    transform(compute_loss)(model)
    assert model.layers[1].moving_mean.numpy().any()
    for actual_weight, expected_weight in zip(model.get_weights(), expected.get_weights()):
        assert_allclose(actual_weight, expected_weight, rtol=1e-5)


def test_statistics_that_cannot_be_kept_raise():
    normalization = layers.BatchNormalization()
    with pytest.raises(ValueError, match="GroupNormalization"):
        pb.per_example_grad(compute_loss)(build_model(normalization), X[:, None])
    with pytest.raises(ValueError, match="in two ways"):
        pb.grad(compute_loss)(build_model(normalization, normalization))


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit])
def test_each_example_has_its_own_dropout_mask(transform):
    dropout = layers.Dropout(0.5)
    apply = transform(lambda x: dropout(x, training=True))
    apply(jnp.ones(64))
    masks = np.asarray(pb.vmap(pb.vmap(apply))(jnp.ones((3, 2, 64)))).reshape(6, 64)
    assert len(np.unique(masks, axis=0)) == 6
    jacobian = np.asarray(pb.jacfwd(apply)(jnp.ones(64)))  # All directions share one mask.
    assert_array_equal(jacobian, np.diag(jacobian.diagonal()))


def test_key_reaches_the_dropout_layers_of_a_model():
    model, keys = build_model(layers.Dropout(0.5)), pb.random.split(pb.random.key(0), len(X))
    loss = lambda model, x, key: compute_loss(model, x, key=key)
    gradients = pb.per_example_grad(loss)(model, X, keys).layers[0].kernel.value
    expected = [pb.grad(loss)(model, *pair).layers[0].kernel.value for pair in zip(X, keys)]
    assert_allclose(gradients, np.stack(expected), rtol=1e-5, atol=1e-6)
    twice = layers.Sequential([layers.Dropout(0.5), layers.Dropout(0.5)])
    assert 0.2 < (twice(jnp.ones(4000), training=True, key=keys[0]) > 0).mean() < 0.3


def test_frozen_layers_have_zero_per_example_gradients():
    model = build_model()
    model.layers[0].trainable = False
    first, last = pb.per_example_grad(lambda x, m: compute_loss(m, x), argnums=1)(X, model).layers
    assert first.kernel.shape == (6, 4, 8) and not any(map(np.any, first.get_weights()))
    assert last.kernel.numpy().all()


def test_optimizer_applies_the_gradient_of_a_model():
    tied = layers.Dense(8)
    model = build_model(tied, layers.GroupNormalization(2), tied)
    model.layers[0].trainable = False
    expected = copy.deepcopy(model)
    with pb.GradientTape() as tape:
        loss = compute_loss(expected)
    variables = expected.trainable_variables
    optimizers.SGD(0.1, weight_decay=0.1).apply(tape.gradient(loss, variables), variables)
    optimizers.SGD(0.1, weight_decay=0.1).apply(pb.grad(compute_loss)(model), model)
    for actual_weight, expected_weight in zip(model.get_weights(), expected.get_weights()):
        assert_allclose(actual_weight, expected_weight, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("groups", "axis"), [(2, -1), (-1, -1), (3, 1)])
def test_group_normalization_matches_its_formula(groups, axis):
    x = np.random.default_rng(1).normal(size=(2, 6, 5, 4)).astype(np.float32)
    channels_first = np.moveaxis(x, axis, 1)
    grouped = channels_first.reshape(2, x.shape[axis] if groups == -1 else groups, -1)
    expected = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(
        grouped.var(2, keepdims=True) + 1e-3
    )
    actual = np.moveaxis(np.asarray(layers.GroupNormalization(groups, axis)(x)), axis, 1)
    assert_allclose(actual.reshape(grouped.shape), expected, atol=1e-5)
    with pytest.raises(ValueError, match="4 channels into 3 groups"):
        layers.GroupNormalization(3)(x)


def test_load_takes_a_subset_and_casts_when_asked(tmp_path):
    pb.save(path := tmp_path / "weights", {"a": jnp.array([1.5, 7e4]), "b": jnp.arange(3)})
    like = {"a": jnp.zeros(2, jnp.bfloat16)}
    with pytest.raises(ValueError, match="subset=True"):
        pb.load(path, like, cast=True)
    with pytest.raises(ValueError, match="cast=True"):
        pb.load(path, like, subset=True)
    loaded = pb.load(path, like, subset=True, cast=True)["a"]
    assert_array_equal(loaded, jnp.array([1.5, 7e4], jnp.bfloat16), strict=True)
    for dtype in jnp.float16, jnp.int32:
        with pytest.raises(ValueError, match="cannot hold"):
            pb.load(path, {"a": jnp.zeros(2, dtype)}, subset=True, cast=True)


def test_other_keras_names_point_to_keras():
    for get_name in lambda: layers.LSTM, lambda: pb.losses:
        with pytest.raises(AttributeError, match="KERAS_BACKEND=jax"):
            get_name()
    with pytest.raises(ImportError, match="KERAS_BACKEND=jax"):
        from pullback.layers import MultiHeadAttention  # noqa: F401
