"""Emit prefix scans, such as `cumsum`."""

from contextlib import ExitStack

from pullback.backends.cpu.codegen import cost_model
from pullback.backends.cpu.codegen.parallel_tasks import TaskGrid, choose_task_count
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter, emit_window_start
from pullback.compiler.stages import loop_transforms
from pullback.compiler.stages.ir import PrefixScan
from pullback.core import dtypes
from pullback.expr import index_ops
from pullback.loops.arithmetic import emit_register_op
from pullback.loops.ir import F64, Value


def emit_task(scope: VectorEmitter, stage: PrefixScan, task: Value) -> int:
    """Emit the body of one task, and return the task count."""
    b, scan_axis, (store,) = (
        scope.b,
        stage.scan_axis,
        loop_transforms.flatten_accesses(stage.stores),
    )
    batch_axes = [c for c in stage.iter_vars if c is not scan_axis and c.extent > 1]
    vector_width = cost_model.compute_vector_width(scope.target, [store.value])
    vector_axis = next(
        (c for c in batch_axes if index_ops.get_stride(store.indices[0], c) == 1), None
    )
    batch_width = min(2 * vector_width, vector_axis.extent) if vector_axis else 1
    trip_counts = [
        -(-c.extent // batch_width) if c is vector_axis else c.extent for c in batch_axes
    ]
    grid = TaskGrid.from_trip_counts(
        trip_counts, choose_task_count(index_ops.count_iterations(stage.iter_vars))
    )
    identity = scope.emit_identity(stage.op, store.value.dtype)
    # A float32 sum is carried in float64, so that its error does not grow with its length.
    carry_type = F64 if stage.op == "add" and store.value.dtype == dtypes.float32 else identity.type

    with ExitStack() as stack:
        for iter_var, iteration in zip(batch_axes, grid.enter_loops(stack, task, trip_counts)):
            step = batch_width if iter_var is vector_axis else 1
            scope = scope.bind_iter_var(
                iter_var, emit_window_start(b, iteration, step, iter_var.extent), step
            )
        carry = b.variable(b.splat(b.cast(identity, carry_type), batch_width))

        def emit_scan_step(position: Value, width: int) -> None:
            inner = scope.bind_iter_var(scan_axis, position, width)
            x = b.splat(inner.emit_expr(store.value), width * batch_width)
            if width == 1:
                carry.value = emit_register_op(b, stage.op, carry.value, b.cast(x, carry_type))
                inner.emit_store(store.buffer, store.indices[0], b.cast(carry.value, x.type))
                return
            for bit in range((width - 1).bit_length()):
                # Sklansky scan: each block's upper half combines with its lower half's total.
                shuffle_mask = [
                    (k >> bit << bit) - 1 if k >> bit & 1 else width + k for k in range(width)
                ]
                x = emit_register_op(
                    b, stage.op, b.shuffle(x, b.splat(identity, width), shuffle_mask), x
                )
            previous_carry = carry.value
            inner.emit_store(
                store.buffer,
                store.indices[0],
                emit_register_op(
                    b, stage.op, b.splat(b.cast(previous_carry, identity.type), width), x
                ),
            )
            carry.value = emit_register_op(
                b, stage.op, previous_carry, b.cast(b.extract_lane(x, width - 1), carry_type)
            )

        width = 1 if vector_axis else vector_width
        vector_count, remainder = divmod(scan_axis.extent, width)
        if vector_count:
            with b.loop(vector_count) as iteration:
                emit_scan_step(iteration * width, width)
        if remainder:
            emit_scan_step(b.constant(vector_count * width), remainder)
    return grid.task_count
