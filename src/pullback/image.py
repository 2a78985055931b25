"""Resampling arrays. Along each axis it is a product with a matrix of interpolation weights."""

import enum
import math
from collections.abc import Callable, Sequence

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import replace_item
from pullback.core.types import Shape, as_axes, as_shape
from pullback.eager import trace_cache
from pullback.lax.precision import Precision, PrecisionLike, parse_precision
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.products import contract
from pullback.numpy.validation import allow_implicit_promotion

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    """The interpolation method."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5
    AREA = 6

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        if s not in _METHODS_BY_NAME:
            fix = f"Use one of {', '.join(map(repr, _METHODS_BY_NAME))}."
            raise make_error(ValueError, f"Unknown resize method {s!r}.", fix=fix)
        return _METHODS_BY_NAME[s]


_METHODS_BY_NAME = {
    **{method.name.lower().replace("_", "-"): method for method in ResizeMethod},
    **dict.fromkeys(["bilinear", "trilinear", "triangle"], ResizeMethod.LINEAR),
    **dict.fromkeys(["bicubic", "tricubic"], ResizeMethod.CUBIC),
    "bicubic-pytorch": ResizeMethod.CUBIC_PYTORCH,
}


def _cubic_kernel(d: Array, a: float = -0.5) -> Array:
    """Evaluate Keys's cubic convolution kernel at distance `d`. `a` is its derivative at 1."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights: Array = jnp.where(d < 1, near, jnp.where(d < 2, far, 0))
    return weights


def _make_lanczos_kernel(radius: int) -> Callable[[Array], Array]:
    return lambda d: jnp.where(d < radius, jnp.sinc(d) * jnp.sinc(d / radius), 0)


_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda d: jnp.maximum(1 - d, 0),
    ResizeMethod.LANCZOS3: _make_lanczos_kernel(3),
    ResizeMethod.LANCZOS5: _make_lanczos_kernel(5),
    ResizeMethod.CUBIC: _cubic_kernel,
    ResizeMethod.CUBIC_PYTORCH: _cubic_kernel,
}


@allow_implicit_promotion
def _compute_weights(
    in_size: int, out_size: int, scale: Array, shift: Array, method: ResizeMethod, antialias: bool
) -> Array:
    """Return the [out_size, in_size] interpolation matrix. Pixel i spans i ± 1/2."""
    centres = ((jnp.arange(out_size, dtype=scale.dtype) + 0.5 - shift) / scale - 0.5)[:, None]
    pixels = jnp.arange(in_size, dtype=scale.dtype)[None, :]
    if method is ResizeMethod.CUBIC_PYTORCH and not antialias:  # The edge pixels repeat.
        taps = [jnp.floor(centres) + offset for offset in (-1, 0, 1, 2)]
        tap_weights = [
            _cubic_kernel(abs(centres - t), -0.75) * (jnp.clip(t, 0, in_size - 1) == pixels)
            for t in taps
        ]
        return tap_weights[0] + tap_weights[1] + tap_weights[2] + tap_weights[3]
    if method is ResizeMethod.AREA:
        low, high = centres - 0.5 / scale, centres + 0.5 / scale
        weights = jnp.maximum(jnp.minimum(high, pixels + 0.5) - jnp.maximum(low, pixels - 0.5), 0)
    else:  # When downsampling, a wider kernel acts as an antialiasing low-pass filter.
        kernel_scale = jnp.maximum(1 / scale, 1) if antialias else 1
        weights = _KERNELS[method](abs(centres - pixels) / kernel_scale)
    total = weights.sum(1, keepdims=True)
    is_in_bounds = (abs(total) > 1e-4) & (centres >= -0.5) & (centres <= in_size - 0.5)
    normalised: Array = jnp.where(is_in_bounds, weights / total, 0)
    return normalised


