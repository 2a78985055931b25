"""General gather and scatter, with XLA's dimension numbers.

Both lower to the simpler `Gather` and `Scatter` primitives, which take one array of start indices
per indexed axis and lay out the windows with shape `index_shape + window_shape`.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, get_aval
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.metadata import set_metadata
from pullback.core.settings import active
from pullback.core.staging import trace_graph
from pullback.core.tuples import invert_permutation, merge, remove_items, take_items
from pullback.core.types import Shape, as_axes, as_integers, format_shape
from pullback.eager.trace_cache import CacheScope, cache_trace
from pullback.lax.control_flow import scan
from pullback.lax.elementwise import convert_element_type
from pullback.lax.operands import (
    as_same_dtype,
    describe_argument,
    parse_distinct_axes,
    parse_per_axis_ints,
    require_dtype_kind,
    vectorize_scalar_function,
)
from pullback.lax.reductions import get_combiner_name
from pullback.lax.shapes import unstack
from pullback.primitives import start_indices
from pullback.primitives.elementwise import scalar_like, select
from pullback.primitives.indexing import Gather, Scatter, get_index_shape
from pullback.primitives.shapes import broadcast_to, iota, reshape, shift_axes, transpose, zeros

__all__ = [
    "GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers", "gather",
    "index_take", "scatter", "scatter_add", "scatter_apply", "scatter_max", "scatter_min",
    "scatter_mul", "scatter_sub",
]  # fmt: skip


class GatherDimensionNumbers(NamedTuple):
    """The axis roles of a gather. The last axis of the indices holds each window's start
    indices.
    """

    offset_dims: tuple[int, ...]
    """The result's axes that index within a window."""
    collapsed_slice_dims: tuple[int, ...]
    """The operand's axes on which a window has size 1, and which the result lacks."""
    start_index_map: tuple[int, ...]
    """The operand axis that each start index applies to."""
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()
    """The batch axes of the indices, paired with `operand_batching_dims`."""


class ScatterDimensionNumbers(NamedTuple):
    """The counterpart of `GatherDimensionNumbers`, in which the updates correspond to the
    result.
    """

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


class GatherScatterMode(enum.Enum):
    """How an out-of-bounds window is handled."""

    CLIP = enum.auto()
    """Its start indices are clamped."""
    FILL_OR_DROP = enum.auto()
    """It reads as a fill value, and is not written."""
    PROMISE_IN_BOUNDS = enum.auto()
    """It is not checked. Reads are clamped, and writes are dropped."""
    ONE_HOT = enum.auto()
    """It reads as zeros, and is not written."""

    @staticmethod
    def from_any(s: "Mode") -> "GatherScatterMode":
        """The mode that a string such as "clip" names."""
        if isinstance(s, GatherScatterMode):
            return s
        if s in (None, "fill", "drop"):
            return GatherScatterMode.FILL_OR_DROP
        if s in ("clip", "promise_in_bounds", "one_hot"):
            return GatherScatterMode[s.upper()]
        fix = "Use 'clip', 'fill', 'drop' or 'promise_in_bounds'."
        raise make_error(ValueError, f"{s!r} is not a mode of gather or scatter.", fix=fix)


type Mode = str | GatherScatterMode | None
_FILL_MODES = "FILL_OR_DROP", "ONE_HOT"
_MODE_FIX = "Pass mode='clip' to clamp the index, or mode='fill' or 'drop' to skip it."


@frozen
class _WindowLayout:
    """The windows that dimension numbers and indices select from an operand of `shape`."""

    shape: Shape
    index_shape: Shape
    starts_by_axis: dict[int, Array]
    """The start indices for each indexed operand axis. They broadcast to `index_shape`."""
    dropped_axes: tuple[int, ...]
    """The window axes that are absent from the gather's result or the scatter's updates."""
    axis_order: tuple[int, ...]
    """The axes of the result or the updates: the index axes, then the window axes."""

    def resolve_starts(self, window: Shape, mode: Mode) -> list[Array]:
        result = []
        for axis, start in self.starts_by_axis.items():
            sizes = self.shape[axis], window[axis]
            if mode is None and active.settings.check_bounds:
                start = start_indices.check_start(start, start, axis, *sizes, _MODE_FIX)
            elif GatherScatterMode.from_any(mode) == GatherScatterMode.CLIP:
                start = start_indices.clamp_start(start, *sizes)
            result.append(start)
        return [broadcast_to(result[0], self.index_shape), *result[1:]]

    def compute_bounds_mask(self, window: Shape) -> Array:
        axis_masks = [
            start_indices.is_in_bounds(i, self.shape[a], window[a])
            for a, i in self.starts_by_axis.items()
        ]
        in_bounds = functools.reduce(operator.and_, axis_masks)
        return reshape(in_bounds, in_bounds.shape + (1,) * len(window))


