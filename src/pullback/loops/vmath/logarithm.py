"""Logarithms, and the inverse hyperbolic functions.

With x = 2**k * (1 + f) and s = f / (2 + f), log(x) = k log(2) + 2 atanh(s), and s is small.
"""

import math

from pullback.loops.ir import I32, Value
from pullback.loops.vmath.floats import (
    LOG_2,
    bitcast_to_int,
    copysign,
    evaluate_polynomial,
    get_format,
    register_lowering,
    scale_subnormal,
    split_constant,
)

ATANH_SERIES = [2 / (2 * i + 1) for i in range(13)]
"""2 atanh(s) = s P(s**2)."""
_HUGE = 1e18
"""Beyond this, 1 + x rounds to x. Below it, x * x is finite."""


def decompose_log_argument(x: Value) -> tuple[Value, Value]:
    """Return (k, f) with x = 2**k * (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2). Both are always
    finite.
    """
    subnormal, normal = scale_subnormal(x)
    k, f = _decompose_normal(normal)
    return k - x.builder.select(subnormal, x.builder.constant(60, x.type), 0), f


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    b, shift = x.builder, get_format(x).fraction_bits
    exponent = (bitcast_to_int(x) - bitcast_to_int(b.constant(math.sqrt(0.5), x.type))) >> shift
    k = b.cast(b.cast(exponent, I32), x.type)
    return k, b.bitcast(bitcast_to_int(x) - (exponent << shift), x.type) - 1


def approximate_log(x: Value) -> Value:
    """Return log(x) within a few ULP, for a positive, normal and finite `x`."""
    k, f = _decompose_normal(x)
    s = f / (2 + f)
    near_one = s * evaluate_polynomial(s * s, ATANH_SERIES[: 1 + get_format(f).log_terms])
    return x.builder.fma(k, math.log(2), near_one)


def _log1p_near_zero(f: Value, correction: Value | float) -> Value:
    """Return log(1 + f) + correction, arranged to minimize the effect of the rounding error of
    s.
    """
    s, half_square = f / (2 + f), 0.5 * f * f
    tail = s * s * evaluate_polynomial(s * s, ATANH_SERIES[1 : 1 + get_format(f).log_terms])
    return f - (half_square - f.builder.fma(s, half_square + tail, correction))  # type: ignore[no-any-return]


def handle_log_special_cases(x: Value, result: Value) -> Value:
    """Return `result`, or the special value where log(x) is infinite or NaN."""
    b = x.builder
    special_value = b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), result, special_value)


@register_lowering
def log(x: Value, correction: Value | None = None) -> Value:
    """Return log(x) + correction."""
    b, (k, f), (high, low) = (
        x.builder,
        decompose_log_argument(x),
        split_constant(LOG_2, x.type.bits // 2),
    )
    small = k * low if correction is None else b.fma(k, low, correction)
    return handle_log_special_cases(x, b.fma(k, high, _log1p_near_zero(f, small)))


@register_lowering
def log2(x: Value) -> Value:
    k, f = decompose_log_argument(x)
    return handle_log_special_cases(x, x.builder.fma(_log1p_near_zero(f, 0), 1 / math.log(2), k))


@register_lowering
def log1p(x: Value) -> Value:
    rounded = 1 + x
    return x.builder.select(rounded.eq(1), x, log(rounded, (x - (rounded - 1)) / rounded))


def _log1p_of_sum(x: Value, y: Value) -> Value:
    """Return log1p(x + y), where `y` approaches `x` as both grow, and may overflow."""
    b, huge = x.builder, x > _HUGE
    return log1p(b.select(huge, x, x + y)) + b.select(huge, b.constant(math.log(2), x.type), 0)  # type: ignore[no-any-return]


@register_lowering
def asinh(x: Value) -> Value:
    b = x.builder
    return copysign(_log1p_of_sum(abs(x), x * x / (1 + b.op("sqrt", b.fma(x, x, 1)))), x)


@register_lowering
def acosh(x: Value) -> Value:
    b, t = x.builder, x - 1
    return b.select(t < 0, math.nan, _log1p_of_sum(t, b.op("sqrt", b.fma(t, t, t + t))))


@register_lowering
def atanh(x: Value) -> Value:
    b, magnitude = x.builder, abs(x)
    twice = log1p(b.fma(magnitude + magnitude, magnitude / (1 - magnitude), magnitude + magnitude))
    return b.select(magnitude > 1, math.nan, copysign(twice * 0.5, x))
