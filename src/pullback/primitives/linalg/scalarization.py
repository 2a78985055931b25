"""Scalarization of an algorithm on a batch of tiny matrices into one elementwise expression.

As array operations, each step would make a pass over the batch in memory. As one expression it is a
single kernel, which is vectorized along the batch and keeps each matrix in registers.
"""

from collections.abc import Callable, Mapping

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.core.graph import Atom, Graph, Literal
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType, Shape
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Expr, Indices, Operand
from pullback.primitives.elementwise import Pointwise
from pullback.primitives.reductions import Reduce

_MAX_SCALAR_OPERATIONS = 1200
"""LLVM's compile time is superlinear in the size of a kernel."""


@frozen
class MapMatrices(Primitive):
    """Maps `graph` over axis 0 of its operands. Only the compiler creates this primitive."""

    graph: Graph
    subgraph_fields = ("graph",)

    @staticmethod
    def can_scalarize(graph: Graph) -> bool:
        """Whether `graph` is small, has one result, and lowers without reductions."""
        nodes = graph.nodes
        operation_count = sum(
            x.outputs[0].aval.size for x in nodes if isinstance(x.primitive, Pointwise)
        )
        is_loop_free = all(
            x.primitive.has_lowering and not isinstance(x.primitive, Reduce) for x in nodes
        )
        return (
            is_loop_free and len(graph.outputs) == 1 and operation_count <= _MAX_SCALAR_OPERATIONS
        )

    def abstract_eval(self, *batches: ArrayType) -> ArrayType:
        (result,) = self.graph.out_types
        return result.with_shape((batches[0].shape[0], *result.shape))

    def lower(self, indices: Indices, *batches: Operand) -> Expr:
        arrays: dict[Atom, _ScalarizedArray] = {
            var: _ScalarizedArray.from_function(
                var.aval,
                lambda matrix_indices, x=batch: x[(indices[0], *matrix_indices)],  # type: ignore[misc]
            )
            for var, batch in zip(self.graph.inputs, batches)
        }
        for node in self.graph.nodes:
            operands = [
                _ScalarizedArray.from_literal(x) if isinstance(x, Literal) else arrays[x]
                for x in node.inputs
            ]
            (var,), lower = node.outputs, node.primitive.lower
            arrays[var] = _ScalarizedArray.from_function(
                var.aval,
                lambda matrix_indices: lower(matrix_indices, *operands),  # noqa: B023
            )
        result = arrays[self.graph.outputs[0]]
        flat_index, (value, *others) = (
            index_ops.flatten(indices[1:], result.shape),
            result.values.values(),
        )
        for index, other in enumerate(others, 1):
            value = scalar_ops.select(
                scalar_ops.make_nonnegative_check(flat_index - index), other, value
            )
        return value


@frozen
class _ScalarizedArray:
    """An `Operand` that holds one expression per element, and takes only constant indices."""

    shape: Shape
    dtype: DType
    values: Mapping[Indices, Expr]

    @staticmethod
    def from_function(aval: ArrayType, element: Callable[[Indices], Expr]) -> "_ScalarizedArray":
        all_indices = [
            tuple(map(index_ops.make_constant_index, position))
            for position in np.ndindex(aval.shape)
        ]
        return _ScalarizedArray(
            aval.shape,
            dtypes.get_storage_dtype(aval.dtype),
            {indices: element(indices) for indices in all_indices},
        )

    @staticmethod
    def from_literal(literal: Literal) -> "_ScalarizedArray":
        return _ScalarizedArray.from_function(
            literal.aval, lambda _: scalar_ops.constant(literal.array.values, literal.aval.dtype)
        )

    def __getitem__(self, indices: Indices) -> Expr:
        """Return the element, or 0 out of bounds: pads and concatenations discard such loads."""
        return self.values.get(indices) or scalar_ops.constant(0, self.dtype)
