"""Elementwise primitives. JAX's take scalars or operands of equal rank."""

import functools
from typing import Any

import numpy as np

from pullback import lax
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
)
from pullback.compat.primitives.custom_derivatives import bind_decomposition
from pullback.compat.primitives.shapes import as_dtype, bind_broadcast
from pullback.control.checkpoint import Named, OptimizationBarrier
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.core.types import broadcast_shapes
from pullback.lax.bits import ReducePrecision
from pullback.primitives.derivative_rules import DerivativeOverride
from pullback.primitives.elementwise import (
    Bitcast,
    Convert,
    Elementwise,
    Select,
    accumulate,
    convert,
    where,
)
from pullback.transforms.arguments import Function

_WITH_ACCURACY = "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh"
_SAME_NAME = f"""{_WITH_ACCURACY} abs acos acosh add asin asinh atan atan2 atanh bessel_i0e
    bessel_i1e ceil clz complex cosh cospi digamma eq erf erf_inv exp2m1 floor igamma igammac
    imag le lgamma log2p1 lt max min mul ne neg nextafter one_minus_square polygamma pow real rem
    sign sinh sinpi square sub tanpi zeta"""
"""The primitives that have the same name in JAX, in pullback and in `lax`."""
_JAX_NAMES = {name: name for name in f"{_SAME_NAME} and conj div not or xor".split()} | {
    "accumulate": "add_jaxvals", "ashr": "shift_right_arithmetic",
    "betainc": "regularized_incomplete_beta", "exact_fma": "fma", "fma": "fmuladd",
    "identity": "stop_gradient", "lshr": "shift_right_logical", "popcount": "population_count",
    "rint": "round", "shl": "shift_left",
}  # fmt: skip
_BOOLEAN_NAMES = {"add": "or", "mul": "and"}
_PARAMS: dict[str, dict[str, Any]] = {
    **{name: {"accuracy": None} for name in _WITH_ACCURACY.split()},
    "mul": {"out_dtype": None},
    "round": {"rounding_method": lax.RoundingMethod.TO_NEAREST_EVEN},
}


def _apply_div(x: Array, y: Array, out_dtype: Any = None) -> Array:
    # An interpreter that inverts `mul_p` passes its parameters on.
    return lax.div(*(x if out_dtype is None else convert(x, as_dtype(out_dtype)) for x in (x, y)))


def _apply_convert(x: Array, *, new_dtype: Any, weak_type: bool = False) -> Array:
    dtype = as_dtype(new_dtype)
    if dtypes.get_kind(x.dtype) == "c" and dtype.kind not in "bc":
        x = lax.real(x)
    return convert(x, dtype, weak_type)


def _apply_bitcast(x: Array, *, new_dtype: Any) -> Array:
    if as_dtype(new_dtype).itemsize == x.dtype.itemsize:
        return Bitcast(as_dtype(new_dtype))(x)
    return lax.bitcast_convert_type(x, new_dtype)


def _compare_in_total_order(compare: Function, *args: Array) -> Any:
    """Apply `compare` to integers that are ordered as IEEE 754's totalOrder orders `args`."""
    if dtypes.get_kind(args[0].dtype) != "f":
        return compare(*args)
    bits = [Bitcast(np.dtype(f"i{x.dtype.itemsize}"))(x) for x in args]
    return compare(*[where(x < 0, x ^ int(np.iinfo(x.dtype).max), x) for x in bits])


define_from_module(lax, _SAME_NAME)
define_from_module(
    lax,
    """acospi asinpi atan2pi atanpi clamp fma fmuladd ge gt igamma_grad_a integer_pow is_finite
    mulhi population_count reduce_precision round select_n shift_left shift_right_arithmetic
    shift_right_logical stop_gradient""",
)
for _name in "and", "not", "or", "xor":
    define_primitive(_name, getattr(lax, f"bitwise_{_name}"))
for _name in "eq", "le", "lt":
    define_primitive(f"{_name}_to", functools.partial(_compare_in_total_order, getattr(lax, _name)))
define_primitive(
    "add_jaxvals",
    lambda x, y: (accumulate if dtypes.is_inexact(x.dtype) else lax.add)(x, y),
    name="add_any",
)
define_primitive("bitcast_convert_type", _apply_bitcast)
define_primitive("conj", lambda x, input_dtype=None: lax.conj(x))
define_primitive("convert_element_type", _apply_convert)
define_primitive("div", _apply_div)
define_primitive("name", lambda x, *, name: Named(name)(x))
define_primitive(
    "optimization_barrier", lambda *xs: lax.optimization_barrier(xs), multiple_results=True
)
define_primitive(
    "polynomial", lambda x, *coefficients, **params: lax.polynomial(x, coefficients, **params)
)
define_primitive("regularized_incomplete_beta", lax.betainc)


def match_ranks(*args: Array) -> list[Array]:
    """Return `args` with leading axes of size 1 added, so that non-scalars have equal ranks."""
    ndim = max(x.ndim for x in args)
    return [bind_broadcast(x, (1,) * (ndim - x.ndim) + x.shape) if x.ndim else x for x in args]


@export_rule(Elementwise)
def _export_elementwise(op: Elementwise, *args: Array) -> Any:
    name = _JAX_NAMES.get(op.name)
    if isinstance(op, DerivativeOverride):  # Its operands are (value, *arguments of the function).
        if (exponent := op.name.removeprefix("inverse_power_")).isdigit():
            return PRIMITIVES["integer_pow"].bind(args[1], y=-int(exponent))
        name = None
    if op.name == "trunc":
        return where(args[0] < 0, lax.ceil(args[0]), lax.floor(args[0]))
    if name is None:
        return bind_decomposition(op, *match_ranks(*args))
    if args[0].dtype == dtypes.bool_:
        name = _BOOLEAN_NAMES.get(name, name)
    if name in ("lt", "le") and isinstance(args[0], Concrete) and not args[0].ndim:
        name, args = f"g{name[1]}", args[::-1]  # `x > 0` is recorded as `0 < x`.
    params = {"input_dtype": args[0].dtype} if name == "conj" else _PARAMS.get(name, {})
    return PRIMITIVES[name].bind(*match_ranks(*args), **params)


@export_rule(Select)
def _export_select(op: Select, condition: Array, true: Array, false: Array) -> Any:
    shape = broadcast_shapes(condition.shape, true.shape, false.shape)
    assert shape is not None
    which = bind_broadcast(condition, shape) if condition.ndim else condition
    true, false = bind_broadcast(true, shape), bind_broadcast(false, shape)
    return PRIMITIVES["select_n"].bind(which, false, true)


@export_rule(Convert)
def _export_convert(op: Convert, x: Array) -> Any:
    primitive = PRIMITIVES["convert_element_type"]
    return primitive.bind(x, new_dtype=op.dtype, weak_type=op.weak_type, sharding=None)


@export_rule(Bitcast)
def _export_bitcast(op: Bitcast, x: Array) -> Any:
    return PRIMITIVES["bitcast_convert_type"].bind(x, new_dtype=op.dtype)


@export_rule(ReducePrecision)
def _export_reduce_precision(op: ReducePrecision, x: Array) -> Any:
    return PRIMITIVES["reduce_precision"].bind(x, **op.parameters())


@export_rule(Named)
def _export_named(op: Named, x: Array) -> Any:
    return PRIMITIVES["name"].bind(x, name=op.label)


@export_rule(OptimizationBarrier)
def _export_barrier(op: OptimizationBarrier, x: Array) -> Any:
    return PRIMITIVES["optimization_barrier"].bind(x)[0]
