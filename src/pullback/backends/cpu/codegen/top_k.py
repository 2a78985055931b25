"""Emit the `top_k` kernel, which finds the indices of the k smallest keys of each row.

The k smallest keys so far are kept sorted. After a short prefix of a row, few keys are below the
largest of them, so nearly all the work is one comparison per vector.
"""

from contextlib import ExitStack

from pullback.backends.cpu.codegen.parallel_tasks import TaskGrid, choose_task_count
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter
from pullback.compiler.stages import loop_transforms
from pullback.compiler.stages.ir import TopKKernel
from pullback.expr import index_ops
from pullback.loops.arithmetic import get_register_type
from pullback.loops.ir import I32, I64, Operand, Value


def emit_task(scope: VectorEmitter, stage: TopKKernel, task: Value) -> int:
    """Emit the body of one task, and return the task count."""
    b, sort_axis, count, (store,) = (
        scope.b,
        stage.sort_axis,
        stage.count,
        loop_transforms.flatten_accesses(stage.stores),
    )
    batch_axes = [c for c in stage.iter_vars if c is not sort_axis and c.extent > 1]
    grid = TaskGrid.from_trip_counts(
        [c.extent for c in batch_axes],
        choose_task_count(index_ops.count_iterations(stage.iter_vars)),
    )
    type = get_register_type(store.value.dtype)
    width = min(2 * scope.target.get_vector_width(type.element_bytes), sort_axis.extent)
    entries, key_buffer = b.alloca(16 * count), b.alloca(width * type.element_bytes)

    def get_entry_pointer(rank: Operand) -> Value:
        """Return the address of entry `rank`: a key, and its position at byte offset 8."""
        return b.offset(entries, b.as_value(rank) * 16)

    def insert_entry(key: Value, position: Value, last: Operand) -> None:
        rank = b.variable(last)
        with b.infinite_loop():
            b.break_if(rank.value.eq(0))
            current_entry, previous_entry = (
                get_entry_pointer(rank.value),
                get_entry_pointer(rank.value - 1),
            )
            b.break_if(b.load(previous_entry, type) <= key)
            b.store(current_entry, b.load(previous_entry, I64.with_lanes(2)))
            rank.value -= 1
        b.store(get_entry_pointer(rank.value), key)
        b.store(get_entry_pointer(rank.value), position, 8)

    def load_threshold() -> Value:
        return b.load(get_entry_pointer(count - 1), type)

    with ExitStack() as stack:
        for iter_var, iteration in zip(
            batch_axes, grid.enter_loops(stack, task, [c.extent for c in batch_axes])
        ):
            scope = scope.bind_iter_var(iter_var, iteration)
        with b.loop(count) as position:
            insert_entry(
                scope.bind_iter_var(sort_axis, position).emit_expr(store.value), position, position
            )
        with b.loop(sort_axis.extent, count, width) as first:
            start = b.op("min", first, sort_axis.extent - width)
            keys = b.splat(
                scope.bind_iter_var(sort_axis, start, width).emit_expr(store.value), width
            )
            # The last vector shifts inwards, so mask out the keys already processed.
            candidate_mask = b.variable(
                b.pack_mask(keys < load_threshold()) >> (first - start) << (first - start)
            )
            b.store(key_buffer, keys)
            with b.infinite_loop():
                b.break_if(candidate_mask.value.eq(0))
                lane = b.op("popcount", (candidate_mask.value - 1) & ~candidate_mask.value)
                candidate_mask.value &= candidate_mask.value - 1
                key = b.load(b.offset(key_buffer, lane * type.element_bytes), type)
                with b.if_then(key < load_threshold()):
                    insert_entry(key, start + lane, count - 1)
        with b.loop(count) as rank:
            (rank_var,) = index_ops.make_inner_vars([count], ())
            key_index = b.cast(b.load(get_entry_pointer(rank), I64, 8), I32)
            scope.bind_iter_var(rank_var, rank).emit_store(
                store.buffer, store.indices[0], key_index
            )
    return grid.task_count
