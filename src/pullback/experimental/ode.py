"""Ordinary differential equations, by the adaptive Runge-Kutta pair of Dormand and Prince.

The coefficients, the interpolant and the first step are those of Hairer, Nørsett and Wanner,
Solving Ordinary Differential Equations I, sections II.4 to II.6.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes, tree
from pullback.core.array import Array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tree import PyTree
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert
from pullback.primitives.varying_axes import mark_varying_like
from pullback.transforms.arguments import Function, as_arrays, describe_transform
from pullback.transforms.closures import closure_convert
from pullback.transforms.custom_derivatives import custom_vjp
from pullback.transforms.derivatives import vjp
from pullback.transforms.jit import jit

__all__ = ["odeint"]

State = list[Array]

_BUTCHER_TABLEAU = [
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1.0, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1.0, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
]
"""The Butcher tableau: each stage's fraction of the step, and its weights on the earlier stages'
derivatives. The last stage is the step's result.
"""
_ERROR_WEIGHTS = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_QUARTIC_WEIGHTS = [
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
    701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
]  # fmt: skip


def odeint(
    func: Function, y0: PyTree, t: Any, *args: PyTree, rtol: float = 1.4e-8, atol: float = 1.4e-8,
    mxstep: float = math.inf, hmax: float = math.inf,
) -> PyTree:  # fmt: skip
    """The solution of `dy/dt = func(y, t, *args)` at the times `t`, from `y0` at the first.

    Steps are at most `hmax` long, and at most `mxstep` lie between two of the times. Reverse mode
    solves the adjoint equation. Unlike in JAX, the times may also decrease, and the solution is
    NaN at a time that the solver did not reach.

    >>> ys = odeint(lambda y, t, rate: -rate * y, 1.0, pnp.arange(3.0), 0.693147)
    >>> [round(y, 4) for y in ys.tolist()]
    [1.0, 0.5, 0.25]
    """
    description, times = describe_transform("odeint", func), jnp.asarray(t)
    if dtypes.get_kind(times.dtype) != "f" or times.ndim != 1 or not times.size:
        message = f"{description} needs its times as a vector of one or more floats."
        raise make_error(
            TypeError,
            message,
            describe_operand(times, "t"),
            fix="Try jnp.linspace(start, stop, n).",
        )
    leaves, structure = tree.flatten(y0)
    initial_state = as_arrays(leaves, description, lambda: [("y0", y0)])
    dtype = dtypes.to_inexact(jnp.result_type(*initial_state))
    initial_state = [y.astype(dtype) for y in initial_state]
    as_arrays(
        tree.leaves(args), description, lambda: [("args", args)], "Let the function capture it."
    )

    def compute_derivative(args: PyTree, ys: State, time: Array) -> State:
        derivatives = tree.leaves(func(structure.unflatten(ys), time, *args))
        actual_sizes, sizes = [jnp.size(dy) for dy in derivatives], [y.size for y in ys]
        if actual_sizes != sizes and sum(actual_sizes) == sum(sizes):
            flat = jnp.concatenate([jnp.ravel(dy).astype(dtype) for dy in derivatives])
            derivatives = jnp.split(flat, list(itertools.accumulate(sizes[:-1])))
        elif actual_sizes != sizes:
            expected, actual = ([jnp.shape(y) for y in xs] for xs in (ys, derivatives))
            message = (
                f"{description} must return a derivative shaped like y, which is {expected}, not "
                f"{actual}."
            )
            raise make_error(TypeError, message, fix="Join the components with jnp.stack.")
        return [jnp.reshape(dy, y.shape).astype(dtype) for y, dy in zip(ys, derivatives)]

    intervals = (times[1:] - times[:-1]) * _get_time_direction(times)
    message, fix = f"{description} needs times in order, but {{}} is out of place.", "Sort them."
    times = check_value(
        times, intervals < 0, times[1:], error_type=ValueError, message=message, fix=fix
    )

    @jit  # Without jit, scalars would be loop constants, and each new value would recompile.
    def solve(start: State, times: Array, args: PyTree) -> Any:
        converted, parameters = closure_convert(
            functools.partial(compute_derivative, args), start, times[0]
        )
        # In a shard_map, the adjoint equation mixes the cotangents of all of these.
        inputs = start, times, parameters
        match_varying_axes = lambda x: mark_varying_like(x, *tree.leaves(inputs))
        start, times, parameters = tree.tree_map(match_varying_axes, inputs)
        return _solve(
            converted, _SolverOptions(rtol, atol, mxstep, hmax), start, times, *parameters
        )

    return structure.unflatten(solve(initial_state, times, args))


@dataclass(frozen=True)
class _SolverOptions:
    rtol: float
    atol: float
    max_steps: float
    max_step_size: float

    def compute_scaled_norm(self, vector: State, scale: State) -> Array:
        """Return the root mean square of `vector`, in units of `atol + rtol * abs(scale)`."""
        ratios = [abs(x) / (self.atol + self.rtol * abs(y)) for x, y in zip(vector, scale)]
        return jnp.sqrt(sum((r * r).sum() for r in ratios) / max(sum(r.size for r in ratios), 1))


class _SolverState(NamedTuple):
    """The solver's state after a step from `previous_time` to `time`."""

    time: Array
    y: State
    derivative: State
    next_step: Array
    previous_time: Array
    polynomials: list[list[Array]]
    """For each array of the solution, five coefficients that interpolate it within the step."""

    def interpolate_at(self, time: Array) -> State:
        """Return the solution at a `time` within the last step, or NaN if the solver stopped
        earlier.
        """
        s = jnp.where(
            self.time > self.previous_time,
            (time - self.previous_time) / (self.time - self.previous_time),
            0,
        )
        s = jnp.where(time <= self.time, s, math.nan)

        def evaluate_polynomial(a: Array, b: Array, c: Array, d: Array, e: Array) -> Array:
            u = convert(s, a.dtype)
            return a + u * (b + (1 - u) * (c + u * (d + (1 - u) * e)))

        return [evaluate_polynomial(*coefficients) for coefficients in self.polynomials]


