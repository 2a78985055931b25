"""The logarithms of the tails of the gamma and beta distributions.

A logarithm near 0 is computed from the opposite tail. Where a tail underflows, its continued
fraction converges in a few terms, and the density prefactor is computed in log space.
"""

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.special import betainc, betaln, igamma, igammac, xlog1py, xlogy
from pullback.primitives.special.gammas import compute_gamma_logpdf
from pullback.primitives.transcendental import log, log1p

_FRACTION_DEPTH = 6


def _is_underflowing(tail: Array) -> Array:
    info = dtypes.finfo(tail.dtype)
    return tail < float(info.tiny / info.eps)


def _evaluate_lower_fraction(a: Array, b: Array | None, x: Array) -> Array:
    """Return 1 + d_1 / (1 + d_2 / ...) of DLMF 8.17.22, or its gamma analogue if `b` is None."""
    total = scalar_like(x, 1)
    for m in reversed(range(_FRACTION_DEPTH)):
        even_x, odd_x = (x, x) if b is None else ((b - (m + 1)) * x, (a + b + m) * x)
        even = (m + 1) / (a + (2 * m + 1)) * (even_x / (a + (2 * m + 2)))
        odd = (a + m) / (a + 2 * m) * (odd_x / (a + (2 * m + 1)))
        total = 1 - odd / (1 + even / total)
    return total


def compute_gamma_logcdf(a: Array, x: Array) -> Array:
    lower, upper = igamma(a, x), igammac(a, x)
    fraction = _evaluate_lower_fraction(a, None, x)
    log_far_tail = compute_gamma_logpdf(a + 1, x) - log(fraction)
    return where(
        _is_underflowing(lower), log_far_tail, where(upper < 0.5, log1p(-upper), log(lower))
    )


def compute_gamma_logsf(a: Array, x: Array) -> Array:
    lower, upper = igamma(a, x), igammac(a, x)
    remainder = scalar_like(x, 0)
    for k in range(2 * _FRACTION_DEPTH, 0, -1):  # Legendre's fraction, DLMF 8.9.2, contracted.
        remainder = k * ((k - a) / (x - a + (2 * k + 1) - remainder))
    log_far_tail = compute_gamma_logpdf(a, x) - log((x - a + 1 - remainder) / x)
    is_far = _is_underflowing(upper) & (x > a + 4)
    return where(is_far, log_far_tail, where(lower < 0.5, log1p(-lower), log(upper)))


def compute_beta_tail(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """Return whether `x` is below the mean, and the probability beyond `x` on that side."""
    is_lower = x * b < (1 - x) * a
    mirrored = where(is_lower, a, b), where(is_lower, b, a), where(is_lower, x, 1 - x)
    return is_lower, betainc(*mirrored)


def compute_beta_log_tail(a: Array, b: Array, x: Array, *, is_lower: bool) -> Array:
    """Return the log probability below `x` if `is_lower`, and otherwise above it."""
    is_below_mean, tail = compute_beta_tail(a, b, x)
    p, q, t = (a, b, x) if is_lower else (b, a, 1 - x)
    fraction = _evaluate_lower_fraction(p, q, t)
    log_far_tail = xlogy(a, x) + xlog1py(b, -x) - betaln(a, b) - log(p * fraction)
    direct = where(_is_underflowing(tail), log_far_tail, log(tail))
    return where(is_below_mean == is_lower, direct, log1p(-tail))
