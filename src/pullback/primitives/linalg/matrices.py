"""Matrix algebra on the last two axes of an array, for use in derivative rules."""

import functools
import math
from collections.abc import Sequence

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.types import ArrayType, Shape
from pullback.primitives import arithmetic, elementwise
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import accumulate, convert, where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import broadcast_to, iota, move_axis, reshape
from pullback.primitives.slices import take_range


def get_nan(dtype: DType) -> complex:
    return complex(math.nan, math.nan) if dtype.kind == "c" else math.nan


def conj(x: Array) -> Array:
    return arithmetic.conj(x) if x.dtype.kind == "c" else x


def real(x: Array) -> Array:
    return elementwise.real(x) if x.dtype.kind == "c" else x


def to_double_precision(x: Array) -> Array:
    """Return `x` as float64 or complex128, even where the dialect narrows those dtypes."""
    return convert(x, dtypes.complex128 if x.dtype.kind == "c" else dtypes.float64)


def matrix_transpose(a: Array) -> Array:
    return move_axis(a, a.ndim - 1, a.ndim - 2)


def adjoint(a: Array) -> Array:
    return conj(matrix_transpose(a))


def hermitian_part(a: Array) -> Array:
    return (a + adjoint(a)) * 0.5


def matmul(*factors: Array) -> Array:
    """Return the left-to-right matrix product of `factors`, which have the same batch axes."""

    def multiply_pair(a: Array, b: Array) -> Array:
        *batch, i, j, k = range(a.ndim + 1)
        extents = (*a.shape, b.shape[-1])
        return Contract(extents, (*batch, i, j), (*batch, j, k), (*batch, i, k))(a, b)

    return functools.reduce(multiply_pair, factors)


def sum_tangents(terms: Sequence[Array]) -> Array:
    """Return the sum of one or more tangent `terms`."""
    return functools.reduce(accumulate, terms)


def make_diagonal_offsets(shape: Shape) -> Array:
    """Return each element's diagonal offset, which is its column index minus its row index."""
    ndim = len(shape)
    return iota(shape[-1], ndim - 1, ndim) - iota(shape[-2], ndim - 2, ndim)


def identity(aval: ArrayType) -> Array:
    return broadcast_to(convert(make_diagonal_offsets(aval.shape) == 0, aval.dtype), aval.shape)


def tril(a: Array, k: int = 0) -> Array:
    return where(make_diagonal_offsets(a.shape) <= k, a, 0)


def triu(a: Array, k: int = 0) -> Array:
    return where(make_diagonal_offsets(a.shape) >= k, a, 0)


def diagonal_part(a: Array) -> Array:
    return where(make_diagonal_offsets(a.shape) == 0, a, 0)


def diagonal(a: Array) -> Array:
    """Return the diagonals of the square matrices `a`, as vectors."""
    n = a.shape[-1]
    return take_range(reshape(a, (*a.shape[:-2], n * n)), a.ndim - 2, range(0, n * n, n + 1))


def slice_rows(a: Array, start: int | None, stop: int | None) -> Array:
    return take_range(a, a.ndim - 2, range(a.shape[-2])[start:stop])


def slice_columns(a: Array, start: int | None, stop: int | None) -> Array:
    return take_range(a, a.ndim - 1, range(a.shape[-1])[start:stop])


def as_row(v: Array) -> Array:
    return reshape(v, (*v.shape[:-1], 1, v.shape[-1]))


def as_column(v: Array) -> Array:
    return reshape(v, (*v.shape, 1))


def sum_columns(a: Array) -> Array:
    return reduce("add", a, [a.ndim - 2])


def inner_product(a: Array, b: Array) -> Array:
    """Return the sum of `a * b` over each pair of matrices, without conjugation."""
    return reduce("add", a * b, [a.ndim - 2, a.ndim - 1])


def permute_rows(a: Array, order: Array) -> Array:
    """Return matrices whose row `i` is row `order[..., i]` of `a`."""
    batch = [iota(size, axis, order.ndim) for axis, size in enumerate(a.shape[:-2])]
    gather = Gather(tuple(range(a.ndim - 1)), (*[1] * (a.ndim - 1), a.shape[-1]))
    return reshape(gather(a, *batch, order), a.shape)
