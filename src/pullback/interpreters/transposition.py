"""Running a linear graph backwards, from the cotangents of its outputs to those of its inputs."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.graph import Atom, Graph, Literal, Node, Var, memoize_on_graph
from pullback.core.primitive import Primitive, Tangent
from pullback.core.source_info import BackwardSource, inherited
from pullback.core.staging import trace_closed
from pullback.core.tracing import source_info_scope
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType, Shape
from pullback.interpreters.cotangents import (
    Condition,
    Cotangent,
    add_cotangents,
    merge_conditions,
    round_cotangent,
)
from pullback.interpreters.mask_rules import reduce_mask, transpose_mask, transpose_product
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Select
from pullback.primitives.masks import MaskingSelect
from pullback.primitives.reductions import sum_to
from pullback.primitives.shapes import Broadcast, Reshape, Transpose, instantiate_zeros

_REARRANGEMENTS = {Broadcast, Convert, Reshape, Transpose}


def transpose(
    graph: Graph, args: Sequence[Array | ArrayType], cts: Sequence[Tangent]
) -> list[Tangent]:
    """Return the cotangent of each input of `graph`. It is linear in the `args` that are
    `ArrayType`s.
    """
    out_cts = [None if ct is None else Cotangent(ct) for ct in cts]
    results = _backward_pass(graph, args, out_cts, [False] * len(args))
    return [None if ct is None else ct.apply_mask() for ct in results]


def _backward_pass(
    graph: Graph, args: Sequence[Array | ArrayType], cts: Sequence[Cotangent | None],
    needs_masks: Sequence[bool],
) -> list[Cotangent | None]:  # fmt: skip
    """Return the cotangent of each input, with its mask only where `needs_masks` is true."""
    in_cts = propagate_cotangents(graph, args, cts, needs_masks)
    return list(map(round_cotangent, in_cts, graph.in_types))


def propagate_cotangents(
    graph: Graph, args: Sequence[Array | ArrayType], cts: Sequence[Cotangent | None],
    needs_masks: Sequence[bool],
) -> list[Cotangent | None]:  # fmt: skip
    """Like `_backward_pass`, but the results stay in their accumulator types."""
    known: dict[Atom, Array] = {v: x for v, x in zip(graph.inputs, args) if isinstance(x, Array)}
    pending: dict[Atom, Cotangent] = {}
    # No multiplication lies between these and the inputs, so their masks would go unused.
    maskless: set[Atom] = {
        var for var, is_required in zip(graph.inputs, needs_masks) if not is_required
    }

    def read(atom: Atom) -> Array | ArrayType:
        return atom.array if type(atom) is Literal else known.get(atom, atom.aval)

    def accumulate_cotangent(atom: Atom, ct: Cotangent | None) -> None:
        if ct is not None and type(atom) is Var and atom not in known:
            if ct.mask and atom in maskless:
                ct = Cotangent(ct.apply_mask())
            pending[atom] = add_cotangents(pending[atom], ct) if atom in pending else ct

    with source_info_scope():
        linear_nodes = []
        for node in graph.nodes:
            if all(x in known or type(x) is Literal for x in node.inputs):
                inherited.source = node.source
                known.update(zip(node.outputs, node.primitive.bind(*map(read, node.inputs))))  # type: ignore[arg-type]
            else:
                linear_nodes.append(node)
                if type(node.primitive) in _REARRANGEMENTS and node.inputs[0] in maskless:
                    maskless.update(node.outputs)
        for atom, ct in zip(graph.outputs, cts, strict=True):
            accumulate_cotangent(atom, ct)
        for node in reversed(linear_nodes):
            inherited.source = node.source and tuple.__new__(BackwardSource, node.source)
            out_cts = [round_cotangent(pending.pop(var, None), var.aval) for var in node.outputs]
            if any(out_cts) or node.primitive.effectful:
                in_cts = _transpose_node(node, out_cts, list(map(read, node.inputs)), maskless)
                for atom, in_ct in zip(node.inputs, in_cts):
                    accumulate_cotangent(atom, in_ct)
        return list(map(pending.get, graph.inputs))


def _transpose_node(
    node: Node, out_cts: Sequence[Cotangent | None], operands: Sequence[Array | ArrayType],
    maskless: Container[Atom],
) -> list[Cotangent | None]:  # fmt: skip
    """Return the cotangent of each operand of `node`, given `out_cts`."""
    primitive, ct = node.primitive, out_cts[0] if out_cts else None
    if primitive.propagates_masks:
        needs_masks = tuple(atom not in maskless for atom in node.inputs)
        return list(primitive.transpose_masked(out_cts, operands, needs_masks))  # type: ignore[attr-defined]
    if primitive.elementwise:
        assert ct is not None
        return [
            in_ct and _sum_cotangent(in_ct, atom.aval.shape, atom not in maskless)
            for in_ct, atom in zip(_transpose_elementwise(primitive, ct, operands), node.inputs)
        ]
    if ct and ct.mask and isinstance(primitive, Contract):
        return transpose_product(primitive, ct, operands)
    cts = [None if out_ct is None else out_ct.apply_mask() for out_ct in out_cts]
    in_cts = primitive.transpose(cts if primitive.multiple_results else cts[0], *operands)
    results = [None if in_ct is None else Cotangent(in_ct) for in_ct in in_cts]
    if ct and ct.mask:
        for index, (in_ct, atom) in enumerate(zip(in_cts, node.inputs)):
            if in_ct is not None and atom not in maskless:
                results[index] = Cotangent(
                    in_ct, transpose_mask(primitive, ct, operands, index), True
                )
    return results


def _transpose_elementwise(
    primitive: Primitive, ct: Cotangent, operands: Sequence[Array | ArrayType]
) -> list[Cotangent | None]:
    """Return the cotangent of each operand, in the shape of the result."""
    if not isinstance(primitive, Select):
        # A known operand is a factor, which may be infinite or NaN.
        is_zeroed = ct.is_zeroed and not any(isinstance(x, Array) for x in operands)
        in_cts = primitive.transpose(ct.value, *operands)
        return [None if x is None else Cotangent(x, ct.mask, is_zeroed) for x in in_cts]
    predicate, true, false = operands
    if not isinstance(predicate, Array):
        raise make_error(NotImplementedError, "where cannot be transposed: it is not linear.")
    mask, is_local = merge_conditions(ct.mask), not isinstance(primitive, MaskingSelect)
    results: list[Cotangent | None] = [None] * 3
    if isinstance(true, ArrayType):
        results[1] = Cotangent(ct.value, (*mask, Condition(predicate, is_local)))
    if isinstance(false, ArrayType):
        results[2] = Cotangent(ct.value, (*mask, Condition(~predicate, is_local, predicate)))
    return results


def _sum_cotangent(ct: Cotangent, shape: Shape, needs_mask: bool) -> Cotangent:
    if ct.value.aval.shape == shape:
        return ct
    mask = reduce_mask(ct, shape) if needs_mask else ()
    return Cotangent(sum_to(ct.apply_mask(), shape), mask, True)


@memoize_on_graph
def transpose_graph(
    graph: Graph,
    linear: tuple[bool, ...],
    nonzero: tuple[bool, ...],
    required: tuple[bool, ...] | None = None,
) -> tuple[Graph, tuple[bool, ...]]:
    """Return a graph from (inputs not `linear`, `nonzero` cotangents) to nonzero input cotangents.

    Also return which input cotangents are nonzero. Those of `required` inputs are instantiated.
    """
    known_types, linear_types = partition(linear, graph.in_types)
    count = len(known_types)
    in_nonzero: list[bool] = []

    def run_backward(*args: Array) -> list[Array]:
        operands = merge(linear, args[:count], linear_types)
        cts = transpose(graph, operands, merge(nonzero, [None] * len(nonzero), args[count:]))  # type: ignore[arg-type]
        forced = required or [False] * len(cts)
        in_nonzero.extend(ct is not None or is_required for ct, is_required in zip(cts, forced))
        return [
            instantiate_zeros(ct, aval)
            for ct, aval, is_nonzero in zip(cts, graph.in_types, in_nonzero)
            if is_nonzero
        ]

    types = known_types + partition(nonzero, graph.out_types)[1]
    return trace_closed(run_backward, types), tuple(in_nonzero)


class CotangentType(NamedTuple):
    """A `Cotangent` with types for its arrays."""

    value: ArrayType
    conditions: tuple[ArrayType, ...]
    are_local: tuple[bool, ...]
    is_zeroed: bool


CotangentTypes = tuple[CotangentType | None, ...]
"""The types of some cotangents and of their masks."""


def get_cotangent_types(cts: Sequence[Cotangent | None]) -> CotangentTypes:
    def get_type(ct: Cotangent) -> CotangentType:
        conditions = tuple(condition.array.aval for condition in ct.mask)
        are_local = tuple(condition.is_local for condition in ct.mask)
        return CotangentType(ct.value.aval, conditions, are_local, ct.is_zeroed and bool(ct.mask))

    return tuple(ct and get_type(ct) for ct in cts)


def flatten_cotangents(cts: Sequence[Cotangent | None]) -> list[Array]:
    return [x for ct in cts if ct for x in (ct.value, *(c.array for c in ct.mask))]


def unflatten_cotangents(
    ct_types: CotangentTypes, arrays: Sequence[Array]
) -> list[Cotangent | None]:
    """Rebuild cotangents from the results of `get_cotangent_types` and `flatten_cotangents`."""
    array_iterator = iter(arrays)

    def build_cotangent(ct_type: CotangentType) -> Cotangent:
        value = next(array_iterator)
        mask = tuple(Condition(next(array_iterator), is_local) for is_local in ct_type.are_local)
        return Cotangent(value, mask, ct_type.is_zeroed)

    return [ct_type and build_cotangent(ct_type) for ct_type in ct_types]


@memoize_on_graph
def transpose_with_masks(
    graph: Graph, linear: tuple[bool, ...], ct_types: CotangentTypes, needs_masks: tuple[bool, ...]
) -> tuple[Graph, CotangentTypes]:
    """Like `transpose_graph`, for masked cotangents. Results keep their masks where
    `needs_masks`.
    """
    known_types, linear_types = partition(linear, graph.in_types)
    count, in_cts = len(known_types), list[Cotangent | None]()

    def run_backward(*args: Array) -> list[Array]:
        operands: list[Array | ArrayType] = merge(linear, args[:count], linear_types)
        cts = unflatten_cotangents(ct_types, args[count:])
        in_cts.extend(_backward_pass(graph, operands, cts, needs_masks))
        return flatten_cotangents(in_cts)

    types = [
        aval for ct_type in ct_types if ct_type for aval in (ct_type.value, *ct_type.conditions)
    ]
    return trace_closed(run_backward, known_types + types), get_cotangent_types(in_cts)
