"""The producer and the users of each value of a graph, kept up to date as a pass edits it."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from pullback.core.graph import Atom, Graph, Node, Var


class GraphEdit(NamedTuple):
    """The difference between two graphs that share most of their nodes."""

    added: set[Node]
    removed: set[Node]
    changed_producers: set[Node]
    """The added nodes, and the nodes whose results gained or lost a user."""


class UseDefChains:
    """The edges of `graph`, in both directions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.positions: dict[Node, int] = dict(zip(graph.nodes, itertools.count()))
        self.producers: dict[Atom, Node] = {}
        self.users: dict[Atom, list[Node]] = {}
        """The nodes that read each variable, in graph order. Literals are omitted."""
        for node in graph.nodes:
            self._add_edges(node)

    def update_graph(self, graph: Graph) -> GraphEdit:
        """Switch to `graph`, which has the same inputs and outputs, and return the difference."""
        old_nodes = self.positions.keys()
        self.graph, self.positions = graph, dict(zip(graph.nodes, itertools.count()))
        added, removed = self.positions.keys() - old_nodes, old_nodes - self.positions.keys()
        for node in removed:
            self._remove_edges(node)
        for node in added:
            self._add_edges(node)
        for users in self.users.values():
            if len(users) > 1:
                users.sort(key=self.positions.__getitem__)
        operands = [x for node in added | removed for x in node.inputs]
        return GraphEdit(added, removed, added.union(self.list_producers(operands)))

    def list_producers(self, atoms: Iterable[Atom]) -> list[Node]:
        """Return the nodes that define `atoms`, other than graph inputs and literals."""
        return list(filter(None, map(self.producers.get, atoms)))

    def list_users(self, node: Node) -> list[Node]:
        """Return the nodes that read a result of `node`."""
        return [user for y in node.outputs for user in self.users.get(y, ())]

    def _add_edges(self, node: Node) -> None:
        for y in node.outputs:
            self.producers[y] = node
        for x in node.inputs:
            if type(x) is Var:
                users = self.users.setdefault(x, [])
                if not users or users[-1] is not node:
                    users.append(node)

    def _remove_edges(self, node: Node) -> None:
        for y in node.outputs:
            del self.producers[y]
        for x in {x for x in node.inputs if type(x) is Var}:
            self.users[x].remove(node)
            if not self.users[x]:
                del self.users[x]
