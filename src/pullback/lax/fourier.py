"""The Fourier transform over an array's last axes."""

import enum
from collections.abc import Sequence
from typing import cast

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_shape
from pullback.primitives.elementwise import convert
from pullback.primitives.fourier import Fourier, Kind

__all__ = ["FftType", "fft"]


class FftType(enum.IntEnum):
    """Forward or inverse, of complex signals or of real ones."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """The transform of signals of shape `fft_lengths`, which lie along the last axes of `x`."""
    name = fft_type.name if isinstance(fft_type, FftType) else str(fft_type).upper()
    if name not in FftType.__members__:
        fix = "Use 'fft', 'ifft', 'rfft' or 'irfft'."
        raise make_error(ValueError, f"Unknown FFT type {fft_type!r}.", fix=fix)
    x, lengths = as_array(x, "fft"), as_shape(fft_lengths)
    if name == "RFFT" and x.dtype.kind == "c":
        message = "A real FFT needs real input."
        raise make_error(
            ValueError, message, describe_operand(x, "the input"), fix="Use 'fft', or take .real."
        )
    dtype = dtypes.to_complex(x.dtype)
    x = convert(x, dtypes.to_real(dtype) if name == "RFFT" else dtype)
    if not lengths:
        return x
    expected_shape = (*lengths[:-1], lengths[-1] // 2 + 1) if name == "IRFFT" else lengths
    if x.shape[-len(lengths) :] != expected_shape:
        message = f"{name} of lengths {lengths} needs a shape that ends with {expected_shape}."
        fix = "The functions of jax.numpy.fft crop or pad their input."
        raise make_error(ValueError, message, describe_operand(x, "the input"), fix=fix)
    axes = tuple(range(x.ndim - len(lengths), x.ndim))
    return Fourier(cast(Kind, name.lower()), axes, lengths)(x)
