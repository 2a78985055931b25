"""Repeated eager calls run from the trace cache, which must affect only their speed."""

import gc
import inspect
import os
import sys
import threading
import warnings
import weakref

import numpy as np
import processes
import pytest
from eager_thresholds import force_eager_compilation
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import nn
from pullback.backends.cpu.device import CPU
from pullback.core import settings
from pullback.core.admission_cache import AdmissionCache, clear_admission_caches
from pullback.core.tracing import EagerTrace

# Enough calls to cache traces that contain other cached traces.
REPEAT_COUNT = 3 * AdmissionCache.admission_threshold + 4
rng = np.random.default_rng(0)
X, W = rng.normal(size=(5, 4)).astype("f4"), rng.normal(size=(4, 4)).astype("f4")
LABELS = np.array([0, 3, -1, 2, 1], "i4")

PROGRAMS = {
    "operators": lambda x: (2 - x) * x / (1 + abs(x)) + -(x**3),
    "masks": lambda x: jnp.where(x > 0, jnp.sqrt(x), x * x)[1:, ::-1],
    "scalar residuals": lambda x: x / jnp.sqrt(jnp.sum(x * x)),
    "layers": lambda x: nn.log_softmax(nn.gelu(jnp.tanh(x @ jnp.array(W)).T @ x)) * x.mean(0),
    "gathers": lambda x: jnp.take_along_axis(x, jnp.array(LABELS)[:, None], -1) * x[jnp.array(2)],
    "updates": lambda x: x.at[jnp.array(LABELS)].add(x * x).at[0, 1:].set(-0.0),
    "shapes": lambda x: jnp.einsum("ij,kj->ki", x, x).reshape(-1).max(keepdims=True) + x.var(),
    "joins": lambda x: jnp.stack([x, jnp.concatenate((x[:2], jnp.sin(x[2:])))], 1) ** 2,
    "keywords": lambda x: (
        jnp.sum(jnp.sqrt(x), 0, where=x > 0) * jnp.clip(x, max=x[0], min=x[1] - 9)
    ),
    "creation": lambda x: (x + jnp.ones(4) * jnp.arange(4)).cumsum(0) * jnp.full_like(x, x[0, 0]),
    "ordering": lambda x: jnp.pad(jnp.tril(jnp.sort(x, 0)), 1)[:, jnp.array(LABELS)],
    "random": lambda x: x * pb.random.normal(pb.random.split(pb.random.key(0))[1], (4,)),
    "norms": lambda x: x * jnp.linalg.norm(x, 2) + pb.lax.mul(x, x) * jnp.linalg.norm(x, 1, 0),
    "halves": lambda x: jnp.exp(x.astype("bfloat16") * 0.3).astype("float32"),
}


def make_gradient(f):
    return pb.grad(lambda x: jnp.sum(jnp.sin(f(x))))


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": make_gradient,
    "jvp": lambda f: lambda x: pb.jvp(f, (x,), (x,))[1],
    "grad of grad": lambda f: make_gradient(make_gradient(f)),
    "vmap of grad": lambda f: lambda x: pb.vmap(make_gradient(f), 1)(jnp.stack([x, x + 1], 1)),
}


@pytest.mark.parametrize("transform", ["plain", "grad"])
@pytest.mark.parametrize("f", [jnp.var, nn.gelu, lambda x: nn.log_softmax(x) * x.mean(0)])
def test_repeated_large_calls_are_bitwise_identical(f, transform):
    x, f = jnp.array(rng.normal(size=(1000, 70)), "float32"), TRANSFORMS[transform](f)
    first, *later = (np.asarray(f(x)) for _ in range(REPEAT_COUNT))
    assert {y.tobytes() for y in later} == {first.tobytes()}
    assert_allclose(first, pb.jit(f)(x), 1e-4, 1e-6)


def test_repeated_large_samples_are_bitwise_identical():
    draw = lambda key: pb.random.truncated_normal(key, -1, 2, (300, 250))
    expected = np.asarray(pb.jit(draw)(key := pb.random.key(3))).tobytes()
    assert {np.asarray(draw(key)).tobytes() for _ in range(REPEAT_COUNT)} == {expected}


def test_large_array_function_compiles_once_for_all_scalar_arguments(monkeypatch):
    compile, compiled_ops, x = CPU.compile_primitive, [], np.linspace(0, 9, 80_001, dtype="f4")
    monkeypatch.setattr(
        CPU, "compile_primitive", lambda op, ts: compiled_ops.append(op.name) or compile(op, ts)
    )
    for low in 1.5, 2.5, 3.5:
        assert_array_equal(jnp.clip(jnp.array(x), low, 7.25), x.clip(low, 7.25))
    assert compiled_ops == ["clip"]


