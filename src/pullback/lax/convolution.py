"""Convolution, as one contraction.

Each spatial axis is a `WindowConstraint` between the input, the kernel and the result, which holds
the stride, the padding and both dilations. Groups are one more axis, on all three arrays. So
nothing is ever padded, dilated or transposed in memory, and derivatives and `vmap` need no rules
here.
"""

from collections.abc import Sequence
from typing import Any

from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.tuples import invert_permutation, take_items
from pullback.core.types import Shape, as_integer, as_integers
from pullback.eager.trace_cache import cache_trace
from pullback.lax.conv_dimensions import (
    ConvDimensionNumbers,
    ConvGeneralDilatedDimensionNumbers,
    check_channels,
    conv_dimension_numbers,
    make_channels_last_layout,
)
from pullback.lax.operands import as_same_dtype, describe_argument
from pullback.lax.precision import PrecisionLike, apply_contraction
from pullback.lax.window_geometry import Padding, WindowDimension, parse_window_dimensions
from pullback.primitives.contraction import Contract, Labels, WindowConstraint
from pullback.primitives.shapes import reshape
from pullback.primitives.slices import reverse

__all__ = [
    "conv", "conv_general_dilated", "conv_general_shape_tuple", "conv_shape_tuple",
    "conv_transpose", "conv_transpose_shape_tuple", "conv_with_general_padding",
]  # fmt: skip


