"""Bessel and Legendre functions, by recurrences over the order, in float64."""

import math
from collections.abc import Sequence

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites.host_fallback import recompute_nonfinite
from pullback.backends.cpu.rewrites.special.elementwise_loop import map_elements
from pullback.compiler.rewrites.driver import Rules
from pullback.control.scan import Scan
from pullback.control.while_loop import run_while
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives import special
from pullback.primitives.arithmetic import ceil, maximum, sqrt
from pullback.primitives.elementwise import Elementwise, convert, scalar_like, where
from pullback.primitives.reductions import Cumulative
from pullback.primitives.shapes import expand_dims, iota
from pullback.primitives.slices import concatenate
from pullback.primitives.special.rational import compute_parity_sign
from pullback.primitives.transcendental import cbrt, cos, sin

rules = Rules()


@rules.register(special.BesselOrders)
def expand_bessel_orders(op: special.BesselOrders, z: Array) -> Array:
    """Apply Miller's algorithm to the ratios J_k / J_(k - 1), which cannot overflow.

    The error of the initial value decays if the start order is well above |z|. The identity 1 = J_0
    + 2 J_2 + 2 J_4 + ... normalizes the result.
    """
    max_order, is_float64 = op.count - 1, z.dtype.itemsize == 8
    x = convert(where(abs(z) < tuning.MAX_BESSEL_RECURRENCE_STEPS, z, np.nan), dtypes.float64)
    ratio, tail_sum = map_elements(lambda x: _run_backward_recurrence(x, max_order, is_float64), x)
    ratios = []
    if max_order:

        def scan_body(x: Array, ratio: Array, tail_sum: Array, k: Array) -> list[Array]:
            ratio, tail_sum = step_backward_recurrence(
                x, k, 1 + compute_parity_sign(k), ratio, tail_sum
            )
            return [ratio, tail_sum, ratio]

        body = trace_closed(scan_body, [x.aval, ratio.aval, tail_sum.aval, ArrayType((), x.dtype)])
        orders = iota(max_order, dtype=x.dtype) + 1
        _, tail_sum, *ratios = Scan(body, max_order, 1, 2, reverse=True).bind(
            x, ratio, tail_sum, orders
        )
    y = Cumulative("mul", 0)(concatenate([expand_dims(1 / (1 + tail_sum), [0]), *ratios], 0))
    return recompute_nonfinite(convert(y, z.dtype), special.jv, [op.make_orders(z), z])


def step_backward_recurrence(
    x: Array, k: Array, weight: Array | int, ratio: Array, tail_sum: Array
) -> list[Array]:
    """Return `ratio` and `tail_sum` for order `k`, given their values for order k + 1.

    They are J_k and the weighted sum of the orders from `k` up, both divided by J_(k - 1).
    """
    ratio = x / (2 * k - x * ratio)
    return [ratio, ratio * (weight + tail_sum)]


def estimate_decay_orders(x: Array, is_float64: bool) -> Array:
    """Return how far k must exceed |x| for J_k(x) to fall below float64 or float32 epsilon."""
    return (12 if is_float64 else 7.5) * (cbrt(abs(x)) + 1 / 3)


def _run_backward_recurrence(x: Array, max_order: int, is_float64: bool) -> list[Array]:
    """Return the `ratio` and `tail_sum` of `step_backward_recurrence` for order `max_order` + 1."""
    extra_orders = maximum(abs(x) - max_order, scalar_like(x, 0)) + estimate_decay_orders(
        x, is_float64
    )

    def loop_body(k: Array, *state: Array) -> list[Array]:
        for i in range(tuning.RECURRENCE_STEPS_PER_ITERATION):
            state = tuple(
                step_backward_recurrence(x, k - i, 0 if (max_order + i) % 2 else 2, *state)
            )
        return [k - tuning.RECURRENCE_STEPS_PER_ITERATION, *state]

    start_order = max_order + tuning.RECURRENCE_STEPS_PER_ITERATION * ceil(
        extra_orders / tuning.RECURRENCE_STEPS_PER_ITERATION
    )
    return list(run_while(lambda k, *_: k > max_order, loop_body, [start_order, x * 0, x * 0])[1:])


@rules.register(special.sph_legendre)
def expand_sph_legendre(op: Elementwise, *args: Array) -> Array:
    return convert(map_elements(_compute_sph_legendre, *args)[0], args[0].dtype)


def _compute_sph_legendre(n: Array, m: Array, theta: Array) -> list[Array]:
    """Increase the degree and order together up to |m|, then only the degree: DLMF 14.10.3."""
    negative_sine, cosine = -abs(sin(theta)), cos(theta)

    def loop_body(k: Array, y: Array, previous_term: Array) -> Sequence[Array]:
        is_diagonal = k <= abs(m)
        numerator, denominator = (
            where(is_diagonal, 1, 2 * k - 1),
            where(is_diagonal, 2 * k, k * k - m * m),
        )
        factor = sqrt((2 * k + 1) * numerator / denominator)
        next_y = factor * (where(is_diagonal, negative_sine, cosine) * y - previous_term)
        return k + 1, next_y, where(is_diagonal, 0, y / factor)

    initial_state = [
        convert(scalar_like(n, x), n.dtype) for x in (1, 1 / math.sqrt(4 * math.pi), 0)
    ]
    y = run_while(lambda k, *_: (k <= n) & (abs(m) <= n), loop_body, initial_state)[1]
    return [where(abs(m) <= n, where(m < 0, compute_parity_sign(m) * y, y), 0)]
