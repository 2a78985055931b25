"""Convolution and correlation of two arrays. Unlike in SciPy, integers give floats."""

from collections.abc import Sequence

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import take_items
from pullback.core.types import as_axes
from pullback.lax.precision import PrecisionLike
from pullback.numpy.signals import compute_convolution, get_output_range
from pullback.numpy.validation import require_choice
from pullback.primitives.promotion import promote
from pullback.primitives.slices import take_ranges

_PAD_MODES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _promote_operands(
    function_name: str, in1: ArrayLike, in2: ArrayLike, require_2d: bool = False
) -> tuple[Array, Array]:
    x, y = promote(function_name, in1, in2, inexact=True)
    if x.ndim != y.ndim or not (x.size and y.size) or (require_2d and x.ndim != 2):
        description = "matrices" if require_2d else "arrays with equally many axes"
        message = f"{function_name} needs two {description}, neither of them empty."
        raise make_error(
            ValueError, message, describe_operand(x, "in1"), describe_operand(y, "in2")
        )
    return x, y


def _get_output_ranges(
    function_name: str, mode: str, x: Array, y: Array, axes: Sequence[int], round_up: bool = False
) -> list[range]:
    sizes = list(zip(take_items(x.shape, axes), take_items(y.shape, axes)))
    if mode == "valid" and any(n > m for n, m in sizes) and any(n < m for n, m in sizes):
        message = f"{function_name} in mode 'valid' needs one array to fit within the other."
        raise make_error(
            ValueError, message, describe_operand(x, "in1"), describe_operand(y, "in2")
        )
    return [get_output_range(function_name, mode, n, m, round_up) for n, m in sizes]


def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Sequence[int] | None = None
) -> Array:
    """The convolution along `axes`, as a product of spectra. The other axes broadcast."""
    from scipy.fft import next_fast_len

    x, y = _promote_operands("fftconvolve", in1, in2)
    axes, is_real = as_axes(axes, x.ndim), x.dtype.kind != "c"
    output_ranges = dict(zip(axes, _get_output_ranges("fftconvolve", mode, x, y, axes)))
    lengths = [next_fast_len(x.shape[axis] + y.shape[axis] - 1, is_real) for axis in axes]
    forward_fft, inverse_fft = (
        (jnp.fft.rfftn, jnp.fft.irfftn) if is_real else (jnp.fft.fftn, jnp.fft.ifftn)
    )
    full = inverse_fft(forward_fft(x, lengths, axes) * forward_fft(y, lengths, axes), lengths, axes)
    ranges = [output_ranges.get(axis, range(size)) for axis, size in enumerate(full.shape)]
    return jnp.astype(take_ranges(full, ranges), x.dtype)


def _convolve(
    function_name: str, x: Array, y: Array, mode: str, method: str, precision: PrecisionLike
) -> Array:
    require_choice(function_name, "method", method, ("auto", "direct", "fft"))
    if method == "fft":
        return fftconvolve(x, y, mode)
    return compute_convolution(
        x, y, _get_output_ranges(function_name, mode, x, y, range(x.ndim)), precision
    )


def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:  # fmt: skip
    """The convolution along all axes. The method "auto" is "direct"."""
    return _convolve("convolve", *_promote_operands("convolve", in1, in2), mode, method, precision)


def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:  # fmt: skip
    """The convolution of `in1` with `in2` reversed and conjugated."""
    x, y = _promote_operands("correlate", in1, in2)
    return _convolve("correlate", x, jnp.conj(jnp.flip(y)), mode, method, precision)


def _convolve_2d(
    function_name: str, x: Array, y: Array, mode: str, boundary: str, fillvalue: float,
    precision: PrecisionLike,
) -> Array:  # fmt: skip
    require_choice(function_name, "boundary", boundary, _PAD_MODES)
    output_ranges = _get_output_ranges(
        function_name, mode, x, y, (0, 1), round_up=function_name == "correlate2d"
    )
    if mode != "valid" and (boundary != "fill" or fillvalue != 0):
        options = {"constant_values": fillvalue} if boundary == "fill" else {}
        x = jnp.pad(x, [(m - 1, m - 1) for m in y.shape], _PAD_MODES[boundary], **options)
        output_ranges = [
            range(r.start + m - 1, r.stop + m - 1) for r, m in zip(output_ranges, y.shape)
        ]
    return compute_convolution(x, y, output_ranges, precision)


def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill",
    fillvalue: float = 0, precision: PrecisionLike = None,
) -> Array:  # fmt: skip
    """The convolution of two matrices. `boundary` selects how `in1` is padded."""
    x, y = _promote_operands("convolve2d", in1, in2, require_2d=True)
    return _convolve_2d("convolve2d", x, y, mode, boundary, fillvalue, precision)


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill",
    fillvalue: float = 0, precision: PrecisionLike = None,
) -> Array:  # fmt: skip
    """`convolve2d`, with `in2` reversed and conjugated."""
    x, y = _promote_operands("correlate2d", in1, in2, require_2d=True)
    return _convolve_2d(
        "correlate2d", x, jnp.conj(jnp.flip(y)), mode, boundary, fillvalue, precision
    )
