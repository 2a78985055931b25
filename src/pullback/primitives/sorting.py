"""Sorting and searching under one total order: NaN is last, and -0.0 equals 0.0.

Only `Sort` moves values. The other primitives return indices, which have no derivative, and a
gather applies them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules, is_small
from pullback.primitives.elementwise import Bitcast, convert, imag, real, select, where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import (
    expand_dims,
    get_batch_dim,
    iota,
    move_batch_to_front,
    reshape,
    shift_axes,
    zeros,
)

_MAX_PAIRWISE_LENGTH = 16
"""The longest axis that compiled code sorts by comparing all pairs instead of calling NumPy."""
_MAX_TOP_K = 64
"""The largest `count` for which compiled code uses the top-k kernel."""
_MAX_LEXSORT_ELEMENTS, _MAX_PARTITION_ELEMENTS = 256, 4096
"""The sizes up to which NumPy's stable sort is fastest, and its partition is fast enough."""


def uses_pairwise_sort(size: int, key_count: int) -> bool:
    """Whether compiled code sorts `size` elements by `key_count` keys by comparing all pairs."""
    return max(size, key_count) <= _MAX_PAIRWISE_LENGTH


def _has_few_pairs(x: Array, axis: int) -> bool:
    """Whether comparing all pairs along `axis` of `x` is faster than a Python callback."""
    return x.size * x.shape[axis] <= 1 << 15


def is_sorted_before(a: Array, b: Array) -> Array:
    """Whether `a` sorts strictly before `b`."""
    if dtypes.get_kind(a.dtype) == "c":
        return _is_lexicographically_less(_split_complex_keys([a]), _split_complex_keys([b]))
    return (a < b) | ((a == a) & (b != b)) if dtypes.is_inexact(a.dtype) else a < b


