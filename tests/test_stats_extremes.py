"""Distributions with invalid parameters, non-integer arguments, far tails and 16-bit inputs."""

import inspect
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from table.cases.stats import DISTRIBUTIONS

import pullback.numpy as jnp
from pullback import grad, jacfwd, jit
from pullback.scipy import stats


def get_methods(name):
    return sorted(set(getattr(stats, name).__all__) - {"entropy"})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy warns of invalid parameters.
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_nan_and_zero_probability_match_scipy(name):
    for method in get_methods(name):
        function = getattr(getattr(stats, name), method)
        axes = [[-2, 0.25, 1.5, 2]] + [[-1, 0, 0.5, 3, np.nan]] * len(DISTRIBUTIONS[name][1])
        if "scale" in inspect.signature(function).parameters:
            axes += [[0], [-1, 0, 2, np.nan]]
        args = np.float32(list(itertools.product(*axes))).T
        actual = np.asarray(function(*args))
        expected = getattr(getattr(scipy.stats, name), method)(*args.astype(float))
        assert_array_equal(np.isnan(actual), np.isnan(expected), method)
        assert_array_equal(actual == -np.inf, expected == -np.inf, method)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_16_bit_floats_are_computed_in_float32(name):
    points, shapes, _ = DISTRIBUTIONS[name]
    args = [jnp.asarray(x, jnp.bfloat16) for x in (points, *shapes)]
    for method in get_methods(name):
        function = getattr(getattr(stats, name), method)
        actual, expected = function(*args), function(*[x.astype(np.float32) for x in args])
        assert actual.dtype == jnp.bfloat16
        assert_array_equal(actual.astype(np.float32), expected.astype(actual.dtype).astype("f"))


@pytest.mark.parametrize(
    ("name", "method", "args"),
    [
        ("gamma", "logsf", [200, 2.5]),
        ("gamma", "logsf", [1500, 1000]),
        ("gamma", "logsf", [1e-10, 2]),
        ("gamma", "logcdf", [600, 1000]),
        ("chi2", "logcdf", [100, 3]),
        ("gamma", "logpdf", [1_001_000, 1e6]),
        ("poisson", "logpmf", [1_001_000, 1e6]),
        ("binom", "logpmf", [250_100, 1e6, 0.25]),
        ("nbinom", "logpmf", [3_001_000, 1e6, 0.25]),
        ("beta", "logcdf", [0.25, 300, 200]),
        ("beta", "logsf", [0.875, 300, 200]),
        ("beta", "sf", [1e-10, 0.01, 2]),
        ("cauchy", "logpdf", [1e30]),
        ("t", "logpdf", [1e30, 3]),
        ("t", "logpdf", [2, np.inf]),
        ("gennorm", "cdf", [0.25, 100]),
    ],
)
def test_far_tails_match_scipy(name, method, args):
    function = getattr(getattr(stats, name), method)
    expected = getattr(getattr(scipy.stats, name), method)(*args)
    assert_allclose([function(*np.float32(args)), jit(function)(*np.float32(args))], expected, 2e-5)


INTERVALS = [(0, 2**-30), (-1e-9, 1e-9), (1, 1.125), (-3, 2), (2000, 2001), (-np.inf, -30), (2, 4)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_truncnorm_matches_mpmath_on_narrow_and_far_intervals(dtype, tolerance):
    def compute_mass(a, b):
        return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)

    a, b = np.array(INTERVALS, dtype).T
    x = scipy.stats.truncnorm.ppf(0.25, a.astype(float), b.astype(float)).astype(dtype)
    expected = []
    with mp.workdps(50):
        for point, low, high in zip(x.tolist(), a.tolist(), b.tolist(), strict=True):
            parts = mp.npdf(point), compute_mass(low, point), compute_mass(point, high)
            expected.append([float(part / compute_mass(low, high)) for part in parts])
    for method, column in zip(["pdf", "cdf", "sf"], np.transpose(expected), strict=True):
        assert_allclose(getattr(stats.truncnorm, method)(x, a, b), column, tolerance)
        actual = getattr(stats.truncnorm, f"log{method}")(x, a, b)
        assert_allclose(actual, np.log(column), tolerance)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (stats.truncnorm.ppf, [0.25, 0.0, 1e-9], 2.5e-10),
        (stats.truncnorm.ppf, [0.5, 1e20, np.inf], 1e20),
        (grad(stats.truncnorm.ppf), [0.0, 0.0, 1.0], 1 / scipy.stats.truncnorm.pdf(0, 0, 1)),
        (grad(stats.truncnorm.ppf), [0.5, 2000.0, np.inf], 1e-3),
        (grad(stats.truncnorm.ppf, (1, 2)), [0.0, -50.0, 1.0], (1, 0)),
        (grad(stats.truncnorm.logpdf, (1, 2)), [np.inf, 0.0, np.inf], ((2 / np.pi) ** 0.5, 0)),
        (grad(stats.norm.cdf, 2), [np.inf, 0.0, 2.0], 0),
        (grad(stats.gumbel_l.logcdf), [300.0], 0),
        (grad(stats.gamma.pdf), [np.inf, 2.0], 0),
        (stats.dirichlet.logpdf, [np.float32([0.5, 0.5]), np.float32([-0.5, 2])], np.nan),
        (stats.dirichlet.pdf, [np.float32([0, 1]), np.float32([1, 2])], 2),
        (stats.multinomial.pmf, [np.int32([-1, 3]), 2, np.float32([0, 1])], 0),
        (stats.multinomial.pmf, [np.int32([0, 2]), 2, np.float32([-0.5, 1.5])], np.nan),
    ],
)
def test_limits_and_invalid_parameters(function, args, expected):
    assert_allclose(function(*args), expected, 1e-5)


@pytest.mark.parametrize(
    ("x", "a", "b"), [(31, 30, np.inf), (15, 2, np.inf), (-3, -np.inf, 1), (0.25, -1e30, 2)]
)
def test_truncnorm_derivatives_match_mpmath(x, a, b):
    def compute_cdf(x, a, b):
        return (mp.ncdf(x) - mp.ncdf(a)) / (mp.ncdf(b) - mp.ncdf(a))

    oracles = {
        "cdf": compute_cdf,
        "logcdf": lambda *args: mp.log(compute_cdf(*args)),
        "logpdf": lambda x, a, b: mp.log(mp.npdf(x) / (mp.ncdf(b) - mp.ncdf(a))),
    }
    args, point = jnp.asarray([x, a, b], "float32"), np.clip([x, a, b], -100, 100).tolist()
    for method, oracle in oracles.items():
        with mp.workdps(250):
            expected = [float(mp.diff(oracle, point, order)) for order in np.eye(3, dtype=int)]
        for transform in grad, jacfwd:
            actual = transform(getattr(stats.truncnorm, method), (0, 1, 2))(*args)
            assert_allclose(actual, expected, 1e-4, 1e-37)
