"""Activation functions. At a non-differentiable point, the derivative matches JAX's.

A smooth function whose formula has non-differentiable parts, such as `softplus`, is a primitive
with its own derivative rule. So are the most common activations, which then cost one eager
operation and save one residual for the backward pass.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Values, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_axis
from pullback.eager.trace_cache import cache_trace
from pullback.numpy import clip, split
from pullback.numpy.elementwise import as_inexact_array
from pullback.primitives.arithmetic import maximum, minimum, sign, sqrt
from pullback.primitives.derivative_rules import define_function, widen_halves
from pullback.primitives.elementwise import Elementwise, Rule, scalar_like, where
from pullback.primitives.operators import promote_bool
from pullback.primitives.promotion import promote_operands
from pullback.primitives.special import define_special, ndtr
from pullback.primitives.transcendental import (
    define_unary,
    exp,
    expm1,
    log,
    log1p,
    logistic,
    precise_logistic_derivative,
    tanh,
)

__all__ = [
    "celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "leaky_relu", "log1mexp", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid",
    "silu", "soft_sign", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus", "swish",
]  # fmt: skip

# 1 + tanh(u) is 2 logistic(2 u), which is faster and stays accurate for very negative u.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _compute_gelu_logit(x: Any) -> Any:
    return x * (_GELU_LINEAR + _GELU_CUBIC * (x * x))


def _apply_primitive(primitive: Elementwise, x: Any) -> Any:
    """Apply `primitive` to an `Array` or to a NumPy array, so that one formula serves both."""
    return primitive(x) if isinstance(x, Array) else primitive.impl(x)


def _clamp_below(x: Any, limit: float) -> Any:
    return where(x < limit, limit, x) if isinstance(x, Array) else np.maximum(x, limit)


def _clamp_magnitude(x: Any, limit: float) -> Any:
    x = _clamp_below(x, -limit)
    return where(x > limit, limit, x) if isinstance(x, Array) else np.minimum(x, limit)


def _define_gated(
    name: str, limit: float, gate: Callable[[Any], Any], gate_derivative: Callable[[Any, Any], Any],
    second_derivative: Rule,
) -> Elementwise:  # fmt: skip
    """Define `x * gate(x)`, for a gate that is exactly 0 below `-limit` and 1 above `limit`.

    `gate_derivative` takes `x` and `gate(x)`. Clamping `x` to `limit` avoids `inf * 0`.
    """

    def compute_value(x: Any) -> Any:
        return _clamp_below(x, -limit) * gate(x)

    def compute_derivative(x: Any) -> Any:
        g, clamped = gate(x), _clamp_magnitude(x, limit)  # Compiled code shares g with the value.
        return g + clamped * gate_derivative(clamped, g)

    derivative = define_special(
        f"{name}_derivative", compute_derivative, compute_derivative,
        lambda x, y: widen_halves(second_derivative)(_clamp_magnitude(x, limit)),
    )  # fmt: skip
    return define_special(name, compute_value, compute_value, lambda x, y: derivative(x))


def _differentiate_gelu_logit(x: Any) -> Any:
    return _GELU_LINEAR + 3 * _GELU_CUBIC * (x * x)


def _differentiate_gelu_twice(x: Array) -> Array:
    u, du = _compute_gelu_logit(x), _differentiate_gelu_logit(x)
    factor: Array = 2 * du + 6 * _GELU_CUBIC * (x * x) - x * du * du * tanh(u / 2)
    return precise_logistic_derivative(u) * factor


def _differentiate_mish_twice(x: Array) -> Array:
    gate_derivative = 4 * precise_logistic_derivative(2 * _softplus(x)) * logistic(x)
    return gate_derivative * (2 + x * (logistic(-x) - 2 * _mish_gate(x) * logistic(x)))


def _compute_normal_density(x: Any) -> Any:
    return _apply_primitive(exp, -0.5 * (x * x)) * (1 / math.sqrt(math.tau))


def _compute_squareplus_root(x: Array, b: Array) -> Array:
    """Return sqrt(x**2 + b), also where x**2 overflows or underflows."""
    is_extreme = (b == 0) | (abs(x) > math.sqrt(dtypes.finfo(x.dtype).max) / 2)
    return where(is_extreme, abs(x), sqrt(x * x + b))


def _compute_squareplus(x: Array, b: Array) -> Array:
    """For a negative `x` the sum cancels, so use squareplus(x) * squareplus(-x) = b / 4."""
    larger = abs(x) / 2 + _compute_squareplus_root(x, b) / 2
    return where(x < 0, b / 4 / larger, larger)


_SQUAREPLUS_SECOND_DERIVATIVES: list[Rule] = [
    lambda x, b, *_: b / 2 * (r := _squareplus_inverse_root(x, b)) * r * r,
    lambda x, b, *_: -_squareplus_odd_part(x, b) / 2 * (r := _squareplus_inverse_root(x, b)) * r,
]
_squareplus_inverse_root: Rule = define_function(
    "squareplus_inverse_root",
    lambda x, b: 1 / _compute_squareplus_root(x, b),
    lambda x, b, y: -(2 * _squareplus_odd_part(x, b)) * y * y,
    lambda x, b, y: -0.5 * y * y * y,
)
_squareplus_odd_part: Rule = define_function(  # The derivative in x, minus 1 / 2.
    "squareplus_odd_part",
    lambda x, b: where(abs(x) == np.inf, sign(x), x / _compute_squareplus_root(x, b)) / 2,
    *_SQUAREPLUS_SECOND_DERIVATIVES,
)
_squareplus_derivative = define_function(
    "squareplus_derivative",
    lambda x, b, y: where(x == np.inf, 1, y / _compute_squareplus_root(x, b)),
    *_SQUAREPLUS_SECOND_DERIVATIVES,
    None,
)
_squareplus = define_function(
    "squareplus", _compute_squareplus, _squareplus_derivative,
    lambda x, b, y: _squareplus_inverse_root(x, b) / 4,
)  # fmt: skip
_soft_sign = define_function(
    "soft_sign",
    lambda x: where(abs(x) == np.inf, sign(x), x / (abs(x) + 1)),
    lambda x, y: (r := 1 / (abs(x) + 1)) * r,
)
_inverse_expm1 = define_function("inverse_expm1", lambda x: 1 / expm1(x), lambda x, y: -y * (1 + y))
_exp_from_expm1 = define_function("exp_from_expm1", lambda x, y: y + 1, lambda x, *_: exp(x), None)


def _softplus_impl(x: Values) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _compute_softplus_derivative(x: Array) -> Array:
    """Return logistic(x) from exp(-|x|), which compiled `softplus` already computes."""
    decay = exp(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


def _compute_mish_gate(x: Array) -> Array:
    exp_x = exp(x)
    return 1 / (1 + 2 / (exp_x * (exp_x + 2)))


def _log1mexp_impl(x: Values) -> Any:
    return np.where(x < math.log(2), np.log(-np.expm1(-x)), np.log1p(-np.exp(-x)))


# fmt: off
# These two derivatives use the result, which the next layer saves as a residual anyway.
_relu = Elementwise(
    "relu", "iuf", lambda x: np.maximum(x, 0), [lambda d, y, x: where(y > 0, d, 0)],
    formula=lambda x: maximum(x, scalar_like(x, 0)))
_relu6 = Elementwise(
    "relu6", "f", lambda x: np.clip(x, 0, 6), [lambda d, y, x: where((y > 0) & (y < 6), d, 0)],
    formula=lambda x: minimum(_relu(x), scalar_like(x, 6)))
_softplus_derivative = define_special(
    "softplus_slope", lambda x: 1 / (1 + np.exp(-x)), _compute_softplus_derivative,
    lambda x, y: precise_logistic_derivative(x))
_softplus = define_special(
    "softplus", _softplus_impl, lambda x: _relu(x) + log1p(exp(-abs(x))),
    lambda x, y: _softplus_derivative(x))
_mish_gate = define_special(
    "mish_gate", lambda x: np.tanh(_softplus_impl(x)), _compute_mish_gate,
    lambda x, y: (1 - y * y) * logistic(x))
_log1mexp = define_special(
    "log1mexp", _log1mexp_impl,
    lambda x: where(x < math.log(2), log(-expm1(-x)), log1p(-exp(-x))),
    lambda x, y: where(x < 0, math.nan, _inverse_expm1(x)))
# Next to the other branch's derivative of 1, y + 1 is accurate enough, and saves an exponential.
_expm1 = define_unary("expm1", np.expm1, _exp_from_expm1)
_silu = _define_gated(
    "silu", 1000, lambda x: _apply_primitive(logistic, x), lambda x, g: g * (1 - g),
    lambda x: precise_logistic_derivative(x) * (2 - x * tanh(x / 2)))
_gelu = _define_gated(
    "gelu", 30, lambda x: _apply_primitive(logistic, _compute_gelu_logit(x)),
    lambda x, g: g * (1 - g) * _differentiate_gelu_logit(x), _differentiate_gelu_twice)
_exact_gelu = _define_gated(
    "exact_gelu", 40, lambda x: _apply_primitive(ndtr, x), lambda x, g: _compute_normal_density(x),
    lambda x: _compute_normal_density(x) * (2 - x * x))
_mish = _define_gated(
    "mish", 1000, lambda x: _apply_primitive(_mish_gate, x),
    lambda x, g: (1 - g * g) * _apply_primitive(logistic, x), _differentiate_mish_twice)
# fmt: on


def identity(x: ArrayLike) -> Array:
    """`x` itself, as an array."""
    return as_array(x, "identity")


@cache_trace
def relu(x: ArrayLike) -> Array:
    """max(x, 0). Its derivative at 0 is 0."""
    return _relu(promote_bool(as_array(x, "relu")))


@cache_trace
def relu6(x: ArrayLike) -> Array:
    """`x` clipped to [0, 6]. Its derivative at both ends is 0."""
    return _relu6(as_inexact_array("relu6", x))


@cache_trace
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x`, times `negative_slope` where it is negative."""
    x, slope = promote_operands("leaky_relu", x, negative_slope)
    return where(x >= 0, x, slope * x)


