"""Norms and weighted sums of per-example gradients of gathers never form those gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback.numpy as pnp
from pullback import grad, jit, lax, make_jaxpr, vmap
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.backend import BACKEND
from pullback.core.tracing import rewrite_scope

BATCH_SIZE, LENGTH, TABLE_SIZE, WIDTH = 12, 5, 1003, 48


def make_normal_array(*shape):
    return pnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def make_tokens(length=LENGTH, high=7):
    """Return indices with many duplicates, within and across examples."""
    return pnp.asarray(np.random.default_rng(0).integers(0, high, (BATCH_SIZE, length), np.int32))


def score(h):
    return pnp.sum(pnp.sin(h + pnp.arange(h.size).reshape(h.shape)))


def compute_tied_loss(table, tokens):
    return score(pnp.tanh(table[tokens * 100]) @ table.T / 10)


LOSSES = {
    "lookup": lambda table, tokens: score(table[tokens]),
    "one token": lambda table, tokens: score(table[tokens[0]]),
    "two lookups": lambda table, tokens: score(table[tokens] * table[tokens[::-1] + 1]),
    "tied": compute_tied_loss,
    "weight decay": lambda table, tokens: score(table[tokens]) + pnp.sum(table**2) / 1000,
    "out of bounds": lambda table, tokens: score(
        table.at[tokens * 200].get(mode="fill", fill_value=0)
    ),
    "static slice": lambda table, tokens: score(table[3:13:2] * tokens[:, None]),
    "dynamic slice": lambda table, tokens: score(lax.dynamic_slice_in_dim(table, tokens[0], 4)),
    "shared indices": lambda table, tokens: score(table[pnp.array([4, 9, 4])] * tokens[0]),
    "elements": lambda table, tokens: score(table[tokens, tokens[::-1] // 2]),
}


def flatten(g):
    return g.reshape(len(g), -1)


def clip_by_tensordot(g):
    norms = pnp.sqrt(pnp.sum(g**2, (1, 2)))
    return norms, pnp.tensordot(1 / pnp.maximum(norms, 1), g, 1)


def clip_by_division(g):
    norms = vmap(lambda x: pnp.sqrt(pnp.sum(x.real**2 + x.imag**2)))(g)
    return norms, (g / pnp.maximum(norms, 1)[:, None, None]).mean(0)


def clip_flattened(g):
    squares = vmap(pnp.vdot)(g, g)
    return squares, lax.rsqrt(squares + 1) @ flatten(g)


def clip_transposed(g):
    g = pnp.moveaxis(g, 0, -1)
    clipped = -g * lax.rsqrt(pnp.einsum("vnb,vnb->b", g, g) + 1)
    return pnp.sum(clipped**2, (0, 1)), clipped.sum(-1).T


def clip_by_select(g):
    norms = pnp.sqrt(pnp.sum(g**2, (1, 2), keepdims=True))
    limit = pnp.median(norms)
    return norms, pnp.where(norms < limit, g, g / norms * limit).sum(0)


def check_clipping(loss, clip, table, tokens):
    def clip_gradients(table, tokens):
        return clip(vmap(grad(loss), (None, 0))(table, tokens))

    gradients = pnp.stack([grad(loss)(table, example) for example in tokens])
    for actual, expected in zip(jit(clip_gradients)(table, tokens), clip(gradients), strict=True):
        assert_allclose(
            actual, expected, rtol=2e-4, atol=1e-5 * np.nanmax(abs(np.asarray(expected)))
        )
    return clip_gradients


def assert_stays_sparse(clip_gradients, table, tokens):
    graph = make_jaxpr(clip_gradients)(table, tokens).graph
    with rewrite_scope():
        rewritten = pipeline.CpuPipeline().early_rules.apply(graph, BACKEND.get_options())
    assert (
        max(y.aval.size for node in rewritten.nodes for y in node.outputs) < BATCH_SIZE * table.size
    )


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_clipping_matches_a_loop_over_examples(loss):
    table, tokens = make_normal_array(TABLE_SIZE, WIDTH), make_tokens()
    assert_stays_sparse(check_clipping(loss, clip_by_tensordot, table, tokens), table, tokens)


@pytest.mark.parametrize(
    "clip", [clip_by_division, clip_flattened, clip_transposed, clip_by_select]
)
def test_other_spellings_of_clipping_stay_sparse(clip):
    table, tokens = make_normal_array(TABLE_SIZE, WIDTH), make_tokens()
    assert_stays_sparse(check_clipping(compute_tied_loss, clip, table, tokens), table, tokens)


@pytest.mark.parametrize("table_dtype", [pnp.bfloat16, pnp.float32])
@pytest.mark.parametrize(
    ("name", "clip"),
    [("lookup", clip_by_division), ("tied", clip_by_tensordot), ("tied", clip_flattened)],
)
def test_bfloat16_gradients_stay_sparse(name, clip, table_dtype):
    def compute_loss(table, tokens):
        table = table.astype(pnp.bfloat16)
        rows = table[tokens * 100]
        return score((rows @ table.T if name == "tied" else rows).astype(pnp.float32) / 16)

    compute_gradients = vmap(grad(compute_loss), (None, 0))
    clip_gradients = lambda *args: clip(compute_gradients(*args))
    inputs = make_normal_array(TABLE_SIZE, WIDTH).astype(table_dtype), make_tokens()
    assert_stays_sparse(clip_gradients, *inputs)
    expected_results = clip(compute_gradients(*inputs).astype(pnp.float32))
    for actual, expected in zip(jit(clip_gradients)(*inputs), expected_results, strict=True):
        assert actual.dtype == table_dtype
        assert_allclose(np.float32(actual), expected, rtol=2**-6, atol=2**-8 * abs(expected).max())


def test_tied_weights_stay_sparse_for_nearly_square_factors():
    table, tokens = make_normal_array(TABLE_SIZE, WIDTH), make_tokens(WIDTH - 8)
    assert_stays_sparse(
        check_clipping(compute_tied_loss, clip_by_tensordot, table, tokens), table, tokens
    )


def test_long_sequences_find_duplicates_with_a_table():
    table, tokens = make_normal_array(TABLE_SIZE, WIDTH), make_tokens(70, high=100)
    check_clipping(LOSSES["lookup"], clip_by_tensordot, table, tokens)


@jit
def sum_tied_terms(factors, states, rows, tokens, weights):
    scatter_rows = vmap(lambda dense, tokens, rows: dense.at[tokens].add(rows))
    g = scatter_rows(pnp.einsum("btv,btn->bvn", factors, states), tokens, rows)
    return pnp.sum(g**2, (1, 2)), pnp.tensordot(weights, g, 1)


@pytest.mark.parametrize("case", ["cancellation", "infinite row", "infinite state", "nan factor"])
def test_tied_terms_are_accurate_on_ill_conditioned_data(case):
    rng, tokens = np.random.default_rng(0), np.tile(np.int32([3, 8]), (4, 1))
    factors, states = (rng.integers(1, 4, (4, 2, n)).astype(np.float32) for n in (500, 32))
    factors[:, :, [3, 8]] *= 4096
    rows = -np.einsum("btv,btn->bvn", factors, states)[:, [3, 8]]  # They cancel the largest rows.
    if case != "cancellation":
        array = {"infinite row": rows, "infinite state": states, "nan factor": factors}[case]
        array[1, 0, 3] = np.nan if case == "nan factor" else np.inf
    g = np.einsum("btv,btn->bvn", factors, states, dtype=np.float64)
    g[:, [3, 8]] += rows
    squares, total = sum_tied_terms(factors, states, rows, tokens, np.ones(4, np.float32))
    assert_allclose(squares, np.sum(g**2, (1, 2)), rtol=1e-6)
    assert_allclose(total, g.sum(0), rtol=1e-6)
