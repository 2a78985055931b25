"""Polynomials, as vectors of coefficients with the highest power first."""

import math
from collections.abc import Callable
from typing import Any

from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_integer
from pullback.numpy.creation import asarray, ones, zeros
from pullback.numpy.elementwise import as_inexact_array, sqrt
from pullback.numpy.filtering import get_concrete_values
from pullback.numpy.insert_delete import trim_zeros
from pullback.numpy.joining import concatenate, stack
from pullback.numpy.logic import where
from pullback.numpy.matrices import eye
from pullback.numpy.shapes import atleast_1d, broadcast_shapes, broadcast_to, require_min_ndim
from pullback.numpy.signals import convolve
from pullback.numpy.sorting import argsort
from pullback.numpy.take_put import roll
from pullback.numpy.validation import allow_implicit_promotion, require_vectors
from pullback.primitives.elementwise import convert
from pullback.primitives.operators import promote_bool
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import iota

__all__ = [
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "roots", "vander",
]  # fmt: skip

_MIN_SCAN_STEPS = 64
"""Shorter scans are unrolled, so that `polyval` is one elementwise expression."""


def _scan_or_unroll(
    step: Callable[[Array, Array], tuple[Array, Any]], carry: Array, xs: Array, unroll: int = 1
) -> tuple[Array, Any]:
    """Run `lax.scan`, or for a short `xs` unroll it and return the outputs as a list."""
    if len(xs) >= _MIN_SCAN_STEPS:
        return lax.scan(step, carry, xs, unroll=unroll)
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, ys


def _pad_coefficients(p: Array, before: int, after: int = 0) -> Array:
    padding = [zeros((count, *p.shape[1:]), p.dtype) for count in (before, after)]
    return concatenate([padding[0], p, padding[1]])


