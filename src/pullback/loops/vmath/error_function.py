"""The error function, its complement and its inverse."""

import math

from pullback.loops.ir import Value
from pullback.loops.vmath import coefficients
from pullback.loops.vmath.exponential import exp
from pullback.loops.vmath.floats import (
    clamp_above,
    copysign,
    evaluate_polynomial,
    register_lowering,
    two_product,
)
from pullback.loops.vmath.logarithm import approximate_log
from pullback.primitives.transcendental import GILES_CENTRE, GILES_TAIL


def _erf_near_zero(x: Value) -> Value:
    return x.builder.fma(x, evaluate_polynomial(x * x, coefficients.ERF[x.type.bits]), x)


@register_lowering
def erf(x: Value) -> Value:
    b, magnitude, end = x.builder, abs(x), coefficients.ERF_END[x.type.bits]
    tail = 1 - evaluate_polynomial(magnitude - (1 + end) / 2, coefficients.ERF_TAIL[x.type.bits])
    return b.select(
        magnitude < 1, _erf_near_zero(x), copysign(b.select(magnitude > end, 1, tail), x)
    )


@register_lowering
def erfc(x: Value) -> Value:
    b, magnitude = x.builder, clamp_above(abs(x), coefficients.ERFC_END[x.type.bits])
    excess = evaluate_polynomial((magnitude - 3) / (magnitude + 3), coefficients.ERFC[x.type.bits])
    tail = exp(*two_product(magnitude, -magnitude), (1 + excess) / b.fma(magnitude, 2, 1))
    return b.select(magnitude < 0.5, 1 - _erf_near_zero(x), b.select(x < 0, 2 - tail, tail))


@register_lowering
def erf_inv(x: Value) -> Value:
    b, magnitude, w = x.builder, abs(x), 0 - approximate_log((1 - x) * (1 + x))
    if x.type.bits == 32:
        tail = evaluate_polynomial(b.op("sqrt", w) - 3, GILES_TAIL)
        ratio = b.select(w < 5, evaluate_polynomial(w - 2.5, GILES_CENTRE), tail)
    else:
        result = b.variable(evaluate_polynomial(w - 3.125, coefficients.ERFINV[64]))
        with b.if_then(b.any(w > 6.25)):  # True for about one input in a thousand.
            root = b.op("sqrt", w)
            tail = root + evaluate_polynomial(1 / root - 0.28, coefficients.ERFINV_TAIL[64])
            result.value = b.select(w > 6.25, tail, result.value)
        ratio = result.value
    special_value = b.select(magnitude.eq(1), b.constant(math.inf, x.type), math.nan)
    return x * b.select(magnitude < 1, ratio, special_value)  # type: ignore[no-any-return]
