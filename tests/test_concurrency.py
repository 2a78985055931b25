"""Signals, forks, Python threads and the runtime's thread pool."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import jit, lax
from pullback.core import operating_system
from pullback.runtime import thread_count

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="Only Linux has affinity and /proc."
)


@pytest.fixture
def threads():
    original_count = pullback.get_num_threads()
    yield pullback.set_num_threads
    pullback.set_num_threads(original_count)


def test_sigint_interrupts_infinite_loop():
    def main():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        make_while_loop = lambda body: (
            lambda should_continue, x: lax.while_loop(lambda _: should_continue, body, x)
        )
        run_inner_loop = lambda x: lax.fori_loop(0, 50_000, lambda _, y: jnp.cos(y), x)
        loops = [
            (make_while_loop(lambda x: x + 1), jnp.array(0)),
            (make_while_loop(lambda x: jnp.cos(1 / x)), jnp.ones(())),
            (make_while_loop(lambda x: jnp.tanh(x @ x)), jnp.ones((300, 300))),
            (make_while_loop(jnp.sort), jnp.ones(100_000)),
            (make_while_loop(run_inner_loop), jnp.ones(())),
            (
                lambda should_continue, x: lax.fori_loop(
                    0, should_continue * 2**30, lambda _, y: run_inner_loop(y), x
                ),
                jnp.ones(3),
            ),
            (pullback.vmap(make_while_loop(jnp.cos), (None, 0)), jnp.ones((4000, 1000))),
        ]
        for loop, x in loops:
            loop = jit(loop)
            loop(False, x)
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                loop(True, x)
            except KeyboardInterrupt:
                print("stopped")
            assert (loop(False, x) == x).all()

    assert processes.run_in_subprocess(main, PULLBACK_NUM_THREADS="2").split() == ["stopped"] * 7


def test_fork_is_safe_during_compilation_and_execution():
    def main():
        import itertools
        import multiprocessing

        global work
        x, stop_event = jnp.ones((300, 300)), threading.Event()
        square = jit(lambda a: a @ a)

        def work(n):
            return float(jit(lambda a: (a @ a).sum() / 300**3 + n)(x) + square(x)[0, 0])

        def compile_until_stopped(first):
            for n in itertools.takewhile(lambda _: not stop_event.is_set(), itertools.count(first)):
                jit(lambda a, n=n: a * n)(x)
                pullback.clear_caches()

        def run_until_stopped():
            while not stop_event.is_set():
                square(x)

        tasks = [
            run_until_stopped,
            lambda: compile_until_stopped(0),
            lambda: compile_until_stopped(10**6),
        ]
        for task in tasks:  # The first forks come while LLVM is still being loaded.
            threading.Thread(target=task).start()
        try:
            for n in range(12):
                if not (child := os.fork()):
                    signal.alarm(60)
                    os._exit(0 if round(work(n)) == 301 + n else 1)
                assert os.waitpid(child, 0)[1] == 0
            with multiprocessing.get_context("fork").Pool(2) as pool:
                work.__qualname__ = "work"
                print(*map(round, pool.map(work, range(4))))
        finally:
            stop_event.set()

    assert processes.run_in_subprocess(main, PULLBACK_NUM_THREADS="3") == "301 302 303 304"


def test_spawned_workers_exchange_arrays():
    def main():
        import multiprocessing

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(jit(jnp.cumsum), [jnp.arange(4)]))

    assert processes.run_in_subprocess(main) == "[0 1 3 6]"


def test_clean_exit_while_daemon_thread_runs_compiled_code():
    def main():
        spin = jit(
            lambda should_continue, x: lax.while_loop(
                lambda _: should_continue, lambda y: jnp.tanh(y @ y), x
            )
        )
        spin(False, x := jnp.ones((200, 200)))
        threading.Thread(target=spin, args=(True, x), daemon=True).start()
        time.sleep(0.1)
        print("bye")

    assert processes.run_in_subprocess(main, PULLBACK_NUM_THREADS="2") == "bye"


def test_concurrent_tracing_compilation_and_execution(threads):
    threads(2)
    shared, start = jit(lambda a, b: jnp.tanh(a @ b).sum(0)), threading.Barrier(8)

    def work(worker_index):
        rng = np.random.default_rng(worker_index)
        start.wait()
        for step in range(20):
            a, b = rng.normal(size=(2, *[150 + step % 3] * 2)).astype(np.float32) / 10
            assert_allclose(shared(a, b), np.tanh(a @ b).sum(0), atol=1e-4)
            scale = worker_index + step % 4
            derivative = jit(pullback.grad(lambda v, scale=scale: (v * v).sum() * scale))
            assert_allclose(derivative(a), 2 * scale * a, rtol=1e-6)
            assert (
                lax.fori_loop(0, step, lambda _, total: total + worker_index, 0)
                == step * worker_index
            )

    interval = sys.getswitchinterval()
    sys.setswitchinterval(5e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_long_compiled_call_releases_gil():
    flag = np.zeros((), bool)
    is_set = lambda _: pullback.experimental.io_callback(flag.copy, flag)
    busy = lambda x: lax.fori_loop(0, 1000, lambda _, y: jnp.cos(y), x)
    wait = jit(lambda x: lax.while_loop(lambda y: ~is_set(y), busy, x))
    threading.Timer(0.1, flag.fill, [True]).start()
    assert wait(1.0) <= 1 and flag


def test_results_are_bitwise_identical_across_thread_counts(threads):
    rng = np.random.default_rng(0)
    x, vector = (rng.normal(size=shape).astype(np.float32) for shape in [(700, 500), 3_000_001])
    images, row_indices = x[:640].reshape(8, 10, 50, 80), rng.integers(0, 99, 700)

    def program(x, vector, images):
        convolved = lambda w: (lax.conv(images, w, (1, 1), "SAME") ** 2).sum()
        return (
            vector.sum(), vector.cumsum(), vector @ vector, vector.argmax(), x.sum(0), x.var(1),
            x.T @ x,
            x[0] @ x.T, pullback.nn.softmax(x @ x.T) @ x,
            jnp.zeros((99, 500)).at[row_indices].add(x),
            pullback.grad(convolved)(images[:, :, :3, :3]),
        )  # fmt: skip

    threads(1)
    single_threaded = jit(program)
    baseline = single_threaded(x, vector, images)
    for count in 2, 7, 40:
        threads(count)
        for f in single_threaded, jit(program):  # Compiled for one thread, and for this many.
            for actual, expected in zip(f(x, vector, images), baseline):
                assert_array_equal(actual, expected)


@linux_only
def test_worker_threads_start_and_sleep_when_idle():
    def main():
        from thread_states import list_thread_ids, wait_until_asleep

        x, initial_ids = np.ones((1000, 1000), np.float32), list_thread_ids()
        jit(lambda a: jnp.sin(a @ a))(x)
        print(len(wait_until_asleep(list_thread_ids() - initial_ids)))

    assert (
        processes.run_in_subprocess(main, PULLBACK_NUM_THREADS="6", OPENBLAS_NUM_THREADS="1") == "5"
    )


@linux_only
def test_thread_count_follows_cpu_affinity():
    def main():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(pullback.get_num_threads())

    assert processes.run_in_subprocess(main, PULLBACK_NUM_THREADS=None, OMP_NUM_THREADS=None) == "1"


@pytest.mark.parametrize(
    ("pullback_threads", "openmp_threads", "count"),
    [("3", "5", 3), ("", "5", 5), ("", "4,2", 4), ("", "9999", 256), ("", "0", 1), ("", "all", 1)],
)
def test_thread_count_prefers_environment_over_quota(
    monkeypatch, pullback_threads, openmp_threads, count
):
    monkeypatch.setenv("PULLBACK_NUM_THREADS", pullback_threads)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp_threads)
    monkeypatch.setattr(operating_system, "read_cpu_quotas", lambda: [1])
    assert thread_count.compute_default_count() == count


def test_set_num_threads_validates_count(threads, monkeypatch):
    threads(np.int64(5))
    for invalid_count in 0, -1, 257, 2.0, "2", None:
        with pytest.raises(ValueError, match="number of threads must be an integer from 1 to 256"):
            threads(invalid_count)
    assert pullback.get_num_threads() == 5
    monkeypatch.setenv("PULLBACK_NUM_THREADS", "many")
    with pytest.raises(ValueError, match=r"PULLBACK_NUM_THREADS must be .* not 'many'"):
        thread_count.compute_default_count()
