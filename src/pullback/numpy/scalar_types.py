"""The scalar types, such as `float32`, and the functions that inspect dtypes."""

from typing import Any

import numpy as np
from numpy import (
    can_cast,
    character,
    complexfloating,
    dtype,
    flexible,
    floating,
    generic,
    inexact,
    integer,
    number,
    object_,
    signedinteger,
    unsignedinteger,
)
from numpy.exceptions import ComplexWarning

from pullback.core import dtypes
from pullback.core.array import PYTHON_SCALARS, Array
from pullback.core.dtypes import DType, DTypeLike, finfo
from pullback.core.errors import make_error
from pullback.core.settings import active, override
from pullback.core.strictness import promote_dtypes
from pullback.numpy.creation import asarray
from pullback.numpy.validation import require_choice

__all__ = [
    "ComplexWarning",
    "bfloat16",
    "bool_",
    "can_cast",
    "cdouble",
    "character",
    "complex64",
    "complex128",
    "complex_",
    "complexfloating",
    "csingle",
    "double",
    "dtype",
    "finfo",
    "flexible",
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e5m3fnu",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "float_",
    "floating",
    "generic",
    "iinfo",
    "inexact",
    "int1",
    "int2",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_",
    "integer",
    "iscomplexobj",
    "isdtype",
    "isrealobj",
    "isscalar",
    "issubdtype",
    "number",
    "object_",
    "promote_types",
    "result_type",
    "signedinteger",
    "single",
    "uint",
    "uint1",
    "uint2",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unsignedinteger",
]  # fmt: skip


class ScalarType(type):
    """A dtype that can be called to make an array. It equals NumPy's type of the same name."""

    @property
    def dtype(cls) -> DType:
        return dtypes.parse_name(cls.__name__)

    def __call__(cls, x: Any) -> Array:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(cls.dtype.type == other)

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.dtype.type)


def _make_scalar_type(name: str) -> ScalarType:
    return ScalarType(name, (), {"__module__": "pullback.numpy"})


bool_ = _make_scalar_type("bool")
int8, int16, int32, int64 = (_make_scalar_type(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_make_scalar_type(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (_make_scalar_type(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = (_make_scalar_type(f"complex{bits}") for bits in (64, 128))
bfloat16 = _make_scalar_type("bfloat16")
(
    float4_e2m1fn, float6_e2m3fn, float6_e3m2fn, float8_e3m4, float8_e4m3, float8_e4m3b11fnuz,
    float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e5m3fnu, float8_e8m0fnu,
) = map(_make_scalar_type, dtypes.SMALL_FLOAT_NAMES)  # fmt: skip
int1, int2, int4, uint1, uint2, uint4 = map(_make_scalar_type, dtypes.SMALL_INTEGER_NAMES)
int_, uint, float_, complex_ = int64, uint64, float64, complex128
single, double, csingle, cdouble = float32, float64, complex64, complex128

_KINDS = {
    "bool": "b", "signed integer": "i", "unsigned integer": "u", "integral": "iu",
    "real floating": "f", "complex floating": "c", "numeric": "iufc",
}  # fmt: skip


def resolve_dtype(dtype_like: DTypeLike) -> DType:
    """Return the dtype that `dtype_like` names or has, without narrowing it to 32 bits."""
    if isinstance(dtype_like, Array | np.ndarray):
        return dtype_like.dtype
    if isinstance(dtype_like, dtypes.ExtendedDType):
        return dtypes.canonicalize(dtype_like)
    return dtypes.parse_name(dtype_like) if isinstance(dtype_like, str) else np.dtype(dtype_like)


def iinfo(int_type: DTypeLike) -> Any:
    """The limits of an integer dtype."""
    return dtypes.iinfo(resolve_dtype(int_type))


def _get_scalar_class(dtype_like: DTypeLike) -> type:
    is_class = isinstance(dtype_like, type) and issubclass(dtype_like, np.generic)
    return dtype_like if is_class else resolve_dtype(dtype_like).type


def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> bool:
    """Whether the dtype `arg1` is `arg2` or a kind of it. Those of ml_dtypes count as numbers."""
    subtype, supertype = _get_scalar_class(arg1), _get_scalar_class(arg2)
    if subtype.__name__ in dtypes.ML_DTYPE_NAMES and subtype is not supertype:
        subtype = {"i": signedinteger, "u": unsignedinteger}.get(subtype.__name__[0], floating)
    return issubclass(subtype, supertype)


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "integral", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, item) for item in kind)
    if not isinstance(kind, str):
        return resolve_dtype(dtype) == resolve_dtype(kind)
    require_choice("isdtype", "kind", kind, _KINDS)
    return dtypes.get_kind(resolve_dtype(dtype)) in _KINDS[kind]


def infer_dtype_and_weak_type(x: Any) -> tuple[DType, bool]:
    python_type = float if x is None else x if type(x) is type else type(x)
    if python_type in PYTHON_SCALARS:
        return dtypes.get_default_dtype(python_type), python_type is not bool
    if hasattr(x, "__jax_array__"):
        x = x.__jax_array__()
    dtype_like = x if isinstance(x, type) else getattr(x, "dtype", x)
    canonicalize = (
        dtypes.canonicalize_implicit if isinstance(x, np.ndarray) else dtypes.canonicalize
    )
    return canonicalize(dtype_like), getattr(x, "weak_type", False)


def result_type(*args: Any) -> DType:
    """The dtype that arithmetic on these arrays, scalars and dtypes gives."""
    if not args:
        raise make_error(ValueError, "result_type needs at least one array or dtype.")
    promoted, weak = promote_dtypes(*map(infer_dtype_and_weak_type, args))
    if weak and dtypes.get_kind(promoted) == "u":
        return np.dtype(f"u{dtypes.get_default_dtype(int).itemsize}")
    python_type = {"i": int, "f": float, "c": complex}.get(dtypes.get_kind(promoted))
    return dtypes.get_default_dtype(python_type) if weak and python_type else promoted


def promote_types(a: DTypeLike, b: DTypeLike) -> DType:
    """The dtype that arithmetic on arrays of the dtypes `a` and `b` gives."""
    narrow = active.settings.narrow_64 and not active.settings.enable_x64
    with override(enable_x64=True):  # A query of the promotion lattice does not narrow,
        promoted, operand_dtypes = result_type(a, b), (result_type(a), result_type(b))
    # but JAX's 32-bit lattice has no edge from uint32 to int64.
    return (
        dtypes.int32
        if narrow and promoted == dtypes.int64 and promoted not in operand_dtypes
        else promoted
    )


def iscomplexobj(x: Any) -> bool:
    """Whether `x` has a complex dtype, whatever its values."""
    return x is not None and issubdtype(
        (x if hasattr(x, "dtype") else asarray(x)).dtype, complexfloating
    )


def isrealobj(x: Any) -> bool:
    """Whether `x` does not have a complex dtype."""
    return not iscomplexobj(x)


def isscalar(element: Any) -> bool:
    """Whether `element` is a scalar. Unlike in NumPy, an array with no axes is one."""
    if hasattr(element, "__jax_array__"):
        element = element.__jax_array__()
    return element.ndim == 0 if isinstance(element, Array | np.ndarray) else np.isscalar(element)
