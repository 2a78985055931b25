"""The logistic distribution."""

from pullback.core.array import Array
from pullback.nn import log_sigmoid, sigmoid
from pullback.scipy.special import logit
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "isf", "logpdf", "pdf", "ppf", "sf"]

_distribution = Distribution()


@_distribution
def logpdf(x: Array) -> Array:
    return -abs(x) + 2 * log_sigmoid(abs(x))


@_distribution
def cdf(x: Array) -> Array:
    return sigmoid(x)


@_distribution
def sf(x: Array) -> Array:
    return sigmoid(-x)


@_distribution
def ppf(x: Array) -> Array:
    return logit(x)


@_distribution
def isf(x: Array) -> Array:
    return -logit(x)


pdf = make_exp_function(logpdf)
