"""`pad`, which extends one axis at a time with the borders that the mode's function computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import replace_item
from pullback.core.types import as_axis, as_integer, as_integers
from pullback.eager.trace_cache import cache_trace
from pullback.numpy import elementwise, reductions
from pullback.numpy.creation import asarray
from pullback.numpy.mapping import apply_along_axis
from pullback.numpy.ranges import linspace
from pullback.numpy.shapes import broadcast_to, squeeze
from pullback.numpy.statistics import median
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert
from pullback.primitives.slices import concatenate, pad_to_ranges, reverse, take_range

__all__ = ["pad"]

type BorderFunction = Callable[[Array, int, int, bool, Any], Array]
"""`(x, axis, width, after, option)` to an array that broadcasts to the border before or after x."""


def _slice_end(x: Array, axis: int, count: int | None, from_end: bool) -> Array:
    """Return up to `count` slices from the start of `axis`, or from its end if `from_end`."""
    size = x.shape[axis]
    count = size if count is None else min(as_integer(count), size)
    return take_range(x, axis, range(size - count, size) if from_end else range(count))


def _make_constant_border(x: Array, axis: int, width: int, after: bool, value: ArrayLike) -> Array:
    return asarray(value, x.dtype)


def _make_edge_border(x: Array, axis: int, width: int, after: bool, _: None) -> Array:
    return _slice_end(x, axis, 1, after)


def _make_wrap_border(x: Array, axis: int, width: int, after: bool, _: None) -> Array:
    while x.shape[axis] < width:
        x = concatenate([x, x], axis)
    return _slice_end(x, axis, width, not after)


def _make_reflect_border(
    skip_count: int, x: Array, axis: int, width: int, after: bool, reflect_type: str
) -> Array:
    """Reflect `x` repeatedly, omitting the `skip_count` slices nearest each reflection's edge."""
    require_choice("pad", "reflect_type", reflect_type, ("even", "odd"))
    if x.shape[axis] == 1:
        return x

    def join_outward(near: Array, far: Array) -> Array:
        return concatenate([near, far] if after else [far, near], axis)

    reflection = reverse(_slice_end(x, axis, width + skip_count, after), [axis])
    reflection = _slice_end(reflection, axis, reflection.shape[axis] - skip_count, after)
    reflection = (
        2 * _slice_end(x, axis, 1, after) - reflection if reflect_type == "odd" else reflection
    )
    # The next reflection covers both `x` and this reflection.
    if remaining_width := width - reflection.shape[axis]:
        return join_outward(
            reflection,
            _make_reflect_border(
                skip_count, join_outward(x, reflection), axis, remaining_width, after, reflect_type
            ),
        )
    return reflection


def _make_ramp_border(x: Array, axis: int, width: int, after: bool, end: ArrayLike) -> Array:
    edge = squeeze(_slice_end(x, axis, 1, after), axis)
    ramp = linspace(end, edge, width, endpoint=False, dtype=x.dtype, axis=axis)
    return reverse(ramp, [axis] if after else [])


def _make_statistic_border(
    reduce: Callable[..., Array], x: Array, axis: int, width: int, after: bool, length: int | None
) -> Array:
    statistic = reduce(_slice_end(x, axis, length, after), axis, keepdims=True)
    return statistic if dtypes.is_inexact(x.dtype) else elementwise.round(statistic)


# Each mode's border function, and the name and default of its one option.
_MODES: dict[str, tuple[BorderFunction, str, Any]] = {
    "constant": (_make_constant_border, "constant_values", 0),
    "empty": (_make_constant_border, "", 0),
    "edge": (_make_edge_border, "", None),
    "wrap": (_make_wrap_border, "", None),
    "reflect": (partial(_make_reflect_border, 1), "reflect_type", "even"),
    "symmetric": (partial(_make_reflect_border, 0), "reflect_type", "even"),
    "linear_ramp": (_make_ramp_border, "end_values", 0),
    "maximum": (partial(_make_statistic_border, reductions.max), "stat_length", None),
    "minimum": (partial(_make_statistic_border, reductions.min), "stat_length", None),
    "mean": (partial(_make_statistic_border, reductions.mean), "stat_length", None),
    "median": (partial(_make_statistic_border, median), "stat_length", None),
}


