"""The `precision` argument of products and convolutions, and `default_matmul_precision`.

By default a contraction meets the accuracy contract in its operands' dtype. A precision that names
less than that dtype permits Winograd's algorithm. A `DotAlgorithm` sets the operand dtypes and the
accumulator dtype.
"""

import enum
from dataclasses import replace
from typing import Any, NamedTuple

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.settings import active
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert

__all__ = ["DotAlgorithm", "DotAlgorithmPreset", "Precision", "PrecisionLike"]


class Precision(enum.Enum):
    """`DEFAULT` and `HIGHEST` keep the dtype's precision. `HIGH` permits less than float32's."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2

    @classmethod
    def _missing_(cls, value: object) -> "Precision | None":
        names = {
            None: 0, "default": 0, "fastest": 0, "bfloat16": 0, "high": 1, "bfloat16_3x": 1,
            "tensorfloat32": 1, "highest": 2, "float32": 2,
        }  # fmt: skip
        return cls(names[value]) if isinstance(value, str | None) and value in names else None

    def __repr__(self) -> str:
        return f"Precision.{self.name}"

    def __str__(self) -> str:
        return self.name


class DotAlgorithm(NamedTuple):
    """The dtypes to which a product's operands are rounded, and in which it accumulates."""

    lhs_precision_type: DTypeLike
    rhs_precision_type: DTypeLike
    accumulation_type: DTypeLike
    lhs_component_count: int = 1
    rhs_component_count: int = 1
    num_primitive_operations: int = 1
    allow_imprecise_accumulation: bool = False


class DotAlgorithmPreset(enum.Enum):
    """The names of the usual `DotAlgorithm`s."""

    DEFAULT = enum.auto()
    ANY_F8_ANY_F8_F32 = enum.auto()
    ANY_F8_ANY_F8_F32_FAST_ACCUM = enum.auto()
    ANY_F8_ANY_F8_ANY = enum.auto()
    ANY_F8_ANY_F8_ANY_FAST_ACCUM = enum.auto()
    F16_F16_F16 = enum.auto()
    F16_F16_F32 = enum.auto()
    BF16_BF16_BF16 = enum.auto()
    BF16_BF16_F32 = enum.auto()
    BF16_BF16_F32_X3 = enum.auto()
    BF16_BF16_F32_X6 = enum.auto()
    BF16_BF16_F32_X9 = enum.auto()
    F8E4M3FN_F8E4M3FN_F32_X3 = enum.auto()
    F8E4M3FN_F8E4M3FN_F32_X4 = enum.auto()
    TF32_TF32_F32 = enum.auto()
    TF32_TF32_F32_X3 = enum.auto()
    F32_F32_F32 = enum.auto()
    F64_F64_F64 = enum.auto()


PrecisionLike = (
    str | Precision | tuple[str | Precision, ...] | DotAlgorithm | DotAlgorithmPreset | None
)


_REDUCED_PRECISIONS = Precision.HIGH, "high", "bfloat16", "bfloat16_3x", "tensorfloat32", "fastest"
_FLOAT32 = DotAlgorithm(dtypes.float32, dtypes.float32, dtypes.float32)
_REDUCED_FLOAT32 = _FLOAT32._replace(allow_imprecise_accumulation=True)
_PRESETS = {
    "ANY_F8_ANY_F8_F32": _FLOAT32,
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": _FLOAT32,
    "ANY_F8_ANY_F8_ANY": _FLOAT32,
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM": _FLOAT32,
    "F16_F16_F16": DotAlgorithm("float16", "float16", "float16"),
    "F16_F16_F32": DotAlgorithm("float16", "float16", dtypes.float32),
    "BF16_BF16_BF16": DotAlgorithm("bfloat16", "bfloat16", "bfloat16"),
    "BF16_BF16_F32": DotAlgorithm("bfloat16", "bfloat16", dtypes.float32),
    "BF16_BF16_F32_X3": _REDUCED_FLOAT32,
    "BF16_BF16_F32_X6": _FLOAT32,
    "BF16_BF16_F32_X9": _FLOAT32,
    "F8E4M3FN_F8E4M3FN_F32_X3": _REDUCED_FLOAT32,
    "F8E4M3FN_F8E4M3FN_F32_X4": _REDUCED_FLOAT32,
    "TF32_TF32_F32": _REDUCED_FLOAT32,
    "TF32_TF32_F32_X3": _FLOAT32,
    "F32_F32_F32": _FLOAT32,
    "F64_F64_F64": DotAlgorithm(dtypes.float64, dtypes.float64, dtypes.float64),
}
"""Presets for 8-bit operands, and those that sum several narrow products, use float32."""


def parse_precision(precision: Any) -> DotAlgorithm | bool:
    """Return the algorithm that `precision` names, or else whether it permits reduced accuracy."""
    if isinstance(precision, DotAlgorithm):
        is_emulated = precision.num_primitive_operations > 1
        return _FLOAT32 if is_emulated else precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return list(map(parse_precision, precision)) == [True, True]
    name = precision.name if isinstance(precision, DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in DotAlgorithmPreset.__members__:
        return _PRESETS.get(name, False)
    try:
        Precision(precision)
    except (ValueError, TypeError):
        fix = "Use None, 'default', 'high', 'highest', a lax.Precision, or a pair of them."
        raise make_error(ValueError, f"{precision!r} is not a precision.", fix=fix) from None
    return precision in _REDUCED_PRECISIONS


def apply_contraction(
    contract: Contract, lhs: Array, rhs: Array, precision: Any, preferred: DTypeLike = None
) -> Array:
    """Apply `contract` at `precision`, or at `default_matmul_precision` if that is None.

    The result has the dtype `preferred`, which is also the accumulator's unless it is narrower
    than the operands'.
    """
    dtype = lhs.dtype if preferred is None else resolve_dtype(preferred)
    if precision is None:
        precision = active.settings.default_matmul_precision
    if precision is None and preferred is None:
        return contract(lhs, rhs)
    if dtype.kind in "iu" and lhs.dtype.kind in "iu" and dtype.itemsize < lhs.dtype.itemsize:
        message = f"preferred_element_type={dtype} is narrower than the operands, {lhs.dtype}."
        raise make_error(TypeError, message, fix="Convert the result with .astype() instead.")
    algorithm = parse_precision(precision)
    accumulator = dtypes.get_accumulator_dtype(lhs.dtype, dtype)
    if isinstance(algorithm, DotAlgorithm) and dtypes.get_kind(lhs.dtype) == "f":
        lhs = convert(lhs, dtypes.parse_dtype(algorithm.lhs_precision_type))
        rhs = convert(rhs, dtypes.parse_dtype(algorithm.rhs_precision_type))
        accumulator = dtypes.parse_dtype(algorithm.accumulation_type)
        algorithm = algorithm.allow_imprecise_accumulation
    contract = replace(contract, reduced_precision=algorithm is True)
    return convert(contract(convert(lhs, accumulator), convert(rhs, accumulator)), dtype)
