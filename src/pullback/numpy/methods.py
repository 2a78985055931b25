"""The methods, attributes and operators of `Array` that are NumPy's functions."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import hooks
from pullback.core.array import Array, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import (
    ConcretizationTypeError,
    describe_operand,
    get_display_name,
    make_error,
)
from pullback.numpy.conventions import reject_out
from pullback.numpy.creation import copy
from pullback.numpy.filtering import nonzero
from pullback.numpy.indexing import getitem
from pullback.numpy.representation import byteswap, view
from pullback.numpy.updates import Indexer
from pullback.placement import DLPACK_CPU, DLPACK_CUDA
from pullback.primitives.operators import install_operator


def astype(x: Array, dtype: DTypeLike, copy: bool = False, device: Any = None) -> Array:
    """The array with another dtype."""
    if not copy and device is None:  # Keywords lengthen the key of the trace cache.
        return jnp.astype(x, dtype)
    return jnp.astype(x, dtype, copy=copy, device=device)


def _unpack_varargs(args: tuple[Any, ...]) -> Any:
    """Return the sequence in `args`, for both `x.reshape(2, 3)` and `x.reshape((2, 3))`."""
    return args[0] if len(args) == 1 else args


def reshape(x: Array, *shape: Any, order: str = "C", out_sharding: Any = None) -> Array:
    """The elements in another shape, given as sizes or as one tuple."""
    return jnp.reshape(x, _unpack_varargs(shape), order, out_sharding=out_sharding)


def transpose(x: Array, *axes: Any) -> Array:
    """The array with its axes in another order, by default reversed."""
    return jnp.transpose(x, _unpack_varargs(axes) if axes else None)


def clip(x: Array, min: Any = None, max: Any = None, out: None = None) -> Array:
    """The array limited to the range from `min` to `max`."""
    reject_out("clip", out)
    return jnp.clip(x, min, max)


def compress(x: Array, condition: Any, axis: int | None = None, **options: Any) -> Any:
    """The slices along `axis` for which `condition` holds."""
    return jnp.compress(condition, x, axis, **options)


def tobytes(x: Array, order: Any = "C") -> bytes:
    """The bytes of the elements."""
    return x.concretize(ConcretizationTypeError, "take .tobytes() of").tobytes(order)


def __setitem__(x: Array, index: Any, value: Any) -> None:
    name = get_display_name(x, "x").strip("`")
    fix = f"Instead of {name}[i] = y, write {name} = {name}.at[i].set(y). For +=, use .add(y)."
    raise make_error(
        TypeError,
        "Arrays are immutable, and do not support item assignment.",
        describe_operand(x, "the array"),
        fix=fix,
    )


def __delitem__(x: Array, index: Any) -> None:
    message = "Arrays are immutable, and do not support item deletion."
    raise make_error(TypeError, message, fix="Write x = jnp.delete(x, index, axis).")


def __round__(x: Array, ndigits: int | None = None) -> Array:
    return jnp.astype(jnp.round(x), int) if ndigits is None else jnp.round(x, ndigits)


def __contains__(x: Array, item: Any) -> bool:
    if x.ndim != 1 or as_array(item, "`in`").ndim:
        message = "`in` looks for a scalar in a 1-dimensional array."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the array"),
            describe_operand(item, "the item"),
            fix="Use jnp.isin.",
        )
    return bool(jnp.any(x == item))


def __dlpack__(x: Array, *, copy: bool | None = None, **options: Any) -> Any:
    # A consumer may write to what it is given, so it gets a copy.
    if x.compute_device.platform == "gpu":
        if copy is False:
            raise make_error(BufferError, "An array on a GPU is always exported as a copy.")
        return x.device.export_dlpack(x).__dlpack__(**options)
    if copy is False:
        return np.asarray(x).__dlpack__(**options)  # This view is marked read-only.
    return np.array(x).__dlpack__(**options)


def __dlpack_device__(x: Array) -> tuple[int, int]:
    return (DLPACK_CUDA, x.device.id) if x.compute_device.platform == "gpu" else (DLPACK_CPU, 0)


def __array_namespace__(x: Array, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, jnp.__array_api_version__):
        raise make_error(
            ValueError,
            f"The array API's version is {jnp.__array_api_version__}, not {api_version}.",
        )
    return jnp


_METHODS: list[Callable[..., Any]] = [
    astype, reshape, transpose, clip, compress, tobytes, view, byteswap, __setitem__, __round__,
    __delitem__, __contains__, __dlpack__, __dlpack_device__, __array_namespace__,
]  # fmt: skip
_FORWARDED_NAMES = [
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "conj", "conjugate",
    "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "prod", "ptp",
    "ravel", "repeat", "round", "searchsorted", "sort", "squeeze", "std", "sum", "swapaxes", "take",
    "trace", "var",
]  # fmt: skip
_OTHER_MEMBERS: dict[str, Any] = {
    "T": property(jnp.transpose),
    "mT": property(jnp.matrix_transpose),
    "real": property(jnp.real),
    "imag": property(jnp.imag),
    "at": property(Indexer),
    "flat": property(jnp.ravel),  # It iterates and indexes in row-major order.
    "itemsize": property(lambda x: x.dtype.itemsize),
    "nbytes": property(lambda x: x.aval.nbytes),
    "flatten": jnp.ravel,
    "__getitem__": getitem,
    # Unlike `jnp.copy` and `jnp.nonzero`, these skip the trace cache, which cannot speed them up.
    "copy": copy,
    "nonzero": nonzero,
}
_MEMBERS = (
    {f.__name__: f for f in _METHODS}
    | {n: getattr(jnp, n) for n in _FORWARDED_NAMES}
    | _OTHER_MEMBERS
)
hooks.add_members(Array, _MEMBERS)
install_operator("matmul", jnp.matmul)
install_operator("divmod", jnp.divmod)  # type: ignore[arg-type]
