"""Gives each contraction its own copy of the nodes that widen or dequantize a large weight.

Common subexpression elimination shares them, and a value with many uses is materialized. That
copy would be several times the size of the weight, and slower to read.
"""

from collections import Counter
from dataclasses import replace

from pullback.compiler.analysis.materialization import find_streamed_values
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.loops.target import Target
from pullback.primitives.contraction import Contract


def duplicate_widened_operands(graph: Graph, target: Target) -> Graph:
    """Return `graph` with no widened operand shared, or `graph` itself if it has none."""
    widened = find_streamed_values(graph.nodes, (), target.l2_bytes)
    has_shared_values, definitions, nodes = False, dict[Atom, Node](), list[Node]()
    if widened:
        use_counts = Counter(x for node in graph.nodes for x in node.inputs if x in widened)
        has_shared_values = max(use_counts.values(), default=0) > 1
        definitions = {x: node for node in graph.nodes for x in node.outputs if x in widened}
    for node in graph.nodes:
        if has_shared_values and isinstance(node.primitive, Contract):
            node = replace(
                node, inputs=[_copy_value(x, definitions, {}, nodes) for x in node.inputs]
            )
        elif node.primitive.subgraph_fields:
            subgraphs = node.primitive.subgraphs()
            rewritten = [duplicate_widened_operands(x, target) for x in subgraphs]
            if any(new is not old for new, old in zip(rewritten, subgraphs)):
                node = replace(node, primitive=node.primitive.with_subgraphs(rewritten))
        nodes.append(node)
    if tuple(nodes) == graph.nodes:
        return graph
    return Graph(graph.inputs, find_live_nodes(nodes, graph.outputs)[0], graph.outputs)


def _copy_value(
    atom: Atom, definitions: dict[Atom, Node], copies: dict[Atom, Var], nodes: list[Node]
) -> Atom:
    """Return a copy of `atom` if it has one of `definitions`, appending its nodes to `nodes`."""
    if atom in definitions and atom not in copies:
        inputs = [_copy_value(x, definitions, copies, nodes) for x in definitions[atom].inputs]
        copies[atom] = Var(atom.aval)
        nodes.append(replace(definitions[atom], inputs=inputs, outputs=[copies[atom]]))
    return copies.get(atom, atom)
