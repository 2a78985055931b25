"""Elementwise functions. Operands share one dtype, and broadcast by NumPy's rules."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pullback import primitives
from pullback.core import dtypes, tree
from pullback.core.array import Array, ArrayLike, as_array, from_numpy, get_aval, is_array_like
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error, wrap_argument_errors
from pullback.core.metadata import set_metadata
from pullback.core.narrowing import resolve_dtype
from pullback.core.types import as_integer
from pullback.eager.trace_cache import cache_trace
from pullback.lax.operands import as_same_dtype, describe_argument, require_dtype_kind
from pullback.primitives import arithmetic, elementwise, transcendental
from pullback.primitives.elementwise import (
    Elementwise,
    convert,
    scalar_like,
    where,
    widen_small_float,
)
from pullback.primitives.masks import masking_select
from pullback.primitives.promotion import check_broadcast_shape

__all__ = [
    "AccuracyMode", "RoundingMethod", "Tolerance", "abs", "acos", "acosh", "acospi", "add", "asin",
    "asinh", "asinpi", "atan", "atan2", "atan2pi", "atanh", "atanpi", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clamp", "clz", "complex", "conj",
    "convert_element_type", "cos", "cosh", "cospi", "div", "dtype", "eq", "erf", "erf_inv", "erfc",
    "exp", "exp2", "exp2m1", "expm1", "floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le",
    "log", "log1p", "log2", "log2p1", "logistic", "lt", "max", "min", "mul", "ne", "neg",
    "population_count", "pow", "real", "reciprocal", "rem", "round", "rsqrt", "select", "select_n",
    "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "tanpi",
]  # fmt: skip


class AccuracyMode(enum.Enum):
    """A request for accuracy. By default, each function is within 4 ulps.

    HIGHEST computes narrower dtypes in 64 bits. It also keeps the relative accuracy of the
    derivatives of `tanh` and `logistic` where their results round to 1.
    """

    HIGHEST = 1
    DEFAULT = 2


@dataclass(frozen=True)
class Tolerance:
    """The largest acceptable error. Unless `rtol` or `ulps` allows 4 ulps, it means HIGHEST.

    In 64 bits that raises `ValueError`, because no implementation is more accurate.
    """

    atol: float = 0.0
    rtol: float = 0.0
    ulps: int = 0


class RoundingMethod(enum.IntEnum):
    """How `round` breaks ties."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


class Unary(Protocol):
    def __call__(self, x: ArrayLike, *, accuracy: object = None) -> Array: ...


def _as_broadcastable_operands(function_name: str, *operands: ArrayLike) -> list[Array]:
    arrays = as_same_dtype(function_name, *operands)
    if len({x.aval.shape for x in arrays} - {()}) > 1:
        check_broadcast_shape(f"lax.{function_name}", operands, arrays)
    return arrays


_DEFAULT_ULPS = 4
_PRECISE_VARIANTS: dict[Elementwise, Callable[[Array], Array]] = {
    transcendental.tanh: transcendental.precise_tanh,
    transcendental.logistic: transcendental.precise_logistic,
}


def _apply_with_accuracy(function_name: str, op: Elementwise, x: Array, accuracy: object) -> Array:
    if not isinstance(accuracy, (AccuracyMode, Tolerance)):
        message = f"{function_name} got accuracy={accuracy!r}."
        raise make_error(
            TypeError, message, fix="Pass a lax.AccuracyMode, a lax.Tolerance or None."
        )
    if accuracy is AccuracyMode.DEFAULT or not dtypes.is_inexact(x.dtype):
        return op(x)
    wide_dtype = np.dtype(np.complex128 if x.dtype.kind == "c" else np.float64)
    if isinstance(accuracy, Tolerance):
        relative_ulps = accuracy.rtol / float(dtypes.finfo(dtypes.to_real(x.dtype)).eps)
        if accuracy.ulps >= _DEFAULT_ULPS or relative_ulps >= _DEFAULT_ULPS:
            return op(x)
        if x.dtype == wide_dtype:
            message = f"{function_name} cannot guarantee {accuracy} in {x.dtype}."
            raise make_error(ValueError, message, fix=f"Allow ulps={_DEFAULT_ULPS} or more.")
    result_type = op.abstract_eval(x.aval)
    y = _PRECISE_VARIANTS.get(op, op)(convert(x, wide_dtype))
    return convert(y, result_type.dtype, result_type.weak_type)


