"""Windowed reductions, patch extraction and locally connected convolution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import invert_permutation, take_items
from pullback.core.types import Shape, format_shape
from pullback.expr import scalar_ops
from pullback.lax.conv_dimensions import ConvGeneralDilatedDimensionNumbers, conv_dimension_numbers
from pullback.lax.operands import as_same_dtype, describe_argument, parse_per_axis_ints
from pullback.lax.precision import PrecisionLike, apply_contraction, parse_precision
from pullback.lax.reductions import UserReduction
from pullback.lax.shapes import pad
from pullback.lax.window_geometry import (
    Padding,
    WindowDimension,
    combine_windows,
    parse_window_dimensions,
)
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert, scalar_like, select
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import COMBINERS
from pullback.primitives.shapes import broadcast_to, iota, reshape, transpose

__all__ = [
    "conv_general_dilated_local", "conv_general_dilated_patches", "reduce_window",
    "reduce_window_shape_tuple",
]  # fmt: skip


def _pad_and_dilate(x: Array, value: Array, axes: Sequence[WindowDimension]) -> Array:
    return pad(x, value, [(*axis.padding, axis.base_dilation - 1) for axis in axes])


def _get_pooling_combiner(op: str) -> Callable[[Array, Array], Array]:
    """Return the combiner for `op`. On a tie, the first element receives the whole gradient."""

    def select_extremum(a: Array, b: Array) -> Array:
        prefers_b = b > a if op == "max" else b < a
        return select(prefers_b | (b != b) if dtypes.is_inexact(b.dtype) else prefers_b, b, a)

    return select_extremum if op in ("max", "min") else COMBINERS[op]


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """`reduce` over each position of a sliding window. With `lax.max` it is max pooling.

    A `computation` that is not a `lax` function sees `init_value` in the padding, so that should
    be its identity. Unlike in JAX, every computation and dilation can be differentiated.
    """
    reduction = UserReduction.from_arguments("reduce_window", operand, init_value, computation)
    x, initial = reduction.arrays[0], reduction.initial
    window = parse_per_axis_ints("reduce_window", "window_dimensions", window_dimensions, x.ndim)
    axes = parse_window_dimensions(
        "reduce_window", x.shape, window, window_strides, padding, base_dilation, window_dilation
    )
    if 0 in (shape := [axis.output_size for axis in axes]):
        return reduction.structure.unflatten([broadcast_to(value, shape) for value in initial])
    op = reduction.op
    fills = [scalar_like(x, scalar_ops.get_identity(op, x.dtype))] if op else initial
    totals = [_pad_and_dilate(array, fill, axes) for array, fill in zip(reduction.arrays, fills)]
    combine = (
        (lambda a, b: [_get_pooling_combiner(op)(a[0], b[0])]) if op else reduction.combine_elements
    )
    for axis_index in reversed(range(x.ndim)):  # Last axis first, to combine in row-major order.
        totals = combine_windows(combine, totals, axis_index, axes[axis_index])
    return (
        _get_pooling_combiner(op)(totals[0], initial[0])
        if op
        else reduction.finalize_result(totals)
    )


def reduce_window_shape_tuple(
    operand_shape: Sequence[int],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Shape:
    """The shape of the result of `reduce_window`."""
    function_name = "reduce_window_shape_tuple"
    window = parse_per_axis_ints(
        function_name, "window_dimensions", window_dimensions, len(operand_shape)
    )
    axes = parse_window_dimensions(
        function_name,
        operand_shape,
        window,
        window_strides,
        padding,
        base_dilation,
        window_dilation,
    )
    return tuple(axis.output_size for axis in axes)


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """Extract the input patch at each window position into the channel axis (im2col)."""
    parse_precision(precision)
    function_name = "conv_general_dilated_patches"
    x = as_array(lhs, f"lax.{function_name}")
    dim_numbers = conv_dimension_numbers(x.shape, (1, 1, *filter_shape), dimension_numbers)
    x = transpose(x, dim_numbers.lhs_spec)
    batch, channels, *sizes = x.shape
    window_sizes = parse_per_axis_ints(function_name, "filter_shape", filter_shape, len(sizes))
    axes = parse_window_dimensions(
        function_name, sizes, window_sizes, window_strides, padding, lhs_dilation, rhs_dilation
    )
    x = _pad_and_dilate(
        x, scalar_like(x, 0), [WindowDimension(batch, 1), WindowDimension(channels, 1), *axes]
    )

    spatial_rank = len(axes)
    index_rank = 2 + 2 * spatial_rank  # Batch, channel, window and output axes.
    starts = [iota(batch, 0, index_rank), iota(channels, 1, index_rank)]
    for i, axis in enumerate(axes, 2):
        window_offset, output_index = (
            iota(axis.window_size, i, index_rank),
            iota(axis.output_size, i + spatial_rank, index_rank),
        )
        starts.append(window_offset * axis.window_dilation + output_index * axis.stride)
    patches = Gather(tuple(range(x.ndim)), (1,) * x.ndim)(x, *starts)
    patches = reshape(
        patches, (batch, channels * math.prod(window_sizes), *[a.output_size for a in axes])
    )
    if preferred_element_type is not None:
        patches = convert(patches, resolve_dtype(preferred_element_type))
    return transpose(patches, invert_permutation(dim_numbers.out_spec))


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
) -> Array:
    """A convolution with a separate kernel for each output position.

    The spatial axes of `rhs` are the result's, and its input channels are those of the patches.
    """
    x, kernel = as_same_dtype("conv_general_dilated_local", lhs, rhs)
    dim_numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    patches = conv_general_dilated_patches(
        x, filter_shape, window_strides, padding, lhs_dilation, rhs_dilation, dim_numbers, precision
    )
    batch, patch_size, *output_sizes = take_items(patches.shape, dim_numbers.out_spec)
    extents = batch, patch_size, kernel.shape[dim_numbers.rhs_spec[0]], *output_sizes
    n, i, o, *spatial = range(len(extents))
    result_order, kernel_order = (
        invert_permutation(dim_numbers.out_spec),
        invert_permutation(dim_numbers.rhs_spec),
    )
    contract = Contract(
        extents,
        lhs=take_items([n, i, *spatial], result_order),
        rhs=take_items([o, i, *spatial], kernel_order),
        out=take_items([n, o, *spatial], result_order),
    )
    if (expected_shape := contract.get_shape(contract.rhs)) != kernel.shape:
        message = f"This local convolution needs a kernel of shape {format_shape(expected_shape)}."
        raise make_error(
            TypeError,
            message,
            describe_argument(lhs, "the input"),
            describe_argument(rhs, "the kernel"),
        )
    return apply_contraction(contract, patches, kernel, precision)
