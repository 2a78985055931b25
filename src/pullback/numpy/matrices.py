"""Diagonals and triangles."""

import builtins
import math
from typing import Any

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tracing import Tracer
from pullback.core.types import as_axes, as_integer, as_shape
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.conventions import reject_inplace, reject_out
from pullback.numpy.creation import asarray, resolve_dtype_or_default
from pullback.numpy.indexing import Selection, read_selection
from pullback.numpy.reductions import sum
from pullback.numpy.shapes import moveaxis, ravel, require_min_ndim
from pullback.numpy.take_put import repeat_cyclically
from pullback.numpy.updates import write_selection
from pullback.placement import add_device_keyword
from pullback.primitives.elementwise import convert, where
from pullback.primitives.shapes import iota, reshape
from pullback.primitives.slices import pad_to_ranges

__all__ = [
    "diag", "diagflat", "diagonal", "eye", "fill_diagonal", "identity", "trace", "tri", "tril",
    "triu",
]  # fmt: skip


def _compute_diagonal_offsets(rows: int, columns: int | None, k: ArrayLike = 0) -> Array:
    """Return `column - describe_operand - k` for each element of a `rows` by `columns` matrix."""
    rows, columns = as_shape((rows, rows if columns is None else columns))
    offset = as_array(k)
    if offset.ndim or offset.dtype.kind not in "iu":
        raise make_error(
            ValueError, "The diagonal k must be an integer scalar.", describe_operand(offset, "k")
        )
    distance = iota(columns, 1, 2) - iota(rows, 0, 2)
    return distance if isinstance(k, int) and k == 0 else distance - convert(offset, distance.dtype)


@add_device_keyword
def eye(
    N: int, M: int | None = None, k: ArrayLike = 0, dtype: DTypeLike = None, *, device: Any = None
) -> Array:
    """A matrix with ones on the diagonal `k`, and zeros elsewhere."""
    return convert(_compute_diagonal_offsets(N, M, k) == 0, resolve_dtype_or_default(dtype))


def identity(n: int, dtype: DTypeLike = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: ArrayLike = 0, dtype: DTypeLike = None) -> Array:
    """A matrix with ones on and below the diagonal `k`, and zeros elsewhere."""
    return convert(_compute_diagonal_offsets(N, M, k) <= 0, resolve_dtype_or_default(dtype))


@cache_trace
def tril(m: ArrayLike, k: ArrayLike = 0) -> Array:
    """`m` with zeros above the diagonal `k` of its last two axes."""
    x = require_min_ndim("tril", m, 2)
    return where(_compute_diagonal_offsets(x.shape[-2], x.shape[-1], k) <= 0, x, 0)


@cache_trace
def triu(m: ArrayLike, k: ArrayLike = 0) -> Array:
    """`m` with zeros below the diagonal `k` of its last two axes."""
    x = require_min_ndim("triu", m, 2)
    return where(_compute_diagonal_offsets(x.shape[-2], x.shape[-1], k) >= 0, x, 0)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements whose index on `axis2` is that on `axis1` plus `offset`, as the last axis."""
    x, offset = require_min_ndim("diagonal", a, 2), as_integer(offset)
    starts = dict(zip(as_axes((axis1, axis2), x.ndim), (max(-offset, 0), max(offset, 0))))
    steps = iota(max(min(x.shape[axis] - start for axis, start in starts.items()), 0))
    index_arrays = {axis: steps + start if start else steps for axis, start in starts.items()}
    entries = [index_arrays.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    result = read_selection(x, Selection(x.shape, entries, steps.shape, x.ndim - 2))
    known = getattr(x, "known_sum", None)
    is_trailing = not offset and {*starts} == {x.ndim - 2, x.ndim - 1}
    if known and known.is_trace and is_trailing and x.shape[-2:] == (known.term_count,) * 2:
        assert isinstance(result, Tracer)
        result.known_sum = known._replace(is_trace=False)
    return result


def trace(
    a: ArrayLike, offset: ArrayLike = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None,
    out: None = None,
) -> Array:  # fmt: skip
    """The sum along a diagonal."""
    reject_out("trace", out)
    x = require_min_ndim("trace", a, 2)
    if isinstance(offset, int):
        return sum(diagonal(x, offset, axis1, axis2), -1, dtype)
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    return sum(
        x, (-2, -1), dtype, where=_compute_diagonal_offsets(x.shape[-2], x.shape[-1], offset) == 0
    )


def diag(v: ArrayLike, k: int = 0) -> Array:
    """The diagonal `k` of a matrix, or the matrix that has a vector as that diagonal."""
    x = as_array(v, "diag")
    if x.ndim not in (1, 2):
        message = "diag needs a vector or a matrix."
        fix = "For a stack of them, use vmap(jnp.diag)."
        raise make_error(ValueError, message, describe_operand(x, "the array"), fix=fix)
    return diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """The matrix that has the elements of `v` as its diagonal `k`, and zeros elsewhere."""
    x, k = ravel(v), as_integer(k)
    size, first = x.size + abs(k), max(k, 0)
    return where(
        _compute_diagonal_offsets(size, size, k) == 0,
        pad_to_ranges(x, [range(first, first + x.size)], (size,)),
        0,
    )


def fill_diagonal(
    a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True
) -> Array:
    """`a` with `val`, repeated as needed, on its main diagonal. It needs `inplace=False`."""
    reject_inplace("fill_diagonal", inplace)
    x = require_min_ndim("fill_diagonal", a, 2)
    if x.ndim > 2 and len(set(x.shape)) > 1:
        message = "Beyond 2 dimensions, fill_diagonal needs all axes to have one size."
        raise make_error(ValueError, message, describe_operand(x, "the array"))
    step = builtins.sum(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    flat_indices = range(0, x.size, step)[: None if wrap else min(x.shape)]
    values = repeat_cyclically(asarray(val, x.dtype), len(flat_indices))
    return reshape(
        write_selection("set", ravel(x), Selection((x.size,), [flat_indices]), values), x.shape
    )
