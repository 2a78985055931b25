"""The loop body that `While` and `Scan` share, and its transformations.

An iteration's results are the next one's operands. So a carry has a tangent, is mapped, is unknown
or is used if that holds in any iteration. Each transformation computes the least fixed point of
those flags.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Self

from pullback.control import flag_prediction
from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.flag_prediction import FlagRule
from pullback.control.graph_utils import (
    Flags,
    filter_by_flags,
    find_true_indices,
    select_inputs_and_outputs,
    union_flags,
)
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Node, memoize_on_graph, prune_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.staging import trace_closed
from pullback.core.tuples import invert_permutation, merge, partition, take_items
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph
from pullback.interpreters.cotangents import get_accumulator_type, match_dtype
from pullback.interpreters.jvp import jvp_graph
from pullback.interpreters.partial_eval import GraphSplit, split_graph
from pullback.interpreters.transposition import transpose_graph
from pullback.primitives.elementwise import accumulate
from pullback.primitives.shapes import instantiate_zeros, move_axis, move_batch_to_front, zeros

type Transform[T] = Callable[[Flags, Flags], tuple[T, Flags]]
"""Maps (flags on one side of a graph, flags required on the other) to (result, flags on the
other).
"""


@frozen
class LoopBody:
    """A graph from (*constants, *carry, *xs) to (*next carry, *ys). A `While` has no xs or ys."""

    graph: Graph
    constant_count: int
    carry_count: int

    def split_operands[T](
        self, operands: Sequence[T]
    ) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Split `operands` into those of the constants, of the carry and of xs."""
        end = self.constant_count + self.carry_count
        return operands[: self.constant_count], operands[self.constant_count : end], operands[end:]

    def find_invariant_carries(self) -> list[bool]:
        """Return for each carry whether the body returns it unchanged."""
        return [
            x is y for x, y in zip(self.split_operands(self.graph.inputs)[1], self.graph.outputs)
        ]

    def propagate_forward[T](
        self, transform: Transform[T], flags: Flags, rule: FlagRule | None = None
    ) -> tuple[T, Flags, Flags]:
        """Propagate operand `flags` to a fixed point. Return the graph, operand flags and result
        flags. `rule` predicts the flags of `transform`, which saves most of its calls.
        """
        while True:
            flags = self.predict_operand_flags(flags, rule) if rule else flags
            constants, carry, xs = self.split_operands(flags)
            others = [False] * (len(self.graph.outputs) - self.carry_count)
            transformed, results = transform(flags, (*carry, *others))
            if results[: self.carry_count] == carry:
                return transformed, flags, results
            flags = (*constants, *results[: self.carry_count], *xs)

    def predict_operand_flags(self, flags: Flags, rule: FlagRule) -> Flags:
        """Return `flags`, plus those that are sure to reach the carry in some iteration."""
        constants, carry, xs = self.split_operands(flags)
        while not all(carry):
            results = _predict_result_flags(self.graph, (*constants, *carry, *xs), rule)
            previous, carry = carry, union_flags(carry, results[: self.carry_count])
            if carry == previous:
                break
        return (*constants, *carry, *xs)

    def propagate_backward[T](
        self, transform: Transform[T], flags: Flags
    ) -> tuple[T, Flags, Flags]:
        """Like `propagate_forward`, but starting from result `flags`."""
        while True:
            constants, _, xs = self.split_operands([False] * len(self.graph.inputs))
            transformed, operands = transform(flags, (*constants, *flags[: self.carry_count], *xs))
            carry = self.split_operands(operands)[1]
            if carry == flags[: self.carry_count]:
                return transformed, operands, flags
            flags = (*carry, *flags[self.carry_count :])

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Graph, list[Array], Flags, Flags]:
        """Return the batched body, the loop's operands, and which operands and results are
        mapped.
        """
        input_flags = tuple(dim is not None for dim in dims)
        graph, mapped, results = self.propagate_forward(
            partial(batch_graph, self.graph, axis), input_flags, flag_prediction.list_mapped_sources
        )
        moved = [
            move_batch_to_front(axis, x, d) if flag else x for x, d, flag in zip(args, dims, mapped)
        ]
        for i in self.split_operands(range(len(args)))[2]:
            if dims[i] is not None:  # The scan axis stays first.
                moved[i] = move_axis(moved[i], 0, 1)
        return graph, moved, mapped, results

    def partial_eval(self, unknown: Flags) -> tuple[GraphSplit, Flags]:
        """Return the body split into known and unknown graphs, and which operands are ever
        unknown.
        """

        def split_body(flags: Flags, required: Flags) -> tuple[GraphSplit, Flags]:
            parts = split_graph(self.graph, flags, required)
            return parts, parts.out_unknown

        return self.propagate_forward(split_body, unknown, flag_prediction.list_unknown_sources)[:2]

    def transpose(
        self, linear: Flags, cts: Sequence[Tangent]
    ) -> tuple["LoopBody", list[Array], Flags]:
        """Return the transposed body, its initial carry, and which operands get a cotangent.

        The whole carry must be `linear`. The new body's constants are the nonlinear constants. Its
        carry is the accumulated cotangents of the linear constants, then the cotangents of the
        carry. Its xs are the nonlinear xs, then the cotangents of ys. 16-bit floats are accumulated
        in float32, which `round_cotangents` converts back after the loop.
        """
        nonzero = tuple(ct is not None for ct in cts)
        graph, has_cotangent, _ = self.propagate_backward(
            partial(transpose_graph, self.graph, linear), nonzero
        )
        types, cotangent_flags = (
            self.split_operands(self.graph.in_types),
            self.split_operands(has_cotangent),
        )
        sums = [
            zeros(get_accumulator_type(aval))
            for aval in filter_by_flags(cotangent_flags[0], types[0])
        ]
        initial_carry = [
            *sums,
            *(
                instantiate_zeros(cts[i], types[1][i])
                for i in find_true_indices(cotangent_flags[1])
            ),
        ]
        constant_types, _, xs_types = (
            partition(*pair)[0] for pair in zip(self.split_operands(linear), types)
        )
        ys_types = filter_by_flags(
            nonzero[self.carry_count :], self.graph.out_types[self.carry_count :]
        )

        def transposed_body(*args: Array) -> list[Array]:
            constants, carry, xs = LoopBody(
                graph, len(constant_types), len(initial_carry)
            ).split_operands(args)
            cotangents = graph(
                *constants, *xs[: len(xs_types)], *carry[len(sums) :], *xs[len(xs_types) :]
            )
            pairs = zip(carry[: len(sums)], cotangents)
            totals = [accumulate(total, match_dtype(ct, total.aval)) for total, ct in pairs]
            return [*totals, *cotangents[len(sums) :]]

        body = trace_closed(
            transposed_body,
            [*constant_types, *(x.aval for x in initial_carry), *xs_types, *ys_types],
        )
        return LoopBody(body, len(constant_types), len(initial_carry)), initial_carry, has_cotangent


