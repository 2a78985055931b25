"""Batched calls of LAPACK and BLAS routines, from compiled code or from Python.

The routines come from SciPy, which exports their addresses for Cython. All of their arguments are
pointers.
"""

import contextlib
import ctypes
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from pullback.core import allocator
from pullback.core.array import Values
from pullback.core.capsules import get_capsule_name, get_capsule_pointer
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules

_MAX_SERIAL_BLAS_ELEMENTS, _MIN_THREADED_BLAS_ELEMENTS = 32 * 32, 512 * 512
"""Between these sizes BLAS would wake its threads, which then busy-wait for 0.1 s."""
_MAX_NARROW_SIDE, _MIN_THREADED_NARROW_ELEMENTS = 255, 1 << 21
"""A narrow matrix is factorized mostly by matrix-vector products, which synchronize the threads
for each column. While it fits in the cache that is a loss: 19 ms against 7 for a 5000 x 60 SVD."""


class Slot(NamedTuple):
    """An array argument: its index (results first, then operands) and batch stride in bytes."""

    array_index: int
    stride: int


type Argument = bytes | Slot | int
"""A pointer argument: to constant bytes, into an array, or to that many bytes of scratch."""


@frozen
class Lapack(Primitive, EagerRules):
    """Calls `routine` `count` times. The first `updated_count` operands are copied to results.

    The routine updates those copies in place. The other operands are read-only, and their slot
    indices follow those of the results.
    """

    routine: str
    arguments: tuple[Argument, ...]
    results: tuple[ArrayType, ...]
    updated_count: int
    count: int
    size: int
    """The element count of the largest matrix."""
    is_threaded: bool
    """Whether BLAS should use its own threads."""
    multiple_results = is_pure_first_order = True

    @property
    def name(self) -> str:
        return self.routine

    def parameters(self) -> dict[str, Any]:
        return {}

    def abstract_eval(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.results

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return True  # Both paths call the same routine.

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        return limit_threads_for_calls([self], self.impl)

    def impl(self, *values: Values) -> list[Values]:
        results = [allocator.copy_array(x) for x in values[: self.updated_count]]
        results += [np.zeros(aval.shape, aval.dtype) for aval in self.results[self.updated_count :]]
        base_addresses = [x.ctypes.data for x in (*results, *values[self.updated_count :])]
        pointers: list[Any] = [
            ctypes.create_string_buffer(x) if type(x) is int else x for x in self.arguments
        ]
        slots = [(i, x) for i, x in enumerate(self.arguments) if type(x) is Slot]
        for batch_index in range(self.count):
            for i, (array_index, stride) in slots:
                pointers[i] = base_addresses[array_index] + batch_index * stride
            call_routine(self.routine, *pointers)
        return results


@frozen
class VectorizedLapack(Primitive):
    """The results of `QR`, `Eigh` or `SVD` on a batch of real matrices, by LAPACK's algorithm in
    generated code that is vectorized across the batch. Only the CPU compiler creates it.
    """

    routine: Literal["qr", "eigh", "svd"]
    operand: ArrayType
    results: tuple[ArrayType, ...]
    is_lower: bool = True
    """The triangle that "eigh" reads."""
    updated_count: ClassVar[int] = 0
    multiple_results = is_pure_first_order = True

    @property
    def name(self) -> str:
        return f"vectorized_{self.routine}"

    @property
    def count(self) -> int:
        return math.prod(self.operand.shape[:-2])

    def parameters(self) -> dict[str, Any]:
        return {}

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return self.results


@functools.cache
def get_routine_address(routine: str) -> int:
    capsules = _load_cython_exports("cython_blas") | _load_cython_exports("cython_lapack")
    # An ILP64 build would read and write 8 bytes through each of our pointers to an int32.
    signature = (get_capsule_name(capsules["dgetrf"]) or b"").decode()
    if not signature.startswith("void (int *"):
        message = (
            "Linear algebra requires a SciPy whose LAPACK takes 32-bit integers (LP64), but the "
            f"installed one declares dgetrf as `{signature}`."
        )
        raise make_error(
            RuntimeError, message, fix="Install an LP64 build, such as the wheel on PyPI."
        )
    return get_capsule_pointer(capsules[routine])


@functools.cache
def _load_cython_exports(extension: str) -> Any:
    """Return the C API of `scipy.linalg.<extension>`, without the 10x slower package import."""
    name, package = f"scipy.linalg.{extension}", importlib.util.find_spec("scipy.linalg")
    if name in sys.modules:
        return importlib.import_module(name).__pyx_capi__
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules.pop(name, None)  # Otherwise a later import would not bind it in the package.
    return module.__pyx_capi__


def call_routine(routine: str, *pointers: Any) -> None:
    _get_foreign_function(routine, len(pointers))(*pointers)


@functools.cache
def _get_foreign_function(routine: str, argument_count: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(get_routine_address(routine))


def should_use_threads(size: int, factorized_shape: Sequence[int] = ()) -> bool:
    """Whether BLAS should use its own threads, if the largest matrix has `size` elements."""
    is_narrow = any(side <= _MAX_NARROW_SIDE for side in factorized_shape)
    return size >= (_MIN_THREADED_NARROW_ELEMENTS if is_narrow else _MIN_THREADED_BLAS_ELEMENTS)


def limit_threads_for_calls(calls: Sequence[Lapack], f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f`, which makes `calls`, to limit BLAS to one thread unless more are profitable."""
    max_size = max((op.size for op in calls), default=0)
    wakes_threads = max_size > _MAX_SERIAL_BLAS_ELEMENTS or any(map(_is_always_threaded, calls))
    is_threaded = any(op.is_threaded for op in calls)
    return _limit_blas_threads()(f) if wakes_threads and not is_threaded else f


def _is_always_threaded(op: Lapack) -> bool:
    """Whether OpenBLAS runs `op` on several threads at any size, as for a multi-column `getrs`."""
    return op.routine.endswith("getrs") and op.results[0].shape[-2] > 1


@contextlib.contextmanager
def _limit_blas_threads() -> Iterator[None]:
    # Only the caller that lowers a thread count restores it, so overlapping callers cannot leave it
    # at 1.
    lowered = [(blas, count) for blas in _list_blas_libraries() if (count := blas.num_threads) > 1]
    try:
        for blas, _ in lowered:
            blas.set_num_threads(1)
        yield
    finally:
        for blas, count in lowered:
            blas.set_num_threads(count)


@functools.cache
def _list_blas_libraries() -> Any:
    import threadpoolctl

    get_routine_address("dgetrf")  # Loads SciPy's own BLAS library.
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
