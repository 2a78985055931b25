"""Loop transformations that make a kernel's accesses affine and its inner loop long."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from pullback.compiler import tuning
from pullback.compiler.stages.ir import Store, list_store_exprs, map_store_exprs
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Expr,
    FloorDiv,
    FloorMod,
    IterVar,
    Load,
    Reduction,
    walk,
)

IterVars = tuple[IterVar, ...]
Domain = tuple[IterVars, tuple[Store, ...]]
LoopTransform = tuple[IterVars, dict[IterVar, AffineExpr]]
"""New iteration variables, and the old ones as expressions of them."""


def substitute_in_stores(
    stores: Sequence[Store], values: dict[IterVar, AffineExpr]
) -> tuple[Store, ...]:
    return map_store_exprs(stores, lambda roots: scalar_ops.substitute(roots, values))


def _make_fresh_var(iter_vars: IterVars, template: IterVar, extent: int, skip: int = 0) -> IterVar:
    return IterVar.make(template.depth, max(c.ordinal for c in iter_vars) + 1 + skip, extent)


def _find_divisions(iter_vars: IterVars, roots: Sequence[Expr]) -> Iterator[tuple[IterVar, int]]:
    """Yield each of `iter_vars` that is divided, and the iterations per value of the quotient."""
    for expr in walk(roots):
        if isinstance(expr, (FloorDiv, FloorMod)):
            for iter_var, factor in expr.index.terms:
                step, remainder = divmod(expr.divisor, abs(factor))
                is_bound = isinstance(iter_var, IterVar) and iter_var in iter_vars
                if is_bound and not remainder and 1 < step <= iter_var.high:
                    yield iter_var, step  # type: ignore[misc]


def find_division_period(stores: Sequence[Store], iter_var: IterVar) -> int:
    """Return the least shift of `iter_var` that is a multiple of all its divisors in `stores`."""
    return math.lcm(*[step for _, step in _find_divisions((iter_var,), list_store_exprs(stores))])


def _split_loop(iter_vars: IterVars, roots: Sequence[Expr]) -> LoopTransform | None:
    """Split one of `iter_vars` into two loops, if that eliminates a division of it."""
    for iter_var, step in _find_divisions(iter_vars, roots):
        if iter_var.extent % step == 0:
            high, low = (
                _make_fresh_var(iter_vars, iter_var, iter_var.extent // step),
                _make_fresh_var(iter_vars, iter_var, step, 1),
            )
            position = iter_vars.index(iter_var)
            return (*iter_vars[:position], high, low, *iter_vars[position + 1 :]), {
                iter_var: high.index * step + low.index
            }
    return None


def peel_remainder(
    iter_vars: IterVars, stores: Sequence[Store], iter_var: IterVar
) -> list[Domain] | None:
    """Peel the last iterations of `iter_var` so that the rest can be split, or return None."""
    steps = [
        step for c, step in _find_divisions(iter_vars, list_store_exprs(stores)) if c is iter_var
    ]
    if not steps or iter_var.extent < 8 * steps[0] or not iter_var.extent % steps[0]:
        return None
    return list(
        partition_loop(iter_vars, stores, iter_var, [iter_var.extent - iter_var.extent % steps[0]])
    )


def _collapse_loops(iter_vars: IterVars, roots: Sequence[Expr]) -> LoopTransform | None:
    """Collapse two adjacent loops that every index traverses contiguously, or return None."""
    sums = [dict(expr.terms) for expr in walk(roots) if isinstance(expr, AffineExpr)]
    for position, (outer, inner) in enumerate(pairwise(iter_vars)):
        if all(terms.get(outer, 0) == terms.get(inner, 0) * inner.extent for terms in sums):
            collapsed = _make_fresh_var(iter_vars, inner, outer.extent * inner.extent)
            return (*iter_vars[:position], collapsed, *iter_vars[position + 2 :]), {
                outer: index_ops.make_constant_index(0),
                inner: collapsed.index,
            }
    return None


def coalesce_rows(
    iter_vars: IterVars, stores: Sequence[Store], depth: int, row_count: int, width: int
) -> Domain:
    """Coalesce `row_count` rows per iteration, and divide their elements into vectors of `width`.

    The loops from `depth` on traverse one row. The new innermost loop traverses a vector, and so
    determines the index within a row. The last iteration is shifted inwards.
    """
    row, shape = iter_vars[depth - 1], (row_count, *[c.extent for c in iter_vars[depth:]])
    outer_var, vector_axis = (
        _make_fresh_var(iter_vars, row, -(-row.extent // row_count)),
        _make_fresh_var(iter_vars, row, width, 1),
    )
    first_row, new_stores = (
        index_ops.clamp(outer_var.index * row_count, 0, row.extent - row_count),
        list[Store](),
    )
    for start in range(0, math.prod(shape), width):
        row_offset, *inner_indices = index_ops.unflatten(vector_axis.index + start, shape)
        new_stores += substitute_in_stores(
            stores, dict(zip(iter_vars[depth - 1 :], [first_row + row_offset, *inner_indices]))
        )
    return (*iter_vars[: depth - 1], outer_var, vector_axis), tuple(new_stores)


def eliminate_divisions(iter_vars: IterVars, stores: Sequence[Store]) -> Domain:
    iter_vars = tuple(iter_var for iter_var in iter_vars if iter_var.extent > 1)
    while transform := _split_loop(iter_vars, list_store_exprs(stores)):
        iter_vars, stores = transform[0], substitute_in_stores(stores, transform[1])
    return iter_vars, tuple(stores)


def _flatten_load(expr: Expr) -> Expr:
    """Flatten a load whose offset is provably in bounds, or canonicalize a reduction's loops."""
    match expr:
        case Load(buffer, indices) if len(indices) > 1:
            offset = index_ops.dot(indices, buffer.strides)
            if offset.low >= 0 and offset.high < buffer.span:
                return buffer.flat[(offset,)]  # type: ignore[no-any-return]
        case Reduction(op, iter_vars, body):
            while transform := _split_loop(iter_vars, [body]) or _collapse_loops(iter_vars, [body]):
                iter_vars, (body,) = transform[0], scalar_ops.substitute([body], transform[1])
            return Reduction.make(op, iter_vars, body)
    return expr


