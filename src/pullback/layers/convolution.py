"""Convolution layers. Their kernels have Keras's layouts, with the spatial axes first."""

from typing import Any, ClassVar

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.tuples import take_items
from pullback.lax.window_geometry import PaddingPair, compute_dilated_size
from pullback.layers.dense import Affine
from pullback.layers.layer import InputShape
from pullback.layers.options import (
    compute_window_padding,
    describe_layout,
    get_channel_axis,
    get_spatial_axes,
    parse_padding,
    require_positive_int,
)
from pullback.layers.registry import FunctionOrName
from pullback.nn.convolution import Sizes, expand_spatial_argument
from pullback.transforms.arguments import Function

__all__ = [
    "Conv1D", "Conv1DTranspose", "Conv2D", "Conv2DTranspose", "Conv3D", "Conv3DTranspose",
    "DepthwiseConv1D", "DepthwiseConv2D", "DepthwiseConv3D", "SeparableConv1D", "SeparableConv2D",
    "SeparableConv3D",
]  # fmt: skip


class _ConvBase(Affine):
    """The geometry that all convolution layers share."""

    rank: ClassVar[int]
    _supports_causal_padding: ClassVar[bool] = False
    """Whether `padding` may be "causal", where there is one spatial axis."""

    def __init__(
        self, kernel_size: Sizes, strides: Sizes, padding: str, data_format: str | None,
        dilation_rate: Sizes, *args: Any, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(*args, **options)
        layer_name, rank = self._display_name, self.rank
        self.kernel_size = expand_spatial_argument(layer_name, "kernel_size", kernel_size, rank)
        self.strides = expand_spatial_argument(layer_name, "strides", strides, rank)
        self.dilation_rate = expand_spatial_argument(
            layer_name, "dilation_rate", dilation_rate, rank
        )
        choices = ["valid", "same", *["causal"] * (self._supports_causal_padding and rank == 1)]
        self.padding = parse_padding(layer_name, padding, choices)
        self.channel_axis = get_channel_axis(layer_name, data_format)

    def _get_input_channels(self, x: Array | InputShape) -> int:
        self._check_rank(x, self.rank + 2, describe_layout(self.rank, self.channel_axis))
        return (x.shape if isinstance(x, Array) else x)[self.channel_axis]

    def _validate_input(self, x: Array, channels: int) -> Array:
        self._get_input_channels(x)
        self._check_size(x, self.channel_axis, channels, "channels")
        return x if x.dtype == self.dtype and not x.weak_type else jnp.astype(x, self.dtype)

    @property
    def _layouts(self) -> tuple[str, str, str]:
        spatial = "DHW"[-self.rank :]
        data = f"NC{spatial}" if self.channel_axis == 1 else f"N{spatial}C"
        return data, f"{spatial}IO", data

    @property
    def _dilated_kernel_size(self) -> list[int]:
        return list(map(compute_dilated_size, self.kernel_size, self.dilation_rate))

    def _apply_convolution(self, x: Array, kernel: Array, groups: int) -> Array:
        sizes = take_items(x.shape, get_spatial_axes(self.rank, self.channel_axis))
        window = tuple(self._dilated_kernel_size)
        pairs = compute_window_padding(
            self._display_name, sizes, window, tuple(self.strides), self.padding
        )
        return lax.conv_general_dilated(
            x, kernel, self.strides, pairs, None, self.dilation_rate, self._layouts, groups
        )

    def _apply_depthwise(self, x: Array, kernel: Array) -> Array:
        *kernel_size, channels, multiplier = kernel.shape
        filters = kernel.reshape(*kernel_size, 1, channels * multiplier)
        return self._apply_convolution(self._validate_input(x, channels), filters, channels)


class _Conv(_ConvBase):
    _supports_causal_padding = True

    def __init__(
        self, filters: int, kernel_size: Sizes, strides: Sizes = 1, padding: str = "valid",
        data_format: str | None = None, dilation_rate: Sizes = 1, groups: int = 1, *args: Any,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            kernel_size, strides, padding, data_format, dilation_rate, *args, **options
        )
        self.filters = require_positive_int(self._display_name, "filters", filters)
        self.groups = require_positive_int(self._display_name, "groups", groups)
        self._check_groups(filters, "filters")

    def _check_groups(self, count: int, noun: str) -> None:
        if remainder := count % self.groups:
            message = (
                f"{self._display_name} has groups={self.groups}, which must divide its {count} "
                f"{noun}."
            )
            nearest_counts = " or ".join(
                str(n) for n in (count - remainder, count - remainder + self.groups) if n
            )
            raise make_error(
                ValueError, message, fix=f"Use {nearest_counts} {noun}, or change `groups`."
            )

    def build(self, input_shape: InputShape) -> None:
        channels = self._get_input_channels(input_shape)
        self._check_groups(channels, "input channels")
        shape = *self.kernel_size, channels // self.groups, self.filters
        self.kernel = self._create_builtin_weight("kernel", shape)
        self._add_bias(self.filters)

    def call(self, inputs: Array, /) -> Array:
        self._check_groups(self._get_input_channels(inputs), "input channels")
        x = self._validate_input(inputs, self.kernel.shape[-2] * self.groups)
        y = self._apply_convolution(x, self.kernel.value, self.groups)
        return self._apply_bias_and_activation(y, self.channel_axis)


class _ConvTranspose(_ConvBase):
    def __init__(
        self, filters: int, kernel_size: Sizes, strides: Sizes = 1, padding: str = "valid",
        output_padding: Sizes | None = None, data_format: str | None = None,
        dilation_rate: Sizes = 1, *args: Any, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            kernel_size, strides, padding, data_format, dilation_rate, *args, **options
        )
        self.filters = require_positive_int(self._display_name, "filters", filters)
        self.output_padding = None
        if output_padding is not None:
            output_paddings = expand_spatial_argument(
                self._display_name, "output_padding", output_padding, self.rank, minimum=0
            )
            if any(
                axis_output_padding >= stride
                for axis_output_padding, stride in zip(output_paddings, self.strides)
            ):
                message = (
                    f"{self._display_name} needs {output_padding=} to be less than {strides=}."
                )
                raise make_error(ValueError, message)
            self.output_padding = output_paddings

    def build(self, input_shape: InputShape) -> None:
        shape = *self.kernel_size, self.filters, self._get_input_channels(input_shape)
        self.kernel = self._create_builtin_weight("kernel", shape)
        self._add_bias(self.filters)

    def _compute_axis_padding(self, dilated_size: int, axis_output_padding: int) -> PaddingPair:
        """Return the (low, high) padding of the dilated input along one axis."""
        total = (
            2 * (dilated_size - 1)
            + axis_output_padding
            - (2 * (dilated_size // 2) if self.padding == "same" else 0)
        )
        low = min((total + 1) // 2, dilated_size - 1)
        return low, total - low

    def call(self, inputs: Array, /) -> Array:
        x, output_paddings = (
            self._validate_input(inputs, self.kernel.shape[-1]),
            self.output_padding,
        )
        padding = (
            self.padding
            if output_paddings is None
            else list(map(self._compute_axis_padding, self._dilated_kernel_size, output_paddings))
        )
        y = lax.conv_transpose(
            x, self.kernel.value, self.strides, padding, self.dilation_rate, self._layouts, True
        )
        return self._apply_bias_and_activation(y, self.channel_axis)


class _DepthwiseConv(_ConvBase):
    def __init__(
        self, kernel_size: Sizes, strides: Sizes = 1, padding: str = "valid",
        depth_multiplier: int = 1, data_format: str | None = None, dilation_rate: Sizes = 1,
        activation: FunctionOrName = None, use_bias: bool = True,
        depthwise_initializer: FunctionOrName = "glorot_uniform",
        bias_initializer: FunctionOrName = "zeros",
        depthwise_regularizer: FunctionOrName = None, bias_regularizer: FunctionOrName = None, *,
        depthwise_constraint: Function | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            kernel_size, strides, padding, data_format, dilation_rate, activation, use_bias,
            depthwise_initializer, bias_initializer, depthwise_regularizer, bias_regularizer,
            kernel_constraint=depthwise_constraint, **options,
        )  # fmt: skip
        self.depth_multiplier = require_positive_int(
            self._display_name, "depth_multiplier", depth_multiplier
        )

    def build(self, input_shape: InputShape) -> None:
        channels = self._get_input_channels(input_shape)
        self.kernel = self._create_builtin_weight(
            "kernel", (*self.kernel_size, channels, self.depth_multiplier)
        )
        self._add_bias(channels * self.depth_multiplier)

    def call(self, inputs: Array, /) -> Array:
        return self._apply_bias_and_activation(
            self._apply_depthwise(inputs, self.kernel.value), self.channel_axis
        )


class _SeparableConv(_ConvBase):
    _supports_causal_padding = True

    def __init__(
        self, filters: int, kernel_size: Sizes, strides: Sizes = 1, padding: str = "valid",
        data_format: str | None = None, dilation_rate: Sizes = 1, depth_multiplier: int = 1,
        activation: FunctionOrName = None, use_bias: bool = True,
        depthwise_initializer: FunctionOrName = "glorot_uniform",
        pointwise_initializer: FunctionOrName = "glorot_uniform",
        bias_initializer: FunctionOrName = "zeros",
        depthwise_regularizer: FunctionOrName = None, pointwise_regularizer: FunctionOrName = None,
        bias_regularizer: FunctionOrName = None, *, depthwise_constraint: Function | None = None,
        pointwise_constraint: Function | None = None, bias_constraint: Function | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        geometry = kernel_size, strides, padding, data_format, dilation_rate
        super().__init__(*geometry, activation, use_bias, **options)
        self.filters = require_positive_int(self._display_name, "filters", filters)
        self.depth_multiplier = require_positive_int(
            self._display_name, "depth_multiplier", depth_multiplier
        )
        self._recipes = {
            "depthwise": (depthwise_initializer, depthwise_regularizer, depthwise_constraint),
            "pointwise": (pointwise_initializer, pointwise_regularizer, pointwise_constraint),
            "bias": (bias_initializer, bias_regularizer, bias_constraint),
        }

    def build(self, input_shape: InputShape) -> None:
        channels, multiplier = self._get_input_channels(input_shape), self.depth_multiplier
        self.depthwise_kernel = self._create_builtin_weight(
            "depthwise", (*self.kernel_size, channels, multiplier)
        )
        shape = *[1] * self.rank, channels * multiplier, self.filters
        self.pointwise_kernel = self._create_builtin_weight("pointwise", shape)
        self._add_bias(self.filters)

    def call(self, inputs: Array, /) -> Array:
        x = self._apply_depthwise(inputs, self.depthwise_kernel.value)
        y = lax.conv_general_dilated(
            x, self.pointwise_kernel.value, [1] * self.rank, "VALID", None, None, self._layouts
        )
        return self._apply_bias_and_activation(y, self.channel_axis)


class Conv1D(_Conv):
    """Its `kernel` is [width, channels / groups, filters]."""

    rank = 1


class Conv2D(_Conv):
    """Its `kernel` is [height, width, channels / groups, filters]."""

    rank = 2


class Conv3D(_Conv):
    """Its `kernel` is [depth, height, width, channels / groups, filters]."""

    rank = 3


class Conv1DTranspose(_ConvTranspose):
    """Upsamples by `strides`. Its `kernel` is [width, filters, channels]."""

    rank = 1


class Conv2DTranspose(_ConvTranspose):
    """Upsamples by `strides`. Its `kernel` is [height, width, filters, channels]."""

    rank = 2


class Conv3DTranspose(_ConvTranspose):
    """Upsamples by `strides`. Its `kernel` is [depth, height, width, filters, channels]."""

    rank = 3


class DepthwiseConv1D(_DepthwiseConv):
    """One filter set per channel. Its `kernel` is [width, channels, multiplier]."""

    rank = 1


class DepthwiseConv2D(_DepthwiseConv):
    """One filter set per channel. Its `kernel` is [height, width, channels, multiplier]."""

    rank = 2


class DepthwiseConv3D(_DepthwiseConv):
    """One filter set per channel. Its `kernel` is [depth, height, width, channels, multiplier]."""

    rank = 3


class SeparableConv1D(_SeparableConv):
    """A depthwise convolution over [width], then a pointwise one."""

    rank = 1


class SeparableConv2D(_SeparableConv):
    """A depthwise convolution over [height, width], then a pointwise one."""

    rank = 2


class SeparableConv3D(_SeparableConv):
    """A depthwise convolution over [depth, height, width], then a pointwise one."""

    rank = 3
