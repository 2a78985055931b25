"""Predicated execution of a graph under `vmap`, for only the active batch elements.

Every element is computed, and the results of inactive ones are discarded. The three primitives here
are trivial to evaluate. They exist for how their rules treat inactive elements.
"""

from collections.abc import Sequence

from pullback.control.graph_utils import Flags, filter_by_flags
from pullback.control.uniformity import reduce_max_over_batch
from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tracing import use_trace
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch
from pullback.interpreters.jvp import jvp
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace
from pullback.primitives.arithmetic import bit_and
from pullback.primitives.collectives import take_rows
from pullback.primitives.elementwise import stop_gradient, where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import find_extremum_index, reduce
from pullback.primitives.shapes import (
    align_batched,
    get_batch_dim,
    iota,
    move_batch_to_front,
    zeros,
)


def batch_with_mask(
    graph: Graph, axis: Axis, active_mask: Array, args: Sequence[Array], mapped: Flags
) -> list[Array]:
    """Return `graph` batched along axis 0. Results are unspecified where `active_mask` is false."""
    dims = [0 if flag else None for flag in mapped]
    operands = [active_mask, *MaskTangents(mapped).bind(active_mask, *args)]
    outs, out_dims = batch(mask_graph(graph), axis, operands, [0, *dims])
    return [move_batch_to_front(axis, y, dim) for y, dim in zip(outs, out_dims)]


def replace_inactive_elements(
    axis: Axis, active_mask: Array, values: Sequence[Array], mapped: Sequence[bool]
) -> tuple[Array, list[Array]]:
    """Return whether any batch element is active, and `values` with no inactive element's data.

    `active_mask` and the `mapped` values are batched along axis 0. An inactive element gets the
    data of an active one.
    """
    if axis.size:
        active_index = find_extremum_index("max", active_mask, 0, dtypes.int32)
        source_indices = where(active_mask, iota(axis.size), active_index)
        values = [take_rows(x, source_indices) if m else x for x, m in zip(values, mapped)]
    return reduce("max", active_mask, [0]), list(values)


def select_active(active_mask: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [
        where(align_batched(active_mask, 0, x.ndim - 1), x, y)
        for x, y in zip(new, old, strict=True)
    ]


@frozen
class MaskTangents(Primitive):
    """Operands (active_mask, *values). Returns the values, with zero derivatives for inactive
    elements.

    An inactive element gets a zero cotangent, which an infinite derivative would turn into NaN.
    """

    mapped: Flags
    multiple_results = True

    def abstract_eval(self, active_mask: ArrayType, *values: ArrayType) -> Sequence[ArrayType]:
        return values

    def impl(self, active_mask: Values, *values: Values) -> Sequence[Values]:
        return values

    def decompose(self, active_mask: Array, *values: Array) -> Sequence[Array]:
        return values

    def _mask_values(self, active_mask: Array, *values: Array) -> list[Array]:
        """Return `values`, with differentiation blocked for inactive batch elements.

        A mapped value can mask each element's cotangent. An unmapped value receives only their sum,
        so inactive elements copy an active one. Their derivatives are then finite if its are.
        """
        active_index, any_active = (
            find_extremum_index("max", active_mask, 0, dtypes.int32),
            reduce("max", active_mask, [0]),
        )
        has_unmapped_float = any(
            dtypes.is_inexact(x.dtype) and not m for x, m in zip(values, self.mapped)
        )

        def mask_value(x: Array, mapped: bool) -> Array:
            if mapped and has_unmapped_float:
                copy = Gather((0,), (1, *x.shape[1:]))(stop_gradient(x), active_index)
                return where(align_batched(active_mask, 0, x.ndim - 1), x, copy)
            if not dtypes.is_inexact(x.dtype):
                return x
            return where(
                align_batched(active_mask, 0, x.ndim - 1) if mapped else any_active,
                x,
                stop_gradient(x),
            )

        return list(map(mask_value, values, self.mapped))

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[list[Array], list[Tangent]]:
        return jvp(self._mask_values, primals, tangents)

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        with use_trace(trace):
            return self._mask_values(*args)

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        return [None, *cts]

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[list[Array], list[Dim]]:
        return batch(self._mask_values, axis, args, dims)

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        inputs, outputs = (
            filter_by_flags([True, *used], node.inputs),
            filter_by_flags(used, node.outputs),
        )
        return Node(
            MaskTangents(tuple(filter_by_flags(used, self.mapped))), inputs, outputs, node.source
        )


@frozen
class MaskCondition(Primitive):
    """Operands (condition, active_mask). Returns the conjunction of a loop's condition and its
    mask.

    An unmapped condition stays unmapped, and therefore so can the loop's carry.
    """

    def abstract_eval(self, condition: ArrayType, active_mask: ArrayType) -> ArrayType:
        return bit_and.abstract_eval(condition, active_mask)

    def impl(self, condition: Values, active_mask: Values) -> Values:
        return condition & active_mask

    def decompose(self, condition: Array, active_mask: Array) -> Array:
        return condition & active_mask

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        if dims[0] is None:
            return self(
                args[0], reduce_max_over_batch(axis, args[1], get_batch_dim(dims[1:]))
            ), None
        ndim = max(x.ndim - (dim is not None) for x, dim in zip(args, dims))
        return self(*[align_batched(x, dim, ndim) for x, dim in zip(args, dims)]), 0


@frozen
class MaxTripCount(Primitive):
    """The maximum of a trip count over the batch axes of all enclosing `vmap`s. It is unmapped."""

    def abstract_eval(self, trip_count: ArrayType) -> ArrayType:
        return trip_count

    def impl(self, trip_count: Values) -> Values:
        return trip_count

    def decompose(self, trip_count: Array) -> Array:
        return trip_count

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        maximum = reduce_max_over_batch(axis, args[0], get_batch_dim(dims))
        return self(maximum if axis.size else zeros(maximum.aval)), None

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return self.bind(where(active_mask, args[0], 0))
