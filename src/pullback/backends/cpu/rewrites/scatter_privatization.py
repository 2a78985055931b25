"""Rewrites that vectorize and parallelize scatters, whose updates are otherwise serial."""

import math

from pullback.backends.cpu import tuning
from pullback.compiler.rewrites.driver import (
    Definition,
    Rules,
    emit_unchanged,
    get_definition,
    is_used_once,
)
from pullback.compiler.rewrites.materialize import Materialize
from pullback.compiler.rewrites.simplify import get_splat_constant, is_literal
from pullback.compiler.rewrites.slice_pushdown import find_iota_axis
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.tuples import replace_item
from pullback.core.types import Shape
from pullback.expr import scalar_ops
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import COMBINERS, Reduce, reduce
from pullback.primitives.shapes import (
    Broadcast,
    Reshape,
    broadcast_to,
    expand_dims,
    full,
    iota,
    move_axis,
    reshape,
    shift_axes,
)
from pullback.primitives.slices import concatenate

rules = Rules()


@rules.register(Scatter)
def convert_to_masked_reduction(
    op: Scatter, x: Array, windows: Array, *starts: Array
) -> Array | None:
    """Compute each element of a tiny `x` as a masked reduction of `windows`. Changes rounding."""
    index_shape = windows.shape[: windows.ndim - x.ndim]
    if (
        len(starts) != 1
        or op.op == "set"
        or x.dtype.kind == "c"
        or not 0 < x.size <= tuning.MAX_MASKED_SCATTER_ELEMENTS
    ):
        return None
    (axis,), (start,), identity = op.axes, starts, scalar_ops.get_identity(op.op, x.dtype)
    if start.size < tuning.MIN_PRIVATE_COPY_STEPS or windows.shape[
        len(index_shape) :
    ] != replace_item(x.shape, axis, 1):
        return None
    is_destination = reshape(start, index_shape + (1,) * x.ndim) == iota(
        x.shape[axis], axis, x.ndim, start.dtype
    )
    return _apply_reduced_updates(
        op, x, reduce(op.op, where(is_destination, windows, identity), range(len(index_shape)))
    )


def _apply_reduced_updates(op: Scatter, x: Array, reduced: Array) -> Array:
    """Combine `x` with `reduced`, each element's reduced updates. Preserves a -0.0 with no
    updates.
    """
    identity = scalar_like(x, scalar_ops.get_identity(op.op, x.dtype))
    return where(reduced == identity, x, COMBINERS[op.op](x, reduced))


@rules.register(Scatter)
def privatize_scatter(op: Scatter, x: Array, windows: Array, *starts: Array) -> Array | None:
    """Split many updates of a small `x` into chunks, each scattered into a private copy.

    Each thread then reads only the updates that it produced. Changes rounding.
    """
    index_shape = windows.shape[: windows.ndim - x.ndim]
    copy_count = _choose_copy_count(x.size, windows.size, index_shape)
    has_parallel_axis = any(find_iota_axis(start) == -len(index_shape) for start in starts)
    if copy_count < 2 or has_parallel_axis or op.op == "set" or x.dtype.kind == "c":
        return None
    axis = next(
        axis
        for axis, size in enumerate(index_shape)
        if size >= tuning.MIN_PRIVATE_CHUNK_INDICES * copy_count
    )
    identity, reduce_copies = scalar_ops.get_identity(op.op, x.dtype), Reduce(op.op, (0,))
    initial = full(x.aval.with_shape((copy_count, *x.shape)), identity)
    match get_definition(x):  # Consecutive scatters reuse the private copies.
        case Definition(producer, [previous]) if (producer, previous.shape) == (
            reduce_copies,
            initial.shape,
        ) and is_used_once(x):
            copies, includes_x = previous, True
        case _:
            copies, includes_x = (
                initial,
                (fill_value := get_splat_constant(x)) is not None
                and is_literal(fill_value, identity),
            )
    updates = _split_axis(windows, axis, copy_count, identity)
    copies = Scatter(op.op, (0, *shift_axes(op.axes, 0)))(
        copies, expand_dims(updates, [len(index_shape) + 1]),
        iota(copy_count, 0, len(index_shape) + 1),
        *[_split_axis(_broadcast_along_axis(start, index_shape, axis), axis, copy_count,
        0) for start in starts],
    )  # fmt: skip
    return (
        reduce_copies(copies)
        if includes_x
        else _apply_reduced_updates(op, x, reduce_copies(copies))
    )


