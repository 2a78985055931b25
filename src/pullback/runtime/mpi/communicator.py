"""The job's MPI communicators, through mpi4py: startup, consistency checks and shutdown.

Every collective, including shutdown, begins with the signature check described in `collectives`. A
process that reaches a different collective therefore causes an error, not a deadlock.
"""

import ctypes
import hashlib
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pullback.core import operating_system
from pullback.core.errors import JaxRuntimeError, make_error
from pullback.core.source_info import get_current_source
from pullback.runtime.mpi import collectives, exit_detection, launcher
from pullback.runtime.mpi.collectives import Message, WorldField

ReplicaGroups = tuple[tuple[int, ...], ...]
_EXIT_DESCRIPTION = "the end of its program"
_STARTUP_POLL_INTERVAL_SECONDS = 1


class ErrorSpec(NamedTuple):
    """What to raise if the processes disagree."""

    error_type: type[Exception]
    message: str
    fix: str


_PROGRAM_MISMATCH = ErrorSpec(
    JaxRuntimeError,
    "The processes are running different programs, or on different shapes.",
    "Every process must make the same calls in the same order, on arrays of the same types.\n"
    "Under jit, pass process_index() as an argument, or use lax.axis_index.",
)


def compute_signature(text: str) -> int:
    """Return a 56-bit hash of `text` that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def start_mpi(timeout_seconds: float) -> Any:
    """Initialize and return `mpi4py.MPI`. Abort if a process is absent after `timeout_seconds`."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        initialized = threading.Event()
        threading.Thread(target=_monitor_startup, args=(initialized, timeout_seconds)).start()
        try:  # mpi4py would hold the GIL meanwhile, and the monitor needs it.
            level = ctypes.byref(ctypes.c_int())
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, level)
        finally:
            initialized.set()
    return MPI


def _monitor_startup(initialized: threading.Event, timeout_seconds: float) -> None:
    """Abort the job if a process exits, or `timeout_seconds` pass, before `initialized` is set."""
    deadline, exited_count = time.monotonic() + timeout_seconds, 0
    while not initialized.wait(min(_STARTUP_POLL_INTERVAL_SECONDS, deadline - time.monotonic())):
        previous_count, exited_count = exited_count, exit_detection.count_exited_local_processes()
        if time.monotonic() >= deadline:
            message = (
                f"Not every process called distributed.initialize() within {timeout_seconds} "
                "seconds. If one is just slow, raise initialization_timeout."
            )
        elif exited_count and exited_count == previous_count:  # It changes during the launch.
            message = f"{exited_count} of the processes exited before distributed.initialize()."
        else:
            continue
        print(message, file=sys.stderr)
        launcher.abort()


