"""Linear algebra. Sizes from 9 exceed the unrolled formulas, and from 65 the NumPy path."""

import dataclasses
import functools

import numpy as np
import scipy.linalg

from table.case import case, floats, integers

C64, F64 = np.complex64, np.float64
# Factors and inverses amplify rounding by a condition number, which is below 50 here.
case = functools.partial(case, tolerance=1e-4)


def invertible(*shape, dtype=np.float32):
    """Return well-conditioned square matrices whose large off-diagonal elements force pivoting."""
    n = shape[-1]
    return floats(*shape, n, low=-1, high=1, dtype=dtype) + np.roll(
        np.eye(n, dtype=dtype), 1, 0
    ) * (n + 1)


def make_spd(*shape, dtype=np.float32):
    """Return positive definite matrices with well-separated eigenvalues."""
    n = shape[-1]
    a = floats(*shape, n, low=-0.5, high=0.5, dtype=dtype)
    return a + a.conj().mT + np.diag(2 * np.arange(n) + 3).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def call_symmetrized(f, a, *args, **kwargs):
    """Symmetrize `a`: `f` reads one triangle, but its derivative assumes that both are
    perturbed.
    """
    return f((a + adjoint(a)) / 2, *args, **kwargs)


def square_magnitudes(f, *args, **kwargs):
    """Return the squared magnitudes of the results, which are smooth and independent of phase."""
    return [(x * x.conj()).real for x in f(*args, **kwargs)]


def canonicalize_svd(f, *args, **kwargs):
    u, s, vh = f(*args, **kwargs)
    return s, u[..., :, :1] @ vh[..., :1, :], u[..., : s.shape[-1]] @ vh[..., : s.shape[-1], :]


def canonicalize_eig(f, a, **kwargs):
    """Return sums over the eigenvalues, which do not depend on their order."""
    w, *vectors = f(a, **kwargs)
    return [(w**3).sum(-1) + 0j] + [(v * w[..., None, :]) @ adjoint(v) + 0j for v in vectors]


def reconstruct_matrix(f, a, *args, **kwargs):
    t, z = f(a, *args, **kwargs)
    return z @ t @ adjoint(z)


def make_reflectors(*shape, dtype=np.float32):
    vectors, factors = np.linalg.qr(floats(*shape, dtype=dtype), "raw")
    return np.ascontiguousarray(vectors.mT), factors


def dense_tridiagonal_solve(dl, d, du, b, **_):
    eye = functools.partial(np.eye, d.shape[-1])
    return np.linalg.solve(sum(v[..., None] * eye(k=k) for k, v in enumerate([dl, d, du], -1)), b)


def lstsq_with_residuals(a, b):
    x, _, rank, s = np.linalg.lstsq(a, b)
    return x, (abs(a @ x - b).reshape(len(b), -1) ** 2).sum(0), rank, s


def call_krylov(f, a, b, **kwargs):
    return f((a + adjoint(a)) / 2 if f.__name__ == "cg" else a, b, **kwargs)[0]


def make_direct_solver(name):
    def solve(a, b, **_):
        return np.linalg.solve(a, b), None

    solve.__name__ = name
    return solve


EMPTY, EMPTY_BATCH = floats(0, 0), floats(0, 3, 3)
SINGULAR = np.float32([[1, 2, 0, 1], [2, 4, 0, 2], [0, 1, 1, 0], [3, 0, 1, 1]])
WITH_NAN = np.stack([make_spd(3), np.full((3, 3), np.nan, np.float32)])
BANDS = floats(2, 4), floats(2, 4, low=4, high=5), floats(2, 4, seed=1)