def flatten_accesses(stores: Sequence[Store]) -> tuple[Store, ...]:
    flat = [Store(s.buffer.flat, (s.offset,), s.value, s.condition) for s in stores]
    return map_store_exprs(flat, functools.partial(scalar_ops.rewrite, rule=_flatten_load))


def canonicalize_loops(iter_vars: IterVars, stores: Sequence[Store]) -> Domain:
    """Return an equivalent loop nest over flat buffers, with the fewest loops and divisions."""
    iter_vars, stores = eliminate_divisions(iter_vars, flatten_accesses(stores))
    while transform := _collapse_loops(iter_vars, list_store_exprs(stores)):
        iter_vars, stores = transform[0], substitute_in_stores(stores, transform[1])
    return iter_vars, tuple(stores)


def unroll_short_reductions(
    stores: Sequence[Store], max_terms: float, combine_terms: Callable[[str, Sequence[Expr]], Expr]
) -> tuple[Store, ...]:
    """Unroll each reduction in `stores` of at most `max_terms` terms, using `combine_terms`."""

    def unroll_reduction(expr: Expr) -> Expr:
        if (
            not isinstance(expr, Reduction)
            or index_ops.count_iterations(expr.iter_vars) > max_terms
        ):
            return expr
        iterations = index_ops.iterate_domain(expr.iter_vars)
        return combine_terms(
            expr.op, [scalar_ops.substitute([expr.body], indices)[0] for indices in iterations]
        )

    return map_store_exprs(stores, functools.partial(scalar_ops.rewrite, rule=unroll_reduction))


def find_partition_points(stores: Sequence[Store], iter_var: IterVar) -> list[int]:
    """Return the values of `iter_var` at which a boundary condition on it changes.

    A condition that also depends on reduction axes or on short loops contributes two values,
    between which it changes.
    """
    points = set()
    for expr in walk(list_store_exprs(stores)):
        match expr:
            case Apply("nonnegative", [AffineExpr() as index]) if iter_var in index.free_vars:
                factor = index_ops.get_stride(index, iter_var) or 0
                other_terms = index - iter_var.index * factor
                is_narrow = (
                    tuning.MIN_BOUNDARY_RATIO * (other_terms.high - other_terms.low)
                    < abs(factor) * iter_var.extent
                )
                if factor and (
                    is_narrow or all(c.depth > iter_var.depth for c in other_terms.free_vars)
                ):
                    ends = other_terms.low, other_terms.high
                    points |= {-(n // factor) if factor > 0 else n // -factor + 1 for n in ends}
    return sorted(point for point in points if 0 < point < iter_var.extent)


def partition_loop(
    iter_vars: IterVars, stores: Sequence[Store], iter_var: IterVar, points: Sequence[int]
) -> Iterator[Domain]:
    """Yield the loop nest partitioned along `iter_var` at `points`, so that conditions fold."""
    for start, stop in pairwise([0, *points, iter_var.extent]):
        partition_var = _make_fresh_var(iter_vars, iter_var, stop - start)
        new_vars = tuple(partition_var if c is iter_var else c for c in iter_vars)
        yield (
            tuple(c for c in new_vars if c.extent > 1),
            substitute_in_stores(stores, {iter_var: partition_var.index + start}),
        )
