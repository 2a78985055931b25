"""The memory layout of a contraction's packed blocks."""

from collections.abc import Sequence

from pullback.compiler.stages.ir import Buffer
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES, round_up
from pullback.core.dtypes import DType


def make_padded_buffer(shape: Sequence[int], dtype: DType, vector_width: int) -> Buffer:
    """Return a buffer with rows aligned to `vector_width` and padded against conflict misses."""
    strides, stride, cache_line_elements = [], 1, CACHE_LINE_BYTES // dtype.itemsize
    for index, size in enumerate(reversed(shape)):
        strides.append(stride)
        stride *= size
        if index == 0 and size > vector_width:
            stride = round_up(stride, vector_width)
        stride += cache_line_elements * (stride % (4 * cache_line_elements) == 0)
    return Buffer(tuple(shape), dtype, strides[::-1])
