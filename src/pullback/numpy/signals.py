"""Convolution of vectors, and the windows that taper a signal."""

import functools
import math
from collections.abc import Callable, Sequence

from pullback import lax, primitives
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_integer
from pullback.lax.precision import PrecisionLike
from pullback.numpy.conventions import set_public_name
from pullback.numpy.creation import ones
from pullback.numpy.elementwise import as_inexact_array, conj, cos, exp, sqrt
from pullback.numpy.shapes import flip
from pullback.numpy.validation import require_choice, require_vectors
from pullback.primitives.elementwise import where
from pullback.primitives.operators import add
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import iota, reshape

__all__ = ["bartlett", "blackman", "convolve", "correlate", "hamming", "hanning", "i0", "kaiser"]


def get_output_range(
    function_name: str, mode: str, n: int, m: int, round_up: bool = False
) -> range:
    """Return the range that `mode` selects from the full convolution of `n` samples with `m`.

    "same" selects the middle `n`. If they cannot be centred, `round_up` picks the later start.
    """
    first = m // 2 if round_up else (m - 1) // 2
    ranges = {
        "full": range(n + m - 1),
        "same": range(first, first + n),
        "valid": range(min(n, m) - 1, max(n, m)),
    }
    require_choice(function_name, "mode", mode, ranges)
    return ranges[mode]


def compute_convolution(
    x: Array,
    y: Array,
    output_ranges: Sequence[range],
    precision: PrecisionLike,
    dtype: DTypeLike = None,
) -> Array:
    """Compute `output_ranges` of the full convolution of `x` and `y` along all axes."""
    x, kernel = (x, y) if x.size >= y.size else (y, x)
    padding = [
        (m - 1 - r.start, r.stop - n) for r, n, m in zip(output_ranges, x.shape, kernel.shape)
    ]
    result = lax.conv_general_dilated(
        x[None, None], flip(kernel)[None, None], (1,) * x.ndim, padding, precision=precision,
        preferred_element_type=dtype,
    )  # fmt: skip
    return reshape(result, result.shape[2:])


def _promote_vectors(function_name: str, a: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    x, y = promote(function_name, a, v, inexact=True)
    require_vectors(function_name, a=x, v=y)
    if not (x.size and y.size):
        raise make_error(
            ValueError,
            f"{function_name} cannot take an empty array.",
            describe_operand(x, "a"),
            describe_operand(y, "v"),
        )
    return x, y


def convolve(
    a: ArrayLike, v: ArrayLike, mode: str = "full", *, precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:  # fmt: skip
    """The convolution of two vectors. Unlike in NumPy, integers give floats."""
    x, y = _promote_vectors("convolve", a, v)
    output_range = get_output_range("convolve", mode, max(x.size, y.size), min(x.size, y.size))
    return compute_convolution(x, y, [output_range], precision, preferred_element_type)


def correlate(
    a: ArrayLike, v: ArrayLike, mode: str = "valid", *, precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:  # fmt: skip
    """The convolution of `a` with `v` reversed and conjugated."""
    x, y = _promote_vectors("correlate", a, v)
    output_range = get_output_range(
        "correlate", mode, max(x.size, y.size), min(x.size, y.size), x.size < y.size
    )
    return compute_convolution(x, conj(flip(y)), [output_range], precision, preferred_element_type)


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    x = as_inexact_array("i0", x)
    if x.dtype.kind == "c":
        raise make_error(ValueError, "i0 takes real numbers.", describe_operand(x, "the array"))
    return primitives.special.bessel_i0(x)


def _sample_window(M: int, window_function: Callable[[Array], Array]) -> Array:
    """Evaluate `window_function` at `M` evenly spaced points from -1 to 1."""
    if (M := as_integer(M)) <= 1:
        return ones(max(M, 0))
    return window_function((2 * iota(M, dtype=dtypes.get_default_dtype(float)) - (M - 1)) / (M - 1))


def _define_cosine_window(name: str, constant: float, *amplitudes: float) -> Callable[[int], Array]:
    def evaluate_window(t: Array) -> Array:
        terms = [a * cos(k * math.pi * t) for k, a in enumerate(amplitudes, 1)]
        return functools.reduce(add, terms) + constant

    def make_window(M: int) -> Array:
        return _sample_window(M, evaluate_window)

    return set_public_name(name, make_window, f"The {name.title()} window of `M` points.")


hanning = _define_cosine_window("hanning", 0.5, 0.5)
hamming = _define_cosine_window("hamming", 0.54, 0.46)
blackman = _define_cosine_window("blackman", 0.42, 0.5, 0.08)


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _sample_window(M, lambda t: 1 - abs(t))


def kaiser(M: int, beta: ArrayLike) -> Array:
    """The Kaiser window of `M` points, which narrows as `beta` grows."""

    def evaluate_window(t: Array) -> Array:
        peak = abs(promote("kaiser", t, beta)[1])
        x = peak * sqrt(1 - t * t)
        # i0 overflows for a large beta, and i0e is not differentiable at 0.
        scaled = exp(x - peak) * lax.bessel_i0e(x) / lax.bessel_i0e(peak)
        is_small = peak < 1
        return where(is_small, i0(where(is_small, x, 0)) / i0(where(is_small, peak, 0)), scaled)

    return _sample_window(M, evaluate_window)
