"""The Laplace, or double exponential, distribution."""

import math

from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.primitives.transcendental import exp
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logpdf", "pdf"]

_distribution = Distribution()


@_distribution
def logpdf(x: Array) -> Array:
    return -abs(x) - math.log(2)


@_distribution
def cdf(x: Array) -> Array:
    tail = 0.5 * exp(-abs(x))
    return where(x < 0, tail, 1 - tail)


pdf = make_exp_function(logpdf)
