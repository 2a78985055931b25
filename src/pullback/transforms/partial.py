"""A function with some of its arguments bound, as a pytree."""

import functools
from typing import Any

from pullback.core import tree


class Partial(functools.partial[Any]):
    """`functools.partial` whose bound arguments are leaves, so that it can pass through `jit`."""

    def __new__(cls, func: Any, /, *args: Any, **keywords: Any) -> "Partial":
        if isinstance(func, functools.partial):  # `functools.partial` would merge the arguments.
            func = _Opaque(func)
        return super().__new__(cls, func, *args, **keywords)


class _Opaque:
    """Wraps a `functools.partial` so that `Partial` does not flatten it."""

    def __init__(self, f: functools.partial[Any]) -> None:
        self.f = f

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self.f is (other.f if isinstance(other, _Opaque) else other)

    def __hash__(self) -> int:
        return hash(self.f)


tree.register(
    Partial,
    tree.NodeType(
        lambda f: ((f.args, f.keywords), f.func),
        lambda func, bound: Partial(func, *bound[0], **bound[1]),
    ),
)