NUMPY = [
    case("solve", invertible(2), floats(2)),
    case("solve", invertible(5, 3), floats(3, 2)),
    case("solve", invertible(8), floats(8)),
    case("solve", invertible(2, 9), floats(2, 9, 2)),
    case("solve", invertible(65, dtype=F64), floats(65, dtype=F64)),
    case("solve", invertible(2, 1, 2, dtype=C64), floats(3, 2, 1)),
    case("solve", EMPTY, floats(0)),
    case("solve", invertible(2), floats(2, 0)),
    case("inv", invertible(1)),
    case("inv", invertible(2, 3)),
    case("inv", WITH_NAN, smooth=False),
    case("inv", EMPTY_BATCH),
    case("inv", integers(2, 2)),
    *[case("det", invertible(2, n)) for n in (1, 2, 3, 4, 9)],
    case("det", invertible(4, dtype=C64)),
    case("det", SINGULAR),
    case("det", EMPTY),
    case("slogdet", invertible(2, 3)),
    case("slogdet", invertible(9, dtype=C64)),
    case("slogdet", invertible(2, dtype=C64)),
    case("slogdet", SINGULAR, smooth=False),
    case("slogdet", invertible(4), method="qr", oracle=lambda a, method: np.linalg.slogdet(a)),
    case("cholesky", make_spd(2, 3)),
    case("cholesky", make_spd(2, dtype=C64), upper=True),
    case("cholesky", make_spd(9)),
    case("cholesky", make_spd(65, dtype=C64), smooth=False),
    case("cholesky", np.float32([[[1, 2], [2, 1]], [[2, 1], [1, 2]]]), oracle="jax", smooth=False),
    case("cholesky", EMPTY),
    case("qr", floats(2, 4, 3)),
    case("qr", floats(2, 4, dtype=C64)),
    case("qr", floats(4, 2, dtype=C64), "complete"),
    case("qr", floats(65, 2), "r"),
    *[case("qr", floats(*shape), "raw", smooth=False) for shape in [(4, 3), (2, 2, 3), (20, 8)]],
    case("qr", floats(10, 9), "raw", smooth=False),
    case("qr", np.float32([[0, 1e30], [0, 2e30], [0, -2e30]]), "raw", smooth=False),
    case("qr", floats(3, 0), "complete"),
    case("eigh", make_spd(2, 3), through=square_magnitudes),
    case("eigh", make_spd(3, dtype=C64), "U", through=square_magnitudes),
    case("eigh", make_spd(65, dtype=F64), through=square_magnitudes, smooth=False),
    case("eigh", EMPTY),
    case("eigvalsh", make_spd(4)),
    case("eigvalsh", WITH_NAN, oracle="jax", smooth=False),
    case("eig", invertible(2, 3), through=canonicalize_eig),
    case("eig", invertible(3, dtype=C64), through=canonicalize_eig),
    case("eigvals", invertible(4), through=lambda f, a: (f(a) ** 4).sum() + 0j),
    case("svd", floats(2, 4, 3), False, through=canonicalize_svd),
    case("svd", floats(2, 4, dtype=C64), False, through=canonicalize_svd),
    case("svd", floats(3, 3, dtype=C64), through=canonicalize_svd),
    case("svd", floats(65, 2), through=canonicalize_svd, smooth=False),
    case(
        "svd",
        make_spd(3) - 6 * np.eye(3, dtype=np.float32),
        hermitian=True,
        through=canonicalize_svd,
    ),
    case("svd", floats(0, 2), smooth=False),
    case("svdvals", floats(3, 4)),
    case(
        "svdvals", np.float32([[np.inf, 1], [1, 1]]), oracle=lambda a: a[0] * np.nan, smooth=False
    ),
    case("pinv", floats(2, 4, 2)),
    case("pinv", floats(2, 3, dtype=C64)),
    case("pinv", np.eye(3, dtype=np.float32)),
    case("pinv", make_spd(3), hermitian=True),
    case("pinv", SINGULAR, 1e-3, smooth=False),
    case("pinv", floats(0, 2)),
    case("lstsq", floats(5, 2), floats(5), oracle=lstsq_with_residuals),
    case("lstsq", floats(4, 3, dtype=C64), floats(4, 2), oracle=lstsq_with_residuals),
    case("lstsq", floats(2, 3), floats(2), numpy_resid=True, oracle="jax", traceable=False),
    case("lstsq", floats(0, 3), floats(0), oracle="jax"),
    case("norm", floats(2, 3, 2)),
    case("norm", floats(3, dtype=C64), keepdims=True),
    case("norm", integers(3)),
    case("norm", floats(0)),
    case("norm", np.float32([[1, np.inf], [np.nan, 0]]), axis=1, smooth=False),
    *[case("norm", floats(2, 3), p, 1) for p in (0, 1, 3, -1.5, np.inf, -np.inf)],
    *[case("norm", floats(3, 2, 4), p, (2, 0), True) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)],
    case("vector_norm", floats(2, 3, 2), axis=(0, 2), ord=1, keepdims=True),
    case("matrix_norm", floats(2, 3, 2), ord=-np.inf),
    *[case("cond", invertible(2, 2), p) for p in (None, -2, 1)],
    case("cond", np.zeros((2, 2), np.float32), "fro", smooth=False),
    case("matrix_rank", np.stack([SINGULAR, invertible(4)])),
    case("matrix_rank", np.diag(np.float32([9, 1, 0.01])), 0.5, hermitian=True),
    case("matrix_rank", floats(3)),
    *[case("matrix_power", invertible(2, 2), n) for n in (0, 1, 5, -2)],
    case("matrix_power", integers(2, 2), 3),
    case("multi_dot", [floats(3), floats(3, 5), floats(5, 2), floats(2, 4)]),
    case("multi_dot", [floats(2, 3), floats(3, 5), floats(5)]),
    case("tensorinv", invertible(4).reshape(2, 2, 4)),
    case("tensorsolve", invertible(4).reshape(2, 4, 2), floats(4), axes=(0, 2)),
    case("cross", floats(3, 2), floats(3, 1), axis=0),
    case("outer", floats(2), floats(3)),
    case("diagonal", floats(2, 3, 4), offset=1),
    case("trace", floats(2, 3, 4), offset=-1),
    case("tensordot", floats(2, 3), floats(3, 4), axes=1),
]