def _make_unary(name: str, op: Elementwise, summary: str) -> Unary:
    def apply_op(x: ArrayLike, *, accuracy: object = None) -> Array:
        array = as_array(x, function_name)
        return (
            op(array)
            if accuracy is None
            else _apply_with_accuracy(function_name, op, array, accuracy)
        )

    function_name = f"lax.{name}"
    return _make_public(apply_op, name, summary)


def _make_binary(
    name: str, op: Callable[[Array, Array], Array], summary: str
) -> Callable[[ArrayLike, ArrayLike], Array]:
    def apply_op(x: ArrayLike, y: ArrayLike) -> Array:
        return op(*_as_broadcastable_operands(name, x, y))

    return _make_public(apply_op, name, summary)


def _make_real_unary(
    name: str, op: Callable[[Array], Array], summary: str
) -> Callable[[ArrayLike], Array]:
    def apply_op(x: ArrayLike) -> Array:
        return op(require_dtype_kind(name, x, "f", "real floating numbers"))

    return _make_public(apply_op, name, summary)


def _make_special(name: str, summary: str) -> Callable[[ArrayLike], Array]:
    """Wrap `primitives.special.<name>`, which is imported on first call to reduce start-up time."""
    return _make_real_unary(name, lambda x: getattr(primitives.special, name)(x), summary)


def _make_public[F: Callable[..., Array]](function: F, name: str, summary: str) -> F:
    """Set the name and docstring of `function`, and cache its traces."""
    return cache_trace(set_metadata(function, name, f"Elementwise, {summary}."))


def _divide_by_pi(op: Elementwise) -> Callable[..., Array]:
    """Return `op` divided by pi. Unlike multiplying by 1/pi, this maps a rounded pi/2 to exactly
    0.5.
    """
    return lambda *xs: op(*xs) / math.pi


def _atan2(x: Array, y: Array) -> Array:
    if x.dtype.kind != "c":
        return transcendental.atan2(x, y)
    return -1j * transcendental.log((y + 1j * x) * arithmetic.rsqrt(x * x + y * y))


neg = _make_unary("neg", arithmetic.neg, "`-x`")
abs = _make_unary("abs", arithmetic.absolute, "the magnitude of `x`")
sign = _make_unary("sign", arithmetic.sign, "`x / abs(x)`, and `x` itself where it is zero")
floor = _make_unary("floor", arithmetic.floor, "`x` rounded down")
ceil = _make_unary("ceil", arithmetic.ceil, "`x` rounded up")
real = _make_unary("real", elementwise.real, "the real part of the complex `x`")
imag = _make_unary("imag", elementwise.imag, "the imaginary part of the complex `x`")
square = _make_unary("square", transcendental.square, "`x * x`")
sqrt = _make_unary("sqrt", arithmetic.sqrt, "the square root")
rsqrt = _make_unary("rsqrt", arithmetic.rsqrt, "`1 / sqrt(x)`")
cbrt = _make_unary("cbrt", transcendental.cbrt, "the cube root")
exp = _make_unary("exp", transcendental.exp, "`e ** x`")
exp2 = _make_unary("exp2", transcendental.exp2, "`2 ** x`")
expm1 = _make_unary("expm1", transcendental.expm1, "`exp(x) - 1`, accurate near zero")
log = _make_unary("log", transcendental.log, "the natural logarithm")
log1p = _make_unary("log1p", transcendental.log1p, "`log(1 + x)`, accurate near zero")
log2 = _make_unary("log2", transcendental.log2, "the logarithm to base 2")
exp2m1 = _make_special("exp2m1", "`2 ** x - 1`, accurate near zero")
log2p1 = _make_special("log2p1", "`log2(1 + x)`, accurate near zero")
logistic = _make_unary("logistic", transcendental.logistic, "`1 / (1 + exp(-x))`")
sin = _make_unary("sin", transcendental.sin, "the sine")
cos = _make_unary("cos", transcendental.cos, "the cosine")
tan = _make_unary("tan", transcendental.tan, "the tangent")
asin = _make_unary("asin", transcendental.asin, "the inverse of `sin`")
acos = _make_unary("acos", transcendental.acos, "the inverse of `cos`")
atan = _make_unary("atan", transcendental.atan, "the inverse of `tan`")
sinpi = _make_special("sinpi", "`sin(pi * x)`, accurate near integers and for large `x`")
cospi = _make_special("cospi", "`cos(pi * x)`, as accurate as `sinpi`")
tanpi = _make_special("tanpi", "`tan(pi * x)`, as accurate as `sinpi`")
asinpi = _make_real_unary("asinpi", _divide_by_pi(transcendental.asin), "`asin(x) / pi`")
acospi = _make_real_unary("acospi", _divide_by_pi(transcendental.acos), "`acos(x) / pi`")
atanpi = _make_real_unary("atanpi", _divide_by_pi(transcendental.atan), "`atan(x) / pi`")
sinh = _make_unary("sinh", transcendental.sinh, "the hyperbolic sine")
cosh = _make_unary("cosh", transcendental.cosh, "the hyperbolic cosine")
tanh = _make_unary("tanh", transcendental.tanh, "the hyperbolic tangent")
asinh = _make_unary("asinh", transcendental.asinh, "the inverse of `sinh`")
acosh = _make_unary("acosh", transcendental.acosh, "the inverse of `cosh`")
atanh = _make_unary("atanh", transcendental.atanh, "the inverse of `tanh`")
erf = _make_unary("erf", transcendental.erf, "the error function")
erfc = _make_unary("erfc", transcendental.erfc, "`1 - erf(x)`, accurate for large `x`")
erf_inv = _make_unary("erf_inv", transcendental.erf_inv, "the inverse of `erf`")
bitwise_not = _make_unary("bitwise_not", arithmetic.bit_not, "`~x`")
population_count = _make_unary(
    "population_count", arithmetic.population_count, "the number of set bits"
)
clz = _make_unary("clz", arithmetic.clz, "the number of leading zero bits")

