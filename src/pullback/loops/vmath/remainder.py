"""The exact remainder of a division of floats."""

from pullback.loops.ir import F64, Value
from pullback.loops.vmath.floats import (
    copysign,
    fall_back_to_libm,
    register_lowering,
    truncate_significand,
)

_HALF_SIGNIFICAND_BITS = 26
"""The bits of the quotient, and of the divisor's high part, whose products are exact in float64."""


@register_lowering
def rem(x: Value, y: Value) -> Value:
    b = x.builder
    dividend, divisor = (b.cast(abs(operand), F64) for operand in (x, y))
    quotient, high = (
        b.op("trunc", dividend / divisor),
        truncate_significand(divisor, _HALF_SIGNIFICAND_BITS),
    )
    remainder = dividend - quotient * high
    if x.type.bits == 64:
        remainder = remainder - quotient * (divisor - high)
    # The division may have rounded up.
    remainder = b.select(remainder < 0, remainder + divisor, remainder)
    is_exact = (quotient < 2.0**_HALF_SIGNIFICAND_BITS) & (dividend + divisor < 2.0**1000)
    return fall_back_to_libm(~is_exact, copysign(b.cast(remainder, x.type), x), "fmod", x, y)
