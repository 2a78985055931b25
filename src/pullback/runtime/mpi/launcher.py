"""This process's rank in a job started by a launcher such as `mpiexec`. It does not load MPI."""

import contextlib
import io
import os
import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING

from pullback.core.errors import make_error

if TYPE_CHECKING:
    from pullback.runtime.mpi.communicator import World

world: "World | None" = None
"""The processes that this one has joined, if there are others."""

_FLUSH_DELAY_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 10
"""How long a failed process may spend on its threads and exit handlers before the job aborts."""


def set_world(joined_world: "World | None") -> None:
    global world
    world = joined_world


def process_index() -> int:
    return world.index if world else 0


def process_count() -> int:
    return world.count if world else 1


def get_world() -> "World":
    if not world:
        raise make_error(RuntimeError, "Cannot reach other processes after distributed.shutdown().")
    return world


def _read_count_variable(*variables: str) -> int:
    texts = (os.environ.get(name, "") for name in variables)
    return next((int(text) for text in texts if text.isdecimal() and int(text)), 1)


def get_launched_count() -> int:
    """Return the process count that the launcher reports."""
    return _read_count_variable("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def get_local_launched_count() -> int:
    """Return the launcher's count of processes on this host."""
    return _read_count_variable("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _flush_output() -> None:
    for stream in filter(None, [sys.stdout, sys.stderr]):
        stream.flush()
    time.sleep(_FLUSH_DELAY_SECONDS)  # A launcher drops the output that it has not yet passed on.


def abort() -> None:
    """End every process of the job."""
    import signal  # Rarely needed, and slow to import.

    _flush_output()
    if world:
        world.abort()
    # Without MPI, only a signal ends the job: after a normal exit the others would hang.
    signal.raise_signal(signal.SIGKILL)


def abort_on_errors() -> None:
    """Make an uncaught exception abort the job, after this interpreter has shut down normally."""
    previous_hook, owner_pid = sys.excepthook, os.getpid()

    def handle_exception(
        error_type: type[BaseException], exception: BaseException, traceback: TracebackType | None
    ) -> None:
        is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
        if not world or world.has_failed or os.getpid() != owner_pid or is_interactive:
            previous_hook(error_type, exception, traceback)
            return
        world.abort_at_exit()
        # A non-daemon thread or an exit handler could block the exit, and with it the whole job.
        watchdog = threading.Timer(_EXIT_TIMEOUT_SECONDS, abort)
        watchdog.daemon = True
        watchdog.start()
        exception.add_note(f"This was raised in process {world.index} of {world.count}.")
        # One write, so that it is not interleaved with the output of other processes.
        with contextlib.redirect_stderr(io.StringIO()) as text:
            previous_hook(error_type, exception, traceback)
        sys.stderr.write(text.getvalue())
        _flush_output()

    sys.excepthook = handle_exception