class Loop(Primitive):
    """A primitive that iterates a body. Its operands and results are in the body's order."""

    multiple_results = True

    @property
    def loop_body(self) -> LoopBody:
        raise NotImplementedError

    def replace_body(self, loop_body: LoopBody, origins: Sequence[int]) -> Self:
        """Return this loop with `loop_body`. `origins` has each operand's old index, out of range
        if new.
        """
        raise NotImplementedError

    def bind_simplified(self, *args: Array) -> Sequence[Array]:
        """Like `bind`, but make invariant carries constants, which no transformation copies or
        stores.
        """
        loop_body, is_invariant = self.loop_body, self.loop_body.find_invariant_carries()
        if not any(is_invariant):
            return self.bind(*args) if loop_body.graph.outputs or self.effectful else []
        constants, carry, xs = loop_body.split_operands(range(len(args)))
        varying, invariant = partition(is_invariant, carry)
        inputs = [*constants, *invariant, *varying, *xs]
        is_forwarded = is_invariant + [False] * (
            len(loop_body.graph.outputs) - loop_body.carry_count
        )
        graph = select_inputs_and_outputs(
            loop_body.graph, inputs, partition(is_forwarded, range(len(is_forwarded)))[0]
        )
        loop = self.replace_body(
            LoopBody(graph, loop_body.constant_count + len(invariant), len(varying)), inputs
        )
        return merge(
            is_forwarded,
            loop.bind_simplified(*take_items(args, inputs)),
            take_items(args, invariant),
        )

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        loop_body, input_flags = self.loop_body, tuple(dx is not None for dx in tangents)
        graph, nonzero, results = loop_body.propagate_forward(
            partial(jvp_graph, loop_body.graph), input_flags, flag_prediction.list_tangent_sources
        )
        args = [
            *primals,
            *(instantiate_zeros(tangents[i], primals[i].aval) for i in find_true_indices(nonzero)),
        ]
        inputs, outputs = _interleave_tangents(nonzero), _interleave_tangents(results)
        constants, carried, _ = (
            len(flags) + sum(flags) for flags in loop_body.split_operands(nonzero)
        )
        loop = self.replace_body(
            LoopBody(select_inputs_and_outputs(graph, inputs, outputs), constants, carried), inputs
        )
        outs, count = (
            take_items(loop.bind(*take_items(args, inputs)), invert_permutation(outputs)),
            len(results),
        )
        return outs[:count], merge(results, [None] * count, outs[count:])

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        loop_body, others = (
            self.loop_body,
            [prune_graph(graph, (True,))[1] for graph in self.subgraphs()[1:]],
        )

        def find_used_operands(flags: Flags, required: Flags) -> tuple[None, Flags]:
            return None, union_flags(required, prune_graph(loop_body.graph, flags)[1], *others)

        _, read, live_outputs = loop_body.propagate_backward(find_used_operands, tuple(used))
        if all(read) and all(live_outputs):
            return node
        constants, carried, _ = map(sum, loop_body.split_operands(read))
        graph = select_inputs_and_outputs(
            loop_body.graph, find_true_indices(read), find_true_indices(live_outputs)
        )
        loop = self.replace_body(LoopBody(graph, constants, carried), find_true_indices(read))
        return Node(
            loop,
            filter_by_flags(read, node.inputs),
            filter_by_flags(live_outputs, node.outputs),
            node.source,
        )


