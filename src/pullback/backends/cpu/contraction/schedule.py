"""The schedule of a contraction: its vector axis, register tile, cache blocks and tasks.

A task computes one block of the spatial axes. For each block of the reduction axes, it packs the
operands if necessary and runs the microkernel on them.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.padded_windows import PaddedWindow, find_padded_windows
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.core.frozen import frozen, record
from pullback.expr import index_ops
from pullback.expr.nodes import IterVar
from pullback.loops.target import Target

Sizes = Mapping[IterVar, int]


@frozen
class Problem:
    spatial_axes: tuple[IterVar, ...]
    reduction_axes: tuple[IterVar, ...]
    operands: tuple[ContractionOperand, ContractionOperand]
    output_strides: Sizes
    """The stride of each spatial axis in the output buffer."""
    has_epilogue: bool
    target: Target
    loop_invariant: tuple[bool, ...] = (False, False)
    """Whether each operand is loop-invariant, so that it can be prepacked at no cost."""
    is_cold: bool = False
    """Whether a short search and short code matter more than speed. See `Kernel.is_cold`."""

    @functools.cached_property
    def itemsize(self) -> int:
        return self.operands[0].value.dtype.itemsize

    @functools.cached_property
    def vector_width(self) -> int:
        return self.target.get_vector_width(self.itemsize)

    @functools.cached_property
    def peak_cycles(self) -> float:
        """The cycle count at the target's peak FMA throughput."""
        return (
            index_ops.count_iterations(self.spatial_axes + self.reduction_axes)
            / self.vector_width
            / 2
        )

    @functools.cached_property
    def padded_windows(self) -> dict[PaddedWindow, float]:
        """The padding fraction of each window that is worth clipping. Short reductions unroll."""
        term_count = index_ops.count_iterations(self.reduction_axes)
        if not self.is_large or term_count < tuning.MIN_SKIPPED_PADDING_TERMS:
            return {}
        return find_padded_windows(self.operands, self.reduction_axes)

    @property
    def cache_key(self) -> Hashable:
        """The inputs that determine the schedule for a given target."""
        operand_keys = [
            (
                x.shape,
                x.indices,
                x.direct_access is None,
                x.compute_cycles,
                frozenset(x.strides.items()),
            )
            for x in self.operands
        ]
        output_key = frozenset(self.output_strides.items()), self.has_epilogue
        return (
            self.spatial_axes,
            self.reduction_axes,
            *operand_keys,
            output_key,
            self.itemsize,
            self.loop_invariant,
            self.is_cold,
        )

    @property
    def is_large(self) -> bool:
        return self.peak_cycles > tuning.MIN_LARGE_PROBLEM_CYCLES and not self.is_cold


class Stream(NamedTuple):
    """An operand that the microkernel evaluates in registers, straight from its source."""

    side: int
    prefetch_distance_bytes: int
    """Or 0, for no prefetch."""
    is_contiguous: bool
    """Whether a block is one range of memory, which can then be prefetched in address order."""


@record
class Schedule:
    vector_axis: IterVar
    width: int
    tile: Sizes
    """The register tile's size per spatial axis: in vectors for `vector_axis`, else in elements."""
    blocks: Sizes
    order: tuple[IterVar, ...]
    """The spatial axes of the task grid, outermost first."""
    packed: tuple[bool, ...]
    resident_operand: int
    """The index of the operand whose micropanel stays in L1 while the other is streamed."""
    splits: int
    """The number of tasks among which the reduction blocks are divided (split-K)."""
    has_edge_tiles: bool
    cycles: float = 0
    stream: Stream | None = None
    clipped_windows: tuple[PaddedWindow, ...] = ()
    """The windows whose padding the reduction loops skip."""

    def get_step(self, iter_var: IterVar) -> int:
        return self.width if iter_var is self.vector_axis else 1

    def get_tile_extent(self, iter_var: IterVar) -> int:
        return self.tile.get(iter_var, 1) * self.get_step(iter_var)

    def count_blocks(self, iter_var: IterVar) -> int:
        return -(-iter_var.extent // self.blocks[iter_var])

    @property
    def task_count(self) -> int:
        return math.prod(map(self.count_blocks, self.order)) * self.splits

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        sizes = *self.tile.items(), *self.blocks.items()
        return (
            self.vector_axis,
            self.width,
            sizes,
            self.order,
            self.packed,
            self.resident_operand,
            self.splits,
            self.has_edge_tiles,
            self.stream,
            self.clipped_windows,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)
