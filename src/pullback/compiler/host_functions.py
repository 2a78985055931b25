"""Separates a graph from the user's functions that it calls back.

The executable cache therefore keeps no closure alive, and graphs that differ only in those
functions share their code.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pullback.control.callback import Callback
from pullback.core.devices import Executable
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node

type HostFunction = Callable[..., Any]


class _Bindings(threading.local):
    functions: Sequence[HostFunction] = ()
    """The functions of the innermost running executable. Callbacks run on its calling thread."""


_bindings = _Bindings()


@frozen
class _Placeholder:
    """Stands for the host function at `index` of the running executable."""

    index: int

    def __call__(self, *args: Any) -> Any:
        return _bindings.functions[self.index](*args)


def extract_host_functions(graph: Graph) -> tuple[Graph, list[HostFunction]]:
    """Return `graph` with a placeholder for each distinct host function, and those functions."""
    indices: dict[HostFunction, int] = {}
    replaced: dict[int, Graph] = {}

    def replace_in_node(node: Node) -> Node:
        primitive = node.primitive
        if isinstance(primitive, Callback):
            placeholder = _Placeholder(indices.setdefault(primitive.host_function, len(indices)))
            return replace(node, primitive=replace(primitive, host_function=placeholder))
        subgraphs = list(map(replace_in_graph, primitive.subgraphs()))
        return replace(node, primitive=primitive.with_subgraphs(subgraphs)) if subgraphs else node

    def replace_in_graph(old: Graph) -> Graph:
        if id(old) not in replaced:
            replaced[id(old)] = Graph(
                old.inputs, list(map(replace_in_node, old.nodes)), old.outputs
            )
        return replaced[id(old)]

    new_graph, functions = replace_in_graph(graph), list(indices)
    indices.clear()  # The nested functions form a reference cycle, which must not hold closures.
    return new_graph, functions


def bind_host_functions(executable: Executable, functions: Sequence[HostFunction]) -> Executable:
    """Return `executable`, compiled from a graph with placeholders, bound to `functions`."""

    def run_bound(*args: Any) -> Any:
        outer_functions = _bindings.functions
        try:
            _bindings.functions = functions
            return executable(*args)
        finally:
            _bindings.functions = outer_functions

    return run_bound
