"""The in-memory cache of executables and traces, bounded by bytes."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from pullback.core.devices import Executable
from pullback.core.graph import Graph

MAX_CACHE_BYTES = 256 << 20
_MIN_ENTRIES = 32
"""Entries retained regardless of size, so that a few huge programs do not thrash the cache."""
_BYTES_PER_NODE, _BYTES_PER_PROGRAM = 800, 56 << 10

_use_counter = itertools.count()


def estimate_memory_usage(graph: Graph) -> int:
    """Return the approximate size in bytes of `graph` and its machine code."""
    return _BYTES_PER_PROGRAM + _BYTES_PER_NODE * len(graph.list_all_nodes())


@dataclass(slots=True)
class _Entry[T]:
    value: T
    byte_count: int
    last_use: int


class Cache[T]:
    """An LRU cache that is limited to `MAX_CACHE_BYTES`.

    It needs no lock: each dict operation is atomic, and eviction recomputes `byte_count`.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.entries: dict[Hashable, _Entry[T]] = {}
        self.byte_count = 0

    def get(self, key: Hashable) -> T | None:
        if (entry := self.entries.get(key)) is None:
            return None
        entry.last_use = next(_use_counter)
        return entry.value

    def put(self, key: Hashable, value: T, byte_count: int) -> None:
        self.entries[key] = _Entry(value, byte_count, next(_use_counter))
        self.byte_count += byte_count
        if self.byte_count > MAX_CACHE_BYTES:
            self.byte_count = 0
            newest_first = sorted(self.entries.copy().items(), key=lambda item: -item[1].last_use)
            for rank, (key, entry) in enumerate(newest_first):
                if (
                    rank < _MIN_ENTRIES
                    or self.byte_count + entry.byte_count <= MAX_CACHE_BYTES * 3 // 4
                ):
                    self.byte_count += entry.byte_count
                else:
                    self.entries.pop(key, None)


programs = Cache[Executable]()
clear = programs.clear
