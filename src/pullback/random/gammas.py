"""The gamma distribution, and distributions derived from it.

Sampling uses the rejection method of Marsaglia and Tsang (2000). Samples are differentiated
implicitly, as quantiles at a fixed probability (Figurnov, Mohamed and Mnih, 2018).

With `method="approximate"` a sample is a closed-form expression, which needs no loop and is
differentiated directly. Its CDF is within 3e-4 of the exact one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape, as_shape
from pullback.random.generators import split_key
from pullback.random.sampler_base import (
    Sampler,
    get_smallest_normal,
    is_approximate,
    prepare_sampler,
    resolve_sample_shape,
    sample_in_float32,
)
from pullback.transforms.custom_derivatives import custom_jvp
from pullback.transforms.jit import jit
from pullback.transforms.vmap import vmap

__all__ = [
    "ball", "beta", "chisquare", "dirichlet", "f", "gamma", "generalized_normal", "loggamma", "t",
]  # fmt: skip

State = tuple[Sampler, Array, Array]

_SHAPE_BOOST = 4
"""Added to the shape parameter before approximating, because the approximation is poor for small
shapes.
"""
_GOLDSTEIN_COEFFICIENTS = (
    (1.0, -0.2237368, -1.513904e-2),
    (0.4713941, 2.607083e-2, -8.986007e-3),
    (1.348028e-4, 1.128186e-2, 2.277679e-2),
    (-8.553069e-3, -1.153761e-2, -1.323293e-2),
    (3.125580e-3, 5.169654e-3, -6.950356e-3),
    (-8.426812e-4, 2.530010e-3, 1.060438e-3),
    (9.780499e-5, -1.450117e-3, 1.565326e-3),
)
"""From Goldstein, "Algorithm 451: chi-square quantiles" (1973). For n degrees of freedom and the
normal quantile z, the cube root of the quantile over n is a polynomial: rows go with powers of
z / sqrt(n), and columns with powers of 1 / n. The first term is 1, which is its limit."""


def _sample_marsaglia_tsang(sampler: Sampler, a: Array) -> Array:
    """Return one gamma sample, for a shape `a` of at least 1."""
    d = a - 1 / 3
    c = (1 / 3) / jnp.sqrt(d)
    zero = jnp.zeros_like(a)

    def propose_candidate(state: State) -> State:
        next_sampler, subsampler = state[0].split()
        x = subsampler.sample_normal()
        return next_sampler, x, 1 + x * c

    def run_trial(state: State) -> State:
        next_sampler, x_sampler, u_sampler = state[0].split(3)
        _, x, root = lax.while_loop(lambda s: s[2] <= 0, propose_candidate, (x_sampler, zero, zero))
        v, u = root**3, u_sampler.sample_unit_interval()
        fails_squeeze = u >= 1 - 0.0331 * x**4
        return next_sampler, v, fails_squeeze & (jnp.log(u) >= x * x / 2 + d * (1 - v + jnp.log(v)))

    _, v, _ = lax.while_loop(lambda s: s[2], run_trial, (sampler, zero, jnp.array(True)))
    return as_array(d * v)


def _rescale_sample(x: Array, log_factor: Array, a: Array, log: bool) -> Array:
    """Convert the sample `x` of a boosted shape to shape `a`, by multiplying by
    `exp(log_factor)`.
    """
    log_factor = jnp.where(a == 0, -jnp.inf, jnp.where(a < 0, jnp.nan, log_factor))
    return jnp.log(x) + log_factor if log else x * jnp.exp(log_factor)


def _sample_scalar_gamma(key: Array, a: Array, log: bool) -> Array:
    # A sample of shape a < 1 is one of shape a + 1, times a uniform number to the power 1 / a.
    gamma_sampler, boost_sampler = Sampler(key, (), a.dtype).split()
    x = _sample_marsaglia_tsang(gamma_sampler, jnp.where(a < 1, a + 1, a))
    return _rescale_sample(x, jnp.where(a < 1, -boost_sampler.sample_exponential() / a, 0), a, log)


@functools.partial(custom_jvp, nondiff_argnums=(2,))
@functools.partial(jit, static_argnums=2)
def _sample_exact_gamma(key: Array, a: Array, log: bool) -> Array:
    keys = split_key(key, (a.size,))
    return jnp.reshape(
        vmap(lambda k, a: _sample_scalar_gamma(k, a, log))(keys, jnp.ravel(a)), a.shape
    )


@_sample_exact_gamma.defjvp
def _sample_exact_gamma_jvp(log: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (key, a), da = primals, tangents[1]
    y = _sample_exact_gamma(key, a, log)
    if not log:
        return y, lax.random_gamma_grad(a, y) * da
    # Near zero, where x may underflow, the distribution function is x ** a / gamma(a + 1).
    is_tiny = y < math.log(get_smallest_normal(a.dtype)) / 2
    x = jnp.exp(jnp.where(is_tiny, 0, y))
    return y, jnp.where(is_tiny, (lax.digamma(a + 1) - y) / a, lax.random_gamma_grad(a, x) / x) * da


def _evaluate_polynomial(coefficients: Sequence[Any], x: Array) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


@functools.partial(jit, static_argnums=2)
def _sample_approximate_gamma(sampler: Sampler, a: Array, log: bool) -> Array:
    gamma_sampler, boost_sampler = sampler.split()
    inverse = 0.5 / (a + _SHAPE_BOOST)
    terms = [_evaluate_polynomial(row, inverse) for row in _GOLDSTEIN_COEFFICIENTS]
    root = _evaluate_polynomial(terms, gamma_sampler.sample_normal() * jnp.sqrt(inverse))
    exponentials = boost_sampler.with_shape(_SHAPE_BOOST, *sampler.shape).sample_exponential()
    log_factor = -functools.reduce(
        jnp.add, [exponential / (a + i) for i, exponential in enumerate(exponentials)]
    )
    return _rescale_sample((a + _SHAPE_BOOST) * root**3, log_factor, a, log)


def _sample_gamma(
    sampler: Sampler, a: Array, log: bool = False, approximate: bool = False
) -> Array:
    if approximate:
        return as_array(_sample_approximate_gamma(sampler, a, log))
    return as_array(_sample_exact_gamma(sampler.key, jnp.broadcast_to(a, sampler.shape), log))


@sample_in_float32
def gamma(
    key: ArrayLike, a: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, method: str = "exact", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Gamma numbers of shape `a` and scale 1, differentiable in `a`."""
    sampler, [a] = prepare_sampler("gamma", key, shape, dtype, a=a)
    return _sample_gamma(sampler, a, approximate=is_approximate("gamma", method))


