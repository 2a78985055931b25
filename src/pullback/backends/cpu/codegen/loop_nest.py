"""Choose the loop order and the vector axis of one partition of a loop kernel."""

import itertools
import math
from collections.abc import Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import cost_model
from pullback.backends.cpu.codegen.parallel_tasks import TaskGrid, choose_task_count
from pullback.compiler.stages import loop_transforms
from pullback.compiler.stages.ir import Store, find_loads
from pullback.core.frozen import frozen
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, IterVar, Reduction, list_subexprs, walk
from pullback.loops.target import Target


@frozen
class LoopNest:
    """Loops over `iter_vars`, outermost first."""

    iter_vars: tuple[IterVar, ...]
    stores: tuple[Store, ...]
    width: int
    """The vector width, which is the step of `iter_vars[vector_depth]`."""
    height: int
    """The step of the loop just outside the vector loop, whose rows are transposed in registers."""
    cycles: float
    is_idempotent: bool
    """Whether an iteration can safely run twice."""
    parallel_depth: int
    """How many outer loops may be divided among threads."""
    vector_depth: int
    """The index of the vector loop in `iter_vars`."""
    execution_count: int
    """The estimated executions per call of the program, or 0 in a cold kernel."""

    @property
    def weighted_cycles(self) -> float:
        """`cycles` weighted by `execution_count`, discounted for short kernels, which gain less."""
        return self.cycles * min(
            self.execution_count, max(1, self.cycles / tuning.SHORT_KERNEL_CYCLES)
        )

    @property
    def is_hot(self) -> bool:
        """Whether the nest justifies the code growth of unrolling or partitioning."""
        return self.weighted_cycles > tuning.MIN_HOT_CYCLES

    def get_step(self, iter_var: IterVar) -> int:
        return dict(zip(self.iter_vars[self.vector_depth :: -1], (self.width, self.height))).get(
            iter_var, 1
        )

    def make_task_grid(self, task_count: int) -> TaskGrid:
        trip_counts = [
            -(-iter_var.extent // self.get_step(iter_var)) for iter_var in self.iter_vars
        ]
        return TaskGrid.from_trip_counts(trip_counts[: self.parallel_depth], task_count)


def schedule_nest(
    target: Target, loops: tuple[IterVar, ...], stores: tuple[Store, ...], is_idempotent: bool,
    execution_count: int, serial_axes: frozenset[IterVar] = frozenset(),
) -> LoopNest:  # fmt: skip
    excluded_vars = serial_axes.union(*[store.condition.free_vars for store in stores])
    vector_axis, width, cycles = cost_model.choose_vectorization(
        target,
        loops,
        [s.value for s in stores],
        stores,
        excluded_vars=excluded_vars,
        may_unroll=execution_count > 0,
    )
    vector_vars, height = [vector_axis] if vector_axis else [], 1
    vector_width = target.get_vector_width(max(4, *[s.buffer.dtype.itemsize for s in stores]))
    candidates = [iter_var for iter_var in loops if iter_var not in excluded_vars]
    if (
        is_idempotent
        and execution_count
        and vector_width >= 4
        and (transpose_axes := _find_transpose_axes(candidates, stores))
    ):
        vector_vars, height = (
            list(transpose_axes),
            min(transpose_axes[0].extent, tuning.MAX_TRANSPOSE_ROWS),
        )
        width = min(
            vector_width, tuning.MAX_TRANSPOSE_ROWS, 1 << transpose_axes[1].extent.bit_length() - 1
        )
    order = (*[c for c in loops if c not in vector_vars], *vector_vars)
    vector_depth = len(order) - 1
    if (
        vector_axis
        and height == 1
        and not serial_axes
        and (inner_vars := _find_inner_loops(loops, stores, vector_axis))
    ):
        # The outer iterations must provide enough parallel tasks.
        outer_trip_count = (
            index_ops.count_iterations(loops) / index_ops.count_iterations(inner_vars) / width
        )
        if outer_trip_count >= min(choose_task_count(cycles) / 2, tuning.SUFFICIENT_TASK_COUNT):
            order, vector_depth = (
                (*[c for c in order if c not in inner_vars], *inner_vars),
                vector_depth - len(inner_vars),
            )
    parallel_depth = next(
        (n for n, iter_var in enumerate(order) if iter_var in serial_axes), vector_depth + 1
    )
    if vector_axis and not is_idempotent and vector_axis.extent % width and vector_depth:
        parallel_depth = min(parallel_depth, vector_depth)
    return LoopNest(
        order,
        stores,
        width,
        height,
        cycles,
        is_idempotent,
        parallel_depth,
        vector_depth,
        execution_count,
    )


def _find_inner_loops(
    loops: Sequence[IterVar], stores: Sequence[Store], vector_axis: IterVar
) -> list[IterVar]:
    """Return the loops to keep inside the vector loop, to avoid a memory pass per iteration.

    These have a smaller store stride than `vector_axis`. They stay inside if they are short, or if
    no load is contiguous along `vector_axis`.
    """
    terms = stores[0].indices[0].terms
    strides = {
        c: max((abs(k) for x, k in terms if c in x.free_vars), default=math.inf) for c in loops
    }
    inner_vars = [c for c in loops if strides[c] < strides[vector_axis]]
    if index_ops.count_iterations(inner_vars) <= tuning.MAX_INNER_ITERATIONS:
        return inner_vars
    offsets = [
        index_ops.dot(x.indices, x.array.strides) for x in find_loads(s.value for s in stores)
    ]
    return (
        []
        if any(index_ops.get_stride(offset, vector_axis) in (1, -1) for offset in offsets)
        else inner_vars
    )


def _find_transpose_axes(
    loops: Sequence[IterVar], stores: Sequence[Store]
) -> tuple[IterVar, IterVar] | None:
    """Return the contiguous load axis and store axis of a small kernel, if they differ."""
    roots = [store.value for store in stores]
    if count_nodes(stores) > tuning.MAX_TRANSPOSE_NODES or any(
        isinstance(x, Reduction) for x in walk(roots)
    ):
        return None
    store_axes = [
        c for c in loops if all(index_ops.get_stride(s.indices[0], c) == 1 for s in stores)
    ]
    for load in find_loads(roots) if store_axes else ():
        offset = index_ops.dot(load.indices, load.array.strides)
        for load_axis in loops:
            is_strided = (
                abs(index_ops.get_stride(offset, store_axes[0]) or 0)
                > tuning.MAX_SHUFFLE_STRIDE_ELEMENTS
            )
            if is_strided and index_ops.get_stride(offset, load_axis) in (1, -1):
                return (
                    (load_axis, store_axes[0])
                    if min(load_axis.extent, store_axes[0].extent) >= 4
                    else None
                )
    return None


def unroll_stores(
    stores: Sequence[Store], iter_var: IterVar, start: AffineExpr, count: int
) -> tuple[Store, ...]:
    """Return a copy of `stores` for each of `count` values of `iter_var` from `start`."""
    iterations = [
        loop_transforms.substitute_in_stores(stores, {iter_var: start + n}) for n in range(count)
    ]
    return tuple(itertools.chain(*iterations))


def count_nodes(stores: Sequence[Store]) -> int:
    """Return the number of expression nodes in the values of `stores`."""
    return len(list_subexprs(tuple([store.value for store in stores])))
