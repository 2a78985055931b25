"""Deletion, by `Array.delete` or by donation, of an array to which references remain.

A deleted array changes class, so live arrays need no flag and no check. Arrays may share their
immutable storage, which is freed when the last of them is deleted or collected.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, NoReturn

from pullback.core import hooks
from pullback.core.array import Array, Concrete
from pullback.core.errors import ConcretizationTypeError, make_error
from pullback.core.source_info import get_current_source
from pullback.core.tracing import EAGER, Tracer, tracing


def _iterate_storage_slots(cls: type[Array]) -> Iterator[str]:
    """Yield the names of the slots that `cls` adds to `Array`, except overridden ones."""
    for base in cls.__mro__[: cls.__mro__.index(Array)]:
        for name in vars(base).get("__slots__", ()):
            if isinstance(getattr(cls, name), MemberDescriptorType):
                yield name


def _raise_deleted(x: Array, *args: Any) -> NoReturn:
    with contextlib.suppress(AttributeError, TypeError):  # Only a donation fills this slot.
        source = vars(Concrete)["values"].__get__(x)
        raise make_error(
            RuntimeError,
            f"Array has been deleted: this {x.aval} was donated.",
            ("donated at", source),
            fix="Use that call's result instead, or pass it x.copy(), or do not donate it.",
        )
    message = f"Array has been deleted: the values of this {x.aval} are not available."
    raise make_error(RuntimeError, message, fix="Call .delete() only after its last use.")


@functools.cache
def _make_deleted_class(cls: type[Array]) -> type[Array]:
    """Return a subclass of `cls`, with the same layout, whose storage raises on access."""
    members: dict[str, Any] = dict.fromkeys(
        ["device", *_iterate_storage_slots(cls)], property(_raise_deleted)
    )
    members |= {
        "__slots__": (),
        "__module__": __name__,
        "concretize": _raise_deleted,
        "is_deleted": lambda x: True,
        "__repr__": lambda x: f"Array({x.aval}, deleted)",
    }
    return type(cls.__name__, (cls,), members)


DeletedConcrete = _make_deleted_class(Concrete)
"""`runtime.python_entry` gives a donated array this class, and the call's `Source` as `values`."""


def delete(x: Array) -> None:
    """Release the array's memory. It keeps its shape and dtype, and any other use raises."""
    if isinstance(x, Tracer):
        message = f"Cannot delete a traced {x.aval}: it has no memory of its own."
        raise make_error(ConcretizationTypeError, message, fix="Delete it outside the transform.")
    if not x.is_deleted():
        cls: type = type(x)
        # The class changes first: compiled code on another thread checks only that.
        x.__class__ = _make_deleted_class(cls)
        for name in _iterate_storage_slots(cls):
            getattr(cls, name).__delete__(x)


def delete_donated(x: Array) -> None:
    """Like `delete`, but an error about `x` names the user's current line as its donation."""
    delete(x)
    if isinstance(x, Concrete):
        vars(Concrete)["values"].__set__(x, get_current_source())


def is_deleted(x: Array) -> bool:
    """Whether the array was donated, or `delete` was called on it."""
    return False


def copy_array(x: Array) -> Array:
    """Return `share_storage(x)`, or `x` under a transform: a tape identifies arrays by `id`."""
    return x if tracing.trace is not EAGER or isinstance(x, Tracer) else share_storage(x)


def share_storage(x: Array) -> Array:
    """Return an array that shares the storage of `x`, and stays valid if `x` is deleted."""
    if x.is_deleted():
        _raise_deleted(x)
    cls: type = type(x)
    duplicate: Array = object.__new__(cls)
    for name in _list_slots(cls):
        setattr(duplicate, name, getattr(x, name))
    return duplicate


@functools.cache
def _list_slots(cls: type[Array]) -> tuple[str, ...]:
    return "aval", *_iterate_storage_slots(cls)


hooks.add_members(
    Array,
    {
        "delete": delete,
        "is_deleted": is_deleted,
        "__copy__": copy_array,
        "__deepcopy__": lambda x, memo: copy_array(x),
    },
)
