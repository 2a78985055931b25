"""The policy for whether a value is materialized, or inlined and recomputed at each use.

A value is materialized if its uses would evaluate it more often than its cost justifies. Passes
only measure the uses, and ask this module for the decision:

- `stages.inlining` counts them exactly, from the indices at which kernels load the value.
- Tiling runs before there are kernels, so `MaterializationEstimate` counts them from shapes.
- A backend counts the further evaluations of a contraction's operand that its schedule causes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import KERNEL_PRIMITIVES, VIEW_PRIMITIVES
from pullback.compiler.analysis.use_def import GraphEdit, UseDefChains
from pullback.core import dtypes
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.tuples import take_items
from pullback.expr.nodes import Indices, list_subexprs
from pullback.loops.costs import get_op_cycles
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Pointwise
from pullback.primitives.indexing import Gather
from pullback.primitives.linalg.scalarization import MapMatrices
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice

_DEFAULT_RECOMPUTE_LIMIT = 1.01
"""An expensive value is evaluated once per element. The excess allows for rounding in counts."""
_UNKNOWN_KERNEL_READS = 2
"""The evaluations per operand element that the estimate assumes of `KERNEL_PRIMITIVES`."""


class Uses(NamedTuple):
    """How a value would be evaluated if it were inlined. An estimate gives only the first field."""

    evaluations_per_element: float
    use_count: int = 1
    """The copies of its code: one for each distinct load in each kernel."""
    indices: Sequence[Indices] = ()
    """The indices of each distinct load."""
    max_kernel_nodes: int = 0
    """The node count of the largest kernel that loads it."""
    is_source_overwritten: bool = False
    """Whether a later node can update its first operand in place."""


class MaterializationPolicy:
    """The decisions for the values of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = frozenset(graph.inputs)
        self._costs: dict[Atom, _RecomputeCost] = {}
        self._recompute_limits: dict[Atom, float] = {}
        """For each cheap value, the evaluations per element above which storing it is faster."""
        for node in graph.nodes:
            self._record_cost(node)

    def update_costs(self, use_def: UseDefChains, edit: GraphEdit) -> set[Node]:
        """Account for `edit`, and return the nodes whose costs it may have changed."""
        stale = set(edit.added)
        for node in filter(stale.__contains__, use_def.graph.nodes):
            old_costs = [self._costs.pop(y, None) for y in node.outputs]
            for y in node.outputs:
                self._recompute_limits.pop(y, None)
            self._record_cost(node)
            if old_costs != list(map(self._costs.get, node.outputs)):
                stale.update(use_def.list_users(node))
        return stale

    def _record_cost(self, node: Node) -> None:
        """Record the cost of recomputing the result of `node`, if it is cheap."""
        if (node_cycles := _estimate_node_cycles(node)) is None:
            return
        (var,), cycles, loaded_vars = node.outputs, node_cycles, _NO_VARS
        inputs = node.inputs[:1] if isinstance(node.primitive, Check) else node.inputs
        for x in {x: None for x in inputs if type(x) is Var}:
            operand_cycles, operand_vars = self._costs.get(x) or (0, frozenset([x]))
            # An operand that is much smaller than the result is stored or hoisted.
            if not operand_vars or tuning.MIN_BROADCAST_FACTOR * x.aval.size > var.aval.size:
                cycles += operand_cycles
            loaded_vars = loaded_vars | operand_vars if loaded_vars else operand_vars
        if limit := _compute_max_recomputations(var, cycles, loaded_vars):
            self._recompute_limits[var] = limit
        if limit or not node_cycles:
            self._costs[var] = cycles, loaded_vars

    def is_rematerializable(self, node: Node) -> bool:
        """Whether the result of `node` is cheap enough to evaluate more than once."""
        return (
            isinstance(node.primitive, VIEW_PRIMITIVES) or node.outputs[0] in self._recompute_limits
        )

    def should_inline(self, node: Node, uses: Uses) -> bool:
        """Whether to evaluate the result of `node` at each of `uses`, instead of storing it."""
        primitive, (var,) = node.primitive, node.outputs
        if not primitive.elementwise:
            if isinstance(primitive, Reshape):  # Each reshape in a chain can add index divisions.
                return all(len(list_subexprs(x)) <= tuning.MAX_KERNEL_NODES for x in uses.indices)
            if uses.is_source_overwritten and _should_read_before_update(node):
                return False
            if isinstance(primitive, VIEW_PRIMITIVES):
                return True
            if _is_sparse_read(node) and node.inputs[0] not in self._inputs:
                return False  # Inlining it would keep its source alive.
            if isinstance(primitive, MapMatrices) and any(
                index.free_vars for indices in uses.indices for index in indices[1:]
            ):
                return False  # Its elements share subexpressions only in one iteration.
        recompute_limit = self._recompute_limits.get(var, _DEFAULT_RECOMPUTE_LIMIT)
        if recompute_limit == math.inf and var.aval.dtype.kind == "i":
            return True  # It may be an index, whose range would be lost in memory.
        return (
            uses.use_count <= tuning.MAX_INLINED_USES
            and uses.max_kernel_nodes <= tuning.MAX_KERNEL_NODES
            and uses.evaluations_per_element <= recompute_limit
        )


