"""Evenly spaced numbers, and grids of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import index_exp, s_

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, from_numpy
from pullback.core.concretization import TO_INDEX
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import ConcretizationTypeError, describe_operand, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import replace_item
from pullback.core.types import as_axis, as_integer, as_shape
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.creation import asarray, resolve_dtype_or_default
from pullback.numpy.elementwise import floor, log10, power, sign
from pullback.numpy.joining import concatenate, stack
from pullback.numpy.scalar_types import result_type
from pullback.numpy.shapes import broadcast_arrays, moveaxis
from pullback.numpy.validation import require_choice
from pullback.placement import add_device_keyword
from pullback.primitives.elementwise import convert
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import expand_dims, iota, reshape

__all__ = [
    "arange", "c_", "geomspace", "index_exp", "indices", "ix_", "linspace", "logspace", "meshgrid",
    "mgrid", "ogrid", "r_", "s_",
]  # fmt: skip


def _as_python_number(x: Any) -> Any:
    """Return the scalar `x` as a Python number."""
    if type(x) in (int, float):
        return x
    values = np.asarray(
        x.concretize(ConcretizationTypeError, TO_INDEX) if isinstance(x, Array) else x
    )
    if values.ndim:
        raise make_error(
            ValueError, "arange needs scalars.", describe_operand(asarray(x), "its argument")
        )
    return values.item()


@add_device_keyword
@cache_trace
def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: DTypeLike = None, *, device: Any = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The numbers from `start` up to but excluding `stop`. The arguments cannot be traced."""
    args = [x for x in (start, stop, step) if x is not None]
    start, stop = (
        (0, _as_python_number(start))
        if stop is None
        else (_as_python_number(start), _as_python_number(stop))
    )
    step = 1 if step is None else _as_python_number(step)
    dtype = result_type(*args) if dtype is None else resolve_dtype(dtype)
    if step == 0:
        raise make_error(ZeroDivisionError, "The step of arange cannot be zero.")
    if dtype.kind in "iu" and all(isinstance(n, int) for n in (start, stop, step)):
        numbers = range(start, stop, step)
        if numbers:
            asarray([numbers[0], numbers[-1]], dtype)  # This raises if they do not fit.
        x = iota(len(numbers), dtype=dtype)
        x = x if step == 1 else x * np.array(step).astype(dtype)
        return x + start if start and numbers else x
    if (start, step) == (0, 1) and not isinstance(stop, complex):
        return iota(max(math.ceil(stop), 0), dtype=dtype)
    return from_numpy(np.arange(start, stop, step, dtype=dtype), dtype)


def _promote_endpoints(
    function_name: str, start: ArrayLike, stop: ArrayLike, dtype: DTypeLike
) -> list[Array]:
    """Broadcast `start` and `stop`, in a dtype at least as precise as the result's."""
    if dtype is None:
        return broadcast_arrays(*promote(function_name, start, stop, inexact=True))
    result_dtype = dtypes.to_inexact(resolve_dtype(dtype))
    min_precision = np.zeros((), dtypes.get_compute_dtype(result_dtype))
    return broadcast_arrays(*promote(function_name, start, stop, min_precision)[:2])


@add_device_keyword
@cache_trace
def linspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, retstep: bool = False,
    dtype: DTypeLike = None, axis: int = 0, *, device: Any = None,
) -> Any:  # fmt: skip
    """`num` evenly spaced numbers from `start` to `stop`; with `retstep`, their spacing too."""
    num = as_integer(num)
    if num < 0:
        raise make_error(ValueError, f"The number of samples must be non-negative, but is {num}.")
    first, last = _promote_endpoints("linspace", start, stop, dtype)
    dtype = first.dtype if dtype is None else resolve_dtype(dtype)
    interval_count, axis = num - bool(endpoint), as_axis(axis, first.ndim + 1)
    steps = convert(iota(num, axis, first.ndim + 1), first.dtype)
    low, high = (expand_dims(x, [axis]) if x.ndim else x for x in (first, last))
    if dtypes.is_inexact(dtype):
        fraction = steps / max(interval_count, 1)
        points = low * (1 - fraction) + high * fraction  # Exact at both endpoints.
    else:
        points = floor(low + steps * (high - low) / max(interval_count, 1))  # Exact at integers.
    points = convert(points, dtype)
    return (
        (points, (last - first) / (interval_count if interval_count > 0 else math.nan))
        if retstep
        else points
    )


@add_device_keyword
@cache_trace
def logspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, base: ArrayLike = 10.0,
    dtype: DTypeLike = None, axis: int = 0, *, device: Any = None,
) -> Array:  # fmt: skip
    """`base` to the powers `linspace(start, stop, num)`."""
    first, last = _promote_endpoints("logspace", start, stop, dtype)
    if as_array(base, "logspace").ndim:
        first, last, base = broadcast_arrays(first, last, base)
        base = expand_dims(base, [as_axis(axis, first.ndim + 1)])
    return asarray(power(base, linspace(first, last, num, endpoint, axis=axis)), dtype)


