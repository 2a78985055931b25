"""The normal distribution."""

from pullback.core.array import Array
from pullback.primitives.special import LOG_ROOT_TAU, log_ndtr, ndtr, ndtri
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution()


@_distribution
def logpdf(x: Array) -> Array:
    return -0.5 * x**2 - LOG_ROOT_TAU


@_distribution
def cdf(x: Array) -> Array:
    return ndtr(x)


@_distribution
def logcdf(x: Array) -> Array:
    return log_ndtr(x)


@_distribution
def sf(x: Array) -> Array:
    return ndtr(-x)


@_distribution
def logsf(x: Array) -> Array:
    return log_ndtr(-x)


@_distribution
def ppf(q: Array) -> Array:
    return ndtri(q)


@_distribution
def isf(q: Array) -> Array:
    return -ndtri(q)


pdf = make_exp_function(logpdf)
