"""The generalized normal distribution, whose density falls as exp(-|x| ** beta)."""

import numpy as np

from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.primitives.special import igammac, lgamma
from pullback.primitives.transcendental import log
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logpdf", "pdf"]

_distribution = Distribution(optional_parameters=(), is_valid=lambda beta: beta > 0)


@_distribution
def logpdf(x: Array, beta: Array) -> Array:
    return log(beta / 2) - lgamma(1 / beta) - abs(x) ** beta


@_distribution
def cdf(x: Array, beta: Array) -> Array:
    power = abs(x) ** beta
    tail = where(power == np.inf, 0, 0.5 * igammac(1 / beta, power))
    middle = 0.5 + x * pdf(0, beta)  # `power` may underflow, and its derivative be 0 * inf.
    return where(power < 1e-30, middle, where(x < 0, tail, 1 - tail))


pdf = make_exp_function(logpdf)
