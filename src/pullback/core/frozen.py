"""`frozen` and `record`: the dataclass decorators for primitives and compiler IRs.

`dataclass(frozen=True)` compiles six methods per class, which took a fifth of the time to the first
result. These process a class on its first use, and compile only `__init__`. Only mypy enforces
immutability.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, dataclass_transform

from pullback.core.locks import intern_lock


class _LazyAttribute:
    """A class attribute that `compute` replaces with its value on first access."""

    def __init__(self, cls: type, name: str, compute: Callable[[Any], Any]) -> None:
        self.cls, self.name, self.compute = cls, name, compute

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        with intern_lock:  # `dataclass` modifies the class, so it must run only once.
            if vars(self.cls)[self.name] is self:
                setattr(self.cls, self.name, self.compute(self.cls))
        return vars(self.cls)[self.name]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen[Class: type](cls: Class) -> Class:
    """Make `cls` a dataclass that is compared, hashed and shown by its fields."""
    key: Callable[[Any], Any]

    def get_key(self: Any) -> Any:
        nonlocal key
        key = operator.attrgetter("__class__", *[x.name for x in _list_fields(cls) if x.compare])
        return key(self)

    key = get_key
    _add_missing_attributes(
        record(cls),
        __eq__=lambda self, other: type(self) is type(other) and key(self) == key(other),
        __hash__=lambda self: hash(key(self)),
    )
    return cls


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def record[Class: type](cls: Class) -> Class:
    """Make `cls` a mutable dataclass that is compared by identity, and shown by its fields."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclass` would derive one from the signature.

    def format_repr(self: Any) -> str:
        items = (f"{x.name}={getattr(self, x.name)!r}" for x in _list_fields(cls) if x.repr)
        return f"{type(self).__qualname__}({', '.join(items)})"

    def compile_init(self: Any, *args: Any, **kwargs: Any) -> None:
        cls.__init__ = _generate_init(cls)  # type: ignore[misc]
        cls.__init__(self, *args, **kwargs)  # type: ignore[misc]

    make_lazy = functools.partial(_LazyAttribute, cls)
    _add_missing_attributes(
        cls,
        __init__=compile_init,
        __repr__=format_repr,
        __dataclass_fields__=make_lazy("__dataclass_fields__", _process_class),
        __match_args__=make_lazy("__match_args__", _list_positional_names),
    )
    return cls


def _add_missing_attributes(cls: type, **attributes: Any) -> None:
    for name in attributes.keys() - vars(cls).keys():
        setattr(cls, name, attributes[name])


def _process_class(cls: Any) -> Any:
    dataclasses.dataclass(cls, init=False, repr=False, eq=False, match_args=False)
    return vars(cls)["__dataclass_fields__"]


def _list_fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls)


def _list_positional_names(cls: Any) -> tuple[str, ...]:
    return tuple(x.name for x in _list_fields(cls) if x.init and not x.kw_only)


def _generate_init(cls: type) -> Any:
    """Return an `__init__` as `dataclass` would for the fields of `cls`, in a third of the time."""
    namespace: dict[str, Any] = {"MISSING": dataclasses.MISSING}
    positional, keyword_only, body = ["self"], list[str](), list[str]()
    for field in dataclasses.fields(cls):
        name = parameter = value = field.name
        if field.default_factory is not dataclasses.MISSING:
            namespace[f"make_{name}"], parameter = field.default_factory, f"{name}=MISSING"
            value = f"make_{name}()" + f" if {name} is MISSING else {name}" * field.init
        elif not field.init:
            continue
        elif field.default is not dataclasses.MISSING:
            namespace[f"default_{name}"], parameter = field.default, f"{name}=default_{name}"
        if field.init:
            (keyword_only if field.kw_only else positional).append(parameter)
        body.append(f"self.{name} = {value}")
    if hasattr(cls, "__post_init__"):
        body.append("self.__post_init__()")
    parameters = ", ".join(positional + ["*"] * bool(keyword_only) + keyword_only)
    exec(f"def __init__({parameters}): {'; '.join(body) or 'pass'}", namespace)
    namespace["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return namespace["__init__"]