@pytest.fixture(autouse=True)
def clear_trace_caches():
    clear_admission_caches()


def call_uncached(f, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AdmissionCache, "admission_threshold", np.inf)
        clear_admission_caches()
        return f(*args)


def get_type_and_bytes(x):
    return x.aval, np.asarray(x).tobytes()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_do_not_depend_on_earlier_calls(program, transform):
    f = TRANSFORMS[transform](PROGRAMS[program])
    inputs = [jnp.array(X * scale) for scale in (1, -0.5, 2)]
    expected = [get_type_and_bytes(call_uncached(f, x)) for x in inputs]
    for i in range(REPEAT_COUNT):
        assert get_type_and_bytes(f(inputs[i % 3])) == expected[i % 3]


@pytest.mark.parametrize("program", PROGRAMS)
def test_graphs_do_not_depend_on_earlier_calls(program):
    trace = lambda: str(pb.make_jaxpr(make_gradient(PROGRAMS[program]))(X))
    expected = call_uncached(trace)
    assert {trace() for _ in range(REPEAT_COUNT)} == {expected}


def test_repeated_gradient_skips_per_primitive_dispatch(monkeypatch):
    x, w = jnp.array(X), jnp.array(W)
    f = pb.grad(lambda x: nn.log_softmax(jnp.tanh(x @ w + 1))[1:].mean())
    expected, *_ = [f(x) for _ in range(REPEAT_COUNT)]
    monkeypatch.delattr(EagerTrace, "process")
    assert_array_equal(f(x), expected)


def test_constant_result_is_new_array_on_each_call():
    x = jnp.arange(5.0)
    tolerances = [jnp.polyfit(x, x, 1, full=True)[-1] for _ in range(20)]
    assert len(set(map(id, tolerances))) == 20 and len(set(map(float, tolerances))) == 1


def test_cache_key_distinguishes_equal_python_constants():
    x = jnp.arange(1, 4, dtype="int8")
    for _ in range(REPEAT_COUNT):
        assert [(x * c).dtype.kind for c in (1, 1.0)] == ["i", "f"]
        assert [np.signbit(x * c).all() for c in (0.0, -0.0)] == [False, True]
        assert [x[c].shape for c in (1, True)] == [(), (1, 3)]
        with pytest.raises(TypeError, match="static integers"):
            x[1:], x[1.0:]


def test_python_control_flow_under_grad_is_not_cached():
    f = pb.grad(lambda x: x * x if x > 0 else -3 * x)
    for value in np.linspace(-2, 2, 2 * REPEAT_COUNT, dtype="f4"):
        assert f(value) == (2 * value if value > 0 else -3)


def test_runtime_check_errors_report_source_line():
    x, valid_indices, invalid_indices = jnp.array(X), jnp.array([0, 1]), jnp.array([0, 9])
    for _ in range(REPEAT_COUNT):
        x[valid_indices], valid_indices**valid_indices, pb.make_jaxpr(lambda i: x[i])(valid_indices)
    for f, error_type in (lambda i: x[i], IndexError), (lambda i: i**-i, ValueError):
        for g in f, pb.jit(f):
            with pytest.raises(error_type, match=f"py:{f.__code__.co_firstlineno},"):
                g(invalid_indices)


def test_cached_nodes_have_call_site_source_line():
    def f(x):
        for _ in range(REPEAT_COUNT):
            x = jnp.tanh(x)
        return jnp.tanh(x)

    graph, _ = pb.core.staging.trace_graph(lambda x: [f(x)], [jnp.array(X).aval])
    assert graph.nodes[-1].source.line == graph.nodes[0].source.line + 1


def test_leaked_tracer_is_detected_with_cached_trace():
    leaked_tracers = []
    for _ in range(REPEAT_COUNT):
        pb.grad(lambda x: leaked_tracers.append(x) or x * 2)(1.0)
    with pytest.raises(pb.errors.UnexpectedTracerError):
        leaked_tracers[0] * 2


