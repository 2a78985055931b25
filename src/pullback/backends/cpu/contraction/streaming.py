"""The schedule of a product with few rows, such as a matrix-vector product.

Each element of its large operand is used only a few times, so memory bandwidth is the limit and
packing cannot pay. The microkernel reads that operand in memory order, evaluates it in registers
(which widens or dequantizes a weight), and prefetches ahead of itself.
"""

import math
from collections.abc import Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.schedule import Problem, Schedule, Stream
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages.ir import find_loads
from pullback.compiler.stages.memory_planning import round_up
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import IterVar, Reduction, walk


def get_lane_alignment(operand: ContractionOperand, vector_axis: IterVar, width: int) -> int:
    """Return a known divisor of each vector's first index, if that can cancel an index division.

    So a scale that a group of weights shares is loaded once per vector.
    """
    return width if operand.has_index_division and vector_axis.extent % width == 0 else 1


def choose_streaming_schedule(problem: Problem, threads: int | None) -> Schedule | None:
    """Return a schedule that streams the larger operand, or None if `problem` does not suit one."""
    side = max((1, 0), key=lambda n: index_ops.count_iterations(problem.operands[n].iter_vars))
    operand = problem.operands[side]
    row_count = index_ops.count_iterations(set(problem.spatial_axes) - operand.iter_vars)
    if row_count > tuning.MAX_STREAMED_ROWS or not _is_streamable(operand, problem):
        return None
    if index_ops.count_iterations(problem.reduction_axes) < tuning.MIN_STREAMED_TERMS:
        return None
    vector_axis = next((c for c in operand.iter_vars if operand.strides[c] == 1), None)
    if not vector_axis or not _has_contiguous_lanes(operand, vector_axis, problem.vector_width):
        return None
    min_vectors = tuning.MIN_STREAMED_VECTORS
    if vector_axis in problem.reduction_axes:
        min_vectors = min(
            tuning.MIN_STREAMED_DOT_VECTORS_PER_ROW * row_count, tuning.MAX_REQUIRED_DOT_VECTORS
        )
    if vector_axis.extent < min_vectors * problem.vector_width:
        return None
    planner = _StreamPlanner(problem, side, vector_axis)
    return planner.build_schedule(threads) if planner.is_profitable() else None


def _is_streamable(operand: ContractionOperand, problem: Problem) -> bool:
    """Whether `operand` has no window, and exceeds L2 or is stored in a narrower dtype."""
    load, size = operand.largest_load, index_ops.count_iterations(operand.iter_vars)
    has_window = any(len(index.terms) > 1 for x in problem.operands for index in x.indices)
    if not load or has_window or any(isinstance(x, Reduction) for x in walk([operand.value])):
        return False
    if load.dtype.itemsize < problem.itemsize:
        return size >= tuning.MIN_STREAMED_NARROW_ELEMENTS
    return size * load.dtype.itemsize > problem.target.l2_bytes


def _has_contiguous_lanes(operand: ContractionOperand, vector_axis: IterVar, width: int) -> bool:
    """Whether each load of `operand` is contiguous or constant within a vector."""
    position, lane = index_ops.make_iter_vars([vector_axis.extent, width], depth=-1)
    start = position.index * get_lane_alignment(operand, vector_axis, width)
    loads = find_loads(scalar_ops.substitute([operand.element], {vector_axis: start + lane.index}))
    offsets = [index_ops.dot(x.indices, x.array.strides) for x in loads]
    return all(index_ops.get_stride(offset, lane) in (0, 1) for offset in offsets)


