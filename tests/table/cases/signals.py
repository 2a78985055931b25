"""Fourier and cosine transforms, convolution, spectra and resampling."""

import numpy as np
import scipy.ndimage

from table.case import case, floats, integers

MODES = "full", "same", "valid"
WAVES = floats(3, 4, 5, dtype=np.complex64)
SCIPY_MODES = {"constant": "grid-constant", "wrap": "grid-wrap"}
IMAGE = floats(5, 4, 2)


def map_coordinates(x, coordinates, order, mode="constant", cval=0):
    mode = SCIPY_MODES.get(mode, mode)
    return scipy.ndimage.map_coordinates(x, coordinates, order=order, mode=mode, cval=cval)


def drop_times(istft, *args, **kwargs):
    return istft(*args, **kwargs)[1]


# fmt: off
CASES = [
    *[case(f"numpy.fft.{name}", WAVES)
      for name in ("fft", "ifft2", "fftn", "irfft", "irfftn", "hfft")],
    *[case(f"numpy.fft.{name}", WAVES.real) for name in ("rfft", "rfft2", "ihfft")],
    case("numpy.fft.fft", integers(5), 8, norm="ortho"),
    case("numpy.fft.ifft", WAVES, 3, 1, "forward"),
    case("numpy.fft.fft2", WAVES, (2, 6), (2, 0)),
    case("numpy.fft.ifftn", WAVES.astype(np.complex128), (3, 3), (1, 2)),
    case("numpy.fft.rfft", floats(6, 2), axis=0, norm="ortho"),
    case("numpy.fft.rfftn", WAVES.real, (4, 4), (2, 0), "forward"),
    case("numpy.fft.irfft", WAVES, 7, 0, "ortho"),
    case("numpy.fft.irfft2", WAVES, (3, 5), norm="forward"),
    case("numpy.fft.fft", floats(0, 4)),
    case("numpy.fft.rfft", floats(520, 1024), traceable=False),  # Large enough for threads.
    *[case(f"numpy.fft.{name}", n, 0.3) for name in ("fftfreq", "rfftfreq") for n in (4, 5)],
    case("numpy.fft.fftshift", floats(3, 4)),
    case("numpy.fft.ifftshift", floats(3, 4), 0),
    case("lax.fft", WAVES, "ifft", (4, 5), oracle=lambda x, *_: np.fft.ifft2(x)),
    case("lax.fft", WAVES, "IRFFT", (9,), oracle=lambda x, *_: np.fft.irfft(x, 9)),
    *[case(f"scipy.fft.{name}", floats(2, 5), norm=norm)
      for name in ("dct", "idct") for norm in (None, "ortho")],
    case("scipy.fft.dct", WAVES, 3, 6, 1, "forward", like_jax=False),
    case("scipy.fft.dctn", floats(3, 4), s=(4, 3)),
    case("scipy.fft.idctn", floats(3, 4, 2), axes=(0, 1), norm="ortho"),

    *[case(f"numpy.{name}", floats(n), floats(m), mode)
      for name in ("convolve", "correlate")
      for n, m, mode in [(6, 3, "full"), (7, 4, "same"), (4, 7, "same"), (2, 5, "valid")]],
    case("numpy.correlate", WAVES[0, 0], WAVES[1, :, 0], "full"),
    *[case(f"numpy.{name}", n)
      for name in ("bartlett", "blackman", "hamming", "hanning") for n in (1, 6)],
    *[case("numpy.kaiser", n, beta) for n, beta in [(0, 2.0), (7, 5.0), (7, 200.0)]],
    case("numpy.i0", 3 * floats(6)),
    *[case("scipy.signal.fftconvolve", floats(5, 4), floats(2, 3), mode) for mode in MODES],
    case("scipy.signal.fftconvolve", WAVES, WAVES[:, :2], "same", axes=[1]),
    case("scipy.signal.convolve", floats(2, 3), floats(5, 4), "same"),
    case("scipy.signal.convolve", floats(6), floats(3), "valid", "fft"),
    case("scipy.signal.correlate", floats(5, 4), floats(2, 3), "same"),
    *[case(f"scipy.signal.{name}2d", floats(5, 4), floats(2, 4), "same")
      for name in ("convolve", "correlate")],
    *[case("scipy.signal.convolve2d", floats(5, 4), floats(2, 3), mode, boundary, 2, like_jax=False)
      for mode, boundary in [("full", "fill"), ("same", "wrap"), ("same", "symm")]],
    case("scipy.signal.detrend", floats(9, 2), 0, bp=(3, 4)),
    case("scipy.signal.stft", floats(2, 21), 2.0, nperseg=8),
    case("scipy.signal.stft", floats(21, 2), window="hamming", nperseg=5, noverlap=1, nfft=8,
        detrend="linear", boundary="odd", axis=0),
    case("scipy.signal.stft", WAVES.ravel(),
        nperseg=7, boundary=None, padded=False, return_onesided=False),
    case("scipy.signal.istft", WAVES[0], 2.0),
    case("scipy.signal.istft", WAVES, nperseg=5, noverlap=3, time_axis=2, freq_axis=0,
        through=drop_times,
        like_jax=False),
    case("scipy.signal.welch", floats(30, 2), 3.0, nperseg=8, axis=0),
    case("scipy.signal.welch", floats(30), nperseg=7, scaling="spectrum", average="median"),
    case("scipy.signal.csd", floats(2, 30), floats(2, 24), window=("tukey", 0.5), nperseg=8),

    *[case("scipy.ndimage.map_coordinates", floats(3, 4), 4 * floats(2, 9),
          order, mode, 1.5, oracle=map_coordinates)
      for order, mode in [(0, "constant"), (1, "constant"), (1, "nearest"), (1, "wrap"),
                          (1, "mirror"), (1, "reflect")]],
    case("scipy.ndimage.map_coordinates", integers(4), floats(1, 5, low=0), 1,
        oracle=map_coordinates, smooth=False),
    case("scipy.cluster.vq.vq", floats(6, 2), floats(3, 2)),
    *[case("image.resize", IMAGE, (3, 7, 2), method, antialias)
      for method, antialias in [("nearest", True), ("linear", True), ("linear", False),
                                ("cubic", True),
                                ("lanczos3", True), ("lanczos5", False), ("area", True),
                                ("cubic-pytorch", True), ("cubic-pytorch", False)]],
    case("image.resize", IMAGE, (0, 4, 2), "linear"),
    *[case("image.scale_and_translate", IMAGE, (6, 5, 2), (0, 1), np.float32([1.7, 0.6]),
          np.float32([-1.3, 1.15]), method)
      for method in ("linear", "cubic-pytorch")],
]
# fmt: on
