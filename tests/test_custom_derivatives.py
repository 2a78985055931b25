"""Custom derivative rules apply in every calling context and under every transform."""

import copy
import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import custom_jvp, custom_vjp, grad, jit, lax, vmap
from pullback.backends.cpu.device import Cpu
from pullback.custom_derivatives import SymbolicZero, zero_from_primal

XS = np.float32([0.3, 1.2, 2.6])

# `round` with the identity's derivative. Its true derivative is 0, which exposes a dropped rule.
round_with_jvp = custom_jvp(lambda x: jnp.round(x))
round_with_jvp.defjvp(lambda xs, dxs: (round_with_jvp(*xs), dxs[0]))
round_with_vjp = custom_vjp(lambda x: jnp.round(x))
round_with_vjp.defvjp(lambda x: (round_with_vjp(x), None), lambda _, ct: (ct,))


def wrap_in_batched_cond(f):
    branch = lambda x, predicate: lax.cond(predicate, f, jnp.zeros_like, x)
    return lambda x: vmap(branch)(jnp.stack([x, x]), jnp.array([True, False])).sum()


CONTEXTS = {
    "plain": lambda f: f,
    "jit": jit,
    "vmap": lambda f: lambda x: vmap(f)(x[None])[0],
    "vmap of jit": lambda f: lambda x: vmap(jit(f))(x[None])[0],
    "checkpoint": pb.checkpoint,
    "carried": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "invariant": lambda f: lambda x: lax.scan(lambda c, _: (c + f(x), None), 0.0, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.zeros_like, x),
    "mapped cond": wrap_in_batched_cond,
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("round_fn", [round_with_jvp, round_with_vjp])
def test_custom_rule_applies_to_higher_order_derivatives(round_fn, context):
    cube = CONTEXTS[context](lambda x: round_fn(x) ** 3)
    x = jnp.float32(2.2)
    results = cube(x), grad(cube)(x), grad(grad(cube))(x), grad(grad(grad(cube)))(x)
    assert_allclose(results, [8, 12, 12, 6])
    assert_allclose(jit(vmap(grad(cube)))(XS), [0, 3, 27])
    if round_fn is round_with_jvp:
        assert pb.hessian(cube)(x) == 12


@pytest.mark.parametrize("round_fn", [round_with_jvp, round_with_vjp])
def test_custom_rule_applies_in_while_loop(round_fn):
    step = lambda s: (s[0] + 1, round_fn(s[1]) ** 2)
    assert grad(lambda x: lax.while_loop(lambda s: s[0] < 2, step, (0, x))[1])(2.2) == 32


def test_eager_calls_allow_python_branches_without_compiling(monkeypatch):
    monkeypatch.setattr(Cpu, "compile_primitive", None)
    f = custom_jvp(lambda x: x if x > 0 else -x)
    f.defjvp(lambda xs, dxs: (f(*xs), dxs[0] * xs[0] * (2 if xs[0] > 0 else 3)))
    g = custom_vjp(lambda x: x if x > 0 else -x)
    g.defvjp(lambda x: (g(x), x), lambda x, ct: (ct * 5 if ct * x > 0 else ct * 7,))
    assert (f(-2.0), grad(f)(1.0), grad(f)(-1.0), grad(grad(f))(-1.0)) == (2, 2, -3, 3)
    assert (grad(g)(1.0), grad(g)(-1.0)) == (5, 7)
    assert_array_equal(grad(lambda x: vmap(round_with_jvp)(x).sum())(XS), 1)


def test_custom_rule_runs_only_under_differentiation():
    f = custom_jvp(lambda x: x * 2)
    assert_allclose(jit(vmap(f))(XS), XS * 2)
    assert grad(lambda x: x * f(3.0))(1.0) == 6
    with pytest.raises(AttributeError, match="defjvp"):
        grad(f)(1.0)


def test_identical_bodies_keep_distinct_rules():
    def make_scaled_identity(derivative):
        f = custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, ct: (ct * derivative,))
        return f

    apply = jit(lambda vjp_fn: vjp_fn(1.0)[0])
    assert [grad(jit(make_scaled_identity(s)))(1.0) for s in (2.0, 3.0)] == [2, 3]
    assert [apply(pb.vjp(make_scaled_identity(s), 1.0)[1]) for s in (2.0, 3.0)] == [2, 3]


