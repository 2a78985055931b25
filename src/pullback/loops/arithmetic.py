"""Lower scalar operations to loop IR instructions. Every operation is defined for all inputs.

A 16-bit float is held as a float32, and is rounded after each operation.
"""

import functools
import math
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.loops import vmath
from pullback.loops.builder import Builder
from pullback.loops.ir import BOOL, F16, F32, F64, I32, U8, U16, U32, Type, Value
from pullback.loops.minifloats import decode_minifloat, encode_minifloat, shift_right_rounding

_NATIVE_OPS = {
    "add", "sub", "mul", "eq", "ne", "lt", "le", "and", "or", "xor", "abs", "sqrt", "floor", "ceil",
    "trunc", "rint", "copysign", "popcount", "clz",
}  # fmt: skip


@functools.cache
def get_register_type(dtype: DType) -> Type:
    kind: Any = dtypes.get_kind(dtype)
    return BOOL if kind == "b" else Type(kind, 8 * dtypes.get_compute_dtype(dtype).itemsize)


@functools.cache
def get_memory_type(dtype: DType) -> Type:
    if dtypes.is_small(dtype):
        return U8
    return (
        U8 if dtype == dtypes.bool_ else U16 if dtypes.is_half(dtype) else get_register_type(dtype)
    )


def from_memory(bits: Value, dtype: DType, has_float16_conversion: bool = False) -> Value:
    if dtype == dtypes.bool_:
        return bits.ne(0)
    if dtypes.is_small(dtype):
        if dtypes.is_inexact(dtype):
            return decode_minifloat(bits, dtype)
        # x86 has no vector shift of bytes.
        type, padding = get_register_type(dtype), 32 - dtypes.get_bit_width(dtype)
        wide = bits.builder.cast(bits, Type(type.kind, 32))
        return bits.builder.cast(wide << padding >> padding, type)
    if not dtypes.is_half(dtype):
        return bits
    b = bits.builder
    if dtype == np.float16 and has_float16_conversion:
        return b.cast(b.bitcast(bits, F16), F32)
    wide = b.cast(bits, U32)
    if dtype != np.float16:
        return b.bitcast(wide << 16, F32)
    magnitude, sign = (wide & 0x7FFF) << 13, (wide & 0x8000) << 16
    finite = b.bitcast(b.bitcast(magnitude, F32) * 2.0**112, U32)  # Rebiases the exponent.
    return b.bitcast(
        b.select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | sign, F32
    )


def to_memory(x: Value, dtype: DType, has_float16_conversion: bool = False) -> Value:
    b = x.builder
    if dtype == dtypes.bool_:
        return b.cast(x, U8)
    if dtypes.is_small(dtype):
        if dtypes.is_inexact(dtype):
            return encode_minifloat(x, dtype)
        return b.cast(x, U8) & (1 << dtypes.get_bit_width(dtype)) - 1  # type: ignore[no-any-return]
    if not dtypes.is_half(dtype):
        return x
    if dtype == np.float16 and has_float16_conversion:
        return b.bitcast(b.cast(x, F16), U16)
    bits = b.bitcast(x, U32)
    if dtype != np.float16:
        return b.cast(b.select(x.ne(x), 0x7FC0, shift_right_rounding(bits, 16)), U16)
    magnitude = bits & 0x7FFFFFFF
    # Adding 0.5 leaves a subnormal's rounded significand in the low bits.
    subnormal = b.bitcast(abs(x) + 0.5, U32) - 0x3F000000
    normal = b.op("min", shift_right_rounding(magnitude - (112 << 23), 13), 0x7C00)
    half = b.select(x.ne(x), 0x7E00, b.select(magnitude < 113 << 23, subnormal, normal))
    return b.cast(half | (bits >> 16) & 0x8000, U16)


def _round_to_odd(x: Value) -> Value:
    """Narrow the float64 `x` to float32, avoiding double rounding on the way to 16 bits."""
    b = x.builder
    nearest = b.cast(x, F32)
    bits, widened = b.bitcast(nearest, U32), b.cast(nearest, x.type)
    toward_zero = b.select(abs(widened) > abs(x), bits - 1, bits)
    return b.bitcast(b.select(widened.ne(x), toward_zero | 1, bits), F32)


def _convert_to_small(x: Value, dtype: DType) -> Value:
    b, is_float = x.builder, x.type.kind == "f"
    if is_float and x.type.bits == 64 and dtypes.is_inexact(dtype):
        x = _round_to_odd(x)
    value = _emit_conversion(x, get_register_type(dtype))
    if is_float and not dtypes.is_inexact(dtype):
        limits = dtypes.iinfo(dtype)
        value = b.op("min", b.op("max", value, limits.min), limits.max)
    return from_memory(to_memory(value, dtype), dtype)


def _round_to_half(x: Value, dtype: DType, has_float16_conversion: bool) -> Value:
    if dtype == np.float16:
        bits = to_memory(x, dtype, has_float16_conversion)
        return from_memory(bits, dtype, has_float16_conversion)
    b = x.builder
    rounded = shift_right_rounding(b.bitcast(x, U32), 16) << 16
    return b.select(x.ne(x), math.nan, b.bitcast(rounded, F32))


