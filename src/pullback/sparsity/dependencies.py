"""The abstract value of the sparsity analysis: a set of Jacobian columns for each array element.

An element holds the row index of its set in a shared table. So data movement only moves indices,
a broadcast costs nothing, and only a union of different sets needs SciPy.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core.array import Values
from pullback.core.source_info import Source, get_current_source
from pullback.core.tuples import remove_items
from pullback.core.types import Shape
from pullback.sparsity import tuning

type Matrix = Any
"""A boolean `scipy.sparse.csr_array`."""


class AnalysisLimitError(Exception):
    """The operation at `source` exceeds a limit of the analysis."""

    def __init__(self, source: Source | None = None) -> None:
        self.source = source or get_current_source()


@dataclass(frozen=True)
class Columns:
    """The columns of the Jacobian that is analyzed, and the limits on its density."""

    count: int
    max_nonzeros: int = tuning.MAX_PATTERN_NONZEROS
    max_row_size: float = math.inf


class SetTable:
    """Sets of columns, as the rows of a matrix. Row 0 is the empty set."""

    def __init__(
        self, columns: Columns, matrix: Matrix | None = None, source: Source | None = None
    ) -> None:
        """Without `matrix`, row `j + 1` is the singleton of column `j`."""
        self.columns, self.source, self.has_singletons = columns, source, matrix is None
        if matrix is not None:
            self.matrix = matrix

    @functools.cached_property
    def matrix(self) -> Matrix:
        count = self.columns.count
        return make_matrix(np.arange(count) + 1, np.arange(count), (count + 1, count))

    def get_sizes(self, ids: Values) -> Values:
        """Return the size of each of the sets `ids`."""
        if self.has_singletons:
            return np.minimum(ids, 1)
        return self.matrix.indptr[ids + 1] - self.matrix.indptr[ids]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Dependencies:
    """The columns that each element of an array may depend on."""

    ids: Values
    """Rows of `table`. It has the array's rank, and size 1 along an axis where it is uniform."""
    table: SetTable

    def replace_ids(self, ids: Any) -> "Dependencies":
        return Dependencies(np.asarray(ids), self.table)

    def broadcast_to(self, shape: Shape) -> "Dependencies":
        return self.replace_ids(np.broadcast_to(self.ids, shape))


def make_matrix(rows: Values, columns: Values, shape: Shape) -> Matrix:
    """Return the boolean matrix of `shape` that is true at the given coordinates."""
    from scipy.sparse import csr_array

    coordinates = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return csr_array((np.ones(len(rows), bool), coordinates), shape=shape)


def make_seeds(shapes: Sequence[Shape], columns: Columns) -> list[Dependencies]:
    """Return arrays of `shapes` whose elements depend on consecutive columns, one each."""
    table, start, seeds = SetTable(columns), 1, []
    for shape in shapes:
        stop = start + math.prod(shape)
        seeds.append(Dependencies(np.arange(start, stop, dtype=np.int32).reshape(shape), table))
        start = stop
    return seeds


def share_table(parts: Sequence[Dependencies]) -> tuple[list[Values], SetTable]:
    """Return the ids of each of `parts` in one table, and that table."""
    users: dict[SetTable, list[int]] = {}
    for i, x in enumerate(parts):
        if x.ids.any():
            users.setdefault(x.table, []).append(i)
    shared_ids = [x.ids for x in parts]
    if len(users) <= 1:
        return shared_ids, next(iter(users), parts[0].table)
    from scipy.sparse import vstack

    blocks, row_count = list[Matrix](), 0
    for table, indices in users.items():
        matrix, used_rows = table.matrix, None
        if 2 * sum(shared_ids[i].size for i in indices) < matrix.shape[0]:
            # Copy only the rows that small slices use, and the empty set.
            used_rows = np.union1d(np.concatenate([shared_ids[i].ravel() for i in indices]), [0])
            matrix = matrix[used_rows]
        for i in indices:
            ids = shared_ids[i] if used_rows is None else np.searchsorted(used_rows, shared_ids[i])
            shared_ids[i] = np.where(ids > 0, ids + row_count, 0).astype(np.int32, copy=False)
        blocks.append(matrix)
        row_count += matrix.shape[0]
    source = max(users, key=lambda table: table.matrix.nnz).source
    return shared_ids, SetTable(parts[0].table.columns, vstack(blocks, "csr"), source)


