"""Rematerialization of residuals, so that a loop stores less for its derivative.

The derivative of `tanh`, like many others, is a few operations on a value that is stored anyway.
Recomputing it is bit-exact, and faster than a store and a load. A large value that is expanded from
much smaller ones, such as attention weights, is recomputed too, so that memory is linear in them.
"""

from collections.abc import Sequence
from dataclasses import replace

from pullback.control.custom_derivatives import TransformOnlyCall
from pullback.control.graph_utils import inline_calls
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.core.staging import trace_closed
from pullback.eager.rules import is_bit_exact
from pullback.interpreters.partial_eval import GraphSplit
from pullback.primitives.contraction import Contract
from pullback.primitives.derivative_rules import DerivativeOverride

_MAX_RECOMPUTED_NODES = 4
_MIN_EXPANDED_BYTES = 1 << 20
_MIN_EXPANSION_RATIO = 8
"""The elements of an expanded value, relative to each value that is stored in its place."""
_MAX_RECOMPUTED_MATMUL_DEPTH = 256


def rematerialize_residuals(split: GraphSplit, constant_count: int) -> GraphSplit:
    """Return `split`, with its unknown graph recomputing the residuals that are cheap to derive.

    The first `constant_count` inputs of the known graph are the same in every iteration.
    """
    split = replace(split, known=inline_calls(split.known))
    # This comes first, so that no stored value is compared with a recomputed, inexact one.
    if nodes := _find_expanding_nodes(split, constant_count):
        split = _recompute_nodes(split, nodes)
    return _recompute_nodes(split, _find_exact_nodes(split))


def _get_residuals(split: GraphSplit) -> Sequence[Atom]:
    return split.known.outputs[split.known_output_count :]


def _recompute_nodes(split: GraphSplit, nodes: Sequence[Node]) -> GraphSplit:
    """Return `split`, with the operands of `nodes` as residuals in place of their results."""
    known, residuals = split.known, _get_residuals(split)
    nodes = find_live_nodes(nodes, residuals)[0]
    defined = {node.outputs[0] for node in nodes}
    required = [*residuals, *(x for node in nodes for x in node.inputs)]
    saved = list(dict.fromkeys(x for x in required if isinstance(x, Var) and x not in defined))
    if not nodes and len(saved) == len(residuals):
        return split
    recompute_graph = Graph(saved, nodes, residuals)

    def evaluate_unknown(*args: Array) -> list[Array]:
        return split.unknown(*recompute_graph(*args[: len(saved)]), *args[len(saved) :])

    return replace(
        split,
        known=Graph(
            known.inputs, known.nodes, [*known.outputs[: split.known_output_count], *saved]
        ),
        unknown=trace_closed(
            evaluate_unknown, recompute_graph.in_types + split.unknown.in_types[len(residuals) :]
        ),
    )


def _find_exact_nodes(split: GraphSplit) -> list[Node]:
    """Return the nodes that a few bit-exact operations compute from residuals."""
    node_counts: dict[Atom, int] = {x: 0 for x in _get_residuals(split) if isinstance(x, Var)}
    nodes = []
    for node in split.known.nodes:
        if node.primitive.multiple_results or not is_bit_exact(node):
            continue
        # Only higher derivatives read a `DerivativeOverride`'s other operands. `jit` prunes them.
        inputs = node.inputs[:1] if isinstance(node.primitive, DerivativeOverride) else node.inputs
        node_count = 1 + sum(
            node_counts.get(x, _MAX_RECOMPUTED_NODES) for x in set(inputs) if isinstance(x, Var)
        )
        if node_count <= _MAX_RECOMPUTED_NODES:
            node_counts[node.outputs[0]] = node_count
            nodes.append(node)
    return nodes


def _find_expanding_nodes(split: GraphSplit, constant_count: int) -> list[Node]:
    """Return the nodes that compute large residuals from much smaller values, and reduce them."""
    graph = split.known
    large_residuals = [x for x in _get_residuals(split) if _is_large(x)]
    if not large_residuals:
        return []
    results = set(graph.outputs[: split.known_output_count])
    varying, expanded, nodes = set[Atom](graph.inputs[constant_count:]), set[Atom](), []
    for node in graph.nodes:
        operands = [x for x in node.inputs if x in varying]
        if not operands and not node.primitive.effectful:
            continue
        varying.update(node.outputs)
        stored = [x for x in operands if x not in expanded]
        if len(node.outputs) != 1 or (y := node.outputs[0]) in results:
            continue
        if all(
            _is_large(y) and _MIN_EXPANSION_RATIO * x.aval.size <= y.aval.size for x in stored
        ) and (_is_shallow(node)):
            expanded.add(y)
            nodes.append(node)
    # A maximum must be recomputed with its operand, since a derivative may compare the two.
    recomputed = {node.outputs[0] for node in find_live_nodes(nodes, large_residuals)[0]}
    for node in nodes:
        sources = expanded.intersection(node.inputs)
        if sources and sources <= recomputed:
            recomputed.update(node.outputs)
    return [node for node in nodes if node.outputs[0] in recomputed]


def _is_large(x: Atom) -> bool:
    return x.aval.nbytes >= _MIN_EXPANDED_BYTES


def _is_shallow(node: Node) -> bool:
    """Whether `node` takes a bounded number of operations for each element that it accesses."""
    op = node.primitive
    if isinstance(op, Contract):
        is_expanding = all(x.aval.size < node.outputs[0].aval.size for x in node.inputs)
        return is_expanding and op.reduction_size <= _MAX_RECOMPUTED_MATMUL_DEPTH
    if isinstance(op, TransformOnlyCall):
        return all(map(_is_shallow, inline_calls(op.graph).nodes))
    return not op.effectful and (op.has_lowering or op.elementwise or op.is_normalization)
