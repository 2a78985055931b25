"""The passes from a traced graph to stages do each piece of work once."""

import gc
import sys

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as pnp
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.backend import BACKEND
from pullback.backends.cpu.tiling.regions import UseDefInfo
from pullback.compiler import tuning
from pullback.compiler.stages import cloning
from pullback.control import loop_body
from pullback.control.while_loop import While
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives import transcendental
from pullback.scipy import special


def trace_function(function, *shapes):
    types = [ArrayType(shape, np.dtype(np.float32)) for shape in shapes]
    return trace_closed(lambda *xs: pullback.tree.leaves(function(*xs)), types)


def compute_attention_loss(x, weight):
    for _ in range(3):
        hidden = pnp.tanh(x @ weight)
        pullback.debug.print("{}", hidden[0, 0])
        x = x + pullback.nn.softmax(hidden @ x.T) @ x
    return pnp.sum(x * x)


def compute_normalized_loss(x, scale):
    for _ in range(4):
        centered = x - x.mean(-1, keepdims=True)
        x = x + pnp.tanh(centered * scale / centered.std(-1, keepdims=True))
        x = (x - x.mean(0)).reshape(-1, 2, 256).reshape(x.shape)
    return pnp.sum(x * x)


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (compute_attention_loss, [(4096, 64), (64, 64)]),
        (compute_normalized_loss, [(8192, 512), (512,)]),
    ],
)
def test_updated_tiling_analysis_equals_a_fresh_one(monkeypatch, loss, shapes):
    update_graph, edits = UseDefInfo.update_graph, []

    def update_and_compare(actual, graph):
        edits.append(update_graph(actual, graph))
        expected = UseDefInfo(graph)
        assert (actual.producers, actual.users) == (expected.producers, expected.users)
        assert actual.materialized == expected.materialized
        for node in graph.nodes:
            assert set(actual.successors[node]) == set(expected.successors[node])
            if len(node.outputs) == 1:
                is_cheap = expected.policy.is_rematerializable(node)
                assert actual.policy.is_rematerializable(node) == is_cheap
        return edits[-1]

    monkeypatch.setattr(UseDefInfo, "update_graph", update_and_compare)
    graph = trace_function(pullback.grad(loss, (0, 1)), *shapes)
    pipeline.rewrite_graph(graph, BACKEND.get_options())
    assert len(edits) >= 4


def test_tracing_defers_garbage_collections_only_without_other_threads(monkeypatch):
    expected, thresholds = gc.get_threshold(), []

    def record_threshold(x):
        thresholds.append(gc.get_threshold())
        return x

    for thread_count in 1, 2:
        monkeypatch.setattr(sys, "_current_frames", lambda n=thread_count: dict.fromkeys(range(n)))
        pullback.jit(record_threshold)(1.0)
        assert gc.get_threshold() == expected
    assert thresholds == [(tuning.TRACING_GC_THRESHOLD_OBJECTS, *expected[1:]), expected]


@pytest.mark.parametrize(
    ("name", "args"),
    [("betaln", (2.5, 30.0)), ("gammaln", (7.3,)), ("digamma", (0.2,)), ("ndtri", (0.01,))],
)
def test_special_functions_of_constants_fold_without_scipy(monkeypatch, name, args):
    monkeypatch.setattr(transcendental, "_import_scipy_special", None)
    graph = trace_function(lambda: getattr(special, name)(*args))
    assert graph.nodes
    folded = pipeline.rewrite_graph(graph, BACKEND.get_options())
    assert not folded.nodes
    assert_allclose(folded()[0], getattr(scipy.special, name)(*args), rtol=2e-6)


def test_equal_loops_are_merged_and_different_ones_are_not():
    def run_loops(x):
        bodies = [lambda _, y: y * 2, lambda _, y: y * 2, lambda _, y: y * 3]
        return [pullback.lax.fori_loop(0, 5, body, x) for body in bodies]

    graph = pipeline.rewrite_graph(trace_function(run_loops, (3,)), BACKEND.get_options())
    assert sum(isinstance(node.primitive, While) for node in graph.nodes) == 2
    assert_array_equal([y[0] for y in graph(pnp.ones(3))], [32, 32, 243])


def test_repeated_tile_bodies_are_lowered_once(monkeypatch):
    def apply_layers(x, *weights):
        for weight in weights:
            x = pullback.lax.optimization_barrier(pnp.tanh(x @ weight) @ weight.T)
        return x

    rng = np.random.default_rng(0)
    x, *weights = (
        rng.standard_normal(shape, np.float32) / 8 for shape in [(2048, 8), *[(8, 4096)] * 4]
    )
    expected = x.astype(np.float64)
    for weight in weights:
        expected = np.tanh(expected @ weight) @ weight.T
    clone_block, clones = cloning.clone_block, []
    monkeypatch.setattr(cloning, "clone_block", lambda *xs: clones.append(0) or clone_block(*xs))
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "")
    assert_allclose(pullback.jit(apply_layers)(x, *weights), expected, atol=5e-3, rtol=1e-3)
    assert len(clones) == 3


def test_reassociated_sum_over_one_example(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_REASSOCIATED_TERMS", 1)

    monkeypatch.setattr(tuning, "GUARD_FIXED_COST_MACS", 0)
    monkeypatch.setattr(tuning, "GUARD_COST_MACS_PER_ELEMENT", 0)

    def sum_scaled_gradients(weight, x, scale):
        differentiate = pullback.grad(lambda weight, row: pnp.tanh(row @ weight).sum())
        return (pullback.vmap(differentiate, (None, 0))(weight, x) * scale[:, None, None]).sum(0)

    rng = np.random.default_rng(0)
    weight, x, scale = (rng.standard_normal(s, np.float32) for s in [(6, 3), (1, 6), (1,)])
    expected = scale * x.T / np.cosh(x @ weight) ** 2
    assert_allclose(pullback.jit(sum_scaled_gradients)(weight, x, scale), expected, rtol=1e-4)


def test_loop_body_is_transformed_once(monkeypatch):
    def run_shift_register(x):
        def advance(carry, _):
            return [pnp.sin(carry[0] + x), *carry[:-1]], None

        return pullback.lax.scan(advance, [pnp.zeros(())] * 6, length=7)[0][-1]

    calls = []
    for name in "batch_graph", "jvp_graph", "split_graph":
        function = getattr(loop_body, name)
        monkeypatch.setattr(loop_body, name, lambda *xs, f=function: calls.append(f) or f(*xs))
    x = np.float32([0.1, 0.2])
    actual = pullback.vmap(pullback.grad(run_shift_register))(x)
    assert_allclose(actual, np.cos(np.sin(x) + x) * (np.cos(x) + 1), rtol=1e-5)
    assert len(calls) <= 6  # Each of the carry's elements would otherwise take one more of each.


@pytest.mark.parametrize("function", [pnp.sign, pnp.floor, pullback.lax.stop_gradient])
def test_prediction_adds_no_tangent_to_a_constant_carry(function):
    def sum_roots(x):
        advance = lambda carry, _: (function(x) - function(x), pnp.sqrt(carry))
        return pullback.lax.scan(advance, 0.0, length=3)[1].sum() + x

    assert pullback.jvp(sum_roots, (2.0,), (1.0,))[1] == 1  # A zero tangent of sqrt(0) is NaN.
