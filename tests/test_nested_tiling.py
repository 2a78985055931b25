"""Pairwise values are computed in blocks, in linear memory, and masked blocks are skipped."""

import functools

import numpy as np
import pytest
from fuzz.compiler_configs import CompilerConfig
from numpy.testing import assert_allclose, assert_array_equal
from test_memory_plans import get_workspace_bytes

import pullback.numpy as jnp
from pullback import grad, jit, lax, nn, random, tree, value_and_grad
from pullback.backends.cpu.tiling.nested import rewriting


def sample_normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def attend(query, key, value, mask, fill=-1e30):
    return nn.softmax(jnp.where(mask, query @ key.mT / 2, fill)) @ value


def make_attention_inputs(row_count, column_count, head_count=3, width=4):
    lengths = row_count, column_count, column_count
    return [sample_normal(head_count, n, width, seed=seed) for seed, n in enumerate(lengths)]


def compute_cross_entropy(x, weights, labels):
    return -jnp.take_along_axis(nn.log_softmax(x @ weights.T), labels[..., None], -1).mean()


def compute_nearest_distances(x, y):
    return jnp.linalg.norm(x[:, None] - y, axis=-1).min(1).sum()


@pytest.fixture
def plans(monkeypatch):
    """The plan of each region that is tiled."""
    recorded, replace_region = [], rewriting._replace_region
    record = lambda region, plan: recorded.append(plan) or replace_region(region, plan)
    monkeypatch.setattr(rewriting, "_replace_region", record)
    return recorded


def check_against_eager(f, *args, seed=0):
    with CompilerConfig(seed, "", 2, ("nested tiling",)).activate():
        actual = jit(f)(*args)
    for x, expected in zip(tree.leaves(actual), tree.leaves(f(*args)), strict=True):
        assert_allclose(x, expected, rtol=2e-5, atol=2e-5)


MASKS = {
    "causal": lambda i, j, lengths: j <= i,
    "window": lambda i, j, lengths: abs(i - j) < 4,
    "global and local": lambda i, j, lengths: (j < 2) | (i // 6 == j // 6),
    "padded keys": lambda i, j, lengths: j < lengths,
    "padded keys and queries": lambda i, j, lengths: (i < lengths) & (j < lengths),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MASKS, 1)))
def test_masked_attention_matches_eager(seed, name, plans):
    def compute_loss(query, key, value, lengths):
        mask = MASKS[name](jnp.arange(23)[:, None], jnp.arange(29), lengths[:, None, None])
        return jnp.sin(attend(query, key, value, mask)).sum()

    inputs = *make_attention_inputs(23, 29), jnp.array([29, 11, 0])
    check_against_eager(value_and_grad(compute_loss, (0, 1, 2)), *inputs, seed=seed)
    assert plans and all(plan.masked_block for plan in plans)


@pytest.mark.parametrize("fill", [0.0, -3.0, -np.inf])
def test_any_fill_value_gives_the_written_result(fill):
    mask = np.tril(np.ones((20, 20), bool), -1)  # The first row is masked entirely.
    check_against_eager(lambda *xs: attend(*xs, fill), *make_attention_inputs(20, 20), mask, seed=1)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda scores, mask: scores * mask,
        lambda scores, mask: nn.softmax(scores, where=mask),
        lambda scores, mask: nn.softmax(jnp.where(~mask, -np.inf, jnp.tanh(scores))),
        lambda scores, mask: nn.softmax(jnp.where(mask, scores, -1e9), axis=-2).mT,
    ],
)
def test_other_spellings_of_a_mask_are_skipped(weigh, plans):
    f = lambda query, key, value: weigh(query @ key.mT, jnp.tri(22, dtype=bool)) @ value
    check_against_eager(f, *make_attention_inputs(22, 22), seed=6)
    assert plans[0].masked_block


def make_distances(length):
    return jnp.arange(length)[:, None] - jnp.arange(length)


def make_causal_bias(length, fill):
    return jnp.where(make_distances(length) >= 0, 0.0, fill)


