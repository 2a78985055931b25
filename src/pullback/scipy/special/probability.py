"""Error functions, the normal distribution, logits and entropies."""

from pullback import nn
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.primitives import special, transcendental
from pullback.primitives.elementwise import convert
from pullback.primitives.promotion import require_real
from pullback.primitives.transcendental import log
from pullback.scipy.special.arguments import promote_to_floats

__all__ = [
    "boxcox", "boxcox1p", "dawsn", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "expit",
    "kl_div", "log_ndtr", "log_softmax", "logit", "ndtr", "ndtri", "ndtri_exp", "owens_t",
    "rel_entr", "softmax", "wofz", "xlog1py", "xlogy",
]  # fmt: skip


def erf(x: ArrayLike) -> Array:
    """The error function."""
    return transcendental.erf(*promote_to_floats("erf", x))


def erfc(x: ArrayLike) -> Array:
    """1 - erf(x), accurate even where it is tiny."""
    return transcendental.erfc(*promote_to_floats("erfc", x))


def erfinv(x: ArrayLike) -> Array:
    """The inverse of `erf`."""
    return transcendental.erf_inv(*promote_to_floats("erfinv", x))


def erfcinv(y: ArrayLike) -> Array:
    """The inverse of `erfc`."""
    return special.erfc_inv(*promote_to_floats("erfcinv", y))


def dawsn(x: ArrayLike) -> Array:
    """Dawson's integral: exp(-x^2) times the integral of exp(t^2) from 0 to x."""
    return special.dawsn(*promote_to_floats("dawsn", x))


def ndtr(x: ArrayLike) -> Array:
    """The distribution function of the standard normal."""
    return special.ndtr(*promote_to_floats("ndtr", x))


def ndtri(p: ArrayLike) -> Array:
    """The inverse of `ndtr`."""
    return special.ndtri(*promote_to_floats("ndtri", p))


def ndtri_exp(y: ArrayLike) -> Array:
    """The inverse of `log_ndtr`."""
    return special.ndtri_exp(*promote_to_floats("ndtri_exp", y))


def owens_t(h: ArrayLike, a: ArrayLike) -> Array:
    """Owen's T: the chance that X > h and 0 < Y < a X, for independent standard normals."""
    return special.owens_t(*promote_to_floats("owens_t", h, a))


def expit(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x))."""
    return transcendental.logistic(*promote_to_floats("expit", x))


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """x log(y), which is 0 where x is 0."""
    x, y = promote_to_floats("xlogy", x, y)
    return special.xlogy(x, y)


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """x log(1 + y), which is 0 where x is 0."""
    x, y = promote_to_floats("xlog1py", x, y)
    return special.xlog1py(x, y)


def erfcx(x: ArrayLike) -> Array:
    """exp(x^2) erfc(x), without overflow."""
    (x,) = promote_to_floats("erfcx", x)
    return special.wofz(1j * x) if x.dtype.kind == "c" else special.erfcx(x)


def wofz(z: ArrayLike) -> Array:
    """The Faddeeva function, exp(-z^2) erfc(-i z)."""
    (z,) = promote_to_floats("wofz", z)
    return special.wofz(convert(z, dtypes.to_complex(z.dtype)))


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """log(ndtr(x)). It is accurate in both tails whatever `series_order` is."""
    return special.log_ndtr(*promote_to_floats("log_ndtr", x))


def logit(x: ArrayLike) -> Array:
    """log(x / (1 - x)), the inverse of `expit`."""
    (x,) = promote_to_floats("logit", x)
    return log(x / (1 - x)) if x.dtype.kind == "c" else special.logit(x)


def softmax(x: ArrayLike, /, *, axis: int | tuple[int, ...] | None = None) -> Array:
    """`nn.softmax`, by default over all axes."""
    return nn.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: int | tuple[int, ...] | None = None) -> Array:
    """`nn.log_softmax`, by default over all axes."""
    return nn.log_softmax(x, axis)


def entr(x: ArrayLike) -> Array:
    """-x log(x): 0 at 0, and -inf below."""
    (x,) = promote_to_floats("entr", x)
    require_real("entr", x)
    return special.entr(x)


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """p log(p / q): 0 where p is 0, and inf where either is negative."""
    p, q = promote_to_floats("rel_entr", p, q)
    require_real("rel_entr", p)
    return special.rel_entr(p, q)


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """rel_entr(p, q) - p + q."""
    p, q = promote_to_floats("kl_div", p, q)
    require_real("kl_div", p)
    return special.kl_div(p, q)


def boxcox(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """(x ** lmbda - 1) / lmbda, which is log(x) where `lmbda` is 0."""
    return special.boxcox(*promote_to_floats("boxcox", x, lmbda))


def boxcox1p(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """boxcox(1 + x, lmbda), accurate for small `x`."""
    return special.boxcox1p(*promote_to_floats("boxcox1p", x, lmbda))
