"""Running the cached trace of a library function on large arrays as one compiled program.

Without fusion, each intermediate of a function such as `var` or `gelu` would go through memory.
"""

import functools
from collections.abc import Sequence

from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.tracing import EAGER, GraphFunction
from pullback.core.types import ArrayType
from pullback.eager.rules import is_bit_exact, runs_on_numpy

_MIN_SLOW_NUMPY_ELEMENTS = 4096


@frozen
class Fused(Primitive):
    """A pure first-order graph as one primitive. Only the eager trace processes it."""

    function_name: str
    graph: Graph
    multiple_results = True
    subgraph_fields = ("graph",)

    @property
    def name(self) -> str:
        return self.function_name

    def abstract_eval(self, *types: ArrayType) -> list[ArrayType]:
        return self.graph.out_types

    def decompose(self, *args: Array) -> Sequence[Array]:
        return self.graph(*args)


class FusedGraph(Graph):
    """A graph that the eager trace compiles as one program. Other traces inline it as usual."""

    function_name: str

    @functools.cached_property
    def eager_function(self) -> GraphFunction:
        """The compiled graph. Literals become arguments, so that a new value does not recompile."""
        atoms = [x for node in self.nodes for x in node.inputs]
        literals = [x for x in dict.fromkeys(atoms) if isinstance(x, Literal)]
        literal_vars: dict[Atom, Var] = {x: Var(x.aval) for x in literals}
        nodes = [
            Node(n.primitive, [literal_vars.get(x, x) for x in n.inputs], n.outputs, n.source)
            for n in self.nodes
        ]
        op = Fused(
            self.function_name, Graph([*self.inputs, *literal_vars.values()], nodes, self.outputs)
        )
        values = [x.array for x in literals]
        return lambda args: EAGER.process(op, [*args, *values])


def fuse_if_profitable(graph: Graph, function_name: str) -> Graph:
    """Return a `FusedGraph` if a node of `graph` is compiled, another gains, and none needs
    NumPy.
    """
    compiled_count = slow_count = 0
    for node in graph.nodes:
        if not runs_on_numpy(node):
            compiled_count += 1
        elif not node.primitive.has_lowering:
            return graph
        elif not is_bit_exact(node):
            slow_count += any(x.size >= _MIN_SLOW_NUMPY_ELEMENTS for x in node.in_types)
    if not compiled_count or compiled_count + slow_count < 2:
        return graph
    fused_graph = FusedGraph(graph.inputs, graph.nodes, graph.outputs)
    fused_graph.function_name = function_name
    return fused_graph
