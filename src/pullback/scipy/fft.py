"""Discrete cosine transforms of types 2 and 3, by Makhoul's method.

The even samples, and then the odd ones backwards, go through a real FFT of the same length.
"""

import math
from collections.abc import Sequence

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.eager import trace_cache
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.fft import resolve_fft_axes, resolve_norm
from pullback.numpy.shapes import resize_axis
from pullback.numpy.validation import allow_implicit_promotion
from pullback.primitives.elementwise import apply_by_parts, convert, make_complex
from pullback.primitives.fourier import OPPOSITE_NORM
from pullback.primitives.shapes import iota
from pullback.primitives.slices import concatenate, interleave, take_range

__all__ = ["dct", "dctn", "idct", "idctn"]

Sizes = Sequence[int] | None


def _compute_dct_along_axis(x: Array, axis: int, type: int, norm: str) -> Array:
    if x.dtype.kind == "c":
        return apply_by_parts(
            lambda slice_axis: _compute_dct_along_axis(slice_axis, axis, type, norm)
        )(x)
    n = x.shape[axis]
    if not n:
        return x
    spectrum_size, dtype = n // 2 + 1, dtypes.to_real(dtypes.to_complex(x.dtype))
    k = iota(spectrum_size, axis, x.ndim, dtype)
    twiddle = jnp.exp(k * (0.5j * math.pi / n))  # The samples lie at half-integers.
    if norm == "ortho":
        twiddle = jnp.where(k == 0, math.sqrt(0.5 if type == 2 else 2), twiddle)
    scale = {"backward": 1, "ortho": (2 * n) ** -0.5, "forward": 0.5 / n}[norm]

    def slice_axis(y: Array, *bounds: int) -> Array:
        return take_range(y, axis, range(*bounds))

    if type == 2:
        reordered = concatenate([slice_axis(x, 0, n, 2), slice_axis(x, n - 1 - n % 2, 0, -2)], axis)
        z = jnp.fft.rfft(reordered, axis=axis) * (twiddle.conj() * (2 * scale))
        return concatenate([z.real, -slice_axis(z.imag, n - spectrum_size, 0, -1)], axis)
    mirrored = concatenate(
        [jnp.zeros_like(slice_axis(x, 1)), slice_axis(x, n - 1, n - spectrum_size, -1)], axis
    )
    z = make_complex(*[convert(y, dtype) for y in (slice_axis(x, spectrum_size), -mirrored)]) * (
        twiddle * scale
    )
    reordered = jnp.fft.irfft(z, n, axis, "forward")
    return interleave(
        slice_axis(reordered, (n + 1) // 2), slice_axis(reordered, n - 1, (n - 1) // 2, -1), axis
    )


@allow_implicit_promotion
def _compute_dct(
    function_name: str,
    x: ArrayLike,
    type: int,
    s: Sizes,
    axes: Sizes,
    norm: str | None,
    inverse: bool,
) -> Array:
    if type not in (2, 3):
        raise make_error(
            NotImplementedError, f"{function_name} has types 2 and 3 only, not {type}."
        )
    x, norm = as_inexact_array(function_name, x), resolve_norm(function_name, norm)
    if inverse:  # Each type inverts the other.
        type, norm = 5 - type, OPPOSITE_NORM[norm]
    for axis, size in zip(*resolve_fft_axes(function_name, x, s, axes)):
        x = _compute_dct_along_axis(resize_axis(x, axis, size), axis, type, norm)
    return x


def dct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """The cosine transform along one axis, of length `n`."""
    return _compute_dct("dct", x, type, None if n is None else [n], [axis], norm, inverse=False)


def idct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """The inverse of `dct`."""
    return _compute_dct("idct", x, type, None if n is None else [n], [axis], norm, inverse=True)


def dctn(
    x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None
) -> Array:
    """The cosine transform along any axes, of lengths `s`."""
    return _compute_dct("dctn", x, type, s, axes, norm, inverse=False)


def idctn(
    x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None
) -> Array:
    """The inverse of `dctn`."""
    return _compute_dct("idctn", x, type, s, axes, norm, inverse=True)


trace_cache.cache_module_traces(__name__)
