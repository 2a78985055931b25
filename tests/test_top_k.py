"""Compiled top-k and sort, compared with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback.numpy as jnp
from pullback import jit, lax


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "u4", "u8"])
@pytest.mark.parametrize(("shape", "k"), [((5, 100), 7), ((17,), 4), ((3, 2, 1001), 64)])
def test_top_k_is_stable_for_ties_zeros_and_nans(dtype, shape, k):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    if dtype.startswith("f"):
        x.flat[::9], x.flat[::7] = np.nan, -0.0

    def select_top_and_bottom(x):
        return *lax.top_k(x, k), *lax.approx_min_k(x, k)

    for actual, expected in zip(jit(select_top_and_bottom)(x), select_top_and_bottom(x)):
        assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_parallel_sort_matches_numpy(axis):
    x = np.random.default_rng(0).integers(-99, 99, (67, 3001)).astype(np.float32)
    assert_array_equal(jit(lambda x: jnp.sort(x, axis))(x), np.sort(x, axis))
    assert_array_equal(jit(lambda x: jnp.argsort(x, axis))(x), np.argsort(x, axis, stable=True))