@add_device_keyword
@cache_trace
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True,
    dtype: DTypeLike = None, axis: int = 0, *, device: Any = None,
) -> Array:  # fmt: skip
    """`num` numbers from `start` to `stop`, each the same multiple of the one before."""
    first, last = _promote_endpoints("geomspace", start, stop, dtype)
    phase = sign(first)
    points = phase[None] * logspace(log10(first / phase), log10(last / phase), num, endpoint)
    return asarray(moveaxis(points, 0, axis), dtype)


def _make_grid(vectors: Sequence[Array], axes: Sequence[int], sparse: bool) -> list[Array]:
    """Reshape each of `vectors` to lie along its entry of `axes`; broadcast unless `sparse`."""
    ones = (1,) * len(vectors)
    reshaped = [reshape(x, replace_item(ones, axis, x.size)) for x, axis in zip(vectors, axes)]
    return reshaped if sparse else broadcast_arrays(*reshaped)


def _as_vectors(function_name: str, args: Sequence[ArrayLike]) -> list[Array]:
    vectors = [as_array(x, function_name) for x in args]
    for x in vectors:
        if x.ndim != 1:
            raise make_error(
                ValueError,
                f"{function_name} needs 1-dimensional arrays.",
                describe_operand(x, "its argument"),
            )
    return vectors


def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Array]:
    """The coordinates of a grid. With "xy" indexing the first two axes are exchanged."""
    require_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    return _make_grid(_as_vectors("meshgrid", xi), axes, sparse)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """An index that selects every combination of the given indices, or masks, along each axis."""
    vectors = [x.nonzero()[0] if x.dtype.kind == "b" else x for x in _as_vectors("ix_", args)]
    vectors = [x if x.size else asarray(x, int) for x in vectors]
    return tuple(_make_grid(vectors, range(len(args)), sparse=True))


def indices(dimensions: Sequence[int], dtype: DTypeLike = None, sparse: bool = False) -> Any:
    """The index along each axis of every element of a grid: stacked, or a tuple if `sparse`."""
    dtype = resolve_dtype_or_default(dtype, int)
    grid = meshgrid(
        *[iota(n, dtype=dtype) for n in as_shape(dimensions)], sparse=sparse, indexing="ij"
    )
    return tuple(grid) if sparse else stack(grid) if grid else asarray([], dtype)


def _expand_slice(span: slice) -> Array:
    """Return the numbers in `span`. An imaginary step is a count, and includes the stop."""
    start = 0 if span.start is None else span.start
    if isinstance(span.step, complex):
        return as_array(linspace(start, span.stop, int(abs(span.step))))
    return arange(start, span.stop, span.step)


class _Grid:
    """The type of `mgrid` and `ogrid`, which map slices to a stacked or sparse coordinate grid."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _expand_slice(key)
        if not key:
            return [] if self.sparse else arange(0)
        grid = meshgrid(
            *promote("mgrid", *map(_expand_slice, key)), sparse=self.sparse, indexing="ij"
        )
        return grid if self.sparse else stack(grid)


class _AxisConcatenator:
    """The type of `r_` and `c_`, which concatenate the slices, scalars and arrays in an index.

    A leading string "axis,ndmin,offset" gives the concatenation axis, the minimum rank, and the
    offset of an array's axes among the added ones. "r" and "c" request a row or a column.
    """

    def __init__(self, *defaults: int) -> None:
        self.defaults = defaults

    def __getitem__(self, key: Any) -> Array:
        items = list(key) if isinstance(key, tuple) else [key]
        directive = items.pop(0) if isinstance(items[0], str) else ""
        try:
            options = [] if directive in ("", "r", "c") else list(map(int, directive.split(",")))
            axis, ndmin, axis_offset = *options, *self.defaults[len(options) :]
        except ValueError:
            raise make_error(
                ValueError, f"Could not understand the directive {directive!r}."
            ) from None
        parts = []
        for item in items:
            x = _expand_slice(item) if isinstance(item, slice) else asarray(item)
            added_ndim = max(ndmin - x.ndim, 0)
            before = axis_offset % (added_ndim + 1)
            parts.append(reshape(x, (1,) * before + x.shape + (1,) * (added_ndim - before)))
        joined = concatenate(parts, axis)
        if directive in ("r", "c") and joined.ndim == 1:
            return expand_dims(joined, [int(directive == "c")])
        return joined


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _AxisConcatenator(0, 1, -1), _AxisConcatenator(-1, 2, 0)
