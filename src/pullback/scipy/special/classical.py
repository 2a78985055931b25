"""Bessel and hypergeometric functions, classical integrals, and spherical harmonics."""

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.core.types import as_integer
from pullback.primitives import special
from pullback.primitives.elementwise import Elementwise, convert, scalar_like
from pullback.primitives.promotion import require_real
from pullback.primitives.transcendental import exp
from pullback.scipy.special.arguments import (
    compute_in_float32,
    promote_to_floats,
    require_integer_array,
)

__all__ = [
    "bessel_jn", "cosm1", "exp1", "expi", "expn", "fresnel", "hyp1f1", "hyp2f1", "i0", "i0e", "i1",
    "i1e", "iv", "jn", "kn", "sici", "spence", "sph_harm_y", "yn",
]  # fmt: skip


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind, of order 0."""
    return special.bessel_i0(*promote_to_floats("i0", x))


def i1(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind, of order 1."""
    return special.bessel_i1(*promote_to_floats("i1", x))


def i0e(x: ArrayLike) -> Array:
    """i0(x) exp(-|x|)."""
    return special.bessel_i0e(*promote_to_floats("i0e", x))


def i1e(x: ArrayLike) -> Array:
    """i1(x) exp(-|x|)."""
    return special.bessel_i1e(*promote_to_floats("i1e", x))


def expi(x: ArrayLike) -> Array:
    """The exponential integral Ei: of exp(t) / t, from -inf to x."""
    return special.expi(*promote_to_floats("expi", x))


def exp1(x: ArrayLike) -> Array:
    """The exponential integral E_1: of exp(-t) / t, from x to inf."""
    return special.exp1(*promote_to_floats("exp1", x))


@compute_in_float32
def expn(n: ArrayLike, x: ArrayLike) -> Array:
    """The exponential integral E_n: of exp(-x t) / t^n, from 1 to inf."""
    return special.expn(*promote_to_floats("expn", n, x))


def spence(x: ArrayLike) -> Array:
    """The dilogarithm of 1 - x: the integral of log(t) / (1 - t), from 1 to x."""
    return special.spence(*promote_to_floats("spence", x))


def hyp1f1(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Kummer's confluent hypergeometric function."""
    return special.hyp1f1(*promote_to_floats("hyp1f1", a, b, x))


def hyp2f1(a: ArrayLike, b: ArrayLike, c: ArrayLike, x: ArrayLike) -> Array:
    """Gauss's hypergeometric function, for x <= 1."""
    return special.hyp2f1(*promote_to_floats("hyp2f1", a, b, c, x))


def bessel_jn(z: ArrayLike, *, v: int, n_iter: int = 50) -> Array:
    """The Bessel functions J_0(z) to J_v(z), along a new first axis. `n_iter` is not needed."""
    (z,), count = promote_to_floats("bessel_jn", z), as_integer(v) + 1
    if count < 1:
        raise make_error(ValueError, f"bessel_jn needs v >= 0, but got {v}.")
    return special.BesselOrders(count)(z)


def _evaluate_bessel(op: Elementwise, order: int, z: ArrayLike) -> Array:
    (z,), order = promote_to_floats(op.name, z), as_integer(order)
    if dtypes.is_half(z.dtype):  # A 16-bit float may not represent `order` exactly.
        return convert(
            _evaluate_bessel(op, order, convert(z, dtypes.float32)), z.dtype, z.weak_type
        )
    y = op(scalar_like(z, abs(order)), z)
    return -y if order < 0 and order % 2 and op in (special.jn, special.yn) else y


def jn(n: int, z: ArrayLike) -> Array:
    """The Bessel function of the first kind. The order is a static integer."""
    return _evaluate_bessel(special.jn, n, z)


def yn(n: int, z: ArrayLike) -> Array:
    """The Bessel function of the second kind. The order is a static integer."""
    return _evaluate_bessel(special.yn, n, z)


def iv(v: int, z: ArrayLike) -> Array:
    """The modified Bessel function of the first kind. The order is a static integer."""
    return _evaluate_bessel(special.iv, v, z)


def kn(n: int, z: ArrayLike) -> Array:
    """The modified Bessel function of the second kind. The order is a static integer."""
    return _evaluate_bessel(special.kn, n, z)


def cosm1(x: ArrayLike) -> Array:
    """cos(x) - 1, accurate even where it is tiny."""
    (x,) = promote_to_floats("cosm1", x)
    require_real("cosm1", x, error_type=ValueError)
    return special.cosm1(x)


def sici(x: ArrayLike) -> tuple[Array, Array]:
    """The sine and cosine integrals."""
    (x,) = promote_to_floats("sici", x)
    require_real("sici", x, error_type=ValueError)
    return special.si(x), special.ci(x)


def fresnel(x: ArrayLike) -> tuple[Array, Array]:
    """The integrals of sin(pi t^2 / 2) and of cos(pi t^2 / 2), from 0 to x."""
    (x,) = promote_to_floats("fresnel", x)
    return special.fresnel_s(x), special.fresnel_c(x)


def sph_harm_y(
    n: ArrayLike, m: ArrayLike, theta: ArrayLike, phi: ArrayLike, diff_n: int | None = None,
    n_max: int | None = None,
) -> Array:  # fmt: skip
    """The spherical harmonic of degree `n` and order `m`. `theta` is the angle from the pole.

    Unlike in JAX, the arguments broadcast, and `n_max` is not needed under `jit`.
    """
    if diff_n is not None:
        raise make_error(NotImplementedError, "sph_harm_y takes no `diff_n`.", fix="Use jacfwd.")
    degree, order = (
        require_integer_array("sph_harm_y", "n", n),
        require_integer_array("sph_harm_y", "m", m),
    )
    n, m, theta, phi = promote_to_floats("sph_harm_y", degree, order, theta, phi)
    if dtypes.is_half(theta.dtype):  # The result is complex64.
        theta, phi = convert(theta, dtypes.float32), convert(phi, dtypes.float32)
        return sph_harm_y(degree, order, theta, phi)
    return special.sph_legendre(n, m, theta) * exp(1j * (m * phi))
