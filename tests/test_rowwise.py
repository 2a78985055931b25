"""Per-example gradients and row-wise Jacobians, compared with the full Jacobian."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from table.case import floats

import pullback as pb
import pullback.numpy as jnp
from pullback import lax, nn
from pullback.transforms import row_independence

X, W, A = jnp.asarray(floats(5, 4)), jnp.asarray(floats(4, 3)), jnp.asarray(floats(5, 4, 4))

STATICALLY_INDEPENDENT = {
    "dense": lambda x: nn.softmax(jnp.tanh(x @ W)),
    "closure": lambda x: pb.vmap(jnp.matmul)(A, x),
    "scalar rows": lambda x: (x**2).sum(1),
    "more axes": lambda x: x[:, :, None] * x[:, None, :2],
    "merged": lambda x: jnp.sin(x.reshape(10, 2) @ W[:2]).reshape(5, 6),
    "transposed": lambda x: (W.T @ x.T).reshape(15).reshape(3, 5).T,
    "convolution": lambda x: nn.max_pool(nn.conv(x[:, None], W.T[:, None, :2]), 2),
    "stopped": lambda x: x - lax.stop_gradient(x.mean(0)),
    "jit": pb.jit(lambda x: jnp.cumsum(x, 1) ** 2),
    "constant": lambda x: jnp.ones((5, 2)),
    "scan": lambda x: lax.scan(lambda c, column: (jnp.sin(c * column), c), x[:, 0], x.T)[1].T,
    "map": lambda x: lax.map(jnp.sin, x),
    "solve": lambda x: jnp.linalg.solve(A + 9 * jnp.eye(4), x[..., None]),
    "reversed twice": lambda x: jnp.sin(x[::-1])[::-1],
    "columns": lambda x: x[:, jnp.array([3, 0, 0])] ** 2,
}
RUNTIME_CHECKED = {
    "sort": lambda x: jnp.sort(x, 1),
    "diagonal": lambda x: jnp.diagonal(x @ x.T),
}
ROW_DEPENDENT = {
    "centred": lambda x: x - x.mean(0),
    "softmax": lambda x: nn.softmax(x, 0),
    "tiny coupling": lambda x: x + 1e-20 * x.sum(0),
    "reversed": lambda x: x[::-1],
    "one pair": lambda x: x.at[4, 1].add(x[0, 2]),
    "cancelling": lambda x: x.at[0].add(x[1] - x[2]),
    "cumulative": lambda x: jnp.cumsum(x, 0),
    "scrambled": lambda x: x.T.reshape(5, 4),
    "gram": lambda x: x @ x.T,
    "recurrent": lambda x: lax.scan(lambda c, row: (c + row, c), x[0] * 0, x)[1],
    "in a call": pb.jit(lambda x: x / x.std()),
}


@pytest.mark.parametrize("name", STATICALLY_INDEPENDENT | RUNTIME_CHECKED)
def test_rowwise_jacobian_matches_jacobian_diagonal(name, monkeypatch):
    f = (STATICALLY_INDEPENDENT | RUNTIME_CHECKED)[name]
    if name in STATICALLY_INDEPENDENT:
        monkeypatch.delattr(row_independence, "_detect_mixed_rows")
    full_jacobian = np.asarray(pb.jacobian(f)(X))
    expected = np.stack([full_jacobian[i, ..., i, :] for i in range(5)])
    for jacobian in pb.rowwise_jacobian(f), pb.jit(pb.rowwise_jacobian(f)):
        assert_allclose(jacobian(X), expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("name", ROW_DEPENDENT)
def test_dependent_rows_raise(name):
    jacobian = pb.rowwise_jacobian(ROW_DEPENDENT[name])
    for f in jacobian, pb.jit(jacobian):
        with pytest.raises(ValueError, match=r"(?s)rows interact.*test_rowwise\.py:\d+"):
            f(X)


def test_dependent_rows_raise_under_transforms():
    jacobian = pb.rowwise_jacobian(lambda x: (x - x.mean(0)) ** 2)
    for f in pb.jit(pb.grad(lambda x: jacobian(x).sum())), lambda x: pb.vmap(jacobian)(x[None]):
        with pytest.raises(ValueError, match="rows interact"):
            f(X)
    # A square shape makes the two axes ambiguous.
    with pytest.raises(ValueError, match="rows interact"):
        pb.rowwise_jacobian(jnp.transpose)(X[:4])


def test_rowwise_jacobian_supports_pytrees_and_argnums():
    f = lambda a, p, s: {"y": jnp.einsum("mij,mj->mi", a, p["x"]) * s[:, None], "z": p["x"][:, 0]}
    actual = pb.rowwise_jacobian(f, (1, 2))(A, {"x": X}, jnp.ones(5))
    assert_allclose(actual["y"][0]["x"], A)
    assert_allclose(actual["y"][1], jnp.einsum("mij,mj->mi", A, X))
    assert_allclose(actual["z"][0]["x"], np.tile(np.eye(4)[0], (5, 1)))
    assert_allclose(actual["z"][1], np.zeros(5))


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 0)])
def test_rowwise_jacobian_supports_empty_and_single_row_shapes(shape):
    actual = pb.rowwise_jacobian(lambda x: 2 * x[::-1])(jnp.ones(shape))
    assert_allclose(actual, np.broadcast_to(2 * np.eye(shape[1]), (*shape, shape[1])))


def test_intermediate_sizes_are_linear_in_row_count():
    rows = 100_000
    for f in STATICALLY_INDEPENDENT["dense"], RUNTIME_CHECKED["sort"]:
        graph = pb.make_jaxpr(pb.rowwise_jacobian(f))(
            pb.ShapeDtypeStruct((rows, 4), "float32")
        ).graph
        assert max(y.aval.size for node in graph.nodes for y in node.outputs) < 200 * rows


def test_mismatched_row_counts_raise():
    with pytest.raises(ValueError, match=r"(?s)`x` +f32\[5,4\].*`result` +f32\[4\]"):
        pb.rowwise_jacobian(lambda x: x.sum(0))(X)


def test_per_example_grad_matches_loop_over_grad():
    loss = lambda p, x, y: ((x @ p["w"]).sum() - y) ** 2
    actual = pb.per_example_grad(loss)({"w": W}, X, y=X[:, 0])["w"]
    assert_allclose(actual, [pb.grad(loss)({"w": W}, x, x[0])["w"] for x in X], 1e-5)
    with pytest.raises(ValueError, match=r"(?s)`x` +f32\[5,4\].*`y` +f32\[4\]"):
        pb.per_example_grad(loss)({"w": W}, X, X[0])
    with pytest.raises(TypeError, match="needs a batch"):
        pb.per_example_grad(loss)({"w": W})
