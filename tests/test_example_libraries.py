"""`stax` and the example optimizers match JAX numerically."""

import jax
import numpy as np
import pytest
from jax.example_libraries import optimizers as jax_optimizers
from jax.example_libraries import stax as jax_stax

import pullback as pb
from pullback.example_libraries import optimizers, stax

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(2, 3)).astype("f4"), "b": RNG.normal(size=2).astype("f4")}
OPTIMIZERS = {
    "sgd": lambda o: o.sgd(o.piecewise_constant([1], [0.1, 0.3])),
    "momentum": lambda o: o.momentum(o.exponential_decay(0.1, 2, 0.5), 0.9),
    "nesterov": lambda o: o.nesterov(o.inverse_time_decay(0.1, 2, 0.5, staircase=True), 0.9),
    "adagrad": lambda o: o.adagrad(o.polynomial_decay(0.5, 2, 0.1, 2.0)),
    "rmsprop": lambda o: o.rmsprop(0.1),
    "rmsprop_momentum": lambda o: o.rmsprop_momentum(o.inverse_time_decay(0.1, 2, 0.5)),
    "adam": lambda o: o.adam(0.1),
    "adamax": lambda o: o.adamax(0.1),
    "sm3": lambda o: o.sm3(0.5),
}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizer_updates_match_jax(make_optimizer):
    def train(library):
        init, update, params = make_optimizer(library)
        state = init(PARAMS)
        for step in range(4):
            grads = library.clip_grads({k: x**3 for k, x in params(state).items()}, 0.2)
            state = update(step, grads, state)
            state = library.pack_optimizer_state(library.unpack_optimizer_state(state))
        return params(state)

    actual, expected = train(optimizers), jax.jit(lambda: train(jax_optimizers))()
    for name in PARAMS:  # Adam's first steps divide by 1 - 0.999, which is inexact in float32.
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def build_network(s):
    return s.serial(
        s.Conv(3, (2, 2), padding="SAME"), s.BatchNorm(), s.Gelu, s.ConvTranspose(2, (2, 2)),
        s.FanOut(3),
        s.parallel(*[pool((2, 2), (2, 2), "SAME") for pool in (s.MaxPool, s.AvgPool, s.SumPool)]),
        s.FanInConcat(), s.Flatten, s.Dropout(0.8), s.FanOut(2),
        s.parallel(s.Identity, s.shape_dependent(lambda shape: s.Dense(shape[-1]))),
        s.FanInSum, s.Dense(4), s.LogSoftmax,
    )  # fmt: skip


def test_stax_initialization_and_output_match_jax():
    images = RNG.normal(size=(2, 4, 4, 1)).astype("f4")

    def compute_outputs(library, key):
        init, apply = build_network(library)
        shape, params = init(key, images.shape)
        assert shape == (2, 4)
        return apply(params, images, rng=key)

    expected = jax.jit(lambda key: compute_outputs(jax_stax, key))(jax.random.key(0))
    np.testing.assert_allclose(compute_outputs(stax, pb.random.key(0)), expected, rtol=1e-4)
    assert build_network(stax)[0](pb.random.key(0), (-1, 4, 4, 1))[0] == (-1, 4)
