"""Exponentials, and the hyperbolic functions."""

import math
from collections.abc import Sequence

from pullback.loops.ir import Value
from pullback.loops.vmath import coefficients
from pullback.loops.vmath.floats import (
    LOG_2,
    bitcast_to_int,
    clamp,
    clamp_above,
    copysign,
    evaluate_odd_series,
    evaluate_polynomial,
    get_format,
    reduce_range,
    register_lowering,
    split_constant,
)


def _extract_power_of_two(x: Value, period: Sequence[float], offset: int) -> tuple[Value, Value]:
    """Return (2**(n + offset), r) with x = n * period + r. The power's exponent wraps around."""
    fraction_bits, bias, *_ = get_format(x)
    biased, r = reduce_range(x, period, bias + offset)
    return x.builder.bitcast(biased << fraction_bits, x.type), r


def _subtract_bits(x: Value, y: Value) -> Value:
    return x.builder.bitcast(bitcast_to_int(x) - bitcast_to_int(y), x.type)


def _expm1_near_zero(r: Value) -> Value:
    """Return exp(r) - 1, for |r| <= log(2) / 2."""
    b, series = r.builder, coefficients.EXP[r.type.bits]
    # Horner's rule on pairs of terms has the same operation count and half the latency.
    *pairs, total = [evaluate_polynomial(r, series[k : k + 2]) for k in range(0, len(series), 2)]
    for pair in reversed([r, *pairs]):
        total = b.fma(total, r * r, pair)
    return total


def _decompose_exp(
    x: Value, correction: Value | None = None, offset: int = 0
) -> tuple[Value, Value]:
    """Return (2**(n + offset), m) with exp(x + correction) = 2**n * (1 + m)."""
    scale, r = _extract_power_of_two(x, split_constant(LOG_2, x.type.bits // 2), offset)
    return scale, _expm1_near_zero(r if correction is None else r + correction)


def _reconstruct_exp(
    x: Value, unit: float, scale: Value, m: Value, factor: Value | None = None
) -> Value:
    """Return factor * 2**n * (1 + m), about factor * 2**(x / unit), for `scale` = 2**(n + bias).

    Scaling in two steps reaches subnormals and infinity. A multiplication that underflows takes a
    slow path on most CPUs, so there the smallest normal number is added in the same instruction,
    which rounds alike, and then subtracted from the bits.
    """
    b, (fraction_bits, bias, *_) = x.builder, get_format(x)
    halved_bits = b.op("lshr", bitcast_to_int(scale), 1)
    second = b.bitcast(halved_bits & (2 * bias + 1) << fraction_bits, x.type)
    first = _subtract_bits(scale, second)
    first = first if factor is None else first * factor
    offset = b.select(x < (0.99 - bias) * unit, 2.0 ** (1 - bias), b.constant(0, x.type))
    return _subtract_bits(b.fma(b.fma(m, first, first), second, offset), offset)


def _clamp_exp_argument(x: Value, unit: float) -> Value:
    """Clamp `x` to where 2**(x / unit) rounds to 0 or overflows."""
    fraction_bits, bias, *_ = get_format(x)
    return clamp(x, -(bias + fraction_bits + 3) * unit, (bias + 3) * unit)


@register_lowering
def exp(x: Value, correction: Value | None = None, factor: Value | None = None) -> Value:
    """Return factor * exp(x + correction), for a tiny `correction` and a `factor` up to 1."""
    x = _clamp_exp_argument(x, math.log(2))
    return _reconstruct_exp(
        x, math.log(2), *_decompose_exp(x, correction, get_format(x).bias), factor
    )


@register_lowering
def exp2(x: Value) -> Value:
    x = _clamp_exp_argument(x, 1)
    scale, r = _extract_power_of_two(x, [1], get_format(x).bias)
    return _reconstruct_exp(x, 1, scale, _expm1_near_zero(r * math.log(2)))


@register_lowering
def expm1(x: Value) -> Value:
    b = x.builder
    half, m = _decompose_exp(clamp(x, -50, (get_format(x).bias + 1.25) * math.log(2)), offset=-1)
    return b.select(abs(x) < 1e-20, x, b.fma(half, m, half - 0.5) * 2)


@register_lowering
def logistic(x: Value) -> Value:
    """Return 1 / (1 + exp(-x)). Subnormals vanish when added to 1, so one scaling step is
    enough.
    """
    half, m = _decompose_exp(-clamp(x, -(get_format(x).bias + 2) * math.log(2), 40), offset=-1)
    return 0.5 / x.builder.fma(m + 1, half, 0.5)  # type: ignore[no-any-return]


def _compute_half_exponentials(x: Value) -> tuple[Value, Value]:
    """Return exp(|x|) / 2 and exp(-|x|) / 2. The first stays finite slightly beyond exp's
    overflow.
    """
    magnitude = clamp_above(abs(x), (get_format(x).bias + 3) * math.log(2))
    scale, m = _decompose_exp(magnitude, offset=-4)  # A larger `offset` could overflow `scale`.
    half_exp = x.builder.fma(m, scale, scale) * 8
    return half_exp, 0.25 / half_exp


@register_lowering
def cosh(x: Value) -> Value:
    return x.builder.op("add", *_compute_half_exponentials(x))


@register_lowering
def sinh(x: Value) -> Value:
    b, magnitude = x.builder, abs(x)
    series = [1 / math.factorial(2 * k + 3) for k in range(get_format(x).sine_terms)]
    return copysign(
        b.select(
            magnitude < 1,
            evaluate_odd_series(magnitude, x * x, series),
            b.op("sub", *_compute_half_exponentials(x)),
        ),
        x,
    )


@register_lowering
def tanh(x: Value) -> Value:
    # Where n is large, tanh is flat.
    scale, r = _extract_power_of_two(clamp_above(abs(x + x), 40), [math.log(2)], 0)
    expm1_2x = x.builder.fma(scale, _expm1_near_zero(r), scale - 1)
    return copysign(expm1_2x / (expm1_2x + 2), x)
