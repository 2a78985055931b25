"""The call primitive, which represents a `jit` function to the enclosing transformations."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import ClassVar, Self

from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node, filter_inputs, prune_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph, move_batch_axes_to_front
from pullback.interpreters.cotangents import Cotangent
from pullback.interpreters.jvp import jvp_graph
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace, split_graph
from pullback.interpreters.transposition import (
    flatten_cotangents,
    get_cotangent_types,
    transpose_with_masks,
    unflatten_cotangents,
)


@frozen
class Call(Primitive):
    """A call to `graph`. Transforming it gives a call to the transformed graph, which stays
    compiled.
    """

    graph: Graph
    function_name: str = field(default="", compare=False, repr=False, kw_only=True)
    """The name of the user's function, for jaxprs."""
    multiple_results = propagates_masks = True
    subgraph_fields: ClassVar[tuple[str, ...]] = ("graph",)

    def abstract_eval(self, *types: ArrayType) -> list[ArrayType]:
        return self.graph.out_types

    def replace_graph(self, graph: Graph) -> Self:
        """Return a copy of this primitive that calls `graph`."""
        return replace(self, graph=graph)

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        graph, nonzero = jvp_graph(self.graph, tuple(dx is not None for dx in tangents))
        outs = self.replace_graph(graph).bind(*primals, *[dx for dx in tangents if dx is not None])
        count = len(nonzero)
        return outs[:count], merge(nonzero, [None] * count, outs[count:])

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        unknown = tuple(map(trace.owns, args))
        split, (known_args, unknown_args) = (
            split_graph(self.graph, unknown),
            partition(unknown, args),
        )
        known = self.replace_graph(split.known).bind(*known_args)
        unknown_outs = trace.record(
            self.replace_graph(split.unknown), [*known[split.known_output_count :], *unknown_args]
        )
        return merge(split.out_unknown, known, unknown_outs)

    def transpose_masked(
        self, cts: Sequence[Cotangent | None], args: Sequence[Array | ArrayType],
        needs_masks: tuple[bool, ...],
    ) -> list[Cotangent | None]:  # fmt: skip
        linear = tuple(isinstance(x, ArrayType) for x in args)
        graph, outline = transpose_with_masks(
            self.graph, linear, get_cotangent_types(cts), needs_masks
        )
        known = [x for x in args if isinstance(x, Array)]
        return unflatten_cotangents(
            outline, self.replace_graph(graph).bind(*known, *flatten_cotangents(cts))
        )

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        args, mapped = move_batch_axes_to_front(axis, args, dims)
        graph, out_mapped = batch_graph(self.graph, axis, mapped)
        return self.replace_graph(graph).bind(*args), [0 if flag else None for flag in out_mapped]

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return self.replace_graph(mask_graph(self.graph)).bind(active_mask, *args)

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        graph, used_inputs = prune_graph(self.graph, tuple(used))
        if all(used) and all(used_inputs):
            return node
        inputs, outputs = partition(used_inputs, node.inputs)[1], partition(used, node.outputs)[1]
        return Node(
            self.replace_graph(filter_inputs(graph, used_inputs)), inputs, outputs, node.source
        )

    def decompose(self, *args: Array) -> list[Array]:
        return self.graph(*args)
