"""Choose a contraction's tile sizes, reduction threads and split count with the cost model."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule import cost_model
from pullback.backends.cuda.schedule.memory_traffic import (
    AccessPattern,
    ThreadLayout,
    TileSizes,
    Traffic,
)
from pullback.compiler.contraction.loop_nests import LoopNest
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages.ir import Buffer, Store, find_loads
from pullback.expr import index_ops
from pullback.expr.nodes import Apply, Expr, IterVar, walk
from pullback.loops.costs import get_op_cycles
from pullback.loops.ptx import WARP_SIZE


class ContractionPart(NamedTuple):
    """A loop nest, or one phase of a strided one."""

    nest: LoopNest
    operands: tuple[ContractionOperand, ContractionOperand]
    stores: tuple[Store, ...]


class Tiling(NamedTuple):
    spatial_axes: tuple[IterVar, ...]
    reduction_axes: tuple[IterVar, ...]
    """Both tuples end with the innermost axis."""
    sizes: TileSizes
    """The tile size of one thread along each axis."""
    reduction_threads: int
    split_count: int
    """At most the trip count of the reduction loop."""
    cycles: float


def _count_instructions(roots: Sequence[Expr]) -> float:
    parts = walk(roots, lambda x: isinstance(x, Apply))
    return sum(2 * get_op_cycles(x.op) for x in parts if isinstance(x, Apply) and x.args)


def _sum_traffic(parts: Sequence[Traffic]) -> Traffic:
    return Traffic(*map(sum, zip(Traffic(), *parts)))


class TileSearchSpace:
    """The search space of `parts`, which share spatial axes. Unshared reduction axes are
    unrolled.
    """

    def __init__(self, parts: Sequence[ContractionPart]) -> None:
        self.parts = parts
        nest, operands, _ = max(
            parts, key=lambda part: index_ops.count_iterations(part.nest.reduction_axes)
        )
        largest = max(operands, key=lambda x: math.prod(x.shape))
        common = [
            c for c in nest.reduction_axes if all(c in part.nest.reduction_axes for part in parts)
        ]
        self.spatial_axes = nest.spatial_axes
        self.reduction_axes = tuple(
            sorted(common, key=lambda c: (-abs(largest.strides[c]), c.extent))
        )
        self.unrolled_sizes = {
            c: c.extent for part in parts for c in part.nest.reduction_axes if c not in common
        }
        self.tap_count = sum(
            math.prod(self.unrolled_sizes.get(c, 1) for c in x.nest.reduction_axes) for x in parts
        )
        self.words_per_element = max(operands[0].value.dtype.itemsize // 4, 1)

        # Phases read the same windows of the larger operand, and different taps of the other.
        distinct_operands = [
            largest,
            *(x for part in parts for x in part.operands if x.value is not largest.value),
        ]
        distinct_operands = list(operands) if len(parts) == 1 else distinct_operands
        self.loads = [
            AccessPattern(y.array, y.indices)
            for x in distinct_operands
            for y in find_loads([x.load_element(x.indices)])
        ]
        self.computed_operands = [
            (
                AccessPattern(Buffer(x.shape, x.value.dtype), x.indices),
                _count_instructions([x.value]),
            )
            for x in distinct_operands
            if _count_instructions([x.value])
        ]
        stores = [store for part in parts for store in part.stores]
        self.stores = [AccessPattern(store.buffer, store.indices) for store in stores]
        self.epilogue_loads = [
            AccessPattern(x.array, x.indices) for x in find_loads(store.value for store in stores)
        ]
        self.epilogue_instructions = _count_instructions([store.value for store in parts[0].stores])
        arrays = {
            x.buffer: x.buffer.nbytes for x in (*self.loads, *self.stores, *self.epilogue_loads)
        }
        self.nbytes = sum(arrays.values())

    def list_tile_sizes(self, axis: IterVar) -> list[int]:
        if axis in self.reduction_axes:
            return [n for n in range(1, 9) if axis.extent % n == 0]
        return [n for n in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16) if n <= axis.extent]

    def compute_stats(
        self, sizes: TileSizes, reduction_threads: int
    ) -> cost_model.KernelStats | None:
        """Return the inputs of the cost model for a tile of `sizes`, or None if it is too large."""
        tile_elements = math.prod(sizes[c] for c in self.spatial_axes)
        accumulators, macs = (
            tile_elements * len(self.parts),
            math.prod(sizes.values()) * self.tap_count,
        )
        tiles = {c: -(-c.extent // n) for c, n in sizes.items()}
        points, trip_count = (
            math.prod(tiles[c] for c in part) for part in (self.spatial_axes, self.reduction_axes)
        )
        if (
            accumulators * self.words_per_element > tuning.MAX_TILE_ACCUMULATORS
            or macs > tuning.MAX_TILE_MACS
            or reduction_threads > trip_count
        ):
            return None
        sizes = {**sizes, **self.unrolled_sizes}
        spatial_layout, reduction_layout = (
            _compute_thread_layout(self.spatial_axes, tiles, WARP_SIZE // reduction_threads),
            _compute_thread_layout(self.reduction_axes, tiles, reduction_threads),
        )
        block_layout = _compute_thread_layout(
            self.spatial_axes, tiles, tuning.THREADS_PER_BLOCK // reduction_threads
        )
        iteration_footprint = {
            **sizes,
            **{c: min(c.extent, n * sizes[c]) for c, n in (*block_layout, *reduction_layout)},
        }
        total_footprint = {**iteration_footprint, **{c: c.extent for c in self.reduction_axes}}
        return cost_model.KernelStats(
            points, trip_count, reduction_threads, accumulators * self.words_per_element,
            macs * self.words_per_element,
            arithmetic_instructions=sum(x.count_accesses(sizes) * count for x,
            count in self.computed_operands),
            reduction_loop_count=sum(tiles[c] > 1 for c in self.reduction_axes),
            loads=_sum_traffic([x.estimate_traffic(sizes,
            [*reduction_layout, *spatial_layout]) for x in self.loads]),
            sectors_per_iteration=sum(x.count_accesses(iteration_footprint,
            tuning.SECTOR_BYTES // x.itemsize) for x in self.loads),
            total_sectors=sum(x.count_accesses(total_footprint,
            tuning.SECTOR_BYTES // x.itemsize) for x in self.loads),
            epilogue_instructions=self.epilogue_instructions * accumulators,
            epilogue_loads=_sum_traffic([x.estimate_traffic(sizes,
            spatial_layout) for x in self.epilogue_loads]),
            stores=_sum_traffic([x.estimate_traffic(sizes, spatial_layout) for x in self.stores]),
            nbytes=self.nbytes,
        )  # fmt: skip

    def evaluate_tiling(self, sizes: TileSizes, reduction_threads: int) -> Tiling:
        """Return the tiling for `sizes` with the split count of lowest estimated cost."""
        cycles, split_count = math.inf, 1
        if stats := self.compute_stats(sizes, reduction_threads):
            trip_count, reduction_size = (
                stats.trip_count // reduction_threads,
                index_ops.count_iterations(self.reduction_axes),
            )
            min_splits = -(
                -reduction_size // (reduction_threads * tuning.MAX_CONTRACTION_TERMS_PER_THREAD)
            )
            candidates = {
                max(min_splits, min(n, trip_count // 2))
                for n in cost_model.list_split_counts(stats)
            }
            cycles, split_count = min((cost_model.estimate_cycles(stats, n), n) for n in candidates)
        return Tiling(
            self.spatial_axes, self.reduction_axes, sizes, reduction_threads, split_count, cycles
        )

    def list_neighbors(self, sizes: TileSizes) -> Iterator[TileSizes]:
        """Yield `sizes` with one axis changed, or with one axis doubled and another halved."""
        for axis, size in sizes.items():
            yield from ({**sizes, axis: n} for n in self.list_tile_sizes(axis) if n != size)
        for doubled, halved in itertools.permutations(sizes, 2):
            if 2 * sizes[doubled] in self.list_tile_sizes(doubled) and sizes[
                halved
            ] / 2 in self.list_tile_sizes(halved):
                yield {**sizes, doubled: 2 * sizes[doubled], halved: sizes[halved] // 2}


def _compute_thread_layout(
    axes: Sequence[IterVar], tiles: TileSizes, thread_count: int
) -> ThreadLayout:
    layout = []
    for axis in reversed(axes):
        if thread_count > 1 and tiles[axis] > 1:
            layout.append((axis, min(tiles[axis], thread_count)))
            thread_count = -(-thread_count // tiles[axis])
    return layout


def choose_tiling(parts: Sequence[ContractionPart]) -> Tiling:
    """Return the best tiling that a greedy local search finds from several initial tiles."""
    model, local_minima = TileSearchSpace(parts), []
    axes = model.spatial_axes + model.reduction_axes
    evaluate_tiling = functools.cache(
        lambda reduction_threads, *sizes: model.evaluate_tiling(
            dict(zip(axes, sizes)), reduction_threads
        )
    )
    innermost = {*model.spatial_axes[-1:], *model.reduction_axes[-1:]}
    is_reduction_contiguous = any(
        c in x.contiguous_axes for c in model.reduction_axes[-1:] for x in model.loads
    )
    for reduction_threads, size in itertools.product(
        (1, 8, WARP_SIZE) if is_reduction_contiguous else (1,), (1, tuning.VECTOR_ELEMENTS)
    ):
        best = evaluate_tiling(
            reduction_threads,
            *[size if c in innermost and c.extent % size == 0 else 1 for c in axes],
        )
        while best.cycles < math.inf:
            candidates = (
                evaluate_tiling(reduction_threads, *other.values())
                for other in model.list_neighbors(best.sizes)
            )
            best_neighbor = min(candidates, key=lambda candidate: candidate.cycles, default=best)
            if best_neighbor.cycles > 0.99 * best.cycles:
                break
            best = best_neighbor
        local_minima.append(best)
    return min(local_minima, key=lambda candidate: candidate.cycles)
