"""Mutable arrays that work under every transform."""

from typing import Any

from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.types import ShapeDtypeStruct
from pullback.primitives.shapes import zeros
from pullback.transforms.refs import AbstractRef, Indexable, Ref, new_ref

__all__ = [
    "AbstractRef", "Ref", "addupdate", "empty_ref", "free_ref", "freeze", "get", "new_ref", "set",
    "swap",
]  # fmt: skip


def _check_ref(function_name: str, ref: object, cls: type = Indexable) -> None:
    if not isinstance(ref, cls):
        message = f"{function_name} needs a ref, but got {type(ref).__name__}."
        raise make_error(TypeError, message, fix="Create one with new_ref(array).")


def empty_ref(ty: Any, memory_space: Any = None, pin: bool = False) -> Ref:
    """Return a ref with the shape and dtype of `ty`, and unspecified values."""
    return new_ref(zeros(ShapeDtypeStruct(ty.shape, ty.dtype).aval))


def freeze(ref: Ref) -> Array:
    """Invalidate `ref`, and return its final value without a copy."""
    _check_ref("freeze", ref, Ref)
    return ref.freeze()


def free_ref(ref: Ref) -> tuple[()]:
    """Invalidate `ref`, and release its memory."""
    freeze(ref)
    return ()


def get(ref: Indexable, idx: Any = None) -> Array:
    """Return `ref[idx]`, by default all elements."""
    _check_ref("ref.get", ref)
    return ref[... if idx is None else idx]


def set(ref: Indexable, idx: Any, value: Any) -> None:
    """Perform `ref[idx] = value`. An `idx` of None selects all elements."""
    _check_ref("ref.set", ref)
    ref[... if idx is None else idx] = value


def swap(ref: Indexable, idx: Any, value: Any) -> Array:
    """Perform `ref[idx] = value`, and return the previous elements."""
    previous = get(ref, idx)
    set(ref, idx, value)
    return previous


def addupdate(ref: Indexable, idx: Any, x: Any) -> None:
    """Perform `ref[idx] += x`, where repeated indices accumulate."""
    _check_ref("ref.addupdate", ref)
    ref.addupdate(x, idx)
