"""Sliding-window geometry for convolution and pooling: size, stride, dilation and padding."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.lax.operands import parse_per_axis_ints
from pullback.primitives.slices import take_range

__all__ = ["padtype_to_pads"]

type PaddingPair = tuple[int, int]
type Padding = str | Sequence[Sequence[int]]
type Combiner = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def compute_dilated_size(size: int, dilation: int) -> int:
    """Return the extent of `size` elements that are spaced `dilation` apart."""
    return max((size - 1) * dilation + 1, 0)


@frozen
class WindowDimension:
    """One axis of a sliding window: `window_size` elements, over an input of `size` elements.

    The input is first dilated by `base_dilation`, and then padded. Negative padding crops it.
    """

    size: int
    window_size: int
    stride: int = 1
    padding: PaddingPair = (0, 0)
    base_dilation: int = 1
    window_dilation: int = 1

    @property
    def padded_size(self) -> int:
        return compute_dilated_size(self.size, self.base_dilation) + sum(self.padding)

    @property
    def dilated_window_size(self) -> int:
        return compute_dilated_size(self.window_size, self.window_dilation)

    @property
    def output_size(self) -> int:
        """The number of window positions."""
        return (
            max((self.padded_size - self.dilated_window_size) // self.stride + 1, 0)
            if self.padded_size > 0
            else 0
        )


def padtype_to_pads(
    in_shape: Sequence[int],
    window_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str,
) -> list[PaddingPair]:
    """The (low, high) padding of each axis that "VALID", "SAME" or "SAME_LOWER" stands for."""
    name = padding.upper()
    if name not in ("VALID", "SAME", "SAME_LOWER"):
        fix = "Use 'VALID', 'SAME', 'SAME_LOWER', or a (low, high) pair for each axis."
        raise make_error(RuntimeError, f"{padding!r} is not a kind of padding.", fix=fix)
    if not len(in_shape) == len(window_shape) == len(window_strides):
        arguments = f"{in_shape}, {window_shape} and {window_strides}"
        raise make_error(
            ValueError, f"Each axis needs a size, a window and a stride, but got {arguments}."
        )
    if min(window_strides, default=1) < 1:
        raise make_error(ValueError, f"Strides must be 1 or more, but got {window_strides}.")
    pairs = []
    for size, window_size, stride in zip(in_shape, window_shape, window_strides, strict=True):
        output_size = -(-size // stride)
        total = (
            0 if name == "VALID" else int(max((output_size - 1) * stride + window_size - size, 0))
        )
        smaller_half, larger_half = total // 2, total - total // 2
        pairs.append(
            (larger_half, smaller_half) if name == "SAME_LOWER" else (smaller_half, larger_half)
        )
    return pairs


def parse_window_dimensions(
    function_name: str,
    sizes: Sequence[int],
    window_sizes: Sequence[int],
    strides: Any,
    padding: Padding,
    base_dilation: Any = None,
    window_dilation: Any = None,
    axes: str = "axes",
) -> list[WindowDimension]:
    """Validate the user's window arguments, and return a `WindowDimension` for each of `sizes`."""
    axis_count = len(sizes)
    strides = parse_per_axis_ints(
        function_name, "window_strides", strides, axis_count, axes_description=axes
    )
    base_dilations = parse_per_axis_ints(
        function_name, "the input's dilation", base_dilation, axis_count, axes_description=axes
    )
    window_dilations = parse_per_axis_ints(
        function_name, "the window's dilation", window_dilation, axis_count, axes_description=axes
    )
    if isinstance(padding, str):
        padding = padtype_to_pads(
            sizes, list(map(compute_dilated_size, window_sizes, window_dilations)), strides, padding
        )
    try:
        pairs = [(operator.index(low), operator.index(high)) for low, high in padding]
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or len(pairs) != axis_count:
        message = (
            f"lax.{function_name} needs (low, high) padding for each of {axis_count} {axes}, not "
            f"{padding}."
        )
        raise make_error(
            ValueError, message, fix=f"Write 'SAME', 'VALID', or {[(1, 1)] * axis_count}."
        )
    return list(
        map(WindowDimension, sizes, window_sizes, strides, pairs, base_dilations, window_dilations)
    )


def combine_windows(
    combine: Combiner, arrays: Sequence[Array], axis: int, dimension: WindowDimension
) -> list[Array]:
    """Reduce each window along `axis` with `combine`, in order. `arrays` are already padded.

    A window of 2n elements is a window of n pairs, and overlapping windows reuse their pairs. So
    the program size and the work per element are logarithmic in the window size.
    """

    def slice_strided(source: Sequence[Array], first: int, step: int, count: int) -> list[Array]:
        return [take_range(x, axis, range(first, first + step * count, step)) for x in source]

    def reduce_windows(
        source: Sequence[Array], window_size: int, stride: int, dilation: int
    ) -> list[Array]:
        if window_size == 1:
            return slice_strided(source, 0, stride or 1, dimension.output_size)
        pair_count, is_odd = divmod(window_size, 2)
        pair_dilation = 2 * dilation if pair_count > 1 else 0
        step = math.gcd(stride, pair_dilation) or 1  # Pairs are needed at multiples of this only.
        count = (
            (dimension.output_size - 1) * stride + (pair_count - 1) * pair_dilation
        ) // step + 1
        pairs = combine(
            slice_strided(source, 0, step, count), slice_strided(source, dilation, step, count)
        )
        totals = reduce_windows(pairs, pair_count, stride // step, pair_dilation // step)
        if is_odd:
            return combine(
                totals,
                slice_strided(
                    source, (window_size - 1) * dilation, stride or 1, dimension.output_size
                ),
            )
        return totals

    return reduce_windows(
        arrays,
        dimension.window_size,
        dimension.stride if dimension.output_size > 1 else 0,
        dimension.window_dilation,
    )
