"""Python's arithmetic operators on arrays, which are also NumPy's functions of those names."""

import contextlib
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes, hooks
from pullback.core.array import PYTHON_SCALARS, Array, as_array, is_array_like
from pullback.core.deletion import copy_array
from pullback.core.metadata import set_metadata
from pullback.core.settings import active
from pullback.eager.trace_cache import cache_trace
from pullback.primitives import arithmetic as a
from pullback.primitives import transcendental
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, select, where
from pullback.primitives.promotion import get_dtype_and_weak_type, promote_operands
from pullback.primitives.shapes import broadcast_to

Binary = Callable[[Any, Any], Array]


def promote_bool(x: Array) -> Array:
    """Return `x`, converted to int32 if it is boolean."""
    return convert(x, dtypes.int32) if x.aval.dtype.kind == "b" else x


def _define_binary_function(
    name: str, op: Elementwise, on_bool: Elementwise | None = None, swap: bool = False
) -> Binary:
    def function(x1: Any, x2: Any, /) -> Array:
        x, y = promote_operands(name, x1, x2)
        if x.aval.dtype is dtypes.float0 and op in (a.eq, a.ne):  # It has only one value.
            shape = op.get_broadcast_shape([x.aval, y.aval])
            return broadcast_to(as_array(op is a.eq), shape)
        primitive = on_bool if on_bool and x.aval.dtype.kind == "b" else op
        return primitive(y, x) if swap else primitive(x, y)

    return cache_trace(set_metadata(function, name, f"Elementwise, as `numpy.{name}`."))


def _is_real(x: Any) -> bool:
    array = x if type(x) in PYTHON_SCALARS else as_array(x)
    return get_dtype_and_weak_type(array)[0].kind != "c"


@cache_trace
def multiply(x1: Any, x2: Any, /) -> Array:
    """Elementwise, as `numpy.multiply`. A real factor scales each part of a complex one."""
    x, y = promote_operands("multiply", x1, x2)
    kind = x.aval.dtype.kind
    if kind == "c" and _is_real(x2):
        return a.mul_by_real(x, y)
    if kind == "c" and _is_real(x1):
        return a.mul_by_real(y, x)
    return a.bit_and(x, y) if kind == "b" else a.mul(x, y)


add = _define_binary_function("add", a.add, a.bit_or)
subtract = _define_binary_function("subtract", a.sub)
bitwise_and = _define_binary_function("bitwise_and", a.bit_and)
bitwise_or = _define_binary_function("bitwise_or", a.bit_or)
bitwise_xor = _define_binary_function("bitwise_xor", a.bit_xor)
equal = _define_binary_function("equal", a.eq)
not_equal = _define_binary_function("not_equal", a.ne)
less = _define_binary_function("less", a.lt)
less_equal = _define_binary_function("less_equal", a.le)
greater = _define_binary_function("greater", a.lt, swap=True)
greater_equal = _define_binary_function("greater_equal", a.le, swap=True)


def true_divide(x1: Any, x2: Any, /) -> Array:
    """`x1 / x2`, in floating point."""
    x, y = promote_operands("true_divide", x1, x2, inexact=True)
    return a.div_by_real(x, y) if x.aval.dtype.kind == "c" and _is_real(x2) else a.div(x, y)


def _is_rounded_up(truncated_remainder: Array, y: Array) -> Array:
    """Whether truncating division by `y`, which left `truncated_remainder`, exceeded the floor."""
    return (truncated_remainder != 0) & ((truncated_remainder < 0) != (y < 0))


def floor_divide(x1: Any, x2: Any, /) -> Array:
    """`x1 // x2`. As in NumPy, an integer divided by zero is zero."""
    x, y = map(promote_bool, promote_operands("floor_divide", x1, x2))
    truncated_remainder = a.rem(x, y)
    is_float = dtypes.is_inexact(x.dtype)
    quotient = a.rint((x - truncated_remainder) / y) if is_float else a.div(x, y)
    quotient = select(_is_rounded_up(truncated_remainder, y), quotient - 1, quotient)
    if not is_float:
        return where(y == 0, 0, quotient)
    ratio = x / y
    return where(y == 0, ratio, a.copy_zero_sign(quotient, ratio))


