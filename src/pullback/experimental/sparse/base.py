"""The base class of the sparse formats, and their exception types."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.types import Shape

if TYPE_CHECKING:
    from pullback.experimental.sparse.bcoo import BCOO


class SparseEfficiencyError(ValueError):
    """An operation would store many explicit zeros."""


class SparseEfficiencyWarning(UserWarning):
    """An operation stores many explicit zeros."""


@functools.lru_cache(1024)
def _intern_static_values(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return one object for equal `values`: `jit` compares identical objects much faster."""
    return values


class JAXSparse:
    """A sparse array. It is a pytree, whose leaves are `data` and the index arrays.

    The module `methods` installs the operators and the methods that all formats share.
    """

    data: Array
    _array_fields: ClassVar[tuple[str, ...]] = ("data",)
    _get_fields: ClassVar["operator.attrgetter[Any]"]
    _static_fields: ClassVar[tuple[str, ...]] = ("_sparse_shape",)
    _sparse_shape: Shape
    __array_ufunc__ = None  # NumPy's operators then defer to the reflected ones of this class.
    __hash__ = None  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        cls._get_fields = operator.attrgetter(*cls._array_fields, *cls._static_fields)

    def __init__(self, args: Sequence[Any], *, shape: Sequence[int]) -> None:
        self._sparse_shape = tuple(map(int, shape))

    @property
    def shape(self) -> Shape:
        return self._sparse_shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def nse(self) -> int:
        """The number of stored entries per batch element, including padding."""
        return self.data.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise make_error(TypeError, "A 0-dimensional sparse array has no len().")
        return self.shape[0]

    def _describe_layout(self) -> str:
        return f"nse={self.nse}"

    def __repr__(self) -> str:
        name = type(self).__name__
        if not all(hasattr(x, "shape") for x in self.tree_flatten()[0]):
            return f"{name}(<leaves that are not arrays>)"
        return f"{name}({self.dtype}{list(self.shape)}, {self._describe_layout()})"

    def to_bcoo(self) -> "BCOO":
        """The same array in BCOO format."""
        raise NotImplementedError

    @classmethod
    def from_bcoo(cls, arr: "BCOO") -> Self:
        """`arr` in this format."""
        raise NotImplementedError

    @classmethod
    def _can_represent(cls, mat: "BCOO") -> bool:
        """Whether this format supports the layout of `mat`."""
        return len(mat.shape) == mat.n_sparse == 2

    def block_until_ready(self) -> Self:
        for x in self.tree_flatten()[0]:
            x.block_until_ready()
        return self

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fields, count = self._get_fields(self), len(self._array_fields)
        return fields[:count], _intern_static_values(fields[count:])

    @classmethod
    def tree_unflatten(cls, aux_data: Sequence[Any], children: Sequence[Any]) -> Self:
        mat = object.__new__(cls)  # The leaves need not be arrays, so they are not validated.
        vars(mat).update(zip(cls._array_fields + cls._static_fields, (*children, *aux_data)))
        return mat


class BatchedSparse(JAXSparse):
    """A format whose axes are `n_batch` batch, `n_sparse` sparse and `n_dense` dense axes.

    `data` has shape `(*batch_shape, nse, *dense_shape)`. Only the sparse sizes are static, so
    `vmap` and `scan` can remove and add batch axes as they do for any pytree.
    """

    indices: Array
    indices_sorted: bool
    unique_indices: bool
    _static_fields = ("_sparse_shape", "indices_sorted", "unique_indices")
    _unbatched_index_ndim: ClassVar[int]

    @property
    def n_batch(self) -> int:
        if (count := len(self.indices.shape) - self._unbatched_index_ndim) < 0:
            raise make_error(
                ValueError,
                f"Only a batch axis of a {type(self).__name__} array can be mapped, but n_batch=0.",
                fix="Create the array with n_batch=1.",
            )
        return count

    def _check_mapped_axis(self, axis: int) -> None:
        """Raise unless `vmap` can map `axis`. Only batch axes are the same in every leaf."""
        if not 0 <= axis < self.n_batch:
            message = f"vmap can map only a batch axis, but got axis {axis} with n_batch="
            raise make_error(ValueError, f"{message}{self.n_batch}.")

    @property
    def n_sparse(self) -> int:
        return len(self._sparse_shape)

    @property
    def n_dense(self) -> int:
        return len(self.data.shape) - self.n_batch - 1

    @property
    def nse(self) -> int:
        """The number of stored entries per batch element, including padding."""
        return self.data.shape[self.n_batch]

    @property
    def shape(self) -> Shape:
        shape, n_batch = self.data.shape, self.n_batch
        return (*shape[:n_batch], *self._sparse_shape, *shape[n_batch + 1 :])

    def _describe_layout(self) -> str:
        counts = {"n_batch": self.n_batch, "n_dense": self.n_dense}
        return ", ".join([f"nse={self.nse}", *(f"{k}={n}" for k, n in counts.items() if n)])


def replace_data[S: JAXSparse](mat: S, data: Array) -> S:
    """Return `mat` with the values `data`."""
    (_, *index_arrays), static_values = mat.tree_flatten()
    return mat.tree_unflatten(static_values, (data, *index_arrays))


def is_sparse(x: object) -> bool:
    return isinstance(x, JAXSparse)


def split_shape(shape: Sequence[int], n_batch: int, n_dense: int) -> tuple[Shape, Shape, Shape]:
    """Return the batch, sparse and dense parts of `shape`."""
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > len(shape):
        raise make_error(
            ValueError,
            f"n_batch={n_batch} and n_dense={n_dense} must be non-negative, and sum to at most "
            f"the rank of shape {tuple(shape)}.",
        )
    shape, dense_start = tuple(shape), len(shape) - n_dense
    return shape[:n_batch], shape[n_batch:dense_start], shape[dense_start:]
