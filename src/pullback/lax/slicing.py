"""Static and dynamic slices, and dynamic slice updates."""

import operator
from collections.abc import Sequence
from typing import Any

from pullback.core.array import Array, ArrayLike, Concrete, as_array, make_scalar
from pullback.core.errors import make_error
from pullback.core.settings import active
from pullback.core.tuples import remove_items, replace_item
from pullback.core.types import Shape, as_axis, as_integer, format_shape
from pullback.lax.operands import (
    as_same_dtype,
    describe_argument,
    parse_per_axis_ints,
    require_dtype_kind,
)
from pullback.lax.shapes import unstack
from pullback.primitives import start_indices
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import expand_dims, reshape
from pullback.primitives.slices import take_ranges

__all__ = [
    "block_slice", "block_update", "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim", "dynamic_update_slice", "dynamic_update_slice_in_dim",
    "index_in_dim", "slice", "slice_in_dim",
]  # fmt: skip


def slice(
    operand: ArrayLike,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    """`operand[start:limit:stride]` along every axis. The bounds must lie within it."""
    x = as_array(operand, "lax.slice")
    starts = parse_per_axis_ints("slice", "start_indices", start_indices, x.ndim, min_value=0)
    limits = parse_per_axis_ints("slice", "limit_indices", limit_indices, x.ndim, min_value=0)
    if not all(start <= limit <= size for start, limit, size in zip(starts, limits, x.shape)):
        message = f"lax.slice needs start <= limit <= size, but got {starts} and {limits}."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    return take_ranges(
        x, map(range, starts, limits, parse_per_axis_ints("slice", "strides", strides, x.ndim))
    )


def slice_in_dim(
    operand: ArrayLike,
    start_index: int | None,
    limit_index: int | None,
    stride: int = 1,
    axis: int = 0,
) -> Array:
    """`slice` along one axis. A bound may count from the end, or be None."""
    x = as_array(operand, "lax.slice_in_dim")
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    bounds = 0 if start_index is None else start_index, size if limit_index is None else limit_index
    start, limit = (i + size if i < 0 else i for i in map(as_integer, bounds))
    starts, strides = (
        replace_item([0] * x.ndim, axis, start),
        replace_item([1] * x.ndim, axis, stride),
    )
    return slice(x, starts, replace_item(x.shape, axis, limit), strides)


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """The slice at the fixed `index` along `axis`."""
    x, index = as_array(operand, "lax.index_in_dim"), as_integer(index)
    axis = as_axis(axis, x.ndim)
    if not -(size := x.shape[axis]) <= index < size:
        message = f"Index {index} is out of bounds for axis {axis}, which has size {size}."
        raise make_error(IndexError, message, describe_argument(operand, "the operand"))
    sliced = slice_in_dim(x, index % size, index % size + 1, axis=axis)
    return sliced if keepdims else reshape(sliced, remove_items(x.shape, [axis]))


def _normalize_start_index(
    raw_index: Array, axis: int, size: int, window_size: int, allow_negative: bool
) -> Array:
    """Return `raw_index` as an in-bounds start index, by clamping or by a run-time check.

    Clamping here, before the gather, makes the gradient's scatter use the same window.
    """
    start = start_indices.widen_index(raw_index, size)
    if isinstance(start, Concrete):  # A constant in-bounds start needs no traced arithmetic.
        position = int(start.values)
        position += size * (position < 0 and allow_negative)
        if 0 <= position <= size - window_size:
            return make_scalar(position, start.dtype)
    if allow_negative and start.dtype.kind == "i":
        start = where(start < 0, start + size, start)
    if active.settings.check_bounds or active.settings.record_index_checks:
        fix = f"To clamp the start index, use jnp.clip(index, 0, {size - window_size})."
        start = start_indices.check_start(start, raw_index, axis, size, window_size, fix)
        if not active.settings.record_index_checks:  # `checkify` continues after a failure.
            return start
    return start_indices.clamp_start(start, size, window_size)


def _normalize_start_indices(
    function_name: str,
    operand: Any,
    shape: Shape,
    window: Shape,
    raw_indices: Any,
    allow_negative: Any,
) -> dict[int, Array]:
    """Return the in-bounds start index for each axis on which it is not the constant 0."""
    if len(window) != len(shape) or any(map(operator.gt, window, shape)):
        message = (
            f"lax.{function_name} cannot fit a window of shape {format_shape(window)} in its "
            "operand."
        )
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    raw_indices = raw_indices if isinstance(raw_indices, Sequence) else unstack(raw_indices)
    indices = [
        require_dtype_kind(function_name, index, "iu", "integer start indices")
        for index in raw_indices
    ]
    if len(indices) != len(shape) or any(index.ndim for index in indices):
        raise make_error(
            TypeError,
            f"lax.{function_name} needs a scalar start for each of {len(shape)} axes, but got "
            f"{[index.aval for index in indices]}.",
            describe_argument(operand, "the operand"),
            fix="For many starts at once, use vmap.",
        )
    flags = (
        allow_negative if isinstance(allow_negative, Sequence) else [allow_negative] * len(shape)
    )
    return {
        axis: _normalize_start_index(index, axis, shape[axis], window[axis], flag)
        for axis, (index, flag) in enumerate(zip(indices, flags, strict=True))
        if not isinstance(index, Concrete) or index.values
    }


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Sequence[ArrayLike] | ArrayLike,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """The window of shape `slice_sizes` at `start_indices`, which may be traced.

    An out-of-bounds window raises `IndexError`. In the `jax` dialect its start is clamped.
    """
    function_name = "dynamic_slice"
    x = as_array(operand, f"lax.{function_name}")
    window = parse_per_axis_ints(function_name, "slice_sizes", slice_sizes, x.ndim, min_value=0)
    starts = _normalize_start_indices(
        function_name, operand, x.shape, window, start_indices, allow_negative_indices
    )
    if not starts:
        return take_ranges(x, map(range, window))
    return Gather(tuple(starts), window)(x, *starts.values())


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Sequence[ArrayLike] | ArrayLike,
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """`operand` with `update` in place of the window at `start_indices`, as in `dynamic_slice`."""
    function_name = "dynamic_update_slice"
    x, update_values = as_same_dtype(function_name, operand, update)
    starts = _normalize_start_indices(
        function_name, operand, x.shape, update_values.shape, start_indices, allow_negative_indices
    )
    if not starts and update_values.shape == x.shape:
        return convert(update_values, x.dtype, x.weak_type)
    starts = starts or {0: as_array(0)}
    return Scatter("set", tuple(starts))(x, update_values, *starts.values())


def _make_start_indices(x: Array, axis: int, index: ArrayLike) -> tuple[ArrayLike, ...]:
    return replace_item([0] * x.ndim, as_axis(axis, x.ndim), index)


def dynamic_slice_in_dim(
    operand: ArrayLike,
    start_index: ArrayLike,
    slice_size: int,
    axis: int = 0,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_slice` along one axis."""
    x = as_array(operand, "lax.dynamic_slice_in_dim")
    starts, window = (
        _make_start_indices(x, axis, start_index),
        replace_item(x.shape, axis % x.ndim, slice_size),
    )
    return dynamic_slice(x, starts, window, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike,
    index: ArrayLike,
    axis: int = 0,
    keepdims: bool = True,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """The slice at `index` along `axis`, as in `dynamic_slice`."""
    x = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return x if keepdims else reshape(x, remove_items(x.shape, [axis % x.ndim]))


def dynamic_update_slice_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    start_index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_update_slice` along one axis."""
    x = as_array(operand, "lax.dynamic_update_slice_in_dim")
    starts = _make_start_indices(x, axis, start_index)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`operand` with `update`, which may lack `axis`, as its slice at `index` along `axis`."""
    x, update_values = as_same_dtype("dynamic_update_index_in_dim", operand, update)
    if update_values.ndim == x.ndim - 1:
        update_values = expand_dims(update_values, [as_axis(axis, x.ndim)])
    return dynamic_update_slice_in_dim(
        x, update_values, index, axis, allow_negative_indices=allow_negative_indices
    )


def block_slice(
    src: ArrayLike, block_shape: Sequence[int], index: Sequence[ArrayLike], *,
    revisits_tile: bool = True,
) -> Array:  # fmt: skip
    """`dynamic_slice`. `revisits_tile` is a TPU hint, and is ignored."""
    return dynamic_slice(src, index, block_shape)


def block_update(
    dst: ArrayLike, tile: ArrayLike, index: Sequence[ArrayLike], *, disjoint: bool = True
) -> Array:
    """`dynamic_update_slice`. `disjoint` is a TPU hint, and is ignored."""
    return dynamic_update_slice(dst, tile, index)