LOWEST = np.finfo(np.float32).min
ADDED_MASKS = {
    "infinite": lambda scores, bias, n: scores + make_causal_bias(n, -np.inf),
    "scaled": lambda scores, bias, n: scores + (1.0 - jnp.tri(n)) * LOWEST,
    "linear biases": lambda scores, bias, n: (
        scores + make_causal_bias(n, -1e4) + -0.25 * make_distances(n)
    ),
    "capped": lambda scores, bias, n: 5 * jnp.tanh(scores / 5) + make_causal_bias(n, -1e9),
    "argument": lambda scores, bias, n: jnp.maximum(scores + bias, LOWEST),
    "selected and added": lambda scores, bias, n: (
        jnp.where(jnp.tri(n, dtype=bool), scores, -1e9) + bias[-2]
    ),
}


def attend_with_bias(name, query, key, value, bias):
    return nn.softmax(ADDED_MASKS[name](query @ key.mT / 2, bias, len(bias))) @ value


@pytest.mark.parametrize(("seed", "name"), list(enumerate(ADDED_MASKS, 1)))
def test_added_mask_matches_eager(seed, name, plans):
    compute_loss = lambda *xs: jnp.sin(attend_with_bias(name, *xs)).sum()
    inputs = *make_attention_inputs(23, 23), make_causal_bias(23, -1e9)
    check_against_eager(value_and_grad(compute_loss, (0, 1, 2)), *inputs, seed=seed)
    assert plans and all(plan.masked_block for plan in plans)


def test_added_mask_is_skipped_in_the_derivative_of_a_maximum(plans):
    def compute_loss(query, key, value):
        scores = query @ key.mT + make_causal_bias(23, -1e9)
        return jnp.sin(jnp.exp(scores - scores.max(-1, keepdims=True)) @ value).sum()

    check_against_eager(grad(compute_loss, (0, 1, 2)), *make_attention_inputs(23, 23), seed=2)
    assert plans and all(plan.masked_block for plan in plans)


@pytest.mark.parametrize("name", ["infinite", "linear biases", "argument"])
def test_added_mask_skips_only_blocks_that_contribute_nothing(name):
    query, key, value = make_attention_inputs(1024, 1024, head_count=8)
    bias, f = make_causal_bias(1024, -1e4), lambda *xs: attend_with_bias(name, *xs)
    compiled = jit(f)
    assert np.isfinite(compiled(query, key, value.at[:, 512:].set(np.nan), bias)[:, :512]).all()
    # These scores outweigh a finite bias, or make the sum NaN.
    for outlier in 1e8, np.inf, np.nan:
        inputs = query, key.at[0, 1000, 1].set(outlier), value, bias
        assert_allclose(compiled(*inputs)[0], f(*[x[0] for x in inputs[:3]], bias), atol=2e-5)


def test_backward_pass_recomputes_the_scores(plans):
    def compute_loss(query, key, value):
        mixed = jnp.cumsum(attend(query, key, value, jnp.tri(21, dtype=bool)), axis=1)
        return jnp.sin(mixed).sum()

    check_against_eager(grad(compute_loss, (0, 1, 2)), *make_attention_inputs(21, 21), seed=3)
    assert len(plans) == 2


@pytest.mark.parametrize("seed", [0, 1])
def test_unmasked_programs_match_eager(seed, plans):
    labels = jnp.arange(22).reshape(2, 11) * 5 % 37
    inputs = sample_normal(2, 11, 4), sample_normal(37, 4), labels
    check_against_eager(value_and_grad(compute_cross_entropy, (0, 1)), *inputs, seed=seed)
    points = sample_normal(19, 3), sample_normal(26, 3)
    check_against_eager(value_and_grad(compute_nearest_distances, (0, 1)), *points, seed=seed)
    assert len(plans) == 2


def test_masked_blocks_are_not_computed():
    query, key, value = make_attention_inputs(1024, 1024, head_count=8)
    f = jit(lambda *xs: attend(*xs, jnp.tri(1024, dtype=bool)))
    # Computing a masked block would multiply its zero weights by these NaNs.
    assert_array_equal(
        f(query, key, value.at[:, 512:].set(np.nan))[:, :512], f(query, key, value)[:, :512]
    )


def test_one_long_head_skips_masked_blocks(plans):
    n = 16_384
    compute_loss = lambda *xs: jnp.sin(attend(*xs, abs(make_distances(n)) < 100)).sum()
    get_temporary_bytes(grad(compute_loss, (0, 1, 2)), *[(n, 64)] * 3)
    assert plans and all(plan.masked_block for plan in plans)


