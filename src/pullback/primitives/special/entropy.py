"""Logarithms of ratios and products with logarithms: entropies, the logit and Box-Cox."""

import math
from typing import Any

import numpy as np

from pullback.core.array import Array, Values
from pullback.primitives.arithmetic import copysign, maximum, minimum, sqrt
from pullback.primitives.elementwise import Elementwise, Rule, where
from pullback.primitives.special.base import define_special
from pullback.primitives.special.elementary import evaluate_series
from pullback.primitives.transcendental import exp, expm1, log, log1p, power


def _define_log_product(
    op: str, logarithm: Elementwise, branch_point: int, get_argument: Rule
) -> Elementwise:
    """Define `x * logarithm(y)`, or 0 where `x` is 0. `logarithm(y) = log(get_argument(y))`."""

    def is_indeterminate(x: Any, y: Any) -> Any:
        return (x == 0) & ((y <= branch_point) | (y == np.inf))

    def compute_logarithm(x: Array, y: Array, *_: Array) -> Array:
        return logarithm(where(is_indeterminate(x, y), 1 + branch_point, y))

    def evaluate_numpy(x: Values, y: Values) -> Any:
        return np.where(is_indeterminate(x, y), 0, x * logarithm.impl(y))

    # Where `x` is 0, the derivative in `x` is `logarithm(y)` if that is finite, and otherwise 0.
    return define_special(
        op, evaluate_numpy, lambda x, y: x * compute_logarithm(x, y), compute_logarithm,
        lambda x, y, _: where(is_indeterminate(x, y), 0, x / get_argument(y)), kinds="fc",
    )  # fmt: skip


def compute_log_quotient(x: Array) -> Array:
    """Return log(x) / (x - 1). Near 1, an atanh series keeps its derivatives from cancelling."""
    t = (x - 1) / (x + 1)
    near = (1 + t * t * _sum_atanh_series(t)) * 2 / (x + 1)
    return where(abs(t) < 0.2, near, where(x == np.inf, 0, log(x) / (x - 1)))


def _sum_atanh_series(t: Array) -> Array:
    """Return (atanh(t) - t) / t^3, for |t| < 0.2."""
    term_count = 5 if t.dtype.itemsize == 4 else 12
    return evaluate_series(t * t, [1 / (2 * k + 3) for k in range(term_count)])


def _compute_log_of_excess(large: Array, small: Array, difference: Array) -> Array:
    """Return log(large / small), given `difference` = large - small. The quotient may overflow."""
    excess = difference / abs(small)
    overflows = excess == np.inf
    y = log1p(where(overflows, sqrt(sqrt(large)) / sqrt(sqrt(abs(small))), excess))
    return where(small < 0, np.nan, where(overflows, 4 * y, y))


def _compute_log_ratio(p: Array, q: Array) -> Array:
    return copysign(_compute_log_of_excess(maximum(p, q), minimum(p, q), abs(p - q)), p - q)


def _compute_log_ratio_numpy(p: Values, q: Values) -> Any:
    p, q = p.astype(float), q.astype(float)
    excess = abs(p - q) / abs(np.minimum(p, q))
    is_regular = (excess < np.inf) & (p > 0) & (q > 0)
    return np.where(is_regular, np.copysign(np.log1p(excess), p - q), np.log(p) - np.log(q))


def _compute_logit(x: Array) -> Array:
    magnitude = _compute_log_of_excess(maximum(x, 1 - x), minimum(x, 1 - x), abs(2 * x - 1))
    return copysign(magnitude, x - 0.5)


def _compute_logit_numpy(x: Values) -> Any:
    return np.where(abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)))


def _is_outside_domain(p: Array, q: Array) -> Array:
    return minimum(p, q) < 0  # False if either is NaN.


def _compute_rel_entr(p: Array, q: Array) -> Array:
    inside = where((p == 0) & (q == q), 0, p * log_ratio(p, q))
    return where(_is_outside_domain(p, q), np.inf, inside)


def _compute_rel_entr_numpy(p: Values, q: Values) -> Any:
    inside = np.where((p == 0) & (q == q), 0, p * _compute_log_ratio_numpy(p, q))
    return np.where(np.minimum(p, q) < 0, np.inf, inside)


def _compute_kl_div(p: Array, q: Array) -> Array:
    """Return (p - q) t + 2 p (atanh(t) - t) for t = (p - q) / (p + q), which does not cancel."""
    t = 0.5 * (p - q) / (0.5 * p + 0.5 * q)
    near = t * ((p - q) + p * (2 * t * t) * _sum_atanh_series(t))
    far = where((p == 0) & (q == q), q, where(q == 0, p * np.inf, p * (log_ratio(p, q) - 1) + q))
    return where(_is_outside_domain(p, q), np.inf, where(abs(t) < 0.2, near, far))


