"""Recording a derivative for one backward pass, as a list of steps instead of a graph.

An un-jitted `grad` or `GradientTape` runs the user's Python on every call, so what it records must
be cheap. The linear part of each library function's graph is derived once, as a `Segment`. A call
then runs the primal part, and appends one tuple to the tape.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback.core.array import Array, Concrete
from pullback.core.graph import Graph, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.settings import active
from pullback.core.source_info import Source, get_current_source
from pullback.core.staging import StagedTracer
from pullback.core.tracing import EAGER, IGNORE_FP_ERRORS, use_trace
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.jvp import JVPTrace, JVPTracer, trace_jvp_graph
from pullback.interpreters.partial_eval import PartialTrace, split_graph

_HOST_TYPES = frozenset([Concrete])


class Segment:
    """A linear `graph` from (tangents, residuals) to distinct tangents that its nodes define.

    Unlike graphs, segments hash by identity, which runs no Python code.
    """

    __slots__ = ("graph", "is_pure_first_order", "out_types")

    def __init__(self, graph: Graph) -> None:
        self.graph, self.out_types = graph, graph.out_types
        self.is_pure_first_order = graph.is_pure_first_order


type Step = tuple[Segment, Sequence[Var], Sequence[Var], Sequence[Array], Source | None]
"""A segment, its input tangents, its output tangents, its residuals, and the user's line."""


def make_step(
    primitive: Primitive, operands: Sequence[Var | Array], outputs: Sequence[Var] | None,
    source: Source | None,
) -> Step:  # fmt: skip
    """Return the step that applies `primitive` to tangents and residuals.

    If `outputs` is None, it defines new variables.
    """
    is_linear = tuple([type(x) is Var for x in operands])
    # Another primitive may hold the user's closures, which the cache must not keep alive.
    build = _get_primitive_segment if primitive.is_pure_first_order else _build_primitive_segment
    segment = build(primitive, is_linear, *[x.aval for x in operands])
    residuals, inputs = partition(is_linear, operands)
    return segment, inputs, outputs or [*map(Var, segment.out_types)], residuals, source  # type: ignore[return-value]


def _build_primitive_segment(
    primitive: Primitive, is_linear: tuple[bool, ...], *types: ArrayType
) -> Segment:
    operands = list(map(Var, types))
    outputs = list(map(Var, primitive.wrap_results(primitive.abstract_eval(*types))))
    residuals, tangents = partition(is_linear, operands)
    return Segment(Graph([*tangents, *residuals], [Node(primitive, operands, outputs)], outputs))


_get_primitive_segment = functools.lru_cache(4096)(_build_primitive_segment)


type _TangentTypes = tuple[ArrayType | None, ...]


class _SplitDerivative(NamedTuple):
    known: Graph | None
    """From the primals to (outputs, residuals), or None if no segment can hold the linear part."""
    segment: Segment | None = None
    """None if it would compute nothing."""
    tangent_indices: Sequence[int] | None = None
    """The index of each output's tangent in (zero, the segment's input tangents, its outputs).
    None if the tangents are exactly the segment's outputs.
    """


def _split_derivative(graph: Graph, types: _TangentTypes) -> _SplitDerivative:
    """Split the JVP of `graph` for input tangents of `types`."""
    if not (tangent_count := len(types) - types.count(None)):
        return _SplitDerivative(graph, None, [0] * len(graph.outputs))
    jvp_of_graph, nonzero = trace_jvp_graph(graph, types)
    if not jvp_of_graph.is_pure_first_order:
        return _SplitDerivative(None)
    split = split_graph(jvp_of_graph, (False,) * len(types) + (True,) * tangent_count)
    if split.out_unknown != (False,) * len(nonzero) + (True,) * sum(nonzero):
        return _SplitDerivative(None)
    linear = split.unknown
    residuals, tangents = linear.inputs[:-tangent_count], linear.inputs[-tangent_count:]
    # A forwarded tangent keeps its variable, so its cotangents are summed in the uncached order.
    variables: list[Any] = list(dict.fromkeys([None, *tangents, *linear.outputs]))
    outputs = variables[1 + tangent_count :]
    segment = Segment(Graph([*tangents, *residuals], linear.nodes, outputs)) if outputs else None
    indices = merge(nonzero, [0] * len(nonzero), map(variables.index, linear.outputs))
    return _SplitDerivative(split.known, segment, None if len(outputs) == len(indices) else indices)


