"""Robustness of compiled code: callbacks, large sizes, malformed pytrees, aliasing and leaks."""

import contextlib
import gc
import os
import pickle
import sys
import tracemalloc
import weakref

import numpy as np
import processes
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import jit, lax, pure_callback
from pullback.compiler import cache
from pullback.errors import JaxRuntimeError

# Callbacks


def test_callback_can_compile_and_reenter_caller():
    def callback(x):
        return jit(lambda a: a @ a / 200)(x) if x[0, 0] > 2 else outer(x + 1)

    outer = jit(lambda x: pure_callback(callback, x, x @ jnp.eye(200)) * 2)
    assert_allclose(outer(jnp.ones((200, 200))), np.full((200, 200), 9 * 8), rtol=1e-6)


@pytest.mark.parametrize(
    ("raised_type", "expected_type"),
    [(KeyError, JaxRuntimeError), (KeyboardInterrupt,) * 2, (SystemExit,) * 2],
)
def test_callback_exception_propagates_from_nested_loops(raised_type, expected_type):
    def callback(x):
        if x[0] == 7:
            raise raised_type
        return x + 1

    step = lambda _, x: lax.fori_loop(0, 2, lambda _, y: pure_callback(callback, y, y), x)
    f = jit(lambda x: lax.fori_loop(0, 3, step, x))
    with pytest.raises(expected_type):
        f(jnp.full(100_000, 4))
    assert_array_equal(f(jnp.zeros(100_000, int)), 6)


def test_unbounded_callback_recursion_raises():
    def main():
        f = jit(lambda x: pullback.pure_callback(f, x, x))
        try:
            f(jnp.ones(3))
        except (RecursionError, pullback.errors.JaxRuntimeError):
            print("raised")

    assert processes.run_in_subprocess(main) == "raised"


@pytest.mark.parametrize("size", [3, 100_000])
def test_callback_can_retain_arguments(size):
    retained_args = []
    f = jit(lambda x: pullback.debug.callback(retained_args.append, x * 2))
    for n in range(3):
        f(jnp.full(size, n))
    assert [set(np.asarray(x)) for x in retained_args] == [{0}, {2}, {4}]


# Sizes


