"""The gamma function and its relatives, and Bessel functions. All take floats of one dtype."""

from pullback import primitives
from pullback.core.array import Array, ArrayLike
from pullback.lax.operands import as_float_operands
from pullback.transforms.jit import jit

__all__ = [
    "bessel_i0e", "bessel_i1e", "betainc", "digamma", "igamma", "igamma_grad_a", "igammac",
    "lgamma", "polygamma", "random_gamma_grad", "zeta",
]  # fmt: skip


def lgamma(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function."""
    return primitives.special.lgamma(*as_float_operands("lgamma", x))


def digamma(x: ArrayLike) -> Array:
    """The derivative of `lgamma`. It is -inf at 0, inf at -0.0, and NaN at -1, -2..."""
    return primitives.special.digamma(*as_float_operands("digamma", x))


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """The `m`th derivative of `digamma`."""
    return primitives.special.polygamma(*as_float_operands("polygamma", m, x))


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Hurwitz's zeta function: the sum of (q + k) ** -x over k = 0, 1, 2..."""
    return primitives.special.zeta(*as_float_operands("zeta", x, q))


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularized lower incomplete gamma function."""
    return primitives.special.igamma(*as_float_operands("igamma", a, x))


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """`1 - igamma(a, x)`, accurate even where it is tiny."""
    return primitives.special.igammac(*as_float_operands("igammac", a, x))


def igamma_grad_a(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of `igamma(a, x)` with respect to `a`."""
    result: Array = _igamma_grad_a(*as_float_operands("igamma_grad_a", a, x))
    return result


@jit  # The series and the quadrature take hundreds of operations.
def _igamma_grad_a(a: Array, x: Array) -> Array:
    return primitives.special.igamma_grad_a(a, x)


def random_gamma_grad(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative with respect to `a` of a sample `x` from the gamma distribution of shape
    `a`.
    """
    return primitives.special.differentiate_gamma_quantile(
        *as_float_operands("random_gamma_grad", a, x)
    )


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularized incomplete beta function. Unlike JAX's, it is differentiable in `a` and
    `b`.
    """
    return primitives.special.betainc(*as_float_operands("betainc", a, b, x))


def bessel_i0e(x: ArrayLike) -> Array:
    """The modified Bessel function of order 0, times exp(-|x|)."""
    return primitives.special.bessel_i0e(*as_float_operands("bessel_i0e", x))


def bessel_i1e(x: ArrayLike) -> Array:
    """The modified Bessel function of order 1, times exp(-|x|)."""
    return primitives.special.bessel_i1e(*as_float_operands("bessel_i1e", x))
