"""Products outside a scan's recurrence are computed once, for all iterations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_streamed_products import make_options

import pullback.numpy as jnp
from pullback import grad, jit, lax, make_jaxpr, tree, vmap
from pullback.backends.cpu import pipeline
from pullback.control.while_loop import While
from pullback.primitives.contraction import Contract

LENGTH, WIDTH = 5, 96


def make_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32) / 8) for shape in shapes]


def count_products_in_loops(f, *args):
    graph = pipeline.rewrite_graph(make_jaxpr(f)(*args).graph, make_options())
    bodies = [x.primitive.body for x in graph.list_all_nodes() if isinstance(x.primitive, While)]
    return sum(isinstance(x.primitive, Contract) for body in bodies for x in body.nodes)


def scan_in_python(step, state, xs, reverse):
    ys = [None] * len(xs)
    for index in range(len(xs))[:: -1 if reverse else 1]:
        state, ys[index] = step(state, xs[index])
    return state, tree.map(lambda *rows: jnp.stack(rows), *ys)


def make_network(scan, reverse=False):
    def apply_network(weights, xs):
        input_weight, state_weight, output_weight = weights

        def step(state, x):
            projected = (2 * x) @ input_weight
            state = jnp.tanh(projected + state @ state_weight)
            logits = state @ output_weight.T
            return state, (logits * x + output_weight[0], state, logits, projected, x)

        return scan(step, jnp.zeros_like(xs[0]), xs, reverse=reverse)

    return apply_network


def assert_trees_close(actual, expected):
    for x, y in zip(tree.leaves(actual), tree.leaves(expected), strict=True):
        assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_only_the_recurrent_product_stays_in_the_loop(batch_shape, reverse):
    *weights, xs = make_arrays(*[(WIDTH, WIDTH)] * 3, (LENGTH, *batch_shape, WIDTH))
    apply_network = make_network(lax.scan, reverse)
    assert count_products_in_loops(apply_network, weights, xs) == 1
    expected = make_network(scan_in_python, reverse)(weights, xs)
    assert_trees_close(jit(apply_network)(weights, xs), expected)


def test_batched_gradient_matches_a_python_loop():
    def make_gradient(scan):
        def compute_loss(weights, xs):
            return sum((y**2).sum() for y in tree.leaves(make_network(scan)(weights, xs)))

        return vmap(grad(compute_loss, (0, 1)), (None, 0))

    *weights, xs = make_arrays(*[(WIDTH, WIDTH)] * 3, (2, LENGTH, WIDTH))
    expected = make_gradient(scan_in_python)(weights, xs)
    assert_trees_close(jit(make_gradient(lax.scan))(weights, xs), expected)


def test_product_that_feeds_a_nested_loop_is_not_sunk():
    def apply_network(scan, weight, xs):
        def step(state, x):
            return state + x, lax.fori_loop(0, 30, lambda _, y: jnp.sin(y), state @ weight)

        return scan(step, xs[0], xs, reverse=False)

    arrays = make_arrays((WIDTH, WIDTH), (LENGTH, WIDTH))
    actual = jit(apply_network, static_argnums=0)(lax.scan, *arrays)
    assert_trees_close(actual, apply_network(scan_in_python, *arrays))


def test_product_whose_stacked_result_is_large_stays_in_the_loop():
    def find_maxima(weight, xs):
        return lax.scan(lambda best, x: (jnp.maximum(best, x @ weight), None), weight[0], xs)[0]

    weight, xs = make_arrays((64, 1024), (16384, 64))
    assert count_products_in_loops(find_maxima, weight, xs) == 1
    assert count_products_in_loops(find_maxima, weight, xs[:64]) == 0
