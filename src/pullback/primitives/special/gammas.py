"""The gamma function, its ratios, and the derivatives of its logarithm."""

import math
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import copysign, floor, maximum, minimum, rint, sqrt
from pullback.primitives.elementwise import Elementwise, scalar_like, where
from pullback.primitives.special.base import (
    CallbackFunction,
    define_callback,
    define_finite_difference,
    define_special,
    get_pole_distance,
)
from pullback.primitives.special.entropy import xlogy
from pullback.primitives.special.rational import (
    compute_parity_sign,
    compute_scaled_sinpi,
    evaluate_rational,
)
from pullback.primitives.transcendental import exp, log, log1p, power, wrap_scipy_function

LOG_ROOT_TAU = math.log(math.tau) / 2


def _compute_stirling_error(x: Array) -> Array:
    """Return lgamma(x) minus Stirling's approximation, for x >= 8."""
    t = 1 / x
    return t * evaluate_rational(coefficients.STIRLING, t * t)


def compute_gamma_logpdf(a: Array, x: Array) -> Array:
    """Return (a - 1) log(x) - x - lgamma(a), regrouped for large `a`, where the terms cancel."""
    is_large = a > 9
    scale = where(is_large, a - 1, 1)
    normalizer = where(
        is_large, 0.5 * log(scale) + LOG_ROOT_TAU + _compute_stirling_error(scale), lgamma(a)
    )
    ratio = x / scale  # Both terms take the same rounded `ratio`, and so its error cancels.
    y = xlogy(a - 1, ratio) - scale * (ratio - where(is_large, scalar_like(a, 1), 0)) - normalizer
    return where((x == np.inf) & (a < np.inf), -np.inf, where(x < 0, np.nan, y))


def _compute_lgamma(x: Array) -> Array:
    a = abs(x)
    log_a, t = log(a), where(a < 1, a, a - 1)
    middle = t * (t - 1) * evaluate_rational(coefficients.LGAMMA_MIDDLE, t) + where(
        a < 1, -log_a, 0
    )
    large = (a - 0.5) * (log_a - 1) + (LOG_ROOT_TAU - 0.5 + _compute_stirling_error(a))
    lgamma_abs = where(a < 8, middle, large)
    reflected = -log(abs(compute_scaled_sinpi(a - rint(a)))) - (lgamma_abs + log_a)
    return where(
        (a == np.inf) | (lgamma_abs == np.inf), np.inf, where(x < 0, reflected, lgamma_abs)
    )


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == floor(x))


def compute_scaled_factorial(x: Array) -> Array:
    """Return x! exp(x) / (x + 1)^(x + 1/2), for x >= 0. It lies between 0.92 and 1."""
    return evaluate_rational(coefficients.FACTORIAL, 1 / (x + 1))


def _compute_betaln(a: Array, b: Array) -> Array:
    small, large = minimum(a, b), maximum(a, b)
    # Where two of the three gamma functions have poles, they cancel: |B(-n, k)| = B(1 + n - k, k).
    poles_cancel = (
        _is_pole(small) & (small > -np.inf) & (large > 0) & _is_pole(-large) & (a + b <= 0)
    )
    is_infinite = ((_is_pole(a) | _is_pole(b)) & ~poles_cancel) | ((small < 0) & (large == np.inf))
    y = _compute_finite_betaln(where(poles_cancel, 1 - (a + b), small), large)
    y = where(is_infinite, np.inf, where((small < np.inf) & (large == np.inf), -np.inf, y))
    return where(small == small, y, small)


def _compute_finite_betaln(a: Array, b: Array) -> Array:
    """Return betaln away from poles. |gamma(x)| is x! / x if x > 0, else pi / (|x|! |sin(pi x)|).

    For any signs, the three factorials form p! q! / (p + q)! or its reciprocal. Their powers are
    combined so that no large terms cancel.
    """
    c = minimum(a + b, scalar_like(a, float(dtypes.finfo(a.dtype).max)))
    is_mixed = (a > 0) != (b > 0)
    magnitudes = minimum(abs(a), abs(b)), where(is_mixed, abs(c), maximum(abs(a), abs(b)))
    p, q = minimum(*magnitudes), maximum(*magnitudes)
    powers = -p * log1p(q / (p + 1)) - (q + 0.5) * log1p(p / (q + 1))
    scaled = (
        sqrt(p + 1)
        * compute_scaled_factorial(p)
        * compute_scaled_factorial(q)
        / compute_scaled_factorial(p + q)
    )
    pairs = (a, a), (b, b), (c, (a - rint(a)) + (b - rint(b)))  # Recovers the rounding error of c.
    a, b, c_factor = (
        where(x > 0, x, abs(compute_scaled_sinpi(part - rint(part)))) for x, part in pairs
    )
    is_not_reciprocal, divisor = is_mixed != (c > 0), minimum(a, b) * (maximum(a, b) / c_factor)
    return where(is_not_reciprocal, powers, -powers) - log(
        divisor * where(is_not_reciprocal, 1 / scaled, scaled)
    )


