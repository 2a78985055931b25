"""JAX's internal API for trace state and partial evaluation, which libraries use."""

import weakref
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from pullback.compat.jaxprs import Jaxpr
from pullback.compat.linear_util import WrappedFun
from pullback.core.array import Array, as_array
from pullback.core.source_info import is_user_frame
from pullback.core.staging import trace_graph
from pullback.core.tracing import EAGER, Trace, tracing
from pullback.core.types import ArrayType
from pullback.interpreters.batching import BatchTrace
from pullback.interpreters.partial_eval import PartialTrace


def trace_state_clean() -> bool:
    """Whether no transform is in progress."""
    return tracing.trace is EAGER


def _list_active_traces() -> list[Trace]:
    traces = [tracing.trace]
    while traces[-1] is not EAGER:
        traces.append(traces[-1].parent)
    return traces


def is_under_jit() -> bool:
    return any(trace.description.startswith("jit(") for trace in _list_active_traces())


def is_under_vmap() -> bool:
    return any(isinstance(trace, BatchTrace) for trace in _list_active_traces())


def get_axis_names() -> list[Hashable]:
    """Return the names of the mapped axes in scope, outermost first."""
    return [axis.name for axis in tracing.trace.axes]


def has_named_axes() -> bool:
    return bool(tracing.trace.axes)


def get_opaque_trace_state(convention: str | None = None) -> object:
    """Return a token that compares equal only within the current trace."""
    return weakref.ref(tracing.trace)


def find_top_trace(values: Sequence[Any]) -> Trace:
    """Return the innermost active trace. `values` is ignored."""
    return tracing.trace


def include_frame(frame: FrameType) -> bool:
    """Whether a traceback should show `frame`."""
    return is_user_frame(frame)


class PartialVal(NamedTuple):
    """A known value, or the type of an unknown one."""

    aval: ArrayType | None
    value: Any

    @classmethod
    def known(cls, value: Any) -> "PartialVal":
        return cls(None, value)

    @classmethod
    def unknown(cls, aval: ArrayType) -> "PartialVal":
        return cls(aval, None)


def trace_to_jaxpr_nounits(
    fun: WrappedFun, pvals: Sequence[PartialVal]
) -> tuple[Jaxpr, list[PartialVal], list[Array]]:
    """Compute the results of `fun` that need only known values, and record the others."""
    with PartialTrace("partial evaluation") as trace:
        outs = fun.call_wrapped(*[x if t is None else trace.new_input(t) for t, x in pvals])
        graph, residuals = trace.finish(list(filter(trace.owns, outs)))
    results = [PartialVal.unknown(y.aval) if trace.owns(y) else PartialVal.known(y) for y in outs]
    return Jaxpr.from_graph(graph, len(residuals)), results, residuals


def trace_to_jaxpr_dynamic(
    fun: WrappedFun, in_avals: Sequence[ArrayType]
) -> tuple[Jaxpr, list[ArrayType], list[Array]]:
    """Return the jaxpr of `fun`, its output types, and the captured arrays (its first inputs)."""
    graph, captured = trace_graph(lambda *xs: list(map(as_array, fun.call_wrapped(*xs))), in_avals)
    return Jaxpr.from_graph(graph), graph.out_types, captured
