"""The trace that records primitives in a graph instead of computing them."""

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from pullback.core import hooks
from pullback.core.array import Array, Concrete, Values
from pullback.core.deletion import share_storage
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Literal, Node, Var, copy_nodes, find_live_nodes
from pullback.core.primitive import Primitive
from pullback.core.source_info import get_current_source
from pullback.core.static_args import Static
from pullback.core.tracing import Trace, Tracer
from pullback.core.types import ArrayType

ANONYMOUS = "a traced function"
"""The description of a trace that corresponds to no user function."""
FlatFunction = Callable[..., Sequence[Array]]


class StagedTracer(Tracer):
    """A variable of the graph that is being recorded."""

    __slots__ = ("variable",)
    owner: "StagingTrace"

    def __init__(self, trace: "StagingTrace", var: Var) -> None:
        self.owner, self.variable, self.aval = trace, var, var.aval
        self.known_sum = None

    def concretize_live(self, error_type: type[Exception], action: str) -> Values:
        return self.owner.concretize_tracer(self, error_type, action)

    def list_source_arguments(self) -> list[tuple[str, ArrayType]]:
        """Return the names and types of the arguments that this value depends on."""
        _, live = find_live_nodes(self.owner.nodes, [self.variable])
        return [
            (name, x.aval)
            for name, x in zip(self.owner.get_input_names(), self.owner.inputs)
            if x in live
        ]


class StagingTrace(Trace):
    """Records every primitive, even one whose operands are all constants."""

    is_staging = True

    def __init__(self, description: str, names: Callable[[], Sequence[str]] = tuple) -> None:
        super().__init__(description)
        self.get_input_names = names
        """Returns the user's names for the inputs. Called only to format an error."""
        self.inputs: list[Var] = []
        self.arguments: Sequence[object] = ()
        """The values that the leading inputs stand for, if they are known."""
        self.nodes: list[Node] = []
        self.captured: dict[int, tuple[Array, Var]] = {}

    def new_input(self, aval: ArrayType) -> StagedTracer:
        self.inputs.append(Var(aval))
        return StagedTracer(self, self.inputs[-1])

    def concretize_tracer(
        self, tracer: StagedTracer, error_type: type[Exception], action: str
    ) -> Values:
        """Raise `error_type`, because `tracer` has no concrete value."""
        return tracer.raise_concretization_error(
            error_type, action, "it has no value yet", tracer.list_source_arguments()
        )

    def owns(self, x: Array) -> bool:
        return type(x) is StagedTracer and x.owner is self

    def to_atom(self, x: Array) -> Atom:
        if type(x) is StagedTracer and x.owner is self:
            return x.variable
        if type(x) is Concrete:
            if not x.aval.shape and not (self.tapes and any(t.is_tracking(x) for t in self.tapes)):
                return Literal(x)
        elif isinstance(x, Tracer) and x.owner.has_ended:
            raise x.make_leak_error()
        if id(x) not in self.captured:
            self.captured[id(x)] = x, Var(x.aval)
        return self.captured[id(x)][1]

    def record(self, primitive: Primitive, args: Sequence[Array]) -> list[Array]:
        types, inputs = [], list[Atom]()
        for x in args:  # This runs for every traced primitive, so `to_atom` is partly inlined.
            types.append(x.aval)
            is_local = type(x) is StagedTracer and x.owner is self
            inputs.append(x.variable if is_local else self.to_atom(x))
        result_type, source = primitive.abstract_eval(*types), get_current_source()
        if not primitive.multiple_results:
            self.nodes.append(Node(primitive, inputs, [var := Var(result_type)], source))
            return [StagedTracer(self, var)]
        self.nodes.append(Node(primitive, inputs, outputs := list(map(Var, result_type)), source))
        return [StagedTracer(self, var) for var in outputs]

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        return self.record(primitive, args)

    def record_graph(
        self, graph: Graph, args: Sequence[Array], use_node_sources: bool = False
    ) -> list[Array]:
        """Record each node of `graph`, whose input types `args` have, without type inference."""
        atoms: dict[Atom, Any] = dict(zip(graph.inputs, map(self.to_atom, args)))
        if graph.nodes:
            source = ... if use_node_sources else get_current_source()
            self.nodes += copy_nodes(graph.nodes, atoms, source)
        arrays: dict[Atom, Array] = dict(zip(graph.inputs, args))
        for y in graph.outputs:
            if y not in arrays:
                arrays[y] = (
                    StagedTracer(self, atoms[y]) if isinstance(y, Var) else share_storage(y.array)
                )
        return [arrays[y] for y in graph.outputs]

    def apply_graph(self, graph: Graph, args: Sequence[Array]) -> list[Array]:
        cls = type(self)
        is_verbatim = cls.process is StagingTrace.process and cls.record is StagingTrace.record
        if is_verbatim and graph.in_types == [x.aval for x in args]:
            return self.record_graph(graph, args, use_node_sources=True)
        return super().apply_graph(graph, args)

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        if type(self).process is StagingTrace.process:
            return self.record_graph(graph, args)
        return super().inline(graph, args)

    def finish(self, results: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """Return the graph of `results`, and the captured arrays that are its leading inputs."""
        outputs = [self.to_atom(x) for x in results]
        nodes, live = find_live_nodes(self.nodes, outputs)
        captured = [(x, var) for x, var in self.captured.values() if var in live]
        # A leaked tracer must not keep these alive.
        self.nodes, self.captured, self.arguments = [], {}, ()
        inputs = [var for _, var in captured] + self.inputs
        return Graph(inputs, nodes, outputs), [x for x, _ in captured]


def trace_graph(
    f: FlatFunction,
    types: Sequence[ArrayType],
    description: str = ANONYMOUS,
    names: Callable[[], Sequence[str]] = tuple,
) -> tuple[Graph, list[Array]]:
    """Return the graph of `f` on `types`, and the captured arrays that are its leading inputs."""
    with hooks.listener.trace_scope(description), StagingTrace(description, names) as trace:
        return trace.finish(f(*[trace.new_input(aval) for aval in types]))


@frozen
class Constant(Primitive):
    """An array embedded in a closed graph: a lookup table, or a value that a rule captured."""

    array: Static = field(repr=False)

    @staticmethod
    def from_values(values: Values, dtype: DType) -> "Constant":
        array = Concrete(ArrayType(values.shape, dtype), np.ascontiguousarray(values, dtype))
        return Constant(Static(array))

    def abstract_eval(self) -> ArrayType:
        return self.array.value.aval  # type: ignore[no-any-return]

    def impl(self) -> Values:
        return self.array.value.values  # type: ignore[no-any-return]


class ClosedTrace(StagingTrace):
    """Stages a graph that is cached for later calls, with captured arrays as constants."""


def trace_closed(f: FlatFunction, types: Sequence[ArrayType]) -> Graph:
    """Return the graph of `f`, which must capture no tracers, as is true of primitive rules."""
    with ClosedTrace(ANONYMOUS) as trace:
        return close_graph(*trace.finish(f(*map(trace.new_input, types))))


def close_graph(graph: Graph, captured: Sequence[Array]) -> Graph:
    """Return `graph` with its leading inputs replaced by the constants `captured`."""
    if not captured:
        return graph
    for x in captured:
        if isinstance(x, Tracer):
            raise x.make_leak_error()
    constants = [
        Node(Constant(Static(share_storage(x))), (), (var,))
        for x, var in zip(captured, graph.inputs)
    ]
    return Graph(graph.inputs[len(captured) :], [*constants, *graph.nodes], graph.outputs)
