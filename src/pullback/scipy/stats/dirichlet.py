"""The Dirichlet distribution."""

import numpy as np

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.primitives.elementwise import where
from pullback.primitives.promotion import promote
from pullback.primitives.special import lgamma, xlogy
from pullback.scipy.special.arguments import compute_in_float32
from pullback.scipy.stats.families import make_exp_function

__all__ = ["logpdf", "pdf"]


@compute_in_float32
def logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The logarithm of the density. Components lie along axis 0; the last may be omitted."""
    x, alpha = promote("dirichlet.logpdf", x, alpha, inexact=True)
    if alpha.ndim != 1 or x.ndim == 0 or len(alpha) - len(x) not in (0, 1):
        message = "dirichlet needs a vector `alpha`, and as many rows of `x` or one fewer."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "x"),
            describe_operand(alpha, "alpha"),
            fix="Transpose a batch of points: x.T.",
        )
    if len(x) < len(alpha):
        x = jnp.concatenate([x, 1 - jnp.sum(x, 0, keepdims=True)])
    powers = jnp.expand_dims(alpha - 1, tuple(range(1, x.ndim)))
    log_density = jnp.sum(xlogy(powers, x), 0) + lgamma(jnp.sum(alpha)) - jnp.sum(lgamma(alpha))
    is_outside = (abs(jnp.sum(x, 0) - 1) >= 1e-6) | jnp.any(x < 0, 0)
    return where(jnp.all(alpha > 0), where(is_outside, -np.inf, log_density), np.nan)


pdf = make_exp_function(logpdf)
