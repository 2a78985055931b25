"""The persistent compilation cache."""

import os
import shutil
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import processes
import pytest
from numpy.testing import assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import jit, lax
from pullback.backends.cpu import parallel_compile, pipeline, tuning
from pullback.compiler import cache
from pullback.compiler.cache_key import compute_digest
from pullback.loops.llvm_compile import compile_object
from pullback.runtime import disk_cache, state


@pytest.fixture
def directory(tmp_path, monkeypatch):
    state.get_runtime()  # The runtime's own entry goes elsewhere.
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path / "code"))
    return tmp_path / "code"


def run_without_memory_cache(f, *args):
    """Clear the in-memory cache and run `jit(f)`. Return (result, pipeline runs, LLVM runs)."""
    cache.clear()
    with (
        mock.patch.object(pipeline, "build_stages", wraps=pipeline.build_stages) as pipeline_spy,
        mock.patch.object(parallel_compile, "compile_object", wraps=compile_object) as llvm_spy,
    ):
        return np.asarray(jit(f)(*args)).tolist(), pipeline_spy.call_count, llvm_spy.call_count


def triple(x):
    return x * 3


def test_second_process_hits_cache_until_source_changes(tmp_path):
    def main():
        from pullback.loops import llvm_compile

        generate, emitted = llvm_compile._generate_code, []
        llvm_compile._generate_code = lambda *a, **k: emitted.append(1) or generate(*a, **k)
        x, key = jnp.ones((64, 64), jnp.bfloat16), pullback.random.key(0)
        loss = lambda w: pullback.nn.log_softmax(pullback.nn.relu(w @ w)).sum()
        step = lambda w, _: (w - pullback.grad(loss)(w), pullback.random.normal(key))
        total = jit(lambda w: lax.scan(step, w, length=3)[1].sum())(x)
        # Uses a host callback.
        element = jit(lambda v, i: jnp.sort(v.sum(0) * jnp.arange(64))[i])(x, 5)
        imported = "pullback.backends.cpu.pipeline" in sys.modules
        print(len(emitted) > 0, imported, total, element)

    package = shutil.copytree(Path(pullback.__file__).parent, tmp_path / "pullback")
    for source in package.rglob("*.py"):
        os.utime(source, (0, 0))
    environment = {"PYTHONPATH": str(tmp_path), "PULLBACK_CACHE_DIR": str(tmp_path / "code")}
    run = lambda seed: processes.run_in_subprocess(main, PYTHONHASHSEED=seed, **environment).split(
        maxsplit=2
    )
    *compiled, results = run("1")
    assert compiled == ["True", "True"]
    assert run("2") == ["False", "False", results]
    with (changed := package / "loops" / "costs.py").open("a") as file:
        file.write("# changed\n")
    os.utime(changed, (0, 0))
    assert run("1") == ["True", "True", results]


def test_cached_code_binds_current_callback(directory):
    make_callback_program = lambda host: lambda x: pullback.pure_callback(host, x, x * 2)
    assert run_without_memory_cache(make_callback_program(lambda y: y + 1), jnp.ones(1)) == (
        [3],
        1,
        1,
    )
    assert run_without_memory_cache(make_callback_program(lambda y: y + 5), jnp.ones(1)) == (
        [7],
        0,
        0,
    )


@pytest.mark.parametrize(
    "f", [jnp.sort, lambda x: lax.zeta(x + 2, x - 9.5), lambda x: x[x.astype(int) % 3]]
)
def test_programs_with_numpy_calls_or_bounds_checks_are_cached(directory, f):
    x = jnp.arange(300.0) % 7
    result, *compile_counts = run_without_memory_cache(f, x)
    assert compile_counts[0] == 1 and run_without_memory_cache(f, x) == (result, 0, 0)


def test_cached_bounds_check_reports_current_source_line(directory):
    def first(x, i):
        return x[i]

    def second(values, index):
        return values[index]

    assert run_without_memory_cache(first, jnp.ones(3), 1) == (1, 1, 1)
    assert run_without_memory_cache(second, jnp.ones(3), 1) == (1, 0, 0)
    with pytest.raises(IndexError, match=r"in second:  return values\[index\]"):
        run_without_memory_cache(second, jnp.ones(3), 5)


def test_cache_key_includes_target_and_thread_count(directory, monkeypatch):
    assert [run_without_memory_cache(triple, 1), run_without_memory_cache(triple, 1)] == [
        (3, 1, 1),
        (3, 0, 0),
    ]
    monkeypatch.setenv("PULLBACK_TARGET", "sse")
    assert run_without_memory_cache(triple, 1) == (3, 1, 1)
    monkeypatch.setattr(state, "get_num_threads", lambda: 200)
    assert run_without_memory_cache(triple, 1) == (3, 1, 1)


