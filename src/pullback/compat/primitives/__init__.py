"""JAX's primitives, as a two-way table over pullback's. The compiler never sees them.

Each family module defines primitives, whose `bind` calls pullback's functions, and export rules,
which express pullback's primitives as calls of `bind`. Families are imported on demand.
"""

import importlib
from typing import Any

from pullback.compat.primitives.base import PRIMITIVES

FAMILIES = (
    "elementwise", "shapes", "reductions", "indexing", "contractions", "control_flow",
    "custom_derivatives", "collectives", "windows", "linalg", "random",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    """Return the primitive for an attribute `name` such as "add_p"."""
    if name.endswith("_p"):
        for family in FAMILIES:
            importlib.import_module(f"{__name__}.{family}")
            if primitive := PRIMITIVES.get(name.removesuffix("_p")):
                return primitive
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
