"""Pushes slices and diagonal gathers into their producers, so that fewer elements are computed."""

from collections.abc import Sequence

import numpy as np

from pullback.compiler import tuning
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.rewrites.driver import (
    Definition,
    Rules,
    get_definition,
    get_rewrite_depth,
    is_used_once,
)
from pullback.compiler.rewrites.materialize import Materialize
from pullback.core.array import Array
from pullback.core.primitive import Axis
from pullback.core.tuples import insert_item, replace_item
from pullback.interpreters.batching import batch
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import (
    Iota,
    Reshape,
    iota,
    move_batch_to_front,
    reshape,
)
from pullback.primitives.slices import Slice, take_range, take_ranges

rules = Rules()


def find_iota_axis(x: Array) -> int | None:
    """Return the negative axis along which `x` is 0, 1, 2..., or None if it is not an iota."""
    match get_definition(x):
        case Definition(Iota(size, dtype)) if (
            dtype.kind in "iu" and size - 1 <= np.iinfo(dtype).max
        ):
            return -1
        case Definition(Reshape(shape), [source]) if (
            x.size in shape and find_iota_axis(source) is not None
        ):
            return shape.index(x.size) - len(shape)
    return None


@rules.register(Slice)
def push_slice_into_contraction(op: Slice, x: Array) -> Array | None:
    """Slice a contraction's operands instead of its result, as in the gradient of a
    concatenation.
    """
    definition, sliced_axes = (
        get_definition(x),
        [axis for axis, size in enumerate(x.shape) if len(op.ranges[axis]) < size],
    )
    if definition is None or not isinstance(definition.primitive, Contract) or not is_used_once(x):
        return None
    for mapping in axis_mapping.list_axis_mappings(
        definition.primitive, [y.aval for y in definition.args], x.aval
    ):
        if mapping.output is not None and mapping.output in sliced_axes:
            index_range = op.ranges[mapping.output]
            operands = [
                y if a is None else take_range(y, a, index_range)
                for y, a in zip(definition.args, mapping.inputs)
            ]
            result = axis_mapping.resize_axis(definition.primitive, mapping, len(index_range))(
                *operands
            )
            return take_ranges(
                result, replace_item(op.ranges, mapping.output, range(len(index_range)))
            )
    return None


def _gather_diagonal(x: Array, first: int, second: int) -> Array:
    """Return the diagonal of axes `first` and `second` as a new leading axis. Both get extent 1."""
    indices = iota(x.shape[first])
    return Gather((first, second), replace_item(replace_item(x.shape, first, 1), second, 1))(
        x, indices, indices
    )


@rules.register(Gather)
def push_diagonal_into_producer(op: Gather, x: Array, *starts: Array) -> Array | None:
    """Compute only the diagonal of `x`, recursively, if both axes are parallel in its producer."""
    definition = get_definition(x)
    if (
        definition is None
        or len(starts) != 2
        or starts[0] is not starts[1]
        or get_rewrite_depth() > tuning.MAX_SLICE_PUSHDOWN_DEPTH
    ):
        return None
    size, full_window = (
        starts[0].size,
        tuple(1 if axis in op.axes else n for axis, n in enumerate(x.shape)),
    )
    if (
        find_iota_axis(starts[0]) is None
        or op.window != full_window
        or any(x.shape[a] != size for a in op.axes)
    ):
        return None
    if isinstance(definition.primitive, Scatter):
        diagonal = _scatter_into_diagonal(definition.primitive, op.axes, *definition.args)
        return None if diagonal is None else reshape(diagonal, starts[0].shape + full_window)
    mappings = [
        p
        for p in axis_mapping.list_axis_mappings(
            definition.primitive, [y.aval for y in definition.args], x.aval
        )
        if p.output in op.axes
    ]
    if len(mappings) != 2:
        return None
    element_op = axis_mapping.resize_axis(
        axis_mapping.resize_axis(definition.primitive, mappings[0], 1), mappings[1], 1
    )
    operands = [
        _restrict_to_diagonal(y, pair)
        for y, *pair in zip(definition.args, mappings[0].inputs, mappings[1].inputs)
    ]
    (result,), (dim,) = batch(
        element_op.bind, Axis(size), [y for y, _ in operands], [dim for _, dim in operands]
    )
    return reshape(move_batch_to_front(Axis(size), result, dim), starts[0].shape + full_window)


def _scatter_into_diagonal(
    op: Scatter, axes: Sequence[int], x: Array, windows: Array, *starts: Array
) -> Array | None:
    """Apply only the updates on the diagonal of `axes`, as those of a compressed Jacobian."""
    index_ndim, other_starts = windows.ndim - x.ndim, dict(zip(op.axes, starts))
    if not all(axis in op.axes and windows.shape[index_ndim + axis] == 1 for axis in axes):
        return None
    first, second = map(other_starts.pop, axes)
    if first.dtype != second.dtype or first.dtype.kind != "i":
        return None
    return Scatter(op.op, (0, *[axis + 1 for axis in other_starts]))(
        _gather_diagonal(x, *axes),
        reshape(windows, insert_item(windows.shape, index_ndim, 1)),
        where(first == second, first, -1),
        *other_starts.values(),
    )


def _restrict_to_diagonal(y: Array, pair: Sequence[int | None]) -> tuple[Array, int | None]:
    """Return the operand `y` restricted to the diagonal of the axes `pair`, and its batch axis."""
    match [axis for axis in pair if axis is not None]:
        case [first, second]:
            return _gather_diagonal(y, first, second), 0
        case [axis]:
            return reshape(y, insert_item(y.shape, axis + 1, 1)), axis
    return y, None


@rules.register(Gather)
def materialize_flattened_source(op: Gather, x: Array, *starts: Array) -> Array | None:
    """Store a computed array that is flattened and then read at many indices.

    Inlined, each of its loads would be a gather, at an index that takes a division per axis.
    """
    match get_definition(x):
        case Definition(Reshape(), [source]) if (
            op.window == (1,) and starts and x.size not in source.shape
        ):
            producer = get_definition(source)
        case _:
            return None
    if producer is None or starts[0].size * tuning.MAX_STORED_ELEMENTS_PER_GATHER < x.size:
        return None
    is_computed = not isinstance(producer.primitive, Materialize) and producer.args
    return op(reshape(Materialize()(source), x.shape), *starts) if is_computed else None


@rules.register(Materialize)
def materialize_before_reshape(op: Materialize, x: Array) -> Array | None:
    """Store an array in the shape that it is computed in, where it may be in memory already."""
    match get_definition(x):
        case Definition(Reshape(), [source]):
            return reshape(op(source), x.shape)
    return None
