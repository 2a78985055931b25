"""Concurrent use of every process-wide cache and pool. CI also runs this without the GIL."""

import os
import signal
import sys
import sysconfig
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, lax, layers, vmap
from pullback.compiler import cache
from pullback.core import allocator, nan_payloads, settings

THREAD_COUNT = 4
REPEAT_SCALE = int(os.environ.get("EXAMPLES", "30")) / 30

# An exception in a weakref callback is otherwise only a warning.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def run_concurrently(function, repeat_count):
    """Return every `function(thread_index, step)`, from threads that start together."""
    barrier, interval = threading.Barrier(THREAD_COUNT), sys.getswitchinterval()

    def run_steps(thread_index):
        barrier.wait()
        return [function(thread_index, step) for step in range(int(repeat_count * REPEAT_SCALE))]

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            return [x for results in pool.map(run_steps, range(THREAD_COUNT)) for x in results]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="It has a GIL.")
def test_no_dependency_enables_gil():
    jit(jnp.linalg.eigvalsh)(np.eye(20))
    assert not sys._is_gil_enabled()


def test_allocator_gives_each_block_to_one_array(monkeypatch):
    monkeypatch.setattr(allocator, "_MAX_IDLE_BYTES", 4 << 20)  # Most releases evict a block.

    def allocate_and_release(thread_index, step):
        allocator.reserve(owner := threading.Event(), step)
        sizes = [(128 + 64 * ((step + n) % 11)) << 10 for n in range(4)]
        arrays = [allocator.empty((size,), np.dtype(np.int8)) for size in sizes]
        for x in arrays:
            x[:4096] = thread_index
        if step % 97 == 0:
            allocator.release_idle_memory()
        del owner
        assert all((x[:4096] == thread_index).all() for x in arrays)

    run_concurrently(allocate_and_release, 1000)


def test_shared_function_while_caches_are_cleared_and_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1 << 17)
    monkeypatch.setattr(cache, "_MIN_ENTRIES", 1)
    scale = jit(lambda x, factor: {"scaled": x["value"] * factor}, static_argnums=1)

    def call(thread_index, step):
        x = np.arange(50_000, dtype=np.float32) + thread_index
        assert_array_equal(scale({"value": x}, step % 3)["scaled"], x * (step % 3))
        assert_array_equal(jnp.asarray(x[:5])[::-1] + 1, x[4::-1] + 1)
        if step % 8 == thread_index:
            pullback.clear_caches()

    run_concurrently(call, 20)


def test_eager_transforms_share_cached_graphs():
    weights = jnp.linspace(0.0, 1.0, 6)

    def compute_loss(x):
        return lax.scan(lambda total, y: (total + y * y, None), 0.0, x * weights)[0]

    def call(thread_index, step):
        x = np.full((2, 6), thread_index + step / 8, np.float32)
        expected = 2 * x * np.asarray(weights) ** 2
        assert_allclose(vmap(grad(compute_loss))(x), expected, rtol=1e-5)
        assert_allclose(grad(lambda v: jnp.sum((v * weights) ** 2))(x), expected, rtol=1e-5)
        assert_allclose(jnp.where(x > 1, x, 0).mean(1), np.where(x > 1, x, 0).mean(1), rtol=1e-5)

    run_concurrently(call, 40)


@pytest.mark.parametrize("is_donated", [True, False])
def test_array_that_another_thread_deletes_is_read_or_reported_deleted(is_donated):
    def main():
        from test_thread_safety import run_concurrently

        is_donated = os.environ["IS_DONATED"] == "True"
        reverse = jit(lambda *xs: [x[::-1] for x in xs], donate_argnums=range(32 * is_donated))
        total = jit(lambda *xs: sum(xs).sum())
        create = jit(lambda x: [x + n for n in range(32)])
        zeros = jnp.zeros(2)
        shared = [reverse(*create(zeros))]
        total(*shared[0])

        def delete_or_read(thread_index, step):
            arrays = shared[0]
            try:
                if thread_index:
                    assert total(*arrays) == 32 * 31
                    return
                shared[0] = create(zeros)
                reverse(*arrays) if is_donated else arrays[-1].delete()
            except RuntimeError as error:
                assert "has been deleted" in str(error)

        run_concurrently(delete_or_read, 2000)

    processes.run_in_subprocess(main, IS_DONATED=str(is_donated))  # A failure is a crash.


