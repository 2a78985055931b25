"""User-defined primitives and batching rules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap
from pullback.custom_batching import custom_vmap, sequential_vmap
from pullback.extend import ad, batching, lowering
from pullback.extend.core import Primitive, mapped_aval, unmapped_aval
from pullback.test_util import check_grads

XS = np.float32([1.0, -2.0, 3.0])


def make_product_primitive(has_lowering):
    p = Primitive("product")
    p.def_impl(lambda a, b, scale: np.asarray(a) * np.asarray(b) * np.float32(scale["by"]))
    p.def_abstract_eval(lambda a, b, scale: a.strip_weak_type())
    ad.defjvp(p, lambda da, a, b, **k: p.bind(da, b, **k), lambda db, a, b, **k: p.bind(a, db, **k))
    ad.primitive_transposes[p] = lambda ct, a, b, **k: (
        (p.bind(ct, b, **k), None) if ad.is_undefined_primal(a) else (None, p.bind(a, ct, **k))
    )
    batching.defvectorized(p)
    if has_lowering:
        formula = lambda a, b, scale: a * b * scale["by"]
        lowering.register_lowering(p, lowering.lower_fun(formula, multiple_results=False))
    return lambda a, b, by=2.0: p.bind(a, b, scale={"by": by})


@pytest.mark.parametrize("has_lowering", [False, True])
def test_custom_primitive_supports_all_transforms(has_lowering):
    multiply = make_product_primitive(has_lowering)
    square = lambda x: multiply(x, x)
    assert_allclose(square(XS), 2 * XS**2)
    assert_allclose(jit(vmap(grad(square)))(XS), 4 * XS)
    assert_allclose(grad(lambda x: lax.map(square, x).sum())(XS), 4 * XS)
    assert grad(grad(jit(square)))(1.0) == 4
    assert [jit(lambda x, by=by: multiply(x, x, by))(1.0) for by in (2.0, 3.0)] == [2, 3]


def test_multiple_results_and_symbolic_zeros():
    swap, seen = Primitive("swap"), []
    swap.multiple_results = True
    swap.def_impl(lambda a, b: (b, a))
    swap.def_abstract_eval(lambda a, b: (b, a))

    def transpose(cts, a, b):
        seen.extend(map(type, [cts[0], a]))
        return cts[::-1]

    ad.deflinear2(swap, transpose)
    batching.axis_primitive_batchers[swap] = lambda n, name, _, xs, dims: (xs[::-1], dims[::-1])
    assert grad(lambda x: 3 * swap.bind(x, 2.0)[1])(1.0) == 3
    assert seen == [ad.Zero, ad.UndefinedPrimal]
    assert vmap(jit(swap.bind), (0, None), [None, 0])(XS, 5.0)[0] == 5
    assert pb.tree.leaves(ad.Zero.from_primal_value(XS)) == []


def test_missing_and_invalid_rules_are_reported():
    p = Primitive("bare")
    with pytest.raises(NotImplementedError, match=r"'bare'(.|\n)*def_impl"):
        p.bind(1.0)
    p.def_impl(lambda x: x)
    assert grad(lambda x: x * p.bind(2.0))(1.0) == 2
    for transform, pattern in (jit, "def_abstract_eval"), (vmap, "batchers"), (pb.jacfwd, "jvps"):
        with pytest.raises(NotImplementedError, match=pattern):
            transform(p.bind)(XS)
    p.def_abstract_eval(lambda x: mapped_aval(3, 0, unmapped_aval(2, 1, x)))
    with pytest.raises(TypeError, match=r"disagrees(.|\n)*f32\[3\](.|\n)*f32\[2\]"):
        jit(p.bind)(XS)


def test_custom_vmap_rule_survives_jit_and_jvp():
    f = custom_vmap(lambda x, y: x * y)

    @f.def_vmap
    def rule(axis_size, in_batched, x, y):
        assert axis_size == 3 and in_batched[0]
        return 10 * x * y, True

    derivative = lambda x, y: pb.jvp(lambda x: f(x, y), (x,), (1.0,))[1]
    assert (f(2.0, 3.0), grad(jit(f))(2.0, 3.0)) == (6, 3)
    assert_allclose(vmap(jit(f), (0, None))(XS, 2.0), 20 * XS)
    assert_allclose(vmap(derivative, (0, None))(XS, 2.0), 20)
    f.def_vmap(lambda axis_size, in_batched, x, y: (x, False))
    with pytest.raises(ValueError, match="disagrees"):
        vmap(f)(XS, XS)


def test_sequential_vmap_loops():
    @sequential_vmap
    def f(x, scale):
        return {"y": pb.pure_callback(np.sin, x, x) * scale}

    grid = np.stack([XS, XS + 1])
    assert_allclose(vmap(vmap(f, (0, None)))(grid, XS[:2])["y"], np.sin(grid) * XS[:2, None])
    guarded = vmap(lambda x: lax.cond(x > 0, lambda: f(x, 1.0)["y"], lambda: x))
    assert_array_equal(guarded(XS), np.where(XS > 0, np.sin(XS), XS))


def test_check_grads_tolerates_finite_difference_rounding():
    check_grads(lambda x: jnp.tanh(x).sum() + 100, (XS,), 2)
    with pytest.raises(AssertionError, match="JVP tangent"):
        check_grads(lambda x: lax.stop_gradient(x) * x, (XS,), 1)


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_check_grads_detects_wrong_second_derivative(mode):
    f = pb.custom_jvp(jnp.sin)
    f.defjvp(lambda xs, dxs: (f(*xs), lax.stop_gradient(jnp.cos(xs[0])) * dxs[0]))
    x = XS.astype(np.float64)
    check_grads(lambda p, n: (jnp.sin(p["x"] * 1j) * n, n), ({"x": x}, 2), 2, [mode])
    check_grads(f, (x,), 1, [mode])
    with pytest.raises(AssertionError, match=r"(JVP of JVP|VJP of VJP)"):
        check_grads(f, (x,), 2, [mode])


def test_custom_primitive_skips_inactive_batch_elements():
    def impl(x):
        assert (np.asarray(x) > 0).all()
        return np.log(x)

    p = Primitive("strict_log")
    p.def_impl(impl)
    p.def_abstract_eval(lambda x: x)
    ad.defjvp(p, lambda dx, x: dx / x)
    batching.defvectorized(p)
    f = lambda x: lax.cond(x > 0, p.bind, lambda x: 2 * x, x)
    for xs in XS, -abs(XS):
        values, derivatives = np.where(xs > 0, np.log(abs(xs)), 2 * xs), np.where(xs > 0, 1 / xs, 2)
        assert_allclose(vmap(f)(xs), values)
        assert_allclose(jit(vmap(grad(f)))(xs), derivatives)
        assert_allclose(grad(lambda xs: vmap(f)(xs).sum())(xs), derivatives)
        assert_allclose(vmap(vmap(f))(np.stack([xs, -abs(xs)]))[0], values)


def test_grad_inside_vmap_differentiates_custom_vmap_rule():
    f = custom_vmap(lambda x: 2 * x)
    f.def_vmap(lambda size, mapped, x: (3 * x, True))
    assert_array_equal(vmap(grad(f))(XS), [3, 3, 3])
    assert_array_equal(grad(lambda x: vmap(f)(x).sum())(XS), [3, 3, 3])
