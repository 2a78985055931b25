"""Replacements for the libm functions that `vmath` calls, for targets without a C library.

They are exact and slow, and handle only rare arguments. float32 is computed in float64.
"""

import functools
import math

from pullback.loops.builder import Builder
from pullback.loops.ir import F32, F64, I64, Function, Type, Value
from pullback.loops.vmath.floats import bitcast_to_int, copysign
from pullback.loops.vmath.trigonometric import select_quadrant, sincos

_U64, _WINDOW = Type("u", 64), Type("u", 192)
_FRACTION_BITS = 1216
"""The fraction bits of 2 / pi that the largest float64 requires."""


def build_libm_function(name: str) -> Function:
    """Build the C function `name`: fmod, sin, cos or tan, with the suffix "f" for float32."""
    type, base_name = (F32, name[:-1]) if name.endswith("f") else (F64, name)
    b = Builder([type] * (2 if base_name == "fmod" else 1), type)
    args = [b.cast(x, F64) for x in b.parameters]
    b.emit_return(
        b.cast(_fmod(*args) if base_name == "fmod" else _emit_trigonometric(base_name, *args), type)
    )
    return b.function


def _decompose_float(x: Value) -> tuple[Value, Value]:
    """Return the integers (m, e) with |x| = m * 2**(e - 1075)."""
    b, bits = x.builder, bitcast_to_int(abs(x))
    exponent = b.op("max", bits >> 52, 1)
    return b.bitcast(bits - ((exponent - 1) << 52), _U64), exponent


def _fmod(x: Value, y: Value) -> Value:
    """Emit fmod by long division of the significands, 11 bits at a time, which fills 64 bits."""
    b, (x_significand, x_exponent), (y_significand, y_exponent) = (
        x.builder,
        _decompose_float(x),
        _decompose_float(y),
    )
    divisor = b.op("max", y_significand, 1)
    remainder = b.variable(x_significand % divisor)
    with b.loop(x_exponent, y_exponent, 11) as exponent:
        remainder.value = (
            remainder.value << b.bitcast(b.op("min", x_exponent - exponent, 11), _U64)
        ) % divisor
    magnitude = b.cast(remainder.value, F64) * 2.0**-52 * b.bitcast(y_exponent << 52, F64)
    result = b.select(abs(x) < abs(y), x, copysign(magnitude, x))
    return b.select((abs(x) < math.inf) & (abs(y) > 0), result, math.nan)


@functools.cache
def _compute_two_over_pi() -> int:
    """Return 2 / pi in fixed point with `_FRACTION_BITS` fraction bits, by Machin's formula."""
    one = 1 << _FRACTION_BITS + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(400))

    return (one << _FRACTION_BITS) // (8 * arccot(5) - 2 * arccot(239))


def _emit_trigonometric(name: str, x: Value) -> Value:
    """Emit sin, cos or tan by Payne-Hanek reduction, which needs only a window of 2 / pi's bits."""
    b, (significand, exponent) = x.builder, _decompose_float(x)
    table = b.constant(_compute_two_over_pi(), Type("u", _FRACTION_BITS + 64))
    unused = b.op("min", _FRACTION_BITS + 1075 - 190 - exponent, _FRACTION_BITS)
    window = b.cast(table >> b.cast(unused, table.type), _WINDOW)
    turns = window * b.cast(significand, _WINDOW)  # Two bits of quadrant, and then a fraction.
    n = b.cast((turns + (1 << 189)) >> 190, I64)
    high, middle, low = (b.cast((turns << 2) >> shift, _U64) for shift in (128, 64, 0))
    negative = b.bitcast(high, I64) < 0
    words = [b.cast(b.select(negative, ~word, word), F64) for word in (high, middle, low)]
    r = (words[0] + (words[1] + words[2] * 2.0**-64) * 2.0**-64) * (math.pi / 2 * 2.0**-64)
    n, r = b.select(x < 0, -n, n), b.select(negative ^ (x < 0), -r, r)
    sine, cosine = (select_quadrant(n + quarter, *sincos(r)) for quarter in (0, 1))
    value = sine if name == "sin" else cosine if name == "cos" else sine / cosine
    return b.select(abs(x) < math.inf, value, math.nan)
