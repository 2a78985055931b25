"""Emit the loop nests that `loop_scheduler` has scheduled."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import interleaved_access, loop_scheduler, prefetch
from pullback.backends.cpu.codegen.loop_nest import LoopNest, count_nodes, unroll_stores
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter, emit_window_start
from pullback.compiler.stages.ir import Store, list_store_exprs
from pullback.expr import scalar_ops
from pullback.expr.nodes import Apply, IterVar, Load, Reduction, walk
from pullback.loops.arithmetic import from_memory, get_memory_type, to_memory
from pullback.loops.ir import Value

Chunk = tuple[Value, Value] | Value
"""A task's iterations of one loop: a (start, stop) range, or a single iteration."""


def emit_nests(scope: VectorEmitter, nests: Sequence[LoopNest], task: Value | None = None) -> None:
    """Emit the part of `nests` assigned to `task`, or all iterations if `task` is None."""
    b, task_count = scope.b, loop_scheduler.count_tasks(nests)
    if task is None or task_count == 1:
        for nest in nests:
            _NestEmitter(nest, []).emit_body(scope.make_child_scope(), 0)
        return
    for nest, tasks in zip(nests, loop_scheduler.assign_tasks(nests)):
        grid, local_task = nest.make_task_grid(len(tasks)), task - tasks.start
        with ExitStack() as stack:
            if len(tasks) < task_count:
                stack.enter_context(b.if_then((local_task >= 0) & (local_task < len(tasks))))
            if grid.task_count != len(tasks):
                start, stop = (
                    n * grid.task_count / len(tasks) for n in (local_task, local_task + 1)
                )
                local_task = stack.enter_context(b.loop(stop, start))
            _NestEmitter(nest, grid.emit_task_ranges(local_task)).emit_body(
                scope.make_child_scope(), 0
            )


