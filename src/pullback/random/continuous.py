"""Continuous distributions that are closed-form transforms of uniform or normal samples.

Each is differentiable in its parameters. A `shape` of None means the parameters' common shape.
"""

import math
from collections.abc import Callable
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.strictness import allow_rank_promotion
from pullback.core.types import Shape, as_shape
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import make_complex, select
from pullback.random import tails
from pullback.random.keys import resolve_sample_dtype
from pullback.random.sampler_base import (
    Sampler,
    as_dtype,
    get_mantissa_bits,
    get_smallest_normal,
    is_half_dtype,
    prepare_sampler,
    resolve_sample_shape,
    sample_in_float32,
)

__all__ = [
    "cauchy", "double_sided_maxwell", "exponential", "gumbel", "laplace", "logistic", "lognormal",
    "maxwell", "multivariate_normal", "normal", "orthogonal", "pareto", "rayleigh", "triangular",
    "truncated_normal", "uniform", "wald", "weibull_min",
]  # fmt: skip

_MODES = None, "low", "high", "highest"


@cache_trace
@allow_rank_promotion
def uniform(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0, *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Uniform numbers in [minval, maxval)."""
    if is_half_dtype(dtype):
        x = uniform(key, shape, dtypes.float32, minval, maxval)
        x, low, high = (as_dtype(v, dtypes.canonicalize(dtype)) for v in (x, minval, maxval))
        low, high = lax.stop_gradient((low, high))  # Rounding can reach the excluded `maxval`.
        return select((x >= high) & (high > low), lax.nextafter(high, low), x)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return prepare_sampler("uniform", key, shape, dtype)[0].sample_unit_interval()
    if type(shape) is tuple and not shape:  # As in JAX, bounds of one element keep their axes.
        shape = (1,) * max(getattr(bound, "ndim", 0) for bound in (minval, maxval))
    sampler, [low, high] = prepare_sampler(
        "uniform", key, shape, dtype, minval=minval, maxval=maxval
    )
    return sampler.sample_uniform(low, high)


def _sample_normal(
    key: ArrayLike,
    shape: Shape,
    dtype: DTypeLike,
    sample_real: Callable[[Sampler], Array] = Sampler.sample_normal,
) -> Array:
    dtype = resolve_sample_dtype("normal", dtype, float, "fc")
    sampler = prepare_sampler("normal", key, shape, dtypes.to_real(dtype))[0]
    if dtypes.get_kind(dtype) == "c":
        return make_complex(*[sample_real(part) / math.sqrt(2) for part in sampler.split()])
    return sample_real(sampler)


_sample_normal_cached = cache_trace(_sample_normal)
"""For the default mode only. The others have many operations, which run faster compiled than from a
cached trace.
"""


@sample_in_float32
def normal(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, mode: str | None = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Normal numbers of mean 0 and variance 1. The dtype may be complex.

    In float32 they reach 5.4. With mode "high" they reach 6.3, and with "highest" 9.2.
    """
    require_choice("random.normal", "mode", mode, _MODES)
    mode = mode or active.settings.random_normal_mode
    if mode == "low":
        return _sample_normal_cached(key, shape, dtype)
    return _sample_normal(
        key, shape, dtype, lambda sampler: tails.sample_normal(sampler, 1 if mode == "high" else 2)
    )


@cache_trace
def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Shape | None = None,
    dtype: DTypeLike = None, *, mode: str = "low", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Normal numbers, given that they lie strictly between `lower` and `upper`.

    Mode "low" is coarse far out in a tail. Mode "high" is accurate however far out the bounds are,
    where JAX's returns the nearer bound once their probability underflows.
    """
    if is_half_dtype(dtype):
        x = truncated_normal(key, lower, upper, shape, dtypes.float32, mode=mode)
        x, low, high = (as_dtype(v, dtypes.canonicalize(dtype)) for v in (x, lower, upper))
        return tails.clamp_to_open_interval(x, low, high)
    sampler, [low, high] = prepare_sampler(
        "truncated_normal", key, shape, dtype, lower=lower, upper=upper
    )
    require_choice("random.truncated_normal", "mode", mode, ("low", "high"))
    if mode == "high":
        return as_array(tails.sample_truncated_normal(sampler, low, high))
    root = math.sqrt(2)
    x = root * lax.erf_inv(sampler.sample_uniform(lax.erf(low / root), lax.erf(high / root)))
    return tails.clamp_to_open_interval(x, low, high)


@sample_in_float32
def lognormal(
    key: ArrayLike, sigma: ArrayLike = 1.0, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Numbers whose logarithms are normal, with standard deviation `sigma`."""
    sampler, [sigma] = prepare_sampler("lognormal", key, shape, dtype, sigma=sigma)
    return jnp.exp(sampler.sample_normal() * sigma)


@sample_in_float32
def multivariate_normal(
    key: ArrayLike, mean: ArrayLike, cov: ArrayLike, shape: Shape | None = None,
    dtype: DTypeLike = None, method: str = "cholesky", *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Normal vectors, along a last axis that `shape` leaves out.

    `method` says how to take the root of `cov`. If that is singular, use "svd" or "eigh".
    """
    function_name = "multivariate_normal"
    require_choice(f"random.{function_name}", "method", method, ("cholesky", "svd", "eigh"))
    dtype = resolve_sample_dtype(function_name, dtype, float, "f")
    mean_array, cov_array = (as_dtype(x, dtype, f"random.{function_name}") for x in (mean, cov))
    if not mean_array.ndim or cov_array.shape[-2:] != mean_array.shape[-1:] * 2:
        message = (
            f"random.{function_name} needs a mean of shape [...,n] and a covariance of [...,n,n]."
        )
        raise make_error(
            ValueError,
            message,
            describe_operand(mean, "the mean"),
            describe_operand(cov, "the covariance"),
        )
    shape = resolve_sample_shape(
        function_name, shape, mean=mean_array.shape[:-1], cov=cov_array.shape[:-2]
    )
    sampler = prepare_sampler(function_name, key, (*shape, mean_array.shape[-1]), dtype)[0]
    x = jnp.einsum(
        "...ij,...j->...i", _compute_matrix_sqrt(cov_array, method), sampler.sample_normal()
    )
    return jnp.broadcast_to(mean_array, x.shape) + x


def _compute_matrix_sqrt(cov: Array, method: str) -> Array:
    if method == "cholesky":
        return jnp.linalg.cholesky(cov)
    if method == "svd":
        vectors, values, _ = jnp.linalg.svd(cov)
    else:
        values, vectors = jnp.linalg.eigh(cov)
        # Rounding leaves the zero eigenvalues of a singular matrix on either side of zero.
        tolerance = values.shape[-1] * 2.0 ** -get_mantissa_bits(values.dtype) * values[..., -1:]
        values = jnp.where((values < 0) & (values >= -tolerance), 0, values)
    return as_array(vectors * jnp.sqrt(values[..., None, :]))


@sample_in_float32
def orthogonal(
    key: ArrayLike, n: int, shape: Shape = (), dtype: DTypeLike = None, m: int | None = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Matrices of `n` by `m`, uniform among those with orthonormal rows or columns."""
    rows, columns = as_shape((n, n if m is None else m))
    tall = normal(key, (*as_shape(shape), max(rows, columns), min(rows, columns)), dtype)
    q, r = jnp.linalg.qr(tall)
    # QR chooses signs by a convention, which would bias the result (Mezzadri, 2007).
    signs = jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))
    q = q * jnp.where(signs == 0, 1, signs)[..., None, :]
    return jnp.swapaxes(q, -1, -2) if rows < columns else as_array(q)


