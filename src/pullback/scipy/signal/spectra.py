"""The spectra of a signal's overlapping segments, and their averages."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error, wrap_argument_errors
from pullback.core.types import as_axes, as_axis, as_integer, as_integers
from pullback.core.user_warnings import warn
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.shapes import resize_axis
from pullback.numpy.validation import allow_implicit_promotion, require_choice
from pullback.primitives.promotion import promote

_BOUNDARY_PAD_OPTIONS: dict[str | None, dict[str, Any]] = {
    None: {},
    "zeros": {"mode": "constant"},
    "constant": {"mode": "edge"},
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
}


def _remove_linear_trend(x: Array) -> Array:
    """Subtract the least-squares line from `x`. Centering `t` decouples its intercept and slope."""
    n = x.shape[-1]
    t = jnp.arange(n, dtype=x.dtype) - (n - 1) / 2
    slope = (x * t).sum(-1, keepdims=True) / (n * (n * n - 1) / 12 or 1)
    residual: Array = x - x.mean(-1, keepdims=True) - slope * t
    return residual


@allow_implicit_promotion
def detrend(
    data: ArrayLike, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: None = None
) -> Array:
    """`data` minus its mean, or minus a linear fit between consecutive breakpoints `bp`."""
    require_choice("detrend", "type", type, ("linear", "constant"))
    x = as_inexact_array("detrend", jnp.asarray(data))
    if type == "constant":
        return x - jnp.mean(x, axis, keepdims=True)
    x = jnp.moveaxis(x, axis, -1)
    breakpoints = sorted({0, *as_integers(bp), x.shape[-1]})
    if breakpoints[0] < 0 or breakpoints[-1] > x.shape[-1]:
        raise make_error(ValueError, f"Breakpoints must be from 0 to {x.shape[-1]}, but got {bp}.")
    sections = [
        _remove_linear_trend(x[..., start:stop]) for start, stop in itertools.pairwise(breakpoints)
    ]
    return jnp.moveaxis(jnp.concatenate(sections or [x], -1), -1, axis)


_detrend = detrend  # The functions below have an argument of that name.


@dataclass(frozen=True)
class _Segmentation:
    """A segment starts every `step` samples, is multiplied by `window`, and is padded to `nfft`."""

    window: Array
    step: int
    nfft: int

    def get_sample_indices(self, segment_count: int) -> Array:
        return (
            self.step * jnp.arange(segment_count)[:, None] + jnp.arange(len(self.window))[None, :]
        )

    def compute_spectra(self, x: Array, detrend: Any, onesided: bool) -> Array:
        """Return each segment's spectrum. The last axis of `x` becomes [segment, frequency]."""
        segment_count = (x.shape[-1] - len(self.window)) // self.step + 1
        segments = gather_along_axis(x, x.ndim - 1, self.get_sample_indices(segment_count))
        if detrend:
            segments = detrend(segments) if callable(detrend) else _detrend(segments, type=detrend)
        return (jnp.fft.rfft if onesided else jnp.fft.fft)(segments * self.window, self.nfft)

    def get_frequencies(self, fs: Any, onesided: bool) -> Array:
        function = jnp.fft.rfftfreq if onesided else jnp.fft.fftfreq
        return function(self.nfft, 1 / fs, dtype=self.window.dtype)


def _make_segmentation(
    x: Array,
    window: Any,
    nperseg: int | None,
    noverlap: int | None,
    nfft: int | None,
    max_length: int,
) -> _Segmentation:
    """Validate the segment options. A segment has at most `max_length` samples."""
    nperseg, noverlap, nfft = (n if n is None else as_integer(n) for n in (nperseg, noverlap, nfft))
    if isinstance(window, (str, tuple)):
        from scipy.signal import get_window

        nperseg = 256 if nperseg is None else nperseg
        if nperseg > max_length:
            warn(f"nperseg={nperseg} is reduced to the signal's length, {max_length}.", UserWarning)
        with wrap_argument_errors("The window"):
            window = get_window(window, nperseg := min(nperseg, max_length))
    taper = jnp.asarray(window, dtypes.to_real(x.dtype))
    if taper.ndim != 1 or not 0 < taper.size <= max_length or nperseg not in (None, taper.size):
        message = (
            f"The window must be a vector of nperseg={nperseg} samples, from 1 to {max_length}."
        )
        raise make_error(ValueError, message, describe_operand(taper, "the window"))
    size = taper.size
    noverlap, nfft = size // 2 if noverlap is None else noverlap, size if nfft is None else nfft
    if not noverlap < size <= nfft:
        message = f"Segments need noverlap < nperseg <= nfft, but got {noverlap}, {size}, {nfft}."
        raise make_error(ValueError, message)
    return _Segmentation(taper, size - noverlap, nfft)


