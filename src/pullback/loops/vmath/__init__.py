"""Vectorized elementary functions, accurate to about 3 ULP.

Each does a range reduction, then evaluates a short polynomial. None relies on `fma` rounding only
once, because not every target has that instruction.
"""

from pullback.loops.ir import Value
from pullback.loops.vmath import (
    error_function,
    exponential,
    logarithm,
    powers,
    remainder,
    trigonometric,
)
from pullback.loops.vmath.floats import LOWERINGS

__all__ = [
    "apply",
    "error_function",
    "exponential",
    "logarithm",
    "powers",
    "remainder",
    "trigonometric",
]


def apply(op: str, *args: Value) -> Value:
    return LOWERINGS[op](*args)
