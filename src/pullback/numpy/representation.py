"""Functions of the bit representation: signs, exponents, adjacent floats and raw bytes."""

from typing import Any

import numpy as np

from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DType
from pullback.core.errors import describe_operand, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.numpy.elementwise import (
    as_inexact_array,
    define_binary_function,
    define_unary_function,
    imag,
    real,
)
from pullback.numpy.joining import stack
from pullback.numpy.logic import clip, isfinite
from pullback.numpy.shapes import broadcast_arrays
from pullback.primitives.derivative_rules import define_function
from pullback.primitives.elementwise import (
    Bitcast,
    convert,
    make_complex,
    scalar_like,
    stop_gradient,
    where,
    widen_half,
)
from pullback.primitives.operators import promote_bool
from pullback.primitives.shapes import reshape

__all__ = ["frexp", "ldexp", "nextafter", "signbit", "spacing"]


def _get_signed_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def _as_real_float(function_name: str, x: ArrayLike) -> Array:
    array = as_inexact_array(function_name, x)
    if array.dtype.kind == "c":
        raise make_error(
            TypeError,
            f"{function_name} is not defined for complex numbers.",
            describe_operand(x, "the array"),
        )
    return array


def _compute_spacing(x: Array) -> Array:
    if x.dtype == np.float16:  # NumPy measures float16 towards +inf, and others away from zero.
        return nextafter(x, scalar_like(x, np.inf)) - x
    direction = where(signbit(x), scalar_like(x, -np.inf), np.inf)
    return nextafter(x, direction) - x


signbit = define_unary_function(
    "signbit", lambda x: Bitcast(_get_signed_dtype(x.dtype))(x) < 0, _as_real_float
)
nextafter = define_binary_function("nextafter", lambda x, y: lax.nextafter(*broadcast_arrays(x, y)))
spacing = define_unary_function(
    "spacing", lambda x: _compute_spacing(stop_gradient(x)), _as_real_float
)


def _apply_exponent(x: Array, exponent: Array) -> Array:
    """Return `x * 2**exponent`, in two steps because `2**exponent` may not be a normal float."""
    limits = np.finfo(x.dtype)
    bias = limits.maxexp - 1
    exponent = convert(clip(exponent, 2 - 2 * bias, 2 * bias), _get_signed_dtype(x.dtype))
    for half in exponent >> 1, exponent - (exponent >> 1):
        x = x * Bitcast(x.dtype)((half + bias) << limits.nmant)
    return x


def _compute_frexp(x: Array) -> tuple[Array, Array]:
    """Return the mantissa and exponent of `x`, in float32 if `x` is narrower."""
    x = widen_half(x)
    limits, is_finite_nonzero = np.finfo(x.dtype), isfinite(x) & (x != 0)
    bias, is_subnormal = limits.maxexp - 1, is_finite_nonzero & (abs(x) < float(limits.tiny))
    x = where(is_subnormal, x * 2.0**limits.nmant, x)
    biased_exponent = where(
        is_finite_nonzero, Bitcast(_get_signed_dtype(x.dtype))(abs(x)) >> limits.nmant, bias - 1
    )
    # Times 4, to stay normal.
    scale = Bitcast(x.dtype)((2 * bias + 1 - biased_exponent) << limits.nmant)
    exponent = convert(biased_exponent, dtypes.int32) - (bias - 1)
    return x * scale * 0.25, where(is_subnormal, exponent - limits.nmant, exponent)


def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """The mantissa, of magnitude from 0.5 up to 1, and the power of 2 of each element."""
    x = _as_real_float("frexp", x)
    mantissa, exponent = _compute_frexp(x)
    return convert(mantissa, x.dtype), exponent


def _compute_ldexp(x: Array, shift: Array) -> Array:
    mantissa, exponent = _compute_frexp(x)
    return _apply_exponent(mantissa, exponent + convert(shift, dtypes.int32))


_scale_by_power_of_two = define_function(
    "ldexp", _compute_ldexp, lambda x, shift, y: _compute_ldexp(scalar_like(x, 1), shift), None
)


def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2**x2` for integers `x2`, with no intermediate overflow or rounding."""
    x, shift = _as_real_float("ldexp", x1), promote_bool(as_array(x2, "ldexp"))
    if shift.dtype.kind not in "iu":
        raise make_error(
            ValueError, "ldexp needs integers as exponents.", describe_operand(x2, "the exponents")
        )
    shift = clip(convert(shift, dtypes.float32), -5000, 5000)
    wide = widen_half(x)  # It must hold `shift`.
    return convert(_scale_by_power_of_two(wide, convert(shift, wide.dtype)), x.dtype)


def view(x: Array, dtype: Any = None, type: Any = None, *extra_sizes: int) -> Array:
    """The same bytes as elements of `dtype`. The last axis grows or shrinks to hold them."""
    sizes = dtype if isinstance(dtype, tuple | list) else (dtype, type, *extra_sizes)
    sizes = [size for size in sizes if size is not None]
    if sizes and all(isinstance(size, int) for size in sizes):
        message = "view takes a dtype, as which it reinterprets the bytes, but got a shape."
        raise make_error(TypeError, message, fix=f"Write x.reshape({', '.join(map(str, sizes))}).")
    if type is not None or extra_sizes:
        raise make_error(NotImplementedError, "An array cannot be viewed as another class.")
    dtype = x.dtype if dtype is None else resolve_dtype(dtype)
    if dtype == x.dtype:
        return x
    get_width = dtypes.get_bit_width
    bit_count = (x.shape[-1] if x.ndim else 1) * get_width(x.dtype)
    count, extra_bits = divmod(bit_count, get_width(dtype))
    if extra_bits or (x.ndim == 0 and count > 1):
        message = f"The bytes along the last axis do not make whole elements of {dtype}."
        raise make_error(ValueError, message, describe_operand(x, "the array"))
    shape = (*x.shape[:-1], count) if x.ndim else ()
    if x.dtype.kind in "bc":
        x = stack([real(x), imag(x)], -1) if x.dtype.kind == "c" else convert(x, dtypes.uint8)
    if dtype.kind == "c":
        parts = reshape(view(reshape(x, [x.size]), dtypes.to_real(dtype)), (*shape, 2))
        return make_complex(parts[..., 0], parts[..., 1])
    storage_dtype = dtypes.uint8 if dtype.kind == "b" else dtype
    if (ratio := get_width(storage_dtype) // get_width(x.dtype)) > 1:
        x = reshape(x, (*shape, ratio))
    return convert(
        reshape(
            x if x.dtype == storage_dtype else lax.bitcast_convert_type(x, storage_dtype), shape
        ),
        dtype,
    )


def byteswap(x: Array) -> Array:
    """The array with the bytes of each number, or of each part of a complex one, reversed."""
    width = dtypes.to_real(x.dtype).itemsize
    raw = reshape(view(reshape(x, [x.size]), dtypes.uint8), (x.aval.nbytes // width, width))
    return reshape(view(reshape(raw[:, ::-1], [raw.size]), x.dtype), x.shape)
