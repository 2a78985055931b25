"""The conditional primitive, which executes only the selected branch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from pullback.control import uniformity
from pullback.control.batch_masking import batch_with_mask, select_active
from pullback.control.graph_utils import (
    Flags,
    filter_arrays,
    filter_by_flags,
    get_linear_flags,
    inline_calls,
    unify_constants,
    union_flags,
)
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node, filter_inputs, prune_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.staging import FlatFunction, trace_graph
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph, move_batch_axes_to_front
from pullback.interpreters.jvp import jvp_graph
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import GraphSplit, PartialTrace, split_graph
from pullback.interpreters.transposition import transpose_graph
from pullback.primitives.arithmetic import maximum, minimum
from pullback.primitives.elementwise import convert, scalar_like
from pullback.primitives.shapes import zeros


@frozen
class Switch(Primitive):
    """Operands (index, *operands). The int32 `index` is clamped to the range of `branches`."""

    branches: tuple[Graph, ...]
    multiple_results = True
    subgraph_fields = ("branches",)

    def abstract_eval(self, index: ArrayType, *operands: ArrayType) -> list[ArrayType]:
        results = zip(*[branch.out_types for branch in self.branches])
        return [ys[0].with_dtype(ys[0].dtype, all(y.weak_type for y in ys)) for ys in results]

    def _transform_branches(
        self, transform: Callable[[Graph, Flags | None], tuple[Graph, Flags]]
    ) -> tuple["Switch", Flags]:
        """Transform every branch. A result is flagged in all of them if it is in any."""
        transformed = [transform(branch, None) for branch in self.branches]
        flags = union_flags(*[branch_flags for _, branch_flags in transformed])
        graphs = [
            graph if branch_flags == flags else transform(branch, flags)[0]
            for branch, (graph, branch_flags) in zip(self.branches, transformed)
        ]
        return type(self)(tuple(graphs)), flags

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        has_tangent = tuple(dx is not None for dx in tangents[1:])
        switch, nonzero = self._transform_branches(
            lambda branch, required: jvp_graph(branch, has_tangent, required)
        )
        outs, count = switch.bind(*primals, *filter_arrays(tangents)), len(nonzero)
        return outs[:count], merge(nonzero, [None] * count, outs[count:])

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array] | None:
        index, *operands = args
        if trace.owns(index):
            return None
        unknown = tuple(map(trace.owns, operands))
        known_args, unknown_args = partition(unknown, operands)
        splits = [split_graph(branch, unknown) for branch in self.branches]
        flags = union_flags(*[split.out_unknown for split in splits])
        split_branches = [
            _SplitBranch(
                split if split.out_unknown == flags else split_graph(branch, unknown, flags)
            )
            for branch, split in zip(self.branches, splits)
        ]
        slots = list(
            dict.fromkeys(
                slot for split_branch in split_branches for slot in split_branch.slots.values()
            )
        )
        switch, captured = trace_switch(
            [partial(h.run_known, slots, known_args) for h in split_branches]
        )
        known = switch.bind(index, *captured)
        saved = dict(zip(slots, known[flags.count(False) :]))
        unknown_branches = [
            partial(h.run_unknown, saved, known_args, unknown_args) for h in split_branches
        ]
        switch, captured = trace_switch(unknown_branches)
        return merge(flags, known, trace.record(switch, [index, *captured]))

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        linear, nonzero = get_linear_flags(args[1:]), tuple(ct is not None for ct in cts)
        if isinstance(args[0], ArrayType):
            raise self._make_missing_rule_error("be transposed: it is not linear in its index")
        switch, has_cotangent = self._transform_branches(
            lambda b, required: transpose_graph(b, linear, nonzero, required)
        )
        outs = switch.bind(*filter_arrays([*args, *cts]))
        return [None, *merge(has_cotangent, [None] * len(has_cotangent), outs)]

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        index, (operands, mapped) = args[0], move_batch_axes_to_front(axis, args[1:], dims[1:])
        if dims[0] is None:
            switch, flags = self._transform_branches(
                lambda b, required: batch_graph(b, axis, mapped, required)
            )
            return switch.bind(index, *operands), [0 if flag else None for flag in flags]
        axis, all_mapped = (
            uniformity.get_inner_axis(axis, self.branches),
            (True,) * len(self.abstract_eval(index.aval)),
        )
        if (
            local_index := uniformity.get_local_branch_index(axis, self.branches, index)
        ) is not None:
            switch = Switch(
                tuple(batch_graph(b, axis, mapped, all_mapped)[0] for b in self.branches)
            )
            return switch.bind(local_index, *operands), [0] * len(all_mapped)
        outs: list[Array] = []
        index = minimum(
            maximum(index, scalar_like(index, 0)), scalar_like(index, len(self.branches) - 1)
        )
        for i, branch in enumerate(self.branches):
            active_mask = index == i
            results = batch_with_mask(branch, axis, active_mask, operands, mapped)
            outs = select_active(active_mask, results, outs) if i else results
        out_dims: list[Dim] = [0] * len(outs)
        for i, source in enumerate(self._find_forwarded_operands()):
            if source is not None and not mapped[source]:
                outs[i], out_dims[i] = operands[source], None
        return outs, out_dims

    def _find_forwarded_operands(self) -> list[int | None]:
        """For each result, return the index of the operand that every branch returns, or None."""
        sources = []
        for branch in self.branches:
            input_indices: dict[Hashable, int] = {x: i for i, x in enumerate(branch.inputs)}
            sources.append([input_indices.get(y) for y in branch.outputs])
        return [indices[0] if len(set(indices)) == 1 else None for indices in zip(*sources)]

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return Switch(tuple(map(mask_graph, self.branches))).bind(args[0], active_mask, *args[1:])

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        graphs, used_by_branch = zip(
            *[prune_graph(branch, tuple(used)) for branch in self.branches]
        )
        used_inputs = union_flags(*used_by_branch)
        if all(used) and all(used_inputs):
            return node
        switch = type(self)(tuple(filter_inputs(graph, used_inputs) for graph in graphs))
        inputs = filter_by_flags([True, *used_inputs], node.inputs)
        return Node(switch, inputs, filter_by_flags(used, node.outputs), node.source)


def trace_switch(functions: Sequence[FlatFunction]) -> tuple[Switch, list[Array]]:
    """Trace the nullary `functions` into a `Switch`. Return it and its operands after the index."""
    graphs, captured = unify_constants([trace_graph(f, []) for f in functions])
    return Switch(tuple(graphs)), captured


def update_if(condition: Array, update: FlatFunction, values: Sequence[Array]) -> Sequence[Array]:
    """Return `update(*values) if condition else values`, for a traced `condition`."""
    switch, captured = trace_switch([lambda: values, lambda: update(*values)])
    return switch.bind(convert(condition, dtypes.int32), *captured)


_Slot = tuple[ArrayType, int]
"""A residual's type and its ordinal within that type. Branches share slots, as only one runs."""


