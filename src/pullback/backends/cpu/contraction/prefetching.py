"""Software prefetch of the memory that a contraction task accesses next.

Packing and the epilogue wait for memory, whereas the microkernel leaves it idle. So before each
block, a task lists the cache lines that it needs afterwards, and the microkernel prefetches a few
of them at regular intervals. A streamed operand is prefetched at every step instead.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.panels import Panel, StreamedPanel, TileOffset
from pullback.backends.cpu.contraction.schedule import Schedule, Sizes
from pullback.compiler.stages.ir import Buffer
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES
from pullback.expr.nodes import AffineExpr, IterVar
from pullback.loops.ir import I64, POINTER, Value
from pullback.loops.target import Target

_ENTRY_BYTES = POINTER.element_bytes
_ENTRIES_PER_STORE = 4


class Dimension(NamedTuple):
    size: int
    byte_stride: int


class Footprint(NamedTuple):
    """The cache lines that one block accesses in `buffer`."""

    buffer: Buffer
    start: AffineExpr
    """The lowest offset, if each iteration variable is the block's origin along its axis."""
    dimensions: tuple[Dimension, ...]
    """Innermost first. That one counts the cache lines of a contiguous range."""

    @property
    def line_count(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions)


def find_footprints(
    accesses: Iterable[tuple[Buffer, AffineExpr]], blocks: Sizes, target: Target
) -> list[Footprint]:
    """Return the footprints worth prefetching of `accesses`, which are buffers and offsets."""
    footprints = [
        _make_footprint(buffer, offset, blocks)
        for buffer, offset in dict.fromkeys(accesses)
        if buffer.nbytes > tuning.MIN_PREFETCHED_BUFFER_L2_RATIO * target.l2_bytes
        and all(isinstance(term, IterVar) for term, _ in offset.terms)
    ]
    max_bytes = tuning.MAX_PREFETCHED_BLOCK_L2_RATIO * target.l2_bytes
    return [x for x in footprints if x.line_count * CACHE_LINE_BYTES <= max_bytes]


def _make_footprint(buffer: Buffer, offset: AffineExpr, blocks: Sizes) -> Footprint:
    terms = [(blocks.get(c, 1), k) for c, k in offset.terms if isinstance(c, IterVar)]
    start = offset + sum((size - 1) * min(k, 0) for size, k in terms)
    range_bytes, outer = buffer.dtype.itemsize, list[Dimension]()
    for size, k in sorted(terms, key=lambda term: abs(term[1])):
        stride = abs(k) * buffer.dtype.itemsize
        if not outer and stride <= max(range_bytes, CACHE_LINE_BYTES):
            range_bytes += (size - 1) * stride
        elif outer and stride % outer[-1].byte_stride == 0 and stride <= math.prod(outer[-1]):
            count, step = outer[-1]  # It continues the last dimension, or is a window along it.
            outer[-1] = Dimension(count + (size - 1) * stride // step, step)
        elif size > 1:
            outer.append(Dimension(size, stride))
    lines = Dimension(-(-range_bytes // CACHE_LINE_BYTES), CACHE_LINE_BYTES)
    return Footprint(buffer, start, (lines, *outer))


def count_queue_bytes(footprints: Sequence[Footprint]) -> int:
    return (sum(x.line_count for x in footprints) + _ENTRIES_PER_STORE) * _ENTRY_BYTES


class PrefetchQueue:
    """The addresses of cache lines to prefetch, in `storage`."""

    def __init__(self, storage: Value) -> None:
        self.b, self.storage = storage.builder, storage
        self.head, self.tail = self.b.variable(0), self.b.variable(0)
        """Byte offsets in `storage`."""
        self.batch_bytes = self.b.constant(0)

    def emit_append(self, footprint: Footprint, address: Value) -> None:
        """Append the cache lines of `footprint`, which starts at `address`."""
        b, (lines, *outer), address = self.b, footprint.dimensions, self.b.cast(address, I64)
        with ExitStack() as stack:
            for size, byte_stride in reversed(outer):
                address += stack.enter_context(b.loop(size)) * byte_stride
            entries = b.offset(self.storage, self.tail.value)
            line_offsets = b.constant(
                tuple(range(0, _ENTRIES_PER_STORE * CACHE_LINE_BYTES, CACHE_LINE_BYTES)),
                I64.with_lanes(_ENTRIES_PER_STORE),
            )
            with b.loop(lines.size, step=_ENTRIES_PER_STORE) as line:
                addresses = address + line * CACHE_LINE_BYTES + line_offsets
                b.store(b.offset(entries, line * _ENTRY_BYTES), addresses)
            self.tail.value += lines.size * _ENTRY_BYTES

    def divide_into_batches(self, batch_count: int) -> None:
        line_count = (self.tail.value / _ENTRY_BYTES + (batch_count - 1)) / batch_count
        self.batch_bytes = (
            self.b.op("min", line_count, tuning.MAX_PREFETCH_BATCH_LINES) * _ENTRY_BYTES
        )

    def emit_batch(self) -> None:
        """Prefetch the next batch of lines, if any are left."""
        b, start = self.b, self.head.value
        self.head.value = stop = b.op("min", start + self.batch_bytes, self.tail.value)
        with b.loop(stop, start, _ENTRY_BYTES) as entry:
            b.prefetch(b.load(b.offset(self.storage, entry), POINTER))


class StreamPrefetcher:
    """Prefetches the streamed operand of one block, as fast as the microkernel consumes it."""

    def __init__(self, schedule: Schedule, operands: Sequence[Panel]) -> None:
        assert schedule.stream
        self.stream, panel = schedule.stream, operands[schedule.stream.side]
        assert isinstance(panel, StreamedPanel)
        assert panel.operand.largest_load
        self.b = panel.scope.b
        self.vector_bytes = schedule.width * panel.operand.largest_load.dtype.itemsize
        row_axes = set(schedule.order) - panel.operand.iter_vars
        self.pass_count = math.prod(-(-c.extent // schedule.get_tile_extent(c)) for c in row_axes)
        self.cursor = self.b.variable(panel.emit_address({}))

    def emit_step(self, panels: Sequence[Panel], tile_offsets: Sequence[TileOffset]) -> None:
        b, panel, distance = self.b, panels[self.stream.side], self.stream.prefetch_distance_bytes
        assert isinstance(panel, StreamedPanel)
        offsets = list({panel.compute_offset(x): x for x in tile_offsets}.values())
        if self.stream.is_contiguous:  # Address order is 1.2-1.5x faster than the tile's order.
            step_bytes = -(-len(offsets) * self.vector_bytes // self.pass_count)
            for line_offset in range(0, step_bytes, CACHE_LINE_BYTES):
                b.prefetch(self.cursor.value, distance + line_offset)
            self.cursor.value = b.offset(self.cursor.value, step_bytes)
        else:
            for tile_offset in offsets[:: max(CACHE_LINE_BYTES // self.vector_bytes, 1)]:
                b.prefetch(panel.emit_address(tile_offset), distance)
