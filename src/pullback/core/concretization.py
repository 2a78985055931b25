"""Converting a concrete array to a Python or NumPy value."""

from typing import Any

import numpy as np

from pullback.core import dtypes, errors, hooks
from pullback.core.array import Array, Values
from pullback.core.errors import describe_operand, make_error

TO_BOOL, TO_INT, TO_NUMPY = "branch on", "take int() of", "give numpy"
TO_INDEX = "take a size or an index from"
"""The `action` strings that tracers handle specially. They appear in error messages."""


def _to_python_scalar(x: Array, error_type: type[Exception], action: str) -> Any:
    values = x.concretize(error_type, action)
    if values.ndim:
        message = f"Cannot {action} an array that has axes."
        raise make_error(
            TypeError,
            message,
            describe_operand(x, "the array"),
            fix="Index it, or reduce it, first.",
        )
    if values.dtype.kind == "c" and action != "take complex() of":
        fix = "Take jnp.real or jnp.abs of it first."
        raise make_error(
            TypeError, f"Cannot {action} a complex number.", describe_operand(x, "it"), fix=fix
        )
    return values.item()


def __bool__(x: Array) -> bool:
    if x.aval.size != 1:
        message = f"The truth value of an array of {x.aval.size} elements is ambiguous."
        raise make_error(
            ValueError, message, describe_operand(x, "the array"), fix="Use .any() or .all()."
        )
    return bool(x.concretize(errors.TracerBoolConversionError, TO_BOOL))


def __int__(x: Array) -> int:
    return int(_to_python_scalar(x, errors.ConcretizationTypeError, TO_INT))


def __float__(x: Array) -> float:
    return float(_to_python_scalar(x, errors.ConcretizationTypeError, "take float() of"))


def __complex__(x: Array) -> complex:
    return complex(_to_python_scalar(x, errors.ConcretizationTypeError, "take complex() of"))


def __index__(x: Array) -> int:
    if dtypes.get_kind(x.dtype) not in "iu":
        raise make_error(
            TypeError,
            "Only an integer scalar can be a size, an axis or an index.",
            describe_operand(x, "the array"),
            fix="" if x.ndim else "Use // for /, or .astype(int).",
        )
    return int(_to_python_scalar(x, errors.TracerIntegerConversionError, TO_INDEX))


def __array__(x: Array, dtype: Any = None, copy: bool | None = None) -> Values:
    values = x.concretize(errors.TracerArrayConversionError, TO_NUMPY)
    if not values.nbytes:
        return np.array(np.ndarray(values.shape, values.dtype, b""), dtype, copy=copy)
    # A view of a read-only memoryview cannot be made writable again, as a plain view can.
    # Only `frombuffer` keeps the memoryview: `ndarray` would look through it to its owner.
    readonly = np.frombuffer(values.reshape(-1).view(np.uint8).data.toreadonly(), values.dtype)
    return np.array(readonly.reshape(values.shape), dtype, copy=copy)


def item(x: Array, *index: int) -> Any:
    """Return one element as a Python scalar."""
    values = x.concretize(errors.ConcretizationTypeError, "take .item() of")
    try:
        return values.item(*index)
    except (ValueError, IndexError) as cause:
        fix = "Reduce it first, as with .mean(), or use .tolist()."
        raise make_error(
            type(cause), f".item(): {cause}.", describe_operand(x, "it"), fix=fix
        ) from None


def tolist(x: Array) -> Any:
    """Return the elements as nested Python lists."""
    return x.concretize(errors.ConcretizationTypeError, "take .tolist() of").tolist()


_METHODS = __bool__, __int__, __float__, __complex__, __index__, __array__, item, tolist
hooks.add_members(Array, {method.__name__: method for method in _METHODS})
