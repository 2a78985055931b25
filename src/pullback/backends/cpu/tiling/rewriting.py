"""Replace the profitable regions of a graph with `Tiles` nodes."""

import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling import cost_model
from pullback.backends.cpu.tiling.cost_model import TilingPlan
from pullback.backends.cpu.tiling.regions import Region, UseDefInfo
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.tiles import Tiles, TileSpec
from pullback.control.branches import Switch
from pullback.control.while_loop import While
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.source_info import inherited
from pullback.core.staging import trace_closed
from pullback.core.tracing import source_info_scope
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.expr import scalar_ops
from pullback.loops.target import Target
from pullback.primitives.arithmetic import minimum
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Select, scalar_like, where
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import Reshape, iota, reshape


def tile_graph(graph: Graph, target: Target) -> Graph:
    graph = Graph(graph.inputs, [_tile_subgraphs(n, target) for n in graph.nodes], graph.outputs)
    if seeds := _list_pairwise_seeds(graph):
        from pullback.backends.cpu.tiling.nested import rewriting  # Few programs need it.

        graph = rewriting.tile_pairwise_values(graph, seeds)
    if not _list_region_seeds(graph):
        return graph
    use_def, rejections = UseDefInfo(graph), _Rejections()
    while candidate := _find_next_region(use_def, rejections, target):
        use_def.update_graph(_RegionRewriter(*candidate).build_graph())
    return use_def.graph


def _list_region_seeds(graph: Graph) -> list[Var]:
    """Return the values that are large enough to start a region, largest first."""
    min_bytes = tuning.MIN_REGION_SEED_BYTES
    seeds = [y for node in graph.nodes for y in node.outputs if y.aval.nbytes >= min_bytes]
    return sorted(seeds, key=operator.attrgetter("aval.nbytes"), reverse=True)


def _list_pairwise_seeds(graph: Graph) -> list[Var]:
    """Return the large values with two long axes, and the wide products that may be masked."""
    product_sizes = {
        node.outputs[0].aval.size
        for node in graph.nodes
        if isinstance(node.primitive, Contract)
        and node.primitive.mac_count >= tuning.MIN_SKIPPED_MACS
        and node.outputs[0].aval.shape[-1:] >= (tuning.MIN_SKIPPED_EXTENT,)
    }
    masked_sizes = product_sizes & {
        node.outputs[0].aval.size
        for node in graph.nodes
        if isinstance(node.primitive, Select)
        and node.inputs[0].aval.size < node.outputs[0].aval.size
    }
    return [
        y
        for node in graph.nodes
        for y in node.outputs
        if (y.aval.size in masked_sizes and y.aval.size > max(y.aval.shape))
        or (
            y.aval.nbytes >= tuning.MIN_PAIRWISE_BYTES
            and sum(n >= tuning.MIN_PAIRWISE_EXTENT for n in y.aval.shape) >= 2
        )
    ]


def _tile_subgraphs(node: Node, target: Target) -> Node:
    match node.primitive:
        case While(_, body) as op:
            return replace(node, primitive=replace(op, body=tile_graph(body, target)))
        case Switch(branches) as op if not isinstance(op, Guard):
            return replace(
                node, primitive=op.with_subgraphs(tile_graph(x, target) for x in branches)
            )
    return node


class _Rejections:
    """The values of unprofitable regions, each with its axis."""

    def __init__(self) -> None:
        self.seeds: set[tuple[Atom, int]] = set()
        """The values that start no further region."""
        self._exclusions: dict[tuple[Atom, int], set[Node]] = {}

    def add_region(self, region: Region, seed: Var) -> None:
        """Reject `region`. A large value that it evicted may start a region without its nodes."""
        excluded = {*region.convex_members, *self.get_exclusions(seed, region.axes[seed])}
        for x, axis in region.axes.items():
            is_evicted = region.use_def.producers[x] not in excluded
            is_large = x.aval.nbytes > tuning.MIN_EVICTED_SEED_BYTES
            if is_evicted and is_large and region.convex_members:
                self._exclusions[x, axis] = excluded
            else:
                self.seeds.add((x, axis))
        self.seeds.add((seed, region.axes[seed]))

    def get_exclusions(self, seed: Var, axis: int) -> Collection[Node]:
        return self._exclusions.get((seed, axis), ())


def _find_next_region(
    use_def: UseDefInfo, rejections: _Rejections, target: Target
) -> tuple[Region, TilingPlan] | None:
    """Return the best region and plan for the largest value that has a profitable region."""
    for seed in _list_region_seeds(use_def.graph):
        profitable = []
        for axis, extent in enumerate(seed.aval.shape[:-1]):
            if extent > 1 and (seed, axis) not in rejections.seeds:
                regions = _list_regions(
                    use_def, seed, axis, rejections.get_exclusions(seed, axis), target
                )
                plans = [(region, cost_model.plan_tiling(region, target)) for region in regions]
                gains = [(region, plan) for region, plan in plans if plan and plan.saved_cycles > 0]
                profitable += gains
                if not gains:
                    rejections.add_region(regions[-1], seed)
        if profitable:
            return max(profitable, key=lambda pair: pair[1].saved_cycles)
    return None


def _list_regions(
    use_def: UseDefInfo, seed: Var, axis: int, excluded: Collection[Node], target: Target
) -> list[Region]:
    """Return the region of `seed`, and then its large values alone if they allow smaller tiles.

    A product of activations needs many rows per tile to amortize packing its weight. The Jacobians
    of that many rows would not fit in the cache.
    """
    region = Region(use_def, seed, axis, excluded)
    min_elements = seed.aval.size // tuning.SMALL_VALUE_RATIO
    if seed.aval.nbytes > target.l2_bytes and region.is_limited_by_small_values(min_elements):
        return [region, Region(use_def, seed, axis, excluded, min_elements)]
    return [region]


