"""The multivariate normal distribution."""

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.primitives.linalg.operands import solve_system
from pullback.primitives.linalg.solvers import TriangularSolve
from pullback.primitives.promotion import promote
from pullback.primitives.special import LOG_ROOT_TAU
from pullback.primitives.transcendental import log
from pullback.scipy.special.arguments import compute_in_float32
from pullback.scipy.stats import norm
from pullback.scipy.stats.families import make_exp_function

__all__ = ["logpdf", "pdf"]


@compute_in_float32
def logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: None = None) -> Array:
    """The logarithm of the density. A scalar `cov` stands for that multiple of the identity."""
    if allow_singular:
        message = "multivariate_normal cannot take a singular covariance."
        raise make_error(NotImplementedError, message, fix="Add a small multiple of the identity.")
    x, mean, cov = promote("multivariate_normal.logpdf", x, mean, cov, inexact=True)
    if mean.ndim == 0 or cov.ndim == 0:
        independent = norm.logpdf(x, mean, jnp.sqrt(cov))
        return jnp.sum(independent, -1) if mean.ndim else independent
    size = mean.shape[-1]
    if cov.shape[-2:] != (size, size) or x.shape[-1:] not in ((), (1,), (size,)):
        message = f"multivariate_normal needs x as [..., {size}] and cov as [..., {size}, {size}]."
        details = (
            describe_operand(x, "x"),
            describe_operand(mean, "mean"),
            describe_operand(cov, "cov"),
        )
        raise make_error(
            ValueError, message, *details, fix="For a vector of variances, use jnp.diag(cov)."
        )
    cholesky_factor, offsets = jnp.linalg.cholesky(cov), x - mean
    solver = TriangularSolve(is_lower=True)
    whitened = solve_system(
        "multivariate_normal.logpdf", solver, cholesky_factor, offsets, is_vector=True
    )
    half_log_det = jnp.sum(log(jnp.diagonal(cholesky_factor, axis1=-2, axis2=-1)), -1)
    return -0.5 * jnp.sum(whitened**2, -1) - half_log_det - size * LOG_ROOT_TAU


pdf = make_exp_function(logpdf)
