"""`Array`, and its subclass `Concrete`, which holds values. The other subclass is `Tracer`."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pullback.core import allocator, dtypes, hooks, nan_payloads
from pullback.core.dtypes import DType
from pullback.core.errors import get_display_name, make_error
from pullback.core.settings import active
from pullback.core.types import ArrayType, Shape

if TYPE_CHECKING:
    from pullback.core.devices import Device

type Values = NDArray[Any]
type Scalar = bool | int | float | complex
type ArrayLike = Array | Values | np.generic | Scalar
PYTHON_SCALARS = (bool, int, float, complex)
conversion_handlers: dict[type, Callable[[Any], ArrayLike]] = {np.ndarray: np.asarray}
"""The functions with which `as_array` converts the types that libraries have registered."""
aval_handlers: dict[type, Callable[[Any], ArrayType]] = {
    np.ndarray: lambda x: get_aval(np.asarray(x))
}
"""The functions with which `get_aval` finds the `ArrayType` of an instance of a registered type."""


class Shaped:
    """A mixin that derives `shape`, `dtype`, `ndim` and `size` from `aval`."""

    __slots__ = ()
    aval: ArrayType

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> DType:
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        return self.aval.ndim

    @property
    def size(self) -> int:
        return self.aval.size


class Array(Shaped):
    """An immutable array of any dimension.

    Its operators and NumPy-style methods are attached by the layers that define them.
    """

    __slots__ = ("__weakref__", "aval")
    __array_priority__ = 100  # Makes NumPy defer `ndarray + Array` to `__radd__`.
    aval: ArrayType
    is_committed = False
    """Whether operations on it run on its `device`. Otherwise it moves to where they run."""
    _display_name = "Array"

    def __init_subclass__(cls, **options: Any) -> None:
        """Give an internal subclass its public name, which Python's own error messages print."""
        super().__init_subclass__(**options)
        if cls.__module__.startswith("pullback."):
            cls.__name__ = cls.__qualname__ = cls._display_name

    @property
    def device(self) -> "Device":
        return hooks.cpu

    @property
    def compute_device(self) -> "Device":
        """The device that runs operations on it. It differs from `device` for a `PlacedArray`."""
        return self.device

    @property
    def weak_type(self) -> bool:
        return self.aval.weak_type

    def concretize(self, error_type: type[Exception], action: str) -> Values:
        """Return the NumPy values, or raise `error_type`. `action` names the use in the message."""
        raise NotImplementedError

    def block_until_ready(self) -> "Array":
        """Return the array, once it is computed. Only on a GPU is there anything to wait for."""
        return self

    def __len__(self) -> int:
        if not self.aval.shape:
            raise make_error(
                TypeError, f"len() of {get_display_name(self, 'an array')}, which has no axes."
            )
        return self.aval.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        if not self.aval.shape:
            raise make_error(
                TypeError,
                f"Cannot iterate over {get_display_name(self, 'an array')}: it has no axes.",
            )
        return (self[i] for i in range(len(self)))

    if TYPE_CHECKING:
        type _Binary = Callable[["Array", ArrayLike], "Array"]
        __add__: _Binary
        __radd__: _Binary
        __sub__: _Binary
        __rsub__: _Binary
        __mul__: _Binary
        __rmul__: _Binary
        __truediv__: _Binary
        __rtruediv__: _Binary
        __floordiv__: _Binary
        __rfloordiv__: _Binary
        __mod__: _Binary
        __rmod__: _Binary
        __pow__: _Binary
        __rpow__: _Binary
        __matmul__: _Binary
        __rmatmul__: _Binary
        __and__: _Binary
        __rand__: _Binary
        __or__: _Binary
        __ror__: _Binary
        __xor__: _Binary
        __rxor__: _Binary
        __lshift__: _Binary
        __rlshift__: _Binary
        __rshift__: _Binary
        __rrshift__: _Binary
        __lt__: _Binary
        __le__: _Binary
        __gt__: _Binary
        __ge__: _Binary

        def __eq__(self, other: object) -> "Array": ...  # type: ignore[override]
        def __ne__(self, other: object) -> "Array": ...  # type: ignore[override]
        def __neg__(self) -> "Array": ...
        def __pos__(self) -> "Array": ...
        def __abs__(self) -> "Array": ...
        def __invert__(self) -> "Array": ...
        def __bool__(self) -> bool: ...
        def __int__(self) -> int: ...
        def __index__(self) -> int: ...
        def __float__(self) -> float: ...
        def __getitem__(self, index: Any) -> "Array": ...
        def __getattr__(self, method: str) -> Any: ...


