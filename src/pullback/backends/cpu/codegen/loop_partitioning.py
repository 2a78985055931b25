"""Partition a loop kernel so that each partition evaluates fewer conditions."""

import itertools
from collections.abc import Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.loop_nest import LoopNest, count_nodes
from pullback.compiler.stages import loop_transforms
from pullback.compiler.stages.ir import Store
from pullback.expr import index_ops
from pullback.expr.nodes import Apply, IterVar, walk


def partition_nest(
    nest: LoopNest, iter_vars: Sequence[IterVar]
) -> list[loop_transforms.Domain] | None:
    """Partition `nest` at the boundaries of pads and concatenations, or return None if
    unprofitable.
    """
    node_count = count_nodes(nest.stores)
    if nest.is_hot:  # A vectorized index division would force per-lane loads.
        innermost = [
            c for c in iter_vars if index_ops.get_stride(nest.stores[0].indices[0], c) == 1
        ]
        if innermost and (
            peeled := loop_transforms.peel_remainder(nest.iter_vars, nest.stores, innermost[0])
        ):
            return peeled
    if nest.weighted_cycles > tuning.MIN_BOUNDARY_PEEL_CYCLES and (
        partitions := _peel_boundaries(nest, iter_vars, node_count)
    ):
        return partitions
    for iter_var in reversed(iter_vars):
        split_points = loop_transforms.find_partition_points(nest.stores, iter_var)
        if split_points and len(split_points) < tuning.MAX_LOOP_PARTITIONS:
            partitions = list(
                loop_transforms.partition_loop(nest.iter_vars, nest.stores, iter_var, split_points)
            )
            node_counts = [count_nodes(stores) for _, stores in partitions]
            is_free = (
                nest.cycles > tuning.MIN_FREE_PARTITION_CYCLES and sum(node_counts) <= node_count
            )
            is_simpler = max(node_counts) < tuning.MAX_SIMPLER_PARTITION_NODE_RATIO * node_count
            is_profitable = (
                nest.get_step(iter_var) > 1
                or is_free
                or (node_count > tuning.MIN_SIMPLER_PARTITION_NODES and is_simpler)
            )
            if (
                is_profitable
                and sum(node_counts)
                <= tuning.MAX_PARTITION_GROWTH_RATIO * node_count
                + tuning.MAX_PARTITION_GROWTH_NODES
                and (
                    (nest.execution_count and nest.cycles > tuning.MIN_LOOP_PARTITION_CYCLES)
                    or is_simpler
                )
            ):
                return partitions
    return None


def _peel_boundaries(
    nest: LoopNest, iter_vars: Sequence[IterVar], node_count: int
) -> list[loop_transforms.Domain] | None:
    """Separate a loop's interior from its short boundary ranges, which keep their conditions."""
    for iter_var in iter_vars:
        bounds = [0, *loop_transforms.find_partition_points(nest.stores, iter_var), iter_var.extent]
        start, stop = max(itertools.pairwise(bounds), key=lambda span: span[1] - span[0])
        if tuning.MIN_INTERIOR_EXTENT_RATIO * iter_var.extent < stop - start < iter_var.extent:
            split_points = [point for point in (start, stop) if 0 < point < iter_var.extent]
            partitions = list(
                loop_transforms.partition_loop(nest.iter_vars, nest.stores, iter_var, split_points)
            )
            interior_stores = partitions[bool(start)][1]
            mask_count = (_count_conditions(nest.stores) - _count_conditions(interior_stores)) * (
                nest.get_step(iter_var) > 1
            )
            if (
                count_nodes(interior_stores) - tuning.MASK_COST_NODES * mask_count
                < tuning.MAX_INTERIOR_NODE_RATIO * node_count
            ):
                return partitions
    return None


def _count_conditions(stores: Sequence[Store]) -> int:
    exprs = walk(store.value for store in stores)
    return sum(isinstance(x, Apply) and x.op == "nonnegative" for x in exprs)
