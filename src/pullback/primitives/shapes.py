"""Primitives that rearrange or repeat elements, and the functions that apply them."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Concrete, Scalar, Values, make_scalar
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Primitive, Tangent
from pullback.core.tuples import insert_item, invert_permutation, remove_items, take_items
from pullback.core.types import ArrayType, Shape, broadcast_shapes, format_shape
from pullback.eager.rules import EagerRules
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, Indices, Operand, memoize_exprs


@frozen
class Reshape(Linear, EagerRules):
    shape: Shape
    is_always_exact = returns_contiguous_array = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        assert math.prod(self.shape) == x.size
        return x.with_shape(self.shape)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True  # The result aliases the operand.

    def impl(self, x: Values) -> Values:
        return x.reshape(self.shape)

    def specialize_impl(self, x: ArrayType) -> Callable[[Values], Values]:
        return operator.methodcaller("reshape", self.shape)

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [reshape(ct, x.shape)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return reshape(move_batch_to_front(axis, args[0], dims[0]), (axis.size, *self.shape)), 0

    def lower(self, indices: Indices, x: Operand) -> Expr:
        return x[_reshape_indices(indices, self.shape, x.shape)]


@memoize_exprs
def _reshape_indices(indices: Indices, shape: Shape, source_shape: Shape) -> Indices:
    """Return the position in `source_shape` of the element at `indices` of `shape`."""
    source: list[AffineExpr] = []
    for old, new in match_reshape_axes(source_shape, shape):
        source += index_ops.unflatten(
            index_ops.flatten(indices[new], shape[new]), source_shape[old]
        )
    return tuple(source)


def match_reshape_axes(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Split the axes of `old` and `new` into the smallest pairs of groups of equal size."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        start = i, j
        if old[i : i + 1] == (1,):
            i += 1
        elif new[j : j + 1] == (1,):
            j += 1
        else:
            old_size, new_size, i, j = old[i], new[j], i + 1, j + 1
            while old_size != new_size:
                if old_size < new_size:
                    old_size, i = old_size * old[i], i + 1
                else:
                    new_size, j = new_size * new[j], j + 1
        groups.append((slice(start[0], i), slice(start[1], j)))
    return groups


@frozen
class Transpose(Linear, EagerRules):
    order: tuple[int, ...]
    is_always_exact = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(take_items(x.shape, self.order))

    def impl(self, x: Values) -> Values:
        return x.transpose(self.order)

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [transpose(ct, invert_permutation(self.order))]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        batch_dim = get_batch_dim(dims)
        return transpose(args[0], (batch_dim, *shift_axes(self.order, batch_dim))), 0

    def lower(self, indices: Indices, x: Operand) -> Expr:
        return x[take_items(indices, invert_permutation(self.order))]


@frozen
class Broadcast(Linear, EagerRules):
    """Broadcasts an array to `shape`, by NumPy's rules."""

    shape: Shape
    is_always_exact = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        if x.shape and broadcast_shapes(x.shape, self.shape) != self.shape:
            raise make_error(ValueError, f"Cannot broadcast {x} to {format_shape(self.shape)}.")
        return x.with_shape(self.shape)

    def impl(self, x: Values) -> Values:
        result = np.empty(self.shape, x.dtype)
        result[...] = x
        return result

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        # An import cycle: `Broadcast` and a sum are each other's transpose.
        from pullback.primitives.reductions import sum_to

        return [sum_to(ct, x.shape)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        x = align_batched(args[0], get_batch_dim(dims), len(self.shape))
        return broadcast_to(x, (axis.size, *self.shape)), 0

    def lower(self, indices: Indices, x: Operand) -> Expr:
        return broadcast_element(x, indices)


def broadcast_element(x: Operand, indices: Indices) -> Expr:
    """Return the element at `indices` of `x` broadcast to a larger shape."""
    return x[_broadcast_indices(indices, x.shape)]


@memoize_exprs
def _broadcast_indices(indices: Indices, source_shape: Shape) -> Indices:
    pairs = zip(source_shape, indices[len(indices) - len(source_shape) :])
    return tuple([index_ops.make_constant_index(0) if size == 1 else i for size, i in pairs])


@frozen
class Iota(Primitive, EagerRules):
    """The vector `[0, 1, ..., size - 1]`."""

    size: int
    dtype: DType
    is_always_exact = True

    def abstract_eval(self) -> ArrayType:
        return ArrayType((self.size,), self.dtype)

    def impl(self) -> Values:
        return np.arange(self.size).astype(self.dtype)

    def lower(self, indices: Indices) -> Expr:
        value = scalar_ops.convert(indices[0], dtypes.to_real(self.dtype))
        if self.dtype.kind != "c":
            return value
        return scalar_ops.apply(
            "complex", value, scalar_ops.constant(0, value.dtype), dtype=self.dtype
        )


@frozen
class Empty(Primitive):
    """An array that is overwritten before it is read, so compiled code leaves it uninitialized."""

    aval: ArrayType

    def abstract_eval(self) -> ArrayType:
        return self.aval

    def impl(self) -> Values:
        return np.zeros(self.aval.shape, dtypes.get_storage_dtype(self.aval.dtype))


def reshape(x: Array, shape: Iterable[int]) -> Array:
    shape = tuple(shape)
    return x if shape == x.aval.shape else Reshape(shape)(x)


def transpose(x: Array, order: Iterable[int]) -> Array:
    order = tuple(order)
    return x if order == tuple(range(len(order))) else Transpose(order)(x)


def broadcast_to(x: Array, shape: Iterable[int]) -> Array:
    shape = tuple(shape)
    return x if shape == x.aval.shape else Broadcast(shape)(x)


def move_axis(x: Array, source: int, destination: int) -> Array:
    return transpose(x, insert_item(remove_items(range(x.ndim), [source]), destination, source))


def expand_dims(x: Array, axes: Sequence[int]) -> Array:
    """Return `x` with an axis of size 1 at each of `axes`, which are axes of the result."""
    sizes = iter(x.shape)
    return reshape(x, (1 if axis in axes else next(sizes) for axis in range(x.ndim + len(axes))))


def full(aval: ArrayType, value: Scalar) -> Array:
    if aval.dtype == dtypes.float0:
        return Concrete(aval, np.zeros(aval.shape, dtypes.float0))
    return broadcast_to(make_scalar(value, aval.dtype, aval.weak_type), aval.shape)


def zeros(aval: ArrayType) -> Array:
    return full(aval, 0)


def instantiate_zeros(tangent: Tangent, aval: ArrayType) -> Array:
    """Return `tangent`, with a symbolic zero materialized for a primal of type `aval`."""
    return zeros(aval.to_tangent_aval()) if tangent is None else tangent


def iota(size: int, axis: int = 0, ndim: int = 1, dtype: DType = dtypes.int32) -> Array:
    """Return `arange(size)` along `axis`, shaped to broadcast against an array of rank `ndim`."""
    return reshape(Iota(size, dtype)(), (size if i == axis else 1 for i in range(ndim)))


def get_batch_dim(dims: Sequence[Dim]) -> int:
    """Return the batch dimension of a primitive's first operand, which must be batched."""
    assert dims[0] is not None
    return dims[0]


def shift_axes(axes: Iterable[int], batch_dim: int) -> tuple[int, ...]:
    """Return the positions of the unbatched `axes` once an axis is inserted at `batch_dim`."""
    return tuple(axis + (axis >= batch_dim) for axis in axes)


def move_batch_to_front(axis: Axis, x: Array, dim: Dim) -> Array:
    """Move the batch dimension `dim` of `x` to axis 0, or broadcast `x` if `dim` is None."""
    return broadcast_to(x, (axis.size, *x.shape)) if dim is None else move_axis(x, dim, 0)


def align_batched(x: Array, dim: Dim, ndim: int) -> Array:
    """Move the batch dimension `dim` to axis 0, and pad the unbatched rank of `x` to `ndim`."""
    if dim is None:
        return x
    x = move_axis(x, dim, 0)
    return reshape(x, (x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]))


