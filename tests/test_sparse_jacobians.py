"""Sparse Jacobians and Hessians, and compressed dense ones, compared with eager dense ones."""

import os

import numpy as np
import pytest
import scipy.sparse
from fuzz.operations import OPERATIONS
from fuzz.programs import ProgramWriter, generate_random_program
from numpy.testing import assert_allclose, assert_array_equal
from test_guards import rewrite_graph

import pullback as pb
import pullback.numpy as jnp
from pullback import lax, nn
from pullback.core import settings
from pullback.experimental.sparse import BCOO
from pullback.primitives.indexing import Scatter
from pullback.sparsity import compression, tuning

N = 24
RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.uniform(0.5, 1.5, N), "float32")
EDGES = RNG.integers(0, N, (2, 30))
BANDED = np.float32(np.eye(N, k=-1) - 3 * np.eye(N, k=2))
KERNEL = np.float32(RNG.normal(size=(2, 2, 3)))


def compute_stencil(x, shape=(2, 3, 4)):
    u = x.reshape(shape)
    shifted = [jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1)]
    return (sum(shifted) * u + jnp.exp(u)).ravel()


def compute_fluxes(x):
    flux = jnp.tanh(x[EDGES[0]] - 2 * x[EDGES[1]])
    return jnp.zeros_like(x).at[EDGES[0]].add(flux).at[EDGES[1]].add(-3 * flux)


def compute_by_index(x):
    write = lambda i, y: y.at[i].set(jnp.sin(x[i]) * x[i - 1])
    return lax.fori_loop(1, x.size, write, x)


def compute_delayed(x):
    step = lambda carry, u: ((u, jnp.sin(carry[0])), carry[1] * u)
    return lax.scan(step, (x[0], x[1]), x, reverse=True)[1]


def advance_pairs(x):
    step = lambda u, _: (u + 0.1 * jnp.sin(u[:, ::-1]), u[0])
    final, history = lax.scan(step, x.reshape(-1, 2), length=20)
    return jnp.concatenate([final, history]).ravel()


def iterate_pairs(x):
    step = lambda u: u * (1 + jnp.sin(u[:, ::-1]) / 4)
    return lax.while_loop(lambda u: u[0, 0] < 2, step, x.reshape(-1, 2))


@pb.custom_vjp
def shift_cotangent(x):
    return x


shift_cotangent.defvjp(lambda x: (x, None), lambda _, ct: (jnp.roll(ct, 1),))


@pb.custom_jvp
def shift_tangent(x):
    return x


shift_tangent.defjvps(lambda dx, y, x: jnp.roll(dx, 1))

EXACT_PATTERNS = {
    "periodic stencil": compute_stencil,
    "slices": lambda x: jnp.pad(x[::-2], (1, 2)) * jnp.concatenate([x[:12], jnp.ones(3)]),
    "mesh": compute_fluxes,
    "computed indices": lambda x: x[(jnp.arange(N) * 5 + 1) % N] * x,
    "overwritten": lambda x: (x * x[::-1]).at[jnp.array([0, 3, 99])].set(x[5:8], mode="drop"),
    "constant zeros": lambda x: jnp.sin(BANDED @ x) @ BANDED,
    "constant mask": lambda x: (np.tri(N, k=1) * np.tri(N).T * jnp.outer(x, x)).sum(0),
    "constant where": lambda x: jnp.where(jnp.arange(N) % 2 == 0, x, x[::-1]) ** 2,
    "padded factor": lambda x: jnp.diag(x[1:], 1) @ jnp.sin(x),
    "convolution": lambda x: lax.conv(x.reshape(1, 2, 12), KERNEL, (2,), "SAME"),
    "transposed convolution": lambda x: lax.conv_general_dilated(
        x.reshape(2, 2, 6), KERNEL, (1,), [(2, 1)], (2,), (2,)
    ),
    "differentiated kernel": lambda x: jnp.convolve(x[:20], x[20:]),
    "rows": lambda x: nn.softmax(x.reshape(8, 3) @ KERNEL[0].T),
    "cumulative": lambda x: (
        jnp.cumsum(x.reshape(4, 6) ** 2, 1) + lax.cumsum(x.reshape(4, 6), 0, True)
    ),
    "fft": lambda x: abs(jnp.fft.rfft(x.reshape(-1, 3) ** 2)),
    "solve": lambda x: jnp.linalg.solve(x.reshape(6, 2, 2) + 3 * jnp.eye(2), KERNEL[0, :, :1]),
    "sparse matvec": lambda x: BCOO.from_scipy_sparse(scipy.sparse.coo_array(BANDED)) @ x**2,
    "indexed loop": compute_by_index,
    "trajectory": compute_delayed,
    "autonomous scan": advance_pairs,
    "while": iterate_pairs,
    "map": lambda x: lax.map(lambda row: row * row[::-1], x.reshape(-1, 2)),
    "custom_vjp": lambda x: shift_cotangent(x**2),
    "custom_jvp": lambda x: shift_tangent(x**2),
    "stop_gradient": lambda x: x * lax.stop_gradient(x.sum()),
    "checkpoint": pb.checkpoint(pb.jit(lambda x: jnp.diff(x) ** 3)),
    "dense row": lambda x: jnp.append(x**2, (x**2).sum()),
    "dense row and column": lambda x: jnp.append(x[0] * x, (x**2).sum()),
    "constant": lambda x: jnp.ones(3),
}
"""Functions whose pattern is the set of non-zeros at `X`."""


