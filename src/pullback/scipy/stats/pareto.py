"""The Pareto distribution, whose tail falls as x ** -b."""

from pullback.core.array import Array
from pullback.nn import log1mexp
from pullback.primitives.transcendental import exp, expm1, log, log1p
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution(low=1, is_valid=lambda b: b > 0)


@_distribution
def logpdf(x: Array, b: Array) -> Array:
    return log(b) - (b + 1) * log(x)


@_distribution
def cdf(x: Array, b: Array) -> Array:
    return -expm1(-b * log(x))


@_distribution
def logcdf(x: Array, b: Array) -> Array:
    return log1mexp(b * log(x))


@_distribution
def logsf(x: Array, b: Array) -> Array:
    return -b * log(x)


@_distribution
def ppf(q: Array, b: Array) -> Array:
    return exp(-log1p(-q) / b)


pdf = make_exp_function(logpdf)
sf = make_exp_function(logsf)
