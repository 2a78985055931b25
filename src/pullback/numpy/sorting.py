"""Sorting and binary search. Every sort is stable, and puts NaN last."""

from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_axis, as_integer
from pullback.eager.trace_cache import cache_trace
from pullback.lax.sorting import select_top_k
from pullback.numpy.creation import resolve_dtype_or_default
from pullback.numpy.shapes import require_min_ndim, resolve_axis_or_ravel
from pullback.numpy.validation import require_choice, require_vectors
from pullback.primitives import sorting
from pullback.primitives.elementwise import convert, select
from pullback.primitives.promotion import promote
from pullback.primitives.slices import concatenate, reverse, take_range

__all__ = [
    "argpartition", "argsort", "digitize", "lexsort", "partition", "searchsorted", "sort",
    "sort_complex", "top_k",
]  # fmt: skip


def _prepare_sort(
    function_name: str, a: ArrayLike, axis: int | None, kind: Any, order: Any
) -> tuple[Array, int]:
    if kind is not None or order is not None:
        fix = "Leave them out: every sort is stable. For the largest first, pass descending=True."
        raise make_error(TypeError, f"{function_name} takes neither `kind` nor `order`.", fix=fix)
    return resolve_axis_or_ravel(function_name, a, axis)


@cache_trace
def sort(
    a: ArrayLike, axis: int | None = -1, *, kind: None = None, order: None = None,
    stable: bool = True, descending: bool = False,
) -> Array:  # fmt: skip
    """A copy of `a` sorted along `axis`."""
    x, axis = _prepare_sort("sort", a, axis, kind, order)
    return reverse(sorting.sort(x, axis), [axis] if descending else [])


@cache_trace
def argsort(
    a: ArrayLike, axis: int | None = -1, *, kind: None = None, order: None = None,
    stable: bool = True, descending: bool = False, dtype: DTypeLike = None,
) -> Array:  # fmt: skip
    """The indices that sort `a` along `axis`. Ties keep their order, even if `descending`."""
    x, axis = _prepare_sort("argsort", a, axis, kind, order)
    if (dtype := resolve_dtype_or_default(dtype, int)) == dtypes.bool_:
        raise make_error(TypeError, "argsort cannot give positions as booleans.")
    return convert(sorting.argsort([x], axis, descending=descending), dtype)


def sort_complex(a: ArrayLike) -> Array:
    """`a` as complex numbers, sorted by their real parts and then their imaginary parts."""
    x = sort(as_array(a, "sort_complex"))
    return convert(x, dtypes.to_complex(x.dtype))


def lexsort(keys: Array | Sequence[ArrayLike], axis: int = -1, *, batch_size: int = 16) -> Array:
    """The indices that sort by the last of `keys`, with ties broken by those before it."""
    if batch_size < 1:
        raise make_error(ValueError, f"lexsort needs batch_size >= 1, but got {batch_size}.")
    keys = keys if isinstance(keys, Sequence) else as_array(keys, "lexsort")
    arrays = [as_array(key, "lexsort") for key in keys]
    if len({key.shape for key in arrays}) != 1:
        details = [describe_operand(key, f"key {i + 1}") for i, key in enumerate(arrays)]
        message = "lexsort needs one or more keys, all of one shape."
        raise make_error(ValueError if arrays else TypeError, message, *details)
    if not arrays[0].ndim:
        return lexsort([key[None] for key in arrays])[0]
    order = sorting.argsort(arrays[::-1], as_axis(axis, arrays[0].ndim))
    return convert(order, dtypes.get_default_dtype(int))


def top_k(
    a: ArrayLike, k: int, /, *, axis: int = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Array, Array]:
    """The `k` "largest" or "smallest" elements, always sorted, and their indices."""
    require_choice("top_k", "mode", mode, ("largest", "smallest"))
    return select_top_k("top_k", a, k, axis, largest=mode == "largest")


def _split_after_kth(x: Array, kth: int, axis: int) -> tuple[Array, Array, int]:
    """Split `x` after its `kth` element. Return both parts and the normalized `axis`."""
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if not -size <= as_integer(kth) < size:
        message = f"kth={kth} is out of bounds for axis {axis}, of size {size}."
        raise make_error(ValueError, message, describe_operand(x, "the array"))
    end = kth % size + 1
    return take_range(x, axis, range(end)), take_range(x, axis, range(end, size)), axis


def partition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """`a` with its `kth` element at its sorted index. As in JAX, the larger ones then descend."""
    low, high, axis = _split_after_kth(sort(require_min_ndim("partition", a, 1), axis), kth, axis)
    return concatenate([low, reverse(high, [axis])], axis)


def argpartition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """The indices of the `kth + 1` smallest elements, smallest first, and then the others."""
    order = argsort(require_min_ndim("argpartition", a, 1), axis, dtype=dtypes.int32)
    low, high, axis = _split_after_kth(order, kth, axis)
    return concatenate([low, sorting.sort(high, axis)], axis)


def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None, *,
    method: str = "scan",
) -> Array:  # fmt: skip
    """The insertion index of each of `v` in the sorted `a`. Every `method` is a binary search."""
    require_choice("searchsorted", "side", side, ("left", "right"))
    require_choice(
        "searchsorted", "method", method, ("scan", "scan_unrolled", "sort", "compare_all")
    )
    table, x = promote("searchsorted", a, v)
    require_vectors("searchsorted", a=table)
    if len(table) >= 2**31:
        message = f"searchsorted cannot index the {len(table)} elements of `a` in int32."
        raise make_error(OverflowError, message, fix="Search the parts of `a` separately.")
    if sorter is not None:
        require_vectors("searchsorted", sorter=(order := as_array(sorter, "searchsorted")))
        table = table[order]
    return sorting.Search(side == "right")(table, x)


def digitize(
    x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None
) -> Array:
    """The bin index of each of `x`, for monotonic edges `bins`. `right` closes that side."""
    x, edges = promote("digitize", x, bins)
    require_vectors("digitize", bins=edges)
    side, method = "left" if right else "right", method or "scan"
    if not edges.size:
        return searchsorted(edges, x, side, method=method)
    is_decreasing = edges[-1] < edges[0]
    indices = searchsorted(select(is_decreasing, edges[::-1], edges), x, side, method=method)
    return select(is_decreasing, edges.size - indices, indices)