def _is_lexicographically_less(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """Whether the key tuple `first` sorts strictly before `second`."""
    is_less = is_sorted_before(first[0], second[0])
    if len(first) == 1:
        return is_less
    return is_less | (
        ~is_sorted_before(second[0], first[0]) & _is_lexicographically_less(first[1:], second[1:])
    )


def _split_complex_keys(keys: Sequence[Array]) -> list[Array]:
    return [part for x in keys for part in ([real(x), imag(x)] if x.dtype.kind == "c" else [x])]


def _widen_half(x: Values) -> Values:
    return x.astype(np.float32) if dtypes.is_half(x.dtype) else x


def _argsort_stable(rows: Values, count: int) -> Values:
    """Return the indices of the `count` smallest elements in each of `rows`, which are unsigned.

    Packing the index into the low bits makes keys unique, so NumPy's vectorized but unstable sort
    and partition give the stable order. A 64-bit key may lose low bits to the index.
    """
    size, keys, dropped_bits = rows.shape[-1], rows.astype(np.uint64, copy=False), 0
    index_bits = (size - 1).bit_length()
    if rows.itemsize > 4 and rows.size:
        keys = keys - keys.min()
        dropped_bits = max(int(keys.max()).bit_length() + index_bits - 64, 0)
        keys >>= dropped_bits
    packed = keys << index_bits | np.arange(size, dtype=np.uint64)
    if count < size and not dropped_bits:
        packed.partition(count)
        packed = packed[..., :count]
    packed.sort()
    order: Values = packed.astype(np.int32) & (1 << index_bits) - 1
    if dropped_bits:
        sorted_rows = np.take_along_axis(rows, order, -1)
        # Nearly sorted, so merging is fast.
        if (sorted_rows[..., 1:] < sorted_rows[..., :-1]).any():
            order = np.take_along_axis(order, sorted_rows.argsort(kind="stable"), -1)
    return order[..., :count]


def _to_unsigned_keys(x: Values) -> Any:
    """Return unsigned integers that sort in the same order as the elements of `x`."""
    x = _widen_half(x)
    unsigned = np.dtype(f"u{x.itemsize}").type
    sign = unsigned(1 << (8 * x.itemsize - 1))
    if x.dtype.kind != "f":
        return x.view(unsigned) ^ sign if x.dtype.kind == "i" else x.view(unsigned)
    bits = (x + 0).view(unsigned)  # -0.0 + 0 is 0.0.
    return np.where(np.isnan(x), ~unsigned(0), np.where(x < 0, ~bits, bits | sign))


@frozen
class Argsort(Primitive, EagerRules):
    """The first `count` indices of a stable sort along `axis`.

    The operands are real keys of one shape, the most significant first.
    """

    axis: int
    count: int
    descending: bool = False
    is_arithmetic = True

    def get_min_rows_per_thread(self, *keys: ArrayType) -> int | None:
        return Sort(self.axis).get_min_rows_per_thread(keys[0])

    def abstract_eval(self, *keys: ArrayType) -> ArrayType:
        return ArrayType(replace_item(keys[0].shape, self.axis, self.count), dtypes.int32)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return is_small(*types, max_elements=_MAX_PARTITION_ELEMENTS) or not self._should_use_top_k(
            types[0], len(types)
        )

    def _should_use_top_k(self, key: ArrayType, key_count: int) -> bool:
        size = key.shape[self.axis]
        return (
            size > _MAX_PAIRWISE_LENGTH
            and key_count == 1
            and self.count <= min(size // 4, _MAX_TOP_K)
        )

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return uses_pairwise_sort(types[0].shape[self.axis], len(types))

    def impl(self, *keys: Values) -> Values:
        prefers_lexsort = (
            keys[0].shape[self.axis] <= _MAX_PAIRWISE_LENGTH
            or keys[0].size <= _MAX_LEXSORT_ELEMENTS
        )
        if prefers_lexsort and not self.descending:
            order = np.lexsort([_widen_half(key) for key in keys[::-1]], self.axis)
            return order[(slice(None),) * self.axis + (slice(self.count),)]
        rows = [_to_unsigned_keys(key.swapaxes(self.axis, -1)) for key in keys]
        rows = [~row for row in rows] if self.descending else rows
        order = _argsort_stable(rows[-1], self.count if len(rows) == 1 else rows[0].shape[-1])
        for row in rows[-2::-1]:
            refinement = _argsort_stable(np.take_along_axis(row, order, -1), row.shape[-1])
            order = np.take_along_axis(order, refinement, -1)
        return order[..., : self.count].swapaxes(self.axis, -1)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, None]:
        return self(*primals), None

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        keys = [move_batch_to_front(axis, key, dim) for key, dim in zip(args, dims)]
        return replace(self, axis=self.axis + 1)(*keys), 0

    def decompose(self, *keys: Array) -> Array | None:
        """Use top-k or a packed sort, or rank each element by counting its predecessors."""
        axis, size, ndim = self.axis, keys[0].shape[self.axis], keys[0].ndim + 1
        if self._should_use_top_k(keys[0].aval, len(keys)):
            order = to_signed_keys(keys[0])
            return TopK(axis, self.count)(~order if self.descending else order)
        if len(keys) > _MAX_PAIRWISE_LENGTH or (
            size > _MAX_PAIRWISE_LENGTH and not _has_few_pairs(keys[0], axis)
        ):
            return self._sort_packed_keys(*keys) if len(keys) == 1 else None
        others, elements = (
            [expand_dims(key, [new_axis]) for key in keys] for new_axis in (axis + 1, axis)
        )
        low, high = (elements, others) if self.descending else (others, elements)
        position = iota(size, axis, ndim)
        has_lower_index = position < iota(size, axis + 1, ndim)
        is_before = select(
            has_lower_index,
            ~_is_lexicographically_less(high, low),
            _is_lexicographically_less(low, high),
        )
        rank = reduce("add", convert(is_before, dtypes.int32), [axis])
        has_rank = expand_dims(rank, [axis + 1]) == iota(self.count, axis + 1, ndim)
        return reduce("add", where(has_rank, position, 0), [axis])

    def _sort_packed_keys(self, key: Array) -> Array | None:
        """Sort `key` with indices packed into its low bits, like `impl` but compiled."""
        if key.dtype.itemsize > 4 or not key.size or self.count < key.shape[self.axis]:
            return None
        order = convert(
            ~to_signed_keys(key) if self.descending else to_signed_keys(key), dtypes.int64
        )
        packed = order << 32 | iota(self.count, self.axis, key.ndim, dtypes.int64)
        return convert(Sort(self.axis)(packed), dtypes.int32)


@frozen
class TopK(Primitive):
    """`Argsort` for a small `count` and one 32- or 64-bit integer key, with its own kernel."""

    axis: int
    count: int

    def abstract_eval(self, key: ArrayType) -> ArrayType:
        return Argsort(self.axis, self.count).abstract_eval(key)


def to_signed_keys(x: Array) -> Array:
    """Return signed integers that sort in the same order as the elements of `x`."""
    is_64_bit = x.dtype.itemsize == 8
    signed, max_value = (dtypes.int64, 2**63 - 1) if is_64_bit else (dtypes.int32, 2**31 - 1)
    if not dtypes.is_inexact(x.dtype):
        return (
            Bitcast(signed)(x) ^ ~max_value
            if x.dtype in (dtypes.uint32, dtypes.uint64)
            else convert(x, signed)
        )
    x = convert(x, dtypes.float64 if is_64_bit else dtypes.float32)
    bits = Bitcast(signed)(x)
    return where(x != x, max_value, select(bits < 0, -(bits & max_value), bits))


@frozen
class Sort(Primitive, EagerRules):
    """Sorts one real array in ascending order, which NumPy does faster than an argsort."""

    axis: int
    is_arithmetic = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def get_min_rows_per_thread(self, x: ArrayType) -> int | None:
        return -(-(1 << 15) * x.shape[0] // x.size) if self.axis else None

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return uses_pairwise_sort(types[0].shape[self.axis], 1)

    def impl(self, x: Values) -> Values:
        x = _widen_half(x)
        # The two zeros are the only equal elements that can be told apart.
        has_negative_zero = x.dtype.kind == "f" and not x.all() and np.signbit(x[x == 0]).any()
        return np.sort(x, self.axis, stable=bool(has_negative_zero))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (x,), (dx,) = primals, tangents
        assert dx is not None
        order = argsort([x], self.axis)
        return take_along(x, order, self.axis), take_along(dx, order, self.axis)

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return Sort(*shift_axes([self.axis], get_batch_dim(dims)))(*args), get_batch_dim(dims)

    def decompose(self, x: Array) -> Array | None:
        if x.shape[self.axis] > _MAX_PAIRWISE_LENGTH and not _has_few_pairs(x, self.axis):
            return None
        return take_along(x, argsort([x], self.axis), self.axis)


@frozen
class Search(Primitive, EagerRules):
    """Operands (table, x). The number of entries of the sorted `table` before each element of `x`.

    If `right`, equal entries count too. The batch axes of `table` are the leading axes of `x`.
    """

    right: bool

    def abstract_eval(self, table: ArrayType, x: ArrayType) -> ArrayType:
        assert table.dtype == x.dtype and table.shape[:-1] == x.shape[: table.ndim - 1]
        return ArrayType(x.shape, dtypes.int32)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        table_count = math.prod(types[0].shape[:-1])  # Each table takes one NumPy call.
        return table_count <= 1024 and is_small(types[1], max_elements=4096)

    def impl(self, table: Values, x: Values) -> Values:
        table, x, indices = _widen_half(table), _widen_half(x), np.empty(x.shape, np.int32)
        for i in np.ndindex(table.shape[:-1]):
            indices[i] = table[i].searchsorted(x[i], "right" if self.right else "left")
        return indices

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, None]:
        return self(*primals), None

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        if dims[0] is None and args[0].ndim == 1:
            return self(*args), dims[1]
        return self(*[move_batch_to_front(axis, x, dim) for x, dim in zip(args, dims)]), 0

    def decompose(self, table: Array, x: Array) -> Array:
        """Unroll a binary search. Each result is in `[low, low + span]`, for one static `span`."""
        low, span = zeros(self.abstract_eval(table.aval, x.aval)), table.shape[-1]
        batch_indices = [iota(size, axis, x.ndim) for axis, size in enumerate(table.shape[:-1])]
        while span:
            step = max(span // 2, 1)
            entry = _gather_elements(table, [*batch_indices, low + (step - 1)])
            is_past_entry = (
                ~is_sorted_before(x, entry) if self.right else is_sorted_before(entry, x)
            )
            low, span = select(is_past_entry, low + step, low), span - step
        return low


def _gather_elements(x: Array, index: Sequence[Array]) -> Array:
    """Return `x[*index]`, for one index array per axis."""
    windows = Gather(tuple(range(x.ndim)), (1,) * x.ndim)(x, *index)
    return reshape(windows, windows.shape[: windows.ndim - x.ndim])


def take_along(x: Array, positions: Array, axis: int) -> Array:
    """Return `take_along_axis(x, positions, axis)`, for `positions` that are in bounds."""
    index = [positions if i == axis else iota(n, i, x.ndim) for i, n in enumerate(x.shape)]
    return _gather_elements(x, index)


def argsort(
    keys: Sequence[Array], axis: int, count: int | None = None, descending: bool = False
) -> Array:
    """Apply `Argsort`, by default with the full `count`. A complex key sorts as (real, imag)."""
    count = keys[0].shape[axis] if count is None else count
    return Argsort(axis, count, descending)(*_split_complex_keys(keys))


def sort(x: Array, axis: int) -> Array:
    return take_along(x, argsort([x], axis), axis) if x.dtype.kind == "c" else Sort(axis)(x)
