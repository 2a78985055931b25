"""Compressed evaluation of a sparse Jacobian: which passes to run, and where each entry is found.

Columns that share no row get one color, and one JVP computes them all. Rows are compressed into
VJPs likewise.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from pullback.compiler.rewrites.materialize import Materialize
from pullback.core import dtypes
from pullback.core.array import Array, Concrete, Values, from_numpy
from pullback.core.dtypes import DType
from pullback.core.primitive import Axis
from pullback.core.staging import FlatFunction
from pullback.core.types import ArrayType, Shape
from pullback.interpreters.batching import batch
from pullback.primitives.arithmetic import div, minimum
from pullback.primitives.elementwise import convert, scalar_like
from pullback.primitives.indexing import Gather
from pullback.primitives.shapes import iota, move_batch_to_front, reshape, zeros
from pullback.primitives.slices import concatenate
from pullback.sparsity import tuning
from pullback.sparsity.dependencies import Matrix
from pullback.sparsity.greedy_coloring import UNCOLORED, color_columns, color_stars


class Recovery(Enum):
    """Which pass an entry is read from, if both its row and its column have a color."""

    BY_ROW = auto()
    BY_COLUMN = auto()
    BY_LOWER_COLOR = auto()
    """The matrix is symmetric, so its JVPs also serve as its VJPs."""


@dataclass(frozen=True)
class Coloring:
    """The JVP that computes each column of `pattern`, and the VJP that computes each row."""

    pattern: Matrix
    column_colors: Values
    row_colors: Values
    recovery: Recovery = Recovery.BY_ROW

    @property
    def is_symmetric(self) -> bool:
        return self.recovery is Recovery.BY_LOWER_COLOR

    @property
    def jvp_count(self) -> int:
        return int(self.column_colors.max(initial=UNCOLORED)) + 1

    @property
    def vjp_count(self) -> int:
        return int(self.row_colors.max(initial=UNCOLORED)) + 1

    @property
    def cost(self) -> float:
        """The estimated cost, in JVPs."""
        return self.jvp_count + tuning.VJP_COST_IN_JVPS * self.vjp_count

    def transpose(self) -> "Coloring":
        assert self.recovery is Recovery.BY_ROW
        pattern = self.pattern.T.tocsr()
        return Coloring(pattern, self.row_colors, self.column_colors, Recovery.BY_COLUMN)


def color_for_jvps(pattern: Matrix) -> Coloring:
    return Coloring(pattern, color_columns(pattern), np.full(pattern.shape[0], UNCOLORED, np.int32))


def color_symmetric(pattern: Matrix) -> Coloring:
    """Color the pattern of a symmetric matrix, in which a zero implies its mirror image."""
    pattern = pattern.multiply(pattern.T).tocsr()
    colors = color_stars(pattern)
    return Coloring(pattern, colors, colors, Recovery.BY_LOWER_COLOR)


def color_for_either_mode(pattern: Matrix) -> Coloring:
    """Return the cheaper of a coloring that is mostly JVPs, and one that is mostly VJPs."""
    transposed = pattern.T.tocsr()
    (forward_bound, dense_rows), (reverse_bound, dense_columns) = (
        _select_dense_rows(x) for x in (pattern, transposed)
    )
    candidates = []
    if forward_bound <= tuning.VJP_COST_IN_JVPS * reverse_bound:
        candidates.append(_color_with_dense_rows(pattern, dense_rows))
    if not candidates or tuning.VJP_COST_IN_JVPS * reverse_bound < candidates[0].cost:
        candidates.append(_color_with_dense_rows(transposed, dense_columns).transpose())
    return min(candidates, key=lambda coloring: coloring.cost)


def _select_dense_rows(pattern: Matrix) -> tuple[int, Values]:
    """Return a lower bound on the JVP count, and the few rows that are left to VJPs to reach it."""
    sizes = np.diff(pattern.indptr)
    descending = np.pad(np.sort(sizes)[::-1], (0, 1))
    bounds = descending + np.arange(descending.size)
    count = int(bounds.argmin())
    if bounds[count] * tuning.MIN_BICOLORING_GAIN > bounds[0]:
        count = 0
    return int(bounds[count]), sizes > descending[count]


def _color_with_dense_rows(pattern: Matrix, is_dense: Values) -> Coloring:
    """Color the rows that are `is_dense` for VJPs, and the columns of the other rows for JVPs."""
    if not is_dense.any():
        return color_for_jvps(pattern)
    row_colors = np.full(pattern.shape[0], UNCOLORED, np.int32)
    row_colors[is_dense] = color_columns(pattern[is_dense].T.tocsr())
    column_colors = color_columns(pattern[~is_dense])
    return Coloring(pattern, column_colors, row_colors)


def run_colored_passes(
    apply_linear: FlatFunction, types: Sequence[ArrayType], colors: Values, description: str
) -> list[Array]:
    """Apply a linear map to one seed per color, batched. Each result has the colors first."""
    axis, seeds, start = Axis(int(colors.max(initial=0)) + 1), [], 0
    for aval in types:
        leaf_colors = from_numpy(colors[start : start + aval.size].reshape(aval.shape))
        seeds.append(convert(iota(axis.size, 0, aval.ndim + 1) == leaf_colors, aval.dtype))
        start += aval.size
    outs, dims = batch(apply_linear, axis, seeds, [0] * len(seeds), description)
    return [move_batch_to_front(axis, y, dim) for y, dim in zip(outs, dims)]


@dataclass(frozen=True)
class Band:
    """Offsets in the results of the passes, for entries that read those results nearly in order.

    Entry `k` is in pass `colors[k]`, at `first + k // BAND_GROUP_SIZE * slope + deltas[k]`. From
    that expression the compiler infers which part of the results a range of entries needs.
    """

    colors: Array
    deltas: Array
    first: int
    slope: int
    max_delta: int

    @staticmethod
    def from_offsets(offsets: Values, pass_size: int) -> "Band | None":
        """Return the flat `offsets` as a band, or None if they are too irregular."""
        colors, positions = np.divmod(offsets, np.int32(pass_size))
        slope = round(tuning.BAND_GROUP_SIZE * pass_size / offsets.size)
        deltas = positions - np.arange(offsets.size) // tuning.BAND_GROUP_SIZE * slope
        first, max_delta = int(deltas.min()), int(np.ptp(deltas))
        if colors.max() > np.iinfo(np.uint8).max or max_delta > np.iinfo(np.uint16).max:
            return None
        arrays = colors.astype(np.uint8), (deltas - first).astype(np.uint16)
        return Band(from_numpy(arrays[0]), from_numpy(arrays[1]), first, slope, max_delta)

    def gather_values(self, results: Array) -> Array:
        """Return the entries of `results`, whose first axis is the passes."""
        indices, deltas = iota(self.deltas.size), convert(self.deltas, dtypes.int32)
        groups = div(indices, scalar_like(indices, tuning.BAND_GROUP_SIZE))
        deltas = minimum(deltas, scalar_like(deltas, self.max_delta))  # It only states the bound.
        matrix = reshape(Materialize()(results), (len(results), results.size // len(results)))
        positions = groups * self.slope + self.first + deltas
        return reshape(Gather((0, 1), (1, 1))(matrix, self.colors, positions), deltas.shape)


@dataclass(frozen=True)
class Block:
    """The non-zeros of the Jacobian of one output leaf in one input leaf, in row-major order."""

    indices: Concrete
    """Of shape [non-zeros, output rank + input rank]."""
    offsets: Array | Band
    """The offset of each entry in the JVPs' results, followed by those of the VJPs."""
    reads_jvps: bool
    reads_vjps: bool

    def gather_values(self, jvps: Array | None, vjps: Array | None, dtype: DType) -> Array:
        """Return the entries, given the JVPs of the output leaf and VJPs of the input leaf."""
        if not len(self.indices):
            return zeros(ArrayType((0,), dtype))
        pairs = (jvps, self.reads_jvps), (vjps, self.reads_vjps)
        parts = [convert(x, dtype) for x, is_read in pairs if is_read and x is not None]
        if isinstance(self.offsets, Band):
            return self.offsets.gather_values(*parts)
        source = concatenate([reshape(x, (x.size,)) for x in parts], 0)
        if len(parts) > 1:  # Inlined, each entry would evaluate both kinds of pass.
            source = Materialize()(source)
        return reshape(Gather((0,), (1,))(source, self.offsets), self.offsets.shape)


