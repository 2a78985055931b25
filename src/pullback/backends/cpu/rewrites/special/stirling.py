"""Fast paths from Stirling's series and its derivatives, with Bernoulli numbers as coefficients.

The series are asymptotic: they diverge, but are accurate far from the origin. A few steps of a
recurrence shift smaller arguments into that region.
"""

import functools
import math
from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.primitives import special
from pullback.primitives.arithmetic import add, conj, copysign, floor, rint, sqrt
from pullback.primitives.coefficients import BERNOULLI
from pullback.primitives.elementwise import imag, make_complex, real, scalar_like, where
from pullback.primitives.special.gammas import compute_scaled_factorial
from pullback.primitives.special.rational import compute_parity_sign
from pullback.primitives.transcendental import atan2, cos, exp, expm1, log, log1p, power, sin


def zeta(s: Array, q: Array) -> Array:
    return where((s > 1) & (q > 0), power(q, 1 - s) * _compute_scaled_zeta(s, q), np.nan)


def polygamma(n: Array, x: Array) -> Array:
    """Return -(-1)^n n! zeta(n + 1, x).

    A single power scales both factors, which could overflow if computed separately.
    """
    prefactor = power((n + 1) * (1 / math.e) / x, n) * (sqrt(n + 1) * compute_scaled_factorial(n))
    y = -compute_parity_sign(n) * prefactor * _compute_scaled_zeta(n + 1, x)
    return where(n == 0, special.digamma(x), where((x > 0) & (n > 0) & (n == floor(n)), y, np.nan))


def _compute_scaled_zeta(s: Array, q: Array) -> Array:
    """Return q^(s - 1) zeta(s, q), as its first terms plus an Euler-Maclaurin remainder."""
    shift, term_count = (3, 5) if s.dtype.itemsize == 4 else (7, 11)
    t, u, series = 1 / q, 1 / (q + shift), scalar_like(s, 0)
    for k in range(2 * term_count, 0, -2):
        rising_factor = (s + (k - 2)) * (s + (k - 3)) * (u * u) if k > 2 else s * u
        series = (series + BERNOULLI[k // 2 - 1] / math.factorial(k)) * rising_factor
    last_term, *other_terms = [exp(-s * log1p(k * t)) for k in range(shift, 0, -1)]
    total = functools.reduce(add, other_terms, last_term * (series + 0.5)) + 1
    return t * total + last_term * (1 + shift * t) / (s - 1)


def loggamma(z: Array) -> Array:
    """Return log(gamma(z)), reduced to the first quadrant by reflection and conjugation."""
    imag_sign = copysign(scalar_like(imag(z), 1), imag(z))
    x, y = real(z), imag(z) * imag_sign
    right_half_value = _compute_first_quadrant_loggamma(where(x < 0, 1 - x, x), y)
    # The reflection formula's sine, written as 1 - exp(2 pi i z), never crosses the branch cut.
    angle, exponent = math.pi * (x - rint(x)), -math.tau * y
    scaled_sine = 2 * exp(exponent) * sin(angle)
    sine = make_complex(scaled_sine * sin(angle) - expm1(exponent), -scaled_sine * cos(angle))
    linear_term = make_complex(math.log(math.tau) - math.pi * y, math.pi * (x - 0.5))
    upper_half_value = where(
        x < 0, linear_term - log(sine) - conj(right_half_value), right_half_value
    )
    return make_complex(real(upper_half_value), imag(upper_half_value) * imag_sign)


def _compute_first_quadrant_loggamma(x: Array, y: Array) -> Array:
    """Return log(gamma(x + iy)) from Stirling's series at w = z or z + 8, minus the series at 9.

    Near z = 1, where the result is small, every term is then small too, which avoids cancellation.
    """
    is_asymptotic, term_count = x * x + y * y > 64, 3 if x.dtype.itemsize == 4 else 9
    offset = where(is_asymptotic, x - 9, x - 1)
    w, a, b = make_complex(offset + 9, y), offset / 9, y / 9
    log_ratio = make_complex(0.5 * log1p(a * (2 + a) + b * b), atan2(b, real(w) / 9))
    series: Array = _compute_stirling_error(w, term_count) - _compute_stirling_error(9, term_count)
    difference = (w - 0.5) * log_ratio + make_complex(offset, y) * (math.log(9) - 1) + series
    return difference + where(
        is_asymptotic, math.lgamma(9), -_compute_log_rising_product(make_complex(x, y))
    )


def _compute_stirling_error(w: Any, term_count: int) -> Any:
    t = 1 / w
    *coefficients, total = [
        BERNOULLI[k // 2 - 1] / (k * (k - 1)) for k in range(2, 2 * term_count + 1, 2)
    ]
    for coefficient in reversed(coefficients):
        total = total * (t * t) + coefficient
    return total * t


def _compute_log_rising_product(z: Array) -> Array:
    """Return the sum of log((z + k) / (1 + k)) for k from 0 to 7, using one logarithm."""
    product = outer_pair = z * (z + 7)
    angle = scalar_like(real(z), 0)
    for k in 1, 2, 3:  # (z + k) (z + 7 - k) rotates the product by less than pi.
        previous, product = product, product * (outer_pair + k * (7 - k))
        angle = where((imag(previous) >= 0) & (imag(product) < 0), angle + math.tau, angle)
    principal = log(product * (1 / math.factorial(8)))
    return make_complex(real(principal), imag(principal) + angle)
