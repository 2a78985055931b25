"""The events of `hooks.listener`. Only slow paths emit them, so a cached call has no overhead."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Code = Callable[..., Any]


class EventListener:
    """Receives trace and compile events, and may wrap the code. This base class is a no-op."""

    def trace_scope(self, description: str) -> AbstractContextManager[None]:
        """Return a context manager that encloses the tracing of a function."""
        return nullcontext()

    def on_cache_miss(self, arguments: Any, types: Sequence[Any]) -> None:
        """Report that `jit` has no cached trace for `arguments`."""

    def compile_function(
        self, description: str, graph: Any, compile: Callable[[Any], Code]
    ) -> Code:
        """Return the compiled code for the `graph` of a `jit` function."""
        return compile(graph)

    def compile_primitive(
        self, primitive: Any, types: Sequence[Any], compile: Callable[..., Code]
    ) -> Code:
        """Return the compiled code for a `primitive` that is applied outside `jit`."""
        return compile(primitive, types)

    def wrap_numpy_function(self, run: Code) -> Code:
        """Return `run`, a NumPy implementation, optionally wrapped."""
        return run
