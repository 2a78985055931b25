"""Moves a sum along an axis ahead of the linear operations that produce its terms.

In a sum of second derivatives along many directions, each operation is linear in the second-order
terms. Summing those first leaves one vector to propagate instead of one per direction. That is the
forward Laplacian of Li et al. (2023), derived as by Dangel et al. (2025).
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from pullback.compiler import tuning
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.analysis.axis_mapping import AxisMapping
from pullback.compiler.analysis.primitive_kinds import count_macs
from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.rewrites.squared_tangents import SquaredTangents
from pullback.control.batch_masking import MaxTripCount
from pullback.control.branches import trace_switch
from pullback.control.call import Call
from pullback.control.checkpoint import Checkpoint
from pullback.control.graph_utils import inline_calls
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Literal, Node, Var, find_live_nodes
from pullback.core.staging import trace_closed
from pullback.core.tuples import remove_items, replace_item
from pullback.primitives import arithmetic
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Select, accumulate, convert, stop_gradient
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.masks import masking_select
from pullback.primitives.reductions import Cumulative, Reduce, prefer_first, reduce
from pullback.primitives.shapes import (
    Broadcast,
    Iota,
    Reshape,
    Transpose,
    full,
    reshape,
    zeros,
)
from pullback.primitives.slices import Concatenate, Pad, Slice

_DTYPES = dtypes.float32, dtypes.float64


def _list_additive_operands(node: Node, mapping: AxisMapping) -> Sequence[int] | None:
    """Return the operands in which `node` is jointly linear, if no other one has the axis."""
    mapped = [i for i, axis in enumerate(mapping.inputs) if axis is not None]
    additive: Sequence[int]
    match node.primitive:
        case arithmetic.mul | Contract():
            additive = mapped[:1]
        case arithmetic.add | arithmetic.sub | arithmetic.neg | Concatenate():
            additive = range(len(node.inputs))
        case op if op is accumulate:
            additive = range(2)
        case Scatter("add"):
            additive = range(2)
        case Select():
            additive = range(1, 3)
        case Convert(dtype) if dtype == node.inputs[0].aval.dtype:
            additive = [0]
        case arithmetic.div | Reduce("add") | Cumulative("add") | Gather():
            additive = [0]
        case Broadcast() | Pad() | Reshape() | Slice() | Transpose():
            additive = [0]
        case _:
            return None
    return additive if mapped and {*mapped} <= {*additive} else None


@frozen
class _Step:
    """A node that is applied to sums of its `additive` operands."""

    node: Node
    mapping: AxisMapping
    additive: Sequence[int]


def _make_step(node: Node, axis: int) -> _Step | None:
    if node.primitive.multiple_results:
        return None
    for mapping in (
        *axis_mapping.list_axis_mappings(node.primitive, node.in_types, node.outputs[0].aval),
        *axis_mapping.list_indexing_axis_mappings(node),
    ):
        if mapping.output == axis and (additive := _list_additive_operands(node, mapping)):
            return _Step(node, mapping, additive)
    return None


class _SumPlanner:
    """Finds the linear nodes of a graph whose results only a given sum needs."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.producers = {y: i for i, node in enumerate(graph.nodes) for y in node.outputs}
        self.use_counts = Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])

    def list_steps(self, terms: Atom, axis: int) -> list[_Step]:
        """Return the steps, in graph order, through which the sum of `terms` along `axis` moves."""
        requests: dict[Atom, list[int]] = {}
        worklist: list[int] = []
        steps = []

        def request_sum(x: Atom, axis: int) -> None:
            if x not in requests and isinstance(x, Var) and x in self.producers:
                heapq.heappush(worklist, -self.producers[x])
            requests.setdefault(x, []).append(axis)

        request_sum(terms, axis)
        while worklist:  # In reverse order, so that all requests precede their producer.
            node = self.nodes[-heapq.heappop(worklist)]
            axes = requests.get(node.outputs[0], [])
            is_only_summed = len(axes) == self.use_counts[node.outputs[0]] and len({*axes}) == 1
            if is_only_summed and (step := _make_step(node, axes[0])):
                steps.append(step)
                for x, operand_axis in zip(node.inputs, step.mapping.inputs):
                    if operand_axis is not None:
                        request_sum(x, operand_axis)
        return steps[::-1]