class World:
    """A duplicate of COMM_WORLD, which isolates internal messages from the user's mpi4py calls."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.communicator = mpi, mpi.COMM_WORLD.Dup()
        self.communicator.Set_errhandler(mpi.ERRORS_ARE_FATAL)  # Machine code reads no status.
        self.index: int = self.communicator.Get_rank()
        self.count: int = self.communicator.Get_size()
        self.group_communicators: dict[ReplicaGroups, ctypes.c_size_t] = {}
        self.has_failed = False
        self.checked_programs: set[str] = set()
        """Programs whose replicated arguments were compared. Cache evictions must not affect it."""
        library = ctypes.CDLL(mpi.__file__)  # Looking in it finds the MPI that it is linked to.
        self.functions = {
            name: ctypes.c_size_t.from_buffer(library[name]).value for name in collectives.FUNCTIONS
        }
        names = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}
        _world_struct[WorldField.THREAD] = threading.get_ident()
        _world_struct[WorldField.COMMUNICATOR] = self.communicator.handle
        for word in list(WorldField)[WorldField.MAX :]:
            name = f"{word.name}_T" if "INT" in word.name else names.get(word.name, word.name)
            _world_struct[word] = getattr(mpi, name).handle

    def gather_local_affinities(self) -> list[set[int]]:
        """Return the CPU affinity of each process on this host."""
        host = self.mpi.Get_processor_name()
        affinities = self.communicator.allgather((host, operating_system.get_allowed_cores()))
        return [allowed for name, allowed in affinities if name == host]

    def get_imports(self, messages: Mapping[int, Message]) -> dict[str, int]:
        """Return the symbols that a program with `messages` imports."""
        imports = self.functions | {"pullback_world": ctypes.addressof(_world_struct)}
        for index, message in messages.items():
            slot = self.group_communicators.setdefault(message.replica_groups, ctypes.c_size_t())
            imports[collectives.get_communicator_symbol(index)] = ctypes.addressof(slot)
        return imports

    def create_group_communicator(self, groups: ReplicaGroups) -> None:
        """Create the communicator for `groups`. This is a collective call."""
        index, group = next(pair for pair in enumerate(groups) if self.index in pair[1])
        self.group_communicators[groups].value = self.communicator.Split(
            index, group.index(self.index)
        ).handle

    def check_thread(self) -> None:
        if _world_struct[WorldField.THREAD] != threading.get_ident():
            raise make_error(
                RuntimeError,
                "Only the thread that called distributed.initialize() can reach other processes.",
                fix="Threads and forked children run in no fixed order. Let them load data, and\n"
                "leave the calls to pmap and shard_map to that one.",
            )

    def _has_consensus(self, description: str) -> bool:
        local, maxima = (
            np.array([1, -1], np.int64) * compute_signature(description),
            np.empty(2, np.int64),
        )
        request, start_time = (
            self.communicator.Iallreduce(local, maxima, self.mpi.MAX),
            time.monotonic(),
        )
        while not request.Test():
            time.sleep(min((time.monotonic() - start_time) / 10, 0.01))
        return not maxima.sum()

    def check_consensus(self, description: str, error_spec: ErrorSpec = _PROGRAM_MISMATCH) -> None:
        """Wait for every process, and raise `error_spec` unless all pass the same `description`."""
        self.check_thread()
        if not self._has_consensus(description):
            raise self.make_mismatch_error(description, error_spec)

    def make_mismatch_error(
        self, description: str, error_spec: ErrorSpec = _PROGRAM_MISMATCH
    ) -> Exception:
        """Return the error for a failed signature check. This is a collective call."""
        source = get_current_source() if description != _EXIT_DESCRIPTION else None
        location = f"{os.path.basename(source.code.co_filename)}:{source.line}" if source else ""
        processes: dict[tuple[str, str], list[int]] = {}
        for index, state in enumerate(self.communicator.allgather((location, description))):
            processes.setdefault(state, []).append(index)
        details = [(_format_processes(indices), *state) for state, indices in processes.items()]
        return make_error(error_spec.error_type, error_spec.message, *details, fix=error_spec.fix)

    def wait_for_shutdown(self) -> None:
        """Wait until every process shuts down. A process in any other collective raises."""
        while not (self.has_failed or self.mpi.Is_finalized()) and not self._has_consensus(
            _EXIT_DESCRIPTION
        ):
            self.make_mismatch_error(_EXIT_DESCRIPTION)
        _clear_owner_thread()

    def abort_at_exit(self) -> None:
        """Call MPI_Abort instead of MPI_Finalize, once exit handlers ran and files are flushed."""
        from mpi4py.run import set_abort_status

        self.has_failed = True
        set_abort_status(1)

    def abort(self) -> None:
        if not self.mpi.Is_finalized():
            self.mpi.COMM_WORLD.Abort(1)


def _format_processes(indices: list[int]) -> str:
    first, *others = indices
    return f"process {first}" + f" and {len(others)} more" * bool(others)


def _clear_owner_thread() -> None:
    _world_struct[WorldField.THREAD] = 0


_world_struct = (ctypes.c_size_t * len(WorldField))()
os.register_at_fork(after_in_child=_clear_owner_thread)
