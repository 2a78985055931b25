"""Replace the profitable pairwise regions of a graph with loop nests."""

from collections.abc import Sequence

from pullback.backends.cpu.tiling.nested.blocks import OPERAND_VIEWS
from pullback.backends.cpu.tiling.nested.gathers import replace_row_gathers
from pullback.backends.cpu.tiling.nested.loop_nest import LoopNest
from pullback.backends.cpu.tiling.nested.planning import NestedPlan, plan_region
from pullback.backends.cpu.tiling.nested.regions import PairwiseRegion, find_region
from pullback.backends.cpu.tiling.regions import UseDefInfo
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.core.staging import trace_closed
from pullback.core.tracing import source_info_scope
from pullback.primitives.contraction import Contract


def tile_pairwise_values(graph: Graph, seeds: Sequence[Var]) -> Graph:
    """Return `graph` with a loop nest for each profitable region around one of `seeds`."""
    untiled_graph = replace_row_gathers(graph, set(seeds))
    use_def, rejected = UseDefInfo(untiled_graph), set[Atom]()
    for seed in _order_seeds(graph, seeds):
        # A seed that a later pass needs is still in the graph.
        while seed in use_def.materialized and seed not in rejected:
            region = find_region(use_def, seed)
            if region and (plan := plan_region(region, seed)):
                use_def.update_graph(_replace_region(region, plan))
            else:
                rejected.update(region.expensive if region else [seed])
    return graph if use_def.graph is untiled_graph else use_def.graph


def _order_seeds(graph: Graph, seeds: Sequence[Var]) -> list[Var]:
    """Return first the `seeds` that follow from a product. A bias may be shared by many of them."""
    candidates, derived = set(seeds), set[Atom]()
    for node in graph.nodes:
        if isinstance(node.primitive, Contract) or not derived.isdisjoint(node.inputs):
            derived.update(candidates.intersection(node.outputs))
    return sorted(seeds, key=lambda seed: seed not in derived)


def _replace_region(region: PairwiseRegion, plan: NestedPlan) -> Graph:
    graph, reductions = region.use_def.graph, region.reductions
    end = 1 + region.use_def.positions[reductions[-1]]
    deferred = region.use_def.find_descendants(reductions)
    before = [node for node in graph.nodes[:end] if node not in deferred]
    after = [node for node in graph.nodes[:end] if node in deferred and node not in reductions]
    after, live = find_live_nodes([*after, *graph.nodes[end:]], graph.outputs)
    results = [node for node in reductions if node.outputs[0] in live]
    nodes = [*before, *_build_loop_nodes(region, plan, results), *after]
    return Graph(graph.inputs, find_live_nodes(nodes, graph.outputs)[0], graph.outputs)


def _build_loop_nodes(
    region: PairwiseRegion, plan: NestedPlan, results: Sequence[Node]
) -> list[Node]:
    """Return nodes that define the outputs of `results`, which are reductions of `region`."""
    operands: list[Atom] = list(region.list_operands())
    for x in operands:
        if (node := region.use_def.producers.get(x)) and isinstance(node.primitive, OPERAND_VIEWS):
            operands += [y for y in node.inputs if y not in operands]

    def compute_results(*arrays: Array) -> list[Array]:
        with source_info_scope():
            return LoopNest(region, plan, dict(zip(operands, arrays)), results).compute_results()

    nest = trace_closed(compute_results, [x.aval for x in operands])
    return nest.inline(operands, [node.outputs[0] for node in results])
