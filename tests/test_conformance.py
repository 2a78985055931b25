"""Edge cases and seldom-used options of the API, against NumPy, SciPy and JAX."""

import collections
import ctypes
import dataclasses
import functools
import types
import typing
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as pnp
from pullback import lax, random, tree_util
from pullback.configuration import Option
from pullback.scipy import special
from pullback.transforms import vmappable

REPEAT_COUNT = 5
"""Enough calls for the trace cache to admit a function."""


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_lcm_overflows_like_numpy(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, 0, 1, 6, 96, limits.max], dtype)
    assert_array_equal(pnp.lcm(x[:, None], x[None]), np.lcm(x[:, None], x[None]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_spacing_matches_numpy(dtype):
    x = np.array([-2.5, -1, -6e-8, 0, 1], dtype)
    assert_array_equal(pnp.spacing(x), np.spacing(x))


def test_complex_functions_reach_their_limits_at_infinity():
    z = pnp.array([complex(np.inf, 0), complex(-np.inf, 1.5)])
    assert_array_equal(pnp.sinc(z), [0, 0])
    for function in lax.asin, lax.acos, lax.atan, lax.asinh, lax.acosh, lax.atanh:
        assert_array_equal(pb.jvp(function, (z,), (pnp.ones_like(z),))[1], [0, 0])


def test_log1mexp_has_no_derivative_outside_its_domain():
    assert_allclose(pb.vmap(pb.grad(pb.nn.log1mexp))(pnp.array([-1.0, np.log(2)])), [np.nan, 1])


@pytest.mark.parametrize("function", [special.jn, special.iv])
def test_odd_bessel_functions_keep_exact_zeros(function):
    assert_array_equal(np.signbit(function(3, pnp.array([0.0, -0.0]))), [False, True])
    z = pnp.array([5j, 80j])
    assert_array_equal(function(3, z).real, [0, 0])
    assert_array_equal(function(2, z).imag, [0, 0])


def test_special_functions_do_not_leak_numpy_warnings():
    with warnings.catch_warnings(action="error"):
        actual = special.expn(pnp.array([1.8, np.nan]), 0.3)
        derivative = pb.grad(pb.grad(special.betaln))(1e-30, 1.0)
    assert_allclose(actual, [scipy.special.expn(1, 0.3), np.nan], rtol=1e-6)
    assert derivative == np.inf  # It is 1e60.


def test_binomial_primitive_agrees_with_its_formula():
    from pullback.scipy.special.gammas import _binomial

    n, k = pnp.array([2.5, 2.5, -1.5, 5.0]), pnp.array([4.0, -1.5, 1.0, 2.0])
    for function in _binomial, pb.jit(_binomial):
        assert_allclose(function(n, k), [0, 0, 0, 10], rtol=1e-6)


def test_real_ffts_over_no_axes_convert_the_dtype():
    x = np.arange(3, dtype=np.float32)
    for name, operand in ("rfftn", x), ("irfftn", x + 1j):
        actual, expected = (getattr(m.fft, name)(operand, axes=()) for m in (pnp, jax.numpy))
        assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    "copy_array",
    [
        lambda x: x.astype(x.dtype, copy=True),
        lambda x: pnp.astype(x, x.dtype, copy=True),
        lambda x: pnp.asarray(x, copy=True),
        lambda x: pnp.reshape(x, x.shape, copy=True),
        lambda x: pb.device_put(x, may_alias=False),
        lambda x: pnp.from_dlpack(x, copy=True),
    ],
)
def test_copy_survives_deletion_of_the_original(copy_array):
    for _ in range(REPEAT_COUNT):
        x = pnp.array([1, 2])
        duplicate = copy_array(x)
        x.delete()
        assert duplicate.tolist() == [1, 2]


def test_flat_reads_in_row_major_order():
    x = np.arange(6).reshape(2, 3).T
    assert [v.item() for v in pnp.asarray(x).flat] == list(x.flat)
    assert pnp.asarray(x).flat[1:4].tolist() == x.flat[1:4].tolist()


def test_get_validates_its_strategy():
    assert pnp.arange(5).at[1:3].get(strategy="gather").tolist() == [1, 2]
    with pytest.raises(ValueError, match="strategy"):
        pnp.arange(5).at[1:3].get(strategy="scatter")


def test_ufuncs_compare_by_value():
    subtract = lambda x, y: x - y
    first, second = (pnp.frompyfunc(subtract, 2, 1) for _ in range(2))
    assert len({first, second, pnp.frompyfunc(subtract, 2, 1, identity=0)}) == 2
    with pytest.raises(AttributeError, match="read-only"):
        first.nin = 1


def test_traced_size_raises_concretization_error():
    with pytest.raises(pb.errors.ConcretizationTypeError):
        pb.jit(random.permutation)(random.key(0), 10)


@pytest.mark.parametrize(
    ("option", "value", "sampler_name"),
    [
        ("jax_legacy_random_uniform", False, "uniform"),
        ("jax_legacy_random_uniform", False, "normal"),
        ("jax_high_dynamic_range_gumbel", True, "gumbel"),
        ("jax_random_normal_mode", "high", "normal"),
    ],
)
def test_sampling_options_match_jax(option, value, sampler_name):
    sample = lambda module: np.asarray(getattr(module, sampler_name)(module.key(0), (64,)))
    default_samples, default_value = sample(random), getattr(jax.config, option)
    jax.config.update(option, value)
    try:
        expected = sample(jax.random)
    finally:
        jax.config.update(option, default_value)
    with Option(option)(value):
        actual = sample(random)
        assert Option(option).get_global() == default_value
    tolerance = 0 if sampler_name == "uniform" else 1e-5
    assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)
    assert (actual != default_samples).any()


@tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    weight: object
    label: str = pb.tree.static()
    bias: object = pb.tree.static(default=0, metadata={"static": False})


@pytest.mark.parametrize(
    "pytree",
    [
        1, None, [1, (2, 3)], {"b": [1, 2], "a": None}, collections.OrderedDict(b=(1,), a=2),
        collections.defaultdict(list, b=[1], a=2), collections.deque([1, [2]], 3),
        collections.namedtuple("Pair", "x y")(1, [2]), Record([1, 2], "name"),
    ],
)  # fmt: skip
def test_treedef_is_rebuilt_from_node_data_and_children(pytree):
    treedef = pb.tree.structure(pytree)
    rebuilt = type(treedef).from_node_data_and_children(
        None, treedef.node_data(), treedef.children()
    )
    assert rebuilt == treedef


def test_tree_utilities_handle_edge_cases():
    assert pb.tree.leaves(Record(1, "name", 2)) == [1, 2]
    function = functools.partial(print, 1)
    assert {function} == {tree_util.Partial(function, 2).func}
    with pytest.raises(ValueError, match="inner_treedef"):
        tree_util.tree_transpose(pb.tree.structure([]), None, [])


def test_functions_accept_duck_typed_arrays():
    struct = types.SimpleNamespace(shape=(2,), dtype=np.dtype(np.float32))
    assert pb.linear_transpose(lambda x: 2 * x, struct)(pnp.ones(2))[0].tolist() == [2, 2]
    leaf = mock.Mock()
    pb.copy_to_host_async([1, leaf])
    leaf.copy_to_host_async.assert_called_once()


def test_jit_exposes_its_function_and_its_cache():
    def increment(x: float) -> float:
        return x + 1

    increment.label = "name"
    jitted = pb.jit(increment)
    assert (typing.get_type_hints(jitted), jitted.label) == (increment.__annotations__, "name")
    for x in 1.0, 2.0, np.ones(2):
        jitted(x)
    assert jitted._cache_size() == 2


