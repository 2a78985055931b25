"""Dtype utilities, including the two dtypes that NumPy lacks: `float0` and random keys."""

from typing import Any

import pullback.numpy as jnp
from pullback.core import dtypes as _dtypes
from pullback.core.dtypes import DType, DTypeLike, extended, float0, prng_key
from pullback.core.errors import TypePromotionError, make_error
from pullback.numpy import bfloat16, finfo, iinfo, issubdtype
from pullback.numpy.scalar_types import infer_dtype_and_weak_type, resolve_dtype

__all__ = [
    "TypePromotionError", "bfloat16", "canonicalize_dtype", "extended", "finfo", "float0", "iinfo",
    "issubdtype", "itemsize_bits", "prng_key", "result_type", "scalar_type_of",
]  # fmt: skip

_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def canonicalize_dtype(dtype: DTypeLike, allow_extended_dtype: bool = False) -> DType:
    """Return the dtype that a request for `dtype` produces under the current settings."""
    canonical = _dtypes.canonicalize_implicit(dtype)
    if _dtypes.get_kind(canonical) == "k" and not allow_extended_dtype:
        raise make_error(
            ValueError, f"{canonical} is not NumPy's.", fix="Pass allow_extended_dtype=True."
        )
    return canonical


def itemsize_bits(dtype: DTypeLike) -> int:
    """Return the size of one element of `dtype`, in bits."""
    if dtype is None:
        raise make_error(ValueError, "itemsize_bits needs a dtype, but got None.")
    return _dtypes.get_bit_width(resolve_dtype(dtype))


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """Return the promoted dtype of `args`, and its weakness if `return_weak_type_flag`."""
    dtype = jnp.result_type(*args)
    if not return_weak_type_flag:
        return dtype
    return dtype, _dtypes.promote(*map(infer_dtype_and_weak_type, args))[1]


def scalar_type_of(x: Any) -> type:
    """Return the Python type of the elements of `x`: `bool`, `int`, `float` or `complex`."""
    dtype = jnp.result_type(x)
    if _dtypes.get_kind(dtype) not in _PYTHON_TYPES:
        raise make_error(TypeError, f"Python has no scalar type for {dtype}.")
    return _PYTHON_TYPES[_dtypes.get_kind(dtype)]
