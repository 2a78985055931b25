"""Conversion between BCOO arrays and dense or SciPy arrays."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core.array import Array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape
from pullback.experimental.sparse.base import JAXSparse, replace_data, split_shape
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.duplicates import zero_repeated_entries
from pullback.experimental.sparse.entries import Entries, find_true_indices, resolve_nse, sum_at
from pullback.experimental.sparse.layout import bcoo_update_layout
from pullback.primitives.shapes import reshape
from pullback.typing import ArrayLike


def resolve_index_dtype(index_dtype: DTypeLike) -> DType:
    dtype = jnp.result_type(np.int32 if index_dtype is None else index_dtype)
    if dtype.kind not in "iu":
        raise make_error(TypeError, f"index_dtype must be an integer dtype, but is {dtype}.")
    return dtype


def unravel_coordinates(flat_index: Array, shape: Shape) -> list[Array]:
    """Return the index along each axis of `shape`, for the row-major `flat_index`."""
    coordinates = []
    for size in shape[::-1]:
        coordinates.append(flat_index % max(size, 1))
        flat_index //= max(size, 1)
    return coordinates[::-1]


def bcoo_todense(mat: BCOO) -> Array:
    """`mat` as a dense array."""
    entries = Entries.from_bcoo(mat)
    return sum_at(entries.data, entries.list_all_coordinates(), mat.shape)


def todense(arr: JAXSparse | ArrayLike) -> Array:
    """`arr`, which is dense or in any sparse format, as a dense array."""
    return bcoo_todense(arr.to_bcoo()) if isinstance(arr, JAXSparse) else jnp.asarray(arr)


def bcoo_fromdense(
    mat: ArrayLike, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0,
    index_dtype: DTypeLike = np.int32,
) -> BCOO:  # fmt: skip
    """The non-zero elements of `mat`, padded or truncated to `nse`, which `jit` requires."""
    x = jnp.asarray(mat)
    batch_shape, sparse_shape, _ = split_shape(x.shape, n_batch, n_dense)
    is_nonzero = jnp.any(x, tuple(range(x.ndim - n_dense, x.ndim)))
    is_nonzero = reshape(is_nonzero, (*batch_shape, math.prod(sparse_shape)))
    flat_index, is_stored = find_true_indices(is_nonzero, resolve_nse(nse, is_nonzero))
    coordinates = unravel_coordinates(flat_index, sparse_shape)
    entries = Entries(x, coordinates, is_stored, sparse_shape, resolve_index_dtype(index_dtype))
    return replace(entries, data=entries.extract_values(x)).to_bcoo(True, True)


def bcoo_from_scipy_sparse(
    mat: Any, *, index_dtype: DTypeLike = None, n_dense: int = 0, n_batch: int = 0
) -> BCOO:
    """The SciPy sparse array or matrix `mat`, with its entries in their stored order."""
    coo, dtype = mat.tocoo(), resolve_index_dtype(index_dtype)
    if max(coo.shape) > np.iinfo(dtype).max:
        raise make_error(ValueError, f"index_dtype={dtype} cannot index the shape {coo.shape}.")
    result = BCOO(
        (coo.data, np.stack(coo.coords, -1, dtype=dtype, casting="unsafe")), shape=coo.shape
    )
    return bcoo_update_layout(result, n_batch=n_batch, n_dense=n_dense, on_inefficient=None)


def to_scipy_sparse(mat: JAXSparse) -> Any:
    """`mat` as a SciPy `csr_array` if it is a matrix, and otherwise as a `coo_array`."""
    import scipy.sparse

    bcoo = mat.to_bcoo()
    if bcoo.n_batch or bcoo.n_dense:
        bcoo = bcoo_update_layout(bcoo, n_batch=0, n_dense=0, on_inefficient=None)
    indices, shape = np.asarray(bcoo.indices), np.array(bcoo.shape)
    is_stored = ((indices >= -shape) & (indices < shape)).all(1)
    coordinates = tuple(indices[is_stored, axis] % size for axis, size in enumerate(shape))
    coo = scipy.sparse.coo_array((np.asarray(bcoo.data)[is_stored], coordinates), shape=bcoo.shape)
    return coo.tocsr() if coo.ndim == 2 else coo


def bcoo_extract(sparr: BCOO, arr: ArrayLike, *, assume_unique: bool | None = None) -> BCOO:
    """The elements of the dense `arr` at the indices of `sparr`.

    Unless `assume_unique`, by default `sparr.unique_indices`, a repeated index gets the value 0.
    """
    x, entries = jnp.asarray(arr), Entries.from_bcoo(sparr)
    if x.shape != sparr.shape:
        message = f"bcoo_extract requires `arr` to have the shape of {sparr}."
        raise make_error(ValueError, message, describe_operand(x, "arr"))
    data = entries.extract_values(x)
    if not (sparr.unique_indices if assume_unique is None else assume_unique):
        data = zero_repeated_entries(replace(entries, data=data))
    return replace_data(sparr, data)
