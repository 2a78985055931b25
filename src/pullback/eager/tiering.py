"""Tiered execution: compiling parts of a graph once their NumPy time equals the compile time.

Only bit-exact primitives are compiled, so a result does not depend on the call count.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, Var
from pullback.core.staging import trace_closed
from pullback.core.tracing import EAGER, GraphFunction, rewrite_scope
from pullback.eager.fusion import Fused
from pullback.eager.numpy_codegen import MAX_FOLDED_ELEMENTS, generate_numpy_function
from pullback.eager.rules import get_eager_rules, is_bit_exact, runs_on_numpy

_CALLS_BEFORE_TIMING = 16
_COMPILED_CALL_SECONDS, _NUMPY_CALL_SECONDS = 0.3e-6, 0.7e-6
"""The overhead of a compiled call, and the cost of a NumPy call that is too short to time."""
_MIN_TIMED_SECONDS = 6e-6
_COMPILE_BASE_SECONDS, _COMPILE_SECONDS_PER_NODE = 8e-3, 3e-4
"""The linear model of compile time."""


def make_tiered_function(graph: Graph) -> GraphFunction:
    """Return the first tier of `graph.eager_function`. Each tier replaces itself with the next."""

    def run_first_call(args: Sequence[Array]) -> Sequence[Array]:
        graph.eager_function = run_second_call
        return graph.interpret(args, lambda node, xs: EAGER.process(node.primitive, xs), False)

    def run_second_call(args: Sequence[Array]) -> Sequence[Array]:
        run = graph.eager_function = _make_profiling_function(graph)
        return run(args)

    return run_first_call


def _make_profiling_function(graph: Graph) -> GraphFunction:
    run, calls = generate_numpy_function(graph), itertools.count(1)
    fused_graph, compile_at_call = graph, math.inf

    def run_and_count(args: Sequence[Array]) -> Sequence[Array]:
        nonlocal fused_graph, compile_at_call
        if (call := next(calls)) == _CALLS_BEFORE_TIMING:
            inlined = _inline_eager_graphs(graph)
            fused_graph, break_even_calls = _fuse_exact_groups(inlined, _time_nodes(inlined, args))
            compile_at_call = call + (break_even_calls or math.inf)
            if not break_even_calls:
                graph.eager_function = run
        elif call >= compile_at_call:  # Other threads may have made calls during the timing.
            compile_at_call = math.inf
            graph.eager_function = generate_numpy_function(fused_graph)
        return run(args)

    return run_and_count


def _inline_eager_graphs(graph: Graph) -> Graph:
    """Return `graph` with each primitive replaced by its `get_eager_graph`, if it has one."""
    subgraphs = {
        n: get_eager_rules(n.primitive).get_eager_graph(*n.in_types)
        for n in graph.nodes
        if runs_on_numpy(n)
    }
    if not any(subgraphs.values()):
        return graph

    def apply(node: Node, operands: list[Array]) -> Sequence[Array]:
        return (subgraphs.get(node) or node.primitive.bind)(*operands)

    with rewrite_scope():
        return trace_closed(lambda *args: graph.interpret(args, apply), graph.in_types)


def _time_nodes(graph: Graph, args: Sequence[Array]) -> dict[Node, float]:
    seconds: dict[Node, float] = {}

    def apply(node: Node, operands: list[Array]) -> Sequence[Array]:
        start = time.perf_counter()
        results = EAGER.process(node.primitive, operands)
        elapsed = time.perf_counter() - start
        elapsed = elapsed if elapsed > _MIN_TIMED_SECONDS else _NUMPY_CALL_SECONDS
        seconds[node] = min(elapsed, seconds.get(node, elapsed))
        return results

    for _ in range(3):
        graph.interpret(args, apply, use_node_sources=False)
    return seconds


def _fuse_exact_groups(graph: Graph, seconds: dict[Node, float]) -> tuple[Graph, int]:
    """Return `graph` with profitable bit-exact groups fused, and the break-even call count or 0."""
    nodes: list[Node] = []
    saved_seconds = compile_seconds = 0.0
    for group, is_exact in _group_by_exactness(graph):
        gain = sum(seconds[node] for node in group) - _COMPILED_CALL_SECONDS
        if is_exact and gain > _NUMPY_CALL_SECONDS:
            nodes.append(_make_fused_node(group, graph))
            saved_seconds, compile_seconds = (
                saved_seconds + gain,
                compile_seconds + _COMPILE_BASE_SECONDS + _COMPILE_SECONDS_PER_NODE * len(group),
            )
        else:
            nodes += group
    if not saved_seconds:
        return graph, 0
    return Graph(graph.inputs, nodes, graph.outputs), int(compile_seconds / saved_seconds) + 1


def _group_by_exactness(graph: Graph) -> list[tuple[list[Node], bool]]:
    """Partition the nodes into the fewest groups that alternate between bit-exact and inexact."""
    levels: dict[Atom, int] = dict.fromkeys(graph.inputs, 0)
    groups = defaultdict[int, list[Node]](list)
    for node in graph.nodes:
        level = max((levels.get(x, -1) for x in node.inputs), default=-1)
        # Constants are computed once.
        if level >= 0 or node.outputs[0].aval.size > MAX_FOLDED_ELEMENTS:
            level = max(level, 0)
            level += level % 2 == is_bit_exact(node)
        levels |= dict.fromkeys(node.outputs, level)
        groups[level].append(node)
    return [(groups[level], level % 2 == 0) for level in sorted(groups)]


def _make_fused_node(group: list[Node], graph: Graph) -> Node:
    members, defined = set(group), [y for node in group for y in node.outputs]
    used = dict.fromkeys(x for node in group for x in node.inputs if isinstance(x, Var))
    live_out = set(graph.outputs).union(*[n.inputs for n in graph.nodes if n not in members])
    inputs, outputs = [x for x in used if x not in defined], [y for y in defined if y in live_out]
    return Node(Fused("repeated steps", Graph(inputs, group, outputs)), inputs, outputs)
