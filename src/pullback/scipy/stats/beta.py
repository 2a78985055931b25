"""The beta distribution."""

from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.primitives.special import betainc
from pullback.primitives.special.incomplete import compute_beta_logpdf
from pullback.scipy.stats.families import Distribution, make_exp_function
from pullback.scipy.stats.tails import compute_beta_log_tail, compute_beta_tail

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]

_distribution = Distribution(low=0, high=1, is_valid=lambda a, b: (a > 0) & (b > 0))


@_distribution
def logpdf(x: Array, a: Array, b: Array) -> Array:
    return compute_beta_logpdf(a, b, x)


@_distribution
def cdf(x: Array, a: Array, b: Array) -> Array:
    return betainc(a, b, x)


@_distribution
def sf(x: Array, a: Array, b: Array) -> Array:
    is_lower, tail = compute_beta_tail(a, b, x)
    return where(is_lower, 1 - tail, tail)


@_distribution
def logcdf(x: Array, a: Array, b: Array) -> Array:
    return compute_beta_log_tail(a, b, x, is_lower=True)


@_distribution
def logsf(x: Array, a: Array, b: Array) -> Array:
    return compute_beta_log_tail(a, b, x, is_lower=False)


pdf = make_exp_function(logpdf)