class _NestEmitter:
    def __init__(self, nest: LoopNest, chunks: Sequence[Chunk]) -> None:
        self.nest, self.chunks, self.roots = nest, chunks, list_store_exprs(nest.stores)
        self.has_reductions = any(isinstance(x, Reduction) for x in walk(self.roots))
        self.condition = nest.stores[0].condition
        """A scatter's condition until it is emitted: once per window, for all of its stores."""
        self.condition_depth = max(
            (nest.iter_vars.index(c) + 1 for c in self.condition.free_vars), default=0
        )
        self.stores = tuple(replace(store, condition=scalar_ops.TRUE) for store in nest.stores)
        if self.condition_depth == len(nest.iter_vars) and nest.width == 1 and nest.is_idempotent:
            # Single-element scatters implement boolean masks, so a branch is unpredictable.
            self.condition, self.stores = scalar_ops.TRUE, nest.stores
        self.iter_vars = list(nest.iter_vars)
        if nest.height > 1:  # That loop iterates over the first row of each block.
            row_var = nest.iter_vars[-2]
            first_row_var = self.iter_vars[-2] = IterVar.make(
                row_var.depth, -1, row_var.extent - nest.height + 1
            )
            self.stores = unroll_stores(self.stores, row_var, first_row_var.index, nest.height)
        is_vector = nest.width > nest.height == 1
        is_cheap = (
            is_vector
            and nest.execution_count > 0
            and not self.has_reductions
            and count_nodes(self.stores) <= tuning.MAX_FULLY_UNROLLED_NODES
        )
        self.max_unrolled_iterations = (
            tuning.MAX_FULLY_UNROLLED_HOT_ITERATIONS
            if nest.cycles > tuning.MIN_PREFETCH_CYCLES
            else tuning.MAX_FULLY_UNROLLED_ITERATIONS
        ) * is_cheap

    def emit_body(self, scope: VectorEmitter, depth: int) -> None:
        """Emit the code nested inside the outermost `depth` loops."""
        if self.has_reductions:
            scope.hoist_reductions(self.roots)
        with ExitStack() as stack:
            if depth == self.condition_depth and self.condition is not scalar_ops.TRUE:
                stack.enter_context(scope.b.if_then(scope.emit_expr(self.condition)))
                scope = scope.make_child_scope()
            if depth == len(self.iter_vars):
                _emit_iteration(scope, self.stores)
                return
            for inner in self.emit_loop(scope, depth):
                self.emit_body(inner, depth + 1)

    def count_inner_iterations(self, depth: int) -> int:
        return math.prod(-(-c.extent // self.nest.get_step(c)) for c in self.nest.iter_vars[depth:])

    def emit_loop(self, scope: VectorEmitter, depth: int) -> Iterator[VectorEmitter]:
        """Emit the loop at `depth`, yielding each body's scope. Short, cheap loops are unrolled."""
        b, nest, iter_var = scope.b, self.nest, self.iter_vars[depth]
        extent, step = nest.iter_vars[depth].extent, nest.get_step(nest.iter_vars[depth])
        is_vector_axis, trip_count = depth == nest.vector_depth, -(-extent // step)
        chunk = self.chunks[depth] if depth < len(self.chunks) else None
        start, stop = chunk if isinstance(chunk, tuple) else map(b.constant, (0, trip_count))
        remainder = 0 if nest.is_idempotent else extent % step

        def bind_iteration(iteration: Value) -> VectorEmitter:
            first_index = (
                iteration * step if remainder else emit_window_start(b, iteration, step, extent)
            )
            return scope.bind_iter_var(iter_var, first_index, step if is_vector_axis else 1)

        if isinstance(chunk, Value):
            yield bind_iteration(chunk)
        elif chunk is None and self.count_inner_iterations(depth) <= self.max_unrolled_iterations:
            yield from (
                bind_iteration(b.constant(iteration))
                for iteration in range(trip_count - bool(remainder))
            )
        elif (
            depth >= nest.vector_depth
            or step > 1
            or extent < tuning.MIN_PREFETCH_TRIP_COUNT
            or nest.cycles < tuning.MIN_PREFETCH_CYCLES
        ):
            with b.loop(
                b.op("min", stop, trip_count - 1) if remainder else stop, start
            ) as iteration:
                yield bind_iteration(iteration)
        else:
            condition = scalar_ops.TRUE
            if depth + 1 == self.condition_depth:
                condition, self.condition = self.condition, scalar_ops.TRUE
            yield from prefetch.emit_prefetching_loop(
                scope, iter_var, start, stop, self.stores, condition
            )
        if remainder:  # A non-idempotent tail cannot shift inwards, so it uses a narrower vector.
            with b.if_then(stop.eq(trip_count)):
                yield scope.bind_iter_var(iter_var, b.constant(extent - remainder), remainder)


def _emit_iteration(scope: VectorEmitter, stores: Sequence[Store]) -> None:
    """Emit `stores`, combining adjacent strided accesses into interleave groups."""
    if scope.vector_axis is None:
        scope.emit_stores(stores)
        return
    b, (vector_axis, width) = scope.b, scope.vector_axis
    exprs = walk([store.value for store in stores], lambda x: isinstance(x, Apply))
    loads = [(x.array, x.indices[0]) for x in exprs if isinstance(x, Load) and len(x.indices) == 1]
    for group in interleaved_access.find_groups(loads, vector_axis, width):
        dtype, is_invariant = group.buffer.dtype, group.buffer.base in scope.read_only_buffers
        type, address = (
            get_memory_type(dtype).with_lanes(width),
            scope.emit_address(group.buffer, group.start),
        )
        for (buffer, offset), bits in zip(
            group.accesses, interleaved_access.load_group(b, group, *address, type, is_invariant)
        ):
            scope.value_cache[buffer[(offset,)]] = from_memory(
                bits, dtype, scope.has_float16_conversion
            )
    values = {(store.buffer, store.indices[0]): scope.emit_expr(store.value) for store in stores}
    groups = list(interleaved_access.find_groups(values, vector_axis, width))
    for group in groups:
        vectors = [
            b.splat(to_memory(values[x], group.buffer.dtype, scope.has_float16_conversion), width)
            for x in group.accesses
        ]
        interleaved_access.store_group(
            b, group, *scope.emit_address(group.buffer, group.start), vectors
        )
    grouped = {access for group in groups for access in group.accesses}
    scope.emit_stores(
        [store for store in stores if (store.buffer, store.indices[0]) not in grouped]
    )
