"""Parsing of NumPy indices, and indexed reads.

An index becomes a `Selection`, with one entry for each axis: a range, an integer, or an index
array. Without index arrays, a read is one `Slice`. With them it is one `Gather`, whose windows
cover the ranges. `updates` writes through the same windows.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Concrete, as_array, from_numpy, make_scalar
from pullback.core.errors import (
    JAXTypeError,
    NonConcreteBooleanIndexError,
    describe_operand,
    make_error,
)
from pullback.core.frozen import record
from pullback.core.settings import active
from pullback.core.tuples import invert_permutation, take_items
from pullback.core.types import Shape, broadcast_shapes, format_shape
from pullback.eager.trace_cache import cache_eager_trace, cache_trace
from pullback.lax.indexing import get_default_fill_value
from pullback.numpy.creation import asarray
from pullback.primitives import arithmetic
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert, scalar_like, select, where
from pullback.primitives.indexing import Gather
from pullback.primitives.promotion import describe_hidden_axis
from pullback.primitives.shapes import iota, reshape, transpose
from pullback.primitives.slices import take_range, take_ranges

type Entry = range | int | Array
_MODES = {
    "clip": "clip",
    "fill": "fill",
    "drop": "fill",
    "fill_or_drop": "fill",
    "promise_in_bounds": "promise",
}
_BOUNDS_FIX = (
    "To allow that, say what should happen, as in x.at[i].get(mode='clip'), 'fill' or 'drop'."
)


def resolve_index_mode(mode: Any, jax_default: str, fill_value: object = None) -> str:
    """Return the out-of-bounds mode: "raise", "clip", "fill" (which also drops) or "promise".

    If `mode` is None, the JAX dialect uses `jax_default`.
    """
    if mode is None and active.settings.check_bounds:
        return "raise" if fill_value is None else "fill"
    if mode is None:
        return jax_default
    name = str(getattr(mode, "name", mode)).lower()
    if name not in _MODES:
        fix = "Use 'clip', 'fill', 'drop' or 'promise_in_bounds'."
        raise make_error(ValueError, f"Unknown mode {mode!r} for indices out of range.", fix=fix)
    return _MODES[name]


@record
class Selection:
    """A parsed index: the selected elements of an array of `source_shape`, and their shape."""

    source_shape: Shape
    entries: Sequence[Entry]
    """One per axis. Ranges and integers are in bounds. Arrays count from the axis's start."""
    batch_shape: Shape = ()
    """The shape that the index arrays broadcast to."""
    batch_axis: int = 0
    """The number of range axes that precede `batch_shape` in the result."""
    in_bounds_axes: Sequence[int] = ()
    """The axes whose index arrays were generated internally, and need no bounds check."""

    @staticmethod
    def from_axis(source: Shape, axis: int, entry: int | Array) -> "Selection":
        """Return the selection of `entry` along `axis`, and of every other axis in full."""
        entries = [entry if a == axis else range(size) for a, size in enumerate(source)]
        return Selection(source, entries, getattr(entry, "shape", ()), axis)

    @property
    def is_static(self) -> bool:
        return not any(isinstance(entry, Array) for entry in self.entries)

    @property
    def ranges(self) -> list[range]:
        """The entries of a static selection, all as ranges."""
        return [e if isinstance(e, range) else range(e, e + 1) for e in self.entries]

    @property
    def shape(self) -> Shape:
        sizes = [len(entry) for entry in self.entries if isinstance(entry, range)]
        return (*sizes[: self.batch_axis], *self.batch_shape, *sizes[self.batch_axis :])

    @property
    def strided_axes(self) -> list[int]:
        """The axes whose ranges are not contiguous. Each adds a batch axis to the gather."""
        return [
            a for a, e in enumerate(self.entries) if isinstance(e, range) and not _is_contiguous(e)
        ]

    def get_windows(self) -> tuple[dict[int, Array], Shape]:
        """Return the start indices by axis, and the window shape, for a `Gather` or `Scatter`."""
        starts, strided = {}, self.strided_axes
        for axis, entry in enumerate(self.entries):
            if isinstance(entry, Array):
                starts[axis] = reshape(entry, entry.shape + (1,) * len(strided))
            elif isinstance(entry, range) and axis in strided:
                steps = iota(len(entry), strided.index(axis), len(strided))
                starts[axis] = steps * entry.step + entry.start
            elif start := entry.start if isinstance(entry, range) else entry:
                starts[axis] = make_scalar(start, _get_index_dtype(self.source_shape[axis]))
        return starts, tuple(
            len(e) if isinstance(e, range) and _is_contiguous(e) else 1 for e in self.entries
        )

    def _get_axis_order(self) -> list[int]:
        """Return the result's axes in the order in which the gathered windows hold them."""
        ranges, batch_ndim = (
            [e for e in self.entries if isinstance(e, range)],
            len(self.batch_shape),
        )
        strided_first = sorted(range(len(ranges)), key=lambda i: _is_contiguous(ranges[i]))
        batch_axes = range(self.batch_axis, self.batch_axis + batch_ndim)
        return [*batch_axes, *[i + batch_ndim * (i >= self.batch_axis) for i in strided_first]]

    def from_windows(self, windows: Array) -> Array:
        order = self._get_axis_order()
        return transpose(reshape(windows, take_items(self.shape, order)), invert_permutation(order))

    def to_windows(self, values: Array, window: Shape) -> Array:
        values = transpose(values, self._get_axis_order())
        return reshape(
            values, values.shape[: len(self.batch_shape) + len(self.strided_axes)] + window
        )


