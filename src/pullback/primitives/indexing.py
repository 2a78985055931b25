"""Gather and scatter: reads and updates of windows at dynamic start indices.

Both primitives take one array of start indices for each of `axes`. These broadcast to the index
shape. The windows that are read or written form an array of shape `index_shape + window`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Primitive, Tangent
from pullback.core.tuples import insert_item, remove_items
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.eager.rules import EagerRules, is_small
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, Indices, Operand
from pullback.primitives.elementwise import accumulate, convert, where
from pullback.primitives.indexing_numpy import WindowIndexer
from pullback.primitives.reductions import COMBINERS, get_ufunc, reduce
from pullback.primitives.shapes import (
    align_batched,
    broadcast_element,
    broadcast_to,
    full,
    get_batch_dim,
    instantiate_zeros,
    iota,
    move_axis,
    move_batch_to_front,
    reshape,
    shift_axes,
    zeros,
)


def get_index_shape(starts: Sequence[Any]) -> Shape:
    """Return the shape that the start indices `starts` broadcast to."""
    shape = broadcast_shapes(*[start.shape for start in starts])
    assert shape is not None
    return shape


def _saturate_start(start: Values) -> Values:
    """Clamp `start` to the int64 range, because NumPy would read a larger uint64 as negative."""
    return np.minimum(start, 2**63 - 1) if start.dtype == dtypes.uint64 else start


def _align_starts(starts: Sequence[Array], dims: Sequence[Dim]) -> tuple[list[Array], int]:
    """Return `starts` with the mapped axis first, and the rank of the unbatched index shape."""
    ndim = max((x.ndim - (dim is not None) for x, dim in zip(starts, dims)), default=0)
    return [align_batched(x, dim, ndim) for x, dim in zip(starts, dims)], ndim


@frozen
class Gather(Linear, EagerRules):
    """Operands (x, *starts). A start is clamped so that its window lies within `x`.

    As in JAX, the transpose drops a window that was out of bounds. Clamp `starts` beforehand to
    keep it.
    """

    axes: tuple[int, ...]
    window: Shape
    is_always_exact = True

    def abstract_eval(self, x: ArrayType, *starts: ArrayType) -> ArrayType:
        return x.with_shape(get_index_shape(starts) + self.window)

    def specialize_impl(self, x: ArrayType, *starts: ArrayType) -> Callable[..., Values]:
        read = WindowIndexer(x.shape, self.axes, self.window, get_index_shape(starts)).make_reader()
        if all(start.dtype != dtypes.uint64 for start in starts):
            return read
        return lambda values, *starts: read(values, *map(_saturate_start, starts))

    impl = EagerRules.run_specialized_impl

    def transpose(self, ct: Array, x: ArrayType, *starts: Array) -> list[Tangent]:
        return [Scatter("add", self.axes)(zeros(x), ct, *starts), *[None] * len(starts)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        x, (starts, ndim) = args[0], _align_starts(args[1:], dims[1:])
        if dims[0] is None:
            return self(x, *starts), 0
        batch_dim = get_batch_dim(dims)
        axes = shift_axes(self.axes, batch_dim)
        if all(dim is None for dim in dims[1:]):
            return Gather(axes, insert_item(self.window, batch_dim, axis.size))(
                x, *starts
            ), ndim + batch_dim
        batch_index = iota(axis.size, 0, ndim + 1)
        windows = Gather((batch_dim, *axes), insert_item(self.window, batch_dim, 1))(
            x, batch_index, *starts
        )
        return reshape(windows, remove_items(windows.shape, [ndim + 1 + batch_dim])), 0

    def lower(self, indices: Indices, x: Operand, *starts: Operand) -> Expr:
        if 0 in x.shape:
            return scalar_ops.constant(0, x.dtype)
        index_rank = len(indices) - len(self.window)
        source = list(indices[index_rank:])
        for axis, start in zip(self.axes, starts):
            max_start = x.shape[axis] - self.window[axis]
            source[axis] += index_ops.clamp(
                broadcast_element(start, indices[:index_rank]), 0, max_start
            )
        return x[tuple(source)]


@frozen
class Scatter(Primitive, EagerRules):
    """Operands (x, windows, *starts). A window that does not lie within `x` is dropped.

    `op` is "set", or the combiner of an update with the existing value. Updates apply in row-major
    order. Sums and products of 16-bit floats accumulate in float32, and are rounded once.
    """

    op: str
    axes: tuple[int, ...]

    @property
    def is_arithmetic(self) -> bool:  # type: ignore[override]
        return self.op != "set"

    def abstract_eval(self, x: ArrayType, windows: ArrayType, *starts: ArrayType) -> ArrayType:
        assert x.dtype == windows.dtype and windows.shape[
            : windows.ndim - x.ndim
        ] == get_index_shape(starts)
        return x

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return is_small(types[1]) or self.needs_numpy(types[0])

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        if self._needs_float32(*types[:2]):  # The compiler may combine duplicates first.
            return False
        if self.op == "add":  # The compiler may skip adding a zero, which affects its sign.
            return not dtypes.is_inexact(types[0].dtype)
        return self.op == "set" or COMBINERS[self.op].is_bit_exact(types)

    def needs_numpy(self, x: ArrayType) -> bool:
        """Whether only NumPy can update `x`. Compiled complex scatters only set or add."""
        return x.dtype.kind == "c" and self.op not in ("set", "add")

    def specialize_impl(
        self, x: ArrayType, windows: ArrayType, *starts: Any
    ) -> Callable[..., Values]:
        indexer = WindowIndexer(
            x.shape, self.axes, self._make_gather(x, windows).window, get_index_shape(starts)
        )
        update = indexer.make_updater(None if self.op == "set" else get_ufunc(self.op))
        if not self._needs_float32(x, windows):
            return update
        return lambda values, updates, *starts: update(
            values.astype(np.float32), updates.astype(np.float32), *starts
        ).astype(x.dtype)

    impl = EagerRules.run_specialized_impl

    def _needs_float32(self, x: ArrayType, windows: ArrayType) -> bool:
        """Whether several 16-bit updates may accumulate in one element."""
        window_count = math.prod(windows.shape[: windows.ndim - x.ndim])
        return dtypes.is_half(x.dtype) and self.op in ("add", "mul") and window_count > 1

    def _make_gather(self, x: Any, windows: Any) -> Gather:
        return Gather(self.axes, windows.shape[windows.ndim - x.ndim :])

    def _gather_or_fill(
        self, x: Array, windows: Any, starts: Sequence[Array], fill_value: float = 0
    ) -> Array:
        """Gather the windows of `x` at `starts`, with `fill_value` where out of bounds."""
        gather = self._make_gather(x, windows)
        values = gather(x, *starts)
        for axis, start in zip(self.axes, starts):
            start = reshape(start, start.shape + (1,) * x.ndim)
            max_start = x.shape[axis] - gather.window[axis]
            if max_start < np.iinfo(start.dtype).max:
                values = where(start <= max_start, values, fill_value)
            values = where(start >= 0, values, fill_value)
        return values

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        x, windows, *starts = primals
        y, dx, dw = self(*primals), instantiate_zeros(tangents[0], x.aval), tangents[1]
        add = replace(self, op="add")
        if self.op == "set":
            return y, self(dx, instantiate_zeros(dw, windows.aval), *starts)
        if self.op == "add":
            return y, dx if dw is None else self(dx, dw, *starts)
        if self.op == "mul":
            dy = dx * self(full(x.aval, 1), windows, *starts)
            if dw is not None:
                dy = accumulate(dy, x * self._compute_product_tangent(x, windows, dw, starts))
            return y, dy
        # Ties split the tangent equally.
        is_kept, is_selected = x == y, windows == self._make_gather(x, windows)(y, *starts)
        count = add(convert(is_kept, x.dtype), convert(is_selected, x.dtype), *starts)
        return y, add(
            where(is_kept, dx, 0),
            where(is_selected, instantiate_zeros(dw, windows.aval), 0),
            *starts,
        ) / count

    def _compute_product_tangent(
        self, x: Array, windows: Array, dw: Array, starts: Sequence[Array]
    ) -> Array:
        """Sum each update's tangent times the element's other updates, which may be 0."""
        add, gather = replace(self, op="add"), self._make_gather(x, windows)
        is_zero = windows == 0
        nonzero, zero_flags = where(is_zero, 1, windows), convert(is_zero, x.dtype)
        product = gather(self(full(x.aval, 1), nonzero, *starts), *starts)
        other_zero_count = gather(add(zeros(x.aval), zero_flags, *starts), *starts) - zero_flags
        # If exactly one other update is 0, it is the factor, because its derivative is not 0.
        zero_parts = where(is_zero, windows, 0)
        other_zero = gather(add(zeros(x.aval), zero_parts, *starts), *starts) - zero_parts
        factor = where(other_zero_count == 0, 1, where(other_zero_count == 1, other_zero, 0))
        return add(zeros(x.aval), dw * (product / nonzero * factor), *starts)

    def transpose(self, ct: Array, x: Any, windows: Any, *starts: Array) -> list[Tangent]:
        if self.op not in ("add", "set"):
            raise self._make_missing_rule_error("be transposed: it is not linear")
        cts: list[Tangent] = [None] * (2 + len(starts))
        if isinstance(x, ArrayType):
            zero_windows = zeros(ct.aval.with_shape(windows.shape))
            cts[0] = ct if self.op == "add" else self(ct, zero_windows, *starts)
        if isinstance(windows, ArrayType):
            cts[1] = cotangent = self._gather_or_fill(ct, windows, starts)
            if self.op == "set" and math.prod(index_shape := get_index_shape(starts)) > 1:
                # Only the last update to an element gets a cotangent.
                update_ids = reshape(iota(math.prod(index_shape)), index_shape + (1,) * ct.ndim)
                update_ids = broadcast_to(update_ids, windows.shape)
                last_ids = self(zeros(ArrayType(ct.shape, dtypes.int32)), update_ids, *starts)
                cts[1] = where(
                    self._make_gather(ct, windows)(last_ids, *starts) == update_ids, cotangent, 0
                )
        return cts

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        x, windows = (move_batch_to_front(axis, a, dim) for a, dim in zip(args[:2], dims))
        axes, (starts, ndim) = shift_axes(self.axes, 0), _align_starts(args[2:], dims[2:])
        if all(dim is None for dim in dims[2:]):
            return Scatter(self.op, axes)(x, move_axis(windows, 0, ndim), *starts), 0
        windows = reshape(windows, insert_item(windows.shape, ndim + 1, 1))
        return Scatter(self.op, (0, *axes))(x, windows, iota(axis.size, 0, ndim + 1), *starts), 0

    def decompose(self, x: Array, windows: Array, *starts: Array) -> Array | None:
        if windows.size == 0 or x.size == 0:
            return x
        if not self._needs_float32(x.aval, windows.aval):
            return None
        updates, gather = convert(windows, dtypes.float32), self._make_gather(x, windows)
        are_disjoint = all(gather.window[a] == 1 or s.size == 1 for a, s in zip(self.axes, starts))
        if are_disjoint and math.prod(get_index_shape(starts)) * windows.size < x.size:
            # Converting all of `x` would cost more than comparing each pair of starts.
            old = convert(gather(x, *starts), dtypes.float32)
            new = COMBINERS[self.op](old, self._combine_duplicates(updates, starts))
            return Scatter("set", self.axes)(x, convert(new, x.dtype), *starts)
        return convert(self(convert(x, dtypes.float32), updates, *starts), x.dtype)

    def _combine_duplicates(self, updates: Array, starts: Sequence[Array]) -> Array:
        """Combine each window of `updates` with all others that have the same `starts`."""
        index_shape = get_index_shape(starts)
        count, window = math.prod(index_shape), updates.shape[len(index_shape) :]
        rows = reshape(updates, (count, *window))
        for start in starts:
            flat = reshape(broadcast_to(start, index_shape), (count, *[1] * len(window)))
            is_equal = reshape(flat, (count, 1, *flat.shape[1:])) == flat
            rows = where(is_equal, rows, scalar_ops.get_identity(self.op, rows.dtype))
        return reshape(reduce(self.op, rows, [1]), updates.shape)

    def lower_destination(
        self, indices: Indices, x: Shape, window: Shape, starts: Sequence[Operand]
    ) -> tuple[Indices, Expr]:
        """Return the destination of the update at `indices`, and whether it is in bounds."""
        index_rank = len(indices) - len(window)
        target, in_bounds = list(indices[index_rank:]), []
        for axis, start in zip(self.axes, starts):
            value, max_start = (
                broadcast_element(start, indices[:index_rank]),
                x[axis] - window[axis],
            )
            target[axis] += (clamped := index_ops.clamp(value, 0, max_start))
            operands = scalar_ops.convert(clamped, value.dtype), value
            in_bounds.append(scalar_ops.apply("eq", *operands, dtype=dtypes.bool_))
        return tuple(target), scalar_ops.make_conjunction(in_bounds)

    def combine_update(self, old: Expr, update: Expr) -> Expr:
        if self.op == "set":
            return update
        if old.dtype.kind != "c":
            return COMBINERS[self.op].lower_element(old, update)
        parts = [
            self.combine_update(
                scalar_ops.get_complex_part(p, old), scalar_ops.get_complex_part(p, update)
            )
            for p in ("real", "imag")
        ]
        return scalar_ops.apply("complex", *parts, dtype=old.dtype)

    def lower(self, indices: Indices, x: Operand, windows: Operand, *starts: Operand) -> Expr:
        """Lower a scatter of one window. The compiler updates in place instead where profitable."""
        batch_indices = (index_ops.make_constant_index(0),) * (len(windows.shape) - len(indices))
        window = windows.shape[len(batch_indices) :]
        origin, in_bounds = self.lower_destination(
            batch_indices + (index_ops.make_constant_index(0),) * len(indices),
            x.shape,
            window,
            starts,
        )
        source: list[AffineExpr] = [index - first for index, first in zip(indices, origin)]
        in_window = scalar_ops.make_conjunction(
            [in_bounds, *map(scalar_ops.make_bounds_check, source, window)]
        )
        return scalar_ops.select(
            in_window,
            self.combine_update(x[indices], windows[(*batch_indices, *source)]),
            x[indices],
        )