class _SplitBranch:
    """A branch's known and unknown graphs, and the slots that pass residuals between them.

    A residual that is an operand gets no slot. Inside a `Scan`, it would be stored on every
    iteration.
    """

    def __init__(self, split: GraphSplit) -> None:
        self.known, self.unknown = inline_calls(split.known), split.unknown
        self.known_output_count, counts = split.known_output_count, Counter[ArrayType]()
        self.residuals = self.known.outputs[self.known_output_count :]
        self.slots: dict[Hashable, _Slot] = {}
        for atom in self.residuals:
            if atom not in self.known.inputs and atom not in self.slots:
                counts[atom.aval] += 1
                self.slots[atom] = atom.aval, counts[atom.aval]

    def run_known(self, slots: Sequence[_Slot], known: Sequence[Array]) -> list[Array]:
        outs = self.known(*known)
        slot_values = {
            self.slots.get(atom): y
            for atom, y in zip(self.residuals, outs[self.known_output_count :])
        }
        return outs[: self.known_output_count] + [
            slot_values[slot] if slot in slot_values else zeros(slot[0]) for slot in slots
        ]

    def run_unknown(
        self, saved: dict[_Slot, Array], known: Sequence[Array], unknown: Sequence[Array]
    ) -> list[Array]:
        values = {atom: saved[slot] for atom, slot in self.slots.items()}
        values.update(zip(self.known.inputs, known))
        return self.unknown(*[values[atom] for atom in self.residuals], *unknown)