def _is_contiguous(indices: range) -> bool:
    return indices.step == 1 or len(indices) <= 1


def _get_index_dtype(size: int) -> dtypes.DType:
    return dtypes.int32 if size < 2**31 else dtypes.int64


@record
class DynamicSlice:
    """An index that selects `size` consecutive elements from a traced `start`."""

    start: Array
    size: int
    __hash__ = None  # type: ignore[assignment]  # It holds an array, so no cache may key on it.


def make_dynamic_slice(start: Any, size: int | None = None, stride: int | None = None) -> Any:
    """Return an index like `start:start + size:stride`, whose `start` may be traced.

    >>> jit(lambda i: pnp.arange(10)[ds(i, 2)])(4).tolist()
    [4, 5]
    """
    if start is None or size is None:
        return slice(None, start, stride)
    if not isinstance(start, Array) or isinstance(start, Concrete):
        stop = operator.index(start) + size
        return slice(operator.index(start), None if start < 0 <= stop else stop, stride)
    if stride not in (None, 1):
        raise make_error(ValueError, f"With a traced start, ds needs stride=1, but got {stride}.")
    return DynamicSlice(start, size)


def _select_dynamic_slices(
    source: Shape, entries: list[Entry], starts: dict[int, Array], mode: str
) -> Selection:
    """Return the selection of `entries`, in which the ranges at the axes of `starts` are offset."""
    if any(isinstance(entry, Array) and entry.ndim for entry in entries):
        raise make_error(IndexError, "An index cannot have both a traced ds and an index array.")
    ranges = {axis: entry for axis, entry in enumerate(entries) if isinstance(entry, range)}
    batch_axes = [axis for axis in ranges if min(starts) <= axis <= max(starts)]
    for position, axis in enumerate(batch_axes):
        window = ranges[axis]
        start = starts.get(axis, window.start)
        if isinstance(start, Array):  # The window is clamped or dropped as a whole.
            clamped = _clip_index(start, source[axis] - len(window) + 1)
            start = where(start == clamped, start, source[axis]) if mode == "fill" else clamped
        entries[axis] = iota(len(window), position, len(batch_axes)) * window.step + start
    batch_shape = tuple(len(ranges[axis]) for axis in batch_axes)
    return Selection(source, entries, batch_shape, list(ranges).index(batch_axes[0]))


def as_index_items(index: Any) -> tuple[Any, ...]:
    """Return the comma-separated items of `index` as a tuple."""
    if isinstance(index, list):
        message = "Using a non-tuple sequence for multidimensional indexing is not allowed."
        raise make_error(
            TypeError, message, fix="Write x[jnp.array(indices)], or x[tuple(indices)]."
        )
    return index if isinstance(index, tuple) else (index,)