def remainder(x1: Any, x2: Any, /) -> Array:
    """`x1 % x2`, which has the sign of `x2`. An integer modulo zero is zero."""
    x, y = map(promote_bool, promote_operands("remainder", x1, x2))
    truncated_remainder = a.rem(x, y if dtypes.is_inexact(y.dtype) else where(y == 0, 1, y))
    result = select(
        _is_rounded_up(truncated_remainder, y), truncated_remainder + y, truncated_remainder
    )
    return a.copy_zero_sign(result, y) if dtypes.is_inexact(y.dtype) else result


def power(x1: Any, x2: Any, /) -> Array:
    """`x1 ** x2`. A Python integer exponent uses repeated squaring, which is exact and fast."""
    if isinstance(x2, (int, np.integer)):
        x = promote_bool(as_array(x1, "power"))
        if x2 >= 0 or dtypes.is_inexact(x.dtype):
            return transcendental.integer_power(x, operator.index(x2))
    x, y = map(promote_bool, promote_operands("power", x1, x2))
    if dtypes.is_inexact(x.dtype):
        if type(x2) is float and x2 == 2:
            return transcendental.square(x)
        return transcendental.power(x, y)
    if active.settings.check_bounds or isinstance(x2, int):
        message = "An integer cannot be raised to the negative power {}."
        y = check_value(
            y, y < 0, y, error_type=ValueError, message=message, fix="Make the base a float."
        )
    result = scalar_like(x, 1)
    for bit in range(6):  # Only 0 and ±1 have a 64th power that does not overflow.
        result, x = select(y & (1 << bit) != 0, result * x, result), x * x
    return select(y >> 6 != 0, result * x, result)


def left_shift(x1: Any, x2: Any, /) -> Array:
    """`x1 << x2`."""
    return a.shift_left(*map(promote_bool, promote_operands("left_shift", x1, x2)))


def right_shift(x1: Any, x2: Any, /) -> Array:
    """`x1 >> x2`, which keeps the sign of a signed integer."""
    x, y = map(promote_bool, promote_operands("right_shift", x1, x2))
    return (a.shift_right_logical if x.dtype.kind == "u" else a.shift_right_arithmetic)(x, y)


def absolute(x: Any, /) -> Array:
    """The magnitude of each element."""
    array = as_array(x, "absolute")
    return array if array.dtype.kind in "bu" else a.absolute(array)


def _is_supported_operand(other: Any) -> bool:
    """Whether operators handle `other`. Lists and tuples count, so that `*` raises, not repeats."""
    return is_array_like(other) or type(other) in (list, tuple)


def install_operator(name: str, function: Binary, reflected: bool = True) -> None:
    """Install `function` as `Array.__{name}__` and, if `reflected`, as `Array.__r{name}__`."""
    function = inspect.unwrap(function)  # The operators cache their own traces.

    hooks.add_members(Array, {f"__{name}__": _make_operator_method(function)})
    if reflected:
        method = _make_operator_method(lambda x, other: function(other, x))
        hooks.add_members(Array, {f"__r{name}__": method})


def _make_operator_method(function: Binary) -> Callable[[Array, Any], Any]:
    @cache_trace
    def apply_operator(x: Array, other: Any) -> Any:
        if isinstance(other, Array):
            return function(x, other)
        # The trace cache has no key for a NumPy array or a variable until it is converted.
        if type(other) is np.ndarray or hasattr(other, "__jax_array__"):
            # An error is raised again below, with the user's name for `other`.
            with contextlib.suppress(TypeError, ValueError):
                return apply_operator(x, as_array(other))
        return function(x, other) if _is_supported_operand(other) else NotImplemented

    return apply_operator


_ARITHMETIC = {
    "add": add, "sub": subtract, "mul": multiply, "truediv": true_divide, "floordiv": floor_divide,
    "mod": remainder, "pow": power, "and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor,
    "lshift": left_shift, "rshift": right_shift,
}  # fmt: skip
_COMPARISONS = {
    "eq": equal, "ne": not_equal, "lt": less, "le": less_equal, "gt": greater, "ge": greater_equal,
}  # fmt: skip
_UNARY_METHODS = {
    "neg": cache_trace(lambda x: a.neg(x)), "pos": copy_array, "abs": cache_trace(absolute),
    "invert": cache_trace(lambda x: a.bit_not(x)), "hash": None,
}  # fmt: skip
for _name, _binary in (_ARITHMETIC | _COMPARISONS).items():
    install_operator(_name, _binary, reflected=_name in _ARITHMETIC)
hooks.add_members(Array, {f"__{name}__": method for name, method in _UNARY_METHODS.items()})