class _RegionRewriter:
    def __init__(self, region: Region, plan: TilingPlan) -> None:
        self.region, self.use_def, self.plan = region, region.use_def, plan
        self.tile_count = -(-region.extent // plan.tile_size)
        self.has_reductions = any(mapping.output is None for mapping in region.results.values())
        self.is_masked = self.has_reductions and region.extent % plan.tile_size != 0
        """Whether the last tile overlaps the previous one, so that reductions must mask the
        overlap.
        """
        self.per_tile_spec = TileSpec(0, 1, self.tile_count)

    def make_tile_spec(self, axis: int) -> TileSpec:
        return TileSpec(axis, self.plan.tile_size, self.region.extent)

    def build_graph(self) -> Graph:
        region, old_graph = self.region, self.use_def.graph
        inputs = [self.skip_input_reshape(x) for x, _ in region.operands]
        specs = [None if axis is None else self.make_tile_spec(axis) for _, axis in region.operands]
        types = [
            w.get_tile_type(x.aval) if w else x.aval for (x, _), w in zip(region.operands, specs)
        ]
        mask_nodes: Sequence[Node] = ()
        if self.is_masked:
            mask = trace_closed(self.build_overlap_mask, [])
            mask_nodes = mask.nodes
            inputs, specs = [*inputs, *mask.outputs], [*specs, self.per_tile_spec]
            types.append(ArrayType((1, self.plan.tile_size), dtypes.bool_))

        outputs, combiners = [], []
        for var, mapping in region.results.items():
            producer = self.use_def.producers[var]
            if mapping.output is None:
                outputs.append(Var(var.aval.with_shape((self.tile_count, *var.aval.shape))))
                combine = Reduce(axis_mapping.get_reduction_op(producer.primitive), (0,))
                combiners.append(Node(combine, outputs[-1:], [var], producer.source))
            else:
                outputs.append(self.absorb_output_reshape(var))
        results = [
            self.per_tile_spec if p.output is None else self.make_tile_spec(p.output)
            for p in region.results.values()
        ]
        op = Tiles(
            trace_closed(self.compute_tile, types), self.tile_count, tuple(specs), tuple(results),
            tuple(var.aval for var in outputs), self.plan.parallel,
        )  # fmt: skip
        tiles = Node(op, inputs, outputs)
        remaining = list(
            itertools.filterfalse(self.find_dead_nodes(tiles).__contains__, old_graph.nodes)
        )
        is_moved = (
            (region.deferred_nodes | region.members.keys()) - region.duplicates
        ).__contains__
        before, after = itertools.filterfalse(is_moved, remaining), filter(is_moved, remaining)
        nodes = [*before, *mask_nodes, tiles, *combiners, *after]
        return Graph(old_graph.inputs, nodes, old_graph.outputs)

    def find_dead_nodes(self, tiles: Node) -> set[Node]:
        """Return the nodes that `tiles` replaces, and those that only they used."""
        region, use_def = self.region, self.use_def
        dead = set(use_def.list_producers([*region.results, *tiles.outputs]))
        operand_producers = use_def.list_producers(x for x, _ in region.operands)
        reshapes = [node for node in operand_producers if isinstance(node.primitive, Reshape)]
        live = {*use_def.graph.outputs, *tiles.inputs}
        for node in sorted({*region.members, *reshapes}, key=use_def.positions.__getitem__)[::-1]:
            if live.isdisjoint(node.outputs) and dead.issuperset(use_def.list_users(node)):
                dead.add(node)
        return dead

    # `Tiles` reads and writes arrays of any shape, which saves a copy on the way in and out.

    def skip_input_reshape(self, x: Atom) -> Atom:
        node = self.use_def.producers.get(x)
        return node.inputs[0] if node and isinstance(node.primitive, Reshape) else x

    def absorb_output_reshape(self, var: Var) -> Var:
        match self.use_def.users.get(var):
            case [Node(Reshape(), _, [reshaped]) as user] if (
                user in self.region.deferred_nodes and var not in self.use_def.graph.outputs
            ):
                return reshaped
        return var

    def build_overlap_mask(self) -> list[Array]:
        """Return a [tile count, tile size] mask that is false where a tile overlaps the previous
        one.
        """
        size = self.plan.tile_size
        tile_start = iota(self.tile_count, 0, 2) * size
        return [
            minimum(tile_start, scalar_like(tile_start, self.region.extent - size))
            + iota(size, 1, 2)
            >= tile_start
        ]

    def compute_tile(self, *args: Array) -> list[Array]:
        size, env = (
            self.plan.tile_size,
            dict[tuple[Atom, int | None], Array](zip(self.region.operands, args)),
        )
        with source_info_scope():
            for node, mapping in self.region.members.items():
                inherited.source, pairs = node.source, zip(node.inputs, mapping.inputs)
                values = [x.array if isinstance(x, Literal) else env[x, axis] for x, axis in pairs]
                if mapping.output is None and self.is_masked:
                    identity = scalar_ops.get_identity(
                        axis_mapping.get_reduction_op(node.primitive), values[0].dtype
                    )
                    values = [
                        where(
                            reshape(args[-1], replace_item([1] * x.ndim, axis or 0, size)),
                            x,
                            identity,
                        )
                        for x, axis in zip(values, mapping.inputs)
                    ]
                env[node.outputs[0], mapping.output] = axis_mapping.resize_axis(
                    node.primitive, mapping, size
                )(*values)
        outs = [(env[var, p.output], p.output) for var, p in self.region.results.items()]
        return [reshape(y, (1, *y.shape)) if axis is None else y for y, axis in outs]