class _StreamPlanner:
    """Derives the tile, blocks and tasks from the layout of the streamed operand `side`."""

    def __init__(self, problem: Problem, side: int, vector_axis: IterVar) -> None:
        self.problem, self.side, self.vector_axis = problem, side, vector_axis
        self.operand = operand = problem.operands[side]
        assert operand.largest_load
        self.itemsize = operand.largest_load.dtype.itemsize
        self.size = index_ops.count_iterations(operand.iter_vars)
        self.is_dot = vector_axis in problem.reduction_axes
        by_stride = sorted(operand.iter_vars, key=lambda c: (abs(operand.strides[c]), c.ordinal))
        self.reduction_axes = [c for c in by_stride if c in problem.reduction_axes]
        self.spatial_axes = [c for c in by_stride if c in problem.spatial_axes]
        """The spatial axes of the streamed operand, innermost first."""
        self.row_axes = [c for c in problem.spatial_axes if c not in operand.iter_vars]
        self.row_count = index_ops.count_iterations(self.row_axes)
        self.tile = self.choose_tile()
        row_bytes = operand.strides[self.reduction_axes[0]] * self.itemsize
        self.has_conflicts = (
            not self.is_dot
            and self.row_count > 1
            and problem.target.has_conflict_misses(tuning.MULTI_ROW_BLOCK_TERMS, row_bytes)
        )
        """Whether the operand's rows evict each other from L1 while they are still needed."""

    def is_profitable(self) -> bool:
        """Whether evaluating the operand again for each tile of rows is cheaper than packing it."""
        is_costly = self.has_conflicts or not self.operand.direct_access
        if is_costly and self.row_count > tuning.MAX_COSTLY_STREAMED_ROWS:
            return False
        pass_count = self.row_count / math.prod(self.tile.get(c, 1) for c in self.row_axes)
        repeated_cycles = self.operand.compute_cycles * (pass_count - 1)
        return bool(self.spatial_axes) and repeated_cycles <= tuning.MAX_STREAMED_REPEAT_CYCLES

    def choose_tile(self) -> dict[IterVar, int]:
        tile, row_count = {}, 1
        if self.row_axes:
            axis = max(self.row_axes, key=lambda c: c.extent)
            pass_count = -(-axis.extent // tuning.MAX_STREAMED_TILE_ROWS)
            tile[axis] = row_count = -(-axis.extent // pass_count)
        for axis in self.spatial_axes[:1]:
            step = 1 if self.is_dot else self.problem.vector_width
            # Registers hold the accumulators, the streamed vectors and one value of the rows.
            count = (self.problem.target.registers - 1) // (row_count + 1)
            if row_count == 1:  # Each streamed vector is used once, so it needs no register.
                is_narrow_dot = self.is_dot and self.itemsize < self.problem.itemsize
                count = (
                    tuning.NARROW_DOT_TILE_VECTORS
                    if is_narrow_dot
                    else tuning.MAX_STREAMED_TILE_VECTORS
                )
            tile[axis] = min(count, tuning.MAX_STREAMED_TILE_VECTORS, axis.extent // step)
        return tile

    def choose_reduction_blocks(self) -> dict[IterVar, int]:
        width = self.problem.vector_width
        if self.is_dot:  # The block of the other operand stays in L2.
            row_bytes = tuning.BLOCK_L2_FRACTION * self.problem.target.l2_bytes / self.row_count
            term_count = min(row_bytes / self.problem.itemsize, tuning.MAX_STREAMED_DOT_TERMS)
            return _divide_axes(self.reduction_axes, term_count, width)
        is_multi_row = self.row_count > 1 and not self.has_conflicts
        term_count = max(
            tuning.MULTI_ROW_BLOCK_TERMS if is_multi_row else tuning.STREAMED_BLOCK_TERMS,
            tuning.MIN_PREFETCH_DISTANCE_BYTES / (self.vector_axis.extent * self.itemsize),
        )
        return _divide_axes(self.reduction_axes, term_count, 1)

    def choose_spatial_blocks(self, block_count: int) -> dict[IterVar, int]:
        """Return at least `block_count` blocks, if the extents allow."""
        size = index_ops.count_iterations(self.spatial_axes) / block_count
        size = min(size, tuning.MAX_STREAMED_BLOCK_OUTPUTS / self.row_count)
        innermost = self.spatial_axes[0]
        unit = self.tile[innermost] * (1 if self.is_dot else self.problem.vector_width)
        return _divide_axes(self.spatial_axes, size, unit) | {c: c.extent for c in self.row_axes}

    def count_max_spatial_blocks(self) -> int:
        """Return the most blocks that still read long contiguous ranges and fill their tiles."""
        min_size = self.tile[self.spatial_axes[0]]
        if not self.is_dot:
            min_size = min(
                tuning.MIN_STREAMED_RANGE_BYTES // self.itemsize, self.vector_axis.extent
            )
        return index_ops.count_iterations(self.spatial_axes) // min_size

    def build_schedule(self, threads: int | None) -> Schedule:
        problem, blocks = self.problem, self.choose_reduction_blocks()
        cycles = max(problem.peak_cycles, self.size * self.itemsize * tuning.MEMORY_CYCLES_PER_BYTE)
        max_tasks = min(tuning.MAX_STREAMED_TASKS, cycles / tuning.MIN_STREAMED_TASK_CYCLES)
        max_tasks = 1 << int(math.log2(max(max_tasks, 1))) if threads else 1
        max_blocks = self.count_max_spatial_blocks()
        # The splits fix the summation order, so they do not depend on `threads`.
        max_splits = min(
            tuning.MAX_STREAMED_SPLITS,
            math.prod(-(-c.extent // size) for c, size in blocks.items()),
            index_ops.count_iterations(self.reduction_axes)
            // (self.row_count * tuning.MIN_SPLIT_TERMS_PER_ROW),
        )
        splits = 1
        while splits * max_blocks < max_tasks and 2 * splits <= max_splits:
            splits *= 2
        task_count = min(max_tasks, tuning.STREAMED_TASKS_PER_THREAD[self.is_dot] * (threads or 1))
        blocks |= self.choose_spatial_blocks(min(max_blocks, -(-task_count // splits)))
        other = problem.operands[1 - self.side]
        packs_other = not other.direct_access or other.strides.get(self.vector_axis, 1) != 1
        packs_other = packs_other or any(
            problem.target.has_conflict_misses(c.extent, other.strides[c] * problem.itemsize)
            for c in self.row_axes
            if not self.is_dot
        )
        return Schedule(
            self.vector_axis,
            problem.vector_width,
            self.tile,
            blocks,
            order=(*self.spatial_axes[::-1], *self.row_axes),
            packed=tuple(packs_other and side != self.side for side in (0, 1)),
            resident_operand=self.side,
            splits=splits,
            has_edge_tiles=True,
            cycles=cycles,
            stream=self.plan_prefetch(blocks),
        )

    def plan_prefetch(self, blocks: dict[IterVar, int]) -> Stream:
        """Prefetch beyond the rows that the microkernel reads concurrently.

        The hardware prefetches long ranges, where a software prefetch only causes conflict misses.
        """
        operand, axis = self.operand, (self.spatial_axes if self.is_dot else self.reduction_axes)[0]
        span = 1 + sum((blocks[c] - 1) * abs(operand.strides[c]) for c in operand.iter_vars)
        is_contiguous = span == math.prod(blocks[c] for c in operand.iter_vars)
        group_bytes = (
            operand.strides[axis] * self.itemsize * (self.tile if self.is_dot else blocks)[axis]
        )
        is_busy = self.itemsize == 1 or self.row_count > tuning.MAX_STREAMED_TILE_ROWS
        if is_contiguous and is_busy:
            is_useful = True  # Arithmetic fills the out-of-order window, which delays the loads.
        elif is_contiguous and self.row_count == 1 and self.itemsize >= self.problem.itemsize:
            is_useful = False  # With so little arithmetic, the loads themselves run far ahead.
        else:
            is_short = (
                blocks[self.vector_axis] * self.itemsize < tuning.MIN_HARDWARE_PREFETCH_RANGE_BYTES
            )
            is_useful = is_short and (is_contiguous or not self.is_dot)
        max_bytes = min(self.size * self.itemsize, tuning.MAX_PREFETCH_DISTANCE_BYTES)
        if not is_useful or self.has_conflicts or not 0 < group_bytes <= max_bytes:
            return Stream(self.side, 0, is_contiguous)
        return Stream(
            self.side, round_up(tuning.MIN_PREFETCH_DISTANCE_BYTES, group_bytes), is_contiguous
        )


def _divide_axes(axes: Sequence[IterVar], max_size: float, unit: int) -> dict[IterVar, int]:
    """Return even blocks of about `max_size` points. That of `axes[0]` is a multiple of `unit`."""
    blocks = {}
    for axis in axes:
        block_count = math.ceil(axis.extent / max(max_size, 1))
        blocks[axis] = min(round_up(-(-axis.extent // block_count), unit), axis.extent)
        max_size, unit = max_size / blocks[axis], 1
    return blocks
