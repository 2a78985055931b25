"""Loops, branches and checks on a GPU: their results, and how many launches they take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_control_flow import PROGRAMS

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap
from pullback.backends.cuda import pipeline
from pullback.backends.cuda.schedule.ir import PersistentKernel
from pullback.compiler.options import CompileOptions
from pullback.loops import ptx


def make_floats(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


def rollout(state, inputs):
    def step(x, u):
        x = jnp.tanh(jnp.stack([x[1] * u, x[0] - x[2], x.sum() / 3]))
        return x, x[0]

    return lax.scan(step, state, inputs)[1].sum()


def collatz(n):
    def step(state):
        n, count = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def newton(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-3, lambda x: (x + a / x) / 2, a)


def diffuse(u, trip_count):
    return lax.fori_loop(0, trip_count, lambda _, u: (u + jnp.roll(u, 1, (0, 1))) / 2, u)


def power_method(a):
    def step(state):
        v = a @ state[0]
        return v / jnp.linalg.norm(v), state[0]

    start = a[0], jnp.zeros(len(a))
    return lax.while_loop(lambda s: abs(s[0] - s[1]).max() > 1e-4, step, start)[0]


def iterate_centered(x):
    return lax.fori_loop(0, 5, lambda _, x: x * x - x.mean(0), x)


def apply_switch(x):
    return lax.switch(jnp.int32(x.ravel()[0] * 2), [jnp.sin, lambda x: x[::-1], jnp.cumsum], x)


# (function, arguments, thread count of each persistent kernel). 256 is one thread block.
LOOPS = {
    "unbatched": (grad(rollout), (make_floats(3), make_floats(50)), [1, 1]),
    "batched": (vmap(grad(rollout), (0, None)), (make_floats(300, 3), make_floats(50)), [300, 300]),
    "divergent trip counts": (vmap(collatz), (np.arange(1, 500, dtype=np.int32),), [499]),
    "divergent trip counts, gradient": (vmap(grad(newton)), (make_floats(300) * 9,), None),
    "nested vmap": (
        vmap(vmap(collatz)),
        (np.arange(1, 601, dtype=np.int32).reshape(200, 3),),
        None,
    ),
    "dependence across the batch": (iterate_centered, (make_floats(500, 3) / 2,), [256]),
    "one thread block": (power_method, (make_floats(60, 60),), [256]),
    "double buffering, even trip count": (lambda u: diffuse(u, 4), (make_floats(31, 7000),), []),
    "double buffering, odd trip count": (lambda u: diffuse(u, 5), (make_floats(31, 7000),), []),
    "dynamic trip count": (diffuse, (make_floats(31, 7000), np.int32(3)), []),
    "a small branch": (apply_switch, (make_floats(9),), [1]),
    "a large branch": (apply_switch, (make_floats(200_000),), []),
}


@pytest.mark.parametrize("name", LOOPS)
def test_control_flow_results_and_persistent_kernels(device, name):
    f, args, thread_counts = LOOPS[name]
    f, device_args = jit(f), pullback.device_put(args, device)
    expected = f(*args)
    for _ in range(4):  # Later calls launch a CUDA graph.
        assert_allclose(f(*device_args), expected, rtol=1e-4, atol=1e-6)
    stages = pipeline.build_stages(
        pullback.make_jaxpr(f)(*args).graph, CompileOptions(ptx.make_target(90))
    ).block
    assert (
        thread_counts is None
        or [x.thread_count for x in stages if isinstance(x, PersistentKernel)] == thread_counts
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_through_control_flow(device, program):
    f = grad(lambda w, x: program(lax, w, jnp.asarray(x)))
    with pullback.enable_x64():
        for function, args in (
            (f, (1.2, 1.9)),
            (vmap(f, (None, 0)), (1.2, np.linspace(0.1, 1.9, 40))),
        ):
            expected = function(*args)
            assert_allclose(
                jit(function)(*pullback.device_put(args, device)), expected, 1e-11, 1e-13
            )


def test_kernels_differing_only_in_dtype_are_not_merged(device):
    zeros = jit(lambda: [jnp.zeros((), t) for t in ("int8", "int64")])
    with pullback.default_device(device):
        assert zeros() == [0, 0]


@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("transform", [jit, lambda f: f], ids=["jit", "eager"])
def test_an_index_out_of_range_raises(device, transform, size):
    x, index = pullback.device_put((make_floats(7), np.full(size, 6, np.int32)), device)
    f = transform(lambda x, i: x[i] * 2)
    with pytest.raises(IndexError, match=r"(?s)Index 9 is out of bounds.*test_control\.py:\d+"):
        f(x, index.at[size // 2].set(9))
    assert_array_equal(f(x, index), np.full(size, make_floats(7)[6] * 2))


@pytest.mark.parametrize("width", [1, 3000, 300_000])
def test_failed_check_stops_loop_and_later_effects(device, width):
    def search(x, y):
        step = lambda state: (state[0] + 1, state[1] * 0.5)
        i, y = lax.while_loop(lambda state: x[state[0]] > 0, step, (0, y))
        pullback.debug.callback(callback_values.append, i)
        return y

    callback_values = []
    with pytest.raises(IndexError, match="Index 7 is out of bounds"):
        jit(search)(*pullback.device_put((make_floats(7), make_floats(width)), device))
    assert callback_values == []


def test_a_callback_runs_on_the_host(device):
    def f(x):
        return pullback.pure_callback(np.sort, x, x * 2) + 1

    x = make_floats(9)
    assert_array_equal(jit(f)(pullback.device_put(x, device)), np.sort(x * 2) + 1)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int32", "float16", "complex64"])
@pytest.mark.parametrize("update", ["set", "add", "max", "multiply"])
def test_scatter_with_duplicate_indices(device, update, dtype):
    random = np.random.default_rng(0)
    x, rows = (random.choice([-1, 1], (n, 3)).astype(dtype) for n in (5, 900))
    index = random.integers(0, 7, 900, np.int32)
    f = jit(lambda x, i, rows: getattr(x.at[i], update)(rows, mode="drop"))
    if dtype == "complex64" and update in ("max", "multiply"):
        with pytest.raises(NotImplementedError, match="Scatter cannot run on a GPU"):
            f(*pullback.device_put((x, index, rows), device))
    else:
        assert_array_equal(f(*pullback.device_put((x, index, rows), device)), f(x, index, rows))