def _get_time_direction(times: Array) -> Array:
    return convert(jnp.where(times[-1] < times[0], -1, 1), times.dtype)


def _compute_increment(
    step: Array, weights: Sequence[float], derivatives: Sequence[State]
) -> State:
    """Return `step` times the sum of `derivatives`, weighted by `weights`."""
    terms = ([w * k for w, k in zip(weights, ks) if w] for ks in zip(*derivatives))
    totals = (functools.reduce(operator.add, array_terms) for array_terms in terms)
    return [step.astype(total.dtype) * total for total in totals]


def _add_states(first: State, second: State) -> State:
    return list(map(operator.add, first, second))


def _select_initial_step(
    f: Function, options: _SolverOptions, y: State, time: Array, derivative: State
) -> Array:
    """Return a step size whose error, estimated from the first two derivatives, is near the
    tolerance.
    """
    y_norm, derivative_norm = (
        options.compute_scaled_norm(y, y),
        options.compute_scaled_norm(derivative, y),
    )
    trial_step = jnp.where(
        (y_norm < 1e-5) | (derivative_norm < 1e-5), 1e-6, 0.01 * y_norm / derivative_norm
    ).astype(time.dtype)
    trial_derivative = f(
        _add_states(y, _compute_increment(trial_step, [1], [derivative])), time + trial_step
    )
    max_derivative_norm = jnp.maximum(
        derivative_norm,
        options.compute_scaled_norm(list(map(operator.sub, trial_derivative, derivative)), y)
        / trial_step,
    )
    step = jnp.where(
        max_derivative_norm <= 1e-15,
        jnp.maximum(1e-6, trial_step * 1e-3),
        (0.01 / max_derivative_norm) ** 0.2,
    )
    return convert(jnp.minimum(100 * trial_step, step), time.dtype)


def _attempt_step(
    f: Function, options: _SolverOptions, end: Array, solver_state: _SolverState
) -> _SolverState:
    """Attempt one step, accept it if its error is within tolerance, and choose the next step
    size.
    """
    precision = dtypes.finfo(end.dtype)
    min_step = float(precision.eps) * abs(solver_state.time) + float(precision.tiny)
    proposed_step = jnp.maximum(
        jnp.minimum(solver_state.next_step, options.max_step_size), min_step
    )
    time = jnp.minimum(solver_state.time + proposed_step, end)
    # Use the rounded step, so that `time` and `y` stay consistent.
    step, derivatives = time - solver_state.time, [solver_state.derivative]
    for fraction, weights in _BUTCHER_TABLEAU:
        y = _add_states(solver_state.y, _compute_increment(step, weights, derivatives))
        derivatives.append(f(y, solver_state.time + fraction * step))

    def fit_polynomial(y0: Array, y1: Array, dy0: Array, dy1: Array, e: Array) -> State:
        difference, h = y1 - y0, step.astype(y0.dtype)
        return [y0, difference, h * dy0 - difference, 2 * difference - h * (dy0 + dy1), e]

    quartic = _compute_increment(step, _QUARTIC_WEIGHTS, derivatives)
    polynomials = list(
        map(fit_polynomial, solver_state.y, y, solver_state.derivative, derivatives[-1], quartic)
    )
    scale = [jnp.maximum(abs(a), abs(b)) for a, b in zip(solver_state.y, y)]
    error_ratio = options.compute_scaled_norm(
        _compute_increment(step, _ERROR_WEIGHTS, derivatives), scale
    ).astype(step.dtype)
    factor = jnp.clip(0.9 * error_ratio**-0.2, 0.2, 10)
    # A NaN may result from too large a step. At `min_step`, it propagates through `factor` and ends
    # the loop.
    is_forced = proposed_step <= min_step
    rejected = solver_state._replace(
        next_step=proposed_step * jnp.where(jnp.isnan(factor), 0.2, factor)
    )
    accepted = _SolverState(
        time, y, derivatives[-1], proposed_step * factor, solver_state.time, polynomials
    )
    select_state = functools.partial(jnp.where, (error_ratio <= 1) | is_forced)
    return tree.tree_map(select_state, accepted, rejected)  # type: ignore[no-any-return]


