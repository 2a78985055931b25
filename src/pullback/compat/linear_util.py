"""Functions of pytrees as functions of their leaves, as `linear_util` and `api_util` wrap them."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from pullback.core import tree
from pullback.core.settings import active
from pullback.core.tree import PyTreeDef
from pullback.transforms.arguments import Function, describe_transform


class StoreException(Exception):
    """An auxiliary output was read before the call that produces it."""


class _Store:
    """The auxiliary output of the most recent call of a transformed function."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def store(self, value: Any) -> None:
        self.values = [value]

    def get_value(self) -> Any:
        if not self.values:
            raise StoreException("The auxiliary output is empty: the function was not called.")
        return self.values[0]


@dataclass(frozen=True)
class WrappedFun:
    """The function `f`, and `call_wrapped`, which is `f` with each of `transforms` applied."""

    f: Function
    call_wrapped: Function = field(compare=False)
    transforms: tuple[tuple[Function, tuple[Any, ...]], ...] = ()
    params: tuple[tuple[str, Any], ...] = ()
    stores: tuple[_Store, ...] = field(default=(), compare=False)
    debug_info: Any = field(default=None, compare=False)


def debug_info(traced_for: str, fun: Function, *args: Any, **kwargs: Any) -> str:
    """Return the label of `fun` for error messages."""
    return describe_transform(traced_for, fun)


def wrap_init(
    f: Function, params: dict[str, Any] | None = None, *, debug_info: Any = None
) -> WrappedFun:
    """Wrap `f`, which also receives `params` as keyword arguments."""
    call = functools.partial(f, **params) if params else f
    return WrappedFun(f, call, params=tuple(sorted((params or {}).items())), debug_info=debug_info)


def _add_transform(
    fun: WrappedFun, gen: Function, static_args: tuple[Any, ...], *stores: _Store
) -> WrappedFun:
    return replace(
        fun,
        call_wrapped=functools.partial(gen, fun.call_wrapped, *stores, *static_args),
        transforms=((gen, static_args), *fun.transforms),
        stores=(*stores, *fun.stores),
    )


def transformation2(gen: Function) -> Callable[..., WrappedFun]:
    """Decorate `gen(f, *static_args, *args, **kwargs)`, which calls `f`."""
    return lambda fun, *static_args: _add_transform(fun, gen, static_args)


def transformation_with_aux2(gen: Function) -> Callable[..., tuple[WrappedFun, Callable[[], Any]]]:
    """Decorate `gen(f, store, *static_args, *args, **kwargs)`, which calls `store.store(aux)`."""

    def transform(fun: WrappedFun, *static_args: Any) -> tuple[WrappedFun, Callable[[], Any]]:
        store = _Store()
        return _add_transform(fun, gen, static_args, store), store.get_value

    return transform


def _run_generator(gen: Function, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    # Closing the generator exits its `with` blocks, also if `f` raises.
    with contextlib.closing(gen(*args, **kwargs)) as generator:
        inner_args, inner_kwargs = next(generator)
        return generator.send(f(*inner_args, **inner_kwargs))


def transformation(gen: Function) -> Callable[..., WrappedFun]:
    """Decorate a generator that yields `(args, kwargs)`, receives the result, and yields one."""
    return transformation2(functools.partial(_run_generator, gen))


def transformation_with_aux(gen: Function) -> Callable[..., tuple[WrappedFun, Callable[[], Any]]]:
    """Like `transformation`, but the generator finally yields `(result, aux)`."""

    def call_and_store(f: Function, store: _Store, /, *args: Any, **kwargs: Any) -> Any:
        result, aux = _run_generator(gen, f, *args, **kwargs)
        store.store(aux)
        return result

    return transformation_with_aux2(call_and_store)


def merge_linear_aux(aux1: Callable[[], Any], aux2: Callable[[], Any]) -> tuple[bool, Any]:
    """Return whether `aux1` is set, and the value of the first auxiliary output that is.

    Both may be set, because `custom_jvp` can trace its function and then run its rule.
    """
    try:
        return True, aux1()
    except StoreException:
        return False, aux2()


def cache(call: Function, *, explain: Any = None) -> Function:
    """Memoize `call(fun, *args)` while `fun.f` is alive. A hit restores the auxiliary outputs."""
    results_by_function: WeakKeyDictionary[Function, dict[Any, Any]] = WeakKeyDictionary()

    @functools.wraps(call)
    def call_cached(fun: WrappedFun, *args: Any) -> Any:
        results = results_by_function.setdefault(fun.f, {})
        key = fun.transforms, fun.params, args, active.settings
        if key not in results:
            results[key] = call(fun, *args), [store.values for store in fun.stores]
        result, stored_values = results[key]
        for store, values in zip(fun.stores, stored_values):
            store.values = values
        return result

    vars(call_cached)["cache_clear"] = results_by_function.clear
    return call_cached


@transformation_with_aux2
def flatten_fun_nokwargs(f: Function, store: _Store, in_tree: PyTreeDef, *leaves: Any) -> list[Any]:
    """Call `f` on flat leaves. The auxiliary output is the structure of its result."""
    outs, out_tree = tree.flatten(f(*in_tree.unflatten(leaves)))
    store.store(out_tree)
    return outs


@transformation2
def _unpack_arguments(f: Function, args: Any, kwargs: Any) -> Any:
    return f(*args, **kwargs)


def flatten_fun(fun: WrappedFun, in_tree: PyTreeDef) -> tuple[WrappedFun, Callable[[], PyTreeDef]]:
    """Like `flatten_fun_nokwargs`, but `in_tree` is the structure of (args, kwargs)."""
    return flatten_fun_nokwargs(_unpack_arguments(fun), in_tree)
