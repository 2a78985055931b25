"""Base classes of the batched matrix primitives, with their batching and LAPACK dispatch."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Concrete, Values
from pullback.core.dtypes import DType
from pullback.core.graph import Graph
from pullback.core.primitive import Axis, Dim, Primitive
from pullback.core.staging import trace_closed
from pullback.core.tracing import rewrite_scope
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules, is_small
from pullback.primitives.linalg.matrices import get_nan, identity
from pullback.primitives.shapes import broadcast_to, full, iota, move_batch_to_front

MAX_EAGER_MATRICES = 64
"""The largest batch of matrices that eager execution loops over in Python."""


class MatrixPrimitive(Primitive, EagerRules):
    """A function of each matrix in a batch. All operands and results have the same batch axes.

    It never raises because of values: a matrix without a defined result gets NaN or infinities.
    Compiled code uses the unrolled `decompose` for tiny matrices, and otherwise calls LAPACK.
    """

    has_batch_axes = True
    is_pure_first_order = True

    def expand_to_lapack(self, *args: Any) -> Any:
        """Return the result in terms of `call_lapack`, for operands that are not empty."""
        raise NotImplementedError

    def expand_for_cpu(self, *args: Any) -> Any:
        if args[0].size:
            return self.expand_to_lapack(*args)
        types = self.wrap_results(self.abstract_eval(*[x.aval for x in args]))
        results = [_make_empty_matrix_result(aval, args[0].ndim) for aval in types]
        return results if self.multiple_results else results[0]

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return is_small(*types) and math.prod(types[0].shape[:-2]) <= MAX_EAGER_MATRICES

    def get_eager_graph(self, *types: ArrayType) -> Graph | None:
        return _trace_cpu_expansion(self, types)

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        graph = _trace_cpu_expansion(self, types)

        def run_graph(*values: Values) -> Any:
            results = [y.values for y in graph.eager_function([*map(Concrete, types, values)])]
            return results if self.multiple_results else results[0]

        return run_graph

    impl = EagerRules.run_specialized_impl

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Any, Any]:
        results = self.bind(*[move_batch_to_front(axis, x, dim) for x, dim in zip(args, dims)])
        return (results, [0] * len(results)) if self.multiple_results else (results[0], 0)


def _make_empty_matrix_result(aval: ArrayType, operand_ndim: int) -> Array:
    """Return the result of type `aval` for empty matrices, which LAPACK rejects."""
    if aval.dtype.kind == "i":
        return broadcast_to(iota(aval.shape[-1]), aval.shape)
    return identity(aval) if aval.ndim == operand_ndim else full(aval, 1)


@functools.lru_cache(1024)
def _trace_cpu_expansion(op: MatrixPrimitive, types: tuple[ArrayType, ...]) -> Graph:
    with rewrite_scope():
        return trace_closed(lambda *args: op.wrap_results(op.expand_for_cpu(*args)), types)


class PythonMatrixPrimitive(MatrixPrimitive):
    """A matrix primitive that LAPACK alone cannot compute. Compiled code calls back to Python."""

    is_pure_first_order = False

    def evaluate_matrix(self, *values: Any) -> Any:
        """Return the result for one finite matrix. May raise `LinAlgError`."""
        raise NotImplementedError

    def expand_to_lapack(self, *args: Array) -> None:
        return None

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return types[0].size > 0

    def get_eager_graph(self, *types: ArrayType) -> None:
        return None

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        return self.impl

    def impl(self, *values: Values) -> Any:
        types = self.wrap_results(
            self.abstract_eval(*[ArrayType(x.shape, x.dtype) for x in values])
        )
        results = [np.full(aval.shape, get_nan(aval.dtype), aval.dtype) for aval in types]
        for index in np.ndindex(values[0].shape[:-2]):
            if all(np.isfinite(x[index]).all() for x in values):
                with contextlib.suppress(np.linalg.LinAlgError):
                    outputs = self.evaluate_matrix(*[x[index] for x in values])
                    for result, matrix in zip(results, self.wrap_results(outputs)):
                        result[index] = matrix
        return results if self.multiple_results else results[0]


def import_scipy_linalg() -> Any:
    import scipy.linalg

    return scipy.linalg


def make_batched_type(a: ArrayType, *shape: int, dtype: DType | None = None) -> ArrayType:
    """Return the type of a result that has `shape` for each matrix of `a`."""
    return ArrayType((*a.shape[:-2], *shape), dtype or a.dtype)


def make_real_type(a: ArrayType, *shape: int) -> ArrayType:
    return make_batched_type(a, *shape, dtype=dtypes.to_real(a.dtype))


def make_index_type(a: ArrayType, count: int) -> ArrayType:
    return make_batched_type(a, count, dtype=dtypes.int32)
