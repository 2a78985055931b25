"""Rearranging one array: its shape, the order of its axes, and the order along them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import types
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.deletion import copy_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tracing import Tracer
from pullback.core.tuples import invert_permutation, merge, remove_items, replace_item, take_items
from pullback.core.types import (
    Shape,
    as_axes,
    as_axis,
    as_integer,
    as_integers,
    as_pair,
    as_shape,
    format_shape,
)
from pullback.core.user_warnings import warn_deprecated
from pullback.eager.trace_cache import cache_trace
from pullback.lax.shapes import broadcast_shapes
from pullback.numpy.conventions import set_public_name
from pullback.primitives import shapes, slices
from pullback.primitives.promotion import describe_hidden_axis

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "expand_dims", "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis",
    "ndim", "permute_dims", "ravel", "reshape", "rollaxis", "rot90", "shape", "size", "squeeze",
    "swapaxes", "tile", "transpose",
]  # fmt: skip


def shape(a: Any) -> Shape:
    """The size of each axis of `a`."""
    if isinstance(a, (list, tuple)):
        warn_deprecated(f"shape, ndim and size of a {type(a).__name__}", "Use NumPy's function.")
    return tuple(a.shape) if hasattr(a, "shape") else np.shape(a)


def ndim(a: Any) -> int:
    """The number of axes of `a`."""
    return len(shape(a))


def size(a: Any, axis: int | Sequence[int] | None = None) -> int:
    """The number of elements of `a`, in all or along `axis`."""
    return math.prod(take_items(shape(a), as_axes(axis, ndim(a))))


def require_min_ndim(function_name: str, a: ArrayLike, min_ndim: int) -> Array:
    """Convert `a` to an array, and raise if it has fewer than `min_ndim` axes."""
    x = as_array(a, function_name)
    if x.ndim < min_ndim:
        message = f"{function_name} needs an array of {min_ndim} or more dimensions."
        raise make_error(
            ValueError, message, describe_operand(x, "the array", describe_hidden_axis(x))
        )
    return x


@cache_trace
def reshape(
    a: ArrayLike,
    shape: Any,
    order: str = "C",
    *,
    copy: bool | None = None,
    out_sharding: Any = None,
) -> Array:
    """The elements of `a` in another shape. One size may be -1, and is then inferred."""
    x, requested = as_array(a, "reshape"), as_integers(shape)
    sizes = requested
    if -1 in requested and (known_size := -math.prod(requested)) > 0:
        sizes = replace_item(requested, requested.index(-1), x.size // known_size)
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        message = f"Cannot reshape an array of {x.size} elements to {format_shape(requested)}."
        fix = shapes.suggest_shape(x.shape, requested)
        raise make_error(
            TypeError, message, describe_operand(x, "the array", describe_hidden_axis(x)), fix=fix
        )
    x = copy_array(x) if copy else x
    if order == "C":
        result = shapes.reshape(x, sizes)
        if (known := getattr(x, "known_sum", None)) and known.is_trace:
            assert isinstance(result, Tracer)
            result.known_sum = known
        return result
    if order == "F":
        return transpose(shapes.reshape(transpose(x), sizes[::-1]))
    error_type = NotImplementedError if order in ("A", "K") else ValueError
    raise make_error(error_type, f"order must be 'C' or 'F', but is {order!r}.")


@cache_trace
def ravel(a: ArrayLike, order: str = "C", *, out_sharding: Any = None) -> Array:
    """The elements of `a` along one axis."""
    x = as_array(a, "ravel")
    return reshape(x, (x.size,), order)


def resolve_axis_or_ravel(function_name: str, a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """Return `a` as an array and the normalized `axis`. As in NumPy, None flattens `a`."""
    x = as_array(a, function_name)
    x = ravel(x) if axis is None or x.ndim == 0 else x
    return x, as_axis(0 if axis is None else axis, x.ndim)


def resize_axis(x: Array, axis: int, size: int) -> Array:
    """Truncate or zero-pad `x` to `size` along `axis`."""
    if size <= x.shape[axis]:
        return slices.take_range(x, axis, range(size))
    return slices.pad_to_ranges(x, map(range, x.shape), replace_item(x.shape, axis, size))


@cache_trace
def squeeze(a: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """`a` without the given axes of size 1, or without all of them."""
    x = as_array(a, "squeeze")
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else as_axes(axis, x.ndim)
    if not set(axes).issubset(ones):
        message = f"Cannot squeeze out axis {axis}, whose size is not 1."
        raise make_error(
            ValueError, message, describe_operand(x, "the array", describe_hidden_axis(x))
        )
    return shapes.reshape(x, remove_items(x.shape, axes))


@cache_trace
def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Array:
    """`a` with new axes of size 1, at these positions of the result."""
    x, axes = as_array(a, "expand_dims"), as_integers(axis)
    return shapes.expand_dims(x, as_axes(axes, x.ndim + len(axes)))


def _define_atleast(ndim: int, expand_shape: Callable[[Shape], Shape]) -> Callable[..., Any]:
    name = f"atleast_{ndim}d"

    def expand_arrays(*arys: ArrayLike) -> Array | list[Array]:
        arrays = [as_array(a, name) for a in arys]
        arrays = [x if x.ndim >= ndim else shapes.reshape(x, expand_shape(x.shape)) for x in arrays]
        return arrays[0] if len(arrays) == 1 else arrays

    return set_public_name(
        name, expand_arrays, f"Each array, with axes of size 1 added until it has {ndim}."
    )


atleast_1d = _define_atleast(1, lambda shape: (1,))
atleast_2d = _define_atleast(2, lambda shape: (1, 1, *shape)[-2:])
atleast_3d = _define_atleast(3, lambda shape: (1, 1, *shape, 1)[-3:])


@cache_trace
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """`a` with its axes in the order `axes`, or reversed."""
    x = as_array(a, "transpose")
    if axes is None:
        return shapes.transpose(x, reversed(range(x.ndim)))
    order = [as_axis(axis, x.ndim) for axis in as_integers(axes)]
    if sorted(order) != list(range(x.ndim)):
        message = f"transpose needs a permutation of all the axes, but got {axes}."
        fix = "To exchange two axes, use swapaxes."
        raise make_error(
            TypeError, message, describe_operand(x, "the array", describe_hidden_axis(x)), fix=fix
        )
    return shapes.transpose(x, order)


permute_dims = transpose


@cache_trace
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """`a` with two axes exchanged."""
    x = as_array(a, "swapaxes")
    i, j = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return shapes.transpose(x, replace_item(replace_item(range(x.ndim), i, j), j, i))


@cache_trace
def matrix_transpose(x: ArrayLike, /) -> Array:
    """`x` with its last two axes exchanged."""
    return swapaxes(require_min_ndim("matrix_transpose", x, 2), -1, -2)


@cache_trace
def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """`a` with some axes moved. The others keep their order."""
    x = as_array(a, "moveaxis")
    old, new = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(old) != len(new):
        raise make_error(
            ValueError, f"moveaxis cannot move {len(old)} axes to {len(new)} destinations."
        )
    moved = [axis in new for axis in range(x.ndim)]
    return shapes.transpose(
        x, merge(moved, remove_items(range(x.ndim), old), take_items(old, invert_permutation(new)))
    )


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """`a` with `axis` moved to just before the axis `start`."""
    x = as_array(a, "rollaxis")
    axis, start = as_axis(axis, x.ndim), start if start == x.ndim else as_axis(start, x.ndim)
    return shapes.move_axis(x, axis, start - (axis < start))


@cache_trace
def broadcast_to(array: ArrayLike, shape: Any, *, out_sharding: Any = None) -> Array:
    """`array` repeated along new leading axes, and along axes of size 1, to fill `shape`."""
    x, shape = as_array(array, "broadcast_to"), as_shape(shape)
    if x.ndim and types.broadcast_shapes(x.shape, shape) != shape:
        message = f"Incompatible shapes for broadcasting: {x.aval} to {format_shape(shape)}."
        fix = "From the last axis back, sizes must be equal or 1. x[..., None] adds an axis of 1."
        raise make_error(
            ValueError, message, describe_operand(x, "the array", describe_hidden_axis(x)), fix=fix
        )
    return shapes.broadcast_to(x, shape)


def broadcast_arrays(*args: ArrayLike) -> list[Array]:
    """The arrays, all broadcast to one shape."""
    arrays = [as_array(x, "broadcast_arrays") for x in args]
    common = broadcast_shapes(*[x.shape for x in arrays])
    return [shapes.broadcast_to(x, common) for x in arrays]


@cache_trace
def tile(A: ArrayLike, reps: Any) -> Array:
    """`A` repeated as a whole, `reps` times along each axis."""
    x, reps = as_array(A, "tile"), as_shape(reps)
    sizes, reps = (1,) * (len(reps) - x.ndim) + x.shape, (1,) * (x.ndim - len(reps)) + reps
    x = shapes.reshape(x, (n for size in sizes for n in (1, size)))
    x = shapes.broadcast_to(x, (n for pair in zip(reps, sizes) for n in pair))
    return shapes.reshape(x, map(operator.mul, reps, sizes))


@cache_trace
def flip(m: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """`m` reversed along the given axes, or along all."""
    x = as_array(m, "flip")
    return slices.reverse(x, as_axes(axis, x.ndim))


def fliplr(m: ArrayLike) -> Array:
    """`m` reversed along axis 1."""
    return flip(require_min_ndim("fliplr", m, 2), 1)


def flipud(m: ArrayLike) -> Array:
    """`m` reversed along axis 0."""
    return flip(require_min_ndim("flipud", m, 1), 0)


def rot90(m: ArrayLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """`m` turned by `k` right angles, from the first of `axes` towards the second."""
    x = require_min_ndim("rot90", m, 2)
    i, j = as_axes(as_pair(axes, "(from, towards)"), x.ndim)
    x = flip(x, [(), (j,), (i, j), (i,)][as_integer(k) % 4])
    return swapaxes(x, i, j) if k % 2 else x
