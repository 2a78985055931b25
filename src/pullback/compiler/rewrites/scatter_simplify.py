"""Rewrites that make a sparse update cost time proportional to the updated elements."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.compiler import tuning
from pullback.compiler.rewrites.driver import (
    Definition,
    Rules,
    get_definition,
    get_original_definition,
    is_used_once,
)
from pullback.compiler.rewrites.simplify import get_splat_constant, is_literal
from pullback.compiler.rewrites.slice_pushdown import find_iota_axis
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.primitive import Primitive
from pullback.core.tuples import remove_items, take_items
from pullback.primitives.arithmetic import div, rem
from pullback.primitives.elementwise import accumulate, convert, scalar_like, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import (
    Reshape,
    broadcast_to,
    iota,
    reshape,
    transpose,
    zeros,
)
from pullback.primitives.slices import Pad

rules = Rules()


@rules.register(Scatter)
def convert_scatter_to_select(
    op: Scatter, x: Array, windows: Array, *starts: Array
) -> Array | None:
    """Use a select for one update per row of zeros, as in the gradient of `take_along_axis`."""
    zero, batch_shape = get_splat_constant(x), windows.shape[: windows.ndim - x.ndim]
    window = tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape))
    if zero is None or not is_literal(zero, 0) or op.op not in ("add", "set"):
        return None
    if windows.size == 0 or windows.shape != batch_shape + window:
        return None
    row_size = math.prod(x.shape[max(op.axes, default=0) + 1 :])
    # Zero-filling uses full vectors.
    if (
        1 < row_size < tuning.MIN_WIDE_ROW_ELEMENTS
        and tuning.MIN_SPARSITY_RATIO**2 * windows.size <= x.size
    ):
        return None
    # Maps a batch axis of `windows` to the axis of `x` that it enumerates.
    operand_axes: dict[int, int] = {}
    for axis, start in zip(op.axes, starts):
        start_axis = find_iota_axis(start)
        if start_axis is not None and start.size == x.shape[axis] == batch_shape[start_axis]:
            operand_axes.setdefault(start_axis + len(batch_shape), axis)
    if any(
        size > 1 and batch_axis not in operand_axes for batch_axis, size in enumerate(batch_shape)
    ):
        return None

    def align_to_operand(y: Array) -> Array:
        """Transpose `y`, which has batch and window axes, so that it broadcasts against `x`."""
        order = list(range(y.ndim))
        for batch_axis, axis in operand_axes.items():
            order[batch_axis], order[len(batch_shape) + axis] = len(batch_shape) + axis, batch_axis
        transposed = transpose(y, order)
        return reshape(transposed, transposed.shape[len(batch_shape) :])

    result = align_to_operand(windows)
    for axis, start in zip(op.axes, starts):
        if axis not in operand_axes.values():
            padded = reshape(
                start, (1,) * (len(batch_shape) - start.ndim) + start.shape + (1,) * x.ndim
            )
            if x.shape[axis] >> 8 * start.dtype.itemsize - 1:
                return None
            result = where(
                align_to_operand(padded) == iota(x.shape[axis], axis, x.ndim, start.dtype),
                result,
                0,
            )
    return broadcast_to(result, x.shape)


@rules.register(accumulate)
def fuse_scatter_into_sum(op: Primitive, *terms: Array) -> Array | None:
    """Scatter a sparse term, such as a gather's gradient, into the other. This reorders the sum."""
    for total, term in terms, terms[::-1]:
        # A select is free in a sum that must be computed elementwise anyway.
        is_stored = any(
            not x or isinstance(x.primitive, Scatter) for x in map(get_definition, terms)
        )
        is_profitable = is_stored and total.shape == term.shape and is_used_once(term)
        if is_profitable and (updates := decompose_into_scatters(term)):
            for scatter, args in updates:
                total = scatter(total, *args)
            return total
    return None


def decompose_into_scatters(x: Array) -> list[Definition] | None:
    """Return the scatters, minus first operands, that add `x` to an array, or None if dense."""
    return _decompose_within_budget(x, iter(range(tuning.MAX_SCATTER_SUM_TERMS)))


