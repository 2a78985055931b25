"""Gather and scatter in NumPy, specialized ahead of time to static shapes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import allocator
from pullback.core.array import Values
from pullback.core.tuples import replace_item
from pullback.core.types import Shape

_minimum_as_intp = functools.partial(np.minimum, dtype=np.intp, casting="unsafe")


class WindowIndexer:
    """Indexes windows in an array of `shape`. They start at dynamic indices on `axes`, else at 0.

    NumPy is fastest at indexing the rows of a 2-D array, so the trailing axes that a window spans
    entirely are collapsed into one row.
    """

    def __init__(
        self, shape: Shape, axes: tuple[int, ...], window: Shape, index_shape: Shape
    ) -> None:
        self.shape, self.axes, self.window, self.index_shape = shape, axes, window, index_shape
        self.start_counts = [shape[axis] - window[axis] + 1 for axis in axes]
        """The number of valid start indices along each of `axes`."""
        self.has_unit_windows = all(window[axis] == 1 for axis in axes)
        sliced_axes = [
            axis for axis, size in enumerate(shape) if axis in axes or window[axis] < size
        ]
        self.depth = max(sliced_axes, default=-1) + 1

    def make_reader(self) -> Callable[..., Values]:
        """Return a gather function of (x, *starts), which clamps `starts`."""
        shape = self.index_shape + self.window
        if 0 in shape or 0 in self.shape:
            return lambda x, *_: np.zeros(shape, x.dtype)
        if len(self.axes) == 1 and self.window == replace_item(self.shape, self.axes[0], 1):
            return _make_take(self.axes[0], len(self.index_shape), len(self.shape), shape)
        (table_shape, compute_rows), max_starts = (
            self._collapse_leading_axes(self.depth),
            [np.intp(n - 1) for n in self.start_counts],
        )

        def read_window(x: Values, *starts: Values) -> Values:
            origin = [max(min(int(start), n - 1), 0) for start, n in zip(starts, self.start_counts)]
            return allocator.copy_array(x[self._make_slices(origin)])

        def read_windows(x: Values, *starts: Any) -> Values:
            if not self.has_unit_windows:
                starts = tuple(map(_minimum_as_intp, starts, max_starts))
            return x.reshape(table_shape).take(compute_rows(starts), 0).reshape(shape)

        return read_windows if self.index_shape else read_window

    def make_updater(self, combine: np.ufunc | None) -> Callable[..., Values]:
        """Return a scatter function of (x, windows, *starts), which drops out-of-bounds windows."""
        if 0 in self.index_shape + self.window or min(self.start_counts, default=1) < 1:
            return lambda x, *_: x
        # `ufunc.at` is fast only on a 1-D array.
        table_shape, compute_rows = self._collapse_leading_axes(
            len(self.shape) if combine else self.depth
        )
        put: Any = combine.at if combine else operator.setitem

        def update_window(x: Values, window: Values, *starts: Values) -> Values:
            origin = list(map(int, starts))
            if not all(0 <= start < n for start, n in zip(origin, self.start_counts)):
                return x
            view = (result := allocator.copy_array(x))[self._make_slices(origin)]
            view[...] = combine(view, window) if combine else window
            return result

        def update_windows(x: Values, windows: Values, *starts: Values) -> Values:
            try:  # For unit windows, computing the rows also checks the bounds.
                rows = compute_rows(starts, "raise") if self.has_unit_windows else None
            except ValueError:
                rows = None
            if rows is None:
                # A negative start wraps to a large uintp.
                masks = [start.astype(np.uintp) < n for start, n in zip(starts, self.start_counts)]
                in_bounds, rows = functools.reduce(operator.and_, masks), compute_rows(starts)
                if np.count_nonzero(in_bounds) < in_bounds.size:
                    windows, rows = windows[in_bounds], rows[in_bounds]
            result = allocator.copy_array(x)
            put(result.reshape(table_shape), rows.ravel(), windows.reshape(table_shape))
            return result

        return update_windows if self.index_shape else update_window

    def _make_slices(self, origin: Sequence[int]) -> tuple[Any, ...]:
        start_by_axis = dict(zip(self.axes, origin))
        return (
            *[slice(s := start_by_axis.get(a, 0), s + n) for a, n in enumerate(self.window)],
            ...,
        )

    def _collapse_leading_axes(self, depth: int) -> tuple[Shape, Callable[..., Values]]:
        """Return the shape with `depth` axes collapsed, and a map from starts to row indices."""
        sizes, leading_window, width = (
            self.shape[:depth],
            self.window[:depth],
            math.prod(self.shape[depth:]),
        )
        order = [self.axes.index(a) if a in self.axes else -1 for a in range(depth)]
        is_one_row = math.prod(leading_window) == 1

        def compute_rows(starts: Sequence[Any], mode: Any = "clip") -> Values:
            origins: Values = np.ravel_multi_index([(*starts, 0)[n] for n in order], sizes, mode)
            return (
                origins
                if is_one_row
                else origins[..., None] + _compute_window_offsets(sizes, leading_window)
            )

        return (-1, width) if width > 1 else (-1,), compute_rows


@functools.lru_cache(16)
def _compute_window_offsets(shape: Shape, window: Shape) -> Values:
    """Return each element's offset from the origin of `window`, in a row-major array of `shape`."""
    return np.ravel_multi_index(tuple(np.indices(window, sparse=True)), shape).reshape(-1)


def _make_take(axis: int, index_rank: int, ndim: int, shape: Shape) -> Callable[..., Values]:
    """Return a gather of full slices along `axis`. It moves `take`'s index axes to the front."""
    order = (
        *range(axis, axis + index_rank),
        *range(axis),
        *range(axis + index_rank, ndim + index_rank - 1),
    )
    return lambda x, start: (
        x.take(start.astype(np.intp), axis, mode="clip").transpose(order).reshape(shape)
    )
