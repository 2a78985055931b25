"""Operations that rearrange, join or sum over the axes of BCOO arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core.errors import make_error
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import Shape, ShapeDtypeStruct
from pullback.experimental.sparse.base import split_shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.conversion import unravel_coordinates
from pullback.experimental.sparse.entries import Entries, join_entries, make_grid_coordinates
from pullback.experimental.sparse.layout import lower_layout, unify_layouts
from pullback.primitives import shapes
from pullback.transforms.abstract_eval import eval_shape


def infer_dense_shape(function: Any, *operands: Any) -> Shape:
    """Return the shape that `function` gives for dense `operands`. It validates them."""
    types = [ShapeDtypeStruct(x.shape, np.float32) for x in operands]
    return tuple(eval_shape(function, *types).shape)


def bcoo_transpose(mat: BCOO, *, permutation: Sequence[int]) -> BCOO:
    """`mat` with its axes in the order `permutation`. Axes that change kind become sparse."""
    order, ndim = list(permutation), mat.ndim
    if sorted(order) != list(range(ndim)):
        raise make_error(ValueError, f"{tuple(order)} is not a permutation of the axes of {mat}.")
    if order == sorted(order):
        return mat
    splits = [n for n in range(ndim + 1) if max(order[:n], default=-1) < n]
    n_batch = max(n for n in splits if n <= mat.n_batch)
    dense_start = min(n for n in splits if n >= ndim - mat.n_dense)
    mat = lower_layout(mat, n_batch, ndim - dense_start)
    sparse_order = [axis - n_batch for axis in order[n_batch:dense_start]]
    dense_order = [axis - mat.n_sparse + 1 for axis in order[dense_start:]]
    data = shapes.transpose(mat.data, [*order[:n_batch], n_batch, *dense_order])
    indices = shapes.transpose(mat.indices, [*order[:n_batch], n_batch, n_batch + 1])
    if sparse_order:
        indices = jnp.stack([indices[..., axis] for axis in sparse_order], -1)
    return BCOO(
        (data, indices), shape=take_items(mat.shape, order), unique_indices=mat.unique_indices
    )


def _reshape_parts(mat: BCOO, shape: Shape, n_batch: int, n_dense: int) -> BCOO:
    """Reshape the batch, sparse and dense axes separately. Each part keeps its element count."""
    batch_shape, sparse_shape, dense_shape = split_shape(shape, n_batch, n_dense)
    entries = Entries.from_bcoo(mat).reshape_entries((*batch_shape, mat.nse))
    zero = jnp.zeros(entries.shape, np.int32)
    coordinates = [zero] * len(sparse_shape)
    for old, new in shapes.match_reshape_axes(entries.sparse_shape, sparse_shape):
        sizes, flat_index = entries.sparse_shape[old], zero
        for index, (size, coordinate) in enumerate(zip(sizes, entries.coordinates[old])):
            if math.prod(sizes) > np.iinfo(coordinate.dtype).max:
                message = f"Reshaping {mat} to {shape} overflows its {coordinate.dtype} indices."
                raise make_error(OverflowError, message, fix="Use index_dtype=int64.")
            flat_index = flat_index * size + coordinate if index else coordinate
        coordinates[new] = unravel_coordinates(flat_index, sparse_shape[new])
    data = shapes.reshape(entries.data, entries.shape + dense_shape)
    entries = replace(entries, data=data, coordinates=coordinates, sparse_shape=sparse_shape)
    return entries.to_bcoo(unique_indices=mat.unique_indices and bool(sparse_shape))


def _match_prefix(old: Shape, new: Shape) -> tuple[int, int]:
    """Return the lengths of the longest prefix of `old`, and one of `new`, with equal products."""
    for old_count in range(len(old), 0, -1):
        counts = [
            n for n in range(len(new) + 1) if math.prod(new[:n]) == math.prod(old[:old_count])
        ]
        if counts:
            return old_count, min(counts, key=lambda n: abs(n - old_count))
    return 0, 0


def bcoo_reshape(
    mat: BCOO, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None,
    sharding: Any = None,
) -> BCOO:  # fmt: skip
    """`mat`, transposed by `dimensions`, in the shape `new_sizes`."""
    shape = infer_dense_shape(lambda x: lax.reshape(x, new_sizes, dimensions), mat)
    if dimensions is not None:
        mat = bcoo_transpose(mat, permutation=dimensions)
    if not mat.size:
        indices = jnp.zeros((0, len(shape)), mat.indices.dtype)
        return BCOO((jnp.zeros(0, mat.dtype), indices), shape=shape)
    batch_shape, _, dense_shape = split_shape(mat.shape, mat.n_batch, mat.n_dense)
    old_n_batch, n_batch = _match_prefix(batch_shape, shape)
    old_n_dense, n_dense = _match_prefix(dense_shape[::-1], shape[n_batch:][::-1])
    return _reshape_parts(lower_layout(mat, old_n_batch, old_n_dense), shape, n_batch, n_dense)


def bcoo_squeeze(arr: BCOO, *, dimensions: Sequence[int]) -> BCOO:
    """`arr` without the axes `dimensions`, which have size 1."""
    infer_dense_shape(lambda x: lax.squeeze(x, dimensions), arr)
    return bcoo_reduce_sum(arr, axes=[axis % arr.ndim for axis in dimensions])


def _repeat_sparse_axis(entries: Entries, axis: int, size: int) -> Entries:
    """Broadcast the sparse axis `axis` from size 1 to `size`."""
    *batch_shape, nse = entries.shape
    entries = entries.reshape_entries((*batch_shape, nse, 1)).map_arrays(
        lambda x: jnp.repeat(x, size, len(batch_shape) + 1)
    )
    coordinates, sizes = list(entries.coordinates), list(entries.sparse_shape)
    coordinates[axis], sizes[axis] = make_grid_coordinates(entries.shape)[-1], size
    entries = replace(entries, coordinates=coordinates, sparse_shape=tuple(sizes))
    return entries.reshape_entries((*batch_shape, nse * size))


def bcoo_broadcast_in_dim(
    mat: BCOO, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCOO:
    """`mat` broadcast to `shape`. Its axis `i` becomes the axis `broadcast_dimensions[i]`."""
    shape = infer_dense_shape(lambda x: lax.broadcast_in_dim(x, shape, broadcast_dimensions), mat)
    mat = bcoo_transpose(mat, permutation=np.argsort(broadcast_dimensions).tolist())
    axes, ndim = sorted(broadcast_dimensions), len(shape)
    if shape == mat.shape:
        return mat
    n_batch = [*axes, ndim][mat.n_batch]
    n_dense = ndim - (axes[mat.n_batch + mat.n_sparse - 1] + 1 if mat.n_sparse else n_batch)
    sizes = dict(zip(axes, mat.shape))
    mat = _reshape_parts(mat, tuple(sizes.get(axis, 1) for axis in range(ndim)), n_batch, n_dense)
    batch_shape, sparse_shape, dense_shape = split_shape(shape, n_batch, n_dense)
    entries = Entries.from_bcoo(mat).map_arrays(
        lambda x: shapes.broadcast_to(x, batch_shape + x.shape[n_batch:])
    )
    entries = replace(entries, data=shapes.broadcast_to(entries.data, entries.shape + dense_shape))
    for axis, size in enumerate(sparse_shape):
        if size != entries.sparse_shape[axis]:
            entries = _repeat_sparse_axis(entries, axis, size)
    return entries.to_bcoo(unique_indices=mat.unique_indices)


def broadcast_bcoo(mat: BCOO, shape: Shape) -> BCOO:
    """Broadcast `mat` to `shape` by NumPy's rules."""
    if mat.shape == shape:
        return mat
    axes = range(len(shape) - mat.ndim, len(shape))
    return bcoo_broadcast_in_dim(mat, shape=shape, broadcast_dimensions=tuple(axes))