def parse_index(x: Array, index: Any, mode: str, wrap: bool = True) -> Selection:
    """Parse `index` into a selection of `x`. Negative integers count from the end if `wrap`."""
    items = [_normalize_item(x, item) for item in as_index_items(index)]
    ellipsis_ndim = x.ndim - sum(map(_count_indexed_axes, items))
    ellipsis_count = sum(item is ... for item in items)
    if ellipsis_ndim < 0 or ellipsis_count > 1:
        message = (
            f"Too many indices: {x.ndim - ellipsis_ndim}, for an array of {x.ndim} dimensions."
        )
        message = message if ellipsis_ndim < 0 else "An index can have only one ellipsis (...)."
        raise make_error(
            IndexError, message, describe_operand(x, "the array", describe_hidden_axis(x))
        )

    source: list[int] = []
    entries: list[Entry] = []
    advanced: list[int] = []  # The indices of the items that are integers, arrays or masks.
    dynamic_starts: dict[int, Array] = {}
    axis, batch_axis = 0, 0
    for item_index, item in enumerate(items if ellipsis_count else [*items, ...]):
        axis_count = ellipsis_ndim if item is ... else _count_indexed_axes(item)
        sizes = x.shape[axis : axis + axis_count]
        if item is None or (isinstance(item, np.ndarray) and not axis_count):
            sizes = (1,)  # None and a scalar mask index a new axis of size 1.
        if item is None or item is ...:
            entries += map(range, sizes)
        elif isinstance(item, slice):
            entries.append(_as_range(x, item, sizes[0]))
        elif isinstance(item, DynamicSlice):
            dynamic_starts[len(entries)] = _normalize_start(x, axis, item, mode, wrap)
            entries.append(range(item.size))
        else:
            batch_axis = batch_axis if advanced else len(entries)
            advanced.append(item_index)
            if isinstance(item, np.ndarray):
                entries += _convert_mask_to_indices(x, item, axis)
            else:
                entries.append(normalize_index(x, axis, item, mode, wrap))
        source += sizes
        axis += axis_count

    if dynamic_starts:
        return _select_dynamic_slices(tuple(source), entries, dynamic_starts, mode)
    arrays = [entry for entry in entries if isinstance(entry, Array)]
    if not arrays:
        return Selection(tuple(source), entries)
    batch_shape = broadcast_shapes(*[entry.shape for entry in arrays])
    if batch_shape is None:
        shapes_text = " and ".join(format_shape(entry.shape) for entry in arrays)
        fix = "To take every combination of them, write x[jnp.ix_(i, j)]."
        raise make_error(
            ValueError, f"Incompatible shapes for broadcasting indices: {shapes_text}.", fix=fix
        )
    # NumPy puts the batch axes first unless the advanced indices are adjacent.
    is_adjacent = advanced[-1] - advanced[0] < len(advanced)
    return Selection(tuple(source), entries, batch_shape, batch_axis if is_adjacent else 0)


def _normalize_item(x: Array, item: Any) -> Any:
    """Convert `item` to None, `...`, a slice, an integer, an integer `Array` or a NumPy mask."""
    if item is None or item is ... or type(item) in (int, slice, DynamicSlice):
        return item
    if isinstance(item, str):
        raise make_error(
            TypeError,
            f"An array cannot be indexed by the string {item!r}.",
            describe_operand(x, "it"),
        )
    if not isinstance(item, Array | np.ndarray | bool) and hasattr(item, "__index__"):
        return operator.index(item)
    array = asarray(item, int if isinstance(item, list | tuple) and not item else None)
    if array.dtype != dtypes.bool_:
        return array
    try:
        return array.concretize(NonConcreteBooleanIndexError, "index with")
    except NonConcreteBooleanIndexError:
        raise make_error(
            NonConcreteBooleanIndexError,
            "A boolean index must be concrete: the result's shape would depend on traced values.",
            describe_operand(x, "the array"),
            describe_operand(array, "the mask"),
            fix="Keep the shape with jnp.where(mask, x, 0), or reduce with x.sum(where=mask).",
        ) from None


