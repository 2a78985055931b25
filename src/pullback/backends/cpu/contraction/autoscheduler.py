"""Schedule selection by coordinate descent on a cost model.

The summation order depends only on shapes, never on the thread count.
"""

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.parallel_tasks import choose_task_count
from pullback.backends.cpu.contraction.register_blocking import RegisterBlocking
from pullback.backends.cpu.contraction.schedule import Problem, Schedule, Sizes
from pullback.compiler.contraction.operands import PackedDimension
from pullback.compiler.stages.memory_planning import round_up
from pullback.expr import index_ops
from pullback.expr.nodes import IterVar


def choose_schedule(problem: Problem, threads: int | None) -> Schedule:
    """Return the schedule with the lowest estimated cost. `threads` is None inside a task."""
    iter_vars = problem.spatial_axes + problem.reduction_axes
    max_useful_lanes = min(problem.vector_width, max(c.extent for c in iter_vars))
    tasks = (
        min(tuning.NOMINAL_TASK_COUNT, choose_task_count(3 * problem.peak_cycles)) if threads else 1
    )
    candidates = _list_candidates(
        problem, [c for c in iter_vars if 4 * c.extent > max_useful_lanes], tasks
    )
    optima: list[tuple[float, _Candidate, Sizes]] = []
    for candidate in candidates:
        # The microkernel model is more accurate than the cache model, so it has more weight.
        weighted_cycles = tuning.MICROKERNEL_COST_WEIGHT * candidate.min_cycles
        if all(candidate.min_cycles + weighted_cycles < cost for cost, _, _ in optima):
            optima += [
                (candidate.estimate_cost(blocks).cycles + weighted_cycles, candidate, blocks)
                for blocks in candidate.find_local_optima()
            ]
    _, candidate, blocks = min(optima, key=operator.itemgetter(0))
    schedule = candidate.build_schedule(blocks)
    if threads and 2 * threads > tuning.NOMINAL_TASK_COUNT:
        schedule = candidate.divide_among_threads(schedule, threads)
    return schedule


def _list_candidates(problem: Problem, axes: Sequence[IterVar], tasks: int) -> list["_Candidate"]:
    """Return the choices of vector axis whose cost is near the best.

    Unused vector lanes give a lower bound that prunes `axes`.
    """

    def compute_lower_bound(axis: IterVar) -> float:
        return problem.peak_cycles * round_up(axis.extent, problem.vector_width) / axis.extent

    candidates: list[_Candidate] = []
    for axis in sorted(axes, key=compute_lower_bound):
        if all(
            compute_lower_bound(axis) < tuning.MAX_CANDIDATE_COST_RATIO * candidate.min_cycles
            for candidate in candidates
        ):
            candidates.append(_Candidate(problem, axis, tasks))
    candidates.sort(key=lambda candidate: (candidate.min_cycles, axes.index(candidate.vector_axis)))
    return [
        candidate
        for candidate in candidates[: tuning.MAX_VECTOR_AXIS_CANDIDATES]
        if candidate.min_cycles < tuning.MAX_CANDIDATE_COST_RATIO * candidates[0].min_cycles
    ]


def _estimate_miss_rate(size: float, capacity: float) -> float:
    """Return the fraction of a working set of `size` bytes that exceeds `capacity`."""
    return 1 - capacity / size if size > capacity else 0


def _count_contiguous_elements(
    dimensions_by_stride: Sequence[PackedDimension], blocks: Sizes
) -> int:
    """Return the length of a block's contiguous ranges. Each starts with a cache miss."""
    element_count = 1
    for dimension in dimensions_by_stride:
        element_count *= dimension.compute_size(blocks)
        for c, _ in dimension.terms:
            if blocks[c] < c.extent:
                return element_count
    return element_count


class _CostEstimate(NamedTuple):
    """The estimated cycles, counting those of idle cores, and the choices that give them."""

    cycles: float
    splits: int
    resident_operand: int
    busy_cycles: float


