"""The indices at which a condition holds, and the elements at those indices.

The result size depends on values, so under `jit` or `vmap` these functions need `size`: the result
is truncated to it, or padded with `fill_value`.
"""

from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Concrete, Values, as_array, from_numpy
from pullback.core.errors import ConcretizationTypeError, describe_operand, make_error
from pullback.core.types import ArrayType, as_integer
from pullback.numpy.conventions import reject_inplace, reject_out
from pullback.numpy.creation import asarray
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.joining import stack
from pullback.numpy.logic import as_bool_array
from pullback.numpy.shapes import ravel, resolve_axis_or_ravel
from pullback.numpy.validation import require_vectors
from pullback.primitives.elementwise import convert, select, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import Cumulative, reduce
from pullback.primitives.shapes import full, iota, reshape

__all__ = ["argwhere", "compress", "extract", "flatnonzero", "nonzero", "place"]


def get_concrete_values(
    function_name: str, x: Array, fix: str = "Call it outside jit and vmap."
) -> Values:
    """Return the values of `x`, which determine a result's size. Raise if `x` is traced."""
    if not isinstance(x, Concrete):
        message = (
            f"The size of the result of {function_name} depends on values, which are being traced."
        )
        raise make_error(ConcretizationTypeError, message, fix=fix)
    return x.values


def rank_true_elements(mask: Array) -> Array:
    """Return, for each true element of the vector `mask`, the number of true ones before it."""
    return Cumulative("add", 0)(convert(mask, dtypes.get_default_dtype(int))) - 1


def find_true_indices(function_name: str, mask: Array, size: int | None) -> Array:
    """Return the indices at which the vector `mask` is true, padded to `size` with `mask.size`."""
    dtype = dtypes.get_default_dtype(int)
    if size is None and mask.is_committed:
        size = int(reduce("add", convert(mask, dtypes.int64), [0]))
    if size is None:
        fix = "Pass size=, the most results there can be; or keep the shape with where(c, x, y)."
        return from_numpy(np.flatnonzero(get_concrete_values(function_name, mask, fix)), dtype)
    if (size := as_integer(size)) < 0:
        raise make_error(ValueError, f"{function_name} cannot give a result of size {size}.")
    padding = full(ArrayType((size,), dtype), mask.size)
    return Scatter("set", (0,))(
        padding, iota(mask.size, 0, 2, dtype), where(mask, rank_true_elements(mask), -1)
    )


def gather_padded(x: Array, indices: Array, fill_value: ArrayLike | None, axis: int = 0) -> Array:
    """Gather `x` at the result of `find_true_indices`. Pad with `fill_value` or the first slice."""
    gathered = gather_along_axis(x, axis, indices)
    if not indices.size:
        return gathered
    padding = gathered[:1] if fill_value is None else asarray(fill_value, x.dtype)
    is_valid = reshape(indices < x.shape[axis], indices.shape + (1,) * (x.ndim - axis - 1))
    return select(is_valid, gathered, padding)


def _find_coordinates(
    function_name: str, mask: Array, size: int | None, fill_value: Any
) -> tuple[Array, ...]:
    flat = find_true_indices(function_name, ravel(mask), size)
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * mask.ndim
    if len(fills) != mask.ndim or any(np.ndim(fill) for fill in fills):
        message = (
            f"{function_name} needs a scalar fill_value, or a tuple of one an axis, not "
            f"{fill_value}."
        )
        raise make_error(ValueError, message, describe_operand(mask, "the array"))
    remainders, quotient = [], flat
    for extent in mask.shape[:0:-1]:
        remainders.append(quotient % extent)
        quotient = quotient // extent
    coordinates = (quotient, *remainders[::-1])
    if size is None:
        return coordinates
    return tuple(
        select(flat < mask.size, coordinate, asarray(0 if fill is None else fill, flat.dtype))
        for coordinate, fill in zip(coordinates, fills)
    )


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """The indices of the nonzero elements, as one array for each axis."""
    mask = as_bool_array("nonzero", a)
    if not mask.ndim:
        message = "nonzero needs an array that has axes."
        raise make_error(
            ValueError, message, describe_operand(a, "the array"), fix="Apply atleast_1d first."
        )
    return _find_coordinates("nonzero", mask, size, fill_value)


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The indices in `a.ravel()` of the nonzero elements."""
    return _find_coordinates(
        "flatnonzero", ravel(as_bool_array("flatnonzero", a)), size, fill_value
    )[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The indices of the nonzero elements, as one row for each element."""
    mask = as_bool_array("argwhere", a)
    if not mask.ndim:
        return argwhere(mask[None], size=size, fill_value=fill_value)[:, :0]
    return stack(_find_coordinates("argwhere", mask, size, fill_value), 1)


def compress(
    condition: ArrayLike, a: ArrayLike, axis: int | None = None, *, size: int | None = None,
    fill_value: ArrayLike = 0, out: None = None,
) -> Array:  # fmt: skip
    """The slices of `a` along `axis` for which the vector `condition` holds."""
    reject_out("compress", out)
    mask, (x, axis) = (
        as_bool_array("compress", condition),
        resolve_axis_or_ravel("compress", a, axis),
    )
    require_vectors("compress", condition=mask)
    length = x.shape[axis]
    if mask.size > length and (not isinstance(mask, Concrete) or mask.values[length:].any()):
        message = f"The condition goes past the end of axis {axis}."
        raise make_error(
            ValueError,
            message,
            describe_operand(mask, "the condition"),
            describe_operand(x, "the array"),
        )
    indices = find_true_indices("compress", mask, size)
    return gather_padded(x, where(indices < mask.size, indices, length), fill_value, axis)


def extract(
    condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0
) -> Array:
    """The elements of `arr` for which `condition` holds, as a vector."""
    return compress(
        ravel(as_bool_array("extract", condition)), arr, size=size, fill_value=fill_value
    )


def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """A copy of `arr` with the elements of `vals`, repeated cyclically, where `mask` is true."""
    reject_inplace("place", inplace)
    x, flat_mask = as_array(arr, "place"), ravel(as_bool_array("place", mask))
    values = ravel(convert(as_array(vals, "place"), x.dtype))
    if flat_mask.size != x.size or not values.size:
        message = "place needs a mask of the array's size, and at least one value."
        rows = (
            describe_operand(x, "the array"),
            describe_operand(flat_mask, "the mask"),
            describe_operand(values, "the values"),
        )
        raise make_error(ValueError, message, *rows)
    return reshape(
        select(
            flat_mask,
            gather_along_axis(values, 0, rank_true_elements(flat_mask) % values.size),
            ravel(x),
        ),
        x.shape,
    )
