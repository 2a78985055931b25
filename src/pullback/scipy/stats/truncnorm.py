"""The normal distribution, cut off at `a` and `b` standard deviations from `loc`."""

import math

import numpy as np

from pullback.core.array import Array
from pullback.primitives.derivative_rules import define_function
from pullback.primitives.elementwise import Rule, scalar_like, stop_gradient, where
from pullback.primitives.special import define_special, erfcx, log_ndtr, ndtri_exp
from pullback.primitives.transcendental import erf, erf_inv, exp, log, log1p
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution(low=lambda a, b: a, high=lambda a, b: b, is_valid=lambda a, b: a < b)
_SQRT_HALF = math.sqrt(0.5)
_MAX_RESOLVED_BOUND = 1e10
"""On an interval further than this from 0, every interior quantile rounds to the nearer bound."""


def _mask_infinite_bounds(*bounds: Array) -> list[Array]:
    """Drop the tangents of infinite `bounds`, which may be infinite and multiply a slope of 0."""
    return [where(abs(x) == np.inf, stop_gradient(x), x) for x in bounds]


def _mirror_interval(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the interval from `a` to `b`, negated if it lies left of 0."""
    is_left = (a < 0) & (b <= 0)
    return where(is_left, -b, a), where(is_left, -a, b)


def _get_mode(a: Array, b: Array) -> Array:
    """Return the distance from 0 to the interval [a, b]."""
    low, _ = _mirror_interval(a, b)
    return where(low >= 0, low, 0)


def _compute_log_ratio(x: Array, reference: Array) -> Array:
    """Return the logarithm of the normal density at `x` over that at `reference` >= 0."""
    return (reference - abs(x)) * (0.5 * reference + 0.5 * abs(x))


def _compute_density_ratio(x: Array, reference: Array) -> Array:
    log_ratio = _compute_log_ratio(x, reference)
    return where(log_ratio < -800, 0, exp(log_ratio))  # An infinite `x` has derivatives of 0.


def _compute_erf(x: Array) -> Array:
    return where(x > 40, 1, where(x < -40, -1, erf(x * _SQRT_HALF)))


def _compute_scaled_tail(x: Array, reference: Array) -> Array:
    """Return erfc(x / sqrt(2)) exp(reference^2 / 2), for `x` >= `reference` >= 0."""
    return where(x == np.inf, 0, erfcx(x * _SQRT_HALF) * _compute_density_ratio(x, reference))


def _compute_scaled_mass(a: Array, b: Array) -> Array:
    """Return the normal probability from `a` to `b`, over the largest density in that interval."""
    low, high = _mirror_interval(a, b)
    tails = erfcx(low * _SQRT_HALF) - _compute_scaled_tail(high, low)
    wide = math.sqrt(math.pi / 2) * where(low >= 0, tails, _compute_erf(high) - _compute_erf(low))
    is_narrow = (low >= 0) & ((high - low) * (high + 1) < 0.5)
    return where(is_narrow, _integrate_taylor_series(low, high - low), wide)


def _integrate_taylor_series(low: Array, width: Array) -> Array:
    """Return the scaled mass of a narrow interval, by Hermite polynomials at its midpoint."""
    radius = 0.5 * width
    linear_term, quadratic_term = (low + radius) * radius, radius * radius
    previous, term, total = scalar_like(low, 1), linear_term, scalar_like(low, 1)
    for n in range(2, 7 if low.dtype.itemsize == 4 else 17):
        previous, term = term, linear_term * term - (n - 1) * quadratic_term * previous
        if n % 2 == 0:
            total = total + term * (1 / math.factorial(n + 1))
    return width * exp(0.5 * quadratic_term - linear_term) * total


def _factor_cdf(x: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Return (factor, exponent), where cdf = factor * exp(exponent) and `factor` cannot
    underflow.
    """
    factor = _compute_scaled_mass(a, x) / _compute_scaled_mass(a, b)
    return factor, _compute_log_ratio(_get_mode(a, x), _get_mode(a, b))


def _evaluate_cdf(x: Array, a: Array, b: Array) -> Array:
    factor, exponent = _factor_cdf(x, a, b)
    y = factor * exp(exponent)
    return where(y > 1, 1, y)


def _evaluate_logcdf(x: Array, a: Array, b: Array) -> Array:
    (factor, exponent), complement = _factor_cdf(x, a, b), _evaluate_cdf(-x, -b, -a)
    return where(complement < 0.5, log1p(-complement), log(factor) + exponent)


def _evaluate_logpdf(x: Array, a: Array, b: Array) -> Array:
    return _compute_log_ratio(x, _get_mode(a, b)) - log(_compute_scaled_mass(a, b))


def _compute_density(x: Array, a: Array, b: Array, weight: Array | float = 1) -> Array:
    """Return `weight` times the density at `x`, without overflow if `weight` is 0."""
    return weight * _compute_density_ratio(x, _get_mode(a, b)) / _compute_scaled_mass(a, b)


# Differentiating the formulas would subtract infinities, or terms that nearly cancel.
# fmt: off
_compute_cdf: Rule = define_function(
    "truncnorm_cdf", _evaluate_cdf,
    lambda x, a, b, y: _compute_density(x, a, b),
    lambda x, a, b, y: -_compute_density(a, a, b, _compute_cdf(-x, -b, -a)),
    lambda x, a, b, y: -_compute_density(b, a, b, y))
_compute_logcdf = define_function(
    "truncnorm_logcdf", _evaluate_logcdf,
    lambda x, a, b, y: _compute_density(x, a, x),
    lambda x, a, b, y: -_compute_density(a, a, x, _compute_cdf(-x, -b, -a)),
    lambda x, a, b, y: -_compute_density(b, a, b))
_compute_logpdf = define_function(
    "truncnorm_logpdf", _evaluate_logpdf,
    lambda x, a, b, y: -x,
    lambda x, a, b, y: _compute_density(a, a, b),
    lambda x, a, b, y: -_compute_density(b, a, b))
# fmt: on


@_distribution
def logpdf(x: Array, a: Array, b: Array) -> Array:
    return _compute_logpdf(x, *_mask_infinite_bounds(a, b))


@_distribution
def cdf(x: Array, a: Array, b: Array) -> Array:
    return _compute_cdf(x, *_mask_infinite_bounds(a, b))


@_distribution
def sf(x: Array, a: Array, b: Array) -> Array:
    return _compute_cdf(-x, *_mask_infinite_bounds(-b, -a))


@_distribution
def logcdf(x: Array, a: Array, b: Array) -> Array:
    return _compute_logcdf(x, *_mask_infinite_bounds(a, b))


@_distribution
def logsf(x: Array, a: Array, b: Array) -> Array:
    return _compute_logcdf(-x, *_mask_infinite_bounds(-b, -a))


def _compute_quantile(q: Array, a: Array, b: Array) -> Array:
    """Solve ndtr(x) = (1 - q) ndtr(a) + q ndtr(b) for x. A positive x is found by symmetry."""
    central = (1 - q) * _compute_erf(a) + q * _compute_erf(b)
    is_right = central > 0
    low, high = log_ndtr(where(is_right, -b, a)), log_ndtr(where(is_right, -a, b))
    below, above = where(is_right, 1 - q, q), where(is_right, q, 1 - q)
    x = ndtri_exp(high + log(below + above * exp(low - high)))
    x = where(abs(central) < 0.5, math.sqrt(2) * erf_inv(central), where(is_right, -x, x))
    x = where(a > _MAX_RESOLVED_BOUND, a, where(b < -_MAX_RESOLVED_BOUND, b, x))
    x = where(q == 0, a, where(q == 1, b, where(x < a, a, where(x > b, b, x))))
    return where(q == q, x, q)


def _compute_inverse_density(q: Array, a: Array, b: Array, x: Array) -> Array:
    """Return the density at the mode over that at the quantile `x`.

    In a tail the exponential would magnify the rounding of `x`, so the ratio is found from `q`.
    """
    (_, high), mode = _mirror_interval(a, b), _get_mode(a, b)
    near_weight, far_weight = where(a < 0, q, 1 - q), where(a < 0, 1 - q, q)
    tail = near_weight * erfcx(mode * _SQRT_HALF) + far_weight * _compute_scaled_tail(high, mode)
    is_tail = (mode > 1) & (abs(x) < np.inf)
    return where(is_tail, erfcx(abs(x) * _SQRT_HALF) / tail, exp(-_compute_log_ratio(x, mode)))


def _differentiate_bound(bound: Array, weight: Array, inverse_density: Array, mode: Array) -> Array:
    """Return a quantile's derivative in the `bound` whose ndtr has the coefficient `weight`."""
    ratio = _compute_density_ratio(bound, mode)
    is_infinite = abs(inverse_density) == np.inf  # Only at a bound that is far or infinite.
    return where(is_infinite, weight * (weight == 1), weight * ratio * inverse_density)


# fmt: off
_quantile = define_special(
    "truncnorm_quantile", None, _compute_quantile,
    lambda q, a, b, x: _compute_scaled_mass(a, b) * _compute_inverse_density(q, a, b, x),
    lambda q, a, b, x:
        _differentiate_bound(a, 1 - q, _compute_inverse_density(q, a, b, x), _get_mode(a, b)),
    lambda q, a, b, x:
        _differentiate_bound(b, q, _compute_inverse_density(q, a, b, x), _get_mode(a, b)))
# fmt: on


@_distribution
def ppf(q: Array, a: Array, b: Array) -> Array:
    return _quantile(q, *_mask_infinite_bounds(a, b))


@_distribution
def isf(q: Array, a: Array, b: Array) -> Array:
    return -_quantile(q, *_mask_infinite_bounds(-b, -a))


pdf = make_exp_function(logpdf)
