"""The exponential, sine, cosine and Fresnel integrals, and the dilogarithm."""

import math
from typing import Any

import numpy as np

from pullback.core.array import Array, Values
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import copysign, rint
from pullback.primitives.elementwise import Elementwise, Rule, scalar_like, where
from pullback.primitives.special.base import define_callback, define_special
from pullback.primitives.special.elementary import cospi, sincospi, sinpi
from pullback.primitives.special.entropy import compute_log_quotient
from pullback.primitives.special.rational import evaluate_rational
from pullback.primitives.transcendental import cos, exp, log, log1p, sin, wrap_scipy_function


def _compute_exp1(x: Array) -> Array:
    t = 1 / x
    near = x * evaluate_rational(coefficients.EXP1_NEAR, x) - np.euler_gamma - log(x)
    return where(x <= 1, near, exp(-x) * t * evaluate_rational(coefficients.EXP1_FAR, t))


def _compute_expi(x: Array) -> Array:
    a = abs(x)
    t, root = 1 / a, exp(0.5 * a)  # exp(x) itself overflows before the result does.
    near, far = (
        a * evaluate_rational(coefficients.EXPI_NEAR, a),
        t * evaluate_rational(coefficients.EXPI_FAR, t),
    )
    positive_result = root * where(a < 50, near, far) * root + where(
        a < 50, np.euler_gamma + log(a), 0
    )
    return where(x < 0, -_compute_exp1(a), where(x == np.inf, x, positive_result))


def _differentiate_expi(x: Array, y: Array) -> Array:
    root = exp(0.5 * x)
    return where(abs(x) == np.inf, root, root / x * root)


def _compute_expn_numpy(n: Values, x: Values) -> Any:
    """Evaluate SciPy's expn, or two terms of DLMF 8.20.6 where `n` may overflow its int32."""
    is_large = n > 1e9
    y = wrap_scipy_function("expn")(np.where(is_large, 1, n).astype(np.int64), x)
    y = np.where(np.isnan(n), n, y)
    if not is_large.any():
        return y
    t = 1 / (x + n)
    far = np.exp(-x) * t * (1 + t / (1 + np.minimum(x, 1e3) / n))
    return np.where(is_large & (x >= 0), far, y)


def _differentiate_expn(n: Array, x: Array, y: Array) -> Array:
    return -where(n == 0, y * (1 + 1 / x), expn(n - 1, x))


def _compute_spence(x: Array) -> Array:
    """Return spence(x), reducing `x` by inversion and reflection (DLMF 25.12.4 and 25.12.6)."""
    abs_log_x, reduced = abs(log(x)), where(x > 1, 1 / x, x)
    t = where(reduced < 0.5, -log1p(-reduced), abs_log_x)
    near = t * evaluate_rational(coefficients.DILOGARITHM, t)
    y = where(reduced < 0.5, math.pi**2 / 6 - where(x == 0, 0, abs_log_x * t) - near, near)
    return where(x > 1, -0.5 * abs_log_x * abs_log_x - y, y)


def _compute_sici_tails(x: Array) -> tuple[Array, Array]:
    """Return pi / 2 - Si(x) and Ci(x), for x >= 4."""
    t, angle = 1 / x, where(x == np.inf, 0, x)
    f, g = (
        t * evaluate_rational(coefficients.SICI_F, t * t),
        t * t * evaluate_rational(coefficients.SICI_G, t * t),
    )
    return f * cos(angle) + g * sin(angle), f * sin(angle) - g * cos(angle)


def _compute_si(x: Array) -> Array:
    far = copysign(math.pi / 2 - _compute_sici_tails(abs(x))[0], x)
    return where(abs(x) < 4, x * evaluate_rational(coefficients.SI, x * x), far)


def _compute_ci(x: Array) -> Array:
    near = x * x * evaluate_rational(coefficients.CI, x * x) + np.euler_gamma + log(abs(x))
    return where(x == -np.inf, np.nan, where(abs(x) < 4, near, _compute_sici_tails(abs(x))[1]))


def _compute_fresnel_phase(x: Array) -> Array:
    """Return x^2 / 2 modulo 2. With x = 2 k + r that is 2 k r + r^2 / 2, and k r is exact."""
    x = where(abs(x) == np.inf, 0, x)
    k = rint(0.5 * x)
    r = x - 2 * k
    return 2 * (k * r - rint(k * r)) + 0.5 * r * r


def _compute_fresnel_tails(x: Array) -> tuple[Array, Array]:
    """Return 1/2 - S(x) and 1/2 - C(x), for x >= 1.5."""
    t, (s, c) = 1 / x, sincospi(_compute_fresnel_phase(x))
    f, g = (
        t * evaluate_rational(coefficients.FRESNEL_F, t**4),
        t**3 * evaluate_rational(coefficients.FRESNEL_G, t**4),
    )
    return f * c + g * s, g * c - f * s


def _compute_fresnel_s(x: Array) -> Array:
    far = copysign(0.5 - _compute_fresnel_tails(abs(x))[0], x)
    return where(abs(x) < 1.5, x**3 * evaluate_rational(coefficients.FRESNEL_S, x**4), far)


def _compute_fresnel_c(x: Array) -> Array:
    far = copysign(0.5 - _compute_fresnel_tails(abs(x))[1], x)
    return where(abs(x) < 1.5, x * evaluate_rational(coefficients.FRESNEL_C, x**4), far)


def _differentiate_si(x: Array, y: Array) -> Array:
    # Near 0, the derivatives of sin(x) / x would cancel.
    series = scalar_like(x, 1)
    for k in range(12, 0, -2):
        series = 1 - series * x * x * (1 / (k * (k + 1)))
    return where(abs(x) < 0.4, series, where(abs(x) == np.inf, 0, sin(x) / x))


def _define_pair_component(name: str, index: int, formula: Rule, derivative: Rule) -> Elementwise:
    """Define result `index` of the SciPy function `name`, which returns a pair."""
    scipy_function = wrap_scipy_function(name)
    return define_special(f"{name}{index}", lambda x: scipy_function(x)[index], formula, derivative)


# fmt: off
expi = define_special("expi", wrap_scipy_function("expi"), _compute_expi, _differentiate_expi)
exp1 = define_special("exp1", wrap_scipy_function("exp1"), _compute_exp1, lambda x, y: -exp(-x) / x)
expn: Elementwise = define_callback("expn", _compute_expn_numpy, None, _differentiate_expn)
spence = define_special("spence", wrap_scipy_function("spence"), _compute_spence, lambda x,
y: -compute_log_quotient(x))
si = _define_pair_component("sici", 0, _compute_si, _differentiate_si)
ci = _define_pair_component("sici", 1, _compute_ci, lambda x, y: where(x == np.inf, 0, cos(x) / x))
fresnel_s = _define_pair_component("fresnel", 0, _compute_fresnel_s, lambda x,
y: sinpi(_compute_fresnel_phase(x)))
fresnel_c = _define_pair_component("fresnel", 1, _compute_fresnel_c, lambda x,
y: cospi(_compute_fresnel_phase(x)))
# fmt: on
