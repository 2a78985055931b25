"""Bind the iterations of loop kernels, and of their reductions, to threads."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule.ir import GridKernel
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import Buffer, LoopKernel, Store
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Apply, Expr, IterVar, Reduction, walk
from pullback.loops.ptx import WARP_SIZE


def get_reduction_size(reduction: Reduction) -> int:
    return index_ops.count_iterations(reduction.iter_vars)


def find_outer_reductions(roots: Sequence[Expr]) -> list[Reduction]:
    """Return the reductions in `roots` that are not nested in another reduction."""
    return [
        x for x in walk(roots, lambda x: not isinstance(x, Reduction)) if isinstance(x, Reduction)
    ]


def estimate_instructions(kernel: ir.Kernel) -> int:
    """Estimate the instructions for one point of `kernel`."""

    def count_instructions(roots: Sequence[Expr]) -> int:
        exprs = walk(roots, lambda x: isinstance(x, Apply))
        return sum(
            get_reduction_size(x) * count_instructions([x.body]) if isinstance(x, Reduction) else 1
            for x in exprs
        )

    return count_instructions([store.value for store in kernel.stores])


def combine_terms(op: str, parts: Sequence[Expr]) -> Expr:
    if op == "add" and all(isinstance(x, Apply) and x.op == "dot" for x in parts):
        return Apply.make("dot", tuple(y for x in parts for y in x.operands), parts[0].dtype)
    return scalar_ops.combine_terms(op, parts)


def unroll_reductions(stores: Sequence[Store], max_size: float) -> tuple[Store, ...]:
    return loop_transforms.unroll_short_reductions(stores, max_size, combine_terms)


def bind_threads(loop_kernel: LoopKernel, thread_count: int) -> Iterator[GridKernel]:
    """Yield grid kernels that run `loop_kernel`, whose iterations are independent, on about
    `thread_count` threads.
    """
    producers, loop_kernel = extract_reductions(loop_kernel)
    for producer in producers:
        yield from bind_threads(producer, thread_count)
    iter_vars, stores = loop_transforms.canonicalize_loops(
        loop_kernel.iter_vars, loop_kernel.stores
    )
    is_nested = any(
        find_outer_reductions([reduction.body])
        for reduction in find_outer_reductions(ir.list_store_exprs(stores))
    )
    if is_nested or (
        index_ops.count_iterations(iter_vars) >= thread_count // WARP_SIZE
        and estimate_instructions(loop_kernel) < tuning.MAX_UNROLLED_INSTRUCTIONS
    ):
        stores = unroll_reductions(stores, tuning.MAX_UNROLLED_TERMS)
    kernel = GridKernel(stores, iter_vars, sources=loop_kernel.sources)
    if not (reductions := find_outer_reductions(kernel.list_root_exprs())):
        yield _coarsen_threads(kernel, thread_count)
        return
    longest = max(reductions, key=get_reduction_size)
    if iter_vars and not _is_contiguous_along(longest, longest.iter_vars[-1]):
        kernel = _coarsen_threads(kernel, thread_count * 8 // get_reduction_size(longest))
    else:
        kernel = _vectorize_reductions(kernel)
    longest = max(find_outer_reductions(kernel.list_root_exprs()), key=get_reduction_size)
    reduction_size, point_count = get_reduction_size(longest), kernel.point_count
    is_large = point_count >= WARP_SIZE and point_count * reduction_size > 2 * thread_count
    is_column_reduction = is_large and not _is_contiguous_along(
        longest, longest.iter_vars[-1], tuning.VECTOR_ELEMENTS
    )
    reduction_threads = (
        1 if is_column_reduction else min(WARP_SIZE, 1 << (reduction_size - 1).bit_length() - 1)
    )
    preferred_splits = min(
        thread_count // (point_count * reduction_threads), reduction_size // (8 * reduction_threads)
    )
    split_count = max(
        preferred_splits
        if reduction_size > tuning.MAX_UNSPLIT_TERMS_PER_THREAD * reduction_threads
        else 1,
        -(-reduction_size // (reduction_threads * tuning.MAX_REDUCTION_TERMS_PER_THREAD)),
    )
    yield from _split_reductions(
        replace(kernel, reduction_threads=reduction_threads), split_count, thread_count
    )


def make_split_var(split_count: int) -> IterVar:
    """Return the split-K variable. Its depth, -2, is reserved for it."""
    return IterVar.make(-2, 0, split_count)


def _split_reductions(
    kernel: GridKernel, split_count: int, thread_count: int
) -> Iterator[GridKernel]:
    """Yield a kernel that writes `split_count` partial results, then kernels that reduce them."""
    if split_count == 1:
        yield kernel
        return
    split_var, stores, totals = make_split_var(split_count), [], dict[Expr, Expr]()
    for reduction in find_outer_reductions(kernel.list_root_exprs()):
        partial, totals[reduction] = ir.split_reduction(
            reduction.op, reduction, split_var, kernel.iter_vars
        )
        stores.append(partial)
    yield replace(
        kernel, stores=tuple(stores), iter_vars=(split_var, *kernel.iter_vars), split_var=split_var
    )
    yield from bind_threads(
        _replace_exprs(LoopKernel(kernel.stores, kernel.iter_vars), totals), thread_count
    )


def extract_reductions(
    loop_kernel: LoopKernel, extract_all: bool = False
) -> tuple[list[LoopKernel], LoopKernel]:
    """Move long reductions that would run serially or redundantly into separate kernels."""
    iter_vars, outer = (
        {c for c in loop_kernel.iter_vars if c.extent > 1},
        find_outer_reductions(loop_kernel.list_root_exprs()),
    )
    inner = {x for reduction in outer for x in walk([reduction.body])}
    for reduction in walk(loop_kernel.list_root_exprs()):
        is_long = (
            isinstance(reduction, Reduction)
            and get_reduction_size(reduction) > tuning.MAX_UNROLLED_TERMS
        )
        if is_long and (extract_all or reduction in inner or reduction.free_vars != iter_vars):
            free_vars = sorted(reduction.free_vars)
            buffer = Buffer(tuple(c.extent for c in free_vars), reduction.dtype)
            new_vars = index_ops.make_iter_vars(buffer.shape)
            (value,) = scalar_ops.substitute(
                [reduction], dict(zip(free_vars, index_ops.make_indices(new_vars)))
            )
            producer = LoopKernel(
                (Store(buffer, index_ops.make_indices(new_vars), value),), new_vars
            )
            consumer = _replace_exprs(
                loop_kernel, {reduction: buffer[index_ops.make_indices(free_vars)]}
            )
            producers, consumer = extract_reductions(consumer, extract_all)
            return [producer, *producers], consumer
    return [], loop_kernel


def _replace_exprs(loop_kernel: LoopKernel, replacements: dict[Expr, Expr]) -> LoopKernel:
    return loop_kernel.map_exprs(
        lambda roots: scalar_ops.rewrite(roots, lambda x: replacements.get(x, x))
    )


def _is_contiguous_along(expr: Expr, axis: IterVar, max_stride: int = 1) -> bool:
    """Whether the largest buffer in `expr` has a stride of at most `max_stride` along `axis`."""
    loads = [load for load in ir.find_loads([expr]) if load.free_vars]
    if not loads:
        return True
    largest = max(loads, key=lambda load: load.array.span)
    stride = index_ops.get_stride(index_ops.dot(largest.indices, largest.array.strides), axis)
    return 0 < abs(stride or 0) <= max_stride


def _vectorize_reductions(kernel: GridKernel) -> GridKernel:
    """Unroll each reduction by `VECTOR_ELEMENTS`, so that adjacent terms share a vector load."""

    def unroll_reduction(expr: Expr) -> Expr:
        if (
            not isinstance(expr, Reduction)
            or (last := expr.iter_vars[-1]).extent % tuning.VECTOR_ELEMENTS
        ):
            return expr
        if get_reduction_size(expr) < 4 * tuning.MAX_UNROLLED_TERMS:
            return expr
        outer = IterVar.make(last.depth, last.ordinal, last.extent // tuning.VECTOR_ELEMENTS)
        substitutions = [
            {last: outer.index * tuning.VECTOR_ELEMENTS + n} for n in range(tuning.VECTOR_ELEMENTS)
        ]
        body = combine_terms(
            expr.op,
            [scalar_ops.substitute([expr.body], substitution)[0] for substitution in substitutions],
        )
        return scalar_ops.make_reduction(expr.op, [*expr.iter_vars[:-1], outer], body)

    return kernel.map_exprs(lambda roots: scalar_ops.rewrite(roots, unroll_reduction))


def _coarsen_threads(kernel: GridKernel, thread_count: int) -> GridKernel:
    """Give each thread several points, so that enough loads are in flight to saturate memory."""
    node_count = sum(1 for _ in walk(kernel.list_root_exprs()))
    if (
        not kernel.iter_vars
        or kernel.point_count < 2 * thread_count
        or node_count > tuning.MAX_COARSENED_EXPRS
    ):
        return kernel
    *outer, last = kernel.iter_vars
    if last.extent % tuning.VECTOR_ELEMENTS == 0:
        # A transpose uses square tiles, so that both its loads and its stores are vectorized.
        tile_axes = [
            c
            for c in outer
            if c.extent % tuning.VECTOR_ELEMENTS == 0
            and node_count < tuning.MAX_TILED_TRANSPOSE_EXPRS
        ]
        values = [store.value for store in kernel.stores]
        if not _is_contiguous_along(values[0], last, tuning.VECTOR_ELEMENTS):
            for axis in [c for c in tile_axes if _is_contiguous_along(values[0], c)][:1]:
                kernel = _unroll_axis(kernel, axis, tuning.VECTOR_ELEMENTS, 1)
        return _unroll_axis(kernel, last, tuning.VECTOR_ELEMENTS, 1)
    axis = max(
        kernel.iter_vars,
        key=lambda c: (
            c.extent % tuning.VECTOR_ELEMENTS == 0 or c.extent > tuning.MIN_CLAMPED_AXIS_ELEMENTS,
            -c.ordinal,
        ),
    )
    is_idempotent = not {x.base for x in kernel.reads} & {x.base for x in kernel.writes}
    if axis.extent % tuning.VECTOR_ELEMENTS and not (
        is_idempotent and axis.extent > tuning.MIN_CLAMPED_AXIS_ELEMENTS
    ):
        return kernel
    return _unroll_axis(kernel, axis, 1, -(-axis.extent // tuning.VECTOR_ELEMENTS))


def _unroll_axis(kernel: GridKernel, axis: IterVar, step: int, spacing: int) -> GridKernel:
    """Unroll `axis` into `VECTOR_ELEMENTS` copies, `spacing` apart. Indices past the end are
    clamped.
    """
    outer = IterVar.make(axis.depth, axis.ordinal, -(-axis.extent // tuning.VECTOR_ELEMENTS))
    indices = [outer.index * step + n * spacing for n in range(tuning.VECTOR_ELEMENTS)]
    copies = [
        loop_transforms.substitute_in_stores(
            kernel.stores, {axis: index_ops.clamp(index, 0, axis.extent - 1)}
        )
        for index in indices
    ]
    iter_vars = [outer if c is axis else c for c in kernel.iter_vars]
    stores = tuple(itertools.chain(*copies))
    return replace(kernel, stores=stores, iter_vars=tuple(c for c in iter_vars if c.extent > 1))
