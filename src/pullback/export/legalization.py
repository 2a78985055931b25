"""Rewrite a graph so that it has only the operations of the file format."""

from collections.abc import Sequence
from dataclasses import replace

from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.rewrites.materialize import Materialize
from pullback.control.branches import Switch
from pullback.control.callback import Callback
from pullback.control.checkpoint import Barrier
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.primitive import Primitive
from pullback.core.staging import Constant, StagingTrace, close_graph
from pullback.core.tracing import rewrite_scope
from pullback.export.operations import ELEMENTWISE, OPERATIONS
from pullback.primitives import arithmetic, transcendental
from pullback.primitives.checks import Check
from pullback.primitives.elementwise import Elementwise
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import Empty, zeros
from pullback.primitives.special.base import FiniteDifference

_STORED_CLASSES = {x.primitive_class for x in OPERATIONS.values()} | {Constant, FiniteDifference}
_STORED_FUNCTIONS = {op for op, _ in ELEMENTWISE.values()}


def _get_equivalent_function(op: Elementwise) -> Elementwise | None:
    """Return the stored function that differs from `op` only in its derivative, if there is one."""
    equivalents = arithmetic.copysign, transcendental.expm1
    return next((x for x in equivalents if x.op == op.op and op.formula is None), None)


def is_stored(op: Primitive) -> bool:
    """Whether the format has an operation for `op`."""
    return type(op) in _STORED_CLASSES or (isinstance(op, Elementwise) and op in _STORED_FUNCTIONS)


def can_legalize(op: Primitive) -> bool:
    """Whether `op` is stored, or has a rule that rewrites it."""
    if isinstance(op, Elementwise):
        return is_stored(op) or bool(op.formula or _get_equivalent_function(op))
    return is_stored(op) or isinstance(op, Empty) or type(op).decompose is not Primitive.decompose


class _LegalizingTrace(StagingTrace):
    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        match primitive:
            case Check():
                primitive = replace(primitive, message=primitive.located_message, source=None)
            case Empty():
                return [zeros(primitive.aval)]
            case Gather() | Scatter() if not args[0].size:  # No window lies within the operand.
                return [zeros(primitive.abstract_eval(*[x.aval for x in args]))]
            case Elementwise():
                primitive = _get_equivalent_function(primitive) or primitive
            case Guard(branches):
                primitive = Switch(branches)
            case Materialize():
                primitive = Barrier()
            case Callback():
                raise make_error(
                    ValueError,
                    f"Cannot export {primitive.description}: it is a callback to Python.",
                    fix="Remove it, or move it outside the exported function.",
                )
        if is_stored(primitive):
            subgraphs = [legalize_graph(x) for x in primitive.subgraphs()]
            return self.record(primitive.with_subgraphs(subgraphs), args)
        if (results := primitive.decompose(*args)) is None:
            message = f"Cannot export {primitive.name}: the file format has no such operation."
            raise make_error(NotImplementedError, message)
        return primitive.wrap_results(results)


def legalize_graph(graph: Graph) -> Graph:
    """Return `graph` with calls inlined, and the primitives that are not stored decomposed."""
    with rewrite_scope(), _LegalizingTrace("export") as trace:
        return close_graph(*trace.finish(graph(*map(trace.new_input, graph.in_types))))
