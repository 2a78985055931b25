"""Values of the options that are not part of `jit`'s cache key, and the diagnostics they enable.

Changing one of these does not retrace any function. `configuration` declares and validates them.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

process_values: dict[str, Any] = {}
_thread_values = threading.local()


def get_option(name: str) -> Any:
    """Return the value of the option `name` in this thread."""
    return getattr(_thread_values, name, process_values.get(name))


@contextmanager
def override_option(name: str, value: Any) -> Iterator[None]:
    """Set the option `name` to `value` for this thread, within a `with` block."""
    outer_values = dict(vars(_thread_values))
    setattr(_thread_values, name, value)
    try:
        yield
    finally:
        vars(_thread_values).clear()
        vars(_thread_values).update(outer_values)


def log_if_enabled(name: str, message: str, *args: object) -> None:
    """If the option `name` is on, log `message % args` where JAX programs expect it."""
    if get_option(name):
        import logging  # It is slow to import, and most programs do not need it.

        logging.getLogger("jax").warning(message, *args)


def log_compile(function_name: str, argument_types: Sequence[object]) -> None:
    """Report a compilation, if `jax_log_compiles` is on."""
    message = "Compiling %s for argument types %s."
    log_if_enabled("jax_log_compiles", message, function_name, list(argument_types))
