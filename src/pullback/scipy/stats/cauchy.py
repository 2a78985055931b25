"""The Cauchy distribution."""

import math

from pullback.core.array import Array
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.special.elementary import compute_log1p_square
from pullback.primitives.transcendental import atan2, log, log1p, tan
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_distribution = Distribution()


def _compute_sf(x: Array) -> Array:
    return atan2(scalar_like(x, 1), x) / math.pi


def _compute_logsf(x: Array) -> Array:
    return where(x > 0, log(_compute_sf(x)), log1p(-_compute_sf(-x)))


def _compute_isf(q: Array) -> Array:
    """Return cot(pi q), from a reduced angle so that rounding cannot land on a pole."""
    is_central = abs(q - 0.5) < 0.25
    ratio = tan(math.pi * where(is_central, 0.5 - q, where(q < 0.5, abs(q), q - 1)))
    return where(is_central, ratio, where(q == 1, -math.inf, 1 / ratio))


@_distribution
def logpdf(x: Array) -> Array:
    return -math.log(math.pi) - compute_log1p_square(x)


@_distribution
def cdf(x: Array) -> Array:
    return _compute_sf(-x)


@_distribution
def logcdf(x: Array) -> Array:
    return _compute_logsf(-x)


@_distribution
def sf(x: Array) -> Array:
    return _compute_sf(x)


@_distribution
def logsf(x: Array) -> Array:
    return _compute_logsf(x)


@_distribution
def ppf(q: Array) -> Array:
    return -_compute_isf(q)


@_distribution
def isf(q: Array) -> Array:
    return _compute_isf(q)


pdf = make_exp_function(logpdf)