def _compute_kl_div_numpy(p: Values, q: Values) -> Any:
    p, q = p.astype(float), q.astype(float)
    t = 0.5 * (p - q) / (0.5 * p + 0.5 * q)
    near = t * ((p - q) + p * (2 * t * t) * np.polyval(1 / np.arange(25, 1, -2), t * t))
    far = np.where(q == 0, p * np.inf, p * (_compute_log_ratio_numpy(p, q) - 1) + q)
    far = np.where((p == 0) & (q == q), q, far)
    return np.where(np.minimum(p, q) < 0, np.inf, np.where(abs(t) < 0.2, near, far))


def _mask_derivative(derivative: Rule) -> Rule:
    """Wrap `derivative(p, q)` so that it is 0 outside the domain and where `p` is 0.

    An infinite derivative there would make the gradient of every masked softmax NaN.
    """
    return lambda p, q, _: where(_is_outside_domain(p, q) | (p == 0), 0, derivative(p, q))


def _differentiate_kl_div(p: Array, q: Array, _: Array) -> Array:
    """Differentiate in `q`. Each form, or its derivatives, would cancel where the other is used."""
    derivative = where(p < 0.5 * q, 1 - p / q, (q - p) / q)
    return where(_is_outside_domain(p, q), 0, where(p == 0, 1, derivative))


def _define_box_cox(op: str, logarithm: Elementwise, raise_to: Rule) -> Elementwise:
    """Define expm1(lmbda * logarithm(x)) / lmbda. `raise_to(x, n)` is exp(n * logarithm(x))."""

    def evaluate(x: Array, lmbda: Array) -> Array:
        u = lmbda * logarithm(x)
        half_power = exp(0.5 * u)  # exp(u) may overflow where the result does not.
        far = where(u > 80, half_power / lmbda * half_power, expm1(u) / lmbda)
        return where((lmbda == 0) | (abs(u) < 1e-19), logarithm(x), far)

    def evaluate_numpy(x: Values, lmbda: Values) -> Any:
        log_x = logarithm.impl(x.astype(np.result_type(x, float)))
        u = lmbda * log_x
        far = np.where(u > 80, np.exp(0.5 * u) / lmbda * np.exp(0.5 * u), np.expm1(u) / lmbda)
        return np.where((lmbda == 0) | (abs(u) < 1e-19), log_x, far)

    def differentiate_lmbda(x: Array, lmbda: Array, _: Array) -> Array:
        log_x = logarithm(x)
        u = where(is_infinite := (lmbda == 0) & (abs(log_x) == np.inf), 0, lmbda * log_x)
        term_count = 12 if x.real.dtype.itemsize == 4 else 20
        near = evaluate_series(u, [(k + 1) / math.factorial(k + 2) for k in range(term_count)])
        far = where(u == -np.inf, 1, (u - 1) * exp(u) + 1) / lmbda / lmbda
        return where(is_infinite, np.inf, where(abs(u) < 1, log_x * log_x * near, far))

    return define_special(
        op, evaluate_numpy, evaluate, lambda x, lmbda, _: raise_to(x, lmbda - 1),
        differentiate_lmbda, kinds="fc",
    )  # fmt: skip


def _raise_one_plus(x: Array, exponent: Array) -> Array:
    """Return (1 + x) ** exponent. For `x` < -1/2 the sum is exact, and `power` handles base 0."""
    return where(x < -0.5, power(1 + x, exponent), exp(xlog1py(exponent, x)))


# fmt: off
xlogy = _define_log_product("xlogy", log, 0, lambda y: y)
xlog1py = _define_log_product("xlog1py", log1p, -1, lambda y: 1 + y)
log_ratio = define_special(
    "log_ratio", _compute_log_ratio_numpy, _compute_log_ratio,
    lambda p, q, y: 1 / p, lambda p, q, y: -1 / q)
logit = define_special("logit", _compute_logit_numpy, _compute_logit, lambda x,
y: 1 / (x * (1 - x)))
entr = define_special(
    "entr", lambda x: np.where(x < 0, -np.inf, 0 - xlogy.impl(x, x)),
    lambda x: where(x < 0, -np.inf, 0 - xlogy(x, x)),
    lambda x, y: where(x < 0, 0, -1 - log(x)))
rel_entr = define_special(
    "rel_entr", _compute_rel_entr_numpy, _compute_rel_entr,
    _mask_derivative(lambda p, q: log_ratio(p, q) + 1), _mask_derivative(lambda p, q: -p / q))
kl_div = define_special(
    "kl_div", _compute_kl_div_numpy, _compute_kl_div, _mask_derivative(log_ratio),
    _differentiate_kl_div)
boxcox = _define_box_cox("boxcox", log, power)
boxcox1p = _define_box_cox("boxcox1p", log1p, _raise_one_plus)
# fmt: on
