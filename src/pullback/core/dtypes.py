"""Dtypes: their kinds, their defaults, and the lattice that promotes them."""

import contextlib
import functools
from typing import Any, Literal, cast

import numpy as np

from pullback.core.errors import TypePromotionError, make_error
from pullback.core.settings import active

DType = np.dtype[Any]
type DTypeLike = Any
type Kind = Literal["b", "i", "u", "f", "c", "k", "0"]
"""Boolean, signed, unsigned, floating, complex, random key, or `float0`."""


class extended(np.generic):
    """The scalar types of the dtypes that NumPy does not have."""


class prng_key(extended):
    """The scalar type of random keys."""


class ExtendedDType:
    """A dtype that NumPy does not have. Its elements are stored as those of `storage`."""

    def __init__(
        self, name: str, scalar: type, storage: DType, kind: Kind, key_shape: tuple[int, ...] = (2,)
    ) -> None:
        self.name, self.type, self.storage, self.kind = name, scalar, storage, kind
        self.itemsize, self.key_shape = storage.itemsize, key_shape
        """`key_shape` is the shape of the uint32 words that one element holds."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        return "key"


bool_ = np.dtype(np.bool_)
int32, int64 = np.dtype(np.int32), np.dtype(np.int64)
uint8, uint32, uint64 = np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.uint64)
float32, float64 = np.dtype(np.float32), np.dtype(np.float64)
complex64, complex128 = np.dtype(np.complex64), np.dtype(np.complex128)
float0 = np.dtype([("float0", np.void, 0)])
"""The dtype of an integer's tangent. It has one value, which takes no memory."""
key = cast(DType, ExtendedDType("key<fry>", prng_key, uint64, "k"))
"""A threefry key: its two 32-bit words in one element, so that it reshapes like any array."""
PAIR_FIELDS = "real", "imag"
uint64_pair = np.dtype([(name, uint64) for name in PAIR_FIELDS])
"""The storage of a 128-bit key. Kernels move it as they do a complex number, one part at a time."""
SMALL_FLOAT_NAMES = (
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3",
    "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float8_e5m3fnu", "float8_e8m0fnu",
)  # fmt: skip
SMALL_INTEGER_NAMES = "int1", "int2", "int4", "uint1", "uint2", "uint4"
ML_DTYPE_NAMES = frozenset(["bfloat16", *SMALL_FLOAT_NAMES, *SMALL_INTEGER_NAMES])
"""The dtypes that ml_dtypes defines. Each small one takes a byte, and promotes to no other."""

_NARROWED: dict[DType, DType] = {
    int64: int32,
    uint64: uint32,
    float64: float32,
    complex128: complex64,
}
_PART_DTYPES: dict[DType, DType] = {complex64: float32, complex128: float64, uint64_pair: uint64}
_WIDEST: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}

# What each type promotes to directly. A weak type is written as its Python type.
_LATTICE = {
    "bool": ["int"],
    "int": ["uint8", "int8", *SMALL_INTEGER_NAMES],
    "uint8": ["uint16", "int16"],
    "uint16": ["uint32", "int32"],
    "uint32": ["uint64", "int64"],
    "uint64": ["float"],
    "int8": ["int16"],
    "int16": ["int32"],
    "int32": ["int64"],
    "int64": ["float"],
    "float": ["complex", "float16", "bfloat16", *SMALL_FLOAT_NAMES],
    "float16": ["float32"],
    "bfloat16": ["float32"],
    "float32": ["float64", "complex64"],
    "float64": ["complex128"],
    "complex": ["complex64"],
    "complex64": ["complex128"],
    "complex128": [],
    **{name: [] for name in (*SMALL_FLOAT_NAMES, *SMALL_INTEGER_NAMES)},
}
_WEAK: dict[str, type] = {"int": int, "float": float, "complex": complex}
_WEAK_OF_KIND = {"i": "int", "u": "int", "f": "float", "c": "complex"}


