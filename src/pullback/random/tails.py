"""Normal samples that are accurate in the tails, as quantiles of high-resolution probabilities.

A float near 1 cannot hold a small complement. So a probability is carried in each of the forms that
may be small: the mass below, the mass above, and the distance from the median.
"""

import functools
import math
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.primitives.special import erfcx, ndtr, ndtri
from pullback.random.sampler_base import Sampler
from pullback.transforms.custom_derivatives import custom_jvp
from pullback.transforms.jit import jit

_SQRT_2 = math.sqrt(2)
_MAX_BOUND = 1e18
"""Bounds are clamped to this, which is effectively infinite but has a finite square in float32."""


def _compute_abs_quantile(central_mass: Array, tail_mass: Array) -> Array:
    """Return the x with probability `central_mass` in (-x, x), and `tail_mass` above x."""
    return where(central_mass < 0.75, _SQRT_2 * lax.erf_inv(central_mass), -ndtri(tail_mass))


@functools.partial(jit, static_argnums=1)
def sample_normal(sampler: Sampler, width_multiple: int) -> Array:
    negative, inner, outer = sampler.sample_high_resolution(width_multiple)
    x = _compute_abs_quantile(2 * inner, outer)
    return where(negative, -x, x)


def _mills_ratio(x: Array) -> Array:
    """Return the normal survival function at `x` divided by the density at `x`."""
    return erfcx(x / _SQRT_2) * math.sqrt(math.pi / 2)


def _compute_far_tail_quantile(
    a: Array, b: Array, lower_fraction: Array, upper_fraction: Array
) -> Array:
    """Compute the quantile where the mass above `a` underflows, by Newton's method on its
    logarithm.
    """
    ratio_at_a = _mills_ratio(a)
    relative_mass_above_b = jnp.exp((a - b) * (a + b) / 2) * _mills_ratio(b) / ratio_at_a
    log_relative_mass = jnp.log(upper_fraction + lower_fraction * relative_mass_above_b)
    x = jnp.sqrt(a * a - 2 * log_relative_mass)  # As if Mills' ratio were constant.
    for _ in range(x.dtype.itemsize // 4):
        ratio_at_x = _mills_ratio(x)
        x = x + ratio_at_x * (
            (a - x) * (a + x) / 2 + jnp.log(ratio_at_x / ratio_at_a) - log_relative_mass
        )
    return x


@custom_jvp
def _compute_quantile(a: Array, b: Array, lower_fraction: Array, upper_fraction: Array) -> Array:
    """Return the x that splits the mass in (a, b) into the two fractions. Requires a + b >= 0."""

    def interpolate_bounds(at_a: Array, at_b: Array) -> Array:
        return upper_fraction * at_a + lower_fraction * at_b

    central = interpolate_bounds(lax.erf(a / _SQRT_2), lax.erf(b / _SQRT_2))
    tail_mass = jnp.minimum(
        interpolate_bounds(ndtr(a), ndtr(b)), interpolate_bounds(ndtr(-a), ndtr(-b))
    )
    quantile = jnp.copysign(_compute_abs_quantile(abs(central), tail_mass), central)
    # Up to this threshold, the smallest fraction of the mass above `a` is a normal float.
    is_far_tail = a > (11 if a.dtype.itemsize == 4 else 36)
    return where(
        is_far_tail, _compute_far_tail_quantile(a, b, lower_fraction, upper_fraction), quantile
    )


@_compute_quantile.defjvp
def _compute_quantile_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b, lower_fraction, upper_fraction), (da, db, _, _) = primals, tangents
    x = _compute_quantile(*primals)

    def compute_density_ratio(bound: Array) -> Array:
        return jnp.exp((x - bound) * (x + bound) / 2)

    return x, upper_fraction * compute_density_ratio(
        a
    ) * da + lower_fraction * compute_density_ratio(b) * db


def clamp_to_open_interval(x: Array, low: Array, high: Array) -> Array:
    """Clamp `x` to the open interval (low, high), which rounding may have left."""
    low, high = lax.stop_gradient((low, high))
    return jnp.clip(x, lax.nextafter(low, high), lax.nextafter(high, low))


@jit
def sample_truncated_normal(sampler: Sampler, low: Array, high: Array) -> Array:
    """Sample in (low, high). If `low + high <= 0`, mirror it, so only the right tail can
    underflow.
    """
    is_upper_half, inner, outer = sampler.sample_high_resolution()
    lower_fraction, upper_fraction = (
        where(is_upper_half, 0.5 + inner, outer),
        where(is_upper_half, outer, 0.5 + inner),
    )
    is_right_sided = high > -low
    a, b = where(is_right_sided, low, -high), where(is_right_sided, high, -low)
    a, b = (jnp.clip(bound, -_MAX_BOUND, _MAX_BOUND) for bound in (a, b))
    x = _compute_quantile(a, b, lower_fraction, upper_fraction)
    return clamp_to_open_interval(where(is_right_sided, x, -x), low, high)
