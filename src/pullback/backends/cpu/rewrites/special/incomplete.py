"""The incomplete gamma and beta functions as continued fractions, vectorized over the elements.

All are computed in float64. Arguments for which they would be slow or inaccurate fall back to
SciPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites.host_fallback import recompute_nonfinite
from pullback.backends.cpu.rewrites.special.elementwise_loop import map_elements
from pullback.compiler.rewrites.driver import Rules
from pullback.control.while_loop import run_while
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.primitives import special
from pullback.primitives.arithmetic import bit_and, sqrt
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, where
from pullback.primitives.special.gammas import compute_scaled_factorial
from pullback.primitives.transcendental import exp, log

rules = Rules()
_SHAPE_RANGE = 1e-2, 1e3
"""The supported shape parameters. Below this range, one tail is so near 1 that its complement loses
precision. Above it, the logarithms in the prefactor cancel.
"""
_MAX_TERMS = 2000
"""Supported shapes need a few hundred terms at most. This bounds a loop that rounding error keeps
from converging.
"""
TermPairFunction = Callable[[Array, Array], Sequence[tuple[Array, Array]]]


class Tail(NamedTuple):
    """The tail whose continued fraction converges, and the density of log(x) (logit(x) for
    beta).
    """

    is_lower: Array
    probability: Array
    density: Array

    def get_probability(self, is_lower: Array | bool) -> Array:
        return where(self.is_lower == is_lower, self.probability, 1 - self.probability)


def are_shapes_supported(shapes: Sequence[Array]) -> Array:
    return functools.reduce(
        bit_and, [(x >= _SHAPE_RANGE[0]) & (x <= _SHAPE_RANGE[1]) for x in shapes]
    )


def compute_tolerance(dtype: DType) -> float:
    return max(float(dtypes.finfo(dtype).eps) / 200, 2e-15)


@rules.register(special.igamma, special.igammac, special.betainc)
def expand_incomplete_function(op: Elementwise, *args: Array) -> Array | None:
    result_type = op.abstract_eval(*[x.aval for x in args])
    if result_type.size < tuning.MIN_INCOMPLETE_FUNCTION_ELEMENTS:
        return None
    *shapes, x = (convert(arg, dtypes.float64) for arg in args)
    is_supported = (
        (x >= 0) & (x <= (1 if op is special.betainc else 1e20)) & are_shapes_supported(shapes)
    )
    tolerance, is_beta = compute_tolerance(result_type.dtype), op is special.betainc

    def compute_element(*operands: Array) -> list[Array]:
        tail = (compute_beta_tail if is_beta else compute_gamma_tail)(tolerance, *operands)
        return [tail.get_probability(op is not special.igammac)]

    (y,) = map_elements(
        compute_element, *[where(is_supported, operands, 1) for operands in (*shapes, x)]
    )
    return recompute_nonfinite(convert(where(is_supported, y, np.nan), result_type.dtype), op, args)


def compute_gamma_tail(tolerance: float, a: Array, x: Array) -> Tail:
    is_lower = x < a + 1
    leading_term = where(is_lower, a + 1 - x, x + 1 - a)
    denominator_step, numerator_step = (
        where(is_lower, scalar_like(x, 1), 2),
        where(is_lower, scalar_like(x, 0), 1),
    )

    def compute_term_pair(m: Array, n: Array) -> list[tuple[Array, Array]]:
        term_indices = m + n, n + n
        return [
            (k * (where(is_lower, x, a) - numerator_step * k), leading_term + denominator_step * k)
            for k in term_indices
        ]

    fraction = _evaluate_continued_fraction(leading_term, compute_term_pair, tolerance)
    prefactor = (
        exp(a * log(x / (a + 1)) + (a - x)) * a / (sqrt(a + 1) * compute_scaled_factorial(a))
    )
    return Tail(
        is_lower, prefactor * where(is_lower, (1 + x / fraction) / a, 1 / fraction), prefactor
    )


def compute_beta_tail(
    tolerance: float, a: Array, b: Array, x: Array, complement: Array | None = None
) -> Tail:
    """Return a tail of the beta distribution at `x`.

    The upper tail is computed as the lower tail with `a` and `b` swapped. `complement`, if given,
    is a more accurate value of 1 - x.
    """
    c, complement = a + b, 1 - x if complement is None else complement
    log_powers = a * log(x * (c + 1) / (a + 1)) + b * log(complement * (c + 1) / (b + 1))
    factorial_ratio = compute_scaled_factorial(c) / (
        compute_scaled_factorial(a) * compute_scaled_factorial(b)
    )
    prefactor = (
        exp(log_powers) * sqrt((c + 1) / ((a + 1) * (b + 1))) * (a * b / c * factorial_ratio)
    )
    is_lower = x * (a + b + 2) < a + 1
    a, b, x = where(is_lower, a, b), where(is_lower, b, a), where(is_lower, x, complement)

    def compute_term_pair(m: Array, n: Array) -> list[tuple[Array, Array]]:
        return [((a + m) * (c + m) * -x, a + m + n), (n * (b - n) * x, a + n + n)]

    return Tail(
        is_lower,
        prefactor / _evaluate_continued_fraction(a, compute_term_pair, tolerance),
        prefactor,
    )


def _evaluate_continued_fraction(
    b0: Array, compute_term_pair: TermPairFunction, tolerance: float
) -> Array:
    """Return b0 + a1 / (b1 + a2 / (b2 + ...)).

    `compute_term_pair(n - 1, n)` returns (ak, bk) for k = 2n - 1 and k = 2n. Wallis's recurrences
    need no division, except for one per iteration that rescales the denominator to 1.
    """

    def loop_body(
        n: Array, numerator: Array, previous_numerator: Array, previous_denominator: Array
    ) -> Sequence[Array]:
        denominator = scalar_like(n, 1)
        for _ in range(tuning.CONTINUED_FRACTION_PAIRS_PER_ITERATION):
            for a, b in compute_term_pair(n, n := n + 1):
                numerator, previous_numerator = b * numerator + a * previous_numerator, numerator
                denominator, previous_denominator = (
                    b * denominator + a * previous_denominator,
                    denominator,
                )
        return n, *(
            x * (1 / denominator) for x in (numerator, previous_numerator, previous_denominator)
        )

    def should_continue(
        n: Array, numerator: Array, previous_numerator: Array, previous_denominator: Array
    ) -> Array:
        return (
            abs(numerator * previous_denominator - previous_numerator)
            > tolerance * abs(previous_numerator)
        ) & (n < _MAX_TERMS // 2)

    initial_state = [scalar_like(b0, 0), b0, scalar_like(b0, 1), scalar_like(b0, 0)]
    return run_while(should_continue, loop_body, [convert(x, b0.dtype) for x in initial_state])[1]
