"""Discrete Fourier transforms. Unlike NumPy's, they keep single precision for integers too."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import take_items
from pullback.core.types import Shape, as_axes, as_integer, as_integers
from pullback.eager import trace_cache
from pullback.numpy.conventions import set_public_name
from pullback.numpy.creation import asarray, resolve_dtype_or_default
from pullback.numpy.elementwise import conj
from pullback.numpy.shapes import resize_axis
from pullback.numpy.take_put import roll
from pullback.numpy.validation import require_choice
from pullback.placement import add_device_keyword
from pullback.primitives.elementwise import convert, real, where
from pullback.primitives.fourier import OPPOSITE_NORM, Fourier, Kind
from pullback.primitives.shapes import iota

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Sizes = Sequence[int] | None
Transform = Callable[..., Array]


def resolve_fft_axes(
    function_name: str, x: Array, s: Sizes, axes: Sizes
) -> tuple[tuple[int, ...], Shape]:
    """Return the validated axes (by default the last `len(s)`, or all) and their lengths."""
    axes = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    sizes = take_items(x.shape, axes) if s is None else as_integers(s)
    if len(sizes) != len(axes) or (s is not None and min(sizes, default=1) < 1):
        message = f"{function_name} needs one positive length for each of the axes {axes}: got {s}."
        raise make_error(ValueError, message, describe_operand(x, "the input"))
    return axes, sizes


def resolve_norm(function_name: str, norm: str | None) -> str:
    require_choice(function_name, "norm", norm, [None, *OPPOSITE_NORM])
    return norm or "backward"


def _compute_transform(
    function_name: str, kind: Kind, a: ArrayLike, s: Sizes, axes: Sizes, norm: str | None
) -> Array:
    x, norm = as_array(a, function_name), resolve_norm(function_name, norm)
    if kind == "rfft" and x.dtype.kind == "c":
        fix = "Use the transform without the r, or take .real first."
        raise make_error(
            ValueError,
            f"{function_name} needs real input.",
            describe_operand(x, "the input"),
            fix=fix,
        )
    dtype = dtypes.to_complex(x.dtype)
    x = convert(x, dtypes.to_real(dtype) if kind == "rfft" else dtype)
    axes, lengths = resolve_fft_axes(function_name, x, s, axes)
    if not axes:
        return real(x) if kind == "irfft" else convert(x, dtype)
    sizes = lengths
    if kind == "irfft":
        last = max(2 * (lengths[-1] - 1), 0) if s is None else lengths[-1]
        lengths, sizes = (*lengths[:-1], last), (*lengths[:-1], last // 2 + 1 if last else 0)
    for axis, size in zip(axes, sizes):
        x = resize_axis(x, axis, size)
    return Fourier(kind, axes, lengths, norm)(x)


def _define_transforms(kind: Kind, description: str) -> tuple[Transform, Transform, Transform]:
    def transform_1d(
        a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None
    ) -> Array:
        if isinstance(axis, (list, tuple)):
            raise make_error(ValueError, f"{kind} takes one axis, not {axis}.", fix=f"Use {kind}n.")
        return _compute_transform(kind, kind, a, None if n is None else [n], [axis], norm)

    def transform_2d(
        a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
    ) -> Array:
        if len(axes) != 2:
            raise make_error(
                ValueError, f"{kind}2 takes two axes, not {axes}.", fix=f"Use {kind}n."
            )
        return _compute_transform(f"{kind}2", kind, a, s, axes, norm)

    def transform_nd(
        a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None
    ) -> Array:
        return _compute_transform(f"{kind}n", kind, a, s, axes, norm)

    transforms = (
        set_public_name(kind, transform_1d, f"{description}, along one axis, of length `n`."),
        set_public_name(
            f"{kind}2", transform_2d, f"{description}, along two axes, of lengths `s`."
        ),
        set_public_name(
            f"{kind}n", transform_nd, f"{description}, along any axes, of lengths `s`."
        ),
    )
    for function in transforms:
        function.__module__ = __name__  # So that pickle finds it.
    return transforms


fft, fft2, fftn = _define_transforms("fft", "The spectrum of a signal")
ifft, ifft2, ifftn = _define_transforms("ifft", "The signal that has a spectrum")
rfft, rfft2, rfftn = _define_transforms(
    "rfft", "The non-negative half of the spectrum of a real signal"
)
irfft, irfft2, irfftn = _define_transforms("irfft", "The real signal that has a half spectrum")


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real spectrum of the Hermitian signal whose first half is `a`."""
    return irfft(conj(a), n, axis, OPPOSITE_NORM[resolve_norm("hfft", norm)])


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `hfft`."""
    return conj(rfft(a, n, axis, OPPOSITE_NORM[resolve_norm("ihfft", norm)]))


def _as_sample_count(function_name: str, n: int) -> int:
    if isinstance(n, (list, tuple)):
        raise make_error(ValueError, f"{function_name} requires one integer as n, but got {n}.")
    if (count := as_integer(n)) < 0:
        raise make_error(ValueError, f"{function_name} requires n >= 0, but got {count}.")
    return count


def _compute_frequencies(cycles: Array, n: int, d: Any, dtype: DTypeLike) -> Array:
    if (dtype := resolve_dtype_or_default(dtype)) == dtypes.bool_:
        raise make_error(TypeError, "Frequencies cannot be booleans.")
    return convert(cycles, dtype) / asarray(d * n, dtype)


@add_device_keyword
def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Any = None) -> Array:
    """The frequency of each element of `fft`'s result, for `n` samples `d` apart."""
    k = iota(n := _as_sample_count("fftfreq", n))
    return _compute_frequencies(where(k < (n + 1) // 2, k, k - n), n, d, dtype)


@add_device_keyword
def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Any = None) -> Array:
    """The frequency of each element of `rfft`'s result, for `n` samples `d` apart."""
    return _compute_frequencies(iota(_as_sample_count("rfftfreq", n) // 2 + 1), n, d, dtype)


def _roll_by_half(x: Array, axes: int | Sizes, direction: int) -> Array:
    for axis in as_axes(axes, x.ndim):
        x = roll(x, direction * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: ArrayLike, axes: int | Sizes = None) -> Array:
    """The spectrum `x` with its zero frequency moved to the centre."""
    return _roll_by_half(as_array(x, "fftshift"), axes, 1)


def ifftshift(x: ArrayLike, axes: int | Sizes = None) -> Array:
    """The inverse of `fftshift`."""
    return _roll_by_half(as_array(x, "ifftshift"), axes, -1)


trace_cache.cache_module_traces(__name__)
