"""Convert the structure of a pytree to JSON, and back."""

import base64
import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback.core import tree
from pullback.core.errors import make_error
from pullback.core.tree import PyTree, PyTreeDef
from pullback.export.schema import (
    MAX_DEPTH,
    TEXT,
    FormatError,
    Json,
    format_value,
    read_fields,
    read_instance,
    require,
)


class _Registration(NamedTuple):
    name: str
    serialize_auxdata: Callable[[Any], bytes]
    deserialize_auxdata: Callable[[bytes], Any]
    from_children: Callable[[Any, Sequence[Any]], Any]


_registrations: dict[type, _Registration] = {}
_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": collections.OrderedDict}
_BUILTIN_NAMES = {cls: name for name, cls in (_SEQUENCES | _MAPPINGS).items()}


def register_pytree_node_serialization[T](
    nodetype: type[T], *, serialized_name: str, serialize_auxdata: Callable[[Any], bytes],
    deserialize_auxdata: Callable[[bytes], Any],
    from_children: Callable[[Any, Sequence[Any]], Any] | None = None,
) -> type[T]:  # fmt: skip
    """Let a registered pytree class occur in a serialized function's arguments and results.

    Call it in the process that serializes and in the one that deserializes.
    """
    for cls, x in _registrations.items():
        if (cls is nodetype) != (x.name == serialized_name):
            message = f"{cls.__name__} is already registered for serialization as {x.name!r}."
            raise make_error(ValueError, message)
    if from_children is None:
        if (node_type := tree.registry.get(nodetype)) is None:
            message = f"{nodetype.__name__} is not a registered pytree class."
            raise make_error(ValueError, message, fix="Call register_pytree_node first.")
        from_children = node_type.unflatten
    _registrations[nodetype] = _Registration(
        serialized_name, serialize_auxdata, deserialize_auxdata, from_children
    )
    return nodetype


def register_namedtuple_serialization[T](nodetype: type[T], *, serialized_name: str) -> type[T]:
    """Let a named tuple class occur in a serialized function's arguments and results."""
    return register_pytree_node_serialization(
        nodetype, serialized_name=serialized_name, serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None, from_children=lambda _, items: nodetype(*items),
    )  # fmt: skip


def write_tree(structure: PyTreeDef) -> Json:
    if (node_data := structure.node_data()) is None:
        return "leaf"
    cls, data = node_data
    if cls is type(None):
        return None
    children = list(map(write_tree, structure.children()))
    if cls in _SEQUENCES.values():
        return {"type": _BUILTIN_NAMES[cls], "children": children}
    if cls in _MAPPINGS.values():
        root: Any = structure.spec.one_level()
        items = root.unflatten(children)  # In insertion order.
        if not all(type(key) in (str, int) for key in items):
            message = f"A serialized dict has str or int keys, but got {list(items)}."
            raise make_error(TypeError, message)
        return {"type": _BUILTIN_NAMES[cls], "keys": list(items), "children": list(items.values())}
    if cls not in _registrations:
        function = "namedtuple" if issubclass(cls, tuple) else "pytree_node"
        raise make_error(
            ValueError, f"Cannot serialize a pytree that contains a {cls.__name__}.",
            fix=f"Register the class with export.register_{function}_serialization.",
        )  # fmt: skip
    registration = _registrations[cls]
    encoded = base64.b64encode(registration.serialize_auxdata(data)).decode()
    return {"type": "custom", "name": registration.name, "data": encoded, "children": children}


def read_tree(value: Json) -> PyTreeDef:
    return tree.structure(_read_node(value, 0))


def _read_node(value: Json, depth: int) -> PyTree:
    require(depth <= MAX_DEPTH, f"a pytree is nested more than {MAX_DEPTH} deep")
    if value is None or value == "leaf":
        return value and object()
    kind = TEXT.read(read_instance(value, dict).get("type"))
    children = [_read_node(x, depth + 1) for x in read_instance(value.get("children"), list)]
    if kind in _SEQUENCES:
        read_fields(value, "type", "children")
        return _SEQUENCES[kind](children)
    if kind in _MAPPINGS:
        keys = read_instance(read_fields(value, "type", "keys", "children")[1], list)
        require(all(type(key) in (str, int) for key in keys), "a dict key is not a str or an int")
        require(len(set(keys)) == len(keys) == len(children), "a dict needs one key per child")
        return _MAPPINGS[kind](zip(keys, children))
    require(kind == "custom", f"the pytree node type {format_value(kind)} is unknown")
    _, name, encoded, _ = read_fields(value, "type", "name", "data", "children")
    registration = next((x for x in _registrations.values() if x.name == name), None)
    if registration is None:
        raise make_error(
            ValueError, f"The file uses the pytree class {format_value(name)}, which is unknown.",
            fix="Register it under that serialized_name before calling deserialize.",
        )  # fmt: skip
    try:
        data = registration.deserialize_auxdata(base64.b64decode(TEXT.read(encoded), validate=True))
        return registration.from_children(data, children)
    except (TypeError, ValueError) as error:
        raise FormatError(f"the pytree node {name!r} cannot be rebuilt: {error}") from error
