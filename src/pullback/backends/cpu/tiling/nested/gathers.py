"""Express a gather of one element per row, such as a label's logit, as a reduction of the row."""

import math
from collections.abc import Collection, Mapping

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node, Var
from pullback.core.staging import trace_closed
from pullback.core.tuples import replace_item
from pullback.primitives.arithmetic import maximum, minimum
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.indexing import Gather, get_index_shape
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import Iota, Reshape, broadcast_to, iota, reshape

_INDEX_DTYPES = dtypes.int32, dtypes.int64


def replace_row_gathers(graph: Graph, sources: Collection[Var]) -> Graph:
    """Return `graph` with each such gather from one of `sources` replaced."""
    producers: dict[Atom, Node] = {y: node for node in graph.nodes for y in node.outputs}
    nodes = []
    for node in graph.nodes:
        is_candidate = isinstance(node.primitive, Gather) and node.inputs[0] in sources
        axis = _find_gathered_axis(node, producers) if is_candidate else None
        nodes += [node] if axis is None else _build_reduction(node, axis)
    return Graph(graph.inputs, nodes, graph.outputs)


def _find_gathered_axis(node: Node, producers: Mapping[Atom, Node]) -> int | None:
    """Return the axis along which `node` takes one element, if it keeps every other axis whole."""
    op, (x, *starts) = node.primitive, node.inputs
    assert isinstance(op, Gather)
    shape, index_shape = x.aval.shape, get_index_shape([start.aval for start in starts])
    if dtypes.get_kind(x.aval.dtype) != "f" or math.prod(op.window) != 1:
        return None
    # The axes of `x` whose start counts along an axis of the index shape.
    counted_axes = {
        axis: len(index_shape) - start.aval.ndim + start.aval.shape.index(shape[axis])
        for axis, start in zip(op.axes, starts)
        if is_iota(start, producers) and start.aval.size == shape[axis] in start.aval.shape
    }
    kept_axes = [axis for axis, n in enumerate(shape) if n > 1 and axis in counted_axes]
    match [axis for axis, n in enumerate(shape) if n > 1 and axis not in counted_axes]:
        case [axis] if axis in op.axes and starts[op.axes.index(axis)].aval.dtype in _INDEX_DTYPES:
            index_axes = [axis for axis, n in enumerate(index_shape) if n > 1]
            return axis if [counted_axes[a] for a in kept_axes] == index_axes else None
    return None


def is_iota(x: Atom, producers: Mapping[Atom, Node]) -> bool:
    """Whether `x` is an iota or a reshape of one."""
    node = producers.get(x)
    if node and isinstance(node.primitive, Reshape):
        return is_iota(node.inputs[0], producers)
    return bool(node and isinstance(node.primitive, Iota))


def _build_reduction(node: Node, axis: int) -> list[Node]:
    assert isinstance(node.primitive, Gather)
    operands = node.inputs[0], node.inputs[1 + node.primitive.axes.index(axis)]

    index_shape = get_index_shape(node.in_types[1:])

    def select_element(x: Array, index: Array) -> list[Array]:
        index = reshape(broadcast_to(index, index_shape), replace_item(x.shape, axis, 1))
        index = minimum(
            maximum(index, scalar_like(index, 0)), scalar_like(index, x.shape[axis] - 1)
        )
        is_selected = iota(x.shape[axis], axis, x.ndim, index.dtype) == index
        # Unlike a sum, the maximum keeps the sign of a zero.
        element = reduce("max", where(is_selected, x, -math.inf), [axis])
        return [reshape(element, node.outputs[0].aval.shape)]

    return trace_closed(select_element, [x.aval for x in operands]).inline(operands, node.outputs)
