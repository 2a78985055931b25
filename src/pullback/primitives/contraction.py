"""The contraction primitive, which covers matmul, einsum, convolution and their transforms."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tuples import insert_item, take_items
from pullback.core.types import ArrayType, Shape
from pullback.eager.rules import EagerRules, is_small
from pullback.primitives.elementwise import accumulate, convert, imag, make_complex, real
from pullback.primitives.shapes import zeros

Labels = tuple[int, ...]
_MAX_SERIAL_BLAS_MACS = {"f": (1 << 13, 1 << 17, 1 << 17), "c": (1 << 11, 1 << 11, 1 << 15)}
"""By dtype kind, the most multiply-adds that OpenBLAS runs on one thread in dot, gemv and gemm."""
_MAX_BLAS_CALLS = 256
"""The largest batch to send to NumPy, which makes one BLAS call per matrix."""


@frozen
class WindowConstraint:
    """A sliding window, as an affine equation on one axis each of both operands and the result.

    Only terms with `sum(factor * index) == total` contribute. For a convolution the equation is
    `stride * out + dilation * tap - input_dilation * in == padding`. Its form is symmetric in the
    three arrays, so a convolution's gradients are contractions too.
    """

    labels: tuple[int, int, int]
    factors: tuple[int, int, int]
    total: int


@frozen
class Contract(Primitive, EagerRules):
    """`out[...] = sum(lhs[...] * rhs[...])` over the indices that satisfy `window_constraints`.

    Axes are labelled as in einsum, and `extents[label]` is a label's size. A label occurs in two or
    three of the arrays, or else in one array and one window constraint.
    """

    extents: Shape
    lhs: Labels
    rhs: Labels
    out: Labels
    window_constraints: tuple[WindowConstraint, ...] = ()
    reduced_precision: bool = False
    """Whether the user permits algorithms that have no componentwise error bound."""
    is_arithmetic = True

    def abstract_eval(self, lhs: ArrayType, rhs: ArrayType) -> ArrayType:
        assert lhs.dtype == rhs.dtype
        assert (lhs.shape, rhs.shape) == (self.get_shape(self.lhs), self.get_shape(self.rhs))
        return ArrayType(self.get_shape(self.out), lhs.dtype, lhs.weak_type and rhs.weak_type)

    def get_shape(self, labels: Labels) -> Shape:
        return take_items(self.extents, labels)

    @property
    def mac_count(self) -> int:
        """The approximate number of multiply-adds. Each window constraint eliminates one index."""
        eliminated_size = math.prod(
            max(*take_items(self.extents, constraint.labels), 1)
            for constraint in self.window_constraints
        )
        return math.prod(self.extents) // eliminated_size

    @property
    def reduction_size(self) -> int:
        """The product of the extents of the axes that are in `lhs` but not in the result."""
        return math.prod(self.extents[x] for x in self.lhs if x not in self.out)

    @property
    def batch_size(self) -> int:
        """The product of the extents of the batch axes, which all three arrays have."""
        return math.prod(self.extents[x] for x in self.out if x in self.lhs and x in self.rhs)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        is_supported = (
            not self.window_constraints
            and len(self.extents) <= 52
            and not dtypes.is_half(types[0].dtype)
        )
        suits_blas = self.reduction_size > 1 and self.batch_size <= _MAX_BLAS_CALLS
        max_macs = 1 << 17 if suits_blas else 1 << 13
        return is_supported and self.mac_count <= max_macs and is_small(*types)

    def impl(self, lhs: Values, rhs: Values) -> Values:
        # einsum does not call BLAS, whose threads would spin and compete with our thread pool.
        return np.einsum(lhs, self.lhs, rhs, self.rhs, self.out, order="C")  # type: ignore[no-any-return]

    def specialize_impl(self, x: ArrayType, y: ArrayType) -> Callable[[Values, Values], Values]:
        """Return a batched matmul if BLAS would run it on the calling thread, else `impl`."""
        lhs, rhs, out = self.lhs, self.rhs, self.out
        batch = [label for label in out if label in lhs and label in rhs]
        rows = [label for label in out if label not in rhs]
        columns = [label for label in out if label not in lhs]
        reduced = [label for label in lhs if label not in out]
        b, m, n, k = (
            math.prod(self.get_shape(tuple(part))) for part in (batch, rows, columns, reduced)
        )
        max_macs = _MAX_SERIAL_BLAS_MACS.get(x.dtype.kind, (0, 0, 0))[(m > 1) + (n > 1)]
        if k < 2 or not 1 < m * n * k <= max_macs:
            return self.impl
        prepare_lhs = _make_transpose_reshape(
            lhs, x.shape, batch + rows + reduced, (b, m, k)[not batch :]
        )
        prepare_rhs = _make_transpose_reshape(
            rhs, y.shape, batch + reduced + columns, (b, k, n)[not batch :]
        )
        product_labels = (*batch, *rows, *columns)
        shape, order = self.get_shape(product_labels), tuple(map(product_labels.index, out))
        # `dot` has less call overhead than `matmul`.
        multiply: Callable[..., Values] = np.matmul if batch else np.ndarray.dot
        if product_labels == out and shape == (b, m, n)[not batch :]:
            return (
                multiply
                if prepare_lhs is prepare_rhs is np.asarray
                else lambda p, q: multiply(prepare_lhs(p), prepare_rhs(q))
            )
        return lambda p, q: multiply(prepare_lhs(p), prepare_rhs(q)).reshape(shape).transpose(order)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (lhs, rhs), (dl, dr) = primals, tangents
        y = self(lhs, rhs)
        terms = [self(a, b) for a, b in ((dl, rhs), (lhs, dr)) if a is not None and b is not None]
        return y, accumulate(*terms) if len(terms) == 2 else terms[0]

    def transpose(self, ct: Array, lhs: Array | ArrayType, rhs: Array | ArrayType) -> list[Tangent]:
        if isinstance(rhs, Array):
            return [replace(self, lhs=self.out, out=self.lhs)(ct, rhs), None]
        if isinstance(lhs, Array):
            return [None, replace(self, rhs=self.out, out=self.rhs)(lhs, ct)]
        raise self._make_missing_rule_error("be transposed in both operands: it is not linear")

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        batch_label = len(self.extents)
        lhs, rhs = (
            labels if dim is None else insert_item(labels, dim, batch_label)
            for labels, dim in zip((self.lhs, self.rhs), dims)
        )
        extents, out = (*self.extents, axis.size), (batch_label, *self.out)
        return replace(self, extents=extents, lhs=lhs, rhs=rhs, out=out)(*args), 0

    def decompose(self, lhs: Array, rhs: Array) -> Array | None:
        if 0 in self.extents:
            return zeros(self.abstract_eval(lhs.aval, rhs.aval))
        if lhs.dtype.kind == "c":
            a, b, c, d = real(lhs), imag(lhs), real(rhs), imag(rhs)
            return make_complex(self(a, c) - self(b, d), self(a, d) + self(b, c))
        if lhs.dtype.itemsize < 4:  # Widening does not change how integers wrap.
            wide_dtype = dtypes.float32 if dtypes.is_inexact(lhs.dtype) else dtypes.int32
            return convert(self(convert(lhs, wide_dtype), convert(rhs, wide_dtype)), lhs.dtype)
        return None


def _make_transpose_reshape(
    labels: Labels, shape: Shape, target_labels: Sequence[int], target_shape: Shape
) -> Callable[[Values], Values]:
    """Return a function that permutes axes from `labels` to `target_labels`, then reshapes."""
    order = tuple(map(labels.index, target_labels))
    if take_items(shape, order) != target_shape:
        return lambda x: x.transpose(order).reshape(target_shape)
    return (
        np.asarray if tuple(target_labels) == labels else operator.methodcaller("transpose", order)
    )
