"""The normal distribution, and the scaled error function that gives its tails."""

import functools
import math

import numpy as np

from pullback.core.array import Array
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import copysign, maximum, minimum, sqrt
from pullback.primitives.elementwise import Elementwise, scalar_like, where
from pullback.primitives.special.base import define_special
from pullback.primitives.special.elementary import evaluate_series
from pullback.primitives.special.gammas import LOG_ROOT_TAU
from pullback.primitives.special.rational import evaluate_rational
from pullback.primitives.transcendental import (
    erf,
    erfc,
    exp,
    expm1,
    log,
    log1p,
    wrap_scipy_function,
)

_ROOT_HALF = math.sqrt(0.5)
_LOG_2_LOW = 2.3190468138462996e-17
"""The rounding error of `math.log(2)`."""
_MIN_FITTED_LOG = -745
"""The approximation of ndtri's tail ends at the logarithm of the smallest float64."""


def _compute_erfcx_nonnegative(x: Array) -> Array:
    t = 1 / (x + 1)
    return t * evaluate_rational(coefficients.ERFCX, t)


def _compute_erfcx(x: Array) -> Array:
    erfcx_abs = _compute_erfcx_nonnegative(abs(x))
    return where(x < 0, 2 * exp(x * x) - erfcx_abs, erfcx_abs)


def compute_erfcx_remainder(x: Array) -> Array:
    """Return r in erfcx(x) = 1 / (sqrt(pi) (x + r)), for `x` > 3, by Laplace's continued fraction.

    The derivative of erfcx is -2 r erfcx(x), where 2 x erfcx(x) - 2 / sqrt(pi) would cancel.
    """
    t = 1 / x
    numerator, denominator = _expand_laplace_fraction(14 if x.real.dtype.itemsize == 4 else 40)
    return t * (evaluate_series(t * t, numerator) / evaluate_series(t * t, denominator))


@functools.cache
def _expand_laplace_fraction(depth: int) -> tuple[list[float], list[float]]:
    """Return (1/2) / (1 + (2/2) s / (1 + (3/2) s / ...)) as a ratio of polynomials in s."""
    numerator, denominator = np.zeros(1), np.ones(1)
    for k in range(depth, 0, -1):
        numerator, denominator = 0.5 * k * denominator, np.polyadd(denominator, [*numerator, 0])
    return numerator[::-1].tolist(), denominator[::-1].tolist()


def _differentiate_erfcx(x: Array, y: Array) -> Array:
    return 2 * where(x > 3, -compute_erfcx_remainder(x) * y, x * y - 1 / math.sqrt(math.pi))


def compute_gaussian(x: Array) -> Array:
    """Return exp(-x^2 / 2). Where it underflows, its derivatives are 0 and not 0 * inf."""
    return where(abs(x) > 40, 0, exp(-0.5 * x * x))


def _compute_log_ndtr(x: Array) -> Array:
    scaled, exponent = 0.5 * _compute_erfcx_nonnegative(abs(x) * _ROOT_HALF), -0.5 * x * x
    return where(x < 0, log(scaled) + exponent, log1p(-scaled * exp(exponent)))


def _differentiate_log_ndtr(x: Array, y: Array) -> Array:
    u = x * -_ROOT_HALF
    left_tail = math.sqrt(2) * compute_erfcx_remainder(u) - x
    return where(u > 3, left_tail, where(x > 40, 0, exp(-0.5 * x * x - LOG_ROOT_TAU - y)))


def _compute_ndtri(p: Array) -> Array:
    return _compute_quantile(p - 0.5, p * (1 - p), sqrt(-log(minimum(p, 1 - p))))


def _compute_quantile(offset: Array, variance: Array, root: Array) -> Array:
    """Return ndtri(p) from `offset` = p - 1/2, `variance` = p (1 - p) and `root` = sqrt(-log(min(p,
    1 - p))).
    """
    tail = where(
        root == np.inf, root, root * evaluate_rational(coefficients.NDTRI_TAIL, root - 1.5)
    )
    middle = offset * evaluate_rational(coefficients.NDTRI_MIDDLE, variance - 1 / 16)
    return where(variance < 1 / 16, copysign(tail, offset), middle)


def _compute_ndtri_exp(y: Array) -> Array:
    # log(2) is split into high and low parts, for relative accuracy where the result crosses 0.
    high = float(y.dtype.type(math.log(2)))
    offset = 0.5 * expm1((y + high) + (math.log(2) - high + _LOG_2_LOW))
    complement, is_far = -expm1(y), y < _MIN_FITTED_LOG
    logarithm = log(where(is_far, -y, complement))
    near = _compute_quantile(
        offset, (1 - complement) * complement, sqrt(-where(offset < 0, y, logarithm))
    )
    return where(y == -np.inf, y, where(is_far, _compute_asymptotic_quantile(-y, logarithm), near))


