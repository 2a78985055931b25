"""Sharding propagation over logical devices: the placements of results, from those of operands.

Placements are metadata, so no rule affects a value. A rule states which operand axis each result
axis derives from. A result axis that derives from none is replicated.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.loop_body import Loop
from pullback.core import hooks
from pullback.core.array import Array
from pullback.core.devices import Executable, to_host
from pullback.core.graph import Atom, Graph, Node, memoize_on_graph
from pullback.core.placed_array import Partition, PlacedArray, Placement, find_placement
from pullback.core.primitive import Primitive
from pullback.core.staging import StagedTracer, StagingTrace
from pullback.core.tuples import remove_items
from pullback.core.types import ArrayType, Shape
from pullback.interpreters.batching import BatchTracer
from pullback.interpreters.jvp import JVPTracer
from pullback.primitives.contraction import Contract
from pullback.primitives.indexing import Gather
from pullback.primitives.placement import Place
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice

type Placements = Sequence[Placement | None]
type AxisLabels = Sequence[object]
"""A label for each axis of an array. Axes with equal labels have equal partitions."""


def _label_trailing_axes(ndim: int) -> AxisLabels:
    return range(-ndim, 0)


def _label_axes(
    primitive: Primitive, types: Sequence[ArrayType], result: ArrayType
) -> tuple[Sequence[AxisLabels], AxisLabels]:
    """Return the axis labels of each operand, and those of `result`."""
    match primitive:
        case Transpose(order):
            return [range(result.ndim)], order
        case Reduce(_, axes):
            return [range(types[0].ndim)], remove_items(tuple(range(types[0].ndim)), axes)
        case Contract():
            return [primitive.lhs, primitive.rhs], primitive.out
        case Gather():  # The axes of the indices, then those of a window.
            index_ndim = result.ndim - types[0].ndim
            index_labels = [range(index_ndim - x.ndim, index_ndim) for x in types[1:]]
            return [range(index_ndim, result.ndim), *index_labels], range(result.ndim)
        case _ if primitive.elementwise or type(primitive) in (Broadcast, Concatenate, Pad, Slice):
            return [_label_trailing_axes(x.ndim) for x in types], _label_trailing_axes(result.ndim)
    # Sorts, scatters, factorizations and the like preserve the leading axes whose size is kept.
    return [list(enumerate(x.shape)) for x in types], list(enumerate(result.shape))


def _reshape_partitions(x: Placement, old_shape: Shape, new_shape: Shape) -> list[Partition]:
    """Move each partition to the result axis in which its operand axis is the major factor."""
    by_outer_size = {
        math.prod(old_shape[:axis]): partition
        for axis, partition in enumerate(x.partitions)
        if partition
    }
    return [
        by_outer_size.get(math.prod(new_shape[:axis]), ()) if size > 1 else ()
        for axis, size in enumerate(new_shape)
    ]


def _infer_result(
    primitive: Primitive, types: Sequence[ArrayType], operands: Placements, result: ArrayType
) -> Placement:
    placed = [x for x in operands if x]
    first = max(placed, key=lambda x: len(x.partitions))
    if isinstance(primitive, Reshape):
        partitions = _reshape_partitions(first, types[0].shape, result.shape)
        return first.with_partitions(partitions, result.shape)
    operand_labels, result_labels = _label_axes(primitive, types, result)
    by_label: dict[object, Partition] = {}
    for x, labels in zip(operands, operand_labels):
        if x and x.target == first.target:
            by_label = {k: p for k, p in zip(labels, x.partitions) if p} | by_label
    return first.with_partitions([by_label.get(k, ()) for k in result_labels], result.shape)


def _remove_axis(x: Placement | None, axis: int) -> Placement | None:
    return x and Placement(x.target, remove_items(x.partitions, [axis]))


def _infer_loop_results(loop: Loop, operands: Placements) -> Placements:
    body = loop.loop_body
    constants, carry, xs = body.split_operands(operands)
    slices = [_remove_axis(x, 0) for x in xs]
    results = propagate_placements(body.graph, (*constants, *carry, *slices))
    ys = [y and Placement(y.target, ((), *y.partitions)) for y in results[len(carry) :]]
    return [*results[: len(carry)], *ys]


def infer_placements(
    primitive: Primitive, types: Sequence[ArrayType], operands: Placements,
    result_types: Sequence[ArrayType],
) -> Placements:  # fmt: skip
    """Return the placement of each result of `primitive`, whose operands have `types`."""
    results: Placements = [None] * len(result_types)
    match primitive:
        case Place(placement):
            return [placement]
        case Call():
            results = propagate_placements(primitive.graph, tuple(operands))
        case Switch(branches):
            results = propagate_placements(branches[0], tuple(operands[1:]))
        case Loop():
            results = _infer_loop_results(primitive, operands)
        case _ if any(operands):
            return [_infer_result(primitive, types, operands, y) for y in result_types]
    return _replicate_unplaced(results, result_types, operands)


def _replicate_unplaced(
    results: Placements, result_types: Sequence[ArrayType], operands: Placements
) -> Placements:
    """Replicate each result without a placement over the devices that the program runs on."""
    if not (first := next(filter(None, [*operands, *results]), None)):
        return results
    return [y or Placement(first.target, ((),) * t.ndim) for y, t in zip(results, result_types)]


def _propagate_through_nodes(nodes: Sequence[Node], env: dict[Atom, Placement | None]) -> None:
    for node in nodes:
        operands, result_types = list(map(env.get, node.inputs)), [y.aval for y in node.outputs]
        results = infer_placements(node.primitive, node.in_types, operands, result_types)
        env.update(zip(node.outputs, results))


@memoize_on_graph
def propagate_placements(graph: Graph, inputs: tuple[Placement | None, ...]) -> Placements:
    """Return the placement of each output of `graph`, given those of its `inputs`."""
    env: dict[Atom, Placement | None] = dict(zip(graph.inputs, inputs))
    _propagate_through_nodes(graph.nodes, env)
    return _replicate_unplaced(list(map(env.get, graph.outputs)), graph.out_types, inputs)


def attach_placements(results: Sequence[Any], placements: Placements) -> tuple[Array, ...]:
    return tuple(PlacedArray(y, p) if p else y for y, p in zip(results, placements))


def call_with_placements(executable: Executable, graph: Graph, *args: Any) -> Any:
    """Call the `executable` of `graph` on `args`, and attach the inferred placements."""
    results = executable(*[to_host(x) if type(x) is PlacedArray else x for x in args])
    if results is NotImplemented:
        return results
    inputs = tuple(x.placement if type(x) is PlacedArray else None for x in args)
    return attach_placements(results, propagate_placements(graph, inputs))


class _TraceAnalysis:
    """The placements of the variables of a graph that is being recorded, updated incrementally."""

    def __init__(self, trace: StagingTrace) -> None:
        self.env: dict[Atom, Placement | None] = dict(
            zip(trace.inputs, map(find_placement, trace.arguments))
        )
        self.node_count = self.captured_count = 0

    def update(self, trace: StagingTrace) -> None:
        for x, var in itertools.islice(trace.captured.values(), self.captured_count, None):
            self.env[var] = find_placement(x)
        _propagate_through_nodes(trace.nodes[self.node_count :], self.env)
        self.node_count, self.captured_count = len(trace.nodes), len(trace.captured)


_analyses = weakref.WeakKeyDictionary[StagingTrace, _TraceAnalysis]()


def _infer_tracer_placement(x: Array) -> Placement | None:
    match x:
        case JVPTracer():
            return find_placement(x.primal)
        case BatchTracer():
            return _remove_axis(find_placement(x.value), x.batch_dim)
        case StagedTracer():
            if x.owner not in _analyses:
                _analyses[x.owner] = _TraceAnalysis(x.owner)
            _analyses[x.owner].update(x.owner)
            return _analyses[x.owner].env.get(x.variable)
    return None


def enable_propagation() -> None:
    """Make tracers report placements. A program that places no array never pays for that."""
    hooks.infer_tracer_placement = _infer_tracer_placement
