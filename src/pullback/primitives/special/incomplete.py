"""The incomplete gamma and beta functions, their inverses, and their derivatives.

Compiled code evaluates them by the continued fractions in `backends/cpu/rewrites/special`.
"""

import functools
import math

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import Constant
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.derivative_rules import widen_halves
from pullback.primitives.elementwise import Rule, where
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import broadcast_to, expand_dims
from pullback.primitives.special.base import (
    CallbackFunction,
    define_callback,
    define_finite_difference,
    get_pole_distance,
)
from pullback.primitives.special.elementary import exp_with_zero_limit
from pullback.primitives.special.entropy import compute_log_quotient, xlog1py, xlogy
from pullback.primitives.special.gammas import betaln, compute_gamma_logpdf, digamma, lgamma
from pullback.primitives.transcendental import exp, expm1, log, log1p, power, wrap_scipy_function

_MAX_SINGULAR_SHAPE = 16
"""With a larger shape, the first 14 derivatives of a density are 0 at the endpoint."""


def compute_gamma_density(a: Array, x: Array) -> Array:
    """Return the gamma pdf. Near 0 it uses `power`, whose derivatives are stable there."""
    near = power(x, a - 1) * exp(-x - lgamma(a))
    is_near = (x >= 0) & (x < 1) & (a < _MAX_SINGULAR_SHAPE)
    return where(is_near, near, exp_with_zero_limit(compute_gamma_logpdf(a, x)))


def compute_beta_logpdf(a: Array, b: Array, x: Array) -> Array:
    return xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)


def _compute_beta_density(a: Array, b: Array, x: Array) -> Array:
    is_a_small, is_b_small = a < _MAX_SINGULAR_SHAPE, b < _MAX_SINGULAR_SHAPE
    is_direct = (is_a_small | (x == 1)) & (is_b_small | (x == 0)) & (x >= 0) & (x <= 1)
    log_scale, limit = -betaln(a, b), math.log(dtypes.finfo(x.dtype).max) - 1
    scale = exp(where(log_scale > limit, limit, log_scale))  # Beyond it, `direct` is 0 or unused.
    direct = power(x, a - 1) * power(1 - x, b - 1) * scale
    return where(is_direct, direct, exp_with_zero_limit(compute_beta_logpdf(a, b, x)))


@widen_halves
def differentiate_gamma_quantile(a: Array, x: Array) -> Array:
    """Return dx/da at a fixed igamma(a, x): the reparameterization gradient of a gamma sample."""
    derivative = where(
        x < 1, _differentiate_quantile_by_series(a, x), _differentiate_quantile_by_quadrature(a, x)
    )
    # For large `a`, log(x) and digamma(a) cancel. Temme's expansion, DLMF 8.12, holds x / a fixed.
    ratio = x / a
    asymptotic = where(ratio > 0, ratio * compute_log_quotient(ratio), 0) * (1 + 1 / (6 * a))
    derivative = where(
        (a > (3e4 if x.dtype.itemsize == 4 else 1e12)) & (x >= 1), asymptotic, derivative
    )
    return where(a > 0, where((x == 0) | (x == np.inf), 0, derivative), np.nan)


def _differentiate_quantile_by_series(a: Array, x: Array) -> Array:
    """Sum x^(n + 1) / (a (a + 1) ... (a + n)) (digamma(a + n + 1) - log(x)) over n."""
    term, log_difference = x / a, digamma(a + 1) - log(x)
    total = term * log_difference
    for n in range(1, 11 if x.dtype.itemsize == 4 else 19):
        inverse = 1 / (a + n)
        term, log_difference = term * x * inverse, log_difference + inverse
        total = total + term * log_difference
    return total


