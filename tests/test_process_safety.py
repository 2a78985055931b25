"""Signals, memory limits and uncaught exceptions lose neither interrupts nor data."""

import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from processes import make_script, run_command, run_in_subprocess
from test_distributed import needs_mpi, run_mpi_job

import pullback
import pullback.numpy as jnp
from pullback import jit
from pullback.core import allocator
from pullback.core.array import Concrete
from pullback.core.types import ArrayType
from pullback.core.weak_table import WeakValueTable


def record_python_calls(function):
    """Return the names of the Python functions that run during the built-in `function`."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("size", [1237, 100_003, 1_000_003])
def test_deallocating_array_runs_no_python_code(size):
    dtype = np.dtype(np.float32)
    arrays = [Concrete(ArrayType((size,), dtype), allocator.empty((size,), dtype))]
    references = weakref.ref(arrays[0].values), weakref.ref(arrays[0].aval)
    assert record_python_calls(arrays.clear) == []
    assert [reference() for reference in references] == [None, None]


def test_deallocating_compiled_function_runs_no_python_code():
    def program():

        import gc

        functions = [jit(lambda x: x * 3 + 1)]
        functions[0](jnp.ones(7))
        gc.collect()
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        functions.clear()
        pullback.clear_caches()
        gc.collect()
        sys.setprofile(None)
        print([name for name in files if name.endswith(("weakref.py", "_weakrefset.py"))])

    assert run_in_subprocess(program) == "[]"


def test_idle_memory_is_bounded_without_another_allocation():
    arrays = [allocator.empty((100 << 20,), np.dtype(np.uint8)) for _ in range(8)]
    blocks = [weakref.ref(array.base) for array in arrays]
    arrays.clear()
    assert 0 < sum(len(block()) for block in blocks if block() is not None) <= 512 << 20
    assert any(
        allocator.empty((100 << 20,), np.dtype(np.uint8)).base is block() for block in blocks
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_memory_does_not_exhaust_address_space():
    def program():
        import resource

        from pullback.core import allocator

        with open("/proc/self/statm") as file:
            virtual_bytes = int(file.read().split()[0]) * resource.getpagesize()
        hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (virtual_bytes + (450 << 20), hard_limit))
        for megabytes in range(10, 240, 10):
            allocator.empty((megabytes << 20,), np.dtype(np.uint8))
        print(np.empty(250 << 20, np.uint8).size >> 20)

    assert run_in_subprocess(program, OPENBLAS_NUM_THREADS="1") == "250"


def test_weak_table_replaces_and_removes_dead_entries():
    table, value = WeakValueTable(), {1}
    table.setdefault("dead", {2})
    table.setdefault("reused", {3})
    assert table.setdefault("reused", value) is table.setdefault("reused", {4}) is value
    assert table.values() == [value] and list(table._references) == ["reused"]


def fail_with_buffered_output():
    import atexit

    global buffered_file
    if sys.argv[2] != "no MPI":
        pullback.distributed.initialize()
    if pullback.process_index() == 1:
        pullback.distributed.shutdown()
        return
    if sys.argv[2] == "after shutdown":
        pullback.distributed.shutdown()
    buffered_file = open(sys.argv[1], "w")  # noqa: SIM115  The interpreter must flush it.
    buffered_file.write("buffered")
    atexit.register(buffered_file.write, ", atexit")
    raise ValueError("no data")


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_uncaught_exception_exits_normally_without_mpi(variable, tmp_path):
    command = [
        sys.executable,
        "-c",
        make_script(fail_with_buffered_output),
        tmp_path / "log",
        "no MPI",
    ]
    result = run_command(command, **{variable: "4"})
    assert result.returncode == 1 and "ValueError: no data" in result.stderr
    assert (tmp_path / "log").read_text() == "buffered, atexit"


@needs_mpi
@pytest.mark.parametrize("phase", ["before shutdown", "after shutdown"])
def test_failing_process_flushes_files(phase, tmp_path):
    result = run_mpi_job(2, "-c", make_script(fail_with_buffered_output), tmp_path / "log", phase)
    assert result.returncode != 0 and "ValueError: no data" in result.stderr
    assert (tmp_path / "log").read_text() == "buffered, atexit"


@needs_mpi
def test_non_daemon_thread_does_not_keep_failed_job_running():
    def program():
        from pullback.runtime.mpi import launcher

        launcher._EXIT_TIMEOUT_SECONDS = 0.5
        pullback.distributed.initialize()
        if pullback.process_index() == 0:
            threading.Thread(target=threading.Event().wait).start()
            raise ValueError("no data")

    result = run_mpi_job(2, "-c", make_script(program))
    assert result.returncode != 0 and "ValueError: no data" in result.stderr


@needs_mpi
def test_slow_startup_is_not_reported_as_process_exit():
    def program():
        from pullback.runtime.mpi import communicator

        communicator._STARTUP_POLL_INTERVAL_SECONDS = 0.1
        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            time.sleep(1)
        pullback.distributed.initialize()
        sys.stdout.write(f"{pullback.process_count()}\n")

    result = run_mpi_job(2, "-c", make_script(program))
    assert (result.returncode, result.stdout.split()) == (0, ["2", "2"]), result.stderr
