"""Properties of `lax` that the table-driven tests cannot express, and its error messages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from table.case import SPECIAL

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, lax
from pullback.core import settings

V, M = np.arange(5, dtype=np.float32), np.ones((2, 3), np.float32)
GATHER = lax.GatherDimensionNumbers((), (0,), (0,))
SCATTER = lax.ScatterDimensionNumbers((), (0,), (0,))
EAGER_AND_JIT = pytest.mark.parametrize("mode", [lambda f: f, jit], ids=["eager", "jit"])


@given(*[st.integers(1, max_value) for max_value in (40, 13, 5, 3)])
def test_reduce_window_combines_each_element_once_in_order(size, taps, stride, dilation):
    """A (number, 3 ** length) pair encodes a digit string, whose concatenation is
    noncommutative.
    """
    digits = np.arange(size, dtype=np.int32) % 3
    join = lambda a, b: (a[0] * b[1] + b[0], a[1] * b[1])
    actual, _ = lax.reduce_window(
        (digits, np.full(size, 3, np.int32)),
        (0, 1),
        join,
        (taps,),
        (stride,),
        "VALID",
        None,
        (dilation,),
    )
    starts = range(0, size - (taps - 1) * dilation, stride)
    assert_array_equal(
        actual, [int("".join(map(str, digits[i::dilation][:taps])), 3) for i in starts]
    )


@EAGER_AND_JIT
@pytest.mark.parametrize(("window", "strides"), [((2, 2), (2, 2)), ((3, 5), (1, 2))])
def test_max_pool_gradient_goes_to_first_tied_element(mode, window, strides):
    x = np.random.default_rng(0).integers(0, 2, (6, 10)).astype(np.float32)
    expected = np.zeros_like(x)
    views = sliding_window_view(x, window)[:: strides[0], :: strides[1]]
    for index in np.ndindex(views.shape[:2]):
        offset = np.unravel_index(views[index].argmax(), window)
        expected[*np.multiply(index, strides) + offset] += 1
    pool = lambda x, low: lax.reduce_sum(
        lax.reduce_window(x, low, lax.max, window, strides), (0, 1)
    )
    assert_array_equal(grad(mode(pool))(x, -np.inf), expected)  # Under jit, `low` is a tracer.


def test_large_reduce_window_has_small_graph():
    pool = lambda x: lax.reduce_window(x, 0.0, lax.add, (255, 255))
    assert str(pullback.make_jaxpr(pool)(np.ones((300, 300), np.float32))).count(" = ") < 100


@given(st.integers(0, 6), st.integers(-9, 4), st.integers(-9, 4), st.integers(0, 3))
def test_pad_with_negative_and_interior_padding(size, low, high, interior):
    length = low + high + max(size + (size - 1) * interior, 0)
    source_indices = {low + i * (interior + 1): i for i in range(size)}
    high -= min(length, 0)
    actual = lax.pad(np.arange(size, dtype=np.int32), -1, [(low, high, interior)])
    assert_array_equal(actual, [source_indices.get(i, -1) for i in range(length)])


@EAGER_AND_JIT
@pytest.mark.parametrize("start", [5, -6])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: lax.dynamic_slice(x, (i,), (2,)),
        lambda x, i: lax.dynamic_index_in_dim(x, i),
        lambda x, i: lax.dynamic_update_slice(x, V[:2], (i,)),
        lambda x, i: lax.gather(x, lax.reshape(i, (1,)), GATHER, (1,)),
        lambda x, i: lax.scatter_add(x, lax.reshape(i, (1,)), 1.0, SCATTER),
    ],
)
def test_out_of_bounds_window_raises(mode, f, start):
    with pytest.raises(IndexError, match=rf"(?s)ndex {start} is out .* size 5.*test_lax.py:\d+"):
        mode(f)(V, start)


@EAGER_AND_JIT
def test_jax_dialect_clamps_window_start_in_value_and_gradient(mode):
    read = lambda x, i: lax.reduce_sum(lax.dynamic_slice(x, (i,), (2,)), (0,))
    write = lambda new, i: lax.dot(lax.dynamic_update_slice(V, new, (i,)), V)
    nested_slice = lambda x, i, j: lax.dynamic_slice(lax.dynamic_slice(x, (i,), (2,)), (j,), (1,))
    with settings.override(**settings.JAX_DIALECT):
        assert_array_equal(mode(grad(read))(V, 9), [0, 0, 0, 1, 1])
        assert_array_equal(mode(grad(read))(V, -9), [1, 1, 0, 0, 0])
        assert_array_equal(mode(grad(write))(V[:2], 9), [3, 4])
        assert_array_equal(mode(nested_slice)(V, 1, 3), [2])
        assert_array_equal(mode(lambda i: lax.gather(V, i, GATHER, (1,)))(np.int32([9])), 4)


@EAGER_AND_JIT
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nextafter_matches_numpy_exactly(mode, dtype):
    limits = np.finfo(dtype)
    x = np.array([0, -0.0, 1, -2.5, limits.max, limits.smallest_subnormal, -np.inf, np.nan], dtype)
    x, y = np.meshgrid(x, x)
    with np.errstate(all="ignore"):
        assert_array_equal(mode(lax.nextafter)(x, y), np.nextafter(x, y))


@EAGER_AND_JIT
def test_reduce_precision_matches_float16_except_subnormals(mode):
    x = np.append(SPECIAL, np.float32([65519, 65520, 1 + 2**-11, 1 + 3 * 2**-11, 0.1, 6e-5]))
    with np.errstate(over="ignore"):
        expected = np.where(abs(x) < 2**-14, 0, x).astype(np.float16)
    assert_array_equal(mode(lambda x: lax.reduce_precision(x, 5, 10))(x), expected)
    assert grad(lambda x: lax.reduce_precision(x, 5, 10) * 0.1)(1.0) == float(np.float16(0.1))


def test_python_scalar_adopts_array_dtype():
    assert lax.mul(np.float64(1), 0.1) == np.float64(0.1)
    assert lax.dtype(lax.add(V.astype(np.float16), 1)) == lax.dtype("float16") == np.float16


def test_python_scalar_conversion_avoids_32_bit_intermediate():
    assert int(lax.full((), 2**32 - 1, np.uint32)) == 2**32 - 1
    assert float(lax.convert_element_type(0.1, np.float64)) == 0.1


def test_stop_gradient_supports_pytrees():
    assert grad(lambda x: x * lax.stop_gradient({"x": x, "name": "kept"})["x"])(3.0) == 3


def test_compiler_hints_preserve_values():
    scale = lax.composite(lambda x, *, by: x * by, "scale")

    def f(x):
        lax.after_all(lax.create_token())
        return scale(lax.with_sharding_constraint([x], None)[0], by=3)

    assert jit(pullback.value_and_grad(f))(2.0) == (6, 3)


def test_dce_sink_retains_unused_value():
    def f(x):
        lax.dce_sink([lax.sin(x)])
        return 2 * x

    assert "sin" in str(pullback.make_jaxpr(f)(1.0))
    assert_array_equal(jit(pullback.vmap(grad(f)))(V), np.full(5, 2))


def test_broadcast_shapes():
    assert lax.broadcast_shapes((2, 1, 0), (3, 1), ()) == (2, 3, 0)


@pytest.mark.parametrize(
    ("error_type", "pattern", "call"),
    [
        (TypeError, r"f32\[5\].*i32\[5\].*astype", lambda: lax.add(V, V.astype(np.int32))),
        (TypeError, "same dtype", lambda: lax.add(V.astype(np.int32), 0.5)),
        (TypeError, "broadcasting", lambda: lax.add(V, V[:2])),
        (TypeError, "list.*jnp.array", lambda: lax.exp([1.0])),
        (TypeError, "floating base", lambda: lax.integer_pow(2, -1)),
        (TypeError, "jnp.where", lambda: lax.select(V > 1, V, 0.0)),
        (TypeError, "integer `which`", lambda: lax.select_n(True, V, V, V)),
        (ValueError, r"\[2\] and \[3\]", lambda: lax.broadcast_shapes((2,), (3,))),
        (TypeError, r"5 elements to \[2,3\]", lambda: lax.reshape(V, (2, 3))),
        (TypeError, "each of 2 axes", lambda: lax.transpose(M, (0, 0))),
        (ValueError, "size 1", lambda: lax.squeeze(M, (0,))),
        (TypeError, "its own size", lambda: lax.broadcast_in_dim(V, (5, 2), (1,))),
        (TypeError, r"axis 0.*\[2,3\].*\[3,2\]", lambda: lax.concatenate([M, M.T], 0)),
        (ValueError, r"size 5.*\(2, 2\)", lambda: lax.split(V, (2, 2))),
        (ValueError, "interior", lambda: lax.pad(V, 0.0, [(1, 1)])),
        (ValueError, "crops more", lambda: lax.pad(V, 0.0, [(-3, -3, 0)])),
        (TypeError, "limit <= size", lambda: lax.slice(V, (0,), (6,))),
        (IndexError, "size 5", lambda: lax.index_in_dim(V, 5)),
        (TypeError, r"shape \[6\]", lambda: lax.dynamic_slice(V, (0,), (6,))),
        (TypeError, "integer start", lambda: lax.dynamic_slice(V, (1.0,), (2,))),
        (TypeError, "each of 2 axes", lambda: lax.dynamic_slice(M, (1,), (1, 1))),
        (TypeError, "last axis of 1", lambda: lax.gather(V, np.int32([0, 1]), GATHER, (1,))),
        (TypeError, "1 on dropped", lambda: lax.gather(V, np.int32([0]), GATHER, (2,))),
        (ValueError, "'clip'", lambda: lax.gather(V, np.int32([0]), GATHER, (1,), mode="wrap")),
        (TypeError, r"axes \[2\]", lambda: lax.scatter(V, np.int32([[0], [1]]), V, SCATTER)),
        (ValueError, "distinct axes", lambda: lax.reduce_sum(M, (2,))),
        (ValueError, "one element", lambda: lax.argmax(V[:0], 0, int)),
        (TypeError, "cannot hold", lambda: lax.argmax(np.ones(200), 0, np.int8)),
        (TypeError, r"return \[f32\[\]\]", lambda: lax.reduce(V, 0.0, lax.lt, (0,))),
        (TypeError, "each of 2 axes", lambda: lax.reduce_window(M, 0.0, lax.add, (2,))),
        (ValueError, "size 4", lambda: lax.bitcast_convert_type(np.int8([1, 2]), np.int32)),
    ],
)
def test_errors(error_type, pattern, call):
    with pytest.raises(error_type, match=f"(?s){pattern}") as exc_info:
        call()
    assert "test_lax.py:" in str(exc_info.value)


@given(st.lists(st.integers(0, 12), min_size=3, max_size=7), st.integers(1, 40))
def test_ragged_dot_matches_masked_einsum(sizes, rows):
    """The sum of `sizes` may be less or greater than `rows`."""
    rng, ends = np.random.default_rng(rows), np.cumsum(sizes)
    x, w = (rng.integers(-3, 4, s).astype("f4") for s in [(rows, 3), (len(sizes), 3, 2)])
    group_mask = np.float32(
        np.searchsorted(ends, np.arange(rows), "right")[:, None] == range(len(w))
    )
    dense = lambda x, w: jnp.einsum("mg,mk,gkn->mn", group_mask, x, w)
    ragged = lambda x, w: lax.ragged_dot(x, w, np.int32(sizes))
    with_gradients = lambda f: (
        lambda x, w: (f(x, w), *grad(lambda *a: (f(*a) ** 2).sum(), (0, 1))(x, w))
    )
    for f in with_gradients(ragged), jit(with_gradients(ragged)):
        for actual, expected in zip(f(x, w), with_gradients(dense)(x, w), strict=True):
            assert_array_equal(actual, expected, strict=True)
