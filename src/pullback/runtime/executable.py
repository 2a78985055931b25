"""A compiled program as a Python function from arrays to a tuple of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import allocator, dtypes
from pullback.core.array import Values
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType
from pullback.primitives.linalg import lapack
from pullback.primitives.linalg.lapack import Lapack
from pullback.runtime import loader, state
from pullback.runtime.callback import Callback
from pullback.runtime.mpi import launcher


@frozen
class Interface:
    """The metadata that the runtime needs to call a compiled program."""

    arguments: Sequence[ArrayType]
    results: Sequence[ArrayType]
    forwarded: Sequence[int]
    """For each result, the index of the argument whose memory holds it, or -1."""
    arena_bytes: int
    scratch_bytes: int
    holds_gil: bool
    callbacks: Sequence[Callback]
    constants: dict[str, Values]
    """The constant arrays that the code imports, by name."""
    lapack_ops: Sequence[Lapack]
    largest_type: ArrayType | None
    """The largest array that it computes, to show if memory runs out."""
    donations: Sequence[tuple[int, bool]] = ()
    """The index of each donated argument, and whether the program overwrites it."""

    def get_imports(self) -> dict[str, int]:
        tables = {name: table.ctypes.data for name, table in self.constants.items()}
        return tables | {
            op.routine: lapack.get_routine_address(op.routine) for op in self.lapack_ops
        }


def _encode_result(aval: ArrayType, argument: int, keep_alive: list[Any]) -> list[int]:
    """Return the words of a `python_entry.Result`. Append their referents to `keep_alive`."""
    dtype, shape = dtypes.get_storage_dtype(aval.dtype), np.array(aval.shape, np.intp)
    allocate = functools.partial(allocator.empty, aval.shape, dtype)
    keep_alive += dtype, shape, allocate
    is_large = aval.nbytes >= allocator.MIN_POOLED_BYTES
    return [id(aval), argument, is_large * id(allocate), id(dtype), aval.ndim, shape.ctypes.data]


def load(objects: Sequence[bytes], interface: Interface) -> Callable[..., Any]:
    """Load `objects` as a function, which returns NotImplemented if its argument types differ."""
    runtime = state.get_runtime()
    messages = {n: x.message for n, x in enumerate(interface.callbacks) if x.message}
    imports = runtime.symbols | (launcher.get_world().get_imports(messages) if messages else {})
    library = loader.load(objects, ["main"], imports | interface.get_imports())

    def allocate_workspace(size: int) -> Values:
        try:
            return allocator.empty((size,), dtypes.uint8, is_temporary=True)
        except MemoryError:
            message = f"Cannot allocate {size / 2**30:.1f} GiB for a compiled function to work in."
            raise make_error(
                MemoryError, message, ("its largest array", interface.largest_type)
            ) from None

    def run_callback(index: int, table: int) -> None:
        if index >= 0:  # Loops pass -1 periodically so that Python runs signal handlers.
            interface.callbacks[index](table)

    donations = np.array(interface.donations, np.int64)
    keep_alive = [library, interface, run_callback, allocate_workspace, donations]
    words = [
        library["main"], len(interface.arguments), len(interface.results), interface.arena_bytes,
        interface.scratch_bytes, interface.holds_gil, id(run_callback), id(allocate_workspace),
        len(donations), donations.ctypes.data, *map(id, interface.arguments),
    ]  # fmt: skip
    for aval, argument in zip(interface.results, interface.forwarded):
        words += _encode_result(aval, argument, keep_alive)
    run = runtime.make_builtin((np.array(words, np.int64), *keep_alive))
    return lapack.limit_threads_for_calls(interface.lapack_ops, run)
