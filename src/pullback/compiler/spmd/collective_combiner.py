"""Lowers collectives to MPI messages, and combines independent ones into a single message."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from pullback.compiler.spmd.collective_call import CollectiveCall
from pullback.compiler.spmd.partitioner import map_collective_subgraphs
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.graph import Atom, Graph, Literal, Node
from pullback.core.primitive import Primitive
from pullback.core.source_info import inherited
from pullback.core.staging import trace_closed
from pullback.core.tracing import source_info_scope
from pullback.core.types import ArrayType
from pullback.primitives import collectives
from pullback.primitives.collectives import AllGather, Exchange, Permute, ReplicaGroups
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import reshape, zeros
from pullback.primitives.slices import concatenate, take_range
from pullback.runtime.mpi import launcher
from pullback.runtime.mpi.collectives import Kind, Message
from pullback.runtime.mpi.communicator import compute_signature

MAX_MESSAGE_BYTES = 1 << 30
"""MPI's element counts are C ints."""

_MESSAGE_KINDS: dict[type, Kind] = {
    collectives.AllReduce: "psum", AllGather: "all_gather",
    collectives.ReduceScatter: "psum_scatter",
    collectives.AllToAll: "all_to_all", Permute: "ppermute",
}  # fmt: skip
_SUM_COLLECTIVES = collectives.AllReduce, collectives.ReduceScatter


def lower_collectives(graph: Graph, program_name: str) -> Graph:
    """Lower the collectives of `graph`. `program_name` must be equal in all processes."""
    return _CollectiveLowering(program_name).lower_graph(graph)


def summarize_types(xs: Sequence[Array]) -> str:
    """Return the types of the first three of `xs` as text."""
    return ", ".join(str(x.aval) for x in xs[:3]) + f" and {len(xs) - 3} more" * (len(xs) > 3)


def _get_wire_dtype(op: Primitive, dtype: DType) -> DType:
    """MPI cannot add 16-bit floats, and Open MPI's sums of 8- and 16-bit integers saturate."""
    if dtype.itemsize >= 4 or not isinstance(op, _SUM_COLLECTIVES):
        return dtype
    return dtypes.float32 if dtypes.get_kind(dtype) == "f" else dtypes.int32


def _is_combinable(op: Primitive) -> bool:
    """Whether `op` may be combined. Combined all-gathers would keep all their results live at
    once.
    """
    return isinstance(op, Exchange) and not isinstance(op, AllGather)


def _compute_latest_rounds(graph: Graph) -> dict[Node, int]:
    """Return each node's latest round, the final one being 0. Combined collectives end a round."""
    deadlines: dict[Atom, int] = {}
    latest, next_effect = {}, 0
    for node in reversed(graph.nodes):
        round_index = min((deadlines.get(y, 0) for y in node.outputs), default=0)
        if node.primitive.effectful:
            round_index = next_effect = min(round_index, next_effect)
        round_index = latest[node] = round_index - _is_combinable(node.primitive)
        deadlines.update({x: min(round_index, deadlines.get(x, 0)) for x in node.inputs})
    return latest


def _schedule_nodes(graph: Graph) -> Iterator[list[Node]]:
    """Yield the nodes of `graph` in schedule order, singly or as groups of collectives to combine.

    Collectives are scheduled as late as possible, so that all the gradients of a training step are
    in its last round. Other nodes are scheduled as early as possible, which mostly preserves their
    order.
    """
    latest, ready = _compute_latest_rounds(graph), dict[Atom, int]()
    first = last_effect = min(latest.values(), default=0)
    single_nodes = defaultdict[int, list[list[Node]]](list)
    combined_nodes = defaultdict[int, dict[Hashable, list[Node]]](dict)
    for node in graph.nodes:
        op, round_index = (
            node.primitive,
            max((ready.get(x, first) for x in node.inputs), default=first),
        )
        if isinstance(op, Exchange):
            round_index = latest[node]
        elif op.effectful:
            round_index = last_effect = max(round_index, last_effect)
        if _is_combinable(op):
            key = op, _get_wire_dtype(op, node.inputs[0].aval.dtype)
            combined_nodes[round_index].setdefault(key, []).append(node)
        else:
            single_nodes[round_index].append([node])
        ready.update(dict.fromkeys(node.outputs, round_index + _is_combinable(op)))
    for round_index in range(first, 1):
        yield from (*single_nodes[round_index], *combined_nodes[round_index].values())


