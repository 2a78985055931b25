"""Predicts which results of a graph a transformation flags, without tracing it.

A loop retraces its body until the flags of its carry stop growing. A prediction follows only the
dependencies that are certain, so it never exceeds that least fixed point, and usually equals it.
"""

from collections.abc import Callable, Sequence

from pullback.core import dtypes
from pullback.core.graph import Atom, Node
from pullback.primitives.arithmetic import sign
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Elementwise, Select
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice

type FlagRule = Callable[[Node], Sequence[Atom]]
"""Maps a node without subgraphs to the operands whose flag is sure to pass to its results."""

_ARRAY_PRIMITIVES = (
    Broadcast, Concatenate, Contract, Cumulative, Gather, Pad, Reduce, Reshape, Scatter, Slice,
    Transpose,
)  # fmt: skip


def list_unknown_sources(node: Node) -> Sequence[Atom]:
    """The `FlagRule` of partial evaluation."""
    return () if node.primitive.multiple_results else node.inputs


def list_mapped_sources(node: Node) -> Sequence[Atom]:
    """The `FlagRule` of batching. Other primitives, such as collectives, may remove the axis."""
    op = node.primitive
    is_mapped = op.elementwise or op.has_batch_axes or type(op) in _ARRAY_PRIMITIVES
    return node.inputs if is_mapped else ()


def list_tangent_sources(node: Node) -> Sequence[Atom]:
    """The `FlagRule` of the JVP."""
    op = node.primitive
    if op.multiple_results or not dtypes.is_inexact(node.outputs[0].aval.dtype):
        return ()
    if op is sign:  # Its tangent is zero for real operands.
        return ()
    if isinstance(op, Elementwise):
        return [x for x, rule in zip(node.inputs, op.tangents) if rule]
    return node.inputs if type(op) in _ARRAY_PRIMITIVES or isinstance(op, Select | Convert) else ()
