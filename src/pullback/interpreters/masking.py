"""Suppressing a graph's side effects for inactive batch elements.

Under `vmap`, a branch or loop body runs for all batch elements if it runs for any.
"""

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Graph, memoize_on_graph
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType


@memoize_on_graph
def mask_graph(graph: Graph) -> Graph:
    """Add a leading boolean input to `graph`. If false, it does not raise, loop or call back."""

    def run_masked(active_mask: Array, *args: Array) -> list[Array]:
        return graph.interpret(
            args, lambda node, operands: node.primitive.bind_masked(active_mask, operands)
        )

    return trace_closed(run_masked, [ArrayType((), dtypes.bool_), *graph.in_types])
