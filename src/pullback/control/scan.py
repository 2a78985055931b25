"""The scan primitive: a loop of static length over the leading axis of xs, which stacks ys."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Self

from pullback.control.graph_utils import filter_arrays, get_linear_flags, select_inputs_and_outputs
from pullback.control.loop_body import Loop, LoopBody, round_cotangents
from pullback.control.residuals import rematerialize_residuals
from pullback.control.while_loop import ZERO, read_row, trace_while, write_rows
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, find_live_nodes
from pullback.core.primitive import Axis, Dim, Tangent
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace
from pullback.interpreters.transposition import transpose
from pullback.primitives.arithmetic import maximum, minimum
from pullback.primitives.elementwise import scalar_like
from pullback.primitives.shapes import Empty


@frozen
class Scan(Loop):
    """Operands (*constants, *carry, *xs), and results (*carry, *ys). `body` sees one slice of xs
    and ys.

    `length` is at least 1.
    """

    body: Graph
    length: int
    constant_count: int
    carry_count: int
    reverse: bool = False
    subgraph_fields = ("body",)

    @property
    def loop_body(self) -> LoopBody:
        return LoopBody(self.body, self.constant_count, self.carry_count)

    def replace_body(self, loop_body: LoopBody, origins: Sequence[int] = ()) -> Self:
        return replace(
            self,
            body=loop_body.graph,
            constant_count=loop_body.constant_count,
            carry_count=loop_body.carry_count,
        )

    def abstract_eval(self, *operands: ArrayType) -> list[ArrayType]:
        carry, ys = self.body.out_types[: self.carry_count], self.body.out_types[self.carry_count :]
        return carry + [row.with_shape((self.length, *row.shape)) for row in ys]

    def decompose(self, *args: Array) -> Sequence[Array]:
        (constants, carry, xs), carry_count = self.loop_body.split_operands(args), self.carry_count

        def run_iteration(iteration: Array, *state: Array) -> list[Array]:
            # The clamp is a no-op that lets the compiler prove the index in bounds.
            i = minimum(maximum(iteration, ZERO), scalar_like(iteration, self.length - 1))
            i = self.length - 1 - i if self.reverse else i
            outs = self.body(*constants, *state[:carry_count], *[read_row(x, i) for x in xs])
            return [
                iteration + 1,
                *outs[:carry_count],
                *write_rows(state[carry_count:], i, outs[carry_count:]),
            ]

        ys = [Empty(aval)() for aval in self.abstract_eval()[carry_count:]]
        op, operands = trace_while(
            lambda iteration, *_: iteration < self.length, run_iteration, [ZERO, *carry, *ys]
        )
        return replace(op, trip_count=self.length).bind(*operands)[1:]

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        loop_body = LoopBody(mask_graph(self.body), self.constant_count + 1, self.carry_count)
        return self.replace_body(loop_body).bind(active_mask, *args)

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        body, args, _, mapped = self.loop_body.batch(axis, args, dims)
        out_dims = [int(i >= self.carry_count) if flag else None for i, flag in enumerate(mapped)]
        return replace(self, body=body).bind(*args), out_dims

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        """Split into a known scan that stacks its residuals, and an unknown scan that reads them as
        xs.

        A loop-invariant residual is computed once instead, and becomes a constant.
        """
        split, unknown = self.loop_body.partial_eval(tuple(map(trace.owns, args)))
        known_args, unknown_args = partition(unknown, args)
        constant_count, carry_count, _ = (
            flags.count(False) for flags in self.loop_body.split_operands(unknown)
        )
        split = rematerialize_residuals(split, constant_count)
        known_body = LoopBody(split.known, constant_count, carry_count)
        residuals = known_body.graph.outputs[split.known_output_count :]
        invariants = _evaluate_invariants(known_body, residuals, known_args)
        carry, stacked = self._run_and_stack(
            known_body, split.known_output_count, invariants, known_args
        )
        known = [
            *carry,
            *[stacked[y] for y in known_body.graph.outputs[carry_count : split.known_output_count]],
        ]

        stacked_indices, invariant_indices = partition(
            [x in invariants for x in residuals], range(len(residuals))
        )
        values = [
            *[invariants[x] if x in invariants else stacked[x] for x in residuals],
            *unknown_args,
        ]
        order = [*invariant_indices, *range(len(residuals), len(values)), *stacked_indices]
        body = select_inputs_and_outputs(split.unknown, order, range(len(split.unknown.outputs)))
        unknown_body = LoopBody(
            body,
            len(invariant_indices) + self.constant_count - constant_count,
            self.carry_count - carry_count,
        )
        unknown_outs = trace.record(self.replace_body(unknown_body), [values[i] for i in order])
        return merge(split.out_unknown, known, unknown_outs)

    def _run_and_stack(
        self,
        loop_body: LoopBody,
        output_count: int,
        invariants: dict[Atom, Array],
        args: Sequence[Array],
    ) -> tuple[Sequence[Array], dict[Atom, Array]]:
        """Scan `loop_body`. Return the carry, and the stacked ys and residuals by atom.

        The outputs from `output_count` on are residuals. Duplicates, residuals in `invariants` and
        slices of xs are not stacked again.
        """
        graph, carry_count = loop_body.graph, loop_body.carry_count
        stacked: dict[Atom, Array] = dict(
            zip(loop_body.split_operands(graph.inputs)[2], loop_body.split_operands(args)[2])
        )
        required = [
            *graph.outputs[carry_count:output_count],
            *_list_unique_except(graph.outputs[output_count:], invariants),
        ]
        new_ys = _list_unique_except(required, stacked)
        outputs = [*graph.outputs[:carry_count], *new_ys]
        body = Graph(graph.inputs, find_live_nodes(graph.nodes, outputs)[0], outputs)
        outs = self.replace_body(replace(loop_body, graph=body)).bind_simplified(*args)
        return outs[:carry_count], stacked | dict(zip(new_ys, outs[carry_count:]))

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        linear = self.loop_body.partial_eval(get_linear_flags(args))[1]
        if not all(self.loop_body.split_operands(linear)[1]):
            return self._transpose_after_split(cts, args)
        loop_body, carry, has_cotangent = self.loop_body.transpose(linear, cts)
        constants, _, xs = map(filter_arrays, self.loop_body.split_operands(args))
        backward = replace(self.replace_body(loop_body), reverse=not self.reverse)
        outs = backward.bind(*constants, *carry, *xs, *filter_arrays(cts[self.carry_count :]))
        return round_cotangents(merge(has_cotangent, [None] * len(args), outs), args)

    def _transpose_after_split(
        self, cts: Sequence[Tangent], args: Sequence[Array | ArrayType]
    ) -> list[Tangent]:
        """Transpose a scan with a nonlinear carry, such as an index, which a forward scan must
        stack.
        """
        with PartialTrace("transposition") as trace:
            operands = [x if isinstance(x, Array) else trace.new_input(x) for x in args]
            graph, known = trace.finish(self.bind(*operands))
        cotangents = transpose(graph, [*known, *graph.in_types[len(known) :]], cts)
        return merge(get_linear_flags(args), [None] * len(args), cotangents[len(known) :])


def _evaluate_invariants(
    loop_body: LoopBody, atoms: Sequence[Atom], args: Sequence[Array]
) -> dict[Atom, Array]:
    """Evaluate those `atoms` of `loop_body` that are loop-invariant."""
    graph = loop_body.graph
    _, carry, xs = loop_body.split_operands(graph.inputs)
    varying: set[Atom] = {*partition(loop_body.find_invariant_carries(), carry)[0], *xs}
    nodes = []
    for node in graph.nodes:
        if node.primitive.effectful or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        else:
            nodes.append(node)
    invariant_atoms = _list_unique_except(atoms, varying)
    return dict(
        zip(
            invariant_atoms,
            Graph(graph.inputs, find_live_nodes(nodes, invariant_atoms)[0], invariant_atoms)(*args),
        )
    )


def _list_unique_except(atoms: Sequence[Atom], others: Container[Atom]) -> list[Atom]:
    """Return the distinct `atoms` that are not in `others`."""
    return [x for x in dict.fromkeys(atoms) if x not in others]
