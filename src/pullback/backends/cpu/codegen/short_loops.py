"""Unroll or coalesce short inner loops (over coordinates or channels, say) to fill vectors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import cost_model
from pullback.backends.cpu.codegen.loop_nest import (
    LoopNest,
    count_nodes,
    schedule_nest,
    unroll_stores,
)
from pullback.compiler.stages import loop_transforms
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import IterVar
from pullback.loops.target import Target


def unroll_reductions(target: Target, nest: LoopNest) -> LoopNest:
    """Unroll short reductions if profitable, so that their adjacent terms share wide loads."""
    if not nest.is_hot:
        return nest
    stores = loop_transforms.unroll_short_reductions(
        nest.stores, tuning.MAX_UNROLLED_TERMS, scalar_ops.combine_terms
    )
    if stores == nest.stores or count_nodes(stores) > tuning.MAX_UNROLLED_NODES:
        return nest
    unrolled_nest = schedule_nest(
        target, nest.iter_vars, stores, nest.is_idempotent, nest.execution_count
    )
    return (
        unrolled_nest
        if unrolled_nest.cycles < tuning.MAX_UNROLLED_REDUCTION_COST_RATIO * nest.cycles
        else nest
    )


def unroll_inner_loop(target: Target, nest: LoopNest) -> LoopNest:
    """Unroll a short loop with contiguous stores, so that another loop is vectorized."""
    for iter_var in nest.iter_vars if nest.is_idempotent and len(nest.iter_vars) > 1 else ():
        strides = {index_ops.get_stride(store.indices[0], iter_var) for store in nest.stores}
        if strides != {1} or iter_var.extent > tuning.MAX_UNROLLED_TRIP_COUNT:
            continue
        # If each iteration only selects one operand of a stack, unrolling adds no code.
        split_points = loop_transforms.find_partition_points(nest.stores, iter_var)
        is_stack = len(split_points) == iter_var.extent - 1
        is_interleaved = iter_var.extent <= tuning.MAX_SHUFFLE_STRIDE_ELEMENTS * (
            2 if split_points else 1
        )
        if is_stack or (is_interleaved and nest.is_hot):
            stores = unroll_stores(
                nest.stores, iter_var, index_ops.make_constant_index(0), iter_var.extent
            )
            outer_vars = tuple(c for c in nest.iter_vars if c is not iter_var)
            if count_nodes(stores) <= max(
                tuning.MAX_UNROLLED_NODES, count_nodes(nest.stores) * is_stack
            ):
                unrolled_nest = schedule_nest(
                    target,
                    *loop_transforms.canonicalize_loops(outer_vars, stores),
                    True,
                    nest.execution_count,
                )
                return (
                    unrolled_nest
                    if is_stack
                    or unrolled_nest.cycles < tuning.MAX_UNROLLED_LOOP_COST_RATIO * nest.cycles
                    else nest
                )
    return nest


class CoalescedNest(NamedTuple):
    """A nest whose vectors span several short rows."""

    nest: LoopNest
    outer_vars: tuple[IterVar, ...]
    """The iteration variables that indexed the rows before coalescing."""
    remainder: list[loop_transforms.Domain]
    """The leftover rows, if the nest is not idempotent."""


def coalesce_loops(target: Target, nest: LoopNest) -> CoalescedNest | None:
    """Return the fastest coalescing of the rows of `nest`, or None if it saves too little."""
    candidates = _iterate_coalesced_nests(target, nest) if nest.is_hot else ()
    best = min(candidates, key=lambda candidate: candidate.nest.cycles, default=None)
    return (
        best if best and best.nest.cycles < tuning.MAX_COALESCED_COST_RATIO * nest.cycles else None
    )


def _iterate_coalesced_nests(target: Target, nest: LoopNest) -> Iterator[CoalescedNest]:
    """Yield a candidate for each number of innermost output loops that can form a row."""
    strides = {c: index_ops.get_stride(nest.stores[0].indices[0], c) or 0 for c in nest.iter_vars}
    loops = tuple(sorted(nest.iter_vars, key=lambda c: -abs(strides[c])))
    width = cost_model.compute_vector_width(target, [store.value for store in nest.stores])
    for depth in range(len(loops) - 1, 0, -1):
        row_var, row_length = loops[depth - 1], index_ops.count_iterations(loops[depth:])
        if row_length >= 2 * width or row_length == width or strides[row_var] != row_length:
            return
        row_count, vector_count = (n // math.gcd(row_length, width) for n in (width, row_length))
        is_small = (
            vector_count <= tuning.MAX_COALESCED_VECTORS
            and vector_count * count_nodes(nest.stores) <= tuning.MAX_UNROLLED_NODES
        )
        if is_small and row_var.extent >= 4 * row_count:
            parts = [(loops, nest.stores)]
            if not nest.is_idempotent and (remainder := row_var.extent % row_count):
                parts = list(
                    loop_transforms.partition_loop(
                        loops, nest.stores, row_var, [row_var.extent - remainder]
                    )
                )
            coalesced_domain = loop_transforms.coalesce_rows(*parts[0], depth, row_count, width)
            yield CoalescedNest(
                schedule_nest(target, *coalesced_domain, nest.is_idempotent, nest.execution_count),
                loops[:depth],
                parts[1:],
            )
