"""Floats of at most 8 bits and integers of at most 4, compared with ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import jit, lax
from pullback.core.dtypes import SMALL_FLOAT_NAMES, SMALL_INTEGER_NAMES

MAYBE_JIT = pytest.mark.parametrize("maybe_jit", [lambda f: f, jit], ids=["eager", "jit"])


def assert_same_floats(actual, expected):
    actual, expected = np.asarray(actual).astype(np.float32), expected.astype(np.float32)
    assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number])


@MAYBE_JIT
@pytest.mark.parametrize("name", SMALL_FLOAT_NAMES)
def test_every_float_and_rounding_boundary_converts(maybe_jit, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        values = np.unique(codes.astype(np.float32))
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        ties = np.r_[values[1:] / 2 + values[:-1] / 2, largest * (1 + 2.0 ** -np.arange(7))]
        ties = ties.astype(np.float32)
        neighbors = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
        x = np.concatenate([values, ties, *neighbors, np.float32([np.inf, np.nan, 0, 1e-42])])
        x = np.r_[x, -x]
        x = x[~np.isnan(x) | ~np.signbit(x)]  # A format without NaN has a zero for its sign.
        expected = x.astype(dtype)
    convert = maybe_jit(lambda codes, x: (codes.astype(jnp.float32), x.astype(dtype)))
    decoded, encoded = convert(jnp.asarray(codes), jnp.asarray(x))
    assert encoded.dtype == dtype
    assert_same_floats(decoded, codes)
    assert_same_floats(encoded, expected)


@MAYBE_JIT
def test_float64_is_rounded_once(maybe_jit):
    x = jnp.asarray(np.array([1.0625 + 1e-12, 1.0625, 1.1875 - 1e-12]))
    assert maybe_jit(lambda x: x.astype(jnp.float8_e4m3fn))(x).tolist() == [1.125, 1, 1.125]


@MAYBE_JIT
@pytest.mark.parametrize("name", SMALL_INTEGER_NAMES)
def test_integers_wrap_and_floats_saturate(maybe_jit, name):
    limits = ml_dtypes.iinfo(getattr(ml_dtypes, name))
    integers, floats = np.arange(-20, 20, dtype=np.int32), np.float32([-1e9, -2.7, 1.5, 300])
    convert = maybe_jit(lambda x: (y := x.astype(name), y.astype(jnp.int32)))
    for x, expected in [
        (integers, (integers - limits.min) % 2**limits.bits + limits.min),
        (floats, np.clip(np.trunc(floats), limits.min, limits.max)),
    ]:
        stored, widened = convert(jnp.asarray(x))
        assert stored.dtype == name and stored.tolist() == widened.tolist() == expected.tolist()


@MAYBE_JIT
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4])
def test_arithmetic_is_computed_wide_and_rounded_once(maybe_jit, dtype):
    def compute(x, xp, narrow):
        moved = xp.concatenate([x.T[::-1], xp.where(x > 0, x, xp.zeros_like(x)).T])[indices]
        return moved, narrow(x * x), narrow(x @ x.T), x.max(1), xp.sort(x), x.argmin()

    x, indices = np.array([[1, -2, 3], [7, 5, -6]], np.int32), np.array([0, 4, 2])
    actual = maybe_jit(lambda x: compute(x, jnp, lambda y: y))(jnp.asarray(x, dtype))
    for a, e in zip(actual, compute(x, np, lambda y: y.astype(dtype))):
        assert a.tolist() == e.tolist()


@MAYBE_JIT
def test_bitcast_packs_4_bit_integers(maybe_jit):
    packed = jnp.asarray(np.array([0x21, 0xF8], np.uint8))
    nibbles = maybe_jit(lambda x: lax.bitcast_convert_type(x, jnp.int4))(packed)
    assert nibbles.tolist() == [[1, 2], [-8, -1]]
    assert_array_equal(maybe_jit(lambda x: lax.bitcast_convert_type(x, "uint8"))(nibbles), packed)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_library_functions_do_not_round_their_constants(name):
    values = np.float32([2, -3, 0.25, np.nan])
    x = jnp.asarray(values, name)
    assert jnp.isfinite(x).tolist() == lax.is_finite(x).tolist() == [True, True, True, False]
    assert_same_floats(jnp.frexp(x)[0], np.frexp(values)[0])
    assert lax.dot(x[:3], x[:3], preferred_element_type=jnp.float32) == 13.0625


def test_gradient_passes_through_quantization():
    loss = lambda x: (x.astype(jnp.float8_e4m3fn).astype(jnp.float32) ** 2).sum()
    assert jit(pb.grad(loss))(jnp.array([1.1, -3.0])).tolist() == [2.25, -6]


def test_only_python_scalars_promote_to_small_dtypes():
    x = jnp.ones(2, jnp.float8_e5m2)
    assert (x * 2.0).dtype == x.dtype and jnp.issubdtype(jnp.uint4, jnp.unsignedinteger)
    with pytest.raises(pb.dtypes.TypePromotionError, match="astype"):
        x + jnp.ones(2)
