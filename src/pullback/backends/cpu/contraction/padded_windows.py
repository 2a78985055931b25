"""The terms of a convolution that fall in its padding, which the microkernel skips.

They are a sixth of a 3x3 convolution on a 7x7 image. If all elements of a register tile share a
window, its reduction loop is restricted to the indices that are in bounds.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.core.tuples import partition
from pullback.expr.nodes import IterVar
from pullback.loops.ir import Value


class PaddedWindow(NamedTuple):
    """An operand's index `dilation * reduction_axis + stride * spatial_axis + offset`, which is in
    the padding unless it is in `range(size)`.
    """

    reduction_axis: IterVar
    dilation: int
    spatial_axis: IterVar
    stride: int
    offset: int
    size: int

    def estimate_padding_fraction(self) -> float:
        """Return the fraction of the terms that are in the padding: a triangle at each end."""
        index = self.reduction_axis.index * self.dilation + self.spatial_axis.index * self.stride
        pad_widths = -index.low - self.offset, index.high + self.offset - (self.size - 1)
        dilation, stride = abs(self.dilation), abs(self.stride)
        term_count = sum(n * (n + max(dilation, stride)) for n in pad_widths if n > 0) / 2
        extents = self.reduction_axis.extent * self.spatial_axis.extent
        return min(term_count / (dilation * stride * extents), 0.5)

    def emit_bounds(self, origins: Mapping[IterVar, Value]) -> tuple[Value, Value]:
        """Return the range of the reduction axis that is in bounds, relative to its origin."""
        index = (
            origins[self.reduction_axis] * self.dilation
            + origins[self.spatial_axis] * self.stride
            + self.offset
        )
        if self.dilation < 0:
            index = self.size - 1 - index
        step = abs(self.dilation)
        first, end = (
            index.builder.op("max", n + step - 1 - index, 0) / step for n in (0, self.size)
        )
        return first, end


def find_padded_windows(
    operands: Collection[ContractionOperand], reduction_axes: Collection[IterVar]
) -> dict[PaddedWindow, float]:
    """Return the windows with enough padding to justify run-time loop bounds, and its fraction."""
    fractions = {}
    for operand in operands:
        for index, size in zip(operand.indices, operand.shape):
            match partition([c in reduction_axes for c, _ in index.terms], index.terms):
                case [(IterVar() as position, stride)], [(IterVar() as tap, dilation)]:
                    window = PaddedWindow(tap, dilation, position, stride, index.offset, size)
                    fractions[window] = window.estimate_padding_fraction()
    return {x: f for x, f in fractions.items() if f >= tuning.MIN_SKIPPED_PADDING_FRACTION}


def select_shared_windows(
    windows: Collection[PaddedWindow], tiled_axes: Collection[IterVar]
) -> tuple[PaddedWindow, ...]:
    """Return the `windows` that are the same for all elements of a tile along `tiled_axes`."""
    return tuple(
        x
        for x in windows
        if x.reduction_axis not in tiled_axes and x.spatial_axis not in tiled_axes
    )