def _compute_gammasgn(x: Array) -> Array:
    floor_x = floor(x)
    negative_sign = where(x == floor_x, np.nan, 4 * floor(floor_x / 2) - 2 * floor_x + 1)
    return where(x >= 0, copysign(scalar_like(x, 1), x), negative_sign)


def _compute_digamma(x: Array) -> Array:
    a = abs(x) + 1
    t, r = 1 / a, x - rint(x)
    cotangent = where(
        r == 0, np.nan, compute_scaled_sinpi(0.5 - abs(r)) / compute_scaled_sinpi(r) * math.pi
    )
    return log(a) - t * evaluate_rational(coefficients.DIGAMMA, t) - where(x >= 0, 1 / x, cotangent)


def _compute_trigamma(x: Array) -> Array:
    t = 1 / (abs(x) + 1)
    shifted, pole_factor = (
        t * evaluate_rational(coefficients.TRIGAMMA, t),
        where(x < 0, compute_scaled_sinpi(x - rint(x)), x),
    )
    return 1 / (pole_factor * pole_factor) + where(x < 0, -shifted, shifted)


def _compute_poch(z: Array, m: Array) -> Array:
    """Return gamma(z + m) / gamma(z). gamma(x) is x! / x if x > 0, else pi / (|x|! sin(pi x)).

    The powers in the two factorials are combined so that no large terms cancel. Only their square
    root is formed, because a tiny `z` can compensate for their overflow.
    """
    y = z + m
    low, high, abs_m = minimum(abs(z), abs(y)), maximum(abs(z), abs(y)), abs(m)
    has_same_sign, half = (z > 0) == (y > 0), copysign(scalar_like(m, 0.5), m)
    log_correction = (low + 0.5) * log1p(where(has_same_sign, abs_m / (low + 1), low))
    log_correction = where(has_same_sign, log_correction, log_correction + (0.5 - low))
    root = power((high + 1) / math.e, half * where(has_same_sign, abs_m, high + 0.5)) * exp(
        half * log_correction
    )
    # Summing the fractional parts of z and m keeps the digits that z + m rounds away.
    z_fraction = z - rint(z)
    fraction_sum = z_fraction + (m - rint(m))
    y_fraction, y_sign = (
        fraction_sum - rint(fraction_sum),
        compute_parity_sign(rint(z))
        * compute_parity_sign(rint(m))
        * compute_parity_sign(rint(fraction_sum)),
    )
    is_z_pole, is_y_pole = (z <= 0) & (z_fraction == 0), (y <= 0) & (y_fraction == 0)

    def compute_scaled_reciprocal(x: Array, fraction: Array, sign: Array) -> Array:
        scaled = compute_scaled_factorial(abs(x))
        return where(
            x > 0,
            x / scaled,
            scaled * sign * where(fraction == 0, 1, compute_scaled_sinpi(fraction)),
        )

    ratio = compute_scaled_reciprocal(
        z, z_fraction, compute_parity_sign(rint(z))
    ) / compute_scaled_reciprocal(y, y_fraction, y_sign)
    value = where((root == 0) | (root == np.inf), copysign(root, ratio), root * ratio * root)
    value = where(is_z_pole == is_y_pole, value, where(is_y_pole, scalar_like(z, np.inf), 0))
    sign = where((z == -np.inf) & (m == rint(m)), compute_parity_sign(m), gammasgn(z))
    limit = where(is_z_pole, 0, sign * where(m < 0, 0, m * np.inf))
    return where(m == 0, 1, where((z == -np.inf) | (y == np.inf), limit, value))


def _compute_lgamma_numpy(x: Values) -> Any:
    return np.where(x == -np.inf, np.inf, wrap_scipy_function("gammaln")(x))


def _compute_betaln_numpy(a: Values, b: Values) -> Any:
    return np.where(np.isnan(a) | np.isnan(b), np.nan, wrap_scipy_function("betaln")(a, b))