def scale_with_jvp_closure(scale, x):
    f = custom_jvp(lambda x: scale * x)
    f.defjvp(lambda xs, dxs: (f(*xs), 10 * scale * dxs[0]))
    return f(x)


def scale_with_vjp_closure(scale, x):
    f = custom_vjp(lambda x: scale * x)
    f.defvjp(lambda x: (f(x), None), lambda _, ct: (10 * scale * ct,))
    return f(x)


@pytest.mark.parametrize("wrap", [lambda f: f, jit, pb.checkpoint])
@pytest.mark.parametrize("f", [scale_with_jvp_closure, scale_with_vjp_closure])
def test_closed_over_tracers(f, wrap):
    f = wrap(f)
    assert grad(f, 1)(2.0, 3.0) == 20
    assert grad(f, (0, 1))(2.0, 3.0) == (3, 20)
    assert grad(grad(f, 1), 0)(2.0, 3.0) == 10
    assert_allclose(vmap(grad(f, 1), (0, None))(XS, 3.0), 10 * XS)
    assert_allclose(grad(lambda x: vmap(f, (0, None))(XS, x).sum())(3.0), 10 * XS.sum())


@pytest.mark.parametrize("passing_mode", ["closure", "nondiff", "argument"])
def test_value_used_only_by_backward_rule(passing_mode):
    def clipped(limit, x):
        clip = lambda limit, ct: jnp.minimum(ct, limit)
        if passing_mode == "closure":
            f = custom_vjp(lambda x: x)
            f.defvjp(lambda x: (x, None), lambda _, ct: (clip(limit, ct),))
            return 2 * f(x)
        f = custom_vjp(lambda limit, x: x, nondiff_argnums=[0] * (passing_mode == "nondiff"))
        if passing_mode == "nondiff":
            f.defvjp(lambda limit, x: (x, None), lambda limit, _, ct: (clip(limit, ct),))
        else:
            f.defvjp(lambda limit, x: (x, limit), lambda limit, ct: (None, clip(limit, ct)))
        return 2 * f(limit, x)

    assert grad(jit(clipped), (0, 1))(0.5, 1.0) == (0, 0.5)
    assert_allclose(grad(lambda x: vmap(clipped, (0, None))(XS, x).sum())(1.0), 0.3 + 1.2 + 2)


def test_custom_rule_may_capture_additional_arrays():
    f = custom_jvp(lambda x: x)
    f.defjvp(lambda xs, dxs: (xs[0], dxs[0] * XS))
    assert_allclose(grad(lambda x: jit(f)(x).sum())(XS), XS)


def test_nondiff_keyword_and_default_arguments():
    @functools.partial(custom_jvp, nondiff_argnames=["op"])
    def apply(x, op, scale=2.0):
        return op(x) * scale

    apply.defjvp(lambda op, xs, dxs: (apply(xs[0], op, xs[1]), op(xs[1]) * dxs[0]))
    assert grad(lambda x: apply(x, jnp.square))(1.0) == 4
    assert grad(jit(lambda x: apply(scale=3.0, op=jnp.square, x=x)))(1.0) == 9


def test_defjvps_sums_per_argument_tangents():
    f = custom_jvp(lambda a, b, c: a * b * c)
    f.defjvps(lambda da, y, a, b, c: 2 * da, None, lambda dc, y, a, b, c: y * dc)
    assert grad(f, (0, 1, 2))(2.0, 3.0, 4.0) == (2, 0, 24)
    assert grad(f, 1)(2.0, 3.0, 4.0) == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_symbolic_zeros(wrap):
    seen = []

    def jvp(xs, dxs):
        seen.append([isinstance(dx, SymbolicZero) for dx in dxs])
        return xs, (dxs[0], zero_from_primal(xs[1], symbolic_zeros=True))

    def forward(a, b):
        seen.append([a.perturbed, b.perturbed])
        return (a.value, b.value), None

    def backward(_, cts):
        seen.append([isinstance(ct, SymbolicZero) for ct in cts])
        return cts

    f, g = custom_jvp(lambda a, b: (a, b)), custom_vjp(lambda a, b: (a, b))
    f.defjvp(jvp, symbolic_zeros=True)
    g.defvjp(forward, backward, symbolic_zeros=True)
    assert [grad(wrap(lambda x, h=h: h(x, 2.0)[0]))(1.0) for h in (f, g)] == [1, 1]
    assert seen == [[False, True], [True, False], [False, True]]


