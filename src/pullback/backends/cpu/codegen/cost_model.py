"""Estimate the cycles of a loop nest, to choose its vector axis and unroll factor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import interleaved_access, shuffles
from pullback.backends.cpu.codegen.interleaved_access import Access
from pullback.compiler.stages.ir import Buffer, Store
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, Apply, Expr, IndexTerm, IterVar, Load, Reduction, walk
from pullback.loops.costs import get_op_cycles
from pullback.loops.target import Target


class Vectorization(NamedTuple):
    vector_axis: IterVar | None
    width: int
    cycles: float


def compute_vector_width(target: Target, roots: Sequence[Expr]) -> int:
    """Return the lane count of one register, for the widest non-constant dtype in `roots`."""
    data = walk(roots, lambda x: isinstance(x, (Apply, Reduction)) and bool(x.free_vars))
    sizes = [
        x.dtype.itemsize for x in data if x.free_vars and not isinstance(x, (AffineExpr, IndexTerm))
    ]
    return target.get_vector_width(max(sizes + [root.dtype.itemsize for root in roots]))


def choose_vectorization(
    target: Target, loops: Sequence[IterVar], roots: Sequence[Expr], stores: Sequence[Store] = (),
    is_reduction: bool = False, excluded_vars: frozenset[IterVar] = frozenset(),
    may_unroll: bool = True,
) -> Vectorization:  # fmt: skip
    """Return the cheapest vectorization of `loops`. Its axis is None if scalar code is cheapest."""
    point_count, vector_width = (
        index_ops.count_iterations(loops),
        compute_vector_width(target, roots),
    )
    reduction_vars = loops if is_reduction else ()
    body_cycles = _estimate_iteration_cycles(target, roots, stores, None, 1, reduction_vars)
    choices = [
        Vectorization(
            None,
            1,
            point_count
            * (
                body_cycles
                + tuning.SCALAR_ACCUMULATE_CYCLES * is_reduction
                + tuning.ITERATION_OVERHEAD_CYCLES
            ),
        )
    ]
    for iter_var in loops[::-1]:
        for width in (
            () if iter_var in excluded_vars else _iterate_widths(iter_var, vector_width, roots)
        ):
            trip_count = point_count / iter_var.extent * math.ceil(iter_var.extent / width)
            body_cycles = _estimate_iteration_cycles(
                target, roots, stores, iter_var, width, reduction_vars
            )
            body_cycles *= math.ceil(width / vector_width)
            loop_cycles = tuning.LOOP_OVERHEAD_CYCLES * (is_reduction or iter_var.extent > width)
            cycles = (
                trip_count * (body_cycles + tuning.ITERATION_OVERHEAD_CYCLES)
                + point_count / iter_var.extent * loop_cycles
                + tuning.HORIZONTAL_REDUCTION_CYCLES * is_reduction
            )
            unroll_factor = (
                _choose_unroll_factor(
                    iter_var.extent / width, body_cycles, trip_count, is_reduction, roots
                )
                if may_unroll
                else 1
            )
            choices.append(Vectorization(iter_var, width * unroll_factor, cycles))
    return min(choices, key=lambda choice: choice.cycles)


def _iterate_widths(iter_var: IterVar, vector_width: int, roots: Sequence[Expr]) -> Iterator[int]:
    """Yield the register width, and a short full extent if that makes index divisions constant."""
    yield min(vector_width, iter_var.extent)
    if vector_width < iter_var.extent <= tuning.MAX_REGISTERS_PER_VALUE * vector_width:
        divisions = (x for x in walk(roots) if isinstance(x, IndexTerm) and x is not iter_var)
        if any(shuffles.is_function_of(x, iter_var) for x in divisions):
            yield iter_var.extent


def _choose_unroll_factor(
    vector_count: float,
    body_cycles: float,
    trip_count: float,
    is_reduction: bool,
    roots: Sequence[Expr],
) -> int:
    """Return how many vectors to process per iteration to hide latency, at a cost in code size."""
    if trip_count * body_cycles < tuning.MIN_UNROLLED_LOOP_CYCLES and not (
        is_reduction and vector_count >= tuning.MIN_UNROLLED_REDUCTION_VECTORS
    ):
        return 1
    reduction_count = (
        len(roots) if is_reduction else sum(isinstance(x, Reduction) for x in walk(roots))
    )
    has_reductions = reduction_count > 0
    if not has_reductions and body_cycles > max(
        tuning.SHORT_BODY_CYCLES, tuning.MAX_UNROLLED_THROUGHPUT_RATIO * _estimate_latency(roots)
    ):
        return 1  # One iteration has enough parallelism, and no spare registers.
    # Its latency would fill the CPU's scheduler.
    is_long_body = (
        body_cycles > tuning.SHORT_BODY_CYCLES
        and trip_count * body_cycles > tuning.MIN_LONG_BODY_LOOP_CYCLES
    )
    max_factor = (
        tuning.MAX_UNROLL_FACTOR
        if is_long_body
        or (
            has_reductions
            and (body_cycles < tuning.SHORT_REDUCTION_BODY_CYCLES or not is_reduction)
        )
        else 2
        if body_cycles < tuning.MAX_UNROLLED_BODY_CYCLES
        else 1
    )
    # A larger factor would spill registers.
    if reduction_count > 2 or (
        body_cycles > tuning.REGISTER_SPILL_BODY_CYCLES and not has_reductions
    ):
        max_factor = min(max_factor, 2)
    factors = [n for n in range(max_factor, 1, -1) if n <= vector_count]
    # The last unrolled iteration shifts inwards, so limit the work that it repeats.
    return next(
        (
            n
            for n in factors
            if -math.ceil(vector_count) % n <= vector_count / (8 - 3 * has_reductions)
        ),
        1,
    )


def _estimate_latency(roots: Sequence[Expr]) -> float:
    """Return the cycles of the critical path through `roots`."""
    latencies: dict[Expr, float] = {}
    for expr in walk(roots):
        op_latency = (
            tuning.LATENCY_RATIO * get_op_cycles(expr.op)
            if isinstance(expr, Apply) and expr.free_vars
            else 0
        )
        latencies[expr] = op_latency + max((latencies[x] for x in expr.operands), default=0)
    return max(latencies.values())


def _estimate_iteration_cycles(
    target: Target, roots: Sequence[Expr], stores: Sequence[Store], vector_axis: IterVar | None,
    width: int, reduction_vars: Sequence[IterVar] = (),
) -> float:  # fmt: skip
    """Estimate one iteration. Expressions invariant in `reduction_vars` count as hoisted."""
    total, loads, reductions = 0.0, list[Access](), dict[tuple[IterVar, ...], list[Expr]]()
    bound_vars = frozenset[IterVar]().union(*[root.free_vars for root in roots])

    def is_computed(x: Expr) -> bool:
        return (vector_axis is None or vector_axis in x.free_vars) and not (
            reduction_vars and x.free_vars.isdisjoint(reduction_vars)
        )

    # Without conditions, the traversal is memoized.
    for expr in walk(roots, is_computed if vector_axis or reduction_vars else None):
        if not expr.free_vars <= bound_vars:  # It is counted with its enclosing reduction.
            continue
        if not is_computed(expr):
            total += tuning.INVARIANT_LOAD_CYCLES * (type(expr) is Load)
        elif type(expr) is Apply:
            total += get_op_cycles(expr.op)
        elif type(expr) is Load:
            loads.append((expr.array, index_ops.dot(expr.indices, expr.array.strides)))
        elif type(expr) is Reduction:
            reductions.setdefault(expr.iter_vars, []).append(expr.body)
        elif isinstance(expr, IndexTerm) and type(expr) is not IterVar:
            is_constant = (
                vector_axis
                and vector_axis.extent == width
                and shuffles.is_function_of(expr, vector_axis)
            )
            total += 0 if is_constant else tuning.INDEX_DIVISION_CYCLES
    for loops, bodies in reductions.items():  # Equal domains share a loop and its loads.
        if vector_axis is None:
            total += choose_vectorization(target, loops, bodies, is_reduction=True).cycles
        else:
            body_cycles = (
                _estimate_iteration_cycles(target, bodies, (), vector_axis, width, loops) + 1
            )
            total += index_ops.count_iterations(loops) * body_cycles
    store_accesses = [(store.buffer, store.indices[0]) for store in stores]
    access_lists = (loads, False), (store_accesses, True)
    return total + sum(
        _estimate_memory_cycles(target, accesses, vector_axis, width, is_store)
        for accesses, is_store in access_lists
    )


def _estimate_memory_cycles(
    target: Target,
    accesses: Sequence[Access],
    vector_axis: IterVar | None,
    width: int,
    is_store: bool,
) -> float:
    if vector_axis is None:
        return tuning.CONTIGUOUS_ACCESS_CYCLES * len(accesses)
    groups = list(interleaved_access.find_groups(accesses, vector_axis, width))
    grouped = {access for group in groups for access in group.accesses}
    ungrouped_cycles = [
        _estimate_access_cycles(target, *x, vector_axis, width, is_store)
        for x in accesses
        if x not in grouped
    ]
    return sum(ungrouped_cycles) + sum(
        tuning.SHUFFLED_ACCESS_CYCLES * group.count for group in groups
    )


def _estimate_access_cycles(
    target: Target,
    buffer: Buffer,
    offset: AffineExpr,
    vector_axis: IterVar,
    width: int,
    is_store: bool,
) -> float:
    stride = index_ops.get_stride(offset, vector_axis)
    if is_store and not stride:
        return math.inf
    if stride in (0, 1):
        return (
            tuning.CONTIGUOUS_ACCESS_CYCLES * width.bit_count()
        )  # One access per power of two in `width`.
    if stride is not None and (
        stride == -1 or (abs(stride) <= tuning.MAX_SHUFFLE_STRIDE_ELEMENTS and not is_store)
    ):
        return 1.0 + abs(stride)
    if (
        stride is None
        and not is_store
        and (pattern := shuffles.find_shuffle_pattern(offset, vector_axis, width))
    ):
        return tuning.SHUFFLED_ACCESS_CYCLES + max(pattern[1]) // width
    if stride is None and (registers := shuffles.count_table_registers(target, buffer)):
        return tuning.SHUFFLED_ACCESS_CYCLES * registers
    return width * (
        tuning.INDEXED_LANE_CYCLES
        if stride is None
        else tuning.STRIDED_STORE_LANE_CYCLES
        if is_store
        else tuning.STRIDED_LOAD_LANE_CYCLES
    )
