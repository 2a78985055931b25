"""Sorting the entries of a BCOO array, and summing those with equal indices."""

import math
from dataclasses import replace

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.entries import (
    Entries,
    make_grid_coordinates,
    resolve_nse,
    sum_by_rank,
)
from pullback.primitives.elementwise import where


def compute_sort_order(entries: Entries) -> Array:
    """Return the stable permutation that sorts `entries` lexicographically, with padding last."""
    if not entries.coordinates:
        return jnp.argsort(~entries.is_stored, -1)
    first, *others = entries.coordinates
    return jnp.lexsort([*others[::-1], where(entries.is_stored, first, entries.sparse_shape[0])])


def mark_first_occurrences(sorted_entries: Entries) -> Array:
    """Return whether each entry is stored, and has other coordinates than its predecessor."""
    is_first = make_grid_coordinates(sorted_entries.shape)[-1] == 0
    for coordinate in sorted_entries.coordinates:
        is_first |= coordinate != jnp.roll(coordinate, 1, -1)
    return is_first & sorted_entries.is_stored


def merge_duplicates(entries: Entries, nse: int | None) -> Entries:
    """Return `nse` sorted entries with unique coordinates. By default, as many as are required."""
    entries = entries.take(compute_sort_order(entries))
    is_first = mark_first_occurrences(entries)
    nse = resolve_nse(nse, is_first)
    ranks = where(entries.is_stored, jnp.cumsum(is_first, -1, dtype=dtypes.int32) - 1, nse)
    unique_entries = entries.restrict(is_first).compact(nse)
    return replace(unique_entries, data=sum_by_rank(entries.data, ranks, nse))


def bcoo_sort_indices(mat: BCOO) -> BCOO:
    """`mat` with its entries in lexicographic order of their indices."""
    entries = Entries.from_bcoo(mat)
    return entries.take(compute_sort_order(entries)).to_bcoo(True, mat.unique_indices)


def bcoo_sum_duplicates(mat: BCOO, nse: int | None = None) -> BCOO:
    """`mat` with sorted, unique indices, padded or truncated to `nse`, which `jit` requires."""
    return merge_duplicates(Entries.from_bcoo(mat), nse).to_bcoo(True, True)


def sum_duplicates(mat: BCOO, nse: int | None = None, remove_zeros: bool = True) -> BCOO:
    """The array with sorted, unique indices, padded or truncated to `nse`, which `jit` requires.

    `remove_zeros` drops the entries that sum to 0, and with them their derivatives.
    """
    if not remove_zeros:
        return bcoo_sum_duplicates(mat, nse)
    entries = merge_duplicates(Entries.from_bcoo(mat), mat.nse)
    is_nonzero = jnp.any(entries.data, tuple(range(mat.n_batch + 1, mat.data.ndim)))
    return entries.restrict(is_nonzero).compact(nse).to_bcoo(True, True)


def ensure_unique(mat: BCOO) -> BCOO:
    """Return `mat` with unique indices and an unchanged `nse`."""
    return mat if mat.unique_indices else bcoo_sum_duplicates(mat, mat.nse)


def limit_nse(mat: BCOO) -> BCOO:
    """Return `mat` with no more entries than its sparse axes have elements."""
    size = math.prod(mat._sparse_shape)
    return bcoo_sum_duplicates(mat, size) if mat.nse > size else mat


def zero_repeated_entries(entries: Entries) -> Array:
    """Return `entries.data`, with 0 wherever an earlier entry has the same coordinates."""
    order = compute_sort_order(entries)
    sorted_entries = entries.take(order)
    first_entries = sorted_entries.restrict(mark_first_occurrences(sorted_entries))
    return sum_by_rank(first_entries.mask_data(), order, entries.shape[-1])
