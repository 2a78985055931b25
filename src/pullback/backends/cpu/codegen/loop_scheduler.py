"""Schedule a loop kernel: its vectorization, partitions and tasks."""

import math
from collections.abc import Iterator, Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import short_loops
from pullback.backends.cpu.codegen.loop_nest import LoopNest, count_nodes, schedule_nest
from pullback.backends.cpu.codegen.loop_partitioning import partition_nest
from pullback.backends.cpu.codegen.parallel_tasks import choose_task_count
from pullback.compiler.stages import loop_transforms
from pullback.compiler.stages.ir import LoopKernel, Store, find_loads, list_store_exprs
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Apply, Clamp, Reduction, walk
from pullback.loops.target import Target


def schedule_kernel(kernel: LoopKernel, target: Target) -> list[LoopNest]:
    is_idempotent = not {x.base for x in kernel.reads} & {x.base for x in kernel.writes}
    execution_count = 0 if kernel.is_cold else kernel.execution_count
    if kernel.serial_axes:  # Canonicalization would rename the iteration variables.
        loops = tuple(c for c in kernel.iter_vars if c.extent > 1)
        stores = loop_transforms.flatten_accesses(kernel.stores)
        return [
            schedule_nest(
                target,
                loops,
                stores,
                is_idempotent,
                execution_count,
                kernel.conflicting_axes,
            )
        ]
    pending, nests = (
        [loop_transforms.canonicalize_loops(kernel.iter_vars, kernel.stores)],
        list[LoopNest](),
    )
    while pending:
        nest = schedule_nest(target, *pending.pop(), is_idempotent, execution_count)
        nest = short_loops.unroll_reductions(target, nest)
        unrolled_nest, coalesced = (
            short_loops.unroll_inner_loop(target, nest),
            short_loops.coalesce_loops(target, nest),
        )
        if not coalesced or unrolled_nest.cycles <= coalesced.nest.cycles:
            nest, coalesced = unrolled_nest, None
        can_partition = len(nests) + len(pending) < tuning.MAX_LOOP_PARTITIONS
        if parts := can_partition and partition_nest(
            nest, coalesced.outer_vars if coalesced else nest.iter_vars
        ):
            pending += [loop_transforms.canonicalize_loops(*part) for part in parts]
            # Pop the largest partition first, because it gains the most.
            pending.sort(key=lambda part: index_ops.count_iterations(part[0]))
        elif coalesced:
            pending[:0] = [
                loop_transforms.canonicalize_loops(*part) for part in coalesced.remainder
            ]
            nests.append(coalesced.nest)
        else:
            nests.append(nest)
    return nests


def count_tasks(nests: Sequence[LoopNest]) -> int:
    max_tasks = choose_task_count(sum(nest.cycles for nest in nests))
    return nests[0].make_task_grid(max_tasks).task_count if len(nests) == 1 else max_tasks


def assign_tasks(nests: Sequence[LoopNest]) -> Iterator[range]:
    """Yield the range of tasks that executes each of `nests`.

    Tasks follow the output's memory order, so a row's boundaries run on the thread that processes
    its interior, and that processed the row in the previous kernel.
    """
    total_task_count, cycles = count_tasks(nests), sum(nest.cycles for nest in nests)
    offsets = [nest.stores[0].indices[0] for nest in nests]
    address_ranges = [
        AffineExpr.from_terms([term for term in x.terms if term[0].free_vars], x.offset)
        for x in offsets
    ]
    low = min(x.low for x in address_ranges)
    span = max(x.high for x in address_ranges) - low + 1
    for nest, x in zip(nests, address_ranges):
        nest_task_count = max(
            1, round(total_task_count * max((x.high - x.low + 1) / span, nest.cycles / cycles))
        )
        first_task = min(
            round(total_task_count * (x.low - low) / span), total_task_count - nest_task_count
        )
        yield range(first_task, first_task + nest_task_count)


def unroll_kernel(
    kernel: LoopKernel, max_nodes: int, reads_scalar_stores: bool
) -> list[tuple[Store, ...]] | None:
    """Return the stores of each iteration, fully unrolled, or None if they exceed `max_nodes`.

    A kernel that `reads_scalar_stores` may have more iterations, since vector loads would stall.
    """
    extents = [iter_var.extent for iter_var in kernel.iter_vars]
    node_count = math.prod(extents) * count_nodes(kernel.stores)
    if (
        math.prod(extents) > tuning.MAX_FOLDED_KERNEL_ITERATIONS
        or node_count > max_nodes * tuning.MAX_FOLDING_RATIO
    ):
        return None
    exprs = list(walk(kernel.list_root_exprs()))
    # A gather or scatter accesses single elements either way, and keeps its array in memory.
    is_indirect = any(isinstance(x, Clamp) and x.free_vars and find_loads([x]) for x in exprs)
    is_short = math.prod(extents) <= tuning.MAX_INLINED_KERNEL_ITERATIONS
    fits = node_count <= max_nodes and (is_short or (reads_scalar_stores and not is_indirect))
    if not fits and not any(isinstance(x, Apply) and x.op == "select" for x in exprs):
        return None
    stores = loop_transforms.unroll_short_reductions(
        kernel.stores, tuning.MAX_UNROLLED_TERMS, scalar_ops.combine_terms
    )
    has_reductions = any(isinstance(expr, Reduction) for expr in walk(list_store_exprs(stores)))
    if has_reductions or (
        stores != kernel.stores and math.prod(extents) * count_nodes(stores) > max_nodes / 4
    ):
        return None
    stores = loop_transforms.flatten_accesses(stores)
    iterations = [
        loop_transforms.substitute_in_stores(stores, point)
        for point in index_ops.iterate_domain(kernel.iter_vars)
    ]
    if fits:
        return iterations
    # Constant indices fold the selects of pads and concatenations, which vectors would evaluate.
    folded_count = count_nodes([store for stores in iterations for store in stores])
    is_folded = folded_count <= min(max_nodes, node_count / tuning.MIN_FOLDING_RATIO)
    return iterations if is_folded else None
