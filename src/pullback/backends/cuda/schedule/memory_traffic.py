"""Coalescing model: the instructions, cache lines and sectors of a contraction's accesses."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule.ir import get_max_vector_width
from pullback.compiler.stages.ir import Buffer
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Indices, IterVar
from pullback.loops.ptx import WARP_SIZE

_UNKNOWN_STRIDE = 1 << 20
"""The stride assumed for a non-affine index."""

TileSizes = Mapping[IterVar, int]
ThreadLayout = Sequence[tuple[IterVar, int]]
"""The number of tiles that adjacent threads span along each axis, innermost first."""


class Traffic(NamedTuple):
    """The memory accesses of one warp for one tile."""

    instructions: float = 0
    masked: float = 0
    words: float = 0
    lines: float = 0
    sectors: float = 0


class AccessPattern:
    def __init__(self, buffer: Buffer, indices: Indices) -> None:
        offset = index_ops.dot(indices, buffer.strides)
        self.buffer, self.itemsize = buffer, buffer.dtype.itemsize
        self.is_masked = (
            scalar_ops.make_conjunction(map(scalar_ops.make_bounds_check, indices, buffer.shape))
            is not scalar_ops.TRUE
        )
        self.strides = {
            c: index_ops.get_stride(offset, c) or _UNKNOWN_STRIDE for c in sorted(offset.free_vars)
        }
        self.axes = [
            ({c: abs(index_ops.get_stride(index, c) or 1) for c in index.free_vars}, stride)
            for index, stride in zip(indices[::-1], buffer.strides[::-1])
            if index.free_vars and index.free_vars <= offset.free_vars
        ]
        self.contiguous_axes = [c for c, step in self.strides.items() if abs(step) == 1]
        """The iteration variables with stride 1 or -1."""

    def count_accesses(self, sizes: TileSizes, unit: int = 1) -> float:
        """Return the number of contiguous groups of `unit` elements that a tile of `sizes`
        touches.
        """
        total = contiguous = 1.0
        for coefficients, stride in self.axes:
            span, distinct = 1, 1
            for axis, coefficient in coefficients.items():
                span, distinct = span + coefficient * (sizes[axis] - 1), distinct * sizes[axis]
            # Contiguous with the previous axis.
            if stride <= contiguous and span < distinct * unit:
                contiguous *= span
            else:
                total *= min(span, distinct)
        return total * math.ceil(contiguous / unit)

    def get_vector_width(self, sizes: TileSizes) -> int:
        """Return the number of elements per load or store, for a tile of `sizes`."""
        width = (
            get_max_vector_width(self.buffer)
            if any(sizes[c] > 1 for c in self.contiguous_axes)
            else 1
        )
        for axis, stride in self.strides.items():
            if sizes[axis] < axis.extent:
                width = math.gcd(width, stride * math.gcd(sizes[axis], axis.extent))
        return width

    def estimate_traffic(self, sizes: TileSizes, warp: ThreadLayout) -> Traffic:
        width = self.get_vector_width(sizes)
        count = self.count_accesses(sizes, width)
        if width > 1 and sum(sizes[c] > 1 for c in self.contiguous_axes) > 1:
            count *= 1.3  # A sliding window can start in the middle of a vector.
        byte_strides = tuple(
            (n, self.strides.get(c, 0) * sizes[c] * self.itemsize) for c, n in warp
        )
        lines, sectors = _count_lines_and_sectors(byte_strides, width * self.itemsize)
        per_instruction = 1, self.is_masked, width * self.itemsize / 4, lines, sectors
        return Traffic(*[count * x for x in per_instruction])


@functools.lru_cache(4096)
def _count_lines_and_sectors(
    byte_strides: tuple[tuple[int, int], ...], access_bytes: int
) -> tuple[float, float]:
    """Return the cache lines and sectors that one instruction of a warp touches.

    `byte_strides` has a (count, stride) pair for each axis of the warp. If `access_bytes` exceeds
    one word, the cache serves a half or a quarter of the warp per pass.
    """
    addresses = [0]
    for count, stride in byte_strides:
        addresses = [x + n * stride for n in range(count) for x in addresses][:WARP_SIZE]
    threads_per_pass, misalignments = (
        min(WARP_SIZE, tuning.CACHE_LINE_BYTES // access_bytes),
        range(0, tuning.CACHE_LINE_BYTES, tuning.SECTOR_BYTES),
    )
    lines = [
        {
            (n // threads_per_pass, (x + misalignment) // tuning.CACHE_LINE_BYTES)
            for n, x in enumerate(addresses)
        }
        for misalignment in misalignments
    ]
    return sum(map(len, lines)) / len(misalignments), len(
        {x // tuning.SECTOR_BYTES for x in addresses}
    )
