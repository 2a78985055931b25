"""Counts of events: the geometric, Poisson, binomial and multinomial distributions.

Small counts are sampled by summing waiting times. Large counts use Hörmann's transformed
rejection (1993), in float64, because its test subtracts numbers that grow with the count.
"""

from collections.abc import Callable
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes, settings
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape
from pullback.primitives.elementwise import select
from pullback.primitives.special import ndtri
from pullback.random.keys import resolve_sample_dtype, split
from pullback.random.sampler_base import (
    Sampler,
    as_dtype,
    get_mantissa_bits,
    infer_sample_dtype,
    is_approximate,
    prepare_sampler,
    resolve_sample_shape,
)
from pullback.transforms.jit import jit

__all__ = ["binomial", "geometric", "multinomial", "poisson"]

State = tuple[Sampler, Array, Array]


def geometric(
    key: ArrayLike, p: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The number of trials up to the first success, where each succeeds with probability `p`."""
    dtype = resolve_sample_dtype("geometric", dtype, int, "iu")
    sampler, [p] = prepare_sampler("geometric", key, shape, infer_sample_dtype(p, "geometric"), p=p)
    return as_dtype(
        jnp.floor(jnp.log(sampler.sample_open_unit_interval()) / jnp.log1p(-p)) + 1, dtype
    )


def _count_arrivals(
    sampler: Sampler,
    sample_waiting_time: Callable[[Sampler], tuple[Sampler, Array]],
    is_before_limit: Callable[[Array], Array],
) -> Array:
    """Count the events whose arrival time satisfies `is_before_limit`.

    `sample_waiting_time` returns the next sampler and the time to the next event.
    """

    def add_arrival(state: State) -> State:
        sampler, count, time = state
        sampler, waiting_time = sample_waiting_time(sampler)
        return sampler, count + is_before_limit(time), time + waiting_time

    zero = jnp.zeros(sampler.shape, sampler.dtype)
    state: State = lax.while_loop(
        lambda s: jnp.any(is_before_limit(s[2])), add_arrival, (sampler, zero, zero)
    )
    return state[1] - 1


def _sample_transformed_rejection(
    sampler: Sampler, active_mask: Array, a: Array, b: Array, center: Array, squeeze: Array,
    log_density: Callable[[Array], Array], keep_first: bool,
) -> Array:  # fmt: skip
    """Sample counts by rejection under the hat function of `a` and `b`. `log_density` is scaled to
    the hat's height.

    Every element is resampled until all have been accepted. The first and the last accepted sample
    both have the right distribution; `keep_first` selects the one that JAX uses.
    """

    def run_trial(state: State) -> State:
        next_sampler, u_sampler, v_sampler = state[0].split(3)
        u, v = (
            as_dtype(u_sampler.sample_unit_interval(), a.dtype) - 0.5,
            as_dtype(v_sampler.sample_unit_interval(), a.dtype),
        )
        margin = 0.5 - abs(u)
        k = jnp.floor((2 * a / margin + b) * u + center)
        is_under_density = (k >= 0) & (jnp.log(v / (a / margin**2 + b)) < log_density(k))
        accepted = ((margin >= 0.07) & (v <= squeeze)) | is_under_density
        should_update = accepted & state[2] if keep_first else accepted
        return next_sampler, jnp.where(should_update, k, state[1]), state[2] & ~accepted

    initial_state = (
        sampler,
        jnp.zeros(sampler.shape, a.dtype),
        jnp.broadcast_to(jnp.any(active_mask), sampler.shape),
    )
    state: State = lax.while_loop(lambda s: jnp.any(s[2]), run_trial, initial_state)
    return state[1]


def _log_factorial(k: Array) -> Array:
    return lax.lgamma(jnp.maximum(k, -1) + 1)  # Infinite for every negative integer.


@jit
@settings.override(narrow_64=False)
def _sample_poisson(sampler: Sampler, rate: Array) -> Array:
    def sample_waiting_time(sampler: Sampler) -> tuple[Sampler, Array]:
        next_sampler, subsampler = sampler.split()
        return next_sampler, -jnp.log(subsampler.sample_unit_interval())

    is_large = (rate >= 10) & (rate < jnp.inf)
    small_count = _count_arrivals(
        sampler, sample_waiting_time, lambda time: (time < rate) & (rate < 10)
    )
    mean = as_dtype(jnp.where(is_large, rate, 1e5), dtypes.float64)
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    log_height = jnp.log(1.1239 + 1.1328 / (b - 3.4))
    large_count = _sample_transformed_rejection(
        sampler, is_large, -0.059 + 0.02483 * b, b, mean + 0.43, 0.9277 - 3.6224 / (b - 2),
        lambda k: k * jnp.log(mean) - mean - _log_factorial(k) - log_height, keep_first=True,
    )  # fmt: skip
    return as_array(jnp.where(is_large, large_count, jnp.where(rate == 0, 0, small_count)))


def _compute_peizer_pratt_quantile(excess: Array, rate: Array) -> Array:
    """Return the normal quantile of P(count <= `rate + excess`) (Peizer and Pratt, 1968)."""
    d = (excess + 0.5) / rate
    series = 1 + d * (-1 / 3 + d * (1 / 6 + d * (-1 / 10 + d * (1 / 15 - d / 21))))
    stretch = select(abs(d) < 0.1, series, 2 * ((1 + d) * jnp.log1p(d) - d) / (d * d))
    return (excess + 2 / 3 + 0.02 / (rate + excess + 1)) * jnp.sqrt(stretch / rate)


@jit
@settings.override(narrow_64=False)
def _sample_approximate_poisson(sampler: Sampler, rate: Array) -> Array:
    """Sample by approximate inversion of the CDF at one uniform number, without a run-time loop."""
    u = sampler.sample_unit_interval()
    cdf = pmf = jnp.exp(-rate)
    small_count = jnp.zeros_like(u)
    for k in range(1, 20):  # For rate < 7, larger counts have probability below 5e-5.
        small_count = small_count + (u > cdf)
        pmf = pmf * rate * (1 / k)
        cdf = cdf + pmf

    # The Cornish-Fisher expansion leaves two candidates. They are offsets from `rate_floor`,
    # because the float may lack the precision for the full count.
    z = ndtri(jnp.maximum(u, 2.0 ** -(get_mantissa_bits(sampler.dtype) + 1)))
    rate_floor, sqrt_rate = jnp.floor(rate), jnp.sqrt(rate)
    estimate = (
        (rate - rate_floor) + sqrt_rate * z + (2 + z * z) / 6 - z * (2 + z * z) / (72 * sqrt_rate)
    )
    lower_candidate = jnp.maximum(jnp.floor(estimate - 0.5), -rate_floor)
    offset = lower_candidate + (
        z > _compute_peizer_pratt_quantile(lower_candidate - (rate - rate_floor), rate)
    )
    large_count = as_dtype(rate_floor, dtypes.float64) + as_dtype(offset, dtypes.float64)
    return as_array(
        jnp.where((rate >= 0) & (rate < jnp.inf), jnp.where(rate < 7, small_count, large_count), -1)
    )


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, method: str = "exact", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Poisson counts of mean `lam`. Where that is negative, infinite or NaN, the count is -1.

    The "approximate" method has no loop, and is off by about 1e-4 at most in total variation.
    """
    dtype = resolve_sample_dtype("poisson", dtype, int, "iuf")
    if is_approximate("poisson", method):
        sampler, [rate] = prepare_sampler("poisson", key, shape, None, lam=lam)
        return as_dtype(_sample_approximate_poisson(sampler, lax.stop_gradient(rate)), dtype)
    sampler, [rate] = prepare_sampler("poisson", key, shape, dtypes.float32, lam=lam)
    return as_dtype(
        _sample_poisson(sampler, jnp.broadcast_to(lax.stop_gradient(rate), sampler.shape)), dtype
    )


def _sample_large_binomial(sampler: Sampler, active_mask: Array, n: Array, p: Array) -> Array:
    deviation, mode = jnp.sqrt(n * p * (1 - p)), jnp.floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation

    def compute_log_weight(k: Array) -> Array:
        return k * jnp.log(p / (1 - p)) - _log_factorial(k) - _log_factorial(n - k)

    log_height = compute_log_weight(mode) + jnp.log((2.83 + 5.1 / b) * deviation)
    return _sample_transformed_rejection(
        sampler, active_mask, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, 0.92 - 4.2 / b,
        lambda k: compute_log_weight(k) - log_height, keep_first=False,
    )  # fmt: skip


@jit
@settings.override(narrow_64=False)
def _sample_binomial(sampler: Sampler, trials: Array, probability: Array) -> Array:
    trials, probability = (
        jnp.broadcast_to(x, sampler.shape) for x in lax.stop_gradient((trials, probability))
    )
    is_valid = (trials >= 0) & (probability >= 0) & (probability <= 1)
    is_regular = is_valid & (trials < jnp.inf)
    n = jnp.where(is_regular, jnp.floor(trials), 0)
    # Count the rarer outcome.
    p = jnp.where(is_regular, jnp.minimum(probability, 1 - probability), 0.5)

    def sample_waiting_time(sampler: Sampler) -> tuple[Sampler, Array]:
        subsampler, next_sampler = sampler.split()
        return next_sampler, jnp.ceil(
            jnp.log(subsampler.sample_unit_interval()) / jnp.log1p(-abs(p))
        )

    is_large = n * p > 10
    small_count = _count_arrivals(
        sampler, sample_waiting_time, lambda time: (time <= n) & ~is_large
    )
    float64_parameters = [
        as_dtype(jnp.where(is_large, x, placeholder), dtypes.float64)
        for x, placeholder in [(n, 1e4), (p, 0.5)]
    ]
    rare_count = jnp.where(
        is_large, _sample_large_binomial(sampler, is_large, *float64_parameters), small_count
    )
    special_value = jnp.where(is_valid, jnp.where(probability > 0, trials, 0), jnp.nan)
    return as_array(
        jnp.where(is_regular, select(probability < 0.5, rare_count, n - rare_count), special_value)
    )


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None
) -> Array:
    """The number of successes in `n` trials of probability `p`, as a float. NaN if invalid."""
    dtype = resolve_sample_dtype("binomial", dtype, float, "f")
    sampler, [n, p] = prepare_sampler(
        "binomial", key, shape, infer_sample_dtype(p, "binomial"), n=n, p=p
    )
    return as_dtype(_sample_binomial(sampler, n, p), dtype)


def multinomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, *, shape: Shape | None = None,
    dtype: DTypeLike = None, unroll: int | bool = 1,
) -> Array:  # fmt: skip
    """How `n` trials fall among outcomes whose probabilities are along the last axis of `p`.

    `shape` leaves that axis out.
    """
    dtype = resolve_sample_dtype("multinomial", dtype, float, "fiu")
    sampler, [probabilities] = prepare_sampler(
        "multinomial", key, None, infer_sample_dtype(p, "multinomial"), p=p
    )
    if not probabilities.ndim:
        raise make_error(ValueError, "random.multinomial needs a vector.", describe_operand(p, "p"))
    trials = as_dtype(n, sampler.dtype, "random.multinomial")
    batch_shape = resolve_sample_shape("multinomial", shape, n=trials.shape, p=sampler.shape[:-1])
    probabilities = jnp.moveaxis(
        jnp.broadcast_to(probabilities, (*batch_shape, sampler.shape[-1])), -1, 0
    )
    # Each outcome's count is binomial in the trials that remain after the preceding outcomes.
    remaining_mass = lax.cumsum(probabilities, 0, reverse=True)
    conditional_probabilities = jnp.clip(
        probabilities / jnp.where(remaining_mass == 0, 1, remaining_mass), 0, 1
    )

    def sample_outcome(
        remaining_trials: Array, outcome: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        count = as_dtype(
            _sample_binomial(
                Sampler(outcome[0], batch_shape, sampler.dtype), remaining_trials, outcome[1]
            ),
            sampler.dtype,
        )
        return remaining_trials - count, count

    outcomes = split(sampler.key, len(conditional_probabilities)), conditional_probabilities
    _, counts = lax.scan(
        sample_outcome, jnp.broadcast_to(trials, batch_shape), outcomes, unroll=unroll
    )
    return as_dtype(jnp.moveaxis(as_array(counts), 0, -1), dtype)
