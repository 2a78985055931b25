"""Powers with a constant exponent keep the accuracy and special values of `pow`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pullback import jit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_half_integer_powers_match_numpy(dtype):
    info, exponents = np.finfo(dtype), [k / 2 for k in range(-9, 10)]
    magnitudes = np.exp(
        np.random.default_rng(0).uniform(*np.log([info.smallest_subnormal, info.max / 2]), 4000)
    )
    x = np.concatenate([magnitudes, [0, 1, np.inf, np.nan, info.max]]).astype(dtype)
    x = np.concatenate([x, -x])
    for exponent, actual in zip(exponents, jit(lambda x: [x**e for e in exponents])(x)):
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.longdouble), np.full(x.shape, exponent)).astype(dtype)
        actual, is_regular = np.asarray(actual), np.isfinite(expected) & (abs(expected) < info.max)
        assert_array_equal(actual[~np.isfinite(expected)], expected[~np.isfinite(expected)])
        assert_array_equal(np.signbit(actual[is_regular]), np.signbit(expected[is_regular]))
        error = abs(actual[is_regular] - expected[is_regular])
        assert (error <= 5 * np.spacing(abs(expected[is_regular]))).all(), exponent
