"""Loop distribution of scans: a product outside the recurrence runs once for all iterations.

A product of a few rows with a large weight is bound by reading that weight. If the rows do not
depend on the carry, as in a recurrent network's input projection, or the carry does not depend on
the result, as in its output projection, then all iterations can share one matrix product.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import is_native
from pullback.compiler.rewrites.driver import Rules
from pullback.control.graph_utils import inline_calls
from pullback.control.scan import Scan
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, Var, find_live_nodes
from pullback.core.primitive import Axis
from pullback.interpreters.batching import batch
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.shapes import move_batch_to_front

rules = Rules()


@rules.register(Scan)
def distribute_products(op: Scan, *args: Array) -> Sequence[Array] | None:
    """Move products before or after the loop. It terminates because each removes some from it."""
    constants, _, _ = op.loop_body.split_operands(args)
    has_weight = any(x.aval.nbytes >= tuning.MIN_DISTRIBUTED_BYTES_PER_ROW for x in constants)
    if not has_weight or op.length == 1 or op.body.effectful:
        return None
    distribution = _ScanDistribution(replace(op, body=inline_calls(op.body)), args)
    return distribution.hoist_products() or distribution.sink_products()


def _is_movable(node: Node) -> bool:
    """A bounds check stays in the loop, so that the first iteration to fail is reported."""
    return is_native(node.primitive) and not isinstance(node.primitive, Check)


class _ScanDistribution:
    def __init__(self, op: Scan, args: Sequence[Array]) -> None:
        self.op, self.body, self.args = op, op.body, args
        constant_vars, _, xs_vars = op.loop_body.split_operands(op.body.inputs)
        constants, _, xs = op.loop_body.split_operands(args)
        self.constants, self.xs = dict(zip(constant_vars, constants)), dict(zip(xs_vars, xs))
        self.invariants = self.find_computable_values(self.constants)
        self.products = list(filter(self.is_memory_bound_product, op.body.nodes))

    def find_computable_values(self, inputs: Iterable[Var]) -> set[Atom]:
        """Return `inputs`, and the values that movable nodes compute from them alone."""
        values = set[Atom](inputs)
        for node in filter(_is_movable, self.body.nodes):
            if all(x in values for x in node.inputs if isinstance(x, Var)):
                values.update(node.outputs)
        return values

    def is_memory_bound_product(self, node: Node) -> bool:
        match node.primitive, [x.aval for x in node.inputs if x in self.invariants]:
            case Contract(mac_count=mac_count), [weight] if weight.size:
                row_count = mac_count / weight.size
                return (
                    row_count <= tuning.MAX_DISTRIBUTED_ROWS
                    and weight.nbytes >= tuning.MIN_DISTRIBUTED_BYTES_PER_ROW * row_count
                )
        return False

    def hoist_products(self) -> Sequence[Array] | None:
        """Compute the products that do not depend on the carry first, and pass them as xs."""
        computable = self.find_computable_values([*self.constants, *self.xs])
        hoisted = [node for node in self.products if node.outputs[0] in computable]
        remaining = [node for node in self.body.nodes if node not in hoisted]
        nodes, live = find_live_nodes(remaining, self.body.outputs)
        results = [node.outputs[0] for node in hoisted if node.outputs[0] in live]
        prologue, _ = find_live_nodes(self.body.nodes, results)
        if not results or not self.fits_memory_budget(prologue):
            return None
        body = Graph([*self.body.inputs, *results], nodes, self.body.outputs)
        new_xs = self.apply_to_all_iterations(prologue, self.xs, results)
        return replace(self.op, body=body).bind(*self.args, *new_xs)

    def sink_products(self) -> Sequence[Array] | None:
        """Stack the operands of the products that only ys depend on, and compute those last."""
        carry_count, outputs = self.op.carry_count, self.body.outputs
        _, recurrence = find_live_nodes(self.body.nodes, outputs[:carry_count])
        delayed = {node.outputs[0] for node in self.products}.difference(recurrence)
        sunk = []
        for node in self.body.nodes:
            if not delayed.isdisjoint([*node.inputs, *node.outputs]):
                sunk.append(node)
                delayed.update(node.outputs)
        results = [y for y in outputs if y in delayed]
        invariant_nodes = [x for x in self.body.nodes if self.invariants.issuperset(x.outputs)]
        epilogue, _ = find_live_nodes([*invariant_nodes, *sunk], results)
        if not results or not all(map(_is_movable, sunk)) or not self.fits_memory_budget(epilogue):
            return None
        operands = [
            x
            for x in dict.fromkeys(x for node in epilogue for x in node.inputs)
            if isinstance(x, Var) and not (x in delayed or x in self.invariants or x in self.xs)
        ]
        ys = list(
            dict.fromkeys([*(y for y in outputs[carry_count:] if y not in delayed), *operands])
        )
        new_outputs = [*outputs[:carry_count], *ys]
        body = Graph(
            self.body.inputs, find_live_nodes(self.body.nodes, new_outputs)[0], new_outputs
        )
        outs = replace(self.op, body=body).bind(*self.args)
        stacked = dict(zip(ys, outs[carry_count:]))
        inputs = self.xs | {x: stacked[x] for x in operands}
        stacked |= zip(results, self.apply_to_all_iterations(epilogue, inputs, results))
        return [*outs[:carry_count], *(stacked[y] for y in outputs[carry_count:])]

    def fits_memory_budget(self, nodes: Sequence[Node]) -> bool:
        """Whether the values of `nodes` take little memory when all iterations have their own."""
        values = {x for node in nodes for x in (*node.inputs, *node.outputs) if isinstance(x, Var)}
        stacked_atoms = {*self.xs, *self.body.outputs[self.op.carry_count :]}
        new_bytes, stacked_bytes = (
            self.op.length * sum(x.aval.nbytes for x in atoms)
            for atoms in (values - self.invariants - stacked_atoms, stacked_atoms)
        )
        return new_bytes <= max(
            tuning.MAX_DISTRIBUTED_BYTES, tuning.MAX_DISTRIBUTED_GROWTH_RATIO * stacked_bytes
        )

    def apply_to_all_iterations(
        self, nodes: Sequence[Node], stacked: Mapping[Var, Array], outputs: Sequence[Atom]
    ) -> list[Array]:
        """Return `outputs` stacked, given the `stacked` inputs of `nodes`."""
        graph, axis = Graph([*self.constants, *stacked], nodes, outputs), Axis(self.op.length)
        dims = [None] * len(self.constants) + [0] * len(stacked)
        outs, out_dims = batch(graph, axis, [*self.constants.values(), *stacked.values()], dims)
        return [move_batch_to_front(axis, y, dim) for y, dim in zip(outs, out_dims)]
