"""Rewrites of scans: unrolling short ones, and sinking accumulations out of long ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pullback.compiler import tuning
from pullback.compiler.rewrites.driver import Rules
from pullback.control.graph_utils import inline_calls
from pullback.control.scan import Scan
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, find_live_nodes
from pullback.core.primitive import Primitive
from pullback.core.tuples import insert_item, remove_items
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import accumulate
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import shift_axes

rules = Rules()


@rules.register(Scan)
def unroll_short_scan(op: Scan, *args: Array) -> Sequence[Array] | None:
    """Unroll a short elementwise scan into one kernel, which keeps the carry in registers."""
    constants, carry, xs = op.loop_body.split_operands(args)
    if (
        xs
        or len(op.body.outputs) > len(carry)
        or not any(x.size >= tuning.MIN_SCAN_CARRY_ELEMENTS for x in carry)
    ):
        return None
    nodes = inline_calls(op.body).nodes if op.length <= tuning.MAX_UNROLLED_SCAN_NODES else ()
    is_short = 0 < op.length * len(nodes) <= tuning.MAX_UNROLLED_SCAN_NODES
    if not is_short or not all(node.primitive.elementwise for node in nodes):
        return None
    for _ in range(op.length):
        carry = op.body(*constants, *carry)
    return carry


@rules.register(Scan)
def sink_accumulation(op: Scan, *args: Array) -> Sequence[Array] | None:
    """Replace a sum over iterations, such as a weight's gradient, by one contraction after the
    loop.

    This changes the order of summation.
    """
    if not any(
        x.size >= tuning.MIN_SCAN_CARRY_ELEMENTS for x in op.loop_body.split_operands(args)[1]
    ):
        return None
    body = inline_calls(op.body)
    _, carry, xs = op.loop_body.split_operands(body.inputs)
    producers: dict[Atom, Node] = {y: node for node in body.nodes for y in node.outputs}
    uses = Counter([*body.outputs, *(x for node in body.nodes for x in node.inputs)])
    for carry_index, (old, new) in enumerate(zip(carry, body.outputs)):
        match producers.get(new):
            case Node(combiner, [a, b]) if combiner is accumulate and uses[old] == uses[new] == 1:
                term = producers.get(a if b is old else b) if old in (a, b) else None
            case _:
                term = None
        if term is None or not isinstance(term.primitive, (Contract, Reduce)):
            continue
        stacked_sum = _add_iteration_axis(term.primitive, op.length)
        # The stacked outputs may at most double the memory of the scan's `xs`.
        stacked_atoms = {*term.inputs, *body.outputs[op.carry_count :]}.difference(xs)
        is_cheap = sum(x.aval.nbytes for x in stacked_atoms) <= sum(x.aval.nbytes for x in xs)
        if (
            stacked_sum
            and is_cheap
            and uses[term.outputs[0]] == 1
            and term.outputs[0].aval.shape == old.aval.shape
        ):
            return _replace_accumulator(
                replace(op, body=body), args, carry_index, stacked_sum, term.inputs
            )
    return None


def _add_iteration_axis(op: Contract | Reduce, length: int) -> Primitive | None:
    """Return `op` extended to sum over a leading axis of `length`, or None if it is not a sum."""
    if isinstance(op, Reduce):
        return Reduce("add", (0, *shift_axes(op.axes, 0))) if op.op == "add" else None
    label, extents = len(op.extents), (*op.extents, length)
    return replace(op, extents=extents, lhs=(label, *op.lhs), rhs=(label, *op.rhs))


def _replace_accumulator(
    op: Scan,
    args: Sequence[Array],
    carry_index: int,
    stacked_sum: Primitive,
    operands: Sequence[Atom],
) -> Sequence[Array]:
    """Remove carry `carry_index`, stack `operands` instead, and apply `stacked_sum` to them."""
    body, operand_index = op.body, op.constant_count + carry_index
    stacked: dict[Atom, Array] = dict(
        zip(op.loop_body.split_operands(body.inputs)[2], op.loop_body.split_operands(args)[2])
    )
    new_outputs = [
        x for x in dict.fromkeys(operands) if x not in (*stacked, *body.outputs[op.carry_count :])
    ]
    outputs = [*remove_items(body.outputs, [carry_index]), *new_outputs]
    new_body = Graph(
        remove_items(body.inputs, [operand_index]), find_live_nodes(body.nodes, outputs)[0], outputs
    )
    outs = replace(op, body=new_body, carry_count=op.carry_count - 1).bind(
        *remove_items(args, [operand_index])
    )
    stacked |= zip(outputs[op.carry_count - 1 :], outs[op.carry_count - 1 :])
    total = accumulate(args[operand_index], stacked_sum(*[stacked[x] for x in operands]))
    return insert_item(outs[: len(body.outputs) - 1], carry_index, total)
