"""Array creation: constant arrays and `iota`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, get_aval
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.types import ArrayType, as_axis, as_integer, as_shape
from pullback.lax.elementwise import convert_element_type
from pullback.lax.operands import describe_argument
from pullback.primitives import shapes
from pullback.primitives.elementwise import convert
from pullback.primitives.varying_axes import mark_varying_like

__all__ = ["broadcasted_iota", "empty", "full", "full_like", "iota", "shape_as_value"]


def full(
    shape: Sequence[int], fill_value: ArrayLike, dtype: DTypeLike = None, *, sharding: Any = None
) -> Array:
    """An array of `shape` in which every element is the scalar `fill_value`."""
    if dtype is not None and dtypes.get_kind(dtypes.canonicalize(dtype)) in "k0":
        return empty(shape, dtype)  # No number converts to these.
    value = as_array(fill_value) if dtype is None else convert_element_type(fill_value, dtype)
    if value.ndim:
        detail = describe_argument(fill_value, "fill_value")
        raise make_error(
            TypeError, "lax.full needs a scalar.", detail, fix="jnp.full broadcasts arrays."
        )
    return shapes.broadcast_to(value, as_shape(shape))


def full_like(
    x: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    shape: Sequence[int] | None = None,
    sharding: Any = None,
) -> Array:
    """`full`, with the shape and the dtype of `x` unless they are given."""
    aval = get_aval(x)
    shape = aval.shape if shape is None else shape
    if dtype is None and aval.weak_type:
        value = convert(convert_element_type(fill_value, aval.dtype), aval.dtype, weak_type=True)
        return mark_varying_like(full(shape, value), x)
    return mark_varying_like(full(shape, fill_value, aval.dtype if dtype is None else dtype), x)


def empty(shape: Sequence[int], dtype: DTypeLike, *, out_sharding: Any = None) -> Array:
    """An array that is meant to be overwritten. It holds zeros, never stale memory."""
    return shapes.zeros(ArrayType(as_shape(shape), resolve_dtype(dtype)))


def iota(dtype: DTypeLike, size: int) -> Array:
    """0, 1, ..., `size - 1`."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcasted_iota(
    dtype: DTypeLike, shape: Sequence[int], dimension: int, *, out_sharding: Any = None
) -> Array:
    """An array of `shape` in which each element is its index along `dimension`."""
    shape, resolved_dtype = as_shape(shape), resolve_dtype(dtype)
    if dtypes.get_kind(resolved_dtype) not in "iufc":
        raise make_error(TypeError, f"lax.iota needs a numeric dtype, but got {resolved_dtype}.")
    axis = as_axis(dimension, len(shape))
    return shapes.broadcast_to(shapes.iota(shape[axis], axis, len(shape), resolved_dtype), shape)


def shape_as_value(shape: Sequence[int]) -> Array:
    """`shape` as a vector of integers."""
    return as_array(np.array(list(map(as_integer, shape)), dtypes.get_default_dtype(int)))
