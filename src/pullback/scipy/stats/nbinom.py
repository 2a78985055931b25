"""The negative binomial distribution: failures before success number `n`."""

from pullback.core.array import Array
from pullback.primitives.transcendental import log1p
from pullback.scipy.stats.binom import compute_binomial_logpmf
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["logpmf", "pmf"]

_distribution = Distribution(
    low=0, optional_parameters=("loc",), is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1)
)


@_distribution
def logpmf(k: Array, n: Array, p: Array) -> Array:
    return compute_binomial_logpmf(n, k, p) - log1p(k / n)


pmf = make_exp_function(logpmf)
