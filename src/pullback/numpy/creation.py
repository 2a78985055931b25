"""Array creation: from other objects, or filled with one value.

The `add_device_keyword` decorator handles the `device` parameter, so the function bodies ignore it.
`out_sharding` is implemented by `eager.trace_cache.apply_out_sharding`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import (
    PYTHON_SCALARS,
    Array,
    ArrayLike,
    Concrete,
    as_array,
    from_numpy,
    get_aval,
    is_array_like,
    make_scalar,
    new_array,
)
from pullback.core.deletion import copy_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import get_display_name, make_error, wrap_argument_errors
from pullback.core.narrowing import resolve_dtype
from pullback.core.placed_array import find_placement
from pullback.core.strictness import promote_dtypes
from pullback.core.tracing import is_constant, tracing
from pullback.core.types import ArrayType, as_integer, as_shape
from pullback.core.user_warnings import warn
from pullback.eager.trace_cache import CacheScope, apply_out_sharding, cache_trace
from pullback.numpy.conventions import set_public_name
from pullback.numpy.joining import stack
from pullback.numpy.shapes import broadcast_to
from pullback.placement import DLPACK_CUDA, add_device_keyword, get_gpu
from pullback.primitives import shapes
from pullback.primitives.elementwise import convert
from pullback.primitives.placement import place_array
from pullback.primitives.promotion import get_dtype_and_weak_type
from pullback.primitives.varying_axes import mark_varying_like
from pullback.transforms.vmap import vmap

__all__ = [
    "array", "asarray", "astype", "copy", "empty", "empty_like", "from_dlpack", "frombuffer",
    "fromfile", "fromfunction", "fromiter", "fromstring", "full", "full_like", "ones", "ones_like",
    "zeros", "zeros_like",
]  # fmt: skip


def resolve_dtype_or_default(dtype: DTypeLike, default_type: type = float) -> DType:
    """Resolve `dtype`, or if it is None the default dtype of the Python type `default_type`."""
    return resolve_dtype(default_type if dtype is None else dtype)


@apply_out_sharding
def array(
    object: Any, dtype: DTypeLike = None, copy: bool | None = True, order: str | None = "K",
    ndmin: int = 0, *, device: Any = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """An array of the numbers in `object`, which may be nested lists of arrays, traced or not."""
    if isinstance(object, Array):
        x = asarray(object, dtype, order, copy=copy, device=device)
    elif isinstance(object, np.ndarray):  # As in NumPy, a masked array loses its mask.
        x = asarray(np.asarray(object), dtype, order, device=device)
    else:
        x = _cached_asarray(object, dtype, order, device=device)
    return shapes.reshape(x, (1,) * (as_integer(ndmin) - x.ndim) + x.shape) if ndmin else x


@add_device_keyword
def asarray(
    a: Any, dtype: DTypeLike = None, order: str | None = None, *, copy: bool | None = None,
    device: Any = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """`a` as an array. NumPy's arrays are copied, so that changing them later has no effect."""
    if order not in (None, "K", "C"):
        raise make_error(
            NotImplementedError, f"Arrays are row-major, so order cannot be {order!r}."
        )
    if isinstance(a, Array):
        x = a if dtype is None else convert(a, resolve_dtype(dtype))
        return copy_array(x) if copy and x is a else x
    if copy is False:
        message = f"An object of type {type(a).__name__} cannot become an array without a copy."
        raise make_error(ValueError, message, fix="Leave out copy=False.")
    dtype = None if dtype is None else resolve_dtype(dtype)
    if type(a) in PYTHON_SCALARS and dtype is None:
        return as_array(a)
    if type(a) is int or (type(a) is float and dtypes.is_inexact(dtype)):
        return make_scalar(a, dtype)
    leaves: list[Any] = []
    try:
        nested = _collect_leaves(a, leaves)
    except RecursionError:
        message = f"This {type(a).__name__} contains itself, or is nested too deep for an array."
        raise make_error(ValueError, message) from None
    if dtype is None:
        dtype = (
            promote_dtypes(*_get_leaf_types(leaves))[0]
            if leaves
            else dtypes.get_default_dtype(float)
        )
    if isinstance(nested, Array):
        return convert(nested, dtype, nested.weak_type and nested.dtype == dtype)
    if isinstance(nested, np.ndarray | np.generic):
        return from_numpy(nested, dtype)
    return _assemble_array(nested, dtype, any(isinstance(x, Array) for x in leaves))


