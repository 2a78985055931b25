"""Powers and cube roots."""

import math

from pullback.loops.ir import F64, I32, Value
from pullback.loops.vmath.exponential import exp
from pullback.loops.vmath.floats import (
    LOG_2,
    bitcast_to_int,
    clamp,
    copysign,
    evaluate_polynomial,
    get_format,
    register_lowering,
    scale_subnormal,
    split_constant,
    truncate_significand,
    two_product,
)
from pullback.loops.vmath.logarithm import (
    ATANH_SERIES,
    decompose_log_argument,
    handle_log_special_cases,
)


def _compute_extended_log(x: Value) -> tuple[Value, Value]:
    """Return log(x) as a sum of two floats. exp amplifies its error, so it needs ten extra bits."""
    b, (k, f) = x.builder, decompose_log_argument(x)
    if x.type.bits == 32:
        s = b.cast(f, F64) / (2 + b.cast(f, F64))
        wide = b.fma(s, evaluate_polynomial(s * s, ATANH_SERIES[:7]), b.cast(k, F64) * math.log(2))
        return b.cast(wide, x.type), b.cast(wide - b.cast(b.cast(wide, x.type), F64), x.type)
    # log(1 + f) = 2 atanh(s) + 2 atanh(d), where s is truncated so that its cube is exact.
    s, f_head = truncate_significand(f / (2 + f), 17), truncate_significand(f, 26)
    d = b.fma(-s, f - f_head, b.fma(-s, f_head, f - 2 * s)) / b.fma(-s, f, 2 + f)
    cube, (high, low) = s * s * s, split_constant(LOG_2, 32)
    cubic = truncate_significand(cube * (2 / 3), 26)
    rest = b.fma(d, evaluate_polynomial(d * d, ATANH_SERIES[:2]), (2 * cube - 3 * cubic) * (1 / 3))
    rest = b.fma(cube * (s * s), evaluate_polynomial(s * s, ATANH_SERIES[2:]), b.fma(k, low, rest))
    total = truncate_significand(k * high + 2 * s + cubic + rest, 26)
    return total, k * high - total + 2 * s + cubic + rest


@register_lowering
def pow(x: Value, y: Value) -> Value:
    b, magnitude = x.builder, abs(x)
    (high, low), finite = _compute_extended_log(magnitude), clamp(y, -1e25, 1e25)
    exponent, rounding_error = two_product(finite, handle_log_special_cases(magnitude, high))
    # Where the correction is not tiny, the result is zero, infinite or NaN without it.
    result = exp(exponent, b.select(abs(exponent) < 1000, b.fma(finite, low, rounding_error), 0))
    is_integer = b.op("trunc", y).eq(y)
    is_odd = is_integer & (b.op("trunc", y * 0.5) * 2).ne(y)
    result = b.select(~is_integer & (x < 0) & (x > -math.inf), math.nan, result)
    return b.select(y.eq(0) | x.eq(1), 1, b.select(is_odd, copysign(result, x), result))


@register_lowering
def cbrt(x: Value) -> Value:
    b, format, low_bits = x.builder, get_format(x), x.type.bits - 32
    subnormal, magnitude = scale_subnormal(abs(x))
    # A float's bits approximate its logarithm, so dividing them by 3 gives the root within 3%.
    third = (
        b.cast(b.cast(bitcast_to_int(magnitude) >> low_bits, I32) / 3, bitcast_to_int(x).type)
        << low_bits
    )
    y = b.bitcast(third + int((2 * format.bias / 3 - 0.033) * 2**format.fraction_bits), x.type)
    # Halley's method, then one Newton step, which rounds better.
    for _ in range(x.type.bits // 32):
        quotient = magnitude / (y * y)
        y = y * (b.fma(2, quotient, y) / b.fma(2, y, quotient))
    y = b.fma(magnitude / (y * y) - y, 1 / 3, y)
    y = copysign(b.select(subnormal, y * 2.0**-20, y), x)
    return b.select((magnitude > 0) & (abs(x) < math.inf), y, x)
