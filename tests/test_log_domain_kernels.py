"""The parts of `logsumexp(x / t)`: a deferred division and an underflowing `exp`."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import enable_x64, explain, jit, nn

DIVISORS = [0.05, -3.0, 1e-42, 3e38, 0.0, -0.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", ["max", "min"])
def test_extremum_of_quotients_is_exact(name):
    x = np.random.default_rng(0).normal(size=(64, 70)).astype(np.float32)
    x[:4, 5], x[4] = [0, np.inf, -np.inf, np.nan], np.abs(x[4])
    compute_extremum = lambda x, divisor: getattr(x / divisor, name)(1)
    for divisor in np.float32(DIVISORS):
        with np.errstate(all="ignore"):
            expected = compute_extremum(x, divisor)
        assert_array_equal(jit(compute_extremum)(x, divisor), expected)
        assert_array_equal(jit(compute_extremum, static_argnums=1)(x, float(divisor)), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_scaled_logsumexp_stores_no_matrix(axis):
    cost = 20 * np.random.default_rng(0).random((70, 90), np.float32)
    compute_softmin = lambda cost, t: nn.logsumexp((cost[0] - cost) / t, axis)
    expected = scipy.special.logsumexp((cost[0] - cost) / np.float32(0.05), axis)
    assert_allclose(jit(compute_softmin)(cost, 0.05), expected, rtol=1e-6, atol=1e-6)
    assert "[i0, i1] =" not in explain(compute_softmin)(cost, 0.05).form("stages")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "inverse"), [("exp", np.log), ("exp2", np.log2)])
def test_exponentials_underflow_gradually(name, inverse, dtype):
    info = np.finfo(dtype)
    low, high = inverse(float(info.smallest_subnormal)), inverse(float(info.tiny))
    x = np.concatenate([np.linspace(low - 9, high + 1, 9000), high + np.linspace(-0.02, 0.02, 999)])
    x = np.append(x, [-np.inf, info.min]).astype(dtype)
    with enable_x64():
        actual = np.asarray(jit(getattr(jnp, name))(x))
    expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    assert_allclose(actual, expected, rtol=2 * info.eps, atol=info.smallest_subnormal)
    assert_array_equal(actual == 0, expected == 0)
