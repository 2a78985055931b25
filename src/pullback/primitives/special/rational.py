"""Evaluation of the rational approximations in `coefficients`, including that of sin(pi x)."""

from pullback.core.array import Array
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import rint
from pullback.primitives.special.elementary import evaluate_series


def evaluate_rational(fit: dict[int, tuple[list[float], list[float]]], t: Array) -> Array:
    numerator, denominator = fit[t.dtype.itemsize]
    return evaluate_series(t, numerator[::-1]) / evaluate_series(t, denominator[::-1])


def compute_scaled_sinpi(x: Array) -> Array:
    """Return sin(pi x) / pi, for |x| <= 1/2."""
    return x * evaluate_rational(coefficients.SINC, x * x)


def compute_parity_sign(n: Array) -> Array:
    """Return (-1)^n, for an integer-valued `n`."""
    return 1 - 2 * abs(n - 2 * rint(n * 0.5))
