"""Loading object files into the process, and unloading them."""

import collections
import functools
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pullback.loops.host import get_host_target
from pullback.loops.llvm_binding import using_llvm
from pullback.loops.llvm_compile import acquire_target_machine

_LIBRARIES_PER_LINKER = 64
"""A linker retains 9 kB per library that it ever loaded, so linkers are replaced periodically."""

_library_ids = itertools.count()
_loaded: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}
"""A weak reference to each `Library`, with its code and its linker, by the reference's `id`."""
_dead_references = collections.deque[weakref.ref[Any]]()
"""References to dead libraries. Their callback is a built-in, so it cannot lose a signal."""


class Library(dict[str, int]):
    """The address of each export. The code stays loaded for the lifetime of this object."""


@functools.lru_cache(1)
def _get_linker(generation: int) -> Any:
    with using_llvm() as llvm:
        return llvm.create_lljit_compiler(
            acquire_target_machine(llvm, get_host_target()), use_jit_link=True
        )


def _unload_library(reference: weakref.ref[Any]) -> None:
    _, linked, _linker_kept_alive = _loaded.pop(id(reference))
    linked.close()


def load(objects: Sequence[bytes], exports: Collection[str], imports: Mapping[str, int]) -> Library:
    """Link `objects`. Symbols not in `imports` resolve to CPython and the C library."""
    with using_llvm() as llvm:
        while _dead_references:
            _unload_library(_dead_references.popleft())
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        library_id = next(_library_ids)
        linker = _get_linker(library_id // _LIBRARIES_PER_LINKER)
        linked = builder.link(linker, f"pullback{library_id}")
    library = Library({name: linked[name] for name in exports})
    reference = weakref.ref(library, _dead_references.append)
    _loaded[id(reference)] = reference, linked, linker
    return library
