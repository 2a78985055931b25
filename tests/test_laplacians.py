"""Laplacians that `jit` carries forward, compared with the trace of an eager Hessian."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_guards import rewrite_graph
from test_sparse_jacobians import generate_smooth_programs, shift_cotangent

import pullback as pb
import pullback.numpy as jnp
from pullback import export, lax, nn
from pullback.compiler import tuning
from pullback.compiler.rewrites.guards import Guard
from pullback.core import settings
from pullback.primitives.contraction import Contract
from pullback.primitives.reductions import Reduce
from pullback.sparsity import tuning as sparsity_tuning

RNG = np.random.default_rng(0)
WEIGHTS = [jnp.asarray(RNG.normal(size=s) / 4, "float32") for s in [(12, 32), (32, 32), (32, 32)]]
POINTS = jnp.asarray(RNG.normal(size=(5, 12)), "float32")


@pytest.fixture(autouse=True)
def sum_early_in_small_programs(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_EARLY_SUM_MACS", 1)


def apply_network(x, weights=WEIGHTS, activation=jnp.tanh):
    for weight in weights:
        x = activation(x @ weight)
    return x.sum()


def compute_trace(f, x):
    return jnp.trace(pb.hessian(f)(x), axis1=-2, axis2=-1)


def differentiate_twice(f, x, v):
    return pb.jvp(lambda y: pb.jvp(f, (y,), (v,))[1], (x,), (v,))[1]


def map_over_points(laplacian):
    return lambda f, xs: pb.vmap(functools.partial(laplacian, f))(xs)


def count_macs(f, *args):
    """Return the multiply-adds of the compiled `f`, without those of the guards' fallbacks."""
    nodes = rewrite_graph(f, *args).nodes
    for node in (nodes := list(nodes)):
        if not isinstance(node.primitive, Guard):
            nodes += [x for graph in node.primitive.subgraphs() for x in graph.nodes]
    return sum(node.primitive.mac_count for node in nodes if isinstance(node.primitive, Contract))


