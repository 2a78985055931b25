"""Find the regions of a graph that can be tiled together along one axis."""

import functools
import itertools
from collections.abc import Collection, Hashable
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.analysis.axis_mapping import AxisMapping
from pullback.compiler.analysis.materialization import (
    MaterializationEstimate,
    MaterializationPolicy,
)
from pullback.compiler.analysis.use_def import GraphEdit, UseDefChains
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.primitives.contraction import Contract


class Neighbor(NamedTuple):
    """A node that defines or reads a value, and is parallel along one of its axes."""

    node: Node
    mapping: AxisMapping
    value_axes: list[tuple[Var, int]]
    """That axis in each of the node's other operands and results that has it."""
    repeats_work: bool
    """Whether `count_repeated_elements` is positive."""


class UseDefInfo(UseDefChains):
    """The use-def chains of a graph, with each node's parallel axes and predicted materialization.

    The analyses run on first use. After a region is replaced, they revisit only the affected nodes.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._mappings: dict[Hashable, list[AxisMapping]] = {}
        """The axis mappings by node, and by primitive and types, which repeated layers share."""
        self._neighbors: dict[Atom, dict[int, list[Neighbor]]] = {}
        self._successors: dict[Node, list[Node]] = {}
        self._effectful: list[Node] = []

    def update_graph(self, graph: Graph) -> GraphEdit:
        # The analyses must have seen the old graph.
        policy, estimate, _ = self.policy, self._estimate, self.successors
        edit = super().update_graph(graph)
        estimate.update_nodes(
            edit.removed, edit.changed_producers | policy.update_costs(self, edit)
        )
        self._update_successors(edit.changed_producers.union(self._effectful) - edit.removed)
        for node in edit.changed_producers:
            for var in node.outputs:
                self._neighbors.pop(var, None)
        return edit

    @functools.cached_property
    def policy(self) -> MaterializationPolicy:
        return MaterializationPolicy(self.graph)

    @functools.cached_property
    def _estimate(self) -> MaterializationEstimate:
        return MaterializationEstimate(self, self.policy)

    @property
    def materialized(self) -> set[Var]:
        return self._estimate.materialized

    @property
    def successors(self) -> dict[Node, list[Node]]:
        """For each node, its users and, if it has an effect, the next node that has one."""
        if not self._successors:
            self._update_successors(self.graph.nodes)
        return self._successors

    def find_descendants(self, nodes: Collection[Node]) -> set[Node]:
        """Return `nodes`, and all that must run after one of them."""
        reached, successors = set(nodes), self.successors
        for node in filter(reached.__contains__, self.graph.nodes):
            reached.update(successors[node])
        return reached

    def _update_successors(self, nodes: Collection[Node]) -> None:
        """Recompute the successors of `nodes`, which include every effectful node."""
        self._successors.update((node, self.list_users(node)) for node in nodes)
        effectful = (node for node in nodes if node.primitive.effectful)
        self._effectful = sorted(effectful, key=self.positions.__getitem__)
        for node, next_node in itertools.pairwise(self._effectful):
            self._successors[node].append(next_node)

    def list_axis_mappings(self, node: Node) -> list[AxisMapping]:
        if (mappings := self._mappings.get(node)) is not None:
            return mappings
        if node.primitive.multiple_results or not node.inputs:
            return []
        signature = node.primitive, tuple(node.in_types), node.outputs[0].aval
        if (mappings := self._mappings.get(signature)) is None:
            mappings = self._mappings[signature] = axis_mapping.list_axis_mappings(*signature)
        self._mappings[node] = mappings
        return mappings

    def find_axis_mappings(self, node: Node, x: Atom, axis: int) -> list[AxisMapping]:
        """Return the mappings of `node` that include `axis` of its operand or result `x`."""
        mappings = self.list_axis_mappings(node)
        if x in node.outputs:
            return [mapping for mapping in mappings if mapping.output == axis]
        indices = [index for index, y in enumerate(node.inputs) if y is x]
        return [mapping for mapping in mappings for i in indices if mapping.inputs[i] == axis]

    def list_neighbors(self, var: Var, axis: int) -> list[Neighbor]:
        """Return the producer and users of `var`, once for each mapping that includes `axis`."""
        if (by_axis := self._neighbors.get(var)) is None:
            by_axis = self._neighbors[var] = {}
        if axis not in by_axis:
            by_axis[axis] = [
                self._make_neighbor(node, mapping, var)
                for node in (self.producers[var], *self.users.get(var, ()))
                for mapping in self.find_axis_mappings(node, var, axis)
            ]
        return by_axis[axis]

    def _make_neighbor(self, node: Node, mapping: AxisMapping, var: Var) -> Neighbor:
        value_axes = [
            (x, axis)
            for x, axis in zip([*node.inputs, *node.outputs], [*mapping.inputs, mapping.output])
            if axis is not None and x is not var and type(x) is Var and x in self.producers
        ]
        return Neighbor(node, mapping, value_axes, count_repeated_elements(node, mapping) > 0)


def count_repeated_elements(node: Node, mapping: AxisMapping) -> int:
    """Return how many elements each tile must pack or leave as partial sums, regardless of its
    size.
    """
    if mapping.output is not None and not isinstance(node.primitive, Contract):
        return 0
    pairs = zip([*node.inputs, *node.outputs], [*mapping.inputs, mapping.output])
    return sum(x.aval.size for x, axis in pairs if axis is None)


class Region:
    """The nodes connected to `axis` of `seed` by operations that are parallel along it.

    The region does not grow through a value of fewer than `min_elements` elements, nor into
    a node in `excluded`, unless that cheaply rematerializes an operand.
    """

    def __init__(
        self,
        use_def: UseDefInfo,
        seed: Var,
        axis: int,
        excluded: Collection[Node],
        min_elements: int = 0,
    ) -> None:
        self.use_def, self.extent = use_def, seed.aval.shape[axis]
        self.row_size = seed.aval.size // self.extent
        self.axes: dict[Atom, int] = {seed: axis}
        self.members: dict[Node, AxisMapping] = {}
        """The nodes of the region, in graph order."""
        self.duplicates: set[Node] = set()
        """The members that also remain before the region, for their other users."""
        self._grow_from_seed(seed, excluded, min_elements)
        self._make_convex()
        self.results = self._find_results()
        """The live-out values of the region."""
        live, _ = find_live_nodes(list(self.members), list(self.results))
        # The dead ones are recomputed after the region.
        self.convex_members = [node for node in self.members if node not in self.duplicates]
        self.members = {node: self.members[node] for node in live}

    @functools.cached_property
    def deferred_nodes(self) -> set[Node]:
        """The nodes outside the region that must run after all of its tiles."""
        return self.use_def.find_descendants(self.convex_members).difference(self.members)

    def compute_min_tile_size(self, node: Node, mapping: AxisMapping) -> float:
        """Return the smallest tile size that amortizes the work that `node` repeats for each
        tile.
        """
        repeated_elements = count_repeated_elements(node, mapping)
        if repeated_elements <= min(self.row_size, tuning.MAX_CACHED_REPEATED_ELEMENTS):
            return 1
        if isinstance(node.primitive, Contract):
            macs_per_element = (
                tuning.MIN_TILE_MACS_PER_ELEMENT
                if repeated_elements <= tuning.MAX_CACHED_REPEATED_ELEMENTS
                else tuning.MIN_TILE_MACS_PER_UNCACHED_ELEMENT
            )
            return macs_per_element * repeated_elements * self.extent / node.primitive.mac_count
        return 4 * repeated_elements * self.extent / node.inputs[0].aval.size

    def is_limited_by_small_values(self, min_elements: int) -> bool:
        """Whether the nodes whose values all have fewer than `min_elements` elements need larger
        tiles than the other nodes.
        """
        min_sizes = {False: 1.0, True: 1.0}
        for node, mapping in self.members.items():
            is_small = all(x.aval.size < min_elements for x in (*node.inputs, *node.outputs))
            min_sizes[is_small] = max(
                min_sizes[is_small], self.compute_min_tile_size(node, mapping)
            )
        return min_sizes[True] > min_sizes[False]

    def _grow_from_seed(self, seed: Var, excluded: Collection[Node], min_elements: int) -> None:
        members, axes, max_tile_size = self.members, self.axes, self.extent / 4
        worklist = [seed] if max_tile_size >= 1 else []
        while worklist:
            var = worklist.pop()
            for node, mapping, value_axes, repeats_work in self.use_def.list_neighbors(
                var, axes[var]
            ):
                if node in members:
                    continue
                if repeats_work and self.compute_min_tile_size(node, mapping) > max_tile_size:
                    continue
                if node in excluded:
                    if var not in node.outputs or not self._can_duplicate(node):
                        continue
                    self.duplicates.add(node)
                members[node] = mapping
                for x, axis in value_axes:
                    if x not in axes:
                        axes[x] = axis
                        if x.aval.size >= min_elements:
                            worklist.append(x)

    def _can_duplicate(self, node: Node) -> bool:
        is_output = node.outputs[0] in self.use_def.graph.outputs
        return not is_output and self.use_def.policy.is_rematerializable(node)

    def _make_convex(self) -> None:
        """Evict each node that reads beyond its tile of a value produced in the region."""
        nodes, positions = self.use_def.graph.nodes, self.use_def.positions
        successors, start = (
            self.use_def.successors,
            min(map(positions.__getitem__, self.members), default=0),
        )
        tiled: dict[Atom, int | None] = {}  # None: available only after all tiles.
        deferred, defined, members = set[Node](), set[Atom](), {}
        for node in sorted(self.members, key=positions.__getitem__):
            if node in deferred:
                deferred.update(successors[node])
                continue
            mapping, stop = self.members[node], positions[node]
            for earlier_node in filter(deferred.__contains__, nodes[start:stop]):
                deferred.update(successors[earlier_node])
            start, pairs = stop, zip(node.inputs, mapping.inputs)
            if node in deferred or any(
                type(x) is Var and x in tiled and (a is None or tiled[x] != a) for x, a in pairs
            ):
                deferred.add(node)
            else:
                members[node], tiled[node.outputs[0]] = mapping, mapping.output
                if any(type(x) is Var and x in defined for x in node.inputs):
                    self.duplicates.discard(node)
                if node not in self.duplicates:
                    defined.update(node.outputs)
                    deferred.update(n for n in successors[node] if n not in self.members)
        self.members = members
        self.duplicates.intersection_update(members)

    def _find_results(self) -> dict[Var, AxisMapping]:
        """Return the live-out values, except those that are cheap to rematerialize outside."""
        graph, live_out, results = self.use_def.graph, set[Atom](self.use_def.graph.outputs), {}
        for node, mapping in reversed(self.members.items()):
            users = self.use_def.users.get(var := node.outputs[0], ())
            if var in live_out or any(user not in self.members for user in users):
                if var in graph.outputs or not self.use_def.policy.is_rematerializable(node):
                    results[var] = mapping
                else:
                    live_out.update(node.inputs)
        return dict(reversed(results.items()))

    @functools.cached_property
    def operands(self) -> list[tuple[Var, int | None]]:
        """The live-in values, each with its tiled axis, or None if it is untiled."""
        pairs = (
            pair
            for node, mapping in self.members.items()
            for pair in zip(node.inputs, mapping.inputs)
        )
        outside = [
            (x, a)
            for x, a in pairs
            if isinstance(x, Var) and self.use_def.producers.get(x) not in self.members
        ]
        return list(dict.fromkeys(outside))