@sample_in_float32
def exponential(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Exponential numbers of mean 1."""
    return prepare_sampler("exponential", key, shape, dtype)[0].sample_exponential()


@sample_in_float32
def cauchy(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Cauchy numbers of median 0 and scale 1."""
    sampler = prepare_sampler("cauchy", key, shape, dtype)[0]
    return jnp.tan(
        math.pi * (sampler.sample_uniform(2.0 ** -get_mantissa_bits(sampler.dtype), 1) - 0.5)
    )


@sample_in_float32
def laplace(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Laplace numbers of mean 0 and scale 1."""
    u = prepare_sampler("laplace", key, shape, dtype)[0].sample_signed_uniform()
    return jnp.sign(u) * jnp.log1p(-abs(u))


@sample_in_float32
def logistic(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Logistic numbers of mean 0 and scale 1."""
    u = prepare_sampler("logistic", key, shape, dtype)[0].sample_open_unit_interval()
    return jnp.log(u) - jnp.log1p(-u)


@sample_in_float32
def gumbel(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, mode: str | None = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Gumbel numbers of mode 0 and scale 1. Modes "high" and "highest" have longer tails."""
    sampler = prepare_sampler("gumbel", key, shape, dtype)[0]
    require_choice("random.gumbel", "mode", mode, _MODES)
    if mode == "low" or (mode is None and not active.settings.high_dynamic_range_gumbel):
        return -jnp.log(-jnp.log(sampler.sample_open_unit_interval()))
    if mode == "highest" and sampler.dtype == dtypes.float32:  # For other dtypes, JAX's is "high".
        is_left_tail, above, below = sampler.sample_high_resolution(2)
        return -jnp.log(-select(is_left_tail, jnp.log(below), jnp.log1p(-above)))
    step = 2.0 ** -get_mantissa_bits(sampler.dtype)
    coarse, fine = sampler.with_shape(2, *sampler.shape).sample_unit_interval()
    refined = coarse + fine * step + max(step * step / 2, get_smallest_normal(sampler.dtype))
    return -jnp.log(-jnp.log1p(-select(coarse >= 0.5, coarse, refined)))  # Never 1.


@sample_in_float32
def pareto(
    key: ArrayLike, b: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Pareto numbers: at least 1, and above x with probability `x ** -b`."""
    sampler, [b] = prepare_sampler("pareto", key, shape, dtype, b=b)
    return jnp.exp(sampler.sample_exponential() / b)


@sample_in_float32
def rayleigh(
    key: ArrayLike, scale: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The lengths of normal vectors in a plane, whose standard deviation is `scale`."""
    sampler, [scale] = prepare_sampler("rayleigh", key, shape, dtype, scale=scale)
    return scale * jnp.sqrt(-2 * jnp.log(sampler.sample_open_unit_interval()))


@sample_in_float32
def weibull_min(
    key: ArrayLike, scale: ArrayLike, concentration: ArrayLike, shape: Shape = (),
    dtype: DTypeLike = None,
) -> Array:  # fmt: skip
    """Weibull numbers: above x with probability `exp(-(x / scale) ** concentration)`."""
    sampler, [scale, power] = prepare_sampler(
        "weibull_min", key, shape or None, dtype, scale=scale, concentration=concentration
    )
    return sampler.sample_exponential() ** (1 / power) * scale


def _sample_maxwell(sampler: Sampler) -> Array:
    return jnp.sqrt(jnp.sum(sampler.with_shape(*sampler.shape, 3).sample_normal() ** 2, axis=-1))


@sample_in_float32
def maxwell(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """The lengths of standard normal vectors in three dimensions."""
    return _sample_maxwell(prepare_sampler("maxwell", key, shape, dtype)[0])


@sample_in_float32
def double_sided_maxwell(
    key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: Shape = (), dtype: DTypeLike = None
) -> Array:
    """`loc` plus or minus `scale` times a `maxwell` number. The parameters' axes follow `shape`."""
    sampler, [loc, scale] = prepare_sampler(
        "double_sided_maxwell", key, None, dtype, loc=loc, scale=scale
    )
    magnitude_sampler, sign_sampler = sampler.with_shape(*as_shape(shape), *sampler.shape).split()
    return sign_sampler.sample_sign() * _sample_maxwell(magnitude_sampler) * scale + loc


@sample_in_float32
def triangular(
    key: ArrayLike, left: ArrayLike, mode: ArrayLike, right: ArrayLike,
    shape: Shape | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Numbers whose density rises in a line from `left` to `mode`, and falls to `right`."""
    sampler, [a, c, b] = prepare_sampler(
        "triangular", key, shape, dtype, left=left, mode=mode, right=right
    )
    u = sampler.sample_unit_interval()
    rising = a + jnp.sqrt(u * (b - a) * (c - a))
    falling = b - jnp.sqrt((1 - u) * (b - a) * (b - c))
    return select(u < (c - a) / (b - a), rising, falling)


@sample_in_float32
def wald(
    key: ArrayLike, mean: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Inverse Gaussian numbers of shape 1, by the method of Michael, Schucany and Haas (1976)."""
    sampler, [mean] = prepare_sampler("wald", key, shape, dtype, mean=mean)
    first, second = sampler.split()
    y = mean * first.sample_normal() ** 2
    ratio = 1 + y / 2 + jnp.sqrt(y * (1 + y / 4))  # Larger root / mean: no cancellation.
    return select(second.sample_unit_interval() <= ratio / (ratio + 1), mean / ratio, mean * ratio)
