"""Forward-mode differentiation: each value is paired with its tangent."""

from collections.abc import Sequence

from pullback.core import concretization
from pullback.core.array import Array, Values
from pullback.core.graph import Graph, memoize_on_graph
from pullback.core.primitive import Primitive, Tangent
from pullback.core.staging import FlatFunction, StagedTracer, trace_closed
from pullback.core.tracing import Trace, Tracer, tracing
from pullback.core.tuples import merge
from pullback.core.types import ArrayType
from pullback.primitives.shapes import instantiate_zeros


class JVPTracer(Tracer):
    """A value whose tangent is not known to be zero."""

    __slots__ = ("primal", "tangent")

    def __init__(self, trace: Trace, primal: Array, tangent: Array) -> None:
        self.owner, self.aval, self.known_sum = trace, primal.aval, None
        self.primal, self.tangent = primal, tangent

    def concretize_live(self, error_type: type[Exception], action: str) -> Values:
        if action in (concretization.TO_BOOL, concretization.TO_INT):
            return self.primal.concretize(error_type, action)  # These have no derivative to lose.
        origins = (
            self.primal.list_source_arguments() if isinstance(self.primal, StagedTracer) else []
        )
        return self.raise_concretization_error(
            error_type, action, "that would lose its derivative", origins
        )

    def describe_context(self) -> str:
        return self.primal.describe_context() if isinstance(self.primal, Tracer) else ""

    def __repr__(self) -> str:
        return f"{self.primal!r} in {self.owner.description}"


class JVPTrace(Trace):
    def join(self, primal: Array, tangent: Tangent) -> Array:
        return primal if tangent is None else JVPTracer(self, primal, tangent)

    def split(self, values: Sequence[Array]) -> tuple[list[Array], list[Tangent]]:
        primals: list[Array] = []
        tangents: list[Tangent] = []
        for x in values:
            if type(x) is JVPTracer and x.owner is self:
                primals.append(x.primal)
                tangents.append(x.tangent)
            else:
                primals.append(x)
                tangents.append(None)
        return primals, tangents

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        primals, tangents = self.split(args)
        tracing.trace = self.parent
        try:
            for tangent in tangents:
                if tangent is not None:
                    break
            else:
                return self.parent.process(primitive, primals)
            out, out_tangent = primitive.jvp(primals, tangents)
        finally:
            tracing.trace = self
        if primitive.multiple_results:
            return list(map(self.join, out, out_tangent))
        return (self.join(out, out_tangent),)

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        operands, tangents = self.split(args)
        types: list[ArrayType | None] = []
        for dx in tangents:
            types.append(None if dx is None else dx.aval)
            if dx is not None:
                operands.append(dx)
        jvp_of_graph, nonzero = trace_jvp_graph(graph, tuple(types))
        if not jvp_of_graph.is_pure_first_order:
            return super().inline(graph, args)
        tracing.trace = self.parent
        try:
            outs = self.parent.inline(jvp_of_graph, operands)
        finally:
            tracing.trace = self
        dys = iter(outs[len(nonzero) :])
        return [
            JVPTracer(self, y, next(dys)) if is_nonzero else y
            for y, is_nonzero in zip(outs, nonzero)
        ]


def jvp(
    f: FlatFunction,
    primals: Sequence[Array],
    tangents: Sequence[Tangent],
    description: str = "jvp",
    trace_type: type[JVPTrace] = JVPTrace,
) -> tuple[list[Array], list[Tangent]]:
    """Return the results of `f` and their tangents."""
    with trace_type(description) as trace:
        return trace.split(f(*map(trace.join, primals, tangents)))


def jvp_graph(
    graph: Graph, nonzero: tuple[bool, ...], required: tuple[bool, ...] | None = None
) -> tuple[Graph, tuple[bool, ...]]:
    """Return a graph from (inputs, `nonzero` tangents) to (outputs, nonzero tangents).

    Also return which output tangents are nonzero. Those of `required` outputs are instantiated.
    """
    types = [
        x.to_tangent_aval() if is_nonzero else None
        for x, is_nonzero in zip(graph.in_types, nonzero)
    ]
    return trace_jvp_graph(graph, tuple(types), required)


@memoize_on_graph
def trace_jvp_graph(
    graph: Graph, types: tuple[ArrayType | None, ...], required: tuple[bool, ...] | None = None
) -> tuple[Graph, tuple[bool, ...]]:
    """Like `jvp_graph`, for exact tangent `types`, which may be weak where primals are not."""
    count, nonzero = len(types), [aval is not None for aval in types]
    out_nonzero: list[bool] = []

    def run_jvp(*args: Array) -> list[Array]:
        tangents = merge(nonzero, [None] * count, args[count:])
        outs, out_tangents = jvp(graph, args[:count], tangents)
        forced = required or [False] * len(outs)
        out_nonzero.extend(
            dy is not None or is_required for dy, is_required in zip(out_tangents, forced)
        )
        return outs + [
            instantiate_zeros(dy, y.aval)
            for y, dy, is_nonzero in zip(outs, out_tangents, out_nonzero)
            if is_nonzero
        ]

    tangent_types = [aval for aval in types if aval is not None]
    return trace_closed(run_jvp, graph.in_types + tangent_types), tuple(out_nonzero)
