"""The `sparsify` rules: each applies one first-order primitive to operands that may be BCOO."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pullback.core.errors import make_error
from pullback.core.graph import Node
from pullback.core.types import Shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.conversion import bcoo_fromdense, bcoo_todense
from pullback.experimental.sparse.elementwise import apply_elementwise
from pullback.experimental.sparse.entries import Entries
from pullback.experimental.sparse.layout import lower_layout
from pullback.experimental.sparse.products import Contraction, contract_operands
from pullback.experimental.sparse.shapes import (
    bcoo_concatenate,
    bcoo_reduce_sum,
    bcoo_reshape,
    bcoo_transpose,
    broadcast_bcoo,
)
from pullback.experimental.sparse.slicing import take_bcoo_ranges, take_windows
from pullback.primitives.contraction import Contract
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice


def _pad_to_ranges(mat: BCOO, ranges: Sequence[range], shape: Shape) -> BCOO:
    entries = Entries.from_bcoo(lower_layout(mat, 0, 0))
    coordinates = [x * r.step + r.start for x, r in zip(entries.coordinates, ranges)]
    entries = replace(entries, coordinates=coordinates, sparse_shape=shape)
    return entries.to_bcoo(unique_indices=mat.unique_indices)


def apply_first_order(node: Node, args: Sequence[Any]) -> Any:
    """Return the result of `node` for `args`, of which at least one is a BCOO array."""
    x, primitive = args[0], node.primitive
    match primitive:
        case _ if primitive.elementwise and not primitive.multiple_results:
            return apply_elementwise(primitive, args, node.outputs[0].aval.shape)
        case Reshape(shape):
            return bcoo_reshape(x, new_sizes=shape)
        case Transpose(order):
            return bcoo_transpose(x, permutation=order)
        case Broadcast(shape):
            return broadcast_bcoo(x, shape)
        case Slice(ranges):
            return take_bcoo_ranges(x, ranges)
        case Pad(ranges, shape):
            return _pad_to_ranges(x, ranges, shape)
        case Concatenate(axis):
            parts = [y if isinstance(y, BCOO) else bcoo_fromdense(y, nse=y.size) for y in args]
            return bcoo_concatenate(parts, dimension=axis)
        case Reduce("add", axes):
            total = bcoo_reduce_sum(x, axes=axes)
            return total if total.ndim else bcoo_todense(total)
        case Contract(lhs=lhs, rhs=rhs, out=out, window_constraints=()):
            return contract_operands(x, args[1], Contraction(lhs, rhs, out))
        case Gather(axes, window) if not any(isinstance(start, BCOO) for start in args[1:]):
            return take_windows(x, dict(zip(axes, args[1:])), window)
    description = f"{primitive.name} by {primitive.op}" if isinstance(primitive, Reduce) else ""
    raise make_error(
        NotImplementedError,
        f"sparsify has no rule for {description or primitive.name} on a sparse operand.",
        fix="Convert the operand with .todense().",
    )