LAX = [
    case("cholesky", make_spd(3), symmetrize_input=False, through=call_symmetrized,
        oracle=lambda a, **_: np.linalg.cholesky(a)),
    case("cholesky_update", np.triu(make_spd(3)), floats(3),
        oracle=lambda r, w: np.linalg.cholesky(r.T @ r + np.outer(w, w)).T),
    case("symmetric_product", floats(2, 3), floats(2, 2), alpha=2.0, beta=0.5,
        symmetrize_output=True),
    case("lu", floats(2, 4, 3)),
    case("lu", floats(2, 3, dtype=C64)),
    case("lu", floats(2, 5)),
    case("lu", floats(5, 2, dtype=C64)),
    case("lu", invertible(9)),
    case("lu", SINGULAR, smooth=False),
    case("lu", floats(2, 0)),
    case("lu_pivots_to_permutation", np.int32([[2, 2, 3], [0, 3, 2]]), 4),
    case("lu_pivots_to_permutation", np.int32([8, 5, 8]), 9),
    case("qr", floats(2, 4, 3), pivoting=True, full_matrices=False),
    case("householder_product", *make_reflectors(2, 4, 3, dtype=C64)),
    case("ormqr", *make_reflectors(3, 2, dtype=C64), floats(3, 2, dtype=C64), transpose=True),
    case("ormqr", *make_reflectors(3, 3), floats(2, 3), left=False),
    case("triangular_solve", make_spd(5, 3), floats(5, 2, 3)),
    case("triangular_solve", make_spd(3), floats(3), left_side=True, lower=True, transpose_a=True),
    case("triangular_solve", make_spd(9, dtype=C64), floats(9, 2, dtype=C64), left_side=True,
        conjugate_a=True, unit_diagonal=True),
    case("tridiagonal_solve", *BANDS, floats(2, 4, 2), oracle=dense_tridiagonal_solve),
    case("tridiagonal_solve", *[floats(1, dtype=C64)] * 3, floats(1, 1, dtype=C64),
        perturb_singular=True, oracle=dense_tridiagonal_solve),
    case("eigh", make_spd(4), subset_by_index=(1, 3), through=square_magnitudes,
        oracle=lambda a, **_: [x[..., 1:3] for x in np.linalg.eigh(a)[::-1]]),
    case("eig", invertible(3), through=canonicalize_eig,
         oracle=lambda a: scipy.linalg.eig(a, left=True)),
    case("svd", floats(4, 3), full_matrices=False, subset_by_index=(0, 2), through=canonicalize_svd,
        oracle=lambda a, **_: (lambda u, s, vh: (u[:, :2], s[:2], vh[:2]))(*np.linalg.svd(a))),
    case("qdwh", floats(4, 2), through=lambda f, a: f(a)[:2], oracle=scipy.linalg.polar),
    case("schur", floats(2, 3, 3), through=reconstruct_matrix, smooth=False),
    case("hessenberg", floats(2, 4, 4), smooth=False),
    case("hessenberg", floats(1, 1), smooth=False),
    case("tridiagonal", make_spd(4, dtype=C64), smooth=False),
    case("tridiagonal", make_spd(2, 3), lower=False, smooth=False),
]  # fmt: skip

