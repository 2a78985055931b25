"""Submodules that are imported when they are first used, so that other programs start sooner."""

import importlib
from collections.abc import Callable, Collection
from types import ModuleType


def make_submodule_getattr(package: str, names: Collection[str]) -> Callable[[str], ModuleType]:
    """Return a `__getattr__` for `package` that imports the submodules in `names`."""

    def import_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return import_submodule
