"""Composition of transforms, the `jit` cache, and regressions of known compiler bugs."""

import gc
import itertools
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap
from pullback.core import settings

DIALECTS = {"pullback": {}, "jax": settings.JAX_DIALECT}
POINT, DIRECTION = np.array([0.3, -0.7, 1.1]), np.array([0.5, 0.2, -0.4])
MATRIX = np.array([[0.4, -0.3, 0.2], [0.1, 0.5, -0.6], [-0.2, 0.3, 0.7]])


@pytest.fixture(params=DIALECTS)
def dialect(request):
    with settings.override(**DIALECTS[request.param]):
        yield request.param


# Composition. Each step maps a function R^3 -> R^3 to another with a transform of the library `m`.
# Its reference uses loops and finite differences.


def make_base_function(m):
    def f(x):
        y = m.numpy.tanh(MATRIX @ x) * x[::-1] + m.numpy.exp(x / 3).sum()
        return m.numpy.where(x > 0, y, y * y / 4)

    return f


def make_scaled_pair(x):
    return x[None] * np.array([[1.0], [0.5]])


STEPS = {
    "jit": lambda m, f: m.jit(f),
    "checkpoint": lambda m, f: m.checkpoint(f),
    "vmap": lambda m, f: lambda x: m.vmap(f, 1, 1)(make_scaled_pair(x).T).sum(1),
    "jvp": lambda m, f: lambda x: m.jvp(f, (x,), (DIRECTION,))[1],
    "linearize": lambda m, f: lambda x: m.linearize(f, x)[1](DIRECTION),
    "jacfwd": lambda m, f: lambda x: m.jacfwd(f)(x) @ DIRECTION,
    "vjp": lambda m, f: lambda x: m.vjp(f, x)[1](DIRECTION)[0],
    "grad": lambda m, f: m.grad(lambda x: f(x) @ DIRECTION),
    "value_and_grad": lambda m, f: lambda x: m.value_and_grad(lambda x: f(x) @ DIRECTION)(x)[1],
    "jacrev": lambda m, f: lambda x: DIRECTION @ m.jacrev(f)(x),
}
FORWARD, REVERSE = ("jvp", "linearize", "jacfwd"), ("vjp", "grad", "value_and_grad", "jacrev")


def compose_transforms(m, names):
    f = make_base_function(m)
    for name in names:
        f = STEPS[name](m, f)
    return f


def estimate_jacobian(f, x, step=1e-5):
    return np.stack([(f(x + h) - f(x - h)) / (2 * step) for h in np.eye(3) * step], -1)


def compute_reference(name, f, x):
    if name in FORWARD + REVERSE:
        jacobian = estimate_jacobian(f, x)
        return jacobian @ DIRECTION if name in FORWARD else DIRECTION @ jacobian
    return sum(map(f, make_scaled_pair(x))) if name == "vmap" else f(x)


def check_last_step(names):
    with pb.enable_x64():
        inner, outer = compose_transforms(pb, names[:-1]), compose_transforms(pb, names)
        actual = outer(x := jnp.asarray(POINT))
        # Central differences with this step are good to about 1e-9.
        assert_allclose(actual, compute_reference(names[-1], inner, x), 1e-6, 1e-7)
        assert pb.eval_shape(outer, x) == pb.ShapeDtypeStruct((3,), np.float64)
        closed = pb.make_jaxpr(outer)(x)
        assert_allclose(closed.graph(*closed.consts, x)[0], actual, 1e-12, 1e-14)


@pytest.mark.parametrize("inner", STEPS)
def test_transform_pairs_match_reference(inner):
    for outer in STEPS:
        check_last_step([inner, outer])


@hypothesis.settings(max_examples=12)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=4))
def test_longer_compositions_match_reference(names):
    check_last_step(names)


@pytest.mark.parametrize("names", ["grad vmap jit", "jit jacfwd vjp", "vmap linearize jacrev jvp"])
def test_compositions_match_jax(names):
    with pb.enable_x64(), jax.enable_x64(True):
        expected = jax.jit(compose_transforms(jax, names.split()))(POINT)
        assert_allclose(compose_transforms(pb, names.split())(jnp.asarray(POINT)), expected, 1e-12)


