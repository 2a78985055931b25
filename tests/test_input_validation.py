"""Unusual but valid input that must work, and invalid input that must raise."""

import collections
import copy
import dataclasses
import itertools
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.core import settings
from pullback.experimental.ode import odeint
from pullback.test_util import check_grads

Pair = collections.namedtuple("Pair", "first second")


@pb.tree_util.register_dataclass
@dataclasses.dataclass
class LabeledPair:
    first: object
    second: object
    label: str = dataclasses.field(default="default", metadata={"static": True})


@pytest.mark.parametrize("make_axes", [tuple, list, Pair._make])
@pytest.mark.parametrize("make_value", [tuple, list, Pair._make])
def test_vmap_axes_match_any_sequence(make_axes, make_value):
    axes = make_axes([0, None])
    mapped = pb.vmap(lambda v: make_value([v[0] + v[1], v[1]]), (axes,), axes)
    actual = mapped(make_value([jnp.arange(2.0), 2.0]))
    assert actual[0].tolist() == [2, 3] and actual[1] == 2


def test_vmap_axes_ignore_static_fields_but_not_keys():
    x = jnp.arange(2.0)
    mapped = pb.vmap(lambda pair: pair.first + pair.second, (LabeledPair(0, None),))
    assert mapped(LabeledPair(x, 2.0, "other")).tolist() == [2, 3]
    for axes, value in [({"a": 0}, {"b": x}), ((0, 0), [x]), ((0,), {0: x}), ((), x)]:
        with pytest.raises(ValueError, match="does not fit"):
            pb.vmap(lambda v: v, (axes,))(value)


def test_batched_switch_forwards_only_a_common_unmapped_operand():
    branches = [lambda a, b: (a, a), lambda a, b: (a, b)]
    mapped = pb.vmap(lambda i: lax.switch(i, branches, jnp.array(7), jnp.array(8)), 0, (None, 0))
    assert [y.tolist() for y in mapped(jnp.arange(2))] == [7, [7, 8]]


def test_custom_vmap_tangent_is_unmapped_only_if_linear():
    def differentiate(f, out_axes):
        custom = pb.custom_batching.custom_vmap(f)
        custom.def_vmap(lambda size, is_batched, x: (f(x), is_batched[0]))
        return pb.vmap(lambda x: pb.jvp(custom, (x,), (1.0,))[1], 0, out_axes)(jnp.arange(2.0))

    assert differentiate(lambda x: 2 * x, None).tolist() == 2
    assert differentiate(lambda x: x * x, 0).tolist() == [0, 2]


def test_strict_promotion_lattice_matches_jax():
    def find_result_type(api, *args):
        with api.numpy_dtype_promotion("strict"), api.enable_x64(True):
            try:
                return api.numpy.result_type(*args)
            except ValueError:
                return None

    operands = [bool, "int8", "uint8", np.float16, "float32", "float64", "complex64", "complex128"]
    for args in itertools.combinations([*operands, 1, 1.0, 1j], 2):
        assert str(find_result_type(pb, *args)) == str(find_result_type(jax, *args)), args


def test_strict_modes_reject_user_operands_after_internal_promotion():
    integers, floats, matrix = jnp.arange(3), jnp.ones(3), jnp.ones((3, 3))
    with pb.numpy_dtype_promotion("strict"), pb.numpy_rank_promotion("raise"):
        for _ in range(5):  # Enough calls to fill the trace caches.
            assert jnp.trapezoid(integers, integers) == 2
            assert pb.jacrev(lambda x: jnp.array(list(x)))(matrix).shape == (3, 3, 3, 3)
        for function in jnp.add, jnp.outer, jnp.dot, lambda x, y: pb.jit(lambda: x * y)():
            with pytest.raises(ValueError, match="numpy_dtype_promotion"):
                function(floats, integers)
        with pytest.raises(ValueError, match="numpy_rank_promotion"):
            matrix * np.ones(3, np.float32)


@pytest.mark.parametrize(
    "make_copy",
    [jnp.copy, jnp.array, copy.copy, copy.deepcopy, lambda x: x.copy(), pb.jit(lambda x: x)],
)
def test_delete_leaves_copies_valid(make_copy):
    for _ in range(5):
        x = jnp.arange(3.0)
        duplicate = make_copy(x)
        x.delete()
        assert x.is_deleted() and not duplicate.is_deleted()
        assert duplicate.tolist() == [0, 1, 2]


def test_delete_releases_memory_and_later_uses_raise():
    x, double = pb.device_put(np.ones(3, np.float32)), pb.jit(lambda x: 2 * x)
    double(x)
    storage = weakref.ref(x.values)
    x.delete()
    x.delete()
    assert storage() is None and x.shape == (3,) and "deleted" in repr(x)
    for function in jnp.sin, double, np.asarray, jnp.copy, pb.grad(lambda x: x @ x), lambda x: x[0]:
        with pytest.raises(RuntimeError, match="deleted"):
            function(x)
    with pytest.raises(TypeError, match="Cannot delete a traced"):
        pb.jit(lambda x: x.delete())(1.0)


