"""Rearranging, repeating, joining and padding arrays."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from pullback.core import dtypes, types
from pullback.core.array import Array, ArrayLike, as_array, get_aval
from pullback.core.errors import make_error
from pullback.core.tracing import is_constant
from pullback.core.tuples import invert_permutation, remove_items, take_items
from pullback.core.types import (
    ArrayType,
    Shape,
    as_axes,
    as_axis,
    as_integer,
    as_integers,
    as_shape,
    format_shape,
)
from pullback.eager.trace_cache import cache_trace
from pullback.lax.operands import (
    as_same_dtype,
    describe_argument,
    parse_distinct_axes,
    parse_per_axis_ints,
)
from pullback.lax.window_geometry import compute_dilated_size
from pullback.primitives import elementwise, shapes, slices

__all__ = [
    "broadcast", "broadcast_in_dim", "broadcast_like", "broadcast_shapes", "broadcast_to_rank",
    "collapse", "concatenate", "expand_dims", "pad", "reshape", "rev", "split", "squeeze", "stack",
    "tile", "transpose", "unstack",
]  # fmt: skip


def reshape(
    operand: ArrayLike,
    new_sizes: Sequence[int],
    dimensions: Sequence[int] | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """`operand` with the shape `new_sizes`, after its axes are put in the order `dimensions`."""
    x, shape = as_array(operand, "lax.reshape"), as_shape(new_sizes)
    if math.prod(shape) != x.size:
        message = f"Cannot reshape {x.size} elements to {format_shape(shape)}."
        fix = shapes.suggest_shape(x.shape, shape)
        raise make_error(TypeError, message, describe_argument(operand, "the operand"), fix=fix)
    return shapes.reshape(x if dimensions is None else transpose(x, dimensions), shape)


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """`operand` with the axes from `start_dimension` up to `stop_dimension` merged into one."""
    x = as_array(operand, "lax.collapse")
    end = x.ndim if stop_dimension is None else as_integer(stop_dimension)
    start, stop, _ = slice(as_integer(start_dimension), end).indices(x.ndim)
    if stop < start:
        message = f"lax.collapse cannot merge the axes from {start} up to {stop}."
        raise make_error(ValueError, message, describe_argument(operand, "the operand"))
    return shapes.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`array` with an axis of size 1 at each of `dimensions`, which are axes of the result."""
    x = as_array(array, "lax.expand_dims")
    return shapes.expand_dims(x, as_axes(dimensions, x.ndim + len(as_integers(dimensions))))


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`array` without the axes `dimensions`, which must have size 1."""
    x = as_array(array, "lax.squeeze")
    axes = as_axes(dimensions, x.ndim)
    if any(size != 1 for size in take_items(x.shape, axes)):
        message = f"Cannot squeeze out the axes {axes}: not all of them have size 1."
        raise make_error(ValueError, message, describe_argument(array, "the array"))
    return shapes.reshape(x, remove_items(x.shape, axes))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """`operand` with its axes in the order `permutation`."""
    x, order = as_array(operand, "lax.transpose"), as_integers(permutation)
    if sorted(order) != list(range(x.ndim)):
        message = f"lax.transpose needs each of {x.ndim} axes once, but got {order}."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    return shapes.transpose(x, order)


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`operand` reversed along `dimensions`."""
    x = as_array(operand, "lax.rev")
    return slices.reverse(x, parse_distinct_axes("rev", "dimensions", dimensions, x.ndim))


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that arrays of `shapes` broadcast to."""
    shape = types.broadcast_shapes(*map(as_shape, shapes))
    if shape is None:
        shapes_text = " and ".join(map(format_shape, shapes))
        fix = "From the last axis back, sizes must be equal or 1."
        raise make_error(
            ValueError, f"Incompatible shapes for broadcasting: {shapes_text}.", fix=fix
        )
    return shape


def broadcast(operand: ArrayLike, sizes: Sequence[int], *, out_sharding: Any = None) -> Array:
    """`operand` repeated along new leading axes of `sizes`."""
    x = as_array(operand, "lax.broadcast")
    return shapes.broadcast_to(x, as_shape(sizes) + x.shape)


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """`x` with leading axes of size 1 added, until it has `rank` axes."""
    x = as_array(x, "lax.broadcast_to_rank")
    return broadcast(x, (1,) * (as_integer(rank) - x.ndim))


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """`arr` broadcast to the shape of `like_arr`."""
    x, shape = as_array(arr, "lax.broadcast_like"), get_aval(like_arr).shape
    return broadcast_in_dim(x, shape, range(max(len(shape) - x.ndim, 0), len(shape)))


@cache_trace
def broadcast_in_dim(
    operand: ArrayLike,
    shape: Sequence[int],
    broadcast_dimensions: Sequence[int],
    *,
    out_sharding: Any = None,
) -> Array:
    """`operand` broadcast to `shape`, where its axes become the axes `broadcast_dimensions`."""
    x, shape = as_array(operand, "lax.broadcast_in_dim"), as_shape(shape)
    axes = parse_distinct_axes(
        "broadcast_in_dim", "broadcast_dimensions", broadcast_dimensions, len(shape)
    )
    if len(axes) != x.ndim or any(size not in (1, shape[a]) for a, size in zip(axes, x.shape)):
        message = f"Cannot broadcast to {format_shape(shape)} with the operand's axes at {axes}."
        fix = "Each axis of the operand must go to an axis of its own size, or have size 1."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"), fix=fix)
    in_order = shapes.transpose(x, invert_permutation(axes))
    return shapes.broadcast_to(
        shapes.expand_dims(in_order, remove_items(range(len(shape)), axes)), shape
    )


def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """`operand` repeated `reps[axis]` times along each axis."""
    x = as_array(operand, "lax.tile")
    reps = parse_per_axis_ints("tile", "reps", reps, x.ndim, min_value=0)
    copies = broadcast_in_dim(x, sum(zip(reps, x.shape), ()), range(1, 2 * x.ndim, 2))
    return shapes.reshape(copies, map(operator.mul, reps, x.shape))


def _as_concat_operands(
    function_name: str, operands: Sequence[ArrayLike], axis: int | None = None
) -> list[Array]:
    """Return `operands` as arrays, whose shapes must be equal except along `axis`."""
    if not len(operands):
        raise make_error(ValueError, f"lax.{function_name} needs at least one array.")
    arrays = as_same_dtype(function_name, *operands)
    axes = [] if axis is None else [as_axis(axis, arrays[0].ndim)]
    if len({(x.ndim, remove_items(x.shape, axes)) for x in arrays}) > 1:
        exception = f", apart from axis {axes[0]}" if axes else ""
        details = [describe_argument(x, f"array {i}") for i, x in enumerate(operands)]
        raise make_error(
            TypeError, f"lax.{function_name} needs arrays of one shape{exception}.", *details
        )
    return arrays


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """`operands` joined along the axis `dimension`."""
    arrays = _as_concat_operands("concatenate", operands, dimension)
    return slices.concatenate(arrays, as_axis(dimension, arrays[0].ndim))


def stack(operands: Sequence[ArrayLike], axis: int = 0) -> Array:
    """`operands` joined along a new `axis`."""
    arrays = _as_concat_operands("stack", operands)
    axis = as_axis(axis, arrays[0].ndim + 1)
    return slices.concatenate([shapes.expand_dims(x, [axis]) for x in arrays], axis)


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    """Split `operand` along `axis` into arrays of `sizes`."""
    x, sizes = as_array(operand, "lax.split"), as_integers(sizes)
    axis = as_axis(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        message = f"Cannot split axis {axis}, of size {x.shape[axis]}, into sizes {sizes}."
        raise make_error(ValueError, message, describe_argument(operand, "the operand"))
    return [slices.take_range(x, axis, range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, without that axis."""
    x = as_array(x, "lax.unstack")
    count = x.shape[as_axis(axis, x.ndim)]
    return tuple(squeeze(part, [axis]) for part in split(x, [1] * count, axis))