class _CollectiveLowering:
    def __init__(self, program_name: str) -> None:
        self.program_name, self.message_ids = program_name, itertools.count(1)

    def lower_graph(self, graph: Graph) -> Graph:
        def evaluate_graph(*args: Array) -> list[Array]:
            values: dict[Atom, Array] = dict(zip(graph.inputs, args))

            def read_atom(x: Atom) -> Array:
                return x.array if isinstance(x, Literal) else values[x]

            with source_info_scope():
                for nodes in _schedule_nodes(graph):
                    op, inherited.source = nodes[0].primitive, nodes[0].source
                    operands = [read_atom(x) for node in nodes for x in node.inputs]
                    if isinstance(op, Exchange) and isinstance(op.axis, ReplicaGroups):
                        results = self.emit_combined(op, op.axis, operands)
                    else:
                        results = map_collective_subgraphs(op, self.lower_graph).bind(*operands)
                    values.update(zip((y for node in nodes for y in node.outputs), results))
            return list(map(read_atom, graph.outputs))

        return trace_closed(evaluate_graph, graph.in_types)

    def emit_combined(
        self, op: Exchange, groups: ReplicaGroups, xs: Sequence[Array]
    ) -> Sequence[Array]:
        """Apply `op` to each of `xs`, concatenated into as few messages as possible."""
        dtype, types = _get_wire_dtype(op, xs[0].dtype), [op.abstract_eval(x.aval) for x in xs]
        widths = [math.prod(x.shape[op.has_chunked_operand :]) for x in xs]
        if not sum(widths) * dtype.itemsize:
            return list(map(zeros, types))
        row_count = groups.size if op.has_chunked_operand else 1
        parts = [reshape(convert(x, dtype), (row_count, width)) for x, width in zip(xs, widths)]
        packed, max_columns = (
            concatenate(parts, 1),
            MAX_MESSAGE_BYTES // (groups.size * dtype.itemsize),
        )
        columns = range(packed.shape[1])
        chunks = [
            take_range(packed, 1, columns[start : start + max_columns])
            for start in columns[::max_columns]
        ]
        received = concatenate(
            [self.emit_message(op, groups, x, summarize_types(xs)) for x in chunks], 1
        )
        ends = itertools.accumulate(widths)
        results = [
            take_range(received, 1, range(end - width, end)) for end, width in zip(ends, widths)
        ]
        return [convert(reshape(y, t.shape), t.dtype, t.weak_type) for y, t in zip(results, types)]

    def emit_message(self, op: Exchange, groups: ReplicaGroups, x: Array, contents: str) -> Array:
        kind, width = _MESSAGE_KINDS[type(op)], x.shape[1]
        element, size = "BYTE", 1
        if isinstance(op, _SUM_COLLECTIVES):
            real = dtypes.to_real(x.dtype) if dtypes.get_kind(x.dtype) == "c" else x.dtype
            element, size = real.name.upper(), real.itemsize
        group_rank = groups.get_group(launcher.process_index()).index(launcher.process_index())
        partners = (
            (op.sources[group_rank], op.destinations[group_rank]) if isinstance(op, Permute) else ()
        )
        description = (
            f"{kind} of {contents}, message {next(self.message_ids)} of {self.program_name}"
        )
        count = width * x.dtype.itemsize // size
        message = Message(
            kind,
            groups.name,
            count,
            element,
            compute_signature(description),
            description,
            *partners,
        )
        result = ArrayType((groups.size if op.has_chunked_result else 1, width), x.dtype)
        y = CollectiveCall(message, result)(x)
        return zeros(result) if partners and message.source < 0 else y
