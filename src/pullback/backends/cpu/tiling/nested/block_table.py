"""Evaluate a region's mask on every block, once for all the batch elements that share it."""

import itertools
import math
from collections.abc import Mapping, Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling.nested.blocks import BlockEvaluator, Window, reduce_all
from pullback.backends.cpu.tiling.nested.masks import MaskedBlock
from pullback.backends.cpu.tiling.nested.tasks import map_tasks
from pullback.control.while_loop import ZERO, read_row, run_while, write_rows
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Atom
from pullback.core.types import ArrayType
from pullback.primitives.shapes import Empty


class BlockTable:
    """For each block of `sizes`: whether the mask includes any of it, and each bias's maximum."""

    def __init__(
        self, masked_block: MaskedBlock, operands: Mapping[Atom, Array], sizes: Sequence[int]
    ) -> None:
        self.masked_block, self.region = masked_block, masked_block.region
        self.operands, self.sizes = operands, sizes
        self.extents = [dimension.extent for dimension in self.region.dimensions]
        mask_use = next(
            (node, node.inputs.index(masked_block.mask))
            for node in self.region.phases
            if masked_block.mask in node.inputs
        )
        self.uses = [mask_use, *masked_block.biases]
        # A dimension along which nothing varies has one entry.
        row_count, _, *batch_counts = (
            -(-dimension.extent // size)
            if any(dimension.get_input_axis(*use) is not None for use in self.uses)
            else 1
            for dimension, size in zip(self.region.dimensions, sizes)
        )
        grid = [row_count, *batch_counts]
        element_count = math.prod(grid) * sizes[0] * self.region.columns.extent
        is_parallel = element_count >= tuning.MIN_PARALLEL_MASK_ELEMENTS
        self.tables = map_tasks(self._summarize_row_tile, grid, is_parallel)

    def read_row_tile(self, windows: Sequence[Window]) -> list[Array]:
        """Return the flags, and then the maxima, of the blocks of the row tile at `windows`."""
        rows, _, *batch = windows
        tables = self.tables
        for window in rows, *batch:
            tables = [read_row(x, window.position if x.shape[0] > 1 else ZERO) for x in tables]
        return tables

    def _summarize_row_tile(self, row_index: Array, *batch_indices: Array) -> Sequence[Array]:
        def summarize_block(index: Array, *summaries: Array) -> list[Array]:
            windows = map(Window, [row_index, index, *batch_indices], self.sizes, self.extents)
            evaluator = BlockEvaluator(self.region, self.operands, list(windows), {})
            mask, *biases = itertools.starmap(evaluator.evaluate_operand, self.uses)
            entries = [self._is_included(mask), *[reduce_all("max", x) for x in biases]]
            return [index + 1, *write_rows(summaries, index, entries)]

        count = -(-self.extents[1] // self.sizes[1])
        bias_dtypes = [node.inputs[index].aval.dtype for node, index in self.masked_block.biases]
        summaries = [Empty(ArrayType((count,), x))() for x in (dtypes.bool_, *bias_dtypes)]
        return run_while(lambda index, *_: index < count, summarize_block, [ZERO, *summaries])[1:]

    def _is_included(self, mask: Array) -> Array:
        if self.masked_block.excluded_value is None:
            return ~(reduce_all("max", mask) <= tuning.MAX_MASKING_BIAS)
        return reduce_all("max", ~mask if self.masked_block.excluded_value else mask)