def _apply_steps(
    steps: Sequence[_Step], read: Callable[[Atom], Array], sum_terms: Callable[[Atom, int], Array],
    terms: Atom, axis: int,
) -> Array:  # fmt: skip
    """Return the sum of `terms`, keeping `axis`. `sum_terms` sums an operand of the first steps."""
    sums: dict[tuple[Atom, int], Array] = {}

    def get_sum(x: Atom, axis: int) -> Array:
        if (x, axis) not in sums:
            sums[x, axis] = sum_terms(x, axis)
        return sums[x, axis]

    for step in steps:
        operands = [
            get_sum(x, operand_axis) if operand_axis is not None
            else read(x) * float(terms.aval.shape[axis]) if i in step.additive
            else read(x)
            for i, (x, operand_axis) in enumerate(zip(step.node.inputs, step.mapping.inputs))
        ]  # fmt: skip
        assert step.mapping.output is not None
        op = axis_mapping.resize_axis(step.node.primitive, step.mapping, 1)
        sums[step.node.outputs[0], step.mapping.output] = op(*operands)
    return get_sum(terms, axis)


def sum_early(graph: Graph, axis: int, args: Sequence[Array]) -> tuple[Array, Array]:
    """Return the sum of the one output of `graph` along `axis`, and which elements are accurate.

    An element is inaccurate if it is not finite, or is small enough for underflow to dominate it.
    """
    graph = _eliminate_common_subexpressions(graph)
    (terms,) = graph.outputs
    steps = _SumPlanner(graph).list_steps(terms, axis)
    stepped = {step.node for step in steps}
    nodes = [node for node in graph.nodes if node not in stepped]
    variables = [*graph.inputs, *(y for node in nodes for y in node.outputs)]
    env = dict(zip(variables, Graph(graph.inputs, nodes, variables)(*args)))

    def read(x: Atom) -> Array:
        return x.array if isinstance(x, Literal) else env[x]

    tangents = SquaredTangents(graph, read)
    total = _apply_steps(steps, read, tangents.sum_terms, terms, axis)
    term_counts = []

    def count_terms(x: Atom, axis: int) -> Array:
        shape = x.aval.shape
        term_counts.append(x.aval.size)
        return full(x.aval.with_shape(replace_item(shape, axis, 1)), shape[axis])

    # An error of one subnormal in every term, propagated like the terms themselves.
    error = abs(
        _apply_steps(steps, lambda x: _stop_tracer_gradient(read(x)), count_terms, terms, axis)
    )
    magnitude, tiny = abs(stop_gradient(total)), float(np.finfo(total.dtype).tiny)
    is_in_range = (error <= float(sum(term_counts))) | (magnitude >= error * tiny)
    is_accurate = is_in_range & (magnitude < np.inf)
    for has_failure in tangents.failures:
        is_accurate &= ~has_failure
    shape = remove_items(total.shape, [axis])
    return reshape(total, shape), reshape(is_accurate, shape)


def _stop_tracer_gradient(x: Array) -> Array:
    return x if isinstance(x, Concrete) else stop_gradient(x)


