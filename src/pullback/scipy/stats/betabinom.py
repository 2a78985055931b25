"""The binomial distribution whose probability is drawn from beta(a, b)."""

from pullback.core.array import Array
from pullback.primitives.special import betaln
from pullback.primitives.transcendental import log1p
from pullback.scipy.stats.families import Distribution, is_count, make_exp_function

__all__ = ["logpmf", "pmf"]

_distribution = Distribution(
    low=0,
    high=lambda n, a, b: n,
    optional_parameters=("loc",),
    is_valid=lambda n, a, b: is_count(n) & (a > 0) & (b > 0),
)


@_distribution
def logpmf(k: Array, n: Array, a: Array, b: Array) -> Array:
    log_binomial = -log1p(n) - betaln(k + 1, n - k + 1)
    return log_binomial + betaln(k + a, n - k + b) - betaln(a, b)


pmf = make_exp_function(logpmf)
