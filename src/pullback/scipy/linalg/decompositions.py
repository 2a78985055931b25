"""Factorisations and eigenvalues, with SciPy's arguments and results."""

from typing import Any

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.core.types import as_pair, broadcast_shapes
from pullback.lax import linalg
from pullback.numpy.shapes import resize_axis
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import where
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    conj,
    hermitian_part,
    identity,
    make_diagonal_offsets,
    permute_rows,
    tril,
    triu,
)
from pullback.primitives.linalg.operands import (
    as_matrices,
    as_square_matrices,
    make_shape_error,
    solve_system,
)
from pullback.primitives.linalg.solvers import TriangularSolve
from pullback.primitives.linalg.spectral import Polar
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import broadcast_to
from pullback.transforms.jit import jit

__all__ = [
    "cho_factor", "cholesky", "det", "eigh", "eigh_tridiagonal", "hessenberg", "lu", "lu_factor",
    "polar", "qr", "qr_multiply", "rsf2csf", "schur", "svd",
]  # fmt: skip


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """The upper or the `lower` factor, from that triangle. NaN unless `a` is positive definite."""
    x = as_square_matrices("cholesky", a)
    factor = linalg.cholesky(x if lower else adjoint(x), symmetrize_input=False)
    return factor if lower else adjoint(factor)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The Cholesky factor and `lower`, as `cho_solve` takes them."""
    return cholesky(a, lower), lower


def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Array]:
    """Both LU factors in one matrix, and the pivots, as `lu_solve` takes them."""
    factors, pivots, _ = linalg.lu(a)
    return factors, pivots


def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """`p, l, u` with `a = p @ l @ u`; or with `permute_l`, `p @ l` and `u`."""
    factors, _, permutation = linalg.lu(a)
    k = min(factors.shape[-2:])
    lower, upper = factors[..., :k], triu(factors[..., :k, :])
    lower = tril(lower, -1) + identity(lower.aval)
    if permute_l:
        return permute_rows(lower, jnp.argsort(permutation)), upper
    p = as_row(permutation) == as_column(jnp.arange(permutation.shape[-1], dtype=permutation.dtype))
    return p.astype(dtypes.to_real(factors.dtype)), lower, upper


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant. Its derivatives are right at singular matrices too."""
    return jnp.linalg.det(a)


def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """`q, r` in mode "full" or "economic", or `(r,)` in mode "r". `pivoting` appends the column
    permutation.
    """
    require_choice("qr", "mode", mode, ["full", "economic", "r"])
    q, r, *permutation = linalg.qr(a, pivoting=pivoting, full_matrices=mode == "full")
    return (
        (resize_axis(r, r.ndim - 2, q.shape[-2]), *permutation)
        if mode == "r"
        else (q, r, *permutation)
    )


def qr_multiply(
    a: ArrayLike,
    c: ArrayLike,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """The economic `qr` of `a`, with `c @ q` in place of `q`; or in mode "left", `q @ c`."""
    require_choice("qr_multiply", "mode", mode, ["left", "right"])
    matrix, other = promote("qr_multiply", a, c, inexact=True)
    q, *rest = linalg.qr(matrix, pivoting=pivoting, full_matrices=False)
    q = conj(q) if conjugate else q
    return (q @ other if mode == "left" else other @ q, *rest)


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """`u, s, vh` with `a = u * s @ vh` and `s` descending; or without `compute_uv`, only `s`."""
    require_choice("svd", "lapack_driver", lapack_driver, ["gesdd", "gesvd"])
    algorithm = linalg.SvdAlgorithm.QR if lapack_driver == "gesvd" else None
    return linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, algorithm=algorithm)


def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: tuple[int, int] | None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """The ascending eigenvalues, and the vectors, of the Hermitian part of `a`.

    Beyond JAX: `eigvals` gives the first and last to keep, and a positive definite `b` gives the
    generalised problem of the `type` that SciPy numbers.
    """
    require_choice("eigh", "type", type, [1, 2, 3])
    x = as_square_matrices("eigh", a)
    if b is not None:
        factor = linalg.cholesky(b)

        def solve_factor(y: Array, transposed: bool = False) -> Array:
            matrix = conj(factor) if transposed else factor
            return solve_system(
                "eigh", TriangularSolve(transposed, True), matrix, y, is_vector=False
            )

        if type == 1:  # Substitution is backward stable, and a product with an inverse is not.
            x = adjoint(solve_factor(adjoint(solve_factor(x))))
        else:
            x = adjoint(factor) @ x @ factor
    if eigvals_only and eigvals is None:
        return jnp.linalg.eigvalsh(x, "L" if lower else "U")
    eigvals = None if eigvals is None else as_pair(eigvals, "(first, last)")
    v, w = linalg.eigh(x, lower=lower, subset_by_index=eigvals and (eigvals[0], eigvals[1] + 1))
    if b is not None:
        v = factor @ v if type == 3 else solve_factor(v, transposed=True)
    return w if eigvals_only else (w, v)


