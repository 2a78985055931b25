"""The type of an array: all that is known of it while tracing."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence, Sized
from dataclasses import field
from typing import Any

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.core.errors import is_formatted_error, make_error
from pullback.core.frozen import frozen
from pullback.core.source_info import find_parameter_name
from pullback.core.weak_table import WeakValueTable

type Shape = tuple[int, ...]
MAX_ARRAY_BYTES = 2**48
"""No 64-bit machine addresses more, and index arithmetic cannot overflow below it."""


class ArrayType:
    """A shape, a dtype and whether the dtype is weak. Equal types are one object.

    That makes comparing and hashing them as cheap as it can be, in Python and in machine code.
    """

    __slots__ = ("__weakref__", "dtype", "nbytes", "ndim", "shape", "size", "weak_type")
    shape: Shape
    dtype: DType
    weak_type: bool
    ndim: int
    size: int
    nbytes: int

    def __new__(cls, shape: Shape, dtype: DType, weak_type: bool = False) -> "ArrayType":
        existing = _interned.get((shape, dtype, weak_type))
        if existing is not None:
            return existing
        self = super().__new__(cls)
        self.shape, self.dtype, self.weak_type = tuple(map(int, shape)), dtype, weak_type
        self.ndim, self.size = len(shape), math.prod(self.shape)
        self.nbytes = self.size * dtype.itemsize
        if self.nbytes > MAX_ARRAY_BYTES:
            raise make_error(ValueError, f"{self} would take {self.nbytes:.3g} bytes.")
        return _interned.setdefault((self.shape, dtype, weak_type), self)

    def with_shape(self, shape: Iterable[int]) -> "ArrayType":
        return ArrayType(tuple(shape), self.dtype, self.weak_type)

    def with_dtype(self, dtype: DType, weak_type: bool = False) -> "ArrayType":
        return ArrayType(self.shape, dtype, weak_type)

    def strip_weak_type(self) -> "ArrayType":
        return self.with_dtype(self.dtype)

    def to_tangent_aval(self) -> "ArrayType":
        is_inexact = self.dtype.kind == "f" or dtypes.is_inexact(self.dtype)
        return self if is_inexact else self.with_dtype(dtypes.float0)

    def matches(self, other: "ArrayType") -> bool:
        """Whether the types are equal, ignoring `weak_type`."""
        return self.shape == other.shape and self.dtype == other.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayType, (self.shape, self.dtype, self.weak_type)

    def __repr__(self) -> str:
        return dtypes.get_short_name(self.dtype) + format_shape(self.shape)


_interned = WeakValueTable[tuple[Shape, DType, bool], ArrayType]()


@frozen
class UnknownSize:
    """A size that may be anything, such as that of a batch. `eval_shape` and `export` take one."""

    name: str
    minimum: int = field(default=1, compare=False)
    maximum: int | None = field(default=None, compare=False)

    def __index__(self) -> int:
        raise make_error(
            TypeError,
            f"The size `{self}` is unknown.",
            fix="Only eval_shape and export allow that.",
        )

    def __repr__(self) -> str:
        return self.name


class ShapeDtypeStruct:
    """Stands for an array where only its type matters, as in `eval_shape`."""

    def __init__(
        self, shape: Sequence[int], dtype: Any, *, sharding: Any = None, weak_type: bool = False
    ) -> None:
        if dtype is None or (isinstance(shape, (tuple, list)) and type(None) in map(type, shape)):
            message = f"ShapeDtypeStruct got None in shape={shape} or as dtype={dtype}."
            raise make_error(ValueError, message, fix="Give every size, and the dtype.")
        self.unknown = isinstance(shape, (tuple, list)) and UnknownSize in map(type, shape)
        self.shape = tuple(shape) if self.unknown else as_shape(shape)
        self.dtype, self.weak_type = dtypes.canonicalize(dtype), weak_type
        self.ndim, self.sharding = len(self.shape), sharding

    @classmethod
    def like(cls, x: Any) -> "ShapeDtypeStruct":
        """Return the shape, dtype, weak type and sharding of the array or struct `x`."""
        sharding, weak_type = getattr(x, "sharding", None), getattr(x, "weak_type", False)
        return cls(x.shape, x.dtype, sharding=sharding, weak_type=weak_type)

    @property
    def aval(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype, self.weak_type)

    @property
    def size(self) -> int:
        return self.aval.size

    def _fields(self) -> tuple[Shape, DType, bool]:
        return self.shape, self.dtype, self.weak_type

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        weak = ", weak_type=True" if self.weak_type else ""
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype}{weak})"


def format_shape(shape: Iterable[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def as_integer(value: Any) -> int:
    """Convert the argument `value` to a Python integer. It must be concrete."""
    try:
        return operator.index(value)
    except TypeError as cause:
        if is_formatted_error(cause):
            raise
    value_text = (
        repr(value) if isinstance(value, (float, str)) or value is None else type(value).__name__
    )
    fix = "Use // for /, or int()." if isinstance(value, numbers.Real) else ""
    raise make_error(
        TypeError,
        f"Expected an integer{_format_parameter_suffix(value)}, but got {value_text}.",
        fix=fix,
    )


def as_pair(value: Any, item_names: str) -> tuple[Any, Any]:
    """Unpack the argument `value` into 2 items. `item_names`, such as "(low, high)", is for
    errors.
    """
    count = len(value) if isinstance(value, Sized) else None
    if count != 2:
        error_type, actual = (
            (TypeError, type(value).__name__) if count is None else (ValueError, count)
        )
        raise make_error(
            error_type,
            f"Expected the 2 items {item_names}{_format_parameter_suffix(value)}, but got "
            f"{actual}.",
        )
    first, second = value
    return first, second


def _format_parameter_suffix(value: object) -> str:
    name = find_parameter_name(value)
    return f" for `{name}`" if name else ""


def as_integers(value: Any) -> tuple[int, ...]:
    """Convert `value`, an integer or a sequence of integers, to a tuple."""
    is_sequence = hasattr(value, "__iter__") and getattr(value, "ndim", None) != 0
    return tuple(map(as_integer, value if is_sequence else [value]))


def as_shape(shape: Any) -> Shape:
    """Validate `shape`, an integer or a sequence of integers, and return it as a tuple."""
    sizes = as_integers(shape)
    if any(size < 0 for size in sizes):
        raise make_error(TypeError, f"A shape cannot have a negative size, but got {sizes}.")
    return sizes


def as_axis(axis: Any, ndim: int) -> int:
    """Validate `axis`, which may be negative, and return it in `range(ndim)`."""
    index = as_integer(axis)
    if not -ndim <= index < ndim:
        message = f"axis {axis} is out of bounds for an array of {ndim} dimensions."
        fix = (
            f"Its axes are 0 to {ndim - 1}, or -{ndim} to -1." if ndim else "A scalar has no axes."
        )
        raise make_error(ValueError, message, fix=fix)
    return index % ndim


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Normalize `axes` (one, several, or None for all) to distinct indices, preserving order."""
    if axes is None:
        return tuple(range(ndim))
    indices = tuple(as_axis(axis, ndim) for axis in as_integers(axes))
    if len(set(indices)) < len(indices):
        raise make_error(ValueError, f"An axis is repeated in {axes}.")
    return indices


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """Return the NumPy broadcast of `shapes`, or None if they are incompatible."""
    if len(shapes) == 2 and (shapes[0] == shapes[1] or not shapes[1]):
        return tuple(shapes[0])
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                return None
    return tuple(result)
