"""Validation and dtype promotion for the arguments of special functions."""

import functools
from collections.abc import Callable
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, make_scalar
from pullback.core.errors import describe_operand, make_error
from pullback.core.strictness import promote_dtypes
from pullback.primitives.elementwise import convert
from pullback.primitives.promotion import get_dtype_and_weak_type, promote_operands


def promote_to_floats(function_name: str, *args: ArrayLike) -> list[Array]:
    """Promote `args` to their common floating dtype. Their shapes must broadcast."""
    return promote_operands(function_name, *args, inexact=True)


def compute_in_float32[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """Decorate `function` so that 16-bit arguments are computed in float32 and rounded once."""

    def is_half(x: Any) -> bool:
        return hasattr(x, "dtype") and dtypes.is_half(x.dtype)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Array:
        values = [*args, *kwargs.values()]
        if not any(map(is_half, values)):
            return function(*args, **kwargs)
        name = function.__name__
        arrays = [as_array(x, name) for x in values if hasattr(x, "dtype")]
        scalars = [x for x in values if type(x) in (float, complex)]
        dtype, is_weak = promote_dtypes(*map(get_dtype_and_weak_type, arrays + scalars))
        if not dtypes.is_half(dtype):
            return function(*args, **kwargs)

        def widen_to_float32(x: Any) -> Any:
            x = make_scalar(x, dtype, True) if type(x) is float else x
            return convert(as_array(x, name), dtypes.float32) if is_half(x) else x

        y = function(
            *map(widen_to_float32, args), **{key: widen_to_float32(x) for key, x in kwargs.items()}
        )
        return convert(y, dtype, is_weak)

    return wrapper


def require_integer_array(function_name: str, parameter_name: str, value: ArrayLike) -> Array:
    """Return `value` as an array, or raise `ValueError` if its dtype is not an integer."""
    x = as_array(value, function_name)
    if dtypes.get_kind(x.dtype) not in "iu":
        message = f"{function_name} needs integers as `{parameter_name}`."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, parameter_name),
            fix="Convert it with .astype(int).",
        )
    return x
