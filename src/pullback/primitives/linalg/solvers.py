"""Linear systems. Their solutions are differentiated implicitly, never through the elimination."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Tangent
from pullback.core.tuples import invert_permutation, partition, take_items
from pullback.core.types import ArrayType, Shape
from pullback.primitives.elementwise import convert, stop_gradient, where
from pullback.primitives.linalg import lapack, unrolled
from pullback.primitives.linalg.base import MatrixPrimitive
from pullback.primitives.linalg.condensed_forms import Schur
from pullback.primitives.linalg.lapack_builder import (
    IGNORED,
    STATUS,
    InOut,
    Input,
    Output,
    call_lapack,
)
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    matmul,
    matrix_transpose,
    slice_columns,
    sum_tangents,
    tril,
    triu,
)
from pullback.primitives.reductions import reduce, shift_along_axis
from pullback.primitives.shapes import broadcast_to, get_batch_dim, move_axis, reshape, transpose
from pullback.primitives.slices import concatenate, pad_to_ranges, take_range

_COLUMNS_PER_TASK, _MAX_TINY_BLAS_COLUMNS = 48, 2048
_MAX_REFACTORED_ROWS = 64
"""The LU factors of a matrix with more rows are reused by its derivative, even outside `jit`."""


@frozen
class Solver(MatrixPrimitive):
    """Operands (b, *parts). The `x` with `A(x) = b`, where the map `A` is linear in the `parts`."""

    transposed: bool = False

    def abstract_eval(self, b: ArrayType, *parts: ArrayType) -> ArrayType:
        return b.strip_weak_type()

    def compute_terms(self, x: Array, *parts: Tangent) -> list[Array]:
        """Return the terms of `A(x)`, omitting the `parts` that are None."""
        raise NotImplementedError

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        x, db = self(*primals), tangents[0]
        terms = [-term for term in self.compute_terms(x, *tangents[1:])] + (
            [] if db is None else [db]
        )
        return x, self(sum_tangents(terms), *primals[1:]) if terms else None

    def transpose(self, ct: Array, b: Any, *parts: Any) -> list[Tangent]:
        if any(isinstance(part, ArrayType) for part in parts):
            raise self._make_missing_rule_error("be transposed in its matrix: it is not linear")
        return [replace(self, transposed=not self.transposed)(ct, *parts), *[None] * len(parts)]

    def apply_transposition(self, a: Array) -> Array:
        return matrix_transpose(a) if self.transposed else a


class ColumnSolver(Solver):
    """A solver whose columns of `b` are independent, so right-hand sides can share a matrix."""

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[1:]):
            return super().batch(axis, args, dims)
        b = move_axis(args[0], get_batch_dim(dims), args[0].ndim - 1)
        x = self(reshape(b, (*b.shape[:-2], b.shape[-2] * axis.size)), *args[1:])
        return reshape(x, b.shape), b.ndim - 1

    def solve_broadcast(self, batch: Shape, b: Array, a: Array) -> Array:
        """Solve operands that broadcast to `batch`. Axes that `a` lacks become columns of `b`."""
        if a.shape[:-2] == b.shape[:-2]:
            return self(b, a)
        sizes = (1,) * (len(batch) + 2 - a.ndim) + a.shape[:-2]
        batch_axes, broadcast_axes = partition([size == 1 for size in sizes], range(len(batch)))
        order = (*batch_axes, len(batch), len(batch) + 1, *broadcast_axes)
        b = transpose(broadcast_to(b, batch + b.shape[-2:]), order)
        flat = reshape(
            b, (*b.shape[: len(batch_axes) + 1], math.prod(b.shape[len(batch_axes) + 1 :]))
        )
        x = self(flat, reshape(a, take_items(batch, batch_axes) + a.shape[-2:]))
        return transpose(reshape(x, b.shape), invert_permutation(order))


@frozen
class TriangularSolve(ColumnSolver):
    """Operands (b, a). It reads only the lower or the upper triangle of `a`."""

    is_lower: bool = False
    unit_diagonal: bool = False

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        n, k = types[0].shape[-2:]
        # BLAS is slow at this shape.
        is_wide = n <= unrolled.MAX_DIMENSION and k > _MAX_TINY_BLAS_COLUMNS
        return not is_wide and super().runs_on_numpy(types, results)

    def expand_to_lapack(self, b: Array, a: Array) -> Array:
        # BLAS is column-major. Solving the transposed problem avoids transposing both arrays.
        (n, k), a_transposed = b.shape[-2:], matrix_transpose(a)
        triangle, diagonal = "LU"[self.is_lower], "NU"[self.unit_diagonal]
        if k == 1:
            options = triangle, "TN"[self.transposed], diagonal
            return call_lapack("trsv", b, *options, n, Input(a_transposed), n, InOut(b), 1)[0]

        def call_trsm(b: Array, shared: bool = False) -> Array:
            options, k = ("R", triangle, "NT"[self.transposed], diagonal), b.shape[-1]
            one, matrix = b.dtype.type(1), Input(a_transposed, shared)
            return matrix_transpose(
                *call_lapack(
                    "trsm", b, *options, k, n, one, matrix, n, InOut(matrix_transpose(b)), k
                )
            )

        task_count = 2 * min(k // _COLUMNS_PER_TASK // 2, 32)
        if b.ndim > 2 or not task_count or lapack.should_use_threads(a.size):
            return call_trsm(b)
        width = -(-k // task_count)  # Batch the column blocks, so that the thread pool splits them.
        column_blocks = reshape(
            pad_to_ranges(b, map(range, b.shape), (n, task_count * width)), (n, task_count, width)
        )
        x = move_axis(call_trsm(move_axis(column_blocks, 1, 0), shared=True), 0, 1)
        return slice_columns(reshape(x, (n, task_count * width)), 0, k)

    def compute_terms(self, x: Array, *parts: Tangent) -> list[Array]:
        (a,), offset = parts, int(self.unit_diagonal)
        if a is None:
            return []
        return [
            matmul(
                self.apply_transposition(tril(a, -offset) if self.is_lower else triu(a, offset)), x
            )
        ]

    def decompose(self, b: Array, a: Array) -> Array | None:
        if not (unrolled.can_unroll(a) and b.size):
            return None
        lower, unit = self.is_lower != self.transposed, self.unit_diagonal
        substitute = functools.partial(unrolled.substitute, lower=lower, unit_diagonal=unit)
        return unrolled.apply_batched(substitute, self.apply_transposition(a), b)[0]


def divide_left(a: Array, b: Array, *, lower: bool, unit_diagonal: bool = False) -> Array:
    """Return `inv(a) @ b`, for a triangular `a`."""
    return TriangularSolve(False, lower, unit_diagonal)(b, a)


def divide_right(b: Array, a: Array, *, lower: bool, unit_diagonal: bool = False) -> Array:
    """Return `b @ inv(a)`, for a triangular `a`."""
    return matrix_transpose(TriangularSolve(True, lower, unit_diagonal)(matrix_transpose(b), a))


def _make_lu_primitive() -> MatrixPrimitive:
    # An import cycle: `Solve` expands to `LU`, whose JVP solves triangular systems.
    from pullback.primitives.linalg.factorizations import LU

    return LU()


@frozen
class Solve(ColumnSolver):
    """Operands (b, a), and optionally the precomputed LU factors and row swaps of `a`."""

    def expand_to_lapack(self, b: Array, a: Array, *factors: Array) -> Array:
        (n, k), (lu, swaps, *_) = b.shape[-2:], factors or _make_lu_primitive().expand_to_lapack(a)
        options, swaps = "NT"[self.transposed], where((swaps >= 0) & (swaps < n), swaps + 1, 1)
        return call_lapack(
            "getrs", b, options, n, k, Input(lu), n, Input(swaps), InOut(b), n, IGNORED
        )[0]

    def compute_terms(self, x: Array, *parts: Tangent) -> list[Array]:
        return [] if parts[0] is None else [matmul(self.apply_transposition(parts[0]), x)]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        b, a, *factors = primals
        if not factors and a.shape[-1] > _MAX_REFACTORED_ROWS:
            primals = [b, a, *_make_lu_primitive().bind(stop_gradient(a))[:2]]
        return super().jvp(primals, tangents)

    def decompose(self, b: Array, a: Array, *factors: Array) -> Array | None:
        if not (unrolled.can_unroll(a) and b.size):
            return None
        return unrolled.apply_batched(unrolled.solve, self.apply_transposition(a), b)[0]


@frozen
class TridiagonalSolve(ColumnSolver):
    """Operands (b, below, diagonal, above). Element `i` of each diagonal is in row `i`."""

    perturb_singular: bool = False

    def expand_to_lapack(self, b: Array, below: Array, diagonal: Array, above: Array) -> Array:
        (n, k), last = b.shape[-2:], diagonal.ndim - 1
        below, above = take_range(below, last, range(1, n)), take_range(above, last, range(n - 1))
        bands = [below, diagonal, above][:: -1 if self.transposed else 1]
        if not self.perturb_singular:
            return call_lapack("gtsv", b, n, k, *map(InOut, bands), InOut(b), n, STATUS)[-1]
        outputs = Output((max(n - 2, 0),), b.dtype), Output((n,), dtypes.int32)
        factors = call_lapack("gttrf", b, n, *map(InOut, bands), *outputs, IGNORED)
        max_magnitude = as_column(reduce("max", abs(concatenate(bands, last)), [last]))
        min_pivot = where(max_magnitude == 0, 1, max_magnitude) * float(np.finfo(b.dtype).eps)
        factors[1] = where(abs(factors[1]) < min_pivot, convert(min_pivot, b.dtype), factors[1])
        return call_lapack("gttrs", b, "N", n, k, *map(Input, factors), InOut(b), n, IGNORED)[0]

    def compute_terms(self, x: Array, *parts: Tangent) -> list[Array]:
        def compute_band_term(band: Array, offset: int) -> Array:
            scale, shift = (
                as_column(band),
                functools.partial(shift_along_axis, axis=x.ndim - 2, fill=0),
            )
            if self.transposed:
                return shift(scale * x, distance=abs(offset), reverse=offset < 0)
            return scale * shift(x, distance=abs(offset), reverse=offset > 0)

        return [
            compute_band_term(band, offset)
            for offset, band in enumerate(parts, -1)
            if band is not None
        ]


@frozen
class Sylvester(Solver):
    """Operands (c, a, b). The `x` with `a @ x + x @ b = c`."""

    def expand_to_lapack(self, c: Array, a: Array, b: Array) -> Array:
        """Solve by the Bartels-Stewart method: `a` and `b` are triangular in their Schur bases."""
        (m, n), (t, u), (s, v) = (
            c.shape[-2:],
            *[Schur().expand_to_lapack(self.apply_transposition(x)) for x in (a, b)],
        )
        c_transformed = matmul(adjoint(u), c, v)
        y, scale = call_lapack(
            "trsyl", c, "N", "N", 1, m, n, Input(t), m, Input(s), n, InOut(c_transformed), m,
            Output((1, 1), dtypes.to_real(c.dtype)), IGNORED,
        )  # fmt: skip
        return matmul(u, y / scale, adjoint(v))

    def compute_terms(self, x: Array, *parts: Tangent) -> list[Array]:
        a, b = (None if part is None else self.apply_transposition(part) for part in parts)
        return [matmul(p, q) for p, q in ((a, x), (x, b)) if p is not None and q is not None]