def test_static_arguments_by_keyword():
    fill = pb.jit(lambda x, count: jnp.full(count, x), static_argnums=-1)
    assert fill(jnp.array(1), count=2).tolist() == fill(jnp.array(1), 2).tolist() == [1, 1]
    add = pb.jit(lambda x, y: x + y, static_argnums=1, static_argnames=())
    assert add(1, y=jnp.arange(2)).tolist() == [1, 2]


def test_checkpoint_converts_dynamic_arguments():
    f = pb.checkpoint(
        lambda xs, n: xs[0].sum() * len(range(n)) * (type(n) is int), static_argnums=1
    )
    assert f([3.0], 2) == 6


def test_integer_tangents():
    tangent = pb.grad(lambda count: 1.0, allow_int=True)(jnp.arange(2))
    assert (tangent == np.zeros((), pb.float0)).tolist() == [True, True]
    assert (tangent != tangent).tolist() == [False, False]
    output, backward = pb.vjp(lambda x: (2 * x, jnp.arange(2)), 1.0)
    assert backward(output) == (4,)


def test_custom_function_under_compile_time_eval():
    absolute = pb.custom_jvp(lambda x: x if x > 0 else -x)

    def evaluate_constant():
        with pb.ensure_compile_time_eval():
            return absolute(jnp.array(-2.0))

    assert pb.jit(evaluate_constant)() == 2


def test_stacked_custom_decorators_forward_rule_setters():
    f = pb.custom_vjp(pb.custom_batching.custom_vmap(jnp.sin))
    f.def_vmap(lambda size, is_batched, x: (x + 1, True))
    assert pb.vmap(f)(jnp.zeros(2)).tolist() == [1, 1]
    assert not hasattr(f, "defjvp")


def test_shape_structs_are_arguments_only_inside_eval_shape():
    struct = pb.ShapeDtypeStruct.like(jnp.ones(3, jnp.float16))
    f = pb.jit(lambda: pb.jit(jnp.sin)(struct))
    assert pb.eval_shape(f) == struct
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        f()


def test_debug_nans_raises_at_the_call_under_disable_jit():
    with pb.debug_nans(), pb.disable_jit():
        with pytest.raises(FloatingPointError):
            jnp.log(-jnp.ones(1))
        assert jnp.sinc(jnp.zeros(1)) == 1


@pytest.mark.parametrize("fma", [lax.fma, lax.fmuladd])
def test_fma_transpose(fma):
    zero, one, three = map(jnp.float32, (0, 1, 3))
    assert pb.linear_transpose(lambda x, z: fma(x, three, z), zero, zero)(one) == (3, 1)
    with pytest.raises(NotImplementedError, match="not linear"):
        pb.linear_transpose(lambda x: fma(x, x, x), zero)(one)


@pytest.mark.parametrize("rule", ["sqrt", "sturges", "rice"])
@pytest.mark.parametrize("size", [0, 1, 4, 30])
def test_histogram_bin_rules(rule, size):
    x = np.random.default_rng(0).normal(size=size).astype(np.float32)
    for actual, expected in zip(jnp.histogram(x, rule), np.histogram(x, rule)):
        assert_allclose(actual, expected, atol=1e-6)


def test_narrow_indices():
    choices = np.arange(300).reshape(300, 1)
    for mode in "raise", "wrap", "clip":
        assert jnp.choose(np.uint8([255]), choices, mode=mode).tolist() == [255]
    assert jnp.unravel_index(jnp.uint16(5), (2, 3))[0].dtype == np.uint16
    assert jnp.unravel_index(jnp.int8(-1), (2, 300)) == (1, 299)
    for shape, expected in [((2, 3), np.int8(4)), ((2, 300), np.int32(301))]:
        actual = jnp.ravel_multi_index((jnp.int8(1), jnp.int8(1)), shape)
        assert_array_equal(np.asarray(actual), expected, strict=True)


def test_empty_and_default_arguments():
    assert jnp.mgrid[()].shape == (0,) and jnp.ogrid[()] == []
    assert jnp.ones((3, 2))[jnp.zeros(0, bool)].shape == (0, 2)
    assert jnp.nanstd(jnp.array([1.0, 3.0]), ddof=None, correction=0) == 1
    assert lax.dtype(np.float32) == lax.dtype(jnp.float32) == np.float32


def test_complex_cumlogsumexp():
    x = np.complex64([1 + 3j, 2 + 3.3j, -7j])
    assert_allclose(lax.cumlogsumexp(x), np.log(np.cumsum(np.exp(x))), rtol=1e-5)


def test_rsf2csf_broadcasts_batch_axes():
    actual = pb.scipy.linalg.rsf2csf(jnp.stack([jnp.eye(2)] * 3), jnp.eye(2))[1]
    assert_array_equal(actual, [np.eye(2)] * 3)


