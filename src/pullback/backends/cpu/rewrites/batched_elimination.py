"""Gaussian elimination on a batch of medium-sized matrices, vectorized across the batch.

For these sizes LAPACK's call overhead exceeds the factorization time, and full unrolling generates
too much code. Arrays have shape [groups, rows, columns, vector_width], so that a group stays in
cache for all steps. Every step updates entire matrices, and a select preserves the finished
elements: a zero multiplier would not, since 0 * inf is NaN.
"""

import math
from collections.abc import Callable, Sequence

from pullback.backends.cpu import tuning
from pullback.compiler.rewrites.driver import Rules, get_options
from pullback.control.scan import Scan
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import trace_graph
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType, Shape
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.linalg import unrolled
from pullback.primitives.linalg.factorizations import LU, Cholesky
from pullback.primitives.linalg.matrices import (
    as_column,
    as_row,
    diagonal,
    make_diagonal_offsets,
    slice_columns,
    tril,
)
from pullback.primitives.linalg.solvers import Solve, TriangularSolve
from pullback.primitives.reductions import find_extremum_index, reduce
from pullback.primitives.shapes import broadcast_to, expand_dims, iota, move_axis, reshape, zeros
from pullback.primitives.slices import concatenate, pad_to_ranges, take_range

rules = Rules()
_ROW_AXIS, _COLUMN_AXIS = 1, 2


def _should_vectorize(a: Array, b: Array | None = None) -> bool:
    m, n = a.shape[-2:]
    is_medium_sized = (
        unrolled.MAX_DIMENSION < m == n <= tuning.MAX_ELIMINATION_ROWS and a.dtype.kind == "f"
    )
    has_few_columns = b is None or 0 < b.shape[-1] <= tuning.MAX_ELIMINATION_RHS_COLUMNS
    return (
        is_medium_sized
        and has_few_columns
        and math.prod(a.shape[:-2]) >= tuning.MIN_ELIMINATION_MATRICES
    )


@rules.register(LU)
def vectorize_lu(op: LU, a: Array) -> list[Array] | None:
    if not _should_vectorize(a):
        return None
    n, batch = a.shape[-1], a.shape[:-2]
    row_indices = broadcast_to(as_column(iota(n, dtype=a.dtype)), (*batch, n, 1))
    augmented, swaps = (
        _unpack_batch(x, batch) for x in _eliminate_rows(a, row_indices, only_swaps=True)
    )
    lu, permutation = (
        slice_columns(augmented, 0, n),
        convert(slice_columns(augmented, n, None), dtypes.int32),
    )
    pivots = as_row(diagonal(lu))  # A zero pivot has only zeros below it.
    lu = where(make_diagonal_offsets(lu.shape) < 0, lu / where(pivots == 0, 1, pivots), lu)
    return [lu, reshape(swaps, (*batch, n)), reshape(permutation, (*batch, n))]


@rules.register(Solve)
def vectorize_solve(op: Solve, b: Array, a: Array, *factors: Array) -> Array | None:
    if not _should_vectorize(a, b):
        return None
    augmented, n = _eliminate_rows(op.apply_transposition(a), b)[0], a.shape[-1]
    upper, rhs = (
        take_range(augmented, _COLUMN_AXIS, columns)
        for columns in (range(n), range(n, n + b.shape[-1]))
    )
    return _unpack_batch(
        _solve_triangular(upper, rhs, lower=False, unit_diagonal=False), b.shape[:-2]
    )


@rules.register(TriangularSolve)
def vectorize_triangular_solve(op: TriangularSolve, b: Array, a: Array) -> Array | None:
    if not _should_vectorize(a, b):
        return None
    lower = op.is_lower != op.transposed
    x = _solve_triangular(
        _pack_batch(op.apply_transposition(a)), _pack_batch(b), lower, op.unit_diagonal
    )
    return _unpack_batch(x, b.shape[:-2])


@rules.register(Cholesky)
def vectorize_cholesky(op: Cholesky, a: Array) -> Array | None:
    if not _should_vectorize(a):
        return None

    def eliminate_column(k: Array, a: Array) -> list[Array]:
        column = _take_slice(a, _COLUMN_AXIS, k)
        subdiagonal = where(_make_axis_indices(a, _ROW_AXIS) > k, column, 0)
        return [
            a
            - subdiagonal
            * move_axis(subdiagonal / _take_slice(column, _ROW_AXIS, k), _ROW_AXIS, _COLUMN_AXIS)
        ]

    unscaled = _unpack_batch(
        _scan_steps(eliminate_column, a.shape[-1], [_pack_batch(a)])[0], a.shape[:-2]
    )
    pivots = as_row(diagonal(unscaled))
    is_positive_definite = as_column(reduce("and", pivots > 0, [a.ndim - 1]))
    factor = where(make_diagonal_offsets(a.shape) == 0, sqrt(pivots), unscaled / sqrt(pivots))
    return tril(where(is_positive_definite, factor, math.nan))


