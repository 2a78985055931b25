"""The Bernoulli distribution: 1 with probability `p`, and otherwise 0."""

import numpy as np

from pullback.core.array import Array
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.special import xlog1py, xlogy
from pullback.scipy.stats.families import Distribution, is_probability, make_exp_function

__all__ = ["cdf", "logpmf", "pmf", "ppf"]

_distribution = Distribution(low=0, high=1, optional_parameters=("loc",), is_valid=is_probability)


@_distribution
def logpmf(k: Array, p: Array) -> Array:
    return xlogy(k, p) + xlog1py(1 - k, -p)


@Distribution(low=0, optional_parameters=(), is_valid=is_probability)
def cdf(k: Array, p: Array) -> Array:
    return where(k == k, where(k < 1, 1 - p, 1), np.nan)


@Distribution(low=0, optional_parameters=(), is_valid=is_probability)
def ppf(q: Array, p: Array) -> Array:
    return where(q <= 1 - p, scalar_like(q, 0), 1)


pmf = make_exp_function(logpmf)
