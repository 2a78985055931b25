"""Convolution with PyTorch's arguments and layouts, for any number of spatial axes.

An input is [batch, channels, *spatial], or one example without the batch axis.
"""

from collections.abc import Sequence

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, get_display_name, make_error
from pullback.core.types import as_integers, format_shape
from pullback.lax.window_geometry import WindowDimension, compute_dilated_size
from pullback.primitives.promotion import promote

__all__ = ["conv", "conv_transpose"]

type Sizes = int | Sequence[int]
"""One number for all the spatial axes, or one for each."""


def expand_spatial_argument(
    function_name: str, name: str, value: Sizes, count: int, minimum: int = 1
) -> tuple[int, ...]:
    """Validate `value`, the argument for `name`, and expand it to `count` spatial axes."""
    try:
        sizes = as_integers(value)
    except TypeError:
        raise make_error(
            TypeError, f"{function_name} needs integers for `{name}`, but got {value!r}."
        ) from None
    if len(sizes) not in (1, count) or min(sizes, default=minimum) < minimum:
        message = (
            f"{function_name} has {name}={value}, for {count} spatial "
            f"ax{'i' if count == 1 else 'e'}s."
        )
        raise make_error(
            ValueError, message, fix=f"Give one number or {count}, each {minimum} or more."
        )
    return sizes * count if len(sizes) == 1 else sizes


def _make_dimension_numbers(count: int) -> lax.ConvDimensionNumbers:
    return lax.ConvDimensionNumbers(*[tuple(range(count + 2))] * 3)


def _prepare_operands(
    function_name: str, input: ArrayLike, weight: ArrayLike, groups: int, transposed: bool
) -> tuple[Array, Array]:
    """Validate and promote `input` and `weight`, and give `input` a batch axis."""
    x, w = promote(function_name, input, weight)
    layout = "[in, out / groups, *kernel]" if transposed else "[out, in / groups, *kernel]"
    types = x.aval, w.aval

    def make_operand_error(message: str, fix: str = "") -> Exception:
        first = get_display_name(input, "the input"), types[0], "[batch, in, *spatial]"
        second = get_display_name(weight, "the weight"), types[1], layout
        return make_error(ValueError, message, first, second, fix=fix)

    if w.ndim < 2 or w.ndim - x.ndim not in (0, 1):
        raise make_operand_error(
            f"{function_name} needs an input with the weight's number of axes, or one fewer."
        )
    if groups < 1 or w.shape[0] % groups:
        raise make_operand_error(
            f"{function_name} has {groups=}, which must divide the weight's {w.shape[0]} rows."
        )
    x = x if x.ndim == w.ndim else x[None]
    expected = w.shape[0] if transposed else w.shape[1] * groups
    if x.shape[1] != expected:
        fix = "Its channels seem to be last: move them with jnp.moveaxis(x, -1, 1)."
        message = (
            f"The input of {function_name} has {x.shape[1]} channels, "
            f"but with groups={groups} the weight expects {expected}."
        )
        raise make_operand_error(message, fix if x.shape[-1] == expected else "")
    return x, w


def _finalize_output(
    function_name: str, y: Array, bias: ArrayLike | None, input: ArrayLike
) -> Array:
    """Add `bias` to `y`, and remove the batch axis if `input` has none."""
    if bias is not None:
        b = as_array(bias, function_name)
        if b.shape != y.shape[1:2]:
            message = (
                f"{function_name} needs a bias of shape [{y.shape[1]}], one for each output "
                "channel."
            )
            raise make_error(ValueError, message, describe_operand(b, "the bias"))
        y = y + b.reshape(1, b.size, *[1] * (y.ndim - 2))
    return y if jnp.ndim(input) == y.ndim else y[0]