@functools.cache
def _is_exact_widening(source: DType, result: DType) -> bool:
    """Whether the 16-bit float `result` has every value of `source`."""
    if source.itemsize > 1:
        return False
    if not dtypes.is_inexact(source):
        return True
    narrow, wide = dtypes.finfo(source), dtypes.finfo(result)
    return bool(
        narrow.maxexp <= wide.maxexp and narrow.minexp - narrow.nmant >= wide.minexp - wide.nmant
    )


def emit_scalar_op(
    b: Builder,
    op: str,
    args: list[Value],
    source: DType,
    result: DType,
    has_float16_conversion: bool = False,
) -> Value:
    """Emit `op` on `args`. `source` is the dtype of the last argument, and `result` of the
    result.
    """
    if op == "select":
        return b.select(*args)
    if op in ("max", "min"):
        args = args[::-1]  # For zeros of different sign, NumPy returns the second.
    if op == "bitcast":
        return from_memory(b.bitcast(to_memory(args[0], source), get_memory_type(result)), result)
    if op == "convert" and dtypes.is_small(result):
        return _convert_to_small(args[0], result)
    if op == "convert" and source == dtypes.float64 and dtypes.is_half(result):
        args = [_round_to_odd(args[0])]
    value = (
        _emit_conversion(args[0], get_register_type(result))
        if op == "convert"
        else emit_register_op(b, op, *b.broadcast_operands(*args))
    )
    if not dtypes.is_half(result) or (op == "convert" and _is_exact_widening(source, result)):
        return value
    return _round_to_half(value, result, has_float16_conversion)


def emit_register_op(b: Builder, op: str, *args: Value) -> Value:
    """Emit `op` on `args`, which have the same register type."""
    x, y = args[0], args[-1]
    is_float = x.type.kind == "f"
    if op in _NATIVE_OPS or (op == "div" and is_float):
        return b.op(op, *args)
    match op:
        case "accumulate":
            return b.op("add", x, y)
        case "fma":
            return b.fma(*args)
        case "neg":
            return -x
        case "not":
            return ~x
        case "max" | "min" if isinstance(x.constant, float) and not np.isnan(x.constant):
            low, high = (y, x) if op == "max" else (x, y)  # A tie matters only for signed zeros.
            return b.select(low < high if x.constant else low <= high, x, y)
        case "max" | "min" if is_float:
            return b.select(y.ne(y), y, b.select(y > x if op == "max" else y < x, y, x))
        case "max" | "min":
            return b.op(op, x, y)
        case "div" | "rem" if not is_float:
            return _emit_integer_division(op, x, y)
        case "shl" | "lshr" | "ashr":
            bits = x.type.bits
            if isinstance(y.constant, int) and 0 <= y.constant < bits:
                return b.op(op, x, y)
            in_range = b.bitcast(y, Type("u", bits)) < bits
            if op == "ashr":
                return b.op(op, x, b.select(in_range, y, bits - 1))
            return b.select(in_range, b.op(op, x, y), 0)
    return vmath.apply(op, *args)


def _emit_integer_division(op: str, x: Value, y: Value) -> Value:
    """Emit "div" or "rem", guarding the cases that trap: x / 0 and INT_MIN / -1."""
    b = x.builder
    if isinstance(y.constant, int) and y.constant > 0:
        return b.op(op, x, y)
    by_zero = y.eq(0)
    traps = by_zero | y.eq(-1) & x.eq(-(1 << x.type.bits - 1)) if x.type.kind == "i" else by_zero
    y = b.select(traps, 1, y)
    if x.type.lanes == 1 or x.type.bits > 32:
        return b.select(by_zero, -1 if op == "div" else x, b.op(op, x, y))
    # There is no vector integer division. A float64 quotient never rounds up to an integer.
    quotient = b.cast(b.cast(x, F64) / b.cast(y, F64), x.type if x.type.bits == 32 else I32)
    quotient = b.cast(quotient, x.type)
    return b.select(by_zero, *((-1, quotient) if op == "div" else (x, x - quotient * y)))


def _emit_conversion(x: Value, target_type: Type) -> Value:
    b = x.builder
    if target_type == BOOL:
        return x.ne(0)
    if x.type.kind != "f" or target_type.kind == "f":
        return b.cast(x, target_type)
    low = -(1 << target_type.bits - 1) if target_type.kind == "i" else 0
    end = low + (1 << target_type.bits)
    in_range = b.select((x > low) & (x < end), x, 0)
    integer = (
        b.cast(b.cast(in_range, I32), target_type)
        if target_type.bits < 32
        else b.cast(in_range, target_type)
    )
    return b.select(x >= end, end - 1, b.select(x <= low, low, integer))


def reduce_lanes(op: str, x: Value) -> Value:
    """Reduce the lanes of `x` pairwise with `op`."""
    b, lanes = x.builder, x.type.lanes
    if lanes == 1:
        return x
    half = lanes // 2
    halves = [b.shuffle(x, x, range(start, start + half)) for start in (0, half)]
    total = reduce_lanes(op, emit_register_op(b, op, *halves))
    return emit_register_op(b, op, total, b.extract_lane(x, lanes - 1)) if lanes % 2 else total
