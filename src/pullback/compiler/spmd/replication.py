"""Finding the inputs of a program that must have the same value in every process."""

from collections.abc import Collection, Sequence

from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core.graph import Atom, Graph, Node
from pullback.primitives.collectives import Collective
from pullback.primitives.sharding import Shard


def find_replicated_inputs(graph: Graph, replicated_outputs: Collection[int] = ()) -> list[int]:
    """Return the indices of the inputs that flow into a `Shard`, or into `replicated_outputs`."""
    replicated: set[Atom] = {graph.outputs[i] for i in replicated_outputs}
    for node in reversed(graph.nodes):
        output_indices = [i for i, y in enumerate(node.outputs) if y in replicated]
        replicated.update(_find_replicated_operands(node, output_indices))
    return [i for i, x in enumerate(graph.inputs) if x in replicated]


def _find_replicated_operands(node: Node, output_indices: Collection[int]) -> list[Atom]:
    match node.primitive:
        case Shard():
            return list(node.inputs)
        case Collective():
            return []
        case Call(graph):
            return [node.inputs[i] for i in find_replicated_inputs(graph, output_indices)]
        case Scan(body):
            return _find_subgraph_operands(node, [body])
        case While(condition, body):
            return _find_subgraph_operands(node, [condition, body])
        case Switch(branches):
            return _find_subgraph_operands(node, branches)
    # A smaller result, such as a slice, can be the same in every process though its operand is not.
    output_size = max((node.outputs[i].aval.size for i in output_indices), default=0)
    return [x for x in node.inputs if 0 < x.aval.size <= output_size]


def _find_subgraph_operands(node: Node, subgraphs: Sequence[Graph]) -> list[Atom]:
    """Return the operands that `subgraphs`, which take the last operands of `node`, replicate."""
    return [node.inputs[i - len(g.inputs)] for g in subgraphs for i in find_replicated_inputs(g)]