def get_pattern(mat):
    return np.asarray(BCOO((jnp.ones(mat.nse), mat.indices), shape=mat.shape).todense()) > 0


@pytest.mark.parametrize("name", EXACT_PATTERNS)
def test_sparse_jacobian_stores_exactly_the_nonzeros(name):
    f = EXACT_PATTERNS[name]
    actual, expected = pb.sparse_jacobian(f)(X), np.asarray(pb.jacobian(f)(X))
    assert_allclose(actual.todense(), expected, 1e-4, 1e-5, strict=True)
    assert_array_equal(get_pattern(actual), expected != 0)


HESSIANS = {
    "rosenbrock": lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "arrow": lambda x: jnp.sum(jnp.sin(x[7] * x)),
    "mesh": lambda x: jnp.sum(compute_fluxes(x) ** 2),
    "masked pairs": lambda x: jnp.sum(BANDED * jnp.exp(x[:, None] * x / 2)),
    "indexed loop": lambda x: jnp.sum(compute_by_index(x) ** 2),
    "trajectory": lambda x: jnp.sum(compute_delayed(x) ** 2),
    "asymmetric": lambda x: jnp.sum(x**2 * lax.stop_gradient(jnp.roll(x, 1) + 2 * jnp.roll(x, -1))),
    "custom_vjp": lambda x: jnp.sum(shift_cotangent(x**2) ** 2),
    "vector": lambda x: x[:3] * x[1:4] ** 2,
}


@pytest.mark.parametrize("name", HESSIANS)
def test_sparse_hessian_stores_exactly_the_nonzeros(name):
    f = HESSIANS[name]
    actual, expected = pb.sparse_hessian(f)(X), np.asarray(pb.hessian(f)(X))
    assert_allclose(actual.todense(), expected, 1e-4, 1e-4, strict=True)
    assert_array_equal(get_pattern(actual), expected != 0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.cond(x[0] > 1, lambda: x**2, lambda: jnp.roll(x, 1)),
        lambda x: jnp.where(x > 1, x, x[::-1]),
        lambda x: jnp.sort(x.reshape(8, 3)),
        lambda x: jnp.zeros((8, 3)).at[:, jnp.argmax(x[:3])].set(x[::3]),
        lambda x: nn.relu(x - 1) * x[0],
    ],
)
def test_pattern_is_independent_of_argument_values(f):
    jacobian, points = pb.sparse_jacobian(f), [X, 2 - X, 0 * X]
    assert jacobian(X).nse <= 3 * N
    for x in points:
        assert_array_equal(jacobian(x).indices, jacobian(X).indices)
        assert_allclose(jacobian(x).todense(), pb.jacobian(f)(x), 1e-5)


def test_eager_calls_follow_index_arguments_but_not_float_arguments():
    jacobian = pb.sparse_jacobian(lambda x, indices, scale: scale * x[indices])
    for indices in EDGES:
        actual = jacobian(X, indices, np.zeros(30, "float32"))
        assert_array_equal(actual.indices[:, 1], indices)


def assert_blocks_equal(actual, expected, tolerance=1e-4):
    is_sparse = lambda x: isinstance(x, BCOO)
    dense = pb.tree.map(lambda x: x.todense() if is_sparse(x) else x, actual, is_leaf=is_sparse)
    pb.tree.map(
        lambda a, b: assert_allclose(a, b, tolerance, tolerance, strict=True), dense, expected
    )


