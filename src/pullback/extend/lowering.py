"""Lowerings of user-defined primitives: Python functions that the compiler traces and inlines."""

from dataclasses import dataclass
from typing import Any

from pullback.transforms.arguments import Function

__all__ = ["lower_fun", "register_lowering"]

_lowerings: dict[tuple[Any, str | None], Function] = {}
_SEARCH_ORDER = {"cpu": ("cpu", None), "cuda": ("cuda", "gpu", None, "cpu")}
"""A lowering is a traced function, so a GPU can run the CPU's if it has no other."""


@dataclass(frozen=True)
class _TracedLowering:
    fun: Function


def lower_fun(fun: Function, multiple_results: bool = True) -> _TracedLowering:
    """Return a lowering that traces `fun(*operands, **params)`, which must match the impl."""
    return _TracedLowering(fun)


def register_lowering(prim: Any, rule: Any, platform: str | None = None, **options: Any) -> Any:
    """Have the compiler use `rule`, from `lower_fun`. With any other, it calls the impl back."""
    if isinstance(rule, _TracedLowering):
        _lowerings[prim, platform] = rule.fun
    return rule


def find_lowering(prim: Any, platform: str) -> Function | None:
    """Return the most specific lowering of `prim` for `platform`, or None."""
    candidates = (_lowerings.get((prim, name)) for name in _SEARCH_ORDER[platform])
    return next(filter(None, candidates), None)