def _resample_axes(
    x: Array, shape: Shape, axes: Sequence[int], scales: Array, shifts: Array, method: ResizeMethod,
    antialias: bool,
) -> Array:  # fmt: skip
    labels = tuple(range(x.ndim))
    # Downsample before upsampling, to keep the intermediate arrays small.
    for i, axis in sorted(enumerate(axes), key=lambda e: shape[e[1]] / max(x.shape[e[1]], 1)):
        weights = _compute_weights(
            x.shape[axis], shape[axis], scales[i], shifts[i], method, antialias
        )
        x = contract(weights.astype(x.dtype), (-1, axis), x, labels, replace_item(labels, axis, -1))
    return x


def _validate_arguments(
    function_name: str,
    x: Array,
    shape: Sequence[int],
    method: str | ResizeMethod,
    precision: PrecisionLike,
) -> tuple[Shape, ResizeMethod]:
    parse_precision(precision)
    if len(sizes := as_shape(shape)) != x.ndim:
        message = f"{function_name} needs a size for each axis of the image, but got {sizes}."
        fix = "Include the batch and channel axes, with the sizes that they have."
        raise make_error(ValueError, message, describe_operand(x, "the image"), fix=fix)
    return sizes, method if isinstance(method, ResizeMethod) else ResizeMethod.from_string(method)


def _get_coordinate_dtype(x: Array) -> dtypes.DType:
    """Return a float dtype of at least 32 bits: 16 cannot distinguish adjacent pixels."""
    return dtypes.to_real(dtypes.to_complex(x.dtype))


def resize(
    image: ArrayLike, shape: Sequence[int], method: str | ResizeMethod, antialias: bool = True,
    precision: PrecisionLike = Precision.HIGHEST,
) -> Array:  # fmt: skip
    """Resize `image` to `shape`. `antialias` low-pass filters the axes that are downsampled."""
    x = as_array(image, "resize")
    shape, method = _validate_arguments("resize", x, shape, method, precision)
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if method is ResizeMethod.NEAREST:
        if not x.size and 0 not in shape:
            raise make_error(
                TypeError,
                f"resize has no pixels to fill {shape} with.",
                describe_operand(x, "image"),
            )
        for axis in axes:
            in_size, out_size = x.shape[axis], shape[axis]
            nearest = [(2 * i + 1) * in_size // (2 * out_size) for i in range(out_size)]
            x = gather_along_axis(x, axis, jnp.array(nearest, int))
        return x
    x = as_inexact_array("resize", x)
    if not x.size * math.prod(shape):
        return jnp.zeros(shape, x.dtype)
    scales = jnp.array([shape[axis] / x.shape[axis] for axis in axes], _get_coordinate_dtype(x))
    return _resample_axes(x, shape, axes, scales, jnp.zeros_like(scales), method, antialias)


def scale_and_translate(
    image: ArrayLike, shape: Sequence[int], spatial_dims: Sequence[int], scale: ArrayLike,
    translation: ArrayLike, method: str | ResizeMethod, antialias: bool = True,
    precision: PrecisionLike = Precision.HIGHEST,
) -> Array:  # fmt: skip
    """Resample `image` to `shape`, mapping each point `p` to `p * scale + translation`."""
    function_name = "scale_and_translate"
    x = as_inexact_array(function_name, image)
    shape, method = _validate_arguments(function_name, x, shape, method, precision)
    if method is ResizeMethod.NEAREST:
        raise make_error(
            ValueError, f"{function_name} does not take the method 'nearest'.", fix="Use 'linear'."
        )
    axes = as_axes(spatial_dims, x.ndim)
    scales, shifts = (
        jnp.asarray(value, _get_coordinate_dtype(x)) for value in (scale, translation)
    )
    if not scales.shape == shifts.shape == (len(axes),):
        message = f"{function_name} needs a scale and a translation for each of the axes {axes}."
        raise make_error(
            ValueError,
            message,
            describe_operand(scales, "the scale"),
            describe_operand(shifts, "the translation"),
        )
    return _resample_axes(x, shape, axes, scales, shifts, method, antialias)


trace_cache.cache_module_traces(__name__)
