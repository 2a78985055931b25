"""Distributions, a module each, and statistics of samples, as in `scipy.stats`.

As in SciPy, a non-integer count has probability 0, and invalid parameters give NaN.
"""

from pullback.eager import trace_cache as _trace_cache
from pullback.scipy.stats import (
    bernoulli,
    beta,
    betabinom,
    binom,
    cauchy,
    chi2,
    dirichlet,
    expon,
    gamma,
    gennorm,
    geom,
    gumbel_l,
    gumbel_r,
    laplace,
    logistic,
    multinomial,
    multivariate_normal,
    nbinom,
    norm,
    pareto,
    poisson,
    t,
    truncnorm,
    uniform,
    vonmises,
    wrapcauchy,
)
from pullback.scipy.stats.kde import gaussian_kde
from pullback.scipy.stats.samples import mode, rankdata, sem

__all__ = [
    "bernoulli", "beta", "betabinom", "binom", "cauchy", "chi2", "dirichlet", "expon", "gamma",
    "gaussian_kde", "gennorm", "geom", "gumbel_l", "gumbel_r", "laplace", "logistic", "mode",
    "multinomial", "multivariate_normal", "nbinom", "norm", "pareto", "poisson", "rankdata", "sem",
    "t", "truncnorm", "uniform", "vonmises", "wrapcauchy",
]  # fmt: skip

_trace_cache.cache_module_traces(__name__)
for _name in set(__all__) - {"gaussian_kde", "mode", "rankdata", "sem"}:
    _trace_cache.cache_module_traces(f"{__name__}.{_name}")
