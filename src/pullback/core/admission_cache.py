"""A bounded cache for fast paths that cost more to build than one run of the slow path."""

from collections.abc import Callable, Hashable
from typing import Any

from pullback.core.weak_table import WeakValueTable


class AdmissionCache[T]:
    """A cache that builds a key's value only after `admission_threshold` misses on that key."""

    admission_threshold = 8
    """The miss count at which the slow path has cost about as much as building the value."""

    def __init__(self, capacity: int = 256) -> None:
        self.capacity = capacity
        self.entries: dict[Hashable, T | None] = {}
        self._miss_counts: dict[int, int] = {}  # By hash, so that rare keys are not kept alive.
        _all_caches.setdefault(id(self), self)

    def get_or_build(
        self, key: Hashable, build: Callable[..., T | None], *args: Any, force: bool = False
    ) -> T | None:
        """Return the cached `build(*args)`, or None until `key` is admitted. `force` admits it."""
        if (cached := self.entries.get(key, self)) is not self:
            return cached  # type: ignore[return-value]
        key_hash = hash(key)
        if (count := self._miss_counts.pop(key_hash, 0)) < self.admission_threshold and not force:
            # Too many distinct keys to be worth caching.
            if len(self._miss_counts) >= self.capacity:
                self._miss_counts.clear()
            self._miss_counts[key_hash] = count + 1
            return None
        if len(self.entries) >= self.capacity:
            self.entries.clear()
        value = self.entries[key] = build(*args)
        return value


_all_caches = WeakValueTable[int, AdmissionCache[Any]]()


def clear_admission_caches() -> None:
    for cache in _all_caches.values():
        cache.entries.clear()
