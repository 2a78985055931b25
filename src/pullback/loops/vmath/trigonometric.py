"""The trigonometric functions and their inverses."""

import math
from fractions import Fraction

from pullback.loops.ir import F64, Value
from pullback.loops.vmath import coefficients
from pullback.loops.vmath.floats import (
    bitcast_to_int,
    copysign,
    evaluate_odd_series,
    evaluate_polynomial,
    fall_back_to_libm,
    get_format,
    reduce_range,
    register_lowering,
    split_constant,
)

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")
_MAX_UNREDUCED_ANGLE = 0.78
"""Below pi / 4, range reduction returns its argument exactly."""


def _reduce_to_quadrant(x: Value) -> tuple[Value, Value, Value]:
    """Return (n, sin(r), cos(r)), with x = n * pi / 2 + r."""
    b = x.builder
    n, r = reduce_range(b.cast(x, F64), split_constant(_HALF_PI, 32, x.type.bits // 16))
    r = b.cast(r, x.type)
    if x.type.lanes == 1:
        # Scalar code is bound by latency, and a predicted branch skips that of the reduction.
        r = b.emit_pure("select", x.type, [abs(x) > _MAX_UNREDUCED_ANGLE, r, x], "unlikely")
    return b.cast(n, bitcast_to_int(x).type), *sincos(r)


def sincos(r: Value) -> tuple[Value, Value]:
    """Return sin(r) and cos(r), for |r| <= pi / 4."""
    powers = range(2, 2 * get_format(r).sine_terms + 3)
    series = [(-1) ** (k // 2) / math.factorial(k) for k in powers]
    return evaluate_odd_series(r, r * r, series[1::2]), evaluate_polynomial(
        r * r, [1, *series[::2]]
    )


def _fall_back_if_large(name: str, x: Value, value: Value) -> Value:
    """Return `value`, or call libm where |x| > 1e6 and the split pi / 2 is too imprecise."""
    return fall_back_to_libm(abs(x) > 1e6, value, name, x)


def select_quadrant(n: Value, sine: Value, cosine: Value) -> Value:
    """Return sin(r + n * pi / 2), given the `sine` and `cosine` of r."""
    value = n.builder.select((n & 1).eq(0), sine, cosine)
    return n.builder.select((n & 2).eq(0), value, -value)


@register_lowering
def sin(x: Value) -> Value:
    return _fall_back_if_large(
        "sin", x, x.builder.select(x.eq(0), x, select_quadrant(*_reduce_to_quadrant(x)))
    )


@register_lowering
def cos(x: Value) -> Value:
    n, sine, cosine = _reduce_to_quadrant(x)
    return _fall_back_if_large("cos", x, select_quadrant(n + 1, sine, cosine))


@register_lowering
def tan(x: Value) -> Value:
    b, (n, sine, cosine) = x.builder, _reduce_to_quadrant(x)
    even = (n & 1).eq(0)
    ratio = b.select(even, sine, -cosine) / b.select(even, cosine, sine)
    return _fall_back_if_large("tan", x, b.select(x.eq(0), x, ratio))


def _subtract_from_quarter_turns(quarter_turns: int, angle: Value) -> Value:
    """Return quarter_turns * pi / 2 - angle, compensating for the rounding error of pi."""
    high, low = split_constant(quarter_turns * _HALF_PI, get_format(angle).fraction_bits)
    return high - angle + low  # type: ignore[no-any-return]


def _atan_reduced(ratio: Value, is_inverted: Value) -> Value:
    """Return atan(ratio) for `ratio` <= 1, or atan(1 / ratio) where `is_inverted`."""
    angle = evaluate_odd_series(ratio, ratio * ratio, coefficients.ATAN[ratio.type.bits])
    return ratio.builder.select(is_inverted, _subtract_from_quarter_turns(1, angle), angle)


@register_lowering
def atan(x: Value) -> Value:
    magnitude = abs(x)
    return copysign(
        _atan_reduced(x.builder.select(magnitude > 1, 1 / magnitude, magnitude), magnitude > 1), x
    )


@register_lowering
def atan2(y: Value, x: Value) -> Value:
    b, abs_y, abs_x = x.builder, abs(y), abs(x)
    is_inverted = abs_y > abs_x
    ratio = b.select(is_inverted, abs_x, abs_y) / b.select(is_inverted, abs_y, abs_x)
    # Two zeros or infinities.
    ratio = b.select(abs_y.eq(abs_x), b.select(abs_x.eq(0), abs_x, 1), ratio)
    angle = _atan_reduced(ratio, is_inverted)
    return copysign(
        b.select(bitcast_to_int(x) < 0, _subtract_from_quarter_turns(2, angle), angle), y
    )


def _asin_reduced(x: Value) -> tuple[Value, Value]:
    """Return whether |x| <= 1/2, and asin(|x|) if so or acos(|x|) / 2 otherwise."""
    b, is_small, haversine = x.builder, abs(x) <= 0.5, (1 - abs(x)) * 0.5
    sine, square = (
        b.select(is_small, abs(x), b.op("sqrt", haversine)),
        b.select(is_small, x * x, haversine),
    )
    return is_small, evaluate_odd_series(sine, square, coefficients.ASIN[x.type.bits])


@register_lowering
def asin(x: Value) -> Value:
    is_small, angle = _asin_reduced(x)
    return copysign(
        x.builder.select(is_small, angle, _subtract_from_quarter_turns(1, 2 * angle)), x
    )


@register_lowering
def acos(x: Value) -> Value:
    b, (is_small, angle) = x.builder, _asin_reduced(x)
    return b.select(
        is_small,
        _subtract_from_quarter_turns(1, copysign(angle, x)),
        b.select(x < 0, _subtract_from_quarter_turns(2, 2 * angle), 2 * angle),
    )
