"""Functions that leave the process: as a portable file, or as an object file for C."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from pullback.export.symbolic_shapes import (
    SymbolicScope,
    is_symbolic_dim,
    symbolic_args_specs,
    symbolic_dim_bounds,
    symbolic_shape,
)

if _TYPE_CHECKING:
    from pullback.export.c_library import write_c_library
    from pullback.export.exported import Exported, default_export_platform, deserialize, export
    from pullback.export.tree_codec import (
        register_namedtuple_serialization,
        register_pytree_node_serialization,
    )

_LAZY_EXPORTS = {
    "Exported": "exported", "default_export_platform": "exported", "deserialize": "exported",
    "export": "exported", "register_namedtuple_serialization": "tree_codec",
    "register_pytree_node_serialization": "tree_codec", "write_c_library": "c_library",
}  # fmt: skip
"""Libraries import this package for `is_symbolic_dim`, and must not pay for the rest."""

__all__ = [
    "Exported", "SymbolicScope", "default_export_platform", "deserialize", "export",
    "is_symbolic_dim", "register_namedtuple_serialization", "register_pytree_node_serialization",
    "symbolic_args_specs", "symbolic_dim_bounds", "symbolic_shape", "write_c_library",
]  # fmt: skip


def __getattr__(name: str) -> _Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
