"""Queries of the operating system, on mocks of Linux's files and of macOS's `sysctlbyname`."""

import ctypes
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import processes
import pytest

import pullback
from pullback.core import operating_system
from pullback.loops.host import get_host_target
from pullback.runtime import thread_count


@pytest.fixture
def mock_linux(monkeypatch, tmp_path):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n" * bool(text), errors="surrogateescape")

    monkeypatch.setattr(operating_system, "_IS_MACOS", False)
    monkeypatch.setattr(operating_system, "_ROOT", tmp_path)
    return write_files


@pytest.fixture
def mock_macos(monkeypatch, tmp_path):
    """Return the kernel variables, which a C function like `sysctlbyname` reads."""
    variables = {}
    size_pointer, pointer = ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, pointer, size_pointer, pointer, ctypes.c_size_t
    )
    def sysctlbyname(name, destination, size, new_value, new_size):
        value = variables.get(name.decode())
        if value is None or len(value) > size[0] or new_value or new_size:
            return -1
        ctypes.memmove(destination, value, len(value))
        size[0] = len(value)
        return 0

    get_host_target()  # llvmlite must load its library before `CDLL` is replaced.
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(operating_system, "_IS_MACOS", True)
    monkeypatch.setattr(operating_system, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 20)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delenv("PULLBACK_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return variables


def make_performance_levels(*levels):
    """Return the variables of `levels`: (name, cores, threads, threads per L2, L1 KiB, L2 KiB)."""
    variables = {"hw.nperflevels": bytes(ctypes.c_int32(len(levels)))}
    for index, (name, cores, threads, threads_per_l2, l1_size, l2_size) in enumerate(levels):
        integers = {
            "physicalcpu": cores, "logicalcpu": threads, "cpusperl2": threads_per_l2,
            "l1dcachesize": l1_size << 10, "l2cachesize": l2_size << 10,
        }  # fmt: skip
        variables[f"hw.perflevel{index}.name"] = name.encode() + b"\0"
        for key, value in integers.items():
            variables[f"hw.perflevel{index}.{key}"] = bytes(ctypes.c_int32(value))
    return variables


@pytest.mark.parametrize(
    ("levels", "expected_count", "expected_sizes"),
    [
        ([("Performance", 8, 8, 4, 128, 12288), ("Efficiency", 2, 2, 2, 64, 4096)], 8, (128, 3072)),
        ([("Super", 6, 6, 6, 128, 12288), ("Performance", 12, 12, 6, 64, 8192)], 18, (128, 2048)),
        ([("Standard", 6, 12, 2, 32, 256)], 12, (32, 256)),
        ([], 20, (48, 1280)),
    ],
)
def test_macos_cores_and_caches(mock_macos, levels, expected_count, expected_sizes):
    mock_macos["hw.l1dcachesize"] = bytes(ctypes.c_int64(48 << 10))
    mock_macos["hw.l2cachesize"] = bytes(ctypes.c_int64(1280 << 10))
    mock_macos.update(make_performance_levels(*levels) if levels else {})
    target = get_host_target.__wrapped__()
    assert (target.l1_bytes / 1024, target.l2_bytes / 1024) == expected_sizes
    assert thread_count.compute_default_count() == expected_count


@pytest.mark.parametrize("l2_text", ["", "0K", "unknown"])
def test_unreported_cache_size_has_default(mock_linux, l2_text):
    directory = "sys/devices/system/cpu/cpu0/cache"
    mock_linux({f"{directory}/index0/size": "48K", f"{directory}/index2/size": l2_text})
    target = get_host_target.__wrapped__()
    assert target.l1_bytes == 48 << 10
    assert target.l2_bytes in (512 << 10, 1 << 20)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, [8, 3]),
        ("0::/outside", {"cpu.max": "10000 100000"}, [1]),
        ("4:memory:/a\n3:cpu,cpuacct:/docker/a", {
            "cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000",
        }, [4]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("", {}, []),
    ],
)  # fmt: skip
def test_cgroup_cpu_quota_parsing(mock_linux, groups, files, expected):
    mock_linux({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    mock_linux({"proc/self/cgroup": groups})
    assert list(operating_system.read_cpu_quotas()) == expected


def test_running_children_exclude_zombies(mock_linux):
    statuses = ["(python) S 7", "(a) Z 1 \udcff) R 7", "(python) Z 7", "(python) S 8"]
    mock_linux({f"proc/{pid}/stat": f"{pid} {text} 0" for pid, text in enumerate(statuses, 10)})
    mock_linux({"proc/20/stat": "", "proc/self/stat": "10 (python) S 7 0"})
    assert operating_system.count_running_children(7) == 2


def test_import_on_windows_points_to_wsl():
    script = """
import os, sys, importlib, pkgutil, typing
sys.platform, sys.modules["resource"] = "win32", None
del os.register_at_fork, os.sysconf
import pullback.numpy
"""
    message = processes.run_command([sys.executable, "-c", script]).stderr.splitlines()[-1]
    assert message.startswith("ImportError: pullback does not run on Windows: use it in WSL")


def test_only_one_module_depends_on_operating_system():
    pattern = re.compile(
        r"sys\.platform|os\.name\b|platform\.system|[\"']/(proc|sys)\b|sched_[gs]etaff|sysconf\("
        r"|cpu_count\(|madvise|SO_PEERCRED|ru_maxrss|import (resource|fcntl)"
    )
    paths = Path(pullback.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == [
        "operating_system.py"
    ]
