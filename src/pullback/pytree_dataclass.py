"""`dataclass`: a class of named fields that is a pytree."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, dataclass_transform, overload

from pullback import tree
from pullback.core import tree as trees
from pullback.core.errors import make_error
from pullback.tree_util import make_fields_node_type


@overload
def dataclass[Class: type](cls: Class, /) -> Class: ...
@overload
def dataclass(*, static: str | Iterable[str] = (), **options: Any) -> Any: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, tree.static))
def dataclass(cls: Any = None, /, *, static: str | Iterable[str] = (), **options: Any) -> Any:
    """Make `cls` a frozen dataclass and a pytree. `options` are those of `dataclasses.dataclass`.

    Fields are children, unless they are named in `static` or marked with `tree.static()`.
    Transforms rebuild an instance without calling `__init__`, so `__post_init__` may convert and
    check its input.

    >>> @dataclass(static="unit")
    ... class Length:
    ...     value: float
    ...     unit: str
    >>> tree.map(lambda x: 2 * x, Length(1.5, "m"))
    Length(value=3.0, unit='m')
    """
    if cls is None:
        return lambda cls: dataclass(cls, static=static, **options)  # type: ignore[call-overload]
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(cls, **{"frozen": True, **options})
    fields = dataclasses.fields(cls)
    names, static_names = (
        [f.name for f in fields],
        {static} if isinstance(static, str) else {*static},
    )
    if unknown := sorted(static_names.difference(names)):
        message = f"{cls.__name__} has no field `{unknown[0]}` to make static."
        raise make_error(ValueError, message, fix=f"Its fields are {', '.join(names)}.")
    meta_fields = [f.name for f in fields if f.name in static_names or f.metadata.get("static")]
    data_fields = [name for name in names if name not in meta_fields]
    trees.register(
        cls,
        make_fields_node_type(
            data_fields, meta_fields, functools.partial(_construct_without_init, cls)
        ),
    )
    return cls


def _construct_without_init(cls: type, fields: dict[str, Any]) -> Any:
    node: Any = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(node, name, value)
    return node
