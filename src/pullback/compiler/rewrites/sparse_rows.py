"""A scatter or a padding in one normal form: rows that are added at indices along an axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.rewrites.driver import Definition
from pullback.compiler.rewrites.simplify import is_literal
from pullback.compiler.rewrites.slice_pushdown import find_iota_axis
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.tuples import invert_permutation, remove_items, replace_item, take_items
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import broadcast_to, full, iota, reshape, transpose
from pullback.primitives.slices import Pad, concatenate

DROPPED_INDEX = -1


class SparseRows(NamedTuple):
    """Slice `t` of `rows` along `axis` belongs at `indices[..., t, ...]`, which broadcasts to it.

    Along the other axes, which `vmap` adds, each position may have its own indices.
    """

    rows: Array
    indices: Array
    """They are int32, and in bounds or `DROPPED_INDEX`."""
    axis: int


class Update(NamedTuple):
    """A `Scatter` or a `Pad` that writes a few indices of the adjacent `indexed_axes`."""

    definition: Definition
    shape: Shape
    indexed_axes: tuple[int, ...]
    row_count: int
    batch_axes: dict[int, int]
    """For each axis along which a scatter's starts are 0, 1, 2..., the axis of those starts."""


def match_update(definition: Definition, shape: Shape) -> Update | None:
    """Return the `Update` of `definition`, whose result has `shape`, or None if it has none."""
    match definition:
        case Definition(Pad(), [rows]):
            axes = tuple(axis for axis, size in enumerate(shape) if rows.shape[axis] < size)
            return (
                Update(definition, shape, axes, rows.shape[axes[0]], {}) if len(axes) == 1 else None
            )
        case Definition(Scatter("add", scattered_axes), [_, windows, *starts]):
            index_ndim = windows.ndim - len(shape)
        case _:
            return None
    window, batch_axes = windows.shape[index_ndim:], dict[int, int]()
    for axis, start in zip(scattered_axes, starts):
        if (index_axis := find_iota_axis(start)) is not None and window[axis] == 1:
            index_axis += index_ndim
            is_complete = start.size == shape[axis] == windows.shape[index_axis]
            if is_complete and index_axis not in batch_axes.values():
                batch_axes[axis] = index_axis
    axes = tuple(a for a, size in enumerate(shape) if window[a] < size and a not in batch_axes)
    if not axes or axes[-1] - axes[0] >= len(axes) or not set(axes) <= set(scattered_axes):
        return None
    if any(window[axis] > 1 for axis in axes[1:]):
        return None
    window_count = math.prod(remove_items(windows.shape[:index_ndim], batch_axes.values()))
    return Update(definition, shape, axes, window_count * window[axes[0]], batch_axes)


def merge_indexed_axes(shape: Shape, axes: Sequence[int], size: int) -> Shape:
    """Return `shape` with `size` at the first of `axes`, and 1 at the others."""
    return tuple(size if a == axes[0] else 1 if a in axes else n for a, n in enumerate(shape))


def convert_to_rows(updates: Sequence[Update], dtype: DType) -> SparseRows:
    """Return the rows of `updates` in order. Several indexed axes are flattened into the first."""
    parts, axis = list(map(_convert_update, updates)), updates[0].indexed_axes[0]
    index_shape = broadcast_shapes(*[replace_item(x.indices.shape, axis, 1) for x in parts])
    assert index_shape is not None
    indices = [
        broadcast_to(x.indices, replace_item(index_shape, axis, x.rows.shape[axis])) for x in parts
    ]
    rows = [convert(x.rows, dtype) for x in parts]
    return SparseRows(concatenate(rows, axis), concatenate(indices, axis), axis)