def test_cached_calls_warn_at_call_site():
    x = jnp.array(X)
    with settings.override(numpy_rank_promotion="warn"), warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        for _ in range(REPEAT_COUNT):
            x + x[0], jnp.array(LABELS).at[0].set(0.5), (x * 1j).astype(float)
            line = inspect.currentframe().f_lineno - 1
    assert [(warning.filename, warning.lineno) for warning in w] == [
        (__file__, line)
    ] * 3 * REPEAT_COUNT


def test_trace_cache_does_not_retain_arrays():
    for _ in range(REPEAT_COUNT):
        x = jnp.array(X)
        make_gradient(PROGRAMS["layers"])(x)
        reference = weakref.ref(x)
        del x
        assert reference() is None or (gc.collect() and reference() is None)


def test_admission_cache_respects_capacity():
    cache = AdmissionCache(capacity=4)
    for key in range(100):
        assert [cache.get_or_build(key, str, key) for _ in range(REPEAT_COUNT)][-1] == str(key)
        cache.get_or_build(-key, str)
    assert len(cache.entries) <= 4 and len(cache._miss_counts) <= 4


@pytest.mark.parametrize(
    "subscripts",
    ["ij,jk->ik", "ji,kj->ki", "bij,bjk->ibk", "ijb,kbj->bki", "ij,j->i", "j,j->", "i,k->ik",
     "aij,jkb->abki", "ijb,bjk->ik", "bi,bi->b", "iu,uk->ik", "uj,jk->uk", "iz,zk->ik"],
)  # fmt: skip
def test_small_products_match_numpy(subscripts):
    sizes = {"i": 3, "j": 4, "k": 5, "a": 2, "b": 6, "u": 1, "z": 0}
    operand_labels = subscripts.split("->")[0].split(",")
    a, b = (
        rng.integers(-9, 9, [sizes[c] for c in labels]).astype("f4") for labels in operand_labels
    )
    assert_array_equal(jnp.einsum(subscripts, a, b), np.einsum(subscripts, a, b), strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.skipif(os.process_cpu_count() < 2, reason="BLAS has no worker threads on one core.")
def test_small_products_do_not_wake_blas_threads():
    def main():
        from thread_states import list_thread_ids, wait_until_asleep

        blas_ids = list_thread_ids() - {threading.get_native_id()}
        initial_counts = wait_until_asleep(blas_ids)
        shapes = [(64, 32, 64), (2, 32768, 2), (256, 2, 256), (1, 8192, 1), (90, 90, 1)]
        for m, k, n in [*shapes, (1, 2, 4096)] * 20:
            for dtype in "f4", "f8":
                a, b = jnp.ones((m, k), dtype), jnp.ones((k, n), dtype)
                assert (np.asarray(a @ b) == k).all()
                if m == n:
                    jnp.inner(a, a)  # NumPy calls another routine for this.
        assert wait_until_asleep(blas_ids) == initial_counts
        np.ones((500, 500)) @ np.ones((500, 500))  # A product that wakes them is detected.
        assert wait_until_asleep(blas_ids) != initial_counts

    processes.run_in_subprocess(main, OPENBLAS_NUM_THREADS="2")


def test_tiered_compilation_compiles_only_bit_exact_ops(monkeypatch):
    compile, compiled_ops, x = CPU.compile_primitive, [], jnp.array(X)
    monkeypatch.setattr(
        CPU, "compile_primitive", lambda op, ts: compiled_ops.append(op) or compile(op, ts)
    )
    with force_eager_compilation():
        results = [get_type_and_bytes(jnp.sinc(x)) for _ in range(5)]
    compiled = {node.primitive.name for op in compiled_ops for node in op.graph.nodes}
    assert len(set(results)) == 1 and "div" in compiled and "sin" not in compiled


def test_tiered_compilation_includes_lapack_calls(monkeypatch):
    compile, compiled_ops, a = CPU.compile_primitive, [], jnp.array(rng.normal(size=(5, 5)))
    monkeypatch.setattr(
        CPU, "compile_primitive", lambda op, ts: compiled_ops.append(op) or compile(op, ts)
    )
    with force_eager_compilation():
        results = [get_type_and_bytes(pb.scipy.linalg.cho_solve((a, True), a[0])) for _ in range(5)]
    assert len(set(results)) == 1
    assert 2 in [
        [node.primitive.name for node in op.graph.nodes].count("dtrsv") for op in compiled_ops
    ]


@pytest.mark.parametrize("f", [pb.lax.stop_gradient, pb.lax.stage])
def test_identity_ops_do_not_copy(f):
    x = jnp.ones(100_000)
    assert np.shares_memory(np.asarray(f(x)), np.asarray(x))