def test_fork_while_threads_share_an_argument():
    def main():
        xs, stop_event = (jnp.ones(2),) * 32, threading.Event()
        total = jit(lambda *xs: sum(xs))
        total(*xs)

        def call_until_stopped():
            while not stop_event.is_set():
                total(*xs)

        for _ in range(3):
            threading.Thread(target=call_until_stopped).start()
        try:
            for _ in range(30):
                if not (child := os.fork()):
                    signal.alarm(30)
                    total(*xs)
                    os._exit(0)
                assert (status := os.waitpid(child, 0)[1]) == 0, status
        finally:
            stop_event.set()

    processes.run_in_subprocess(main)


def test_global_keys_and_layer_names_are_unique():
    class Probe(layers.module.Module):
        pass

    keys = run_concurrently(lambda *_: layers.layer.generate_global_key(), 50)
    assert len({tuple(pullback.random.key_data(key).tolist()) for key in keys}) == len(keys)
    names = run_concurrently(lambda *_: Probe().name, 3000)
    assert len(set(names)) == len(names)


def test_nan_origins_have_distinct_ids(monkeypatch):
    monkeypatch.setattr(nan_payloads, "_origin_ids", {})
    monkeypatch.setattr(nan_payloads, "_origins", {})
    origin = nan_payloads.Origin(None, "log", "")
    origin_ids = run_concurrently(lambda *key: nan_payloads.register_origin(key, origin), 10_000)
    assert len(set(origin_ids)) == len(origin_ids)


def test_concurrent_updates_of_distinct_settings_all_apply(monkeypatch):
    monkeypatch.setattr(type(settings.active), "settings", settings.active.settings)
    names = ["check_bounds", "debug_infs", "disable_jit", "sort_dicts"]

    def toggle(thread_index, step):
        settings.update(**{names[thread_index]: step % 2 == 0})
        assert getattr(settings.active.settings, names[thread_index]) == (step % 2 == 0)

    run_concurrently(toggle, 2000)


def test_concurrent_pytree_registration_keeps_warning_filters():
    def register_class(*_):
        cls = type("Node", (), {})
        pullback.tree_util.register_pytree_node(cls, lambda _: ((), None), lambda *_: cls())

    expected = list(warnings.filters)
    run_concurrently(register_class, 50)
    assert warnings.filters == expected


def test_concurrent_first_use_of_lazy_modules():
    def main():
        from concurrent.futures import ThreadPoolExecutor

        x = np.arange(1, 17, dtype=np.float32)
        tasks = [
            lambda: jit(jnp.sum)(x),
            lambda: jit(jnp.linalg.norm)(x) ** 2 / 11,
            lambda: jit(jnp.linalg.solve)(np.eye(16), x).sum(),
            lambda: jnp.fft.fft(x)[0].real,
            lambda: pullback.scipy.special.gammaln(x)[0] + 136,
            lambda: pullback.random.permutation(pullback.random.key(0), x).sum(),
            lambda: pullback.grad(lambda y: pullback.nn.relu(y) @ y / 2)(x).sum(),
            lambda: jit(lambda y: pullback.pure_callback(np.sum, y[0], y))(x),
        ]
        barrier = threading.Barrier(len(tasks))
        with ThreadPoolExecutor(len(tasks), initializer=barrier.wait) as pool:
            print(*pool.map(lambda task: round(float(task())), tasks))

    assert processes.run_in_subprocess(main).split() == ["136"] * 8