def _parse_dimension_numbers(
    function_name: str, operand: ArrayLike, raw_indices: ArrayLike, dim_numbers: Sequence[Any]
) -> _WindowLayout:
    def check_condition(condition: bool, description: str) -> None:
        if not condition:
            details = (
                describe_argument(operand, "the operand"),
                describe_argument(raw_indices, "the indices"),
            )
            raise make_error(TypeError, f"lax.{function_name} needs {description}.", *details)

    shape, indices = (
        get_aval(operand).shape,
        require_dtype_kind(function_name, raw_indices, "iu", "integer indices"),
    )
    window_dims, collapsed, indexed, batch, index_batch = map(as_integers, dim_numbers)
    index_shape, count = indices.shape[:-1], len(indexed)
    check_condition(
        indices.shape[-1:] == (count,), f"indices with a last axis of {count}, for {indexed}"
    )
    dropped_axes = parse_distinct_axes(
        function_name, "the dropped and batching axes", collapsed + batch, len(shape)
    )
    parse_distinct_axes(function_name, "the indexed and batching axes", indexed + batch, len(shape))
    parse_distinct_axes(function_name, "the indices' batching axes", index_batch, len(index_shape))
    parse_distinct_axes(
        function_name, "the window axes", window_dims, rank := len(index_shape) + len(window_dims)
    )
    check_condition(
        len(window_dims) + len(dropped_axes) == len(shape),
        f"{len(shape) - len(dropped_axes)} window axes",
    )
    check_condition(
        sorted(window_dims) == list(window_dims),
        f"window axes in increasing order, but got {window_dims}",
    )
    check_condition(
        take_items(shape, batch) == take_items(index_shape, index_batch),
        "batching axes of equal sizes",
    )

    starts_by_axis = {
        a: start_indices.widen_index(i, shape[a]) for a, i in zip(indexed, unstack(indices, -1))
    }
    starts_by_axis |= {a: iota(shape[a], b, len(index_shape)) for a, b in zip(batch, index_batch)}
    if not starts_by_axis:  # The primitives require a start index, so index a new leading axis.
        shape, starts_by_axis, dropped_axes = (
            (1, *shape),
            {0: as_array(0)},
            (0, *shift_axes(dropped_axes, 0)),
        )
    return _WindowLayout(
        shape,
        index_shape,
        starts_by_axis,
        dropped_axes,
        (*remove_items(range(rank), window_dims), *window_dims),
    )