@cache_trace
def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Slide the kernel `rhs`, unflipped, over the input `lhs`, along any number of spatial axes.

    `padding` is "VALID", "SAME", "SAME_LOWER", or a (low, high) pair for each spatial axis, where
    a negative number crops. `dimension_numbers` gives the layouts of the input, the kernel and the
    result; the default is ("NCHW", "OIHW", "NCHW"). With groups, each block of the kernel's output
    channels sees one block of the input's channels, or of its batch.
    """
    function_name = "conv_general_dilated"
    x, kernel = as_same_dtype(function_name, lhs, rhs)
    dim_numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    groups, batch_groups = as_integer(feature_group_count), as_integer(batch_group_count)
    check_channels(lhs, rhs, dim_numbers, dimension_numbers, groups, batch_groups)
    axes = _make_spatial_axes(
        function_name,
        x.shape,
        kernel.shape,
        dim_numbers,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
    )
    if isinstance(padding, str) and any(axis.base_dilation > 1 for axis in axes):
        message = f"With lhs_dilation, padding={padding!r} is ambiguous."
        raise make_error(
            ValueError, message, fix="Give (low, high) pairs, or use lax.conv_transpose."
        )
    if any(axis.padded_size < 0 for axis in axes):
        message = f"The padding {padding} crops more than the size of a spatial axis."
        raise make_error(ValueError, message, describe_argument(lhs, "the input"))

    batch = x.shape[dim_numbers.lhs_spec[0]] // batch_groups
    out_channels, in_channels = take_items(kernel.shape, dim_numbers.rhs_spec[:2])
    contract = _build_contraction(
        dim_numbers, axes, batch, out_channels, in_channels, groups, batch_groups
    )
    x, kernel = (
        reshape(x, contract.get_shape(contract.lhs)),
        reshape(kernel, contract.get_shape(contract.rhs)),
    )
    result = apply_contraction(contract, x, kernel, precision, preferred_element_type)
    return reshape(result, _compute_result_shape(dim_numbers, batch, out_channels, axes))


def _build_contraction(
    dim_numbers: ConvDimensionNumbers,
    axes: Sequence[WindowDimension],
    batch: int,
    out_channels: int,
    in_channels: int,
    groups: int,
    batch_groups: int,
) -> Contract:
    """Return the convolution as a `Contract`, with each grouped axis split into (group, index)."""
    extents: list[int] = []

    def add_label(extent: int) -> Labels:
        extents.append(extent)
        return (len(extents) - 1,)

    n, i, o = (
        add_label(batch),
        add_label(in_channels),
        add_label(out_channels // (groups * batch_groups)),
    )
    g, b = (add_label(count) if count > 1 else () for count in (groups, batch_groups))
    lhs, rhs, out, window_constraints = [b + n, g + i], [g + b + o, i], [n, g + b + o], []
    for axis in axes:
        for labels, extent in (lhs, axis.size), (rhs, axis.window_size), (out, axis.output_size):
            labels.append(add_label(extent))
        factors = -axis.base_dilation, axis.window_dilation, axis.stride
        window_constraints.append(
            WindowConstraint((lhs[-1][0], rhs[-1][0], out[-1][0]), factors, axis.padding[0])
        )
    x, kernel, result = (
        sum(take_items(labels, invert_permutation(spec)), ())
        for labels, spec in zip((lhs, rhs, out), dim_numbers)
    )
    return Contract(tuple(extents), x, kernel, result, tuple(window_constraints))


def _compute_result_shape(
    dim_numbers: ConvDimensionNumbers,
    batch: int,
    out_channels: int,
    axes: Sequence[WindowDimension],
) -> Shape:
    return take_items(
        [batch, out_channels, *[axis.output_size for axis in axes]],
        invert_permutation(dim_numbers.out_spec),
    )


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`conv_general_dilated` in the default layouts, with no dilation and no groups."""
    return conv_with_general_padding(
        lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type
    )


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`conv_general_dilated` in the default layouts, with no groups."""
    return conv_general_dilated(
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation,
        precision=precision, preferred_element_type=preferred_element_type,
    )  # fmt: skip


def _compute_transpose_padding(
    axes: Sequence[WindowDimension], padding: Padding, is_forward_padding: bool = False
) -> list[tuple[int, int]]:
    """Return the (low, high) padding of the dilated input of a transposed convolution.

    If `is_forward_padding`, explicit pairs in `padding` are those of the forward convolution.
    """
    if not isinstance(padding, str):
        if is_forward_padding:
            return [
                (a.dilated_window_size - 1 - a.padding[0], a.dilated_window_size - 1 - a.padding[1])
                for a in axes
            ]
        return [axis.padding for axis in axes]
    if padding.upper() == "VALID":
        return [
            (axis.dilated_window_size - 1, max(axis.dilated_window_size, axis.stride) - 1)
            for axis in axes
        ]
    if padding.upper() == "SAME":
        lows = [
            min((axis.dilated_window_size + axis.stride - 1) // 2, axis.dilated_window_size - 1)
            for axis in axes
        ]
        return [
            (low, axis.dilated_window_size + axis.stride - 2 - low) for low, axis in zip(lows, axes)
        ]
    message = f"A transposed convolution cannot have padding={padding!r}."
    raise make_error(ValueError, message, fix="Use 'SAME', 'VALID', or (low, high) pairs.")


def _make_spatial_axes(
    function_name: str,
    lhs: Sequence[int],
    rhs: Sequence[int],
    dim_numbers: ConvDimensionNumbers,
    strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
) -> list[WindowDimension]:
    sizes, taps = (
        take_items(lhs, dim_numbers.lhs_spec[2:]),
        take_items(rhs, dim_numbers.rhs_spec[2:]),
    )
    if strides is not None and len(strides := as_integers(strides)) != len(sizes):
        requirement = f"`window_strides` for each of {len(sizes)} spatial axes"
        raise make_error(ValueError, f"lax.{function_name} needs {requirement}, but got {strides}.")
    return parse_window_dimensions(
        function_name, sizes, taps, strides, padding, lhs_dilation, rhs_dilation, "spatial axes"
    )


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    use_consistent_padding: bool = False,
) -> Array:
    """A convolution that upsamples its input by `strides`. The default layouts are channels-last.

    With `transpose_kernel` it is the transpose of the convolution that has the same kernel. Pairs
    in `padding` pad the dilated input, or with `use_consistent_padding` are the forward padding.
    """
    function_name = "conv_transpose"
    x, kernel = as_same_dtype(function_name, lhs, rhs)
    layouts = make_channels_last_layout(x.ndim) if dimension_numbers is None else dimension_numbers
    dim_numbers = conv_dimension_numbers(x.shape, kernel.shape, layouts)
    axes = _make_spatial_axes(
        function_name, x.shape, kernel.shape, dim_numbers, strides, padding, None, rhs_dilation
    )
    pairs = _compute_transpose_padding(axes, padding, use_consistent_padding)
    if transpose_kernel:
        output_dim, input_dim, *spatial_dims = dim_numbers.rhs_spec
        rhs, layouts = (
            reverse(kernel, spatial_dims),
            dim_numbers._replace(rhs_spec=(input_dim, output_dim, *spatial_dims)),
        )
    return conv_general_dilated(
        lhs, rhs, [1] * len(axes), pairs, strides, rhs_dilation, layouts,
        precision=precision, preferred_element_type=preferred_element_type,
    )  # fmt: skip


def conv_general_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers,
) -> Shape:
    """The shape of a convolution's result."""
    dim_numbers = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    axes = _make_spatial_axes(
        "conv_shape_tuple", lhs_shape, rhs_shape, dim_numbers, window_strides, padding
    )
    batch, out_channels = lhs_shape[dim_numbers.lhs_spec[0]], rhs_shape[dim_numbers.rhs_spec[0]]
    return _compute_result_shape(dim_numbers, batch, out_channels, axes)


def conv_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    strides: Sequence[int],
    pads: Padding,
    batch_group_count: int = 1,
) -> Shape:
    """The shape of a convolution's result, in the default layouts."""
    if as_integer(batch_group_count) < 1:
        raise make_error(
            ValueError, f"batch_group_count must be 1 or more, not {batch_group_count}."
        )
    batch, *others = conv_general_shape_tuple(lhs_shape, rhs_shape, strides, pads, None)
    return batch // batch_group_count, *others


def conv_transpose_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers,
) -> Shape:
    """The shape of the result of `conv_transpose`."""
    dim_numbers = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    axes = _make_spatial_axes(
        "conv_transpose", lhs_shape, rhs_shape, dim_numbers, window_strides, padding
    )
    pairs = _compute_transpose_padding(axes, padding)
    axes = [
        WindowDimension(a.size, a.window_size, 1, pair, base_dilation=a.stride)
        for a, pair in zip(axes, pairs)
    ]
    batch, out_channels = lhs_shape[dim_numbers.lhs_spec[0]], rhs_shape[dim_numbers.rhs_spec[0]]
    return _compute_result_shape(dim_numbers, batch, out_channels, axes)
