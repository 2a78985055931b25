"""Pooling with PyTorch's arguments and layouts, for any number of spatial axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array, ArrayLike, as_array, make_scalar
from pullback.core.errors import describe_operand, make_error
from pullback.expr import scalar_ops
from pullback.lax.window_geometry import WindowDimension, compute_dilated_size
from pullback.nn.convolution import Sizes, check_window_size, expand_spatial_argument
from pullback.primitives.elementwise import widen_half
from pullback.primitives.promotion import promote

__all__ = ["avg_pool", "max_pool"]


def _make_window_axes(
    function_name: str, x: Array, kernel_size: Sizes, stride: Sizes | None, padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[WindowDimension]:  # fmt: skip
    """Return the window geometry along each spatial axis of `x`."""
    kernel_ndim = len(kernel_size) if isinstance(kernel_size, Sequence) else 0
    spatial_ndim = kernel_ndim if kernel_ndim > 1 else max(x.ndim - 2, 1)
    if x.ndim - spatial_ndim not in (1, 2):
        message = (
            f"With {kernel_size=}, {function_name} needs an input of {spatial_ndim + 1} or "
            f"{spatial_ndim + 2} axes."
        )
        raise make_error(
            ValueError, message, describe_operand(x, "the input", "[batch, channels, *spatial]")
        )
    taps = expand_spatial_argument(function_name, "kernel_size", kernel_size, spatial_ndim)
    strides = (
        taps
        if stride is None
        else expand_spatial_argument(function_name, "stride", stride, spatial_ndim)
    )
    pads = expand_spatial_argument(function_name, "padding", padding, spatial_ndim, minimum=0)
    dilations = expand_spatial_argument(function_name, "dilation", dilation, spatial_ndim)
    if any(pad > tap // 2 for pad, tap in zip(pads, taps)):
        raise make_error(
            ValueError, f"{function_name} needs {padding=} to be at most half of {kernel_size=}."
        )
    axes = []
    for size, tap, step, pad, tap_dilation in zip(
        x.shape[-spatial_ndim:], taps, strides, pads, dilations
    ):
        slack = size + 2 * pad - compute_dilated_size(tap, tap_dilation)
        extra_padding = -slack % step if ceil_mode else 0
        if slack + extra_padding >= size + pad:  # No window may start beyond the input.
            extra_padding = 0
        axes.append(WindowDimension(size, tap, step, (pad, pad + extra_padding), 1, tap_dilation))
    check_window_size(function_name, axes)
    return axes


def _reduce_windows(
    x: Any, initial: Any, combine: Callable[..., Any], axes: Sequence[WindowDimension]
) -> Any:
    ndim = (x if isinstance(x, Array) else x[0]).ndim
    axes = [*[WindowDimension(1, 1)] * (ndim - len(axes)), *axes]
    taps, strides, pairs, dilations = zip(
        *[(a.window_size, a.stride, a.padding, a.window_dilation) for a in axes]
    )
    return lax.reduce_window(x, initial, combine, taps, strides, pairs, None, dilations)


def max_pool(
    input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    dilation: Sizes = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    """The largest element under each window. The first of equal ones gets the whole gradient.

    `stride` is by default `kernel_size`. One number as `kernel_size` pools every axis after the
    first two. With `ceil_mode`, the last window may hang over the end. With `return_indices`, the
    result is a pair, whose second array says where each maximum is in its flattened channel.
    """
    x = as_array(input, "max_pool")
    axes = _make_window_axes("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    if not return_indices:
        return compute_window_maxima(x, axes)

    def select_larger(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        is_larger = ((b[0] > a[0]) | jnp.isnan(b[0]) | (a[1] < 0)) & (b[1] >= 0)
        return tuple(jnp.where(is_larger, new, old) for old, new in zip(a, b))

    sizes = [axis.size for axis in axes]
    flat_indices = jnp.broadcast_to(jnp.arange(math.prod(sizes)).reshape(sizes), x.shape)
    return tuple(
        _reduce_windows(
            (x, flat_indices),
            (_get_max_identity(x), jnp.array(-1, flat_indices.dtype)),
            select_larger,
            axes,
        )
    )


def _get_max_identity(x: Array) -> Array:
    return make_scalar(scalar_ops.get_identity("max", x.dtype), x.dtype)


def compute_window_maxima(x: Array, axes: Sequence[WindowDimension]) -> Array:
    """Return the maximum of each window over the last axes of `x`."""
    maxima: Array = _reduce_windows(x, _get_max_identity(x), lax.max, axes)
    return maxima


def avg_pool(
    input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Array:  # fmt: skip
    """The mean of each window. The window arguments are those of `max_pool`.

    The zeros of `padding` count if `count_include_pad`; the padding that `ceil_mode` adds never
    does.
    """
    x = as_array(input, "avg_pool")
    axes = _make_window_axes("avg_pool", x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise make_error(ValueError, "avg_pool cannot divide by divisor_override=0.")
    return compute_window_means(x, axes, count_include_pad, divisor_override)


def compute_window_means(
    x: Array, axes: Sequence[WindowDimension], count_padding: bool, divisor: int | None = None
) -> Array:
    """Return the mean of each window over the last axes of `x`."""
    (x,) = promote("avg_pool", x, inexact=True)
    wide = widen_half(x)
    totals = _reduce_windows(wide, jnp.zeros((), wide.dtype), lax.add, axes)
    counts: Any = 1
    for axis_index, axis in enumerate(axes, -len(axes)):
        low, margin = axis.padding[0], axis.padding[0] if count_padding else 0
        if max(axis.padding) == margin:
            counts = counts * axis.window_size
        else:
            shape = [axis.output_size if i == axis_index else 1 for i in range(-x.ndim, 0)]
            starts = jnp.arange(axis.output_size).reshape(shape) * axis.stride - low
            ends = jnp.minimum(starts + axis.window_size, axis.size + margin)
            counts = counts * (ends - jnp.maximum(starts, -margin))
    means: Array = (totals / jnp.asarray(divisor or counts, wide.dtype)).astype(x.dtype)
    return means
