"""The process-wide entry point and thread pool. Workers run this code, so it is never unloaded."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

from pullback.core.locks import compile_lock
from pullback.loops.host import get_host_target
from pullback.loops.ir import Module
from pullback.loops.llvm_compile import compile_object
from pullback.runtime import disk_cache, loader, python_entry, thread_count, thread_pool
from pullback.runtime.structs import WORD_BYTES

_METH_FASTCALL = 0x80  # METH_FASTCALL
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_pool = (ctypes.c_int64 * (thread_pool.POOL_BYTES // WORD_BYTES)).from_buffer(
    mmap.mmap(-1, thread_pool.POOL_BYTES, mmap.MAP_PRIVATE)
)


def get_num_threads() -> int:
    """Return how many threads compiled code runs on."""
    if not _pool[thread_pool.Pool.THREAD_COUNT]:
        set_num_threads(thread_count.compute_default_count())
    return int(_pool[thread_pool.Pool.THREAD_COUNT])


def set_num_threads(count: int) -> None:
    """Run compiled code on `count` threads. Results have the same bits for any count."""
    _pool[thread_pool.Pool.THREAD_COUNT] = thread_count.validate_count(
        count, "The number of threads"
    )


def _reset_pool_after_fork() -> None:
    """Clear the worker state. A forked child has no workers, and starts them on demand."""
    count = _pool[thread_pool.Pool.THREAD_COUNT]
    ctypes.memset(_pool, 0, thread_pool.POOL_BYTES)
    _pool[thread_pool.Pool.THREAD_COUNT] = count


os.register_at_fork(after_in_child=_reset_pool_after_fork)


@functools.cache
def compile_runtime() -> bytes:
    def build() -> bytes:
        module = Module()
        thread_pool.emit_thread_pool(module)
        for function in module.functions.values():
            function.is_cold = True  # Its time goes to atomic operations, not to instructions.
        python_entry.emit_entry_points(module)
        return compile_object(module, get_host_target())

    return disk_cache.Entry("runtime", get_host_target()).read_or_build(build)


class Runtime:
    def __init__(self) -> None:
        get_num_threads()
        imports = python_entry.get_imports() | {"pullback_pool": ctypes.addressof(_pool)}
        self.symbols = loader.load(
            [compile_runtime()], thread_pool.EXPORTS + python_entry.EXPORTS, imports
        )
        self._name = ctypes.create_string_buffer(b"compiled")
        self._method = (ctypes.c_size_t * 4)(
            ctypes.addressof(self._name), self.symbols["pullback_enter"], _METH_FASTCALL, 0
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, _pool)))

    def make_builtin(self, description: tuple[Any, ...]) -> Callable[..., Any]:
        """Return the entry point bound to `description`, whose first item is the `Program`
        struct.
        """
        return _new_builtin(self._method, description, None)  # type: ignore[no-any-return]


_load_runtime_once = functools.cache(Runtime)


def get_runtime() -> Runtime:
    with compile_lock:  # A cache alone would let two threads load one each.
        return _load_runtime_once()
