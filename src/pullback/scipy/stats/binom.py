"""The binomial distribution: successes in `n` trials of probability `p`."""

from pullback.core.array import Array
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import where
from pullback.primitives.special import xlog1py, xlogy
from pullback.primitives.special.gammas import compute_scaled_factorial
from pullback.primitives.transcendental import log
from pullback.scipy.stats.families import Distribution, is_count, is_probability, make_exp_function

__all__ = ["logpmf", "pmf"]

_distribution = Distribution(
    low=0,
    high=lambda n, p: n,
    optional_parameters=("loc",),
    is_valid=lambda n, p: is_count(n) & is_probability(p),
)


def compute_binomial_logpmf(successes: Array, failures: Array, p: Array) -> Array:
    """Evaluate Stirling's formula, with powers grouped to avoid cancellation at large counts."""
    n = successes + failures

    def compute_log_power(count: Array, probability: Array) -> Array:
        """The linear terms of the two calls sum to 1, and cancel the rounding of `ratio`."""
        ratio = probability * ((n + 1) / (count + 1))
        return count * log(ratio) - (count + 1) * (ratio - 1)

    scale = compute_scaled_factorial(n) / (
        compute_scaled_factorial(successes) * compute_scaled_factorial(failures)
    )
    y = compute_log_power(successes, p) + compute_log_power(failures, 1 - p) - 1
    y = y + log(scale * sqrt((n + 1) / (successes + 1) / (failures + 1)))
    return where(successes == 0, xlog1py(n, -p), where(failures == 0, xlogy(n, p), y))


@_distribution
def logpmf(k: Array, n: Array, p: Array) -> Array:
    return compute_binomial_logpmf(k, n - k, p)


pmf = make_exp_function(logpmf)