class MaterializationEstimate:
    """Applies `should_inline` to uses that are estimated from shapes, without lowering."""

    def __init__(self, use_def: UseDefChains, policy: MaterializationPolicy) -> None:
        self._use_def, self._policy = use_def, policy
        self._outputs = frozenset(use_def.graph.outputs)
        self.materialized: set[Var] = set()
        self._repeat_counts: dict[Node, float] = {}
        """How often each node with one result is evaluated, per element of that result."""
        for node in reversed(use_def.graph.nodes):
            self._estimate_node(node)

    def update_nodes(self, removed: set[Node], changed: set[Node]) -> None:
        """Account for an edit that `removed` nodes, and `changed` the users or costs of others."""
        self.materialized.difference_update(y for node in removed for y in node.outputs)
        stale = set(changed)
        for node in filter(stale.__contains__, reversed(self._use_def.graph.nodes)):
            old_count = self._repeat_counts.get(node)
            self.materialized.difference_update(node.outputs)
            self._estimate_node(node)
            may_precede_epilogue = isinstance(node.primitive, (Reshape, Transpose))
            if may_precede_epilogue or self._repeat_counts.get(node) != old_count:
                stale.update(self._use_def.list_producers(node.inputs))

    def _estimate_node(self, node: Node) -> None:
        evaluations = 0.0
        for var in node.outputs:
            if var in self._outputs:
                self.materialized.add(var)
            for user in reversed(self._use_def.users.get(var, ())):
                if len(user.outputs) == 1:
                    evaluations += self._repeat_counts[user] * _estimate_reads_per_element(
                        user, var
                    )
                else:
                    self.materialized.add(var)
        if len(node.outputs) == 1:
            (var,), is_kernel = node.outputs, isinstance(node.primitive, KERNEL_PRIMITIVES)
            if (is_kernel and not self._has_epilogue(var)) or not self._policy.should_inline(
                node, Uses(evaluations)
            ):
                self.materialized.add(var)
            self._repeat_counts[node] = 1 if is_kernel or var in self.materialized else evaluations

    def _has_epilogue(self, var: Var) -> bool:
        """Whether the only reader of `var`, a kernel's result, is one elementwise operation."""
        while len(readers := self._use_def.users.get(var, [])) == 1 and var not in self._outputs:
            primitive, outputs = readers[0].primitive, readers[0].outputs
            if not isinstance(primitive, (Reshape, Transpose)):
                if not primitive.elementwise or outputs[0].aval.size != var.aval.size:
                    return False
                # An operation that is only reduced is inlined in the reduction instead.
                next_readers = self._use_def.users.get(outputs[0], [])
                return len(next_readers) != 1 or not isinstance(next_readers[0].primitive, Reduce)
            (var,) = outputs
        return False


def _estimate_reads_per_element(node: Node, operand: Atom) -> float:
    if isinstance(node.primitive, KERNEL_PRIMITIVES):
        return _UNKNOWN_KERNEL_READS
    if isinstance(node.primitive, Reduce):
        return 1
    return node.outputs[0].aval.size / max(operand.aval.size, 1)


def _is_sparse_read(node: Node) -> bool:
    """Whether `node` gathers a small part of a large array."""
    if not isinstance(node.primitive, Gather):
        return False
    min_bytes = tuning.MIN_SPARSITY_RATIO * node.outputs[0].aval.nbytes
    return node.inputs[0].aval.nbytes >= max(min_bytes, tuning.MIN_RELEASED_SOURCE_BYTES)


def _should_read_before_update(node: Node) -> bool:
    """Whether to store the subarray `node`, so that its source can then be updated in place."""
    if isinstance(node.primitive, Slice):
        return 4 * node.outputs[0].aval.size <= node.inputs[0].aval.size
    return isinstance(node.primitive, Gather)


def is_inlinable_concat(node: Node) -> bool:
    """Whether the concatenation `node` has few enough operands to select among them."""
    return len(node.inputs) <= tuning.MAX_INLINED_CONCAT_OPERANDS


def is_inlinable_scatter(node: Node) -> bool:
    """Whether the scatter `node` is faster as an elementwise select between old and new values."""
    old, windows, *starts = node.inputs
    has_static_starts = all(isinstance(start, Literal) for start in starts)
    return has_static_starts and (
        old.aval.size <= tuning.MAX_TINY_ELEMENTS or 2 * windows.aval.size >= old.aval.size
    )


# Operands of contractions


def estimate_pack_count(op: Contract, operand: Atom, other: Atom) -> int:
    """Return the evaluations per element of `operand`, which is repacked per block of `other`."""
    is_repacked = (
        other.aval.size > tuning.MAX_PACKED_BLOCK_ELEMENTS
        and op.mac_count > tuning.MIN_REPACKED_MACS_PER_ELEMENT * operand.aval.size
    )
    return 2 if is_repacked else 1


