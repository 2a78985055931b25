"""Helpers for the elementary functions: float formats, polynomials and bit manipulation."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from pullback.loops.ir import Type, Value

LOG_2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
LOWERINGS: dict[str, Callable[..., Value]] = {}


class FloatFormat(NamedTuple):
    """A floating-point format, and the number of series terms that its precision requires."""

    fraction_bits: int
    bias: int
    log_terms: int
    sine_terms: int


_FORMATS = {32: FloatFormat(23, 127, 4, 4), 64: FloatFormat(52, 1023, 10, 8)}


def get_format(x: Value) -> FloatFormat:
    return _FORMATS[x.type.bits]


def register_lowering(f: Callable[..., Value]) -> Callable[..., Value]:
    """Register `f` as the lowering of the scalar operation with the same name."""
    LOWERINGS[f.__name__] = f
    return f


def fall_back_to_libm(mask: Value, fast_result: Value, name: str, *args: Value) -> Value:
    """Return `fast_result`, except in the lanes of `mask`, which call the libm function `name`."""
    b, type, result = (
        fast_result.builder,
        fast_result.type,
        fast_result.builder.variable(fast_result),
    )
    name += "f" if type.bits == 32 else ""
    with b.if_then(b.any(mask), is_unlikely=True):
        lanes = [[b.extract_lane(x, lane) for x in args] for lane in range(type.lanes)]
        libm_result = b.vector(
            [
                b.emit_effectful("library", type.with_lanes(1), lane_args, name)
                for lane_args in lanes
            ]
        )
        result.value = b.select(mask, libm_result, fast_result)
    return result.value


@register_lowering
def exact_fma(x: Value, y: Value, z: Value) -> Value:
    """Return x * y + z, rounded once. Without an FMA instruction, LLVM calls libm."""
    return x.builder.emit_pure("exact_fma", x.type, x.builder.broadcast_operands(x, y, z))


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    total = x.builder.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = x.builder.fma(total, x, coefficient)
    return total


def evaluate_odd_series(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """Return x + x**3 P(x**2). The leading term is exact, so rounding errors in P are small."""
    return x.builder.fma(x * square, evaluate_polynomial(square, coefficients), x)


def clamp_above(x: Value, high: float) -> Value:
    """Return min(x, high), propagating NaN."""
    return x.builder.select(x > high, high, x)


def clamp(x: Value, low: float, high: float) -> Value:
    return clamp_above(x.builder.select(x < low, low, x), high)


def copysign(magnitude: Value, sign: Value) -> Value:
    return magnitude.builder.op("copysign", magnitude, sign)


def bitcast_to_int(x: Value) -> Value:
    return x.builder.bitcast(x, Type("i", x.type.bits))


def truncate_significand(x: Value, bits: int) -> Value:
    """Truncate the significand of `x` to `bits` bits, so that products of such values are exact."""
    return x.builder.bitcast(bitcast_to_int(x) & -(2 << get_format(x).fraction_bits - bits), x.type)


def two_product(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the rounded `x * y`, and an approximation of its rounding error."""
    b, half = x.builder, x.type.bits * 2 // 5
    x_high, y_high = truncate_significand(x, half), truncate_significand(y, half)
    rounding_error = b.fma(x_high, y - y_high, b.fma(x_high, y_high, -(x * y)))
    return x * y, b.fma(x - x_high, y, rounding_error)


def scale_subnormal(x: Value) -> tuple[Value, Value]:
    """Return whether the positive `x` is subnormal, and `x` scaled by 2**60 if it is."""
    subnormal = x < 2.0 ** (1 - get_format(x).bias)
    return subnormal, x.builder.select(subnormal, x * 2.0**60, x)


def split_constant(number: Fraction, bits: int, count: int = 2) -> list[float]:
    """Split `number` into `count` floats. All but the last have `bits` bits, so multiples are
    exact.
    """
    terms = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        terms.append(float(round(number / unit) * unit))
        number -= Fraction(terms[-1])
    return [*terms, float(number)]


def reduce_range(x: Value, period: Sequence[float], offset: int = 0) -> tuple[Value, Value]:
    """Return (bits, r) with x = n * period + r and |r| <= period / 2. `period` is from
    `split_constant`. The integer `bits` is `n + offset` modulo 2**(fraction_bits - 1).
    """
    b = x.builder
    magic = b.constant(1.5 * 2.0 ** get_format(x).fraction_bits + offset, x.type)
    shifted = b.fma(x, 1 / sum(period), magic)  # Rounds, and leaves n in the low bits.
    for term in period:
        x = b.fma(shifted - magic, -term, x)
    return bitcast_to_int(shifted), x
