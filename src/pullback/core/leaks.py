"""`jax_check_tracer_leaks`: finding tracers that a traced function stored outside its results.

The search follows references from the function object itself, after it has returned. Its local
variables and results are not reachable from there, so any tracer that is found has escaped.
"""

import functools
import gc
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from pullback.core.array import Array
from pullback.core.errors import UnexpectedTracerError, describe_operand, make_error
from pullback.core.graph import Graph
from pullback.core.source_info import is_package_path
from pullback.core.tracing import Trace, Tracer, tracing

_LIBRARY_DIRECTORIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset, functools.partial)


def check_leaks(function: Any) -> None:
    """Raise if `function`, which has just returned, stored a tracer of the current trace."""
    trace, visited = tracing.trace, set()
    # Each entry has a flag for whether the user's code owns it. Our own objects may hold tracers.
    pending: list[tuple[Any, bool]] = [(function, True)]
    while pending:
        value, is_user_owned = pending.pop()
        if (key := (id(value), is_user_owned)) in visited:
            continue
        visited.add(key)
        if issubclass(type(value), Tracer) and value.owner is trace and is_user_owned:
            raise make_error(
                UnexpectedTracerError,
                f"Leaked trace: {trace.description} stored a traced array outside of its results.",
                describe_operand(value, "the array"),
                fix="Return the array instead of saving it in a global, a list or an attribute.",
            )
        if not issubclass(type(value), (Array, Trace, Graph, FrameType)):
            if type(value) not in _CONTAINER_TYPES:
                is_user_owned = not _is_internal(value)
            pending += [(referent, is_user_owned) for referent in _list_referents(value)]


def _is_internal(value: Any) -> bool:
    if type(value) is FunctionType:
        return is_package_path(value.__code__.co_filename)
    return is_package_path(_get_module_path(sys.modules.get(str(type(value).__module__))))


def _get_module_path(module: ModuleType | None) -> str:
    """Return the file of `module`, or "" if it has none, without running its `__getattr__`."""
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _list_referents(value: Any) -> list[Any]:
    """Return what `value` refers to. The global state of installed libraries is not searched."""
    if type(value) is FunctionType:
        names = () if _is_internal(value) else _iterate_names(value.__code__)
        referents = [value.__globals__.get(name) for name in names]
        referents += gc.get_referents(*value.__closure__ or ())
        return [*referents, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(type(value), (ModuleType, type)):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        path = _get_module_path(module)
        is_library = not path or is_package_path(path) or path.startswith(_LIBRARY_DIRECTORIES)
        if is_library and getattr(module, "__name__", None) != "__main__":
            return []
    return gc.get_referents(value)


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
