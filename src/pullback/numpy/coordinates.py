"""Indices of diagonals and triangles, and conversion to and from flat indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, from_numpy
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.types import as_integer, as_shape
from pullback.numpy.conventions import set_public_name
from pullback.numpy.creation import asarray, ones, zeros
from pullback.numpy.filtering import nonzero
from pullback.numpy.logic import clip, where
from pullback.numpy.scalar_types import result_type
from pullback.numpy.validation import require_choice
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import iota

__all__ = [
    "diag_indices", "diag_indices_from", "mask_indices", "ravel_multi_index", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip

Coordinates = tuple[Array, ...]


def diag_indices(n: int, ndim: int = 2) -> Coordinates:
    """The index of the main diagonal of an array of `ndim` axes, each of size `n`."""
    if as_integer(n) < 0 or as_integer(ndim) < 0:
        raise make_error(
            ValueError, f"diag_indices needs sizes from 0, but got n={n} and ndim={ndim}."
        )
    return (iota(as_integer(n), dtype=dtypes.get_default_dtype(int)),) * ndim


def diag_indices_from(arr: ArrayLike) -> Coordinates:
    """The index of the main diagonal of `arr`."""
    x = as_array(arr, "diag_indices_from")
    if x.ndim < 2 or len(set(x.shape)) > 1:
        message = "diag_indices_from needs two or more axes, all of one size."
        raise make_error(ValueError, message, describe_operand(x, "the array"))
    return diag_indices(len(x), x.ndim)


def _define_triangle_indices(name: str, side: str) -> tuple[Callable[..., Coordinates], ...]:
    def compute_from_size(n: int, k: int = 0, m: int | None = None) -> Coordinates:
        rows, columns = as_shape((n, n if m is None else m))
        index_arrays = getattr(np, name)(rows, as_integer(k), columns)
        return tuple(from_numpy(indices, dtypes.get_default_dtype(int)) for indices in index_arrays)

    def compute_from_array(arr: ArrayLike, k: int = 0) -> Coordinates:
        x = as_array(arr, f"{name}_from")
        if x.ndim != 2:
            raise make_error(
                ValueError, f"{name}_from needs a matrix.", describe_operand(x, "the array")
            )
        return compute_from_size(x.shape[0], k, x.shape[1])

    doc = f"The index of the elements on and {side} diagonal `k` of"
    return (
        set_public_name(name, compute_from_size, f"{doc} an `n` by `m` matrix."),
        set_public_name(f"{name}_from", compute_from_array, f"{doc} `arr`."),
    )


tril_indices, tril_indices_from = _define_triangle_indices("tril_indices", "below")
triu_indices, triu_indices_from = _define_triangle_indices("triu_indices", "above")


def mask_indices(
    n: int, mask_func: Callable[[Array, int], Array], k: int = 0, *, size: int | None = None
) -> Coordinates:
    """The index of the elements of an `n` by `n` matrix that `mask_func`, such as `triu`, keeps."""
    return nonzero(mask_func(ones((n, n)), k), size=size)


def _as_integer_array(function_name: str, indices: ArrayLike) -> Array:
    x = as_array(indices, function_name)
    if x.dtype.kind not in "iu":
        raise make_error(
            TypeError,
            f"{function_name} needs integer positions.",
            describe_operand(x, "the positions"),
        )
    return x


def unravel_index(indices: ArrayLike, shape: Sequence[ArrayLike] | int) -> Coordinates:
    """The coordinates in an array of `shape` of the flat `indices`.

    Negative indices count from the end. One out of range raises; under `import jax` it is clamped.
    """
    flat = _as_integer_array("unravel_index", indices)
    sizes: list[Any] = list(shape) if np.iterable(shape) else [shape]
    wide = convert(flat, dtypes.int32) if flat.dtype.itemsize < 4 else flat
    quotient, coordinates = wide, []
    for size in reversed(sizes):
        coordinates.append(quotient % size)
        quotient = quotient // size
    above, below = quotient > 0, (quotient < -1 if quotient.dtype.kind == "i" else quotient < 0)
    if active.settings.check_bounds:
        message = f"Index {{}} is out of bounds for the shape {shape}."
        fix = "Clip it first, if that is what you want."
        coordinates = [
            check_value(i, above | below, flat, error_type=IndexError, message=message, fix=fix)
            for i in coordinates
        ]
    clamped = [where(above, n - 1, where(below, 0, i)) for i, n in zip(coordinates[::-1], sizes)]
    max_index = np.iinfo(flat.dtype).max
    if wide is not flat and all(isinstance(n, Array) or n - 1 <= max_index for n in sizes):
        return tuple(convert(i, flat.dtype) for i in clamped)
    return tuple(clamped)


def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Sequence[int], mode: str = "raise", order: str = "C", *,
    dtype: DTypeLike = None,
) -> Array:  # fmt: skip
    """The inverse of `unravel_index`. Unlike in JAX, the mode "raise" works under `jit` too."""
    function_name, sizes = "ravel_multi_index", as_shape(dims)
    require_choice(function_name, "mode", mode, ("raise", "clip", "wrap", "ignore"))
    require_choice(function_name, "order", order, "CF")
    if len(multi_index) != len(sizes):
        message = (
            f"{function_name} needs a position for each axis of {sizes}, but got "
            f"{len(multi_index)}."
        )
        raise make_error(ValueError, message)
    coordinates = [_as_integer_array(function_name, coordinate) for coordinate in multi_index]
    if dtype is None:  # The dtype of the coordinates, widened if the flat indices exceed it.
        dtype = result_type(int, *coordinates)
        if dtype.kind in "iu" and math.prod(sizes) - 1 > np.iinfo(dtype).max:
            dtype = dtype if dtype.itemsize >= 4 else dtypes.int32
    flat = zeros((), dtype)
    if flat.dtype.kind not in "iu":
        raise make_error(
            ValueError, f"{function_name} needs an integer dtype, but got {flat.dtype}."
        )
    if math.prod(sizes) - 1 > np.iinfo(flat.dtype).max:
        message = f"Positions in an array of shape {sizes} do not fit in {flat.dtype}."
        raise make_error(ValueError, message, fix="Pass dtype='int64'.")
    result_dtype = flat.dtype
    flat = convert(flat, dtypes.int32) if result_dtype.itemsize < 4 else flat  # Sizes must fit.
    for coordinate, size in list(zip(coordinates, sizes))[:: 1 if order == "C" else -1]:
        i = asarray(coordinate, flat.dtype)
        if mode == "raise":
            message = (
                f"Index {{}} is out of bounds for an axis of size {size}, in the shape {sizes}."
            )
            fix = "Pass mode='clip' or mode='wrap', if that is what you want."
            i = check_value(
                i, (i < 0) | (i >= size), i, error_type=ValueError, message=message, fix=fix
            )
        flat = flat * size + (
            i % size if mode == "wrap" else clip(i, 0, size - 1) if mode == "clip" else i
        )
    return convert(flat, result_dtype)
