"""Bessel functions of a single integer order, in float64, vectorized over the elements.

Each recurrence over the order runs in the direction in which its function grows, which is the
numerically stable one.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites.host_fallback import recompute_nonfinite
from pullback.backends.cpu.rewrites.special.elementwise_loop import map_elements
from pullback.backends.cpu.rewrites.special.recurrences import (
    estimate_decay_orders,
    step_backward_recurrence,
)
from pullback.compiler.rewrites.driver import Rules
from pullback.control.while_loop import run_while
from pullback.core.array import Array
from pullback.primitives import special
from pullback.primitives.arithmetic import ceil, maximum, sqrt
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, where
from pullback.primitives.special.bessel import compute_hankel_coefficients
from pullback.primitives.special.elementary import evaluate_series
from pullback.primitives.special.rational import compute_parity_sign
from pullback.primitives.transcendental import cos, exp, log, sin

rules = Rules()
_ASYMPTOTIC_THRESHOLD = 25
"""Above this |x|, 20 terms of Hankel's expansion are accurate to one rounding error."""


@rules.register(special.jn, special.yn, special.iv)
def expand_integer_order_bessel(op: Elementwise, n: Array, z: Array) -> Array | None:
    if z.dtype.kind == "c":
        return None
    formula = {special.jn: _compute_jn, special.yn: _compute_yn, special.iv: _compute_iv}[op]
    (y,) = map_elements(lambda n, x: [formula(abs(n), abs(x), z.dtype.itemsize == 8)], n, z)
    y = convert(y, z.dtype)
    if op is special.yn:
        y = where(z < 0, np.nan, y)
    is_reflected = z < 0 if op is special.iv else (z < 0) != (n < 0)
    return recompute_nonfinite(where(is_reflected, compute_parity_sign(n) * y, y), op, [n, z])


def _compute_jn(n: Array, x: Array, is_float64: bool) -> Array:
    is_asymptotic = (x > _ASYMPTOTIC_THRESHOLD) & (x > n)
    small_x = where(is_asymptotic | ~(x < tuning.MAX_BESSEL_RECURRENCE_STEPS), np.nan, x)

    def loop_body(k: Array, product: Array, *state: Array) -> Sequence[Array]:
        for i, weight in enumerate([2, 0]):
            state = tuple(step_backward_recurrence(small_x, k - i, weight, *state))
            product = product * where(k - i <= n, state[0], 1)
        return k - 2, product, *state

    start_order = 2 * ceil((maximum(n, small_x) + estimate_decay_orders(small_x, is_float64)) * 0.5)
    _, product, _, tail_sum = _run_countdown_loop(loop_body, start_order, 1, 0, 0)
    asymptotic_y = _run_forward_recurrence(
        where(is_asymptotic, n, 0),
        x,
        _evaluate_hankel_expansion(0, x)[0],
        _evaluate_hankel_expansion(1, x)[0],
    )
    return where(
        is_asymptotic, asymptotic_y, where(small_x == small_x, product / (1 + tail_sum), small_x)
    )