def _count_indexed_axes(item: Any) -> int:
    return item.ndim if isinstance(item, np.ndarray) else int(item is not None and item is not ...)


def _as_range(x: Array, item: slice, size: int) -> range:
    try:
        indices = range(size)[item]
    except ValueError:
        raise make_error(
            ValueError, "A slice's step cannot be zero.", describe_operand(x, "the array")
        ) from None
    except TypeError as cause:
        is_traced = isinstance(cause, JAXTypeError)
        fix = (
            "For a traced start and a fixed size, use lax.dynamic_slice.\n"
            "For a traced size, keep the whole axis, with a mask such as jnp.arange(size) < stop."
        )
        raise make_error(
            IndexError if is_traced else TypeError,
            f"A slice needs static integers, but got {item}.",
            describe_operand(x, "the array"),
            fix=fix if is_traced else "Use // for /, or int().",
        ) from None
    return indices or range(0)


def _convert_mask_to_indices(x: Array, mask: np.ndarray[Any, Any], axis: int) -> list[Array]:
    if any(size not in (0, expected) for size, expected in zip(mask.shape, x.shape[axis:])):
        message = (
            f"A boolean index of shape {format_shape(mask.shape)} does not match, at axis {axis}."
        )
        raise make_error(
            IndexError, message, describe_operand(x, "the array", describe_hidden_axis(x))
        )
    return [
        from_numpy(indices, _get_index_dtype(mask.size))
        for indices in np.atleast_1d(mask).nonzero()
    ]


def normalize_index(
    x: Array, axis: int, index: int | Array, mode: str, wrap: bool = True
) -> int | Array:
    """Wrap a negative `index` into `axis` of `x`, and check or clip it according to `mode`."""
    size = x.shape[axis]
    min_index = -size if wrap else 0
    if isinstance(index, Array) and index.dtype.kind not in "iu":
        message = "An index must have an integer or boolean type."
        raise make_error(
            TypeError, message, describe_operand(index, "the index"), fix="Use // or .astype(int)."
        )
    if type(index) is int and mode == "promise" and active.settings.check_static_indices:
        mode = "raise"
    if isinstance(index, Concrete) and not index.ndim:
        index = int(index.values)
    if isinstance(index, int) and min_index <= index < size:
        return index % size
    is_checked = mode == "raise" or (active.settings.record_index_checks and mode != "clip")
    if is_checked or (size == 0 and mode != "fill"):  # An empty axis has nothing to clamp to.
        index = _check_bounds(x, axis, index, min_index)
    if isinstance(index, int):
        index = make_scalar(size if index > 0 else min_index - 1, _get_index_dtype(size + 1))
    if index.dtype.itemsize < 4 or size >= 2**31:
        index = convert(index, _get_index_dtype(size))
    if wrap and index.dtype.kind == "i" and _may_be_negative(index):
        index = select(index < 0, index + size, index)
    return _clip_index(index, size) if mode == "clip" else index


def _normalize_start(x: Array, axis: int, item: DynamicSlice, mode: str, wrap: bool) -> Array:
    """Wrap a negative start into `axis` of `x`. If `mode` is "raise", check the slice's bounds."""
    if item.start.ndim or not 0 <= item.size <= x.shape[axis]:
        message = f"ds({item.start.aval}, {item.size}) does not fit axis {axis} of {x.aval}."
        raise make_error(IndexError, message)
    start = as_array(normalize_index(x, axis, item.start, mode, wrap))
    if mode == "raise" and item.size:
        return as_array(_check_bounds(x, axis, start + (item.size - 1), 0)) - (item.size - 1)
    return start


def _clip_index(index: Array, size: int) -> Array:
    return arithmetic.maximum(
        arithmetic.minimum(index, scalar_like(index, max(size - 1, 0))), scalar_like(index, 0)
    )


def _may_be_negative(index: Array) -> bool:
    return type(index) is not Concrete or index.values.min(initial=0) < 0