def test_odeint_flattens_the_derivative():
    states = odeint(lambda y, t: (y[1], 0 * y[0]), jnp.array([0.0, 2.0]), jnp.array([0.0, 1.0]))
    assert_allclose(states[1], [2, 2], rtol=1e-5)


def test_check_grads_selects_the_tolerance_by_dtype():
    f = pb.custom_jvp(jnp.sin)
    f.defjvps(lambda dx, y, x: 1.1 * jnp.cos(x) * dx)
    check_grads(f, (1.0,), 1, rtol={np.float32: 0.2})
    with pytest.raises(AssertionError):
        check_grads(f, (1.0,), 1, rtol={np.float64: 0.2})


def differentiate_swapped_symbolic_zeros():
    f = pb.custom_vjp(lambda x, y, z: (x, y, z))
    forward = lambda *operands: (tuple(v.value for v in operands), None)
    f.defvjp(forward, lambda _, cts: (cts[1], cts[0], cts[2]), symbolic_zeros=True)
    pb.grad(lambda *operands: f(*operands)[2])(jnp.ones(2), jnp.ones(3), 1.0)


def register_dataclass_with_uninitialized_field():
    fields = [("x", int), ("cache", int, dataclasses.field(default=0, init=False))]
    pb.tree_util.register_dataclass(dataclasses.make_dataclass("State", fields))


def take_from_empty_axis():
    with settings.override(check_bounds=False):
        jnp.take(jnp.ones((2, 0)), jnp.array([0]), axis=1)


MASKED = np.ma.array([1.0, 100.0], mask=[False, True])


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda: pb.jit(jnp.sum)(MASKED), ValueError, "masked"),
        (lambda: jnp.sin(MASKED), ValueError, "masked"),
        (lambda: pb.custom_vjp(lambda x, *, y=1: x)(1.0, y=2), TypeError, "keyword-only"),
        (differentiate_swapped_symbolic_zeros, ValueError, "gave a cotangent"),
        (register_dataclass_with_uninitialized_field, ValueError, "init=False"),
        (take_from_empty_axis, IndexError, "out of bounds"),
        (
            lambda: lax.dot(*[jnp.arange(2)] * 2, preferred_element_type="int16"),
            TypeError,
            "narrow",
        ),
        (lambda: pb.jit(lambda x: x, donate_argnums=3), ValueError, "cannot donate"),
        (lambda: pb.jit(donate_argnames="y")(lambda x: x), ValueError, "cannot donate"),
        (lambda: jnp.fft.fftfreq(-1), ValueError, "n >= 0"),
        (lambda: jnp.fft.rfftfreq(-1), ValueError, "n >= 0"),
        (lambda: jnp.histogram(jnp.ones(2), "fd"), NotImplementedError, "depends on the values"),
    ],
)
def test_invalid_input_raises(function, error_type, message):
    with pytest.raises(error_type, match=message):
        function()


def test_distribution_edge_cases():
    assert pb.scipy.stats.cauchy.ppf(-0.0) == -np.inf
    slope = pb.grad(pb.scipy.stats.vonmises.logpdf, 1)
    assert_allclose([slope(1.0, 0.0), pb.grad(slope, 1)(1.0, 0.0)], [np.cos(1), -0.5], rtol=1e-6)


def test_trapezoid_broadcasts_dx_against_the_samples():
    y, dx = np.arange(24.0).reshape(3, 4, 2), np.arange(6.0).reshape(3, 2)
    assert_allclose(jnp.trapezoid(y, dx=dx, axis=1), np.trapezoid(y, dx=dx, axis=1))


def test_interp_edge_cases():
    assert jnp.interp(np.nan, jnp.arange(2.0), jnp.array([1j, 2j])).imag == 0
    slopes = pb.grad(lambda xp: jnp.interp(0.0, xp, jnp.arange(3.0)))(np.float32([0, 1e-45, 2]))
    assert slopes[1:].tolist() == [0, 0]


def test_real_coordinates_stay_real_with_complex_values():
    x, values = np.float32([0, 1, 3]), np.complex64([complex(np.inf, 1), 2 + 2j, 2 + 5j])
    assert_array_equal(jnp.gradient(values, 2.0).imag, np.gradient(values.imag, 2.0))
    counts, edges = jnp.histogram(x, 2, weights=x * 1j)
    assert counts.tolist() == [1j, 3j] and edges.dtype == np.float32


def test_strict_promotion_ignores_flags_and_dot_operands():
    with pb.numpy_dtype_promotion("strict"):
        assert lax.dot(jnp.ones(2), jnp.arange(2)) == 1
        quantile = lambda q: pb.scipy.stats.truncnorm.ppf(q, -1.0, 1.0)
        _, slope = pb.jvp(quantile, (jnp.float32(0.5),), (jnp.float32(1),), has_aux=False)
    assert_allclose(slope, 1.7112487, rtol=1e-5)  # 1 / truncnorm.pdf(0, -1, 1), from SciPy.


def test_array_drops_the_mask_as_numpy_does():
    assert_array_equal(jnp.array(MASKED), np.array(MASKED))
