"""Compiled FFTs compared with NumPy, for lengths with small and large prime factors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from table.case import floats

import pullback
import pullback.numpy as jnp
from pullback import jit, lax


def assert_fft_matches_numpy(function_name, x, **options):
    actual = jit(lambda x: getattr(jnp.fft, function_name)(x, **options))(x)
    expected = getattr(np.fft, function_name)(
        x.astype(complex if x.dtype.kind == "c" else float), **options
    )
    # The error grows with log(length), and Bluestein's algorithm uses three transforms.
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 8 * np.finfo(x.dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("n", [*range(1, 18), 34, 100, 128, 143, 211, 384, 1000, 3 << 16])
def test_fft_matches_numpy_across_lengths(n):
    assert_fft_matches_numpy("fft", floats(2, n, dtype=np.complex64))


@pytest.mark.parametrize("n", [1, 2, 3, 4, 6, 15, 17, 38, 51, 400, 4097, 16384])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rfft_and_irfft_with_odd_and_even_lengths(n, dtype):
    assert_fft_matches_numpy("rfft", floats(3, n, dtype=dtype))
    assert_fft_matches_numpy("irfft", floats(3, n // 2 + 1, dtype=np.result_type(dtype, 1j)), n=n)


@pytest.mark.parametrize("function_name", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize(
    ("axes", "norm"), [((2, 0), "ortho"), ((0, 1, 2), "forward"), ((1,), None)]
)
def test_fftn_axes_and_norm(function_name, axes, norm):
    x = floats(6, 5, 24, dtype=np.float32 if function_name == "rfftn" else np.complex64)
    assert_fft_matches_numpy(function_name, x, axes=axes, norm=norm)


@pytest.mark.parametrize(
    ("function_name", "shape", "dtype"),
    [
        ("fft", (3, 139), np.complex64),
        ("ifft", (2, 4 * 17 * 19), np.complex128),
        ("fft2", (23, 2 * 29), np.complex64),
        ("rfft", (3, 17 * 31), np.float32),
        ("fft", (2, 2 * 17 * 149), np.complex64),
        ("irfft", (2, 8 * 151 + 1), np.complex128),
        ("rfft", (2, 1031), np.float32),
    ],
)
def test_passes_for_large_prime_factors(function_name, shape, dtype):
    assert_fft_matches_numpy(function_name, floats(*shape, dtype=dtype))


def test_tiled_batch_matches_numpy():
    assert_fft_matches_numpy("rfft", floats(301, 480))
    assert_fft_matches_numpy("ifft2", floats(5, 96, 120, dtype=np.complex64))


def test_rfft_dc_and_nyquist_bins_are_real():
    assert not jit(jnp.fft.rfft)(floats(5, 48))[:, [0, -1]].imag.any()


def test_fft_in_loop_needs_no_host_callback():
    def smooth(z):
        return lax.fori_loop(0, 3, lambda _, z: jnp.fft.ifft(jnp.fft.fft(z) / 2), z)

    z = floats(40, 96, dtype=np.complex64)
    assert_allclose(jit(smooth)(z), z / 8, atol=1e-6)
    assert "in Python" not in str(pullback.explain(smooth)(z))
