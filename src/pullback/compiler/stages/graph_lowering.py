"""Lowers a graph to stages: kernels, control flow, and calls to LAPACK, Python and MPI."""

from collections.abc import Hashable, Sequence

from pullback.compiler.analysis import materialization
from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.rewrites.materialize import Materialize
from pullback.compiler.spmd.collective_call import CollectiveCall
from pullback.compiler.stages import cloning, ir
from pullback.compiler.stages.fusion import KernelBuilder
from pullback.compiler.stages.ir import Block, Buffer, Program
from pullback.compiler.tiles import Tiles, TileSpec
from pullback.control.branches import Switch
from pullback.control.while_loop import While
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.core.types import ArrayType
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.fft_pass import Butterflies
from pullback.primitives.indexing import Scatter
from pullback.primitives.linalg.lapack import Lapack, VectorizedLapack
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Empty, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Slice
from pullback.primitives.sorting import TopK
from pullback.primitives.sparse import SparseMatvec
from pullback.runtime.callback import Callback

_ALWAYS_LOWERED = Reshape, Transpose, Broadcast, Slice, Reduce


def lower_to_stages(graph: Graph, forwarded: Sequence[int]) -> Program:
    """Lower `graph` to stages. `forwarded` gives each output's argument index, or -1 if
    computed.
    """
    arguments = [Buffer.from_aval(var.aval) for var in graph.inputs]
    output_buffers = [
        Buffer.from_aval(atom.aval) if n < 0 else None for atom, n in zip(graph.outputs, forwarded)
    ]
    results = [buffer or arguments[n] for buffer, n in zip(output_buffers, forwarded)]
    return Program(arguments, results, _lower_graph(graph, arguments, output_buffers))


def _lower_graph(graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer | None]) -> Block:
    """Return the stages that write the outputs of `graph` to `outputs`, skipping those that are
    None.
    """
    builder, copies = _StageBuilder(graph, inputs), Block()
    for atom, buffer in zip(graph.outputs, outputs):
        if buffer and isinstance(atom, Var) and atom not in builder.inliner.buffers:
            builder.inliner.buffers[atom] = buffer
        elif buffer:
            copies += builder.fill_buffer(buffer, atom)
    reversed_blocks = [copies, *map(builder.lower_node, reversed(_schedule_scatters_late(graph)))]
    return builder.resolve_block(
        [stage for stages in reversed(reversed_blocks) for stage in stages]
    )


def _schedule_scatters_late(graph: Graph) -> list[Node]:
    """Return the nodes with each scatter delayed to its first use, so that it can update in
    place.
    """
    order, deferred = list[Node](), dict[Atom, Node]()
    for node in graph.nodes:
        if isinstance(node.primitive, Scatter):
            deferred[node.outputs[0]] = node
            continue
        if not deferred.keys().isdisjoint(node.inputs):
            needed, _ = find_live_nodes(list(deferred.values()), node.inputs)
            order += [deferred.pop(scatter.outputs[0]) for scatter in needed]
        order.append(node)
    return [*order, *deferred.values()]


