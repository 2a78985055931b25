"""Minimisation by BFGS, as in chapters 3 and 6 of Nocedal and Wright's Numerical Optimization."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pullback.numpy as jnp
from pullback import lax, tree
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import where
from pullback.primitives.linalg.operands import make_shape_error
from pullback.primitives.promotion import promote
from pullback.transforms.derivatives import value_and_grad

__all__ = ["OptimizeResults", "minimize"]

Objective = Callable[[Array], tuple[Array, Array]]
_WOLFE_C1, _WOLFE_C2 = 1e-4, 0.9
"""The constants of Wolfe's two conditions."""
_MAX_ZOOM_ITERATIONS = 30
_CONVERGED, _MAXITER_REACHED, _NO_PROGRESS, _UNBOUNDED, _RUNNING = 0, 1, 3, 5, -1


class OptimizeResults(NamedTuple):
    """`status` is 0 on success, 1 after `maxiter` steps, and 3 or 5 if a line search failed."""

    x: Array
    success: Array
    status: Array
    fun: Array
    jac: Array
    hess_inv: Array
    nfev: Array
    njev: Array
    nit: Array


class _LinePoint(NamedTuple):
    """The objective at `x + t * direction`, with its derivative along `direction`."""

    t: Array
    value: Array
    derivative: Array
    gradient: Array


class _LineSearchState(NamedTuple):
    """An acceptable step lies between `best` and `bracket_end`, whose `t` is initially infinite."""

    best: _LinePoint
    bracket_end: _LinePoint
    next_t: Array
    trial_count: Array
    has_converged: Array


def _select_point(condition: Array, on_true: _LinePoint, on_false: _LinePoint) -> _LinePoint:
    return _LinePoint(*tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false))


def _interpolate_cubic_minimum(a: _LinePoint, b: _LinePoint) -> Array:
    """Return the minimizer `t` of the cubic through `a` and `b`, clipped away from the ends, or the
    midpoint if it is outside the interval.
    """
    width = b.t - a.t
    d1 = a.derivative + b.derivative - 3 * (b.value - a.value) / width
    d2 = jnp.sign(width) * jnp.sqrt(d1 * d1 - a.derivative * b.derivative)
    fraction = 1 - (b.derivative + d2 - d1) / (b.derivative - a.derivative + 2 * d2)
    return a.t + width * where((fraction > 0) & (fraction < 1), jnp.clip(fraction, 0.1, 0.9), 0.5)


def _run_line_search(
    objective: Objective,
    x: Array,
    direction: Array,
    start: _LinePoint,
    t: Array,
    max_doublings: int,
) -> _LineSearchState:
    """Double `t` until it brackets a point that meets the Wolfe conditions, then zoom in on it."""
    rounding_tolerance = 4 * float(dtypes.finfo(start.value.dtype).eps) * abs(start.value)

    def should_continue(search: _LineSearchState) -> Array:
        max_trials = max_doublings + _MAX_ZOOM_ITERATIONS * jnp.isfinite(search.bracket_end.t)
        return ~search.has_converged & (search.trial_count < max_trials)

    def evaluate_trial(search: _LineSearchState) -> _LineSearchState:
        best, other, t = search[:3]
        value, gradient = objective(x + t * direction)
        trial = _LinePoint(t, value, gradient @ direction, gradient)
        # Near the minimum, rounding hides the decrease while the derivative is still accurate.
        has_decreased = (
            value
            <= jnp.minimum(start.value + _WOLFE_C1 * t * start.derivative, best.value)
            + rounding_tolerance
        )
        has_overshot = trial.derivative * jnp.sign(other.t - best.t) >= 0
        other = _select_point(has_decreased, _select_point(has_overshot, best, other), trial)
        best = _select_point(has_decreased, trial, best)
        next_t = jnp.where(
            jnp.isinf(other.t), 2 * t, _interpolate_cubic_minimum(best, other)
        ).astype(t.dtype)
        meets_curvature = abs(trial.derivative) <= -_WOLFE_C2 * start.derivative
        return _LineSearchState(
            best, other, next_t, search.trial_count + 1, has_decreased & meets_curvature
        )

    unbounded_end = start._replace(t=jnp.full_like(t, jnp.inf))
    search = _LineSearchState(start, unbounded_end, t, jnp.array(0), jnp.array(False))
    return _LineSearchState(*lax.while_loop(should_continue, evaluate_trial, search))


