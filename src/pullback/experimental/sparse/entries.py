"""The entries of a BCOO array as one coordinate array per axis, with gathers and scatters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.errors import ConcretizationTypeError, make_error
from pullback.core.tracing import Tracer
from pullback.core.types import ArrayType, Shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import broadcast_to, full, iota, reshape, zeros
from pullback.primitives.sparse import is_in_range, wrap_index


def make_grid_coordinates(shape: Shape) -> list[Array]:
    """Return the index along each axis of every element of `shape`."""
    return [broadcast_to(iota(n, axis, len(shape)), shape) for axis, n in enumerate(shape)]


def gather_at(x: Array, coordinates: Sequence[Array], entry_shape: Shape) -> Array:
    """Index the leading axes of `x` by `coordinates`, each of `entry_shape`, which are clamped."""
    count = len(coordinates)
    shape = entry_shape + x.shape[count:]
    if not x.size or not math.prod(shape):
        return zeros(x.aval.with_shape(shape))
    if not coordinates:
        return broadcast_to(x, shape)
    window = (1,) * count + x.shape[count:]
    return reshape(Gather(tuple(range(count)), window)(x, *coordinates), shape)


def sum_at(values: Array, coordinates: Sequence[Array], shape: Shape) -> Array:
    """Sum `values` into zeros of `shape`, whose leading axes `coordinates` index.

    A value with an out-of-range coordinate is dropped.
    """
    count, result = len(coordinates), zeros(values.aval.with_shape(shape))
    entry_ndim = values.ndim - len(shape) + count
    if not values.size or not result.size:
        return result
    if not coordinates:
        return jnp.sum(values, tuple(range(entry_ndim)), dtype=values.dtype)
    windows = reshape(values, values.shape[:entry_ndim] + (1,) * count + shape[count:])
    op = "or" if values.dtype == dtypes.bool_ else "add"
    return Scatter(op, tuple(range(count)))(result, windows, *coordinates)


def mask_values(mask: Array, values: Array) -> Array:
    """Return `values`, zeroed where `mask`, which covers its leading axes, is false."""
    mask = reshape(mask, mask.shape + (1,) * (values.ndim - mask.ndim))
    return where(mask, values, zeros(values.aval.with_shape(())))


def widen_index(index: Array) -> Array:
    """Return `index` as int32 or int64. An unsigned value that does not fit stays out of range."""
    dtype = dtypes.int64 if index.dtype.itemsize == 8 else dtypes.int32
    if index.dtype.kind == "u" and index.dtype.itemsize == dtype.itemsize:
        index = jnp.minimum(index, np.iinfo(dtype).max)
    return convert(index, dtype)


def resolve_nse(nse: Any, mask: Array) -> int:
    """Return `nse`, or by default the largest count of true values along the last axis."""
    if nse is None:
        nse = jnp.max(jnp.sum(mask, -1), initial=0)
    if isinstance(nse, Tracer):
        raise make_error(
            ConcretizationTypeError,
            f"The number of stored entries must be static inside {nse.owner.description}.",
            fix="Pass an upper bound as nse=, a Python integer.",
        )
    if nse < 0:
        raise make_error(ValueError, f"nse must be non-negative, but is {nse}.")
    return int(nse)


def sum_by_rank(values: Array, ranks: Array, count: int) -> Array:
    """Sum `values` into `count` entries per batch element, at the entry indices `ranks`."""
    batch_coordinates = make_grid_coordinates(ranks.shape)[:-1]
    shape = (*ranks.shape[:-1], count, *values.shape[ranks.ndim :])
    return sum_at(values, [*batch_coordinates, ranks], shape)


def find_true_indices(mask: Array, count: int) -> tuple[Array, Array]:
    """Return the first `count` indices along the last axis where `mask` holds, and which exist."""
    ranks = where(mask, jnp.cumsum(mask, -1, dtype=dtypes.int32) - 1, count)
    successors = sum_by_rank(make_grid_coordinates(mask.shape)[-1] + 1, ranks, count)
    return successors - 1, successors > 0


@dataclass(frozen=True)
class Entries:
    """A decoded BCOO array. `is_stored` and each coordinate have shape `(*batch, nse)`."""

    data: Array
    coordinates: Sequence[Array]
    """The signed index along each sparse axis."""
    is_stored: Array
    """False for padding, whose data and coordinates are arbitrary."""
    sparse_shape: Shape
    index_dtype: DType

    @staticmethod
    def from_bcoo(mat: BCOO) -> "Entries":
        coordinates, sizes = [], mat._sparse_shape
        is_stored = full(ArrayType(mat.indices.shape[:-1], dtypes.bool_), True)
        for axis, size in enumerate(sizes):
            coordinates.append(wrap_index(widen_index(mat.indices[..., axis]), size))
            is_stored &= is_in_range(coordinates[-1], size)
        return Entries(mat.data, coordinates, is_stored, sizes, mat.indices.dtype)

    def to_bcoo(self, indices_sorted: bool = False, unique_indices: bool = False) -> BCOO:
        """Encode the entries. Padding has the value 0, and `sparse_shape` as its index."""
        dtype, max_size = self.index_dtype, max(self.sparse_shape, default=0)
        if max_size > np.iinfo(dtype).max:
            dtype = dtypes.int32 if max_size < 2**31 else dtypes.int64
        columns = [
            where(self.is_stored, convert(coordinate, dtype), size)
            for coordinate, size in zip(self.coordinates, self.sparse_shape, strict=True)
        ]
        indices = jnp.stack(columns, -1) if columns else zeros(ArrayType((*self.shape, 0), dtype))
        static_values = self.sparse_shape, indices_sorted, unique_indices
        return BCOO.tree_unflatten(static_values, (self.mask_data(), indices))

    @property
    def shape(self) -> Shape:
        """`(*batch, nse)`."""
        return self.is_stored.shape

    @property
    def dense_shape(self) -> Shape:
        return self.data.shape[self.is_stored.ndim :]

    def mask_data(self) -> Array:
        return mask_values(self.is_stored, self.data)

    def list_all_coordinates(self) -> list[Array]:
        """Return the index along each batch axis and each sparse axis."""
        return [*make_grid_coordinates(self.shape)[:-1], *self.coordinates]

    def extract_values(self, x: Array) -> Array:
        """Return the elements of the dense array `x` at the entries, and 0 for padding."""
        return mask_values(self.is_stored, gather_at(x, self.list_all_coordinates(), self.shape))

    def map_arrays(self, function: Callable[[Array], Array]) -> "Entries":
        """Apply `function`, which acts on the batch and entry axes, to every array."""
        return replace(
            self,
            data=function(self.data),
            coordinates=list(map(function, self.coordinates)),
            is_stored=function(self.is_stored),
        )

    def reshape_entries(self, shape: Shape) -> "Entries":
        return self.map_arrays(lambda x: reshape(x, shape + x.shape[len(self.shape) :]))

    def restrict(self, mask: Array) -> "Entries":
        """Turn the entries where `mask` is false into padding."""
        return replace(self, is_stored=self.is_stored & mask)

    def take(self, order: Array) -> "Entries":
        """Return the entries at the indices `order`, of shape `(*batch, count)`."""
        coordinates = [*make_grid_coordinates(order.shape)[:-1], order]
        return self.map_arrays(lambda x: gather_at(x, coordinates, order.shape))

    def compact(self, nse: int | None) -> "Entries":
        """Move the padding to the end, and truncate or pad to `nse` entries."""
        order, exists = find_true_indices(self.is_stored, resolve_nse(nse, self.is_stored))
        return replace(self.take(order), is_stored=exists)


def join_entries(parts: Sequence[Entries], axis: int | None = None) -> Entries:
    """Concatenate `parts` along the batch axis `axis`, or by default along the entry axis."""

    def concatenate(arrays: Sequence[Array]) -> Array:
        return jnp.concatenate(arrays, len(parts[0].shape) - 1 if axis is None else axis)

    return replace(
        parts[0],
        data=concatenate([x.data for x in parts]),
        coordinates=list(map(concatenate, zip(*[x.coordinates for x in parts]))),
        is_stored=concatenate([x.is_stored for x in parts]),
    )