@cache_trace
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and alpha (exp(x) - 1) elsewhere."""
    x, alpha = promote_operands("elu", x, alpha, inexact=True)
    return where(x > 0, x, alpha * _expm1(x))


@cache_trace
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and alpha (exp(x / alpha) - 1) elsewhere."""
    x, alpha = promote_operands("celu", x, alpha, inexact=True)
    return where(x > 0, x, alpha * _expm1(x / alpha))


@cache_trace
def selu(x: ArrayLike) -> Array:
    """`elu`, scaled so that a standard normal input keeps its mean and variance."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@cache_trace
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the normal distribution function at `x`, by default in its tanh approximation."""
    x = as_inexact_array("gelu", x)
    return _gelu(x) if approximate else _exact_gelu(x)


@cache_trace
def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x))."""
    return logistic(as_inexact_array("sigmoid", x))


@cache_trace
def silu(x: ArrayLike) -> Array:
    """x sigmoid(x), also called `swish`."""
    x = as_inexact_array("silu", x)
    return x * logistic(x) if x.dtype.kind == "c" else _silu(x)


@cache_trace
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    array = as_inexact_array("glu", x)
    if array.shape[as_axis(axis, array.ndim)] % 2:
        message = f"glu splits axis {axis} in half, but its size is odd."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "x"),
            fix="Give it twice the features you want.",
        )
    values, gates = split(array, 2, axis)
    return values * logistic(gates)


@cache_trace
def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x))."""
    return _softplus(as_inexact_array("softplus", x))