@allow_implicit_promotion
def stft(
    x: ArrayLike, fs: ArrayLike = 1.0, window: Any = "hann", nperseg: int | None = 256,
    noverlap: int | None = None, nfft: int | None = None, detrend: Any = False,
    return_onesided: bool = True, boundary: str | None = "zeros", padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Frequencies, times, and each segment's spectrum: along `axis`, with time as a last axis."""
    require_choice("stft", "boundary", boundary, _BOUNDARY_PAD_OPTIONS)
    x = as_inexact_array("stft", x)
    axis, x = as_axis(axis, x.ndim), jnp.moveaxis(x, axis, -1)
    segmentation = _make_segmentation(x, window, nperseg, noverlap, nfft, x.shape[-1])
    size, onesided = len(segmentation.window), return_onesided and x.dtype.kind != "c"
    if boundary:
        x = jnp.pad(
            x, [(0, 0)] * (x.ndim - 1) + [(size // 2, size // 2)], **_BOUNDARY_PAD_OPTIONS[boundary]
        )
    if padded:
        x = resize_axis(x, x.ndim - 1, x.shape[-1] + (size - x.shape[-1]) % segmentation.step)
    spectra = segmentation.compute_spectra(x, detrend, onesided) / segmentation.window.sum()
    starts = jnp.arange(spectra.shape[-2], dtype=segmentation.window.dtype) * segmentation.step
    times = (starts + (0 if boundary else size / 2)) / fs
    return segmentation.get_frequencies(fs, onesided), times, jnp.moveaxis(spectra, -1, axis)


@allow_implicit_promotion
def istft(
    Zxx: ArrayLike, fs: ArrayLike = 1.0, window: Any = "hann", nperseg: int | None = None,
    noverlap: int | None = None, nfft: int | None = None, input_onesided: bool = True,
    boundary: bool = True, time_axis: int = -1, freq_axis: int = -2,
) -> tuple[Array, Array]:  # fmt: skip
    """Times, and the signal whose `stft` is nearest to `Zxx`: its segments overlapped and added."""
    z = as_inexact_array("istft", Zxx)
    time_axis, freq_axis = as_axes((time_axis, freq_axis), z.ndim)
    z = jnp.moveaxis(z, (time_axis, freq_axis), (-2, -1))
    default_size = 2 * (z.shape[-1] - 1) if input_onesided else z.shape[-1]
    size = default_size if nperseg is None else nperseg
    if nfft is None:
        nfft = size if input_onesided and size == default_size + 1 else default_size
    segmentation = _make_segmentation(z, window, size, noverlap, nfft, size)
    segments = (jnp.fft.irfft if input_onesided else jnp.fft.ifft)(z, nfft)[..., :size]
    length, sample_indices = (
        size + (z.shape[-2] - 1) * segmentation.step,
        segmentation.get_sample_indices(z.shape[-2]),
    )

    def overlap_add(segments: Array) -> Array:
        total = jnp.zeros((*segments.shape[:-2], length), segments.dtype)
        return jnp.asarray(total.at[..., sample_indices].add(segments, mode="drop"))

    weight = overlap_add(segmentation.window[None] ** 2)
    x = (
        overlap_add(segments * segmentation.window)
        * segmentation.window.sum()
        / jnp.where(weight > 1e-10, weight, 1)
    )
    x = x[..., size // 2 : length - size // 2] if boundary else x
    times = jnp.arange(x.shape[-1], dtype=segmentation.window.dtype) / fs
    return times, jnp.moveaxis(x, -1, time_axis - (freq_axis < time_axis))


def _compute_unbiased_median(power: Array) -> Array:
    """Return the median of `power` over segments, divided by its bias relative to the mean."""
    if power.dtype.kind == "c":
        return _compute_unbiased_median(power.real) + 1j * _compute_unbiased_median(power.imag)
    even = np.arange(2, power.shape[-2], 2)
    return jnp.median(power, -2) / float(1 + np.sum(1 / (even + 1) - 1 / even))


@allow_implicit_promotion
def csd(
    x: ArrayLike, y: ArrayLike | None, fs: ArrayLike = 1.0, window: Any = "hann",
    nperseg: int | None = None, noverlap: int | None = None, nfft: int | None = None,
    detrend: Any = "constant", return_onesided: bool = True, scaling: str = "density",
    axis: int = -1, average: str = "mean",
) -> tuple[Array, Array]:  # fmt: skip
    """Frequencies, and the cross spectrum of `x` and `y` averaged over segments."""
    require_choice("csd", "scaling", scaling, ("density", "spectrum"))
    require_choice("csd", "average", average, ("mean", "median"))
    inputs = promote("csd", *([x] if y is None else [x, y]), inexact=True)
    signals = [jnp.moveaxis(s, axis, -1) for s in inputs]
    length = max(s.shape[-1] for s in signals)
    onesided = return_onesided and inputs[0].dtype.kind != "c"
    segmentation = _make_segmentation(signals[0], window, nperseg, noverlap, nfft, length)
    spectra = [
        segmentation.compute_spectra(resize_axis(s, s.ndim - 1, length), detrend, onesided)
        for s in signals
    ]
    power = jnp.conj(spectra[0]) * spectra[-1]
    power = power / (
        fs * (segmentation.window**2).sum()
        if scaling == "density"
        else segmentation.window.sum() ** 2
    )
    if onesided:  # Each frequency but zero and Nyquist's takes the power of its negative too.
        k = jnp.arange(power.shape[-1])
        power = jnp.where((k == 0) | (2 * k == segmentation.nfft), power, 2 * power)
    power = power.mean(-2) if average == "mean" else _compute_unbiased_median(power)
    return segmentation.get_frequencies(fs, onesided), jnp.moveaxis(power, -1, axis)


def welch(
    x: ArrayLike, fs: ArrayLike = 1.0, window: Any = "hann", nperseg: int | None = None,
    noverlap: int | None = None, nfft: int | None = None, detrend: Any = "constant",
    return_onesided: bool = True, scaling: str = "density", axis: int = -1, average: str = "mean",
) -> tuple[Array, Array]:  # fmt: skip
    """Frequencies, and the power spectrum of `x` averaged over segments."""
    options = fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average
    frequencies, power = csd(x, None, *options)
    return frequencies, jnp.real(power)
