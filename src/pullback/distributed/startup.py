"""Initialization and shutdown of a multi-process MPI job."""

import atexit
import os
from typing import Any

from pullback.configuration import clear_caches
from pullback.core.errors import make_error
from pullback.runtime import thread_count
from pullback.runtime.mpi import launcher
from pullback.runtime.mpi.communicator import World, start_mpi
from pullback.runtime.state import get_num_threads, set_num_threads

_owner_pid: int | None = None
"""The PID that called `initialize`, to distinguish it from forked children."""


def initialize(
    coordinator_address: str | None = None, num_processes: int | None = None,
    process_id: int | None = None, local_device_ids: Any = None,
    cluster_detection_method: str | None = None, initialization_timeout: float = 300,
    heartbeat_timeout_seconds: float = 100, shutdown_timeout_seconds: float = 300,
    coordinator_bind_address: str | None = None,
) -> None:  # fmt: skip
    """Join the processes that `mpiexec` started with this one. Without any, it goes on alone.

    MPI knows where the others are, so unlike in JAX there is no coordinator, and its options change
    nothing. `num_processes` and `process_id`, if given, must be what MPI says. The job ends if a
    process has not called this within `initialization_timeout` seconds.
    """
    global _owner_pid
    if is_initialized():
        raise make_error(RuntimeError, "distributed.initialize() should only be called once.")
    mpi = _load_mpi(initialization_timeout)
    index, count = (mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()) if mpi else (0, 1)
    # Under the launcher of a different MPI implementation, each process sees a world size of 1.
    expected = num_processes or (launcher.get_launched_count() if count == 1 else count)
    if count != expected or process_id not in (None, index):
        expected_rank = "one" if process_id is None else f"number {process_id}"
        raise make_error(
            RuntimeError,
            f"This should be {expected_rank} of {expected} processes, but MPI makes it {index} of "
            f"{count}.",
            fix=f"Start the job with `mpiexec -n {expected}`, from the MPI that mpi4py uses.",
        )
    _owner_pid = os.getpid()
    if count > 1:
        launcher.set_world(world := World(mpi))
        launcher.abort_on_errors()
        atexit.register(shutdown)
        _limit_threads(world)
        clear_caches()  # Existing traces assume a single process.


def is_initialized() -> bool:
    """Whether `initialize` has been called, and `shutdown` has not."""
    return _owner_pid is not None


def shutdown() -> None:
    """Wait for the other processes, and return to single-process mode. Also runs at exit."""
    global _owner_pid
    if launcher.world and _owner_pid == os.getpid():
        launcher.world.wait_for_shutdown()
        clear_caches()
    _owner_pid = None
    launcher.set_world(None)


def _load_mpi(timeout_seconds: float) -> Any:
    """Start and return MPI, or return None if it is unavailable in a single-process job."""
    try:
        return start_mpi(timeout_seconds)
    except (ImportError, RuntimeError) as exception:  # mpi4py raises the second if it finds no MPI.
        if launcher.get_launched_count() == 1:
            return None
        raise make_error(
            RuntimeError,
            f"This is one of {launcher.get_launched_count()} processes, but it cannot load MPI: "
            f"{exception}.",
            fix="Install pullback with its `mpi` extra.",
        ) from None


def _limit_threads(world: World) -> None:
    """Divide the host's cores among its processes, unless the user has set a thread count."""
    import threadpoolctl

    thread_limit = thread_count.compute_default_count(world.gather_local_affinities())
    if get_num_threads() == thread_count.compute_default_count():
        set_num_threads(thread_limit)
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        # For SciPy's OpenBLAS, which loads lazily.
        os.environ["OPENBLAS_NUM_THREADS"] = str(thread_limit)
        threadpoolctl.threadpool_limits(thread_limit, "blas")
