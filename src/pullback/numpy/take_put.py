"""Functions that read or write at indices along an axis: take, put, choose, repeat and roll."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, from_numpy
from pullback.core.errors import ConcretizationTypeError, describe_operand, make_error
from pullback.core.tracing import Tracer
from pullback.core.tuples import insert_item, remove_items, replace_item
from pullback.core.types import as_axis, as_integers, broadcast_shapes
from pullback.eager.trace_cache import cache_eager_trace
from pullback.numpy.conventions import reject_inplace, reject_out
from pullback.numpy.creation import asarray, zeros
from pullback.numpy.indexing import (
    Selection,
    gather_along_axis,
    normalize_index,
    read_selection,
    resolve_index_mode,
)
from pullback.numpy.logic import where
from pullback.numpy.reductions import cumsum
from pullback.numpy.shapes import broadcast_arrays, broadcast_to, ravel, resolve_axis_or_ravel, tile
from pullback.numpy.updates import write_selection
from pullback.numpy.validation import require_choice
from pullback.primitives.checks import check_value
from pullback.primitives.operators import promote_bool
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import expand_dims, iota, reshape
from pullback.primitives.slices import concatenate, take_range
from pullback.primitives.start_indices import widen_index

__all__ = ["choose", "put", "put_along_axis", "repeat", "roll", "take", "take_along_axis"]


def _wrap_index(index: Array, size: int) -> Array:
    """Return `index` modulo `size`, which its dtype may be too narrow to represent."""
    return (widen_index(index, size) if index.dtype.kind in "iu" else index) % max(size, 1)


def _make_take_selection(
    x: Array, axis: int, index: Array, mode: Any, fill_value: object = None
) -> tuple[Selection, str]:
    """Return the selection for `take` or `put`, and the indexing mode for NumPy's `mode`."""
    if mode == "wrap":
        index, mode = _wrap_index(index, x.shape[axis]), "promise_in_bounds"
    mode = "raise" if mode == "raise" else resolve_index_mode(mode, "fill", fill_value)
    entry = normalize_index(x, axis, index, mode, wrap=mode != "clip")
    return Selection.from_axis(x.shape, axis, entry), mode


