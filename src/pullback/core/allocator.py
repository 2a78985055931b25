"""Memory for large arrays, reused once they die.

The first touch of a fresh page costs more than most kernels spend on it, and malloc hands large
blocks back to the system at once.

No Python code runs when an array is deallocated: a pending signal's handler would run there, and
the interpreter would discard its exception. So the weakref callback is composed of built-ins.

A callback cannot wait for a lock either, so threads share only lists and dicts, whose methods are
atomic even without the GIL, and iterate over copies.
"""

import contextlib
import functools
import itertools
import math
import mmap
import operator
import weakref
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.core import operating_system
from pullback.core.errors import make_error

MIN_POOLED_BYTES = 128 << 10
"""Below this size, malloc reuses memory well by itself."""
_MAX_IDLE_BYTES = 512 << 20
"""The limit on the pool, besides the largest reservation."""
_MAX_BLOCK_BYTES = 2 * operating_system.get_physical_memory_bytes()
"""An overcommitting system would grant more, and kill the process when the pages are touched."""
_MAX_IDLE_BLOCKS = 1024
_PAGE_BYTES = 4096

_MIN_BYTES_FOR_EVICTION = 1 << 20
"""Enforcing the limit takes microseconds, so only one in 17 smaller blocks does when it dies."""
_MIN_BYTES_FOR_LARGER_BLOCK = 32 << 20
_MAX_IDLE_FRACTION_OF_RLIMIT = 1 / 16


class Block(mmap.mmap):
    """The memory of one array. Views refer to that array, and not to its block."""

    __slots__ = ("array_reference",)
    array_reference: weakref.ref[Any]


_free_blocks: list[Block] = []
"""The idle blocks, oldest first."""
_idle_byte_cap = [_MAX_BLOCK_BYTES]
_evicted_sizes: list[int] = []
"""The sizes of the blocks that were unmapped to make room for others."""
_reserved_bytes = {0: 0}
"""The reservation of each live owner, by its `id`."""
_owner_references: dict[int, weakref.ref[Any]] = {}
_allocated_bytes = [0]
# Equal page offsets would cause cache-set conflicts and 4K aliasing between arrays.
_PAGE_OFFSETS = tuple(range(0, _PAGE_BYTES, 9 * 64))
_allocation_counter = itertools.count()
_length_limiter = map(_free_blocks.__delitem__, repeat(slice(-_MAX_IDLE_BLOCKS)))


def _build_evictor() -> Iterator[object]:
    """Return an endless iterator of built-ins, each step of which does the following.

    limit = min(_idle_byte_cap[0], _MAX_IDLE_BYTES + max(_reserved_bytes.values()))
    while sum(map(len, _free_blocks)) > limit:
        del _free_blocks[:1]
    """
    idle_bytes = map(sum, map(functools.partial(map, len), map(list.copy, repeat(_free_blocks))))
    reservations = map(dict.values, map(dict.copy, repeat(_reserved_bytes)))
    requested_bytes = map(_MAX_IDLE_BYTES.__add__, map(max, reservations))
    byte_limits = map(min, map(operator.itemgetter(0), repeat(_idle_byte_cap)), requested_bytes)
    conditions = map(operator.gt, idle_bytes, byte_limits)
    loops = map(functools.partial(itertools.takewhile, bool), repeat(conditions))
    deletions = map(_free_blocks.__delitem__, repeat(slice(1)))
    return map(list, map(zip, loops, repeat(deletions)))


