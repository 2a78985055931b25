"""Combine adjacent strided vector accesses into wide loads and stores plus shuffles.

A single strided vector is accessed one lane at a time. The rows of a transpose, the taps of a
filter and the even and odd elements of a result are adjacent, so they can share accesses.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.compiler.stages.ir import Buffer
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, IterVar
from pullback.loops.builder import Builder
from pullback.loops.ir import Type, Value

Access = tuple[Buffer, AffineExpr]
"""A flat buffer, and an offset into it."""


class InterleaveGroup(NamedTuple):
    """`count` vectors at consecutive offsets from `start`, with lanes `stride` elements apart."""

    buffer: Buffer
    start: AffineExpr
    count: int  # type: ignore[assignment]
    stride: int

    @property
    def accesses(self) -> list[Access]:
        return [(self.buffer, self.start + n) for n in range(self.count)]


def find_groups(
    accesses: Iterable[Access], vector_axis: IterVar, width: int
) -> Iterator[InterleaveGroup]:
    """Yield groups, possibly overlapping, that cover as many `accesses` as possible and no
    others.
    """
    offsets: dict[Access, set[int]] = {}
    for buffer, offset in accesses:
        is_strided = index_ops.get_stride(offset, vector_axis) not in (None, 0, 1)
        if is_strided and offset.low >= 0 and offset.high < buffer.span:
            offsets.setdefault((buffer, offset - offset.offset), set()).add(offset.offset)
    for (buffer, base), remaining in offsets.items():
        stride, count = index_ops.get_stride(base, vector_axis) or 0, _get_block_size(buffer)
        if 1 < stride <= tuning.MAX_SHUFFLE_STRIDE_ELEMENTS:
            count = stride
        elif abs(stride) <= tuning.MAX_SHUFFLE_STRIDE_ELEMENTS or width % count:
            continue
        starts = {n for n in remaining if remaining.issuperset(range(n, n + count))}
        for constant_offset in sorted(remaining):
            if constant_offset in remaining and (
                covering_starts := starts.intersection(
                    range(constant_offset, constant_offset - count, -1)
                )
            ):
                remaining.difference_update(
                    range(max(covering_starts), max(covering_starts) + count)
                )
                yield InterleaveGroup(buffer, base + max(covering_starts), count, stride)


def _get_block_size(buffer: Buffer) -> int:
    return min(4, tuning.SHUFFLE_BLOCK_BYTES // buffer.dtype.itemsize)


def load_group(
    b: Builder, group: InterleaveGroup, pointer: Value, offset: int, type: Type, is_invariant: bool
) -> list[Value]:
    """Load the vectors of `group`, each of `type`, from `offset` bytes after `pointer`."""
    count, stride = group.count, group.stride * type.element_bytes
    if count == group.stride:
        wide_vector = b.load(
            pointer, type.with_lanes(count * type.lanes), offset, is_invariant=is_invariant
        )
        return [
            b.shuffle(wide_vector, wide_vector, range(n, wide_vector.type.lanes, count))
            for n in range(count)
        ]
    parts = [
        b.load(pointer, type.with_lanes(count), offset + lane * stride, is_invariant=is_invariant)
        for lane in range(type.lanes)
    ]
    return _transpose_blocks([b.concatenate(parts[row::count]) for row in range(count)])


def store_group(
    b: Builder, group: InterleaveGroup, pointer: Value, offset: int, vectors: Sequence[Value]
) -> None:
    count, type = group.count, vectors[0].type
    if count == group.stride:
        wide_vector, order = b.concatenate(vectors), range(count * type.lanes)
        shuffle_mask = [n % count * type.lanes + n // count for n in order]
        b.store(pointer, b.shuffle(wide_vector, wide_vector, shuffle_mask), offset)
        return
    rows = _transpose_blocks(vectors)
    for lane in range(type.lanes):
        row, start = rows[lane % count], lane - lane % count
        part = b.shuffle(row, row, range(start, start + count))
        b.store(pointer, part, offset + lane * group.stride * type.element_bytes)


def _transpose_blocks(rows: Sequence[Value]) -> list[Value]:
    """Transpose each square block of `rows`, whose count must be a power of two."""
    b, block_size, lane_count = rows[0].builder, len(rows), rows[0].type.lanes
    low = [n - n % block_size + n % block_size // 2 + n % 2 * lane_count for n in range(lane_count)]
    high = [n + block_size // 2 for n in low]
    for _ in range(block_size.bit_length() - 1):
        pairs = zip(rows, rows[block_size // 2 :])
        rows = [b.shuffle(x, y, half) for x, y in pairs for half in (low, high)]
    return list(rows)
