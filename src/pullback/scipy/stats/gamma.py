"""The gamma distribution of shape `a`."""

from pullback.core.array import Array
from pullback.primitives.special import igamma, igammac
from pullback.primitives.special.gammas import compute_gamma_logpdf
from pullback.scipy.stats.families import Distribution, make_exp_function
from pullback.scipy.stats.tails import compute_gamma_logcdf, compute_gamma_logsf

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]

_distribution = Distribution(low=0, is_valid=lambda a: a > 0)


@_distribution
def logpdf(x: Array, a: Array) -> Array:
    return compute_gamma_logpdf(a, x)


@_distribution
def cdf(x: Array, a: Array) -> Array:
    return igamma(a, x)


@_distribution
def sf(x: Array, a: Array) -> Array:
    return igammac(a, x)


@_distribution
def logcdf(x: Array, a: Array) -> Array:
    return compute_gamma_logcdf(a, x)


@_distribution
def logsf(x: Array, a: Array) -> Array:
    return compute_gamma_logsf(a, x)


pdf = make_exp_function(logpdf)