def eigh_tridiagonal(
    d: ArrayLike,
    e: ArrayLike,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[int, int] | None = None,
    tol: float | None = None,
    key: Array | None = None,
) -> Any:
    """`eigh` of the dense matrix with diagonal `d`, and `e` below it.

    `select` is "a" for all the eigenvalues, or "i" for the first to the last of `select_range`.
    """
    require_choice("eigh_tridiagonal", "select", select, ["a", "i"])
    main_diagonal, off_diagonal = promote("eigh_tridiagonal", d, e, inexact=True)
    if main_diagonal.ndim != 1 or off_diagonal.shape != (len(main_diagonal) - 1,):
        raise make_shape_error("eigh_tridiagonal", "shapes [n] and [n-1]", d, e)
    if select == "i" and select_range is None:
        raise make_error(ValueError, "eigh_tridiagonal needs a select_range with select='i'.")
    dense = jnp.diag(main_diagonal) + jnp.diag(off_diagonal, -1) + jnp.diag(conj(off_diagonal), 1)
    return eigh(dense, eigvals_only=eigvals_only, eigvals=select_range if select == "i" else None)


def schur(a: ArrayLike, output: str = "real") -> tuple[Array, Array]:
    """`t, z` with `a = z @ t @ z.H`. A "real" `t` has 2 by 2 blocks; a "complex" one has none."""
    require_choice("schur", "output", output, ["real", "complex"])
    x = as_square_matrices("schur", a)
    t, z = linalg.schur(x.astype(dtypes.to_complex(x.dtype)) if output == "complex" else x)
    return t, z


def rsf2csf(T: ArrayLike, Z: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """The complex Schur form and its vectors, from the real ones."""
    t, z = (as_square_matrices("rsf2csf", x) for x in promote("rsf2csf", T, Z))
    shape = broadcast_shapes(t.shape, z.shape)
    if shape is None or t.shape[-1] != z.shape[-1]:
        raise make_shape_error("rsf2csf", "matrices of one shape", T, Z)
    t, z = (broadcast_to(x.astype(dtypes.to_complex(x.dtype)), shape) for x in (t, z))
    if t.shape[-1] < 2:
        return t, z
    triangular: tuple[Array, Array] = _triangularize_schur_form(t, z)
    return triangular


@jit  # Eager execution would dispatch about a hundred operations.
def _triangularize_schur_form(t: Array, z: Array) -> tuple[Array, Array]:
    rotation = _compute_block_rotations(t)
    return triu(rotation @ t @ adjoint(rotation)), z @ adjoint(rotation)


def _compute_block_rotations(t: Array) -> Array:
    """Return the unitary matrix that rotates an eigenvector of each 2 by 2 block of `t` onto the
    block's first axis.
    """
    main_diagonal, superdiagonal, subdiagonal = (jnp.diagonal(t, k, -2, -1) for k in (0, 1, -1))
    a, d = main_diagonal[..., :-1], main_diagonal[..., 1:]
    is_block = abs(subdiagonal) > float(dtypes.finfo(t.dtype).eps) * (abs(a) + abs(d))
    # Squares must not overflow.
    scale = where(is_block, abs(a - d) + abs(superdiagonal) + abs(subdiagonal), 1)
    half_difference, superdiagonal, subdiagonal = (
        (a - d) / (2 * scale),
        superdiagonal / scale,
        where(is_block, subdiagonal / scale, 0),
    )
    leading_component = where(
        is_block,
        half_difference + jnp.sqrt(half_difference * half_difference + superdiagonal * subdiagonal),
        1,
    )
    norm = jnp.hypot(abs(leading_component), abs(subdiagonal))
    cosine, sine, one = (
        leading_component / norm,
        subdiagonal / norm,
        jnp.ones_like(main_diagonal[..., :1]),
    )
    diagonal_entries = jnp.concatenate([cosine.conj(), one], -1) * jnp.concatenate(
        [one, cosine], -1
    )
    sine, diagonal_offset = jnp.concatenate([sine, one], -1), make_diagonal_offsets(t.shape)
    off_diagonal_entries = where(
        diagonal_offset == 1, as_column(sine), where(diagonal_offset == -1, -as_row(sine), 0)
    )
    return where(diagonal_offset == 0, as_row(diagonal_entries), off_diagonal_entries)


def hessenberg(
    a: ArrayLike, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """The upper Hessenberg form `h`; with `calc_q`, also the `q` of `a = q @ h @ q.H`."""
    packed, factors = linalg.hessenberg(a)
    if not calc_q:
        return triu(packed, -1)
    # The reflections leave the first row and column alone.
    trailing_q = linalg.householder_product(packed[..., 1:, :-1], factors)
    return triu(packed, -1), identity(packed.aval).at[..., 1:, 1:].set(trailing_q)


def polar(
    a: ArrayLike,
    side: str = "right",
    *,
    method: str = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
) -> tuple[Array, Array]:
    """Orthonormal `u` and positive semidefinite `p` with `a = u @ p`, or on the "left", `p @ u`.

    Both methods use LAPACK's SVD, so `eps` and `max_iterations` are ignored.
    """
    require_choice("polar", "side", side, ["right", "left"])
    require_choice("polar", "method", method, ["qdwh", "svd"])
    x = as_matrices("polar", a)
    u = Polar()(x) if x.shape[-2] >= x.shape[-1] else adjoint(Polar()(adjoint(x)))
    return u, hermitian_part(adjoint(u) @ x if side == "right" else x @ adjoint(u))
