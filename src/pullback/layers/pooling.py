"""Pooling layers."""

from typing import Any, ClassVar

import pullback.numpy as jnp
from pullback.core.array import Array
from pullback.core.tuples import take_items
from pullback.lax.window_geometry import WindowDimension
from pullback.layers.layer import Layer
from pullback.layers.options import (
    compute_window_padding,
    describe_layout,
    get_channel_axis,
    get_spatial_axes,
    parse_padding,
)
from pullback.nn.convolution import Sizes, expand_spatial_argument
from pullback.nn.pooling import compute_window_maxima, compute_window_means

__all__ = [
    "AveragePooling1D", "AveragePooling2D", "AveragePooling3D", "AvgPool1D", "AvgPool2D",
    "AvgPool3D", "GlobalAveragePooling1D", "GlobalAveragePooling2D", "GlobalAveragePooling3D",
    "GlobalMaxPooling1D", "GlobalMaxPooling2D", "GlobalMaxPooling3D", "MaxPool1D", "MaxPool2D",
    "MaxPool3D", "MaxPooling1D", "MaxPooling2D", "MaxPooling3D",
]  # fmt: skip


class _Pooling(Layer):
    rank: ClassVar[int]
    average: ClassVar[bool] = False

    def __init__(
        self, pool_size: Sizes = 2, strides: Sizes | None = None, padding: str = "valid",
        data_format: str | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(**options)
        strides = pool_size if strides is None else strides
        self.pool_size = expand_spatial_argument(
            self._display_name, "pool_size", pool_size, self.rank
        )
        self.strides = expand_spatial_argument(self._display_name, "strides", strides, self.rank)
        self.padding = parse_padding(self._display_name, padding)
        self.channel_axis = get_channel_axis(self._display_name, data_format)

    def call(self, inputs: Array, /) -> Array:
        self._check_rank(inputs, self.rank + 2, describe_layout(self.rank, self.channel_axis))
        sizes = take_items(inputs.shape, get_spatial_axes(self.rank, self.channel_axis))
        pairs = compute_window_padding(
            self._display_name, sizes, tuple(self.pool_size), tuple(self.strides), self.padding
        )
        axes = list(map(WindowDimension, sizes, self.pool_size, self.strides, pairs))
        if self.channel_axis == -1:
            axes.append(WindowDimension(inputs.shape[-1], 1))
        return (
            compute_window_means(inputs, axes, False)
            if self.average
            else compute_window_maxima(inputs, axes)
        )


class _GlobalPooling(Layer):
    rank: ClassVar[int]
    average: ClassVar[bool] = False

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self.channel_axis, self.keepdims = (
            get_channel_axis(self._display_name, data_format),
            keepdims,
        )

    def call(self, inputs: Array, /) -> Array:
        self._check_rank(inputs, self.rank + 2, describe_layout(self.rank, self.channel_axis))
        axes = get_spatial_axes(self.rank, self.channel_axis)
        if self.average:
            return jnp.mean(inputs, axes, keepdims=self.keepdims)
        return jnp.max(inputs, axes, keepdims=self.keepdims)


class MaxPooling1D(_Pooling):
    """The maximum under each window of [width]."""

    rank = 1


class MaxPooling2D(_Pooling):
    """The maximum under each window of [height, width]."""

    rank = 2


class MaxPooling3D(_Pooling):
    """The maximum under each window of [depth, height, width]."""

    rank = 3


class AveragePooling1D(_Pooling):
    """The mean under each window of [width]. Padding does not count."""

    rank, average = 1, True


class AveragePooling2D(_Pooling):
    """The mean under each window of [height, width]. Padding does not count."""

    rank, average = 2, True


class AveragePooling3D(_Pooling):
    """The mean under each window of [depth, height, width]. Padding does not count."""

    rank, average = 3, True


class GlobalMaxPooling1D(_GlobalPooling):
    """The maximum of each channel over [width]."""

    rank = 1


class GlobalMaxPooling2D(_GlobalPooling):
    """The maximum of each channel over [height, width]."""

    rank = 2


class GlobalMaxPooling3D(_GlobalPooling):
    """The maximum of each channel over [depth, height, width]."""

    rank = 3


class GlobalAveragePooling1D(_GlobalPooling):
    """The mean of each channel over [width]."""

    rank, average = 1, True


class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel over [height, width]."""

    rank, average = 2, True


class GlobalAveragePooling3D(_GlobalPooling):
    """The mean of each channel over [depth, height, width]."""

    rank, average = 3, True


MaxPool1D, MaxPool2D, MaxPool3D = MaxPooling1D, MaxPooling2D, MaxPooling3D
AvgPool1D, AvgPool2D, AvgPool3D = AveragePooling1D, AveragePooling2D, AveragePooling3D
