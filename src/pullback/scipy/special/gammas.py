"""The gamma function, and the functions that are built from it."""

import math
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Values
from pullback.core.errors import make_error
from pullback.core.types import as_integer
from pullback.primitives import special
from pullback.primitives.elementwise import where
from pullback.primitives.promotion import require_real
from pullback.primitives.shapes import iota
from pullback.primitives.special import define_special
from pullback.primitives.special.gammas import compute_digamma_difference
from pullback.primitives.transcendental import exp, log1p, wrap_scipy_function
from pullback.scipy.special.arguments import (
    compute_in_float32,
    promote_to_floats,
    require_integer_array,
)

__all__ = [
    "bernoulli", "beta", "betainc", "betaincinv", "betaln", "comb", "digamma", "factorial", "gamma",
    "gammainc", "gammaincc", "gammainccinv", "gammaincinv", "gammaln", "gammasgn", "loggamma",
    "multigammaln", "poch", "polygamma", "zeta",
]  # fmt: skip


def _compute_binomial(n: Array, k: Array) -> Array:
    """Return the binomial coefficient if 0 <= `k` <= `n`, and otherwise 0."""
    y = exp(-special.betaln(k + 1, n - k + 1) - log1p(n))
    y = where((k == 0) & (n == n), 1, where((n == jnp.inf) & (k > 0) & (k < n), n, y))
    return where((k < 0) | (k > n), 0, y)


def _compute_binomial_numpy(n: Values, k: Values) -> Any:
    y = np.where((n == np.inf) & (k > 0) & (k < n), n, wrap_scipy_function("binom")(n, k))
    return np.where((k < 0) | (k > n), 0, y)


# fmt: off
_binomial = define_special(
    "binomial", _compute_binomial_numpy, _compute_binomial,
    lambda n, k, y: y * compute_digamma_difference(n - k + 1, k),
    lambda n, k, y: y * (special.digamma(n - k + 1) - special.digamma(k + 1)))
# fmt: on


def gamma(x: ArrayLike) -> Array:
    """The gamma function, of real or complex numbers."""
    (x,) = promote_to_floats("gamma", x)
    return exp(special.complex_loggamma(x)) if x.dtype.kind == "c" else special.gamma(x)


def loggamma(x: ArrayLike) -> Array:
    """The principal branch of log(gamma(x)). It is NaN for a negative real x."""
    (x,) = promote_to_floats("loggamma", x)
    return (
        special.complex_loggamma(x)
        if x.dtype.kind == "c"
        else where(x >= 0, special.lgamma(x), np.nan)
    )


def gammaln(x: ArrayLike) -> Array:
    """log|gamma(x)|."""
    return special.lgamma(*promote_to_floats("gammaln", x))


def gammasgn(x: ArrayLike) -> Array:
    """The sign of gamma(x)."""
    return special.gammasgn(*promote_to_floats("gammasgn", x))


def digamma(x: ArrayLike) -> Array:
    """The derivative of `gammaln`. It is -inf at 0, inf at -0.0, and NaN at -1, -2..."""
    return special.digamma(*promote_to_floats("digamma", x))


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularized lower incomplete gamma function."""
    return special.igamma(*promote_to_floats("gammainc", a, x))


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """1 - gammainc(a, x), accurate even where it is tiny."""
    return special.igammac(*promote_to_floats("gammaincc", a, x))


def gammaincinv(a: ArrayLike, y: ArrayLike) -> Array:
    """The x at which gammainc(a, x) is `y`."""
    return special.igamma_inv(*promote_to_floats("gammaincinv", a, y))


def gammainccinv(a: ArrayLike, y: ArrayLike) -> Array:
    """The x at which gammaincc(a, x) is `y`."""
    return special.igammac_inv(*promote_to_floats("gammainccinv", a, y))


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """log|beta(a, b)|, accurate even where one argument is far larger than the other."""
    a, b = promote_to_floats("betaln", a, b)
    require_real("betaln", a, error_type=ValueError)
    return special.betaln(a, b)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularized incomplete beta function. Unlike JAX's, it is differentiable in `a` and
    `b`.
    """
    return special.betainc(*promote_to_floats("betainc", a, b, x))


def betaincinv(a: ArrayLike, b: ArrayLike, y: ArrayLike) -> Array:
    """The x at which betainc(a, b, x) is `y`. Unlike JAX's, it is differentiable in `a` and `b`."""
    return special.betainc_inv(*promote_to_floats("betaincinv", a, b, y))


def poch(z: ArrayLike, m: ArrayLike) -> Array:
    """The rising factorial, gamma(z + m) / gamma(z)."""
    return special.poch(*promote_to_floats("poch", z, m))


@compute_in_float32
def beta(a: ArrayLike, b: ArrayLike) -> Array:
    """gamma(a) gamma(b) / gamma(a + b)."""
    a, b = promote_to_floats("beta", a, b)
    signs = special.gammasgn(a) * special.gammasgn(b) * special.gammasgn(a + b)
    magnitude = exp(special.betaln(a, b))
    pole_sign = where(
        (magnitude < jnp.inf) & (jnp.maximum(a, b) % 2 == 1), -1, jnp.ones_like(magnitude)
    )
    # At a pole, B(-n, k) has sign (-1)^k.
    return where(jnp.isnan(signs), pole_sign, signs) * magnitude


@compute_in_float32
def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The `n`th derivative of `digamma`."""
    order, x = promote_to_floats("polygamma", require_integer_array("polygamma", "n", n), x)
    if isinstance(n, int) and n in (0, 1):  # These two vectorise.
        return special.trigamma(x) if n else special.digamma(x)
    return special.polygamma(order, x)


@compute_in_float32
def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the multivariate gamma function of dimension `d`."""
    (a,), d = promote_to_floats("multigammaln", a), int(d)
    terms = special.lgamma(a[..., None] - iota(d, a.ndim, a.ndim + 1, a.dtype) / 2)
    return jnp.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)


@compute_in_float32
def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """gamma(n + 1), and 0 for negative `n`. The result is floating."""
    if exact:
        message = "factorial cannot be exact: an array's integers would overflow."
        raise make_error(NotImplementedError, message, fix="Use math.factorial on Python integers.")
    (n,) = promote_to_floats("factorial", n)
    return where(n < 0, 0, special.gamma(n + 1))


@compute_in_float32
def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things, as a float."""
    n, k = promote_to_floats("comb", N, k)
    if repetition:
        return where((k == 0) & (n == 0), 1, comb(n + k - 1, k))
    return where((k < 0) | (k > n), 0, _binomial(n, k))  # It masks the poles of the derivatives.


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Hurwitz's zeta function: the sum of (q + k) ** -x over k = 0, 1, 2..., for x > 1."""
    if q is None:
        fix = "For x > 1, Riemann's zeta function is zeta(x, 1)."
        raise make_error(NotImplementedError, "zeta needs its second argument, `q`.", fix=fix)
    return special.zeta(*promote_to_floats("zeta", x, q))


def bernoulli(n: int) -> Array:
    """The Bernoulli numbers B_0 to B_n, with B_1 = -1/2."""
    if (n := as_integer(n)) < 0:
        raise make_error(ValueError, f"bernoulli needs n >= 0, but got {n}.")
    return jnp.asarray(wrap_scipy_function("bernoulli")(n), dtypes.get_default_dtype(float))