@pytest.mark.parametrize("query_length", [1, 3])
def test_unfilled_part_of_a_cache_is_not_read(query_length):
    query, key, value = make_attention_inputs(query_length, 1001, head_count=12, width=32)
    f = jit(lambda *xs: attend(*xs[:3], jnp.arange(1001) < xs[3]))
    expected = attend(query, key[:, :200], value[:, :200], True)
    assert_allclose(f(query, key, value.at[:, 500:].set(np.nan), 200), expected, atol=2e-6)


def compute_dropout_loss(query, key, value):
    weights = nn.softmax(jnp.where(jnp.tri(query.shape[1], dtype=bool), query @ key.mT, -1e30))
    is_kept = random.bernoulli(random.key(0), 0.8, weights.shape)
    return jnp.sin((weights * is_kept) @ value).sum()


def test_dropout_mask_is_generated_in_blocks():
    differentiate, n = grad(compute_dropout_loss, (0, 1, 2)), 4096
    assert get_temporary_bytes(differentiate, *[(2, n, 8)] * 3) < 2 * n * n * 4 / 4
    check_against_eager(differentiate, *make_attention_inputs(21, 21), seed=1)


def get_temporary_bytes(f, *shapes):
    return get_workspace_bytes(f, *map(jnp.zeros, shapes))


def test_memory_is_far_below_the_pairwise_values():
    n = 8192
    causal_loss = lambda *xs: jnp.sin(attend(*xs, jnp.tri(n, dtype=bool))).sum()
    labeled_loss = lambda x, weights: compute_cross_entropy(x, weights, jnp.arange(n) % 7)
    assert get_temporary_bytes(grad(causal_loss, (0, 1, 2)), *[(4, n, 16)] * 3) < 4 * n * n * 4 / 8
    assert (
        get_temporary_bytes(grad(labeled_loss, (0, 1)), (n, 64), (40_000, 64)) < n * 40_000 * 4 / 8
    )
    assert (
        get_temporary_bytes(grad(compute_nearest_distances, (0, 1)), (n, 3), (n, 3)) < n * n * 4 / 8
    )


def test_second_logsumexp_is_tiled_after_an_unprofitable_region():
    def normalize_twice(x, shifts):
        shifted = x + shifts[:, None]
        return nn.logsumexp(jnp.sin(2 * shifted - nn.logsumexp(shifted, 0)), 1)

    x, shifts = sample_normal(20_000, 256), sample_normal(20_000)
    assert get_workspace_bytes(normalize_twice, x, shifts) < x.nbytes / 4
    assert_allclose(jit(normalize_twice)(x, shifts), normalize_twice(x, shifts), rtol=2e-5)


def apply_attention_layer(x, weights):
    query, key, value = (x @ weights).reshape(3, 2, len(x), -1)
    mixed = attend(query, key, value, jnp.tri(len(x), dtype=bool))
    return x + mixed.swapaxes(0, 1).reshape(x.shape)


def move_to_nearest_point(x, offsets):
    distances = jnp.sum((x[:, None] - x @ offsets[0]) ** 2, -1)
    return (
        x + 0.1 * distances.min(1, keepdims=True) + 0.01 * nn.logsumexp(x @ x.T, 1, keepdims=True)
    )


@pytest.mark.parametrize("apply_layer", [apply_attention_layer, move_to_nearest_point])
def test_scan_over_layers_recomputes_pairwise_values(apply_layer):
    def compute_scanned_loss(x, weights):
        return jnp.sin(lax.scan(lambda *xs: (apply_layer(*xs), None), x, weights)[0]).sum()

    def compute_unrolled_loss(x, weights):
        return jnp.sin(functools.reduce(apply_layer, weights, x)).sum()

    n, differentiate = 4096, grad(compute_scanned_loss, (0, 1))
    assert get_temporary_bytes(differentiate, (n, 4), (8, 3, 4, 4)) < n * n * 4
    inputs = sample_normal(600, 4), sample_normal(2, 3, 4, 4) / 2
    expected = grad(compute_unrolled_loss, (0, 1))(*inputs)
    for actual, gradient in zip(jit(differentiate)(*inputs), expected):
        assert_allclose(actual, gradient, atol=1e-4 * abs(gradient).max())