def _compute_yn(n: Array, x: Array, is_float64: bool) -> Array:
    """Return Y_n(x). For small `x`, Y_0 and Y_1 are Neumann series in J_k: A&S 9.1.88."""
    small_x = where(x > _ASYMPTOTIC_THRESHOLD, np.nan, x)

    def loop_body(
        k: Array, ratio: Array, tail_sum: Array, even_sum: Array, odd_sum: Array
    ) -> Sequence[Array]:
        """Each sum is divided by the lowest order so far: J_(k - 2) after this iteration."""
        weight = compute_parity_sign(k * 0.5) / (k * (k + 2))
        odd_sum = odd_sum + 4 * (k + 1) * weight * ratio
        previous_ratio, tail_sum = step_backward_recurrence(small_x, k, 2, ratio, tail_sum)
        ratio, tail_sum = step_backward_recurrence(small_x, k - 1, 0, previous_ratio, tail_sum)
        ratio_product = previous_ratio * ratio
        return (
            k - 2,
            ratio,
            tail_sum,
            (even_sum + 4 * (k + 2) * weight) * ratio_product,
            odd_sum * ratio_product,
        )

    start_order = 2 * ceil((small_x + estimate_decay_orders(small_x, is_float64)) * 0.5)
    _, ratio, tail_sum, even_sum, odd_sum = _run_countdown_loop(loop_body, start_order, 0, 0, 0, 0)
    logarithm, scale = log(x) + (np.euler_gamma - math.log(2)), (2 / math.pi) / (1 + tail_sum)
    sums = logarithm - even_sum, (logarithm - 1) * ratio - 1 / x - odd_sum
    return _run_forward_recurrence(
        n,
        x,
        *[
            where(x > _ASYMPTOTIC_THRESHOLD, _evaluate_hankel_expansion(k, x)[1], scale * sums[k])
            for k in (0, 1)
        ],
    )


def _compute_iv(n: Array, x: Array, is_float64: bool) -> Array:
    """Return I_n(x) by Miller's algorithm, normalized by exp(x) = I_0 + 2 I_1 + 2 I_2 + ...

    The terms decay at least as fast as a Poisson distribution's, and asymptotically as exp(-k^2 /
    2x).
    """
    x = where(x < 700, x, np.nan)

    def loop_body(k: Array, product: Array, ratio: Array, tail_sum: Array) -> Sequence[Array]:
        for i in range(2):
            ratio = x / (2 * (k - i) + x * ratio)
            product, tail_sum = product * where(k - i <= n, ratio, 1), ratio * (2 + tail_sum)
        return k - 2, product, ratio, tail_sum

    width_factor, margin = (76, 8) if is_float64 else (38, 4)
    start_order = 2 * ceil((sqrt(n * n + width_factor * x) + margin) * 0.5)
    _, product, _, tail_sum = _run_countdown_loop(loop_body, start_order, exp(x), 0, 0)
    return product / (1 + tail_sum)


def _run_countdown_loop(
    loop_body: Callable[..., Sequence[Array]], start_count: Array, *initial_state: Array | int
) -> Sequence[Array]:
    """Repeat `k, *state = loop_body(k, *state)` while k > 0, from k = `start_count`.

    An element whose `start_count` is NaN runs no iterations.
    """
    state = [
        x if isinstance(x, Array) else convert(scalar_like(start_count, x), start_count.dtype)
        for x in initial_state
    ]
    return run_while(lambda k, *_: k > 0, loop_body, [start_count, *state])


def _run_forward_recurrence(n: Array, x: Array, y0: Array, y1: Array) -> Array:
    two_over_x = 2 / x

    def loop_body(remaining_steps: Array, y: Array, next_y: Array) -> Sequence[Array]:
        return remaining_steps - 1, next_y, (n - remaining_steps + 1) * two_over_x * next_y - y

    return _run_countdown_loop(loop_body, n, y0, y1)[1]


def _evaluate_hankel_expansion(order: int, x: Array) -> tuple[Array, Array]:
    """Return J and Y of `order` 0 or 1 for large `x`: DLMF 10.17.3.

    The phase shift uses angle addition, because subtracting a rounded multiple of pi from `x` would
    lose accuracy.
    """
    coefficients = compute_hankel_coefficients(order, 20)
    t = 1 / x
    p, q = (
        evaluate_series(-t * t, coefficients[::2]),
        t * evaluate_series(-t * t, coefficients[1::2]),
    )
    cos_phase, sin_phase = cos(x) + sin(x), sin(x) - cos(x)
    cos_phase, sin_phase = (sin_phase, -cos_phase) if order else (cos_phase, sin_phase)
    amplitude = sqrt(t * (1 / math.pi))
    return amplitude * (p * cos_phase - q * sin_phase), amplitude * (p * sin_phase + q * cos_phase)
