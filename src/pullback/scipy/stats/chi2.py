"""The chi-squared distribution, with `df` degrees of freedom."""

from pullback.core.array import Array
from pullback.primitives.special import igamma, igammac
from pullback.scipy.stats import gamma
from pullback.scipy.stats.families import Distribution, make_exp_function
from pullback.scipy.stats.tails import compute_gamma_logcdf, compute_gamma_logsf

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]

_distribution = Distribution(low=0, is_valid=lambda df: df > 0)


@_distribution
def logpdf(x: Array, df: Array) -> Array:
    return gamma.logpdf(x, df / 2, scale=2)


@_distribution
def cdf(x: Array, df: Array) -> Array:
    return igamma(df / 2, x / 2)


@_distribution
def sf(x: Array, df: Array) -> Array:
    return igammac(df / 2, x / 2)


@_distribution
def logcdf(x: Array, df: Array) -> Array:
    return compute_gamma_logcdf(df / 2, x / 2)


@_distribution
def logsf(x: Array, df: Array) -> Array:
    return compute_gamma_logsf(df / 2, x / 2)


pdf = make_exp_function(logpdf)
