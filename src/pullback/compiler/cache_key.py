"""A digest of a graph that is stable across processes, for the disk cache.

Pullback's classes and functions are hashed by name, because the cache key covers its source. The
key does not cover user code, so a graph that refers to any has no digest.
"""

import dataclasses
import functools
import hashlib
import io
import pickle
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from pullback.core.array import Concrete
from pullback.core.dtypes import ExtendedDType
from pullback.core.graph import Atom, Graph, Var
from pullback.core.source_info import Source
from pullback.core.static_args import Static
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import Elementwise

_TYPES_WITH_STABLE_REPR = {type(None), bool, int, float, complex, str, bytes, range, ExtendedDType}


class _UnstableValueError(Exception):
    """The value has no representation that is stable across processes."""


class Digest(NamedTuple):
    text: str
    persistent_ids: dict[Elementwise | Source, str]
    """Pickle IDs, determined by `text`, for the graph's unpicklable primitives and source
    locations.
    """

    def serialize(self, x: Any) -> bytes | None:
        """Return `x` pickled, or None if it contains an unpicklable object with no persistent
        ID.
        """
        names = self.persistent_ids

        class Pickler(pickle.Pickler):
            def persistent_id(self, obj: Any) -> str | None:
                return names.get(obj) if isinstance(obj, Elementwise | Source) else None

        try:
            Pickler(file := io.BytesIO()).dump(x)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return file.getvalue()

    def deserialize(self, contents: bytes) -> Any:
        """Unpickle `contents`, serialized by an equal digest, resolving IDs to this graph's
        objects.
        """

        class Unpickler(pickle.Unpickler):
            persistent_load = {name: x for x, name in self.persistent_ids.items()}.__getitem__

        return Unpickler(io.BytesIO(contents)).load()


def compute_digest(graph: Graph) -> Digest | None:
    """Return the digest of `graph`, or None if it has no stable one."""
    try:
        digests = _DigestCache()
        return Digest(digests.hash_object(graph), digests.persistent_ids)
    except (_UnstableValueError, RecursionError):
        return None


class _DigestCache(dict[int, tuple[Any, str]]):
    """Maps the `id` of each visited object to the object and its digest."""

    def __init__(self) -> None:
        self.persistent_ids: dict[Elementwise | Source, str] = {}

    def hash_object(self, x: Any) -> str:
        if type(x) in _TYPES_WITH_STABLE_REPR:
            return repr(x)
        if id(x) not in self:
            components = ",".join(map(self.hash_object, self.list_components(x)))
            text = f"{_get_qualified_name(type(x))}({components})"
            self[id(x)] = x, text if len(text) < 64 else hashlib.sha256(text.encode()).hexdigest()
        return self[id(x)][1]

    def list_components(self, x: Any) -> Any:
        match x:
            case Source():  # Only error messages use it, so it does not affect the code.
                return [self.persistent_ids.setdefault(x, f"line {len(self.persistent_ids)}")]
            case tuple() | list():
                return x
            case ArrayType():
                return x.shape, x.dtype, x.weak_type
            case np.dtype():
                return [str(x)]
            case Graph():
                return self.list_graph_components(x)
            case Elementwise():
                return [self.persistent_ids.setdefault(x, _hash_elementwise(x))]
            case Static():
                return [x.value]
            case Concrete():
                return x.aval, hashlib.sha256(x.values.tobytes()).digest()
            case np.generic():
                return [x.tobytes()]
            case types.FunctionType() if _is_pullback_module(x.__globals__.get("__name__")):
                closure_values = [cell.cell_contents for cell in x.__closure__ or ()]
                defaults = x.__defaults__, list((x.__kwdefaults__ or {}).items())
                code_location = (
                    x.__globals__["__name__"],
                    x.__code__.co_firstlineno,
                    x.__code__.co_code,
                )
                return (
                    *code_location,
                    repr(list(x.__code__.co_positions())),
                    closure_values,
                    defaults,
                )
            case type() if _is_pullback_module(x.__module__) or x.__module__ in (
                "builtins",
                "numpy",
            ):
                return [_get_qualified_name(x)]
            case _ if x is getattr(np, name := getattr(x, "__name__", ""), None):
                return [name]
            case _ if dataclasses.is_dataclass(x) and _is_pullback_module(type(x).__module__):
                return _list_compared_fields(x)
        raise _UnstableValueError

    def list_graph_components(self, graph: Graph) -> list[Hashable]:
        variables = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs)]
        var_names = {var: str(index) for index, var in enumerate(variables)}

        def format_atom(x: Atom) -> str:
            return var_names[x] if isinstance(x, Var) else self.hash_object(x.key)

        nodes = [
            " ".join([self.hash_object(n.primitive), *map(format_atom, n.inputs)])
            for n in graph.nodes
        ]
        return [tuple(x.aval for x in variables), *nodes, tuple(map(format_atom, graph.outputs))]


@functools.lru_cache(256)
def _hash_elementwise(primitive: Elementwise) -> str:
    """Return the digest of `primitive`. Cached, since it has many functions and recurs often."""
    return _DigestCache().hash_object(_list_compared_fields(primitive))


def _list_compared_fields(x: Any) -> list[Any]:
    """Return the dataclass fields of `x` that equality compares. No others affect the code."""
    return [getattr(x, field.name) for field in dataclasses.fields(x) if field.compare]


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_pullback_module(module: object) -> bool:
    return str(module).startswith("pullback.")
