"""Factorizations and solvers for batches of matrices, which are the last two axes of an array.

No function raises because of its values: a failed factorization gives NaN or infinities. Arguments
that select a GPU library are accepted and ignored.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, make_scalar
from pullback.core.errors import make_error
from pullback.core.types import as_integer
from pullback.eager import trace_cache
from pullback.lax.control_flow import scan
from pullback.lax.operands import as_same_dtype
from pullback.primitives.arithmetic import hypot
from pullback.primitives.elementwise import convert, where
from pullback.primitives.linalg import condensed_forms
from pullback.primitives.linalg.factorizations import LU, QR, Cholesky
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    conj,
    hermitian_part,
    identity,
    make_diagonal_offsets,
    matmul,
    matrix_transpose,
    slice_columns,
    slice_rows,
    tril,
    triu,
)
from pullback.primitives.linalg.operands import as_matrices, as_square_matrices, make_shape_error
from pullback.primitives.linalg.solvers import TriangularSolve, TridiagonalSolve, divide_left
from pullback.primitives.linalg.spectral import SVD, Eig, Eigh, Polar
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import iota, reshape
from pullback.primitives.slices import take_range
from pullback.transforms.jit import jit

__all__ = [
    "EigImplementation", "EighImplementation", "SvdAlgorithm", "cholesky", "cholesky_update", "eig",
    "eigh", "hessenberg", "householder_product", "lu", "lu_pivots_to_permutation", "ormqr", "qdwh",
    "qr", "schur", "svd", "symmetric_product", "triangular_solve", "tridiagonal",
    "tridiagonal_solve",
]  # fmt: skip


class EigImplementation(enum.Enum):
    CUSOLVER = "cusolver"
    MAGMA = "magma"
    LAPACK = "lapack"


class EighImplementation(enum.Enum):
    QR = "qr"
    JACOBI = "jacobi"
    QDWH = "qdwh"


class SvdAlgorithm(enum.Enum):
    DEFAULT = "default"
    QR = "QR"
    JACOBI = "Jacobi"
    POLAR = "polar"
    DIVIDE_AND_CONQUER = "divide_and_conquer"


def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """The lower triangular `l` with `l @ l.H = x`. It is NaN unless `x` is positive definite."""
    a = as_square_matrices("cholesky", x)
    return Cholesky()(hermitian_part(a) if symmetrize_input else a)


def cholesky_update(r_matrix: ArrayLike, w_vector: ArrayLike) -> Array:
    """The upper Cholesky factor of `r.T @ r + outer(w, w)`, in quadratic time, for real arrays."""
    r, w = as_same_dtype(
        "linalg.cholesky_update", as_square_matrices("cholesky_update", r_matrix), w_vector
    )
    if r.ndim != 2 or w.shape != r.shape[:1] or r.dtype.kind == "c":
        needs = "a real matrix [n,n] and a vector [n]"
        raise make_shape_error("cholesky_update", needs, r_matrix, w_vector, error_type=TypeError)

    def apply_givens_rotation(w: Array, scan_input: tuple[Array, Array]) -> tuple[Array, Array]:
        """Eliminate the next element of `w` against the diagonal element of `r_row`."""
        r_row, on_diagonal = scan_input
        a, b = (reduce("add", where(on_diagonal, v, 0), [0]) for v in (r_row, w))
        length = hypot(a, b)
        cosine, sine = where(length == 0, 1, a / length), where(length == 0, 0, b / length)
        return cosine * w - sine * r_row, cosine * r_row + sine * w

    return triu(scan(apply_givens_rotation, w, (triu(r), make_diagonal_offsets(r.shape) == 0))[1])


def symmetric_product(
    a_matrix: ArrayLike,
    c_matrix: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    symmetrize_output: bool = False,
) -> Array:
    """`alpha * a @ a.T + beta * c`. With `symmetrize_output`, its lower triangle is mirrored."""
    a, c = as_same_dtype(
        "linalg.symmetric_product", as_matrices("symmetric_product", a_matrix), c_matrix
    )
    if c.shape != (*a.shape[:-1], a.shape[-2]):
        raise make_shape_error(
            "symmetric_product", "shapes [...,m,n] and [...,m,m]", a_matrix, c_matrix
        )
    result = alpha * matmul(a, matrix_transpose(a)) + beta * c
    return tril(result) + matrix_transpose(tril(result, -1)) if symmetrize_output else result


def lu(x: ArrayLike) -> list[Array]:
    """Both LU factors in one matrix, the row swaps, and the `order` with `x[order] = l @ u`."""
    return list(LU().bind(as_matrices("lu", x)))


def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: int) -> Array:
    """The order of the rows after the swaps that `lu` gives."""
    swaps, size = as_array(pivots, "lu_pivots_to_permutation"), as_integer(permutation_size)
    if swaps.dtype.kind not in "iu" or not swaps.ndim or swaps.shape[-1] > size:
        needs = f"integers of shape [...,k], with k at most {size}"
        raise make_shape_error("lu_pivots_to_permutation", needs, pivots)
    return condensed_forms.Permutation(size)(as_column(swaps))


def qr(
    x: ArrayLike, *, pivoting: bool = False, full_matrices: bool = True, use_magma: Any = None
) -> tuple[Array, ...]:
    """Orthonormal `q` and upper triangular `r`; with `pivoting`, also the order of the columns."""
    return tuple(QR(bool(full_matrices), bool(pivoting)).bind(as_matrices("qr", x)))


def _apply_householder(
    function_name: str, a: Array, taus: ArrayLike, c: Array, inverse: bool = False
) -> Array:
    """Multiply `c` by the product of the Householder reflectors in `a`, or its inverse if
    `inverse`.
    """
    a, factors = as_same_dtype(f"linalg.{function_name}", a, taus)
    if (
        not factors.ndim
        or factors.shape[:-1] != a.shape[:-2]
        or factors.shape[-1] > min(a.shape[-2:])
    ):
        raise make_shape_error(
            function_name, "shapes [...,m,n] and [...,k], with k at most m and n", a, taus
        )
    result: Array = _apply_block_reflector(
        slice_columns(a, 0, factors.shape[-1]), factors, c, inverse
    )
    return result


@functools.partial(jit, static_argnums=3)  # NumPy is slow on batches of thin matrices.
def _apply_block_reflector(v: Array, taus: Array, c: Array, inverse: bool) -> Array:
    """Apply I - v @ t @ v.H to `c`, where t = inverse(I + taus * triu(v.H @ v, 1)) * taus."""
    v, scale = tril(v, -1) + identity(v.aval), as_column(conj(taus) if inverse else taus)
    coupling, projection = scale * matmul(adjoint(v), v), scale * matmul(adjoint(v), c)
    return c - matmul(v, divide_left(coupling, projection, lower=inverse, unit_diagonal=True))


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """The leading columns of the product of the Householder reflections stored in `a`."""
    vectors = as_matrices("householder_product", a)
    if vectors.shape[-2] < vectors.shape[-1]:
        raise make_shape_error("householder_product", "at least as many rows as columns", a)
    return _apply_householder("householder_product", vectors, taus, identity(vectors.aval))


def ormqr(
    a: ArrayLike, taus: ArrayLike, c: ArrayLike, *, left: bool = True, transpose: bool = False
) -> Array:
    """`q @ c`, or else `c @ q`, for the reflections `q` in `a`, or `q.H` if `transpose`."""
    vectors, other = as_same_dtype("linalg.ormqr", as_matrices("ormqr", a), as_matrices("ormqr", c))
    other = other if left else adjoint(other)
    if other.shape[:-1] != vectors.shape[:-1]:
        raise make_shape_error(
            "ormqr", f"shapes [...,m,n] and [...,{'m,k' if left else 'k,m'}]", a, c
        )
    result = _apply_householder(
        "ormqr", vectors, taus, other, inverse=bool(transpose) == bool(left)
    )
    return result if left else adjoint(result)


def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """The `x` with `x @ a = b`, or `a @ x = b` if `left_side`. It reads one triangle of `a`."""
    matrix, rhs = as_same_dtype(
        "linalg.triangular_solve", as_square_matrices("triangular_solve", a), b
    )
    is_vector = rhs.ndim == matrix.ndim - 1
    if not is_vector and rhs.ndim != matrix.ndim:
        raise make_shape_error(
            "triangular_solve", "the same batch axes", a, b, error_type=TypeError
        )
    rhs = as_column(rhs) if is_vector else rhs if left_side else matrix_transpose(rhs)
    if rhs.shape[:-1] != matrix.shape[:-1]:
        needs = f"shapes [...,n,n] and [...,{'n,k' if left_side else 'k,n'}]"
        raise make_shape_error("triangular_solve", needs, a, b)
    solver = TriangularSolve(bool(transpose_a) == bool(left_side), bool(lower), bool(unit_diagonal))
    x = solver(rhs, conj(matrix) if conjugate_a else matrix)
    return reshape(x, x.shape[:-1]) if is_vector else x if left_side else matrix_transpose(x)


def tridiagonal_solve(
    dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, *, perturb_singular: bool = False
) -> Array:
    """Solve the systems whose row `i` is `dl[i], d[i], du[i]`. `dl[0]` and `du[-1]` are not read.

    With `perturb_singular`, tiny pivots are enlarged, so that the answer is finite.
    """
    rhs, *bands = as_same_dtype("linalg.tridiagonal_solve", b, dl, d, du)
    if rhs.ndim < 2 or any(band.shape != rhs.shape[:-1] for band in bands):
        needs = "three diagonals [...,n] and right-hand sides [...,n,k]"
        raise make_shape_error("tridiagonal_solve", needs, dl, d, du, b, error_type=TypeError)
    rhs = as_matrices("tridiagonal_solve", rhs)
    solver = TridiagonalSolve(perturb_singular=bool(perturb_singular))
    return solver(rhs, *[convert(band, rhs.dtype) for band in bands])


def eigh(
    x: ArrayLike,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    implementation: EighImplementation | None = None,
) -> tuple[Array, Array]:
    """The eigenvectors, and then the eigenvalues, of Hermitian matrices. They are always sorted."""
    a = as_square_matrices("eigh", x)
    w, v = Eigh(bool(lower)).bind(hermitian_part(a) if symmetrize_input else a)
    if subset_by_index is None:
        return v, w
    span = _parse_subset("eigh", subset_by_index, w)
    return slice_columns(v, span.start, span.stop), take_range(w, w.ndim - 1, span)


def eig(
    x: ArrayLike,
    *,
    compute_left_eigenvectors: bool = True,
    compute_right_eigenvectors: bool = True,
    enable_eigvec_derivs: bool = False,
    implementation: EigImplementation | None = None,
    use_magma: Any = None,
) -> list[Array]:
    """The complex eigenvalues, then the left and the right eigenvectors that are asked for.

    Unlike in JAX, the vectors can be differentiated without `enable_eigvec_derivs`.
    """
    primitive = Eig(bool(compute_left_eigenvectors), bool(compute_right_eigenvectors))
    return list(primitive.bind(as_square_matrices("eig", x)))


def svd(
    x: ArrayLike,
    *,
    full_matrices: bool = True,
    compute_uv: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    algorithm: SvdAlgorithm | None = None,
) -> Any:
    """`u, s, vh` with `x = u * s @ vh` and `s` descending; or without `compute_uv`, only `s`."""
    driver = "gesvd" if algorithm is SvdAlgorithm.QR else "gesdd"
    results = list(SVD(bool(compute_uv), bool(full_matrices), driver).bind(as_matrices("svd", x)))
    s = results[1 if compute_uv else 0]
    span = (
        range(s.shape[-1]) if subset_by_index is None else _parse_subset("svd", subset_by_index, s)
    )
    if len(span) == s.shape[-1]:
        return tuple(results) if compute_uv else s
    s = take_range(s, s.ndim - 1, span)
    if not compute_uv:
        return s
    if full_matrices:
        message = "svd cannot give both a subset and the full matrices."
        raise make_error(ValueError, message, fix="Pass full_matrices=False.")
    return (
        slice_columns(results[0], span.start, span.stop),
        s,
        slice_rows(results[2], span.start, span.stop),
    )


def qdwh(
    x: ArrayLike,
    *,
    is_hermitian: bool = False,
    max_iterations: int | None = None,
    eps: float | None = None,
    dynamic_shape: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[Array, Array, Array, Array]:
    """The polar factors `u, h` of `x = u @ h`, a count of iterations, and whether it succeeded.

    They come from LAPACK's SVD, so the count is 0 and the limits on iterating change nothing.
    With `dynamic_shape`, only that many rows and columns count, and the rest of each result is 0.
    """
    a = as_matrices("qdwh", x)
    if a.shape[-2] < a.shape[-1]:
        raise make_shape_error("qdwh", "at least as many rows as columns", x)
    if dynamic_shape is not None:
        i, j = (iota(a.shape[axis], a.ndim + axis, a.ndim) for axis in (-2, -1))
        inside = (i < dynamic_shape[0]) & (j < dynamic_shape[1])
        a = where(inside, a, 0)
    u = Polar()(a) if dynamic_shape is None else where(inside, Polar()(a), 0)
    succeeded = reduce("and", u == u, range(u.ndim))
    return u, hermitian_part(matmul(adjoint(u), a)), make_scalar(0, dtypes.int32), succeeded


def schur(
    x: ArrayLike,
    *,
    compute_schur_vectors: bool = True,
    sort_eig_vals: bool = False,
    select_callable: Callable[[Any], Any] | None = None,
) -> list[Array]:
    """The Schur form `t` and the vectors `z` of `x = z @ t @ z.H`. For real `x`, both are real.

    With `sort_eig_vals`, the complex eigenvalues that `select_callable` accepts come first.
    """
    if sort_eig_vals and select_callable is None:
        raise make_error(ValueError, "schur needs a select_callable to sort the eigenvalues by.")
    op = (
        condensed_forms.SortedSchur(select_callable)
        if sort_eig_vals and select_callable
        else condensed_forms.Schur()
    )
    results = op.bind(as_square_matrices("schur", x))
    return list(results if compute_schur_vectors else results[:1])


def hessenberg(a: ArrayLike) -> list[Array]:
    """The upper Hessenberg form with Householder vectors below it, and their factors."""
    return list(condensed_forms.Hessenberg().bind(as_square_matrices("hessenberg", a)))


def tridiagonal(a: ArrayLike, *, lower: bool = True) -> list[Array]:
    """For Hermitian `a`: Householder vectors, the diagonal, the off-diagonal, and the factors."""
    return list(condensed_forms.Tridiagonal(bool(lower)).bind(as_square_matrices("tridiagonal", a)))


def _parse_subset(function_name: str, bounds: tuple[int, int], values: Array) -> range:
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= values.shape[-1]:
        needs = f"(start, stop) with 0 <= start < stop <= {values.shape[-1]}"
        raise make_error(
            ValueError, f"{function_name} needs subset_by_index to be {needs}, but got {bounds}."
        )
    return range(*map(as_integer, bounds))


trace_cache.cache_module_traces(__name__)