def test_pytrees_integers_and_none_cotangents():
    f = custom_vjp(lambda p, q, n: {"y": p["a"] * n + p["b"] + q[0], "n": n + 1})
    backward = lambda n, ct: ({"a": ct["y"] * n, "b": None}, None, None)
    f.defvjp(lambda p, q, n: (f(p, q, n), n), backward)
    for h in f, jit(f):
        actual = grad(lambda p, q, h=h: h(p, q, 3)["y"], (0, 1))({"a": 1.0, "b": 1.0}, (1.0, 2.0))
        assert actual == ({"a": 3, "b": 0}, (0, 0))


def test_jvp_rule_may_pass_tangents_to_custom_jvp_call():
    pair = custom_jvp(lambda a, b: (a * 2, b * 3))
    f = custom_jvp(lambda a: a * 2)
    f.defjvp(lambda xs, dxs: pair(*xs, *dxs))
    assert grad(f)(1.0) == grad(jit(f))(1.0) == 3


def test_vmap_keeps_unbatched_outputs_unbatched():
    f = custom_vjp(lambda a, b: (a * b, b * 2))
    f.defvjp(lambda a, b: (f(a, b), (a, b)), lambda r, c: (c[0] * r[1], c[0] * r[0] + c[1] * 2))
    total = lambda b: sum(y.sum() for y in vmap(f, (0, None), (0, None))(XS, b))
    assert_allclose(grad(total)(1.0), XS.sum() + 2, rtol=1e-6)


def test_custom_vjp_supports_linearize_and_rejects_jvp():
    y, linear = pb.linearize(round_with_vjp, 1.2)
    assert (y, pb.linear_transpose(linear, 1.0)(3.0)) == (1, (3,))
    for f in round_with_vjp, jit(round_with_vjp):
        with pytest.raises(TypeError, match=r"forward-mode(.|\n)*custom_jvp"):
            pb.jvp(f, (1.0,), (1.0,))


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        (lambda xs, dxs: dxs[0], "pair"),
        (lambda xs, dxs: (xs[0], dxs[0].sum()), r"ill-fitting(.|\n)*f32\[3\](.|\n)*f32\[\]"),
        (lambda xs, dxs: (xs, dxs), "disagrees with its function"),
    ],
)
def test_invalid_jvp_rules_raise(rule, pattern):
    f = custom_jvp(lambda x: x)
    f.defjvp(rule)
    with pytest.raises(TypeError, match=pattern):
        pb.jvp(jit(f), (XS,), (XS,))


@pytest.mark.parametrize(
    ("rule", "error_type", "pattern"),
    [
        (lambda _, ct: ct, TypeError, r"return \(ct,\)"),
        (lambda _, ct: (ct, ct), TypeError, "a cotangent for each argument"),
        (lambda _, ct: (ct.sum(),), ValueError, r"f32\[\] for `weights`, which is f32\[3\]"),
    ],
)
def test_invalid_vjp_rules_raise(rule, error_type, pattern):
    f = custom_vjp(lambda weights: weights)
    f.defvjp(lambda x: (x, None), rule)
    with pytest.raises(error_type, match=pattern):
        grad(lambda x: f(x).sum())(XS)


def test_custom_gradient():
    f = pb.custom_gradient(lambda x: (x**2, lambda ct: ct * x))
    g = pb.custom_gradient(lambda x, y: (x * y, lambda ct: (ct * x, ct * y)))
    assert (f(3.0), grad(f)(3.0), grad(jit(f))(3.0), grad(grad(f))(3.0)) == (9, 3, 3, 1)
    assert_allclose(vmap(grad(g, (0, 1)))(XS, -XS), [XS, -XS])


def test_closure_convert_hoists_differentiable_tracers():
    def outer(scale):
        converted, hoisted = pb.closure_convert(lambda x: (x * scale * XS).sum(), 1.0)
        assert len(hoisted) == 1
        with pytest.raises(TypeError, match="traced for"):
            converted(XS, *hoisted)
        return converted(2.0, 3 * hoisted[0])

    assert_allclose(grad(outer)(1.0), 6 * XS.sum())


@custom_jvp
def double(x):
    return 2 * x


def test_custom_jvp_supports_pickle_and_deepcopy():
    assert pickle.loads(pickle.dumps(double)) is double
    assert grad(copy.deepcopy(round_with_jvp))(1.2) == 1
