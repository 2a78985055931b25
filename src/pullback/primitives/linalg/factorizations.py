"""The direct factorizations: LU, Cholesky and QR.

Each JVP differentiates the defining product, and splits the result into the parts that each
factor's structure allows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import Tangent
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import where
from pullback.primitives.linalg import unrolled
from pullback.primitives.linalg.base import MatrixPrimitive, make_batched_type, make_index_type
from pullback.primitives.linalg.condensed_forms import Permutation, Reflectors
from pullback.primitives.linalg.lapack_builder import (
    BLOCK_SIZE,
    IGNORED,
    STATUS,
    InOut,
    Input,
    Output,
    Workspace,
    call_lapack,
    check_workspace,
    include_if_complex,
)
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    diagonal_part,
    identity,
    make_diagonal_offsets,
    matmul,
    matrix_transpose,
    permute_rows,
    real,
    slice_columns,
    slice_rows,
    tril,
    triu,
)
from pullback.primitives.linalg.solvers import Solve, divide_left, divide_right
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import reshape, zeros
from pullback.primitives.slices import concatenate, pad_to_ranges


def _pad_matrices(a: Array, m: int, n: int) -> Array:
    return pad_to_ranges(a, map(range, a.shape), (*a.shape[:-2], m, n))


@frozen
class LU(MatrixPrimitive):
    """The packed L and U factors, the row swaps of partial pivoting, and their permutation."""

    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [
            a.strip_weak_type(),
            make_index_type(a, min(a.shape[-2:])),
            make_index_type(a, a.shape[-2]),
        ]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        m, n = a.shape[-2:]
        lu, swaps = call_lapack(
            "getrf", a, m, n, InOut(a), m, Output((min(m, n),), dtypes.int32), IGNORED
        )
        return [lu, swaps - 1, Permutation(m).expand_to_lapack(as_column(swaps - 1))]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, list[Tangent]]:
        lu, _, order = results = self.bind(*primals)
        m, n, k = *lu.shape[-2:], min(lu.shape[-2:])
        square, da = slice_columns(slice_rows(lu, 0, k), 0, k), permute_rows(tangents[0], order)
        lower, upper = tril(square, -1) + identity(square.aval), triu(square)
        top = divide_left(lower, slice_rows(da, 0, k), lower=True)
        projected = divide_right(slice_columns(top, 0, k), upper, lower=False)
        dlu = matmul(lower, tril(projected, -1)) + matmul(triu(projected), upper)
        if m > k:  # The other rows of L.
            rest = divide_right(slice_rows(da, k, None), upper, lower=False)
            rest -= matmul(slice_rows(lu, k, None), triu(projected))
            dlu = concatenate([dlu, rest], lu.ndim - 2)
        elif n > k:  # The other columns of U.
            rest = slice_columns(top, k, None) - matmul(
                tril(projected, -1), slice_columns(lu, k, None)
            )
            dlu = concatenate([dlu, rest], lu.ndim - 1)
        return results, [dlu, None, None]

    def decompose(self, a: Array) -> list[Array] | None:
        if not unrolled.can_unroll(a):
            return None
        lu, *orders = unrolled.apply_batched(unrolled.lu, a)
        return [lu, *[reshape(column, column.shape[:-1]) for column in orders]]


@frozen
class Cholesky(MatrixPrimitive):
    """The lower Cholesky factor, from the lower triangle. NaN unless it is positive definite."""

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return a.strip_weak_type()

    def expand_to_lapack(self, a: Array) -> Array:
        # The upper factor of the transpose has the same memory layout, which avoids a copy.
        n, a_transposed = a.shape[-1], matrix_transpose(a)
        factor = matrix_transpose(*call_lapack("potrf", a, "U", n, InOut(a_transposed), n, STATUS))
        # Any NaN propagates to this element.
        last_pivot = slice_rows(slice_columns(factor, -1, None), -1, None)
        return tril(where(last_pivot == last_pivot, factor, last_pivot))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        factor = self(*primals)
        projected = divide_right(tangents[0], adjoint(factor), lower=False)
        projected = divide_left(factor, projected, lower=True)
        return factor, matmul(
            factor,
            where(make_diagonal_offsets(projected.shape) == 0, projected * 0.5, tril(projected)),
        )

    def decompose(self, a: Array) -> Array | None:
        return unrolled.apply_batched(unrolled.cholesky, a)[0] if unrolled.can_unroll(a) else None


@frozen
class QR(MatrixPrimitive):
    """Q, R and, with `pivoting`, the column permutation. With `full`, Q is square."""

    full: bool
    pivoting: bool = False
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        m, n = a.shape[-2:]
        k = m if self.full else min(m, n)
        return [
            make_batched_type(a, m, k),
            make_batched_type(a, k, n),
            *[make_index_type(a, n)] * self.pivoting,
        ]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        m, n = a.shape[-2:]
        k, width = min(m, n), m if self.full else min(m, n)
        if self.pivoting:
            check_workspace("geqp3", a, 2 * n + (n + 1) * BLOCK_SIZE)
            column_pivots, work = InOut(zeros(make_index_type(a.aval, n))), Workspace(a.dtype)
            norms = include_if_complex(a, Workspace(dtypes.to_real(a.dtype), 2 * n))
            packed, order, factors = call_lapack(
                "geqp3",
                a,
                m,
                n,
                InOut(a),
                m,
                column_pivots,
                Output((k,), a.dtype),
                work,
                *norms,
                IGNORED,
            )
        else:
            packed, factors = Reflectors().expand_to_lapack(a)
        name, vectors = "ungqr" if a.dtype.kind == "c" else "orgqr", slice_columns(packed, 0, k)
        (q,) = call_lapack(
            name, a, m, width, k, InOut(_pad_matrices(vectors, m, width)), m, Input(factors),
            Workspace(a.dtype), IGNORED,
        )  # fmt: skip
        return [q, triu(slice_rows(packed, 0, width)), *([order - 1] if self.pivoting else [])]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, list[Tangent]]:
        results, (da,) = self.bind(*primals), tangents
        if self.pivoting:
            da = matrix_transpose(permute_rows(matrix_transpose(da), results[2]))
        k = min(da.shape[-2:])
        q, r = slice_columns(results[0], 0, k), slice_rows(results[1], 0, k)
        scaled = divide_right(slice_columns(da, 0, k), slice_columns(r, 0, k), lower=False)
        projected = matmul(adjoint(q), scaled)
        rotation = tril(projected, -1) - adjoint(tril(projected, -1))
        if da.dtype.kind == "c":  # R's diagonal stays real.
            rotation = rotation + diagonal_part(projected - real(projected))
        dq = matmul(q, rotation - projected) + scaled
        dr = triu(matmul(adjoint(q), da) - matmul(rotation, r))
        if results[0].shape != q.shape:
            dq = concatenate([dq, _compute_complement_tangent(results[0], dq)], q.ndim - 1)
        return results, [dq, _pad_matrices(dr, *results[1].shape[-2:]), *[None] * self.pivoting]


def _compute_complement_tangent(full_q: Array, dq: Array) -> Array:
    """Return the tangent of the columns of `full_q` after the first `k`, whose tangent is `dq`.

    With q the first `k` columns, `full_q` is I - w @ inverse(w[:k].H) @ w.H, where w = I[:, :k] - q
    (Sun and Bischof, 1995). Where LAPACK skipped a reflection, this has no derivative, and the
    tangent only preserves orthogonality.
    """
    k = dq.shape[-1]
    q, complement = slice_columns(full_q, 0, k), slice_columns(full_q, k, None)
    w, bottom = identity(q.aval) - q, adjoint(slice_rows(q, k, None))
    kernel = adjoint(slice_rows(w, 0, k))
    is_finite = abs(Solve()(bottom, kernel)) < np.inf
    is_differentiable = as_column(as_column(reduce("and", is_finite, [q.ndim - 2, q.ndim - 1])))
    kernel = where(is_differentiable, kernel, identity(kernel.aval))
    z = Solve()(bottom, kernel)
    dz = Solve()(
        adjoint(slice_rows(dq, k, None)) + matmul(adjoint(slice_rows(dq, 0, k)), z), kernel
    )
    return where(
        is_differentiable,
        matmul(w, dz) - matmul(dq, z),
        -matmul(q, matmul(adjoint(dq), complement)),
    )