def _align_coefficients(function_name: str, a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    polynomials = [require_min_ndim(function_name, p, 1) for p in promote(function_name, a1, a2)]
    return [_pad_coefficients(p, max(map(len, polynomials)) - len(p)) for p in polynomials]


def _trim_leading_zeros(p: Array) -> Array:
    """Remove the leading zeros of `p`, keeping at least one coefficient."""
    return concatenate([trim_zeros(p[:-1], "f"), p[-1:]])


def _check_order(function_name: str, m: int) -> int:
    if (m := as_integer(m)) < 0:
        raise make_error(
            ValueError, f"{function_name} needs an order that is not negative, but got {m}."
        )
    return m


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    p, q = _align_coefficients("polyadd", a1, a2)
    return p + q


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    p, q = _align_coefficients("polysub", a1, a2)
    return p - q


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """The product of two polynomials. Unlike in NumPy, leading zeros are kept by default."""
    p, q = (
        x if x.size else _pad_coefficients(x, 1) for x in promote("polymul", a1, a2, inexact=True)
    )
    return (
        convolve(_trim_leading_zeros(p), _trim_leading_zeros(q))
        if trim_leading_zeros
        else convolve(p, q)
    )


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """The quotient and the remainder. By default the remainder keeps the length of `u`."""
    remainder, divisor = promote("polydiv", u, v, inexact=True)
    require_vectors("polydiv", u=remainder, v=divisor)
    leading, trailing = divisor[0], divisor[1:]

    def compute_quotient_term(window: Array, coefficient: Array) -> tuple[Array, Array]:
        """Run one step of long division, which changes only `len(divisor)` coefficients."""
        window = concatenate([window, coefficient[None]])
        term = window[0] / leading
        return window[1:] - term * trailing, term

    remainder, terms = _scan_or_unroll(
        compute_quotient_term, remainder[: len(trailing)], remainder[len(trailing) :]
    )
    quotient, remainder = (
        stack(terms) if len(terms) else zeros(1, remainder.dtype),
        _pad_coefficients(remainder, len(terms)),
    )
    if not trim_leading_zeros:
        return quotient, remainder
    negligible = abs(remainder[:-1]) <= math.sqrt(dtypes.finfo(remainder.dtype).eps)
    return quotient, remainder[len(negligible) - len(trim_zeros(~negligible, "f")) :]


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """The polynomial `p` at each of `x`, by Horner's rule."""
    p, x = promote("polyval", require_min_ndim("polyval", p, 1), x)
    p, shape = convert(p, p.dtype), broadcast_shapes(p.shape[1:], x.shape)
    y: Array = broadcast_to(p[0], shape) if len(p) else zeros(shape, x.dtype)
    return _scan_or_unroll(lambda y, c: (y * x + c, None), y, p[1:], unroll)[0]


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The `m`th derivative of a polynomial."""
    p = as_inexact_array("polyder", p)
    require_vectors("polyder", p=p)
    for _ in range(min(_check_order("polyder", m), len(p))):
        p = p[:-1] * (len(p) - 1 - iota(len(p) - 1, dtype=p.dtype))
    return p


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """The `m`th antiderivative of a polynomial, with the constants of integration `k`."""
    p, constants = promote("polyint", p, 0 if k is None else asarray(k), inexact=True)
    require_vectors("polyint", p=p)
    if constants.shape not in ((), (1,), (_check_order("polyint", m),)):
        message = f"polyint needs one constant, or one for each of {m} integrations."
        raise make_error(ValueError, message, describe_operand(constants, "k"))
    for constant in broadcast_to(constants, (m,)) if m else ():
        p = concatenate([p / (len(p) - iota(len(p), dtype=p.dtype)), constant[None]])
    return p


def poly(seq_of_zeros: ArrayLike) -> Array:
    """The monic polynomial with the given roots, or a square matrix's characteristic one."""
    z = atleast_1d(as_inexact_array("poly", seq_of_zeros))
    if z.ndim == 2 and z.shape[0] == z.shape[1] != 0:
        from pullback.numpy import linalg  # Lazy: it would slow `import pullback`.

        z = linalg.eigvals(z)
    if z.ndim != 1:
        raise make_error(
            ValueError, "poly needs a vector or a square matrix.", describe_operand(z, "the array")
        )
    if not z.size:
        return ones((), z.dtype)
    one = _pad_coefficients(ones(1, z.dtype), 0, len(z))
    return _scan_or_unroll(lambda p, root: (p - root * _pad_coefficients(p[:-1], 1), None), one, z)[
        0
    ]


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The complex roots of a polynomial: the eigenvalues of its companion matrix.

    Traced coefficients need `strip_zeros=False`. Then each leading zero gives a root of NaN.
    """
    p = atleast_1d(as_inexact_array("roots", p))
    require_vectors("roots", p=p)
    if strip_zeros:
        nonzero = get_concrete_values("roots", p != 0, "Pass strip_zeros=False.")
        p = p[int(nonzero.argmax()) :] if nonzero.any() else p[:0]
    degree = len(p) - 1
    if degree < 1:
        return zeros(0, dtypes.to_complex(p.dtype))
    leading_zero_count = where((p != 0).any(), (p != 0).argmax(), degree)
    p = roll(p, -leading_zero_count)  # This multiplies by a power of x, which adds roots at zero.
    first_row = -p[1:] / where(p[0] == 0, 1, p[0])
    from pullback.numpy import linalg  # Lazy: it would slow `import pullback`.

    eigenvalues = linalg.eigvals(
        concatenate([first_row[None], eye(degree - 1, degree, dtype=p.dtype)])
    )
    if not strip_zeros:
        eigenvalues = eigenvalues[argsort(abs(eigenvalues), descending=True)]
        eigenvalues = where(
            iota(degree) < degree - leading_zero_count, eigenvalues, complex(math.nan, math.nan)
        )
    return eigenvalues


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first `N` powers of the vector `x`, the highest first."""
    x = promote_bool(as_array(x, "vander"))
    require_vectors("vander", x=x)
    count = len(x) if N is None else _check_order("vander", N)
    powers = where(iota(count, 1, 2) == 0, 1, x[:, None]).cumprod(1)
    return convert(powers if increasing else powers[:, ::-1], x.dtype)


@allow_implicit_promotion
def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, full: bool = False,
    w: ArrayLike | None = None, cov: bool | str = False,
) -> Any:  # fmt: skip
    """The polynomial of degree `deg` nearest to the points (x, y), or to each column of `y`.

    `full` adds the residuals, rank, singular values and `rcond`; `cov`, the covariance.
    """
    x, y, w = promote("polyfit", x, y, 1 if w is None else w, inexact=True)
    if (
        x.ndim != 1
        or not x.size
        or y.ndim > 2
        or y.shape[:1] != x.shape
        or w.shape not in ((), x.shape)
    ):
        message = "polyfit needs a vector x, with a value or row of y, and any weight, for each."
        raise make_error(TypeError, message, describe_operand(x, "x"), describe_operand(y, "y"))
    count, w = _check_order("polyfit", deg) + 1, broadcast_to(w, x.shape)
    rcond = len(x) * float(dtypes.finfo(x.dtype).eps) if rcond is None else rcond
    design = vander(x, count) * w[:, None]
    # Unit-norm columns are better conditioned. Dividing by `largest` keeps squares in range.
    largest = lax.stop_gradient(abs(design).max(0))
    scale = largest * sqrt(((abs(design) / largest[None]) ** 2).sum(0))
    design = design / scale[None]
    from pullback.numpy import linalg  # Lazy: it would slow `import pullback`.

    c, residuals, rank, singular_values = linalg.lstsq(design, (y.T * w).T, rcond)
    c = (c.T / scale).T
    if full:
        return c, residuals, rank, singular_values, asarray(rcond)
    if not cov:
        return c
    covariance = linalg.inv(design.T @ design) / scale[:, None] / scale[None]
    covariance = covariance if y.ndim == 1 else covariance[..., None]
    if cov == "unscaled":
        return c, covariance
    if len(x) <= count:
        message = f"{len(x)} points leave no residual to scale the covariance of {count} terms by."
        raise make_error(ValueError, message, fix="Pass cov='unscaled'.")
    return c, covariance * (residuals / (len(x) - count))