class _StageBuilder(KernelBuilder):
    """Chooses the stages of each node, and builds those that are not kernels."""

    def __init__(self, graph: Graph, inputs: Sequence[Buffer]) -> None:
        super().__init__(graph, inputs)
        self.lowered_tile_bodies: dict[Hashable, tuple[Block, list[Buffer]]] = {}
        """The stages of each tile body, with its tile buffers. Repeated layers share a body."""

    def lower_node(self, node: Node) -> Block:
        op, is_needed = node.primitive, any(map(self.inliner.is_needed, node.outputs))
        if is_needed and (op.elementwise or isinstance(op, _ALWAYS_LOWERED)) and op.has_lowering:
            return self.inline_or_materialize(node, op.lower)  # The usual case is tested first.
        match op:
            case While():
                return self.lower_while(op, node)
            case Switch():
                return self.lower_switch(op, node)
            case Check():
                return self.lower_check(op, node)
            case _ if isinstance(op, Empty) or not (is_needed or op.effectful):
                return []
            case CollectiveCall():
                return self.lower_collective(op, node)
            case Tiles():
                return self.lower_tiles(op, node)
            case Contract():
                return self.lower_contraction(op, node)
            case Cumulative():
                return self.lower_prefix_scan(op, node)
            case Butterflies():
                return self.lower_fft_pass(op, node)
            case Lapack() | VectorizedLapack():
                return self.lower_lapack_call(op, node)
            case Materialize():
                return self.fill_buffer(self.materialize(node.outputs[0]), node.inputs[0])
            case SparseMatvec():
                return self.lower_sparse_matvec(op, node)
            case TopK():
                return self.lower_top_k(op, node)
            case Scatter() if op.needs_numpy(node.inputs[0].aval):
                return self.lower_host_call(node)
            case Scatter() if not materialization.is_inlinable_scatter(node):
                return self.lower_scatter(op, node)
            case Concatenate() if self.should_materialize_concat(node):
                return self.lower_concatenate(op, node)
        return (
            self.inline_or_materialize(node, op.lower)
            if op.has_lowering
            else self.lower_host_call(node)
        )

    # Calls to LAPACK, to Python and to MPI

    def lower_lapack_call(self, op: Lapack | VectorizedLapack, node: Node) -> Block:
        results = list(map(self.materialize, node.outputs))
        read, prologue = self.materialize_atoms(node.inputs[op.updated_count :])
        for buffer, atom in zip(results, node.inputs[: op.updated_count]):
            prologue += self.initialize_buffer(buffer, atom)
        return [*prologue, ir.LapackCall(op, results + read, node.source)]

    def lower_host_call(self, node: Node) -> Block:
        op, (inputs, prologue) = node.primitive, self.materialize_atoms(node.inputs)
        in_types, out_types = ([x.aval for x in atoms] for atoms in (node.inputs, node.outputs))
        callback = Callback(
            op.compute_results, in_types, out_types, op.get_min_rows_per_thread(*in_types)
        )
        outputs = list(map(self.materialize, node.outputs))
        return [*prologue, ir.HostCall(callback, inputs, outputs, op, node.source)]

    def lower_collective(self, op: CollectiveCall, node: Node) -> Block:
        (inputs, prologue), outputs = (
            self.materialize_atoms(node.inputs),
            list(map(self.materialize, node.outputs)),
        )
        return [*prologue, ir.HostCall(op.message.callback, inputs, outputs, op, node.source)]

    def lower_check(self, op: Check, node: Node) -> Block:
        (var,), (_, failed, invalid_value) = node.outputs, node.inputs
        value = (
            self.inline_or_materialize(node, lambda indices, x, *_: x[indices])
            if var.aval.size
            else []
        )
        flag, reported = Buffer.from_aval(failed.aval), Buffer.from_aval(invalid_value.aval)
        raise_call = ir.HostCall(
            Callback(op.raise_error, [invalid_value.aval], []), [reported], [], op, op.source
        )
        flag_stages = self.fill_buffer(flag, failed)
        return [
            *flag_stages,
            ir.Branch(
                flag, [[], [*self.fill_buffer(reported, invalid_value), raise_call]], (), True
            ),
            *value,
        ]

    # Control flow

    def lower_while(self, op: While, node: Node) -> Block:
        constants, prologue = self.materialize_atoms(node.inputs[: op.constant_count])
        current = list(map(self.materialize, node.outputs))
        for buffer, atom in zip(current, node.inputs[op.constant_count :]):
            prologue += self.initialize_buffer(buffer, atom)
        next_values = [Buffer(x.shape, x.dtype, x.strides) for x in current]
        flag = Buffer.from_aval(op.condition.outputs[0].aval)
        condition = _lower_graph(op.condition, constants + current, [flag])
        body = _lower_graph(op.body, constants + current, next_values)
        carried = list(zip(current, next_values))
        return [
            *prologue,
            ir.Loop(condition, flag, body, carried, op.trip_count, op.is_batch_masked),
        ]

    def lower_switch(self, op: Switch, node: Node) -> Block:
        (index, *operands), prologue = self.materialize_atoms(node.inputs)
        results = list(map(self.materialize, node.outputs))
        branches = [_lower_graph(graph, operands, results) for graph in op.branches]
        return [*prologue, ir.Branch(index, branches, results, isinstance(op, Guard))]

    def lower_tiles(self, op: Tiles, node: Node) -> Block:
        operands, prologue = self.materialize_atoms(node.inputs)
        inputs = list(map(_make_tile_view, op.body.in_types, operands, op.operands))
        outputs = list(
            map(_make_tile_view, op.body.out_types, map(self.materialize, node.outputs), op.results)
        )
        tiles = [view.tile for view in (*inputs, *outputs)]
        key = id(op.body), op.operands, op.results
        if first := self.lowered_tile_bodies.get(key):
            body = cloning.clone_block(first[0], zip(first[1], tiles))
        else:
            body = _lower_graph(op.body, tiles[: len(inputs)], tiles[len(inputs) :])
            if cloning.can_clone_block(body):
                self.lowered_tile_bodies[key] = body, tiles
        return [*prologue, ir.Tiling(body, op.count, op.parallel, inputs, outputs)]


def _make_tile_view(tile: ArrayType, array: Buffer, tile_spec: TileSpec | None) -> ir.TileView:
    tile_buffer, strides = (
        Buffer.from_aval(tile),
        Buffer.from_aval(tile_spec.get_full_type(tile) if tile_spec else tile).strides,
    )
    return ir.TileView(Buffer(tile_buffer.shape, tile_buffer.dtype, strides), array, tile_spec)
