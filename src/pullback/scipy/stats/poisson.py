"""The Poisson distribution of mean `mu`."""

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.primitives.arithmetic import floor
from pullback.primitives.elementwise import where
from pullback.primitives.promotion import promote_operands
from pullback.primitives.shapes import iota
from pullback.primitives.special import LOG_ROOT_TAU, igammac, lgamma
from pullback.primitives.special.gammas import compute_gamma_logpdf
from pullback.primitives.transcendental import exp, log
from pullback.scipy.special.arguments import compute_in_float32
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "entropy", "logpmf", "pmf"]

_distribution = Distribution(low=0, optional_parameters=("loc",), is_valid=lambda mu: mu >= 0)


@_distribution
def logpmf(k: Array, mu: Array) -> Array:
    return compute_gamma_logpdf(k + 1, mu)


@_distribution
def cdf(k: Array, mu: Array) -> Array:
    return igammac(floor(k) + 1, mu)


@compute_in_float32
def entropy(mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The entropy in nats: a plain sum for small `mu`, and an asymptotic series for large."""
    mu, _ = jnp.broadcast_arrays(*promote_operands("poisson.entropy", mu, loc, inexact=True))
    limit, terms = (100, 200) if mu.dtype.itemsize == 8 else (12, 48)
    k, positive = iota(terms, mu.ndim, mu.ndim + 1, mu.dtype), where(mu == 0, 1, mu)[..., None]
    # This cancels only at a large `mu`, for which `logpmf` has a costlier formula.
    logs = k * log(positive) - lgamma(k + 1) - positive
    direct_sum = where(mu == 0, 0, -jnp.sum(exp(logs) * logs, -1))
    t = 1 / mu
    series = t * (1 / 12 + t * (1 / 24 + t * (19 / 360 + t * (9 / 80 + t * (863 / 2520)))))
    return where(mu < limit, direct_sum, log(mu) / 2 + (LOG_ROOT_TAU + 0.5) - series)


pmf = make_exp_function(logpmf)
