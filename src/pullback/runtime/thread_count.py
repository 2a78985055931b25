"""The default thread count, from the environment, CPU affinity and cgroup quotas."""

import contextlib
import operator
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pullback.core import operating_system
from pullback.core.errors import make_error
from pullback.runtime.mpi import launcher

MAX_THREADS = 256


def compute_default_count(local_affinities: Sequence[set[int]] = ()) -> int:
    """Return the thread count set in the environment, or else this process's fraction of its cores.

    `local_affinities` has the cores of each of the job's processes on this host. If it is empty,
    the launcher's process count is used.
    """
    if requested := os.environ.get("PULLBACK_NUM_THREADS", "").strip():
        return validate_count(
            int(requested) if requested.isdecimal() else requested, "PULLBACK_NUM_THREADS"
        )
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return min(int(requested), MAX_THREADS)
    affinity, local_process_count = (
        operating_system.get_allowed_cores(),
        len(local_affinities) or launcher.get_local_launched_count(),
    )
    process_counts = Counter(core for cores in local_affinities or [affinity] for core in cores)
    core_count = int(sum(1 / process_counts[core] for core in affinity) + 1e-9)
    if local_process_count > 1 and not local_affinities:
        core_count = min(core_count, operating_system.count_cores() // local_process_count)
    return max(
        1,
        min(
            core_count,
            MAX_THREADS,
            *[quota // local_process_count for quota in operating_system.read_cpu_quotas()],
        ),
    )


def validate_count(count: Any, description: str) -> int:
    with contextlib.suppress(TypeError):
        if 1 <= operator.index(count) <= MAX_THREADS:
            return operator.index(count)
    raise make_error(
        ValueError, f"{description} must be an integer from 1 to {MAX_THREADS}, not {count!r}."
    )
