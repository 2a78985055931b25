"""The types of arrays, under JAX's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.types import ArrayType, as_shape

AbstractValue = ArrayType
max_dim, min_dim = max, min  # Every size is a Python integer.


class _ArrayTypeMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, ArrayType)


class ShapedArray(metaclass=_ArrayTypeMeta):
    """Constructs an `ArrayType` from any shape-like and dtype-like values."""

    def __new__(
        cls, shape: Sequence[int], dtype: Any, weak_type: bool = False, *, sharding: Any = None
    ) -> Any:
        return ArrayType(as_shape(shape), dtypes.canonicalize(dtype), weak_type)


def is_supported_dtype(dtype: Any) -> bool:
    """Whether `from_dlpack` accepts arrays of `dtype`, which is so for NumPy's numeric dtypes."""
    return np.issubdtype(dtype, np.number) or np.issubdtype(dtype, np.bool_)


def _update_type(aval: ArrayType, **fields: Any) -> Any:
    defaults: dict[str, Any] = {n: getattr(aval, n) for n in ("shape", "dtype", "weak_type")}
    return ShapedArray(**defaults | fields)


JAX_PROPERTIES: dict[tuple[type, str], Any] = {
    (ArrayType, "at_least_vspace"): ArrayType.to_tangent_aval,
    (ArrayType, "to_ct_aval"): ArrayType.to_tangent_aval,
    (ArrayType, "str_short"): lambda aval, short_dtypes=False: repr(aval),
    (ArrayType, "update"): _update_type,
}
