"""The forward Laplacian, which replaces the trace of a Hessian under `jit`.

A second derivative is traced as written, and its result notes how its trace can be computed. If
the program then takes that trace, the Hessian becomes dead code. This happens while tracing, so
that an enclosing `grad` differentiates the cheaper form.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import count_macs
from pullback.compiler.rewrites.sum_pushdown import guard_sum, sum_early
from pullback.control.call import Call
from pullback.control.custom_derivatives import CustomDerivative, has_backward_rule
from pullback.control.graph_utils import inline_calls
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.graph import Graph, find_live_nodes, prune_graph
from pullback.core.primitive import Axis
from pullback.core.staging import FlatFunction, trace_closed
from pullback.core.tracing import KnownSum, Tracer, tracing
from pullback.interpreters.batching import BatchTrace, batch
from pullback.interpreters.jvp import jvp, jvp_graph
from pullback.interpreters.recording import RecordedFunction
from pullback.primitives.elementwise import convert
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import Reduce, reduce
from pullback.primitives.shapes import instantiate_zeros, iota, move_batch_to_front, reshape
from pullback.primitives.start_indices import is_in_bounds, widen_index
from pullback.transforms.arguments import Function, wraps_function


class RecordedPrimal:
    """Records `fun` as a function of its argument at `argnum`, while it is differentiated twice."""

    def __init__(self, fun: Function, argnum: int, has_aux: bool) -> None:
        @wraps_function(fun)
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            results = []

            def call_flat(_: Array) -> list[Array]:
                results.append(result := fun(*args, **kwargs))
                is_pair = has_aux and isinstance(result, (tuple, list)) and len(result) == 2
                leaves = tree.leaves(result[0] if is_pair else result)
                return [y for y in leaves if isinstance(y, Array)]

            self.recorded = RecordedFunction(call_flat)
            self.recorded(args[argnum])
            return results[0]

        self.fun = call_and_record

    def annotate(
        self, hessians: Sequence[Array], x: Array, make_hessian: Callable[[Function], Function]
    ) -> None:
        """Note how to compute the trace of each of `hessians`, which `make_hessian` gave at `x`."""
        graph = self.recorded.graph
        if not self.recorded.can_replay or len(hessians) != len(graph.outputs):
            return
        for i, hessian in enumerate(hessians):
            pruned = prune_graph(graph, tuple(j == i for j in range(len(hessians))))[0]
            if hessian.dtype == x.dtype and _benefits_from_forward_mode(pruned, x.size):
                compute = functools.partial(_compute_laplacian, pruned, make_hessian)
                _attach_known_sum(hessian, x.size, compute, [*self.recorded.captured, x])


def _benefits_from_forward_mode(graph: Graph, direction_count: int) -> bool:
    """Whether `graph` has costly contractions, and no loop or branch, which would stop the sum."""
    nodes, trace, repeat_count = graph.list_all_nodes(), tracing.trace, direction_count
    while trace is not trace.parent:
        repeat_count *= trace.axis.size if isinstance(trace, BatchTrace) else 1
        trace = trace.parent
    return count_macs(nodes) * repeat_count >= tuning.MIN_EARLY_SUM_MACS and all(
        type(x.primitive) in (Call, CustomDerivative) for x in nodes if x.primitive.subgraph_fields
    )


def _attach_known_sum(
    hessian: Array, size: int, compute: FlatFunction, args: Sequence[Array]
) -> None:
    """Annotate `hessian`, and the array that each directly enclosing `vmap` will return for it."""
    trace = tracing.trace
    while isinstance(hessian, Tracer):
        hessian.known_sum = KnownSum(size, functools.partial(compute, *args))
        if not isinstance(trace, BatchTrace):
            return
        (hessian,), (dim,) = trace.split([hessian])
        if dim != 0:
            return
        args, dims = trace.split(args)
        compute, trace = functools.partial(_map_over_batch, compute, trace.axis, dims), trace.parent


def _map_over_batch(f: FlatFunction, axis: Axis, dims: Sequence[Any], *args: Array) -> list[Array]:
    return [move_batch_to_front(axis, *pair) for pair in zip(*batch(f, axis, args, dims))]


def _check_gathers(graph: Graph, args: Sequence[Array]) -> Iterator[Array]:
    """Yield whether each start index of the gathers in `graph` is in bounds.

    A JVP clamps a window that is out of bounds, whereas the VJP in a Hessian drops it.
    """
    for node in graph.nodes:
        if isinstance(op := node.primitive, Gather):
            shape, starts = node.inputs[0].aval.shape, node.inputs[1:]
            indexing = Graph(graph.inputs, find_live_nodes(graph.nodes, starts)[0], starts)
            for axis, start in zip(op.axes, indexing(*args)):
                flags = is_in_bounds(widen_index(start, shape[axis]), shape[axis], op.window[axis])
                yield reduce("and", flags, range(flags.ndim))


def _compute_laplacian(
    graph: Graph, make_hessian: Callable[[Function], Function], *args: Array
) -> list[Array]:
    """Return the Laplacian of `graph` in its last input, or nothing if it has no forward mode."""
    size, y_shape = args[-1].size, graph.out_types[0].shape
    is_differentiated = (False,) * (len(args) - 1) + (True,)
    if has_backward_rule(jvp_graph(graph, is_differentiated)[0]):
        return []

    def compute_diagonal(*args: Array) -> list[Array]:
        *constants, x = args
        f = functools.partial(graph, *constants)

        def differentiate(f: FlatFunction, v: Array, x: Array) -> list[Array]:
            (y,), (dy,) = jvp(f, [x], [v])
            return [instantiate_zeros(dy, y.aval)]

        basis = reshape(convert(iota(size, 0, 2) == iota(size, 1, 2), x.dtype), (size, *x.shape))
        along = lambda v: differentiate(functools.partial(differentiate, f, v), v, x)
        return _map_over_batch(along, Axis(size), [0], basis)

    def compute_as_written(*args: Array) -> list[Array]:
        hessian = make_hessian(lambda x: graph(*args[:-1], x)[0])(args[-1])
        ndim, indices = len(y_shape), iota(size)
        matrices = reshape(hessian, (*y_shape, size, size))
        diagonal = Gather((ndim, ndim + 1), (*y_shape, 1, 1))(matrices, indices, indices)
        return [reshape(Reduce("add", (0,))(diagonal), y_shape)]

    types = [x.aval for x in args]
    diagonal = inline_calls(trace_closed(compute_diagonal, types))
    total, is_accurate = sum_early(diagonal, 0, args)
    is_accurate = functools.reduce(Array.__and__, _check_gathers(diagonal, args), is_accurate)
    return [guard_sum(total, is_accurate, trace_closed(compute_as_written, types), args)]
