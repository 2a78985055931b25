"""Reduction and prefix scan primitives."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tracing import KnownSum
from pullback.core.tuples import merge, remove_items, replace_item
from pullback.core.types import ArrayType, Shape
from pullback.eager.rules import EagerRules, is_small
from pullback.expr import scalar_ops
from pullback.expr.nodes import Expr, Indices, Operand
from pullback.primitives import arithmetic
from pullback.primitives.associative_scan import Leaves, compute_prefix_scan
from pullback.primitives.derivative_rules import DerivativeOverride
from pullback.primitives.elementwise import (
    Elementwise,
    apply_by_parts,
    convert,
    pass_through,
    where,
)
from pullback.primitives.shapes import (
    broadcast_to,
    expand_dims,
    full,
    get_batch_dim,
    instantiate_zeros,
    iota,
    reshape,
    shift_axes,
    transpose,
)
from pullback.primitives.slices import concatenate, take_range

COMBINERS: dict[str, Elementwise] = {
    op.name: op
    for op in (
        arithmetic.add, arithmetic.mul, arithmetic.maximum, arithmetic.minimum,
        arithmetic.bit_and, arithmetic.bit_or, arithmetic.bit_xor,
    )
}  # fmt: skip
"""The associative and commutative operations, keyed by the name that an `op` field holds."""
_MAX_NUMPY_INNER_LOOPS, _MAX_NUMPY_SCAN_ELEMENTS = 1024, 4096
"""Compiled code is much faster than NumPy beyond this many inner loops, or scan elements."""
_MAX_DOUBLING_SCAN_LENGTH = 256
"""The longest `cumprod` to differentiate by a Hillis-Steele scan: more work, but fewer steps."""


def get_ufunc(op: str) -> np.ufunc:
    function = COMBINERS[op].numpy
    assert isinstance(function, np.ufunc)
    return function


def _get_accumulator_dtype(op: str, dtype: dtypes.DType) -> dtypes.DType:
    """Return NumPy's accumulator dtype. On most axes it adds serially, so errors grow."""
    if op == "add" and dtypes.is_inexact(dtype):
        return dtypes.complex128 if dtype.kind == "c" else dtypes.float64
    return dtypes.get_compute_dtype(dtype)