def get_default_fill_value(x: Array) -> Array:
    """Return the fill value for out-of-bounds reads of `x`: NaN, True, or the integer farthest from
    0.
    """
    if dtypes.is_inexact(x.dtype) or x.dtype.kind == "b":
        return scalar_like(x, np.nan)
    limits = dtypes.iinfo(dtypes.uint32 if dtypes.get_kind(x.dtype) == "k" else x.dtype)
    return scalar_like(x, limits.min or limits.max)


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Mode = None,
    fill_value: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Gather the windows of shape `slice_sizes` at `start_indices`.

    With no `mode`, an out-of-bounds window raises `IndexError`. In the `jax` dialect it is clamped.
    """
    x = as_array(operand, "lax.gather")
    layout = _parse_dimension_numbers("gather", operand, start_indices, dimension_numbers)
    sizes = parse_per_axis_ints("gather", "slice_sizes", slice_sizes, x.ndim, min_value=0)
    window = (1,) * (len(layout.shape) - x.ndim) + sizes
    result_shape = layout.index_shape + remove_items(window, layout.dropped_axes)
    if 0 not in result_shape and (
        any(map(operator.gt, sizes, x.shape)) or set(take_items(window, layout.dropped_axes)) - {1}
    ):
        message = f"lax.gather needs slice_sizes that fit, and are 1 on dropped axes, not {sizes}."
        raise make_error(TypeError, message, describe_argument(operand, "the operand"))
    primitive = Gather(tuple(layout.starts_by_axis), window)
    gathered = primitive(reshape(x, layout.shape), *layout.resolve_starts(window, mode))
    if mode is not None and (name := GatherScatterMode.from_any(mode).name) in _FILL_MODES:
        value = 0 if name == "ONE_HOT" else fill_value
        fill = get_default_fill_value(x) if value is None else convert_element_type(value, x.dtype)
        gathered = select(layout.compute_bounds_mask(window), gathered, fill)
    return transpose(reshape(gathered, result_shape), invert_permutation(layout.axis_order))


def _get_update_window_shape(
    function_name: str,
    layout: _WindowLayout,
    operand: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
) -> Shape:
    """Validate the shape of `updates`, and return its window shape, with one size per operand
    axis.
    """
    index_rank, max_window_shape, updates_type = (
        len(layout.index_shape),
        remove_items(layout.shape, layout.dropped_axes),
        get_aval(updates),
    )
    shape = (
        take_items(updates_type.shape, layout.axis_order)
        if updates_type.ndim == len(layout.axis_order)
        else None
    )
    if (
        shape is None
        or shape[:index_rank] != layout.index_shape
        or any(map(operator.gt, shape[index_rank:], max_window_shape))
    ):
        raise make_error(
            TypeError,
            f"lax.{function_name} needs updates with the axes {format_shape(layout.index_shape)} "
            "of the "
            "indices, "
            f"and windows of at most {format_shape(max_window_shape)} on the axes "
            f"{layout.axis_order[index_rank:]}.",
            describe_argument(operand, "the operand"),
            describe_argument(indices, "the indices"),
            describe_argument(updates, "the updates"),
        )
    is_dropped = [axis in layout.dropped_axes for axis in range(len(layout.shape))]
    return tuple(merge(is_dropped, shape[index_rank:], [1] * len(layout.dropped_axes)))


def _apply_scatter(
    function_name: str,
    op: str,
    operand: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    dim_numbers: ScatterDimensionNumbers,
    mode: Mode,
) -> Array:
    (x, update_values), layout = (
        as_same_dtype(function_name, operand, updates),
        _parse_dimension_numbers(function_name, operand, indices, dim_numbers),
    )
    window = _get_update_window_shape(function_name, layout, operand, indices, updates)
    update_values = reshape(
        transpose(update_values, layout.axis_order), layout.index_shape + window
    )
    primitive = Scatter(get_combiner_name(op, x.dtype), tuple(layout.starts_by_axis))
    return reshape(
        primitive(reshape(x, layout.shape), update_values, *layout.resolve_starts(window, mode)),
        x.shape,
    )


class ScatterFunction(Protocol):
    def __call__(
        self,
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Mode = None,
        out_sharding: Any = None,
    ) -> Array: ...


def _make_scatter_function(
    name: str, op: str, effect: str, negate: bool = False
) -> ScatterFunction:
    def apply_scatter(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Mode = None,
        out_sharding: Any = None,
    ) -> Array:
        updates = -as_array(updates, f"lax.{name}") if negate else updates
        return _apply_scatter(name, op, operand, scatter_indices, updates, dimension_numbers, mode)

    doc = f"""`operand`, with the windows at `scatter_indices` {effect} `updates`.

    With no `mode`, an out-of-bounds window raises `IndexError`. In the `jax` dialect it is dropped.
    """
    return set_metadata(apply_scatter, name, doc)


scatter = _make_scatter_function("scatter", "set", "replaced, in order, by")
scatter_add = _make_scatter_function("scatter_add", "add", "increased by")
scatter_sub = _make_scatter_function("scatter_sub", "add", "decreased by", negate=True)
scatter_mul = _make_scatter_function("scatter_mul", "mul", "multiplied by")
scatter_min = _make_scatter_function("scatter_min", "min", "lowered to")
scatter_max = _make_scatter_function("scatter_max", "max", "raised to")


def scatter_apply(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    func: Callable[[Array], Array],
    dimension_numbers: ScatterDimensionNumbers,
    *,
    update_shape: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Mode = None,
    out_sharding: Any = None,
) -> Array:
    """`operand`, with `func` applied to an element once for each window that covers it."""
    x = as_array(operand, "lax.scatter_apply")
    update_graph, captured = trace_graph(
        lambda v: as_same_dtype("scatter_apply", func(v), v)[:1],
        [x.aval.with_shape(())],
        "scatter_apply",
    )
    options = dimension_numbers, update_shape, unique_indices, mode
    return _scatter_apply_graph(x, scatter_indices, update_graph, captured, *options)


@functools.partial(cache_trace, scope=CacheScope.HOST_ONLY, fuse=False)
def _scatter_apply_graph(
    x: Array, indices: ArrayLike, update_graph: Graph, captured: Sequence[Array],
    dim_numbers: ScatterDimensionNumbers, update_shape: Sequence[int], unique_indices: bool,
    mode: Mode,
) -> Array:  # fmt: skip
    """Implement `scatter_apply`. Unlike the user's function, `update_graph` can be in a trace cache
    key.
    """
    layout = _parse_dimension_numbers("scatter_apply", x, indices, dim_numbers)
    window = _get_update_window_shape(
        "scatter_apply", layout, x, indices, zeros(x.aval.with_shape(update_shape))
    )
    starts_by_axis = dict(zip(layout.starts_by_axis, layout.resolve_starts(window, mode)))

    def update_window(values: Array) -> Array:
        return as_array(
            vectorize_scalar_function(lambda v: update_graph(*captured, v)[0], values.ndim)(values)
        )

    y = update_windows_sequentially(
        update_window, reshape(x, layout.shape), starts_by_axis, window, is_disjoint=unique_indices
    )
    return reshape(y, x.shape)


def update_windows_sequentially(
    f: Callable[..., Array], x: Array, starts_by_axis: dict[int, Array], window: Shape,
    *updates: Array,
    is_disjoint: bool = False,
) -> Array:  # fmt: skip
    """Return `x` with each window sequentially replaced by the elementwise `f(window, *updates)`.

    If `is_disjoint`, the windows do not overlap, and one scatter replaces them all.
    """
    axes, index_shape = tuple(starts_by_axis), get_index_shape(list(starts_by_axis.values()))

    def update_window(
        y: Array, item: tuple[Sequence[Array], Sequence[Array]]
    ) -> tuple[Array, None]:
        starts, operands = item
        updated = f(Gather(axes, window)(y, *starts), *operands)
        return Scatter("set", axes)(y, updated, *starts), None

    if is_disjoint or (count := math.prod(index_shape)) <= 1:
        return update_window(x, (list(starts_by_axis.values()), updates))[0]
    flat_starts = [
        reshape(broadcast_to(start, index_shape), (count,)) for start in starts_by_axis.values()
    ]
    return as_array(
        scan(update_window, x, (flat_starts, [reshape(v, (count, *window)) for v in updates]))[0]
    )


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Sequence[int]) -> Array:
    """`src` indexed along `axes` by the vectors `idxs`, whose axis comes first. Indices wrap."""
    x = as_array(src, "lax.index_take")
    axes = as_axes(axes, x.ndim)
    vectors = [require_dtype_kind("index_take", i, "iu", "integer indices") for i in idxs]
    if not axes or len(vectors) != len(axes) or len({i.shape for i in vectors}) != 1:
        message = f"lax.index_take needs indices of one shape for each of the axes {axes}."
        raise make_error(TypeError, message, *[describe_argument(i, "indices") for i in vectors])
    if vectors[0].size and not all(x.shape[a] for a in axes):
        raise make_error(
            TypeError, "lax.index_take cannot index an empty axis.", describe_argument(src, "src")
        )
    starts_by_axis = [
        start_indices.widen_index(i, x.shape[a]) % x.shape[a] for a, i in zip(axes, vectors)
    ]
    window = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return reshape(
        Gather(axes, window)(x, *starts_by_axis),
        starts_by_axis[0].shape + remove_items(window, axes),
    )
