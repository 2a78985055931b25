"""Validation of layers' size, padding and `data_format` arguments."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback.core.errors import make_error
from pullback.core.types import Shape
from pullback.lax.window_geometry import PaddingPair, WindowDimension, padtype_to_pads
from pullback.nn.convolution import check_window_size


def require_positive_int(layer_name: str, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise make_error(
            ValueError, f"{layer_name} needs a positive integer `{name}`, but got {value!r}."
        )
    return int(value)


def parse_padding(layer_name: str, padding: Any, choices: Sequence[str] = ("valid", "same")) -> str:
    if not isinstance(padding, str) or padding.lower() not in choices:
        fix = f"Use {' or '.join(map(repr, choices))}. For other amounts, jnp.pad the input."
        raise make_error(ValueError, f"{layer_name} cannot have {padding=}.", fix=fix)
    return padding.lower()


def get_channel_axis(layer_name: str, data_format: str | None) -> int:
    if data_format not in (None, "channels_last", "channels_first"):
        fix = "Use 'channels_last' or 'channels_first'."
        raise make_error(ValueError, f"{layer_name} has the unknown {data_format=}.", fix=fix)
    return 1 if data_format == "channels_first" else -1


def get_spatial_axes(rank: int, axis: int) -> tuple[int, ...]:
    """Return the `rank` spatial axes of an input whose channel axis is `axis`."""
    first = 2 if axis == 1 else 1
    return tuple(range(first, first + rank))


@functools.lru_cache(1024)
def compute_window_padding(
    layer_name: str, sizes: Shape, window: Shape, strides: Shape, padding: str
) -> tuple[PaddingPair, ...]:
    """Return the (low, high) padding of each axis. Raise if `window` exceeds the padded `sizes`."""
    if padding == "causal":
        pairs = [(window[0] - 1, 0)]
    else:
        pairs = padtype_to_pads(sizes, window, strides, padding)
    check_window_size(layer_name, list(map(WindowDimension, sizes, window, strides, pairs)))
    return tuple(pairs)


def describe_layout(rank: int, axis: int) -> str:
    """Describe, for error messages, the axes of an input whose channel axis is `axis`."""
    spatial = ["steps", "height, width", "depth, height, width"][rank - 1]
    return f"[batch, channels, {spatial}]" if axis == 1 else f"[batch, {spatial}, channels]"