def suggest_shape(shape: Shape, requested: Shape) -> str:
    """Return the fix for reshaping `shape` to `requested`: the shapes that differ in one size."""
    if requested.count(-1) > 1 or min(requested, default=0) < -1:
        return "One size may be -1, and the others must be 0 or more."
    element_count, candidates = math.prod(shape), []
    for axis in reversed(range(len(requested))):
        other_sizes = [*requested[:axis], *requested[axis + 1 :]]
        if -1 in requested[axis + 1 :]:  # A size before -1 is usually the operand's.
            size = shape[axis] if axis < len(shape) else 0
        else:  # A -1 before it usually stands for the operand's size on that axis.
            sizes = [
                n if n >= 0 else math.prod(shape[i : i + 1]) for i, n in enumerate(other_sizes)
            ]
            size = element_count // (math.prod(sizes) or 1)
        product = size * math.prod(other_sizes)
        if product == element_count or (product < 0 and element_count % product == 0):
            candidates.append(format_shape((*requested[:axis], size, *requested[axis + 1 :])))
    if candidates:
        return f"With one size changed, {' or '.join(candidates[:3])} fits."
    if -1 in requested:
        return f"The product of the sizes other than -1 must divide {element_count}."
    return f"The sizes multiply to {math.prod(requested)}, but must multiply to {element_count}."