@cache_eager_trace
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: None = None,
    mode: str | None = None, unique_indices: bool = False, indices_are_sorted: bool = False,
    fill_value: ArrayLike | None = None, *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The elements at `indices` along `axis`. `mode` is "fill", "clip", "wrap" or "raise"."""
    reject_out("take", out)
    x, axis = resolve_axis_or_ravel("take", a, axis)
    index = promote_bool(as_array(indices, "take"))
    is_result_empty = not index.size or 0 in x.shape[:axis] + x.shape[axis + 1 :]
    if not x.shape[axis] and not is_result_empty and mode is None and fill_value is None:
        mode = "raise"
    return read_selection(x, *_make_take_selection(x, axis, index, mode, fill_value), fill_value)


def _make_along_axis_selection(
    function_name: str, x: Array, index: Array, axis: int, mode: str, wrap: bool = True
) -> Selection:
    """Return the selection with `index` along `axis`, and an iota along each other axis."""
    batch_shape = broadcast_shapes(replace_item(x.shape, axis, 1), index.shape)
    if index.ndim != x.ndim or batch_shape is None:
        message = (
            f"{function_name} needs indices that match the array in every dimension but axis "
            f"{axis}."
        )
        fix = (
            "Add an axis of size 1 to them, as in indices[..., None]."
            if index.ndim < x.ndim
            else ""
        )
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the array"),
            describe_operand(index, "the indices"),
            fix=fix,
        )
    entries = [
        normalize_index(x, axis, index, mode, wrap) if a == axis else iota(size, a, x.ndim)
        for a, size in enumerate(x.shape)
    ]
    return Selection(
        x.shape, entries, batch_shape, in_bounds_axes=remove_items(range(x.ndim), [axis])
    )


@cache_eager_trace
def take_along_axis(
    arr: ArrayLike, indices: ArrayLike, axis: int | None = -1, mode: Any = None,
    fill_value: ArrayLike | None = None, *, wrap_negative_indices: bool | None = True,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """For each vector of `arr` along `axis`, its elements at the matching vector of `indices`."""
    x, axis = resolve_axis_or_ravel("take_along_axis", arr, axis)
    if str(getattr(mode, "name", mode)).lower() == "one_hot":
        mode, fill_value = "fill", 0
    mode = resolve_index_mode(mode, "fill", fill_value)
    index, wrap = as_array(indices, "take_along_axis"), wrap_negative_indices is not False
    return read_selection(
        x,
        _make_along_axis_selection("take_along_axis", x, index, axis, mode, wrap),
        mode,
        fill_value,
    )


def put_along_axis(
    arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None, inplace: bool = True,
    *, mode: Any = None,
) -> Array:  # fmt: skip
    """`arr` with `values` where `take_along_axis` would read. It needs `inplace=False`."""
    reject_inplace("put_along_axis", inplace)
    array = as_array(arr, "put_along_axis")
    x, axis = resolve_axis_or_ravel("put_along_axis", array, axis)
    selection = _make_along_axis_selection(
        "put_along_axis",
        x,
        as_array(indices, "put_along_axis"),
        axis,
        resolve_index_mode(mode, "fill"),
    )
    return reshape(write_selection("set", x, selection, asarray(values, x.dtype)), array.shape)


def repeat_cyclically(values: Array, count: int) -> Array:
    """Repeat the elements of `values` cyclically to a vector of size `count`."""
    if count and not values.size:
        raise make_error(ValueError, f"Cannot fill {count} elements from an empty array.")
    return take_range(tile(ravel(values), -(-count // max(values.size, 1))), 0, range(count))


def put(
    a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True
) -> Array:
    """`a` with `v`, repeated as needed, at the flat indices `ind`. It needs `inplace=False`."""
    reject_inplace("put", inplace)
    x, index = as_array(a, "put"), ravel(ind)
    flat, values = ravel(x), asarray(v, x.dtype)
    if not values.size:
        return x
    selection, _ = _make_take_selection(flat, 0, index, mode)
    return reshape(
        write_selection("set", flat, selection, repeat_cyclically(values, index.size)), x.shape
    )


def choose(a: ArrayLike, choices: Any, out: None = None, mode: str = "raise") -> Array:
    """For each element, that of `choices[a]`. Unlike in JAX, mode "raise" works under `jit`."""
    reject_out("choose", out)
    choices = choices if isinstance(choices, Sized) else as_array(choices, "choose")
    index, count = promote_bool(as_array(a, "choose")), len(choices)
    require_choice("choose", "mode", mode, ("raise", "wrap", "clip"))
    if index.dtype.kind not in "iu":
        raise make_error(
            ValueError, "choose needs integers as its index.", describe_operand(index, "the index")
        )
    if index.dtype.itemsize < 4:  # `count` may exceed its range.
        index = index.astype(dtypes.int32)
    if mode == "raise":
        message = f"Invalid entry {{}} in the index of choose, which has {count} choices."
        is_invalid, fix = (
            (index < 0) | (index >= count),
            "To allow that, pass mode='clip' or 'wrap'.",
        )
        index = check_value(
            index, is_invalid, index, error_type=ValueError, message=message, fix=fix
        )
    index, result, *others = broadcast_arrays(
        _wrap_index(index, count) if mode == "wrap" else index, *promote("choose", *choices)
    )
    for choice_index, choice in enumerate(others, 1):
        result = where(index >= choice_index, choice, result)
    return result


def repeat(
    a: ArrayLike, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Each element along `axis`, `repeats` times.

    Traced `repeats` need `total_repeat_length`. The result is truncated to that length, or padded
    with the last element.
    """
    x, axis = resolve_axis_or_ravel("repeat", a, axis)
    size, counts = x.shape[axis], as_array(repeats, "repeat")
    if counts.shape not in ((), (1,), (size,)) or counts.dtype.kind not in "biu":
        message = (
            f"repeat needs one integer, or one for each of the {size} elements along the axis."
        )
        raise make_error(ValueError, message, describe_operand(counts, "repeats"))
    if total_repeat_length is not None:
        counts = broadcast_to(promote_bool(counts), (size,))
        run_starts = zeros(total_repeat_length, int).at[cumsum(counts) - counts].add(1, mode="drop")
        return gather_along_axis(x, axis, cumsum(run_starts) - 1)
    concrete_counts = counts.concretize(
        ConcretizationTypeError, "repeat, with no total_repeat_length, by"
    )
    if (concrete_counts < 0).any():
        raise make_error(
            ValueError, f"repeats cannot be negative, but got {concrete_counts.min()}."
        )
    if concrete_counts.size != 1:
        return gather_along_axis(
            x, axis, from_numpy(np.arange(size).repeat(concrete_counts), dtypes.int32)
        )
    copies = broadcast_to(
        expand_dims(x, [axis + 1]), insert_item(x.shape, axis + 1, int(concrete_counts.item()))
    )
    return reshape(copies, replace_item(x.shape, axis, size * concrete_counts.item()))


def roll(a: ArrayLike, shift: Any, axis: int | Sequence[int] | None = None) -> Array:
    """`a` shifted cyclically by `shift` elements along `axis`."""
    x = as_array(a, "roll")
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = list(shift) if np.iterable(shift) else [shift], list(as_integers(axis))
    pairs = broadcast_shapes((len(shifts),), (len(axes),))
    if pairs is None:
        raise make_error(ValueError, f"roll got {len(shifts)} shifts for {len(axes)} axes.")
    for i in range(pairs[0]):
        x = _roll_axis(x, shifts[i % len(shifts)], as_axis(axes[i % len(axes)], x.ndim))
    return x


def _roll_axis(x: Array, shift: Any, axis: int) -> Array:
    size = x.shape[axis]
    if size <= 1:
        return x
    if isinstance(shift, Tracer):
        source = iota(size) - asarray(shift, int) % size
        return gather_along_axis(x, axis, where(source < 0, source + size, source))
    split_index = -int(shift if type(shift) is int else as_array(shift, "roll")) % size
    return concatenate(
        [take_range(x, axis, r) for r in (range(split_index, size), range(split_index)) if r], axis
    )
