"""Calls from compiled code to a Python function of NumPy arrays."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.core import allocator, dtypes
from pullback.core.array import Values
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.core.types import MAX_ARRAY_BYTES, ArrayType, Shape
from pullback.runtime import state
from pullback.runtime.structs import WORD_BYTES

if TYPE_CHECKING:
    from pullback.runtime.mpi.collectives import Message

_Bytes, _Words = ctypes.c_char * MAX_ARRAY_BYTES, ctypes.c_size_t * (MAX_ARRAY_BYTES // WORD_BYTES)


@frozen
class Callback:
    """A Python function that compiled code calls, from NumPy arrays to a sequence of them."""

    function: Callable[..., Sequence[Any]]
    inputs: Sequence[ArrayType]
    outputs: Sequence[ArrayType]
    min_rows_per_thread: int | None = None
    """See `Primitive.get_min_rows_per_thread`. A 0-d array is passed to every thread."""
    message: "Message | None" = None
    """The collective that compiled code runs instead. It calls back only for a `CallbackReason`."""

    @functools.cached_property
    def _layouts(self) -> list[tuple[Shape, DType]]:
        return [(x.shape, dtypes.get_storage_dtype(x.dtype)) for x in (*self.inputs, *self.outputs)]

    def __call__(self, table: int) -> None:
        buffers: Any = map(_Bytes.from_address, _Words.from_address(table)[: len(self._layouts)])
        arrays = [np.ndarray(*layout, buffer) for layout, buffer in zip(self._layouts, buffers)]
        chunk_count = len(arrays[-1]) // self.min_rows_per_thread if self.min_rows_per_thread else 1
        if chunk_count <= 1 or (chunk_count := min(chunk_count, state.get_num_threads())) == 1:
            self._run(arrays)
            return
        from concurrent.futures import ThreadPoolExecutor  # It is slow to import.

        first_chunk, *other_chunks = zip(
            *[np.array_split(x, chunk_count) if x.ndim else [x] * chunk_count for x in arrays]
        )
        with ThreadPoolExecutor(chunk_count - 1) as pool:  # NumPy releases the GIL.
            pending = pool.map(self._run, other_chunks)
            self._run(first_chunk)
            list(pending)

    def _run(self, arrays: Sequence[Values]) -> None:
        # The function gets copies: a traceback, if nothing else, may keep them beyond the call.
        inputs, outputs = (
            map(allocator.copy_array, arrays[: len(self.inputs)]),
            arrays[len(self.inputs) :],
        )
        with np.errstate(all="ignore"):
            for array, values in zip(outputs, self.function(*inputs), strict=True):
                array[...] = values
