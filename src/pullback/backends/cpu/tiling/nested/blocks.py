"""Evaluate the values of a pairwise region on one block."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.backends.cpu.tiling.nested.bounds import compute_upper_bound
from pullback.backends.cpu.tiling.nested.gathers import is_iota
from pullback.backends.cpu.tiling.nested.masks import MaskedBlock
from pullback.backends.cpu.tiling.nested.regions import PairwiseRegion
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.rewrites.materialize import Materialize
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Atom, Literal, Node
from pullback.core.primitive import Primitive
from pullback.core.source_info import inherited
from pullback.core.types import ArrayType, Shape
from pullback.expr import scalar_ops
from pullback.primitives.arithmetic import eq, minimum
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import Reshape, Transpose, broadcast_to, full, iota, reshape

OPERAND_VIEWS = Reshape, Transpose
"""A block of such an operand is read from its source, which saves a copy of the whole."""
_COUNTER_DTYPES = dtypes.uint32, dtypes.int32, dtypes.uint64, dtypes.int64
Axes = Sequence[int | None]
"""The axis of an array for each dimension of a region."""


class Window(NamedTuple):
    """Window `position` of `size` along a dimension. The last is shifted to fit in `extent`."""

    position: Array
    size: int
    extent: int

    @property
    def start(self) -> Array:
        start = self.position * self.size
        if self.extent % self.size == 0:
            return start
        return minimum(start, scalar_like(start, self.extent - self.size))

    def mask_overlap(self, x: Array, axis: int, identity: float) -> Array:
        """Return `x` with `identity` where its `axis` repeats the previous window."""
        if self.extent % self.size == 0:
            return x
        is_new = self.start + iota(self.size, axis, x.ndim) >= self.position * self.size
        return where(is_new, x, identity)


def reduce_all(op: str, x: Array) -> Array:
    return reduce(op, x, range(x.ndim))


def get_block_type(aval: ArrayType, axes: Axes, sizes: Sequence[int]) -> ArrayType:
    resized = dict(zip(axes, sizes))
    return aval.with_shape(tuple(resized.get(axis, n) for axis, n in enumerate(aval.shape)))


def get_output_axes(region: PairwiseRegion, node: Node) -> list[int | None]:
    return [dimension.get_output_axis(node) for dimension in region.dimensions]


def _compute_flat_indices(aval: ArrayType, shape: Shape, windows: Mapping[int, Window]) -> Array:
    """Return a block of a reshaped iota, such as the counters of random bits."""
    total = full(aval.with_shape(()), 0)
    for axis, size in enumerate(shape):
        index = iota(size, axis, len(shape), aval.dtype)
        if axis in windows:
            index += convert(windows[axis].start, aval.dtype)
        total = total * scalar_like(index, aval.shape[axis]) + index
    return total


class BlockEvaluator:
    """Traces the values of `region` within `windows`, one for each of its dimensions."""

    def __init__(
        self,
        region: PairwiseRegion,
        operands: Mapping[Atom, Array],
        windows: Sequence[Window],
        known_values: Mapping[Atom, Array],
    ) -> None:
        self.region, self.operands, self.windows = region, operands, windows
        self.values = dict(known_values)

    def evaluate(self, x: Atom) -> Array:
        """Return the block of `x`, which is pairwise or defined in the region."""
        if not self.region.get_producer(x):
            node = next(node for node in self.region.use_def.users[x] if node in self.region.phases)
            return self.evaluate_operand(node, node.inputs.index(x))
        # An explicit stack, because a chain of nodes may be longer than the recursion limit.
        stack = [x]
        while stack:
            node = self.region.use_def.producers[stack[-1]]
            missing = [
                y
                for y in self.list_dependencies(node)
                if y not in self.values and self.region.get_producer(y)
            ]
            if stack[-1] in self.values:
                stack.pop()
            elif missing:
                stack += missing
            else:
                block = self.apply_node(node)
                self.values[stack.pop()] = (
                    Materialize()(block) if self.is_shared_operand(node) else block
                )
        return self.values[x]

    def is_shared_operand(self, node: Node) -> bool:
        """Whether to store the block of `node`, which several contractions would each pack."""
        users = self.region.use_def.users.get(node.outputs[0], ())
        products = [
            x for x in users if x in self.region.phases and isinstance(x.primitive, Contract)
        ]
        columns = self.windows[1]
        return (
            len(products) > 1 and node.primitive.elementwise and 1 < columns.size < columns.extent
        )

    def list_dependencies(self, node: Node) -> Sequence[Atom]:
        return node.inputs

    def apply_node(self, node: Node) -> Array:
        """Return the block of the result of `node`. For a reduction it is a partial result."""
        return self.apply_resized(node, *self.evaluate_operands(node))

    def evaluate_operands(self, node: Node) -> list[Array]:
        return [self.evaluate_operand(node, index) for index in range(len(node.inputs))]

    def apply_resized(self, node: Node, *operands: Array) -> Array:
        op, args, inherited.source = node.primitive, list(operands), node.source
        for dimension, window in zip(self.region.dimensions, self.windows):
            if mapping := dimension.mappings.get(node):
                op = axis_mapping.resize_axis(op, mapping, window.size)
            if mapping and mapping.output is None:
                identity = scalar_ops.get_identity(axis_mapping.get_reduction_op(op), args[0].dtype)
                args = [
                    x if axis is None else window.mask_overlap(x, axis, identity)
                    for x, axis in zip(args, mapping.inputs)
                ]
        return op(*args)

    def evaluate_operand(self, node: Node, index: int) -> Array:
        x = node.inputs[index]
        if self.region.get_producer(x):
            return self.evaluate(x)
        return self._slice_operand(
            x, [d.get_input_axis(node, index) for d in self.region.dimensions]
        )

    def _slice_operand(self, x: Atom, axes: Axes) -> Array:
        if isinstance(x, Literal):
            return x.array
        node = self.region.use_def.producers.get(x)
        if node and isinstance(node.primitive, OPERAND_VIEWS):
            mappings = [a if a is None else self.region.find_mapping(node, x, a) for a in axes]
            if mappings.count(None) == axes.count(None):
                op: Primitive = node.primitive
                for mapping, window in zip(mappings, self.windows):
                    op = axis_mapping.resize_axis(op, mapping, window.size) if mapping else op
                return op(
                    self._slice_operand(node.inputs[0], [m and m.inputs[0] for m in mappings])
                )
        sliced = {a: w for a, w in zip(axes, self.windows) if a is not None and w.size < w.extent}
        if not sliced:
            return self.operands[x]
        shape = get_block_type(x.aval, axes, [window.size for window in self.windows]).shape
        if x.aval.dtype in _COUNTER_DTYPES and is_iota(x, self.region.use_def.producers):
            return _compute_flat_indices(x.aval, shape, sliced)
        return Gather(tuple(sliced), shape)(self.operands[x], *[w.start for w in sliced.values()])


class MaskedBlockEvaluator(BlockEvaluator):
    """Traces one column of the blocks that `masked_block` excludes: uniform values, and bounds.

    `bias_maxima` has the maximum of each of `masked_block.biases` over those blocks.
    """

    def __init__(
        self, masked_block: MaskedBlock, row_tile: BlockEvaluator, bias_maxima: Sequence[Array]
    ) -> None:
        rows, columns, *batch = row_tile.windows
        windows = [rows, columns._replace(size=1), *batch]
        super().__init__(row_tile.region, row_tile.operands, windows, row_tile.values)
        self.masked_block = masked_block
        self.bias_maxima = dict(zip(masked_block.biases, bias_maxima, strict=True))
        all_columns = [rows, columns._replace(size=columns.extent), *batch]
        self.whole_rows = BlockEvaluator(self.region, self.operands, all_columns, {})

    def list_dependencies(self, node: Node) -> Sequence[Atom]:
        if node.outputs[0] in self.masked_block.constants:
            return ()
        index = self.masked_block.chosen_operands.get(node.outputs[0])
        return node.inputs if index is None else [node.inputs[index]]

    def apply_node(self, node: Node) -> Array:
        (y,), sizes = node.outputs, [window.size for window in self.windows]
        aval = get_block_type(y.aval, get_output_axes(self.region, node), sizes)
        if y in self.masked_block.constants:
            return full(aval, self.masked_block.constants[y])
        if index := self.masked_block.chosen_operands.get(y):
            return broadcast_to(self.evaluate_operand(node, index), aval.shape)
        if node in self.masked_block.vanishing and node.primitive is eq:
            bound, other = self.evaluate_operands(node)
            return broadcast_to(~(bound < other), aval.shape)
        if y not in self.masked_block.bounded:
            return super().apply_node(node)
        args = self.evaluate_operands(node)
        is_bound = [index in self.masked_block.bounded[y] for index in range(len(args))]
        apply = functools.partial(self.apply_resized, node)
        return broadcast_to(compute_upper_bound(node.primitive, args, is_bound, apply), aval.shape)

    def evaluate_operand(self, node: Node, index: int) -> Array:
        block = super().evaluate_operand(node, index)
        masked_block, axis = self.masked_block, self.region.columns.get_input_axis(node, index)
        if (node, index) in self.bias_maxima:
            return broadcast_to(self.bias_maxima[node, index], block.shape)
        if node.inputs[index] is masked_block.mask and masked_block.excluded_value is not None:
            return full(block.aval, masked_block.excluded_value)
        is_bounded = node.outputs[0] in masked_block.bounded
        if is_bounded and isinstance(node.primitive, Contract) and axis is not None:
            magnitudes = abs(self.whole_rows.evaluate_operand(node, index))
            return reshape(reduce("max", magnitudes, [axis]), block.shape)
        return block
