"""Joining arrays along an axis, and splitting them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import insert_item, remove_items, replace_item
from pullback.core.types import as_axis, as_integers
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.conventions import reject_out
from pullback.numpy.shapes import atleast_1d, atleast_2d, atleast_3d, ravel, require_min_ndim
from pullback.primitives import slices
from pullback.primitives.elementwise import convert
from pullback.primitives.promotion import describe_hidden_axis, promote
from pullback.primitives.shapes import move_axis, reshape
from pullback.transforms.vmap import vmap

__all__ = [
    "array_split", "block", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit",
    "hstack", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip

Arrays = Sequence[ArrayLike] | Array | np.ndarray[Any, Any]


def _promote_operands(function_name: str, arrays: Arrays, dtype: DTypeLike) -> list[Array]:
    """Convert `arrays` to `dtype`, or if that is None to their common dtype."""
    if not hasattr(arrays, "__len__"):
        message = f"{function_name} needs a list of arrays, but got a {type(arrays).__name__}."
        raise make_error(TypeError, message, fix=f"Write {function_name}([a, b, ...]).")
    if not len(arrays):
        raise make_error(ValueError, f"{function_name} needs at least one array.")
    if dtype is None:
        return promote(function_name, *arrays)
    return [convert(as_array(x, function_name), resolve_dtype(dtype)) for x in arrays]


def _as_stacked_array(function_name: str, arrays: Arrays, dtype: DTypeLike) -> Array | None:
    """Return `arrays` if it is one non-empty array, which is slow to unstack, or else None."""
    if not isinstance(arrays, Array | np.ndarray) or arrays.dtype.kind == "O" or not len(arrays):
        return None
    return _promote_operands(function_name, [arrays], dtype)[0]


def _map_operands(
    f: Callable[[Array], Array], function_name: str, arrays: Arrays, dtype: DTypeLike
) -> list[Array] | Array:
    """Apply `f` to each of `arrays`, with `vmap` if they are stacked in one array."""
    stacked = _as_stacked_array(function_name, arrays, dtype)
    return (
        list(map(f, _promote_operands(function_name, arrays, dtype)))
        if stacked is None
        else vmap(f)(stacked)
    )


def _require_equal_keys(
    parts: Sequence[Array],
    key: Callable[[Array], object],
    error_type: type[Exception],
    message: str,
) -> None:
    first = key(parts[0])
    for i, x in enumerate(parts):
        if key(x) != first:
            details = [
                describe_operand(parts[j], f"array {j}", describe_hidden_axis(parts[j]))
                for j in (0, i)
            ]
            raise make_error(error_type, message, *details)


def _reject_array_as_axis(function_name: str, axis: object) -> None:
    if isinstance(axis, Array) and axis.ndim:
        message = f"{function_name} got an array as its axis."
        raise make_error(TypeError, message, fix=f"Write {function_name}([a, b]).")


def _check_concat_axis(axis: int, ndim: int) -> int:
    if ndim == 0:
        message = "Zero-dimensional arrays cannot be concatenated."
        raise make_error(ValueError, message, fix="Use stack, which adds an axis.")
    return as_axis(axis, ndim)


@cache_trace
def concatenate(arrays: Arrays, axis: int | None = 0, dtype: DTypeLike = None) -> Array:
    """The arrays joined along an existing axis. With `axis=None` they are flattened."""
    _reject_array_as_axis("concatenate", axis)
    if axis is None:
        return concatenate(_map_operands(ravel, "concatenate", arrays, dtype))
    if (stacked := _as_stacked_array("concatenate", arrays, dtype)) is not None:
        count, *shape = stacked.shape
        axis = _check_concat_axis(axis, len(shape))
        return reshape(move_axis(stacked, 0, axis), replace_item(shape, axis, count * shape[axis]))
    parts = _promote_operands("concatenate", arrays, dtype)
    axis = _check_concat_axis(axis, parts[0].ndim)
    message = f"Cannot concatenate along axis {axis} arrays whose other axes differ."
    _require_equal_keys(
        parts, lambda x: (x.ndim, remove_items(x.shape, [axis])), TypeError, message
    )
    return slices.concatenate(parts, axis)


def concat(arrays: Arrays, /, *, axis: int | None = 0) -> Array:
    """The array API's name for `concatenate`."""
    return concatenate(arrays, axis)


