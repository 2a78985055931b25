"""Factorisations, eigenvalues and determinants."""

from typing import Any, NamedTuple

from pullback.core.array import Array, ArrayLike
from pullback.core.user_warnings import warn_deprecated
from pullback.lax import linalg
from pullback.lax.sorting import sort
from pullback.numpy.linalg.small_determinants import compute_small_determinant
from pullback.numpy.logic import where
from pullback.numpy.ranges import arange
from pullback.numpy.shapes import broadcast_to
from pullback.numpy.take_put import take_along_axis
from pullback.numpy.validation import require_choice
from pullback.primitives.linalg.condensed_forms import Reflectors
from pullback.primitives.linalg.determinants import (
    Determinant,
    LogDeterminant,
    compute_signed_log_product,
)
from pullback.primitives.linalg.matrices import adjoint, as_row, diagonal, hermitian_part
from pullback.primitives.linalg.operands import as_matrices, as_square_matrices
from pullback.primitives.linalg.spectral import Eigh

__all__ = [
    "cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "qr", "slogdet", "svd", "svdvals",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The triangular factor of a positive definite matrix, and NaN for any other."""
    factor = linalg.cholesky(a, symmetrize_input=symmetrize_input)
    return adjoint(factor) if upper else factor


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """`Q, R`, which are "reduced" or "complete"; only "r"; or LAPACK's "raw" reflections."""
    require_choice("qr", "mode", mode, ["reduced", "complete", "r", "raw", "full"])
    if mode == "full":
        warn_deprecated('qr(mode="full")', 'Pass mode="reduced", which gives the same result.')
    if mode == "raw":
        vectors, factors = Reflectors().bind(as_matrices("qr", a))
        return QRResult(vectors.mT, factors)
    q, r = linalg.qr(a, full_matrices=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and the right eigenvectors. Unlike NumPy's, they are always complex."""
    return EigResult(*linalg.eig(a, compute_left_eigenvectors=False))


def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues, in no particular order. Unlike NumPy's, they are always complex."""
    return linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False)[0]


def _compute_eigh(
    function_name: str, a: ArrayLike, triangle: str | None, symmetrize: bool, compute_vectors: bool
) -> Any:
    require_choice(function_name, "UPLO", triangle, [None, "L", "U"])
    x = as_square_matrices(function_name, a)
    return Eigh(triangle != "U", compute_vectors).bind(hermitian_part(x) if symmetrize else x)


def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The ascending eigenvalues, and the eigenvectors as columns, of the Hermitian part of `a`."""
    return EighResult(*_compute_eigh("eigh", a, UPLO, symmetrize_input, compute_vectors=True))


def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The ascending eigenvalues of the Hermitian part of `a`."""
    values: Array = _compute_eigh("eigvalsh", a, UPLO, symmetrize_input, compute_vectors=False)[0]
    return values


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`U, S, Vh` with `a = U * S @ Vh` and `S` descending; or without `compute_uv`, only `S`."""
    if not hermitian:
        result = linalg.svd(
            a, full_matrices=full_matrices, compute_uv=compute_uv, subset_by_index=subset_by_index
        )
        return SVDResult(*result) if compute_uv else result
    v, w = linalg.eigh(a, subset_by_index=subset_by_index)
    _, order = sort((abs(w), broadcast_to(arange(w.shape[-1]), w.shape)))
    order = order[..., ::-1]
    w = take_along_axis(w, order, -1)
    if not compute_uv:
        return abs(w)
    u = take_along_axis(v, as_row(order), -1)
    return SVDResult(u, abs(w), adjoint(where(as_row(w) < 0, -u, u)))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in descending order."""
    values: Array = linalg.svd(x, compute_uv=False)
    return values


def det(a: ArrayLike) -> Array:
    """The determinant. Its derivatives are correct at singular matrices too."""
    x = as_square_matrices("det", a)
    return compute_small_determinant(x) if x.shape[-1] in (2, 3) else Determinant()(x)


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, by "lu" or by "qr"."""
    require_choice("slogdet", "method", method, [None, "lu", "qr"])
    x = as_square_matrices("slogdet", a)
    if method != "qr":
        return SlogdetResult(*LogDeterminant().bind(x))
    q, r = linalg.qr(x)
    sign, logarithm = compute_signed_log_product(diagonal(r))
    return SlogdetResult(sign * LogDeterminant().bind(q)[0], logarithm)
