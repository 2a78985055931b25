"""Abstract evaluation: tracing a function to get its result types or its graph."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, aval_handlers, get_aval
from pullback.core.frozen import record
from pullback.core.graph import Graph
from pullback.core.primitive import Axis
from pullback.core.staging import StagingTrace
from pullback.core.tracing import tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType, ShapeDtypeStruct, UnknownSize
from pullback.interpreters.batching import BatchTrace
from pullback.primitives.shapes import zeros
from pullback.transforms.arguments import Function, shape_only_trace, wraps_function
from pullback.transforms.specialization import Arguments, Specialization, Traceable


@record
class ClosedGraph:
    """A graph, with the captured arrays that are its first inputs."""

    graph: Graph
    consts: list[Array]

    @property
    def in_avals(self) -> list[ArrayType]:
        return self.graph.in_types[len(self.consts) :]

    @property
    def out_avals(self) -> list[ArrayType]:
        return self.graph.out_types

    def __repr__(self) -> str:
        return repr(self.graph)


def trace_abstractly(call: Arguments) -> Specialization:
    """Trace `call`, using only the shapes and dtypes of its arguments."""
    is_shaped = [
        type(x) in aval_handlers or (hasattr(x, "shape") and hasattr(x, "dtype"))
        for x in call.leaves
    ]
    unshaped, shaped = partition(is_shaped, call.leaves)
    types = [x.aval for x in call.to_arrays(unshaped)]
    return call.trace(merge(is_shaped, types, map(get_array_type, shaped)))


def get_array_type(x: Any) -> ArrayType:
    """Like `get_aval`, but `x` may be any object with a shape and a dtype."""
    has_aval = hasattr(x, "aval") or isinstance(x, ArrayType) or type(x) in aval_handlers
    is_duck_typed = not has_aval and hasattr(x, "shape") and hasattr(x, "dtype")
    return get_aval(ShapeDtypeStruct(x.shape, x.dtype) if is_duck_typed else x)


def make_shape_structs(structure: PyTreeDef, types: Sequence[ArrayType]) -> PyTree:
    """Return a pytree of `ShapeDtypeStruct`s. Extra trailing `types` (variables) are ignored."""
    result_types = types[: structure.num_leaves]
    return structure.unflatten(
        ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in result_types
    )


def get_result_shapes(traced: Specialization) -> PyTree:
    return make_shape_structs(traced.out_tree, traced.graph.out_types)


def eval_shape(fun: Function, /, *args: Any, **kwargs: Any) -> PyTree:
    """Return the `ShapeDtypeStruct` of each result of `fun`, without computing it.

    A result dimension that depends on an argument's `UnknownSize` is an `UnknownSize` too.
    """
    shapes = [x.shape for x in tree.leaves((args, kwargs)) if _has_unknown_size(x)]
    if unknown_sizes := {
        size: None for shape in shapes for size in shape if type(size) is UnknownSize
    }:
        return _eval_symbolic_shape(fun, (args, kwargs), list(unknown_sizes))

    @wraps_function(fun)
    def call_returning_arrays(*args: Any, **kwargs: Any) -> PyTree:
        instantiate_struct = lambda y: zeros(y.aval) if isinstance(y, ShapeDtypeStruct) else y
        assert isinstance(tracing.trace, StagingTrace)
        token = shape_only_trace.set(tracing.trace)
        try:
            return tree.tree_map(instantiate_struct, fun(*args, **kwargs))
        finally:
            shape_only_trace.reset(token)

    call = Arguments(Traceable("eval_shape", call_returning_arrays), args, kwargs)
    return get_result_shapes(trace_abstractly(call))


def _has_unknown_size(x: Any) -> bool:
    return isinstance(x, ShapeDtypeStruct) and x.unknown


def _eval_symbolic_shape(fun: Function, arguments: PyTree, unknown_sizes: list[Any]) -> PyTree:
    """Trace with two values of `unknown_sizes`, and mark the dimensions that differ unknown."""

    def eval_with_sizes(base_size: int) -> PyTree:
        concrete_sizes = {size: base_size * (i + 1) for i, size in enumerate(unknown_sizes)}

        def substitute_sizes(x: Any) -> ShapeDtypeStruct:
            return ShapeDtypeStruct([concrete_sizes.get(n, n) for n in x.shape], x.dtype)

        args, kwargs = tree.tree_map(
            lambda x: substitute_sizes(x) if _has_unknown_size(x) else x, arguments
        )
        return eval_shape(fun, *args, **kwargs)

    def merge_shapes(a: ShapeDtypeStruct, b: ShapeDtypeStruct) -> ShapeDtypeStruct:
        pairs = zip(a.shape, b.shape, strict=True)
        shape: list[Any] = [m if m == n else UnknownSize("?") for m, n in pairs]
        return ShapeDtypeStruct(shape, a.dtype, weak_type=a.weak_type)

    # Both sizes have many divisors.
    return tree.tree_map(merge_shapes, eval_with_sizes(240), eval_with_sizes(720))


def make_jaxpr(
    fun: Function,
    static_argnums: int | Iterable[int] = (),
    axis_env: Sequence[tuple[Hashable, int]] | None = None,
    return_shape: bool = False,
) -> Function:
    """Return a function that traces `fun` on its arguments and returns the printable graph.

    `axis_env` gives the name and size of each mapped axis that collectives in `fun` may use.
    """
    function = Traceable("make_jaxpr", fun, static_argnums)

    @wraps_function(fun)
    def trace_to_graph(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for name, size in axis_env or ():
                stack.enter_context(BatchTrace(function.description, Axis(size, name)))
            traced = trace_abstractly(Arguments(function, args, kwargs))
        closed = ClosedGraph(traced.graph, traced.captured)
        return (closed, get_result_shapes(traced)) if return_shape else closed

    return trace_to_graph