SCIPY = [
    case("cholesky", make_spd(3, dtype=C64), through=call_symmetrized),
    case("cho_factor", make_spd(2), True, through=lambda f, *args: call_symmetrized(f, *args)[0],
        oracle="jax"),
    case("cho_solve", (np.triu(make_spd(3, dtype=C64)), False), floats(3)),
    case("cho_solve", (np.tril(make_spd(2, 3)), True), floats(2, 3), oracle="jax"),
    case("lu", floats(3, 2)),
    case("lu", floats(2, 3, dtype=C64), permute_l=True),
    case("lu_factor", invertible(3)),
    case("lu_solve", scipy.linalg.lu_factor(invertible(3)), floats(3)),
    case("lu_solve", scipy.linalg.lu_factor(invertible(3, dtype=C64)), floats(3, 2), trans=2),
    case("solve", invertible(2), floats(2, 3)),
    case("solve", make_spd(3), floats(3), assume_a="pos", through=call_symmetrized),
    case("solve_triangular", make_spd(3), floats(2, 3, 2), lower=True),
    case("solve_triangular", make_spd(9, dtype=C64), floats(9), "C"),
    case("solve_sylvester", make_spd(2), invertible(3), floats(2, 3)),
    case("inv", invertible(2)),
    case("det", invertible(2)),
    case("qr", floats(4, 2)),
    case("qr", floats(3, 4), mode="r", pivoting=True),
    case("qr_multiply", floats(4, 3), floats(2, 4)),
    case("qr_multiply", floats(4, 3, dtype=C64), floats(3, dtype=C64), "left", conjugate=True),
    case("svd", floats(3, 2), False, lapack_driver="gesvd", through=canonicalize_svd),
    case("eigh", make_spd(3), eigvals_only=True),
    *[
        case("eigh", make_spd(3), make_spd(3)[::-1, ::-1], type=kind, through=square_magnitudes,
            like_jax=False)
        for kind in (1, 2, 3)
    ],
    case("eigh_tridiagonal", np.float32([1, 3, 5]), floats(2), through=square_magnitudes),
    case("eigh_tridiagonal", floats(4), floats(3), eigvals_only=True, select="i",
        select_range=(1, 2)),
    case("schur", floats(3, 3), "complex", through=reconstruct_matrix, smooth=False),
    case("rsf2csf", *scipy.linalg.schur(invertible(3)), smooth=False,
        through=lambda f, t, z: reconstruct_matrix(f, t, z)),
    case("hessenberg", floats(4, 4, dtype=C64), calc_q=True, smooth=False),
    case("polar", floats(4, 2, dtype=C64)),
    case("polar", floats(2, 3), "left"),
    case("polar", np.eye(2, dtype=np.float32)),
    case("expm", floats(2, 2, 2) * np.float32([0.1, 4])[:, None, None]),
    case("expm", floats(9, 9, dtype=np.complex128), smooth=False),
    case("expm", np.triu(floats(2, 2)), upper_triangular=True, smooth=False,
        oracle=lambda a, **_: scipy.linalg.expm(a)),
    case("expm_frechet", floats(2, 2), floats(2, 2, seed=1), smooth=False),
    case("sqrtm", make_spd(3)),
    case("funm", invertible(3), lambda x: x * x, smooth=False),
    case("block_diag", floats(2, 1), floats(2), floats(0, 1), floats()),
    case("toeplitz", floats(3, dtype=C64)),
    case("toeplitz", floats(2, 3), floats(4)),
    case("toeplitz", floats(0)),
    case("hankel", floats(3)),
    case("hankel", integers(3), integers(2)),
    case("circulant", floats(2, 3)),
    *[case("convolution_matrix", floats(k), n, mode) for k, n, mode in
      [(2, 3, "full"), (4, 5, "same"), (5, 2, "same"), (4, 2, "valid")]],
    case("leslie", floats(3), floats(2)),
    case("companion", floats(2, 4, low=1)),
    case("fiedler", integers(3)),
    *[case("fiedler_companion", floats(n, low=1)) for n in (2, 3, 6, 7)],
    case("dft", 3, "sqrtn"),
    case("hadamard", 4),
    case("helmert", 3, full=True),
    case("hilbert", 3),
    case("invhilbert", 3),
    case("pascal", 4, "lower"),
    case("invpascal", 4),
]  # fmt: skip

KRYLOV = [
    case("cg", make_spd(4), floats(4), tol=1e-12, through=call_krylov,
         oracle=make_direct_solver("cg")),
    case("bicgstab", make_spd(3) + np.triu(floats(3, 3)), floats(3), tol=1e-12, through=call_krylov,
        oracle=make_direct_solver("bicgstab")),
    case("gmres", invertible(3), floats(3), tol=1e-12, maxiter=2, through=call_krylov,
        oracle=make_direct_solver("gmres")),
]  # fmt: skip

LIBRARIES = {
    "numpy.linalg": NUMPY, "lax.linalg": LAX, "scipy.linalg": SCIPY, "scipy.sparse.linalg": KRYLOV,
}  # fmt: skip
CASES = [
    dataclasses.replace(each, name=f"{library}.{each.name}")
    for library, rows in LIBRARIES.items()
    for each in rows
]
TESTED_ELSEWHERE = {"scipy.optimize.minimize": "test_linalg.py"}
