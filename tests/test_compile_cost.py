"""The compiler's work and memory grow slowly with a program, and it leaves other threads alone.

Work is measured in calls, lines and kernels, never in time.
"""

import ctypes
import gc
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import jit, lax, vmap
from pullback.backends.cpu import parallel_compile, pipeline
from pullback.backends.cpu.backend import BACKEND, CpuBackend
from pullback.compiler.rewrites import driver, reassociation
from pullback.loops.builder import Builder
from pullback.loops.host import get_host_target
from pullback.loops.ir import I64, POINTER, Module
from pullback.loops.llvm_compile import compile_object
from pullback.runtime import loader


@pytest.fixture(autouse=True)
def disable_caches(monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "")
    pullback.clear_caches()


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the result of each call of `owner.name`."""
    results, function = [], getattr(owner, name)

    def call_and_record(*args, **kwargs):
        results.append(result := function(*args, **kwargs))
        return result

    monkeypatch.setattr(owner, name, call_and_record)
    return results


@pytest.mark.parametrize("square", [lambda x: x @ x, lambda x: x * x])
def test_repeated_squares_are_parsed_in_linear_work(monkeypatch, square):
    def sum_powers(x):
        return sum((x := square(x)).sum() for _ in range(14))

    permutation = np.random.default_rng(0).permutation(np.eye(32, dtype=np.float32))
    parses = record_calls(monkeypatch, reassociation._Parser, "parse")
    assert jit(sum_powers)(permutation) == sum_powers(permutation)
    assert len(parses) < 14 * 50


def test_nested_scans_are_rewritten_in_polynomial_work(monkeypatch):
    function = lambda x: x + 1
    for _ in range(14):
        function = lambda x, f=function: lax.scan(lambda y, _: (f(y), None), x, length=2)[0]
    traces = record_calls(monkeypatch, driver._RewritingTrace, "build_graph")
    assert_array_equal(jit(function)(jnp.zeros((16, 32))), np.full((16, 32), 2.0**14))
    assert len(traces) < 400


def test_nested_batched_loops_are_rewritten_in_polynomial_work(monkeypatch):
    function = lambda x: x + 1
    for _ in range(9):
        function = lambda x, f=function: lax.while_loop(lambda y: y < 1, f, x)
    x = np.arange(1000, dtype=np.float32) / 256 - 2
    traces = record_calls(monkeypatch, driver._RewritingTrace, "build_graph")
    assert_array_equal(jit(vmap(function))(x), np.where(x < 1, x % 1 + 1, x))
    assert len(traces) < 400


def make_lookup(table):
    return jit(
        lambda x: lax.cond(x > 0, lambda: pullback.pure_callback(table.take, x, x), lambda: x)
    )


def test_executable_cache_does_not_keep_callbacks_alive():
    table = np.arange(10, 20, dtype=np.int32)
    reference = weakref.ref(table)
    assert make_lookup(table)(jnp.int32(3)) == 13
    del table
    gc.collect()
    assert reference() is None


def test_programs_that_differ_only_in_callbacks_share_code(monkeypatch):
    index, builds = jnp.int32(3), record_calls(monkeypatch, CpuBackend, "build_executable")
    lookups = [make_lookup(np.arange(10, dtype=np.int32) * scale) for scale in (1, 2, 3)]
    assert [lookup(index).item() for lookup in lookups * 2] == [3, 6, 9] * 2
    assert len(builds) == 1


def test_callback_may_call_a_program_with_other_callbacks():
    inner = make_lookup(np.arange(10, dtype=np.int32) * 2)

    @jit
    def outer(x):
        y = pullback.pure_callback(inner, x, x)
        return pullback.pure_callback(np.negative, y, y)

    assert outer(jnp.int32(3)) == -6


def test_compiling_keeps_interpreter_settings_while_another_thread_runs(monkeypatch):
    observed, build_stages = [], pipeline.build_stages

    def observe_settings(*args):
        observed.append((gc.isenabled(), sys.getswitchinterval()))
        return build_stages(*args)

    monkeypatch.setattr(pipeline, "build_stages", observe_settings)
    expected, finished = (gc.isenabled(), sys.getswitchinterval()), threading.Event()
    (thread := threading.Thread(target=finished.wait)).start()
    try:
        assert_allclose(jit(jnp.exp)(1.0), np.e, rtol=1e-6)
    finally:
        finished.set()
        thread.join()
    assert observed == [expected]
    jit(jnp.sin)(1.0)
    assert (gc.isenabled(), sys.getswitchinterval()) == expected


def lower_function(function, *args):
    graph = jit(function).trace(*args)._specialization.graph
    return pipeline.lower_graph(graph, BACKEND.get_options()).module


def test_loop_with_many_carries_copies_them_in_memory():
    def rotate(xs):
        return lax.scan(lambda c, _: ([*c[1:], c[0] + 1], None), xs, length=5)[0]

    xs = np.arange(800, dtype=np.float32).reshape(200, 4)
    assert_array_equal(jit(rotate)(list(xs)), np.concatenate([xs[5:], xs[:5] + 1]))
    assert repr(lower_function(rotate, list(xs))).count("\n") < 200 * 20


def list_cold_flags(function, *args):
    functions = lower_function(function, *args).functions
    return sorted(x.is_cold for name, x in functions.items() if name.startswith("loopkernel"))


def test_only_a_negligible_kernel_is_cold():
    function = lambda x, y: (jnp.exp(x), jnp.tanh(y))
    large, small = np.ones(1 << 18, np.float32), np.ones(100, np.float32)
    assert list_cold_flags(function, large, small) == [False, True]
    assert list_cold_flags(function, large, large[::2]) == [False, False]


def test_kernel_is_not_cold_beside_a_branch_that_may_not_run():
    def function(x, y):
        return lax.cond(y[0] > 0, lambda: jnp.exp(x).sum(), lambda: 0.0), jnp.tanh(y)

    module = lower_function(function, np.ones(1 << 20, np.float32), np.ones(4096))
    with_tanh = [x for x in module.functions.values() if "f64x" in repr(x) and "div" in repr(x)]
    assert [x.is_cold for x in with_tanh] == [False]


def test_kernel_is_not_cold_beside_a_copy_that_is_elided():
    def function(x):
        return lax.scan(lambda y, _: (jnp.tanh(y),) * 2, x, length=5000)[1]

    assert list_cold_flags(function, np.ones(16, np.float32)) == [False]


def test_cold_kernel_has_the_same_bits():
    x = np.random.default_rng(0).standard_normal((2, 100), np.float32)
    function = lambda x: (jnp.tanh(x) * jnp.exp(x) + jnp.sin(x)).sum(1)
    actual, _ = jit(lambda x, y: (function(x), jnp.exp(y)))(x, np.ones(1 << 20, np.float32))
    assert_array_equal(actual, jit(function)(x))


@pytest.mark.parametrize(
    ("body", "message"),
    [("ret i64 %missing", "undefined value"), ("%x = add i64 %x, 1\nret i64 %x", "own value")],
)
def test_invalid_llvm_text_raises(body, message):
    with pytest.raises(RuntimeError, match=message):
        compile_object(f"define i64 @f() {{\n{body}\n}}", get_host_target())


def test_cold_vector_kernel_with_a_word_blend_compiles():
    counts, matrix = np.arange(4, dtype=np.uint32) << 30, np.ones((300, 300), np.float32)
    converted, _ = jit(lambda counts, x: (counts.astype(np.float32), x @ x))(counts, matrix)
    assert converted.tolist() == counts.tolist()


def test_unoptimized_kernels_have_the_same_bits(monkeypatch):
    x = np.random.default_rng(0).standard_normal((20, 36), np.float32)

    def function(x):
        counts = (x * 1e9).astype(np.uint32).astype(np.float32)
        return jnp.tanh(x).sum(0), jnp.exp(x.T) + 1, counts, jnp.cumsum(x, 1), x.max(1)

    expected = jit(function)(x)
    spy = mock.Mock(wraps=compile_object)
    monkeypatch.setattr(parallel_compile, "compile_object", spy)
    actual, _ = jit(lambda x, y: (function(x), jnp.sin(y)))(x, np.ones(1 << 22, np.float32))
    texts = [call.args[0] for call in spy.call_args_list if not call.kwargs["optimize"]]
    assert any("x float>" in text for text in texts)
    for actual_result, expected_result in zip(actual, expected):
        assert_array_equal(actual_result, expected_result)


@pytest.mark.parametrize(("start", "stop"), [(0, 7), (-3, 4), (5, 6), (4, 4), (6, 2)])
@pytest.mark.parametrize("strides", [(1,), (-1,), (3, -2), (5, 2, 0)])
def test_strength_reduced_loop_visits_each_offset(start, stop, strides):
    b = Builder([POINTER, I64, I64])
    with b.loop(b.parameters[2], b.parameters[1], step=2) as index:
        for stride in strides:
            address = b.offset(b.parameters[0], index * stride * I64.element_bytes)
            b.store(address, b.load(address, I64) + index + 100)
    code = compile_object(Module({"f": b.function}, {"f"}), get_host_target())
    library = loader.load([code], ["f"], {})
    actual, expected = np.zeros((2, 80), np.int64)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    prototype(library["f"])(actual[40:].ctypes.data, start, stop)
    for index in range(start, stop, 2):
        np.add.at(expected, 40 + index * np.array(strides), index + 100)
    assert_array_equal(actual, expected)