def _get_nesting_depth(value: Any) -> int:
    """Return the nesting depth of sequences and axes in `value`, following first items."""
    if isinstance(value, list | tuple):
        return 1 + (_get_nesting_depth(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))


def _broadcast_pairs(name: str, value: Any, ndim: int) -> list[list[Any]]:
    """Broadcast `value` to a pair (before, after) for each axis. Its items may be traced."""

    def broadcast_items(part: Any, count: int) -> list[Any]:
        items = list(part) if _get_nesting_depth(part) else [part]
        if len(items) not in (1, count):
            message = (
                f"{name} needs a number, a pair, or a pair for each of {ndim} axes: not {value}."
            )
            raise make_error(ValueError, message)
        return items * count if len(items) == 1 else items

    return [
        broadcast_items(pair, 2)
        for pair in broadcast_items(value if _get_nesting_depth(value) > 1 else [value], ndim)
    ]


@cache_trace
def pad(
    array: ArrayLike, pad_width: Any, mode: str | Callable[..., Array] = "constant", **kwargs: Any
) -> Array:
    """`array` with borders of `pad_width`, in any of NumPy's modes.

    A callable `mode` must return the vector that it receives with its borders filled in.
    """
    x = as_array(array, "pad")
    if x.ndim == 0:
        return x
    if isinstance(pad_width, dict):
        by_axis = {
            as_axis(axis, x.ndim): _broadcast_pairs("pad_width", n, 1)[0]
            for axis, n in pad_width.items()
        }
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [as_integers(pair) for pair in _broadcast_pairs("pad_width", pad_width, x.ndim)]
    if min(map(min, widths)) < 0:
        raise make_error(
            ValueError, f"pad_width cannot be negative: {pad_width}.", fix="lax.pad can crop."
        )
    if callable(mode):
        x = pad(x, widths)
        for axis, pair in enumerate(widths):
            x = apply_along_axis(mode, axis, x, pair, axis, kwargs)
        return x
    if mode not in _MODES:
        raise make_error(
            NotImplementedError,
            f"Unknown padding mode {mode!r}.",
            fix=f"Use one of {list(_MODES)}.",
        )
    border, name, default = _MODES[mode]
    option = kwargs.pop(name, default)
    if kwargs:
        raise make_error(ValueError, f"Padding mode {mode!r} does not take {' or '.join(kwargs)}.")
    if (
        border is _make_constant_border
        and type(option) in (int, float)
        and option == 0
        and not np.signbit(option)
    ):
        ranges = [range(low, low + size) for (low, _), size in zip(widths, x.shape)]
        return pad_to_ranges(
            x, ranges, tuple(r.stop + high for r, (_, high) in zip(ranges, widths))
        )
    for axis, (pair, options) in enumerate(zip(widths, _broadcast_pairs(name, option, x.ndim))):
        if any(pair) and x.shape[axis] == 0 and border is not _make_constant_border:
            raise make_error(
                ValueError,
                f"Mode {mode!r} cannot pad the empty axis {axis}.",
                describe_operand(array, "the array"),
            )
        before, after = (
            [_broadcast_border(border(x, axis, width, is_after, option), x, axis, width)]
            if width
            else []
            for width, is_after, option in zip(pair, (False, True), options)
        )
        x = concatenate([*before, x, *after], axis)
    return x


def _broadcast_border(border: Array, x: Array, axis: int, width: int) -> Array:
    return broadcast_to(convert(border, x.dtype, x.weak_type), replace_item(x.shape, axis, width))
