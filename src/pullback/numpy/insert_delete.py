"""Copies of an array with slices added or removed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Concrete, as_array, from_numpy
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.tuples import remove_items, replace_item
from pullback.core.types import as_axes, as_shape
from pullback.numpy.creation import array, asarray, full, ones, zeros
from pullback.numpy.filtering import find_true_indices, get_concrete_values, rank_true_elements
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.joining import concatenate
from pullback.numpy.logic import as_bool_array, clip, where
from pullback.numpy.shapes import broadcast_to, moveaxis, ravel, resolve_axis_or_ravel
from pullback.numpy.sorting import argsort
from pullback.numpy.take_put import repeat_cyclically
from pullback.numpy.validation import require_choice
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import iota, reshape
from pullback.primitives.slices import take_range

__all__ = ["append", "delete", "insert", "resize", "trim_zeros"]


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` followed by `values` along `axis`. By default both are flattened."""
    return concatenate([as_array(arr, "append"), as_array(values, "append")], axis)


def _as_index_array(function_name: str, obj: Any, size: int) -> Array:
    indices = asarray(np.arange(size)[obj] if isinstance(obj, slice) else obj)
    if indices.size and indices.dtype.kind not in "iu":
        raise make_error(
            ValueError,
            f"{function_name} needs integer positions.",
            describe_operand(indices, "the positions"),
        )
    return indices if indices.size else from_numpy(np.zeros(indices.shape, np.int32))


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` with `values` inserted before the indices `obj` along `axis`."""
    x, axis = resolve_axis_or_ravel("insert", arr, axis)
    size = x.shape[axis]
    indices, new_values = _as_index_array("insert", obj, size), array(values, x.dtype, ndmin=x.ndim)
    if indices.ndim > 1:
        raise make_error(
            ValueError,
            "insert needs one position, or a vector.",
            describe_operand(indices, "the positions"),
        )
    indices, new_values = (
        convert(indices, dtypes.get_default_dtype(int)),
        new_values if indices.ndim else moveaxis(new_values, 0, axis),
    )
    count = new_values.shape[axis] if indices.size == 1 else indices.size
    if active.settings.check_bounds:
        message = f"Cannot insert at position {{}} of axis {axis}, which has size {size}."
        indices = check_value(
            indices, abs(indices) > size, indices, error_type=IndexError, message=message, fix=""
        )
    indices = broadcast_to(clip(where(indices < 0, indices + size, indices), 0, size), (count,))
    # Each new slice is offset by the number of slices inserted before it.
    source = (
        full(size + count, -1, indices.dtype)
        .at[indices + argsort(argsort(indices))]
        .set(size + iota(count))
    )
    combined = concatenate([x, broadcast_to(new_values, replace_item(x.shape, axis, count))], axis)
    return gather_along_axis(
        combined, axis, where(source < 0, rank_true_elements(source < 0), source)
    )


def delete(
    arr: ArrayLike, obj: Any, axis: int | None = None, *, assume_unique_indices: bool = False
) -> Array:
    """`arr` without the slices at `obj` along `axis`. Traced indices must be distinct."""
    x, axis = resolve_axis_or_ravel("delete", arr, axis)
    size = x.shape[axis]
    if not isinstance(obj, slice) and (mask := asarray(obj)).dtype.kind == "b":
        if mask.shape != (size,):
            message = f"delete needs one boolean for each position along axis {axis}."
            raise make_error(
                ValueError,
                message,
                describe_operand(x, "the array"),
                describe_operand(mask, "the mask"),
            )
        return gather_along_axis(
            x, axis, from_numpy(np.flatnonzero(~get_concrete_values("delete", mask)))
        )
    indices = _as_index_array("delete", obj, size)
    if not isinstance(indices, Concrete) and (assume_unique_indices or indices.size == 1):
        keep_mask = ones(size, bool).at[ravel(indices)].set(False)
        return gather_along_axis(
            x, axis, find_true_indices("delete", keep_mask, size - indices.size)
        )
    concrete_indices = get_concrete_values(
        "delete", indices, "If the positions are distinct, pass assume_unique_indices=True."
    )
    if (
        out_of_bounds := concrete_indices[(concrete_indices < -size) | (concrete_indices >= size)]
    ).size:
        message = f"Index {out_of_bounds[0]} is out of bounds for axis {axis} with size {size}."
        raise make_error(IndexError, message, describe_operand(x, "the array"))
    return gather_along_axis(x, axis, from_numpy(np.delete(np.arange(size), concrete_indices)))


def resize(a: ArrayLike, new_shape: int | Sequence[int]) -> Array:
    """An array of `new_shape`, filled with the elements of `a` repeated cyclically."""
    x, shape = as_array(a, "resize"), as_shape(new_shape)
    return (
        reshape(repeat_cyclically(x, math.prod(shape)), shape) if x.size else zeros(shape, x.dtype)
    )


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: int | Sequence[int] | None = None) -> Array:
    """`filt` without the slices of zeros at its front ("f"), its back ("b"), or both."""
    require_choice("trim_zeros", "trim", trim := trim.lower(), ("fb", "bf", "f", "b"))
    x = as_array(filt, "trim_zeros")
    nonzero = get_concrete_values("trim_zeros", as_bool_array("trim_zeros", x))
    for trim_axis in as_axes(axis, x.ndim):
        nonzero_indices = np.flatnonzero(nonzero.any(remove_items(range(x.ndim), [trim_axis])))
        start = int(nonzero_indices[0]) if nonzero_indices.size and "f" in trim else 0
        stop = (
            (int(nonzero_indices[-1]) + 1 if "b" in trim else x.shape[trim_axis])
            if nonzero_indices.size
            else 0
        )
        x = take_range(x, trim_axis, range(start, stop))
    return x