def test_pytrees_argnums_and_aux_match_dense_derivatives():
    def f(p, s, y):
        return {"a": p["x"][1:] * s * y[0, 0], "b": (y**2).sum() * s}, {"sum": p["x"].sum()}

    g = lambda p, s, y: (f(p, s, y)[0]["a"] ** 2).sum() + (y[0] * y[1] * p["x"][:3]).sum()
    args = {"x": X}, 2.0, X[:6].reshape(2, 3)
    assert_blocks_equal(
        pb.jit(pb.sparse_jacobian(f, (0, 1, 2), True))(*args),
        pb.jacobian(f, (0, 1, 2), True)(*args),
    )
    assert_blocks_equal(pb.sparse_hessian(g, (0, 1, 2))(*args), pb.hessian(g, (0, 1, 2))(*args))
    assert_blocks_equal(
        pb.sparse_hessian(f, (2, 0), True)(*args), pb.hessian(f, (2, 0), True)(*args)
    )


def test_holomorphic_sparse_jacobian_matches_dense():
    f, z = lambda z: z[1:] ** 2 * z[:-1], X + 1j * X[::-1]
    assert_blocks_equal(
        pb.sparse_jacobian(f, holomorphic=True)(z), pb.jacobian(f, holomorphic=True)(z)
    )


def test_sparse_jacobian_composes_with_vmap_and_grad():
    xs, f = jnp.stack([X, X**2]), compute_fluxes
    assert_blocks_equal(pb.jit(pb.vmap(pb.sparse_jacobian(f)))(xs), pb.vmap(pb.jacobian(f))(xs))
    sparse_loss = lambda w, x: (pb.sparse_jacobian(lambda x: f(w * x))(x).data ** 2).sum()
    dense_loss = lambda w, x: (pb.jacobian(lambda x: f(w * x))(x) ** 2).sum()
    w = X.at[3].set(0)
    assert_blocks_equal(pb.grad(sparse_loss, (0, 1))(w, X), pb.grad(dense_loss, (0, 1))(w, X))


def test_to_scipy_sparse_matches_todense():
    matrix = pb.sparse_jacobian(compute_fluxes)(X)
    padded = BCOO((X[:3], jnp.array([[0, 1], [2, 2], [-1, 0]])), shape=(2, 2))
    assert matrix.to_scipy_sparse().format == "csr"
    for x in matrix, padded, pb.vmap(pb.sparse_jacobian(jnp.sin))(X.reshape(2, 3, 4)):
        assert_array_equal(x.to_scipy_sparse().toarray(), x.todense(), strict=True)


@pytest.mark.parametrize("couple", [lambda x: x / x.sum(), lambda x: jnp.cumsum(x)])
def test_dense_pattern_raises_and_names_line(couple):
    line = couple.__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf"(?s)too dense.*test_sparse_jacobians\.py:{line}"):
        pb.sparse_jacobian(lambda x: jnp.sin(couple(x * 2)) + x)(jnp.ones(200_000))


def test_color_counts_are_near_optimal():
    size = 500
    band = scipy.sparse.csr_array(abs(np.subtract.outer(*[np.arange(size)] * 2)) <= 1)
    arrow = np.eye(size, dtype=bool)
    arrow[9] = True
    count_passes = lambda coloring: (coloring.jvp_count, coloring.vjp_count)
    color = lambda pattern: count_passes(
        compression.color_for_either_mode(scipy.sparse.csr_array(pattern))
    )
    assert color(band) == (3, 0)
    assert color(arrow.T) == (2, 0)
    assert color(arrow[9:10]) == (0, 1)
    assert color(arrow | arrow.T) == (2, 1)
    assert compression.color_symmetric(scipy.sparse.csr_array(arrow | arrow.T)).jvp_count == 2


@pytest.mark.parametrize("density", [0.02, 0.3])  # The denser one needs more than 64 colors.
def test_random_patterns_are_recovered(density):
    a = np.float32(scipy.sparse.random_array((150, 150), density=density, rng=0).toarray())
    x = jnp.ones(150)
    assert_allclose(pb.sparse_jacobian(lambda x: a @ x)(x).todense(), a, 1e-6)
    assert_allclose(pb.sparse_hessian(lambda x: x @ (a @ x))(x).todense(), a + a.T, 1e-6)


@pytest.mark.parametrize("is_argument", [False, True])
def test_indices_out_of_bounds_match_dense_derivatives(is_argument):
    indices = np.int32([2, N + 5, 7])

    def f(x, indices):  # Its one dense row takes a VJP, which would drop the clamped element.
        gathered = pb.jit(lambda x: x.at[indices].get(mode="promise_in_bounds"))(x)
        return (gathered * x[:3] ** 2).sum() + (x**3).sum()

    for sparse, dense in (pb.sparse_jacobian, pb.jacfwd), (pb.sparse_hessian, pb.hessian):
        actual = (pb.jit(sparse(f)) if is_argument else sparse(f))(X, indices)
        assert_allclose(actual.todense(), dense(f)(X, indices), 1e-5)