@cache_trace
def log_sigmoid(x: ArrayLike) -> Array:
    """log(sigmoid(x)), without underflow."""
    return -_softplus(-as_inexact_array("log_sigmoid", x))


def log1mexp(x: ArrayLike) -> Array:
    """log(1 - exp(-x)), accurate for all x >= 0."""
    return _log1mexp(as_inexact_array("log1mexp", x))


@cache_trace
def mish(x: ArrayLike) -> Array:
    """x tanh(softplus(x))."""
    return _mish(as_inexact_array("mish", x))


@cache_trace
def soft_sign(x: ArrayLike) -> Array:
    """x / (|x| + 1)."""
    x = as_inexact_array("soft_sign", x)
    return x / (abs(x) + 1) if x.dtype.kind == "c" else _soft_sign(x)


@cache_trace
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """(x + sqrt(x^2 + b)) / 2."""
    x, b = promote_operands("squareplus", x, b, inexact=True)
    return (x + sqrt(x * x + b)) * 0.5 if x.dtype.kind == "c" else _squareplus(x, b)


def sparse_plus(x: ArrayLike) -> Array:
    """`relu`, with the parabola (x + 1)^2 / 4 in place of its corner between -1 and 1."""
    x = as_inexact_array("sparse_plus", x)
    return where(x <= -1, 0, where(x >= 1, x, (x + 1) ** 2 * 0.25))


def sparse_sigmoid(x: ArrayLike) -> Array:
    """The derivative of `sparse_plus`: a straight line from 0 at -1 to 1 at 1."""
    return 0.5 * clip(as_inexact_array("sparse_sigmoid", x) + 1, 0, 2)


@cache_trace
def hard_tanh(x: ArrayLike) -> Array:
    """`x` clipped to [-1, 1]. Its derivative at both ends is 1."""
    x = promote_bool(as_array(x, "hard_tanh"))
    return where(x > 1, 1, x if x.dtype.kind == "u" else where(x < -1, -1, x))


@cache_trace
def hard_sigmoid(x: ArrayLike) -> Array:
    """relu6(x + 3) / 6."""
    return _relu6(as_inexact_array("hard_sigmoid", x) + 3) / 6


@cache_trace
def hard_silu(x: ArrayLike) -> Array:
    """x hard_sigmoid(x), also called `hard_swish`."""
    x = as_inexact_array("hard_silu", x)
    return where(x >= 3, x, _clamp_below(x, -3) * hard_sigmoid(x))


swish, hard_swish = silu, hard_silu
