"""Builds a kernel for each materialized value, with the inlined values fused into it."""

import math
from collections.abc import Callable, Sequence

from pullback.compiler.analysis import materialization
from pullback.compiler.stages import ir
from pullback.compiler.stages.inlining import FusionGroup, Inliner, Operand, UseCounts
from pullback.compiler.stages.ir import Block, Buffer, Kernel, LoopKernel, Store
from pullback.compiler.stages.layouts import make_padded_fft_buffer
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.tuples import replace_item
from pullback.core.types import Shape
from pullback.expr import index_ops
from pullback.expr.nodes import Expr, Indices, Load
from pullback.primitives.contraction import Contract
from pullback.primitives.fft_pass import Butterflies
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import Cumulative
from pullback.primitives.shapes import Empty
from pullback.primitives.slices import Concatenate
from pullback.primitives.sorting import TopK
from pullback.primitives.sparse import SparseMatvec


class KernelBuilder:
    """Builds the kernels of one graph. Nodes must be lowered in reverse order."""

    def __init__(self, graph: Graph, inputs: Sequence[Buffer]) -> None:
        self.inliner = Inliner(graph, inputs)
        self.materialize, self.make_operands = self.inliner.materialize, self.inliner.make_operands
        self.uninitialized = {n.outputs[0] for n in graph.nodes if isinstance(n.primitive, Empty)}
        self.groups: dict[int, FusionGroup] = {}

    def register_kernel(self, kernel: Kernel, group: FusionGroup) -> Block:
        self.groups[id(kernel)] = group
        return [kernel]

    def resolve_block(self, block: Block) -> Block:
        for index, stage in enumerate(block):
            if isinstance(stage, ir.Branch):
                stage.branches = list(map(self.resolve_block, stage.branches))
            elif isinstance(stage, Kernel) and id(stage) in self.groups:
                block[index] = self.inliner.resolve_kernel(stage, self.groups.pop(id(stage)))
        return block

    # Loop kernels

    def build_loop_kernel(
        self,
        buffer: Buffer,
        shape: Shape,
        build_value: Callable[[Indices, UseCounts], Expr],
        origin: Shape | None = None,
    ) -> Block:
        """Return a kernel that stores `build_value` at each index of `shape`, offset by
        `origin`.
        """
        if 0 in shape or not buffer.nbytes:
            return []
        iter_vars, group = index_ops.make_iter_vars(shape), FusionGroup()
        indices = index_ops.make_indices(iter_vars)
        store_indices = (
            tuple(index + start for index, start in zip(indices, origin)) if origin else indices
        )
        store = Store(buffer, store_indices, build_value(indices, {group: math.prod(shape)}))
        return self.register_kernel(LoopKernel((store,), iter_vars), group)

    def inline_or_materialize(self, node: Node, lower: Callable[..., Expr]) -> Block:
        def build_value(indices: Indices, use_counts: UseCounts) -> Expr:
            return lower(indices, *self.make_operands(node, use_counts, indices))

        if self.inliner.try_inline(node, lower):
            return []
        return self.build_loop_kernel(
            self.materialize(node.outputs[0]), node.outputs[0].aval.shape, build_value
        )

    def fill_buffer(self, buffer: Buffer, atom: Atom, origin: Shape | None = None) -> Block:
        def build_value(indices: Indices, use_counts: UseCounts) -> Expr:
            return Operand(self.inliner, atom, use_counts, indices)[indices]

        return self.build_loop_kernel(buffer, atom.aval.shape, build_value, origin)

    def initialize_buffer(self, buffer: Buffer, atom: Atom) -> Block:
        """Return the stages that copy `atom` to `buffer` before an in-place update."""
        return [] if atom in self.uninitialized else self.fill_buffer(buffer, atom)

    def materialize_atoms(self, atoms: Sequence[Atom]) -> tuple[list[Buffer], Block]:
        """Return a buffer for each of `atoms`, and the stages that fill those of literals."""
        buffers = [
            self.materialize(x) if isinstance(x, Var) else Buffer.from_aval(x.aval) for x in atoms
        ]
        literals = [pair for pair in zip(buffers, atoms) if isinstance(pair[1], Literal)]
        return buffers, [stage for pair in literals for stage in self.fill_buffer(*pair)]

    def should_materialize_concat(self, node: Node) -> bool:
        return node.outputs[0] in self.inliner.buffers or not materialization.is_inlinable_concat(
            node
        )

    def lower_concatenate(self, op: Concatenate, node: Node) -> Block:
        (var,), stages = node.outputs, Block()
        for atom, span in zip(node.inputs, op.get_spans(x.aval.shape for x in node.inputs)):
            origin = replace_item([0] * var.aval.ndim, op.axis, span.start)
            stages += self.fill_buffer(self.materialize(var), atom, origin)
        return stages

    def lower_scatter(self, op: Scatter, node: Node) -> Block:
        """Return a copy, which `aliasing` elides if the operand is dead, and an in-place update."""
        (var,), old, windows = node.outputs, node.inputs[0], node.inputs[1].aval
        buffer, group, iter_vars = (
            self.materialize(var),
            FusionGroup(),
            index_ops.make_iter_vars(windows.shape),
        )
        indices, batch_ndim = index_ops.make_indices(iter_vars), windows.ndim - old.aval.ndim
        _, update, *starts = self.make_operands(node, {group: windows.size}, indices)
        for start in starts:
            start.use_counts = {group: math.prod(windows.shape[:batch_ndim])}
        target, in_bounds = op.lower_destination(
            indices, old.aval.shape, windows.shape[batch_ndim:], starts
        )
        value = op.combine_update(Load.make(var, target, update.dtype), update[indices])
        serial_axes = frozenset(
            iter_var for iter_var in iter_vars[:batch_ndim] if iter_var.extent > 1
        )
        kernel = LoopKernel((Store(buffer, target, value, in_bounds),), iter_vars, serial_axes)
        self.inliner.overwritten.add(old)
        return self.initialize_buffer(buffer, old) + self.register_kernel(kernel, group)

    def lower_fft_pass(self, op: Butterflies, node: Node) -> Block:
        (var,), group, (batch_size, _, *others) = (
            node.outputs,
            FusionGroup(),
            node.inputs[0].aval.shape,
        )
        indices = index_ops.make_indices(
            iter_vars := index_ops.make_iter_vars([batch_size, *others])
        )
        # Inlined operands are duplicated for each element of a butterfly. Doubling the use count
        # inlines only the cheap ones.
        operands = self.make_operands(node, {group: 2 * batch_size * math.prod(others)}, indices)
        buffer = self.inliner.buffers.setdefault(var, make_padded_fft_buffer(var.aval))
        stores = [Store(buffer, *pair) for pair in op.lower_transform(indices, *operands)]
        return self.register_kernel(LoopKernel(tuple(stores), iter_vars), group)

    # Specialized kernels

    def lower_contraction(self, op: Contract, node: Node) -> Block:
        (var,), group, operands = node.outputs, FusionGroup(), []
        for x, other in zip(self.make_operands(node, {group: 0}, ()), node.inputs[::-1]):
            indices, size = (
                index_ops.make_indices(index_ops.make_iter_vars(x.shape)),
                x.atom.aval.size,
            )
            pack_count = materialization.estimate_pack_count(op, x.atom, other)
            operands.append(
                Operand(self.inliner, x.atom, {group: pack_count * size}, indices)[indices]
            )
        indices = index_ops.make_indices(index_ops.make_iter_vars(var.aval.shape))
        store = Store(self.materialize(var), indices, ir.make_accumulator(var.aval.dtype))
        return self.register_kernel(ir.Contraction((store,), (operands[0], operands[1]), op), group)

    def lower_prefix_scan(self, op: Cumulative, node: Node) -> Block:
        (var,), group = node.outputs, FusionGroup()
        iter_vars = index_ops.make_iter_vars(var.aval.shape)
        indices, scan_axis = index_ops.make_indices(iter_vars), iter_vars[op.axis]
        if op.reverse:
            indices = replace_item(indices, op.axis, scan_axis.extent - 1 - scan_axis.index)
        (x,) = self.make_operands(node, {group: var.aval.size}, indices)
        store = Store(self.materialize(var), indices, x[indices])
        return self.register_kernel(ir.PrefixScan((store,), iter_vars, op.op, scan_axis), group)

    def lower_sparse_matvec(self, op: SparseMatvec, node: Node) -> Block:
        (var,), group, size = node.outputs, FusionGroup(), node.inputs[0].aval.size
        row, entry, column = index_ops.make_iter_vars(
            [op.row_count, size, node.inputs[3].aval.size]
        )
        # Operands are evaluated partly in scalar code. Doubling the use count inlines only
        # the cheap ones.
        data, rows, columns, x = self.make_operands(
            node, {group: 2 * size}, (row.index, entry.index, column.index)
        )
        row_indices = [row.index, row.index + 1] if op.is_compressed else [entry.index]
        kernel = ir.SparseMatvecKernel(
            (Store(self.materialize(var), (row.index,), ir.make_accumulator(var.aval.dtype)),),
            (row, entry, column),
            (data[(entry.index,)], x[(column.index,)]),
            columns[(entry.index,)],
            tuple(rows[(index,)] for index in row_indices),
        )
        return self.register_kernel(kernel, group)

    def lower_top_k(self, op: TopK, node: Node) -> Block:
        group, keys = FusionGroup(), node.inputs[0].aval
        iter_vars, (rank,) = (
            index_ops.make_iter_vars(keys.shape),
            index_ops.make_inner_vars([op.count], ()),
        )
        indices = index_ops.make_indices(iter_vars)
        (x,) = self.make_operands(node, {group: keys.size}, indices)
        store = Store(
            self.materialize(node.outputs[0]),
            replace_item(indices, op.axis, rank.index),
            x[indices],
        )
        return self.register_kernel(
            ir.TopKKernel((store,), iter_vars, op.count, iter_vars[op.axis]), group
        )
