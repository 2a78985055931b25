"""The Faddeeva function, and Dawson's integral, which is its imaginary part on the real line."""

import math

from pullback.core.array import Array
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import maximum, minimum, rint
from pullback.primitives.elementwise import imag, make_complex, real, scalar_like, where
from pullback.primitives.special.base import define_special
from pullback.primitives.special.elementary import evaluate_series, sincospi
from pullback.primitives.special.normal import compute_erfcx_remainder
from pullback.primitives.special.rational import (
    compute_parity_sign,
    compute_scaled_sinpi,
    evaluate_rational,
)
from pullback.primitives.transcendental import exp, wrap_scipy_function

_TRAPEZOIDAL_RULES = {4: (11 / 16, 7), 8: (1 / 2, 13)}
"""The (step, node pair count) for each float itemsize. The error is exp(-(pi / step)^2)."""
_MIN_ASYMPTOTIC_MAGNITUDE = 1e8
"""Above this magnitude wofz(z) is proportional to 1 / z. Below it z^4 does not overflow."""


def _compute_dawsn(x: Array) -> Array:
    t = 1 / x
    far = t * evaluate_rational(coefficients.DAWSON_FAR, t * t)
    return where(abs(x) < 7, x * evaluate_rational(coefficients.DAWSON_NEAR, x * x), far)


def _differentiate_dawsn(x: Array, y: Array) -> Array:
    """Return 1 - 2 x y, or where that cancels, an asymptotic series cut at its smallest term."""
    threshold, term_count = (4.4, 18) if x.dtype.itemsize == 4 else (6.4, 38)
    t = 1 / x
    coefficients = [-math.prod(range(1, 2 * k + 2, 2)) / 2 ** (k + 1) for k in range(term_count)]
    return where(abs(x) > threshold, t * t * evaluate_series(t * t, coefficients), 1 - 2 * x * y)


def _differentiate_wofz(z: Array, w: Array) -> Array:
    """Differentiate wofz. Its ODE cancels for large |z| unless exp(-z^2) dominates `w`."""
    x, y = abs(real(z)), imag(z)
    is_far = where(y >= 0, (x > 8) | (y > 3), (x + y) * (x - y) > 64)
    far = 2j * compute_erfcx_remainder(make_complex(y, -real(z))) * w
    return where(is_far, far, 2j / math.sqrt(math.pi) - 2 * z * w)


def _compute_wofz(z: Array) -> Array:
    """Integrate (i / pi) exp(-t^2) / (z - t) by the trapezoidal rule, and add the pole's residue.

    The nodes are at integer or half-integer steps, whichever are further from `z`. Near the real
    axis the real part, the Voigt profile, keeps its relative accuracy however small it is.
    """
    x, y = real(z), imag(z)
    step, pair_count = _TRAPEZOIDAL_RULES[x.dtype.itemsize]
    half_steps = x * (2 / step)
    quadrature = _integrate_trapezoidal(
        x, y, compute_parity_sign(rint(half_steps)) > 0, step, pair_count
    )
    magnitude = 2 * exp((y - x) * (y + x))
    parts = _compute_residue(x, y, half_steps - rint(half_steps), step)
    residue = make_complex(*[where(part == 0, part, magnitude * part) for part in parts])
    return where((y >= math.pi / step) | (magnitude == 0), quadrature, quadrature + residue)


def _integrate_trapezoidal(
    x: Array, y: Array, uses_midpoints: Array, step: float, pair_count: int
) -> Array:
    """Return the trapezoidal sum. The nodes t and -t together contribute 2 i z / (z^2 - t^2)."""
    input_scale = minimum(_MIN_ASYMPTOTIC_MAGNITUDE / maximum(abs(x), abs(y)), scalar_like(x, 1))
    x, y = where(input_scale == 0, 0, x * input_scale), where(input_scale == 0, 1, y * input_scale)
    z2_real, z2_imag = (x - y) * (x + y), 2 * x * y
    term_sum = moment = scalar_like(x, 0)
    for k in reversed(range(pair_count)):
        node_square, midpoint_square = (k * step) ** 2, ((k + 0.5) * step) ** 2
        square = where(uses_midpoints, scalar_like(x, midpoint_square), node_square)
        weight = where(
            uses_midpoints,
            scalar_like(x, math.exp(-midpoint_square)),
            math.exp(-node_square) if k else 0.5,
        )
        difference = z2_real - square
        term = weight / (difference * difference + z2_imag * z2_imag)
        term_sum, moment = term_sum + term, moment + term * square
    term_sum, scale = term_sum * (x * x + y * y), input_scale * (2 * step / math.pi)
    return make_complex(y * (term_sum + moment) * scale, x * (term_sum - moment) * scale)


def _compute_residue(x: Array, y: Array, offset: Array, step: float) -> tuple[Array, Array]:
    """Return (real, imag) of exp(-2 i x y) / (1 + exp(2 pi y / step - i pi offset))."""
    growth = math.pi * exp(y * (math.tau / step))
    a, b = (
        1 + growth * compute_scaled_sinpi(0.5 - abs(offset)),
        growth * compute_scaled_sinpi(offset),
    )
    s, c = sincospi(where(x == 0, 0, x * y * (2 / math.pi)))
    scale = 1 / (a * a + b * b)
    return (a * c + b * s) * scale, (b * c - a * s) * scale


# fmt: off
dawsn = define_special("dawsn", wrap_scipy_function("dawsn"), _compute_dawsn, _differentiate_dawsn)
wofz = define_special("wofz", wrap_scipy_function("wofz"), _compute_wofz, _differentiate_wofz,
kinds="c")
# fmt: on
