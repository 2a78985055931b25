"""Find the nodes that compute and reduce a pairwise value, and the loop dimensions they share."""

from collections.abc import Iterable
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling.regions import UseDefInfo
from pullback.compiler.analysis.axis_mapping import AxisMapping
from pullback.core import dtypes
from pullback.core.graph import Atom, Node, Var
from pullback.primitives.contraction import Contract


class Dimension(NamedTuple):
    """One loop dimension of a region: its extent, and its axes in the nodes that have it."""

    extent: int
    mappings: dict[Node, AxisMapping]

    def get_input_axis(self, node: Node, index: int) -> int | None:
        return self.mappings[node].inputs[index] if node in self.mappings else None

    def get_output_axis(self, node: Node) -> int | None:
        return self.mappings[node].output if node in self.mappings else None


class PairwiseRegion:
    """The reductions of the pairwise values around `seed` that one pass over the rows completes."""

    def __init__(self, use_def: UseDefInfo, seed: Var, row_axis: int, column_axis: int) -> None:
        self.use_def = use_def
        self.rows = Dimension(seed.aval.shape[row_axis], {})
        self.columns = Dimension(seed.aval.shape[column_axis], {})
        self.pairwise: dict[Atom, tuple[int, int]] = {seed: (row_axis, column_axis)}
        """The row and column axes of each value that has both."""
        self.expensive: set[Atom] = set()
        """The pairwise values that are not cheap to compute from the region's operands."""
        self.phases: dict[Node, int] = {}
        """The nodes of the region in graph order, each with the first phase that can run it."""
        self.dependents: set[Node] = set()
        """The nodes up to the region's last one that need one of its reductions."""
        self.batch_dimensions: list[Dimension] = []
        self.pass_count = 0
        """The passes over the rows that all the reductions need, or 0 if tiling is impossible."""
        if self._grow_from_seed(seed):
            self._assign_phases()
            self.batch_dimensions = [
                dimension
                for axis in range(seed.aval.ndim - 1)
                if axis not in (row_axis, column_axis)
                and (dimension := self._find_batch_dimension(seed, axis))
            ]

    @property
    def dimensions(self) -> list[Dimension]:
        return [self.rows, self.columns, *self.batch_dimensions]

    @property
    def reductions(self) -> list[Node]:
        return list(filter(self.is_reduction, self.phases))

    def is_reduction(self, node: Node) -> bool:
        """Whether `node` reads a pairwise value, and reduces its rows, its columns or both."""
        return node in self.columns.mappings and node.outputs[0] not in self.pairwise

    def get_producer(self, x: Atom) -> Node | None:
        """Return the node of the region that defines `x`, or None for an operand."""
        node = self.use_def.producers.get(x)
        return node if node in self.phases else None

    def is_read_inside(self, node: Node) -> bool:
        return any(user in self.phases for user in self.use_def.users.get(node.outputs[0], ()))

    def list_operands(self) -> list[Var]:
        inputs = (x for node in self.phases for x in node.inputs)
        return list(
            dict.fromkeys(x for x in inputs if isinstance(x, Var) and not self.get_producer(x))
        )

    def find_mapping(self, node: Node, x: Atom, axis: int) -> AxisMapping | None:
        """Return the mapping of `node` that includes `axis` of its operand or result `x`."""
        return next(iter(self.use_def.find_axis_mappings(node, x, axis)), None)

    def _grow_from_seed(self, seed: Var) -> bool:
        """Collect the producers of pairwise values and all users of expensive ones.

        Return False if an expensive value must be stored anyway. One that is elementwise in the
        operands, such as a mask or a bias that every layer shares, may have other users.
        """
        use_def, worklist = self.use_def, list[Atom]([seed])
        while worklist:
            x = worklist.pop()
            producer = use_def.producers.get(x)
            if not producer or not self._add_node(producer, x, worklist):
                continue
            is_independent = x is not seed and producer.primitive.elementwise
            if not is_independent and not use_def.policy.is_rematerializable(producer):
                self.expensive.add(x)
            if x not in self.expensive:
                continue
            if x in use_def.graph.outputs:
                return False
            for user in use_def.users.get(x, ()):
                if not self._add_node(user, x, worklist):
                    return False
                if (y := user.outputs[0]) in self.pairwise and y not in self.expensive:
                    self.expensive.add(y)
                    worklist.append(y)
        return seed in self.expensive and all(map(self._has_consistent_axes, self.columns.mappings))

    def _add_node(self, node: Node, x: Atom, worklist: list[Atom]) -> bool:
        if node in self.columns.mappings:
            return True
        row_mapping, column_mapping = (self.find_mapping(node, x, a) for a in self.pairwise[x])
        if not row_mapping or not column_mapping:
            return False
        self.rows.mappings[node], self.columns.mappings[node] = row_mapping, column_mapping
        for y, axes in self._list_axes(node):
            if y not in self.pairwise and axes[0] is not None and axes[1] is not None:
                self.pairwise[y] = axes[0], axes[1]
                worklist.append(y)
        return True

    def _list_axes(self, node: Node) -> list[tuple[Atom, tuple[int | None, int | None]]]:
        pairs = (_pair_axes(node, d.mappings[node]) for d in (self.rows, self.columns))
        return [(x, (row, column)) for (x, row), (_, column) in zip(*pairs)]

    def _has_consistent_axes(self, node: Node) -> bool:
        # A block's partial sum of 16-bit floats would be rounded before it is accumulated.
        if self.is_reduction(node) and dtypes.is_half(node.outputs[0].aval.dtype):
            return False
        return all(self.pairwise.get(x, axes) == axes for x, axes in self._list_axes(node))

    def _assign_phases(self) -> None:
        """Assign each node that needs a reduction to a pass, and in the first pass to a phase."""
        pass_indices: dict[Atom, int] = {}  # The pass that computes a value.
        row_axes: dict[Atom, int] = {}  # For a value that is available within its pass.
        ready_phases: dict[Atom, int] = {}
        reached = set(self.columns.mappings)
        positions = list(map(self.use_def.positions.__getitem__, reached))
        nodes = self.use_def.graph.nodes[min(positions) : max(positions) + 1]
        for node in filter(reached.__contains__, nodes):
            dependent_inputs = [x for x in node.inputs if x in pass_indices]
            if dependent_inputs and node not in self.columns.mappings:
                self._add_row_node(node, [(x, row_axes[x]) for x in node.inputs if x in row_axes])
            mapping = self.rows.mappings.get(node)
            pass_index = max(
                (
                    pass_indices[x] + (bool(mapping) and (x, axis) not in row_axes.items())
                    for x, axis in zip(node.inputs, mapping.inputs if mapping else node.inputs)
                    if x in pass_indices
                ),
                default=0,
            )
            if dependent_inputs:
                self.dependents.add(node)
            if dependent_inputs or self.is_reduction(node):
                pass_indices |= dict.fromkeys(node.outputs, pass_index)
                reached.update(self.use_def.list_users(node))
            if mapping and mapping.output is not None:
                row_axes[node.outputs[0]] = mapping.output
            if self.is_reduction(node):
                self.pass_count = max(self.pass_count, pass_index + 1)
                if self.pass_count > tuning.MAX_PAIRWISE_PASSES:
                    self.phases.clear()  # `find_region` rejects it.
                    return
            if mapping and pass_index == 0:
                self.phases[node] = max((ready_phases.get(x, 0) for x in node.inputs), default=0)
                ready_phases[node.outputs[0]] = self.phases[node] + self.is_reduction(node)
        self._remove_unused_nodes()

    def _add_row_node(self, node: Node, row_inputs: Iterable[tuple[Atom, int]]) -> None:
        """Admit `node`, such as the reciprocal of a sum, if it may lie between two phases."""
        for x, axis in () if isinstance(node.primitive, Contract) else row_inputs:
            if (mapping := self.find_mapping(node, x, axis)) and mapping.output is not None:
                self.rows.mappings[node] = mapping
                return

    def _remove_unused_nodes(self) -> None:
        live: set[Atom] = set()
        for node in reversed(list(self.phases)):
            if self.is_reduction(node) or node.outputs[0] in live:
                live.update(node.inputs)
            else:
                del self.phases[node]
        # Only the last phase has results that outlive a row tile, so that the others can be redone.
        last_phase = max(self.phases.values(), default=0)
        self.phases |= {x: last_phase for x in self.reductions if not self.is_read_inside(x)}

    def _find_batch_dimension(self, seed: Var, axis: int) -> Dimension | None:
        """Return the dimension of `axis` of `seed`, if its indices can be separate tasks."""
        axes, mappings, worklist = {seed: axis}, dict[Node, AxisMapping](), [seed]
        while worklist:
            x = worklist.pop()
            for node in [self.use_def.producers[x], *self.use_def.users.get(x, ())]:
                is_candidate = node in self.phases or node in self.columns.mappings
                if is_candidate and (mapping := self.find_mapping(node, x, axes[x])):
                    mappings[node] = mapping
                    for y, y_axis in _pair_axes(node, mapping):
                        is_new = y not in axes and y in self.use_def.producers
                        if isinstance(y, Var) and is_new and y_axis is not None:
                            axes[y] = y_axis
                            worklist.append(y)
        dimension = Dimension(seed.aval.shape[axis], mappings)
        for node in self.phases:
            for index, producer in enumerate(map(self.get_producer, node.inputs)):
                if producer and dimension.get_output_axis(producer) != dimension.get_input_axis(
                    node, index
                ):
                    return None
            if mapping := mappings.get(node):
                rereads_operand = isinstance(node.primitive, Contract) and any(
                    x in self.pairwise and x_axis is None for x, x_axis in _pair_axes(node, mapping)
                )
                is_complete = mapping.output is not None or not self.is_read_inside(node)
                is_valid = is_complete and not rereads_operand
            else:  # Each task would repeat it.
                is_valid = not self.is_reduction(node) and not isinstance(node.primitive, Contract)
            if not is_valid:
                return None
        return dimension


def _pair_axes(node: Node, mapping: AxisMapping) -> list[tuple[Atom, int | None]]:
    return list(zip([*node.inputs, *node.outputs], [*mapping.inputs, mapping.output]))


def find_region(use_def: UseDefInfo, seed: Var) -> PairwiseRegion | None:
    """Return the region along the two longest axes of `seed` that needs the fewest passes."""
    shape = seed.aval.shape
    first, second = sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:])
    regions = [PairwiseRegion(use_def, seed, first, second)]
    if regions[0].pass_count > 1:
        regions.append(PairwiseRegion(use_def, seed, second, first))
    region = min(regions, key=lambda region: (region.pass_count, -len(region.reductions)))
    return region if 0 < region.pass_count <= tuning.MAX_PAIRWISE_PASSES else None