class LinearTape(PartialTrace):
    """A `PartialTrace` that records `steps`, which hold their residuals, instead of nodes."""

    def __init__(self, description: str) -> None:
        super().__init__(description)
        self.steps: list[Step] = []

    def record(self, primitive: Primitive, args: Sequence[Array]) -> list[Array]:
        operands = [x.variable if type(x) is StagedTracer and x.owner is self else x for x in args]
        self.steps.append(step := make_step(primitive, operands, None, get_current_source()))
        return [StagedTracer(self, var) for var in step[2]]

    def record_graph(
        self, graph: Graph, args: Sequence[Array], use_node_sources: bool = False
    ) -> list[Array]:
        record_node = lambda node, operands: self.record(node.primitive, operands)
        return graph.interpret(args, record_node, use_node_sources)

    def linearize_graph(
        self, graph: Graph, primals: Sequence[Array], types: _TangentTypes, inputs: list[Var]
    ) -> tuple[Sequence[Array], Sequence[Var | None]] | None:
        """Apply `graph` in the parent trace, and record its derivative as one step.

        `inputs` are the nonzero tangents of `primals`. Return the outputs, followed by residuals,
        and the tangent of each output. Return None if `graph` must be processed node by node.
        """
        # This is `memoize_on_graph`, inlined because it runs for every operation.
        if (derivative := graph.derived_cache.get(key := (types, active.settings))) is None:
            derivative = graph.derived_cache[key] = _split_derivative(graph, types)
        known, segment, tangent_indices = derivative
        if known is None:
            return None
        parent, source = self.parent, None
        if parent is EAGER and _HOST_TYPES.issuperset(map(type, primals)):  # As `EAGER.inline`.
            results = IGNORE_FP_ERRORS.copy().run(known.eager_function, primals)
        else:
            with use_trace(parent):
                results = parent.inline(known, primals)
            # Outside `jit` nothing reports the source of a segment, and finding it is slow.
            source = None if parent.is_eager else get_current_source()
        outputs = []
        if segment:
            for aval in segment.out_types:
                outputs.append(Var(aval))
            self.steps.append((segment, inputs, outputs, results[len(graph.outputs) :], source))
        if tangent_indices is None:
            return results, outputs
        variables = [None, *inputs, *outputs]
        return results, [variables[index] for index in tangent_indices]


class TapeJVPTrace(JVPTrace):
    """The JVP trace whose tangents are recorded on its parent, a `LinearTape`."""

    parent: LinearTape

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        tape = self.parent
        primals: list[Array] = []
        types: _TangentTypes = ()
        inputs: list[Var] = []
        for x in args:
            if type(x) is JVPTracer and x.owner is self:
                x, dx = x.primal, x.tangent
                if type(dx) is not StagedTracer or dx.owner is not tape:
                    return super().inline(graph, args)  # A custom rule returned a constant.
                types += (dx.aval,)
                inputs.append(dx.variable)
            else:
                types += (None,)
            if type(x) is StagedTracer:  # A custom rule is being differentiated.
                return super().inline(graph, args)
            primals.append(x)
        if not (pair := tape.linearize_graph(graph, primals, types, inputs)):
            return super().inline(graph, args)
        results, variables = pair
        outs: list[Array] = []
        for var in variables:
            y = results[len(outs)]
            outs.append(y if var is None else JVPTracer(self, y, StagedTracer(tape, var)))
        return outs
