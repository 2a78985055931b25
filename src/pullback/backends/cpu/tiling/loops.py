"""Tile an entire loop along its batch axis.

Each thread runs all iterations for its batch elements, with their state in its private cache,
instead of synchronizing with the other threads at every kernel of every iteration.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling import cost_model
from pullback.backends.cpu.tiling.regions import UseDefInfo
from pullback.compiler.analysis import axis_mapping
from pullback.compiler.analysis.axis_mapping import AxisMapping
from pullback.compiler.analysis.primitive_kinds import is_native
from pullback.compiler.rewrites.driver import Rules, get_options, rewrite_subgraph
from pullback.compiler.tiles import Tiles, TileSpec
from pullback.compiler.tuning import DEFAULT_TRIP_COUNT, MAX_UNROLLED_SCAN_NODES
from pullback.control.checkpoint import Barrier
from pullback.control.loop_body import LoopBody
from pullback.control.scan import Scan
from pullback.control.while_loop import ZERO, While, run_while
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Node
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives.contraction import Contract
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import reshape
from pullback.primitives.slices import take_range

rules = Rules()


@rules.register(Scan)
def tile_scan(op: Scan, *args: Array) -> Sequence[Array] | None:
    carry = op.loop_body.split_operands(args)[1]
    largest = max(range(len(carry)), key=lambda n: carry[n].size, default=None)
    tiling = (
        None if largest is None else _LoopTiling.from_loop_body(op.loop_body, largest, op.length)
    )
    if tiling is None or tiling.cycles * op.length > tuning.MAX_LOOP_TASK_CYCLES:
        return None
    return tiling.apply_tiled(
        replace(op, body=tiling.tile_body()).decompose, args, op.abstract_eval()
    )


@rules.register(While)
def tile_masked_while(op: While, *args: Array) -> Sequence[Array] | None:
    """Tile a batched while loop. A tile exits once its active mask (the first carry) is all
    false.
    """
    tiling = (
        _LoopTiling.from_loop_body(op.loop_body, 0, DEFAULT_TRIP_COUNT)
        if op.is_batch_masked
        else None
    )
    if tiling is None or tiling.cycles > tuning.MAX_LOOP_TASK_CYCLES or tiling.has_untiled_results:
        return None
    body, max_trip_count, constant_count = (
        tiling.tile_body(),
        1 + int(tuning.MAX_LOOP_TASK_CYCLES / 8 / max(tiling.cycles, 1)),
        op.constant_count,
    )

    def is_any_active(active_mask: Array, *_: Array) -> Array:
        return reduce("max", active_mask, range(active_mask.ndim))

    def run_bounded_loop(*operands: Array) -> Sequence[Array]:
        should_continue = lambda iteration, *carry: (
            (iteration < max_trip_count) & is_any_active(*carry)
        )
        advance = lambda iteration, *carry: [
            iteration + 1,
            *body(*operands[:constant_count], *carry),
        ]
        return run_while(should_continue, advance, [ZERO, *operands[constant_count:]])[1:]

    advance = lambda *carry: tiling.apply_tiled(
        run_bounded_loop, [*args[:constant_count], *carry], op.abstract_eval()
    )
    return run_while(is_any_active, advance, args[constant_count:])


@frozen
class _LoopTiling:
    """A parallel axis of a loop, and the tile size along it."""

    loop_body: LoopBody
    members: dict[Node, AxisMapping]
    axes: dict[Atom, int]
    tile_size: int
    extent: int
    cycles: float
    """The estimated cycles for one iteration of one tile."""

    @staticmethod
    def from_loop_body(
        loop_body: LoopBody, carry_index: int, trip_count: int
    ) -> "_LoopTiling | None":
        """Return a tiling along axis 0 of carry `carry_index`, if it is parallel and profitable."""
        shape, target = loop_body.graph.out_types[carry_index].shape, get_options().target
        if (
            shape[:1] < (2,)
            or loop_body.graph.effectful
            or _has_inner_loop(loop_body.graph)
            or not _may_be_profitable(loop_body.graph, trip_count)
        ):
            return None
        loop_body, extent = replace(loop_body, graph=rewrite_subgraph(loop_body.graph)), shape[0]
        if (propagated := _propagate_parallel_axis(loop_body, carry_index)) is None:
            return None
        members, axes = propagated
        cycles = sum(cost_model.estimate_node_cycles(node, target) for node in members)
        has_contraction = any(isinstance(node.primitive, Contract) for node in members)
        has_long_rows = (
            max(x.aval.size for x in axes) >= tuning.MIN_LONG_ROW_ELEMENTS * extent
            and not has_contraction
        )
        break_even_size = tuning.MIN_TILED_ITERATION_CYCLES * extent / max(cycles, 1)
        min_size, amortized_size = (
            max(1 if has_long_rows else tuning.MIN_LOOP_TILE_ROWS, break_even_size),
            min(
                tuning.AMORTIZED_TILE_SIZE_RATIO * break_even_size,
                extent / tuning.TARGET_TILE_COUNT,
            ),
        )
        size = cost_model.choose_tile_size(
            extent,
            max(
                min_size,
                amortized_size,
                extent
                / (tuning.MAX_CONTRACTION_LOOP_TILES if has_contraction else tuning.MAX_LOOP_TILES),
            ),
            min_size,
        )
        untiled_bytes = sum(x.aval.nbytes for x in loop_body.graph.inputs if x not in axes)
        if (
            size > (extent + 1) // 2
            or cycles * trip_count < tuning.MIN_TILED_LOOP_CYCLES
            or untiled_bytes >= target.l2_bytes
        ):
            return None
        return _LoopTiling(loop_body, members, axes, size, extent, cycles * size / extent)

    @property
    def has_untiled_results(self) -> bool:
        return any(x not in self.axes for x in self.loop_body.graph.outputs)

    def get_tile_spec(self, x: Atom, is_stacked: bool = False) -> TileSpec | None:
        """Return the tile spec of `x`, or None if untiled. `is_stacked` adds a leading iteration
        axis.
        """
        axis = self.axes.get(x)
        return None if axis is None else TileSpec(axis + is_stacked, self.tile_size, self.extent)

    def tile_body(self) -> Graph:
        def apply_node(node: Node, operands: list[Array]) -> Sequence[Array]:
            op, mapping = node.primitive, self.members.get(node)
            return (axis_mapping.resize_axis(op, mapping, self.tile_size) if mapping else op).bind(
                *operands
            )

        body = self.loop_body.graph
        types = [
            w.get_tile_type(x.aval) if (w := self.get_tile_spec(x)) else x.aval for x in body.inputs
        ]
        return trace_closed(lambda *xs: body.interpret(xs, apply_node), types)

    def apply_tiled(
        self,
        run_loop: Callable[..., Sequence[Array]],
        args: Sequence[Array],
        types: Sequence[ArrayType],
    ) -> list[Array]:
        """Return the loop's results, of `types`, by applying `run_loop` to each tile of `args`."""
        body, carry_count, tile_count = (
            self.loop_body.graph,
            self.loop_body.carry_count,
            -(-self.extent // self.tile_size),
        )
        operands = [
            self.get_tile_spec(x, n >= self.loop_body.constant_count + carry_count)
            for n, x in enumerate(body.inputs)
        ]
        results = [self.get_tile_spec(y, n >= carry_count) for n, y in enumerate(body.outputs)]

        def run_tile(*tile_args: Array) -> list[Array]:
            outs = run_loop(*tile_args)
            # Tiles may overlap, so the carry must not alias the result buffers.
            outs = [*map(Barrier(), outs[:carry_count]), *outs[carry_count:]]
            return [y if w else reshape(y, (1, *y.shape)) for y, w in zip(outs, results)]

        graph = trace_closed(
            run_tile, [w.get_tile_type(x.aval) if w else x.aval for x, w in zip(args, operands)]
        )
        # Every tile redundantly computes the untiled results, such as a loop counter.
        result_specs = tuple(w or TileSpec(0, 1, tile_count) for w in results)
        full_types = tuple(
            t if w else t.with_shape((tile_count, *t.shape)) for t, w in zip(types, results)
        )
        outs = Tiles(graph, tile_count, tuple(operands), result_specs, full_types, True).bind(*args)
        return [
            y if w else reshape(take_range(y, 0, range(1)), y.shape[1:])
            for y, w in zip(outs, results)
        ]


def _has_inner_loop(body: Graph) -> bool:
    """Whether `body` has a loop that no rewrite unrolls, and that therefore prevents tiling."""
    return any(
        isinstance(op, While) or (isinstance(op, Scan) and op.length > MAX_UNROLLED_SCAN_NODES)
        for op in [node.primitive for node in body.list_all_nodes()]
    )


def _may_be_profitable(body: Graph, trip_count: int) -> bool:
    """Whether a quick cost bound allows tiling. Avoids rewriting a small loop's body twice."""
    sizes = (
        max(x.aval.size for x in (*n.inputs, *n.outputs))
        for n in body.list_all_nodes()
        if n.outputs
    )
    return 4 * trip_count * sum(sizes) >= tuning.MIN_TILED_LOOP_CYCLES


def _propagate_parallel_axis(
    loop_body: LoopBody, carry_index: int
) -> tuple[dict[Node, AxisMapping], dict[Atom, int]] | None:
    """Propagate axis 0 of carry `carry_index` through the body. Return each node's axis mapping and
    each value's axis, or None if the axis is not parallel.
    """
    body = loop_body.graph
    use_def, members = UseDefInfo(body), dict[Node, AxisMapping]()
    pairs = list(zip(loop_body.split_operands(body.inputs)[1], body.outputs))
    carry_partners: dict[Atom, Atom] = dict(pairs) | {new: old for old, new in pairs}
    axes: dict[Atom, int] = {pairs[carry_index][0]: 0}
    worklist = list(axes)
    while worklist:
        var = worklist.pop()
        reached = [(carry_partners[var], axes[var])] if var in carry_partners else []
        for node in [*filter(None, [use_def.producers.get(var)]), *use_def.users.get(var, ())]:
            for mapping in [
                *use_def.list_axis_mappings(node),
                *axis_mapping.list_indexing_axis_mappings(node),
            ]:
                value_axes = list(
                    zip([*node.inputs, *node.outputs], [*mapping.inputs, mapping.output])
                )
                if (var, axes[var]) in value_axes and mapping.output is not None:
                    members[node] = mapping
                    reached += [(x, axis) for x, axis in value_axes if axis is not None]
        worklist += [x for x, axis in reached if x not in axes]
        axes |= {x: axis for x, axis in reached if x not in axes}
    for node in body.nodes:
        node_mapping = members.get(node)
        expected_axes = [*node_mapping.inputs, node_mapping.output] if node_mapping else None
        actual_axes = [axes.get(x) for x in (*node.inputs, *node.outputs)]
        if not is_native(node.primitive) or actual_axes != (
            expected_axes or [None] * len(actual_axes)
        ):
            return None
    return (members, axes) if all(axes.get(a) == axes.get(b) for a, b in pairs) else None