@cache_trace
def stack(arrays: Arrays, axis: int = 0, out: None = None, dtype: DTypeLike = None) -> Array:
    """Arrays of one shape, joined along a new axis."""
    _reject_array_as_axis("stack", axis)
    reject_out("stack", out)
    if (stacked := _as_stacked_array("stack", arrays, dtype)) is not None:
        return move_axis(stacked, 0, as_axis(axis, stacked.ndim))
    parts = _promote_operands("stack", arrays, dtype)
    _require_equal_keys(
        parts, lambda x: x.shape, ValueError, "All arrays to stack must have the same shape."
    )
    axis = as_axis(axis, parts[0].ndim + 1)
    shape = insert_item(parts[0].shape, axis, 1)
    return slices.concatenate([reshape(x, shape) for x in parts], axis)


def hstack(tup: Arrays, dtype: DTypeLike = None) -> Array:
    """The arrays joined along axis 1, or along axis 0 if they have no other."""
    parts = _map_operands(atleast_1d, "hstack", tup, dtype)
    return concatenate(parts, int(parts[0].ndim > 1))


def vstack(tup: Arrays, dtype: DTypeLike = None) -> Array:
    """The arrays joined along axis 0. A vector counts as a row."""
    return concatenate(_map_operands(atleast_2d, "vstack", tup, dtype), 0)


def dstack(tup: Arrays, dtype: DTypeLike = None) -> Array:
    """The arrays joined along axis 2, which is added to those that lack it."""
    return concatenate(_map_operands(atleast_3d, "dstack", tup, dtype), 2)


def column_stack(tup: Arrays) -> Array:
    """The arrays joined along axis 1. A vector counts as a column."""
    as_columns = lambda x: x if x.ndim > 1 else reshape(x, (x.size, 1))
    return concatenate(_map_operands(as_columns, "column_stack", tup, None), 1)


def block(arrays: Any) -> Array:
    """An array assembled from nested lists of blocks. The innermost lists join the last axis."""
    return _assemble_blocks(arrays)[0]


def _assemble_blocks(nested: Any) -> tuple[Array, int]:
    """Return the assembled array and the nesting depth of `nested`."""
    if isinstance(nested, tuple):
        raise make_error(ValueError, "block takes nested lists, not tuples.")
    if not isinstance(nested, list):
        return as_array(nested, "block"), 0
    if not nested:
        raise make_error(ValueError, "block cannot take an empty list.")
    parts, depths = zip(*map(_assemble_blocks, nested))
    if len(set(depths)) > 1:
        raise make_error(ValueError, "block needs all of its arrays at the same depth of lists.")
    depth = depths[0] + 1
    ndim = max(depth, *[x.ndim for x in parts])
    return concatenate([reshape(x, (1,) * (ndim - x.ndim) + x.shape) for x in parts], -depth), depth


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, without that axis."""
    x = require_min_ndim("unstack", x, 1)
    axis = as_axis(axis, x.ndim)
    shape = remove_items(x.shape, [axis])
    return tuple(
        reshape(slices.take_range(x, axis, range(i, i + 1)), shape) for i in range(x.shape[axis])
    )


def _split_at(x: Array, axis: int, split_indices: Sequence[int]) -> list[Array]:
    indices = range(x.shape[axis])
    return [
        slices.take_range(x, axis, indices[a:b])
        for a, b in pairwise([0, *split_indices, len(indices)])
    ]


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """`ary` split at the given indices, or into that many sections of nearly equal size."""
    x = as_array(ary, "split")
    axis = as_axis(axis, x.ndim)
    if _is_index_sequence(indices_or_sections):
        return _split_at(x, axis, as_integers(indices_or_sections))
    count = int(indices_or_sections)
    if count <= 0:
        raise make_error(ValueError, f"Cannot split an array into {count} parts.")
    size, remainder = divmod(x.shape[axis], count)
    return _split_at(x, axis, [i * size + min(i, remainder) for i in range(1, count)])


def _is_index_sequence(indices_or_sections: Any) -> bool:
    return isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", 0) > 0


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """`ary` split at the given indices, or into that many sections of equal size."""
    parts = array_split(ary, indices_or_sections, axis)
    if not _is_index_sequence(indices_or_sections) and parts[0].shape != parts[-1].shape:
        message = f"Splitting axis {axis} into {len(parts)} does not result in an equal division."
        raise make_error(
            ValueError, message, describe_operand(ary, "the array"), fix="array_split allows that."
        )
    return parts


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 0."""
    return split(ary, indices_or_sections, 0)


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 1, or along axis 0 if there is no other."""
    return split(ary, indices_or_sections, int(as_array(ary, "hsplit").ndim > 1))


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 2."""
    return split(ary, indices_or_sections, 2)
