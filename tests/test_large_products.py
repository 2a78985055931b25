"""Contractions and sums that are large enough to merge axes, prefetch and split a reduction."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from test_streamed_products import (
    fixed_target,  # noqa: F401  It applies to every test.
    list_schedules,
    make_integers,
    make_options,
)

import pullback.numpy as jnp
from pullback import grad, jit, lax, make_jaxpr, vjp
from pullback.backends.cpu import pipeline


@pytest.mark.parametrize(
    ("subscripts", "lhs_shape", "rhs_shape", "axis_count"),
    [
        ("abck,kn->abcn", (3, 7, 11, 130), (130, 141), 3),
        ("abk,abn->kn", (9, 67, 101), (9, 67, 77), 3),
        ("bak,kn->abn", (5, 51, 130), (130, 141), 4),  # The result's layout differs.
        ("ghik,ghkj->ghij", (3, 5, 70, 66), (3, 5, 66, 61), 4),
        ("mhd,hdn->mn", (103, 6, 50), (6, 50, 141), 3),
    ],
)
def test_contiguous_axes_are_merged(subscripts, lhs_shape, rhs_shape, axis_count):
    def multiply(x, y):
        return jnp.maximum(jnp.einsum(subscripts, x + 1, y), -5)

    x, y = make_integers(lhs_shape), make_integers(rhs_shape)
    assert len(list_schedules(multiply, x, y)[0].blocks) == axis_count
    assert_array_equal(jit(multiply)(x, y), np.maximum(np.einsum(subscripts, x + 1, y), -5))


@pytest.mark.parametrize("addend_shape", [(5, 1, 141), (51, 141), (5, 51, 1)])
def test_epilogue_broadcasts_along_one_of_two_contiguous_axes(addend_shape):
    def apply_dense(x, weight, addend):
        return x @ weight + addend

    arrays = make_integers((5, 51, 130)), make_integers((130, 141)), make_integers(addend_shape)
    assert_array_equal(jit(apply_dense)(*arrays), apply_dense(*arrays))


@pytest.mark.parametrize("shape", [(20_011, 203, 50), (50, 20_011, 203), (9001, 40, 301)])
def test_memory_bound_product_prefetches(shape):
    def update(x, y, total):
        return total + x @ y[::-1]

    rows, depth, columns = shape
    arrays = list(map(make_integers, [(rows, depth), (depth, columns), (rows, columns)]))
    lowered = pipeline.lower_graph(make_jaxpr(update)(*arrays).graph, make_options())
    assert "prefetch" in repr(lowered.module)
    assert_array_equal(jit(update)(*arrays), update(*arrays))


def test_kernel_gradient_on_small_images():
    def compute_loss(kernel, x, ct):
        layout = "NHWC", "HWIO", "NHWC"
        return jnp.sum(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout) * ct)

    x, ct = make_integers((5, 7, 7, 101)), make_integers((5, 7, 7, 90))
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    expected = np.einsum("bhwiyx,bhwo->yxio", windows, ct, optimize=True)
    assert_array_equal(jit(grad(compute_loss))(np.zeros_like(expected), x, ct), expected)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "dilation", "padding"),
    [(7, 3, 1, 1, (1, 1)), (4, 5, 1, 1, (4, 0)), (8, 4, 2, 1, (1, 2)), (5, 3, 1, 2, (6, 2))],
)
def test_padding_of_small_images_is_skipped(size, taps, stride, dilation, padding):
    def convolve(x, kernel):
        strides, dilations, layout = (stride,) * 2, (dilation,) * 2, ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, strides, [padding] * 2, None, dilations, layout)

    def convolve_by_taps(x, kernel):
        padded = jnp.pad(x, [(0, 0), padding, padding, (0, 0)])
        length = padded.shape[1] - (taps - 1) * dilation
        windows = [slice(n * dilation, n * dilation + length, stride) for n in range(taps)]
        pairs = np.ndindex(taps, taps)
        return sum(padded[:, windows[i], windows[j]] @ kernel[i, j] for i, j in pairs)

    def compute_results(f, x, kernel):
        y, backward = vjp(f, x, kernel)
        return y, *backward(make_integers(y.shape))

    arrays = make_integers((12, size, size, 40)), make_integers((taps, taps, 40, 48))
    assert list_schedules(convolve, *arrays)[0].clipped_windows
    actual = jit(compute_results, static_argnums=0)(convolve, *arrays)
    for x, expected in zip(actual, compute_results(convolve_by_taps, *arrays), strict=True):
        assert_array_equal(x, expected)


def test_long_reduction_stores_few_partial_sums():
    x, y = (np.broadcast_to(np.float32(0), shape) for shape in [(8, 64, 50_000), (50_000, 768)])
    lowered = pipeline.lower_graph(make_jaxpr(jnp.matmul)(x, y).graph, make_options())
    assert lowered.arena_bytes <= 16 * (8 * 64 * 768 * 4) + 4096


@pytest.mark.parametrize("shape", [(5, 33, 29, 301), (20_011, 64), (3001, 1000)])
def test_column_sums_prefetch_the_next_block(shape):
    def sum_columns(x, y):
        axes = tuple(range(x.ndim - 1))
        return (x * y).sum(axes), x.max(axes)

    x, y = make_integers(shape), make_integers(shape[::-1]).T.copy()
    lowered = pipeline.lower_graph(make_jaxpr(sum_columns)(x, y).graph, make_options())
    assert "prefetch" in repr(lowered.module)
    assert_array_equal(jit(sum_columns)(x, y), sum_columns(x, y))