def test_buffer_pointer_addresses_the_elements():
    x = pnp.array([3, 4], np.int32)
    assert list((ctypes.c_int32 * 2).from_address(x.unsafe_buffer_pointer())) == [3, 4]


@pytest.mark.parametrize(
    "names",
    [
        ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fn", "bfloat16"), ("float32", "float8_e5m2"),
        ("int4", "int8"), ("int4", "float32"),
    ],
)  # fmt: skip
def test_products_accept_mixed_small_dtypes(names):
    x, y = (np.array([3, -2, 1]).astype(name) for name in names)
    assert_array_equal(np.asarray(lax.dot(x, y)), np.asarray(jax.lax.dot(x, y)), strict=True)
    assert pnp.einsum("i,i", x, y, preferred_element_type=np.float32) == 14


def test_view_ignores_the_unused_bits_of_small_elements():
    x = np.array([0x11, 0xFE, 0x23, 0x4C], np.uint8).view("int4")
    assert pnp.asarray(x).view(np.uint16).tolist() == [0xC3E1]


def test_bit_generator_counts_beyond_32_bits():
    state = np.array([1, 2, 2**32 - 1, 7], np.uint32)
    advance_state = pb.jit(lambda state: lax.rng_bit_generator(state, (2**35 + 4,))[0])
    assert advance_state(state).tolist() == [1, 2, 0, 10]  # Each count gives 4 words.


def put_copy(module, x, indices, mode):
    if module is pnp:
        return pnp.put(x, indices, -1, mode=mode, inplace=False)
    np.put(x := x.copy(), indices, -1, mode=mode)
    return x


def choose_element(module, x, indices, mode):
    """NumPy's `choose` takes at most 64 choices, so its `take` is the oracle."""
    return pnp.choose(indices, x, mode=mode) if module is pnp else np.take(x, indices, mode=mode)


NARROW_INDEX_CALLS = {
    "take_wrap": lambda m, x, i: m.take(x, i, mode="wrap"),
    "take_clip": lambda m, x, i: m.take(x, i, mode="clip"),
    "put_wrap": lambda m, x, i: put_copy(m, x, i, "wrap"),
    "put_clip": lambda m, x, i: put_copy(m, x, i, "clip"),
    "take_along_axis": lambda m, x, i: m.take_along_axis(x, i, 0),
    "delete": lambda m, x, i: m.delete(x, i),
    "insert": lambda m, x, i: m.insert(x, i, -1),
    "roll": lambda m, x, i: m.roll(x, i[0]),
    "choose_wrap": lambda m, x, i: choose_element(m, x, i, "wrap"),
    "choose_clip": lambda m, x, i: choose_element(m, x, i, "clip"),
    "ravel_multi_index": lambda m, x, i: m.ravel_multi_index((i, i), (300, 300), mode="wrap"),
}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", NARROW_INDEX_CALLS)
def test_narrow_indices_address_a_longer_axis(name, dtype):
    x, indices = np.arange(300, dtype=np.int32), np.array([-128, 0, -1, 127]).astype(dtype)
    call = NARROW_INDEX_CALLS[name]
    actual = call(pnp, pnp.asarray(x), pnp.asarray(indices))
    assert_array_equal(actual, call(np, x, indices.astype(int)))


def test_vmappable_rule_computes_on_an_example():
    class Counter:
        def __init__(self, count):
            self.count = count

    to_element = lambda recurse, _, x, axis: Counter(recurse(x.count, axis))
    from_element = lambda recurse, size, x, axis: Counter(recurse(size, x.count + 1, axis))
    vmappable.register_vmappable(Counter, int, int, to_element, from_element, None)
    try:
        actual = pb.vmap(lambda x: x, axis_size=3)(Counter(pnp.arange(3)))
    finally:
        vmappable.unregister_vmappable(Counter)
    assert actual.count.tolist() == [1, 2, 3]