def test_different_graphs_have_different_digests():
    functions = [
        lambda x: x, lambda x: (x, x), lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x + 0.0,
        jnp.sin, jnp.cos, lambda x: x - x.T, lambda x: x.T - x, lambda x: x.sum(0),
        lambda x: x.sum(1), lambda x: x.max(1), lambda x: x[:1], lambda x: x[1:], lambda x: x @ x,
        lambda x: x @ x.T, lambda x: x.astype(jnp.float16), lambda x: x.astype(jnp.bfloat16),
        lambda x: lax.map(jnp.sin, x), lambda x: lax.map(jnp.cos, x), jnp.linalg.inv, lax.lgamma,
        lax.digamma, jnp.fft.fft, pullback.nn.relu,
    ]  # fmt: skip
    operands = jnp.ones((2, 2)), jnp.ones((3, 3)), jnp.ones((2, 2), jnp.float64)
    get_digest_text = lambda f, x: compute_digest(pullback.make_jaxpr(f)(x).graph).text
    digests = lambda: [get_digest_text(f, x) for f in functions for x in operands]
    assert digests() == digests()
    assert len(set(digests())) == len(functions) * len(operands)


def test_graph_with_user_callback_has_no_digest():
    graph = pullback.make_jaxpr(lambda x: pullback.pure_callback(triple, x, x))(jnp.ones(2)).graph
    assert compute_digest(graph) is None


def flip_bit(entry, other):
    contents = bytearray(entry.read_bytes())
    contents[len(contents) // 2] ^= 1
    entry.write_bytes(contents)


CORRUPTIONS = {
    "emptied": lambda entry, other: entry.write_bytes(b""),
    "cut": lambda entry, other: entry.write_bytes(entry.read_bytes()[:-1]),
    "extended": lambda entry, other: entry.write_bytes(entry.read_bytes() + b"\0"),
    "flipped": flip_bit,
    "another program's": lambda entry, other: other.replace(entry),
    "writable by others": lambda entry, other: entry.chmod(0o666),
    "a link": lambda entry, other: (entry.replace(other), entry.symlink_to(other)),
    "a pipe": lambda entry, other: (entry.unlink(), os.mkfifo(entry, 0o600)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_rejected_and_replaced(directory, corruption):
    run_without_memory_cache(lambda x: x * 4, 1)
    (other,) = directory.iterdir()
    run_without_memory_cache(triple, 1)
    (entry,) = set(directory.iterdir()) - {other}
    CORRUPTIONS[corruption](entry, other)
    assert [run_without_memory_cache(triple, 1), run_without_memory_cache(triple, 1)] == [
        (3, 1, 1),
        (3, 0, 0),
    ]


def test_entries_are_accessible_only_to_owner(directory, monkeypatch):
    run_without_memory_cache(triple, 1)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]
    assert modes == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert run_without_memory_cache(triple, 1) == (3, 1, 1)


def test_concurrent_writes_are_atomic(directory):
    versions = [bytes([n]) * 200_000 for n in range(4)]
    disk_cache.Entry("contended").write(versions[0])

    def write_and_read(version):
        return [
            disk_cache.Entry("contended").write(version)
            or disk_cache.Entry("contended").read() in versions
            for _ in range(30)
        ]

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(write_and_read, versions)), True)
    assert len(list(directory.iterdir())) == 1


def test_uncreatable_directory_falls_back_to_compiling(directory):
    directory.write_text("a file")
    assert [run_without_memory_cache(triple, 1), run_without_memory_cache(triple, 1)] == [
        (3, 1, 1)
    ] * 2


def test_read_only_cache_serves_hits(directory, monkeypatch):
    run_without_memory_cache(triple, 1)
    for name in "utime", "replace", "makedirs":  # Permissions would not stop the superuser.
        monkeypatch.setattr(os, name, mock.Mock(side_effect=PermissionError))
    assert [run_without_memory_cache(triple, 1), run_without_memory_cache(triple, 1.0)] == [
        (3, 0, 0),
        (3, 1, 1),
    ]


def test_full_disk_falls_back_to_compiling(directory):
    def main():
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(jit(lambda x: x * 3)(1))

    assert processes.run_in_subprocess(main, PYTHONDONTWRITEBYTECODE="1") == "3"
    assert not list(directory.iterdir())


def test_empty_cache_dir_variable_disables_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    assert [run_without_memory_cache(triple, 1), run_without_memory_cache(triple, 1)] == [
        (3, 1, 1)
    ] * 2
    assert not list(tmp_path.iterdir())


def test_eviction_bounds_size_and_preserves_unrelated_files(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 1 << 20)
    (hot_entry := disk_cache.Entry("favourite")).write(b"used often")
    (unrelated_file := directory / "notes.code").write_text("the user's")
    os.utime(unrelated_file, (0, 0))
    for key in range(300):
        disk_cache.Entry(key).write(bytes(10_000))
        assert hot_entry.read()
    assert 1 << 18 < sum(path.stat().st_size for path in directory.iterdir()) < 1 << 20
    assert unrelated_file.exists()


def test_edited_program_compiles_only_its_new_kernel_and_entry_function(directory, monkeypatch):
    monkeypatch.setattr(tuning, "MEAN_PARTITION_LINES", 1)  # Each function is a partition.

    def run_kernels(sizes):
        cache.clear()
        with mock.patch.object(parallel_compile, "compile_object", wraps=compile_object) as spy:
            results = jit(lambda xs: [jnp.exp(x) for x in xs])([jnp.ones(n) for n in sizes])
        assert [float(y.sum()) for y in results] == pytest.approx(np.e * np.array(sizes), rel=1e-5)
        return spy.call_count

    assert run_kernels([101, 102, 103]) == 4
    assert run_kernels([100, 101, 102, 103]) == 2  # The other kernels have new positions.
