"""The exponential distribution, whose mean is loc + scale."""

from pullback.core.array import Array
from pullback.nn import log1mexp
from pullback.primitives.transcendental import expm1, log1p
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution(low=0)


@_distribution
def logpdf(x: Array) -> Array:
    return -x


@_distribution
def cdf(x: Array) -> Array:
    return -expm1(-x)


@_distribution
def logcdf(x: Array) -> Array:
    return log1mexp(x)


@_distribution
def logsf(x: Array) -> Array:
    return -x


@_distribution
def ppf(q: Array) -> Array:
    return -log1p(-q)


pdf = make_exp_function(logpdf)
sf = make_exp_function(logsf)
