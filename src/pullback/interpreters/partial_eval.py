"""Partial evaluation: compute what is known now, and record what depends on unknown values.

With primals known and tangents unknown, what gets recorded is a function's linear part.
"""

from collections.abc import Sequence

from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, memoize_on_graph
from pullback.core.primitive import Primitive, Tangent
from pullback.core.staging import FlatFunction, StagedTracer, StagingTrace, trace_closed
from pullback.core.tracing import use_trace
from pullback.core.tuples import merge, partition
from pullback.interpreters.jvp import JVPTrace, jvp


class PartialTrace(StagingTrace):
    """Stages operations on unknown values. Their known operands are captured as residuals."""

    is_staging = False

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        for x in args:
            if type(x) is StagedTracer and x.owner is self:
                break
        else:
            with use_trace(self.parent):
                return self.parent.process(primitive, args)
        if primitive.multiple_results:
            with use_trace(self.parent):
                if (results := primitive.partial_eval(self, args)) is not None:
                    return results
        return self.record(primitive, args)

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        unknown = tuple(map(self.owns, args))
        split, (known_args, unknown_args) = split_graph(graph, unknown), partition(unknown, args)
        with use_trace(self.parent):
            known = self.parent.inline(split.known, known_args)
        unknown_outs = self.record_graph(
            split.unknown, [*known[split.known_output_count :], *unknown_args]
        )
        return merge(split.out_unknown, known, unknown_outs)


@frozen
class Linearized:
    """A function at one point: its results there, and its derivative."""

    outputs: list[Array]
    graph: Graph
    """From (residuals, input tangents) to the `nonzero` output tangents."""
    residuals: list[Array]
    nonzero: list[bool]

    def __call__(self, *tangents: Array) -> list[Tangent]:
        zeros = [None] * len(self.nonzero)
        return merge(self.nonzero, zeros, self.graph(*self.residuals, *tangents))


def linearize(
    f: FlatFunction, primals: Sequence[Array], description: str = "linearize"
) -> Linearized:
    """Run `f`, and keep its derivative."""
    with PartialTrace(description) as trace:
        outputs, out_tangents = record_derivative(trace, f, primals)
        graph, residuals = trace.finish([dy for dy in out_tangents if dy is not None])
    return Linearized(outputs, graph, residuals, [dy is not None for dy in out_tangents])


def record_derivative(
    trace: PartialTrace,
    f: FlatFunction,
    primals: Sequence[Array],
    trace_type: type[JVPTrace] = JVPTrace,
) -> tuple[list[Array], list[Tangent]]:
    """Return the results of `f` and their tangents, which are linear in new inputs of `trace`.

    An integer primal has an unused `float0` input.
    """
    unknown = [trace.new_input(x.aval.to_tangent_aval()) for x in primals]
    tangents = [dx if dx.aval is x.aval else None for x, dx in zip(primals, unknown)]
    outputs, out_tangents = jvp(f, primals, tangents, trace.description, trace_type)
    if any(map(trace.owns, outputs)):
        message = f"In {trace.description}, a derivative rule made a result depend on a tangent."
        raise TypeError(message)
    return outputs, out_tangents


@frozen
class GraphSplit:
    """A graph split into a known and an unknown part."""

    known: Graph
    """From the known inputs to (the known outputs, residuals)."""
    unknown: Graph
    """From (residuals, the unknown inputs) to the unknown outputs."""
    out_unknown: tuple[bool, ...]

    @property
    def known_output_count(self) -> int:
        return self.out_unknown.count(False)


@memoize_on_graph
def split_graph(
    graph: Graph, unknown: tuple[bool, ...], required: tuple[bool, ...] | None = None
) -> GraphSplit:
    """Split `graph` by which inputs are `unknown`. The `required` outputs count as unknown."""
    known_types, unknown_types = partition(unknown, graph.in_types)
    unknown_parts = []

    def run_known_part(*known: Array) -> list[Array]:
        with PartialTrace("partial evaluation") as trace:
            outs = graph(*merge(unknown, known, map(trace.new_input, unknown_types)))
            forced = required or [False] * len(outs)
            flags = tuple(trace.owns(y) or is_required for y, is_required in zip(outs, forced))
            known_outs, unknown_outs = partition(flags, outs)
            unknown_graph, residuals = trace.finish(unknown_outs)
        unknown_parts.append((unknown_graph, flags))
        return known_outs + residuals

    return GraphSplit(trace_closed(run_known_part, known_types), *unknown_parts[0])