def check_window_size(function_name: str, axes: Sequence[WindowDimension]) -> None:
    """Raise if a window is larger than its padded input, where `lax` returns an empty array."""
    if any(axis.output_size == 0 for axis in axes):
        window, sizes = (
            format_shape(s) for s in zip(*[(a.dilated_window_size, a.padded_size) for a in axes])
        )
        message = (
            f"In {function_name}, the window spans {window}, but the padded input only {sizes}."
        )
        raise make_error(ValueError, message, fix="Pad more, or use a smaller window or dilation.")


def conv(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Array:  # fmt: skip
    """Slide `weight`, of shape [out, in / groups, *kernel], over `input`, and add `bias`.

    `padding` is how many zeros go on each side, or "valid", or with a stride of 1 "same".

    >>> conv(pnp.ones((8, 6, 10)), pnp.ones((4, 3, 5)), padding="same", groups=2).shape
    (8, 4, 10)
    """
    x, w = _prepare_operands("conv", input, weight, groups, transposed=False)
    count, taps = w.ndim - 2, w.shape[2:]
    strides = expand_spatial_argument("conv", "stride", stride, count)
    dilations = expand_spatial_argument("conv", "dilation", dilation, count)
    if not isinstance(padding, str):
        pairs = [
            (p, p) for p in expand_spatial_argument("conv", "padding", padding, count, minimum=0)
        ]
    elif padding == "valid" or (padding == "same" and max(strides, default=1) == 1):
        pairs = lax.padtype_to_pads(
            x.shape[2:], list(map(compute_dilated_size, taps, dilations)), strides, padding
        )
    else:
        fix = "Give numbers, 'valid', or with stride=1 'same'."
        raise make_error(ValueError, f"conv cannot have {padding=} with {stride=}.", fix=fix)
    check_window_size(
        "conv",
        list(map(WindowDimension, x.shape[2:], taps, strides, pairs, [1] * count, dilations)),
    )
    y = lax.conv_general_dilated(
        x, w, strides, pairs, None, dilations, _make_dimension_numbers(count), groups
    )
    return _finalize_output("conv", y, bias, input)


def conv_transpose(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, stride: Sizes = 1,
    padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Array:  # fmt: skip
    """The transpose of `conv` with the same arguments, so `weight` is [in, out / groups, *kernel].

    A strided `conv` maps several input sizes to one output size. `output_padding` selects which of
    them the result has.
    """
    function_name = "conv_transpose"
    x, w = _prepare_operands(function_name, input, weight, groups, transposed=True)
    count, (inputs, outputs, *taps) = w.ndim - 2, w.shape
    strides = expand_spatial_argument(function_name, "stride", stride, count)
    dilations = expand_spatial_argument(function_name, "dilation", dilation, count)
    crops = expand_spatial_argument(function_name, "padding", padding, count, minimum=0)
    extras = expand_spatial_argument(
        function_name, "output_padding", output_padding, count, minimum=0
    )
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations)):
        message = (
            f"{function_name} needs {output_padding=} to be less than {stride=} or {dilation=}."
        )
        raise make_error(ValueError, message)
    lows = [
        tap_dilation * (tap - 1) - crop for tap_dilation, tap, crop in zip(dilations, taps, crops)
    ]
    pairs = [(low, low + extra) for low, extra in zip(lows, extras)]
    if any(
        a.output_size == 0
        for a in map(WindowDimension, x.shape[2:], taps, [1] * count, pairs, strides, dilations)
    ):
        message = f"In {function_name}, {padding=} crops the whole result away."
        raise make_error(
            ValueError, message, describe_operand(x, "the input"), describe_operand(w, "the weight")
        )
    w = w.reshape(groups, inputs // groups, outputs, *taps).swapaxes(1, 2)
    w = lax.rev(w.reshape(groups * outputs, inputs // groups, *taps), range(2, count + 2))
    y = lax.conv_general_dilated(
        x, w, [1] * count, pairs, strides, dilations, _make_dimension_numbers(count), groups
    )
    return _finalize_output(function_name, y, bias, input)