def _eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Merge the two equal tangents of a nested JVP, before `grad` would transpose each."""
    renamed: dict[Atom, Atom] = {}
    nodes: dict[Hashable, Node] = {}
    for node in graph.nodes:
        node = replace(node, inputs=[renamed.get(x, x) for x in node.inputs])
        key = (node.primitive, *node.inputs) if node.primitive.is_pure_first_order else node
        renamed.update(zip(node.outputs, nodes.setdefault(key, node).outputs))
    return Graph(graph.inputs, [*nodes.values()], [renamed.get(y, y) for y in graph.outputs])


def guard_sum(total: Array, is_accurate: Array, original: Graph, args: Sequence[Array]) -> Array:
    """Return `total` where it `is_accurate`, and elsewhere the one output of `original`."""
    # Under `vmap` the whole batch takes one branch. Under `grad` the rare one saves no residuals.
    has_failure = reduce("or", ~is_accurate, range(is_accurate.ndim))
    index = MaxTripCount()(convert(has_failure, dtypes.int32))
    switch, operands = trace_switch(
        [lambda: [zeros(total.aval)], lambda: Checkpoint(original, None, False).bind(*args)]
    )
    return masking_select(is_accurate, total, Guard(switch.branches).bind(index, *operands)[0])


def _extract_ancestors(graph: Graph, output: Atom) -> Graph:
    """Return the graph of the pure first-order nodes that compute `output`."""
    pure_nodes = [node for node in graph.nodes if node.primitive.is_pure_first_order]
    nodes = find_live_nodes(pure_nodes, [output])[0]
    defined = {y for node in nodes for y in node.outputs}
    inputs = [x for node in nodes for x in node.inputs if isinstance(x, Var) and x not in defined]
    return Graph([*dict.fromkeys(inputs)], nodes, [output])


def _plan_reduction(graph: Graph, planner: _SumPlanner, node: Node) -> Node | None:
    """Return a call that replaces the sum `node`, if summing early saves many multiply-adds."""
    op, (terms,) = node.primitive, node.inputs
    assert isinstance(op, Reduce)
    for axis in op.axes:
        if terms.aval.shape[axis] < tuning.MIN_EARLY_SUM_TERMS:
            continue
        nodes = [step.node for step in planner.list_steps(terms, axis)]
        if _is_candidate(nodes):
            original = _extract_ancestors(graph, node.outputs[0])
            if count_macs(nodes) >= tuning.MIN_EARLY_SUM_MAC_FRACTION * count_macs(original.nodes):
                producer = Graph(original.inputs, original.nodes[:-1], [terms])
                return _make_guarded_call(node, original, producer, axis, op.axes)
    return None


def _is_candidate(nodes: Sequence[Node]) -> bool:
    """Whether `nodes` are costly and add tangents. Reassociation handles a chain of products."""
    has_sum = any(node.primitive is accumulate for node in nodes)
    return has_sum and count_macs(nodes) >= tuning.MIN_EARLY_SUM_MACS


def _make_guarded_call(
    node: Node, original: Graph, producer: Graph, axis: int, axes: Sequence[int]
) -> Node:
    """Return a call that sums `producer` along `axes`, early along `axis`, in place of `node`."""

    def compute_sum(*args: Array) -> list[Array]:
        total, is_accurate = sum_early(producer, axis, args)
        others = [a - (a > axis) for a in axes if a != axis]
        total, is_accurate = reduce("add", total, others), reduce("and", is_accurate, others)
        return [guard_sum(total, is_accurate, original, args)]

    call = Call(trace_closed(compute_sum, original.in_types))
    return Node(call, original.inputs, node.outputs, node.source)


def _resolve_known_sums(graph: Graph) -> Graph:
    """Take each trace as written if the program needs the whole matrix anyway."""
    choices = [node for node in graph.nodes if node.primitive is prefer_first]
    if not choices:
        return graph

    def choose(node: Node, index: int) -> Node:
        return replace(node, primitive=stop_gradient, inputs=[node.inputs[index]])

    nodes = [choose(node, 0) if node in choices else node for node in graph.nodes]
    live = find_live_nodes(nodes, graph.outputs)[1]
    dead_nodes = [node for node in graph.nodes if live.isdisjoint(node.outputs)]
    for i, node in enumerate(graph.nodes):
        if node in choices:
            extra = [x.primitive for x in find_live_nodes(dead_nodes, node.inputs[1:])[0]]
            is_free = all(
                isinstance(x, Gather | Iota | Reduce | Reshape | Transpose) for x in extra
            )
            nodes[i] = choose(node, is_free)
    return Graph(graph.inputs, find_live_nodes(nodes, graph.outputs)[0], graph.outputs)


def _sums_derivative_of_call(graph: Graph) -> bool:
    """Whether `graph` sums the result of a costly call that adds tangents: a jitted JVP."""
    summed = {node.inputs[0] for node in graph.nodes if isinstance(node.primitive, Reduce)}
    return any(
        _is_candidate(node.primitive.graph.list_all_nodes())
        for node in graph.nodes
        if type(node.primitive) is Call and not summed.isdisjoint(node.outputs)
    )


def push_sums(graph: Graph) -> Graph:
    """Return `graph`, with each sum of second derivatives along many directions taken early."""
    graph = _resolve_known_sums(graph)
    if count_macs(graph.list_all_nodes()) < tuning.MIN_EARLY_SUM_MACS:
        return graph
    if _sums_derivative_of_call(graph):
        graph = inline_calls(graph)
    planner, nodes = _SumPlanner(graph), []
    for node in graph.nodes:
        op, new_node = node.primitive, None
        if op.subgraph_fields:
            subgraphs = (
                op.subgraphs() if isinstance(op, Guard) else [*map(push_sums, op.subgraphs())]
            )
            if any(new is not old for new, old in zip(subgraphs, op.subgraphs())):
                new_node = replace(node, primitive=op.with_subgraphs(subgraphs))
        elif isinstance(op, Reduce) and op.op == "add" and node.inputs[0].aval.dtype in _DTYPES:
            new_node = _plan_reduction(graph, planner, node)
        nodes.append(new_node or node)
    if nodes == [*graph.nodes]:
        return graph
    return Graph(graph.inputs, find_live_nodes(nodes, graph.outputs)[0], graph.outputs)
