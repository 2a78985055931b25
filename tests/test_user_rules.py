"""Every transform and backend applies the rules that a user registers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.custom_batching import custom_vmap, sequential_vmap
from pullback.extend import batching, core, lowering

X = np.array([1.0, 2.0, 3.0], np.float32)


@custom_vmap
def scale_square(w, x):
    return w * x**2


@scale_square.def_vmap
def scale_cube(axis_size, in_batched, w, x):
    """It differs from the function, so that a result shows which of them ran."""
    return w * x**3, True


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit])
def test_vmap_of_grad_applies_custom_vmap_rule(wrap):
    function = pb.value_and_grad(wrap(scale_square), (0, 1))
    value, (dw, dx) = wrap(pb.vmap(function, (None, 0)))(2.0, X)
    assert_allclose([value, dw, dx], [2 * X**3, X**3, 6 * X**2])
    assert_allclose(pb.vmap(pb.grad(pb.grad(scale_square, 1), 1), (None, 0))(2.0, X), 12 * X)


def test_unmapped_derivatives_apply_function():
    assert_allclose(pb.grad(scale_square, (0, 1))(2.0, 3.0), [9, 12])
    assert_allclose(pb.jacrev(scale_square, 1)(2.0, X), np.diag(4 * X))


def test_vmap_of_grad_runs_effect_once_per_example():
    calls = []

    @sequential_vmap
    def compute_sine(x):
        pb.debug.callback(lambda value: calls.append(float(value)), x)
        return jnp.sin(x)

    assert_allclose(pb.vmap(pb.grad(compute_sine))(X), np.cos(X), 1e-5)
    assert calls == X.tolist()


def test_lowering_does_not_receive_inactive_batch_elements():
    def compute_root(x):
        assert (np.asarray(x) >= 0).all()
        return np.sqrt(x)

    root = core.Primitive("root")
    root.def_abstract_eval(lambda x: x)
    batching.defvectorized(root)
    formula = lambda x: pb.pure_callback(compute_root, pb.ShapeDtypeStruct(x.shape, x.dtype), x)
    lowering.register_lowering(root, lowering.lower_fun(formula, multiple_results=False))
    function = pb.jit(pb.vmap(lambda x: lax.cond(x >= 0, root.bind, jnp.negative, x)))
    assert_allclose(function(jnp.array([4.0, -3.0, 9.0])), [2, 3, 3])


def test_masked_primitive_keeps_an_unbatched_result_unbatched():
    batch_maximum = core.Primitive("batch_maximum")
    batch_maximum.def_abstract_eval(lambda x: x)
    batching.primitive_batchers[batch_maximum] = lambda xs, dims: (xs[0].max(dims[0]), None)
    lowering.register_lowering(batch_maximum, lowering.lower_fun(lambda x: x, False))
    unbatched_identity = core.Primitive("unbatched_identity")  # Batching it would raise.
    unbatched_identity.def_abstract_eval(lambda x: x)
    lowering.register_lowering(unbatched_identity, lowering.lower_fun(lambda x: x, False))
    branch = lambda x: x + unbatched_identity.bind(batch_maximum.bind(x))
    function = pb.jit(pb.vmap(lambda x: lax.cond(x < 5, branch, jnp.negative, x)))
    assert_allclose(function(jnp.array([4.0, 1.0, 9.0])), [8, 5, -9])