def split_into_blocks(
    coloring: Coloring, out_shapes: Sequence[Shape], in_shapes: Sequence[Shape]
) -> list[list[Block]]:
    """Return the blocks of the Jacobian, indexed by [output leaf][input leaf]."""
    row_spans, column_spans = (
        [slice(*x) for x in itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])]
        for shapes in (out_shapes, in_shapes)
    )
    blocks = []
    for rows, out_shape in zip(row_spans, out_shapes):
        band = coloring.pattern[rows]
        blocks.append([
            _make_block(coloring, band[:, columns], rows, columns, out_shape, in_shape)
            for columns, in_shape in zip(column_spans, in_shapes)
        ])  # fmt: skip
    return blocks


def _make_block(
    coloring: Coloring, pattern: Matrix, row_span: slice, column_span: slice, out_shape: Shape,
    in_shape: Shape,
) -> Block:  # fmt: skip
    pattern.sort_indices()
    (row_count, column_count), (rows, columns) = pattern.shape, pattern.tocoo().coords
    row_colors = coloring.row_colors[row_span][rows]
    column_colors = coloring.column_colors[column_span][columns]
    match coloring.recovery:
        case Recovery.BY_ROW:
            from_vjp = row_colors != UNCOLORED
        case Recovery.BY_COLUMN:
            from_vjp = column_colors == UNCOLORED
        case Recovery.BY_LOWER_COLOR:
            from_vjp = row_colors < column_colors
    shares_results = coloring.is_symmetric and row_span == column_span
    reads_jvps = shares_results or not from_vjp.all()
    reads_vjps = not shares_results and bool(from_vjp.any())
    vjp_start = coloring.jvp_count * row_count if reads_jvps and reads_vjps else 0
    offsets = np.where(
        from_vjp, vjp_start + row_colors * column_count + columns, column_colors * row_count + rows
    )
    indices = np.empty((rows.size, len(out_shape) + len(in_shape)), np.int32)
    coordinates = itertools.chain(
        _unravel_indices(rows, out_shape), _unravel_indices(columns, in_shape)
    )
    for axis, coordinate in enumerate(coordinates):
        indices[:, axis] = coordinate
    offsets, band = offsets.astype(np.int32, copy=False), None
    if reads_jvps != reads_vjps and offsets.max(initial=0) >= tuning.MIN_BANDED_ELEMENTS:
        band = Band.from_offsets(offsets, row_count if reads_jvps else column_count)
    return Block(from_numpy(indices), band or from_numpy(offsets), reads_jvps, reads_vjps)


def _unravel_indices(flat_indices: Values, shape: Shape) -> Sequence[Values]:
    if len(shape) <= 1 or not flat_indices.size:
        return [flat_indices] * len(shape)
    return np.unravel_index(flat_indices, shape)
