"""Signal processing: convolution, and spectra of overlapping segments."""

from pullback.eager import trace_cache as _trace_cache
from pullback.scipy.signal.convolution import (
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
)
from pullback.scipy.signal.spectra import csd, detrend, istft, stft, welch

__all__ = [
    "convolve", "convolve2d", "correlate", "correlate2d", "csd", "detrend", "fftconvolve", "istft",
    "stft", "welch",
]  # fmt: skip

_trace_cache.cache_module_traces(__name__)