def bcoo_concatenate(operands: Sequence[BCOO], *, dimension: int) -> BCOO:
    """`operands` joined along the axis `dimension`."""
    shape = infer_dense_shape(lambda *xs: lax.concatenate(xs, dimension), *operands)
    operands = unify_layouts([lower_layout(x, x.ndim, x.ndim - 1 - dimension) for x in operands])
    parts, axis = list(map(Entries.from_bcoo, operands)), dimension - operands[0].n_batch
    is_unique = all(x.unique_indices for x in operands)
    if axis < 0:
        nse = max(x.nse for x in operands)
        parts = [x if x.shape[-1] == nse else x.compact(nse) for x in parts]
        return join_entries(parts, dimension).to_bcoo(unique_indices=is_unique)
    offset, sparse_shape = 0, split_shape(shape, operands[0].n_batch, operands[0].n_dense)[1]
    for index, part in enumerate(parts):
        coordinates = [c + offset if i == axis else c for i, c in enumerate(part.coordinates)]
        parts[index] = replace(part, coordinates=coordinates, sparse_shape=sparse_shape)
        offset += part.sparse_shape[axis]
    return join_entries(parts).to_bcoo(unique_indices=is_unique)


def bcoo_reduce_sum(mat: BCOO, *, axes: Sequence[int]) -> BCOO:
    """The sum of `mat` over `axes`, as a sparse array that may have duplicate indices."""
    if len(set(axes)) != len(axes) or not all(0 <= axis < mat.ndim for axis in axes):
        raise make_error(ValueError, f"axes={tuple(axes)} must be distinct axes of {mat}.")
    # The summed batch axes move behind the other batch axes, where they can become sparse.
    order = sorted(range(mat.n_batch), key=lambda axis: axis in axes)
    n_batch = sum(axis not in axes for axis in order)
    order += range(mat.n_batch, mat.ndim)
    mat = lower_layout(bcoo_transpose(mat, permutation=order), n_batch, mat.n_dense)
    entries, summed = Entries.from_bcoo(mat), [order.index(axis) - n_batch for axis in axes]
    sparse_axes = [axis for axis in summed if axis < mat.n_sparse]
    dense_axes = [axis - mat.n_sparse + n_batch + 1 for axis in summed if axis >= mat.n_sparse]
    return replace(
        entries,
        data=jnp.sum(mat.data, tuple(dense_axes), dtype=mat.dtype),
        coordinates=remove_items(entries.coordinates, sparse_axes),
        sparse_shape=remove_items(entries.sparse_shape, sparse_axes),
    ).to_bcoo()
