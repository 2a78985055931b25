"""The `Device` for a GPU: transfers, compilation and eager execution."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.cuda import tuning
from pullback.backends.cuda.backend import CudaBackend
from pullback.backends.cuda.runtime.driver import Driver
from pullback.backends.cuda.runtime.program import allocate_or_raise
from pullback.compiler.backend import trace_primitive
from pullback.compiler.cache import estimate_memory_usage, programs
from pullback.core import dtypes
from pullback.core.array import Array, Concrete, Values
from pullback.core.devices import CommittedArray, Device, Executable
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.locks import compile_lock
from pullback.core.primitive import Primitive
from pullback.core.settings import active
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import Reshape


class Gpu(Device):
    platform = "gpu"

    def __init__(self, driver: Driver) -> None:
        self.driver, self.device_kind = driver, driver.name
        self._backend = CudaBackend(self, driver)
        # Scalars recur often, and a host-to-device copy costs more than a launch.
        self._upload_scalar = functools.lru_cache(tuning.MAX_CACHED_SCALARS)(
            lambda aval, bits: self._upload_array(aval, np.frombuffer(bits, np.uint8)).memory
        )

    def _allocate_array(self, aval: ArrayType) -> CommittedArray:
        self.driver.make_current()
        return CommittedArray(
            aval, self, allocate_or_raise(self.driver, aval.nbytes, ("the array", aval))
        )

    def put(self, x: Concrete) -> Concrete:
        if type(x) is CommittedArray and x.device is self:
            return x
        if not x.shape:
            return CommittedArray(x.aval, self, self._upload_scalar(x.aval, x.values.tobytes()))
        return self._upload_array(x.aval, x.values)

    def _upload_array(self, aval: ArrayType, values: Values) -> CommittedArray:
        array = self._allocate_array(aval)
        self.driver.write(array.memory.ptr, values)
        return array

    def read(self, x: CommittedArray) -> Values:
        self.driver.make_current()
        return self.driver.read(x.memory.ptr, x.shape, dtypes.get_storage_dtype(x.dtype))

    def synchronize(self) -> None:
        self.driver.make_current()
        self.driver.synchronize()

    def memory_stats(self) -> dict[str, int]:
        self.driver.make_current()
        return self.driver.get_memory_stats()

    def compile(self, graph: Graph) -> Executable:
        return self._backend.compile(graph)

    def compile_primitive(self, primitive: Primitive, types: Sequence[ArrayType]) -> Executable:
        key = self, primitive, *types  # Avoids tracing the primitive on each call.
        if not (executable := programs.get(key)):
            graph = trace_primitive(primitive, types)
            programs.put(key, executable := self.compile(graph), estimate_memory_usage(graph))
        return executable

    def apply(self, primitive: Primitive, args: Sequence[Concrete]) -> Sequence[Array]:
        if active.settings.debug_nans:
            fix = "Run the program on the CPU to find the NaN."
            raise make_error(NotImplementedError, "debug_nans cannot follow a GPU's work.", fix=fix)
        types, device_args = [x.aval for x in args], list(map(self.put, args))
        if isinstance(primitive, Reshape):
            return [CommittedArray(primitive.abstract_eval(*types), self, device_args[0].memory)]
        return self.compile_primitive(primitive, types)(*device_args)  # type: ignore[no-any-return]

    # DLPack. The other library may mutate its array, so both directions copy.

    def export_dlpack(self, x: CommittedArray) -> Any:
        """Return a copy of `x` as a CuPy array."""
        self.driver.make_current()
        with self.driver.use_default_stream():
            copy = self.driver.make_view(x.memory.ptr, x.shape, x.dtype).copy()
        self.synchronize()
        return copy

    def import_dlpack(self, foreign: Any) -> Array:
        self.driver.make_current()
        with self.driver.use_default_stream():
            source = self.driver.numpy.from_dlpack(foreign)
            destination = self._allocate_array(ArrayType(source.shape, source.dtype))
            self.driver.make_view(destination.memory.ptr, destination.shape, destination.dtype)[
                ...
            ] = source
        self.synchronize()
        return convert(destination, dtypes.canonicalize(destination.dtype))

    def __reduce__(self) -> Any:
        return first, ()

    def __repr__(self) -> str:
        return "CudaDevice(id=0)"

    def __str__(self) -> str:
        return "cuda:0"


_get_cached_gpu = functools.cache(lambda: Gpu(Driver()))


def first() -> Gpu:
    """Return the first visible GPU, the only one that a process uses. Pickles name this
    function.
    """
    with compile_lock:  # Without the lock, two threads could each create a `Gpu`.
        return _get_cached_gpu()
