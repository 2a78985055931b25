"""Comparing the Python values that a compiled program depends on."""

import struct
from collections.abc import Hashable
from typing import Any

import numpy as np

from pullback.core.array import Concrete


def compute_fingerprint(value: Any) -> Any:
    """Return a comparison key for `value` that distinguishes 1, 1.0 and True, and 0.0 from -0.0.

    Those are equal in Python, but trace to different programs. Arrays compare by their bits.
    """
    value_type = type(value)
    if value_type is str or value is None:
        return value
    if value_type is float:
        return value_type, struct.pack("d", value)
    if value_type is complex:
        return value_type, struct.pack("dd", value.real, value.imag)
    if value_type is list or isinstance(value, tuple):
        return value_type, *map(compute_fingerprint, value)
    if value_type is dict:
        return value_type, {key: compute_fingerprint(item) for key, item in value.items()}
    if isinstance(value, Concrete):
        return value.aval, value.values.tobytes()
    if isinstance(value, (np.ndarray, np.generic)):
        return value_type, value.dtype, value.shape, value.tobytes()
    return value_type, value


def compute_hashable_key(value: Any) -> Hashable:
    """Return a hashable fingerprint of any `value`."""
    key = compute_fingerprint(value)
    try:
        hash(key)
    except TypeError:  # It is mutable, so its key must never match.
        return object()
    return key  # type: ignore[no-any-return]


class Static(Hashable):
    """A pytree node's auxiliary data, possibly unhashable, compared by `compute_fingerprint`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and (
            self.value is other.value
            or compute_fingerprint(self.value) == compute_fingerprint(other.value)
        )

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)
