"""The untaken branch of a `where` contributes nothing to a gradient.

The oracle is NumPy's central difference in float64, on the same data with its NaNs.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
import pullback.numpy as jnp

RNG = np.random.default_rng(0)
VALID_ROWS = np.array([True, False, True, True])
ROWS = np.where(VALID_ROWS[:, None], RNG.uniform(1, 2, (4, 3)), np.nan)
LABELS = np.array([2, 0, 1, 2])


def estimate_gradient(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    with np.errstate(invalid="ignore"):
        derivatives = [(function(np, x + step) - function(np, x - step)) / 2e-6 for step in steps]
    return np.reshape(derivatives, x.shape)


def check_gradient(function, x):
    expected, x = estimate_gradient(function, x), jnp.float32(x)
    assert np.isfinite(expected).all() and expected.any()
    loss, batch = lambda v: function(jnp, v), jnp.stack([x, x])
    results = [
        pb.grad(loss)(x),
        pb.jit(pb.grad(loss))(x),
        pb.vmap(pb.grad(loss))(batch)[1],
        pb.grad(lambda xs: pb.vmap(loss)(xs).sum())(batch)[1],
    ]
    for actual in results:
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def add_segments(xp, y):
    segments = np.array([1, 0, 0, 1])
    if xp is np:
        return np.stack([y[segments == segment].sum(0) for segment in range(2)])
    return pb.ops.segment_sum(y, segments, 2)


REARRANGEMENTS = {
    "reshape": lambda xp, y: y.reshape(2, 6),
    "transpose": lambda xp, y: y.reshape(2, 2, 3).transpose(2, 0, 1),
    "broadcast": lambda xp, y: xp.broadcast_to(y[:, None], (4, 2, 3)),
    "implicit_broadcast": lambda xp, y: y.sum(1, keepdims=True) * np.arange(1.0, 3.0),
    "strided_slice": lambda xp, y: y[::-1, ::2],
    "two_slices": lambda xp, y: xp.stack([y[:, 0], y[:, 1]]),
    "pad": lambda xp, y: xp.pad(y, 1),
    "concatenate": lambda xp, y: xp.concatenate([y, 2 * y[:2]]),
    "gather_rows": lambda xp, y: y[np.array([1, 1, 3, 0])],
    "gather_elements": lambda xp, y: y[np.array([1, 1, 1, 0]), np.array([0, 1, 0, 2])],
    "segment_sum": add_segments,
    "mean": lambda xp, y: y.mean(0),
    "cumsum": lambda xp, y: xp.cumsum(y, 0),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_elementwise_mask_propagates(name):
    x = np.random.default_rng(1).uniform(1, 2, (4, 3))
    x[1, 0] = -1
    with np.errstate(invalid="ignore"):
        is_valid = np.isfinite(REARRANGEMENTS[name](np, np.sqrt(x)))

    def compute_loss(xp, v):
        return xp.where(is_valid, xp.sin(REARRANGEMENTS[name](xp, xp.sqrt(v))), 0).sum()

    check_gradient(compute_loss, x)


def compute_cross_entropy(xp, w):
    logits = xp.tanh(ROWS @ w) @ w
    log_probabilities = logits - xp.log(xp.exp(logits).sum(1, keepdims=True))
    return xp.take_along_axis(log_probabilities, LABELS[:, None], 1)[:, 0]


ROW_LOSSES = {
    "matrix_vector": lambda xp, w: ROWS @ w[0],
    "transposed": lambda xp, w: (w @ ROWS.T).sum(0),
    "column": lambda xp, w: (ROWS @ w)[:, 1],
    "two_layers": lambda xp, w: xp.tanh(ROWS @ w + w[1]) @ w[0],
    "batched": lambda xp, w: xp.einsum("bti,ij->btj", ROWS.reshape(2, 2, 3), w).sum(2).ravel(),
    "linear_operand": lambda xp, w: xp.sqrt(ROWS * w[0]) @ w[1],
    "cross_entropy": compute_cross_entropy,
}


@pytest.mark.parametrize("name", ROW_LOSSES)
def test_row_mask_propagates_through_products(name):
    def compute_loss(xp, w):
        return xp.where(VALID_ROWS, ROW_LOSSES[name](xp, w), 0).sum()

    check_gradient(compute_loss, np.random.default_rng(2).uniform(0.1, 0.5, (3, 3)))


@pytest.mark.parametrize("transpose", [lambda y: y, lambda y: y.T.ravel()])
def test_elementwise_mask_of_whole_rows_propagates_through_products(transpose):
    def compute_loss(xp, w):
        y = transpose(xp.tanh(ROWS @ w) @ w)
        return xp.where(xp.isnan(y), 0, y**2).sum()

    check_gradient(compute_loss, np.random.default_rng(3).uniform(0.1, 0.5, (3, 3)))


def test_mask_crosses_jit_and_checkpoint_and_applies_twice():
    def compute_loss(xp, w):
        predict = lambda w: xp.sin(ROWS @ w)
        y = predict(w) if xp is np else pb.jit(pb.checkpoint(predict))(w)
        return xp.sum(y, where=VALID_ROWS[:, None])

    w = np.full((3, 2), 0.25)
    check_gradient(compute_loss, w)
    rows = ROWS[VALID_ROWS]
    expected = np.einsum("ni,nj,nk,jl->ijkl", rows, -np.sin(rows @ w), rows, np.eye(2))
    actual = pb.jacrev(pb.grad(lambda w: compute_loss(jnp, w)))(jnp.float32(w))
    assert_allclose(actual, expected, rtol=1e-4)


def test_mapped_masks_share_one_matrix():
    masks = np.array([[True, False, True, False], [False, False, True, True]])
    gradient = pb.grad(lambda w, valid: jnp.where(valid, ROWS @ w, 0).sum())
    actual = pb.vmap(gradient, (None, 0))(jnp.ones(3), masks)
    assert_allclose(actual, masks @ np.nan_to_num(ROWS), rtol=1e-5)


def test_example_mask_propagates_through_convolution():
    def compute_loss(kernel):
        y = pb.lax.conv(jnp.float32(ROWS[:, None]), kernel, (1,), "VALID")
        return jnp.where(VALID_ROWS, y.sum((1, 2)), 0).sum()

    totals = np.nansum(ROWS, 0)
    assert_allclose(pb.grad(compute_loss)(jnp.ones((1, 1, 2)))[0, 0], totals[:2] + totals[1:], 1e-5)


def test_nan_of_taken_branch_reaches_gradient():
    compute_loss = lambda w: jnp.where(~VALID_ROWS, ROWS @ w, 0).sum()
    assert np.isnan(pb.grad(compute_loss)(jnp.ones(3))).all()


@pytest.mark.parametrize(
    "activate",
    [
        pb.nn.relu,
        lambda z: jnp.where(z > 0, z, 0.1 * z),
        lambda z: jnp.take(z, jnp.arange(2), mode="fill"),
    ],
)
def test_ordinary_activation_does_not_mask_matrix(activate):
    gradient = pb.grad(lambda w, x: activate(x @ w).sum())
    assert "ZeroUnused" not in str(pb.make_jaxpr(gradient)(jnp.ones(3), jnp.ones((4, 3))))
    masked = pb.grad(lambda w, x: jnp.where(VALID_ROWS, x @ w, 0).sum())
    assert "ZeroUnused" in str(pb.make_jaxpr(masked)(jnp.ones(3), jnp.ones((4, 3))))
