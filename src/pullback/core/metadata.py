"""The name and docstring of a public function that a factory creates."""

from collections.abc import Callable
from typing import Any


def set_metadata[F: Callable[..., Any]](
    function: F, name: str, doc: str, module: str | None = None
) -> F:
    """Set the `name`, `doc` and, unless it is None, the `module` of `function`, and return it."""
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, module or function.__module__
    return function