def _choose_copy_count(destination_size: int, update_count: int, index_shape: Shape) -> int:
    """Return the number of private copies: a power of two that depends only on shapes."""
    step_count = max(math.prod(index_shape), update_count // 8)
    amortized_count = update_count // (
        tuning.MIN_UPDATES_PER_PRIVATE_ELEMENT * destination_size or 1
    )
    max_count = min(
        tuning.MAX_PRIVATE_COPIES,
        amortized_count,
        step_count // tuning.MIN_PRIVATE_COPY_STEPS,
        max(index_shape, default=0) // tuning.MIN_PRIVATE_CHUNK_INDICES,
    )
    return 1 << max(max_count.bit_length() - 1, 0)


def _broadcast_along_axis(start: Array, index_shape: Shape, axis: int) -> Array:
    shape = (1,) * (len(index_shape) - start.ndim) + start.shape
    return broadcast_to(start, replace_item(shape, axis, index_shape[axis]))


def _split_axis(x: Array, axis: int, count: int, fill: float) -> Array:
    """Split `axis` into `count` chunks indexed by a new leading axis. Pad the last with `fill`."""
    if padding := -x.shape[axis] % count:
        x = concatenate(
            [x, full(x.aval.with_shape(replace_item(x.shape, axis, padding)), fill)], axis
        )
    parts = reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return move_axis(parts, axis, 0)


@rules.register(Scatter)
def precompute_flat_indices(op: Scatter, x: Array, windows: Array, *starts: Array) -> Array | None:
    """Materialize the updates and flat indices first, in parallel vectorized kernels. Bit-exact."""
    index_shape, window = (
        windows.shape[: windows.ndim - x.ndim],
        windows.shape[windows.ndim - x.ndim :],
    )
    dynamic_starts = {
        a: s
        for a, s in sorted(zip(op.axes, starts), key=lambda p: p[0])
        if find_iota_axis(s) is None
    }
    is_narrow = (
        math.prod(index_shape) >= tuning.MIN_NARROW_SCATTER_INDICES
        and 0 < math.prod(window) <= tuning.MAX_NARROW_WINDOW_ELEMENTS
    )
    if not (is_narrow and dynamic_starts and 0 < x.size < 2**31):
        return None
    first, end = min(dynamic_starts), max(dynamic_starts) + 1
    if any(axis not in dynamic_starts or window[axis] != 1 for axis in range(first, end)):
        return None
    # Collapsing axes copies `x`.
    if len(dynamic_starts) > 1 and x.size > tuning.MAX_SCATTER_COPY_RATIO * windows.size:
        return None
    flat_index: Array = make_scalar(0, dtypes.int32)
    in_bounds: Array = make_scalar(True, dtypes.bool_)
    for axis, start in dynamic_starts.items():
        start = convert(start, dtypes.int32 if start.dtype.itemsize < 4 else start.dtype)
        in_bounds = in_bounds & (start >= 0) & (start < x.shape[axis])
        flat_index = flat_index * x.shape[axis] + convert(start, dtypes.int32)

    def collapse_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:first], math.prod(shape[first:end]), *shape[end:])

    new_starts = {
        a - (end - first - 1) * (a > first): s
        for a, s in zip(op.axes, starts)
        if a not in dynamic_starts
    }
    new_starts[first] = Materialize()(where(in_bounds, flat_index, -1))
    updates = reshape(windows, index_shape + collapse_axes(window))
    updates = updates if _is_materialized(updates) else Materialize()(updates)
    (y,) = emit_unchanged(
        Scatter(op.op, tuple(new_starts)),
        reshape(x, collapse_axes(x.shape)),
        updates,
        *new_starts.values(),
    )
    return reshape(y, x.shape)


def _is_materialized(x: Array) -> bool:
    match get_definition(x):
        case Definition(Reshape() | Broadcast(), [source]):
            return _is_materialized(source)
    return get_definition(x) is None