def _differentiate_quantile_by_quadrature(a: Array, x: Array) -> Array:
    """Integrate (log(t) - digamma(a)) density(t) / density(x) over t, from `x` into one tail.

    The tail is the one in which the integrand keeps its sign. With t = x exp(s), the Gauss-Legendre
    rule spans the s over which the log density, a s - x expm1(s), falls by `log_decay`.
    """
    log_difference = log(x) - digamma(a)
    log_decay, node_count = (19, 18) if x.dtype.itemsize == 4 else (40, 44)
    # These are bounds on that s, from exp(s) > 1 + s + s^2 / 2 and exp(-s) > (2 - s) / (2 + s).
    upper_bound = 2 * log_decay / (x - a + sqrt((x - a) ** 2 + 2 * log_decay * x))
    linear_coefficient = a - x - 0.5 * log_decay
    lower_bound = (
        2
        * log_decay
        / (linear_coefficient + sqrt(linear_coefficient * linear_coefficient + 2 * log_decay * a))
    )
    s_limit = where(log_difference < 0, -lower_bound, log1p((log_decay + a * upper_bound) / x))
    nodes, weights = _make_gauss_legendre_rule(node_count, x.dtype)
    a, x, log_difference, s_limit = (
        expand_dims(broadcast_to(operand, log_difference.shape), [log_difference.ndim])
        for operand in (a, x, log_difference, s_limit)
    )
    s = s_limit * nodes()
    terms = x * s_limit * (log_difference + s) * exp(a * s - x * expm1(s)) * weights()
    return reduce("add", terms, [terms.ndim - 1])


@functools.cache
def _make_gauss_legendre_rule(count: int, dtype: dtypes.DType) -> list[Constant]:
    """Return the nodes and weights of the `count`-point Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return [Constant.from_values(row, dtype) for row in ((nodes + 1) / 2, weights / 2)]


@widen_halves
def igamma_grad_a(a: Array, x: Array) -> Array:
    return -differentiate_gamma_quantile(a, x) * where(x == 0, 0, compute_gamma_density(a, x))


def _make_betainc_derivative(operand_index: int) -> Rule:
    singularity_distances = get_pole_distance, get_pole_distance, lambda x: np.minimum(x, 1 - x)
    return lambda a, b, x, y: define_finite_difference(
        betainc, operand_index, singularity_distances
    )(a, b, x)


def _make_betaincinv_derivative(operand_index: int) -> Rule:
    return lambda a, b, y, x: where(
        (x == 0) | (x == 1),
        0,
        -_make_betainc_derivative(operand_index)(a, b, x, y) / _compute_beta_density(a, b, x),
    )


# fmt: off
igamma = define_callback(
    "igamma", wrap_scipy_function("gammainc"),
    lambda a, x, y: igamma_grad_a(a, x), lambda a, x, y: compute_gamma_density(a, x))
igammac = define_callback(
    "igammac", wrap_scipy_function("gammaincc"),
    lambda a, x, y: -igamma_grad_a(a, x), lambda a, x, y: -compute_gamma_density(a, x))
betainc: CallbackFunction = define_callback(
    "betainc", wrap_scipy_function("betainc"),
    _make_betainc_derivative(0), _make_betainc_derivative(1), lambda a, b, x,
    y: _compute_beta_density(a, b, x))
igamma_inv = define_callback(
    "igamma_inv", wrap_scipy_function("gammaincinv"),
    lambda a, y, x: differentiate_gamma_quantile(a, x), lambda a, y,
    x: 1 / compute_gamma_density(a, x))
igammac_inv = define_callback(
    "igammac_inv", wrap_scipy_function("gammainccinv"),
    lambda a, y, x: differentiate_gamma_quantile(a, x), lambda a, y,
    x: -1 / compute_gamma_density(a, x))
betainc_inv = define_callback(
    "betainc_inv", wrap_scipy_function("betaincinv"),
    _make_betaincinv_derivative(0), _make_betaincinv_derivative(1), lambda a, b, y,
    x: 1 / _compute_beta_density(a, b, x))
# fmt: on
