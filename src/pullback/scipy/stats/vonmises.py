"""The von Mises distribution of angles, with concentration `kappa`."""

import math

from pullback.core.array import Array
from pullback.primitives.elementwise import where
from pullback.primitives.special import bessel_i0e
from pullback.primitives.transcendental import log, sin
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["logpdf", "pdf"]

_distribution = Distribution(optional_parameters=(), is_valid=lambda kappa: kappa >= 0)


@_distribution
def logpdf(x: Array, kappa: Array) -> Array:
    # i0e has a kink at 0, where its Taylor series gives the derivatives from the right.
    scaled_bessel = where(kappa == 0, 1 + kappa * (0.75 * kappa - 1), bessel_i0e(kappa))
    return -2 * kappa * sin(x / 2) ** 2 - log(math.tau * scaled_bessel)


pdf = make_exp_function(logpdf)