@pytest.mark.parametrize("transform", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("make_value", "shape"),
    [
        (lambda: jnp.zeros((2**31, 2**31)), r"2147483648, ?2147483648"),
        (lambda: jnp.ones((2**20, 2**20)), r"1048576, ?1048576"),
        (lambda: jnp.arange(2**40, dtype=jnp.float32), "1099511627776"),
        (lambda: jnp.ones((2**20, 1)) + jnp.ones(2**20), r"1048576, ?1048576"),
        (lambda: jnp.ones((2**20, 2)) @ jnp.ones((2, 2**20)), r"1048576, ?1048576"),
        (lambda: jnp.sort(jnp.ones((2**20, 1)) * jnp.arange(2**20))[0], r"1048576, ?1048576"),
        (lambda: jnp.eye(2**20), r"1048576, ?1048576"),
        (lambda: pullback.random.normal(pullback.random.key(0), (2**20,) * 2), "1099511627776"),
    ],
)
def test_oversized_allocation_error_includes_shape(transform, make_value, shape):
    with pytest.raises((MemoryError, ValueError), match=shape):
        transform(make_value)()


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 7e9, reason="It needs 5 GB."
)
def test_element_count_can_exceed_int32_range():
    rows, columns = 2**16 + 3, 2**15
    size = rows * columns
    make_value = lambda: (jnp.arange(rows)[:, None] + jnp.arange(columns)).astype(jnp.int8)
    x = jit(make_value)()
    last = np.arange(rows - 1, rows - 1 + columns).astype(np.int8)
    assert_array_equal(np.asarray(x)[-1], last)
    read = lambda x, i: (x[i], x.ravel()[-5:], x.T[7, -1], x.ravel().sum(dtype=jnp.int32))
    actual = jit(read)(x, rows - 1)
    for actual_part, expected in zip(actual, [last, last[-5:], last[7], -size // 2]):
        assert_array_equal(actual_part, expected)
    large_indices = np.array([size - 1, 2**31 + 1])
    assert_array_equal(x.ravel()[large_indices], np.asarray(x).ravel()[large_indices])
    assert x.ravel()[size - 2] == last[-2]
    y = jit(lambda x, i: x.at[i, 1].set(99).ravel())(x, rows - 1)
    assert_array_equal(np.asarray(y)[size - columns :][:3], [last[0], 99, last[2]])


def test_hundreds_of_kernels_run_in_order():
    def program(x):
        for _ in range(200):
            x = x[::-1] * 3 + x.max() % 7
        return x

    assert_array_equal(jit(program)(jnp.arange(100)), program(np.arange(100, dtype=np.int32)))


@pytest.mark.parametrize("transform", [lambda f: f, jit], ids=["eager", "jit"])
def test_long_float32_sums_are_accurate(transform, long_values):
    x, expected_sums = long_values
    sums = lambda x: (x.sum(), x.mean(), x @ x, jnp.cumsum(x)[999::1000], x.reshape(-1, 2).sum(0))
    for actual, expected in zip(transform(sums)(x), expected_sums):
        assert_allclose(actual, expected, rtol=2e-6)


@pytest.fixture(scope="module", params=["random", "constant"])
def long_values(request):
    """Constant terms are the worst case: their rounding errors do not cancel."""
    size, random = 50_000_000, np.random.default_rng(0)
    x = random.random(size, np.float32) if request.param == "random" else np.full(size, 0.1, "f")
    prefix_sums = x.reshape(-1, 1000).sum(1, dtype=float).cumsum()
    squares = np.einsum("i,i", x, x, dtype=float)
    halves = [x[start::2].sum(dtype=float) for start in (0, 1)]
    return jnp.asarray(x), (prefix_sums[-1], prefix_sums[-1] / size, squares, prefix_sums, halves)


# Pytrees


def make_cyclic_list():
    (cycle := [1.0]).append(cycle)
    return cycle


def make_cyclic_dict():
    cycle = {}
    cycle["self"] = cycle
    return cycle


def make_nested_list(depth=100_000):
    nested = 1.0
    for _ in range(depth):
        nested = [nested]
    return nested


@pytest.mark.parametrize("make_value", [make_cyclic_list, make_cyclic_dict, make_nested_list])
@pytest.mark.parametrize(
    "operation",
    [
        pullback.tree.leaves,
        pullback.tree.leaves_with_path,
        lambda t: pullback.tree.map(abs, t),
        lambda t: pullback.tree.map(max, [1.0, 2.0, 3.0], t),
        jit(lambda t: t),
        lambda t: jit(lambda: t)(),
        pullback.grad(lambda t: 1.0),
        pullback.vmap(lambda t: t),
        lambda t: lax.scan(lambda c, _: (c, None), t, length=2),
    ],
)
def test_cyclic_or_too_deep_pytree_raises(make_value, operation):
    with pytest.raises(ValueError, match="contains itself, or is nested"):
        operation(make_value())


@pytest.mark.parametrize("make_value", [make_cyclic_list, make_nested_list])
def test_array_from_cyclic_or_too_deep_list_raises(make_value):
    with pytest.raises(ValueError, match=r"contains itself|dimension"):
        jnp.array(make_value())


def test_pytree_of_depth_400_is_supported():
    f = pullback.grad(lambda t: 3 * pullback.tree.leaves(t)[0])
    assert pullback.tree.leaves(jit(f)(make_nested_list(400))) == [3]


# Sharing memory with NumPy

FROM_NUMPY = {
    "array": jnp.array,
    "asarray": jnp.asarray,
    "device_put": pullback.device_put,
    "from_dlpack": jnp.from_dlpack,
    "frombuffer": lambda x: jnp.frombuffer(x.data, x.dtype),
    "memoryview": lambda x: jnp.asarray(x.data),
    "reshape": lambda x: jnp.reshape(x, -1),
    "astype": lambda x: jnp.astype(x, x.dtype, copy=False),
    "jit": jit(lambda x: x),
    "vmap": pullback.vmap(lambda x: x),
    "vjp": lambda x: pullback.vjp(lambda y: y, x)[0],
    "captured": lambda x: jit(lambda: x)(),
    "callback": lambda x: pure_callback(lambda: x, x),
    "compiled callback": lambda x: jit(lambda: pure_callback(lambda: x, x))(),
}
TO_NUMPY = {
    "asarray": np.asarray,
    "array": np.array,
    "device_get": pullback.device_get,
    "from_dlpack": np.from_dlpack,
    "view": lambda x: np.asarray(x)[::2],
    "reshaped": lambda x: np.asarray(x.reshape(2, -1)),
}


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("conversion", FROM_NUMPY)
def test_mutating_numpy_input_does_not_change_array(conversion, size):
    source = np.ones(size, np.float32)
    x = FROM_NUMPY[conversion](source)
    source[:] = 5
    assert_array_equal(x, np.ones(size))


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("conversion", TO_NUMPY)
def test_mutating_numpy_output_does_not_change_array(conversion, size):
    x = jit(lambda: jnp.ones(size))()
    out = TO_NUMPY[conversion](x)
    with contextlib.suppress(ValueError):
        out.flags.writeable = True
    if out.flags.writeable:
        out[...] = 5
    assert_array_equal(x, np.ones(size))


def test_unpickled_array_does_not_alias_pickle_buffer():
    buffers = []
    stream = pickle.dumps(x := jnp.ones(4), protocol=5, buffer_callback=buffers.append)
    copies = list(map(bytearray, buffers))
    y = pickle.loads(stream, buffers=copies)
    for buffer in copies:
        buffer[:] = bytes(len(buffer))
    assert_array_equal(y, x)


def test_buffer_is_not_reused_while_numpy_view_exists():
    fill = jit(lambda n: jnp.full(100_000, n))
    views = [np.asarray(fill(n))[5:] for n in range(4)] + [fill(4).reshape(2, -1)[1]]
    fill(9)
    assert [set(np.asarray(view)) for view in views] == [{n} for n in range(5)]


# Leaks


def raise_value_error(x):
    raise ValueError


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1, x),
        lambda x: (jnp.sin(x[:, None] * jnp.arange(5000.0)).cumsum(0).sum(1), x),
        lambda x: pure_callback(np.sin, x, x),
        lambda x: (x + 1, x, pure_callback(raise_value_error, x, x)),
        lambda x: x[x.astype(int) + 5],
    ],
    ids=["small", "workspace", "callback", "failing callback", "failing check"],
)
def test_compiled_call_leaks_no_references_or_memory(function):
    f, x, other = jit(function), jnp.ones(3), jnp.ones(4)

    def measure_usage(call_count):
        for _ in range(call_count):
            for argument in x, x, other:  # The native entry point rejects a different type.
                try:
                    f(argument)
                except (JaxRuntimeError, IndexError):
                    continue
        # The type cache retains the attribute names that optree creates.
        sys._clear_internal_caches()
        gc.collect()
        counts = [sys.getrefcount(item) for item in (x, x.aval, x.values, NotImplemented, type(x))]
        return counts, tracemalloc.get_traced_memory()[0]

    measure_usage(2)
    gc.freeze()  # Later collections skip the objects of earlier tests.
    tracemalloc.start()
    try:
        counts, sizes = zip(*map(measure_usage, [10, 70, 70, 70]))
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    assert counts[-1] == counts[0]
    # Python's caches grow in bursts. A leak would add an object per call in every interval.
    assert min(np.diff(sizes)) < 70 * 3 * 16


