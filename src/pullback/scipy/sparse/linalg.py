"""Krylov solvers. `A` and the preconditioner `M` are matrices, or linear functions of pytrees.

Each stops when `norm(b - A(x)) <= max(tol * norm(b), atol)`, or after `maxiter` steps, by default
ten for each unknown. Derivatives are found by solving another system, so they are right only if
both solves converge.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pullback.numpy as jnp
from pullback import lax, tree
from pullback.core import dtypes
from pullback.core.array import Array, as_array, is_array_like
from pullback.core.errors import make_error
from pullback.flatten_util import ravel_pytree
from pullback.numpy.validation import require_choice
from pullback.primitives.linalg.operands import make_shape_error
from pullback.scipy.linalg import solve_triangular
from pullback.transforms.jit import jit

__all__ = ["bicgstab", "cg", "gmres"]

PyTree = Any
State = tuple[Array, ...]
_norm = jnp.linalg.norm


@dataclass(frozen=True)
class _LinearSystem:
    """A linear system `matvec(x) = b` on flat vectors."""

    matvec: Callable[[Array], Array]
    precondition: Callable[[Array], Array]
    b: Array
    tolerance: Array
    """The residual norm at which iteration stops."""
    max_iterations: int

    def iterate(self, step: Callable[..., State], *start: Array) -> Array:
        """Repeat `step` on a state that begins with `x` and its residual, and return `x`."""

        def should_continue(carry: tuple[Array, State]) -> Array:
            return (carry[0] < self.max_iterations) & (_norm(carry[1][1]) > self.tolerance)

        x: Array = lax.while_loop(should_continue, lambda c: (c[0] + 1, step(*c[1])), (0, start))[
            1
        ][0]
        return x


def _solve_cg(system: _LinearSystem, x: Array, r: Array) -> Array:
    def step(x: Array, r: Array, p: Array, rho: Array) -> State:
        product = system.matvec(p)
        alpha = rho / jnp.vdot(p, product).real
        x, r = x + alpha * p, r - alpha * product
        z = system.precondition(r)
        next_rho = jnp.vdot(r, z).real
        return x, r, z + next_rho / rho * p, next_rho

    z = system.precondition(r)
    return system.iterate(step, x, r, z, jnp.vdot(r, z).real)


def _solve_bicgstab(system: _LinearSystem, x: Array, shadow: Array) -> Array:
    """Solve `system` by BiCGSTAB (van der Vorst, 1992). `shadow` is the initial residual."""

    def step(x: Array, r: Array, p: Array, rho: Array) -> State:
        y = system.precondition(p)
        v = system.matvec(y)
        alpha = rho / jnp.vdot(shadow, v)
        s = r - alpha * v
        z = system.precondition(s)
        t = system.matvec(z)
        omega = jnp.where(_norm(s) <= system.tolerance, 0, jnp.vdot(t, s) / jnp.vdot(t, t))
        x, r = x + alpha * y + omega * z, s - omega * t
        next_rho = jnp.vdot(shadow, r)
        p = r + next_rho / rho * alpha / omega * (p - omega * v)
        # The next step would divide by zero, so stop.
        has_breakdown = (next_rho == 0) | (omega == 0)
        return x, jnp.where(has_breakdown, 0, r), p, next_rho

    return system.iterate(step, x, shadow, shadow, jnp.vdot(shadow, shadow))


def _solve_gmres(
    system: _LinearSystem, x: Array, r: Array, restart: int, exit_early: bool
) -> Array:
    """Solve `system` by restarted GMRES (Saad and Schultz, 1986). With `exit_early`, a cycle ends
    once its residual is within tolerance.
    """
    size, eps = min(restart, len(x)), float(dtypes.finfo(x.dtype).eps)

    def run_arnoldi_step(state: State) -> State:
        """Run one Arnoldi iteration. A Givens rotation keeps the Hessenberg matrix triangular."""
        k, basis, triangular, rotations = state
        w = system.precondition(system.matvec(basis[k]))
        h, initial_norm = jnp.zeros(size + 1, x.dtype), _norm(w)
        for _ in range(2):  # Gram-Schmidt loses orthogonality in one pass, and regains it in two.
            projections = basis.conj() @ w
            h, w = h + projections, w - projections @ basis
        remainder_norm = jnp.where(_norm(w) > eps * initial_norm, _norm(w), 0)
        h = rotations @ h
        length = jnp.hypot(abs(h[k]), remainder_norm)
        cosine, sine = (
            jnp.where(length == 0, 1, h[k] / length),
            jnp.where(remainder_norm == 0, 0, remainder_norm / length),
        )
        upper, lower = rotations[k], rotations[k + 1]
        rotations = rotations.at[k].set(cosine.conj() * upper + sine * lower)
        return (
            k + 1,
            basis.at[k + 1].set(jnp.where(remainder_norm == 0, 0, w / remainder_norm)),
            triangular.at[:, k].set(h.at[k].set(jnp.where(length == 0, 1, length))[:size]),
            rotations.at[k + 1].set(cosine * lower - sine * upper),
        )

    def run_restart_cycle(x: Array, r: Array) -> State:
        z = system.precondition(r)
        relative_tolerance = system.tolerance / _norm(r) if exit_early else 0

        def should_extend_basis(state: State) -> Array:
            """Whether to continue. `rotations[k, 0]` is the relative residual after `k`
            iterations.
            """
            return (state[0] < size) & (abs(state[3][state[0], 0]) > relative_tolerance)

        basis = jnp.zeros((size + 1, len(x)), x.dtype).at[0].set(z / _norm(z))
        start = jnp.array(0), basis, jnp.eye(size, dtype=x.dtype), jnp.eye(size + 1, dtype=x.dtype)
        k, basis, triangular, rotations = lax.while_loop(
            should_extend_basis, run_arnoldi_step, start
        )
        target = jnp.where(jnp.arange(size) < k, _norm(z) * rotations[:size, 0], 0)
        x = x + solve_triangular(triangular, target) @ basis[:size]
        return x, system.b - system.matvec(x)

    return system.iterate(run_restart_cycle, x, r)


def _as_function(function_name: str, name: str, operator: Any) -> Callable[[PyTree], PyTree]:
    if callable(operator):
        return operator  # type: ignore[no-any-return]
    if is_array_like(operator):
        operator = as_array(operator)
        if operator.ndim != 2 or operator.shape[0] != operator.shape[1]:
            raise make_shape_error(
                function_name, f"{name} to be a square matrix or a function", operator
            )
    elif not hasattr(operator, "__matmul__"):
        type_name = type(operator).__name__
        raise make_error(
            TypeError,
            f"{function_name} needs {name} to be a matrix or a function, not a {type_name}.",
        )
    return lambda x: operator @ x


def _solve_pytree_system(
    function_name: str, method: Callable[[_LinearSystem, Array, Array], Array], A: Any, b: PyTree,
    x0: PyTree,
    tol: Any, atol: Any, maxiter: int | None, M: Any,
) -> PyTree:  # fmt: skip
    b = tree.map(
        lambda leaf: jnp.asarray(leaf, dtypes.to_inexact(as_array(leaf, function_name).dtype)), b
    )
    if not tree.leaves(b):
        raise make_error(TypeError, f"{function_name} needs arrays as `b`, but got {b}.")
    x0 = tree.map(jnp.zeros_like, b) if x0 is None else x0
    if tree.structure(x0) != tree.structure(b):
        message = f"{function_name} needs x0 to have b's structure, {tree.structure(b)}."
        raise make_error(ValueError, message, ("x0 has", tree.structure(x0)))
    for guess, leaf in zip(tree.leaves(x0), tree.leaves(b)):
        if as_array(guess, function_name).shape != leaf.shape:
            raise make_shape_error(function_name, "x0 and b to have the same shapes", guess, leaf)
    preconditioner = (lambda x: x) if M is None else _as_function(function_name, "M", M)

    def solve(matvec: Callable[[PyTree], PyTree], b: PyTree) -> PyTree:
        rhs, unravel = ravel_pytree(b)

        def flatten_operator(f: Callable[[PyTree], PyTree]) -> Callable[[Array], Array]:
            def apply(x: Array) -> Array:
                y: Array = ravel_pytree(f(unravel(x)))[0]
                if y.dtype.kind == "c" != x.dtype.kind:
                    message = f"{function_name} has a complex operator, but `b` is real."
                    raise make_error(TypeError, message, fix="Convert b with .astype(complex).")
                return y

            return apply

        tolerance = jnp.maximum(tol * _norm(rhs), atol)
        max_iterations = 10 * rhs.size if maxiter is None else maxiter
        system = _LinearSystem(
            flatten_operator(matvec),
            flatten_operator(preconditioner),
            rhs,
            tolerance,
            max_iterations,
        )
        # Start from zero if the right-hand side is zero, as it often is in derivatives.
        x = jnp.where(rhs.any(), ravel_pytree(x0)[0].astype(rhs.dtype), 0)
        r = rhs - system.matvec(x)
        # A non-finite residual ends the loop immediately, so the result must be NaN.
        x = jnp.where(jnp.isfinite(r).all(), x.astype(r.dtype), jnp.nan)
        # `tolerance` is an argument, not a loop constant, so another `b` reuses the compiled code.
        iterate = jit(lambda tolerance: method(replace(system, tolerance=tolerance), x, r))
        return unravel(iterate(tolerance) if rhs.size else x)

    is_real = all(leaf.dtype.kind != "c" for leaf in tree.leaves(b))
    is_symmetric = is_real and method is _solve_cg
    return lax.custom_linear_solve(
        _as_function(function_name, "A", A), b, solve, solve, is_symmetric
    )


def cg(
    A: Any, b: PyTree, x0: PyTree = None, *, tol: float = 1e-5, atol: float = 0.0,
    maxiter: int | None = None, M: Any = None,
) -> tuple[PyTree, None]:  # fmt: skip
    """`x, None` with `A(x) = b`, by conjugate gradients. `A` is Hermitian positive definite."""
    return _solve_pytree_system("cg", _solve_cg, A, b, x0, tol, atol, maxiter, M), None


def bicgstab(
    A: Any, b: PyTree, x0: PyTree = None, *, tol: float = 1e-5, atol: float = 0.0,
    maxiter: int | None = None, M: Any = None,
) -> tuple[PyTree, None]:  # fmt: skip
    """`x, None` with `A(x) = b`, by stabilised biconjugate gradients, for any invertible `A`."""
    method = _solve_bicgstab
    return _solve_pytree_system("bicgstab", method, A, b, x0, tol, atol, maxiter, M), None


def gmres(
    A: Any, b: PyTree, x0: PyTree = None, *, tol: float = 1e-5, atol: float = 0.0,
    restart: int = 20, maxiter: int | None = None, M: Any = None, solve_method: str = "batched",
) -> tuple[PyTree, Array]:  # fmt: skip
    """`x, info` with `A(x) = b`, for any invertible `A`. `info` is -1 if `x` has a NaN, or else 0.

    A step is a cycle of `restart` products. An "incremental" cycle may end early.
    """
    require_choice("gmres", "solve_method", solve_method, ["batched", "incremental"])
    if restart < 1:
        raise make_error(ValueError, f"gmres needs a positive restart, but got {restart}.")
    exit_early = solve_method == "incremental"
    method = functools.partial(_solve_gmres, restart=restart, exit_early=exit_early)
    x = _solve_pytree_system("gmres", method, A, b, x0, tol, atol, maxiter, M)
    return x, jnp.where(jnp.isnan(ravel_pytree(x)[0]).any(), -1, 0)
