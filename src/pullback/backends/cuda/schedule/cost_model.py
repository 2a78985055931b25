"""Estimate the cycles of a tiled contraction kernel from its instruction and memory counts.

The weights were fitted to about 2,800 timings of tiles on an H100. The typical error is 25%. On a
second set of timings, the selected tile took 17% longer than the best one measured.
"""

import math
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule.memory_traffic import Traffic
from pullback.loops.ptx import WARP_SIZE


class KernelStats(NamedTuple):
    point_count: int
    trip_count: int
    """Iterations of the reduction loop, summed over all reduction threads and splits."""
    reduction_threads: int
    accumulator_count: int
    # Per iteration of the reduction loop:
    mac_count: int
    arithmetic_instructions: float
    reduction_loop_count: int
    loads: Traffic
    sectors_per_iteration: float
    total_sectors: float
    """Both sector counts are for a whole thread block."""
    # After the loop:
    epilogue_instructions: float
    epilogue_loads: Traffic
    stores: Traffic
    nbytes: int
    """The total size of the buffers that the kernel accesses."""


def _estimate_resident_warps(work: KernelStats) -> float:
    """Return the number of resident warps per SM that register usage allows."""
    return min(
        64, max(8, 2048 / (8 + 1.7 * work.accumulator_count + 0.28 * min(work.loads.words, 100)))
    )


def list_split_counts(work: KernelStats) -> list[int]:
    """Return the split counts that give 0, 0.5, 1 and 2 waves of resident warps."""
    occupancy = (
        work.point_count
        * work.reduction_threads
        / WARP_SIZE
        / tuning.SM_COUNT
        / _estimate_resident_warps(work)
    )
    return [int(waves / occupancy) for waves in (0, 0.5, 1, 2)]


def estimate_cycles(work: KernelStats, split_count: int) -> float:
    loads, stores, extras = work.loads, work.stores, work.epilogue_loads
    trip_count = math.ceil(math.ceil(work.trip_count / split_count) / work.reduction_threads)
    blocks = math.ceil(
        work.point_count
        * work.reduction_threads
        * split_count
        / tuning.THREADS_PER_BLOCK
        / tuning.SM_COUNT
    )
    warps = blocks * tuning.THREADS_PER_BLOCK / WARP_SIZE

    # Instructions per warp, in the loop body and after the loop. FMAs overlap best with others.
    body_instructions = (
        0.34 * work.mac_count
        + work.arithmetic_instructions
        + loads.instructions
        + 0.84 * loads.masked
        + 2
    )
    body_instructions += 33 * work.reduction_loop_count * (work.reduction_threads * split_count > 1)
    tail_instructions = 8 + work.epilogue_instructions + stores.instructions + extras.instructions
    tail_instructions += 1.3 * work.accumulator_count * math.log2(work.reduction_threads)

    # The possible bottlenecks of an SM: issue slots, L1, L2, and warps to hide latency.
    issue_cycles = warps * (trip_count * body_instructions + tail_instructions) / 4
    l1_cycles = warps * trip_count * (0.44 * loads.lines + 0.07 * loads.words)
    l1_cycles += warps * 0.55 * (stores.lines + extras.lines)
    l2_cycles = blocks * (
        0.16 * work.total_sectors / split_count + 0.31 * work.sectors_per_iteration * trip_count
    )
    l2_cycles += warps * 0.065 * stores.sectors
    waves, latency = (
        warps / _estimate_resident_warps(work),
        94 + 10.6 * loads.words + 2.3 * body_instructions,
    )
    latency_cycles = (
        (max(waves, 1) + math.ceil(waves))
        / 2
        * (trip_count * latency + 150 + 5 * tail_instructions)
    )

    bounds = (
        issue_cycles,
        l1_cycles,
        l2_cycles,
        latency_cycles,
        work.nbytes / tuning.MEMORY_BYTES_PER_CYCLE,
    )
    overlapped: float = sum(x**1.6 for x in bounds) ** (1 / 1.6)
    # Long code misses the instruction cache.
    total = tuning.LAUNCH_CYCLES + overlapped * (1 + 8e-5 * (body_instructions + tail_instructions))
    partial_bytes = 4 * split_count * work.point_count * work.accumulator_count
    return total + (
        2 * tuning.LAUNCH_CYCLES + 3 * partial_bytes / tuning.MEMORY_BYTES_PER_CYCLE
    ) * (split_count > 1)
