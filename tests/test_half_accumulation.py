"""16-bit floats accumulate, and are sampled, in float32."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import lax, random

pytestmark = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
COUNT = 4096
"""Adding 1 has no effect beyond 256 in bfloat16, and beyond 2048 in float16."""


def to_float64(x):
    return np.asarray(x).astype(np.float64)


def test_scatter_add_accumulates_in_float32(dtype):
    def compute_totals(ones, indices):
        table = jnp.zeros((3, 2), dtype)
        return [
            table.at[indices, 1].add(ones)[0, 1],
            pb.ops.segment_sum(ones, indices, 3)[0],
            jnp.bincount(indices, ones, length=3)[0],
            pb.grad(lambda t: t[indices].astype(jnp.float32).sum())(table)[0, 0],
        ]

    for function in compute_totals, pb.jit(compute_totals):
        totals = function(jnp.ones(COUNT, dtype), jnp.zeros(COUNT, int))
        assert [(x.dtype, float(x)) for x in totals] == [(dtype, COUNT)] * 4


def test_sparse_scatter_add_accumulates_in_float32(dtype):
    rows, columns = np.array([5] * 32 + [7, 5, 9999]), np.array([1] * 33 + [0, 1])
    update = lambda x, rows, columns: x.at[rows, columns].add(1, mode="drop")
    expected = np.full((1000, 2), 2048.0)
    np.add.at(expected, (rows[:-1], columns[:-1]), 1)
    for function in update, pb.jit(update):
        actual = function(jnp.full((1000, 2), 2048, dtype), rows, columns)
        assert_array_equal(to_float64(actual), to_float64(expected.astype(actual.dtype)))


def test_cotangents_accumulate_in_float32(dtype):
    def add_in_scan(w):
        return lax.scan(lambda total, _: (total + w.astype(jnp.float32), None), 0.0, length=COUNT)[
            0
        ]

    def add_in_while(w):
        step = lambda state: (state[0] + 1, state[1] + w.astype(jnp.float32))
        return lax.while_loop(lambda state: state[0] < COUNT, step, (0, jnp.float32(0)))[1]

    def add_unrolled(w):
        return sum(w.astype(jnp.float32) * scale for scale in [1] * 32 + [COUNT - 32])

    for function in add_in_scan, add_in_while, add_unrolled:
        gradient = pb.grad(function)(dtype(1))
        assert (gradient.dtype, float(gradient)) == (dtype, COUNT)


def test_statistics_accumulate_in_float32(dtype):
    x = jnp.tile(jnp.array([100, 300], dtype), 40_000)
    results = [
        (jnp.average(x, weights=jnp.ones_like(x)), 200),
        (jnp.cov(x), 10_000),
        (jnp.corrcoef(x, -x)[0, 1], -1),
        (pb.nn.standardize(x)[1], 1),
        (jnp.histogram(x, 2, weights=x, density=True)[0][1], 0.0075),
        (jnp.add.reduceat(jnp.ones(COUNT, dtype), jnp.array([0]))[0], COUNT),
        (jnp.cumsum(jnp.ones(COUNT, dtype))[-1], COUNT),
        (
            lax.reduce_window(jnp.ones(COUNT, dtype), 0.0, lax.add, (COUNT,), (1,), "VALID")[0],
            COUNT,
        ),
        (pb.nn.avg_pool(x.reshape(1, 1, -1), 1000)[0, 0, 0], 200),
    ]
    assert all(actual.dtype == dtype for actual, _ in results)
    assert_allclose([float(y) for y, _ in results], [expected for _, expected in results], 2**-8)


@pytest.mark.parametrize(
    ("name", "args"),
    [("normal", ()), ("exponential", ()), ("gumbel", ()), ("logistic", ()), ("beta", (2.0, 3.0))],
)
def test_samples_are_rounded_float32_samples(dtype, name, args):
    sampler, key = getattr(random, name), random.key(0)
    expected = sampler(key, *args, (100,), jnp.float32).astype(dtype)
    for actual in (
        sampler(key, *args, (100,), dtype),
        sampler(key, *args, shape=(100,), dtype=dtype),
    ):
        assert actual.dtype == dtype
        assert_array_equal(to_float64(actual), to_float64(expected))


def test_bounded_samples_stay_within_bounds(dtype):
    key, count = random.key(0), 400_000
    x = to_float64(random.uniform(key, (count,), dtype))
    assert x.min() >= 0 and x.max() < 1
    assert abs(x.mean() - 0.5) < 4 * (12 * count) ** -0.5
    assert scipy.stats.binomtest(int((x < 1e-4).sum()), count, 1e-4).pvalue > 1e-4
    assert abs(to_float64(random.truncated_normal(key, -1, 1, (20_000,), dtype))).max() < 1


def test_discrete_samples_resolve_small_probabilities(dtype):
    key, p = random.key(0), dtype(1e-4)
    successes = int(random.bernoulli(key, p, (400_000,)).sum())
    assert scipy.stats.binomtest(successes, 400_000, float(p)).pvalue > 1e-4
    assert_allclose(np.mean(random.geometric(key, p, (20_000,))), 1 / float(p), 0.03)
    assert len(np.unique(random.choice(key, 300, (6000,), p=jnp.full(300, 1 / 300, dtype)))) == 300
    assert len(np.unique(random.categorical(key, jnp.zeros(300, dtype), shape=(6000,)))) == 300
