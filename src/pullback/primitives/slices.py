"""Primitives that slice, pad and concatenate arrays at static offsets."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from pullback.core import allocator
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Primitive, Tangent
from pullback.core.tuples import insert_item, replace_item
from pullback.core.types import ArrayType, Shape
from pullback.eager.rules import EagerRules
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Expr, Indices, Operand
from pullback.primitives.shapes import (
    expand_dims,
    get_batch_dim,
    instantiate_zeros,
    move_batch_to_front,
    reshape,
)


def _to_slices(ranges: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in ranges)


@frozen
class Slice(Linear, EagerRules):
    """The elements at `ranges`, one for each axis. A negative step reverses."""

    ranges: tuple[range, ...]
    is_always_exact = returns_contiguous_array = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(map(len, self.ranges))

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True  # Otherwise iterating over a large array would compile once per index.

    def impl(self, x: Values) -> Values:
        # A view would keep all of `x` alive.
        return allocator.copy_array(x[_to_slices(self.ranges)])

    def specialize_impl(self, x: ArrayType) -> Callable[[Values], Values]:
        index = _to_slices(self.ranges)
        if x.nbytes < allocator.MIN_POOLED_BYTES:
            return lambda values: values[index].copy()
        return lambda values: allocator.copy_array(values[index])

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [pad_to_ranges(ct, self.ranges, x.shape)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return Slice(insert_item(self.ranges, get_batch_dim(dims), range(axis.size)))(
            *args
        ), get_batch_dim(dims)

    def lower(self, indices: Indices, x: Operand) -> Expr:
        return x[tuple(index * r.step + r.start for index, r in zip(indices, self.ranges))]


@frozen
class Pad(Linear, EagerRules):
    """The transpose of `Slice`: zeros of `shape`, with the operand's elements at `ranges`."""

    ranges: tuple[range, ...]
    shape: Shape
    is_always_exact = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.shape)

    def impl(self, x: Values) -> Values:
        result = np.zeros(self.shape, x.dtype)
        result[_to_slices(self.ranges)] = x
        return result

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [take_ranges(ct, self.ranges)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        batch_dim = get_batch_dim(dims)
        ranges = insert_item(self.ranges, batch_dim, range(axis.size))
        return Pad(ranges, insert_item(self.shape, batch_dim, axis.size))(*args), batch_dim

    def lower(self, indices: Indices, x: Operand) -> Expr:
        zero = scalar_ops.constant(0, x.dtype)
        if 0 in x.shape:
            return zero
        source, in_bounds = [], []
        for index, r in zip(indices, self.ranges):
            distance, step = (index - r.start) * (1 if r.step > 0 else -1), abs(r.step)
            source.append(index_ops.divide(distance, step))
            in_bounds.append(scalar_ops.make_bounds_check(distance, (len(r) - 1) * step + 1))
            in_bounds.append(scalar_ops.make_bounds_check(index_ops.remainder(distance, step), 1))
        condition = scalar_ops.make_conjunction(in_bounds)
        if condition is scalar_ops.FALSE:
            return zero
        return scalar_ops.select(condition, x[tuple(source)], zero)


@frozen
class Concatenate(Primitive, EagerRules):
    axis: int
    is_always_exact = True

    def abstract_eval(self, *parts: ArrayType) -> ArrayType:
        shape = replace_item(
            parts[0].shape, self.axis, sum(part.shape[self.axis] for part in parts)
        )
        return ArrayType(shape, parts[0].dtype, all(part.weak_type for part in parts))

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True  # It only copies memory.

    def impl(self, *parts: Values) -> Values:
        return np.concatenate(parts, self.axis)

    def specialize_impl(self, *parts: ArrayType) -> Callable[..., Values]:
        result_type = self.abstract_eval(*parts)
        if result_type.nbytes < allocator.MIN_POOLED_BYTES:
            return self.impl
        spans = self.get_spans(part.shape for part in parts)
        destinations = [(*[slice(None)] * self.axis, *_to_slices((span,))) for span in spans]

        def concatenate_large(*xs: Values) -> Values:
            result = allocator.empty(result_type.shape, xs[0].dtype)
            for destination, x in zip(destinations, xs):
                allocator.copy_into(result[destination], x)
            return result

        return concatenate_large

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        return self(*primals), self(
            *[instantiate_zeros(dx, x.aval) for x, dx in zip(primals, tangents)]
        )

    def transpose(self, ct: Array, *parts: Array | ArrayType) -> list[Tangent]:
        return [
            take_range(ct, self.axis, span) if isinstance(part, ArrayType) else None
            for part, span in zip(parts, self.get_spans(part.shape for part in parts))
        ]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return Concatenate(self.axis + 1)(
            *[move_batch_to_front(axis, x, d) for x, d in zip(args, dims)]
        ), 0

    def lower(self, indices: Indices, *parts: Operand) -> Expr:
        index, result = indices[self.axis], None
        for part, span in zip(parts, self.get_spans(part.shape for part in parts)):
            if span and (result is None or span.start <= index.high):
                value = part[replace_item(indices, self.axis, index - span.start)]
                result = scalar_ops.select(
                    scalar_ops.make_nonnegative_check(index - span.start), value, result or value
                )
        assert result is not None
        return result

    def get_spans(self, shapes: Iterable[Shape]) -> list[range]:
        """Return the range of indices along `axis` that each operand occupies in the result."""
        ends = [0, *accumulate(shape[self.axis] for shape in shapes)]
        return list(map(range, ends, ends[1:]))


def _normalize_ranges(ranges: Iterable[range]) -> tuple[range, ...]:
    """Return equal ranges whose start and stop are also valid as slice bounds."""
    return tuple(
        r if len(r) > 1 else range(r.start, r.start + 1) if r else range(0) for r in ranges
    )


def take_ranges(x: Array, ranges: Iterable[range]) -> Array:
    """Return the elements of `x` at `ranges`, which must be in bounds."""
    ranges = _normalize_ranges(ranges)
    return x if ranges == tuple(map(range, x.shape)) else Slice(ranges)(x)


def take_range(x: Array, axis: int, positions: range) -> Array:
    return take_ranges(x, replace_item(list(map(range, x.shape)), axis, positions))


def pad_to_ranges(x: Array, ranges: Iterable[range], shape: Shape) -> Array:
    """Return zeros of `shape`, with the elements of `x` at `ranges`."""
    ranges = _normalize_ranges(ranges)
    return x if ranges == tuple(map(range, shape)) else Pad(ranges, shape)(x)


def reverse(x: Array, axes: Sequence[int]) -> Array:
    return take_ranges(x, (range(n)[:: -1 if i in axes else 1] for i, n in enumerate(x.shape)))


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)


def interleave(even: Array, odd: Array, axis: int) -> Array:
    """Alternate the elements of `even` and `odd` along `axis`. `even` may be longer by one."""
    count = odd.shape[axis]
    columns = [expand_dims(take_range(x, axis, range(count)), [axis + 1]) for x in (even, odd)]
    interleaved = reshape(concatenate(columns, axis + 1), replace_item(odd.shape, axis, 2 * count))
    if even.shape[axis] == count:
        return interleaved
    return concatenate([interleaved, take_range(even, axis, range(count, count + 1))], axis)
