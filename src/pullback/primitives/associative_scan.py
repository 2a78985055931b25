"""Parallel prefix scan in logarithmic depth and linear work (Ladner and Fischer)."""

from collections.abc import Callable

from pullback.core.array import Array
from pullback.primitives import slices
from pullback.primitives.slices import concatenate, interleave, take_range

Leaves = list[Array]
Combine = Callable[[Leaves, Leaves], Leaves]


def compute_prefix_scan(combine: Combine, xs: Leaves, axis: int, reverse: bool) -> Leaves:
    """Return the inclusive scan of `xs` with `combine` along `axis`, from the end if `reverse`."""
    reversed_axes = [axis] if reverse else []
    scanned = _scan_forward(combine, [slices.reverse(x, reversed_axes) for x in xs], axis)
    return [slices.reverse(y, reversed_axes) for y in scanned]


def _scan_forward(combine: Combine, xs: Leaves, axis: int) -> Leaves:
    """Scan adjacent pairs recursively for the odd indices, then derive the even ones."""

    def slice_leaves(arrays: Leaves, positions: range) -> Leaves:
        return [take_range(x, axis, positions) for x in arrays]

    n = xs[0].shape[axis]
    if n < 2:
        return xs
    pairs = combine(slice_leaves(xs, range(0, n - 1, 2)), slice_leaves(xs, range(1, n, 2)))
    odd, even = _scan_forward(combine, pairs, axis), slice_leaves(xs, range(1))
    if n > 2:
        even_rest = combine(
            slice_leaves(odd, range((n - 1) // 2)), slice_leaves(xs, range(2, n, 2))
        )
        even = [concatenate(parts, axis) for parts in zip(even, even_rest)]
    return [interleave(a, b, axis) for a, b in zip(even, odd)]
