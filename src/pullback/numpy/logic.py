"""Elementwise predicates and selection."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import make_error
from pullback.core.strictness import allow_rank_promotion
from pullback.core.types import broadcast_shapes
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.conventions import reject_out
from pullback.numpy.creation import asarray
from pullback.numpy.elementwise import (
    Unary,
    as_inexact_array,
    as_unpromoted_array,
    define_binary_function,
    define_unary_function,
    imag,
    real,
)
from pullback.primitives import arithmetic
from pullback.primitives.elementwise import apply_by_parts, convert, widen_small_float
from pullback.primitives.masks import masking_select
from pullback.primitives.promotion import (
    check_broadcast_shape,
    promote,
    promote_operands,
    require_real,
)
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import full

__all__ = [
    "allclose", "array_equal", "array_equiv", "clip", "fmax", "fmin", "heaviside", "isclose",
    "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "logical_not",
    "nan_to_num", "select", "where",
]  # fmt: skip


def as_bool_array(function_name: str, x: ArrayLike) -> Array:
    """Convert `x` to a boolean array that is true where `x` is nonzero."""
    return convert(as_array(x, function_name), dtypes.bool_)


def _reduce_all(x: Array) -> Array:
    return reduce("and", x, range(x.ndim))


def _define_float_predicate(
    name: str, predicate: Callable[[Array], Array], integer_result: bool
) -> Unary:
    """Define the function `name`: `predicate` for floats, and `integer_result` for integers.

    A complex number gives `integer_result` only if both of its parts do.
    """

    combine = arithmetic.bit_and if integer_result else arithmetic.bit_or

    def apply_predicate(x: Array) -> Array:
        if x.dtype.kind == "c":
            return combine(predicate(real(x)), predicate(imag(x)))
        if dtypes.is_inexact(x.dtype):
            return predicate(widen_small_float(x))
        return full(x.aval.with_dtype(dtypes.bool_), integer_result)

    return define_unary_function(name, apply_predicate, as_unpromoted_array)


isnan = _define_float_predicate("isnan", lambda x: x != x, False)
isinf = _define_float_predicate("isinf", lambda x: abs(x) == np.inf, False)
isfinite = _define_float_predicate("isfinite", lambda x: abs(x) < np.inf, True)
iscomplex = define_unary_function("iscomplex", lambda x: imag(x) != 0, as_unpromoted_array)
isreal = define_unary_function("isreal", lambda x: imag(x) == 0, as_unpromoted_array)
logical_not = define_unary_function("logical_not", arithmetic.bit_not, as_bool_array)

maximum = define_binary_function("maximum", arithmetic.maximum, inexact=False)
minimum = define_binary_function("minimum", arithmetic.minimum, inexact=False)


def _is_infinity(function_name: str, x: ArrayLike, out: None, infinity: float) -> Array:
    reject_out(function_name, out)
    x = as_array(x, function_name)
    if x.dtype.kind == "c":
        raise make_error(
            ValueError, f"{function_name} is not defined for complex numbers.", fix="Use isinf."
        )
    return as_inexact_array(function_name, x) == infinity


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether each element is +inf."""
    return _is_infinity("isposinf", x, out, np.inf)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether each element is -inf."""
    return _is_infinity("isneginf", x, out, -np.inf)


@cache_trace
def where(
    condition: ArrayLike, x: ArrayLike | None = None, y: ArrayLike | None = None, /, *,
    size: int | None = None, fill_value: Any = None,
) -> Any:  # fmt: skip
    """`x` where `condition` holds and `y` elsewhere; with neither, `nonzero(condition)`.

    Unlike in JAX, the branch not taken cannot turn a gradient into NaN.
    """
    mask = as_bool_array("where", condition)
    if x is None and y is None:
        return mask.nonzero(size=size, fill_value=fill_value)
    if x is None or y is None or size is not None or fill_value is not None:
        message = (
            "where takes either both x and y, or else neither and perhaps size and fill_value."
        )
        raise make_error(ValueError, message)
    arrays = mask, *promote("where", x, y)
    # As in JAX, `numpy_rank_promotion` does not apply.
    if broadcast_shapes(*[v.aval.shape for v in arrays]) is None:
        check_broadcast_shape("where", (condition, x, y), arrays)
    return masking_select(*arrays)


fmax = define_binary_function("fmax", lambda x, y: where((x > y) | isnan(y), x, y), inexact=False)
fmin = define_binary_function("fmin", lambda x, y: where((x < y) | isnan(y), x, y), inexact=False)


def _compute_heaviside(x: Array, value_at_zero: Array) -> Array:
    require_real("heaviside", x)
    y: Array = where(x == 0, value_at_zero, where(x < 0, 0, where(x > 0, 1, x)))
    return y


heaviside = allow_rank_promotion(define_binary_function("heaviside", _compute_heaviside))


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    """For each element, the choice whose condition is the first to hold, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        counts = f"{len(condlist)} and {len(choicelist)}"
        raise make_error(
            ValueError, f"select needs as many conditions as choices, and some: got {counts}."
        )
    result, *choices = promote("select", default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, choice, result)
    return result


@cache_trace
def clip(arr: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """`arr` limited to the range from `min` to `max`. Either may be None."""
    x = as_array(arr, "clip")
    x = x if min is None else maximum(min, x)
    x = x if max is None else minimum(max, x)
    if x.dtype.kind == "c":
        raise make_error(
            ValueError, "clip is not defined for complex numbers.", fix="Clip each part."
        )
    return x


@cache_trace
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """`x` with NaN replaced, and infinities too: by default with the largest finite numbers."""
    x = as_array(x, "nan_to_num")
    if x.dtype.kind == "c":
        return apply_by_parts(lambda part: nan_to_num(part, copy, nan, posinf, neginf))(x)
    if not dtypes.is_inexact(x.dtype):
        return x
    largest, y = float(dtypes.finfo(x.dtype).max), x
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    for mask, value in (isnan(x), nan), (x == np.inf, high), (x == -np.inf, low):
        y = where(mask, value, y)
    return convert(y, x.dtype, x.weak_type)


@cache_trace
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    x, y = promote_operands("isclose", a, b)
    if dtypes.get_kind(x.dtype) == "k":
        return x == y
    x, y = promote("isclose", x, y, inexact=True)
    close = (x == y) | (isfinite(y) & (abs(x - y) <= abs(y) * rtol + atol))
    return close | (isnan(x) & isnan(y) & equal_nan)


def allclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Whether `isclose` holds for every element."""
    return _reduce_all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and elements."""
    x, y = asarray(a1), asarray(a2)
    if x.shape != y.shape:
        return as_array(False)
    return _reduce_all((x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y)


@allow_rank_promotion
def array_equiv(a1: Any, a2: Any) -> Array:
    """Whether two arrays broadcast, and then have the same elements."""
    x, y = asarray(a1), asarray(a2)
    return as_array(False) if broadcast_shapes(x.shape, y.shape) is None else _reduce_all(x == y)