SPELLINGS = {
    "trace": map_over_points(compute_trace),
    "diag": map_over_points(lambda f, x: jnp.diag(pb.jacfwd(pb.grad(f))(x)).sum()),
    "einsum": map_over_points(lambda f, x: jnp.einsum("ii", pb.jacrev(pb.jacrev(f))(x))),
    "outside vmap": lambda f, xs: jnp.trace(pb.vmap(pb.hessian(f))(xs), axis1=1, axis2=2),
    "reshaped": map_over_points(
        lambda f, x: pb.hessian(lambda y: f(y.ravel()))(x.reshape(4, 3)).reshape(12, 12).trace()
    ),
    "jvps of a call": map_over_points(
        lambda f, x: pb.vmap(lambda v: differentiate_twice(pb.jit(f), x, v))(jnp.eye(12)).sum()
    ),
    "mapped jvps": map_over_points(
        lambda f, x: pb.vmap(lambda v: differentiate_twice(f, x, v))(jnp.eye(12)).sum()
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_propagates_one_jacobian(name):
    laplacian = functools.partial(SPELLINGS[name], apply_network)
    jacobian_macs = POINTS.size * sum(w.size for w in WEIGHTS)
    assert count_macs(laplacian, POINTS) < 1.4 * jacobian_macs
    assert_allclose(
        pb.jit(laplacian)(POINTS), SPELLINGS["trace"](apply_network, POINTS), 1e-4, 1e-5
    )


def test_jacobians_are_tiled_over_points():
    weights = [jnp.asarray(RNG.normal(size=(n, 96)) / 10, "float32") for n in (40, 96, 96)]
    xs = jnp.asarray(RNG.normal(size=(250, 40)), "float32")
    laplacian = functools.partial(SPELLINGS["trace"], lambda x: apply_network(x, weights))
    nodes = rewrite_graph(laplacian, xs).nodes
    assert max(y.aval.size for node in nodes for y in node.outputs) <= 250 * 96
    assert_allclose(pb.jit(laplacian)(xs)[-9:], laplacian(xs[-9:]), 1e-4, 1e-4)


def compute_wave_function(x):
    r = x.reshape(4, 3)
    distances = jnp.linalg.norm(r[:, None] - r + jnp.eye(4)[..., None], axis=-1)
    features = jnp.concatenate([r, distances.mean(1, keepdims=True)], 1) @ WEIGHTS[0][:4, :4]
    return jnp.linalg.slogdet(nn.softmax(features) + jnp.eye(4))[1] - distances.sum()


@pb.custom_jvp
def round_straight_through(x):
    return jnp.round(x)


round_straight_through.defjvp(lambda xs, dxs: (jnp.round(xs[0]), dxs[0]))

FUNCTIONS = {
    "wave function": compute_wave_function,
    "vector": lambda x: nn.gelu(pb.jit(nn.softplus)(x @ WEIGHTS[0]) @ WEIGHTS[1])[:3] * x[:3],
    "piecewise linear": functools.partial(apply_network, activation=nn.relu),
    "untaken branch": functools.partial(
        apply_network, activation=lambda x: jnp.where(x > 0, jnp.sqrt(x), x)
    ),
    "custom_jvp": functools.partial(
        apply_network, activation=lambda x: jnp.sin(round_straight_through(x))
    ),
    "index out of bounds": lambda x: apply_network(
        x.at[np.arange(2, 14)].get(mode="promise_in_bounds")
    ),
    "custom_vjp": lambda x: apply_network(shift_cotangent(jnp.sin(x))),
    "scan": lambda x: lax.scan(
        lambda h, _: (jnp.sin(h @ WEIGHTS[1]), None), x @ WEIGHTS[0], length=2
    )[0][0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_laplacian_matches_eager_hessian(name):
    laplacian = functools.partial(compute_trace, FUNCTIONS[name])
    assert_allclose(pb.jit(laplacian)(POINTS[0]), laplacian(POINTS[0]), 1e-4, 1e-5, strict=True)


def test_other_sums_of_hessian_are_unchanged():
    def summarize(x):
        h, aux = pb.hessian(lambda x: (apply_network(x), x[0]), has_aux=True)(x)
        scaled = functools.wraps(gradient := pb.grad(apply_network))(lambda x: 2 * gradient(x))
        others = h.sum(), jnp.trace(h, 1), jnp.trace(h.reshape(6, 24)), jnp.diag(h).max()
        return jnp.stack([*others, jnp.trace(h), jnp.trace(pb.jacfwd(scaled)(x)), aux])

    assert_allclose(pb.jit(summarize)(POINTS[0]), summarize(POINTS[0]), 1e-4, 1e-5)


def test_trace_reuses_hessian_that_is_needed_anyway():
    compute_hessian = pb.hessian(apply_network)
    damped = lambda x: (h := compute_hessian(x)) + jnp.trace(h)
    assert count_macs(damped, POINTS[0]) == count_macs(compute_hessian, POINTS[0])


def test_laplacian_is_differentiable_in_weights_and_points():
    def compute_loss(weights, xs):
        f = functools.partial(apply_network, weights=weights)
        return jnp.mean((SPELLINGS["outside vmap"](f, xs) - 1) ** 2)

    gradient = pb.grad(compute_loss, (0, 1))
    actual, expected = pb.jit(gradient)(WEIGHTS, POINTS), gradient(WEIGHTS, POINTS)
    pb.tree.map(functools.partial(assert_allclose, rtol=1e-3, atol=1e-4), actual, expected)


@pytest.mark.parametrize("shape", ["5, 12", "batch, 12"])
def test_structured_derivatives_are_exported(shape, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_EARLY_SUM_MACS", 100_000)  # Reached at a batch size of 4.
    monkeypatch.setattr(sparsity_tuning, "MIN_DENSE_PASSES", 48)
    monkeypatch.setattr(sparsity_tuning, "MIN_DENSE_ELEMENTS", 1)
    f = lambda xs: SPELLINGS["trace"](apply_network, xs) + pb.jacfwd(jnp.sin)(xs).sum((1, 2, 3))
    spec = pb.ShapeDtypeStruct(export.symbolic_shape(shape), "float32")
    loaded = export.deserialize(export.export(pb.jit(f))(spec).serialize())
    assert_allclose(loaded.call(POINTS), f(POINTS), 1e-4)


def test_guard_recovers_from_overflow_and_underflow():
    def compute_laplacian(inner_scale, outer_scale):
        f = lambda x: outer_scale * jnp.cos(inner_scale * (x @ WEIGHTS[0])).sum()
        return compute_trace(f, jnp.zeros(12))

    inner, outer = np.float32([[1e25, 1e-25, 1, np.inf], [1e-30, 1e30, 1, 1]])
    expected = -(np.float64(inner) ** 2) * outer * np.sum(np.float64(WEIGHTS[0]) ** 2)
    actual = pb.jit(pb.vmap(compute_laplacian))(inner, outer)
    assert_allclose(actual[:3], expected[:3], 1e-5)
    assert not np.isfinite(actual[3])
    assert_allclose(pb.jit(pb.grad(compute_laplacian))(1e25, 1e-30), 2e-25 * expected[0], 1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1, 1e12, 1e25])
def test_jacobian_whose_square_is_out_of_range(scale):
    def compute_laplacian(weight):
        f = lambda x: nn.gelu(jnp.sin(x @ weight / scale) @ WEIGHTS[1]).sum()
        return compute_trace(f, POINTS[0])

    f, weight = pb.value_and_grad(compute_laplacian), scale * WEIGHTS[0]
    (actual, gradient), (expected, expected_gradient) = pb.jit(f)(weight), f(weight)
    assert_allclose(actual, expected, 1e-4)
    assert_allclose(gradient * scale, expected_gradient * scale, 1e-3, 1e-4)


def test_activation_terms_share_one_sum_of_squares():
    laplacian = functools.partial(compute_trace, lambda x: apply_network(x, activation=nn.gelu))
    nodes = rewrite_graph(laplacian, POINTS[0]).nodes
    sums = [x for x in nodes if isinstance(x.primitive, Reduce) and x.in_types[0].shape == (12, 32)]
    assert len(sums) == len(WEIGHTS)


def test_guard_recovers_from_overflow_of_early_sum():
    def f(x):
        h = 1e19 * x
        return (h * h + h * jnp.sin(x)) @ jnp.full(12, 1e-30)

    laplacian = lambda x: pb.vmap(lambda v: differentiate_twice(f, x, v))(jnp.ones((12, 12))).sum()
    assert any(isinstance(n.primitive, Guard) for n in rewrite_graph(laplacian, POINTS[0]).nodes)
    assert_allclose(pb.jit(laplacian)(POINTS[0]), 12 * 12 * 2e8, 1e-5)


def test_random_programs_match_eager_hessian():
    with pb.enable_x64(), settings.override(check_bounds=False):
        for description, program, xs in generate_smooth_programs(2):
            matrices = [RNG.normal(size=(*x.shape, 4)) for x in xs]

            def f(x, program=program, matrices=matrices):
                return sum((jnp.sin(y).sum() for y in program([a @ x for a in matrices])), x[0])

            laplacian, x = functools.partial(compute_trace, f), jnp.asarray(RNG.normal(size=4) / 2)
            assert_allclose(pb.jit(laplacian)(x), laplacian(x), 1e-7, 1e-7, err_msg=description)