def _convert_update(update: Update) -> SparseRows:
    (op, operands), shape, axis = update.definition, update.shape, update.indexed_axes[0]
    if isinstance(op, Pad):
        steps = iota(update.row_count, axis, len(shape))
        return SparseRows(operands[0], steps * op.ranges[axis].step + op.ranges[axis].start, axis)
    assert isinstance(op, Scatter)
    _, windows, *starts = operands
    index_ndim = windows.ndim - len(shape)
    window = windows.shape[index_ndim:]
    strides = {
        a: math.prod(shape[a + 1 : update.indexed_axes[-1] + 1]) for a in update.indexed_axes
    }
    indices = iota(window[axis], index_ndim + axis, windows.ndim) * strides[axis]
    is_valid = full(ArrayType((), dtypes.bool_), True)
    for scattered_axis, start in zip(op.axes, starts):
        if scattered_axis not in update.batch_axes and not is_literal(start, 0):
            start = reshape(convert(start, dtypes.int64), start.shape + (1,) * len(shape))
            is_valid &= (start >= 0) & (start <= shape[scattered_axis] - window[scattered_axis])
            indices += convert(start, dtypes.int32) * strides.get(scattered_axis, 0)
    indices = where(is_valid, indices, DROPPED_INDEX)
    # These axes of `windows` merge into each axis of the rows.
    groups = [[index_ndim + a] for a in range(len(shape))]
    groups[axis][:0] = remove_items(range(index_ndim), update.batch_axes.values())
    for batch_axis, index_axis in update.batch_axes.items():
        groups[batch_axis].append(index_axis)
    index_shape = [
        windows.shape[a] if a in groups[axis] else n for a, n in enumerate(indices.shape)
    ]

    def merge_groups(x: Array) -> Array:
        transposed = transpose(x, [a for group in groups for a in group])
        return reshape(transposed, [math.prod(take_items(x.shape, group)) for group in groups])

    return SparseRows(merge_groups(windows), merge_groups(broadcast_to(indices, index_shape)), axis)


def _make_starts(shape: Shape, indices: Array, axis: int) -> tuple[list[int], dict[int, Array]]:
    """Return the axes along which `indices` vary, and the starts of those axes of `shape`."""
    varying = [*(a for a, size in enumerate(indices.shape) if size > 1 and a != axis), axis]
    starts = {
        a: iota(shape[a], n, len(varying)) for n, a in enumerate(varying[:-1]) if shape[a] > 1
    }
    order = [*varying, *remove_items(range(indices.ndim), varying)]
    starts[axis] = reshape(transpose(indices, order), take_items(indices.shape, varying))
    return varying, dict(sorted(starts.items()))


def scatter_rows(combiner: str, x: Array, sparse: SparseRows) -> Array:
    """Combine `sparse` into `x`. An axis of size 1 of `x` gets the rows of all of its positions."""
    varying, starts = _make_starts(x.shape, sparse.indices, sparse.axis)
    window = [1 if a in varying else size for a, size in enumerate(x.shape)]
    rows = transpose(sparse.rows, [*varying, *remove_items(range(x.ndim), varying)])
    # The reshapes cancel those around them, which would otherwise copy `x`.
    axes = [a for a, size in enumerate(x.shape) if size > 1 or a in starts]
    windows = reshape(rows, [*rows.shape[: len(varying)], *take_items(window, axes)])
    scatter = Scatter(combiner, tuple(map(axes.index, starts)))
    return reshape(
        scatter(reshape(x, take_items(x.shape, axes)), windows, *starts.values()), x.shape
    )


def gather_rows(x: Array, indices: Array, axis: int) -> Array:
    """Return the slices of `x` at `indices` along `axis`. That at `DROPPED_INDEX` is arbitrary."""
    varying, starts = _make_starts(x.shape, indices, axis)
    window = tuple(1 if a in varying else size for a, size in enumerate(x.shape))
    windows = Gather(tuple(starts), window)(x, *starts.values())
    rows = reshape(windows, (*take_items(indices.shape, varying), *remove_items(window, varying)))
    return transpose(rows, invert_permutation([*varying, *remove_items(range(x.ndim), varying)]))


def tabulate_first_rows(indices: Array, axis: int, size: int) -> Array:
    """Return the first row that has each of `size` indices, or the row count if none has it."""
    row_count = indices.shape[axis]
    table = full(indices.aval.with_shape(replace_item(indices.shape, axis, size)), row_count)
    row_indices = broadcast_to(iota(row_count, axis, indices.ndim), indices.shape)
    return scatter_rows("min", table, SparseRows(row_indices, indices, axis))


def find_first_rows(indices: Array, axis: int, size: int) -> Array:
    """Return for each row the first one with the same index, in [0, size), or `DROPPED_INDEX`."""
    row_count = indices.shape[axis]
    if row_count**2 > size:
        first_rows = gather_rows(tabulate_first_rows(indices, axis, size), indices, axis)
    else:
        order = [*range(axis), indices.ndim, *range(axis + 1, indices.ndim), axis]
        column = reshape(indices, (*indices.shape, 1))
        candidates = where(column == transpose(column, order), iota(row_count), row_count)
        first_rows = reduce("min", candidates, [indices.ndim])
    return where(indices == DROPPED_INDEX, DROPPED_INDEX, first_rows)