def _integrate(
    func: Function, options: _SolverOptions, start: State, times: Array, *parameters: Array
) -> State:
    sign = _get_time_direction(times)  # The solver's own time always increases.
    times = sign * times

    def f(y: State, time: Array) -> State:
        return [sign.astype(dy.dtype) * dy for dy in func(y, sign * time, *parameters)]

    def integrate_to(solver_state: _SolverState, target_time: Array) -> tuple[_SolverState, State]:
        def should_continue(state: tuple[Array, _SolverState]) -> Array:
            step_count, solver_state = state
            return (
                (solver_state.time < target_time)
                & (step_count < options.max_steps)
                & ~jnp.isnan(solver_state.next_step)
            )

        advance = lambda state: (state[0] + 1, _attempt_step(f, options, times[-1], state[1]))
        _, solver_state = lax.while_loop(should_continue, advance, (0, solver_state))
        return solver_state, solver_state.interpolate_at(target_time)

    time, derivative = times[0], f(start, times[0])
    constant_polynomials = [[y, *[jnp.zeros_like(y)] * 4] for y in start]
    initial_state = _SolverState(
        time,
        start,
        derivative,
        _select_initial_step(f, options, start, time, derivative),
        time,
        constant_polynomials,
    )
    return list(lax.scan(integrate_to, initial_state, times)[1])


def _solve_forward(
    func: Function, options: _SolverOptions, start: State, times: Array, *parameters: Array
) -> tuple[State, Any]:
    ys = _solve(func, options, start, times, *parameters)
    return ys, (ys, times, list(parameters))


def _solve_backward(
    func: Function, options: _SolverOptions, residuals: Any, cts: State
) -> tuple[Any, ...]:
    """Solve the adjoint equation backwards over each interval between consecutive times."""
    ys, times, parameters = residuals
    leaf_count = len(ys)

    def compute_augmented_derivative(state: State, time: Array, *parameters: Array) -> State:
        derivative, pullback = vjp(
            lambda y, p: func(y, time, *p), state[:leaf_count], list(parameters)
        )
        return [
            *derivative,
            *(-x for x in tree.leaves(pullback(state[leaf_count : 2 * leaf_count]))),
        ]

    def compute_time_cotangent(y: State, time: Array, ct: State) -> Array:
        """Return the inner product of `dy/dt` with `ct`, which is the cotangent of `time`."""
        pairs = zip(func(y, time, *parameters), ct)
        return convert(jnp.real(sum((dy * x).sum() for dy, x in pairs)), time.dtype)

    def integrate_interval(adjoint: State, i: Array) -> tuple[State, Array]:
        y, ct = [x[i] for x in ys], [x[i] for x in cts]
        state = [*y, *_add_states(adjoint, ct), *adjoint[leaf_count:]]
        endpoint_states = _solve(
            compute_augmented_derivative,
            options,
            state,
            jnp.stack([times[i], times[i - 1]]),
            *parameters,
        )
        return [x[1] for x in endpoint_states[leaf_count:]], compute_time_cotangent(y, times[i], ct)

    start = [y[0] for y in ys]
    adjoint = [jnp.zeros_like(x) for x in (*start, *parameters)]
    adjoint, time_cotangents = lax.scan(
        integrate_interval, adjoint, jnp.arange(1, len(times)), reverse=True
    )
    ct_times = jnp.concatenate(
        [-compute_time_cotangent(start, times[0], adjoint)[None], time_cotangents]
    )
    return _add_states(adjoint, [x[0] for x in cts]), ct_times, *adjoint[leaf_count:]


_solve = custom_vjp(_integrate, nondiff_argnums=(0, 1))
_solve.defvjp(_solve_forward, _solve_backward)