def test_jitted_function_and_captures_are_garbage_collected():
    captured = jnp.ones(5)
    f = jit(lambda x, captured=captured: x * captured)
    f(captured), f(captured)
    references = weakref.ref(f), weakref.ref(captured)
    del f, captured
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_cache_eviction_keeps_recently_used_entries(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 << 20)
    traced_sizes = []
    f = jit(lambda x: traced_sizes.append(x.size) or x * 3)
    retained_function = jit(lambda x: x * 5)
    retained_function(jnp.ones(3))
    for size in range(2, 150):
        assert f(jnp.ones(size))[0] == f(jnp.ones(1))[0] == retained_function(jnp.ones(3))[0] - 2
    f(jnp.ones(2))
    assert (traced_sizes.count(1), traced_sizes.count(2)) == (1, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_is_bounded_across_many_shapes(tmp_path):
    def main():
        import gc

        from pullback.compiler import cache

        cache.MAX_CACHE_BYTES, f = 6 << 20, jit(lambda x: x + 1)

        def measure_rss_bytes(sizes):
            for size in sizes:
                f(np.ones(size, np.float32))
            gc.collect()
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

        boundaries = [1, 30, 130, 400, 800]
        print(*[measure_rss_bytes(range(*span)) for span in zip(boundaries, boundaries[1:])])  # noqa: RUF007

    # Evicting the thousands of disk cache entries of other tests temporarily takes 2 MB.
    output = processes.run_in_subprocess(main, PULLBACK_CACHE_DIR=str(tmp_path))
    initial_bytes, warmup_bytes, saturated_bytes, final_bytes = map(int, output.split())
    assert (warmup_bytes - initial_bytes) / 100 < 100_000
    assert (final_bytes - saturated_bytes) / 400 < 5000
