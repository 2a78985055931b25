"""Fast paths that sum the series of the hypergeometric functions, in float64.

A negative argument is first transformed to a positive one, because its terms would alternate and
cancel.
"""

from collections.abc import Sequence

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites.special.elementwise_loop import map_elements
from pullback.control.while_loop import run_while
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.primitives.arithmetic import floor, maximum
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.transcendental import exp, log1p

_MAX_TERMS = 1000
_MAX_ERROR_ULPS = {4: 1e8, 8: 32}
"""The largest accepted rounding error of a sum, in float64 ULPs, by the result's itemsize."""


def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    dtype = x.dtype

    def compute_element(a: Array, b: Array, x: Array) -> list[Array]:
        """Kummer's transformation, DLMF 13.2.39."""
        w, prefactor_log_derivative = where(abs(x) < 500, abs(x), np.nan), where(x < 0, x, 0)
        return [
            exp(prefactor_log_derivative)
            * _sum_series([where(x < 0, b - a, a)], b, w, prefactor_log_derivative, dtype)
        ]

    return convert(map_elements(compute_element, a, b, x)[0], dtype)


def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    dtype = x.dtype

    def compute_element(a: Array, b: Array, c: Array, x: Array) -> list[Array]:
        """Pfaff's transformation, DLMF 15.8.1. The smaller exponent converges faster."""
        a, b = where(a < b, a, b), where(a < b, b, a)
        negative_x = where(x < 0, x, 0)
        upper_params, w = [a, where(x < 0, c - b, b)], abs(x) / (1 - negative_x)
        series = _sum_series(upper_params, c, where(w < 0.95, w, np.nan), a * negative_x, dtype)
        return [exp(-a * log1p(-negative_x)) * series]

    return convert(map_elements(compute_element, a, b, c, x)[0], dtype)


def _clamp_abs_to_min_one(x: Array) -> Array:
    return maximum(abs(x), scalar_like(x, 1))


def _sum_series(
    upper_params: Sequence[Array],
    lower_param: Array,
    w: Array,
    prefactor_log_derivative: Array,
    dtype: DType,
) -> Array:
    """Return the sum over k of (upper_params)_k w^k / ((lower_param)_k k!).

    The result is NaN unless it is accurate in `dtype`, relative to the condition number. That
    includes `prefactor_log_derivative`, which is d log(p) / d log(w) for the factor p by which the
    caller multiplies the sum.
    """
    tolerance = float(dtypes.finfo(dtype).eps) / 4

    def loop_body(*state: Array) -> list[Array]:
        k, term, term_bound, total, moment, error_bound, _ = state
        partial_sum = scalar_like(w, 0)  # Small terms added directly to `total` would round away.
        for _ in range(tuning.SERIES_TERMS_PER_ITERATION):
            common_factor = w / ((lower_param + k) * (k + 1))
            # A factor near 0 zeroes the later terms but not their derivatives, which `term_bound`
            # must also cover.
            term, term_bound = term * common_factor, term_bound * abs(common_factor)
            for param in upper_params:
                term, term_bound = term * (param + k), term_bound * _clamp_abs_to_min_one(param + k)
            k = k + 1
            partial_sum, moment, error_bound = (
                partial_sum + term,
                moment + k * term,
                error_bound + abs(k * term),
            )
        # Once lower_param + k > 0, `ratio` bounds every later ratio of consecutive terms.
        second_factor = (
            _clamp_abs_to_min_one((upper_params[1] + k) / (lower_param + k))
            if upper_params[1:]
            else 1 / (lower_param + k)
        )
        ratio = w * _clamp_abs_to_min_one((upper_params[0] + k) / (k + 1)) * second_factor
        allowed_error = (
            where(lower_param + k > 0, 1 - ratio, -1) * tolerance * (abs(total) + abs(moment) / k)
        )
        return [
            k,
            term,
            term_bound,
            total + partial_sum,
            moment,
            error_bound,
            term_bound - allowed_error,
        ]

    should_continue = lambda k, *state: (state[-1] > 0) & (k < _MAX_TERMS)
    initial_state = [convert(scalar_like(w, x), w.dtype) for x in (0, 1, 1, 1, 0, 1, 1)]
    *_, total, moment, error_bound, excess = run_while(should_continue, loop_body, initial_state)
    is_accurate = error_bound <= _MAX_ERROR_ULPS[dtype.itemsize] * (
        abs(total) + abs(moment + prefactor_log_derivative * total)
    )
    is_pole = (lower_param <= 0) & (lower_param == floor(lower_param))
    return where((excess <= 0) & is_accurate & ~is_pole, total, np.nan)