def test_hessian_compositions_match_finite_differences():
    f = lambda x: make_base_function(pb)(x) @ DIRECTION
    with pb.enable_x64():
        expected = estimate_jacobian(grad(f), jnp.asarray(POINT))
        assert_allclose(pb.hessian(f)(POINT), expected, 1e-6)
        for outer, inner in itertools.product(
            [pb.jacfwd, pb.jacrev], [pb.jacfwd, make_jitted_jacrev]
        ):
            assert_allclose(outer(inner(f))(POINT), expected, 1e-6)


def make_jitted_jacrev(f):
    return jit(pb.jacrev(f))


@pytest.mark.parametrize("transform", ["jacfwd", "jacrev", "hessian"])
@pytest.mark.parametrize("argnums", [0, (1, 0)])
def test_pytree_jacobian_structure_matches_jax(transform, argnums):
    def f(p, scale):
        return {"rows": p["w"] ** 2 * scale, "total": (p["w"].sum() * p["b"] ** 2,)}, scale

    args = {"b": np.float32([1, 2]), "w": np.float32([[1, 2, 3], [4, 5, 6]])}, np.float32(3)
    function, jax_function = (getattr(m, transform)(f, argnums, has_aux=True) for m in (pb, jax))
    actual, expected = function(*args), jax.jit(jax_function)(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


@pytest.mark.parametrize("transform", [grad, pb.jacfwd, pb.jacrev])
def test_argnums_may_be_any_iterable(transform):
    product = lambda x, y: x * y
    for argnums in np.array([1, 0]), dict.fromkeys([1, 0]).keys(), iter([1, 0]):
        f = transform(product, argnums)
        assert [f(2.0, 3.0), f(4.0, 5.0)] == [(2, 3), (4, 5)]
    assert transform(product, np.array(1))(2.0, 3.0) == 2


def test_nested_derivatives_avoid_perturbation_confusion():
    forward = lambda f: lambda x: pb.jvp(f, (x,), (1.0,))[1]
    for outer, inner in itertools.product([grad, forward], repeat=2):
        assert outer(lambda x, d=inner: x * d(lambda y: x + y)(1.0))(1.0) == 1
        assert outer(lambda x, d=inner: x * d(jit(lambda y: x * y))(2.0))(3.0) == 6


def test_vjp_is_adjoint_of_jvp_and_reusable():
    f = lambda z: jnp.stack([z[0] * z[1].conj(), abs(z[0]) * z[1]])
    z, dz, ct = (np.complex128([1 + k * 1j, 2 - 1j / k]) for k in (1, 2, 3))
    _, vjp_function = pb.vjp(f, z)
    expected = (ct * pb.jvp(f, (z,), (dz,))[1]).sum().real
    for call in vjp_function, vjp_function, lambda ct: jit(lambda g, ct: g(ct))(vjp_function, ct):
        assert_allclose((call(ct)[0] * dz).sum().real, expected, 1e-12)


def test_linear_transpose_supports_integers():
    x = jnp.arange(3)
    used, unused = pb.linear_transpose(lambda x, y: 2 * jnp.cumsum(x), x, x)(x)
    assert_array_equal(np.asarray(used), np.int32([6, 6, 4]), strict=True)
    assert_array_equal(np.asarray(unused), np.int32([0, 0, 0]), strict=True)


def test_integer_and_unused_arguments_have_zero_gradients():
    actual = grad(lambda x, n, unused: x * n, (0, 1, 2), allow_int=True)(2.0, 3, jnp.ones(2))
    assert (actual[0], actual[1].dtype, actual[2].tolist()) == (3, pb.float0, [0, 0])


@pytest.mark.parametrize("size", [0, 1, 4])
def test_vmap_matches_loop_for_all_axes(size):
    f = lambda a, b: (a @ b + a[0].sum(), b.sum())
    a, b = (
        np.float32(np.arange(size * 6).reshape(size, 2, 3)),
        np.float32(np.ones((size, 3)).cumsum(0)),
    )
    for i, j, out in itertools.product([0, 1, -1], [0, 1, None], [0, -1]):
        bs = np.float32([1, 2, 3]) if j is None else np.moveaxis(b, 0, j)
        actual = vmap(f, (i, j), (out, 0))(np.moveaxis(a, 0, i), bs)
        expected = [f(a[k], bs if j is None else b[k]) for k in range(size)]
        assert_array_equal(
            actual[0], np.moveaxis(np.reshape([y for y, _ in expected], (size, 2)), 0, out)
        )
        assert_array_equal(actual[1], [y for _, y in expected])


def test_eval_shape_and_make_jaxpr_do_not_execute():
    def f(x):
        pb.debug.callback(pytest.fail)
        return {"outer": jnp.outer(x, x), "count": x.size}

    huge = pb.ShapeDtypeStruct((10**6,), np.float32)
    assert pb.eval_shape(f, huge)["outer"].shape == (10**6, 10**6)
    assert "f32[1000000,1000000]" in str(pb.make_jaxpr(f)(huge))


# The jit cache


def jit_with_trace_log(f, **options):
    """Return `jit(f)` and a list that gains an item on each trace."""
    traces = []
    return jit(lambda *args, **kwargs: traces.append(1) or f(*args, **kwargs), **options), traces


def test_jit_traces_once_per_shape_dtype_and_weak_type():
    f, traces = jit_with_trace_log(lambda x: x + jnp.float16(1))
    inputs = [jnp.ones(2), jnp.ones(3), jnp.ones(2, int), jnp.asarray(1.0), jnp.float32(1)]
    for x in inputs * 2 + inputs[::-1]:
        assert_array_equal(np.asarray(f(x)), np.asarray(x + jnp.float16(1)), strict=True)
    f(np.zeros(2, np.float32)), f(5.0)
    assert len(traces) == len(inputs)


def test_jit_cache_distinguishes_equal_static_values():
    traced_values = []
    f = jit(lambda s: traced_values.append(repr(s)), static_argnums=0)
    values = [1, 1.0, True, 1 + 0j, np.int8(1), 0.0, -0.0, (1, 2), (1.0, 2), ((0.0,),), ((-0.0,),)]
    for value in [*values, *values, float("nan"), float("nan")]:
        f(value)
    assert traced_values == [*map(repr, values), "nan"]


def test_static_argument_can_be_positional_or_keyword():
    for options in {"static_argnums": 1}, {"static_argnames": "n"}, {"static_argnums": -1}:
        f = jit(lambda x, n: jnp.tile(x, n), **options)
        assert (f(1.0, 2).shape, f(1.0, 3).shape) == ((2,), (3,))
        if options != {"static_argnums": -1}:
            assert f(n=4, x=1.0).shape == (4,)


def test_dict_key_order_follows_dialect_on_every_call(dialect):
    f = jit(lambda d: (jnp.stack(list(d.values())), d))
    one, two = jnp.asarray(1), jnp.asarray(2)
    for d in [{"z": one, "a": two}, {"a": two, "z": one}] * 2:
        keys = sorted(d) if dialect == "jax" else list(d)
        stacked, returned = f(d)
        assert (stacked.tolist(), list(returned)) == ([d[k] for k in keys], keys)
        assert list(grad(lambda d: d["a"] * d["z"])(dict.fromkeys(d, 1.0))) == keys


def test_jit_cache_distinguishes_container_types_and_metadata(dialect):
    one, two = jnp.asarray(1), jnp.asarray(2)
    pairs = [
        (OrderedDict(z=one, a=two), OrderedDict(a=two, z=one)),
        (OrderedDict(z=one, a=two), {"a": two, "z": one}),
        ({"a": two, "z": one}, OrderedDict(z=one, a=two)),
        ({"a": one}, defaultdict(int, a=one)),
        (defaultdict(list, a=one), defaultdict(int, a=one)),
        (deque([one], 1), deque([one], 2)),
    ]
    for first, second in pairs:
        f = jit(lambda container: container)
        for container in first, first, second, first:
            assert repr(f(container)) == repr(container)


@pb.tree_util.register_dataclass
@dataclass
class Box:
    item: object


def test_jit_handles_changing_pytree_structure(dialect):
    x = jnp.ones(2)
    trees = [x, (x,), [x], (x, x), (x, None), (None, x), {"a": x}, {"b": x}, Box(x), Box([x]), ()]
    for first, second in itertools.permutations(trees, 2):
        f = jit(lambda tree: tree)
        for tree in first, first, second, first:
            assert pb.tree.structure(f(tree)) == pb.tree.structure(tree)


def test_jit_handles_changing_argument_count():
    f, x = jit(lambda *xs, scale=1: sum(xs) * scale), jnp.asarray(1)
    assert [f(x), f(x, x), f(x), f(x, scale=5), f(x), f()] == [1, 2, 1, 5, 1, 0]


def test_jit_cache_key_includes_settings():
    f, x, i = jit(lambda x, i: x[i] + jnp.zeros(())), jnp.arange(3.0), jnp.asarray(1)
    for _ in range(2):
        assert f(x, i).dtype == np.float32
        with pb.enable_x64():
            assert f(x, i).dtype == np.float64
        with settings.override(check_bounds=False):
            assert f(x, i + 9) == 2
        with pytest.raises(IndexError):
            f(x, i + 9)


def test_closures_with_shared_code_use_separate_captures():
    shifted = [jit(lambda x, by=by: x + by) for by in (jnp.zeros(2), jnp.ones(2), np.full(2, 2))]
    assert [f(jnp.ones(2)).tolist() for f in shifted * 2] == [[1, 1], [2, 2], [3, 3]] * 2


def test_captured_tracer_is_not_cached():
    captured = {}
    inner = jit(lambda y: captured["x"] * y)

    def f(x):
        captured["x"] = x
        return inner(2.0) * x

    assert [grad(f)(1.0), grad(f)(3.0), jit(f)(4.0), vmap(f)(jnp.ones(1))] == [4, 12, 32, 2]


def test_jit_does_not_retain_arguments():
    f, x = jit(lambda x: x + 1), jnp.ones(3)
    f(x), f(x)
    weak_reference, x = weakref.ref(x), None
    gc.collect()
    assert weak_reference() is None


def test_failed_trace_is_not_cached_and_restores_trace_state():
    should_fail = [True]
    f = jit(vmap(grad(lambda x: 1 / 0 if should_fail[0] else x * x)))
    with pytest.raises(ZeroDivisionError):
        f(jnp.ones(1))
    should_fail[0] = False
    assert float(jnp.sin(0.0)) == 0
    assert f(jnp.ones(1)) == 2


@dataclass(frozen=True)
class Scaler:
    by: int

    @jit(static_argnums=0)
    def apply(self, x):
        """Scale x."""
        return x * self.by


@jit
def double_value(x):
    return 2 * x


def test_jit_decorates_methods():
    assert [Scaler(2).apply(1), Scaler(3).apply(1), Scaler.apply(Scaler(2), 4)] == [2, 3, 8]
    assert (Scaler.apply.__name__, Scaler.apply.__doc__) == ("apply", "Scale x.")


def test_jitted_functions_are_picklable():
    double_value(1)
    assert pickle.loads(pickle.dumps(double_value)) is double_value
    assert pickle.loads(pickle.dumps(jit(pow, static_argnums=1)))(3, 2) == 9
    assert pickle.loads(pickle.dumps(Scaler(3).apply))(2) == 6


# Masked cotangents

MASKED_FUNCTIONS = {
    "jit inside": lambda x: jnp.where(x > 0, jit(jnp.sqrt)(x), 2 * x),
    "jit outside": lambda x: jit(jnp.where)(x > 0, jnp.sqrt(x), 2 * x),
    "checkpoint": lambda x: jnp.where(x > 0, pb.checkpoint(jnp.sqrt)(x), 2 * x),
    "root": lambda x: jnp.where(x > 0, jnp.sqrt(x), 2 * x),
    "chain": lambda x: jnp.where(x <= 0, 2 * x, jnp.exp(jnp.log(x) / 2)),
    "nested": lambda x: jnp.where(x > 0, jnp.where(x > 9, jnp.log(x - 9), x**0.5), x + x),
    "shared": lambda x: (lambda r: jnp.where(x > 0, r, x) + jnp.where(x > 1, r, x))(x**0.5 / 2),
    "select": lambda x: lax.select(x > 0, x / jnp.sqrt(x), 2 * x),
}


@pytest.mark.parametrize("name", MASKED_FUNCTIONS)
def test_untaken_branch_contributes_no_gradient(name):
    f, xs = MASKED_FUNCTIONS[name], jnp.array([-1.0, 0.0, 4.0])
    total = lambda xs: f(xs).sum()
    for gradient in grad(total), jit(grad(total)), grad(jit(total)), vmap(grad(f)):
        assert_allclose(gradient(xs), [2, 2, 0.25], 1e-6)
    assert_allclose(vmap(grad(grad(f)))(xs), [0, 0, -1 / 32], 1e-5)


def test_shared_parameter_gradient_excludes_masked_elements():
    xs = jnp.array([-1.0, 4.0])
    assert grad(lambda w: jnp.where(xs > 0, w * jnp.sqrt(xs), 0).sum())(1.0) == 2


def test_unmasked_nan_propagates_to_gradient():
    assert np.isnan(grad(lambda x: 0 * jnp.sqrt(x))(0.0))
    assert np.isnan(grad(lambda x: jnp.where(x < 0, jnp.sqrt(x), 0))(-1.0))


# Promotion

NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64"
TYPES = [*map(jax.numpy.dtype, [*NAMES.split(), "complex64", "complex128"]), int, float, complex]


@pytest.mark.parametrize("x64", [False, True])
def test_promotion_matches_jax(dialect, x64):
    narrow = dialect == "jax" and not x64
    operand = lambda t: t(1) if isinstance(t, type) else np.ones((), t)
    for a, b in itertools.product(TYPES, repeat=2):
        x, y = operand(a), operand(b)
        # The default dialect is JAX's 64-bit mode, except that Python scalars stay 32-bit.
        with jax.enable_x64(not narrow):
            expected, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
            lattice = jax.numpy.promote_types(a, b)
        if weak and not x64:
            expected = jax.dtypes.canonicalize_dtype(expected)
        with pb.enable_x64(x64):
            actual = jnp.where(True, x, y)
            assert (actual.dtype, actual.weak_type) == (expected, weak), (a, b)
            assert jnp.promote_types(a, b) == lattice, (a, b)


def test_weak_types_survive_transforms():
    half = jnp.ones((), jnp.float16)
    for f in jit, lambda f: lambda x: pb.jvp(f, (x,), (x,))[1], grad:
        assert (f(lambda x: x * x)(2.0) * half).dtype == np.float16
        assert (f(lambda x: x * x)(np.float32(2)) * half).dtype == np.float32


# Known compiler bugs


def run_eager_and_jit(f, *args):
    """Return the result of `f`, and assert that eager and compiled results are equal."""
    args = list(map(jnp.asarray, args))
    eager, compiled = np.asarray(f(*args)), np.asarray(jit(f)(*args))
    assert_array_equal(compiled, eager, strict=True)
    return eager


@pytest.mark.parametrize("size", [1, 37, 5000])
def test_arithmetic_is_ieee_in_vector_body_and_tail(size):
    x = np.linspace(0.1, 9.9, size, dtype=np.float32)
    infinite = np.full(size, np.inf, np.float32)
    assert not run_eager_and_jit(lambda a, b: a * a - b * b, x, x).any()
    assert not run_eager_and_jit(lambda a: 3 / a, infinite).any()
    assert np.isnan(run_eager_and_jit(lambda a: a * 0 + 1, infinite)).all()
    assert np.isnan(run_eager_and_jit(lambda a: a - a, infinite)).all()
    assert np.signbit(run_eager_and_jit(lambda a: a * -0.0, x)).all()


def test_unsafe_algebraic_identities_are_not_applied():
    assert run_eager_and_jit(lambda x: jnp.log(jnp.exp(x)), [200.0, -200.0]).tolist() == [
        np.inf,
        -np.inf,
    ]
    assert run_eager_and_jit(lambda x, y: jnp.log(x**y), [0.0, -1.0], [0.0, 4.0]).tolist() == [0, 0]
    assert np.isnan(run_eager_and_jit(lambda x: jnp.sqrt(x) ** 2, -4.0))


@pytest.mark.parametrize("size", [2, 67, 40_000])
def test_min_max_propagate_nan_and_return_first_nan_index(size):
    x = np.arange(size, dtype=np.float32)
    x[[size // 2, -1]] = np.nan
    assert np.isnan(run_eager_and_jit(lambda x: jnp.stack([x.max(), x.min()]), x)).all()
    assert (
        run_eager_and_jit(lambda x: jnp.stack([x.argmax(), x.argmin()]), x).tolist()
        == [size // 2] * 2
    )


@pytest.mark.parametrize("size", [4, 3000])
def test_overlapping_update_reads_original_values(size):
    def shift_and_add(x):
        x = x + 1
        return x.at[2:].set(x[:-2]).at[:-1].add(x[1:])

    x = np.arange(1, size + 1, dtype=np.int32)
    assert_array_equal(
        run_eager_and_jit(shift_and_add, x - 1), np.r_[x[:2], x[:-2]] + np.r_[x[1:], 0]
    )


def test_nested_dynamic_slices_clamp_independently():
    f = lambda x, i, j: lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(x, i, 4), j, 2)
    with settings.override(**settings.JAX_DIALECT):
        assert run_eager_and_jit(f, np.arange(10), 2, 7).tolist() == [4, 5]
        assert run_eager_and_jit(f, np.arange(10), 9, 0).tolist() == [6, 7]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(dtype):
    min_value = np.iinfo(dtype).min
    x, y = np.array([min_value, 9, -9, 9], dtype), np.array([-1, -2, 2, 0], dtype)
    assert run_eager_and_jit(lambda x, y: x // y, x, y)[:3].tolist() == [min_value, -5, -5]
    assert run_eager_and_jit(lambda x, y: x % y, x, y).tolist() == [0, -1, 1, 0]


def test_reduce_window_gradient_with_array_initial_value():
    max_pool = lambda x: lax.reduce_window(x, jnp.full((), -np.inf), lax.max, (3,), (3,), "VALID")
    x = jnp.array([2.0, 7.0, 1.0, 8.0, 2.0, 3.0])
    assert grad(jit(lambda x: max_pool(x).sum()))(x).tolist() == [0, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("dtype", [int, float])
def test_power_with_array_exponents_is_differentiable_at_zero(dtype):
    f = lambda x: (x ** jnp.arange(4, dtype=dtype)).sum()
    assert [g(0.0) for g in (grad(f), grad(grad(f)), jit(grad(grad(grad(f)))))] == [1, 2, 6]


def test_undefined_results_raise_in_default_dialect():
    with pytest.raises(IndexError, match="Index 5 "):
        jit(grad(lambda x, i: x[i].sum()))(jnp.ones(2), jnp.array([0, 5]))
    for power in pow, jit(pow):
        with pytest.raises(ValueError, match="negative"):
            power(jnp.array([2, 2]), jnp.array([1, -3]))
    assert run_eager_and_jit(lambda a, b: a + b, np.uint32(2**32 - 1), np.int32(1)) == 2**32


def test_donated_array_can_be_aliased():
    f, x = jit(lambda a, b: a.at[:].add(b[::-1]), donate_argnums=0), jnp.arange(40)
    assert (f(x, x) == 39).all()
    assert x.is_deleted()
