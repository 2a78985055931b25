"""An unsigned index above the signed range is too large, not negative."""

import numpy as np
import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.core import settings


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_large_unsigned_index_is_out_of_range_above(dtype):
    def read_and_update(x, indices):
        return [
            x.at[indices].get(mode="promise_in_bounds"),
            x.at[indices, indices].get(mode="promise_in_bounds"),
            x.at[indices, 1:].get(mode="clip"),
            x.at[indices, 0].get(mode="fill", fill_value=-1),
            lax.dynamic_slice_in_dim(x, indices[0], 2),
            x.at[indices, indices].add(1, mode="drop"),
            x.at[indices[0]].set(0, mode="clip"),
        ]

    x, limit = np.arange(9).reshape(3, 3), np.iinfo(dtype).max
    expected = [x[[2, 2]], [8, 8], x[[2, 2], 1:], [-1, -1], x[1:], x, x * [[1], [1], [0]]]
    with pb.enable_x64(), settings.override(check_bounds=False):
        indices = jnp.asarray(np.array([limit // 2 + 1, limit], dtype))
        for function in read_and_update, pb.jit(read_and_update):
            actual = function(jnp.asarray(x), indices)
            assert [y.tolist() for y in actual] == [np.asarray(y).tolist() for y in expected]