def generate_smooth_programs(count):
    """Yield random differentiable functions of a list of float inputs, with that list."""
    count = int(os.environ.get("EXAMPLES", count))
    seeds = (seed for seed in range(100 * count) if ProgramWriter(seed, OPERATIONS).smooth)
    for seed in seeds:
        program = generate_random_program(seed, OPERATIONS)
        values = {name: program.values[name] for name in program.inputs}
        names = [name for name, x in values.items() if x.dtype.kind == "f"]
        if not 0 < sum(values[name].size for name in names) <= 300:
            continue

        def f(xs, program=program, values=values, names=names):
            results = program.build_function()(**values | dict(zip(names, xs)))
            return [y.ravel()[:300] for y in results if y.dtype.kind == "f"]

        yield f"seed {seed}\n{program}", f, [values[name] for name in names]
        if not (count := count - 1):
            return


def test_random_programs_match_dense_derivatives():
    with pb.enable_x64(), settings.override(check_bounds=False):
        for description, f, xs in generate_smooth_programs(6):
            loss = lambda xs, f=f: sum((jnp.sin(y).sum() for y in f(xs)), 0.0)
            try:
                assert_blocks_equal(pb.sparse_jacobian(f)(xs), pb.jacfwd(f)(xs), 1e-8)
                assert_blocks_equal(pb.sparse_hessian(loss)(xs), pb.hessian(loss)(xs), 1e-8)
            except Exception as error:
                error.add_note(description)
                raise


# Dense derivatives under `jit`


@pytest.fixture
def compress_small_jacobians(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_DENSE_PASSES", 2)
    monkeypatch.setattr(tuning, "MIN_DENSE_ELEMENTS", 1)
    monkeypatch.setattr(tuning, "MIN_COMPRESSION_RATIO", 1)


def is_compressed(f, *args):
    graph = pb.make_jaxpr(f)(*args).graph
    return any(
        isinstance(n.primitive, Scatter) and graph.outputs[0] in n.outputs for n in graph.nodes
    )


@pytest.mark.usefixtures("compress_small_jacobians")
@pytest.mark.parametrize("name", ["mesh", "computed indices", "rows", "trajectory"])
@pytest.mark.parametrize("transform", [pb.jacfwd, pb.jacrev])
def test_compressed_dense_jacobian_matches_eager(transform, name):
    jacobian = transform(EXACT_PATTERNS[name])
    assert is_compressed(jacobian, X)
    assert_allclose(pb.jit(jacobian)(X), jacobian(X), 1e-4, 1e-6, strict=True)


def test_only_large_sparse_jacobians_are_compressed():
    x, f = jnp.ones(600), lambda x: x * jnp.roll(x, 1)
    assert is_compressed(pb.jacfwd(f), x)
    assert is_compressed(pb.hessian(HESSIANS["rosenbrock"]), x)
    assert not is_compressed(pb.jacfwd(f), X)
    assert not is_compressed(pb.jacfwd(nn.softmax), x)


@pytest.mark.usefixtures("compress_small_jacobians")
def test_compression_keeps_aux_effects_and_finite_entries():
    calls, x = [], X.at[3].set(0).at[9].set(np.inf)
    f = lambda x: (calls.append(1) or jnp.sqrt(x) * jnp.roll(x, 1), x + 1)
    (actual, aux), (expected, _) = (
        pb.jit(pb.jacfwd(f, has_aux=True))(x),
        pb.jacfwd(f, has_aux=True)(x),
    )
    is_finite = np.isfinite(np.asarray(expected))
    assert_allclose(np.asarray(actual)[is_finite], np.asarray(expected)[is_finite], 1e-6)
    assert_array_equal(aux, x + 1)
    assert len(calls) == 2
    pb.jit(pb.jacfwd(lambda x: pb.debug.callback(calls.append, x[0]) or x**2))(X)
    assert len(calls) == 3


@pytest.mark.parametrize(
    "extract", [lambda j: jnp.einsum("ikin->ikn", j), lambda j: j.sum(2)], ids=["diagonal", "sum"]
)
def test_diagonal_blocks_of_compressed_jacobian_are_not_stored_densely(extract):
    x, f = jnp.asarray(RNG.normal(size=(300, 3)), "float32"), lambda x: jnp.tanh(x @ KERNEL[0].T)
    blocks = lambda x: extract(pb.jacrev(f)(x))
    graph = rewrite_graph(blocks, x)
    assert max(y.aval.size for node in graph.list_all_nodes() for y in node.outputs) < 10 * x.size
    assert_allclose(pb.jit(blocks)(x), pb.vmap(pb.jacrev(f))(x), 1e-5, 1e-6)
