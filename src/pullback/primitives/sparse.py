"""The product of a sparse matrix and a dense vector, and index arithmetic for compressed rows."""

from collections.abc import Sequence
from dataclasses import replace

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, PlatformSpecific, Tangent
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.primitives.elementwise import accumulate, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import Cumulative
from pullback.primitives.shapes import full, iota, move_axis, move_batch_to_front, reshape, zeros


def wrap_index(index: Array, size: int) -> Array:
    """Return the signed `index`, with negative values counted from `size`."""
    return where(index < 0, index + size, index)


def is_in_range(index: Array, size: int) -> Array:
    return (index >= 0) & (index < size)


def _make_batch_indices(x: Array) -> list[Array]:
    return [iota(n, axis, x.ndim) for axis, n in enumerate(x.shape[:-1])]


def _gather_last_axis(x: Array, indices: Array) -> Array:
    """Take `indices` along the last axis of `x`. The other axes are batch axes."""
    windows = Gather(tuple(range(x.ndim)), (1,) * x.ndim)(x, *_make_batch_indices(x), indices)
    return reshape(windows, windows.shape[: -x.ndim])


def _scatter_last_axis(values: Array, indices: Array, size: int) -> Array:
    """Sum `values` at `indices` of a last axis of `size`. The other axes are batch axes."""
    result = zeros(values.aval.with_shape((*values.shape[:-1], size)))
    windows = reshape(values, values.shape + (1,) * values.ndim)
    scatter = Scatter("add", tuple(range(values.ndim)))
    return scatter(result, windows, *_make_batch_indices(values), indices)


def expand_offsets(offsets: Array, entry_count: int) -> Array:
    """Return the row of each entry, or the row count for an entry that is in no row.

    Row `i` has the entries from `offsets[..., i]` to `offsets[..., i + 1]`.
    """
    if not entry_count or not offsets.size:
        return zeros(ArrayType((*offsets.shape[:-1], entry_count), dtypes.int32))
    ones = full(ArrayType(offsets.shape, dtypes.int32), 1)
    rows = Cumulative("add", offsets.ndim - 1)(_scatter_last_axis(ones, offsets, entry_count)) - 1
    return where(rows < 0, offsets.shape[-1] - 1, rows)


@frozen
class SparseMatvec(PlatformSpecific, EagerRules):
    """Operands (data, rows, columns, x): non-empty vectors, of float32 or float64 and of indices.

    Entry `k` adds `data[k] * x[columns[k]]` to the element `rows[k]` of the result. The indices are
    int32 or int64. A negative one counts from the end, and one out of range drops its entry.
    """

    row_count: int
    is_compressed: bool
    """Whether `rows` instead holds the non-decreasing offsets that `expand_offsets` takes."""

    def abstract_eval(self, data: ArrayType, *others: ArrayType) -> ArrayType:
        return ArrayType((self.row_count,), data.dtype)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return False

    def _decode_indices(self, rows: Array, columns: Array, column_count: int) -> list[Array]:
        """Return each entry's row and column, and whether both are in range."""
        if self.is_compressed:
            rows = expand_offsets(rows, columns.shape[-1])
        rows, columns = wrap_index(rows, self.row_count), wrap_index(columns, column_count)
        is_stored = is_in_range(rows, self.row_count) & is_in_range(columns, column_count)
        return [rows, columns, is_stored]

    def multiply_by_scatter(self, data: Array, rows: Array, columns: Array, x: Array) -> Array:
        """Return the product. Operands may have a leading batch axis."""
        rows, columns, is_stored = self._decode_indices(rows, columns, x.shape[-1])
        products = where(is_stored, data * _gather_last_axis(x, columns), 0)
        return _scatter_last_axis(products, rows, self.row_count)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (data, rows, columns, x), (d_data, _, _, dx) = primals, tangents
        pairs = [(a, b) for a, b in ((d_data, x), (data, dx)) if a is not None and b is not None]
        terms = [self(a, rows, columns, b) for a, b in pairs]
        return self(*primals), accumulate(*terms) if len(terms) > 1 else terms[0]

    def transpose(
        self, ct: Array, data: Array | ArrayType, rows: Array, columns: Array, x: Array | ArrayType
    ) -> list[Tangent]:
        if isinstance(data, Array):
            rows = expand_offsets(rows, data.size) if self.is_compressed else rows
            transposed = replace(self, row_count=x.size, is_compressed=False)
            return [None, None, None, transposed(data, columns, rows, ct)]
        if isinstance(x, ArrayType):
            raise self._make_missing_rule_error("be transposed in both operands: it is bilinear")
        rows, columns, is_stored = self._decode_indices(rows, columns, x.size)
        products = _gather_last_axis(ct, rows) * _gather_last_axis(x, columns)
        return [where(is_stored, products, 0), None, None, None]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        operands = [x if dim is None else move_axis(x, dim, 0) for x, dim in zip(args, dims)]
        data = move_batch_to_front(axis, args[0], dims[0])
        return self.multiply_by_scatter(data, *operands[1:]), 0

    def expand_for(self, platform: str, *args: Array) -> Array | None:
        return None if platform == "cpu" else self.multiply_by_scatter(*args)
