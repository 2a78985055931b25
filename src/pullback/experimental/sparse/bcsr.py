"""The batched compressed sparse row format."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.experimental.sparse.base import BatchedSparse
from pullback.experimental.sparse.bcoo import BCOO, conform_buffer
from pullback.experimental.sparse.conversion import (
    bcoo_extract,
    bcoo_from_scipy_sparse,
    bcoo_fromdense,
    bcoo_todense,
)
from pullback.experimental.sparse.duplicates import bcoo_sum_duplicates, compute_sort_order
from pullback.experimental.sparse.entries import (
    Entries,
    sum_by_rank,
    widen_index,
)
from pullback.experimental.sparse.products import (
    Contraction,
    bcoo_dot_general,
    has_matvec_kernel,
    promote_values,
)
from pullback.experimental.sparse.shapes import bcoo_broadcast_in_dim, bcoo_concatenate
from pullback.primitives.elementwise import convert, where
from pullback.primitives.sparse import SparseMatvec, expand_offsets
from pullback.tree_util import register_pytree_node_class
from pullback.typing import ArrayLike


@register_pytree_node_class
class BCSR(BatchedSparse):
    """A sparse array of `(data, indices, indptr)`, with exactly two sparse axes.

    Row `i` has the entries from `indptr[..., i]` to `indptr[..., i + 1]`, in the columns `indices`.
    An entry outside every row, or with an out-of-range column, is padding.
    """

    _array_fields = ("data", "indices", "indptr")
    _unbatched_index_ndim = 1

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], indices_sorted: bool = False,
        unique_indices: bool = False,
    ) -> None:  # fmt: skip
        data, indices, indptr = map(jnp.asarray, args)
        shape, n_batch = tuple(map(int, shape)), indices.ndim - 1
        if not 0 <= n_batch <= len(shape) - 2:
            message = f"`indices` must have shape (*batch, nse) for a BCSR of shape {shape}."
            raise make_error(ValueError, message, describe_operand(indices, "indices"))
        batch_shape, nse = shape[:n_batch], indices.shape[-1]
        self.data = conform_buffer("data", data, batch_shape, (nse, *shape[n_batch + 2 :]))
        self.indices = conform_buffer("indices", indices, batch_shape, (nse,))
        self.indptr = conform_buffer("indptr", indptr, batch_shape, (shape[n_batch] + 1,))
        self._sparse_shape = shape[n_batch : n_batch + 2]
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices

    def to_bcoo(self) -> BCOO:
        """The same array in BCOO format, with its entries in the same order."""
        rows, columns = expand_offsets(self.indptr, self.nse), widen_index(self.indices)
        indices = jnp.stack([convert(rows, columns.dtype), columns], -1)
        return BCOO.tree_unflatten(self.tree_flatten()[1], (self.data, indices))

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> Self:
        """`arr`, which must have two sparse axes, in BCSR format."""
        if arr.n_sparse != 2:
            message = f"BCSR requires exactly 2 sparse axes, but {arr} has {arr.n_sparse}."
            raise make_error(ValueError, message)
        entries, (row_count, column_count) = Entries.from_bcoo(arr), arr._sparse_shape
        if not arr.indices_sorted:
            entries = entries.take(compute_sort_order(entries))
        else:
            entries = entries.compact(arr.nse)
        rows, columns = entries.coordinates
        row_sizes = sum_by_rank(convert(entries.is_stored, dtypes.int32), rows + 1, row_count + 1)
        dtype = arr.indices.dtype
        if max(arr.nse, column_count) > np.iinfo(dtype).max:
            dtype = columns.dtype
        buffers = (
            entries.mask_data(),
            convert(where(entries.is_stored, columns, column_count), dtype),
            jnp.cumsum(row_sizes, -1, dtype=dtype),
        )
        return cls(buffers, shape=arr.shape, indices_sorted=True, unique_indices=arr.unique_indices)

    @classmethod
    def _can_represent(cls, mat: BCOO) -> bool:
        return mat.n_sparse == 2

    @classmethod
    def from_scipy_sparse(
        cls, mat: Any, *, index_dtype: DTypeLike = None, n_dense: int = 0, n_batch: int = 0
    ) -> Self:
        """The SciPy sparse array or matrix `mat`."""
        if n_dense or n_batch or mat.ndim != 2 or index_dtype is not None:
            options = {"index_dtype": index_dtype, "n_dense": n_dense, "n_batch": n_batch}
            return cls.from_bcoo(bcoo_from_scipy_sparse(mat, **options))
        csr = mat.tocsr()
        return cls((csr.data, csr.indices, csr.indptr), shape=csr.shape)


def bcsr_fromdense(
    mat: ArrayLike, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0,
    index_dtype: DTypeLike = np.int32,
) -> BCSR:  # fmt: skip
    """The non-zero elements of `mat`, padded or truncated to `nse`, which `jit` requires."""
    return BCSR.from_bcoo(
        bcoo_fromdense(mat, nse=nse, n_batch=n_batch, n_dense=n_dense, index_dtype=index_dtype)
    )


def bcsr_todense(mat: BCSR) -> Array:
    """`mat` as a dense array."""
    return bcoo_todense(mat.to_bcoo())


def bcsr_extract(indices: ArrayLike, indptr: ArrayLike, mat: ArrayLike) -> Array:
    """The elements of the dense `mat` at the BCSR `indices` and `indptr`."""
    x, indices = jnp.asarray(mat), jnp.asarray(indices)
    data = jnp.zeros(indices.shape + x.shape[indices.ndim + 1 :], bool)
    pattern = BCSR((data, indices, indptr), shape=x.shape).to_bcoo()
    return bcoo_extract(pattern, x, assume_unique=True).data


def bcsr_sum_duplicates(mat: BCSR, nse: int | None = None) -> BCSR:
    """`mat` with sorted, unique indices, padded or truncated to `nse`, which `jit` requires."""
    return BCSR.from_bcoo(bcoo_sum_duplicates(mat.to_bcoo(), nse))


def bcsr_broadcast_in_dim(
    mat: BCSR, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCSR:
    """`mat` broadcast to `shape`. Its axis `i` becomes the axis `broadcast_dimensions[i]`."""
    return BCSR.from_bcoo(
        bcoo_broadcast_in_dim(mat.to_bcoo(), shape=shape, broadcast_dimensions=broadcast_dimensions)
    )


def bcsr_concatenate(operands: Sequence[BCSR], *, dimension: int) -> BCSR:
    """`operands` joined along the axis `dimension`."""
    return BCSR.from_bcoo(bcoo_concatenate([x.to_bcoo() for x in operands], dimension=dimension))


def bcsr_dot_general(
    lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any = None,
    preferred_element_type: DTypeLike = None, out_sharding: Any = None,
) -> Any:  # fmt: skip
    """The sparse counterpart of `lax.dot_general`. The result is BCOO if both are sparse."""
    lhs, rhs = promote_values(lhs, rhs, preferred_element_type)
    if isinstance(lhs, BCSR) and isinstance(rhs, Array):
        labels = Contraction.from_dimension_numbers(dimension_numbers, lhs.shape, rhs.shape)
        if has_matvec_kernel(lhs, labels) and labels.out == (0,):
            indptr, indices = map(widen_index, (lhs.indptr, lhs.indices))
            return SparseMatvec(lhs.shape[0], is_compressed=True)(lhs.data, indptr, indices, rhs)
    return bcoo_dot_general(lhs, rhs, dimension_numbers=dimension_numbers, precision=precision)