def scatter_union(shape: Shape, destinations: Values, terms: Dependencies) -> Dependencies:
    """Return an array of `shape` that unites the `terms` with equal flat `destinations`."""
    destinations, ids = np.broadcast_arrays(destinations, terms.ids)
    is_nonempty, size = ids > 0, math.prod(shape)
    destinations, ids = destinations[is_nonempty], ids[is_nonempty]
    result = np.zeros(size, np.int32)
    result[destinations] = ids
    if np.array_equal(result[destinations], ids):
        return terms.replace_ids(result.reshape(shape))
    table = _unite_rows(size, destinations, ids, terms.table)
    return Dependencies(
        (np.arange(1, size + 1, dtype=np.int32) * (result > 0)).reshape(shape), table
    )


def _unite_rows(size: int, destinations: Values, ids: Values, table: SetTable) -> SetTable:
    """Return a table whose row `i + 1` unites the sets `ids` whose destination is `i`."""
    columns = table.columns
    size_bounds = np.minimum(np.bincount(destinations, table.get_sizes(ids), size), columns.count)
    if size_bounds.max() > columns.max_row_size:
        raise AnalysisLimitError
    incidence = make_matrix(destinations + 1, ids, (size + 1, table.matrix.shape[0]))
    if size_bounds.sum() > columns.max_nonzeros:
        # The bound counts a column once for each term that has it, so measure that overlap.
        probabilities = size_bounds / size_bounds.sum()
        sample = np.random.default_rng(0).choice(size, tuning.SAMPLED_ROW_COUNT, p=probabilities)
        ratios = np.diff((incidence[sample + 1] @ table.matrix).indptr) / size_bounds[sample]
        if ratios.mean() * size_bounds.sum() > columns.max_nonzeros:
            raise AnalysisLimitError
    return SetTable(columns, incidence @ table.matrix, get_current_source())


def make_flat_indices(shape: Shape) -> Values:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def check_term_count(shape: Shape, columns: Columns) -> None:
    """Raise unless an array of `shape`, with one element per term of a union, can be stored."""
    if math.prod(shape) > columns.max_nonzeros:
        raise AnalysisLimitError


def unite_dependencies(parts: Sequence[Dependencies]) -> Dependencies:
    """Return the elementwise union of `parts`, which broadcast."""
    if len(parts) == 1:
        return parts[0]
    shape = np.broadcast_shapes(*[x.ids.shape for x in parts])
    check_term_count(shape, parts[0].table.columns)
    ids, table = share_table(parts)
    if all(np.array_equal(x, ids[0]) for x in ids[1:]):
        return Dependencies(ids[0], table)
    terms = Dependencies(np.stack(np.broadcast_arrays(*ids)), table)
    return scatter_union(shape, make_flat_indices(shape), terms)


def unite_along(x: Dependencies, axes: Sequence[int], keepdims: bool = True) -> Dependencies:
    """Return the union of `x` along `axes`."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.ids.shape))
    if shape != x.ids.shape:
        x = scatter_union(shape, make_flat_indices(shape), x)
    return x if keepdims else x.replace_ids(x.ids.reshape(remove_items(shape, axes)))


def concatenate_flat(parts: Sequence[Dependencies], shapes: Sequence[Shape]) -> Dependencies:
    """Return the vector of all elements of `parts`, which are arrays of `shapes`."""
    ids, table = share_table(parts)
    vectors = [np.broadcast_to(x, shape).ravel() for x, shape in zip(ids, shapes)]
    return Dependencies(np.concatenate(vectors), table)


def to_matrix(x: Dependencies) -> Matrix:
    """Return the pattern that has a row for each element of the vector `x`."""
    if x.table.get_sizes(x.ids).sum(dtype=np.int64) > x.table.columns.max_nonzeros:
        raise AnalysisLimitError(x.table.source)
    matrix = x.table.matrix[x.ids]
    matrix.sort_indices()
    return matrix


def are_equal(x: Dependencies, y: Dependencies) -> bool:
    """Whether each element has the same set in `x` and in `y`."""
    x_ids, y_ids = (ids.ravel() for ids in np.broadcast_arrays(x.ids, y.ids))
    if x.table is y.table and np.array_equal(x_ids, y_ids):
        return True
    has_equal_sizes = np.array_equal(x.table.get_sizes(x_ids), y.table.get_sizes(y_ids))
    return has_equal_sizes and not (x.table.matrix[x_ids] != y.table.matrix[y_ids]).nnz
