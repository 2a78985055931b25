"""The Gumbel distribution of maxima, whose long tail is on the right."""

import numpy as np

from pullback.core.array import Array
from pullback.nn import log1mexp
from pullback.primitives.elementwise import where
from pullback.primitives.transcendental import exp, expm1, log
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution()


@_distribution
def logpdf(x: Array) -> Array:
    return where(x == -np.inf, -np.inf, -x - exp(-x))


@_distribution
def logcdf(x: Array) -> Array:
    return -exp(-x)


@_distribution
def sf(x: Array) -> Array:
    return where(x < -10, 1, -expm1(-exp(-x)))  # Further on, its derivative would be 0 * inf.


@_distribution
def logsf(x: Array) -> Array:
    # Beyond these limits exp(-x) may underflow or overflow.
    return where(x > 40, -x, where(x < -10, 0, log1mexp(exp(-x))))


@_distribution
def ppf(p: Array) -> Array:
    return -log(-log(p))


pdf = make_exp_function(logpdf)
cdf = make_exp_function(logcdf)