class Concrete(Array):
    """An array backed by an immutable row-major NumPy array.

    Machine code reads and writes `aval` and `values` directly (see `runtime.python_entry`).
    """

    __slots__ = ("values",)

    def __init__(self, aval: ArrayType, values: Values) -> None:
        self.aval, self.values = aval, values

    def concretize(self, error_type: type[Exception], action: str) -> Values:
        if dtypes.get_kind(self.dtype) == "k":
            message = f"Cannot {action} a random key."
            raise make_error(TypeError, message, fix="random.key_data() gives its bits.")
        return self._read_checked_values()

    def _read_checked_values(self) -> Values:
        if active.settings.debug_nans:
            nan_payloads.check_nans([self.values], "a value that Python reads")
        return self.values

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.aval, self.values)

    def __repr__(self) -> str:
        if dtypes.get_kind(self.dtype) == "k":
            return f"Array({self.shape}, dtype={self.dtype}) overlaying:\n{self._get_key_words()}"
        text = np.array2string(
            self._read_checked_values(), separator=", ", prefix="Array(", suffix=","
        )
        shape = f", shape={self.shape}" if self.size == 0 and self.shape != (0,) else ""
        weak = ", weak_type=True" if self.weak_type else ""
        return f"Array({text}{shape}, dtype={self.dtype}{weak})"

    def __str__(self) -> str:
        return (
            repr(self) if dtypes.get_kind(self.dtype) == "k" else str(self._read_checked_values())
        )

    def __format__(self, spec: str) -> str:
        if self.shape or dtypes.get_kind(self.dtype) == "k":
            if spec:
                message = f"The format {spec!r} is for a number, not for an array of {self.aval}."
                raise make_error(TypeError, message, fix="Reduce or index it first.")
            return str(self)
        return format(self._read_checked_values().item(), spec)

    def _get_key_words(self) -> Values:
        key_shape: Shape = self.dtype.key_shape  # type: ignore[attr-defined]
        words = self.values[..., None].view(np.uint32)[..., : math.prod(key_shape)]
        return words.reshape(self.shape + key_shape)


def _unpickled(aval: ArrayType, values: Values) -> Concrete:
    return new_array(aval, np.array(values, order="C"))  # The pickle's buffer may be shared.


def make_scalar(value: Scalar, dtype: DType, weak_type: bool = False) -> Concrete:
    """Return the Python scalar `value` as an array of `dtype`. Raise if an integer overflows."""
    try:
        if isinstance(dtype, dtypes.ExtendedDType):  # Every word of a key gets `value`.
            values = np.full(dtype.itemsize // 4, value, np.uint32).view(dtype.storage).reshape(())
        elif type(value) is float and abs(value) > 6e4:  # It may round to infinity.
            with np.errstate(over="ignore"):
                values = np.array(value, dtype)
        else:
            values = np.array(value, dtype)
    except OverflowError:
        raise make_error(
            OverflowError,
            f"The Python integer {value} does not fit in {dtype}.",
            fix="Give it a wider dtype, as in array(n, dtype='int64') or float(n).",
        ) from None
    return Concrete(ArrayType((), dtype, weak_type), values)


def new_array(aval: ArrayType, values: Values) -> Concrete:
    """Wrap `values` on the default device. A scalar stays on the host, to become a literal."""
    x, device = Concrete(aval, values), active.settings.default_device
    return device.put(x) if device and aval.shape else x


def _reject_masked_array(values: object) -> None:
    """Raise ValueError for a NumPy masked array, whose masked elements would count as data."""
    if hasattr(values, "mask") and isinstance(values, np.ma.MaskedArray):
        message = "A NumPy masked array cannot be converted to an Array, which has no mask."
        raise make_error(ValueError, message, fix="Replace its masked elements with .filled().")


def from_numpy(values: Values | np.generic, dtype: DType | None = None) -> Concrete:
    """Return an array with a copy of `values`, so that later mutation does not affect it."""
    if type(values) is not np.ndarray:
        _reject_masked_array(values)
    dtype = dtype or dtypes.canonicalize_implicit(values.dtype)
    with np.errstate(all="ignore"):
        copy = allocator.empty(values.shape, dtype)
        copy[...] = values
    return new_array(ArrayType(values.shape, dtype), copy)


def is_array_like(x: object) -> bool:
    return (
        isinstance(x, (Array, np.ndarray, np.generic, *PYTHON_SCALARS))
        or hasattr(x, "__jax_array__")
        or type(x) in conversion_handlers
    )


def as_array(x: Any, function_name: str = "This function") -> Array:
    """Convert `x` to an `Array`. A list, slow to trace, raises an error naming `function_name`."""
    if isinstance(x, Array):
        return x
    if isinstance(x, (np.ndarray, np.generic)):
        # Such a scalar, as from `np.sqrt(64)`, must not widen the arrays that it meets.
        if isinstance(x, (float, complex)) and not active.settings.narrow_64:
            return make_scalar(x, x.dtype, True)
        return from_numpy(x)
    for python_type in PYTHON_SCALARS:
        if isinstance(x, python_type):
            return make_scalar(x, dtypes.get_default_dtype(python_type), python_type is not bool)
    if hasattr(x, "__jax_array__"):
        return as_array(x.__jax_array__(), function_name)
    if handler := conversion_handlers.get(type(x)):
        return as_array(handler(x), function_name)
    name = get_display_name(x, "its argument")
    expression = name.strip("`") if "`" in name else "..."
    expression = f"list({expression})" if isinstance(x, Iterator) else expression
    raise make_error(
        TypeError,
        f"{function_name} needs arrays or scalars, but {name} is of type {type(x).__name__}.",
        fix=f"Convert it first: jnp.array({expression})."
        if isinstance(x, (list, tuple, range, Iterator))
        else "",
    )


def get_aval(x: Any) -> ArrayType:
    """Return the `ArrayType` of `x`, which is array-like or a `ShapeDtypeStruct`."""
    if isinstance(x, np.ndarray):
        return ArrayType(x.shape, dtypes.canonicalize_implicit(x.dtype))
    aval = getattr(x, "aval", x)
    if isinstance(aval, ArrayType):
        return aval
    return handler(x) if (handler := aval_handlers.get(type(x))) else as_array(x).aval