@functools.cache
def get_kind(dtype: DType) -> Kind:
    """Return the `Kind` of `dtype`. Unlike `dtype.kind`, it handles ml_dtypes and `float0`."""
    if dtype.name in SMALL_INTEGER_NAMES:
        return cast(Kind, dtype.name[0])
    if dtype.kind == "V":
        return "0" if dtype == float0 else "k" if dtype == uint64_pair else "f"
    return cast(Kind, dtype.kind)


def is_inexact(dtype: DType) -> bool:
    return get_kind(dtype) in "fc"


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float. Those are computed in float32, and then rounded."""
    return dtype.itemsize == 2 and get_kind(dtype) == "f"


@functools.cache
def is_small(dtype: DType) -> bool:
    """Whether `dtype` is a float of at most 8 bits, or an integer of at most 4."""
    return dtype.itemsize == 1 and dtype.name in ML_DTYPE_NAMES


@functools.cache
def is_storage_only(dtype: DType) -> bool:
    """Whether kernels have no arithmetic on `dtype`: a small dtype, or a 128-bit key."""
    return is_small(dtype) or get_storage_dtype(dtype) == uint64_pair


@functools.cache
def is_pair(dtype: DType) -> bool:
    """Whether an element of `dtype` is stored as two parts: a complex number or a 128-bit key."""
    return dtype.kind == "c" or get_storage_dtype(dtype) == uint64_pair


def get_bit_width(dtype: DType) -> int:
    """Return the number of bits in one element of `dtype`, without padding."""
    if not is_small(dtype):
        return 8 * dtype.itemsize
    return int((finfo if is_inexact(dtype) else iinfo)(dtype).bits)


def get_compute_dtype(dtype: DType) -> DType:
    """Return the dtype in which arithmetic on `dtype` is computed, before it is rounded."""
    if is_small(dtype):
        return float32 if is_inexact(dtype) else np.dtype(f"{get_kind(dtype)}1")
    return float32 if is_half(dtype) else dtype


def get_storage_dtype(dtype: DType) -> DType:
    """Return the NumPy dtype that stores the elements of `dtype`."""
    return cast(DType, getattr(dtype, "storage", dtype))


def bfloat16() -> DType:
    return parse_name("bfloat16")


def iinfo(dtype: DType) -> Any:
    """Return the limits of an integer dtype, as `numpy.iinfo` gives them, for small ones too."""
    if not is_small(dtype):
        return np.iinfo(dtype)
    import ml_dtypes

    return cast(Any, ml_dtypes).iinfo(dtype)


def finfo(dtype: DTypeLike) -> Any:
    """Return the limits of a floating dtype, as `numpy.finfo` gives them, for bfloat16 too."""
    resolved: Any = dtype.dtype if hasattr(dtype, "aval") else dtype
    with contextlib.suppress(TypeError, ValueError):
        return np.finfo(resolved)
    import ml_dtypes  # It takes longer to import than pullback does.

    return cast(Any, ml_dtypes).finfo(resolved)


def get_default_dtype(scalar: type) -> DType:
    """Return the default dtype for the Python type `bool`, `int`, `float` or `complex`."""
    widest = _WIDEST[scalar]
    return widest if active.settings.enable_x64 else _NARROWED.get(widest, widest)


def canonicalize(dtype: DTypeLike) -> DType:
    """Return the dtype that a request for `dtype` produces under the active settings."""
    if isinstance(dtype, type) and dtype in _WIDEST:
        return get_default_dtype(dtype)
    parsed = parse_dtype(dtype)
    settings = active.settings
    if settings.narrow_64 and not settings.enable_x64 and settings.explicit_x64_dtypes != "allow":
        return _NARROWED.get(parsed, parsed)
    return parsed


def canonicalize_implicit(dtype: DTypeLike) -> DType:
    """Like `canonicalize`, for an inferred dtype such as that of a NumPy array."""
    result, settings = canonicalize(dtype), active.settings
    is_narrowing = settings.narrow_64 and not settings.enable_x64
    return _NARROWED.get(result, result) if is_narrowing else result


def is_narrowed(dtype: DTypeLike) -> bool:
    """Whether `dtype` names a 64-bit dtype that `canonicalize` replaces."""
    is_python_type = isinstance(dtype, type) and dtype in _WIDEST
    return dtype is not None and not is_python_type and canonicalize(dtype) != parse_dtype(dtype)


@functools.lru_cache(256)
def parse_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, ExtendedDType):
        return cast(DType, dtype)
    try:
        parsed = parse_name(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        fix = "Give one such as jnp.float32 or 'int32'."
        if isinstance(dtype, int):
            fix += " A shape, or an array's elements, go in one tuple: (2, 3)."
        raise make_error(TypeError, f"{dtype!r} is not a dtype.", fix=fix) from None
    if parsed == float0:
        return float0
    if parsed.name not in _LATTICE:
        raise make_error(
            TypeError,
            f"An array cannot have dtype {parsed}.",
            fix="Use booleans, integers, floats of up to 64 bits, or complex numbers.",
        )
    return parse_name(parsed.name)


def parse_name(name: str) -> DType:
    """Return the dtype that NumPy or ml_dtypes calls `name`."""
    if name not in ML_DTYPE_NAMES:
        return np.dtype(name)
    import ml_dtypes

    return cast(DType, np.dtype(getattr(ml_dtypes, name)))


def to_real(dtype: DType) -> DType:
    """Return the dtype of the real component of `dtype`."""
    return _PART_DTYPES.get(dtype, dtype)


def to_inexact(dtype: DType) -> DType:
    """Return the dtype to which a function such as `exp` or `/` promotes `dtype`."""
    if is_inexact(dtype):
        return dtype
    return canonicalize(float64 if dtype.itemsize == 8 else float32)


def to_complex(dtype: DType) -> DType:
    return complex128 if to_inexact(dtype) in (float64, complex128) else complex64


def to_tangent(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else float0


@functools.cache
def _get_upper_bounds(name: str) -> frozenset[str]:
    return frozenset([name]).union(*map(_get_upper_bounds, _LATTICE[name]))


def promote(*operands: tuple[DType, bool]) -> tuple[DType, bool]:
    """Return the promoted (dtype, is weak) of `operands`. Within a kind, strong dtypes win."""
    return _promote(frozenset(operands), active.settings)


def get_accumulator_dtype(operand: DType, preferred: DType) -> DType:
    """Return the dtype that accumulates products of `operand`s into a result of `preferred`."""
    wide_dtypes = (get_compute_dtype(d) if is_small(d) else d for d in (operand, preferred))
    return promote(*[(dtype, False) for dtype in wide_dtypes])[0]


@functools.lru_cache(1024)
def _promote(operands: frozenset[tuple[DType, bool]], settings: Any) -> tuple[DType, bool]:
    dtypes = {dtype for dtype, _ in operands}
    all_weak = all(weak for _, weak in operands)
    if len(dtypes) == 1:
        return dtypes.pop(), all_weak
    dtype_names = " and ".join(sorted(map(str, dtypes)))
    if any(get_kind(dtype) in "k0" for dtype in dtypes):
        raise make_error(TypeError, f"{dtype_names} have no common dtype.")
    names = {
        _WEAK_OF_KIND.get(get_kind(dtype), "bool") if weak and not all_weak else dtype.name
        for dtype, weak in operands
    }
    common = frozenset.intersection(*map(_get_upper_bounds, names))
    if not common:
        message = f"{dtype_names} have no common dtype: a small dtype is never promoted implicitly."
        raise make_error(TypePromotionError, message, fix="Convert it with .astype().")
    least_upper_bound = next(name for name in common if _get_upper_bounds(name) == common)
    if least_upper_bound in _WEAK:
        return get_default_dtype(_WEAK[least_upper_bound]), True
    has_64_bit_operand = not dtypes.isdisjoint(_NARROWED)
    convert = canonicalize if has_64_bit_operand else canonicalize_implicit
    return convert(parse_name(least_upper_bound)), all_weak


def get_short_name(dtype: DType) -> str:
    """Return the abbreviated name of `dtype`, such as "f32" for float32."""
    name = dtype.name if dtype != float0 else "float0"
    for long, short in ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"):
        name = name.replace(long, short)
    return name
