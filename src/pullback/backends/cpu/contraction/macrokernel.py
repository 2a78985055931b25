"""Code generation for one contraction task: pack a block, run the microkernel, store the output.

Packing and the epilogue are ordinary loop kernels, so producers and consumers fuse into them. A
tail block is shifted inwards, so every block has the same size and the same code.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import loop_emitter, loop_scheduler
from pullback.backends.cpu.codegen.parallel_tasks import delinearize_index
from pullback.backends.cpu.codegen.vector_emitter import (
    VectorAxis,
    VectorEmitter,
    emit_window_start,
)
from pullback.backends.cpu.contraction.lowering import TiledContraction, make_split_var
from pullback.backends.cpu.contraction.microkernel import (
    Microkernel,
    PartialSums,
    count_partial_sum_bytes,
)
from pullback.backends.cpu.contraction.packed_layout import make_padded_buffer
from pullback.backends.cpu.contraction.panels import MemoryPanel, Panel, StreamedPanel
from pullback.backends.cpu.contraction.prefetching import (
    Footprint,
    PrefetchQueue,
    count_queue_bytes,
    find_footprints,
)
from pullback.compiler.contraction.nest_lowering import get_direct_store_offset
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import Buffer, LoopKernel, Store
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES, round_up
from pullback.core.tuples import replace_item
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar
from pullback.loops.ir import BOOL, I64, Value


def emit_task(
    scope: VectorEmitter, stage: TiledContraction, scratch: Value, task: Value, previous_task: Value
) -> int:
    """Emit the body of `task`, and return its scratch memory size in bytes."""
    emitter = _TaskEmitter(scope, stage, scratch)
    emitter.emit_body(task, previous_task)
    return emitter.scratch_bytes


class _TaskEmitter:
    def __init__(self, scope: VectorEmitter, stage: TiledContraction, scratch: Value) -> None:
        self.scope, self.b, self.stage, self.schedule = scope, scope.b, stage, stage.schedule
        self.spatial_axes, self.reduction_axes, self.vector_axis = (
            stage.nest.spatial_axes,
            stage.nest.reduction_axes,
            stage.schedule.vector_axis,
        )
        self.dtype = stage.operands[0].dtype
        self.grid = [*map(self.schedule.count_blocks, self.schedule.order), self.schedule.splits]
        self.reduction_block_count = math.prod(map(self.schedule.count_blocks, self.reduction_axes))
        self.scratch, self.scratch_bytes = scratch, 0
        self.pointers = self.scope.pointers = dict(scope.pointers)
        self.starts: dict[IterVar, AffineExpr] = {}
        """The origin of the current block along each axis."""
        self.overlaps: dict[IterVar, Value] = {}
        """The number of leading elements that the previous block already computed, per axis."""

    def emit_body(self, task: Value, previous_task: Value) -> None:
        b, schedule = self.b, self.schedule
        *block_indices, split_index = delinearize_index(task, self.grid)
        self.scope = self.scope.bind_iter_var(make_split_var(schedule), split_index)
        self.bind_block_origins(schedule.order, block_indices)
        results, epilogue = self.make_output_panel()
        overlaps = [self.overlaps[c] for c in self.spatial_axes]
        if epilogue:  # The epilogue stores the entire block, so no tile may be skipped.
            self.overlaps |= dict.fromkeys(self.spatial_axes, b.constant(0))
        first, end = self.get_reduction_range(task)
        with b.loop(end, first) as block_index:
            self.bind_block_origins(
                self.reduction_axes,
                delinearize_index(
                    block_index, list(map(schedule.count_blocks, self.reduction_axes))
                ),
            )
            operands = [self.make_operand_panel(side, task, previous_task) for side in (0, 1)]
            partial = None
            if self.reduction_block_count > schedule.splits:
                cursor = b.variable(self.allocate_scratch(count_partial_sum_bytes(self.stage)))
                partial = PartialSums(cursor, block_index.eq(first), block_index.eq(end - 1))
            queue = self.build_prefetch_queue(task, block_index, bool(epilogue))
            origins = {c: self.scope.emit_scalar_index(x) for c, x in self.starts.items()}
            microkernel = Microkernel(
                self.scope, self.stage, origins, self.overlaps, partial, queue
            )
            microkernel.emit_block(operands, results)
        if epilogue:
            self.emit_epilogue(epilogue, overlaps)

    def emit_epilogue(self, kernel: LoopKernel, overlaps: Sequence[Value]) -> None:
        """Emit `kernel`. An update in place is not idempotent, so it skips a tail's `overlaps`."""
        is_in_place = not {x.base for x in kernel.reads}.isdisjoint(x.base for x in kernel.writes)
        axis = next((n for n, overlap in enumerate(overlaps) if overlap.constant is None), None)
        if not is_in_place or axis is None:
            self.emit_loop_kernel(kernel)
            return
        local, remaining = kernel.iter_vars[axis], replace_item(overlaps, axis, self.b.constant(0))
        tail = IterVar.make(
            local.depth, local.ordinal, self.spatial_axes[axis].extent % local.extent
        )
        stores = loop_transforms.substitute_in_stores(
            kernel.stores, {local: tail.index + (local.extent - tail.extent)}
        )
        with self.b.if_then(overlaps[axis].eq(0)):
            self.emit_epilogue(kernel, remaining)
        with self.b.or_else():
            self.emit_epilogue(
                LoopKernel(stores, replace_item(kernel.iter_vars, axis, tail)), remaining
            )

    def get_reduction_range(self, task: Value) -> tuple[Value, Value]:
        """Return the index of the first reduction block of `task`, and the end of its blocks."""
        splits, split_index = self.schedule.splits, delinearize_index(task, self.grid)[-1]
        first, end = (
            n * self.reduction_block_count / splits for n in (split_index, split_index + 1)
        )
        return first, end

    def bind_block_origins(
        self, iter_vars: Sequence[IterVar], block_indices: Sequence[Value]
    ) -> None:
        for iter_var, block_index in zip(iter_vars, block_indices):
            size = self.schedule.blocks[iter_var]
            start = IterVar.make(-1, iter_var.ordinal, iter_var.extent - size + 1)
            value = emit_window_start(self.b, block_index, size, iter_var.extent)
            self.scope, self.starts[iter_var] = self.scope.bind_iter_var(start, value), start.index
            remainder = iter_var.extent % size
            self.overlaps[iter_var] = (
                block_index * size - value if remainder else self.b.constant(0)
            )

    def emit_loop_kernel(self, kernel: LoopKernel) -> None:
        kernel = replace(kernel, is_cold=self.stage.is_cold)
        loop_emitter.emit_nests(
            self.scope, loop_scheduler.schedule_kernel(kernel, self.scope.target)
        )

    # Prefetching

    def build_prefetch_queue(
        self, task: Value, block_index: Value, has_epilogue: bool
    ) -> PrefetchQueue | None:
        """Queue what is accessed after the microkernel runs on `block_index` of `task`."""
        b, schedule, stage = self.b, self.schedule, self.stage
        if schedule.stream or schedule.cycles < tuning.MIN_BLOCK_PREFETCH_CYCLES:
            return None

        def list_accesses(roots: Sequence[Expr]) -> list[tuple[Buffer, AffineExpr]]:
            return [
                (x.array, index_ops.dot(x.indices, x.array.strides)) for x in ir.find_loads(roots)
            ]

        inputs, outputs = (
            find_footprints(accesses, schedule.blocks, self.scope.target)
            for accesses in (
                list_accesses([x.element for x in stage.factors]),
                [
                    *list_accesses([x.value for x in stage.stores]),
                    *((x.buffer, x.offset) for x in stage.stores),
                ],
            )
        )
        traffic_bytes = sum(buffer.nbytes for buffer in {x.buffer for x in inputs + outputs})
        if traffic_bytes < tuning.MIN_PREFETCHED_BYTES_PER_CYCLE * schedule.cycles:
            return None
        queue = PrefetchQueue(self.allocate_scratch(count_queue_bytes(inputs + outputs)))
        is_last = (block_index + 1).eq(self.get_reduction_range(task)[1])
        # A thread's tasks are mostly consecutive.
        next_task = b.op("min", task + b.cast(is_last, I64), schedule.task_count - 1)
        next_first, next_end = self.get_reduction_range(next_task)
        current, following = (
            (task, block_index),
            (next_task, b.select(is_last, next_first, block_index + 1)),
        )
        for footprint in inputs:
            address = self.emit_block_address(footprint, *following)
            with b.if_then(address.ne(self.emit_block_address(footprint, *current))):
                queue.emit_append(footprint, address)
        # Without an epilogue, the microkernel itself writes the output, in the last block.
        with b.if_then(is_last if has_epilogue else (following[1] + 1).eq(next_end)):
            for footprint in outputs:
                position = current if has_epilogue else following
                queue.emit_append(footprint, self.emit_block_address(footprint, *position))
        return queue

    def emit_block_address(self, footprint: Footprint, task: Value, block_index: Value) -> Value:
        schedule, (*spatial_indices, split_index) = (
            self.schedule,
            delinearize_index(task, self.grid),
        )
        counts = list(map(schedule.count_blocks, self.reduction_axes))
        scope = self.scope.bind_iter_var(make_split_var(schedule), split_index)
        for c, index in zip(
            (*schedule.order, *self.reduction_axes),
            (*spatial_indices, *delinearize_index(block_index, counts)),
        ):
            scope = scope.bind_iter_var(
                c, emit_window_start(self.b, index, schedule.blocks[c], c.extent)
            )
        return self.b.offset(*scope.emit_address(footprint.buffer, footprint.start))

    # Unpacked arrays

    def make_operand_panel(self, side: int, task: Value, previous_task: Value) -> Panel:
        operand, schedule = self.stage.factors[side], self.schedule
        if schedule.packed[side]:
            return self.pack_operand(operand, self.is_stale(operand, task, previous_task))
        if schedule.stream and schedule.stream.side == side:
            positions = {
                c: (self.scope.emit_scalar_index(self.starts[c]), 0)
                for c in sorted(operand.iter_vars)
            }
            vector_axis = VectorAxis(self.vector_axis, schedule.width)
            return StreamedPanel(self.scope, operand, vector_axis, positions)
        assert operand.direct_access
        return self.make_buffer_panel(*operand.direct_access)

    def make_buffer_panel(self, buffer: Buffer, offset: AffineExpr) -> MemoryPanel:
        byte_strides = {
            c: (index_ops.get_stride(offset, c) or 0) * self.dtype.itemsize
            for c in offset.free_vars
        }
        pointer, byte_offset = self.scope.emit_address(
            buffer, *scalar_ops.substitute([offset], self.starts)
        )
        return MemoryPanel(pointer, byte_strides, byte_offset)

    # Arrays in scratch memory

    def allocate_scratch(self, size: int) -> Value:
        pointer = self.b.offset(self.scratch, self.scratch_bytes)
        self.scratch_bytes += round_up(size) + CACHE_LINE_BYTES
        return pointer

    def allocate_block_buffer(self, shape: Sequence[int], aligned: bool) -> Buffer:
        buffer = make_padded_buffer(shape, self.dtype, self.schedule.width if aligned else 1)
        self.pointers[buffer] = self.allocate_scratch(buffer.nbytes)
        return buffer

    def is_stale(self, operand: ContractionOperand, task: Value, previous_task: Value) -> Value:
        """Whether `task` needs a different block of `operand` than `previous_task` packed."""
        if self.reduction_block_count > 1:
            return self.b.constant(True, BOOL)
        stale: Value = previous_task < 0
        block_indices = zip(
            delinearize_index(task, self.grid), delinearize_index(previous_task, self.grid)
        )
        for iter_var, (current_index, previous_index) in zip(self.schedule.order, block_indices):
            if iter_var in operand.iter_vars and self.schedule.count_blocks(iter_var) > 1:
                stale |= current_index.ne(previous_index)
        return stale

    def pack_operand(self, operand: ContractionOperand, stale: Value) -> MemoryPanel:
        blocks, layout = self.schedule.blocks, operand.list_packed_dimensions(self.vector_axis)
        *rows, length = (dimension.compute_size(blocks) for dimension in layout)
        # If possible, split rows into one micropanel per tile, so that reads are sequential.
        axis = layout[-1].plain_axis
        has_micropanels = axis in self.spatial_axes and (
            axis is self.vector_axis
            or (
                self.schedule.has_edge_tiles
                and self.schedule.tile.get(axis, 1) > 1
                and length * self.dtype.itemsize >= tuning.MAX_HARDWARE_PREFETCH_STRIDE_BYTES
                and self.schedule.cycles > tuning.MIN_BROADCAST_MICROPANEL_CYCLES
            )
        )
        width = (
            min(length, self.schedule.get_tile_extent(axis)) if axis and has_micropanels else length
        )
        micropanel_count = -(-length // width)
        buffer = self.allocate_block_buffer(
            [micropanel_count, *rows, width], self.vector_axis in operand.iter_vars
        )
        micropanel_bytes, *strides = (stride * self.dtype.itemsize for stride in buffer.strides)

        *outer, micropanel, last = iter_vars = index_ops.make_iter_vars(
            [*rows, micropanel_count, width]
        )
        column = index_ops.clamp(micropanel.index * width, 0, length - width) + last.index
        indices, byte_strides, offset = (
            scalar_ops.substitute(operand.indices, self.starts),
            dict[IterVar, int](),
            0,
        )
        for dimension, index, stride in zip(
            layout, [*index_ops.make_indices(outer), column], strides
        ):
            indices[dimension.axis] += (
                index + dimension.compute_min_index(blocks)
            ) * dimension.step
            byte_strides |= {iter_var: k * stride for iter_var, k in dimension.terms}
            offset -= dimension.compute_min_index(blocks) * stride
        store = Store(
            buffer,
            index_ops.make_indices([micropanel, *outer, last]),
            operand.load_element(tuple(indices)),
        )
        with self.b.if_then(stale):
            self.emit_loop_kernel(LoopKernel((store,), iter_vars))
        return MemoryPanel(
            self.pointers[buffer],
            byte_strides,
            offset,
            {axis: micropanel_bytes} if axis and micropanel_count > 1 else {},
        )

    def make_output_panel(self) -> tuple[MemoryPanel, LoopKernel | None]:
        """Return the microkernel's output panel, and the epilogue kernel that reads it, if any."""
        stores, offset = self.stage.stores, get_direct_store_offset(self.stage.stores)
        if offset is not None and dict(offset.terms).get(self.vector_axis, 1) == 1:
            return self.make_buffer_panel(stores[0].buffer, offset), None
        order = sorted(self.spatial_axes, key=lambda c: c is self.vector_axis)
        buffer = self.allocate_block_buffer([self.schedule.blocks[c] for c in order], aligned=True)
        local = dict(zip(order, index_ops.make_iter_vars(buffer.shape)))
        stores = loop_transforms.substitute_in_stores(
            stores, {c: self.starts[c] + local[c].index for c in order}
        )
        stores = ir.substitute_accumulator(stores, buffer[index_ops.make_indices(local.values())])
        byte_strides = {c: stride * self.dtype.itemsize for c, stride in zip(order, buffer.strides)}
        return MemoryPanel(self.pointers[buffer], byte_strides), LoopKernel(
            stores, tuple(map(local.__getitem__, self.spatial_axes))
        )
