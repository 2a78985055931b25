"""Fully unrolled factorizations and solvers for small matrices.

Arrays here are [rows, columns, batch], so that the compiler vectorizes along the batch. Each step
operates on entire rows or blocks. Rows are selected by masks, which vectorize where gathers would
not.
"""

import math
from collections.abc import Callable, Sequence

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives.arithmetic import absolute, maximum, sqrt
from pullback.primitives.elementwise import convert, imag, select, where
from pullback.primitives.linalg.matrices import conj, get_nan, real
from pullback.primitives.linalg.scalarization import MapMatrices
from pullback.primitives.reductions import find_extremum_index, reduce
from pullback.primitives.shapes import (
    broadcast_to,
    expand_dims,
    full,
    iota,
    move_axis,
    reshape,
)
from pullback.primitives.slices import concatenate, pad_to_ranges, take_ranges

MAX_DIMENSION = 8
"""The largest dimension to unroll. Beyond it, compile time likely exceeds LAPACK's run time."""


def can_unroll(a: Array | ArrayType) -> bool:
    return a.size > 0 and max(a.shape[-2:]) <= MAX_DIMENSION


def apply_batched(algorithm: Callable[..., Sequence[Array]], *batches: Array) -> list[Array]:
    """Apply `algorithm`, from this module, to `batches`, whose batch axes come first."""
    batch = batches[0].shape[:-2]
    if not batch:
        return list(algorithm(*batches))
    flat = [reshape(x, (math.prod(batch), *x.shape[-2:])) for x in batches]
    if batches[0].dtype in (dtypes.float32, dtypes.float64):
        graph = trace_closed(algorithm, [x.aval.with_shape(x.shape[1:]) for x in flat])
        if MapMatrices.can_scalarize(graph):
            return [reshape(MapMatrices(graph)(*flat), batch + graph.out_types[0].shape)]
    batch_last = [move_axis(x, 0, 2) for x in flat]
    return [reshape(move_axis(y, 2, 0), batch + y.shape[:2]) for y in algorithm(*batch_last)]


class _Blocks:
    """`_Blocks(a)[i, j:]` is a block of each matrix. An integer keeps its axis, with size 1."""

    def __init__(self, a: Array) -> None:
        self.a = a

    def __getitem__(self, index: tuple[int | slice, int | slice]) -> Array:
        ranges = [range(size) for size in self.a.shape]
        for axis, part in enumerate(index):
            ranges[axis] = ranges[axis][slice(part, part + 1) if isinstance(part, int) else part]
        return take_ranges(self.a, ranges)


def _sum_rows(a: Array) -> Array:
    return expand_dims(reduce("add", a, [0]), [0])


def _multiply_row_by_matrix(row: Array, a: Array) -> Array:
    return _sum_rows(move_axis(row, 0, 1) * a)


def _concatenate_nonempty(parts: Sequence[Array], axis: int) -> Array:
    return concatenate([part for part in parts if part.size], axis)


def _compute_pivot_magnitude(z: Array) -> Array:
    """Return the magnitude by which LAPACK ranks pivot candidates: `|real(z)| + |imag(z)|`."""
    return absolute(real(z)) + absolute(imag(z)) if z.dtype.kind == "c" else absolute(z)


def _select_pivot(a: Array, column: int) -> tuple[Array, _Blocks, _Blocks]:
    """Swap the row of `a` with the largest element in `column` to the top.

    Return that row's original index, the row, and the rows below it.
    """
    blocks = _Blocks(a)
    if a.shape[0] == 1:
        return full(blocks[0, 0].aval.with_dtype(dtypes.int32), 0), blocks, _Blocks(blocks[1:, :])
    pivot_index = expand_dims(
        find_extremum_index("max", _compute_pivot_magnitude(blocks[:, column]), 0, dtypes.int32),
        [0],
    )
    is_pivot = iota(a.shape[0], 0, a.ndim) == pivot_index
    below = select(_Blocks(is_pivot)[1:, :], blocks[0, :], blocks[1:, :])
    return pivot_index, _Blocks(_sum_rows(where(is_pivot, a, 0))), _Blocks(below)


def lu(a: Array) -> list[Array]:
    """Return the packed L and U factors, then the row swaps and their permutation as columns."""
    m, n = a.shape[:2]
    row_indices = broadcast_to(iota(m, 0, a.ndim, a.dtype), (m, 1, *a.shape[2:]))
    a = concatenate([row_indices, a], 1)  # Column 0 tracks each row's original index.
    finished_rows, swaps = [], []
    for k in range(1, min(m, n) + 1):
        pivot_index, top, below = _select_pivot(a, k)
        # A zero pivot has only zeros below it.
        factors = below[:, k] / where(top[0, k] == 0, 1, top[0, k])
        a = concatenate([below[:, :k], factors, below[:, k + 1 :] - factors * top[0, k + 1 :]], 1)
        finished_rows.append(top.a)
        swaps.append(pivot_index + (k - 1))
    augmented = _Blocks(_concatenate_nonempty([*finished_rows, a], 0))
    return [augmented[:, 1:], concatenate(swaps, 0), convert(real(augmented[:, 0]), dtypes.int32)]


