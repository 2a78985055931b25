"""Access to llvmlite's binding, which is not thread-safe and is slow to import."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pullback.core.locks import llvm_lock


@contextlib.contextmanager
def using_llvm() -> Iterator[Any]:
    """Hold the LLVM lock and yield llvmlite's binding, importing it on first use."""
    with llvm_lock:
        import llvmlite.binding

        yield llvmlite.binding
