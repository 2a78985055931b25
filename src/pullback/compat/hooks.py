"""The hook through which jaxprs and traces reach the table of JAX's primitives.

The table is built from jaxprs and traces, so they cannot import it. The package assigns the hook.
"""

from collections.abc import Callable
from types import ModuleType

load_exporter: Callable[[], ModuleType]
"""Return `primitives.export`, which is large and so is imported on first use."""
