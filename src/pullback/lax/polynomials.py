"""Fused multiply-add and polynomial evaluation."""

from collections.abc import Sequence

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import make_error
from pullback.core.types import as_integer
from pullback.lax.operands import (
    as_float_operands,
    describe_argument,
    require_dtype_kind,
)
from pullback.primitives import arithmetic
from pullback.primitives.elementwise import convert, scalar_like
from pullback.primitives.promotion import check_broadcast_shape, promote
from pullback.primitives.shapes import broadcast_to

__all__ = ["fma", "fmuladd", "one_minus_square", "polynomial"]


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """Elementwise, `a * b + c` with one rounding. As in JAX on a CPU, it takes no 16-bit floats."""
    arrays = as_float_operands("fma", a, b, c)
    if dtypes.is_half(arrays[0].dtype):
        message = "lax.fma needs float32 or float64."
        fix = "lax.fmuladd takes 16-bit floats, and may round twice."
        raise make_error(TypeError, message, describe_argument(arrays[0], "got"), fix=fix)
    return arithmetic.fma(*arrays)


def fmuladd(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """Elementwise, `a * b + c` with one rounding or two, whichever is quicker."""
    return arithmetic.fmuladd(*as_float_operands("fmuladd", a, b, c))


def one_minus_square(x: ArrayLike) -> Array:
    """Elementwise, `1 - x * x`. The value is accurate near 1 and -1, and the derivative near 0."""
    return arithmetic.one_minus_square(require_dtype_kind("one_minus_square", x, "iufc", "numbers"))


def polynomial(x: ArrayLike, coeffs: Sequence[ArrayLike], *, unroll: int | None = None) -> Array:
    """`coeffs[0] + coeffs[1] * x + coeffs[2] * x**2 + ...`, in the dtype of `x`.

    Horner's rule is fully unrolled regardless of `unroll`, so that it fuses with adjacent
    operations.
    """
    if unroll is not None:
        as_integer(unroll)
    if not isinstance(coeffs, Sequence) and not getattr(coeffs, "ndim", 0):
        message = "lax.polynomial needs a sequence of coefficients."
        raise make_error(TypeError, message, fix="List them from the constant term up.")
    operands = [x, *coeffs]
    point, terms = require_dtype_kind("polynomial", x, "iufc", "numbers"), operands[1:]
    if point.weak_type:
        point, *arrays = promote("lax.polynomial", *operands)
    else:
        arrays = [_convert_coefficient(term, point) for term in terms]
    shape = check_broadcast_shape("lax.polynomial", operands, [point, *arrays])
    total = arithmetic.evaluate_polynomial(point, arrays or [scalar_like(point, 0)])
    return broadcast_to(convert(total, point.dtype, point.weak_type), shape)


def _convert_coefficient(coefficient: ArrayLike, x: Array) -> Array:
    if type(coefficient) is float and dtypes.is_inexact(x.dtype):
        return scalar_like(x, coefficient)
    return convert(as_array(coefficient, "lax.polynomial"), x.dtype)
