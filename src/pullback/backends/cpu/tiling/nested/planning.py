"""Decide whether to tile a pairwise region, and choose its block sizes and tasks."""

import math
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling.cost_model import choose_tile_size
from pullback.backends.cpu.tiling.nested.masks import MaskedBlock, find_masked_block
from pullback.backends.cpu.tiling.nested.regions import PairwiseRegion
from pullback.compiler.stages.memory_planning import round_up
from pullback.core.graph import Atom, Var
from pullback.primitives.contraction import Contract


class NestedPlan(NamedTuple):
    row_tile_size: int
    column_block_size: int
    group_count: int
    """The number of tasks that share the row tiles of one batch element. With 0 there are no
    tasks: row tiles run one after the other, and each of their kernels is parallel.
    """
    masked_block: MaskedBlock | None


def plan_region(region: PairwiseRegion, seed: Var) -> NestedPlan | None:
    """Return a plan, or None if tiling would save neither memory nor masked work."""
    masked_block = find_masked_block(region)
    # A bound reads the operands of the excluded columns.
    saves_reads = masked_block and not masked_block.needs_bounds and _is_wide_inference(region)
    if not saves_reads and not _saves_memory(region, seed, bool(masked_block)):
        return None
    if not masked_block and _is_cheaper_to_store(region, seed):
        return None
    # Each group has its own partial results of the reductions over rows.
    partial_bytes = sum(
        node.outputs[0].aval.nbytes
        for node in region.reductions
        if region.rows.get_output_axis(node) is None
    )
    partial_fraction = max(partial_bytes, 1) / seed.aval.nbytes
    row_count, batch_size = region.rows.extent, _get_batch_size(region)
    min_group_count = -(-tuning.MIN_PAIRWISE_TASKS // batch_size)
    # Only tasks skip masked blocks, which is worth larger partial results.
    has_large_partials = (
        not masked_block and partial_bytes > batch_size * tuning.MAX_TASK_PARTIAL_BYTES
    )
    if min_group_count > 1 and (has_large_partials or min_group_count * partial_fraction > 1 / 2):
        # Each row tile reads and writes all partial results, so it should be about as large.
        row_tile_size = _choose_size(row_count, row_count * partial_fraction)
        return NestedPlan(row_tile_size, region.columns.extent, 0, None)
    row_tile_size = _choose_row_tile_size(region)
    column_block_size = _choose_column_block_size(region, row_tile_size, bool(masked_block))
    group_counts = [
        min(-(-task_count // batch_size), int(max_fraction / partial_fraction))
        for task_count, max_fraction in tuning.MAX_PARTIAL_FRACTIONS_BY_TASK_COUNT.items()
    ]
    group_count = min(max(min_group_count, *group_counts), -(-row_count // row_tile_size))
    return NestedPlan(row_tile_size, column_block_size, group_count, masked_block)


def _get_batch_size(region: PairwiseRegion) -> int:
    return math.prod(dimension.extent for dimension in region.batch_dimensions)


def _choose_row_tile_size(region: PairwiseRegion) -> int:
    products = {x: x.primitive for x in region.phases if isinstance(x.primitive, Contract)}
    operands = [x for node in products for x in node.inputs if not region.get_producer(x)]
    if _is_wide_inference(region) and any(x in region.pairwise for x in operands):
        return 1  # The rows are heads or examples, which share no operand.
    pair_count = _get_batch_size(region) * region.rows.extent * region.columns.extent
    has_matmul = any(
        op.mac_count >= tuning.MIN_PAIRWISE_MATMUL_DEPTH * pair_count for op in products.values()
    )
    return _choose_size(
        region.rows.extent, tuning.PAIRWISE_MATMUL_ROWS if has_matmul else tuning.PAIRWISE_ROWS
    )


def _choose_column_block_size(region: PairwiseRegion, row_tile_size: int, is_masked: bool) -> int:
    pair_bytes = max(_count_bytes_per_pair(region, x) for x in region.expensive)
    block_bytes = tuning.MASKED_BLOCK_BYTES if is_masked else tuning.PAIRWISE_BLOCK_BYTES
    preferred_size = block_bytes / pair_bytes / row_tile_size
    if is_masked:
        preferred_size = min(preferred_size, region.columns.extent / tuning.MIN_MASKED_BLOCK_COUNT)
    return _choose_size(region.columns.extent, max(tuning.MIN_BLOCK_COLUMNS, preferred_size))


def _is_wide_inference(region: PairwiseRegion) -> bool:
    """Whether `region` reduces a few long rows, as in decoding with a cache.

    A mask then saves reading the operands of its excluded columns.
    """
    return (
        region.rows.extent < tuning.MIN_PAIRWISE_EXTENT
        and region.columns.extent >= tuning.MIN_SKIPPED_EXTENT
        and all(region.rows.get_output_axis(node) is not None for node in region.reductions)
    )


def _saves_memory(region: PairwiseRegion, seed: Var, is_masked: bool) -> bool:
    # A mask or a bias that is already stored does not make storing the rest any cheaper.
    results = [node.outputs[0] for node in region.reductions]
    boundary = [x for x in (*region.list_operands(), *results) if x not in region.pairwise]
    return min(
        region.rows.extent, region.columns.extent
    ) >= tuning.MIN_PAIRWISE_EXTENT and seed.aval.nbytes >= max(
        tuning.MIN_PAIRWISE_BYTES if is_masked else tuning.MIN_UNMASKED_PAIRWISE_BYTES,
        *(tuning.MIN_PAIRWISE_SIZE_RATIO * x.aval.nbytes for x in boundary),
    )


def _is_cheaper_to_store(region: PairwiseRegion, seed: Var) -> bool:
    """Whether a later pass would repeat a deep product, to save a small part of the memory."""
    depth = sum(
        node.primitive.reduction_size
        for node in region.phases
        if isinstance(node.primitive, Contract) and not region.is_reduction(node)
    )
    input_bytes = sum(x.aval.nbytes for x in region.use_def.graph.inputs)
    return (
        region.pass_count > 1
        and depth > tuning.MAX_RECOMPUTED_MATMUL_DEPTH
        and seed.aval.nbytes
        < max(tuning.MIN_RECOMPUTED_BYTES, tuning.MIN_RECOMPUTED_INPUT_FRACTION * input_bytes)
    )


def _choose_size(extent: int, preferred_size: float) -> int:
    """Return a size near `preferred_size` that is a whole number of vectors, or else `extent`."""
    if preferred_size >= extent / 1.5:
        return extent
    size = choose_tile_size(extent, preferred_size, 1)
    return min(extent, round_up(size, 8)) if size > 4 else size


def _count_bytes_per_pair(region: PairwiseRegion, x: Atom) -> float:
    """Return the bytes of `x` for one row, one column and one task."""
    node = region.use_def.producers[x]
    extents = (d.extent for d in region.dimensions if d.get_output_axis(node) is not None)
    return x.aval.nbytes / math.prod(extents)
