"""The geometric distribution: trials up to and including the first success."""

from pullback.core.array import Array
from pullback.primitives.special import xlog1py
from pullback.primitives.transcendental import log
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["logpmf", "pmf"]

_distribution = Distribution(
    low=1, optional_parameters=("loc",), is_valid=lambda p: (p > 0) & (p <= 1)
)


@_distribution
def logpmf(k: Array, p: Array) -> Array:
    return xlog1py(k - 1, -p) + log(p)


pmf = make_exp_function(logpmf)
