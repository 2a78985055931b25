"""Reductions that skip NaN, quantiles, covariances and histograms."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

WITH_NAN = np.where(np.eye(3, 4), np.float32(np.nan), floats(3, 4))
NAN_ROW = np.float32([[np.nan, np.nan], [1, np.nan]])
Q, WEIGHTS = np.float32([0.13, 0.45, 0.93]), floats(6, low=0.5)
# fmt: off
CASES = [
    *[case(f"numpy.nan{name}", WITH_NAN, 1)
      for name in ("sum", "prod", "cumsum", "cumprod", "max", "min", "argmax", "argmin", "mean",
                   "var", "std", "median")],
    *[case(f"numpy.nan{name}", NAN_ROW, 1, keepdims=True, smooth=False)
      for name in ("sum", "max", "mean", "var", "median")],
    case("numpy.nanargmax", NAN_ROW, 1, oracle=lambda *_: np.array([-1, 0])),
    case("numpy.nanmin", NAN_ROW, 1, initial=5, where=booleans(2, 2)),
    case("numpy.nanstd", WITH_NAN, correction=1),
    case("numpy.nanvar", WITH_NAN, ddof=1, where=booleans(3, 4)),
    *[case(f"numpy.nan{name}", integers(2, 3)) for name in ("sum", "max", "mean")],
    case("numpy.nansum", floats(0)),

    case("numpy.median", floats(2, 3, 4), (0, 2), keepdims=True),
    *[case("numpy.median", x, smooth=False)
      for x in (integers(6), WITH_NAN, SPECIAL[:-1], np.float32([3e38, 3e38, 3e38]))],
    case("numpy.median", floats(0), smooth=False, like_jax=False),
    *[case("numpy.quantile", floats(6, 2), Q, 0, method=method)
      for method in ("linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf")],
    case("numpy.quantile", floats(6, 2), Q, 0, method="inverted_cdf", weights=WEIGHTS),
    case("numpy.quantile", floats(7, dtype=np.float64), 0.3),
    case("numpy.quantile", np.float32([1, 2, np.inf]), 0.5, oracle=lambda *_: 2, smooth=False),
    case("numpy.percentile", floats(3, 7), 100 * Q, 1, keepdims=True),
    case("numpy.nanquantile", WITH_NAN, Q, 1),
    case("numpy.nanpercentile", WITH_NAN, 100),

    case("numpy.cov", floats(3, 6)),
    case("numpy.cov", integers(6), bias=True),
    case("numpy.cov", floats(6, 2), floats(6, 1), rowvar=False, ddof=2),
    case("numpy.cov", floats(2, 6, dtype=np.complex64), fweights=integers(6, low=1),
        aweights=WEIGHTS),
    case("numpy.corrcoef", floats(3, 6)),
    case("numpy.corrcoef", floats(6)),

    case("numpy.bincount", integers(9, low=0), minlength=12, traceable=False),
    case("numpy.bincount", integers(0), traceable=False),
    case("numpy.bincount", integers(6, low=0), WEIGHTS, length=5,
        oracle=lambda x, w, length: np.bincount(x, w, 10)[:length]),
    case("numpy.histogram", floats(5, 6), 4),
    case("numpy.histogram", floats(6), 3, (-1, 1), weights=WEIGHTS, density=True),
    case("numpy.histogram", SPECIAL, np.float32([-1, 0, 0.75, 1]), smooth=False),
    case("numpy.histogram", floats(0), 2, like_jax=False),
    case("numpy.histogram_bin_edges", np.int32([3, 3]), 4),
    case("numpy.histogram2d", floats(20), floats(20, seed=1), (2, 3), density=True),
    case("numpy.histogramdd", floats(20, 3), 2, [(-1, 2), None, (0, 2)]),
    case("numpy.histogramdd", floats(6, 2), 2, weights=WEIGHTS),
]
# fmt: on
