"""The uniform distribution on [loc, loc + scale]."""

from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logpdf", "pdf", "ppf"]

_distribution = Distribution(low=0, high=1)


@_distribution
def logpdf(x: Array) -> Array:
    return where(x == x, 0, x)


@_distribution
def cdf(x: Array) -> Array:
    return x


@_distribution
def ppf(q: Array) -> Array:
    return q


pdf = make_exp_function(logpdf)