class _OperandBlock(NamedTuple):
    byte_count: int
    vector_count: float
    cycles_per_vector: float
    """To load and pack it, without the misses of the packed copy."""


class _Candidate:
    """The search space of schedules with a given vector axis."""

    def __init__(self, problem: Problem, vector_axis: IterVar, tasks: int) -> None:
        self.problem, self.vector_axis, self.task_count, self.core_count = (
            problem,
            vector_axis,
            tasks,
            min(tasks, 2),
        )
        self.splits: int | None = None
        self.register_blocking = registers = RegisterBlocking(problem, vector_axis)
        self.spans = {
            c: dict(registers.tile).get(c, 1) for c in problem.spatial_axes + problem.reduction_axes
        }
        self.spans[vector_axis] *= registers.width
        lhs, rhs = operands = problem.operands
        larger = max(operands, key=lambda operand: math.prod(operand.shape)).iter_vars
        self.order = tuple(
            sorted(
                problem.spatial_axes,
                key=lambda c: (c not in lhs.iter_vars & rhs.iter_vars, c not in larger),
            )
        )
        self.step_bytes = [
            problem.itemsize * math.prod(self.spans[c] for c in f.iter_vars) for f in operands
        ]
        wider = int(self.step_bytes[1] > self.step_bytes[0])
        for side, layout in enumerate(registers.layouts):  # A strided window loads what it skips.
            terms = [term for dimension in layout for term in dimension.terms]
            self.step_bytes[side] *= math.prod(
                abs(k) for c, k in terms if c in problem.reduction_axes
            )
        is_long = problem.is_large and registers.reduction_steps > tuning.LONG_REDUCTION_STEPS
        self.resident_choices = (wider, 1 - wider) if is_long else (wider,)
        pairs = zip(operands, registers.layouts)
        self.dimensions_by_stride = [
            sorted(layout, key=operand.get_source_stride) for operand, layout in pairs
        ]
        self.packed = tuple(map(self.should_pack, (0, 1)))
        self.strided_operand_count = sum(
            self.is_strided(side)
            and not self.packed[side]
            and self.compute_l2_ratio(side) > tuning.STRIDED_OPERAND_L2_FRACTION
            for side in (0, 1)
        )
        self.output_dimensions = [
            PackedDimension(0, 1, ((c, 1),))
            for c in sorted(problem.spatial_axes, key=lambda c: abs(problem.output_strides[c]))
        ]
        exceeds_cache = (
            index_ops.count_iterations(problem.spatial_axes) * problem.itemsize
            > tuning.MAIN_MEMORY_L2_RATIO * problem.target.l2_bytes
        )
        self.write_miss_cycles = (
            tuning.MEMORY_WRITE_MISS_CYCLES
            if exceeds_cache and not is_long
            else tuning.CACHE_WRITE_MISS_CYCLES
        )
        """Cycles to start a contiguous output range. Long reductions hide memory latency."""
        self.stores_directly = (
            not problem.has_epilogue and problem.output_strides.get(vector_axis, 1) == 1
        )
        self.extents = {c: c.extent for c in problem.spatial_axes + problem.reduction_axes}
        self.micropanel_blocks = self.extents | {
            vector_axis: min(self.spans[vector_axis], vector_axis.extent)
        }
        self.output_count = index_ops.count_iterations(problem.spatial_axes)
        self.tile_count = registers.output_vector_count / math.prod(n for _, n in registers.tile)
        self.tile_cycles: dict[tuple[bool, ...], float] = {}
        self.cost_cache: dict[tuple[int, ...], _CostEstimate] = {}
        self.block_keys = [operator.itemgetter(*x.iter_vars or [vector_axis]) for x in operands]
        self.block_cache: dict[Hashable, _OperandBlock] = {}
        self.store_cycles: dict[int, float] = {}
        whole_operands = [self.get_operand_block(side, self.extents) for side in (0, 1)]
        read_cycles = sum(x.vector_count * x.cycles_per_vector for x in whole_operands)
        self.min_cycles = (
            registers.estimate_cycles(registers.tile) + read_cycles + self.estimate_store_cycles(1)
        )

    def should_pack(self, side: int) -> bool:
        problem, operand = self.problem, self.problem.operands[side]
        if operand.direct_access is None or operand.strides.get(self.vector_axis, 1) not in (0, 1):
            return True
        # Otherwise pack only a heavily reused operand with a cache-unfriendly access pattern.
        size = math.prod(operand.shape)
        is_expensive = (
            tuning.PACK_ESTIMATE_CYCLES_PER_VECTOR * size / problem.vector_width
            > tuning.MAX_PACK_COST_RATIO * problem.peak_cycles
            and not problem.loop_invariant[side]
        )
        if size * problem.itemsize <= problem.target.l1_bytes or is_expensive:
            return False
        has_short_ranges = self.vector_axis in operand.iter_vars or len(problem.reduction_axes) > 1
        cycles_per_vector = problem.peak_cycles * problem.vector_width / size
        is_amortized = cycles_per_vector > tuning.MIN_ALWAYS_PACKED_CYCLES_PER_VECTOR
        if has_short_ranges and is_amortized and not problem.loop_invariant[side]:
            return True
        return self.is_strided(side) or self.register_blocking.has_conflict_misses(
            operand, self.register_blocking.tile
        )

    def is_strided(self, side: int) -> bool:
        """Whether operand `side` has reduction strides too large for hardware prefetch."""
        steps = self.problem.operands[side].strides
        return (
            min(abs(steps[c]) for c in self.problem.reduction_axes) * self.problem.itemsize
            > tuning.MAX_HARDWARE_PREFETCH_STRIDE_BYTES
        )

    def compute_l2_ratio(self, side: int) -> float:
        """Return the size of operand `side` divided by the L2 capacity."""
        size = math.prod(self.problem.operands[side].shape) * self.problem.itemsize
        return size / self.problem.target.l2_bytes

    def get_operand_block(self, side: int, blocks: Sizes) -> _OperandBlock:
        if (key := (side, self.block_keys[side](blocks))) not in self.block_cache:
            self.block_cache[key] = self._estimate_operand_block(side, blocks)
        return self.block_cache[key]

    def _estimate_operand_block(self, side: int, blocks: Sizes) -> _OperandBlock:
        problem, layout = self.problem, self.register_blocking.layouts[side]
        operand, sizes = problem.operands[side], [d.compute_size(blocks) for d in layout]
        count, innermost, cycles = (
            math.prod(sizes),
            self.dimensions_by_stride[side][0],
            tuning.L2_READ_CYCLES,
        )
        if (l2_ratio := self.compute_l2_ratio(side)) > 1:
            contiguous_count = _count_contiguous_elements(self.dimensions_by_stride[side], blocks)
            cycles = (
                tuning.OUTER_READ_CYCLES
                + (
                    tuning.L3_READ_MISS_CYCLES
                    if l2_ratio <= tuning.MAIN_MEMORY_L2_RATIO
                    else tuning.MEMORY_READ_MISS_CYCLES
                )
                * problem.vector_width
                / contiguous_count
            )
        if self.packed[side] and not problem.loop_invariant[side]:
            if operand.get_source_stride(layout[-1]) <= 1:
                cycles += (
                    tuning.PACK_COPY_CYCLES
                    + tuning.PACK_ROW_CYCLES * problem.vector_width / sizes[-1]
                )
            # Square blocks are transposed by shuffles.
            elif min(innermost.compute_size(blocks), sizes[-1]) >= 4:
                cycles += tuning.PACK_SHUFFLE_LEVEL_CYCLES * math.log2(problem.vector_width)
            else:
                cycles += tuning.PACK_LANE_CYCLES * problem.vector_width
            cycles += operand.compute_cycles
        return _OperandBlock(count * problem.itemsize, count / problem.vector_width, cycles)

    def estimate_store_cycles(self, splits: int) -> float:
        if splits not in self.store_cycles:
            self.store_cycles[splits] = self._compute_store_cycles(splits)
        return self.store_cycles[splits]

    def _compute_store_cycles(self, splits: int) -> float:
        copy_cycles = (
            0
            if self.stores_directly
            else tuning.CONTIGUOUS_STORE_CYCLES
            if self.problem.output_strides.get(self.vector_axis, 1) == 1
            else tuning.STRIDED_STORE_CYCLES
        )
        output_vector_count = (
            index_ops.count_iterations(self.problem.spatial_axes) / self.problem.vector_width
        )
        target = self.problem.target
        partial_sum_l2_ratio = splits * output_vector_count * target.vector_bytes / target.l2_bytes
        split_cycles = (
            tuning.MEMORY_SPLIT_STORE_CYCLES
            if partial_sum_l2_ratio > tuning.MAIN_MEMORY_L2_RATIO
            else tuning.SPLIT_STORE_CYCLES
        )
        return output_vector_count * (
            copy_cycles + split_cycles * splits * (splits > 1)
        ) + tuning.SPLIT_OVERHEAD_CYCLES * (splits > 1)

    def estimate_cost(self, blocks: Sizes) -> _CostEstimate:
        key = *blocks.values(), self.task_count
        if key not in self.cost_cache:
            self.cost_cache[key] = self._compute_cost(blocks)
        return self.cost_cache[key]

    def _compute_cost(self, blocks: Sizes) -> _CostEstimate:
        problem, registers, target = self.problem, self.register_blocking, self.problem.target
        counts = {c: -(-c.extent // size) for c, size in blocks.items()}
        reduction_block_count = block_count = terms = output_count = 1
        for c in problem.reduction_axes:
            reduction_block_count, terms = reduction_block_count * counts[c], terms * blocks[c]
        for c in problem.spatial_axes:
            block_count, output_count = block_count * counts[c], output_count * blocks[c]
        is_unblocked = tuple([counts[c] == 1 for c, _ in registers.tile])
        if is_unblocked not in self.tile_cycles:
            self.tile_cycles[is_unblocked] = registers.estimate_cycles(registers.tile, is_unblocked)
        total, tiles = self.tile_cycles[is_unblocked], self.tile_count
        if not self.stores_directly:  # A shifted tail block then recomputes its overlap.
            total *= block_count * output_count / self.output_count

        operand_blocks = self.get_operand_block(0, blocks), self.get_operand_block(1, blocks)
        sizes = operand_blocks[0].byte_count, operand_blocks[1].byte_count
        output_bytes = problem.itemsize * output_count
        partial_sum_bytes = (
            output_bytes
            * (reduction_block_count > 1)
            * (registers.width if self.vector_axis in problem.reduction_axes else 1)
        )
        footprint = sum(sizes) + partial_sum_bytes + output_bytes * (not self.stores_directly)
        miss_rate = _estimate_miss_rate(
            footprint, tuning.BLOCK_L2_FRACTION * target.l2_bytes
        ) + footprint / (tuning.FULL_MISS_L2_RATIO * target.l2_bytes)
        for side, operand in enumerate(problem.operands):
            # A thread reuses a packed block while consecutive tasks read the same one.
            read_count, repeats = 1, 1
            for c in self.order:
                repeats *= counts[c]
                read_count = (
                    repeats
                    if (c in operand.iter_vars and counts[c] > 1) or reduction_block_count > 1
                    else read_count
                )
            _, vector_count, cycles_per_vector = operand_blocks[side]
            if self.packed[side] and not problem.loop_invariant[side]:
                pack_miss_rate = min(miss_rate, sizes[side] / target.l2_bytes)
                cycles_per_vector += tuning.PACK_MISS_CYCLES * pack_miss_rate
            read_cycles = vector_count * cycles_per_vector
            total += (
                max(read_count, min(self.core_count, block_count))
                * reduction_block_count
                * read_cycles
            )
        steps = tiles * registers.reduction_steps
        length = terms / (registers.width if self.vector_axis in problem.reduction_axes else 1)

        def estimate_stall_cycles(side: int) -> tuple[float, int]:
            """Return the load stall cycles if operand `side` is L1-resident, and `side`."""
            resident_vectors = self.step_bytes[side] / target.vector_bytes
            streamed_vectors = self.step_bytes[1 - side] / target.vector_bytes
            # A block that is not repacked must still be reloaded from an outer cache.
            distance = math.log2(max(sizes[side] / target.l2_bytes, 1))
            cycles_per_vector = (
                tuning.RELOAD_CYCLES
                + tuning.RELOAD_MISS_CYCLES * miss_rate
                + tuning.RELOAD_DISTANCE_CYCLES * distance * min(resident_vectors / 2, 1) ** 2
            )
            reload_cycles = (
                block_count
                * reduction_block_count
                * sizes[side]
                / target.vector_bytes
                * cycles_per_vector
            )
            # Light L2 traffic is hidden, but heavy traffic stalls the microkernel.
            l2_traffic = streamed_vectors + resident_vectors * _estimate_miss_rate(
                self.step_bytes[side] * length, tuning.RESIDENT_L1_FRACTION * target.l1_bytes
            )
            l2_miss_cycles = (
                self.step_bytes[1 - side]
                / tuning.L2_MISS_BYTES_PER_CYCLE
                * _estimate_miss_rate(
                    sizes[1 - side], tuning.STREAMED_L2_FRACTION * target.l2_bytes
                )
            )
            return reload_cycles + steps * (
                tuning.L2_TRAFFIC_STALL_CYCLES * l2_traffic**2 / target.registers + l2_miss_cycles
            ), side

        stall_cycles, resident_operand = min(map(estimate_stall_cycles, self.resident_choices))
        total += (
            stall_cycles
            + tuning.STRIDED_STALL_CYCLES
            * steps
            * self.strided_operand_count
            * min(1, terms / tuning.FULL_STRIDED_STALL_TERMS)
        )
        total += (reduction_block_count - 1) * (
            tuning.PARTIAL_SUM_TILE_CYCLES * tiles
            + registers.output_vector_count
            * (tuning.PARTIAL_SUM_CYCLES + tuning.PARTIAL_SUM_MISS_CYCLES * miss_rate)
        )
        total += tuning.BLOCK_OVERHEAD_CYCLES * block_count * reduction_block_count
        total += (
            output_bytes
            * block_count
            / target.vector_bytes
            * tuning.STORE_MISS_CYCLES
            * miss_rate
            * (not self.stores_directly)
        )
        total += (
            self.write_miss_cycles
            * registers.output_vector_count
            * registers.width
            / _count_contiguous_elements(self.output_dimensions, blocks)
        )
        total *= (
            max(
                1,
                terms
                / tuning.MAX_ACCUMULATED_TERMS
                / problem.vector_width ** (self.vector_axis in problem.reduction_axes),
            )
            ** tuning.ACCUMULATED_TERMS_PENALTY_EXPONENT
        )

        idle_tasks = tuning.IDLE_TASKS_PER_CORE * (self.core_count - 1)
        if idle_tasks and problem.peak_cycles > tuning.MIN_UNEVEN_PROBLEM_CYCLES:
            idle_tasks = max(idle_tasks, tuning.MIN_UNEVEN_IDLE_TASKS)

        def estimate_split_cost(splits: int) -> _CostEstimate:
            tasks = block_count * splits
            # Core speeds vary, so some idle time remains even if tasks divide evenly.
            idle = (round_up(tasks, self.core_count) + idle_tasks) / tasks
            imbalance = -(-reduction_block_count // splits) * splits / reduction_block_count
            busy_cycles = total + self.estimate_store_cycles(splits)
            return _CostEstimate(
                busy_cycles * idle * imbalance**0.5, splits, resident_operand, busy_cycles
            )

        max_useful_splits = min(reduction_block_count, -(-self.task_count // block_count))
        return min(
            map(
                estimate_split_cost,
                [self.splits] if self.splits else {1, min(2, max_useful_splits), max_useful_splits},
            )
        )

    def find_local_optima(self) -> Iterator[Sizes]:
        problem = self.problem
        yield self.run_coordinate_descent(problem.reduction_axes + problem.spatial_axes)
        if problem.is_large:
            # Blocking a reduction loses the reuse of packed blocks, which no single step recovers.
            yield self.run_coordinate_descent(problem.spatial_axes)
            if self.vector_axis in problem.spatial_axes:  # Search upward from one micropanel too.
                yield self.run_coordinate_descent(problem.spatial_axes, self.micropanel_blocks)

    def run_coordinate_descent(
        self, iter_vars: Sequence[IterVar], start: Sizes | None = None
    ) -> Sizes:
        """Try neighboring block sizes for each of `iter_vars` until the cost stops falling."""
        blocks = dict(start or self.extents)
        sizes_by_axis = {
            c: self.list_block_size_candidates(c)
            for c in iter_vars
            if c.extent > max(self.spans[c], 4 * (c in self.problem.reduction_axes))
        }
        changed = self.task_count > 1 or self.min_cycles > tuning.MIN_BLOCK_SEARCH_CYCLES
        while changed:
            changed = False
            for iter_var, sizes in sizes_by_axis.items():
                index = sizes.index(blocks[iter_var])
                neighbors = [
                    sizes[n]
                    for n in (index, index + 1, index + 2, index - 1)
                    if 0 <= n < len(sizes)
                ]
                best = min(
                    neighbors, key=lambda size: self.estimate_cost(blocks | {iter_var: size})
                )
                changed, blocks[iter_var] = changed or best != blocks[iter_var], best
        return blocks

    def list_block_size_candidates(self, iter_var: IterVar) -> list[int]:
        """Return tile multiples with little remainder, each about half the previous one."""
        span, sizes = self.spans[iter_var], [iter_var.extent]
        units, block_count = -(-iter_var.extent // span), 2
        while sizes[-1] > span:
            size = min(
                (
                    -(-units // n)
                    for n in range(block_count, block_count + min(block_count // 2, 8) + 1)
                ),
                key=lambda s: (-units % s > units / 50) * (-units % s),
            )
            sizes += [size * span] * (size * span < sizes[-1])
            block_count *= 2
        return sizes

    def divide_among_threads(self, schedule: Schedule, threads: int) -> Schedule:
        """Return `schedule` with spatial blocks for `threads`. The summation order is unchanged."""
        self.splits, self.cost_cache = schedule.splits, {}
        busy_cycles = self.estimate_cost(schedule.blocks).busy_cycles
        self.task_count = min(tuning.TASKS_PER_THREAD * threads, choose_task_count(schedule.cycles))
        self.core_count, self.cost_cache = threads, {}
        blocks = self.run_coordinate_descent(self.problem.spatial_axes, schedule.blocks)
        work_ratio = self.estimate_cost(blocks).busy_cycles / busy_cycles
        return replace(schedule, blocks=blocks, cycles=schedule.cycles * work_ratio)

    def build_schedule(self, blocks: Sizes) -> Schedule:
        cycles, splits, resident_operand, _ = self.estimate_cost(blocks)
        reduction_block_count = math.prod(
            -(-c.extent // blocks[c]) for c in self.problem.reduction_axes
        )
        while (
            1 < splits < tuning.MAX_REDUCTION_SPLITS
            and reduction_block_count % (2 * splits) == 0
            and self.estimate_store_cycles(2 * splits) < tuning.MAX_EXTRA_SPLIT_COST_RATIO * cycles
        ):
            splits *= 2  # Extra splits are nearly free, and many-core machines need them.
        registers = self.register_blocking
        return Schedule(
            self.vector_axis, registers.width, dict(registers.tile), blocks, self.order,
            self.packed,
            resident_operand, splits, self.problem.is_large, cycles,
            clipped_windows=registers.list_clipped_windows(registers.tile),
        )  # fmt: skip
