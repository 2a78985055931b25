"""A sparse direct solver, and an iterative eigensolver."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.errors import describe_operand, make_error
from pullback.experimental.sparse.bcsr import BCSR
from pullback.experimental.sparse.matrices import contract_formats
from pullback.transforms.callbacks import pure_callback
from pullback.transforms.jit import jit
from pullback.typing import ArrayLike

__all__ = ["lobpcg_standard", "spsolve"]

_COLUMN_ORDERINGS = {0: "NATURAL", 1: "COLAMD", 2: "MMD_AT_PLUS_A", 3: "MMD_ATA"}
"""SuperLU's fill-reducing ordering for each value of `reorder`."""


def _solve_on_host(ordering: str, transpose: bool, *operands: Any) -> Any:
    import scipy.sparse.linalg

    data, indices, indptr, b = map(np.asarray, operands)
    positions, size = np.arange(indices.size), b.size
    rows = np.searchsorted(indptr, positions, side="right") - 1
    columns = np.where(indices < 0, indices + size, indices)
    is_stored = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
    coordinates = rows[is_stored], columns[is_stored]
    matrix = scipy.sparse.csr_array((data[is_stored], coordinates), shape=(size, size))
    solution = scipy.sparse.linalg.spsolve(matrix.T if transpose else matrix, b, ordering, False)
    return solution.astype(b.dtype)


def _solve_system(mat: BCSR, b: Array, ordering: str) -> Array:
    def solve(transpose: bool, _: Any, b: Array) -> Any:
        callback = functools.partial(_solve_on_host, ordering, transpose)
        return pure_callback(
            callback, b, mat.data, mat.indices, mat.indptr, b, vmap_method="sequential"
        )

    solution: Array = lax.custom_linear_solve(
        lambda x: contract_formats(mat, x, (((1,), (0,)), ((), ()))),
        b,
        functools.partial(solve, False),
        functools.partial(solve, True),
    )
    return solution


_solve_compiled = jit(_solve_system, static_argnums=2)


def spsolve(
    data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, b: ArrayLike, tol: float = 1e-6,
    reorder: int = 1,
) -> Array:  # fmt: skip
    """The `x` with `A @ x == b`, for the square CSR matrix `A`, by SciPy's SuperLU on the host.

    `reorder` selects the column ordering: 0 none, 1 COLAMD, 2 and 3 minimum degree. `tol` is the
    rank threshold of a QR solver, so this LU solver does not use it. A singular `A` gives NaN.
    """
    data, b = jnp.asarray(data), jnp.asarray(b)
    is_supported = dtypes.is_inexact(b.dtype) and not dtypes.is_half(b.dtype)
    if b.ndim != 1 or data.dtype != b.dtype or not is_supported:
        raise make_error(
            ValueError,
            "spsolve requires a vector `b`, and `data` and `b` of one float or complex dtype of "
            "at least 32 bits.",
            describe_operand(data, "data"),
            describe_operand(b, "b"),
        )
    if reorder not in _COLUMN_ORDERINGS:
        raise make_error(ValueError, f"reorder must be 0, 1, 2 or 3, but is {reorder!r}.")
    mat = BCSR((data, indices, indptr), shape=(b.size, b.size))
    solution: Array = _solve_compiled(mat, b, _COLUMN_ORDERINGS[reorder])
    return solution


def lobpcg_standard(
    A: Any, X: ArrayLike, m: int = 100, tol: ArrayLike | None = None
) -> tuple[Array, Array, Array]:
    """The `k` largest eigenvalues of a Hermitian operator, their vectors, and the iteration count.

    `A` is a dense or sparse matrix, or a function that multiplies a matrix by it. The columns of
    `X`, of shape `(n, k)` with `0 < 5 * k < n`, are the initial directions. It stops after `m`
    iterations, or once each `norm(A @ v - w * v) < 10 * n * tol * (abs(w) + norm(A @ v))`.
    `tol` defaults to the machine epsilon.
    """
    X = jnp.asarray(X)
    if X.ndim != 2 or not 0 < 5 * X.shape[1] < X.shape[0]:
        message = "lobpcg_standard requires `X` of shape (n, k), with 0 < 5 * k < n."
        raise make_error(ValueError, message, describe_operand(X, "X"))
    (n, k), tol = X.shape, jnp.finfo(X.dtype).eps if tol is None else tol
    if not callable(A) and A.shape != (n, n):
        raise make_error(ValueError, f"`A` must have shape {(n, n)}, but has {A.shape}.")
    multiply: Callable[[Array], Array] = A if callable(A) else lambda x: A @ x

    def compute_ritz_pairs(directions: Array) -> tuple[Array, Array, Array, Array]:
        """Return the best eigenvalues and vectors in a span, their residuals, and the steps."""
        # Householder's Q is orthonormal even if converged directions are linearly dependent.
        basis = jnp.linalg.qr(directions)[0]
        image = multiply(basis)
        if (image.shape, image.dtype) != (basis.shape, basis.dtype):
            message = f"`A` must preserve shape and dtype, but maps {basis.aval} to {image.aval}."
            raise make_error(ValueError, message)
        values, weights = jnp.linalg.eigh(basis.conj().T @ image)
        values, weights = values[::-1][:k], weights[:, ::-1][:, :k]
        vectors = basis @ weights
        residuals = image @ weights - vectors * values[None].astype(X.dtype)
        return values, vectors, residuals, basis[:, k:] @ weights[k:]

    def should_continue(state: tuple[Array, ...]) -> Array:
        iteration, values, _, residuals, _ = state
        errors = jnp.linalg.norm(residuals, axis=0)
        scale = abs(values) + jnp.hypot(values, errors)  # A residual is orthogonal to its vector.
        return (iteration < m) & jnp.any(errors > 10 * n * tol * scale)

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        return state[0] + 1, *compute_ritz_pairs(jnp.concatenate(state[2:], 1))

    initial_state = jnp.zeros((), np.int32), *compute_ritz_pairs(X)
    iteration_count, values, vectors, *_ = lax.while_loop(should_continue, iterate, initial_state)
    return values, vectors, iteration_count
