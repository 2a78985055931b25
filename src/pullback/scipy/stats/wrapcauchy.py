"""The Cauchy distribution, wrapped onto the angles from 0 to 2 pi."""

import math

from pullback.core.array import Array
from pullback.primitives.transcendental import log, sin
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["logpdf", "pdf"]

_distribution = Distribution(
    low=0, high=math.tau, optional_parameters=(), is_valid=lambda c: (c > 0) & (c < 1)
)


@_distribution
def logpdf(x: Array, c: Array) -> Array:
    denominator = (1 - c) ** 2 + 4 * c * sin(x / 2) ** 2
    return log((1 - c) * (1 + c) / (math.tau * denominator))


pdf = make_exp_function(logpdf)
