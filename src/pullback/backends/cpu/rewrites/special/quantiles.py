"""The inverses of the incomplete gamma and beta functions, by Halley's method.

The unknown is u = log(x), or logit(x) for beta. Both densities are log-concave in u, and so are
their tails. The iteration on the logarithm of a tail therefore converges from a distant initial
estimate.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites.host_fallback import recompute_nonfinite
from pullback.backends.cpu.rewrites.special import incomplete
from pullback.backends.cpu.rewrites.special.elementwise_loop import map_elements
from pullback.backends.cpu.rewrites.special.incomplete import Tail
from pullback.compiler.rewrites.driver import Rules
from pullback.control.while_loop import run_while
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.primitives import special
from pullback.primitives.arithmetic import maximum, minimum, sqrt
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, where
from pullback.primitives.transcendental import exp, log

rules = Rules()
_MAX_ITERATIONS = 12
_MIN_VALUE = 1e-290
"""A smaller tail probability or argument would lose precision to underflow."""


@rules.register(special.igamma_inv, special.igammac_inv, special.betainc_inv)
def expand_incomplete_inverse(op: Elementwise, *args: Array) -> Array | None:
    result_type = op.abstract_eval(*[x.aval for x in args])
    if result_type.size < tuning.MIN_INCOMPLETE_FUNCTION_ELEMENTS:
        return None
    *shapes, y = (convert(arg, dtypes.float64) for arg in args)
    is_supported = (y > _MIN_VALUE) & (y < 1) & incomplete.are_shapes_supported(shapes)
    *shapes, y = (where(is_supported, arg, 0.5) for arg in (*shapes, y))
    p, q = (1 - y, y) if op is special.igammac_inv else (y, 1 - y)
    z = special.ndtri(minimum(p, q))
    estimate, solve = (
        (_estimate_beta_odds, _solve_beta_quantile)
        if op is special.betainc_inv
        else (_estimate_gamma_quantile, _solve_gamma_quantile)
    )
    x0 = estimate(p, q, where(p < q, z, -z), *shapes)
    tolerance = incomplete.compute_tolerance(result_type.dtype)
    (x,) = map_elements(lambda *operands: [solve(tolerance, *operands)], p, q, x0, *shapes)
    return recompute_nonfinite(convert(where(is_supported, x, np.nan), result_type.dtype), op, args)


def _estimate_gamma_quantile(p: Array, q: Array, z: Array, a: Array) -> Array:
    """Return the Wilson-Hilferty estimate, or the lower bound from the power law near 0."""
    root = 1 - 1 / (9 * a) + z / (3 * sqrt(a))
    return maximum(a * root * root * root, exp((log(p) + special.lgamma(a + 1)) / a))


def _estimate_beta_odds(p: Array, q: Array, z: Array, a: Array, b: Array) -> Array:
    """Return a log-normal estimate of the odds, clamped by the power laws near 0 and 1."""
    std = sqrt(special.trigamma(a) + special.trigamma(b))
    normal_quantile, log_beta = (
        special.digamma(a) - special.digamma(b) + z * std,
        special.betaln(a, b),
    )
    return exp(
        minimum(maximum(normal_quantile, (log(p * a) + log_beta) / a), -(log(q * b) + log_beta) / b)
    )


def _solve_gamma_quantile(tolerance: float, p: Array, q: Array, x0: Array, a: Array) -> Array:
    return _run_halley_iteration(
        lambda x: (incomplete.compute_gamma_tail(tolerance, a, x), a - x), tolerance, p, q, x0
    )


def _solve_beta_quantile(
    tolerance: float, p: Array, q: Array, x0: Array, a: Array, b: Array
) -> Array:
    def evaluate_tail(odds: Array) -> tuple[Tail, Array]:
        complement = 1 / (1 + odds)
        return incomplete.compute_beta_tail(tolerance, a, b, odds * complement, complement), (
            a - b * odds
        ) * complement

    odds = _run_halley_iteration(evaluate_tail, tolerance, p, q, x0)
    return odds / (1 + odds)


def _run_halley_iteration(
    evaluate_tail: Callable[[Array], tuple[Tail, Array]],
    tolerance: float,
    p: Array,
    q: Array,
    x0: Array,
) -> Array:
    """Return the exp(u) whose lower and upper tails are `p` and `q`, or NaN without convergence.

    `evaluate_tail(exp(u))` returns the tail at that point, and d log(density) / du.
    """
    is_lower, target, step_tolerance = p < q, minimum(p, q), math.cbrt(tolerance)

    def loop_body(iteration: Array, x: Array, _: Array) -> Sequence[Array]:
        tail, log_density_derivative = evaluate_tail(x)
        probability = tail.get_probability(is_lower)
        log_tail_derivative = where(is_lower, tail.density, -tail.density) / probability
        newton_step = log(target / probability) / log_tail_derivative
        # Far from the root, Halley's correction is unreliable and could reverse the step.
        divisor = minimum(
            maximum(
                1 + 0.5 * newton_step * (log_density_derivative - log_tail_derivative),
                scalar_like(x, 0.5),
            ),
            scalar_like(x, 4),
        )
        # Convergence is cubic.
        error = abs(newton_step) * (1 + abs(log_density_derivative) + abs(log_tail_derivative))
        return iteration + 1, x * exp(newton_step / divisor), error

    def should_continue(iteration: Array, x: Array, error: Array) -> Array:
        return (error > step_tolerance) & (iteration < _MAX_ITERATIONS)

    iteration, error = (convert(scalar_like(p, value), p.dtype) for value in (0, 1))
    _, x, error = run_while(should_continue, loop_body, [iteration, x0, error])
    return where((error <= step_tolerance) & (x > _MIN_VALUE), x, np.nan)
