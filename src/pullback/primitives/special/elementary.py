"""Elementary functions of IEEE 754 that NumPy lacks. Most are compiled even outside `jit`."""

import math
from collections.abc import Sequence

import numpy as np

from pullback.core.array import Array
from pullback.primitives.arithmetic import copysign, evaluate_polynomial, minimum, rint
from pullback.primitives.elementwise import Elementwise, scalar_like, where
from pullback.primitives.special.base import define_special
from pullback.primitives.transcendental import exp, exp2, expm1, log1p, log2, sin

_LOG_2 = math.log(2)
_TAYLOR_COEFFICIENTS = [(-1) ** (k // 2) * math.pi**k / math.factorial(k) for k in range(18)]
"""Taylor coefficients: cos(pi x) at even indices and sin(pi x) at odd indices."""


def evaluate_series(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluate a polynomial at `x`. `coefficients` start with the constant term."""
    return evaluate_polynomial(x, [scalar_like(x, c) for c in coefficients])


def sincospi(x: Array) -> tuple[Array, Array]:
    """Return sin(pi x) and cos(pi x). The range reduction of `x` to [0, 1/4] is exact."""
    reduced = x - 2 * rint(x * 0.5)
    reflected = minimum(abs(reduced), 1 - abs(reduced))
    r, is_swapped = minimum(reflected, 0.5 - reflected), reflected > 0.25
    terms = _TAYLOR_COEFFICIENTS[: 10 if x.dtype.itemsize == 4 else 18]
    odd, even = r * evaluate_series(r * r, terms[1::2]), evaluate_series(r * r, terms[::2])
    sine, cosine = where(is_swapped, even, odd), where(is_swapped, odd, even)
    return copysign(sine, where(reflected == 0, x, reduced)), copysign(cosine, 0.5 - abs(reduced))


def exp_with_zero_limit(x: Array) -> Array:
    """Return exp(x). Where `x` is -inf, its derivatives are 0 even if those of `x` are infinite."""
    return where(x == -np.inf, 0, exp(x))


def compute_log1p_square(x: Array) -> Array:
    """Return log(1 + x^2), also where x^2 overflows."""
    is_large = abs(x) > 1e18
    y = log1p(where(is_large, where(x < 0, -x, x), x * x))
    return where(is_large, 2 * y, y)


def _compute_tanpi(x: Array) -> Array:
    sine, cosine = sincospi(x)
    return sine / cosine


def _compute_exp2m1(x: Array) -> Array:
    """Return 2^x - 1. For |x| >= 1, `expm1` would amplify the rounding error of x log(2)."""
    return where(abs(x) < 1, expm1(x * _LOG_2), exp2(x) - 1)


def _compute_log2p1(x: Array) -> Array:
    """Return log2(1 + x), with a first-order correction for the rounding error of 1 + x."""
    rounded = 1 + x
    correction = where((rounded > 0) & (x < np.inf), (x - (rounded - 1)) / rounded, 0)
    return copysign(log2(rounded) + correction * (1 / _LOG_2), x)


def _compute_cosm1(x: Array) -> Array:
    half = sin(x * 0.5)
    return 0 - 2 * half * half  # Negation would give -0 at 0.


# fmt: off
cosm1 = define_special(
    "cosm1", lambda x: 0 - 2 * np.square(np.sin(x * 0.5)), _compute_cosm1, lambda x, y: -sin(x))
sinpi: Elementwise = define_special(
    "sinpi", None, lambda x: sincospi(x)[0], lambda x, y: math.pi * cospi(x))
cospi: Elementwise = define_special(
    "cospi", None, lambda x: sincospi(x)[1], lambda x, y: -math.pi * sinpi(x))
tanpi = define_special("tanpi", None, _compute_tanpi, lambda x, y: math.pi * (1 + y * y))
exp2m1 = define_special("exp2m1", None, _compute_exp2m1, lambda x, y: _LOG_2 * exp2(x))
log2p1 = define_special("log2p1", None, _compute_log2p1, lambda x, y: (1 / _LOG_2) / (1 + x))
# fmt: on
