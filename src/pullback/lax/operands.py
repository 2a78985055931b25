"""Argument validation for `lax` functions, which do not promote dtypes."""

from collections.abc import Callable
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, as_array, get_aval
from pullback.core.errors import ErrorDetail, get_display_name, make_error
from pullback.core.types import as_integers
from pullback.primitives.promotion import check_broadcast_shape, promote
from pullback.transforms.vmap import vmap


def describe_argument(operand: Any, role: str, *remarks: object) -> ErrorDetail:
    """Return an error detail line for `operand`, which may be an array, a NumPy array or a
    scalar.
    """
    return get_display_name(operand, role), get_aval(operand), *remarks


def as_same_dtype(function_name: str, *operands: Any) -> list[Array]:
    """Return `operands` as arrays of one dtype. Only weak types, such as Python scalars, are
    promoted.
    """
    arrays = promote(f"lax.{function_name}", *operands)
    dtype = arrays[0].aval.dtype
    for x, promoted in zip(operands, arrays):
        if x is promoted or isinstance(x, (int, float, complex)):
            continue
        aval = get_aval(x)
        if aval.dtype != dtype and not aval.weak_type:
            details = [describe_argument(x, f"operand {i + 1}") for i, x in enumerate(operands)]
            fix = f"Convert with .astype('{dtype}'): unlike jax.numpy, lax does not promote."
            raise make_error(
                TypeError,
                f"lax.{function_name} needs operands of the same dtype.",
                *details,
                fix=fix,
            )
    return arrays


def require_dtype_kind(function_name: str, operand: Any, kinds: str, description: str) -> Array:
    """Return `operand` as an array. Unless its dtype kind is in `kinds`, raise with
    `description`.
    """
    x = as_array(operand, f"lax.{function_name}")
    if dtypes.get_kind(x.dtype) not in kinds:
        message = f"lax.{function_name} needs {description}."
        raise make_error(
            TypeError, message, describe_argument(operand, "got"), fix="Convert it with .astype()."
        )
    return x


def as_float_operands(function_name: str, *operands: Any) -> list[Array]:
    """Return `operands` as real floating-point arrays of one dtype, whose shapes broadcast."""
    arrays = as_same_dtype(function_name, *operands)
    if len(arrays) > 1:
        check_broadcast_shape(f"lax.{function_name}", operands, arrays)
    require_dtype_kind(function_name, arrays[0], "f", "real floats")
    return arrays


def parse_per_axis_ints(
    function_name: str,
    name: str,
    argument: Any,
    axis_count: int,
    min_value: int | None = 1,
    axes_description: str = "axes",
) -> tuple[int, ...]:
    """Parse the argument `name` as `axis_count` integers of at least `min_value`. None means
    ones.
    """
    if argument is None:
        return (1,) * axis_count
    values = as_integers(argument)
    if len(values) != axis_count:
        message = (
            f"lax.{function_name} needs `{name}` for each of {axis_count} {axes_description}, but "
            f"got {values}."
        )
        raise make_error(TypeError, message)
    if min_value is not None and min(values, default=min_value) < min_value:
        raise make_error(
            TypeError,
            f"lax.{function_name} needs `{name}` of {min_value} or more, but got {values}.",
        )
    return values


def parse_distinct_axes(
    function_name: str, name: str, argument: Any, ndim: int, error_type: type[Exception] = TypeError
) -> tuple[int, ...]:
    """Parse the argument `name` as distinct axes in `range(ndim)`, or raise `error_type`."""
    axes = as_integers(argument)
    if len(set(axes)) < len(axes) or not all(0 <= axis < ndim for axis in axes):
        message = (
            f"lax.{function_name} needs `{name}` to be distinct axes in range({ndim}), but got "
            f"{axes}."
        )
        raise make_error(error_type, message)
    return axes


def vectorize_scalar_function(f: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    """Vectorize the scalar function `f` over arrays of rank `ndim`."""
    for _ in range(ndim):
        f = vmap(f)
    return f