def _check_bounds(x: Array, axis: int, index: int | Array, min_index: int) -> int | Array:
    """Return `index` with a bounds check: immediate for host values, deferred for others."""
    size = x.shape[axis]
    message = f"Index {{}} is out of bounds for axis {axis} with size {size}, in {x.aval}."
    is_deferred = isinstance(index, Array) and type(index) is not Concrete
    if is_deferred or active.settings.record_index_checks:
        index = as_array(index)
        index = convert(index, dtypes.int32) if index.dtype.itemsize < 4 else index
        is_invalid = index >= min(size, np.iinfo(index.dtype).max)
        is_invalid = is_invalid | (index < min_index) if index.dtype.kind == "i" else is_invalid
        return check_value(
            index, is_invalid, index, error_type=IndexError, message=message, fix=_BOUNDS_FIX
        )
    values = np.asarray(index.values if isinstance(index, Concrete) else index)
    if values.size and not min_index <= int(values.min()) <= int(values.max()) < size:
        invalid_index = values[(values < min_index) | (values >= size)][0]
        raise make_error(
            IndexError,
            message.format(invalid_index),
            describe_operand(x, "the array", describe_hidden_axis(x)),
            fix=_BOUNDS_FIX,
        )
    return index


def read_selection(
    x: Array, selection: Selection, mode: str = "promise", fill_value: ArrayLike | None = None
) -> Array:
    """Read `selection` from `x`. Out-of-bounds indices are clamped, unless `mode` is "fill"."""
    x = reshape(x, selection.source_shape)
    if selection.is_static:
        return reshape(take_ranges(x, selection.ranges), selection.shape)
    starts, window = selection.get_windows()
    # As in JAX, a clamped read keeps its gradient.
    if mode == "promise" and not selection.batch_shape:
        scalar_axes = [
            axis for axis, entry in enumerate(selection.entries) if isinstance(entry, Array)
        ]
        starts |= {axis: _clip_index(starts[axis], x.shape[axis]) for axis in scalar_axes}
    gathered = selection.from_windows(Gather(tuple(starts), window)(x, *starts.values()))
    if mode != "fill":
        return gathered
    bounds_masks = [
        (entry >= 0) & (entry < x.shape[axis])
        for axis, entry in enumerate(selection.entries)
        if isinstance(entry, Array) and axis not in selection.in_bounds_axes
    ]
    in_bounds = functools.reduce(arithmetic.bit_and, bounds_masks)
    trailing_ndim = gathered.ndim - selection.batch_axis - len(selection.batch_shape)
    return select(
        reshape(in_bounds, in_bounds.shape + (1,) * trailing_ndim),
        gathered,
        _get_fill_value(x, fill_value),
    )


def _get_fill_value(x: Array, value: ArrayLike | None) -> Array:
    if value is None:
        return get_default_fill_value(x)
    fill_value = convert(asarray(value, x.dtype), x.dtype, x.weak_type)
    if fill_value.ndim:
        raise make_error(
            ValueError, "fill_value must be a scalar.", describe_operand(fill_value, "it")
        )
    return fill_value


def getitem(x: Array, index: Any) -> Array:
    """Return `x[index]`."""
    if type(index) is int:
        return _read_static(x, index)
    if type(index) is slice:  # Scalar arguments give the cheapest trace cache key.
        return _read_slice(x, index.start, index.stop, index.step)
    for item in (items := as_index_items(index)):
        if isinstance(item, Array):
            return _read_advanced(x, *items)
    return _read_static(x, *items)


def _read_items(x: Array, *items: Any) -> Array:
    if len(items) == 1 and type(i := items[0]) is int and x.ndim and 0 <= i < x.shape[0]:
        # The fast path for iteration.
        return reshape(take_range(x, 0, range(i, i + 1)), x.shape[1:])
    return read_selection(x, parse_index(x, items, resolve_index_mode(None, "promise")))


_read_static, _read_advanced = (
    cache_trace(_read_items, fuse=False),
    cache_eager_trace(_read_items),
)


@functools.partial(cache_trace, fuse=False)
def _read_slice(x: Array, *bounds: Any) -> Array:
    return _read_items(x, slice(*bounds))


def gather_along_axis(x: Array, axis: int, entry: Array) -> Array:
    """Gather `x` along `axis` at the indices `entry`, which must be in bounds."""
    return read_selection(x, Selection.from_axis(x.shape, axis, entry))