def _compute_asymptotic_quantile(h: Array, log_h: Array) -> Array:
    """Return the x at which the asymptotic series of log_ndtr equals `-h`.

    With x^2 = 2 h (1 - d), each fixed-point iteration on d gains three digits.
    """
    t, leading = 1 / h, 0.5 * (log_h + math.log(4 * math.pi))
    d = leading * t
    for _ in range(1 if h.dtype.itemsize == 4 else 4):
        s = 0.5 * t / (1 - d)
        log_correction = d * evaluate_series(d, [0.5 / k for k in range(1, 6)])
        d = (leading - log_correction + s * evaluate_series(s, [1, -5 / 2, 37 / 3, -353 / 4])) * t
    return -2 * sqrt(h * (0.5 - 0.5 * d))


def _compute_owens_t(h: Array, a: Array) -> Array:
    """Return T(h, a). T(h, a) + T(a h, 1 / a) has a closed form, so integrate only |a| <= 1."""
    h, abs_a = abs(h), abs(a)
    ah = where((h == 0) | (a == 0), 0, h * abs_a)
    integral = _integrate_owens_t(maximum(h, ah), minimum(h, ah), minimum(abs_a, 1 / abs_a))
    p, q = ndtr(-h), ndtr(-ah)
    return copysign(where(abs_a > 1, (p + q) * 0.5 - p * q - integral, integral), a)


def _multiply_limits(h: Array, a: Array) -> Array:
    """Return h * a, where 0 * inf is 0."""
    return where(((h == 0) & (abs(a) == np.inf)) | ((a == 0) & (abs(h) == np.inf)), 0, h * a)


def _integrate_owens_t(h: Array, ah: Array, a: Array) -> Array:
    """Integrate exp(-h^2 (1 + x^2) / 2) / (2 pi (1 + x^2)) from 0 to `a`, which is `ah / h`."""
    cutoff = scalar_like(h, 5.5 if h.dtype.itemsize == 4 else 8.3)
    ah, upper_limit = minimum(ah, cutoff), minimum(a, cutoff / h)
    decay, square, total = -0.5 * ah * ah, upper_limit * upper_limit, scalar_like(h, 0)
    for node, weight in zip(*coefficients.GAUSS_LEGENDRE[h.dtype.itemsize]):
        total = total + exp(decay * node**2) / (square * (node**2 / weight) + 1 / weight)
    return total * upper_limit * exp(-0.5 * h * h) * (1 / math.tau)


# fmt: off
erfcx: Elementwise = define_special("erfcx", wrap_scipy_function("erfcx"), _compute_erfcx,
_differentiate_erfcx)
ndtr = define_special(
    "ndtr", wrap_scipy_function("ndtr"), lambda x: 0.5 * erfc(x * -_ROOT_HALF),
    lambda x, y: compute_gaussian(x) * (1 / math.sqrt(math.tau)))
log_ndtr = define_special("log_ndtr", wrap_scipy_function("log_ndtr"), _compute_log_ndtr,
_differentiate_log_ndtr)
ndtri = define_special("ndtri", wrap_scipy_function("ndtri"), _compute_ndtri, lambda p,
y: exp(0.5 * y * y + LOG_ROOT_TAU))
ndtri_exp = define_special(  # SciPy's version is inaccurate near the median.
    "ndtri_exp", None, _compute_ndtri_exp, lambda y,
    x: math.sqrt(math.pi / 2) * erfcx(x * -_ROOT_HALF))
erfc_inv = define_special(
    "erfc_inv", wrap_scipy_function("erfcinv"),
    lambda y: _ROOT_HALF * _compute_quantile(
        0.5 - 0.5 * y, 0.25 * y * (2 - y), sqrt(math.log(2) - log(minimum(y, 2 - y)))),
    lambda y, x: -math.sqrt(math.pi) / 2 * exp(x * x))
owens_t = define_special(
    "owens_t", wrap_scipy_function("owens_t"), _compute_owens_t,
    lambda h, a, y:
        compute_gaussian(h) * erf(_multiply_limits(h, a) * _ROOT_HALF) / -math.sqrt(8 * math.pi),
    lambda h, a, y: where(
        abs(a) == np.inf, 0,
        compute_gaussian(h) * compute_gaussian(_multiply_limits(h, a)) / (math.tau * (1 + a * a))))
# fmt: on
