"""Type promotion and broadcasting checks for the operands of NumPy functions and operators."""

from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import PYTHON_SCALARS, Array, as_array, make_scalar
from pullback.core.dtypes import DType
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.strictness import has_mixed_ranks, promote_dtypes, violates_rank_promotion
from pullback.core.tracing import Tracer
from pullback.core.types import Shape, broadcast_shapes
from pullback.core.user_warnings import warn
from pullback.primitives.elementwise import convert

_COMPATIBLE_KINDS = {int: "iufc", float: "fc"}


def promote(function_name: str, *args: Any, inexact: bool = False) -> list[Array]:
    """Return `args` as arrays of their common dtype, which is floating or complex if `inexact`."""
    if len(args) == 2 and isinstance(x := args[0], Array):
        y, dtype = args[1], x.aval.dtype
        if not inexact or dtype.kind == "f":  # Fast paths for the most common operands.
            if isinstance(y, Array) and y.aval.dtype is dtype:
                return [x, y]
            if dtype.kind in _COMPATIBLE_KINDS.get(type(y), ""):
                return [x, make_scalar(y, dtype, True)]
    elif len(args) == 2 and type(args[0]) in _COMPATIBLE_KINDS and isinstance(args[1], Array):
        return promote(function_name, args[1], args[0], inexact=inexact)[::-1]
    # A Python scalar is converted directly to the common dtype, so that it is rounded once.
    operands = [x if type(x) in PYTHON_SCALARS else as_array(x, function_name) for x in args]
    dtype, is_weak = promote_dtypes(*map(get_dtype_and_weak_type, operands))
    if inexact:
        dtype = dtypes.to_inexact(dtype)
    return [
        make_scalar(x, dtype, is_weak) if not isinstance(x, Array)
        else x if x.dtype == dtype else convert(x, dtype, is_weak)
        for x in operands
    ]  # fmt: skip


def get_dtype_and_weak_type(x: Any) -> tuple[DType, bool]:
    """Return the dtype and the weak type flag of `x`, an array or a Python scalar."""
    if isinstance(x, Array):
        return x.aval.dtype, x.aval.weak_type
    return dtypes.get_default_dtype(type(x)), type(x) is not bool


def promote_operands(function_name: str, *args: Any, inexact: bool = False) -> list[Array]:
    """Promote `args` to a common dtype, and check that their shapes broadcast."""
    arrays = promote(function_name, *args, inexact=inexact)
    shape = arrays[0].aval.shape
    for x in arrays:
        if x.aval.shape != shape and x.aval.shape:
            check_broadcast_shape(function_name, args, arrays)
            break
    return arrays


def check_broadcast_shape(
    function_name: str, args: Sequence[Any], arrays: Sequence[Array]
) -> Shape:
    """Return the shape that `arrays` broadcast to. Errors name them after the original `args`."""
    shapes = [x.aval.shape for x in arrays]
    shape = broadcast_shapes(*shapes)
    if shape is not None and not violates_rank_promotion(shapes):
        return shape
    details = [
        (describe_operand(a, f"operand {i + 1}")[0], x.aval, describe_hidden_axis(x))
        for i, (a, x) in enumerate(zip(args, arrays))
    ]
    if shape is None:
        # As in JAX: arrays of one rank get the TypeError of lax.
        fix = "From the last axis back, sizes must be equal or 1. x[..., None] adds an axis of 1."
        message = f"{function_name} got incompatible shapes for broadcasting."
        raise make_error(
            ValueError if has_mixed_ranks(shapes) else TypeError, message, *details, fix=fix
        )
    rank_promotion = active.settings.numpy_rank_promotion
    message = f"{function_name} would add axes, and numpy_rank_promotion is {rank_promotion!r}."
    exception = make_error(ValueError, message, *details, fix="Add them yourself, as in x[None].")
    if rank_promotion == "raise":
        raise exception
    warn(str(exception), UserWarning)
    return shape


def require_real(
    function_name: str, *arrays: Array, error_type: type[Exception] = TypeError
) -> None:
    """Raise `error_type` if any of `arrays` is complex, which a real formula would mishandle."""
    for x in arrays:
        if x.aval.dtype.kind == "c":
            fix = "Take jnp.real or jnp.abs of it first."
            raise make_error(
                error_type,
                f"{function_name} needs real numbers, but got {x.dtype}.",
                describe_operand(x, "the operand"),
                fix=fix,
            )


def as_mask(function_name: str, where: Any) -> Array:
    """Return `where` as a boolean array. A numeric mask raises: 0 and -inf would be inverted."""
    mask = as_array(where, function_name)
    if mask.dtype != dtypes.bool_:
        fix = "Compare it with something, as in mask != 0."
        raise make_error(
            ValueError,
            f"{function_name} needs booleans as `where`.",
            describe_operand(mask, "the mask"),
            fix=fix,
        )
    return mask


def describe_hidden_axis(x: Array) -> str:
    """Return a note on the axis of `x` that an enclosing `vmap` hides, or "" if there is none."""
    return x.describe_context() if isinstance(x, Tracer) else ""
