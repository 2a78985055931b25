"""Computes a dense Jacobian from compressed passes, where that is clearly cheaper."""

from pullback.core import dtypes
from pullback.core.array import Array, from_numpy
from pullback.core.types import ArrayType
from pullback.interpreters.recording import RecordedFunction
from pullback.primitives.indexing import Scatter
from pullback.primitives.shapes import reshape, zeros
from pullback.sparsity import compression, tuning
from pullback.sparsity.analysis import Analysis
from pullback.sparsity.dependencies import AnalysisLimitError, Columns
from pullback.sparsity.primals import describe_captured


def compute_by_compression(
    linear: RecordedFunction, is_transposed: bool, description: str
) -> list[list[Array]] | None:
    """Return the matrix of `linear` as blocks, by [output][input], or None if it is too dense.

    A block has its output's axes first, unless `is_transposed`.
    """
    graph, in_types = linear.graph, linear.graph.in_types[len(linear.captured) :]
    column_count = sum(x.size for x in in_types)
    element_count = column_count * sum(y.size for y in graph.out_types)
    byte_count = column_count * sum(y.nbytes for y in graph.out_types)
    if element_count < tuning.MIN_DENSE_ELEMENTS or byte_count > tuning.MAX_DENSE_BYTES:
        return None
    if not all(dtypes.is_inexact(x.dtype) for x in [*in_types, *graph.out_types]):
        return None
    max_colors = column_count // tuning.MIN_COMPRESSION_RATIO
    columns = Columns(column_count, element_count // tuning.MIN_COMPRESSION_RATIO, max_colors)
    # A zero factor hides nothing here: 0 times an overflow in another column of a color is NaN.
    analysis = Analysis(columns, False, tuning.MAX_OPTIONAL_STEPS)
    try:
        pattern = analysis.detect_pattern(graph, describe_captured(linear.captured))
    except AnalysisLimitError:
        return None
    coloring = compression.color_for_jvps(pattern)
    if coloring.jvp_count > max_colors:
        return None
    results = compression.run_colored_passes(
        linear.replay, in_types, coloring.column_colors, description
    )
    shapes = ([x.shape for x in types] for types in (graph.out_types, in_types))
    return [
        [_scatter_block(block, result, y, x, is_transposed) for block, x in zip(row, in_types)]
        for row, result, y in zip(
            compression.split_into_blocks(coloring, *shapes), results, graph.out_types
        )
    ]


def _scatter_block(
    block: compression.Block, result: Array, y: ArrayType, x: ArrayType, is_transposed: bool
) -> Array:
    values, coordinates = block.gather_values(result, None, y.dtype), list(block.indices.values.T)
    shape = y.shape + x.shape
    if is_transposed:
        shape, coordinates = x.shape + y.shape, coordinates[y.ndim :] + coordinates[: y.ndim]
    if not shape and values.size:
        return reshape(values, ())
    dense = zeros(values.aval.with_shape(shape))
    if not values.size:
        return dense
    windows = reshape(values, (values.size, *[1] * len(shape)))
    return Scatter("add", tuple(range(len(shape))))(dense, windows, *map(from_numpy, coordinates))
