"""Elementwise functions. `ufuncs` wraps those that have methods such as `.reduce`."""

import builtins
import math
from collections.abc import Callable

import numpy as np

from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.strictness import allow_rank_promotion
from pullback.core.types import as_integer
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.conventions import reject_out, set_public_name
from pullback.numpy.shapes import broadcast_arrays
from pullback.primitives import arithmetic as a
from pullback.primitives import elementwise as parts
from pullback.primitives import transcendental as t
from pullback.primitives.derivative_rules import widen_halves
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, where
from pullback.primitives.operators import (
    absolute,
    equal,
    floor_divide,
    greater,
    greater_equal,
    left_shift,
    less,
    less_equal,
    not_equal,
    power,
    promote_bool,
    remainder,
    right_shift,
    true_divide,
)
from pullback.primitives.promotion import promote, promote_operands, require_real
from pullback.primitives.shapes import full
from pullback.transforms.custom_derivatives import custom_jvp
from pullback.transforms.derivatives import jvp

__all__ = [
    "abs", "absolute", "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_right_shift", "cbrt", "ceil",
    "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad", "degrees", "divide", "divmod",
    "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor", "floor_divide", "fmod", "gcd",
    "greater", "greater_equal", "hypot", "imag", "invert", "lcm", "left_shift", "less",
    "less_equal", "log", "log1p", "log2", "log10", "mod", "modf", "not_equal", "positive", "pow",
    "power", "rad2deg", "radians", "real", "reciprocal", "remainder", "right_shift", "rint",
    "round", "sign", "sin", "sinc", "sinh", "sqrt", "square", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip

Unary = Callable[[ArrayLike], Array]
Binary = Callable[[ArrayLike, ArrayLike], Array]


def as_inexact_array(function_name: str, x: ArrayLike) -> Array:
    """Convert `x` to an array with a floating-point or complex dtype."""
    if isinstance(x, Array) and x.aval.dtype.kind == "f":
        return x
    return promote(function_name, x, inexact=True)[0]


def define_unary_function(
    name: str,
    op: Callable[[Array], Array],
    prepare: Callable[[str, ArrayLike], Array] = as_inexact_array,
) -> Unary:
    """Define the public function `name` as `op(prepare(name, x))`."""

    def apply_op(x: ArrayLike, /) -> Array:
        return op(prepare(name, x))

    return cache_trace(set_public_name(name, apply_op))


def _compute_hypot(x: Array, y: Array) -> Array:
    require_real("hypot", x, error_type=ValueError)
    return a.hypot(x, y)


def define_binary_function(
    name: str, op: Callable[[Array, Array], Array], inexact: bool = True
) -> Binary:
    """Define the public function `name`, which promotes its arguments and applies `op`."""

    def apply_op(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return op(*promote_operands(name, x1, x2, inexact=inexact))

    return cache_trace(set_public_name(name, apply_op))


def as_unpromoted_array(function_name: str, x: ArrayLike) -> Array:
    return as_array(x, function_name)


def _as_real_float(function_name: str, x: ArrayLike) -> Array:
    require_real(function_name, x := as_inexact_array(function_name, x))
    return x


def _define_unary_for_kinds(kinds: str, name: str, op: Callable[[Array], Array]) -> Unary:
    """Define a function that applies `op` to the dtype `kinds`, and is the identity for others."""
    return define_unary_function(
        name, lambda x: op(x) if dtypes.get_kind(x.dtype) in kinds else x, as_unpromoted_array
    )


# fmt: off
_log10 = t.define_unary(
    "log10", np.log10, lambda x, y: 1 / math.log(10) / x, lambda z: t.log(z) / math.log(10),
    formula=widen_halves(lambda x: t.log(x) / math.log(10)))
# fmt: on

exp = define_unary_function("exp", t.exp)
exp2 = define_unary_function("exp2", t.exp2)
expm1 = define_unary_function("expm1", t.expm1)
log = define_unary_function("log", t.log)
log2 = define_unary_function("log2", t.log2)
log10 = define_unary_function("log10", _log10)
log1p = define_unary_function("log1p", t.log1p)
sqrt = define_unary_function("sqrt", a.sqrt)
cbrt = define_unary_function("cbrt", t.cbrt)
square = define_unary_function("square", lambda x: t.square(promote_bool(x)), as_unpromoted_array)
reciprocal = define_unary_function("reciprocal", lambda x: 1 / x)
hypot = define_binary_function("hypot", _compute_hypot)
float_power = define_binary_function("float_power", t.power)

sin = define_unary_function("sin", t.sin)
cos = define_unary_function("cos", t.cos)
tan = define_unary_function("tan", t.tan)
sinh = define_unary_function("sinh", t.sinh)
cosh = define_unary_function("cosh", t.cosh)
tanh = define_unary_function("tanh", t.tanh)
arcsin = asin = define_unary_function("arcsin", t.asin)
arccos = acos = define_unary_function("arccos", t.acos)
arctan = atan = define_unary_function("arctan", t.atan)
arctan2 = atan2 = define_binary_function("arctan2", t.atan2)
arcsinh = asinh = define_unary_function("arcsinh", t.asinh)
arccosh = acosh = define_unary_function("arccosh", t.acosh)
arctanh = atanh = define_unary_function("arctanh", t.atanh)
deg2rad = radians = define_unary_function("deg2rad", lambda x: x * (math.pi / 180))
rad2deg = degrees = define_unary_function("rad2deg", lambda x: x * (180 / math.pi))

positive = define_unary_function("positive", lambda x: x, as_unpromoted_array)
fabs = define_unary_function("fabs", a.absolute, _as_real_float)
sign = define_unary_function("sign", a.sign, as_unpromoted_array)
copysign = define_binary_function("copysign", a.copysign)
floor = _define_unary_for_kinds("fc", "floor", a.floor)
ceil = _define_unary_for_kinds("fc", "ceil", a.ceil)
trunc = _define_unary_for_kinds("fc", "trunc", a.trunc)
rint = define_unary_function("rint", lambda x: round(x))

real = _define_unary_for_kinds("c", "real", parts.real)
imag = define_unary_function(
    "imag", lambda x: parts.imag(x) if x.dtype.kind == "c" else full(x.aval, 0), as_unpromoted_array
)
conjugate = conj = _define_unary_for_kinds("c", "conjugate", a.conj)

invert = bitwise_not = bitwise_invert = define_unary_function(
    "invert", a.bit_not, as_unpromoted_array
)
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift
abs, divide, mod, pow = absolute, true_divide, remainder, power


def bitwise_count(x: ArrayLike, /) -> Array:
    """The number of set bits in the magnitude of each element."""
    return convert(
        a.population_count(absolute(promote_bool(as_array(x, "bitwise_count")))), dtypes.uint8
    )


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The argument of each complex number, in radians or degrees."""
    z = as_inexact_array("angle", z)
    radians = t.atan2(imag(z), real(z))
    return degrees(radians) if deg else radians


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Each element rounded to `decimals` places. A tie goes to the even neighbour."""
    reject_out("round", out)
    return _round_decimals(as_array(a, "round"), as_integer(decimals))


around = round


def _round_decimals(x: Array, decimals: int) -> Array:
    if x.dtype.kind == "c":
        return parts.apply_by_parts(lambda part: _round_decimals(part, decimals))(x)
    if not dtypes.is_inexact(x.dtype):
        return x if decimals >= 0 else _round_to_multiple(x, 10**-decimals)
    if decimals == 0:
        return a.rint(x)
    if dtypes.is_half(x.dtype):  # Scaling would overflow, or round twice.
        return convert(_round_decimals(convert(x, dtypes.float32), decimals), x.dtype)
    scale = 10.0 ** builtins.abs(decimals)
    rounded = a.rint(x * scale if decimals > 0 else x / scale)
    y = rounded / scale if decimals > 0 else rounded * scale
    # The scale may overflow.
    return where(absolute(y) < np.inf, y, where(rounded == 0, rounded, x))


def _round_to_multiple(x: Array, unit: int) -> Array:
    quotient, residue = divmod(x, unit)
    return where(residue + (quotient & 1) > unit // 2, quotient + 1, quotient) * unit


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The remainder that has the sign of `x1`. An integer modulo zero is zero."""
    x, y = map(promote_bool, promote_operands("fmod", x1, x2))
    return a.rem(x, y if dtypes.is_inexact(y.dtype) else where(y == 0, 1, y))


def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """The fractional and the integral part of each element."""
    reject_out("modf", out)
    x = as_inexact_array("modf", x)
    integral = a.trunc(x)
    return a.copy_zero_sign(where(absolute(x) == np.inf, 0, x - integral), x), integral


@allow_rank_promotion
def gcd(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The greatest common divisor of integers, by Euclid's algorithm."""
    x, y = promote_operands("gcd", x1, x2)
    if x.dtype.kind not in "iu":
        raise make_error(
            ValueError,
            "gcd and lcm need integers.",
            describe_operand(x1, "x1"),
            describe_operand(x2, "x2"),
        )

    def reduce_pair(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = pair
        return where(y == 0, x, y), fmod(x, y)

    start = tuple(convert(v, x.dtype) for v in broadcast_arrays(x, y))
    return absolute(lax.while_loop(lambda pair: (pair[1] != 0).any(), reduce_pair, start)[0])


def lcm(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The least common multiple of integers. As in NumPy, a result that overflows wraps around."""
    x, y = promote_operands("lcm", x1, x2)
    return absolute(x) * absolute(y // gcd(x, y))


def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, whose derivatives are accurate at and near 0 too."""
    return _compute_sinc(as_inexact_array("sinc", x))


@widen_halves
def _compute_sinc(x: Array) -> Array:
    angle = x * math.pi
    is_limit = absolute(real(angle)) == np.inf
    if x.dtype.kind == "c":
        is_limit &= absolute(imag(angle)) < np.inf
    return where(is_limit, 0, _unnormalized_sinc(angle))


@custom_jvp
def _unnormalized_sinc(angle: Array) -> Array:
    is_zero = angle == 0
    return where(is_zero, 1, t.sin(angle) / where(is_zero, 1, angle))


_unnormalized_sinc.defjvp(lambda primals, tangents: jvp(_compute_smooth_sinc, primals, tangents))


def _compute_smooth_sinc(angle: Array) -> Array:
    # Near 0 the quotient's derivatives cancel, so use the Taylor series.
    is_small = absolute(angle) < 1
    squared, large_angle = t.square(where(is_small, angle, 0)), where(is_small, 1, angle)
    series = scalar_like(angle, 0)
    for k in reversed(range(11 if dtypes.to_real(angle.dtype) == dtypes.float64 else 7)):
        series = series * squared + (-1) ** k / math.factorial(2 * k + 1)
    return where(is_small, series, t.sin(large_angle) / large_angle)


def _subtract_safely(x: Array, y: Array) -> Array:
    """Return `x - y`, but 0 instead of NaN for equal infinities."""
    return where((x == y) & (absolute(x) == np.inf), 0, x - y)


def _define_logaddexp(name: str, scale: float) -> Binary:
    """Define `log(b**x + b**y)` to the base `b = exp(scale)`.

    It is a primitive because the formula uses `maximum` and `absolute`, whose kinks cancel in the
    value but would not in the derivatives.
    """

    def compute_real(x: Array, y: Array) -> Array:
        return a.maximum(x, y) + t.log1p(t.exp(absolute(_subtract_safely(x, y)) * -scale)) / scale

    def compute_tangent_term(d: Array, x: Array, y: Array) -> Array:
        return d * t.precise_logistic(_subtract_safely(x, y) * scale)

    def compute_complex(z: Array, w: Array) -> Array:
        large, small = where(z < w, w, z), where(z < w, z, w)
        total = large * scale + t.log1p(t.exp(_subtract_safely(small, large) * scale))
        phase = remainder(imag(total) + math.pi, 2 * math.pi) - math.pi
        phase = where(absolute(imag(total)) < math.pi, imag(total), phase)
        return parts.make_complex(real(total), phase) / scale

    tangents = [
        lambda d, _, x, y: compute_tangent_term(d, x, y),
        lambda d, _, x, y: compute_tangent_term(d, y, x),
    ]
    real_primitive = Elementwise(
        name, "f", getattr(np, name), tangents, formula=widen_halves(compute_real)
    )
    return define_binary_function(
        name, lambda x, y: compute_complex(x, y) if x.dtype.kind == "c" else real_primitive(x, y)
    )


logaddexp = _define_logaddexp("logaddexp", 1.0)
logaddexp2 = _define_logaddexp("logaddexp2", math.log(2))
