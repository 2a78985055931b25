"""Reassociated sums of products meet the accuracy contract on ill-conditioned data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import grad, jit, lax, make_jaxpr, vmap
from pullback.backends.cpu import pipeline
from pullback.compiler.options import CompileOptions
from pullback.compiler.rewrites import guards
from pullback.loops.target import NAMED_TARGETS


def draw_normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def rewrite_graph(function, *args):
    return pipeline.rewrite_graph(
        make_jaxpr(function)(*args).graph, CompileOptions(NAMED_TARGETS["avx2"], 2)
    )


def count_guards(function, *args):
    nodes = rewrite_graph(function, *args).list_all_nodes()
    return sum(isinstance(node.primitive, guards.Guard) for node in nodes)


def evaluate_guarded(function, *args):
    assert count_guards(function, *args)
    return jit(function)(*args)


@pytest.mark.parametrize("spelling", [lambda g: jnp.sum(g * g), lambda g: jnp.vdot(g, g)])
@pytest.mark.parametrize("size", [256, 1500, 1511])
@pytest.mark.parametrize("offset", [2, 10000])
def test_squared_norm_of_cancelling_product(spelling, size, offset):
    a, b = np.tile(np.float32([offset + 1, -offset]), (size, 1)), np.ones((2, size), np.float32)
    assert_allclose(evaluate_guarded(lambda a, b: spelling(a @ b), a, b), size**2, 1e-6)


@pytest.mark.parametrize(
    ("left", "right"), [(1e-25, 1e25), (1e25, 1e-25), (1e-18, 1e19), (1e-24, 1e15), (1e-21, 1e8)]
)
def test_squared_norm_of_outer_product_keeps_range(left, right):
    a, b = np.full(300, left, np.float32), np.full(300, right, np.float32)
    actual = evaluate_guarded(lambda a, b: jnp.sum(jnp.outer(a, b) ** 2), a, b)
    assert_allclose(actual, 300**2 * (left * right) ** 2, 1e-5)


def test_squared_norm_whose_gram_matrix_underflows():
    a = np.full((300, 8), (1.4 * 2.0**-149) ** 0.5, np.float32)  # Its square rounds by 29%.
    actual = evaluate_guarded(lambda a, b: jnp.sum((a @ b) ** 2), a, np.ones((8, 300), np.float32))
    assert_allclose(float(actual), 300**2 * 64 * 1.4 * 2.0**-149, 0.01)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_reordered_chain_keeps_range(scale):
    a, b, v = map(abs, draw_normal((1200, 64), (64, 1200), 1200))
    a, b, v = a / np.float32(scale), b * np.float32(scale), v * np.float32(scale)
    expected = a.astype(float) @ b @ v
    assert_allclose(evaluate_guarded(lambda a, b, v: a @ b @ v, a, b, v), expected, 1e-5)


def test_factored_sum_propagates_nan():
    a, b = np.ones((2, 300), np.float32)
    a[0], b[0] = np.inf, 0
    assert np.isnan(evaluate_guarded(lambda a, b: jnp.outer(a, b).sum(), a, b))


def test_fallback_slices_identity_matrix():
    def sum_products(a, b, c):
        return ((jnp.eye(1100) * a) @ (b[:, None] * c)).sum(0)

    a, b, c = (np.full(1100, x, np.float32) for x in (1e25, 1e25, 1e-25))
    a *= np.arange(1100)
    assert_allclose(evaluate_guarded(sum_products, a, b, c), np.sum(a, dtype=float), 1e-5)


@pytest.mark.parametrize("distance", [1.0, 1e-2, 1e-4])
def test_clipped_gradient_norm_equals_threshold(distance):
    weights, head, first, noise = draw_normal((128, 128), 128, (96, 1, 128), (96, 1, 128))
    pairs = np.concatenate([first, first + np.float32(distance) * noise], 1)

    def compute_margin(w, pair):
        scores = jnp.tanh(pair @ w / 11) @ head
        return scores[1] - scores[0]

    def clip_gradient(w, pair):
        gradient = grad(compute_margin)(w, pair)
        return gradient / jnp.maximum(1, jnp.linalg.norm(gradient) / 1e-5)

    clipped = np.asarray(evaluate_guarded(vmap(clip_gradient, (None, 0)), weights, pairs), float)
    assert_allclose(np.linalg.norm(clipped, axis=(1, 2)), 1e-5, 1e-4)


def test_fallback_materializes_one_slice_at_a_time():
    a, b = draw_normal((20000, 4), (4, 20000))
    graph = rewrite_graph(lambda a, b: jnp.linalg.norm(a @ b), a, b)
    assert graph.find_largest_type().size <= 1 << 17


def test_well_conditioned_data_skips_fallback(monkeypatch):
    def return_nan(tree, extents, out, result, minimum, is_square):
        return result * np.nan

    def sum_clipped(x, delta):
        gradients = jnp.einsum("bti,btj->bij", x, delta)
        return (
            gradients / jnp.maximum(1, jnp.sqrt((gradients**2).sum((1, 2), keepdims=True)))
        ).sum(0)

    x, delta = draw_normal((16, 4, 200), (16, 4, 100))
    x, delta = np.maximum(x, 0), delta * np.float32(10.0 ** -np.arange(0, 48, 3))[:, None, None]
    monkeypatch.setattr(guards, "_evaluate_in_slices", return_nan)
    assert_allclose(evaluate_guarded(sum_clipped, x, delta), sum_clipped(x, delta), 1e-4, 1e-6)


def test_optimization_barrier_stops_reassociation():
    a, b, v = draw_normal((300, 64), (64, 300), 300)
    function = lambda a, b, v: lax.optimization_barrier(a @ b) @ v
    assert not count_guards(function, a, b, v)
    assert rewrite_graph(function, a, b, v).find_largest_type().size == 300**2
    assert_array_equal(grad(lambda x: lax.optimization_barrier(3 * x))(1.0), 3)


def test_kernel_gradient_is_finite_where_its_tap_misses_an_infinity():
    x, kernel, cotangent = draw_normal((2, 4, 9, 9), (4, 4, 3, 3), (2, 4, 9, 9))
    x[0, 0, 0, 5] = np.inf  # The last row of taps never reads the first row of the input.
    actual = grad(lambda k: jnp.vdot(lax.conv(x, k, (1, 1), "SAME"), cotangent))(kernel)
    assert np.isfinite(actual[:, :, 2]).all()
