"""Strength reduction of powers with a constant exponent."""

import math

from pullback.compiler.rewrites.driver import Rules
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.core.primitive import Primitive
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import where
from pullback.primitives.transcendental import integer_power, power

rules = Rules()
_MAX_EXPONENT = 4
"""The products round at most 5 ulp away from the power."""


@rules.register(power)
def reduce_power_strength(op: Primitive, x: Array, exponent: Array) -> Array | None:
    """Compute a power whose exponent is a small multiple of 1/2 from products and a square root.

    All factors lie on the same side of 1, so none overflows or underflows unless the power does.
    """
    if type(exponent) is not Concrete or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    magnitude, is_negative = abs(float(exponent.values)), bool(exponent.values < 0)
    if not magnitude <= _MAX_EXPONENT or magnitude % 0.5:
        return None
    if magnitude % 1 == 0:
        return integer_power(1 / x if is_negative else x, int(magnitude))
    x = where((x == 0) | (x == -math.inf), abs(x), x)  # `pow` ignores their signs; `sqrt` does not.
    if magnitude == 0.5:  # The reciprocal of a subnormal `x` would overflow.
        return 1 / sqrt(x) if is_negative else sqrt(x)
    base = 1 / x if is_negative else x
    return sqrt(base) * integer_power(base, int(magnitude))
