"""An operand of a contraction's loop nest: its access pattern, and its layout when packed."""

import functools
import math
from collections.abc import Mapping

from pullback.compiler.stages.ir import Buffer, find_loads
from pullback.core.frozen import frozen
from pullback.core.types import Shape
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Expr,
    FloorDiv,
    FloorMod,
    Indices,
    IterVar,
    Load,
    walk,
)
from pullback.loops.costs import get_op_cycles

Terms = tuple[tuple[IterVar, int], ...]
_UNKNOWN_STRIDE_ELEMENTS = 1 << 40


@frozen
class PackedDimension:
    """One dimension of a packed block, which traverses `axis` of the operand with stride `step`.

    `terms` gives the coefficient of each iteration variable along it. Several terms form a sliding
    window, so a convolution's input is packed once instead of once per filter tap.
    """

    axis: int
    step: int
    terms: Terms

    @property
    def plain_axis(self) -> IterVar | None:
        """The iteration variable that is this dimension's index, unless it is a window."""
        return self.terms[0][0] if [k for _, k in self.terms] == [1] else None

    def compute_size(self, block_sizes: Mapping[IterVar, int]) -> int:
        size = 1  # This is the autoscheduler's hottest loop: a generator takes twice as long.
        for c, k in self.terms:
            size += abs(k) * (block_sizes[c] - 1)
        return size

    def compute_min_index(self, block_sizes: Mapping[IterVar, int]) -> int:
        return sum(min(k, 0) * (block_sizes[c] - 1) for c, k in self.terms)


@frozen
class ContractionOperand:
    value: Expr
    """An expression in the iteration variables of `shape`."""
    shape: Shape
    indices: Indices

    def load_element(self, indices: Indices) -> Expr:
        """Return the element at `indices`, or zero if they are out of bounds."""
        (value,) = scalar_ops.substitute(
            [self.value], dict(zip(index_ops.make_iter_vars(self.shape), indices))
        )
        in_bounds = scalar_ops.make_conjunction(
            map(scalar_ops.make_bounds_check, indices, self.shape)
        )
        return scalar_ops.select(in_bounds, value, scalar_ops.constant(0, value.dtype))

    @functools.cached_property
    def element(self) -> Expr:
        """The operand as an expression in the iteration variables of the loop nest."""
        return self.load_element(self.indices)

    @functools.cached_property
    def largest_load(self) -> Load | None:
        """The load of `element` from the largest buffer."""
        return max(find_loads([self.element]), key=lambda load: load.array.span, default=None)

    @functools.cached_property
    def has_index_division(self) -> bool:
        offsets = [index_ops.dot(x.indices, x.array.strides) for x in find_loads([self.value])]
        return any(isinstance(x, (FloorDiv, FloorMod)) for x in walk(offsets))

    @functools.cached_property
    def iter_vars(self) -> frozenset[IterVar]:
        return frozenset().union(*[index.free_vars for index in self.indices])

    @functools.cached_property
    def direct_access(self) -> tuple[Buffer, AffineExpr] | None:
        """The buffer and affine offset, or None if the operand needs computation or padding."""
        match self.element:
            case Load(buffer, indices):
                offset = index_ops.dot(indices, buffer.strides)
                if index_ops.has_constant_strides(offset):
                    return buffer, offset
        return None

    @functools.cached_property
    def strides(self) -> dict[IterVar, int]:
        """The stride of each iteration variable in the largest buffer that the operand loads."""
        if load := self.largest_load:
            offset = index_ops.dot(load.indices, load.array.strides)
        else:
            offset = index_ops.flatten(self.indices, self.shape)
        strides = {c: index_ops.get_stride(offset, c) for c in self.iter_vars}
        return {
            c: _UNKNOWN_STRIDE_ELEMENTS if step is None else step for c, step in strides.items()
        }

    @functools.cached_property
    def compute_cycles(self) -> float:
        """The cycles to compute one vector of the operand, excluding its first load."""
        exprs = list(walk([self.value]))
        load_count = sum(isinstance(x, Load) for x in exprs)
        return sum(get_op_cycles(x.op) for x in exprs if isinstance(x, Apply)) + 2 * max(
            load_count - 1, 0
        )

    def list_packed_dimensions(self, vector_axis: IterVar) -> list[PackedDimension]:
        """Return a packed block's dimensions in the source's order, but with `vector_axis` last."""
        dimensions = []
        for axis, index in enumerate(self.indices):
            terms = {term: k for term, k in index.terms if isinstance(term, IterVar)}
            step, vector_stride = math.gcd(*terms.values()), terms.get(vector_axis)
            step *= -1 if vector_stride and vector_stride < 0 else 1
            merged = PackedDimension(axis, step, tuple((c, k // step) for c, k in terms.items()))
            extents = {c: c.extent for c in terms}
            is_dense = merged.compute_size(extents) <= math.prod(extents.values())
            if terms and is_dense and vector_stride in (None, step):
                dimensions.append(merged)
            else:
                dimensions += [PackedDimension(axis, k, ((c, 1),)) for c, k in terms.items()]
        return sorted(
            dimensions, key=lambda d: (vector_axis in dict(d.terms), -self.get_source_stride(d))
        )

    def get_source_stride(self, dimension: PackedDimension) -> int:
        """Return the stride in the source between adjacent elements of `dimension`."""
        return min(abs(self.strides[c]) or _UNKNOWN_STRIDE_ELEMENTS for c, _ in dimension.terms)
