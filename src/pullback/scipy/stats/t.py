"""Student's t distribution, with `df` degrees of freedom."""

import numpy as np

from pullback.core.array import Array
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.special import betaln
from pullback.primitives.special.elementary import compute_log1p_square
from pullback.primitives.transcendental import log
from pullback.scipy.stats import norm
from pullback.scipy.stats.families import Distribution, make_exp_function

__all__ = ["logpdf", "pdf"]

_distribution = Distribution(is_valid=lambda df: df > 0)


@_distribution
def logpdf(x: Array, df: Array) -> Array:
    constant = betaln(df / 2, scalar_like(df, 0.5)) + log(df) / 2
    y = (df + 1) / -2 * compute_log1p_square(x / sqrt(df)) - constant
    return where(df == np.inf, norm.logpdf(x), y)


pdf = make_exp_function(logpdf)
