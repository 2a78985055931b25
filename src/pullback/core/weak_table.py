"""A table of weak references that runs no Python code when a value is deallocated.

The containers of `weakref` remove entries in a Python callback. A pending signal's handler runs in
the next Python frame, and the interpreter discards an exception that leaves such a callback, so
they can lose a KeyboardInterrupt.
"""

import weakref
from collections.abc import Hashable
from typing import Any

from pullback.core.locks import intern_lock


class _KeyedReference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: Any


class WeakValueTable[K: Hashable, V]:
    """Maps keys to weakly referenced values. An insertion removes the entries of dead values."""

    def __init__(self) -> None:
        self._references: dict[K, _KeyedReference] = {}
        self._dead_references: list[_KeyedReference] = []

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def setdefault(self, key: K, value: V) -> V:
        """Return the live value of `key`, inserting `value` if there is none. Thread-safe."""
        with intern_lock:
            while self._dead_references:
                dead = self._dead_references.pop()
                if self._references.get(dead.key) is dead:
                    del self._references[dead.key]
            if (existing := self.get(key)) is not None:
                return existing
            reference = _KeyedReference(value, self._dead_references.append)
            reference.key = key
            self._references[key] = reference
            return value

    def discard(self, key: K) -> None:
        with intern_lock:
            self._references.pop(key, None)

    def clear(self) -> None:
        with intern_lock:
            self._references.clear()

    def values(self) -> list[V]:
        """Return the live values."""
        values = [reference() for reference in list(self._references.values())]
        return [value for value in values if value is not None]
