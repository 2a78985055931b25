"""The unbatched matrix formats COO, CSR and CSC."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import pullback.numpy as jnp
from pullback.core.array import Array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.experimental.sparse.base import JAXSparse
from pullback.experimental.sparse.bcoo import BCOO, conform_buffer
from pullback.experimental.sparse.bcsr import BCSR, bcsr_dot_general
from pullback.experimental.sparse.conversion import bcoo_fromdense, todense
from pullback.experimental.sparse.entries import Entries
from pullback.experimental.sparse.shapes import bcoo_transpose
from pullback.primitives.elementwise import convert, where
from pullback.tree_util import register_pytree_node_class
from pullback.typing import ArrayLike


class _Matrix(JAXSparse):
    """A sparse matrix. Its padding has the value 0 and the index 0."""

    def __init__(self, args: Sequence[Any], *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        if len(self.shape) != 2:
            message = f"{type(self).__name__} requires a shape of rank 2, but got {self.shape}."
            raise make_error(ValueError, message)
        arrays = list(map(jnp.asarray, args))
        for name, x in zip(self._array_fields, arrays, strict=True):
            size = self.shape[isinstance(self, CSC)] + 1 if name == "indptr" else arrays[0].size
            setattr(self, name, conform_buffer(name, x, (), (size,)))

    @classmethod
    def fromdense(
        cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: DTypeLike = np.int32
    ) -> Self:
        """The non-zero elements of `mat`, padded or truncated to `nse`, which `jit` requires."""
        return cls.from_bcoo(bcoo_fromdense(mat, nse=nse, index_dtype=index_dtype))

    @classmethod
    def _require_matrix(cls, arr: BCOO) -> None:
        if not cls._can_represent(arr):
            message = f"{cls.__name__} requires 2 sparse axes and no others, but got {arr}."
            raise make_error(ValueError, message)


@register_pytree_node_class
class COO(_Matrix):
    """A sparse matrix of `(data, row, col)`."""

    row: Array
    col: Array
    _array_fields = ("data", "row", "col")
    _static_fields = ("_sparse_shape", "_rows_sorted", "_cols_sorted")

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], rows_sorted: bool = False,
        cols_sorted: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(args, shape=shape)
        self._rows_sorted, self._cols_sorted = rows_sorted, cols_sorted

    def to_bcoo(self) -> BCOO:
        return BCOO((self.data, jnp.stack([self.row, self.col], -1)), shape=self.shape)

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> Self:
        cls._require_matrix(arr)
        entries = Entries.from_bcoo(arr)
        row, col = (
            convert(where(entries.is_stored, x, 0), entries.index_dtype)
            for x in entries.coordinates
        )
        return cls((entries.mask_data(), row, col), shape=arr.shape, rows_sorted=arr.indices_sorted)

    def transpose(self, axes: Sequence[int] | None = None) -> "COO":
        if _is_identity_permutation(axes):
            return self
        static_values = self.shape[::-1], self._cols_sorted, self._rows_sorted
        return COO.tree_unflatten(static_values, (self.data, self.col, self.row))


@register_pytree_node_class
class CSR(_Matrix):
    """A sparse matrix of `(data, indices, indptr)`, where `indptr` delimits the rows."""

    indices: Array
    indptr: Array
    _array_fields = ("data", "indices", "indptr")

    def to_bcsr(self) -> BCSR:
        return BCSR((self.data, self.indices, self.indptr), shape=self.shape)

    def to_bcoo(self) -> BCOO:
        return self.to_bcsr().to_bcoo()

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> Self:
        cls._require_matrix(arr)
        mat = BCSR.from_bcoo(arr)
        indices = where(mat.indices < arr.shape[1], mat.indices, 0)
        return cls((mat.data, indices, mat.indptr), shape=arr.shape)

    def transpose(self, axes: Sequence[int] | None = None) -> "CSR | CSC":
        if _is_identity_permutation(axes):
            return self
        return CSC.tree_unflatten([self.shape[::-1]], self.tree_flatten()[0])


@register_pytree_node_class
class CSC(_Matrix):
    """A sparse matrix of `(data, indices, indptr)`, where `indptr` delimits the columns."""

    _array_fields = ("data", "indices", "indptr")

    def to_bcoo(self) -> BCOO:
        return bcoo_transpose(self.transpose().to_bcoo(), permutation=(1, 0))

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> Self:
        cls._require_matrix(arr)
        transposed = CSR.from_bcoo(bcoo_transpose(arr, permutation=(1, 0)))
        return cls(transposed.tree_flatten()[0], shape=arr.shape)

    def transpose(self, axes: Sequence[int] | None = None) -> "CSR | CSC":
        if _is_identity_permutation(axes):
            return self
        return CSR.tree_unflatten([self.shape[::-1]], self.tree_flatten()[0])


def _is_identity_permutation(axes: Sequence[int] | None) -> bool:
    if axes is not None and tuple(axes) not in ((0, 1), (1, 0)):
        raise make_error(ValueError, f"axes must be (0, 1) or (1, 0), but is {axes}.")
    return axes is not None and axes[0] == 0


def contract_formats(lhs: Any, rhs: Any, dimension_numbers: Any) -> Any:
    """Return `dot_general` of operands that are dense or in any sparse format."""
    lhs = lhs.to_bcsr() if isinstance(lhs, CSR) else lhs
    return bcsr_dot_general(lhs, rhs, dimension_numbers=dimension_numbers)


def _multiply_dense(mat: COO | CSR, name: str, x: ArrayLike, ndim: int, transpose: bool) -> Array:
    if jnp.ndim(x) != ndim:
        raise make_error(ValueError, f"`{name}` must have rank {ndim}.", describe_operand(x, name))
    product: Array = contract_formats(mat, x, (((0 if transpose else 1,), (0,)), ((), ())))
    return product


def coo_matvec(mat: COO | CSR, v: ArrayLike, transpose: bool = False) -> Array:
    """The product of `mat`, or with `transpose` its transpose, and the dense vector `v`."""
    return _multiply_dense(mat, "v", v, 1, transpose)


def coo_matmat(mat: COO | CSR, B: ArrayLike, *, transpose: bool = False) -> Array:
    """The product of `mat`, or with `transpose` its transpose, and the dense matrix `B`."""
    return _multiply_dense(mat, "B", B, 2, transpose)


def coo_todense(mat: COO | CSR) -> Array:
    """`mat` as a dense matrix."""
    return todense(mat)


csr_matvec, csr_matmat, csr_todense = coo_matvec, coo_matmat, coo_todense
coo_fromdense, csr_fromdense = COO.fromdense, CSR.fromdense