def _decompose_within_budget(x: Array, budget: Iterator[int]) -> list[Definition] | None:
    if (constant := get_splat_constant(x)) is not None:
        return [] if is_literal(constant, 0) else None
    match None if next(budget, None) is None else get_original_definition(x):
        case Definition(Scatter("add") as scatter, [start, *args]):
            previous = _decompose_within_budget(start, budget)
            return None if previous is None else [*previous, Definition(scatter, args)]
        case Definition(Pad(ranges), [operand]) if (
            tuning.MIN_SPARSITY_RATIO * operand.size <= x.size
        ):
            return [
                Definition(
                    Scatter("add", tuple(range(x.ndim))), _make_scatter_operands(operand, ranges)
                )
            ]
        case Definition(combiner, [a, b]) if combiner is accumulate and a.shape == b.shape:
            first, second = (_decompose_within_budget(y, budget) for y in (a, b))
            return None if first is None or second is None else first + second
    return None


def _make_scatter_operands(update: Array, ranges: Sequence[range]) -> list[Array]:
    """Return the windows and starts that write `update` at `ranges`. Strided axes become batch
    axes.
    """
    strided = [axis for axis, r in enumerate(ranges) if r.step != 1]
    starts: list[Array] = [make_scalar(r.start, dtypes.int64) for r in ranges]
    for batch_axis, axis in enumerate(strided):
        steps = iota(update.shape[axis], batch_axis, len(strided), dtypes.int64)
        starts[axis] += steps * scalar_like(steps, ranges[axis].step)
    window = [1 if axis in strided else size for axis, size in enumerate(update.shape)]
    transposed = transpose(update, [*strided, *remove_items(range(update.ndim), strided)])
    return [reshape(transposed, (*take_items(update.shape, strided), *window)), *starts]


@rules.register(Reduce)
def fuse_sum_into_scatter(op: Reduce, y: Array) -> Array | None:
    """Sum a sparse scatter into zeros, as a compressed Jacobian is, without storing it."""
    match get_definition(y):
        case Definition(Scatter("add", axes), [x, windows, *starts]) if op.op == "add":
            index_ndim, zero = windows.ndim - x.ndim, get_splat_constant(x)
        case _:
            return None
    if zero is None or not is_literal(zero, 0) or not is_used_once(y):
        return None
    if tuning.MIN_SPARSITY_RATIO * windows.size > y.size or not {*op.axes} < {*axes}:
        return None
    if any(windows.shape[index_ndim + axis] != 1 for axis in op.axes):
        return None
    starts_by_axis = dict(zip(axes, starts))
    for axis in op.axes:  # An update that is out of bounds along a summed axis is dropped.
        start = convert(starts_by_axis[axis], dtypes.int64)
        start = reshape(start, start.shape + (1,) * y.ndim)
        windows = where((start >= 0) & (start < y.shape[axis]), windows, 0)
        starts_by_axis[axis] = zeros(starts_by_axis[axis].aval)
    shape = [1 if axis in op.axes else size for axis, size in enumerate(y.shape)]
    total = Scatter("add", axes)(broadcast_to(zero, shape), windows, *starts_by_axis.values())
    return reshape(total, remove_items(shape, op.axes))


@rules.register(Reshape)
def scatter_before_flatten(op: Reshape, y: Array) -> Array | None:
    """Apply a sparse scatter on a flattened array, as in `put`, to the original. This avoids a
    copy.
    """
    match get_definition(y):
        case Definition(Scatter(combiner, axes), [flat, windows, *starts, start]) if (
            axes[-1] == y.ndim - 1
        ):
            definition, is_sparse = (
                get_definition(flat),
                tuning.MIN_SPARSITY_RATIO * windows.size <= y.size <= np.iinfo(start.dtype).max,
            )
        case _:
            return None
    batch_ndim = y.ndim - 1  # The axes that `vmap` added.
    if not (
        definition
        and isinstance(definition.primitive, Reshape)
        and definition.args[0].shape == op.shape
    ):
        return None
    if not is_sparse or windows.shape[-1] != 1 or op.shape[:batch_ndim] != y.shape[:batch_ndim]:
        return None
    if len(op.shape) <= y.ndim or not is_used_once(y):
        return None
    coordinates = []
    for size in op.shape[:batch_ndim:-1]:  # An out-of-range start gives an out-of-range coordinate.
        coordinates.append(rem(start, scalar_like(start, size)))
        start = div(start, scalar_like(start, size))
    elements = reshape(windows, windows.shape + (1,) * len(coordinates))
    return Scatter(combiner, (*axes, *range(y.ndim, len(op.shape))))(
        definition.args[0], elements, *starts, start, *coordinates[::-1]
    )
