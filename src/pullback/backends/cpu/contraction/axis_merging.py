"""Merges the axes of a contraction that every array traverses contiguously.

A batch of sequences times a matrix, or a convolution with one tap, then is one matrix product. Its
long axes divide into tiles and blocks with less waste than several short ones.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pullback.compiler.contraction.loop_nests import LoopNest
from pullback.compiler.contraction.nest_lowering import make_operands
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir, loop_transforms
from pullback.core.frozen import frozen
from pullback.core.tuples import take_items
from pullback.core.types import Shape
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, IterVar


@frozen
class NestKernel(ir.ProductKernel):
    """One loop nest of a contraction. Its stores are indexed by `nest.spatial_axes`."""

    shapes: tuple[Shape, Shape]
    nest: LoopNest

    @functools.cached_property
    def factors(self) -> tuple[ContractionOperand, ContractionOperand]:
        return make_operands(self.operands, self.shapes, self.nest)


def merge_axes(kernel: NestKernel) -> NestKernel:
    loads = ir.find_loads(
        [*(x.element for x in kernel.factors), *ir.list_store_exprs(kernel.stores)]
    )
    offsets = [index_ops.dot(x.indices, x.array.strides) for x in loads]
    offsets += [store.offset for store in kernel.stores]
    for axes in kernel.nest.spatial_axes, kernel.nest.reduction_axes:
        if len(chain := _find_contiguous_chain(kernel, axes, offsets)) > 1:
            return merge_axes(_merge_chain(kernel, chain))
    return kernel


def _find_contiguous_chain(
    kernel: NestKernel, axes: Sequence[IterVar], offsets: Sequence[AffineExpr]
) -> list[IterVar]:
    """Return the most `axes`, outermost first, that each of `offsets` traverses contiguously."""
    layouts: dict[IterVar, tuple[list[bool], list[Any]]] = {}
    for axis in axes:
        strides = [index_ops.get_stride(offset, axis) for offset in offsets]
        is_used = [axis in x.iter_vars for x in kernel.factors]
        is_plain = [(axis.index, axis.extent) in zip(x.indices, x.shape) for x in kernel.factors]
        if is_plain == is_used and None not in strides:
            layouts[axis] = is_used, strides

    def extend_outwards(chain: list[IterVar]) -> list[IterVar]:
        is_used, strides = layouts[chain[0]]
        outer_layout = is_used, [stride * chain[0].extent for stride in strides]
        outer = next((c for c in layouts if layouts[c] == outer_layout and c not in chain), None)
        return chain if outer is None else extend_outwards([outer, *chain])

    return max((extend_outwards([axis]) for axis in reversed(layouts)), key=len, default=[])


def _merge_chain(kernel: NestKernel, chain: Sequence[IterVar]) -> NestKernel:
    """Replace `chain` by one axis. Its quotients and remainders recombine in each address."""
    inner, extents = chain[-1], [c.extent for c in chain]
    merged = IterVar.make(inner.depth, inner.ordinal, math.prod(extents))
    values = dict(zip(chain, index_ops.unflatten(merged.index, extents)))

    def merge_operand(operand: ContractionOperand) -> ContractionOperand:
        if inner not in operand.iter_vars:
            return operand
        dimensions = [operand.indices.index(c.index) for c in chain]
        shape, indices = list(operand.shape), list(operand.indices)
        for dimension in dimensions:
            shape[dimension], indices[dimension] = 1, index_ops.make_constant_index(0)
        shape[dimensions[-1]], indices[dimensions[-1]] = merged.extent, merged.index
        old_vars, new_vars = map(index_ops.make_iter_vars, (operand.shape, shape))
        parts = index_ops.unflatten(new_vars[dimensions[-1]].index, extents)
        (value,) = scalar_ops.substitute(
            [operand.value], dict(zip(take_items(old_vars, dimensions), parts))
        )
        return ContractionOperand(value, tuple(shape), tuple(indices))

    lhs, rhs = map(merge_operand, kernel.factors)
    spatial_axes, reduction_axes = (
        tuple(merged if c is inner else c for c in axes if c not in chain[:-1])
        for axes in (kernel.nest.spatial_axes, kernel.nest.reduction_axes)
    )
    out = tuple(scalar_ops.substitute(kernel.nest.out, values))
    return replace(
        kernel,
        stores=loop_transforms.substitute_in_stores(kernel.stores, values),
        operands=(lhs.value, rhs.value),
        shapes=(lhs.shape, rhs.shape),
        nest=LoopNest(spatial_axes, reduction_axes, (lhs.indices, rhs.indices), out),
    )
