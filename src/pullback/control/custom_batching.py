"""Calls with a user-defined batching rule."""

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from itertools import repeat

from pullback.control.batch_masking import replace_inactive_elements
from pullback.control.branches import trace_switch
from pullback.control.call import Call
from pullback.control.custom_derivatives import MaskTrace, TransformOnlyCall, convert_to_aval
from pullback.control.graph_utils import filter_arrays, get_linear_flags, remove_effects
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Node, prune_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.staging import trace_closed, trace_graph
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch, move_batch_axes_to_front
from pullback.interpreters.jvp import jvp, jvp_graph
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace, split_graph
from pullback.interpreters.transposition import transpose, transpose_graph
from pullback.primitives.elementwise import convert
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import instantiate_zeros, move_batch_to_front, zeros

type Batched = tuple[Sequence[Array], Sequence[bool]]
"""Arrays, and which of them are mapped. Mapped axes come first."""
type BatchRule = Callable[[Axis, Sequence[Array], Sequence[bool]], Batched]


@frozen
class CustomBatching(TransformOnlyCall):
    """A call to `graph` that `rule` batches. Its JVP is batched by the JVP of `rule`."""

    rule: BatchRule = field(compare=False, repr=False)

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        # The rule was invoked only for the graph's collectives.
        if all(dim is None for dim in dims):
            return Call(self.graph).batch(axis, args, dims)
        outs, mapped = self.rule(axis, *move_batch_axes_to_front(axis, args, dims))
        return list(map(convert_to_aval, outs, self.graph.out_types)), [
            0 if m else None for m in mapped
        ]

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        nonzero, count = tuple(dx is not None for dx in tangents), len(primals)
        graph, out_nonzero = jvp_graph(self.graph, nonzero)

        def batch_jvp(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
            # A value and its tangent need one shape: both are mapped if either is.
            pair_mapped = merge(nonzero, [False] * count, mapped[count:])
            pair_mapped = [a or b for a, b in zip(mapped, pair_mapped)]
            required_mapped = [*pair_mapped, *partition(nonzero, pair_mapped)[1]]
            args = [
                x if m == w else move_batch_to_front(axis, x, None)
                for x, m, w in zip(args, mapped, required_mapped)
            ]
            out_mapped: list[bool] = []

            def batch_primals(*xs: Array) -> Sequence[Array]:
                outs, out_mapped[:] = self.rule(axis, xs, pair_mapped)
                return outs

            ys, dys = jvp(batch_primals, args[:count], merge(nonzero, [None] * count, args[count:]))
            out_tangents = [
                instantiate_zeros(dy, y.aval)
                for y, dy, is_nonzero in zip(ys, dys, out_nonzero)
                if is_nonzero
            ]
            tangent_mapped = partition(out_nonzero, out_mapped)[1]
            if axis.size and not any(mapped[count:]):
                # A tangent that reads no mapped operand, as in a linear function, is unmapped.
                for i, dy in enumerate(out_tangents):
                    is_output = tuple(j == len(ys) + i for j in range(len(graph.outputs)))
                    is_read = prune_graph(graph, is_output)[1]
                    if tangent_mapped[i] and not any(partition(is_read, mapped)[1]):
                        out_tangents[i], tangent_mapped[i] = dy[0], False
            return ys + out_tangents, out_mapped + tangent_mapped

        nonzero_tangents = [dx for dx in tangents if dx is not None]
        outs, size = (
            CustomBatching(graph, batch_jvp).bind(*primals, *nonzero_tangents),
            len(out_nonzero),
        )
        return outs[:size], merge(out_nonzero, [None] * size, outs[size:])

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        """Both parts keep `rule`, whose residuals are not those of `graph`.

        So the unknown part takes the operands and recomputes its residuals.
        """
        unknown = tuple(map(trace.owns, args))
        split = split_graph(self.graph, unknown)
        known_types, unknown_types = partition(unknown, self.graph.in_types)
        count, out_unknown = split.known_output_count, split.out_unknown

        def batch_known(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
            with PartialTrace("custom_vmap") as inner:
                operands = merge(unknown, args, map(inner.new_input, unknown_types))
                outs, flags = self.rule(axis, operands, merge(unknown, mapped, repeat(False)))
            return partition(out_unknown, outs)[0], partition(out_unknown, flags)[0]

        def batch_unknown(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
            flags: list[bool] = []

            def apply_rule() -> list[Array]:
                outs, flags[:] = self.rule(axis, args, mapped)
                return partition(out_unknown, outs)[1]

            graph, captured = trace_graph(apply_rule, [])
            return remove_effects(graph)(*captured), partition(out_unknown, flags)[1]

        def evaluate_unknown(*args: Array) -> list[Array]:
            known_args, unknown_args = partition(unknown, args)
            return split.unknown(*remove_effects(split.known)(*known_args)[count:], *unknown_args)

        known_graph = trace_closed(lambda *xs: split.known(*xs)[:count], known_types)
        known = CustomBatching(known_graph, batch_known).bind(*partition(unknown, args)[0])
        unknown_call = CustomBatching(
            trace_closed(evaluate_unknown, self.graph.in_types), batch_unknown
        )
        return merge(out_unknown, known, trace.record(unknown_call, args))

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        """Transpose `graph`. The result is batched by the transpose of `batch_transpose`."""
        linear, nonzero = get_linear_flags(args), tuple(ct is not None for ct in cts)
        graph, has_cotangent = transpose_graph(self.graph, linear, nonzero)
        count, linear_types = linear.count(False), partition(linear, self.graph.in_types)[1]

        def batch_transpose(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
            dims = [0 if flag else None for flag in mapped]
            if count and not any(mapped[:count]):  # As in `jacrev`, the function is not mapped.
                outs, out_dims = batch(graph, axis, args, dims)
                return list(map(partial(move_batch_to_front, axis), outs, out_dims)), [True] * len(
                    outs
                )
            # Each batch element has its own cotangent, even for an unmapped operand.
            types = [aval.with_shape((axis.size, *aval.shape)) for aval in linear_types]
            with PartialTrace("custom_vmap") as inner:
                operands = merge(linear, args[:count], map(inner.new_input, types))
                ys, flags = self.rule(axis, operands, merge(linear, mapped[:count], repeat(True)))
                pairs = partition(nonzero, list(zip(ys, flags)))[1]
                outs = [y if flag else move_batch_to_front(axis, y, None) for y, flag in pairs]
                forward, residuals = inner.finish(outs)
            seeds = list(map(partial(move_batch_to_front, axis), args[count:], dims[count:]))
            cotangents = transpose(forward, [*residuals, *types], seeds)[len(residuals) :]
            requested = partition(linear, has_cotangent)[1]
            outs = partition(requested, list(map(instantiate_zeros, cotangents, types)))[1]
            return outs, [True] * len(outs)

        outs = CustomBatching(graph, batch_transpose).bind(
            *filter_arrays(args), *filter_arrays(cts)
        )
        return merge(has_cotangent, [None] * len(args), outs)

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        def batch_masked(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
            with MaskTrace(reduce("max", args[0], range(mapped[0]))):
                if any(mapped[1:]):
                    return self.rule(axis, args[1:], mapped[1:])
                return self.bind(*args[1:]), [False] * len(self.graph.outputs)

        return CustomBatching(mask_graph(self.graph), batch_masked).bind(active_mask, *args)

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        return node


def bind_masked(active_mask: Array, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    """Implement `primitive.masked` for a primitive that must never see inactive batch elements.

    Those get the operands of an active element. If none is active, `primitive` does not run.
    """

    def run_if_active(active_mask: Array, *xs: Array) -> Sequence[Array]:
        results = primitive.wrap_results(primitive.abstract_eval(*[x.aval for x in xs]))
        switch, captured = trace_switch(
            [lambda: [*map(zeros, results)], lambda: primitive.bind(*xs)]
        )
        return switch.bind(convert(active_mask, dtypes.int32), *captured)

    def batch_masked(axis: Axis, args: Sequence[Array], mapped: Sequence[bool]) -> Batched:
        active_mask, *xs = args
        if mapped[0]:
            active_mask, xs = replace_inactive_elements(axis, active_mask, xs, mapped[1:])
        dims = [None, *(0 if m else None for m in mapped[1:])]
        outs, out_dims = batch(graph, axis, [active_mask, *xs], dims)
        return move_batch_axes_to_front(axis, outs, out_dims)

    graph = trace_closed(run_if_active, [x.aval for x in (active_mask, *args)])
    return CustomBatching(graph, batch_masked).bind(active_mask, *args)
