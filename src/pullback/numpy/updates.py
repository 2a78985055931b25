"""`x.at[index]`: functional updates, which replace item assignment."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.frozen import record
from pullback.core.types import broadcast_shapes, format_shape
from pullback.core.user_warnings import warn, warn_deprecated
from pullback.eager.trace_cache import apply_out_sharding, cache_eager_trace
from pullback.lax.indexing import update_windows_sequentially
from pullback.lax.reductions import get_combiner_name
from pullback.numpy.conventions import set_public_name
from pullback.numpy.creation import asarray, ones_like
from pullback.numpy.indexing import (
    Selection,
    as_index_items,
    parse_index,
    read_selection,
    resolve_index_mode,
)
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert, select
from pullback.primitives.indexing import Scatter
from pullback.primitives.promotion import promote
from pullback.primitives.reductions import COMBINERS
from pullback.primitives.shapes import broadcast_to, full, reshape
from pullback.primitives.slices import pad_to_ranges
from pullback.sharding import constrain_sharding

Update = Callable[[Array, Selection, Array], Array]
_INDEXING_STRATEGIES = "auto", "static_slice", "dynamic_slice", "gather"


def write_selection(op: str, x: Array, selection: Selection, values: Array) -> Array:
    """Return `x` with `values` stored at `selection` if `op` is "set", or else combined by `op`.

    Out-of-bounds indices are dropped.
    """
    values = _broadcast_to_selection(values, selection)
    if values.size == 0:
        return x
    op, old = get_combiner_name(op, x.dtype), reshape(x, selection.source_shape)
    if selection.is_static and (selection.strided_axes or values.size == x.size):
        ranges = selection.ranges
        values = reshape(values, map(len, ranges))
        new = pad_to_ranges(values, ranges, old.shape)
        new = new if op == "set" else COMBINERS[op](old, new)
        if values.size < x.size:
            update_mask = pad_to_ranges(
                full(values.aval.with_dtype(dtypes.bool_), True), ranges, old.shape
            )
            new = select(update_mask, new, old)
    else:
        starts, window = selection.get_windows()
        new = Scatter(op, tuple(starts))(
            old, selection.to_windows(values, window), *starts.values()
        )
    return reshape(new, x.shape)


def apply_to_selection(
    f: Callable[..., Array],
    x: Array,
    selection: Selection,
    *others: Array,
    unique_indices: bool = False,
) -> Array:
    """Return `x` with each selected element replaced, sequentially, by `f(element, *others)`."""

    def compute_update(old: Array, *operands: Array) -> Array:
        return broadcast_to(asarray(f(old, *operands), x.dtype), old.shape)

    others = tuple(_broadcast_to_selection(values, selection) for values in others)
    if selection.is_static or 0 in selection.shape:
        return write_selection(
            "set", x, selection, compute_update(read_selection(x, selection), *others)
        )
    starts, window = selection.get_windows()
    old, operands = (
        reshape(x, selection.source_shape),
        [selection.to_windows(v, window) for v in others],
    )
    return reshape(
        update_windows_sequentially(
            compute_update, old, starts, window, *operands, is_disjoint=unique_indices
        ),
        x.shape,
    )


def _broadcast_to_selection(values: Array, selection: Selection) -> Array:
    """Broadcast `values` to `selection.shape`. As in NumPy, extra leading 1s are dropped."""
    shape = selection.shape
    extra_ndim = max(values.ndim - len(shape), 0)
    if broadcast_shapes(values.shape, shape) != (1,) * extra_ndim + shape:
        message = f"Incompatible shapes for broadcasting: the index selects {format_shape(shape)}."
        fix = "The values need that shape, or one that broadcasts to it."
        raise make_error(ValueError, message, describe_operand(values, "the values"), fix=fix)
    return broadcast_to(reshape(values, values.shape[extra_ndim:]), shape)


def _define_update_method(
    name: str, update: Update, doc: str, keeps_dtype: bool = True
) -> Callable[..., Array]:
    def compute_update(x: Array, values: ArrayLike, mode: Any, wrap: bool, *items: Any) -> Array:
        selection = parse_index(x, items, resolve_index_mode(mode, "fill"), wrap)
        common, new = promote(f".at[].{name}", x, values)
        if not keeps_dtype:
            return update(common, selection, new)
        if common.dtype != x.dtype:
            _warn_if_lossy(x, as_array(values))
            if name == "set":  # The other elements must not pass through another dtype.
                common, new = x, asarray(values, x.dtype)
        return convert(update(common, selection, new), x.dtype, x.weak_type)

    cached_update = cache_eager_trace(compute_update)

    def update_array(
        self: "At", values: ArrayLike, *, indices_are_sorted: bool = False,
        unique_indices: bool = False, mode: Any = None, out_sharding: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:  # fmt: skip
        updates = asarray(values) if isinstance(values, list | tuple) else values
        result = cached_update(
            self.array, updates, mode, wrap_negative_indices, *as_index_items(self.index)
        )
        return result if out_sharding is None else constrain_sharding(result, out_sharding)

    return set_public_name(name, update_array, doc)


def _warn_if_lossy(x: Array, values: Array) -> None:
    rank = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    if rank[dtypes.get_kind(values.dtype)] > rank[dtypes.get_kind(x.dtype)]:
        message = f"Cannot safely cast {values.dtype} values to update an array of {x.dtype}."
        warn(f"{message} Convert one of them with .astype().", FutureWarning)
    elif x.dtype.kind in "iu":
        usage = f"updating an array of {x.dtype} with {values.dtype} values"
        warn_deprecated(usage, "Convert one of them with .astype().", FutureWarning)


def _scatter_subtract(x: Array, selection: Selection, values: Array) -> Array:
    return write_selection("add", x, selection, -values)


def _scatter_products(x: Array, selection: Selection, values: Array) -> Array:
    return write_selection("mul", ones_like(x), selection, values)


@record
class At:
    """`array.at[index]`. Updates to a repeated index accumulate; with `set`, the last one wins.

    `mode` handles an out-of-bounds index: "clip" clamps it, and "fill" or "drop" reads `fill_value`
    and ignores the update. With no mode it raises `IndexError`, or under JAX's dialect clamps reads
    and drops updates. Indices need not be sorted or unique.
    """

    array: Array
    index: Any

    @apply_out_sharding
    def get(
        self, *, indices_are_sorted: bool = False, unique_indices: bool = False, mode: Any = None,
        fill_value: ArrayLike | None = None, out_sharding: Any = None,
        wrap_negative_indices: bool = True, strategy: str = "auto",
    ) -> Array:  # fmt: skip
        """`array[index]`. The default `fill_value` is NaN, True, or the integer farthest from 0.

        `strategy` is a hint. The kind of each index selects a slice or a gather.
        """
        require_choice(".at[].get", "strategy", strategy, _INDEXING_STRATEGIES)
        mode = resolve_index_mode(mode, "promise", fill_value)
        return read_selection(
            self.array,
            parse_index(self.array, self.index, mode, wrap_negative_indices),
            mode,
            fill_value,
        )

    set = _define_update_method(
        "set", partial(write_selection, "set"), "The array after `array[index] = values`."
    )
    add = _define_update_method(
        "add", partial(write_selection, "add"), "The array after `array[index] += values`."
    )
    subtract = _define_update_method(
        "subtract", _scatter_subtract, "The array after `array[index] -= values`."
    )
    multiply = mul = _define_update_method(
        "multiply", partial(write_selection, "mul"), "The array after `array[index] *= values`."
    )
    min = _define_update_method(
        "min", partial(write_selection, "min"), "The array, with at most `values` at the index."
    )
    max = _define_update_method(
        "max", partial(write_selection, "max"), "The array, with at least `values` at the index."
    )
    divide = _define_update_method(
        "divide", lambda x, *rest: x / _scatter_products(x, *rest),
        "The array after `array[index] /= values`.", keeps_dtype=False,
    )  # fmt: skip
    power = _define_update_method(
        "power", lambda x, *rest: x ** _scatter_products(x, *rest),
        "The array after `array[index] **= values`.", keeps_dtype=False,
    )  # fmt: skip

    def apply(
        self, func: Callable[[Array], Array], *, indices_are_sorted: bool = False,
        unique_indices: bool = False, mode: Any = None, wrap_negative_indices: bool = True,
    ) -> Array:  # fmt: skip
        """The array with the elementwise `func` applied once for each occurrence of an index."""
        selection = parse_index(
            self.array, self.index, resolve_index_mode(mode, "fill"), wrap_negative_indices
        )
        return apply_to_selection(func, self.array, selection, unique_indices=unique_indices)


@record
class Indexer:
    """The value of `array.at`. Indexing it gives an `At`."""

    array: Array

    def __getitem__(self, index: Any) -> At:
        return At(self.array, index)

    def __call__(self, *args: Any) -> None:
        raise make_error(TypeError, "`at` takes square brackets.", fix="Write x.at[i].set(y).")

    def __setitem__(self, index: Any, value: Any) -> None:
        fix = "Instead of x.at[i] = y, write x = x.at[i].set(y)."
        raise make_error(
            TypeError, "Arrays are immutable, and `at` cannot be assigned to.", fix=fix
        )