_cached_asarray = cache_trace(asarray, CacheScope.HOST_ONLY)


def _collect_leaves(x: Any, leaves: list[Any]) -> Any:
    """Return `x` as nested lists of numbers and arrays, and append those to `leaves`."""
    if isinstance(x, list | tuple | range):
        if set(map(type, x)).issubset(PYTHON_SCALARS):  # One of each type decides the dtype.
            leaves.extend(dict(zip(map(type, x), x)).values())
            return list(x)
        return [_collect_leaves(item, leaves) for item in x]
    if is_array_like(x):
        x = x.__jax_array__() if hasattr(x, "__jax_array__") else x
    elif x is None:
        raise make_error(ValueError, "None is not a valid element of an array.", fix="Use jnp.nan.")
    elif (values := np.asarray(x)).dtype.kind in "OSU":
        message = (
            f"Cannot make an array of {get_display_name(x, 'a value')} of type {type(x).__name__}."
        )
        is_iterable = isinstance(x, Iterable) and not isinstance(x, str | bytes | Mapping)
        fix = "Give numbers, arrays, or nested lists of them."
        raise make_error(TypeError, message, fix="Pass list(...) of it." if is_iterable else fix)
    else:
        x = values
    leaves.append(x)
    return x


def _get_leaf_types(leaves: Sequence[Any]) -> set[tuple[DType, bool]]:
    return {
        get_dtype_and_weak_type(x) if type(x) in PYTHON_SCALARS else _get_leaf_type(x)
        for x in leaves
    }


def _get_leaf_type(x: Any) -> tuple[DType, bool]:
    aval = get_aval(x)
    return aval.dtype, aval.weak_type


def _assemble_array(nested: Any, dtype: DType, has_arrays: bool) -> Array:
    if isinstance(nested, Array):
        return convert(nested, dtype)
    if has_arrays and isinstance(nested, list) and nested:
        if all(is_constant(x) and x.aval is nested[0].aval for x in nested):
            aval = ArrayType((len(nested), *nested[0].shape), nested[0].dtype)
            return convert(Concrete(aval, np.array([x.values for x in nested])), dtype)
        return stack([_assemble_array(item, dtype, True) for item in nested])
    try:
        with np.errstate(all="ignore"):
            values = np.array(nested, dtype, order="C")
    except OverflowError as overflow:
        fix = "Give it a wider dtype, as in array(values, dtype='int64')."
        raise make_error(OverflowError, f"{overflow}.", fix=fix) from None
    except ValueError as cause:
        raise make_error(ValueError, f"Cannot make an array of {dtype}: {cause}") from None
    return new_array(ArrayType(values.shape, dtype), values)


