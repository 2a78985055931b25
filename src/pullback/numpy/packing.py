"""Booleans packed eight to a byte."""

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import insert_item, replace_item
from pullback.core.types import as_integer
from pullback.numpy.shapes import resize_axis, resolve_axis_or_ravel
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import expand_dims, iota, reshape

__all__ = ["packbits", "unpackbits"]


def _make_bit_shifts(function_name: str, bitorder: str, axis: int, ndim: int) -> Array:
    """Return the shift within a byte of each of eight bits, laid out along `axis`."""
    require_choice(function_name, "bitorder", bitorder, ("big", "little"))
    bit_indices = iota(8, axis, ndim, dtypes.uint8)
    return 7 - bit_indices if bitorder == "big" else bit_indices


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Bytes whose bits say which elements along `axis` are not zero."""
    x, axis = resolve_axis_or_ravel("packbits", a, axis)
    if x.dtype.kind not in "biu":
        raise make_error(
            TypeError, "packbits needs booleans or integers.", describe_operand(x, "the array")
        )
    count = -(-x.shape[axis] // 8)
    bits = resize_axis(convert(convert(x, dtypes.bool_), dtypes.uint8), axis, 8 * count)
    bits = reshape(bits, insert_item(replace_item(x.shape, axis, 8), axis, count))
    return reduce(
        "or", bits << _make_bit_shifts("packbits", bitorder, axis + 1, bits.ndim), [axis + 1]
    )


def unpackbits(
    a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """The first `count` bits of the bytes along `axis`. A negative `count` drops the last bits."""
    x, axis = resolve_axis_or_ravel("unpackbits", a, axis)
    if x.dtype != dtypes.uint8:
        raise make_error(
            TypeError, "unpackbits needs an array of uint8.", describe_operand(x, "the array")
        )
    bits = (
        expand_dims(x, [axis + 1]) >> _make_bit_shifts("unpackbits", bitorder, axis + 1, x.ndim + 1)
        & 1
    )
    size, count = 8 * x.shape[axis], None if count is None else as_integer(count)
    count = size if count is None else count if count >= 0 else max(size + count, 0)
    return resize_axis(reshape(bits, replace_item(x.shape, axis, size)), axis, count)
