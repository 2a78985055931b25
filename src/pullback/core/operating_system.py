"""All that differs between Linux and macOS: cores, caches, memory and process queries.

Other modules use only POSIX interfaces. `pullback/__init__.py` imports this module first.
"""

import sys

if sys.platform == "win32":
    raise ImportError(
        "pullback does not run on Windows: use it in WSL (https://learn.microsoft.com/windows/wsl)."
    )

import contextlib
import ctypes
import math
import mmap
import os
import resource
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_IS_MACOS = sys.platform == "darwin"
_ROOT = Path("/")
_MAX_SYSCTL_BYTES = 64
_CREDENTIALS = struct.Struct("iII")
"""Linux's `struct ucred`: pid, uid and gid."""


class CacheSizes(NamedTuple):
    """The data cache sizes per core. A size that the system does not report is 0."""

    l1_bytes: int
    l2_bytes: int


def count_cores() -> int:
    """Return the machine's logical core count. On macOS it excludes efficiency cores, for which a
    kernel with equal chunks would wait.
    """
    return (_count_performance_cores() if _IS_MACOS else 0) or os.cpu_count() or 1


def get_allowed_cores() -> set[int]:
    """Return the cores that this process may run on. macOS has no CPU affinity."""
    return set(range(count_cores())) if _IS_MACOS else os.sched_getaffinity(0)


def read_cpu_quotas() -> Iterator[int]:
    """Yield the CPU quota, in cores, of this process's Linux cgroups and their ancestors."""
    for line in _read_text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container sees its own group as the top one.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for ancestor in group, *group.parents:
            directory = _ROOT / "sys/fs/cgroup" / controllers / ancestor
            match " ".join(_read_text(directory / file) for file in files).split():
                case [quota, period] if quota.isdecimal() and period.isdecimal():
                    yield math.ceil(int(quota) / int(period))


def read_cache_sizes() -> CacheSizes:
    if _IS_MACOS:
        return _read_macos_cache_sizes()
    return CacheSizes(_read_sysfs_cache_bytes(0), _read_sysfs_cache_bytes(2))


def get_physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def get_memory_limits() -> list[int]:
    """Return this process's finite limits on address space and data, in bytes."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return [limit for limit in limits if limit != resource.RLIM_INFINITY]


def get_peak_resident_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss if _IS_MACOS else usage.ru_maxrss << 10


def request_huge_pages(memory: mmap.mmap) -> None:
    if not _IS_MACOS:
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)


def find_socket_peer_pid(descriptor: int) -> int | None:
    """Return the process at the other end of a Unix socket, or None if that is unknown."""
    import socket  # It is slow to import, and only MPI jobs need it.

    if _IS_MACOS:
        return None
    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
            peer = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    except OSError:  # The descriptor was closed, or is not a socket.
        return None
    pid: int = _CREDENTIALS.unpack(peer)[0]
    return pid or None


def count_running_children(parent_pid: int) -> int:
    """Return how many children of `parent_pid` Linux's /proc lists, excluding zombies."""
    statuses = (_read_text(path / "stat") for path in _ROOT.glob("proc/[0-9]*"))
    fields = (status.rpartition(")")[2].split()[:2] for status in statuses if status)
    return sum(state != "Z" and int(parent) == parent_pid for state, parent in fields)


def _read_text(path: Path) -> str:
    """Return the contents of a file in /proc or /sys, or "" if it is missing or unreadable."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _read_sysfs_cache_bytes(index: int) -> int:
    text = _read_text(_ROOT / f"sys/devices/system/cpu/cpu0/cache/index{index}/size")
    kibibytes = text.strip().removesuffix("K")
    return int(kibibytes) << 10 if kibibytes.isdecimal() else 0


def _read_sysctl(name: str) -> bytes:
    """Return the value of a macOS kernel variable, or b"" if this machine does not have it."""
    value, size = ctypes.create_string_buffer(_MAX_SYSCTL_BYTES), ctypes.c_size_t(_MAX_SYSCTL_BYTES)
    status = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if status else value.raw[: size.value]


def _read_sysctl_integer(name: str) -> int:
    return int.from_bytes(_read_sysctl(name), sys.byteorder)


def _count_performance_cores() -> int:
    levels = [f"hw.perflevel{index}" for index in range(_read_sysctl_integer("hw.nperflevels"))]
    return sum(
        _read_sysctl_integer(f"{level}.logicalcpu")
        for level in levels
        if not _read_sysctl(f"{level}.name").startswith(b"Efficiency")
    )


def _read_macos_cache_sizes() -> CacheSizes:
    """Return the sizes for the fastest cores, `perflevel0`, which share L2 within a cluster."""
    l1_bytes, l2_bytes, threads_per_l2, thread_count, core_count = (
        _read_sysctl_integer(f"hw.perflevel0.{name}")
        for name in ("l1dcachesize", "l2cachesize", "cpusperl2", "logicalcpu", "physicalcpu")
    )
    if not threads_per_l2 * core_count:  # Performance levels require macOS 12.
        return CacheSizes(*map(_read_sysctl_integer, ["hw.l1dcachesize", "hw.l2cachesize"]))
    return CacheSizes(l1_bytes, l2_bytes * thread_count // (threads_per_l2 * core_count))
