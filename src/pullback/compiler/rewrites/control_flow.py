"""Rewrites of the subgraphs of loops and branches, and loop-invariant code motion."""

from collections.abc import Sequence
from dataclasses import replace

from pullback.compiler import tuning
from pullback.compiler.analysis.materialization import find_streamed_values
from pullback.compiler.analysis.primitive_kinds import is_native
from pullback.compiler.rewrites.driver import (
    Rules,
    emit_unchanged,
    get_options,
    retrace_graph,
    rewrite_subgraph,
    trace_subgraph,
)
from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.rewrites.simplify import get_splat_constant
from pullback.compiler.tiles import Tiles
from pullback.control.branches import Switch
from pullback.control.while_loop import While
from pullback.core.array import Array, Concrete
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.staging import Constant
from pullback.primitives.contraction import Contract
from pullback.primitives.linalg.lapack import Lapack, VectorizedLapack
from pullback.primitives.shapes import Broadcast, Iota, Reshape, Transpose, broadcast_to
from pullback.primitives.slices import Pad

rules = Rules()
_ZERO_COST_PRIMITIVES = Broadcast, Iota, Reshape, Constant
"""These are free when inlined in a loop, but would have to be materialized if hoisted."""


def _specialize_graph(graph: Graph, args: Sequence[Array], invariant_count: int) -> Graph:
    """Return `graph` rewritten, with constants among the first `invariant_count` `args` folded
    in.
    """
    constants = [get_splat_constant(x) if i < invariant_count else None for i, x in enumerate(args)]

    def call_specialized(*inputs: Array) -> Sequence[Array]:
        values = [x if n is None else broadcast_to(n, x.shape) for x, n in zip(inputs, constants)]
        return retrace_graph(graph, *values)

    return trace_subgraph(call_specialized, graph.in_types)


@rules.register(Switch)
def rewrite_branches(op: Switch, index: Array, *args: Array) -> Sequence[Array]:
    if type(index) is Concrete:
        return op.branches[min(max(int(index.values), 0), len(op.branches) - 1)](*args)
    branches = tuple(_specialize_graph(graph, args, len(args)) for graph in op.branches)
    return emit_unchanged(replace(op, branches=branches), index, *args)


@rules.register(Tiles)
def rewrite_tile_body(op: Tiles, *args: Array) -> Sequence[Array]:
    return emit_unchanged(replace(op, body=rewrite_subgraph(op.body)), *args)


@rules.register(While)
def hoist_invariants(op: While, *args: Array) -> Sequence[Array]:
    """Hoist loop-invariant nodes out of `op`. This is safe even if the trip count is zero."""
    constant_count, constants = op.constant_count, list(args[: op.constant_count])
    graphs = [_specialize_graph(graph, args, constant_count) for graph in (op.condition, op.body)]
    splits = [_split_loop_invariants(graph, constant_count) for graph in graphs]
    hoisted = [x for preheader, _ in splits for x in preheader(*constants)]
    # Both graphs take every hoisted value, and each ignores the other's.
    hoisted_vars = [[x for x in preheader.outputs if isinstance(x, Var)] for preheader, _ in splits]
    inputs = (
        hoisted_vars[0] + [Var(x.aval) for x in hoisted_vars[1]],
        [Var(x.aval) for x in hoisted_vars[0]] + hoisted_vars[1],
    )
    inner = [
        Graph([*first, *graph.inputs[constant_count:]], loop_nodes, graph.outputs)
        for first, graph, (_, loop_nodes) in zip(inputs, graphs, splits)
    ]
    return emit_unchanged(
        replace(op, condition=inner[0], body=inner[1]), *hoisted, *args[constant_count:]
    )


def _should_rematerialize(node: Node, loop_nodes: Sequence[Node]) -> bool:
    """Whether the invariant `node` is cheaper to inline in `loop_nodes` than to store."""
    match node:
        case Node(Pad(), _, [var]):
            return var.aval.dtype.kind == "b"
        case Node(Transpose(), _, [var]) if var.aval.nbytes > tuning.MAX_HOISTED_TRANSPOSE_BYTES:
            return all(isinstance(x.primitive, Contract) for x in loop_nodes if var in x.inputs)
    return isinstance(node.primitive, _ZERO_COST_PRIMITIVES)


def _split_loop_invariants(graph: Graph, constant_count: int) -> tuple[Graph, list[Node]]:
    """Return the graph of the loop-invariant values of `graph`, and the nodes left in the loop."""
    invariant: set[Atom] = set(graph.inputs[:constant_count])
    preheader, loop_nodes = [], []
    for node in graph.nodes:
        can_hoist = is_native(node.primitive) or isinstance(
            node.primitive, Lapack | VectorizedLapack | Guard
        )
        if can_hoist and all(x in invariant or type(x) is Literal for x in node.inputs):
            preheader.append(node)
            invariant.update(node.outputs)
        else:
            loop_nodes.append(node)
    needed = {x for node in loop_nodes for x in node.inputs} | set(graph.outputs)
    rematerialized, target = [], get_options().target
    # A GPU's library products need their operands in memory.
    streamed = (
        set() if target.is_gpu else find_streamed_values(preheader, loop_nodes, target.l2_bytes)
    )
    for node in reversed(preheader):
        is_free = _should_rematerialize(node, loop_nodes)
        if (is_free or node.outputs[0] in streamed) and node.outputs[0] in needed:
            rematerialized.append(node)
            needed = needed.difference(node.outputs).union(node.inputs)
    candidates = [
        *graph.inputs[:constant_count],
        *(var for node in preheader for var in node.outputs),
    ]
    live_outs = [var for var in candidates if var in needed]
    return Graph(graph.inputs[:constant_count], preheader, live_outs), rematerialized[
        ::-1
    ] + loop_nodes
