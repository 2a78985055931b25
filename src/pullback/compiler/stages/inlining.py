"""Measures the uses of each value, and inlines those that the materialization policy allows.

The graph is visited in reverse. A kernel indexes its operands and receives placeholder loads. When
a node is visited, all uses of its result are known, and so is the cost of inlining it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pullback.compiler import tuning
from pullback.compiler.analysis.materialization import MaterializationPolicy, Uses
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.compiler.stages.ir import Buffer, Kernel, Store
from pullback.core import dtypes
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.source_info import Source
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, Indices, IterVar, Load, memoize_exprs
from pullback.primitives.indexing import Scatter
from pullback.primitives.linalg.scalarization import MapMatrices
from pullback.primitives.slices import Concatenate, Pad


@dataclass(eq=False)
class FusionGroup:
    """The nodes that are fused into one kernel."""

    node_count: int = 0
    sources: set[Source] = field(default_factory=set)
    nonaffine_concat_indices: set[AffineExpr] = field(default_factory=set)
    """The indices containing divisions at which the kernel reads concatenations."""


UseCounts = dict[FusionGroup, float]
"""How often each kernel evaluates an expression."""


class Operand:
    """The operand of a `lower` rule. Indexing it records a use and returns a placeholder load."""

    __slots__ = ("atom", "dtype", "inliner", "outer_indices", "shape", "use_counts")

    def __init__(
        self, inliner: "Inliner", atom: Atom, use_counts: UseCounts, outer_indices: Indices
    ) -> None:
        """`outer_indices` are the output indices being lowered. Any other iteration variable in a
        use is a reduction axis.
        """
        self.inliner, self.atom = inliner, atom
        self.use_counts, self.outer_indices = use_counts, outer_indices
        self.shape, self.dtype = atom.aval.shape, dtypes.get_storage_dtype(atom.aval.dtype)

    def __getitem__(self, indices: Indices) -> Expr:
        if isinstance(atom := self.atom, Literal):
            return _lower_literal(atom)
        reduction_size = _count_reduction_iterations(indices, self.outer_indices)
        load, loads = Load.make(atom, indices, self.dtype), self.inliner.uses.setdefault(atom, {})
        if reduction_size == 1 and load not in loads:
            loads[load] = self.use_counts.copy()
            return load
        counts = loads.setdefault(load, {})
        for group, count in self.use_counts.items():
            counts[group] = max(counts.get(group, 0), count * reduction_size)
        return load


@memoize_exprs
def _lower_literal(literal: Literal) -> Expr:
    return scalar_ops.constant(literal.array.values, literal.aval.dtype)


@memoize_exprs
def _count_reduction_iterations(indices: Indices, outer_indices: Indices) -> int:
    iter_vars = {c for i in indices for c in i.free_vars}
    return index_ops.count_iterations(iter_vars.difference(*[i.free_vars for i in outer_indices]))


class Inliner:
    """The uses, buffers and inlined definitions of the values of one graph."""

    def __init__(self, graph: Graph, inputs: Sequence[Buffer]) -> None:
        self.buffers = dict(zip(graph.inputs, inputs))
        self.uses: dict[Var, dict[Load, UseCounts]] = {}
        self.overwritten: set[Atom] = set()
        """The values that a later node can update in place if they are dead by then."""
        self._policy = MaterializationPolicy(graph)
        self._definitions: dict[Expr, Expr] = {}
        self._resolved: dict[Expr, Expr] = {}

    def materialize(self, var: Var) -> Buffer:
        """Return the buffer of `var`, and mark `var` as materialized."""
        if var not in self.buffers:
            self.buffers[var] = Buffer.from_aval(var.aval)
        return self.buffers[var]

    def is_needed(self, var: Var) -> bool:
        return var.aval.nbytes > 0 and (var in self.buffers or var in self.uses)

    def make_operands(self, node: Node, use_counts: UseCounts, indices: Indices) -> list[Operand]:
        """Add `node` to the fusion groups in `use_counts`, and return its operands."""
        is_view = isinstance(node.primitive, VIEW_PRIMITIVES)
        for group in use_counts:
            group.node_count += not is_view
            if node.source:
                group.sources.add(node.source)
        operands = [Operand(self, atom, use_counts, indices) for atom in node.inputs]
        if is_view or node.primitive.elementwise:
            return operands
        if isinstance(node.primitive, (Pad, Scatter)) or _can_partition_concat(
            node.primitive, use_counts, indices
        ):
            for x in operands:  # Each operand is evaluated only in its own region of the output.
                fraction = min(1, x.atom.aval.size / node.outputs[0].aval.size)
                x.use_counts = {group: count * fraction for group, count in use_counts.items()}
        if isinstance(node.primitive, MapMatrices):  # A matrix is read once for all of its results.
            for x in operands:
                x.use_counts = dict.fromkeys(use_counts, x.shape[0])
        return operands

    def try_inline(self, node: Node, lower: Callable[..., Expr]) -> bool:
        """Define each use of the result of `node` by `lower` if profitable. Return whether it
        was.
        """
        (var,) = node.outputs
        if var in self.buffers or not self._policy.should_inline(node, self._measure_uses(node)):
            return False
        for load, use_counts in self.uses.get(var, {}).items():
            self._definitions[load] = lower(
                load.indices, *self.make_operands(node, use_counts, load.indices)
            )
        return True

    def _measure_uses(self, node: Node) -> Uses:
        (var,) = node.outputs
        loads = self.uses.get(var, {})
        evaluation_count, use_count, max_kernel_nodes = 0.0, 0, 0
        for use_counts in loads.values():
            use_count += len(use_counts)
            for group, count in use_counts.items():
                evaluation_count += count
                if group.node_count > max_kernel_nodes:
                    max_kernel_nodes = group.node_count
        return Uses(
            evaluation_count / max(var.aval.size, 1),
            use_count,
            [load.indices for load in loads],
            max_kernel_nodes,
            bool(self.overwritten) and not self.overwritten.isdisjoint(node.inputs[:1]),
        )

    def resolve_kernel(self, kernel: Kernel, group: FusionGroup) -> Kernel:
        """Return `kernel` with each placeholder replaced by its definition, or by a buffer load."""
        kernel = kernel.map_exprs(lambda roots: list(map(self._resolve_expr, roots)))
        stores = tuple([part for store in kernel.stores for part in _split_complex_store(store)])
        return replace(kernel, stores=stores, sources=frozenset(group.sources))

    def _resolve_expr(self, root: Expr) -> Expr:
        resolved, definitions, pending = self._resolved, self._definitions, [root]
        while pending:
            if (expr := pending[-1]) in resolved:
                pending.pop()
            elif (definition := definitions.get(expr)) is not None:
                if definition in resolved:
                    resolved[expr] = resolved[definition]
                else:
                    pending.append(definition)
            elif None in (operands := tuple(map(resolved.get, expr.operands))):
                pending += expr.operands
            else:
                resolved[expr] = self._rebuild_expr(expr, operands)
        return resolved[root]

    def _rebuild_expr(self, expr: Expr, operands: tuple[Any, ...]) -> Expr:
        if not isinstance(expr, Load):
            return (
                expr if operands == expr.operands else scalar_ops.replace_operands(expr, operands)
            )
        buffer = self.materialize(expr.array)
        if not dtypes.is_pair(expr.dtype):
            return buffer[operands]
        real, imag = (buffer[(*operands, index_ops.make_constant_index(i))] for i in (0, 1))
        return scalar_ops.apply("complex", real, imag, dtype=expr.dtype)


def _can_partition_concat(op: Primitive, use_counts: UseCounts, indices: Indices) -> bool:
    """Whether `op` is a concatenation whose consumers can be partitioned, one loop per operand."""
    if not isinstance(op, Concatenate):
        return False
    if all(isinstance(atom, IterVar) for atom, _ in indices[op.axis].terms):
        return True
    for group in use_counts:
        group.nonaffine_concat_indices.add(indices[op.axis])
    return all(
        len(group.nonaffine_concat_indices) <= tuning.MAX_NONAFFINE_CONCAT_INDICES
        for group in use_counts
    )


def _split_complex_store(store: Store) -> list[Store]:
    """Split a complex `store` into stores of its real and imaginary parts."""
    if not dtypes.is_pair(store.value.dtype):
        return [store]
    return [
        replace(
            store,
            indices=(*store.indices, index_ops.make_constant_index(i)),
            value=scalar_ops.get_complex_part(part_name, store.value),
        )
        for i, part_name in enumerate(["real", "imag"])
    ]
