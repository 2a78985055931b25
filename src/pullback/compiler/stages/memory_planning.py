"""Assigns each buffer an offset in one arena. Buffers with disjoint live ranges share memory."""

import bisect
import heapq
import sys
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pullback.compiler import tuning
from pullback.compiler.stages.ir import Block, Buffer, Loop, NestedStage, Tiling

CACHE_LINE_BYTES = 64


def round_up(size: int, unit: int = CACHE_LINE_BYTES) -> int:
    return -(-size // unit) * unit


class _Request(NamedTuple):
    """The padded size and the live range of a buffer."""

    buffer: Buffer
    byte_count: int
    first: int
    last: int


def plan_memory(block: Block, preallocated: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer that is not `preallocated`, and the arena's bytes."""
    live_ranges, requests = _LiveRanges(), []
    live_ranges.visit_block(block)
    for buffer, (first, last) in live_ranges.ranges.items():
        if buffer not in preallocated and buffer not in live_ranges.views:
            byte_count = round_up(buffer.nbytes)
            # Padding gives buffers different page offsets, which avoids cache conflicts.
            byte_count += CACHE_LINE_BYTES * 3 * (byte_count % 4096 == 0 < byte_count)
            requests.append(_Request(buffer, byte_count, first, last))
    offsets, size = _allocate_in_time_order(requests)
    if size < tuning.MIN_SIZE_ORDERED_ARENA_BYTES:
        return offsets, size
    requests.sort(key=lambda x: -x.byte_count)
    large_offsets, large_size = _allocate_in_size_order(requests[: tuning.MAX_SIZE_ORDERED_BUFFERS])
    small_offsets, small_size = _allocate_in_time_order(requests[len(large_offsets) :], large_size)
    return (large_offsets | small_offsets, small_size) if small_size < size else (offsets, size)


def _allocate_in_time_order(
    requests: Iterable[_Request], base: int = 0
) -> tuple[dict[Buffer, int], int]:
    """First fit from offset `base`, which reuses memory that is still in cache."""
    offsets: dict[Buffer, int] = {}
    allocations: list[tuple[int, int, int]] = []  # A heap of (last use, start, end).
    free_list, size = _FreeList([(base, sys.maxsize)]), base
    for buffer, byte_count, first, last in sorted(requests, key=lambda x: x.first):
        while allocations and allocations[0][0] < first:
            free_list.release(*heapq.heappop(allocations)[1:])
        start = free_list.allocate(byte_count)
        heapq.heappush(allocations, (last, start, start + byte_count))
        offsets[buffer], size = start, max(size, start + byte_count)
    return offsets, size


def _allocate_in_size_order(requests: Iterable[_Request]) -> tuple[dict[Buffer, int], int]:
    """Give each of `requests`, largest first, the lowest free offset. This fragments less."""
    allocations: list[tuple[int, _Request]] = []  # Sorted by offset.
    for request in requests:
        start = 0
        for offset, other in allocations:
            if offset >= start + request.byte_count:
                break
            if other.first <= request.last and request.first <= other.last:
                start = max(start, offset + other.byte_count)
        bisect.insort(allocations, (start, request), key=lambda x: x[0])
    size = max(offset + x.byte_count for offset, x in allocations)
    return {x.buffer: offset for offset, x in allocations}, size


class _FreeList(list[tuple[int, int]]):
    """The sorted (start, end) of each free interval of the arena."""

    def allocate(self, size: int) -> int:
        index = next(n for n, (start, end) in enumerate(self) if end - start >= size)
        start, end = self[index]
        self[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def release(self, start: int, end: int) -> None:
        if start == end:
            return
        index = bisect.bisect(self, (start, end))
        if self[index][0] == end:
            end = self.pop(index)[1]
        if index and self[index - 1][1] == start:
            start = self.pop(index := index - 1)[0]
        self.insert(index, (start, end))


class _LiveRanges:
    """The first and last use of each buffer, in a numbering that includes nested stages."""

    def __init__(self) -> None:
        self.ranges: dict[Buffer, tuple[int, int]] = {}
        self.time = 0
        self.views: set[Buffer] = set()

    def record_uses(self, buffers: Collection[Buffer]) -> None:
        self.time += 1
        for buffer in buffers:
            self.ranges[buffer.base] = self.ranges.get(buffer.base, (self.time,))[0], self.time

    def visit_block(self, block: Block) -> None:
        for stage in block:
            if isinstance(stage, Tiling) and not stage.parallel:
                self.record_uses([*stage.reads, *stage.writes])
                # Parallel tiles have an arena for each thread instead.
                self.visit_block(stage.body)
                self.views.update(view.tile for view in (*stage.inputs, *stage.outputs))
            if not isinstance(stage, NestedStage) or isinstance(stage, Tiling):
                self.record_uses([*stage.reads, *stage.writes])
                continue
            self.record_uses(
                [
                    *stage.get_direct_reads(),
                    *(x for outputs in stage.get_block_outputs() for x in outputs),
                ]
            )
            start = self.time
            for inner in stage.get_blocks():
                self.visit_block(inner)
            # Buffers defined before the loop are live in every iteration.
            if isinstance(stage, Loop):
                used = [*stage.reads, *stage.writes]
                self.record_uses(
                    [x for x in used if self.ranges.get(x.base, (self.time,))[0] <= start]
                )
