"""Static and dynamic slices of BCOO arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array
from pullback.core.types import Shape
from pullback.experimental.sparse.base import split_shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.duplicates import limit_nse
from pullback.experimental.sparse.entries import Entries, widen_index
from pullback.experimental.sparse.shapes import infer_dense_shape
from pullback.primitives.elementwise import convert
from pullback.primitives.slices import take_range
from pullback.primitives.sparse import is_in_range, wrap_index
from pullback.transforms.vmap import vmap


def _slice_axes(
    mat: BCOO, shape: Shape, slice_array: Callable[[Array, int, int], Array],
    map_coordinate: Callable[[Array, int], Array],
) -> BCOO:  # fmt: skip
    """Return the part of `mat` that has the shape `shape`.

    `slice_array(x, x_axis, axis)` slices a batch or dense axis. `map_coordinate(coordinate, axis)`
    gives the new index along a sparse axis, which is out of range for an excluded entry.
    """
    entries, n_batch = Entries.from_bcoo(mat), mat.n_batch
    for axis in range(n_batch):
        entries = entries.map_arrays(lambda x, axis=axis: slice_array(x, axis, axis))  # type: ignore[misc]
    for axis in range(n_batch + mat.n_sparse, mat.ndim):
        entries = replace(entries, data=slice_array(entries.data, axis - mat.n_sparse + 1, axis))
    coordinates = [map_coordinate(c, axis) for axis, c in enumerate(entries.coordinates, n_batch)]
    sparse_shape = split_shape(shape, n_batch, mat.n_dense)[1]
    for coordinate, size in zip(coordinates, sparse_shape):
        entries = entries.restrict(is_in_range(coordinate, size))
    entries = replace(entries, coordinates=coordinates, sparse_shape=sparse_shape)
    return limit_nse(entries.to_bcoo(unique_indices=mat.unique_indices))


def take_bcoo_ranges(mat: BCOO, ranges: Sequence[range]) -> BCOO:
    """Return the elements of `mat` at `ranges`, one for each axis."""

    def map_coordinate(coordinate: Array, axis: int) -> Array:
        offset, step = coordinate - ranges[axis].start, ranges[axis].step
        return offset if step == 1 else jnp.where(offset % step == 0, offset // step, -1)

    return _slice_axes(
        mat,
        tuple(map(len, ranges)),
        lambda x, x_axis, axis: take_range(x, x_axis, ranges[axis]),
        map_coordinate,
    )


def bcoo_slice(
    mat: BCOO, *, start_indices: Sequence[int], limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> BCOO:  # fmt: skip
    """The sparse counterpart of `lax.slice`."""
    infer_dense_shape(lambda x: lax.slice(x, start_indices, limit_indices, strides), mat)
    steps = [1] * mat.ndim if strides is None else strides
    return take_bcoo_ranges(mat, list(map(range, start_indices, limit_indices, steps)))


def bcoo_rev(operand: BCOO, dimensions: Sequence[int]) -> BCOO:
    """The sparse counterpart of `lax.rev`."""
    shape = infer_dense_shape(lambda x: lax.rev(x, dimensions), operand)
    ranges = [range(n)[:: -1 if axis in dimensions else 1] for axis, n in enumerate(shape)]
    return take_bcoo_ranges(operand, ranges)


def take_windows(mat: BCOO, starts: dict[int, Array], window: Shape) -> BCOO:
    """Return the windows of `mat` at `starts`, which maps an axis to its clamped start indices.

    The shape that `starts` broadcast to leads the result, as batch axes.
    """
    starts = dict(zip(starts, jnp.broadcast_arrays(*starts.values())))
    if any(start.ndim for start in starts.values()):
        windows: BCOO = vmap(lambda starts: take_windows(mat, starts, window))(starts)
        return windows
    starts = {axis: jnp.clip(x, 0, mat.shape[axis] - window[axis]) for axis, x in starts.items()}

    def slice_array(x: Array, x_axis: int, axis: int) -> Array:
        return lax.dynamic_slice_in_dim(x, starts.get(axis, 0), window[axis], x_axis)

    def map_coordinate(coordinate: Array, axis: int) -> Array:
        return (
            coordinate - convert(starts[axis], coordinate.dtype) if axis in starts else coordinate
        )

    return _slice_axes(mat, window, slice_array, map_coordinate)


def bcoo_dynamic_slice(mat: BCOO, start_indices: Sequence[Any], slice_sizes: Sequence[int]) -> BCOO:
    """The sparse counterpart of `lax.dynamic_slice`."""
    window = infer_dense_shape(lambda x: lax.dynamic_slice(x, start_indices, slice_sizes), mat)
    starts = [wrap_index(widen_index(jnp.asarray(x)), n) for x, n in zip(start_indices, mat.shape)]
    return take_windows(mat, dict(enumerate(starts)), window)
