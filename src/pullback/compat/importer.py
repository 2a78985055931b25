"""The import hook. Each `jax.*` and `jaxlib.*` module is a facade that re-exports pullback's names.

A facade is a separate module object, so it has JAX's name, and patching it does not affect
pullback.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from pullback.compat import version
from pullback.compat.aliases import get_alias_modules, get_aliases
from pullback.compat.module_map import MODULE_ALIASES, PLACEHOLDERS, REEXPORTS
from pullback.compat.placeholders import make_placeholder
from pullback.configuration import adopt_jax_dialect
from pullback.core import hooks
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.numpy import methods

_PULLBACK_ONLY_MODULES = {
    "__main__", "backends", "cli", "compat", "compiler", "configuration", "control", "core",
    "eager", "expr", "interpreters", "layers", "loops", "optimizers", "placement", "primitives",
    "pytree_dataclass", "reports", "runtime", "saving", "sparsity", "tensor_files", "transforms",
    "tree_view",
}  # fmt: skip
"""The modules that have no counterpart in JAX."""
_ROOT_PACKAGES = ("jax", "jaxlib")
_MISSING = object()
STARTUP_DIRECTORY = os.path.join(os.path.dirname(__file__), "startup")


def install() -> None:
    """From now on, `import jax` gets pullback in this process, whether or not JAX is installed."""
    jax_module = sys.modules.get("jax")
    if jax_module is not None and not isinstance(
        getattr(jax_module, "__loader__", None), JaxImporter
    ):
        raise make_error(
            RuntimeError,
            "pullback cannot answer `import jax`, because JAX is already imported.",
            fix="Call pullback.install() before anything imports jax, or use `pullback run`.",
        )
    if IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, IMPORTER)


def install_in_children() -> None:
    """Make child interpreters run `startup/sitecustomize.py`, through PYTHONPATH."""
    python_path = os.environ.get("PYTHONPATH")
    if STARTUP_DIRECTORY not in (python_path or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = (
            STARTUP_DIRECTORY + os.pathsep + python_path if python_path else STARTUP_DIRECTORY
        )


class JaxImporter:
    """Finds and loads the facades."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ROOT_PACKAGES:
            return None
        if not _has_module(name):
            _raise_if_importing(name, sys._getframe(1))
            return None
        backing_spec = _find_backing_spec(_get_table_key(name))
        # Each is a package with an empty path, so that no part of an installed JAX can be found.
        spec = ModuleSpec(
            name, IMPORTER, origin=backing_spec.origin if backing_spec else None, is_package=True
        )
        spec.loader_state, spec.has_location = (
            backing_spec and backing_spec.name,
            bool(backing_spec),
        )
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        backing_name = module.__spec__.loader_state
        _populate_facade(
            module,
            importlib.import_module(backing_name) if backing_name else ModuleType(module.__name__),
        )
        if module.__name__ == "jax":
            _initialize_jax_root(module)

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Answer `importlib.metadata.version("jax")`, whether or not JAX is installed."""
        if context.name in _ROOT_PACKAGES:
            from pullback.compat.distribution import FacadeDistribution

            yield FacadeDistribution(context.name)


IMPORTER: Any = JaxImporter()


def _initialize_jax_root(root: ModuleType) -> None:
    # Lazy: only `import jax` needs them.
    from pullback.compat import backend, jaxprs, layout, types, user_traces

    adopt_jax_dialect()
    vars(root).update(__version__=version.__version__, __version_info__=version.__version_info__)
    for adapter in (backend, jaxprs, layout, types, user_traces):
        for (cls, name), field in adapter.JAX_PROPERTIES.items():
            hooks.add_members(cls, {name: field})
    hooks.add_members(Array, {"__array_namespace__": _get_array_namespace})


def _get_array_namespace(x: Array, /, *, api_version: str | None = None) -> ModuleType:
    """Return `jax.numpy`, by whose name SciPy and scikit-learn recognize immutable arrays."""
    methods.__array_namespace__(x, api_version=api_version)  # It validates `api_version`.
    return importlib.import_module("jax.numpy")


def _describe_missing_name(path: str) -> str:
    return (
        f"This `jax` is pullback, standing for JAX {version.__version__}. "
        f"If that has {path}, pullback lacks it."
    )


def _raise_if_importing(name: str, frame: FrameType | None) -> None:
    """Raise an ImportError for `name`, unless `frame` belongs to a query such as `find_spec`.

    Python's own error would not mention pullback, and it discards the message of `__getattr__`.
    """
    callers = set()
    while frame and frame.f_globals.get("__name__") == "importlib._bootstrap":
        callers.add(frame.f_code.co_name)
        frame = frame.f_back
    parent, _, attribute = name.rpartition(".")
    fix = _describe_missing_name(name)
    if "_handle_fromlist" in callers:
        raise ImportError(f"cannot import name {attribute!r} from {parent!r}. {fix}", name=parent)
    if "_find_and_load" in callers:
        raise ModuleNotFoundError(f"No module named {name!r}. {fix}", name=name)


def _get_table_key(module_name: str) -> str:
    """Return the key of `module_name` in the tables of `module_map`."""
    return "" if module_name == "jax" else module_name.removeprefix("jax.")


def _has_module(module_name: str) -> bool:
    return _has_implemented_module(module_name) or module_name in get_alias_modules()


def _has_implemented_module(module_name: str) -> bool:
    """Whether `module_name` exists apart from its aliases."""
    key = _get_table_key(module_name)
    table_keys = (*MODULE_ALIASES, *REEXPORTS, *PLACEHOLDERS)
    is_listed = any(f"{table_key}.".startswith(f"{key}.") for table_key in table_keys)
    return not module_name.startswith("jax.jaxlib") and (
        is_listed or _find_backing_spec(key) is not None
    )


def _find_backing_spec(submodule: str) -> ModuleSpec | None:
    """Return the spec of the pullback module that implements `jax.<submodule>`, or None."""
    if submodule not in MODULE_ALIASES and submodule.partition(".")[0] in _PULLBACK_ONLY_MODULES:
        return None
    try:
        return importlib.util.find_spec(
            f"pullback.{MODULE_ALIASES.get(submodule, submodule)}".rstrip(".")
        )
    except ModuleNotFoundError:  # Its parent is missing, or is no package.
        return None


def _list_reexports(submodule: str) -> dict[str, tuple[str, str]]:
    """Return the source module and attribute of each name that `REEXPORTS` adds to `submodule`."""
    return {
        jax_name: (f"pullback.{source}", pullback_name or jax_name)
        for source, names in REEXPORTS.get(submodule, {}).items()
        for jax_name, _, pullback_name in (name.partition("=") for name in names.split())
    }


def _populate_facade(facade: ModuleType, backing_module: ModuleType) -> None:
    """Copy the names of `backing_module` to `facade`. All other names are lazy."""
    submodule = _get_table_key(facade.__name__)
    reexports, unsupported = _list_reexports(submodule), PLACEHOLDERS.get(submodule, "").split()
    public = {
        name: value
        for name, value in vars(backing_module).items()
        if not name.startswith("_") and not isinstance(value, ModuleType) and name not in reexports
    }
    exported_names = [*getattr(backing_module, "__all__", public), *reexports]

    def find_attribute(name: str) -> Any:
        """Return the attribute `name`, disregarding aliases and submodules, or `_MISSING`."""
        if name in vars(facade):
            return vars(facade)[name]
        if name in reexports:
            source, attribute = reexports[name]
            value = getattr(importlib.import_module(source), attribute)
            return vars(facade).setdefault(name, value)
        if name in exported_names:
            return getattr(backing_module, name)
        if name in unsupported or f"{name}()" in unsupported:
            placeholder = make_placeholder(f"{facade.__name__}.{name}", name not in unsupported)
            return vars(facade).setdefault(name, placeholder)
        return _MISSING

    def get_attribute(name: str) -> Any:
        path = f"{facade.__name__}.{name}"
        if name.isidentifier() and _has_implemented_module(path):
            return importlib.import_module(path)
        if (value := find_attribute(name)) is not _MISSING:
            return value
        if (value := _resolve_alias(path)) is not _MISSING:
            return vars(facade).setdefault(name, value)
        if path in get_alias_modules():
            return importlib.import_module(path)
        message = f"module {facade.__name__!r} has no attribute {name!r}"
        raise make_error(AttributeError, message, fix=_describe_missing_name(path))

    vars(facade).update(
        public, __doc__=backing_module.__doc__, __all__=exported_names,
        __getattr__=get_attribute, __find_attribute__=find_attribute,
        __dir__=lambda: sorted({*vars(facade), *exported_names}),
    )  # fmt: skip


def _resolve_alias(path: str) -> Any:
    """Return the object that pullback has at another of JAX's paths for `path`, or `_MISSING`."""
    for alias in get_aliases(path):
        if alias in get_alias_modules():
            return importlib.import_module(alias)
        module_name, _, name = alias.rpartition(".")
        if _has_implemented_module(module_name):
            value = importlib.import_module(module_name).__find_attribute__(name)
            if value is not _MISSING:
                return value
    return _MISSING
