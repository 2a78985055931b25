"""Signal transforms, interpolation and `vectorize`: cases that `table` cannot express."""

import numpy as np
import pytest
import scipy.fft
import scipy.interpolate
from numpy.testing import assert_allclose
from table.case import floats

import pullback.numpy as jnp
from pullback import grad, image, jit, lax
from pullback.core.settings import override
from pullback.scipy import fft, signal
from pullback.scipy.interpolate import RegularGridInterpolator

GRID, VALUES = (np.float32([-1, 0, 1.5]), np.float32([-2, -1, 0.5, 1])), floats(3, 4, 2)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("fill_value", [np.nan, None])
@pytest.mark.parametrize("points", [floats(3, 4, 2), floats(2), (floats(3, 1), floats(2))])
def test_grid_interpolation_matches_scipy(method, fill_value, points):
    options = GRID, VALUES, method, False, fill_value
    expected, f = (
        scipy.interpolate.RegularGridInterpolator(*options)(points),
        RegularGridInterpolator(*options),
    )
    assert_allclose(f(points), expected.astype(np.float32), atol=1e-5, strict=True)


def test_interpolator_is_pytree_and_checks_bounds_under_jit():
    f, call = RegularGridInterpolator(GRID, VALUES, bounds_error=True), jit(lambda f, x: f(x))
    assert_allclose(call(f, jnp.array([[0, 0.5]])), VALUES[1:2, 2])
    with pytest.raises(ValueError, match=r"3\.0 is outside the grid along axis 1"):
        call(f, jnp.array([[0, 3.0]]))


def test_istft_inverts_batched_stft():
    x = floats(2, 24)
    times, reconstructed = signal.istft(signal.stft(x, nperseg=8)[2])
    assert_allclose(reconstructed, x, atol=1e-5)
    assert_allclose(times, np.arange(24))


def test_piecewise_gradient_ignores_untaken_branch():
    f = lambda x: jnp.piecewise(x, [x > 0], [jnp.sqrt, jnp.negative]).sum()
    assert_allclose(grad(f)(jnp.array([-4.0, 4.0])), [-1, 0.25])


@pytest.mark.parametrize(
    "f",
    [
        fft.dct, signal.detrend, jnp.cov, jnp.unwrap, jnp.trapezoid,
        lambda x: jnp.isin(x, x[0]), lambda x: jnp.histogram(x, density=True)[0],
        lambda x: signal.welch(x, nperseg=4)[1], lambda x: image.resize(x, (3, 4), "cubic"),
    ],
)  # fmt: skip
def test_library_functions_work_under_strict_promotion(f):
    x = jnp.asarray(floats(2, 8))
    with override(numpy_rank_promotion="raise", numpy_dtype_promotion="strict"):
        strict = f(x)
    assert_allclose(strict, f(x), rtol=0)


def test_vectorize_without_signature_returns_pytree():
    result = jnp.vectorize(lambda x: {"pair": jnp.stack([x, -x])})(jnp.arange(3))
    assert_allclose(result["pair"], [[0, 0], [1, -1], [2, -2]])


def test_vectorize_forwards_none_and_keywords():
    f = jnp.vectorize(lambda x, y, power: x**power if y is None else y)
    assert_allclose(f(jnp.arange(3), None, power=2), [0, 1, 4])


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: jnp.fft.rfft(x * 1j), "real input"),
        (lambda x: jnp.fft.fft(x, norm="unit"), "'ortho'"),
        (lambda x: jnp.fft.fftn(x, (2,), (0, 1)), "one length"),
        (lambda x: lax.fft(x, "fft", (4,)), r"ends with \(4,\).*\[2,3\]"),
        (lambda x: jnp.convolve(x, x[0]), r"1-dimensional.*f32\[2,3\]"),
        (lambda x: signal.convolve(x, x.T, "valid"), "fit within"),
        (lambda x: signal.stft(x, nperseg=2, noverlap=2), "noverlap < nperseg"),
        (lambda x: image.resize(x[None], (4, 6), "linear"), "channel axes"),
        (lambda x: image.resize(x, (4, 6), "smooth"), "'lanczos3'"),
        (lambda x: jnp.vectorize(jnp.dot, signature="(n),(n)->()")(x, x.T), "n=3"),
        (lambda x: jnp.vectorize(jnp.sin, signature="(n)->()")(x), "result 1"),
        (lambda x: jnp.vectorize(jnp.add)(x, x.T), r"f32\[2,3\].*f32\[3,2\]"),
    ],
)
def test_invalid_arguments_raise(call, pattern):
    with pytest.raises(ValueError, match=f"(?s){pattern}"):
        call(jnp.ones((2, 3)))


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("type", [2, 3])
@pytest.mark.parametrize("n", [1, 2, 3, 8, 17])
def test_dct_matches_scipy_for_odd_and_even_lengths(n, type, norm):
    x = np.random.default_rng(n).normal(size=(n, 2))
    for name in "dct", "idct":
        actual, expected = (getattr(m, name)(x, type, axis=0, norm=norm) for m in (fft, scipy.fft))
        assert_allclose(actual, expected, atol=1e-13)
