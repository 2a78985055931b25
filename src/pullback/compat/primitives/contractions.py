"""Matrix products and convolutions, both of which are `Contract` in pullback, and the FFT."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pullback import lax
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
)
from pullback.compat.primitives.shapes import bind_rev
from pullback.core.array import Array
from pullback.primitives.contraction import Contract, WindowConstraint
from pullback.primitives.fourier import Fourier
from pullback.primitives.shapes import reshape, transpose


def _apply_dot_general(
    x: Array, y: Array, preferred_element_type: Any = None, **params: Any
) -> Array:
    is_default = preferred_element_type is not None and preferred_element_type == x.dtype == y.dtype
    preferred = None if is_default else preferred_element_type  # The default is never narrowed.
    return lax.dot_general(x, y, preferred_element_type=preferred, **params)


define_from_module(lax, "conv_general_dilated fft")
define_primitive("dot_general", _apply_dot_general)


@export_rule(Contract)
def _export_contract(op: Contract, x: Array, y: Array) -> Array | None:
    if op.window_constraints:
        return _export_convolution(op, x, y)
    batch = [label for label in op.out if label in op.lhs and label in op.rhs]
    contracted = [label for label in op.lhs if label not in op.out]
    result = PRIMITIVES["dot_general"].bind(
        x, y,
        dimension_numbers=tuple(
            (_find_axes(op.lhs, labels), _find_axes(op.rhs, labels))
            for labels in (contracted, batch)
        ),
        precision=_get_precision(op), preferred_element_type=x.dtype, out_sharding=None,
    )  # fmt: skip
    free = [label for label in op.lhs + op.rhs if label not in batch + contracted]
    return transpose(result, _find_axes(batch + free, op.out))


def _get_precision(op: Contract) -> Any:
    return (lax.Precision.DEFAULT,) * 2 if op.reduced_precision else None


def _find_axes(array_labels: Sequence[int], labels: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(array_labels.index, labels))


def _orient_window(op: Contract, constraint: WindowConstraint) -> WindowConstraint:
    """Return `constraint` in the order (lhs, rhs, result), with a positive last factor."""
    terms = sorted(
        zip(constraint.labels, constraint.factors),
        key=lambda term: (term[0] in op.out, term[0] in op.rhs),
    )
    (a, b, c), (p, q, r) = zip(*terms)
    sign = 1 if r > 0 else -1
    return WindowConstraint((a, b, c), (sign * p, sign * q, sign * r), sign * constraint.total)


def _export_convolution(op: Contract, x: Array, kernel: Array) -> Array | None:
    """Bind a convolution, whose equation is `stride * out + dilation * tap - base * in == low`."""
    windows = [_orient_window(op, constraint) for constraint in op.window_constraints]
    if 0 in op.extents or any(0 in window.factors for window in windows):
        return None
    if all(window.factors[0] > 0 > window.factors[1] for window in windows):
        return _export_convolution(replace(op, lhs=op.rhs, rhs=op.lhs), kernel, x)

    padding = []
    for window in windows:
        size, tap_count, output_size = op.get_shape(window.labels)
        (base, dilation, stride), low = window.factors, window.total
        if base > 0:  # Reversing an axis negates its factor.
            x, low = bind_rev(x, [op.lhs.index(window.labels[0])]), low - base * (size - 1)
        if dilation < 0:
            kernel = bind_rev(kernel, [op.rhs.index(window.labels[1])])
            low -= dilation * (tap_count - 1)
        span = (output_size - 1) * stride + (tap_count - 1) * abs(dilation)
        min_high = span - (size - 1) * abs(base) - low
        padding.append((low, min(max(low, min_high), min_high + stride - 1)))

    groups = [label for label in op.out if label in op.lhs and label in op.rhs]
    batch = [label for label in op.out if label in op.lhs and label not in groups]
    outputs = [label for label in op.out if label in op.rhs and label not in groups]
    inputs = [label for label in op.lhs if label in op.rhs and label not in groups]
    lhs_axes, rhs_axes, out_axes = (
        [*leading, *[[window.labels[i]] for window in windows]]
        for i, leading in enumerate(
            [(batch, groups + inputs), (groups + outputs, inputs), (batch, groups + outputs)]
        )
    )
    lhs_order, lhs_shape, lhs_spec = _plan_merged_axes(op, op.lhs, lhs_axes)
    rhs_order, rhs_shape, rhs_spec = _plan_merged_axes(op, op.rhs, rhs_axes)
    out_order, _, out_spec = _plan_merged_axes(op, op.out, out_axes)
    bases, dilations, strides = zip(*[map(abs, window.factors) for window in windows])
    result = PRIMITIVES["conv_general_dilated"].bind(
        reshape(transpose(x, _find_axes(op.lhs, lhs_order)), lhs_shape),
        reshape(transpose(kernel, _find_axes(op.rhs, rhs_order)), rhs_shape),
        window_strides=strides, padding=tuple(padding), lhs_dilation=bases, rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(lhs_spec, rhs_spec, out_spec),
        feature_group_count=math.prod(op.get_shape(tuple(groups))), batch_group_count=1,
        precision=_get_precision(op), preferred_element_type=None, out_sharding=None,
    )  # fmt: skip
    return transpose(reshape(result, op.get_shape(out_order)), _find_axes(out_order, op.out))


def _plan_merged_axes(
    op: Contract, labels: Sequence[int], axes: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], list[int], tuple[int, ...]]:
    """Plan to merge the `labels` of an array into `axes`, with as little transposition as possible.

    Return the order to transpose the labels to, the merged shape, and the index of each of `axes`.
    """
    order = sorted(range(len(axes)), key=lambda i: _find_axes(labels, axes[i]))
    return (
        tuple(label for i in order for label in axes[i]),
        [math.prod(op.get_shape(tuple(axes[i]))) for i in order],
        _find_axes(order, range(len(axes))),
    )


@export_rule(Fourier)
def _export_fourier(op: Fourier, x: Array) -> Array | None:
    if op.norm != "backward" or len(op.axes) > 3:
        return None
    order = [*[axis for axis in range(x.ndim) if axis not in op.axes], *op.axes]
    result = PRIMITIVES["fft"].bind(
        transpose(x, order), fft_type=lax.FftType[op.kind.upper()], fft_lengths=op.lengths
    )
    return transpose(result, _find_axes(order, range(x.ndim)))
