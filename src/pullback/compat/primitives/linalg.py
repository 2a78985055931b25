"""Matrix factorizations and solvers."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback import lax
from pullback.compat.jaxprs import Jaxpr, JaxprEqn, jaxpr_as_fun
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
    get_opaque_primitive,
)
from pullback.compat.primitives.control_flow import bind_jit
from pullback.core.array import Array
from pullback.core.graph import Var
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.lax import linalg
from pullback.primitives.linalg.determinants import Determinant, LogDeterminant
from pullback.primitives.linalg.factorizations import LU, QR, Cholesky
from pullback.primitives.linalg.matrices import matrix_transpose
from pullback.primitives.linalg.solvers import Solve, TriangularSolve
from pullback.primitives.linalg.spectral import SVD, Eig, Eigh


def _apply_eigh(x: Array, algorithm: Any = None, **params: Any) -> Any:
    return linalg.eigh(x, symmetrize_input=False, implementation=algorithm, **params)


def _apply_svd(x: Array, *, compute_uv: bool, **params: Any) -> list[Any]:
    """Return the singular values first, unlike `linalg.svd`."""
    result: Any = linalg.svd(x, compute_uv=compute_uv, **params)
    return [result[1], result[0], result[2]] if compute_uv else [result]


def _apply_linear_solve(*args: Array, const_lengths: Any, jaxprs: Any) -> Any:
    """Solve with the `jaxprs` (matvec, vecmat, solve, transpose_solve), whose constants lead."""
    functions: list[Any] = []
    for count, jaxpr in zip(const_lengths, jaxprs):
        functions.append(jaxpr and functools.partial(jaxpr_as_fun(jaxpr), *args[:count]))
        args = args[count:]
    matvec, _, solve, transpose_solve = functions

    def wrap_solver(solver: Any) -> Any:
        def solve_with_aux(_: Any, b: Sequence[Array]) -> Any:
            outs = solver(*b)
            return outs[: len(b)], outs[len(b) :]

        return solver and solve_with_aux

    x, aux = lax.custom_linear_solve(
        lambda x: matvec(*x), list(args), wrap_solver(solve), wrap_solver(transpose_solve),
        has_aux=True,
    )  # fmt: skip
    return [*x, *aux]


define_from_module(linalg, "eig hessenberg lu qr schur tridiagonal", multiple_results=True)
define_from_module(linalg, "cholesky_update householder_product lu_pivots_to_permutation ormqr")
define_from_module(linalg, "symmetric_product triangular_solve tridiagonal_solve")
define_primitive("cholesky", functools.partial(linalg.cholesky, symmetrize_input=False))
define_primitive("eigh", _apply_eigh, multiple_results=True)
define_primitive("svd", _apply_svd, multiple_results=True)
define_primitive(
    "linear_solve", _apply_linear_solve, name="custom_linear_solve", multiple_results=True
)


@export_rule(Cholesky, Eig, Eigh, LU, QR, SVD)
def _export_factorization(op: Primitive, a: Array) -> Any:
    bind = functools.partial(PRIMITIVES[op.name.lower()].bind, a)
    match op:
        case QR():
            return bind(pivoting=op.pivoting, full_matrices=op.full, use_magma=None)
        case Eig():
            return bind(
                compute_left_eigenvectors=op.left, compute_right_eigenvectors=op.right,
                enable_eigvec_derivs=False, implementation=None,
            )  # fmt: skip
        case Eigh():
            v, w = bind(
                lower=op.is_lower, sort_eigenvalues=True, subset_by_index=None, algorithm=None
            )
            return [w, v] if op.vectors else [w]
        case SVD():
            s, *vectors = bind(
                full_matrices=op.full, compute_uv=op.vectors, subset_by_index=None, algorithm=None
            )
            return [*vectors[:1], s, *vectors[1:]]
    return bind()


@export_rule(TriangularSolve)
def _export_triangular_solve(op: TriangularSolve, b: Array, a: Array) -> Any:
    return PRIMITIVES["triangular_solve"].bind(
        a, b, left_side=True, lower=op.is_lower, transpose_a=op.transposed, conjugate_a=False,
        unit_diagonal=op.unit_diagonal,
    )  # fmt: skip


@functools.lru_cache(256)
def _make_opaque_jaxpr(op: Primitive, *types: ArrayType) -> Jaxpr:
    """Return a jaxpr that applies `op` to its inputs in reverse order."""
    inputs = list(map(Var, types))
    outputs = list(map(Var, op.wrap_results(op.abstract_eval(*types[::-1]))))
    primitive = get_opaque_primitive(op.name, op.multiple_results)
    return Jaxpr(
        [], inputs, outputs, [JaxprEqn(inputs[::-1], outputs, primitive, {"operation": op})]
    )


def _bind_named_function(name: str, op: Primitive, *args: Array) -> Any:
    """Bind `op` as a call of `jax.numpy.linalg.<name>`, which interpreters recognize by name."""
    outs = bind_jit(name, _make_opaque_jaxpr(op, *[x.aval for x in args]), *args)
    return outs if op.multiple_results else outs[0]


@export_rule(Determinant, LogDeterminant)
def _export_determinant(op: Primitive, a: Array) -> Any:
    return _bind_named_function("det" if isinstance(op, Determinant) else "slogdet", op, a)


@export_rule(Solve)
def _export_solve(op: Solve, b: Array, a: Array, *factors: Array) -> Any:
    if factors:
        return None
    return _bind_named_function("solve", Solve(), matrix_transpose(a) if op.transposed else a, b)
