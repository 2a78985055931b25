"""Kernel density estimates, the signatures of distributions, their tails, and their errors."""

import inspect

import jax.scipy.stats
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from table.case import floats
from table.cases.stats import DISTRIBUTIONS

import pullback.numpy as jnp
from pullback import grad, jit, make_jaxpr, random
from pullback.scipy import stats

MODULES = [name for name in stats.__all__ if inspect.ismodule(getattr(stats, name))]


@pytest.mark.parametrize("name", MODULES)
def test_signatures_match_jax(name):
    def get_parameters(f):
        return [(p.name, p.default) for p in inspect.signature(f).parameters.values()]

    jax_module = getattr(jax.scipy.stats, name)
    for function in [attribute for attribute in dir(jax_module) if not attribute.startswith("_")]:
        expected = get_parameters(getattr(jax_module, function))
        assert get_parameters(getattr(getattr(stats, name), function))[: len(expected)] == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's, at the infinities.
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_support_boundaries_match_scipy(name):
    module, shapes = getattr(stats, name), DISTRIBUTIONS[name][1]
    for function in set(module.__all__) - {"entropy"}:
        points = np.float32([-np.inf, -9, -1, 0, 1, 8, np.inf, np.nan])
        if function in ("ppf", "isf"):  # Unlike SciPy's, JAX's Bernoulli stays in its support at 0.
            points = np.float32([-1, 0 if name != "bernoulli" else 0.1, 1e-9, 0.5, 1, 2, np.nan])
        expected = getattr(getattr(scipy.stats, name), function)(points.astype(float), *shapes)
        actual = np.asarray(getattr(module, function)(points, *shapes))
        defined = ~(np.isinf(points) & np.isnan(expected))  # SciPy's own formula can be inf - inf.
        assert_allclose(actual[defined], expected[defined], 2e-5, 1e-6, err_msg=function)


@pytest.mark.parametrize(
    ("name", "function", "args"),
    [
        ("norm", "logsf", [60]),
        ("cauchy", "cdf", [-1e9]),
        ("cauchy", "logsf", [-1e9]),
        ("cauchy", "ppf", [1e-12]),
        ("laplace", "cdf", [-50]),
        ("gumbel_r", "logsf", [200]),
        ("gumbel_l", "logcdf", [-200]),
        ("expon", "logcdf", [1e-20]),
        ("t", "logpdf", [1.5, 1e8]),
        ("truncnorm", "logcdf", [8, -1, 9]),
        ("truncnorm", "ppf", [1e-20, -np.inf, 3]),
        ("truncnorm", "ppf", [0.3, 50, 60]),
        ("truncnorm", "ppf", [0.999, -1000, -999]),
        ("binom", "logpmf", [2, 10_000_000, 1e-7]),
    ],
)
def test_tails_have_small_relative_error(name, function, args):
    actual_function, reference = (
        getattr(getattr(module, name), function) for module in (stats, scipy.stats)
    )
    # The exponents reach 50, so rounding them to float32 costs up to 50 ULPs.
    assert_allclose([actual_function(*args), jit(actual_function)(*args)], reference(*args), 2e-5)


def test_truncnorm_isf_of_tiny_probability():
    # SciPy's isf loses the probability to rounding here.
    expected = -scipy.stats.truncnorm.ppf(1e-20, -12, 3)
    assert_allclose(
        [f(1e-20, -3, 12) for f in (stats.truncnorm.isf, jit(stats.truncnorm.isf))], expected, 1e-6
    )


def test_gradients_are_zero_outside_support_and_at_infinite_bounds():
    assert grad(stats.gamma.logpdf, (0, 1))(-1.0, 2.0) == (0, 0)
    log_density = lambda scale: stats.truncnorm.logpdf(1.0, 0, np.inf / scale, scale=scale)
    assert_allclose(grad(log_density)(2.0), 1 / 8 - 1 / 2, 1e-6)
    for name in "cdf", "logcdf", "sf", "logsf", "ppf", "isf":
        method = getattr(stats.truncnorm, name)
        actual = grad(lambda scale, f=method: f(0.25, 0, np.inf / scale, scale=scale))(2.0)
        assert_allclose(actual, grad(method, 4)(0.25, 0.0, 50.0, 0.0, 2.0), 1e-6)


@pytest.mark.parametrize(
    ("dimensions", "bandwidth"), [(1, None), (2, "silverman"), (3, 0.7), (2, lambda kde: 1 / kde.d)]
)
def test_gaussian_kde_matches_scipy(dimensions, bandwidth):
    data, weights = floats(dimensions, 9), floats(9, low=0.5)
    points, cov = floats(dimensions, 4), np.eye(dimensions, dtype=np.float32)

    def evaluate_kde(kde, other):
        outputs = [kde(points), kde.logpdf(points[:, 0]), kde.covariance, kde.inv_cov, kde.neff]
        outputs += [kde.integrate_gaussian(points[:, 0], cov), kde.integrate_kde(other)]
        return outputs + ([kde.integrate_box_1d(-1, 0.5)] if dimensions == 1 else [])

    kdes, scipy_kdes = (
        [module.gaussian_kde(data, bandwidth, weights), module.gaussian_kde(data[:, :7])]
        for module in (stats, scipy.stats)
    )
    for run in evaluate_kde, jit(evaluate_kde):
        for actual, expected in zip(run(*kdes), evaluate_kde(*scipy_kdes), strict=True):
            assert_allclose(actual, expected, 2e-5)


def test_gaussian_kde_resample_matches_jax():
    data = floats(2, 9)
    expected = jax.scipy.stats.gaussian_kde(data).resample(jax.random.key(1), (5,))
    assert_allclose(stats.gaussian_kde(data).resample(random.key(1), (5,)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda: stats.gamma.pdf(1.0), TypeError, r"gamma.logpdf\(x, a, loc=0, scale=1\)"),
        (lambda: stats.norm.cdf(jnp.ones(2), jnp.ones(3)), TypeError, "norm.cdf got incompatible"),
        (lambda: stats.multivariate_normal.pdf(*[jnp.ones(3)] * 3), ValueError, "diag"),
        (lambda: stats.dirichlet.pdf(jnp.ones((9, 3)), jnp.ones(3)), ValueError, "x.T"),
        (lambda: stats.gaussian_kde(floats(2, 9))(floats(5, 2)), ValueError, r"\[2, points\]"),
        (lambda: stats.rankdata(jnp.ones(2), "first"), ValueError, "'ordinal'"),
        (lambda: stats.sem(jnp.full(2, np.nan), nan_policy="raise"), ValueError, "NaN"),
    ],
)
def test_invalid_arguments_raise(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        invalid_call()


@pytest.mark.parametrize("size", [1, 3])
def test_multivariate_normal_does_not_broadcast_covariance_over_points(size):
    x, means, roots = floats(50, 1, size), floats(4, size), floats(4, size, size)
    covs = roots @ roots.swapaxes(1, 2) + np.eye(size, dtype=np.float32)
    logpdf = stats.multivariate_normal.logpdf
    assert "50,4,3,3" not in str(make_jaxpr(logpdf)(x, means, covs))
    expected = [
        scipy.stats.multivariate_normal.logpdf(x[:, 0], *parameters)
        for parameters in zip(means, covs)
    ]
    assert_allclose(logpdf(x, means, covs).T, expected, 1e-5)  # The condition numbers are about 10.
