"""Gradient checkpointing: calls whose intermediate values reverse mode recomputes."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any

from pullback.control.custom_derivatives import TransformOnlyCall
from pullback.control.graph_utils import inline_calls
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node, Var, find_live_nodes, memoize_on_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.staging import trace_closed
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.expr.nodes import Expr, Indices, Operand
from pullback.interpreters.partial_eval import GraphSplit, PartialTrace, split_graph

type Policy = Callable[..., Any]
"""`(primitive, *operand types, **parameters) ->` whether its results may be saved."""
ALWAYS_SAVED = "pullback.always_saved"
"""The label of a `Named` value that every policy saves."""


class _Identity(Primitive, EagerRules):
    """The identity function. It is not applied to tangents or cotangents."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True

    def impl(self, x: Values) -> Values:
        return x

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        return self(*primals), tangents[0]

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [ct]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        return self(*args), dims[0]


@frozen
class Named(_Identity):
    """An identity that attaches `label` to a value, for a checkpoint policy to match."""

    label: str

    def decompose(self, x: Array) -> Array:
        return x


@frozen
class Barrier(_Identity):
    """An identity that prevents common subexpression elimination across it."""

    def lower(self, indices: Indices, x: Operand) -> Expr:
        return x[indices]


@frozen
class OptimizationBarrier(Barrier):
    """A `Barrier` that is also applied to tangents and cotangents."""

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        (x,), (dx,) = primals, tangents
        return self(x), None if dx is None else self(dx)

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [self(ct)]


@frozen
class Checkpoint(TransformOnlyCall):
    """A call whose only residuals are its operands and the values that `policy` saves."""

    policy: Policy | None = field(compare=False)
    prevent_cse: bool
    repeats: bool = False
    """Whether `graph` recomputes values of the forward pass."""

    propagates_masks = True

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        unknown = tuple(map(trace.owns, args))
        known_args, unknown_args = partition(unknown, args)
        split = _split_with_remat(self.graph, unknown, self.policy)
        known = split.known(*known_args)
        remat_call = replace(self, graph=split.unknown, repeats=True)
        unknown_outs = trace.record(remat_call, [*known[split.known_output_count :], *unknown_args])
        return merge(split.out_unknown, known, unknown_outs)

    def decompose(self, *args: Array) -> list[Array]:
        return self.graph(*(map(Barrier(), args) if self.repeats and self.prevent_cse else args))


@memoize_on_graph
def _split_with_remat(graph: Graph, unknown: tuple[bool, ...], policy: Policy | None) -> GraphSplit:
    """Like `split_graph`, but the unknown graph recomputes the residuals that are not saved."""

    def is_saveable(node: Node) -> bool:
        primitive, types = node.primitive, node.in_types
        is_required = primitive.effectful or primitive == Named(ALWAYS_SAVED)
        return is_required or bool(policy and policy(primitive, *types, **primitive.parameters()))

    split = split_graph(graph, unknown)
    known_graph = inline_calls(split.known) if policy or graph.effectful else split.known
    results, residuals = (
        known_graph.outputs[: split.known_output_count],
        known_graph.outputs[split.known_output_count :],
    )
    unsaved_nodes, saved_nodes = partition(map(is_saveable, known_graph.nodes), known_graph.nodes)
    recomputed, read = find_live_nodes(unsaved_nodes, residuals)
    available: list[Var] = [*known_graph.inputs, *(y for node in saved_nodes for y in node.outputs)]
    saved = [x for x in available if x in read]
    recompute = Graph(saved, recomputed, residuals)

    def evaluate_unknown(*args: Array) -> list[Array]:
        return split.unknown(*recompute(*args[: len(saved)]), *args[len(saved) :])

    outputs = [*results, *saved]
    return GraphSplit(
        Graph(known_graph.inputs, find_live_nodes(known_graph.nodes, outputs)[0], outputs),
        trace_closed(evaluate_unknown, recompute.in_types + partition(unknown, graph.in_types)[1]),
        split.out_unknown,
    )
