"""Distributions and statistics of samples, in `scipy.stats`."""

import numpy as np
import scipy.stats

from pullback.scipy import stats
from table.case import case, floats, integers

POSITIVE, UNIT = floats(2, 1, low=1.1, high=3), floats(2, 1, low=0.2, high=0.8)
OTHER, TRIALS = POSITIVE[::-1] + 0.5, np.int32([[5], [7]])
LOC_SCALE = {"loc": np.array(-0.25, np.float32), "scale": floats(5, low=1.5, high=2.5)}
LINE, INSIDE, COUNTS = (
    floats(5, low=-3, high=3),
    floats(5, low=0.1, high=1.1),
    np.arange(1, 6, dtype="i"),
)

# For each distribution: points in its support, its shape parameters, and the arguments after them.
DISTRIBUTIONS = {
    **dict.fromkeys(["norm", "cauchy", "laplace", "logistic"], (LINE, [], LOC_SCALE)),
    **dict.fromkeys(["gumbel_l", "gumbel_r"], (LINE, [], LOC_SCALE)),
    **dict.fromkeys(["uniform", "expon"], (INSIDE, [], LOC_SCALE)),
    **dict.fromkeys(["gamma", "chi2"], (INSIDE, [POSITIVE], LOC_SCALE)),
    "t": (LINE, [POSITIVE], LOC_SCALE),
    "pareto": (INSIDE + 3, [POSITIVE], LOC_SCALE),
    "beta": (INSIDE, [POSITIVE, OTHER], LOC_SCALE),
    "truncnorm": (INSIDE + 0.5, [np.float32([[-1], [0.1]]), OTHER], LOC_SCALE),
    "gennorm": (LINE, [POSITIVE], {}),
    "vonmises": (LINE, [POSITIVE], {}),
    "wrapcauchy": (INSIDE * 5, [UNIT], {}),
    "bernoulli": (COUNTS % 2, [UNIT], {}),
    "binom": (COUNTS, [TRIALS, UNIT], {"loc": 1}),
    "betabinom": (COUNTS, [TRIALS, POSITIVE, OTHER], {"loc": 1}),
    "nbinom": (COUNTS, [POSITIVE, UNIT], {"loc": 1}),
    "geom": (COUNTS, [UNIT], {"loc": -1}),
    "poisson": (COUNTS, [POSITIVE], {"loc": 1}),
}


def generate_distribution_cases(name, points, shapes, loc_and_scale):
    for function in sorted(set(getattr(stats, name).__all__) - {"entropy"}):
        path, inverse = f"scipy.stats.{name}.{function}", function in ("ppf", "isf")
        yield case(path, INSIDE * 0.8 if inverse else points, *shapes, **loc_and_scale)


def generate_normal_cases(function):
    path, f = (
        f"scipy.stats.multivariate_normal.{function}",
        getattr(scipy.stats.multivariate_normal, function),
    )
    covariances = lambda roots: roots @ roots.swapaxes(-1, -2) + np.eye(3, dtype="f")
    through = lambda f, x, mean, roots: f(x, mean, covariances(roots))
    yield case(path, floats(4, 2, 3), floats(3), floats(3, 3), through=through)
    batched_oracle = lambda x, means, covs: np.stack([f(x, *pair) for pair in zip(means, covs)])
    yield case(
        path, floats(3), floats(2, 3), floats(2, 3, 3), through=through, oracle=batched_oracle
    )
    yield case(path, floats(4, 3), floats(3), 2.0)
    yield case(path, floats(4), 0.5, 2.0)


SAMPLE = integers(4, 6, low=0, high=4)
WITH_NAN = np.float32([[2, np.nan, 1, 2], [3, 1, 1, 0]])
PROPORTIONS = np.float32([[0.25, 0.5], [0.25, 0.125], [0.5, 0.375]])
CASES = [
    *(
        r
        for name, entry in DISTRIBUTIONS.items()
        for r in generate_distribution_cases(name, *entry)
    ),
    *generate_normal_cases("pdf"),
    *generate_normal_cases("logpdf"),
    case("scipy.stats.truncnorm.logpdf", LINE + 24, 20.0, np.inf),
    case("scipy.stats.truncnorm.logcdf", LINE - 24, -np.inf, -20.0, smooth=False),
    case("scipy.stats.truncnorm.ppf", INSIDE * 0.8, np.float32([[20], [-np.inf]]), np.inf),
    case(
        "scipy.stats.truncnorm.isf",
        np.float32([0, 1, -1, 0.5]),
        np.float32([[1], [2], [3]]),
        2.0,
        scale=np.float32([[[1]], [[-1]]]),
        smooth=False,
    ),
    case("scipy.stats.poisson.entropy", np.float32([0.1, 3, 11.9, 12.1, 60])),
    case("scipy.stats.poisson.entropy", np.float64([0.1, 30]), 2),
    case("scipy.stats.dirichlet.logpdf", PROPORTIONS[:2], floats(3, low=0.5)),
    case("scipy.stats.dirichlet.pdf", PROPORTIONS[:2, 0], floats(3, low=0.5)),
    case("scipy.stats.dirichlet.logpdf", PROPORTIONS, floats(3, low=0.5), smooth=False),
    *(
        case(f"scipy.stats.multinomial.{f}", np.int32([[1, 2, 1], [0, 0, 4]]), 4, PROPORTIONS[:, 0])
        for f in ["pmf", "logpmf"]
    ),
    *(case("scipy.stats.mode", SAMPLE, axis, keepdims=axis != 0) for axis in [0, -1, None]),
    case("scipy.stats.mode", WITH_NAN, 1, smooth=False),
    case("scipy.stats.mode", WITH_NAN, 0, "omit", smooth=False, like_jax=False),
    case("scipy.stats.mode", floats(0, 2), smooth=False),
    *(
        case("scipy.stats.rankdata", SAMPLE, method, axis=axis)
        for method, axis in [
            ("average", None),
            ("min", 0),
            ("max", 1),
            ("dense", 0),
            ("ordinal", 1),
        ]
    ),
    case("scipy.stats.rankdata", WITH_NAN, axis=1, smooth=False),
    case("scipy.stats.rankdata", WITH_NAN, axis=1, nan_policy="omit", smooth=False, like_jax=False),
    case("scipy.stats.rankdata", floats(0), like_jax=False),
    case("scipy.stats.sem", floats(4, 3)),
    case("scipy.stats.sem", SAMPLE, None, 0, keepdims=True),
    case("scipy.stats.sem", WITH_NAN, 1, nan_policy="omit", smooth=False),
]
