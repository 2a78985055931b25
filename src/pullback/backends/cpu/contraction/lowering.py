"""Lowering of each contraction to the stages that compute it."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.autoscheduler import choose_schedule
from pullback.backends.cpu.contraction.axis_merging import NestKernel, merge_axes
from pullback.backends.cpu.contraction.packed_layout import make_padded_buffer
from pullback.backends.cpu.contraction.schedule import Problem, Schedule
from pullback.backends.cpu.contraction.streaming import choose_streaming_schedule
from pullback.compiler.analysis.materialization import (
    OperandThresholds,
    OperandUses,
    should_materialize_operand,
)
from pullback.compiler.contraction.loop_nests import LoopNest, build_loop_nests
from pullback.compiler.contraction.nest_lowering import (
    build_naive_kernel,
    get_direct_store_offset,
    get_operand_shapes,
    make_nest_operands,
    make_nest_stores,
)
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import (
    Block,
    Buffer,
    Contraction,
    Kernel,
    LoopKernel,
    Stage,
)
from pullback.core.frozen import frozen
from pullback.core.tuples import replace_item
from pullback.expr import index_ops
from pullback.expr.nodes import Expr, IterVar
from pullback.loops.target import Target
from pullback.primitives.arithmetic import mul


@frozen
class TiledContraction(NestKernel):
    """A scheduled loop nest."""

    schedule: Schedule
    supports_in_place_epilogue = True


def make_split_var(schedule: Schedule) -> IterVar:
    """Return the index variable of a split reduction. Its depth, -2, is reserved."""
    return IterVar.make(-2, 0, schedule.splits)


def lower_contractions(block: Block, target: Target, threads: int) -> None:
    _ContractionLowering(target).lower_block(block, threads)


class _ContractionLowering:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.prepacking_budget_bytes = tuning.MAX_AMORTIZED_PREPACKED_BYTES
        self.schedules: dict[Hashable, Schedule] = {}

    def lower_block(self, block: Block, threads: int | None) -> None:
        """Lower the contractions of `block` in place. `threads` is None inside a task."""
        lowered: Block = []
        for stage in block:
            if isinstance(stage, ir.Loop):
                written_buffers = set(stage.writes)
                for index, inner in enumerate(stage.body):
                    if isinstance(inner, Contraction):
                        stage.body[index] = self.prepack_invariant_operands(
                            inner, written_buffers, lowered
                        )
            for child_block in stage.get_blocks():
                self.lower_block(
                    child_block,
                    None if isinstance(stage, ir.Tiling) and stage.parallel else threads,
                )
            if isinstance(stage, Contraction):
                stage = _materialize_expensive_operands(stage, self.target, lowered)
                for nest in build_loop_nests(stage.contract):
                    lowered += _inherit_metadata(self.lower_nest(stage, nest, threads), stage)
            else:
                lowered.append(stage)
        block[:] = lowered

    def get_schedule(self, problem: Problem, threads: int | None) -> Schedule:
        """Return the schedule for `problem`, cached because network layers repeat shapes."""
        if schedule := choose_streaming_schedule(problem, threads):
            return schedule
        key = problem.cache_key, threads
        if key not in self.schedules:
            self.schedules[key] = choose_schedule(problem, threads)
        return self.schedules[key]

    def lower_nest(
        self, stage: Contraction, nest: LoopNest, threads: int | None
    ) -> Iterator[Stage]:
        if nest.operands is None or _is_tiny(nest):
            yield build_naive_kernel(stage, nest, mul.lower_element)
            return
        kernel = _build_nest_kernel(stage, nest)
        problem, stores, nest = _build_problem(kernel, self.target), kernel.stores, kernel.nest
        if stage.contract.reduced_precision:
            from pullback.backends.cpu.contraction.winograd import plans, stages  # Rarely needed.

            if plan := plans.choose_plan(
                problem, lambda: self.get_schedule(problem, threads).cycles
            ):
                block = stages.build_stages(plan, stores, problem.vector_width, threads is not None)
                self.lower_block(block, threads)
                yield from block
                return
        schedule = self.get_schedule(problem, threads)
        tiled = TiledContraction(stores, kernel.operands, kernel.shapes, nest, schedule)
        if schedule.splits == 1:
            yield tiled
            return
        # Large partial sums have the result's layout, so that any transposition is done in cache.
        order = sorted(
            nest.spatial_axes, key=lambda c: c is schedule.vector_axis and not problem.is_large
        )
        partial, total = ir.split_reduction(
            "add", ir.make_accumulator(stage.operands[0].dtype), make_split_var(schedule), order
        )
        yield replace(tiled, stores=(partial,))
        yield LoopKernel(ir.substitute_accumulator(stores, total), nest.spatial_axes)

    def is_large_and_narrow(self, operand: Expr) -> bool:
        """Whether a widened copy of `operand` costs more to read than its source to pack."""
        source = max(
            (x.array for x in ir.find_loads([operand])), key=lambda x: x.span, default=None
        )
        return (
            source is not None
            and source.dtype.itemsize < operand.dtype.itemsize
            and source.nbytes > self.target.l2_bytes
        )

    def reserve_prepacking(self, stage: Contraction, operand: ContractionOperand) -> bool:
        """Whether to store a packed `operand`. Those that gain little share a memory budget."""
        size = math.prod(operand.shape)
        if stage.contract.mac_count < tuning.MIN_AMORTIZED_PACKING_MACS_PER_ELEMENT * size:
            return True
        if size * operand.value.dtype.itemsize > self.prepacking_budget_bytes:
            return False
        self.prepacking_budget_bytes -= size * operand.value.dtype.itemsize
        return True

    def prepack_invariant_operands(
        self, stage: Contraction, written_buffers: set[Buffer], preceding_stages: Block
    ) -> Contraction:
        """Hoist the packing of loop-invariant operands into `preceding_stages`, if profitable."""
        operands, nest = stage.operands, next(build_loop_nests(stage.contract))
        loop_invariant = tuple(
            written_buffers.isdisjoint(y.array for y in ir.find_loads([x]))
            and not self.is_large_and_narrow(x)
            for x in operands
        )
        if stage.contract.window_constraints or not any(loop_invariant) or _is_tiny(nest):
            return stage
        problem = _build_problem(_build_nest_kernel(stage, nest), self.target)
        problem = replace(problem, loop_invariant=loop_invariant)
        schedule = self.get_schedule(problem, None)
        for side, operand in enumerate(problem.operands):
            if (
                loop_invariant[side]
                and schedule.packed[side]
                and self.reserve_prepacking(stage, operand)
            ):
                iter_vars = index_ops.make_iter_vars(get_operand_shapes(stage)[side])
                order = sorted(
                    iter_vars,
                    key=lambda c: schedule.vector_axis in operand.indices[c.ordinal].free_vars,
                )
                buffer = make_padded_buffer(
                    [c.extent for c in order], operand.value.dtype, schedule.width
                )
                stage = _materialize_operand(buffer, order, stage, side, preceding_stages)
        return stage


def _materialize_expensive_operands(
    stage: Contraction, target: Target, preceding_stages: Block
) -> Contraction:
    """Materialize in `preceding_stages` the operands that are expensive to compute while packing.

    Each phase of a strided output repacks its operands. Also, a loop kernel can split its loops to
    eliminate an index division, whereas packing cannot, because its blocks start at any offset.
    """
    phases = [nest for nest in build_loop_nests(stage.contract) if nest.operands]
    factors = make_nest_operands(stage, phases[0]) if phases else ()
    thresholds = OperandThresholds(tuning.STORE_RELOAD_CYCLES, tuning.MIN_EXTRA_KERNEL_MACS)
    for side, operand in enumerate(factors):
        uses = OperandUses(
            operand.compute_cycles,
            len(phases) - 1,
            stage.contract.mac_count,
            operand.has_index_division,
        )
        if should_materialize_operand(uses, thresholds) and not _is_streamed(stage, side, target):
            buffer = Buffer(operand.shape, operand.value.dtype)
            stage = _materialize_operand(
                buffer, index_ops.make_iter_vars(operand.shape), stage, side, preceding_stages
            )
    return stage


def _is_streamed(stage: Contraction, side: int, target: Target) -> bool:
    nest = next(build_loop_nests(stage.contract))
    if stage.contract.window_constraints or _is_tiny(nest):
        return False
    schedule = choose_streaming_schedule(
        _build_problem(_build_nest_kernel(stage, nest), target), None
    )
    return bool(schedule and schedule.stream and schedule.stream.side == side)


def _materialize_operand(
    buffer: Buffer, order: Sequence[IterVar], stage: Contraction, side: int, preceding_stages: Block
) -> Contraction:
    """Return `stage` with operand `side` materialized in `buffer`, with its axes in `order`."""
    kernel, value = ir.materialize_expr(stage.operands[side], order, buffer)
    preceding_stages.extend(_inherit_metadata([kernel], stage))
    lhs, rhs = replace_item(stage.operands, side, value)
    return replace(stage, operands=(lhs, rhs))


def _inherit_metadata(stages: Iterable[Stage], origin: Kernel) -> Block:
    block = [
        replace(
            x, sources=origin.sources, is_cold=origin.is_cold, is_negligible=origin.is_negligible
        )
        if isinstance(x, Kernel)
        else x
        for x in stages
    ]
    for inner in (inner for stage in block for inner in stage.get_blocks()):
        inner[:] = _inherit_metadata(inner, origin)
    return block


def _build_nest_kernel(stage: Contraction, nest: LoopNest) -> NestKernel:
    kernel = NestKernel(
        make_nest_stores(stage, nest),
        stage.operands,
        get_operand_shapes(stage),
        nest,
        is_cold=stage.is_cold,
    )
    is_large = stage.contract.mac_count >= tuning.MIN_MERGED_AXES_MACS
    return merge_axes(kernel) if is_large else kernel


def _build_problem(kernel: NestKernel, target: Target) -> Problem:
    stores, factors, nest = kernel.stores, kernel.factors, kernel.nest
    strides = {c: index_ops.get_stride(stores[0].offset, c) or 0 for c in nest.spatial_axes}
    return Problem(
        nest.spatial_axes,
        nest.reduction_axes,
        factors,
        strides,
        get_direct_store_offset(stores) is None,
        target,
        is_cold=kernel.is_cold,
    )


def _is_tiny(nest: LoopNest) -> bool:
    return (
        not nest.reduction_axes
        or index_ops.count_iterations(nest.spatial_axes + nest.reduction_axes)
        <= tuning.MAX_NAIVE_CONTRACTION_MACS
    )