def solve(a: Array, b: Array) -> list[Array]:
    """Solve by Gaussian elimination of [a b] with partial pivoting, then back substitution.

    The row order is not returned, so pairwise exchanges select the pivot. They need no reductions,
    and are twice as fast as `_select_pivot` on a large batch.
    """
    system = _Blocks(concatenate([a, b], 1))
    remaining, equations = [_Blocks(system[i, :]) for i in range(a.shape[0])], []
    while remaining:
        top, others = remaining[0], []
        for row in remaining[1:]:
            is_larger = _compute_pivot_magnitude(row[0, 0]) > _compute_pivot_magnitude(top[0, 0])
            others.append(_Blocks(select(is_larger, top.a, row.a)))
            top = _Blocks(select(is_larger, row.a, top.a))
        remaining = [_Blocks(row[0, 1:] - row[0, 0] / top[0, 0] * top[0, 1:]) for row in others]
        equations.append(top)
    x: list[Array] = []
    for equation in reversed(equations):
        residual = equation[0, len(x) + 1 :]
        for j, x_j in enumerate(x, 1):
            residual = residual - equation[0, j] * x_j
        x.insert(0, residual / equation[0, 0])
    return [concatenate(x, 0)]


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> list[Array]:
    """Solve a triangular system by column-oriented forward or back substitution."""
    n, matrix, x = a.shape[0], _Blocks(a), []
    for k in range(n) if lower else reversed(range(n)):
        rest = _Blocks(b)
        row = rest[0 if lower else k, :]
        x.append(row if unit_diagonal else row / matrix[k, k])
        b = (
            rest[1:, :] - matrix[k + 1 :, k] * x[-1]
            if lower
            else rest[:k, :] - matrix[:k, k] * x[-1]
        )
    return [concatenate(x if lower else x[::-1], 0)]


def cholesky(a: Array) -> list[Array]:
    """Factor `a` by the outer-product Cholesky algorithm, reading only the lower triangle."""
    n, factor_columns = a.shape[0], []
    for k in range(n):
        trailing = _Blocks(a)
        root = convert(sqrt(pivot := real(trailing[0, 0])), a.dtype)
        below = trailing[1:, 0] / root
        a = trailing[1:, 1:] - below * conj(move_axis(below, 0, 1))
        column = _concatenate_nonempty([root, below], 0)
        ranges = [range(k, n), *map(range, column.shape[1:])]
        factor_columns.append(pad_to_ranges(column, ranges, (n, *column.shape[1:])))
    # A non-positive pivot makes all later ones invalid, so only the last is checked.
    is_valid = (pivot > 0) | (iota(n, 0, a.ndim) < iota(n, 1, a.ndim))
    return [where(is_valid, concatenate(factor_columns, 1), get_nan(a.dtype))]


def householder(a: Array) -> list[Array]:
    """Return real QR in LAPACK's storage: R above the Householder vectors, and a row of factors.

    Each step operates on entire columns, so only the column count must be small.
    """
    row, finished_columns, factors = iota(a.shape[0], 0, a.ndim), [], []
    for k in range(min(a.shape[:2])):
        column, trailing = _Blocks(a)[:, 0], _Blocks(a)[:, 1:]
        head, tail = _Blocks(a)[k, 0], where(row > k, column, 0)
        largest = expand_dims(reduce("max", absolute(tail), [0]), [0])
        scale = maximum(largest, absolute(head))  # Keeps the squares in range.
        scaled = where(row >= k, column, 0) / scale
        norm = scale * sqrt(_sum_rows(scaled * scaled))
        needs_reflection = largest != 0
        # -0 is negative.
        diagonal = where(needs_reflection, where(1 / head < 0, norm, -norm), head)
        factors.append(where(needs_reflection, (diagonal - head) / diagonal, 0))
        v = where(row == k, 1, tail / where(needs_reflection, head - diagonal, 1))
        finished_columns.append(where(row < k, column, where(row == k, diagonal, v)))
        a = where(row < k, trailing, trailing - factors[-1] * v * _sum_rows(v * trailing))
    return [_concatenate_nonempty([*finished_columns, a], 1), concatenate(factors, 1)]


def compute_triangular_adjugate(u: Array) -> list[Array]:
    """Return det(u) * inverse(u) from the upper triangle, without division: `u` may be singular.

    The adjugate of [[d, r], [0, t]] is [[det(t), -r @ adj(t)], [0, d * adj(t)]].
    """
    n, matrix = u.shape[0], _Blocks(u)
    determinant = matrix[n - 1, n - 1]
    adjugate = full(determinant.aval, 1)
    for k in reversed(range(n - 1)):
        top = concatenate([determinant, -_multiply_row_by_matrix(matrix[k, k + 1 :], adjugate)], 1)
        left = full(matrix[k + 1 :, k].aval, 0)
        adjugate = concatenate([top, concatenate([left, matrix[k, k] * adjugate], 1)], 0)
        determinant = matrix[k, k] * determinant
    return [adjugate]
