"""Linear systems. Where SciPy would raise for a singular matrix, results are not finite."""

from typing import Any

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.types import as_pair
from pullback.lax import linalg
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import stop_gradient, where
from pullback.primitives.linalg.matrices import as_column, as_row, conj, permute_rows
from pullback.primitives.linalg.operands import (
    as_square_matrices,
    broadcast_batch_shapes,
    make_shape_error,
    solve_system,
)
from pullback.primitives.linalg.solvers import Sylvester, TriangularSolve
from pullback.primitives.promotion import promote
from pullback.scipy.linalg.decompositions import cho_factor

__all__ = ["cho_solve", "inv", "lu_solve", "solve", "solve_sylvester", "solve_triangular"]


def _is_vector(function_name: str, a: ArrayLike, b: ArrayLike) -> bool:
    """Whether `b` is a vector or, as in JAX, a batch of them: one axis fewer than `a`, and of
    matching length.
    """
    matrix, rhs = as_array(a, function_name), as_array(b, function_name)
    return rhs.ndim == 1 or (rhs.ndim + 1, rhs.shape[-1:]) == (matrix.ndim, matrix.shape[-1:])


def _parse_trans(function_name: str, a: ArrayLike, trans: int | str) -> tuple[Array, bool]:
    """Return `a`, conjugated if `trans` is 2 or "C", and whether `trans` transposes it."""
    require_choice(function_name, "trans", trans, [0, 1, 2, "N", "T", "C"])
    matrix = as_array(a, function_name)
    return conj(matrix) if trans in (2, "C") else matrix, trans not in (0, "N")


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """The `x` with `a @ x = b`, from one triangle. `trans` 1 means `a.T`, and 2 means `a.H`."""
    matrix, transposed = _parse_trans("solve_triangular", a, trans)
    solver = TriangularSolve(transposed, bool(lower), bool(unit_diagonal))
    return solve_system("solve_triangular", solver, matrix, b, _is_vector("solve_triangular", a, b))


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` with `a @ x = b`, given `cho_factor(a)`."""
    c_and_lower = as_pair(c_and_lower, "(factor, lower)")
    factor, lower = as_array(c_and_lower[0], "cho_solve"), bool(c_and_lower[1])
    is_vector = _is_vector("cho_solve", factor, b)
    for transposed in not lower, lower:
        matrix = conj(factor) if transposed else factor
        b = solve_system("cho_solve", TriangularSolve(transposed, lower), matrix, b, is_vector)
    return as_array(b)


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` with `a @ x = b`, given `lu_factor(a)`. `trans` 1 means `a.T`, and 2 means `a.H`."""
    lu_and_piv = as_pair(lu_and_piv, "(factors, swaps)")
    lu, transposed = _parse_trans("lu_solve", as_square_matrices("lu_solve", lu_and_piv[0]), trans)
    is_vector = _is_vector("lu_solve", lu, b)
    x = as_column(as_array(b)) if is_vector else as_array(b)
    permutation = linalg.lu_pivots_to_permutation(lu_and_piv[1], lu.shape[-1])
    if x.shape[-2:-1] != lu.shape[-1:] or permutation.shape != lu.shape[:-1]:
        requirement = "factors [...,n,n], swaps [...,n] and either [n] or [...,n,k]"
        raise make_shape_error("lu_solve", requirement, *lu_and_piv, b)
    x = jnp.broadcast_to(x, broadcast_batch_shapes("lu_solve", lu, x) + x.shape[-2:])
    permutation = jnp.broadcast_to(
        jnp.argsort(permutation) if transposed else permutation, x.shape[:-1]
    )
    x = x if transposed else permute_rows(x, permutation)
    for lower in not transposed, transposed:
        x = solve_system(
            "lu_solve", TriangularSolve(transposed, lower, lower), lu, x, is_vector=False
        )
    x = permute_rows(x, permutation) if transposed else x
    return x[..., 0] if is_vector else x


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """The `x` with `a @ x = b`. Only `assume_a="pos"` changes the method, to Cholesky's."""
    require_choice("solve", "assume_a", assume_a, ["gen", "sym", "her", "pos"])
    return cho_solve(cho_factor(a, lower), b) if assume_a == "pos" else jnp.linalg.solve(a, b)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse of each matrix."""
    return jnp.linalg.inv(a)


def solve_sylvester(
    A: ArrayLike, B: ArrayLike, C: ArrayLike, *, method: str = "schur", tol: float = 1e-8
) -> Array:
    """The `x` with `A @ x + x @ B = C`. Both methods use Schur forms.

    It is NaN where an eigenvalue of `A` and one of `B` sum to within `tol` of zero.
    """
    require_choice("solve_sylvester", "method", method, ["schur", "eigen"])
    a, b, c = promote("solve_sylvester", A, B, C, inexact=True)
    a, b = as_square_matrices("solve_sylvester", a), as_square_matrices("solve_sylvester", b)
    if c.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise make_shape_error(
            "solve_sylvester", "shapes [...,m,m], [...,n,n] and [...,m,n]", A, B, C
        )
    batch = broadcast_batch_shapes("solve_sylvester", a, b, c)
    x = Sylvester()(*[jnp.broadcast_to(m, batch + m.shape[-2:]) for m in (c, a, b)])
    p, q = (jnp.linalg.eigvals(stop_gradient(m)) for m in (a, b))
    return where((abs(as_column(p) + as_row(q)) < tol).any((-2, -1), keepdims=True), jnp.nan, x)
