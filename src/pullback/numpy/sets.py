"""Set operations, which sort the elements and keep the first of each run of equal ones.

As in `filtering`, traced arrays need `size`. By default the padding repeats the smallest result.
"""

import math
from typing import Any, NamedTuple

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.types import ArrayType, as_axis
from pullback.numpy.filtering import find_true_indices, gather_padded, rank_true_elements
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.shapes import ravel
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.promotion import promote
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import full, iota, move_axis, reshape, zeros
from pullback.primitives.slices import concatenate
from pullback.primitives.sorting import Search, argsort, sort

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip

_MAX_LINEAR_SEARCH_ELEMENTS = 32
"""Up to this many test elements, comparing with each is faster than binary search."""


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _argsort_slices(x: Array) -> Array:
    """Return the indices that sort the slices of `x` along axis 0 lexicographically."""
    columns = list(reshape(x, (len(x), math.prod(x.shape[1:]))).T)
    return convert(argsort(columns, 0) if columns else iota(len(x)), dtypes.get_default_dtype(int))


def _mark_run_starts(ordered: Array, equal_nan: bool = True) -> Array:
    """Return the mask of the slices of `ordered` that differ from their predecessor."""
    a, b = ordered[1:], ordered[:-1]
    differs = (a != b) & ((a == a) | (b == b)) if equal_nan else a != b
    first = full(ArrayType((min(len(ordered), 1),), dtypes.bool_), True)
    return concatenate([first, reduce("or", differs, range(1, ordered.ndim))], 0)


def unique(
    ar: ArrayLike, return_index: bool = False, return_inverse: bool = False,
    return_counts: bool = False, axis: int | None = None, *, equal_nan: bool = True,
    size: int | None = None, fill_value: ArrayLike | None = None, sorted: bool = True,
) -> Any:  # fmt: skip
    """The distinct elements of `ar`, or its distinct slices along `axis`, in sorted order.

    On request, also where each first occurs, which of them each element is, and their counts.
    """
    array = as_array(ar, "unique")
    unique_axis = 0 if axis is None else as_axis(axis, array.ndim)
    x = ravel(array) if axis is None else move_axis(array, unique_axis, 0)
    if x.ndim == 1 and not (return_index or return_inverse):
        ordered = sort(x, 0)
    else:
        order = _argsort_slices(x)
        ordered = gather_along_axis(x, 0, order)
    starts = _mark_run_starts(ordered, equal_nan)
    indices = find_true_indices("unique", starts, size)
    results = [move_axis(gather_padded(ordered, indices, fill_value), 0, unique_axis)]
    if return_index:
        results.append(gather_padded(order, indices, None))
    if return_inverse:
        inverse = Scatter("set", (0,))(
            zeros(order.aval), rank_true_elements(starts)[:, None], order
        )
        results.append(reshape(inverse, array.shape) if axis is None else inverse)
    if return_counts:
        bounds = find_true_indices("unique", starts, indices.size + 1)
        results.append(bounds[1:] - bounds[:-1])
    return tuple(results) if len(results) > 1 else results[0]


def unique_values(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """`unique` as the array API has it, with each NaN distinct."""
    values: Array = unique(x, equal_nan=False, size=size, fill_value=fill_value)
    return values


def unique_counts(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    results = unique(x, return_counts=True, equal_nan=False, size=size, fill_value=fill_value)
    return UniqueCounts(*results)


def unique_inverse(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueInverse:
    """`unique_values`, and which of them each element of `x` is."""
    results = unique(x, return_inverse=True, equal_nan=False, size=size, fill_value=fill_value)
    return UniqueInverse(*results)


def unique_all(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueAll:
    """`unique_values`, with their first indices, the inverse indices and the counts."""
    return UniqueAll(
        *unique(x, True, True, True, equal_nan=False, size=size, fill_value=fill_value)
    )


def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False,
    invert: bool = False, *, method: str = "auto",
) -> Array:  # fmt: skip
    """Whether each of `element` is in `test_elements`, whose size selects the algorithm."""
    require_choice("isin", "method", method, ("auto", "compare_all", "binary_search", "sort"))
    x, members = promote("isin", element, test_elements)
    if members.size <= _MAX_LINEAR_SEARCH_ELEMENTS:
        is_member = reduce(
            "or", x[..., None] == reshape(members, (1,) * x.ndim + (members.size,)), [x.ndim]
        )
    else:
        table = sort(ravel(members), 0)
        is_member = gather_along_axis(table, 0, Search(right=False)(table, x)) == x
    return ~is_member if invert else is_member


def _promote_and_ravel(function_name: str, ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [ravel(x) for x in promote(function_name, ar1, ar2)]


def union1d(
    ar1: ArrayLike, ar2: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """The distinct elements that are in either array, sorted."""
    ordered = sort(concatenate(_promote_and_ravel("union1d", ar1, ar2), 0), 0)
    return gather_padded(
        ordered, find_true_indices("union1d", _mark_run_starts(ordered), size), fill_value
    )


def setxor1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, *, size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """The distinct elements that are in just one of the arrays, sorted."""
    a, b = (sort(x, 0) for x in _promote_and_ravel("setxor1d", ar1, ar2))
    combined = concatenate([a, b], 0)
    keep_mask, order = (
        concatenate([_mark_run_starts(a) & ~isin(a, b), _mark_run_starts(b) & ~isin(b, a)], 0),
        _argsort_slices(combined),
    )
    indices = find_true_indices("setxor1d", gather_along_axis(keep_mask, 0, order), size)
    return gather_padded(gather_along_axis(combined, 0, order), indices, fill_value)


def setdiff1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, *, size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """The distinct elements of `ar1` that `ar2` lacks, sorted unless `assume_unique`.

    The padding is zero by default.
    """
    a = ravel(as_array(ar1, "setdiff1d"))
    a = a if assume_unique else sort(a, 0)
    keep_mask = _mark_run_starts(a) & ~isin(a, ar2)
    return gather_padded(
        a, find_true_indices("setdiff1d", keep_mask, size), 0 if fill_value is None else fill_value
    )


def intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False, *,
    size: int | None = None, fill_value: ArrayLike | None = None,
) -> Any:  # fmt: skip
    """The sorted distinct elements that are in both arrays, and optionally their first indices."""
    a, b = _promote_and_ravel("intersect1d", ar1, ar2)
    ordered = sort(a, 0)
    indices = find_true_indices("intersect1d", _mark_run_starts(ordered) & isin(ordered, b), size)
    values = gather_padded(ordered, indices, fill_value)
    if not return_indices:
        return values

    def find_first_indices(x: Array) -> Array:
        order = _argsort_slices(x)
        first_indices = gather_along_axis(
            order, 0, Search(right=False)(gather_along_axis(x, 0, order), values)
        )
        return where(indices < a.size, first_indices, x.size)

    return values, find_first_indices(a), find_first_indices(b)