def compute_digamma_difference(x: Array, step: Array) -> Array:
    """Return digamma(x + step) - digamma(x), without cancellation or overflow for large `x`.

    There it is the divided difference of the asymptotic series in 1 / x, DLMF 5.11.2.
    """
    threshold, term_count = (12, 2) if x.dtype.itemsize == 4 else (24, 6)
    s, t = 1 / where(x > threshold, x, threshold), 1 / (x + step)
    value = quotient = scalar_like(x, 0)
    for k in range(term_count, 0, -1):  # Horner's rule in the squares of `s` and `t`.
        value = value * (s * s) + coefficients.BERNOULLI[k - 1] / (2 * k)
        quotient = quotient * (t * t) + value
    far = log1p(step * s) + step * s * t * (0.5 + (s + t) * quotient)
    is_far = (x > threshold) & (step > -0.5 * x) & (step < np.inf)
    return where(is_far, far, digamma(x + step) - digamma(x))


def _differentiate_poch(z: Array, m: Array, y: Array) -> Array:
    """Differentiate poch in `z`, by the reflection formula at a pole of gamma(z)."""
    is_pole, is_polynomial = _is_pole(z), _is_pole(z) & _is_pole(z + m)
    # Near 0, z * poch(z + 1, m - 1) keeps the pole of digamma out of the higher derivatives.
    is_shifted = (abs(z) < 0.25) & (z + m > 0.5)
    start = where(is_polynomial, 1 - z, where(is_shifted, z + 1, z))
    step = where(is_polynomial, -m, where(is_shifted, m - 1, m))
    factor = compute_digamma_difference(start, step)
    at_root = (
        compute_parity_sign(z)
        * gammasgn(z + m)
        * exp(lgamma(z + m) + lgamma(where(is_pole, 1 - z, 1)))
    )
    unshifted = where(is_pole & ~is_polynomial, at_root, y * factor)
    return where(is_shifted, poch(start, step) * (1 + z * factor), unshifted)


def _compute_poch_numpy(z: Values, m: Values) -> Any:
    """Evaluate SciPy's poch, replacing its NaNs at `z` = inf with the limits."""
    is_limit = (z == np.inf) & (abs(m) > 0) & (m > -np.inf)
    return np.where(is_limit, np.where(m < 0, 0, z), wrap_scipy_function("poch")(z, m))


def _compute_trigamma_numpy(x: Values) -> Any:
    return wrap_scipy_function("zeta")(x.dtype.type(2), x)


_ZETA_SINGULARITY_DISTANCES = lambda s: s - 1, get_pole_distance

# fmt: off
lgamma: Elementwise = define_special("lgamma", _compute_lgamma_numpy, _compute_lgamma, lambda x,
y: digamma(x))
gammasgn = define_special("gammasgn", wrap_scipy_function("gammasgn"), _compute_gammasgn)
gamma = define_special(
    "gamma", wrap_scipy_function("gamma"), lambda x: gammasgn(x) * exp(lgamma(x)),
    lambda x, y: y * digamma(x))
betaln: Elementwise = define_special(
    "betaln", _compute_betaln_numpy, _compute_betaln, lambda a, b,
    y: -compute_digamma_difference(a, b),
    lambda a, b, y: -compute_digamma_difference(b, a))
digamma: Elementwise = define_special("digamma", wrap_scipy_function("psi"), _compute_digamma,
lambda x,
y: trigamma(x))
trigamma: Elementwise = define_special(
    "trigamma", _compute_trigamma_numpy, _compute_trigamma, lambda x,
    y: polygamma(scalar_like(x, 2), x))
poch: Elementwise = define_special(
    "poch", _compute_poch_numpy, _compute_poch,
    _differentiate_poch, lambda z, m, y: y * digamma(z + m))
polygamma: Elementwise = define_callback(
    "polygamma", wrap_scipy_function("polygamma"), None, lambda m, x, y: polygamma(m + 1, x))
zeta: CallbackFunction = define_callback(
    "zeta", wrap_scipy_function("zeta"), lambda s, q,
    y: define_finite_difference(zeta, 0, _ZETA_SINGULARITY_DISTANCES)(s, q),
    lambda s, q, y: -s * zeta(s + 1, q))
complex_loggamma = define_callback(
    "loggamma", wrap_scipy_function("loggamma"), lambda z, y: complex_digamma(z), kinds="c")
complex_digamma: CallbackFunction = define_callback(
    "complex_digamma", wrap_scipy_function("psi"),
    lambda z, y: define_finite_difference(complex_digamma, 0, (get_pole_distance,))(z), kinds="c")
# fmt: on
