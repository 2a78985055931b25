"""The hypergeometric functions, and the Legendre functions of spherical harmonics.

Their formulas need loops, and so are in `backends/cpu/rewrites/special`.
"""

from typing import Any

import numpy as np

from pullback.core.array import Array, Values
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import Rule, where
from pullback.primitives.special.base import (
    CallbackFunction,
    define_callback,
    define_finite_difference,
    get_infinite_distance,
    get_pole_distance,
)
from pullback.primitives.transcendental import sin, wrap_scipy_function

_MAX_DEGREE = 10**7


def _make_hyp1f1_derivative(operand_index: int) -> Rule:
    singularity_distances = get_infinite_distance, get_pole_distance, get_infinite_distance
    return lambda a, b, x, y: define_finite_difference(
        hyp1f1, operand_index, singularity_distances
    )(a, b, x)


def _make_hyp2f1_derivative(operand_index: int) -> Rule:
    singularity_distances = (
        get_infinite_distance,
        get_infinite_distance,
        get_pole_distance,
        lambda x: 1 - x,
    )
    return lambda a, b, c, x, y: define_finite_difference(
        hyp2f1, operand_index, singularity_distances
    )(a, b, c, x)


def _scale_derivative(numerator: Array, denominator: Array, shifted: Array) -> Array:
    """Return numerator / denominator * shifted, or 0 where `numerator` is 0: a constant series."""
    derivative = numerator / denominator * shifted
    is_indeterminate = (numerator == 0) & ((denominator == 0) | (abs(shifted) == np.inf))
    return where(is_indeterminate, 0, derivative)


def _compute_hyp2f1_numpy(a: Values, b: Values, c: Values, x: Values) -> Any:
    """Evaluate SciPy's hyp2f1, replacing its NaNs for polynomials of degree above 10,000."""
    y = np.array(wrap_scipy_function("hyp2f1")(a, b, c, x))
    if np.isnan(y).any():
        a, b, c, x = np.broadcast_arrays(a, b, c, x)
        is_swapped = (b <= 0) & (b == np.floor(b)) & ~((b < a) & (a <= 0) & (a == np.floor(a)))
        a, b = np.where(is_swapped, b, a), np.where(is_swapped, a, b)
        is_polynomial = (a <= 0) & (a == np.floor(a)) & ((c != np.floor(c)) | (c > 0) | (c <= a))
        for i in np.flatnonzero(np.isnan(y) & is_polynomial & np.isfinite(a + b + c + x)):
            y.flat[i] = _evaluate_polynomial(*[float(operand.flat[i]) for operand in (a, b, c, x)])
    return y


def _evaluate_polynomial(a: float, b: float, c: float, x: float) -> float:
    """Return hyp2f1 for a negative integer `a`, or NaN if that takes over `_MAX_DEGREE` steps."""
    k = np.arange(min(-a, 1000))
    terms = np.cumprod((a + k) * (b + k) / ((c + k) * (k + 1)) * x)
    magnitude, total = np.abs(terms).sum(), 1 + float(terms.sum())
    if c > 0 and magnitude < 1e3 * abs(total) and not np.abs(terms[-1:]).sum() > 1e-20 * abs(total):
        return total
    if a < c - b <= 0 and (c - b).is_integer() and x < 1:
        # Here the recurrence is unstable, but Euler's transformation has a lower degree.
        return float(np.exp((c - a - b) * np.log1p(-x))) * _evaluate_polynomial(c - b, c - a, c, x)
    if -a > _MAX_DEGREE:
        return np.nan
    value, difference = 1.0, 0.0
    for degree in range(int(-a)):  # DLMF 15.5.11, for the differences between degrees.
        difference = (degree * (1 - x) * difference - b * x * value) / (c + degree)
        value += difference
    return value


def _compute_legendre_numpy(n: Values, m: Values, theta: Values) -> Any:
    return wrap_scipy_function("sph_legendre_p")(n.astype(int), m.astype(int), theta)[0]


def _differentiate_legendre(n: Array, m: Array, theta: Array, y: Array) -> Array:
    up = sqrt(abs((n - m) * (n + m + 1))) * sph_legendre(n, m + 1, theta)
    down = sqrt(abs((n + m) * (n - m + 1))) * sph_legendre(n, m - 1, theta)
    return where(sin(theta) < 0, down - up, up - down) / 2  # It is a function of cos(theta).


# fmt: off
hyp1f1: CallbackFunction = define_callback(
    "hyp1f1", wrap_scipy_function("hyp1f1"), _make_hyp1f1_derivative(0), _make_hyp1f1_derivative(1),
    lambda a, b, x, y: _scale_derivative(a, b, hyp1f1(a + 1, b + 1, x)))
hyp2f1: CallbackFunction = define_callback(
    "hyp2f1", _compute_hyp2f1_numpy, _make_hyp2f1_derivative(0), _make_hyp2f1_derivative(1),
    _make_hyp2f1_derivative(2),
    lambda a, b, c, x, y: _scale_derivative(a * b, c, hyp2f1(a + 1, b + 1, c + 1, x)))
sph_legendre: CallbackFunction = define_callback(
    "sph_legendre", _compute_legendre_numpy, None, None, _differentiate_legendre)
# fmt: on
