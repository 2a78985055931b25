"""The multinomial distribution: the counts of each outcome in `n` trials."""

import numpy as np

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.primitives.elementwise import where
from pullback.primitives.promotion import promote_operands
from pullback.primitives.special import lgamma, xlogy
from pullback.scipy.special.arguments import compute_in_float32, require_integer_array
from pullback.scipy.stats.families import is_probability, make_exp_function

__all__ = ["logpmf", "pmf"]


@compute_in_float32
def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The logarithm of the probability of the counts `x`, which lie along the last axis."""
    x, n = (
        require_integer_array("multinomial", "x", x),
        require_integer_array("multinomial", "n", n),
    )
    (p,) = promote_operands("multinomial.logpmf", p, inexact=True)
    counts, p = promote_operands("multinomial.logpmf", x.astype(p.dtype), p)
    mass = lgamma(n.astype(p.dtype) + 1) + jnp.sum(xlogy(counts, p) - lgamma(counts + 1), -1)
    mass = where((jnp.sum(x, -1) == n) & jnp.all(x >= 0, -1), mass, -np.inf)
    return where((n >= 0) & jnp.all(is_probability(jnp.atleast_1d(p)), -1), mass, np.nan)


pmf = make_exp_function(logpmf)
