"""Conversions between float32 and the bits of a float of at most 8 bits.

Each format is described by the bits that ml_dtypes gives its special values, so compiled code and
NumPy agree on overflow, NaN and the sign of zero.
"""

import functools

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.loops.ir import F32, U8, U32, Value

_F32_MANTISSA_BITS, _F32_BIAS = 23, 127


@frozen
class _Format:
    mantissa_bits: int
    min_exponent: int
    """The exponent of the smallest normal number."""
    sign_bit: int
    """The mask of the sign, or 0 if the format is unsigned."""
    max_code: int
    overflow_code: int
    """The code of infinity. A format without one has that of NaN, or else saturates."""
    nan_code: int
    has_infinity: bool
    has_negative_zero: bool


@functools.cache
def _get_format(dtype: DType) -> _Format:
    info = dtypes.finfo(dtype)
    specials = np.array([float(info.max), np.inf, np.nan, -0.0], np.float32).astype(dtype)
    max_code, overflow_code, nan_code, negative_zero_code = specials.view(np.uint8).tolist()
    sign_bit = 1 << info.bits - 1 if float(info.min) < 0 else 0
    return _Format(
        info.nmant, info.minexp, sign_bit, max_code, overflow_code, nan_code,
        has_infinity=float(specials[1]) == np.inf, has_negative_zero=negative_zero_code == sign_bit,
    )  # fmt: skip


def shift_right_rounding(bits: Value, count: int) -> Value:
    """Return `bits >> count`, rounded to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count  # type: ignore[no-any-return]


def decode_minifloat(bits: Value, dtype: DType) -> Value:
    """Return the float32 value of the byte `bits`."""
    b, spec = bits.builder, _get_format(dtype)
    code = b.cast(bits, U32)
    magnitude = code & (spec.sign_bit - 1 if spec.sign_bit else 0xFF)
    shifted = b.bitcast(magnitude << _F32_MANTISSA_BITS - spec.mantissa_bits, F32)
    if spec.mantissa_bits:  # The product rebiases the exponent, of a subnormal number too.
        value = shifted * 2.0 ** (_F32_BIAS - 1 + spec.min_exponent)
    else:  # It has float32's exponents, and no zero.
        value = b.select(code.eq(0), 2.0**spec.min_exponent, shifted)
    value = b.select(magnitude > spec.max_code, np.nan, value)
    if spec.has_infinity:
        value = b.select(magnitude.eq(spec.overflow_code), np.inf, value)
    if not spec.sign_bit:
        return value
    value = b.select(code.eq(magnitude), value, -value)
    return value if spec.has_negative_zero else b.select(code.eq(spec.nan_code), np.nan, value)


def _round_magnitude(x: Value, spec: _Format) -> Value:
    """Return the code that is nearest to the non-negative `x`, without regard to overflow."""
    b, dropped_bits = x.builder, _F32_MANTISSA_BITS - spec.mantissa_bits
    bits = b.bitcast(x, U32)
    if not spec.mantissa_bits:  # Ties round up.
        code = (bits + (1 << dropped_bits - 1)) >> dropped_bits
        return b.select(x < 1.5 * 2.0**spec.min_exponent, 0, code)
    # The sum has the spacing of the subnormal numbers, so its low bits are their code.
    offset_exponent = spec.min_exponent + dropped_bits
    subnormal = b.bitcast(x + 2.0**offset_exponent, U32) - (
        offset_exponent + _F32_BIAS << _F32_MANTISSA_BITS
    )
    rebiased = bits - (_F32_BIAS - 1 + spec.min_exponent << _F32_MANTISSA_BITS)
    normal = shift_right_rounding(rebiased, dropped_bits)
    return b.select(x < 2.0**spec.min_exponent, subnormal, normal)


def encode_minifloat(x: Value, dtype: DType) -> Value:
    """Return the byte that stores the float32 `x`, rounded to nearest."""
    b, spec = x.builder, _get_format(dtype)
    code = _round_magnitude(abs(x), spec)
    code = b.select(code > spec.max_code, spec.overflow_code, code)
    if spec.sign_bit:
        signed = code | (b.bitcast(x, U32) >> 31) * spec.sign_bit
        code = signed if spec.has_negative_zero else b.select(code.eq(0), code, signed)
    else:
        code = b.select(x < 0 if spec.mantissa_bits else x <= 0, spec.nan_code, code)
    return b.cast(b.select(x.ne(x), spec.nan_code, code), U8)
