"""Converting the axes of a BCOO array between batch, sparse and dense storage."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from pullback.core.errors import make_error
from pullback.experimental.sparse.base import (
    SparseEfficiencyError,
    SparseEfficiencyWarning,
    split_shape,
)
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.entries import Entries, make_grid_coordinates, sum_at
from pullback.primitives.shapes import broadcast_to, expand_dims, reshape


def lower_layout(mat: BCOO, n_batch: int, n_dense: int) -> BCOO:
    """Make axes sparse until `mat` has at most `n_batch` batch and `n_dense` dense axes."""
    n_batch, n_dense = min(n_batch, mat.n_batch), min(n_dense, mat.n_dense)
    if (n_batch, n_dense) == (mat.n_batch, mat.n_dense):
        return mat
    entries, grid_shape = Entries.from_bcoo(mat), mat.data.shape[: mat.data.ndim - n_dense]
    grid, padded_shape = make_grid_coordinates(grid_shape), entries.shape
    padded_shape += (1,) * (mat.n_dense - n_dense)
    is_stored, *coordinates = (
        broadcast_to(reshape(x, padded_shape), grid_shape)
        for x in (entries.is_stored, *entries.coordinates)
    )
    entries = replace(
        entries,
        coordinates=[*grid[n_batch : mat.n_batch], *coordinates, *grid[mat.n_batch + 1 :]],
        is_stored=is_stored,
        sparse_shape=split_shape(mat.shape, n_batch, n_dense)[1],
    )
    entries = entries.reshape_entries((*grid_shape[:n_batch], math.prod(grid_shape[n_batch:])))
    return entries.to_bcoo(unique_indices=mat.unique_indices)


def unify_layouts(operands: Sequence[BCOO]) -> list[BCOO]:
    """Return `operands`, which have one rank, with equal `n_batch` and equal `n_dense`."""
    n_batch, n_dense = min(x.n_batch for x in operands), min(x.n_dense for x in operands)
    return [lower_layout(x, n_batch, n_dense) for x in operands]


def _make_last_sparse_axis_dense(entries: Entries) -> Entries:
    *coordinates, last = entries.coordinates
    shape = (*entries.shape, entries.sparse_shape[-1], *entries.dense_shape)
    data = sum_at(entries.data, [*make_grid_coordinates(entries.shape), last], shape)
    return replace(
        entries, data=data, coordinates=coordinates, sparse_shape=entries.sparse_shape[:-1]
    )


def _make_first_sparse_axis_batch(entries: Entries) -> Entries:
    axis, size = len(entries.shape) - 1, entries.sparse_shape[0]
    entries = entries.map_arrays(
        lambda x: broadcast_to(expand_dims(x, [axis]), (*x.shape[:axis], size, *x.shape[axis:]))
    )
    first, *coordinates = entries.coordinates
    entries = entries.restrict(first == make_grid_coordinates(entries.shape)[axis])
    return replace(entries, coordinates=coordinates, sparse_shape=entries.sparse_shape[1:])


def bcoo_update_layout(
    mat: BCOO, *, n_batch: int | None = None, n_dense: int | None = None,
    on_inefficient: str | None = "error",
) -> BCOO:  # fmt: skip
    """The same array with `n_batch` batch axes and `n_dense` dense axes.

    Raising either count multiplies the storage by the size of each affected axis. If one is longer
    than 1, `on_inefficient` selects the response: "error", "warn" or None.
    """
    n_batch = mat.n_batch if n_batch is None else n_batch
    n_dense = mat.n_dense if n_dense is None else n_dense
    batch_shape, _, dense_shape = split_shape(mat.shape, n_batch, n_dense)
    if on_inefficient not in ("error", "warn", None):
        message = f"on_inefficient must be 'error', 'warn' or None, but is {on_inefficient!r}."
        raise make_error(ValueError, message)
    added_batch_count, added_dense_count = n_batch - mat.n_batch, max(n_dense - mat.n_dense, 0)
    sizes = batch_shape[mat.n_batch :] + dense_shape[:added_dense_count]
    if on_inefficient and max(sizes, default=0) > 1:
        message = f"{mat} would store many zeros with n_batch={n_batch} and n_dense={n_dense}."
        if on_inefficient == "error":
            raise make_error(SparseEfficiencyError, message, fix="Pass on_inefficient=None.")
        warnings.warn(message, SparseEfficiencyWarning, stacklevel=2)
    mat = lower_layout(mat, n_batch, n_dense)
    if not sizes:
        return mat
    entries = Entries.from_bcoo(mat)
    for _ in range(added_dense_count):
        entries = _make_last_sparse_axis_dense(entries)
    for _ in range(added_batch_count):
        entries = _make_first_sparse_axis_batch(entries)
    return entries.to_bcoo()