add = _make_binary("add", arithmetic.add, "`x + y`")
sub = _make_binary("sub", arithmetic.sub, "`x - y`")
div = _make_binary("div", arithmetic.div, "`x / y`. Integers round towards zero")
rem = _make_binary("rem", arithmetic.rem, "the remainder of `div`, which has the sign of `x`")
max = _make_binary("max", arithmetic.maximum, "the larger of `x` and `y`. NaN propagates")
min = _make_binary("min", arithmetic.minimum, "the smaller of `x` and `y`. NaN propagates")
atan2 = _make_binary("atan2", _atan2, "`atan(x / y)`, in the quadrant of the point `(y, x)`")
atan2pi = _make_binary("atan2pi", _divide_by_pi(transcendental.atan2), "`atan2(x, y) / pi`")
complex = _make_binary("complex", elementwise.make_complex, "`x + iy`")
eq = _make_binary("eq", arithmetic.eq, "`x == y`")
ne = _make_binary("ne", arithmetic.ne, "`x != y`")
lt = _make_binary("lt", arithmetic.lt, "`x < y`")
le = _make_binary("le", arithmetic.le, "`x <= y`")
gt = _make_binary("gt", lambda x, y: y < x, "`x > y`")
ge = _make_binary("ge", lambda x, y: y <= x, "`x >= y`")
bitwise_and = _make_binary("bitwise_and", arithmetic.bit_and, "`x & y`")
bitwise_or = _make_binary("bitwise_or", arithmetic.bit_or, "`x | y`")
bitwise_xor = _make_binary("bitwise_xor", arithmetic.bit_xor, "`x ^ y`")
shift_left = _make_binary("shift_left", arithmetic.shift_left, "`x << y`")
shift_right_logical = _make_binary(
    "shift_right_logical", arithmetic.shift_right_logical, "`x >> y`, shifting zeros in"
)
shift_right_arithmetic = _make_binary(
    "shift_right_arithmetic", arithmetic.shift_right_arithmetic, "`x >> y`, copying the top bit"
)


def mul(x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike = None) -> Array:
    """Elementwise, `x * y`, computed in `out_dtype` if that is given."""
    if out_dtype is not None:
        x, y = convert_element_type(x, out_dtype), convert_element_type(y, out_dtype)
    return arithmetic.mul(*_as_broadcastable_operands("mul", x, y))


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """Elementwise, `x ** y`. The exponent has the dtype of `x`, or is an integer."""
    base, exponent = require_dtype_kind("pow", x, "fc", "a floating base"), as_array(y, "lax.pow")
    if exponent.dtype.kind in "iu":
        y = convert(exponent, base.dtype, weak_type=True)
    return transcendental.power(*_as_broadcastable_operands("pow", x, y))


def integer_pow(x: ArrayLike, y: int) -> Array:
    """Elementwise, `x ** y` for a Python integer `y`, by multiplication."""
    y = as_integer(y)
    kinds, description = (
        ("fc", f"a floating base for the power {y}") if y < 0 else ("iufc", "numbers")
    )
    return transcendental.integer_power(require_dtype_kind("integer_pow", x, kinds, description), y)


def reciprocal(x: ArrayLike) -> Array:
    """Elementwise, `1 / x`."""
    return 1 / require_dtype_kind("reciprocal", x, "fc", "floating numbers")