@sample_in_float32
def loggamma(
    key: ArrayLike, a: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, method: str = "exact", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The logarithms of `gamma` numbers, which do not underflow when `a` is small."""
    sampler, [a] = prepare_sampler("loggamma", key, shape, dtype, a=a)
    return _sample_gamma(sampler, a, log=True, approximate=is_approximate("loggamma", method))


@sample_in_float32
def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: Shape | None = None,
    dtype: DTypeLike = None, *, method: str = "exact", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Beta numbers, of mean `a / (a + b)`."""
    sampler, [a, b] = prepare_sampler("beta", key, shape, dtype, a=a, b=b)
    first, second = sampler.split()
    log_gamma = functools.partial(
        _sample_gamma, log=True, approximate=is_approximate("beta", method)
    )
    return lax.logistic(log_gamma(first, a) - log_gamma(second, b))


@sample_in_float32
def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Vectors that sum to 1, along a last axis that `shape` leaves out."""
    sampler, [weights] = prepare_sampler("dirichlet", key, None, dtype, alpha=alpha)
    if not weights.ndim:
        raise make_error(
            ValueError, "random.dirichlet needs a vector.", describe_operand(alpha, "alpha")
        )
    shape = resolve_sample_shape("dirichlet", shape, alpha=weights.shape[:-1])
    logs = _sample_gamma(sampler.with_shape(*shape, weights.shape[-1]), weights, log=True)
    x = jnp.exp(logs - jnp.max(lax.stop_gradient(logs), -1, keepdims=True, initial=-jnp.inf))
    return x / jnp.sum(x, -1, keepdims=True)


@sample_in_float32
def chisquare(
    key: ArrayLike, df: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, method: str = "exact", out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Chi-squared numbers with `df` degrees of freedom."""
    sampler, [df] = prepare_sampler("chisquare", key, shape, dtype, df=df)
    return 2 * _sample_gamma(sampler, df / 2, approximate=is_approximate("chisquare", method))


@sample_in_float32
def f(
    key: ArrayLike, dfnum: ArrayLike, dfden: ArrayLike, shape: Shape | None = None,
    dtype: DTypeLike = None, *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Numbers of the F distribution, with `dfnum` and `dfden` degrees of freedom."""
    sampler, [numerator_df, denominator_df] = prepare_sampler(
        "f", key, shape, dtype, dfnum=dfnum, dfden=dfden
    )
    first, second = sampler.split()
    log_ratio = _sample_gamma(second, numerator_df / 2, log=True) - _sample_gamma(
        first, denominator_df / 2, log=True
    )
    return jnp.exp(log_ratio) * (denominator_df / numerator_df)


@sample_in_float32
def t(
    key: ArrayLike, df: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Numbers of Student's t distribution, with `df` degrees of freedom."""
    sampler, [df] = prepare_sampler("t", key, shape, dtype, df=df)
    first, second = sampler.split()
    return first.sample_normal() * jnp.sqrt(df / 2 / _sample_gamma(second, df / 2))


def _sample_generalized_normal(sampler: Sampler, p: Array) -> Array:
    magnitude_sampler, sign_sampler = sampler.split()
    return sign_sampler.sample_sign() * jnp.exp(
        _sample_gamma(magnitude_sampler, 1 / p, log=True) / p
    )


@sample_in_float32
def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: Shape = (), dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Numbers whose density is in proportion to `exp(-abs(x) ** p)`."""
    sampler, [p] = prepare_sampler("generalized_normal", key, shape, dtype, p=p)
    return _sample_generalized_normal(sampler, p)


@sample_in_float32
def ball(
    key: ArrayLike, d: int, p: ArrayLike = 2, shape: Shape = (), dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Uniform points in the unit ball of the `p`-norm in `d` dimensions (Barthe et al., 2005)."""
    sampler, [p] = prepare_sampler("ball", key, shape, dtype, p=p)
    first, second = sampler.split()
    x = _sample_generalized_normal(first.with_shape(*sampler.shape, *as_shape(d)), p[..., None])
    total = jnp.sum(abs(x) ** p[..., None], -1) + second.sample_exponential()
    return x / (total ** (1 / p))[..., None]
