"""Utilities that edit the subgraphs of loops and branches."""

import dataclasses
from collections.abc import Sequence

from pullback.control.call import Call
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes, memoize_on_graph
from pullback.core.staging import trace_closed
from pullback.core.tuples import take_items
from pullback.core.types import ArrayType

type Flags = tuple[bool, ...]
"""One boolean per operand or result, such as whether it has a tangent, is mapped or is used."""
type Closure = tuple[Graph, list[Array]]
"""A graph, and the captured arrays that it takes first."""


def filter_by_flags[T](flags: Sequence[bool], items: Sequence[T]) -> list[T]:
    return [item for flag, item in zip(flags, items, strict=True) if flag]


def find_true_indices(flags: Sequence[bool]) -> list[int]:
    return filter_by_flags(flags, range(len(flags)))


def union_flags(*flag_lists: Sequence[bool]) -> Flags:
    return tuple(map(any, zip(*flag_lists, strict=True)))


def get_linear_flags(args: Sequence[Array | ArrayType]) -> Flags:
    """Return which of the `args` of a `transpose` rule are linear."""
    return tuple(isinstance(x, ArrayType) for x in args)


def filter_arrays(args: Sequence[Array | ArrayType | None]) -> list[Array]:
    return [x for x in args if isinstance(x, Array)]


def unify_constants(closures: Sequence[Closure]) -> tuple[list[Graph], list[Array]]:
    """Return graphs that all take the union of the arrays that `closures` captured, and that
    union.
    """
    constants = {id(x): x for _, captured in closures for x in captured}
    graphs = []
    for graph, captured in closures:
        captured_inputs = dict(zip(map(id, captured), graph.inputs))
        constant_inputs = [captured_inputs.get(key) or Var(x.aval) for key, x in constants.items()]
        graphs.append(
            Graph(
                [*constant_inputs, *graph.inputs[len(captured_inputs) :]],
                graph.nodes,
                graph.outputs,
            )
        )
    return graphs, list(constants.values())


def select_inputs_and_outputs(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Return `graph` with only the inputs and outputs at the given indices, in that order."""
    atoms = take_items(graph.outputs, outputs)
    return Graph(take_items(graph.inputs, inputs), find_live_nodes(graph.nodes, atoms)[0], atoms)


@memoize_on_graph
def inline_calls(graph: Graph) -> Graph:
    """Return `graph` with its calls inlined, which exposes the outputs that are forwarded
    inputs.
    """

    def apply_node(node: Node, operands: list[Array]) -> Sequence[Array]:
        if type(node.primitive) is Call:
            return node.primitive.graph.interpret(operands, apply_node)
        return node.primitive.bind(*operands)

    if not any(type(node.primitive) is Call for node in graph.nodes):
        return graph
    return trace_closed(lambda *args: graph.interpret(args, apply_node), graph.in_types)


def remove_effects(graph: Graph) -> Graph:
    """Return `graph` without its side effects, so that it can be executed again."""

    if not graph.effectful:
        return graph
    live: set[Atom] = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs):
            continue
        primitive = node.primitive.with_subgraphs(map(remove_effects, node.primitive.subgraphs()))
        if primitive.effectful:
            message = (
                "Reverse mode recomputes a while_loop's body, but it uses a side effect's result."
            )
            fix = "Use pure_callback, or scan, which stores each iteration."
            raise make_error(NotImplementedError, message, fix=fix, source=node.source)
        nodes.append(dataclasses.replace(node, primitive=primitive))
        live.update(node.inputs)
    return Graph(graph.inputs, nodes[::-1], graph.outputs)
