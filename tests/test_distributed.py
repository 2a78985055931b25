"""Multi-process jobs launched with `mpiexec`. Tests marked `needs_mpi` are skipped without MPI."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import test_docs
from namespaces import create_two_hosts
from numpy.testing import assert_allclose
from processes import make_script, run_command, run_in_subprocess

import pullback
import pullback.numpy as jnp
from pullback import lax
from pullback.core import operating_system
from pullback.runtime import thread_count

ROOT = Path(__file__).parents[1]
EXAMPLE = ["-m", "pullback", "run", str(ROOT / "examples/distributed/cnn.py")]
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
UNSET_THREAD_VARIABLES = {"PULLBACK_NUM_THREADS": None, "OMP_NUM_THREADS": None}


def run_mpi_job(count, *arguments, **environment):
    return run_command(
        [MPIEXEC, "-n", str(count), sys.executable, *map(str, arguments)], **environment
    )


def get_checked_stdout(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def single_process_losses():
    values = parse_losses(run_command([sys.executable, *EXAMPLE]))
    assert len(values) == 6 and values[-1] < values[0] / 3
    return values


def parse_losses(process):
    return list(map(float, re.findall(r"loss (\S+)", get_checked_stdout(process))))


def assert_same_training(process, expected_losses):
    # Reduction order changes sums by about 1e-7, which 30 training steps amplify.
    assert_allclose(parse_losses(process), expected_losses, rtol=1e-4)


def test_program_runs_as_single_process_without_mpi():
    def program():
        sys.modules["mpi4py"] = None
        assert "pullback.runtime.mpi.communicator" not in sys.modules
        pullback.distributed.initialize()
        mesh = pullback.make_mesh((pullback.device_count(),), ("i",))
        rows = pullback.NamedSharding(mesh, pullback.P("i"))
        x = pullback.make_array_from_process_local_data(rows, np.arange(4.0))
        f = lambda x: lax.pmean(x.sum(), "i")
        total = pullback.shard_map(f, mesh=mesh, in_specs=rows.spec, out_specs=pullback.P())
        print(total(x), pullback.pmap(f, "i")(x[None]), pullback.process_count())

    assert run_in_subprocess(program) == "6.0 [6.] 1"


@pytest.mark.parametrize(
    ("setup", "pattern"),
    [
        ("sys.modules['mpi4py'] = None", "cannot load MPI(.|\n)*`mpi` extra"),
        pytest.param("", "one of 2 processes, but MPI makes it 0 of 1", marks=needs_mpi),
    ],
)
def test_initialize_raises_if_mpi_cannot_join_job(setup, pattern):
    program = f"import sys, pullback\n{setup}\npullback.distributed.initialize()"
    process = run_command([sys.executable, "-c", program], SLURM_STEP_NUM_TASKS="2")
    assert process.returncode and re.search(pattern, process.stderr)


@pytest.mark.parametrize(
    ("affinity", "peer_affinities", "quota", "expected"),
    [
        (range(12), [range(12)] * 2, [], 4),
        (range(4), [range(4, 8), range(8, 12)], [], 4),
        (range(6), [range(6), range(6, 12)], [], 3),
        (range(2), [range(2)] * 2, [], 1),
        (range(12), [range(12)], [6], 3),
    ],
)
def test_thread_count_divides_cores_among_overlapping_affinities(
    monkeypatch, affinity, peer_affinities, quota, expected
):
    for name in UNSET_THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(operating_system, "get_allowed_cores", lambda: set(affinity))
    monkeypatch.setattr(operating_system, "read_cpu_quotas", lambda: quota)
    assert (
        thread_count.compute_default_count([set(affinity), *map(set, peer_affinities)]) == expected
    )


@needs_mpi
def test_two_processes_split_cores_evenly():
    def program():
        before = pullback.get_num_threads()
        pullback.distributed.initialize()
        jnp.linalg.cholesky(jnp.eye(100))
        import threadpoolctl

        blas = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        sys.stdout.write(f"{before} {pullback.get_num_threads()} {blas}\n")

    half = max(
        min([len(operating_system.get_allowed_cores()), *operating_system.read_cpu_quotas()]) // 2,
        1,
    )
    lines = get_checked_stdout(
        run_mpi_job(
            2, "-c", make_script(program), **UNSET_THREAD_VARIABLES, OPENBLAS_NUM_THREADS=None
        )
    )
    initial_count = min(
        os.cpu_count() // 2 or 1,
        len(operating_system.get_allowed_cores()),
        *[q // 2 or 1 for q in operating_system.read_cpu_quotas()],
    )
    assert lines.splitlines() == [f"{initial_count} {half} {{{half}}}"] * 2


@needs_mpi
@pytest.mark.parametrize("count", [2, 3])
def test_pmap_and_shard_map_suite_passes(count):
    options = "-x", "-q", "-p", "no:cacheprovider"
    report = get_checked_stdout(
        run_mpi_job(count, "-m", "pytest", *options, ROOT / "tests/mpi/maps.py")
    )
    assert len(re.findall(r"\d\d passed", report)) == count


@needs_mpi
def test_distributed_doc_examples_run_in_two_processes():
    get_checked_stdout(
        run_mpi_job(
            2, "-c", test_docs.extract_program((ROOT / "docs/distributed.md").read_text("utf-8"))
        )
    )


@needs_mpi
def test_shard_map_matches_jax(tmp_path):
    program, actual_path, expected_path = (
        ROOT / "tests/mpi/jax_comparison.py",
        tmp_path / "a.npz",
        tmp_path / "b.npz",
    )
    get_checked_stdout(
        run_command([sys.executable, program, expected_path], JAX_NUM_CPU_DEVICES="4")
    )
    get_checked_stdout(run_mpi_job(4, "-m", "pullback", "run", program, actual_path))
    actual, expected = np.load(actual_path), np.load(expected_path)
    assert actual.files == expected.files != []
    for name in expected.files:  # Second derivatives of sums of sines, which reach 100 or so.
        scale = np.abs(expected[name]).max()
        assert_allclose(actual[name], expected[name], 0, 1e-5 * scale, err_msg=name, strict=True)


@needs_mpi
@pytest.mark.parametrize("count", [2, 3])
def test_training_matches_one_process(count, single_process_losses):
    assert_same_training(run_mpi_job(count, *EXAMPLE), single_process_losses)


@needs_mpi
def test_training_between_two_hosts_over_tcp(single_process_losses):
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(create_two_hosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        assert_same_training(
            run_command(hosts.command(MPIEXEC, [sys.executable, *EXAMPLE])), single_process_losses
        )
        assert hosts.bytes_sent() > 30 * 4 * 5000  # At least the gradients of every step.


def run_with_injected_fault():
    """Run a collective loop in which process 1 executes `sys.argv[1]` at the phase
    `sys.argv[2]`.
    """
    step = pullback.pmap(lambda x: lax.pmean(x, "i"), "i")
    fault_code, phase, namespace = sys.argv[1], sys.argv[2], globals() | {"x": np.ones((1, 1))}
    if phase == "at the start" and os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
        exec(fault_code, namespace)
    is_absent = (fault_code, phase) == ("sys.exit()", "at the start")
    pullback.distributed.initialize(initialization_timeout=1 if is_absent else 300)
    for i in range(10):
        if i == 5 and pullback.process_index() == 1:
            exec(fault_code, namespace)
        step(namespace["x"])
    print("finished")


@needs_mpi
@pytest.mark.parametrize(
    ("count", "fault_code", "phase", "pattern"),
    [
        (3, "os.kill(os.getpid(), signal.SIGKILL)", "midway", "Killed|signal 9"),
        (3, "raise ValueError('no data')", "midway", "ValueError: no data\n(.|\n)*process 1 of 3"),
        (2, "sys.exit()", "midway", "different programs(.|\n)*process 1 +the end of its program"),
        (
            2,
            "x = np.ones((1, 2))",
            "midway",
            r"different shapes(.|\n)*psum of f64\[1\](.|\n)*psum of f64\[2\]",
        ),
        (2, "1 / 0", "at the start", "ZeroDivisionError"),
        (
            2,
            "sys.exit()",
            "at the start",
            r"Not every process called distributed.initialize\(\) within 1",
        ),
    ],
)
def test_process_failure_aborts_job(count, fault_code, phase, pattern):
    process = run_mpi_job(count, "-c", make_script(run_with_injected_fault), fault_code, phase)
    assert process.returncode != 0 and "finished" not in process.stdout
    assert re.search(pattern, process.stdout + process.stderr), process.stderr


def test_array_api_lists_only_local_device(monkeypatch):
    monkeypatch.setattr("pullback.runtime.mpi.launcher.world", SimpleNamespace(index=1, count=2))
    info = pullback.numpy.__array_namespace_info__()
    assert [device.process_index for device in [info.default_device(), *info.devices()]] == [1, 1]
