"""Sorting and searching use the same ordering in eager and compiled execution."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

import pullback.numpy as jnp
from pullback import grad, jit, lax, ops, vmap
from pullback.core import settings as dialect
from pullback.errors import ConcretizationTypeError

DTYPES = st.sampled_from([np.bool_, np.int8, np.uint16, np.int32, np.int64, np.float32, np.float64])
VECTORS = DTYPES.flatmap(lambda dtype: arrays(dtype, st.integers(0, 24)))


@settings(max_examples=15)
@given(VECTORS)
def test_sort_is_stable_and_preserves_signed_zeros(x):
    order = np.argsort(x, stable=True)
    sort_with_indices = lambda x: (jnp.argsort(x), jnp.sort(x))
    for indices, values in sort_with_indices(x), jit(sort_with_indices)(x):
        assert_array_equal(indices, order)
        assert_array_equal(values, x[order], strict=True)
        assert_array_equal(np.signbit(values[values == 0]), np.signbit(x[x == 0]))


@settings(max_examples=15)
@given(VECTORS, st.sampled_from(["left", "right"]))
def test_compiled_searchsorted_matches_numpy(x, side):
    actual = jit(lambda table, x: jnp.searchsorted(table, x, side))(np.sort(x), x)
    assert_array_equal(actual, np.searchsorted(np.sort(x), x, side))


@pytest.mark.parametrize("shape", [(700,), (3, 512), (2, 513)])
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint64, np.float32, np.int16])
def test_long_row_sort_compares_all_key_bits(shape, dtype):
    rng, unsigned = np.random.default_rng(0), f"u{np.dtype(dtype).itemsize}"
    high_bits = rng.integers(0, np.iinfo(unsigned).max, 9, unsigned) & ~np.array(7, unsigned)
    x, y = (rng.choice(high_bits, (2, *shape)) | rng.integers(0, 8, shape, unsigned)).view(dtype)
    assert_array_equal(jnp.argsort(x), np.argsort(x, stable=True))
    assert_array_equal(jnp.lexsort([x, y]), np.lexsort([x, y]))
    descending_indices = shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
    assert_array_equal(lax.top_k(x, 200)[1], descending_indices[..., :200])


def test_bfloat16_sorts_nan_last():
    x = np.array([2, np.nan, -1, 0.5], ml_dtypes.bfloat16)
    assert_array_equal(jnp.sort(x).astype("float32"), [-1, 0.5, 2, np.nan])
    assert_array_equal(lax.top_k(x, 2)[1], [1, 0])


@pytest.mark.parametrize("count", [3, 1025])
def test_searchsorted_supports_batched_tables(count):
    tables = np.arange(count, dtype=np.float32)[:, None] + np.float32([0, 1, 2])
    actual = vmap(jnp.searchsorted, (0, None))(tables, 1.5)
    assert_array_equal(actual, (tables < 1.5).sum(1))


def test_sort_key_val_supports_unbatched_keys_with_batched_values():
    keys, values = np.int32([2, 0, 1]), np.arange(6).reshape(2, 3)
    assert_array_equal(vmap(lax.sort_key_val, (None, 0))(keys, values)[1], values[:, [1, 2, 0]])


@pytest.mark.parametrize(
    ("f", "fix"),
    [
        (jnp.nonzero, "size="), (jnp.where, "size="), (jnp.unique, "size="),
        (lambda x: jnp.union1d(x, x), "size="), (jnp.bincount, "length="),
        (jnp.roots, "strip_zeros=False"), (jnp.trim_zeros, "outside jit"),
        (lambda x: jnp.delete(x, x), "assume_unique_indices"),
        (lambda x: ops.segment_sum(x, x), "num_segments"),
    ],
)  # fmt: skip
def test_data_dependent_size_error_suggests_fix(f, fix):
    with pytest.raises(ConcretizationTypeError, match=rf"(?s)test_sorting.py:\d+.*{fix}"):
        jit(f)(jnp.arange(3))


def test_grad_without_jit_allows_data_dependent_sizes():
    x = jnp.array([3.0, -1, 3, 2])
    assert_array_equal(grad(lambda x: jnp.extract(x > 0, x).sum())(x), [1, 0, 1, 1])
    assert_array_equal(grad(lambda x: jnp.unique(x).sum())(x), [1, 1, 0, 1])


def test_negative_segment_ids_create_no_segments():
    assert ops.segment_sum(jnp.ones(2), jnp.array([-1, -3]), mode="drop").shape == (0,)


def test_segment_prod_gradient_with_zeros_and_repeated_ids():
    f = lambda x: ops.segment_prod(x, jnp.array([1, 0, 1, 1]), 2).sum()
    assert_array_equal(grad(f)(jnp.array([3.0, 9, 0, 5])), [0, 1, 15, 0])


@pytest.mark.parametrize(
    ("f", "error_type", "jax_result"),
    [
        (lambda i: ops.segment_sum(jnp.ones(2), i, 2), IndexError, [0, 0]),
        (lambda i: jnp.bincount(i, length=2), ValueError, [1, 0]),
        (lambda i: jnp.unravel_index(i, (2, 3))[1], IndexError, [0, 2]),
        (lambda i: jnp.insert(jnp.arange(2), i, 9), IndexError, [9, 0, 1, 9]),
        (lambda i: jnp.quantile(jnp.arange(3), i), ValueError, [0, 2]),
    ],
)
def test_out_of_range_raises_except_in_jax_dialect(f, error_type, jax_result):
    invalid_indices = jnp.array([-7, 7])
    for function in f, jit(f):
        with pytest.raises(error_type, match=r"(?<!\d)7"):
            function(invalid_indices)
    with dialect.override(**dialect.JAX_DIALECT):
        assert_array_equal(f(invalid_indices), jax_result)


@pytest.mark.parametrize(
    ("call", "error_type", "pattern"),
    [
        (lambda x: lax.top_k(x, 4), ValueError, r"k=4 of the 3 elements"),
        (lambda x: lax.sort((x, x.T)), TypeError, r"f32\[2,3\].*f32\[3,2\]"),
        (lambda x: lax.sort(x, num_keys=2), ValueError, "num_keys"),
        (lambda x: jnp.sort(x, kind="stable"), TypeError, "every sort is stable"),
        (lambda x: jnp.partition(x, 3), ValueError, "kth=3"),
        (lambda x: jnp.searchsorted(x, 1), ValueError, r"1-dimensional.*f32\[2,3\]"),
        (lambda x: jnp.searchsorted(x[0], 1, "up"), ValueError, "'left', 'right'"),
        (lambda x: jnp.compress(jnp.ones(3), x, 0), ValueError, "past the end"),
        (lambda x: ops.segment_sum(x, jnp.arange(3)), ValueError, r"f32\[2,3\].*i32\[3\]"),
        (lambda x: jnp.quantile(x, 0.5, weights=x), NotImplementedError, "inverted_cdf"),
    ],
)
def test_invalid_arguments_raise(call, error_type, pattern):
    with pytest.raises(error_type, match=f"(?s){pattern}"):
        call(jnp.ones((2, 3)))
