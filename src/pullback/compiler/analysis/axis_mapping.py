"""How each parallel axis of a primitive maps from its operands to its result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback.core.graph import Node
from pullback.core.primitive import Primitive
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.primitives.contraction import Contract
from pullback.primitives.fft_pass import Butterflies
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice


class AxisMapping(NamedTuple):
    inputs: tuple[int | None, ...]
    """The axis in each operand, or None if the operand is broadcast along it."""
    output: int | None
    """The axis in the result, or None if it is reduced by `get_reduction_op`."""


def list_axis_mappings(
    primitive: Primitive, types: Sequence[ArrayType], result: ArrayType
) -> list[AxisMapping]:
    """Return a mapping for each parallel axis of `primitive` whose extent exceeds 1."""
    mappings = _generate_axis_mappings(primitive, types, result)
    return [mapping for mapping in mappings if get_axis_extent(mapping, types, result) > 1]


def get_axis_extent(mapping: AxisMapping, types: Sequence[ArrayType], result: ArrayType) -> int:
    pairs = zip([result, *types], [mapping.output, *mapping.inputs])
    return next(aval.shape[axis] for aval, axis in pairs if axis is not None)


def _generate_axis_mappings(
    primitive: Primitive, types: Sequence[ArrayType], result: ArrayType
) -> Iterator[AxisMapping]:
    axes = range(result.ndim)
    if (primitive.elementwise and primitive.has_lowering) or isinstance(primitive, Broadcast):
        yield from (
            AxisMapping(_find_broadcast_axes(types, axis - result.ndim), axis) for axis in axes
        )
        return
    match primitive:
        case Transpose(order):
            yield from (AxisMapping((source,), axis) for axis, source in enumerate(order))
        case Reshape(shape):
            source_axes = {
                (math.prod(types[0].shape[:a]), n): a for a, n in enumerate(types[0].shape)
            }
            keys = [(math.prod(shape[:axis]), shape[axis]) for axis in axes]
            yield from (
                AxisMapping((source_axes[key],), axis)
                for axis, key in enumerate(keys)
                if key in source_axes
            )
        case Reduce(_, reduced):
            output_axes = iter(axes)
            yield from (
                AxisMapping((a,), None if a in reduced else next(output_axes))
                for a in range(types[0].ndim)
            )
        case Slice(ranges) | Pad(ranges):
            unsliced_axes = [
                a for a in axes if ranges[a] == range(types[0].shape[a]) == range(result.shape[a])
            ]
            yield from (AxisMapping((axis,), axis) for axis in unsliced_axes)
        case Concatenate(axis=op_axis) | Cumulative(axis=op_axis):
            yield from (AxisMapping((axis,) * len(types), axis) for axis in axes if axis != op_axis)
        case Butterflies():
            for source, axis in (0, 0), (3, 4):
                yield AxisMapping((source, source, None)[: len(types)], axis)
        case Contract(_, lhs, rhs, out, constraints):
            for label in sorted(
                {*lhs, *rhs}.difference(*[constraint.labels for constraint in constraints])
            ):
                a, b, c = (
                    labels.index(label) if label in labels else None for labels in (lhs, rhs, out)
                )
                yield AxisMapping((a, b), c)


def list_indexing_axis_mappings(node: Node) -> Iterator[AxisMapping]:
    """Yield the axis mappings of a gather or scatter `node`.

    Tiled regions exclude these nodes, because they would copy the whole array.
    """
    op, (x, *others) = node.primitive, node.in_types or [node.outputs[0].aval]
    if not isinstance(op, Gather | Scatter):
        return
    windows, starts = (
        (others[0], others[1:]) if isinstance(op, Scatter) else (node.outputs[0].aval, others)
    )
    batch_ndim, unmapped = windows.ndim - x.ndim, [None] * len(starts)
    for axis, size in enumerate(x.shape):
        if axis not in op.axes and windows.shape[batch_ndim + axis] == size > 1:
            if isinstance(op, Gather):
                yield AxisMapping((axis, *unmapped), batch_ndim + axis)
            else:
                yield AxisMapping((axis, batch_ndim + axis, *unmapped), axis)
    for axis in range(batch_ndim) if isinstance(op, Gather) else ():
        yield AxisMapping((None, *_find_broadcast_axes(starts, axis - batch_ndim)), axis)


def _find_broadcast_axes(types: Sequence[ArrayType], axis: int) -> tuple[int | None, ...]:
    """Return the axis of each of `types` that broadcasts to the negative `axis`, or None."""
    return tuple(
        x.ndim + axis if x.ndim + axis >= 0 and x.shape[axis] != 1 else None for x in types
    )


def get_reduction_op(primitive: Primitive) -> str:
    return primitive.op if isinstance(primitive, Reduce) else "add"


def resize_axis(primitive: Primitive, mapping: AxisMapping, size: int) -> Primitive:
    """Return `primitive` with the extent of the axis of `mapping` set to `size`."""
    axis = mapping.output
    match primitive:
        case Contract(extents, lhs, rhs):
            label = next(
                labels[a] for labels, a in zip((lhs, rhs), mapping.inputs) if a is not None
            )
            return replace(primitive, extents=replace_item(extents, label, size))
        case Reshape(shape) | Broadcast(shape) if axis is not None:
            return replace(primitive, shape=replace_item(shape, axis, size))
        case Gather(_, window) if mapping.inputs[0] is not None:
            return replace(primitive, window=replace_item(window, mapping.inputs[0], size))
        case Slice(ranges) if axis is not None:
            return Slice(replace_item(ranges, axis, range(size)))
        case Pad(ranges, shape) if axis is not None:
            return Pad(replace_item(ranges, axis, range(size)), replace_item(shape, axis, size))
    return primitive