def _minimize_bfgs(
    objective: Objective,
    x: Array,
    *,
    maxiter: int | None = None,
    norm: float = jnp.inf,
    gtol: float = 1e-5,
    line_search_maxiter: int = 10,
) -> OptimizeResults:
    max_iterations = 200 * x.size if maxiter is None else maxiter

    def update_status(state: OptimizeResults, failure: ArrayLike) -> OptimizeResults:
        success = jnp.linalg.norm(state.jac, norm) < gtol
        status = jnp.where(state.nit >= max_iterations, _MAXITER_REACHED, failure)
        return state._replace(success=success, status=jnp.where(success, _CONVERGED, status))

    def step(carry: tuple[OptimizeResults, Array]) -> tuple[OptimizeResults, Array]:
        state, last_decrease = carry
        h, direction = state.hess_inv, -(state.hess_inv @ state.jac)
        start = _LinePoint(jnp.zeros((), x.dtype), state.fun, state.jac @ direction, state.jac)
        # Assumes the same decrease as in the last iteration.
        guess = (2.02 * last_decrease / -start.derivative).astype(x.dtype)
        t = jnp.where((guess > 0) & (guess < 1), guess, 1)
        search = _run_line_search(objective, state.x, direction, start, t, line_search_maxiter)
        end = search.best
        s, y = end.t * direction, end.gradient - state.jac
        rho, hy = 1 / (y @ s), h @ y
        cross = jnp.outer(s, hy)
        updated = h + rho * ((1 + rho * (y @ hy)) * jnp.outer(s, s) - cross - cross.T)
        evaluation_count = state.nfev + search.trial_count
        next_state = state._replace(
            x=state.x + s, fun=end.value, jac=end.gradient, nfev=evaluation_count,
            njev=evaluation_count,
            hess_inv=jnp.where(jnp.isfinite(rho) & (rho > 0), updated, h), nit=state.nit + 1,
        )  # fmt: skip
        failure = jnp.where(jnp.isinf(search.bracket_end.t), _UNBOUNDED, _NO_PROGRESS)
        return update_status(
            next_state, jnp.where(search.has_converged, _RUNNING, failure)
        ), state.fun - end.value

    value, gradient = objective(x)
    zero, one, h = jnp.array(0), jnp.array(1), jnp.eye(x.size, dtype=x.dtype)
    state = update_status(
        OptimizeResults(x, zero, zero, value, gradient, h, one, one, zero), _RUNNING
    )
    start = state, (jnp.linalg.norm(gradient) / 2).astype(value.dtype)
    return OptimizeResults(*lax.while_loop(lambda c: c[0].status == _RUNNING, step, start)[0])


def minimize(
    fun: Callable[..., ArrayLike],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """A local minimum of the scalar `fun(x, *args)` over the vector `x`. `method` is "BFGS".

    `options` are `maxiter`, `line_search_maxiter`, and `gtol`, by default `tol`: the search
    succeeds when the gradient's `norm` is below it.
    """
    require_choice("minimize", "method", method.upper(), ["BFGS"])
    if not isinstance(args, tuple):
        message = f"minimize needs args to be a tuple, not a {type(args).__name__}."
        raise make_error(TypeError, message, fix="For one argument, write args=(value,).")
    (x,) = promote("minimize", x0, inexact=True)
    if x.ndim != 1 or x.dtype.kind == "c":
        fix = "flatten_util.ravel_pytree makes one of any parameters."
        raise make_shape_error("minimize", "x0 to be a real vector", x0, fix=fix)
    settings: dict[str, Any] = ({} if tol is None else {"gtol": tol}) | dict(options or {})
    option_names = list(inspect.signature(_minimize_bfgs).parameters)[2:]
    if unknown := sorted(set(settings) - set(option_names)):
        raise make_error(
            TypeError, f"minimize has no options {unknown}.", fix=f"It has {option_names}."
        )
    return _minimize_bfgs(value_and_grad(lambda x: fun(x, *args)), x, **settings)
