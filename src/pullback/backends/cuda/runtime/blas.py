"""Call cuBLAS through ctypes, because CuPy's wrappers reject CUDA graph capture."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule.ir import Gemm, MatrixBatch
from pullback.core.errors import make_error

_STATUS_ALLOC_FAILED = 3


class Blas:
    def __init__(self, allocate: Callable[[int], Any]) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # CuPy finds it in the same way.

        self.library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self.handle, self.lock, self.stream = c_void_p(), threading.Lock(), -1
        self.workspace = allocate(tuning.BLAS_WORKSPACE_BYTES)
        _check_status(self.library.cublasCreate_v2(ctypes.byref(self.handle)))

    def run_gemm(self, gemm: Gemm, addresses: Sequence[int], stream: int) -> None:
        """Enqueue `gemm`. cuBLAS is column-major, so a row-major result uses the transposed
        problem.
        """
        is_row_major, dtype = gemm.out.column_stride == 1, gemm.out.buffer.dtype
        pairs = list(zip((gemm.lhs, gemm.rhs, gemm.out), addresses))
        lhs, rhs, out = (_make_matrix_arguments(x, address, is_row_major) for x, address in pairs)
        first, second = (rhs, lhs) if is_row_major else (lhs, rhs)
        dimensions = (gemm.columns, gemm.rows) if is_row_major else (gemm.rows, gemm.columns)
        type_prefix, scalar_type = (
            ("S", ctypes.c_float) if dtype.itemsize == 4 else ("D", ctypes.c_double)
        )
        arguments = [
            self.handle,
            first[0],
            second[0],
            *dimensions,
            gemm.depth,
            ctypes.byref(scalar_type(1)),
        ]
        for part in first[1:], second[1:], [ctypes.byref(scalar_type(0))], out[1:]:
            arguments += part if gemm.batch_size > 1 else part[:2]
        # Only the unbatched routine uses split-K for a long reduction.
        name = f"cublas{type_prefix}gemm" + ("StridedBatched" if gemm.batch_size > 1 else "_v2")
        with self.lock:
            if stream != self.stream:  # cublasSetStream also resets the workspace.
                _check_status(self.library.cublasSetStream_v2(self.handle, c_void_p(stream)))
                workspace = c_void_p(self.workspace.ptr), c_size_t(tuning.BLAS_WORKSPACE_BYTES)
                _check_status(self.library.cublasSetWorkspace_v2(self.handle, *workspace))
                self.stream = stream
            _check_status(
                getattr(self.library, name)(*arguments, *[gemm.batch_size] * (gemm.batch_size > 1))
            )


def _make_matrix_arguments(x: MatrixBatch, address: int, transposed: bool) -> list[Any]:
    """Return cuBLAS's transpose flag, pointer, leading dimension and batch stride for `x`."""
    inner_stride = x.column_stride if transposed else x.row_stride
    pointer = c_void_p(address + x.offset * x.buffer.dtype.itemsize)
    return [
        int(inner_stride != 1),
        pointer,
        c_int(max(x.row_stride, x.column_stride)),
        c_longlong(x.batch_stride),
    ]


def _check_status(status: int) -> None:
    if status:
        raise make_error(
            MemoryError if status == _STATUS_ALLOC_FAILED else RuntimeError,
            f"cuBLAS returned status {status}.",
        )
