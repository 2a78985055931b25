"""Operations on the bit representation of numbers."""

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.narrowing import resolve_dtype
from pullback.core.primitive import Linear, Tangent
from pullback.core.types import ArrayType, as_integer
from pullback.lax.operands import as_same_dtype, describe_argument, require_dtype_kind
from pullback.primitives.derivative_rules import DerivativeOverride
from pullback.primitives.elementwise import (
    Bitcast,
    Pointwise,
    convert,
    pass_through,
    scalar_like,
    select,
    where,
)
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import iota, reshape

__all__ = ["bitcast_convert_type", "mulhi", "nextafter", "reduce_precision"]


def get_unsigned_dtype(dtype: DType) -> DType:
    """Return the unsigned integer dtype with the same width as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def _bitcast_to_unsigned(x: Array) -> Array:
    return Bitcast(get_unsigned_dtype(x.dtype))(x)


def pack_bits(parts: Array, dtype: DType) -> Array:
    """Pack the last axis of `parts` into unsigned integers of `dtype`, least significant first."""
    width, words = dtypes.get_bit_width(parts.dtype), convert(_bitcast_to_unsigned(parts), dtype)
    if width < 8:  # The unused bits of an element's byte are arbitrary.
        words &= (1 << width) - 1
    return reduce("or", words << iota(parts.shape[-1], dtype=dtype) * width, [parts.ndim - 1])


def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """The bits of `operand`, read as `new_dtype`.

    A narrower dtype adds a last axis for each element's parts, the least significant first. A
    wider one takes such an axis away.
    """
    x, dtype = as_array(operand, "lax.bitcast_convert_type"), resolve_dtype(new_dtype)
    if x.dtype == dtype:
        return convert(x, dtype)
    if not {dtypes.get_kind(x.dtype), dtypes.get_kind(dtype)} <= set("iuf"):
        message = f"Cannot bitcast {x.dtype} to {dtype}: both must be integers or floats."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    old_width, new_width = dtypes.get_bit_width(x.dtype), dtypes.get_bit_width(dtype)
    unsigned_dtype = get_unsigned_dtype(dtype)
    if max(old_width, new_width) % min(old_width, new_width):
        message = f"Cannot bitcast {x.dtype} to {dtype}: neither width is a multiple of the other."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    if old_width > new_width:
        shifts = iota(old_width // new_width, dtype=get_unsigned_dtype(x.dtype)) * new_width
        x = convert(reshape(_bitcast_to_unsigned(x), (*x.shape, 1)) >> shifts, unsigned_dtype)
        if new_width < 8:
            x &= (1 << new_width) - 1
    elif old_width < new_width:
        if x.shape[-1:] != (new_width // old_width,):
            message = (
                f"To bitcast {x.dtype} to {dtype}, the last axis must have size "
                f"{new_width // old_width}."
            )
            raise make_error(ValueError, message, describe_argument(operand, "the operand"))
        x = pack_bits(x, unsigned_dtype)
    return Bitcast(dtype)(x)


_attach_operand_tangent = DerivativeOverride(
    "nextafter", "f", pass_through, [None, pass_through], formula=pass_through
)
"""Returns operand 0, with the tangent of operand 1."""


def nextafter(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Elementwise, the float next to `x1` in the direction of `x2`."""
    x, target = as_same_dtype("nextafter", x1, x2)
    require_dtype_kind("nextafter", x, "f", "real floating numbers")
    bits, sign = _bitcast_to_unsigned(x), 1 << (8 * x.dtype.itemsize - 1)
    stepped = select((x < target) == (x > 0), bits + 1, bits - 1)  # Bit patterns sort by magnitude.
    stepped = select(x == 0, _bitcast_to_unsigned(target) & sign | 1, stepped)
    result = Bitcast(x.dtype)(select(x == target, _bitcast_to_unsigned(target), stepped))
    return _attach_operand_tangent(where((x != x) | (target != target), np.nan, result), x)


def mulhi(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Elementwise, the high half of the double-width product of the integers `x` and `y`."""
    x, y = as_same_dtype("mulhi", x, y)
    dtype = require_dtype_kind("mulhi", x, "iu", "integers").dtype
    if dtype.itemsize < 8:
        wide_dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        return convert(convert(x, wide_dtype) * convert(y, wide_dtype) >> 8 * dtype.itemsize, dtype)
    # Long multiplication in base 2**32. The upper digits keep their signs, and no sum overflows.
    low_mask = 2**32 - 1
    carry = convert(
        _bitcast_to_unsigned(x & low_mask) * _bitcast_to_unsigned(y & low_mask) >> 32, dtype
    )
    first_partial = (x >> 32) * (y & low_mask) + carry
    second_partial = (x & low_mask) * (y >> 32) + (first_partial & low_mask)
    return (x >> 32) * (y >> 32) + (first_partial >> 32) + (second_partial >> 32)


@frozen
class ReducePrecision(Linear, Pointwise):
    """Rounding to a narrower float format. Tangents are rounded too, as by `astype`."""

    exponent_bits: int
    mantissa_bits: int

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [self(ct)]

    def decompose(self, x: Array) -> Array:
        finfo, bits = dtypes.finfo(x.dtype), _bitcast_to_unsigned(x)
        # Round to nearest, ties to even.
        if (dropped_bits := finfo.nmant - self.mantissa_bits) > 0:
            bits = (
                (bits + (bits >> dropped_bits & 1) + (2 ** (dropped_bits - 1) - 1))
                >> dropped_bits
                << dropped_bits
            )
        y = Bitcast(x.dtype)(bits)
        if self.exponent_bits < finfo.nexp:
            bias, zero = 2 ** (self.exponent_bits - 1) - 1, y * scalar_like(y, 0)
            y = select(abs(y) < 2.0 ** (1 - bias), zero, y)
            y = select(abs(y) >= 2.0 ** (bias + 1), y * np.inf, y)
        return select(x != x, x, y)


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round `operand` to a float format with `exponent_bits`, `mantissa_bits` and no subnormals.
    The dtype is unchanged.
    """
    x = require_dtype_kind("reduce_precision", operand, "f", "real floating numbers")
    exponent_bits, mantissa_bits = as_integer(exponent_bits), as_integer(mantissa_bits)
    if exponent_bits < 1 or mantissa_bits < 0:
        message = f"No float has {exponent_bits} exponent bits and {mantissa_bits} mantissa bits."
        raise make_error(ValueError, message)
    return ReducePrecision(exponent_bits, mantissa_bits)(x)
