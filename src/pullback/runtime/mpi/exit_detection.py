"""Detecting a process that exited before MPI_Init, for which MPICH's launcher waits forever."""

import os

from pullback.core import operating_system
from pullback.runtime.mpi import launcher


def count_exited_local_processes() -> int:
    """Return how many of the job's processes on this host have exited, or 0 if that is unknown."""
    if (launcher_pid := _find_launcher_pid()) is None:
        return 0
    running_count = operating_system.count_running_children(launcher_pid)
    # This process is running, so a count of 0 means that the launcher's children are not visible.
    return max(launcher.get_local_launched_count() - running_count, 0) if running_count else 0


def _find_launcher_pid() -> int | None:
    """Return the peer of the socket PMI_FD. The parent process may be a wrapper script instead."""
    descriptor = os.environ.get("PMI_FD", "")
    if not descriptor.isdecimal():
        return None
    return operating_system.find_socket_peer_pid(int(descriptor))