def conj(x: ArrayLike) -> Array:
    """Elementwise, the conjugate. The result is complex even if `x` is real."""
    z = require_dtype_kind("conj", x, "fc", "floating numbers")
    return (
        arithmetic.conj(z)
        if z.dtype.kind == "c"
        else elementwise.make_complex(z, scalar_like(z, 0))
    )


def is_finite(x: ArrayLike) -> Array:
    """Elementwise, whether `x` is neither infinite nor NaN."""
    array = require_dtype_kind("is_finite", x, "f", "real floating numbers")
    return arithmetic.absolute(widen_small_float(array)) < np.inf


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """Elementwise, `x` rounded to the nearest integer."""
    x = require_dtype_kind("round", x, "f", "real floating numbers")
    with wrap_argument_errors("lax.round"):
        rounding_method = RoundingMethod(rounding_method)
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return arithmetic.rint(x)
    truncated = arithmetic.trunc(x)  # Adding 0.5 first would round up the number just below 0.5.
    return where(
        arithmetic.absolute(x - truncated) >= 0.5, truncated + arithmetic.sign(x), truncated
    )


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """Elementwise, `x` clamped to [`min`, `max`]. At a bound, the derivative in `x` is 0."""
    low, x, high = _as_broadcastable_operands("clamp", min, x, max)
    if not dtypes.is_inexact(x.dtype):
        return arithmetic.minimum(arithmetic.maximum(x, low), high)
    lower_clamped = where((x <= low) | (low != low), low, x)
    return where((lower_clamped >= high) | (high != high), high, lower_clamped)


@cache_trace
def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """`on_true` where `pred` holds, else `on_false`. Unlike `where`, it does not broadcast."""
    require_dtype_kind("select", pred, "biu", "a boolean `pred`")
    return _select_case("select", pred, on_false, on_true)


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """Elementwise, `cases[which]`. A `which` out of range takes the nearest case."""
    if not cases:
        raise make_error(ValueError, "lax.select_n needs at least one case.")
    kinds, description = ("iu", "an integer") if len(cases) > 2 else ("biu", "a boolean or integer")
    require_dtype_kind(
        "select_n", which, kinds, f"{description} `which` to choose among {len(cases)} cases"
    )
    return _select_case("select_n", which, *cases)


def _select_case(function_name: str, selector: ArrayLike, *cases: ArrayLike) -> Array:
    which, (result, *others) = as_array(selector), as_same_dtype(function_name, *cases)
    if any(x.shape != result.shape for x in others) or which.shape not in ((), result.shape):
        raise make_error(
            TypeError,
            f"lax.{function_name} needs cases of one shape, and a selector of that shape or a "
            "scalar.",
            describe_argument(selector, "the selector"),
            *[describe_argument(x, "a case") for x in cases],
            fix="jnp.where broadcasts its arguments.",
        )
    for case_index, case in enumerate(others):
        result = masking_select(
            which if which.dtype == dtypes.bool_ else which > case_index, case, result
        )
    return result


@cache_trace
def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """`operand` as `new_dtype`. A float that does not fit an integer dtype saturates."""
    if new_dtype is None:
        return convert(x := as_array(operand, "lax.convert_element_type"), x.dtype)
    target_dtype = resolve_dtype(new_dtype)
    if type(operand) is int or (type(operand) is float and dtypes.is_inexact(target_dtype)):
        return from_numpy(np.asarray(operand), target_dtype)  # Avoids an intermediate 32-bit value.
    return convert(as_array(operand, "lax.convert_element_type"), target_dtype)


def dtype(x: Any) -> dtypes.DType:
    """Return the dtype of the array-like `x`, or the dtype that `x` names."""
    if isinstance(x, type):
        return dtypes.canonicalize(x)
    return get_aval(x).dtype if is_array_like(x) else dtypes.canonicalize(getattr(x, "dtype", x))


def stop_gradient(x: Any) -> Any:
    """Return the pytree `x`, treated as a constant by differentiation."""

    def stop_leaf_gradient(leaf: Any) -> Any:
        is_inexact = isinstance(leaf, Array) and dtypes.is_inexact(leaf.dtype)
        return elementwise.stop_gradient(leaf) if is_inexact else leaf

    leaves, structure = tree.flatten(x)
    if callable(x) and structure.spec.is_leaf():
        message = f"stop_gradient needs arrays, but got the function {x!r}."
        raise make_error(TypeError, message, fix="Write stop_gradient(f(x)), not stop_gradient(f).")
    return structure.unflatten(list(map(stop_leaf_gradient, leaves)))
