"""Trace the loops that compute the reductions of a pairwise region."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from pullback.backends.cpu.tiling.nested.block_table import BlockTable
from pullback.backends.cpu.tiling.nested.blocks import (
    BlockEvaluator,
    MaskedBlockEvaluator,
    Window,
    get_block_type,
    get_output_axes,
    reduce_all,
)
from pullback.backends.cpu.tiling.nested.planning import NestedPlan
from pullback.backends.cpu.tiling.nested.regions import PairwiseRegion
from pullback.backends.cpu.tiling.nested.tasks import map_tasks
from pullback.compiler.analysis.axis_mapping import get_reduction_op
from pullback.control.while_loop import ZERO, read_row, run_while, write_rows
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Atom, Node
from pullback.core.types import ArrayType
from pullback.expr import scalar_ops
from pullback.primitives.arithmetic import maximum, minimum
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import COMBINERS, reduce
from pullback.primitives.shapes import Empty, full, iota, reshape, transpose
from pullback.primitives.slices import concatenate, take_range

_FLAG = ArrayType((), dtypes.bool_)


class LoopNest:
    """The loops of `region`, which read `operands` and return the reductions in `results`.

    A task stacks the blocks of each result: by row tile if the result has rows, by column block if
    it has columns, and otherwise it has one. They are reassembled after all tasks.
    """

    def __init__(
        self,
        region: PairwiseRegion,
        plan: NestedPlan,
        operands: Mapping[Atom, Array],
        results: Sequence[Node],
    ) -> None:
        self.region, self.plan, self.operands = region, plan, operands
        self.reductions, self.results = region.reductions, results
        self.row_tile_count = -(-region.rows.extent // plan.row_tile_size)
        self.block_count = -(-region.columns.extent // plan.column_block_size)
        self.group_count = plan.group_count or 1
        self.batch_sizes = [1 if plan.group_count else d.extent for d in region.batch_dimensions]
        self.sizes = [plan.row_tile_size, plan.column_block_size, *self.batch_sizes]
        self.task_shape = [
            *(d.extent // size for d, size in zip(region.batch_dimensions, self.batch_sizes)),
            self.group_count,
        ]
        self.last_phase = max(region.phases.values())
        self.saved_values = self._find_saved_values() if self.block_count > 1 else {}
        self.masked_block = plan.masked_block if self.block_count > 1 else None
        self.block_table = self.masked_block and BlockTable(self.masked_block, operands, self.sizes)

    def _find_saved_values(self) -> dict[Node, int]:
        """Return the expensive nodes that several phases read, each with the first of them."""
        region, first_phases, saved = self.region, dict[Node, int](), {}
        for phase in range(self.last_phase + 1):
            needed = {
                x for node in self.reductions if region.phases[node] == phase for x in node.inputs
            }
            for node in reversed(region.phases):
                if node.outputs[0] not in needed or node.outputs[0] not in region.pairwise:
                    continue
                first_phase = first_phases.setdefault(node, phase)
                if first_phase < phase and not region.use_def.policy.is_rematerializable(node):
                    saved[node] = first_phase
                else:
                    needed.update(node.inputs)
        return saved

    def get_block_type(self, node: Node) -> ArrayType:
        return get_block_type(node.outputs[0].aval, get_output_axes(self.region, node), self.sizes)

    def has_rows(self, node: Node) -> bool:
        return self.region.rows.get_output_axis(node) is not None

    def has_columns(self, node: Node) -> bool:
        return self.region.columns.get_output_axis(node) is not None

    # Tasks

    def compute_results(self) -> list[Array]:
        if self.plan.group_count:
            stacks = map_tasks(self.run_task, self.task_shape, parallel=True)
        else:
            results = self.run_task(*[ZERO] * len(self.task_shape))
            stacks = [reshape(x, (*self.task_shape, *x.shape)) for x in results]
        return list(map(self.assemble_result, self.results, stacks))

    def run_task(self, *task_indices: Array) -> Sequence[Array]:
        *batch_indices, group = task_indices
        extents = [dimension.extent for dimension in self.region.dimensions]

        # Row tiles are assigned to the groups round-robin, which balances a triangular mask.
        def has_next_tile(step: Array, *_: Array) -> Array:
            return step * self.group_count + group < self.row_tile_count

        def run_next_tile(step: Array, may_skip: Array, *stacks: Array) -> list[Array]:
            indices = [step * self.group_count + group, ZERO, *batch_indices]
            row_tile = _RowTile(self, list(map(Window, indices, self.sizes, extents)), may_skip)
            new_stacks, is_done = row_tile.run_phases(step, stacks)
            return [step + convert(is_done, step.dtype), is_done, *new_stacks]

        carry = [ZERO, full(_FLAG, True), *map(self.make_stack, self.results)]
        return run_while(has_next_tile, run_next_tile, carry)[2:]

    def make_stack(self, node: Node) -> Array:
        aval = self.get_block_type(node)
        if self.has_rows(node):
            step_count = -(-self.row_tile_count // self.group_count)
            return Empty(aval.with_shape((step_count, *aval.shape)))()
        block_count = self.block_count if self.has_columns(node) else 1
        return _fill_identity(node, aval.with_shape((block_count, *aval.shape)))

    def assemble_result(self, node: Node, stack: Array) -> Array:
        """Return the result of `node` from `stack`, whose axes are (*task, block, *result)."""
        row_axis, column_axis, *batch_axes = get_output_axes(self.region, node)
        group_axis, block_axis = len(batch_axes), len(batch_axes) + 1
        stacked_axes = {axis: [index] for index, axis in enumerate(batch_axes)} | {
            row_axis: [block_axis, group_axis],
            column_axis: [block_axis],
        }
        merged_axes = [
            [*stacked_axes.get(axis, ()), block_axis + 1 + axis]
            for axis in range(node.outputs[0].aval.ndim)
        ]
        kept_axes = [axis for axes in merged_axes for axis in axes]
        reduced_axes = [axis for axis in range(stack.ndim) if axis not in kept_axes]
        shape = [math.prod(stack.shape[axis] for axis in axes) for axes in merged_axes]
        stack = transpose(stack, [*reduced_axes, *kept_axes])
        result = reshape(
            reduce(get_reduction_op(node.primitive), stack, range(len(reduced_axes))), shape
        )
        for axis, size in zip((row_axis, column_axis), self.sizes):
            if axis is not None:
                result = _remove_overlap(result, axis, size, node.outputs[0].aval.shape[axis])
        return result


class _RowTile:
    """The phases of one row tile. Unless `may_skip`, they visit every column block."""

    def __init__(self, nest: LoopNest, windows: Sequence[Window], may_skip: Array) -> None:
        self.nest, self.region, self.windows = nest, nest.region, windows
        self.row_results: dict[Atom, Array] = {}
        self.saved_blocks: dict[Atom, Array] = {}
        """The stacked blocks of each value that an earlier phase saved."""
        self.masked_block = nest.masked_block
        self.is_active: Array | None = None
        """Whether to visit each column block."""
        if nest.block_table:
            is_included, *block_maxima = nest.block_table.read_row_tile(windows)
            self.is_active = is_included | ~may_skip
            self.bias_maxima = [
                reduce_all("max", where(is_included, -math.inf, x)) for x in block_maxima
            ]
            self.has_skipped_blocks = ~reduce_all("min", self.is_active)

    def make_evaluator(self, block_index: Array) -> BlockEvaluator:
        rows, columns, *batch = self.windows
        saved = {x: read_row(stack, block_index) for x, stack in self.saved_blocks.items()}
        windows = [rows, columns._replace(position=block_index), *batch]
        return BlockEvaluator(self.region, self.nest.operands, windows, self.row_results | saved)

    def make_masked_evaluator(self) -> MaskedBlockEvaluator:
        assert self.masked_block
        row_tile = BlockEvaluator(self.region, self.nest.operands, self.windows, self.row_results)
        return MaskedBlockEvaluator(self.masked_block, row_tile, self.bias_maxima)

    def run_blocks(
        self, run_block: Callable[..., Sequence[Array]], carry: Sequence[Array]
    ) -> Sequence[Array]:
        """Apply `carry = run_block(index, *carry)` for the index of each active block."""
        count = self.nest.block_count
        if count == 1:
            return run_block(ZERO, *carry)

        def find_next_block(start: Array) -> Array:
            if self.is_active is None:
                return start
            return reduce(
                "min", where(self.is_active & (iota(count) >= start), iota(count), count), [0]
            )

        def run_next_block(index: Array, *carry: Array) -> list[Array]:
            # The clamp is a no-op that proves `index` in bounds, so that stores are unconditional.
            index = minimum(maximum(index, ZERO), scalar_like(index, count - 1))
            return [find_next_block(index + 1), *run_block(index, *carry)]

        carry = [find_next_block(ZERO), *carry]
        return run_while(lambda index, *_: index < count, run_next_block, carry)[1:]

    def run_phases(self, step: Array, stacks: Sequence[Array]) -> tuple[list[Array], Array]:
        """Return the updated `stacks`, and false if the tile must be redone without skipping."""
        nest = self.nest
        for phase in range(nest.last_phase):
            self.run_phase(phase, {})
        is_done = full(_FLAG, True)
        if self.is_active is not None:
            is_done = self.check_skipped_blocks() | ~self.has_skipped_blocks
            self.is_active &= is_done
        totals = {x: stack for x, stack in zip(nest.results, stacks) if not nest.has_rows(x)}
        totals = self.run_phase(nest.last_phase, totals)
        return [
            totals[x]
            if x in totals
            else write_rows([stack], step, [self.row_results[x.outputs[0]]])[0]
            for x, stack in zip(nest.results, stacks)
        ], is_done

    def check_skipped_blocks(self) -> Array:
        """Return whether the skipped blocks add nothing to any sum, and raise no maximum."""
        assert self.masked_block
        evaluator, zeros = self.make_masked_evaluator(), self.masked_block.required_zeros
        values = [evaluator.evaluate(x) for x in self.masked_block.uniform if x in zeros]
        checks = [reduce_all("min", x == scalar_like(x, 0)) for x in values]
        checks += [
            reduce_all("min", evaluator.apply_node(node) < self.row_results[node.outputs[0]])
            for node in self.masked_block.bounded_maxima
        ]
        return functools.reduce(operator.and_, checks, full(_FLAG, True))

    def run_phase(self, phase: int, totals: Mapping[Node, Array]) -> dict[Node, Array]:
        """Compute the reductions of `phase`. Return `totals`, the stacks of those without rows."""
        nest = self.nest
        row_reductions = [
            x for x in nest.reductions if self.region.phases[x] == phase and nest.has_rows(x)
        ]
        saved = [node for node, first_phase in nest.saved_values.items() if first_phase == phase]
        carry = {node: self.make_accumulator(node) for node in row_reductions} | dict(totals)
        for node in saved:
            aval = nest.get_block_type(node)
            carry[node] = Empty(aval.with_shape((nest.block_count, *aval.shape)))()

        def run_block(index: Array, *arrays: Array) -> list[Array]:
            evaluator, results = self.make_evaluator(index), dict(zip(carry, arrays))
            for node in [x for x in self.region.phases if x in saved]:
                (results[node],) = write_rows(
                    [results[node]], index, [evaluator.evaluate(node.outputs[0])]
                )
                evaluator.values[node.outputs[0]] = read_row(results[node], index)
            for node in [*row_reductions, *totals]:
                op, block = get_reduction_op(node.primitive), evaluator.apply_node(node)
                if nest.has_columns(node) and nest.block_count > 1:
                    results[node] = Scatter(op, (0,))(
                        results[node], reshape(block, (1, *block.shape)), index
                    )
                else:
                    results[node] = COMBINERS[op](
                        results[node], reshape(block, results[node].shape)
                    )
            return list(results.values())

        results = dict(zip(carry, self.run_blocks(run_block, list(carry.values()))))
        self.row_results |= {node.outputs[0]: results[node] for node in row_reductions}
        self.saved_blocks |= {node.outputs[0]: results[node] for node in saved}
        return {node: results[node] for node in totals}

    def make_accumulator(self, node: Node) -> Array:
        """Return the result of the reduction `node` over the skipped blocks."""
        identity = _fill_identity(node, self.nest.get_block_type(node))
        if not self.masked_block or node not in self.masked_block.extrema:
            return identity
        return where(
            self.has_skipped_blocks, self.make_masked_evaluator().apply_node(node), identity
        )


def _fill_identity(node: Node, aval: ArrayType) -> Array:
    return full(aval, scalar_ops.get_identity(get_reduction_op(node.primitive), aval.dtype))


def _remove_overlap(x: Array, axis: int, size: int, extent: int) -> Array:
    """Return `extent` indices along `axis` of `x`, which holds consecutive windows of `size`."""
    whole_extent = extent // size * size
    if whole_extent == extent:
        return take_range(x, axis, range(extent))
    stop = whole_extent + size
    parts = [range(whole_extent), range(stop - extent % size, stop)]
    return concatenate([take_range(x, axis, part) for part in parts], axis)
