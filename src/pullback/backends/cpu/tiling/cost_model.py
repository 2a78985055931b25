"""Choose a region's tile size, and estimate whether tiling it is profitable."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling.regions import Region, UseDefInfo, count_repeated_elements
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.compiler.stages.memory_planning import round_up
from pullback.core.graph import Atom, Node, Var
from pullback.core.types import ArrayType
from pullback.loops.costs import get_op_cycles
from pullback.loops.target import Target
from pullback.primitives.contraction import Contract
from pullback.primitives.shapes import Reshape


class TilingPlan(NamedTuple):
    saved_cycles: float
    """The estimated cycles saved."""
    tile_size: int
    parallel: bool


def plan_tiling(region: Region, target: Target) -> TilingPlan | None:
    """Return the tile size and estimated gain for `region`, or None if it is unsuitable for
    tiling.
    """
    use_def, extent, l2_bytes = region.use_def, region.extent, target.l2_bytes
    materialized = [
        node.outputs[0] for node in region.members if node.outputs[0] in use_def.materialized
    ]
    intermediates = [
        x for x in materialized if any(node in region.members for node in use_def.users.get(x, ()))
    ]
    if not intermediates or not region.results:
        return None
    tiled_boundary = [(x, a) for x, a in region.operands if a is not None]
    boundary_values = [*(x for x, _ in tiled_boundary), *region.results]
    working_set_bytes = _compute_peak_bytes(
        list(region.members), intermediates
    ) + tuning.BOUNDARY_WORKING_SET_FRACTION * sum(x.aval.nbytes for x in boundary_values)
    min_size = max(1, *itertools.starmap(region.compute_min_tile_size, region.members.items()))
    total_cycles = sum(estimate_node_cycles(node, target) for node in region.members)
    repeated_cycles = tuning.REPEATED_ELEMENT_CYCLES * sum(
        itertools.starmap(count_repeated_elements, region.members.items())
    )
    # A tile fills more of the cache if that is needed to amortize what each tile repeats.
    amortized_bytes = (
        working_set_bytes * repeated_cycles / max(tuning.TILE_REPEATED_COST_RATIO * total_cycles, 1)
    )
    tile_bytes = max(
        tuning.TILE_L2_FRACTION * l2_bytes,
        min(amortized_bytes, tuning.MAX_TILE_L2_FRACTION * l2_bytes),
    )
    # The cache sets the size, unless the threads need more tiles or the contractions larger ones.
    preferred_size = extent * min(tile_bytes / working_set_bytes, 1 / tuning.TARGET_TILE_COUNT)
    size = choose_tile_size(extent, max(min_size, preferred_size), min_size)
    tile_count = -(-extent // size)
    tiled_boundary += [(x, p.output) for x, p in region.results.items() if p.output is not None]
    if tile_count < 2 or any(
        _has_short_contiguous_runs(x.aval, axis, size, target) for x, axis in tiled_boundary
    ):
        return None

    cached_fraction = min(1, l2_bytes * tile_count / working_set_bytes)
    saved_bytes = sum(x.aval.nbytes for x in intermediates) + sum(
        x.aval.nbytes for x, _ in tiled_boundary if len(use_def.users.get(x, ())) > 1
    )
    # Misses begin well below the capacity of L3, which other data and other cores share.
    l3_miss_rate = min(1, working_set_bytes / (tuning.L3_L2_RATIO * l2_bytes)) ** 2
    # Each byte that stays in L2 saves a write to and a read from L3 or main memory.
    gain = saved_bytes * (
        tuning.MEMORY_CYCLES_PER_BYTE * l3_miss_rate
        + tuning.L3_CYCLES_PER_BYTE * cached_fraction**2 * (working_set_bytes > l2_bytes)
    )
    # A single fork-join.
    gain += (
        tuning.FORK_JOIN_CYCLES
        * len(materialized)
        * (
            total_cycles > tuning.MIN_FORK_JOIN_REGION_CYCLES
            and cached_fraction > tuning.MIN_FORK_JOIN_CACHED_FRACTION
        )
    )
    # Values on the region's boundary are materialized, even if they would have been inlined.
    newly_materialized = [
        x
        for x in boundary_values
        if x not in use_def.materialized and _would_be_inlined(x, use_def)
    ]
    gain -= sum(tuning.MEMORY_CYCLES_PER_BYTE * x.aval.nbytes for x in newly_materialized)
    gain -= (
        total_cycles * (tile_count * size / extent - 1)
        + tuning.TILE_KERNEL_OVERHEAD_CYCLES * len(materialized) * tile_count
    )
    gain -= repeated_cycles * (tile_count - 2)
    is_parallel = total_cycles / tile_count < tuning.MAX_REGION_TASK_CYCLES
    gain -= 0 if is_parallel else tuning.SEQUENTIAL_TILE_COST_RATIO * total_cycles
    return TilingPlan(gain, size, is_parallel)


def _has_short_contiguous_runs(aval: ArrayType, axis: int, size: int, target: Target) -> bool:
    """Whether a tile of `size` along `axis` has too few contiguous bytes to use the cache well."""
    if math.prod(aval.shape[:axis]) == 1 or aval.nbytes <= target.l1_bytes:
        return False
    contiguous_bytes = size * math.prod(aval.shape[axis + 1 :]) * aval.dtype.itemsize
    return contiguous_bytes < tuning.MIN_TILE_CONTIGUOUS_BYTES / (
        1 if aval.nbytes > target.l2_bytes else 4
    )


def _would_be_inlined(x: Atom, use_def: UseDefInfo) -> bool:
    """Whether `x`, ignoring reshapes, is computed inline rather than already in memory."""
    while (node := use_def.producers.get(x)) and isinstance(node.primitive, Reshape):
        (x,) = node.inputs
    return bool(node and node.primitive.has_lowering and x not in use_def.materialized)


def estimate_node_cycles(node: Node, target: Target) -> float:
    if isinstance(node.primitive, Contract):
        return node.primitive.mac_count / target.get_vector_width(4) / 2
    vector_count = max(
        x.aval.size for x in (*node.inputs, *node.outputs)
    ) / target.get_vector_width(4)
    return (
        0
        if isinstance(node.primitive, VIEW_PRIMITIVES)
        else vector_count * get_op_cycles(node.primitive.name)
    )


def _compute_peak_bytes(nodes: Sequence[Node], materialized: Sequence[Var]) -> int:
    """Return the peak number of simultaneously live bytes of `materialized`."""
    sources: dict[Atom, set[Var]] = {var: {var} for var in materialized}
    byte_deltas, last_read = [], dict[Var, int]()
    for time, node in enumerate(nodes):
        (var,), read = node.outputs, set[Var]().union(*[sources.get(x, ()) for x in node.inputs])
        last_read |= dict.fromkeys(read, time)
        byte_deltas += [(time + 0.0, var.aval.nbytes)] * (var in sources)
        sources.setdefault(var, read)
    byte_deltas += [(time + 0.5, -var.aval.nbytes) for var, time in last_read.items()]
    return max(itertools.accumulate(delta for _, delta in sorted(byte_deltas)))


def choose_tile_size(extent: int, preferred_size: float, min_size: float) -> int:
    """Return a tile size near `preferred_size`, favoring little overlap and an even tile count."""

    def compute_penalty(size: int) -> float:
        waste = (
            round_up(-(-extent // size), 2) * size / extent
            - 1
            + tuning.TILE_REMAINDER_COST_RATIO * bool(extent % size)
        )
        return (
            waste
            + tuning.TILE_SIZE_DOUBLING_COST_RATIO * abs(math.log2(size / preferred_size))
            + tuning.UNALIGNED_TILE_COST_RATIO * (size > 8 and size % 8 != 0)
        )

    counts = range(
        max(1, int(extent / preferred_size / 2)),
        min(extent, int(2 * extent / preferred_size) + 1) + 1,
    )
    sizes = {-(-extent // count) for count in counts[:: 1 + len(counts) // 256]}
    return min(
        sorted(size for size in sizes if size >= tuning.MIN_TILE_SIZE_RATIO * min_size) or [extent],
        key=compute_penalty,
    )