@memoize_on_graph
def _predict_result_flags(graph: Graph, flags: Flags, rule: FlagRule) -> Flags:
    """Return which results of `graph` are sure to be flagged, for the operand `flags`."""
    flagged = set[Atom](filter_by_flags(flags, graph.inputs))
    for node in graph.nodes:
        if flagged.isdisjoint(node.inputs):
            continue
        op = node.primitive
        if type(op) is Call or isinstance(op, Loop):
            operands = tuple([x in flagged for x in node.inputs])
            if isinstance(op, Loop):
                operands = op.loop_body.predict_operand_flags(operands, rule)
                flagged.update(compress(node.outputs, op.loop_body.split_operands(operands)[1]))
            results = _predict_result_flags(op.subgraphs()[0], operands, rule)
            flagged.update(compress(node.outputs, results))
        elif isinstance(op, Switch):
            operands = tuple([x in flagged for x in node.inputs[1:]])
            for branch in op.branches:
                flagged.update(
                    compress(node.outputs, _predict_result_flags(branch, operands, rule))
                )
        elif not flagged.isdisjoint(rule(node)):
            flagged.update(node.outputs)
    return tuple([y in flagged for y in graph.outputs])


def round_cotangents(cts: Sequence[Tangent], args: Sequence[Array | ArrayType]) -> list[Tangent]:
    """Convert `cts` to the dtypes of the loop's operands `args`."""
    types = [x.aval if isinstance(x, Array) else x for x in args]
    return [None if ct is None else match_dtype(ct, aval) for ct, aval in zip(cts, types)]


def _interleave_tangents(nonzero: Flags) -> list[int]:
    """Return the permutation of (*primals, *tangents) that puts each tangent after its primal."""
    primal_indices = [*range(len(nonzero)), *find_true_indices(nonzero)]
    return sorted(range(len(primal_indices)), key=primal_indices.__getitem__)
