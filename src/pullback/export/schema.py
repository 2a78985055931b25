"""The JSON values of the file format, and the codecs that validate them as they are read."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.types import MAX_ARRAY_BYTES, ArrayType
from pullback.random.generators import resolve_impl

type Json = Any

MAX_RANK = 64
MAX_DEPTH = 64
"""The maximum nesting of graphs, and of pytrees."""
SMALL_DTYPE_NAMES = (
    "int1", "int2", "int4", "uint1", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn",
    "float6_e3m2fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu",
)  # fmt: skip
_SPECIAL_DTYPES = {
    "float0": dtypes.float0,
    "threefry_key": dtypes.key,
    "rbg_key": resolve_impl("rbg").dtype,
    "unsafe_rbg_key": resolve_impl("unsafe_rbg").dtype,
}
DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", *SMALL_DTYPE_NAMES,
    *_SPECIAL_DTYPES,
)  # fmt: skip


class FormatError(ValueError):
    """The contents of a file violate the format."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def format_value(value: Json) -> str:
    """Return a `repr` of bounded length, for an error message."""
    return reprlib.repr(value)


def read_instance[T](value: Json, expected: type[T]) -> T:
    if type(value) is not expected:
        raise FormatError(f"expected {expected.__name__}, but got {format_value(value)}")
    return value


def read_integer(value: Json, low: int = 0, high: int = MAX_ARRAY_BYTES) -> int:
    if not low <= read_instance(value, int) <= high:
        raise FormatError(f"expected an integer in [{low}, {high}], but got {format_value(value)}")
    return int(value)


def read_fields(value: Json, *names: str) -> list[Json]:
    """Return the values of `names`, which must be exactly the keys of the object `value`."""
    if read_instance(value, dict).keys() != set(names):
        raise FormatError(f"expected the keys {list(names)}, but got {format_value(list(value))}")
    return [value[name] for name in names]


def read_items(value: Json, count: int) -> list[Json]:
    if len(read_instance(value, list)) != count:
        raise FormatError(f"expected {count} items, but got {format_value(value)}")
    return list(value)


class Codec(NamedTuple):
    """The conversion of an attribute to JSON, and back."""

    write: Callable[[Any], Json]
    read: Callable[[Json], Any]


def make_tuple_codec(item: Codec, max_length: int = MAX_RANK) -> Codec:
    def read_tuple(value: Json) -> tuple[Any, ...]:
        require(len(read_instance(value, list)) <= max_length, f"a list exceeds {max_length} items")
        return tuple(map(item.read, value))

    return Codec(lambda items: list(map(item.write, items)), read_tuple)


def make_enum_codec(*names: str, **renamed: Any) -> Codec:
    """Return the codec of a string that is one of `names`, or a key that stands for its value."""
    values: Mapping[str, Any] = {name: name for name in names} | renamed

    def write_name(value: Any) -> str:
        for name, candidate in values.items():
            if candidate == value:
                return name
        raise make_error(NotImplementedError, f"The export format cannot represent {value!r}.")

    def read_name(value: Json) -> Any:
        if read_instance(value, str) not in values:
            raise FormatError(f"expected one of {list(values)}, but got {format_value(value)}")
        return values[value]

    return Codec(write_name, read_name)


_DTYPE_NAME = make_enum_codec(*DTYPE_NAMES)


def _write_dtype(dtype: DType) -> Json:
    if dtypes.get_kind(dtype) == "0":
        return "float0"
    special_names = (name for name, x in _SPECIAL_DTYPES.items() if x is dtype)
    return _DTYPE_NAME.write(next(special_names, dtype.name))


def _read_dtype(value: Json) -> DType:
    name = _DTYPE_NAME.read(value)
    return _SPECIAL_DTYPES[name] if name in _SPECIAL_DTYPES else dtypes.parse_dtype(name)


def _write_type(aval: ArrayType) -> Json:
    return {"dtype": _write_dtype(aval.dtype), "shape": list(aval.shape), "weak": aval.weak_type}


def _read_type(value: Json) -> ArrayType:
    dtype, shape, weak = read_fields(value, "dtype", "shape", "weak")
    return make_type(SIZES.read(shape), _read_dtype(dtype), BOOLEAN.read(weak))


def make_type(shape: tuple[int, ...], dtype: DType, is_weak: bool = False) -> ArrayType:
    """Return the type, if its strides are addressable even when it has no elements."""
    span = max(dtype.itemsize, 1)
    for size in shape:
        span *= max(size, 1)
    require(len(shape) <= MAX_RANK, f"an array has more than {MAX_RANK} axes")
    require(span <= MAX_ARRAY_BYTES, f"an array exceeds {MAX_ARRAY_BYTES} bytes")
    return ArrayType(shape, dtype, is_weak)


def _read_range(value: Json) -> range:
    start, count, step = read_items(value, 3)
    start, count, step = SIZE.read(start), SIZE.read(count), OFFSET.read(step)
    require(step, "a range has a step of 0")
    require(count * abs(step) <= 2 * MAX_ARRAY_BYTES, "a range is too long")
    return range(start, start + count * step, step)


BOOLEAN = Codec(bool, lambda value: read_instance(value, bool))
TEXT = Codec(str, lambda value: read_instance(value, str))
SIZE = Codec(int, read_integer)
OFFSET = Codec(int, lambda value: read_integer(value, -MAX_ARRAY_BYTES))
SIZES = make_tuple_codec(SIZE)
RANGES = make_tuple_codec(
    Codec(lambda x: [x.start, len(x), x.step] if x else [0, 0, 1], _read_range)
)
DTYPE = Codec(_write_dtype, _read_dtype)
TYPE = Codec(_write_type, _read_type)
