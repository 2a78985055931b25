"""The residuals of `vjp` and `defremat`, closure conversion, and the stateful generator."""

import gc
import weakref

import jax.experimental.random
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as pnp
from pullback.experimental.random import stateful_rng
from pullback.transforms.vjp_function import NotNeeded, NotSaveable

X, WEIGHTS = np.linspace(0, 1, 6, dtype="f4").reshape(2, 3), np.eye(3, 2, dtype="f4") + 1
COTANGENT = np.ones((2, 2), "f4")


def apply_layer(x, parameters):
    return pnp.sin(x) @ parameters["weights"]


def assert_layer_cotangents(actual):
    assert_allclose(actual[0], np.cos(X) * (COTANGENT @ WEIGHTS.T), rtol=1e-6)
    assert_allclose(actual[1]["weights"], np.sin(X).T @ COTANGENT, rtol=1e-6)


def test_vjp_separates_arguments_from_other_residuals():
    weights = pnp.asarray(WEIGHTS)
    f_vjp = pb.vjp(apply_layer, X, {"weights": weights})[1]
    assert f_vjp.args_res[0] == NotNeeded()
    assert f_vjp.args_res[1]["weights"] is weights
    assert [x.shape for x in f_vjp.opaque_residuals] == [X.shape] * 2
    assert_layer_cotangents(pb.jit(lambda f: f(COTANGENT))(f_vjp))


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit])
def test_unsaveable_argument_must_be_restored(transform):
    run_forward = lambda x, p: pb.vjp(apply_layer, x, p, saveable_args=(True, False))[1]
    f_vjp = transform(run_forward)(X, {"weights": WEIGHTS})
    with pytest.raises(ValueError, match=r"args_res\[1\]\['weights'\]"):
        f_vjp(COTANGENT)
    assert f_vjp.args_res[1] == {"weights": NotSaveable()}
    f_vjp.args_res[1] = {"weights": WEIGHTS.T}
    with pytest.raises(ValueError, match=r"needs f32\[3,2\]"):
        f_vjp(COTANGENT)
    f_vjp.args_res[1] = {"weights": WEIGHTS}
    assert_layer_cotangents(f_vjp(COTANGENT))


def test_unsaveable_argument_is_released():
    weights = pnp.asarray(WEIGHTS)
    storage = weakref.ref(weights.values)
    f_vjp = pb.vjp(apply_layer, X, {"weights": weights}, saveable_args=False)[1]
    del weights
    gc.collect()
    assert storage() is None
    assert f_vjp.opaque_residuals


@pytest.mark.parametrize("flags", [(True,), (1, True), ((True,), True), (True, {"bias": True})])
def test_saveable_args_must_be_a_prefix(flags):
    with pytest.raises(ValueError, match="saveable_args"):
        pb.vjp(apply_layer, X, {"weights": WEIGHTS}, saveable_args=flags)


def test_in_nzs_makes_cotangents_zero():
    f_vjp = pb.vjp(lambda x, y: [x * y, 2 * y], 2.0, 3.0, in_nzs=(True, False))[1]
    assert f_vjp.out_nzs == [True, False]
    assert [ct.item() for ct in f_vjp([1.0, 1.0])] == [3, 0]


def test_with_refs_accumulates_returns_and_discards():
    total = pb.new_ref(1.0)
    f_vjp = pb.vjp(lambda x, y, z: x * y * z, 2.0, 3.0, 5.0)[1]
    actual = f_vjp.with_refs(total, pb.ad.GradValue(), pb.ad.DontWant())(1.0)
    assert actual == (pb.ad.GradRef(), 10, pb.ad.DidntWant())
    assert total[...] == 16
    with pytest.raises(ValueError, match="for a cotangent"):
        f_vjp.with_refs(pb.new_ref(pnp.zeros(2)), None, None)(1.0)


def test_checkpoint_saves_the_first_residuals_of_defremat():
    sine = pb.custom_vjp(pnp.sin)
    sine.defremat(
        lambda x: (pnp.sin(x), pnp.cos(x)),
        lambda cosine, x: (pnp.sin(x), 2 * cosine),
        lambda doubled_cosine, ct: (ct * doubled_cosine,),
    )
    for function in sine, pb.checkpoint(sine):
        assert_allclose(pb.vjp(function, X)[1](np.ones_like(X))[0], 2 * np.cos(X), rtol=1e-6)
    (residual,) = pb.tree.leaves(pb.vjp(pb.checkpoint(sine), X)[1])
    assert_allclose(residual, np.cos(X), rtol=1e-6)


def test_vmap_of_custom_vjp_supports_shared_results():
    function = pb.custom_vjp(lambda x, y: (y, x * y))
    function.defvjp(
        lambda x, y: ((y, x * y), (x, y)),
        lambda saved, cts: (cts[1] * saved[1], cts[0] + cts[1] * saved[0]),
        generic_batching=True,
    )
    compute_loss = lambda y: sum(map(pnp.sum, pb.vmap(function, (0, None))(pnp.arange(3.0), y)))
    assert pb.grad(compute_loss)(2.0) == pb.jit(pb.grad(compute_loss))(2.0) == 6


def test_traced_function_takes_its_captured_arrays_as_an_argument():
    scale = pnp.array([2.0, 3.0])
    jitted = pb.jit(lambda x: {"y": x * scale})
    traced = jitted.trace(pnp.ones(2))
    captured, function = traced.closure_convert()
    assert function([-captured[0]], pnp.ones(2))["y"].tolist() == [-2, -3]
    with pytest.raises(TypeError, match="captures"):
        function([], pnp.ones(2))
    captured, flat = traced.with_consts_as_arg()
    assert flat([2 * captured[0]], pnp.ones(2))[0].tolist() == [4, 6]
    assert traced.in_avals == ((pnp.ones(2).aval,), {})


def draw_samples(generator, module):
    first, second = generator.spawn(2)
    return [
        generator.random(3),
        module.jit(generator.uniform)(np.float32([1, 2]), 5.0),
        module.jit(lambda g: g.normal(1.0, 2.0, (2,)))(first),
        first.integers(10, size=4),
        second.integers(np.int32([-5, 100]), 200),
        module.vmap(lambda g: g.random())(generator.split(3)),
        module.random.key_data(generator.key(2)),
    ]


def test_stateful_generator_matches_jax():
    actual = draw_samples(stateful_rng(42), pb)
    for x, expected in zip(actual, draw_samples(jax.experimental.random.stateful_rng(42), jax)):
        assert_allclose(np.asarray(x), np.asarray(expected), rtol=1e-6, strict=True)


def test_unseeded_generators_differ_and_cannot_be_traced():
    with pytest.raises(AssertionError):
        assert_array_equal(stateful_rng().random(8), stateful_rng().random(8))
    with pytest.raises(TypeError, match="needs a seed"):
        pb.jit(lambda: stateful_rng().random())()