@cache_trace
@add_device_keyword
def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. A float outside the range of an integer `dtype` saturates."""
    x, dtype = as_array(x, "astype"), resolve_dtype_or_default(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        message = "Casting complex values to real discards the imaginary part"
        warn(message, np.exceptions.ComplexWarning)
    y = convert(x, dtype)
    return copy_array(y) if copy and y is x else y


def copy(a: ArrayLike, order: str | None = None) -> Array:
    """A copy of `a`. Arrays are immutable, so it shares the storage of `a`."""
    return array(as_array(a, "copy"), order=order)


@cache_trace
@add_device_keyword
def full(
    shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Any = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """An array of `shape` filled with `fill_value`, which is broadcast."""
    if type(fill_value) is int and fill_value < 0 and resolve_dtype_or_default(dtype).kind == "u":
        fill_value = as_array(fill_value)  # As in JAX, it wraps: -1 sets every bit.
    return broadcast_to(asarray(fill_value, dtype), as_shape(shape))


def full_like(
    a: Any, fill_value: ArrayLike, dtype: DTypeLike = None, shape: Any = None, *,
    device: Any = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """An array of the shape and dtype of `a`, filled with `fill_value`."""
    if device is None and isinstance(a, Array) and a.is_committed and tracing.trace.is_eager:
        device = None if a.compute_device.has_placements else a.device
    result = _full_like(a, fill_value, dtype, shape, device=device)
    if device is None and (placement := find_placement(a)) and result.shape == a.shape:
        result = place_array(result, placement)
    return mark_varying_like(result, a)


@cache_trace
@add_device_keyword
def _full_like(
    a: Any, fill_value: ArrayLike, dtype: DTypeLike, shape: Any, *, device: Any = None
) -> Array:
    if hasattr(a, "shape") and hasattr(a, "dtype") and not isinstance(a, Array):
        weak = getattr(a, "weak_type", False)
        aval = ArrayType(tuple(a.shape), dtypes.canonicalize_implicit(a.dtype), weak)
    else:
        aval = as_array(a, "full_like").aval
    if dtype is not None:
        aval = aval.with_dtype(resolve_dtype(dtype))
    if shape is not None:
        aval = aval.with_shape(as_shape(shape))
    if type(fill_value) is int and fill_value >= 0:
        return shapes.full(aval, fill_value)
    return convert(full(aval.shape, fill_value, aval.dtype), aval.dtype, aval.weak_type)


def _define_fill_functions(
    name: str, value: int, doc: str
) -> tuple[Callable[..., Array], Callable[..., Array]]:
    def create_array(
        shape: Any, dtype: DTypeLike = None, *, device: Any = None, out_sharding: Any = None
    ) -> Array:
        if isinstance(dtype, int):
            message = f"{name} takes a shape and a dtype, but got {shape} and {dtype}."
            raise make_error(TypeError, message, fix=f"Write {name}(({shape}, {dtype})).")
        return shapes.full(ArrayType(as_shape(shape), resolve_dtype_or_default(dtype)), value)

    def create_like(
        a: Any, dtype: DTypeLike = None, shape: Any = None, *, device: Any = None,
        out_sharding: Any = None,
    ) -> Array:  # fmt: skip
        return full_like(a, value, dtype, shape, device=device)

    return (
        cache_trace(add_device_keyword(set_public_name(name, create_array, f"An array of {doc}."))),
        set_public_name(
            f"{name}_like", create_like, f"An array with the shape and dtype of `a`, of {doc}."
        ),
    )


zeros, zeros_like = _define_fill_functions("zeros", 0, "zeros")
ones, ones_like = _define_fill_functions("ones", 1, "ones")
empty, empty_like = _define_fill_functions(
    "empty", 0, "zeros, since no array is left uninitialised"
)


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """A copy of the elements in `buffer`."""
    with wrap_argument_errors("frombuffer"):
        return from_numpy(np.frombuffer(buffer, dtype, count, offset))


def fromstring(string: str, dtype: DTypeLike = float, count: int = -1, *, sep: str) -> Array:
    """The numbers written in `string`, with `sep` between them."""
    with wrap_argument_errors("fromstring"):
        return asarray(np.fromstring(string, dtype, count, sep=sep), dtype)


def fromfile(
    file: Any, dtype: DTypeLike = float, count: int = -1, sep: str = "", offset: int = 0
) -> Array:
    """The numbers in a file, which `jit` reads once while tracing. JAX does not support this."""
    return from_numpy(np.fromfile(file, dtype, count, sep, offset))


def fromiter(iter: Iterable[Any], dtype: DTypeLike, count: int = -1) -> Array:
    """The first `count` items of an iterable, or all of them. JAX does not support this."""
    return asarray(list(islice(iter, None if as_integer(count) < 0 else count)), dtype)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """A copy of another library's array, which that library could otherwise change."""
    if not isinstance(x, Array) and not hasattr(x, "__dlpack__"):
        raise make_error(
            TypeError, f"from_dlpack needs an array of some library, not {type(x).__name__}."
        )
    if not isinstance(x, Array) and x.__dlpack_device__()[0] == DLPACK_CUDA:
        if copy is False:
            raise make_error(ValueError, "from_dlpack always copies.", fix="Leave out copy=False.")
        return asarray(get_gpu().import_dlpack(x), device=device)
    return asarray(x if isinstance(x, Array) else np.from_dlpack(x), copy=copy, device=device)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: DTypeLike = float, **kwargs: Any
) -> Any:
    """`function(i, j, ...)` at every position of `shape`. It is given scalars, under `vmap`."""
    shape = as_shape(shape)
    mapped: Callable[..., Any] = functools.partial(function, **kwargs)
    for axis in reversed(range(len(shape))):
        mapped = vmap(mapped, tuple(0 if i == axis else None for i in range(len(shape))))
    return mapped(*[shapes.iota(size, dtype=resolve_dtype_or_default(dtype)) for size in shape])
