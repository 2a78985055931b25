"""Clamping and bounds checks for dynamic start indices."""

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.primitives.arithmetic import maximum, minimum
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert, scalar_like


def widen_index(start: Array, size: int) -> Array:
    """Return `start` in an integer dtype that can represent every index of an axis of `size`."""
    if size <= np.iinfo(start.dtype).max:
        return start
    return convert(start, dtypes.int32 if size < 2**31 else dtypes.int64)


def is_in_bounds(start: Array, size: int, window_size: int) -> Array:
    return (start >= 0) & (start <= size - window_size)


def clamp_start(start: Array, size: int, window_size: int) -> Array:
    return minimum(maximum(start, scalar_like(start, 0)), scalar_like(start, size - window_size))


def check_start(
    start: Array, raw_index: Array, axis: int, size: int, window_size: int, fix: str
) -> Array:
    """Return `start`, with a run-time bounds check whose `IndexError` reports `raw_index`."""
    description = "Index {}" if window_size == 1 else f"A slice of size {window_size} at index {{}}"
    message = f"{description} is out of bounds for axis {axis}, which has size {size}."
    return check_value(
        start,
        ~is_in_bounds(start, size, window_size),
        raw_index,
        error_type=IndexError,
        message=message,
        fix=fix,
    )