_evictor = _build_evictor()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], is_temporary: bool = False) -> NDArray[Any]:
    """Like `numpy.empty`. A large array starts on a cache line.

    An array that `is_temporary` may occupy a larger block, so workspaces of all sizes share one.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    granularity = max(_PAGE_BYTES, 1 << size.bit_length() - 4)  # Size classes allow block reuse.
    block_bytes = -(-(size + _PAGE_BYTES) // granularity) * granularity
    try:
        block = _take_free_block(block_bytes)
        if block is None and is_temporary and size >= _MIN_BYTES_FOR_LARGER_BLOCK:
            larger_sizes = (n for n in map(len, _free_blocks.copy()) if n > block_bytes)
            block = _take_free_block(min(larger_sizes, default=0))
        block = block or _map_block(block_bytes)
    except (OSError, OverflowError):
        message = f"Cannot allocate {size / 2**30:.1f} GiB for an array of {dtype} {list(shape)}."
        raise make_error(MemoryError, message) from None
    _allocated_bytes[0] += block_bytes
    allocation_index = next(_allocation_counter)
    offset = _PAGE_OFFSETS[allocation_index % len(_PAGE_OFFSETS)]
    # NumPy makes every view of this array refer to it, so it dies last.
    array: NDArray[Any] = np.ndarray(shape, dtype, block, offset)
    release_steps: Iterator[object] = zip(map(_free_blocks.append, [block]), _length_limiter)
    if block_bytes > _MIN_BYTES_FOR_EVICTION or allocation_index % 17 == 0:
        release_steps = zip(release_steps, _evictor)
    block.array_reference = weakref.ref(array, functools.partial(next, release_steps))
    return array


def _take_free_block(size: int) -> Block | None:
    for block in reversed(_free_blocks.copy()):
        if len(block) == size:
            try:
                _free_blocks.remove(block)
            except ValueError:  # Another thread took it first.
                continue
            return block
    return None


def _map_block(size: int) -> Block:
    if size > _MAX_BLOCK_BYTES:
        raise OverflowError
    try:
        _evicted_sizes.remove(size)  # The program repeats, so it needs the idle blocks again.
    except ValueError:
        _trim_pool(0 if size > _MAX_IDLE_BYTES // 2 else _MAX_IDLE_BYTES)
    _idle_byte_cap[0] = _compute_idle_byte_cap()
    try:
        block = Block(-1, size, mmap.MAP_PRIVATE)
    except OSError:  # Idle blocks count towards the limits on address space and committed memory.
        _free_blocks.clear()
        block = Block(-1, size, mmap.MAP_PRIVATE)
    operating_system.request_huge_pages(block)
    return block


def _trim_pool(max_bytes: int) -> None:
    """Unmap the oldest idle blocks, until they total at most `max_bytes`."""
    excess_bytes = sum(map(len, _free_blocks.copy())) - max_bytes
    with contextlib.suppress(IndexError):  # Another thread may empty the pool.
        while excess_bytes > 0:
            _evicted_sizes.append(size := len(_free_blocks.pop(0)))
            excess_bytes -= size
    del _evicted_sizes[:-_MAX_IDLE_BLOCKS]


def release_idle_memory() -> None:
    _free_blocks.clear()


def get_allocated_bytes() -> int:
    """Return the total size of the pooled blocks that have been handed out so far."""
    return _allocated_bytes[0]


def reserve(owner: object, byte_count: int) -> None:
    """Let the pool keep `byte_count` more bytes for as long as `owner` is alive."""
    if (key := id(owner)) not in _owner_references:
        removals = (map(table.pop, [key]) for table in (_reserved_bytes, _owner_references))
        release_steps = zip(*removals, _evictor)
        _owner_references[key] = weakref.ref(owner, functools.partial(next, release_steps))
    _reserved_bytes[key] = max(byte_count, _reserved_bytes.get(key, 0))


def _compute_idle_byte_cap() -> int:
    """Keep the pool small under a resource limit: a failing malloc cannot release idle blocks."""
    caps = [int(n * _MAX_IDLE_FRACTION_OF_RLIMIT) for n in operating_system.get_memory_limits()]
    return min([_MAX_BLOCK_BYTES // 4, *caps])


def copy_array(values: NDArray[Any]) -> NDArray[Any]:
    if values.nbytes < MIN_POOLED_BYTES:
        return values.copy()
    copy = empty(values.shape, values.dtype)
    copy_into(copy, values)
    return copy


def copy_into(destination: NDArray[Any], values: NDArray[Any]) -> None:
    """Copy `values` to `destination`. NumPy spends 10 ns per non-contiguous row, so short rows are
    copied by column.
    """
    width = destination.shape[-1] if destination.ndim > 1 else 0
    is_short = 1 < width <= 4 and width * destination.itemsize <= 24
    if is_short and any(x.strides[-2] != width * x.strides[-1] for x in (destination, values)):
        for column in range(width):
            destination[..., column] = values[..., column]
    else:
        destination[...] = values