def find_streamed_values(nodes: Sequence[Node], users: Sequence[Node], min_bytes: int) -> set[Var]:
    """Return the results of `nodes` that a loop of `users` should compute from their sources.

    These exceed `min_bytes`. Each one is cheap and much larger than its sources, like a widened or
    dequantized weight, or else is a view that a contraction reads in place.
    """
    operands = {x for user in users if isinstance(user.primitive, Contract) for x in user.inputs}
    sources: dict[Atom, frozenset[Var]] = {}
    streamed = set[Var]()
    for node in nodes:
        if len(node.outputs) != 1 or (var := node.outputs[0]).aval.nbytes <= min_bytes:
            continue
        cycles, is_view = _estimate_node_cycles(node), isinstance(node.primitive, VIEW_PRIMITIVES)
        if cycles is None or cycles > tuning.MAX_RECOMPUTE_CYCLES:
            continue
        if not (is_view or node.primitive.elementwise):
            continue
        loaded = frozenset[Var]().union(
            *[sources.get(x, [x]) for x in node.inputs if isinstance(x, Var)]
        )
        loaded_bytes = sum(x.aval.nbytes for x in loaded)
        is_widened = any(x.aval.size >= var.aval.size for x in loaded) and (
            loaded_bytes <= tuning.MAX_STREAMED_SOURCE_RATIO * var.aval.nbytes
        )
        if is_widened or (is_view and var in operands):
            streamed.add(var)
            sources[var] = loaded
    return streamed


class OperandUses(NamedTuple):
    """How a backend's schedule would evaluate an inlined operand of a contraction."""

    cycles: float
    """The arithmetic of one evaluation."""
    recomputations: float
    """The evaluations per element that materializing it would save."""
    mac_count: int
    has_index_division: bool = False
    """Whether its loads divide indices, which a kernel of its own avoids by splitting loops."""
    can_be_epilogue: bool = False
    """Whether it could be stored by the contraction that it reads, without another kernel."""


class OperandThresholds(NamedTuple):
    """A backend's break-even points for materializing an operand."""

    store_reload_cycles: float
    min_extra_kernel_macs: float = math.inf
    min_epilogue_recomputations: float = math.inf


def should_materialize_operand(uses: OperandUses, thresholds: OperandThresholds) -> bool:
    saved_cycles = uses.cycles * uses.recomputations
    if uses.has_index_division and uses.mac_count > thresholds.min_extra_kernel_macs:
        return True
    if uses.can_be_epilogue and uses.recomputations > thresholds.min_epilogue_recomputations:
        return saved_cycles > 0
    return saved_cycles > thresholds.store_reload_cycles


# The cost of recomputing a value


_NO_VARS = frozenset[Var]()
type _RecomputeCost = tuple[float, frozenset[Var]]
"""The cycles for one vector of a value with its rematerializable operands, and what they load."""


def _compute_max_recomputations(var: Var, cycles: float, loaded_vars: frozenset[Var]) -> float:
    size, dtype = var.aval.size, var.aval.dtype
    if (
        not loaded_vars
        and cycles <= 2 * tuning.MAX_RECOMPUTE_CYCLES
        and not dtypes.is_inexact(dtype)
    ):
        return math.inf  # Arithmetic on iteration variables mostly folds into addresses.
    loaded_bytes = sum([min(x.aval.size, size) * x.aval.dtype.itemsize for x in loaded_vars])
    stored_bytes = size * max(dtype.itemsize, 4)
    if cycles > tuning.MAX_RECOMPUTE_CYCLES or loaded_bytes > 2.25 * stored_bytes:
        return 0
    # If it is stored, its short axes can be collapsed.
    if not loaded_vars and 1 < size <= tuning.MAX_TINY_ELEMENTS:
        return tuning.MAX_TINY_RECOMPUTATIONS
    if size == 1 or not loaded_vars:  # It is hoisted.
        return math.inf
    is_large_broadcast = stored_bytes >= max(tuning.MIN_UNCACHED_BYTES, 4 * loaded_bytes)
    if is_large_broadcast:
        return max(tuning.MAX_RECOMPUTATIONS, tuning.UNCACHED_STORE_CYCLES / max(cycles, 1))
    return tuning.MAX_RECOMPUTATIONS if loaded_bytes <= 1.25 * stored_bytes else 2.01


def _estimate_node_cycles(node: Node) -> float | None:
    """Return the cycles per vector of `node` alone, or None if it cannot be rematerialized."""
    primitive = node.primitive
    if isinstance(primitive, VIEW_PRIMITIVES):
        return 0
    if (
        isinstance(primitive, Pointwise)
        and primitive.has_lowering
        and not primitive.multiple_results
    ):
        return get_op_cycles(primitive.name)
    if (
        isinstance(primitive, Reduce)
        and math.prod(take_items(node.inputs[0].aval.shape, primitive.axes)) == 1
    ):
        return 0
    if isinstance(primitive, Gather):
        return 0.5 if primitive.window[-1:] != (1,) or node.outputs[0].aval.size == 1 else None
    if isinstance(primitive, Concatenate):
        return 1 if is_inlinable_concat(node) else None
    return 1 if isinstance(primitive, Pad) else None