def pad(
    operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Sequence[int]]
) -> Array:
    """`operand` with `padding_value` around and between its elements.

    `padding_config` holds (low, high, interior) for each axis. A negative low or high crops.
    """
    x, value = as_same_dtype("pad", operand, padding_value)
    config = [as_integers(amounts) for amounts in padding_config]
    if value.ndim or len(config) != x.ndim or any(len(c) != 3 or c[2] < 0 for c in config):
        raise make_error(
            ValueError,
            f"lax.pad needs a scalar, and (low, high, interior >= 0) for each axis, not {config}.",
            describe_argument(operand, "the operand"),
            describe_argument(padding_value, "padding_value"),
        )
    source_ranges, destination_ranges, shape = [], [], []
    for size, (low, high, interior) in zip(x.shape, config):
        step, padded_size = interior + 1, low + compute_dilated_size(size, interior + 1) + high
        if padded_size < 0:
            message = f"The padding {config} crops more than the size of an axis."
            raise make_error(ValueError, message, describe_argument(operand, "the operand"))
        source_range = range(max(-(low // step), 0), min(-((low - padded_size) // step), size))
        source_ranges.append(source_range)
        destination_ranges.append(
            range(low + source_range.start * step, low + source_range.stop * step, step)
        )
        shape.append(padded_size)
    x = slices.take_ranges(x, source_ranges)
    padded = slices.pad_to_ranges(x, destination_ranges, tuple(shape))
    if padded is x or (is_constant(value) and not any(value.values.tobytes())):
        return padded
    is_operand_element = slices.pad_to_ranges(
        shapes.full(ArrayType(x.shape, dtypes.bool_), True), destination_ranges, padded.shape
    )
    return elementwise.select(is_operand_element, padded, value)