def _eliminate_rows(a: Array, b: Array, only_swaps: bool = False) -> Sequence[Array]:
    """Return the packed matrix [a b] after Gaussian elimination, and the pivot indices. Elements
    below the diagonal are not divided by their pivot. With `only_swaps`, the rows of `b` are only
    permuted.
    """
    end_column = a.shape[-1] + (0 if only_swaps else b.shape[-1])

    def eliminate_column(k: Array, a: Array, swaps: Array) -> list[Array]:
        row, column = _make_axis_indices(a, _ROW_AXIS), _take_slice(a, _COLUMN_AXIS, k)
        magnitudes = where(row >= k, abs(column), -1)
        pivot_index = expand_dims(
            find_extremum_index("max", magnitudes, _ROW_AXIS, dtypes.int32), [_ROW_AXIS]
        )
        pivot_row = expand_dims(
            reduce("add", where(row == pivot_index, a, 0), [_ROW_AXIS]), [_ROW_AXIS]
        )
        pivot = _take_slice(pivot_row, _COLUMN_AXIS, k)
        column = where(row == pivot_index, _take_slice(column, _ROW_AXIS, k), column)
        multipliers = column / where(pivot == 0, 1, pivot)
        swapped = where(row == pivot_index, _take_slice(a, _ROW_AXIS, k), a)
        is_active = (
            (row > k)
            & (_make_axis_indices(a, _COLUMN_AXIS) > k)
            & (_make_axis_indices(a, _COLUMN_AXIS) < end_column)
        )
        updated = where(is_active, swapped - multipliers * pivot_row, swapped)
        return [
            Scatter("set", (_ROW_AXIS,))(*pair, k)
            for pair in ((updated, pivot_row), (swaps, pivot_index))
        ]

    augmented = _pack_batch(concatenate([a, b], a.ndim - 1))
    swaps = zeros(ArrayType(replace_item(augmented.shape, _COLUMN_AXIS, 1), dtypes.int32))
    return _scan_steps(eliminate_column, a.shape[-1], [augmented, swaps])


def _solve_triangular(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    def substitute_row(k: Array, b: Array) -> list[Array]:
        row, column, x = (
            _make_axis_indices(a, _ROW_AXIS),
            _take_slice(a, _COLUMN_AXIS, k),
            _take_slice(b, _ROW_AXIS, k),
        )
        x = x if unit_diagonal else x / _take_slice(column, _ROW_AXIS, k)
        updated = where(row > k if lower else row < k, b - column * x, b)
        return [Scatter("set", (_ROW_AXIS,))(updated, x, k)]

    return _scan_steps(substitute_row, a.shape[_ROW_AXIS], [b], reverse=not lower)[0]


def _scan_steps(
    step: Callable[..., list[Array]], step_count: int, carry: Sequence[Array], reverse: bool = False
) -> Sequence[Array]:
    types = [*(x.aval for x in carry), ArrayType((), dtypes.int32)]
    body, constants = trace_graph(lambda *xs: step(xs[-1], *xs[:-1]), types)
    return Scan(body, step_count, len(constants), len(carry), reverse).bind(
        *constants, *carry, iota(step_count)
    )


def _make_axis_indices(a: Array, axis: int) -> Array:
    return iota(a.shape[axis], axis, a.ndim)


def _take_slice(a: Array, axis: int, k: Array) -> Array:
    """Return index `k` of `a` along `axis`, which is kept with size 1."""
    return Gather((axis,), replace_item(a.shape, axis, 1))(a, k)


def _pack_batch(a: Array) -> Array:
    """Convert [*batch, m, n] to [groups, m, n, vector_width], padding the last group."""
    matrix_count, vector_width = (
        math.prod(a.shape[:-2]),
        get_options().target.get_vector_width(a.dtype.itemsize),
    )
    flat, group_count = reshape(a, (matrix_count, *a.shape[-2:])), -(-matrix_count // vector_width)
    padded = pad_to_ranges(
        flat, map(range, flat.shape), (group_count * vector_width, *a.shape[-2:])
    )
    return move_axis(reshape(padded, (group_count, vector_width, *a.shape[-2:])), 1, 3)


def _unpack_batch(a: Array, batch: Shape) -> Array:
    """Invert `_pack_batch`."""
    group_count, m, n, vector_width = a.shape
    flat = reshape(move_axis(a, 3, 1), (group_count * vector_width, m, n))
    return reshape(take_range(flat, 0, range(math.prod(batch))), (*batch, m, n))
