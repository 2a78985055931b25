"""Sparsity detection: an abstract interpreter that finds what each output element may depend on.

It reads a JVP or VJP graph, so custom derivative rules and `stop_gradient` are already applied.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pullback.control.batch_masking import MaskTangents
from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.graph_utils import Flags, filter_by_flags, union_flags
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.graph import Atom, Graph, Literal, Node
from pullback.core.primitive import Axis
from pullback.core.source_info import inherited
from pullback.core.staging import trace_closed
from pullback.core.tracing import source_info_scope
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph
from pullback.primitives.contraction import Contract
from pullback.primitives.indexing import Gather
from pullback.primitives.shapes import Reshape
from pullback.primitives.slices import Slice
from pullback.primitives.sparse import SparseMatvec
from pullback.sparsity import tuning
from pullback.sparsity.dependencies import (
    AnalysisLimitError,
    Columns,
    Dependencies,
    Matrix,
    SetTable,
    are_equal,
    concatenate_flat,
    make_seeds,
    scatter_union,
    share_table,
    to_matrix,
    unite_dependencies,
)
from pullback.sparsity.primals import (
    BindingTime,
    Primal,
    UnrollingRequiredError,
    apply_to_primals,
    infer_primal_result,
    make_constant,
    read_constant,
)
from pullback.sparsity.rules import (
    AbstractValue,
    Application,
    may_clamp_start,
    propagate_densely,
    propagate_dependencies,
)

type Step = Callable[[Sequence[AbstractValue]], Sequence[AbstractValue]]
"""One iteration of a loop body."""
_EMPTY = ArrayType((0,), dtypes.float32)


@dataclass
class Analysis:
    """One run of the abstract interpreter."""

    columns: Columns
    uses_zero_factors: bool = True
    """Whether a product with a factor that is zero by structure has no dependencies."""
    remaining_steps: float = math.inf
    """The number of loop-body nodes that it may still interpret."""
    clamping_gathers: set[Node] = field(default_factory=set)
    """The gathers of tangents that may be out of bounds. Their VJPs are not their transposes."""

    def detect_pattern(self, graph: Graph, primals: Sequence[Primal]) -> Matrix:
        """Return the pattern of the Jacobian of `graph` in the inputs that follow `primals`."""
        seeds = make_seeds([x.shape for x in graph.in_types[len(primals) :]], self.columns)
        return to_matrix(
            self._flatten_values(self.interpret(graph, [*primals, *seeds]), graph.out_types)
        )

    def interpret(self, graph: Graph, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        """Return the abstract value of each output of `graph`."""
        env: dict[Atom, AbstractValue] = dict(zip(graph.inputs, args, strict=True))

        def read(atom: Atom) -> AbstractValue:
            return make_constant(atom.array) if type(atom) is Literal else env[atom]

        with source_info_scope():
            for node, dead in zip(graph.nodes, graph.last_uses):
                inherited.source = node.source or inherited.source
                env.update(zip(node.outputs, self._apply_node(node, list(map(read, node.inputs)))))
                for var in dead:
                    del env[var]
        return list(map(read, graph.outputs))

    def _apply_node(self, node: Node, args: Sequence[AbstractValue]) -> Sequence[AbstractValue]:
        op, types = node.primitive, [y.aval for y in node.outputs]
        primals = [x for x in args if isinstance(x, Primal)]
        if isinstance(op, Call):
            return self.interpret(op.graph, args)
        if isinstance(op, MaskTangents):
            return args[1:]
        if len(primals) == len(args) and not op.subgraph_fields:
            return apply_to_primals(op, primals, types)
        if len(primals) == len(args):
            return [infer_primal_result(node, args, i) for i in range(len(types))]
        results: Sequence[AbstractValue] | None = None
        match op:
            case Switch():
                results = self._apply_switch(op, args)
            case Scan():
                results = self._apply_scan(op, node, args)
            case While():
                results = self._apply_while(op, args)
            case SparseMatvec():
                expansion = trace_closed(lambda *xs: [op.multiply_by_scatter(*xs)], node.in_types)
                return self.interpret(expansion, args)
        if results is None:
            return [self._apply_rule(node, args, aval) for aval in types]
        return [
            infer_primal_result(node, args, i) if isinstance(y, Primal) else y
            for i, y in enumerate(results)
        ]

    def _apply_rule(
        self, node: Node, args: Sequence[AbstractValue], result: ArrayType
    ) -> AbstractValue:
        types = node.in_types
        args = [x if aval.size else Primal(aval) for x, aval in zip(args, types)]
        call = Application(node.primitive, args, types, result, self.uses_zero_factors)
        if not result.size or not call.dependent_operands:
            return Primal(result)
        if isinstance(node.primitive, Contract) and 0 in node.primitive.extents:
            return Primal(result)
        if isinstance(node.primitive, Gather) and may_clamp_start(node.primitive, call):
            self.clamping_gathers.add(node)
        return propagate_dependencies(call) or propagate_densely(call)

    def _as_dependencies(self, x: AbstractValue) -> Dependencies:
        if isinstance(x, Dependencies):
            return x
        return Dependencies(np.zeros((1,) * x.aval.ndim, np.int32), SetTable(self.columns))

    def _flatten_values(
        self, values: Sequence[AbstractValue], types: Sequence[ArrayType]
    ) -> Dependencies:
        parts = [self._as_dependencies(x) for x in [Primal(_EMPTY), *values]]
        return concatenate_flat(parts, [aval.shape for aval in [_EMPTY, *types]])

    def _apply_switch(
        self, op: Switch, args: Sequence[AbstractValue]
    ) -> Sequence[AbstractValue] | None:
        if isinstance(args[0], Dependencies):
            return None
        branches = op.branches
        if (index := read_constant(args[0])) is not None:
            branches = (branches[int(np.clip(index, 0, len(branches) - 1))],)
        return list(map(_join_values, *[self.interpret(branch, args[1:]) for branch in branches]))

    def _interpret_body(self, body: Graph, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        self._count_steps(len(body.nodes))
        return self.interpret(body, args)

    def _count_steps(self, count: int) -> None:
        self.remaining_steps -= count
        if self.remaining_steps < 0:
            raise AnalysisLimitError

    def _apply_while(
        self, op: While, args: Sequence[AbstractValue]
    ) -> Sequence[AbstractValue] | None:
        """Unroll while the condition is constant. Then iterate to a fixed point."""
        constants, carry, _ = op.loop_body.split_operands(args)
        for _ in range(tuning.MAX_UNROLLED_ITERATIONS):
            (condition,) = self.interpret(op.condition, [*constants, *carry])
            if not isinstance(condition, Primal) or not condition.is_constant:
                break
            if not condition.evaluate():
                return carry
            carry = self._interpret_body(op.body, [*constants, *carry])
        carry = list(map(_join_values, carry))
        while True:
            joined = list(
                map(_join_values, carry, self._interpret_body(op.body, [*constants, *carry]))
            )
            if all(map(_is_unchanged, carry, joined)):
                break
            carry = joined
        (condition,) = self.interpret(op.condition, [*constants, *carry])
        return None if isinstance(condition, Dependencies) else carry

    def _apply_scan(
        self, op: Scan, node: Node, args: Sequence[AbstractValue]
    ) -> Sequence[AbstractValue]:
        constants, carry, xs = op.loop_body.split_operands(args)
        if not carry:  # The iterations are independent, as in `lax.map`.
            mapped = (False,) * len(constants) + (True,) * len(xs)
            required = (True,) * len(node.outputs)
            return self.interpret(batch_graph(op.body, Axis(op.length), mapped, required)[0], args)
        summary = self._summarize_body(op, node, args)
        if not summary and op.length * len(op.body.nodes) > self.remaining_steps:
            raise AnalysisLimitError
        xs = _share_tables(xs)
        is_autonomous = summary and all(isinstance(x, Primal) for x in xs)
        rows: list[Sequence[AbstractValue]] = []
        for i in range(op.length)[:: -1 if op.reverse else 1]:
            operands = [*constants, *carry, *[_take_row(x, i) for x in xs]]
            outs = summary(operands) if summary else self._interpret_body(op.body, operands)
            previous, carry = carry, outs[: op.carry_count]
            rows.append(outs[op.carry_count :])
            if is_autonomous and all(map(_is_unchanged, previous, carry)):
                break
        # After a fixed point, each iteration repeats the last row.
        order = np.minimum(np.arange(op.length), len(rows) - 1)[:: -1 if op.reverse else 1]
        ys = _share_tables([y for column in zip(*rows) for y in column])
        return [
            *carry,
            *[_stack_rows(column, order) for column in itertools.batched(ys, len(rows))],
        ]

    def _summarize_body(self, op: Scan, node: Node, args: Sequence[AbstractValue]) -> Step | None:
        """Return a step that applies the pattern of the body's own Jacobian, in one union.

        Return None if the loop is short, or the pattern is too dense or varies between iterations.
        """
        if op.length <= tuning.MAX_UNROLLED_ITERATIONS:
            return None
        try:
            (pattern, results), is_dependent, _ = op.loop_body.propagate_forward(
                functools.partial(self._detect_body_pattern, op, node, args),
                tuple(isinstance(x, Dependencies) for x in args),
            )
        except (UnrollingRequiredError, AnalysisLimitError):
            return None
        in_types, out_types = filter_by_flags(is_dependent, op.body.in_types), op.body.out_types
        ends = np.cumsum([aval.size for aval in out_types])

        def apply_pattern(operands: Sequence[AbstractValue]) -> list[AbstractValue]:
            self._count_steps(4)
            x = self._flatten_values(filter_by_flags(is_dependent, operands), in_types)
            y = scatter_union(pattern.shape[:1], pattern.row, x.replace_ids(x.ids[pattern.col]))
            return [
                y.replace_ids(ids.reshape(aval.shape))
                if isinstance(result, Dependencies)
                else Primal(aval)
                for ids, aval, result in zip(np.split(y.ids, ends[:-1]), out_types, results)
            ]

        return apply_pattern

    def _detect_body_pattern(
        self, op: Scan, node: Node, args: Sequence[AbstractValue], is_dependent: Flags,
        required: Flags,
    ) -> tuple[tuple[Matrix, list[AbstractValue]], Flags]:  # fmt: skip
        """Return the body's pattern in the `is_dependent` operands and its results, with flags for
        the results that are dependent or `required`.
        """
        types = filter_by_flags(is_dependent, op.body.in_types)
        local = replace(self, columns=replace(self.columns, count=sum(x.size for x in types)))
        seeds = iter(make_seeds([x.shape for x in types], local.columns))
        operands: list[AbstractValue] = []
        for i, (x, aval) in enumerate(zip(args, op.body.in_types)):
            if is_dependent[i]:
                x = next(seeds)
            elif i >= op.constant_count:
                if (carry_index := i - op.constant_count) < op.carry_count:
                    x = infer_primal_result(node, args, carry_index)
                assert isinstance(x, Primal)
                x = Primal(aval, max(x.binding_time, BindingTime.PER_ITERATION))
            operands.append(x)
        results = local.interpret(op.body, operands)
        pattern = to_matrix(local._flatten_values(results, op.body.out_types)).tocoo()
        flags = union_flags([isinstance(y, Dependencies) for y in results], required)
        return (pattern, results), flags


def _share_tables(values: Sequence[AbstractValue]) -> Sequence[AbstractValue]:
    """Return `values` with one table, so that later unions of their parts copy it only once."""
    if not (parts := [x for x in values if isinstance(x, Dependencies)]):
        return values
    ids, table = share_table(parts)
    shared = (Dependencies(x, table) for x in ids)
    return [next(shared) if isinstance(x, Dependencies) else x for x in values]


def _stack_rows(rows: Sequence[AbstractValue], order: Values) -> AbstractValue:
    """Stack `rows`, which share a table, in `order`."""
    first = next((x for x in rows if isinstance(x, Dependencies)), None)
    if first is None:
        return rows[0]  # `_apply_node` infers a primal result from the whole loop.
    ids = [x.ids if isinstance(x, Dependencies) else np.int32(0) for x in rows]
    return first.replace_ids(np.stack(np.broadcast_arrays(*ids))[order])


def _join_values(*values: AbstractValue) -> AbstractValue:
    """Return an abstract value that holds for each of `values`."""
    if parts := [x for x in values if isinstance(x, Dependencies)]:
        return unite_dependencies(parts)
    assert isinstance(values[0], Primal)
    return Primal(values[0].aval)


def _is_unchanged(old: AbstractValue, new: AbstractValue) -> bool:
    if isinstance(old, Dependencies) and isinstance(new, Dependencies):
        return are_equal(old, new)
    return type(old) is type(new)


def _take_row(x: AbstractValue, index: int) -> AbstractValue:
    if isinstance(x, Dependencies):
        return x.replace_ids(x.ids[min(index, len(x.ids) - 1)])
    shape = x.aval.shape[1:]
    take = Slice((range(index, index + 1), *map(range, shape)))
    rows = apply_to_primals(take, [x], [x.aval.with_shape((1, *shape))])
    return apply_to_primals(Reshape(shape), rows, [x.aval.with_shape(shape)])[0]