@frozen
class Reduce(Primitive, EagerRules):
    op: str
    axes: tuple[int, ...]
    is_arithmetic = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return COMBINERS[self.op].abstract_eval(x, x).with_shape(remove_items(x.shape, self.axes))

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        """Whether NumPy needs few inner loops. Each spans trailing axes, all reduced or all not."""
        non_unit_axes = [(n, axis in self.axes) for axis, n in enumerate(types[0].shape) if n != 1]
        outer = itertools.dropwhile(
            lambda pair: pair[1] == non_unit_axes[-1][1], reversed(non_unit_axes)
        )
        return (
            is_small(*types, *results) and math.prod(n for n, _ in outer) <= _MAX_NUMPY_INNER_LOOPS
        )

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return not dtypes.is_inexact(types[0].dtype)

    def specialize_impl(self, x: ArrayType) -> Callable[[Values], Values]:
        combine, axes, dtype = (
            get_ufunc(self.op).reduce,
            self.axes,
            _get_accumulator_dtype(self.op, x.dtype),
        )
        if x.size:
            return lambda values: combine(values, axes, dtype)
        return lambda _: np.full(
            remove_items(x.shape, axes), scalar_ops.get_identity(self.op, dtype), dtype
        )

    impl = EagerRules.run_specialized_impl

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (x,), (dx,) = primals, tangents
        assert dx is not None
        y, reduce_sum = self(x), Reduce("add", self.axes)
        if self.op == "add" or x.size == 0:
            return y, reduce_sum(dx)
        if self.op == "mul":
            return y, reduce_sum(dx * self._compute_exclusive_products(x))
        is_extremum = x == expand_dims(y, self.axes)  # Ties split the tangent equally.
        return y, reduce_sum(where(is_extremum, dx, 0)) / reduce_sum(convert(is_extremum, x.dtype))

    def _compute_exclusive_products(self, x: Array) -> Array:
        """Return each element's product of all others, without dividing by a possible 0."""
        order = (*remove_items(range(x.ndim), self.axes), *self.axes)
        permuted, last_axis = transpose(x, order), x.ndim - len(self.axes)
        rows = reshape(
            permuted, (*permuted.shape[:last_axis], math.prod(permuted.shape[last_axis:]))
        )
        before, after = (
            Cumulative("mul", last_axis, reverse)(shift_along_axis(rows, last_axis, 1, reverse, 1))
            for reverse in (False, True)
        )
        return transpose(reshape(before * after, permuted.shape), np.argsort(order).tolist())

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        if self.op != "add":
            raise self._make_missing_rule_error("be transposed: it is not linear")
        return [broadcast_to(expand_dims(ct, self.axes) if ct.ndim else ct, x.shape)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        batch_dim = get_batch_dim(dims)
        result = Reduce(self.op, shift_axes(self.axes, batch_dim))(*args)
        return result, batch_dim - sum(a < batch_dim for a in self.axes)

    def decompose(self, x: Array) -> Array | None:
        if x.size == 0:
            return full(self.abstract_eval(x.aval), scalar_ops.get_identity(self.op, x.dtype))
        if x.dtype.kind == "c" and self.op != "add":
            for axis in self.axes:
                scanned = Cumulative(self.op, axis, reverse=True)(x)
                x = take_range(scanned, axis, range(1))
            return reshape(x, remove_items(x.shape, self.axes))
        return _decompose_by_dtype(self, x)

    def lower(self, indices: Indices, x: Operand) -> Expr:
        is_reduced = [axis in self.axes for axis in range(len(x.shape))]
        extents = [x.shape[axis] for axis in self.axes]
        return scalar_ops.build_reduction(
            self.op, extents, indices, lambda k: x[tuple(merge(is_reduced, indices, k))]
        )


def _decompose_by_dtype(primitive: Primitive, x: Array) -> Array | None:
    """Apply `primitive` to a complex `x` by parts, or to a 16-bit `x` in float32."""
    if x.dtype.kind == "c":
        return apply_by_parts(primitive)(x)
    return (
        convert(primitive(convert(x, dtypes.float32)), x.dtype) if dtypes.is_half(x.dtype) else None
    )


@frozen
class Cumulative(Primitive, EagerRules):
    """An inclusive prefix scan with `op` along `axis`, from the end if `reverse`."""

    op: str
    axis: int
    reverse: bool = False
    is_arithmetic = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return COMBINERS[self.op].abstract_eval(x, x)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return is_small(*types, max_elements=_MAX_NUMPY_SCAN_ELEMENTS)

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return not dtypes.is_inexact(types[0].dtype)

    def specialize_impl(self, x: ArrayType) -> Callable[[Values], Values]:
        scan, axis, dtype = (
            get_ufunc(self.op).accumulate,
            self.axis,
            _get_accumulator_dtype(self.op, x.dtype),
        )
        if not self.reverse:
            return lambda values: scan(values, axis, dtype)
        order = (slice(None),) * axis + (slice(None, None, -1),)
        return lambda values: scan(values[order], axis, dtype)[order]

    impl = EagerRules.run_specialized_impl

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (x,), (dx,) = primals, tangents
        assert dx is not None
        if self.op == "add":
            return self(x), self(dx)

        def combine_duals(earlier: Leaves, later: Leaves) -> Leaves:
            y, dy = COMBINERS[self.op].jvp(*zip(earlier, later))
            return [y, instantiate_zeros(dy, y.aval)]

        size, pair = x.shape[self.axis], [x, dx]
        # This order splits ties as JAX does.
        if self.op != "mul" or size > _MAX_DOUBLING_SCAN_LENGTH:
            return self(x), compute_prefix_scan(combine_duals, pair, self.axis, self.reverse)[1]
        for distance in (1 << bit for bit in range(max(size - 1, 0).bit_length())):
            shifted_pair = [
                shift_along_axis(y, self.axis, distance, self.reverse, n)
                for y, n in zip(pair, (1, 0))
            ]
            pair = combine_duals(shifted_pair, pair)
        return self(x), pair[1]

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        if self.op != "add":
            raise self._make_missing_rule_error("be transposed: it is not linear")
        return [Cumulative("add", self.axis, not self.reverse)(ct)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        (scan_axis,) = shift_axes([self.axis], get_batch_dim(dims))
        return Cumulative(self.op, scan_axis, self.reverse)(*args), get_batch_dim(dims)

    def decompose(self, x: Array) -> Array | None:
        if x.dtype.kind == "c" and self.op != "add":
            step = COMBINERS[self.op].bind
            return compute_prefix_scan(
                lambda a, b: list(step(*a, *b)), [x], self.axis, self.reverse
            )[0]
        return _decompose_by_dtype(self, x)


def shift_along_axis(x: Array, axis: int, distance: int, reverse: bool, fill: float) -> Array:
    """Shift `x` by `distance` along `axis`, towards index 0 if `reverse`, padding with `fill`."""
    size = x.shape[axis]
    distance = min(distance, size)
    padding = full(x.aval.with_shape(replace_item(x.shape, axis, distance)), fill)
    if reverse:
        return concatenate([take_range(x, axis, range(distance, size)), padding], axis)
    return concatenate([padding, take_range(x, axis, range(size - distance))], axis)


prefer_first = DerivativeOverride(
    "prefer_first", "f", pass_through, [pass_through, None], formula=pass_through
)
"""A `KnownSum`, and the same sum as written. The compiler takes the second if it is nearly free."""


def reduce(op: str, x: Array, axes: Iterable[int]) -> Array:
    axes = tuple(sorted(axes))
    known: KnownSum | None = getattr(x, "known_sum", None)
    if known and not known.is_trace and op == "add" and x.ndim - 1 in axes:
        for total in known.compute():
            total = reshape(convert(total, x.dtype, x.weak_type), x.shape[:-1])
            return reduce(op, prefer_first(total, Reduce(op, axes[-1:])(x)), axes[:-1])
    return Reduce(op, axes)(x) if axes else x


def sum_to(x: Array, shape: Shape) -> Array:
    """Sum `x` over the axes that `shape` lacks or has as 1. This transposes broadcasting."""
    if x.aval.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return reshape(reduce("add", x, axes), shape)


def find_extremum_index(op: str, x: Array, axis: int, dtype: dtypes.DType) -> Array:
    """Return the first index of the `op` ("max" or "min") along `axis`, or of the first NaN."""
    extremum, size = expand_dims(reduce(op, x, [axis]), [axis]), x.shape[axis]
    is_extremum = (x == extremum) | (x != x) if dtypes.is_inexact(x.dtype) else x == extremum
    return reduce("min", where(is_extremum, iota(size, axis, x.ndim, dtype), size - 1), [axis])
