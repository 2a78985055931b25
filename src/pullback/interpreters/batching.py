"""The `vmap` trace: each value has a batch axis that is hidden from the mapped function."""

from collections.abc import Sequence

from pullback.core.admission_cache import AdmissionCache
from pullback.core.array import Array, Values
from pullback.core.errors import TransformNote
from pullback.core.graph import Atom, Graph, memoize_on_graph
from pullback.core.primitive import Axis, Dim, Primitive
from pullback.core.staging import FlatFunction, trace_closed
from pullback.core.tracing import Trace, Tracer, use_trace
from pullback.core.tuples import remove_items
from pullback.core.types import ArrayType
from pullback.primitives.shapes import move_batch_to_front


class BatchTracer(Tracer):
    """One batch element of `value`, whose batch axis is `batch_dim`."""

    __slots__ = ("batch_dim", "value")

    def __init__(self, trace: Trace, value: Array, dim: int, aval: ArrayType | None = None) -> None:
        self.owner, self.value, self.batch_dim, self.known_sum = trace, value, dim, None
        self.aval = aval or value.aval.with_shape(remove_items(value.shape, [dim]))

    def concretize_live(self, error_type: type[Exception], action: str) -> Values:
        return self.raise_concretization_error(error_type, action, "each example has its own value")

    def describe_context(self) -> str:
        transform = self.owner.description
        note = TransformNote(
            f"one example of {self.value.aval}: {transform} hides axis {self.batch_dim}"
        )
        note.transform = transform
        return note


class BatchTrace(Trace):
    def __init__(self, description: str, axis: Axis) -> None:
        super().__init__(description)
        self.axis = axis
        if axis.name is not None:
            self.axes += (axis,)

    def join(self, value: Array, dim: Dim) -> Array:
        return value if dim is None else BatchTracer(self, value, dim)

    def split(self, values: Sequence[Array]) -> tuple[list[Array], list[Dim]]:
        unwrapped: list[Array] = []
        dims: list[Dim] = []
        for x in values:
            if type(x) is BatchTracer and x.owner is self:
                unwrapped.append(x.value)
                dims.append(x.batch_dim)
            else:
                unwrapped.append(x)
                dims.append(None)
        return unwrapped, dims

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        values, dims = self.split(args)
        name = self.axis.name
        with use_trace(self.parent):
            if dims.count(None) == len(dims) and (name is None or not primitive.uses_axis(name)):
                return self.parent.process(primitive, values)
            if primitive.elementwise:  # Report errors with unbatched shapes.
                primitive.abstract_eval(*[x.aval for x in args])
            out, out_dim = primitive.batch(self.axis, values, dims)
        return list(map(self.join, primitive.wrap_results(out), primitive.wrap_results(out_dim)))

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        values, dims = self.split(args)
        size = self.axis.size
        cached = _batched_graphs.get_or_build(
            (graph, size, *dims), _batch_graph_in_place, graph, size, values, dims
        )
        if cached is None or not cached[0].is_pure_first_order:
            return super().inline(graph, args)
        with use_trace(self.parent):
            results = self.parent.inline(cached[0], values)
        # As in `interpret`, a forwarded argument keeps its identity, by which masks simplify.
        forwarded = dict[Atom, Array](zip(graph.inputs, args))
        outs = [
            x if dim is None else BatchTracer(self, x, dim, y.aval)
            for y, x, dim in zip(graph.outputs, results, cached[1])
        ]
        return list(map(forwarded.get, graph.outputs, outs))


_batched_graphs = AdmissionCache[tuple[Graph, list[Dim]]](1024)


def _batch_graph_in_place(
    graph: Graph, size: int, values: Sequence[Array], dims: Sequence[Dim]
) -> tuple[Graph, list[Dim]]:
    """Like `batch_graph`, but mapped axes stay where they are, in the inputs and the outputs."""
    out_dims: list[Dim] = []

    def run_batched(*args: Array) -> list[Array]:
        outs, out_dims[:] = batch(graph, Axis(size), args, dims)
        return outs

    return trace_closed(run_batched, [x.aval for x in values]), out_dims


def batch(
    f: FlatFunction,
    axis: Axis,
    args: Sequence[Array],
    dims: Sequence[Dim],
    description: str = "vmap",
) -> tuple[list[Array], list[Dim]]:
    """Return the batched results of `f`, and the batch axis of each."""
    with BatchTrace(description, axis) as trace:
        return trace.split(f(*map(trace.join, args, dims)))


@memoize_on_graph
def batch_graph(
    graph: Graph, axis: Axis, mapped: tuple[bool, ...], required: tuple[bool, ...] | None = None
) -> tuple[Graph, tuple[bool, ...]]:
    """Return `graph` batched over axis 0 of the `mapped` inputs, and which outputs are batched.

    The `required` outputs are broadcast if they are unbatched.
    """
    out_mapped: list[bool] = []

    def run_batched(*args: Array) -> list[Array]:
        outs, dims = batch(graph, axis, args, [0 if flag else None for flag in mapped])
        forced = required or [False] * len(outs)
        out_mapped.extend(dim is not None or is_required for dim, is_required in zip(dims, forced))
        return [
            move_batch_to_front(axis, y, dim) if flag else y
            for y, dim, flag in zip(outs, dims, out_mapped)
        ]

    types = [
        t.with_shape((axis.size, *t.shape)) if m else t for t, m in zip(graph.in_types, mapped)
    ]
    return trace_closed(run_batched, types), tuple(out_mapped)


def move_batch_axes_to_front(
    axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
) -> tuple[list[Array], tuple[bool, ...]]:
    """Return `args` with their batch axes first, and which of them are batched."""
    moved = [x if dim is None else move_batch_to_front(axis, x, dim) for x, dim in zip(args, dims)]
    return moved, tuple(dim is not None for dim in dims)
