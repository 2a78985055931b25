"""Empty, identity and random sparse arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import random
from pullback.core.array import Array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.experimental.sparse.base import JAXSparse, split_shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.bcsr import BCSR
from pullback.experimental.sparse.conversion import resolve_index_dtype, unravel_coordinates
from pullback.experimental.sparse.duplicates import bcoo_sort_indices
from pullback.experimental.sparse.entries import Entries
from pullback.experimental.sparse.layout import bcoo_update_layout
from pullback.experimental.sparse.matrices import COO, CSC, CSR
from pullback.transforms.vmap import vmap

_FORMATS: dict[str, type[JAXSparse]] = {
    "bcoo": BCOO, "bcsr": BCSR, "coo": COO, "csr": CSR, "csc": CSC,
}  # fmt: skip


def _get_format(name: str) -> type[JAXSparse]:
    if name not in _FORMATS:
        raise make_error(ValueError, f"sparse_format must be in {list(_FORMATS)}, but is {name!r}.")
    return _FORMATS[name]


def empty(
    shape: Sequence[int], dtype: DTypeLike = None, index_dtype: DTypeLike = "int32",
    sparse_format: str = "bcoo", *, n_batch: int = 0, n_dense: int = 0, nse: int = 0,
) -> Any:  # fmt: skip
    """A sparse array of zeros, whose `nse` entries are all padding."""
    batch_shape, sparse_shape, dense_shape = split_shape(shape, n_batch, n_dense)
    entry_shape = (*batch_shape, nse)
    entries = Entries(
        jnp.zeros(entry_shape + dense_shape, dtype),
        [jnp.zeros(entry_shape, np.int32)] * len(sparse_shape),
        jnp.zeros(entry_shape, bool),
        sparse_shape,
        resolve_index_dtype(index_dtype),
    )
    return _get_format(sparse_format).from_bcoo(entries.to_bcoo(True, bool(sparse_shape)))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = None,
    index_dtype: DTypeLike = "int32", sparse_format: str = "bcoo", *, n_batch: int = 0,
    n_dense: int = 0,
) -> Any:  # fmt: skip
    """A sparse matrix of `N` rows and `M` columns, with ones on the diagonal `k`."""
    shape = N, N if M is None else M
    split_shape(shape, n_batch, n_dense)  # It validates the counts.
    is_row_batched = n_batch > 0  # Then each row has one entry, which may be padding.
    rows = jnp.arange(N) if is_row_batched else jnp.arange(max(-k, 0), min(N, shape[1] - k))
    columns = rows + k
    entries = Entries(
        jnp.ones(rows.shape, dtype),
        [columns] if is_row_batched else [rows, columns],
        (columns >= 0) & (columns < shape[1]),
        shape[is_row_batched:],
        resolve_index_dtype(index_dtype),
    )
    mat = (entries.reshape_entries((N, 1)) if is_row_batched else entries).to_bcoo(True, True)
    mat = bcoo_update_layout(mat, n_batch=n_batch, n_dense=n_dense, on_inefficient=None)
    return _get_format(sparse_format).from_bcoo(mat)


def random_bcoo(
    key: Array, shape: Sequence[int], *, dtype: DTypeLike = float, indices_dtype: DTypeLike = None,
    nse: float = 0.2, n_batch: int = 0, n_dense: int = 0, unique_indices: bool = True,
    sorted_indices: bool = False, generator: Callable[..., Array] = random.uniform, **kwds: Any,
) -> BCOO:  # fmt: skip
    """A BCOO array with uniformly random indices, and values from `generator(key, **kwds)`.

    An `nse` between 0 and 1 is a fraction of the elements of the sparse axes.
    """
    batch_shape, sparse_shape, dense_shape = split_shape(shape, n_batch, n_dense)
    size = math.prod(sparse_shape)
    if not 0 <= nse <= size:
        raise make_error(ValueError, f"nse must be between 0 and {size}, but is {nse}.")
    nse = math.ceil(nse * size) if nse < 1 else int(nse)
    data_key, index_key = random.split(key)
    data = generator(data_key, shape=(*batch_shape, nse, *dense_shape), dtype=dtype, **kwds)
    flat_index = vmap(lambda key: random.choice(key, size, (nse,), replace=not unique_indices))(
        random.split(index_key, math.prod(batch_shape))
    ).reshape((*batch_shape, nse))
    mat = Entries(
        data,
        unravel_coordinates(flat_index, sparse_shape),
        jnp.ones(flat_index.shape, bool),
        sparse_shape,
        resolve_index_dtype(int if indices_dtype is None else indices_dtype),
    ).to_bcoo(unique_indices=unique_indices)
    return bcoo_sort_indices(mat) if sorted_indices else mat
