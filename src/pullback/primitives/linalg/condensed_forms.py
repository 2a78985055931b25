"""Reductions to condensed forms, in LAPACK's storage. As in JAX, they have no derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import Bitcast, convert, where
from pullback.primitives.linalg import unrolled
from pullback.primitives.linalg.base import (
    MatrixPrimitive,
    PythonMatrixPrimitive,
    import_scipy_linalg,
    make_batched_type,
    make_index_type,
    make_real_type,
)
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
from pullback.primitives.linalg.matrices import as_column, slice_rows
from pullback.primitives.shapes import broadcast_to, iota, reshape


@frozen
class Reflectors(MatrixPrimitive):
    """A packed QR factorization: R with Householder vectors below it, and their scale factors."""

    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [a.strip_weak_type(), make_batched_type(a, min(a.shape[-2:]))]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        m, n = a.shape[-2:]
        check_workspace("geqrf", a, n * BLOCK_SIZE)
        factors = Output((min(m, n),), a.dtype)
        return call_lapack("geqrf", a, m, n, InOut(a), m, factors, Workspace(a.dtype), IGNORED)

    def decompose(self, a: Array) -> list[Array] | None:
        if a.dtype.kind == "c" or not a.size or a.shape[-1] > unrolled.MAX_DIMENSION:
            return None
        packed, factors = unrolled.apply_batched(unrolled.householder, a)
        return [packed, reshape(factors, (*a.shape[:-2], factors.shape[-1]))]


@frozen
class Hessenberg(MatrixPrimitive):
    """The upper Hessenberg form with Householder vectors below it, and their factors."""

    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [a.strip_weak_type(), make_batched_type(a, max(a.shape[-1] - 1, 0))]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        n = a.shape[-1]
        factors = Output((n - 1,), a.dtype)
        return call_lapack("gehrd", a, n, 1, n, InOut(a), n, factors, Workspace(a.dtype), IGNORED)


@frozen
class Tridiagonal(MatrixPrimitive):
    """Householder vectors, the two diagonals of the tridiagonal form, and the vectors' factors."""

    is_lower: bool
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        n, subdiagonal_length = a.shape[-1], max(a.shape[-1] - 1, 0)
        return [
            a.strip_weak_type(),
            make_real_type(a, n),
            make_real_type(a, subdiagonal_length),
            make_batched_type(a, subdiagonal_length),
        ]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        n, real = a.shape[-1], dtypes.to_real(a.dtype)
        name, triangle = "hetrd" if a.dtype.kind == "c" else "sytrd", "UL"[self.is_lower]
        outputs = Output((n,), real), Output((n - 1,), real), Output((n - 1,), a.dtype)
        return call_lapack(name, a, triangle, n, InOut(a), n, *outputs, Workspace(a.dtype), IGNORED)


@frozen
class Schur(MatrixPrimitive):
    """The Schur form and its vectors."""

    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [a.strip_weak_type()] * 2

    def expand_to_lapack(self, a: Array) -> list[Array]:
        n, no_sort_arguments = a.shape[-1], ("N", IGNORED)
        eigenvalues = [Workspace(a.dtype, n) for _ in range(1 if a.dtype.kind == "c" else 2)]
        return call_lapack(
            "gees", a, "V", *no_sort_arguments, n, InOut(a), n, IGNORED, *eigenvalues,
            Output((n, n), a.dtype), n, Workspace(a.dtype),
            *include_if_complex(a, Workspace(a.dtype, n)), IGNORED,
            STATUS, iterative=True,
        )  # fmt: skip


@frozen
class SortedSchur(PythonMatrixPrimitive):
    """A Schur form whose leading eigenvalues are those that satisfy `predicate`."""

    predicate: Callable[[Any], Any]
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [a.strip_weak_type()] * 2

    def evaluate_matrix(self, a: Values) -> Any:
        def is_selected(x: complex, y: float = 0) -> bool:  # A real form passes (real, imag) parts.
            return bool(self.predicate(np.complex128(x + 1j * y)))

        return import_scipy_linalg().schur(a, sort=is_selected, check_finite=False)[:2]


@frozen
class Permutation(MatrixPrimitive):
    """The permutation of `size` rows that results from LU pivot swaps, passed as one column."""

    size: int

    def abstract_eval(self, swaps: ArrayType) -> ArrayType:
        return make_index_type(swaps, self.size)

    def expand_to_lapack(self, swaps: Array) -> Array:
        """Apply `laswp` to the row indices, bitcast to float32. Swapping preserves their bits."""
        batch, count = swaps.shape[:-2], swaps.shape[-2]
        swaps, no_swaps = convert(reshape(swaps, (*batch, count)), dtypes.int32), iota(count)
        swaps = where((swaps >= 0) & (swaps < self.size), swaps, no_swaps) + 1
        row_indices = Bitcast(dtypes.float32)(broadcast_to(iota(self.size), (*batch, self.size)))
        (order,) = call_lapack(
            "laswp",
            as_column(row_indices),
            1,
            InOut(row_indices),
            self.size,
            1,
            count,
            Input(swaps),
            1,
        )
        return Bitcast(dtypes.int32)(order)

    def decompose(self, swaps: Array) -> Array | None:
        if not 0 < self.size <= unrolled.MAX_DIMENSION:
            return None
        # Apply the swaps in reverse to each destination index, which yields its source row.
        source = broadcast_to(iota(self.size), self.abstract_eval(swaps.aval).shape)
        for i in reversed(range(swaps.shape[-2])):
            j = convert(reshape(slice_rows(swaps, i, i + 1), (*swaps.shape[:-2], 1)), source.dtype)
            source = where(source == i, j, where(source == j, i, source))
        return source
