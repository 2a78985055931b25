"""The interface to CuPy: memory, modules, launches and graphs.

All work is enqueued on CUDA's default stream, so memory can be reused as soon as it is freed.
"""

import array
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback.backends.cuda.runtime.blas import Blas
from pullback.backends.cuda.schedule.ir import Gemm
from pullback.core.array import Values
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.types import Shape
from pullback.loops import llvm_compile, ptx
from pullback.loops.ir import Module
from pullback.runtime import disk_cache

KernelLauncher = Callable[[int, int, Sequence[int], int], None]
"""Launches a kernel, given the block count, block size, buffer addresses and stream."""


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as reason:
        fix = 'Install the extra for it, with `pip install ".[cuda]"` in a clone of pullback.'
        raise make_error(RuntimeError, f"A GPU needs CuPy: {reason}.", fix=fix) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as reason:
        fix = "Check that nvidia-smi shows one, and that CUDA_VISIBLE_DEVICES does not hide it."
        raise make_error(RuntimeError, f"There is no GPU to use: {reason}.", fix=fix) from None
    return cupy


class Driver:
    """A handle to the first visible GPU."""

    def __init__(self) -> None:
        self.numpy = cupy = _import_cupy()
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        properties = self._runtime.getDeviceProperties(0)
        self.name: str = properties["name"].decode()
        capability = 10 * properties["major"] + properties["minor"]
        if capability < ptx.MIN_CAPABILITY:
            message = f"The {self.name} has compute capability {capability / 10}: too old."
            raise make_error(
                RuntimeError, message, fix=f"pullback needs {ptx.MIN_CAPABILITY / 10} or more."
            )
        self.target, self._pool = ptx.make_target(capability), cupy.cuda.MemoryPool()

    def make_current(self) -> None:
        """Make the GPU the current device. A thread must call this before any other method."""
        self._runtime.setDevice(0)

    def allocate(self, size: int) -> Any:
        """Return an allocation at address `ptr`, freed on garbage collection. May raise
        MemoryError.
        """
        return self._pool.malloc(max(size, 1))

    def get_memory_stats(self) -> dict[str, int]:
        return {
            "bytes_in_use": self._pool.used_bytes(),
            "bytes_reserved": self._pool.total_bytes(),
            "bytes_limit": self._runtime.memGetInfo()[1],
        }

    def write(self, address: int, values: Values) -> None:
        self.copy(address, values.ctypes.data, values.nbytes)  # CUDA stages it before returning.

    def read(self, address: int, shape: Shape, dtype: DType) -> Values:
        values = np.empty(shape, dtype)
        self._runtime.memcpy(
            values.ctypes.data, address, values.nbytes, self._runtime.memcpyDefault
        )
        return values

    def copy(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyDefault, stream)

    def fill_zeros(self, address: int, size: int) -> None:
        self._runtime.memsetAsync(address, 0, size, 0)

    def synchronize(self) -> None:
        self._runtime.streamSynchronize(0)

    def load_module(self, module: Module) -> dict[str, KernelLauncher]:
        """Load `module` and return its kernels by name. A reference to one keeps the module
        loaded.
        """
        text = ptx.emit_nvptx_text(module, self.target)
        compile_ptx = lambda: llvm_compile.compile_assembly(text, self.target).encode()
        loaded = self._cuda.function.Module()
        loaded.load(disk_cache.Entry("ptx", text, self.target).read_or_build(compile_ptx))
        names = [name for name, f in module.functions.items() if isinstance(f, ptx.KernelFunction)]
        return {name: functools.partial(self._launch, loaded.get_function(name)) for name in names}

    def _launch(
        self, function: Any, blocks: int, threads: int, addresses: Sequence[int], stream: int
    ) -> None:
        values = array.array("Q", addresses)
        base_address, count = values.buffer_info()
        parameter_pointers = array.array("Q", range(base_address, base_address + 8 * count, 8))
        self._cuda.driver.launchKernel(
            function.ptr,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream,
            parameter_pointers.buffer_info()[0],
            0,
        )

    def capture_graph(self, enqueue: Callable[[int], None]) -> Callable[[], None]:
        """Capture what `enqueue(stream)` enqueues as a CUDA graph, and return its launch
        function.
        """
        stream = self._cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            enqueue(stream.ptr)
        finally:
            graph = stream.end_capture()
        return functools.partial(graph.launch, self._cuda.Stream.null)

    @functools.cached_property
    def _blas(self) -> Blas:
        return Blas(self.allocate)

    def run_gemm(self, gemm: Gemm, addresses: Sequence[int], stream: int) -> None:
        self._blas.run_gemm(gemm, addresses, stream)

    # CuPy's own arrays, for the libraries that it wraps and for DLPack

    @functools.cached_property
    def scipy_linalg(self) -> Any:
        import cupyx.scipy.linalg

        return cupyx.scipy.linalg

    def make_view(self, address: int, shape: Shape, dtype: DType) -> Any:
        size = int(np.prod(shape)) * dtype.itemsize
        memory = self._cuda.MemoryPointer(self._cuda.UnownedMemory(address, size, None, 0), 0)
        return self.numpy.ndarray(shape, dtype, memory)

    @contextlib.contextmanager
    def use_default_stream(self) -> Iterator[None]:
        """Make CuPy use the default stream within the context, whatever the current stream is."""
        with self._cuda.Stream.null:
            yield
