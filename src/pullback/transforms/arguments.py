"""Flattening of user functions, and validation and naming of their arguments."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any

import numpy as np

from pullback.core import nan_payloads, tree
from pullback.core.array import Array, Concrete, as_array, get_aval, is_array_like
from pullback.core.errors import make_error
from pullback.core.infinities import check_infinities
from pullback.core.settings import active
from pullback.core.source_info import inherited
from pullback.core.staging import StagingTrace
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ShapeDtypeStruct, as_integer, as_integers
from pullback.transforms.refs import Indexable

Function = Callable[..., Any]
shape_only_trace = ContextVar[StagingTrace | None]("shape_only_trace", default=None)
"""The trace of the enclosing `eval_shape`, within which a `ShapeDtypeStruct` is an argument."""
_LEAF = tree.structure(0)


def get_function_name(f: Function) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    return str(getattr(f, "__name__", type(f).__name__))


def describe_transform(transform: str, f: Function) -> str:
    """Return a label such as "grad(loss)". Raise TypeError if `f` is not callable."""
    if not callable(f):
        raise make_error(
            TypeError,
            f"{transform} needs a function, but got {type(f).__name__}.",
            fix=f"Write {transform}(f)(x), not {transform}(f(x)).",
        )
    return f"{transform}({get_function_name(f)})"


def wraps_function[F: Function](f: Function) -> Callable[[F], F]:
    """Return a decorator that copies the name, docstring and signature of `f`."""
    return functools.wraps(f, updated=())  # type: ignore[return-value]


def find_global_name(wrapper: object) -> str | None:
    """Return the module-level name that is bound to `wrapper`, or None.

    Such a wrapper shadows the function that it wraps, so it must be pickled by name.
    """
    name = getattr(wrapper, "__qualname__", "")
    return name if getattr(inspect.getmodule(wrapper), name, None) is wrapper else None


_RULE_SETTERS = "defjvp", "defjvps", "defvjp", "defremat", "def_vmap"


def get_wrapped_rule_setter(wrapper: Any, name: str) -> Any:
    """Return the method `name` of `wrapper.fun` if it sets a rule, for stacked decorators."""
    if name not in _RULE_SETTERS or not hasattr(wrapper.fun, name):
        raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")
    return getattr(wrapper.fun, name)


def list_positional_names(f: Function, count: int) -> list[str]:
    """Return the names of the first `count` positional parameters of `f`."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    varargs_name = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return (names + [f"{varargs_name}[{i}]" for i in range(count - len(names))])[:count]


def list_named_leaves(arguments: Iterable[tuple[str, PyTree]]) -> list[tuple[str, Any]]:
    """Flatten (name, pytree) pairs to (name, leaf) pairs, with names such as "params['w']"."""
    return [
        (name + tree.format_path(path), leaf)
        for name, value in arguments
        for path, leaf in tree.iterate_with_paths(value)
    ]


def list_named_arguments(
    f: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[tuple[str, PyTree]]:
    return [*zip(list_positional_names(f, len(args)), args), *sorted(kwargs.items())]


def bind_positional_args(
    f: Function, args: tuple[Any, ...], kwargs: dict[str, Any], description: str
) -> tuple[Any, ...]:
    """Return `args`, `kwargs` and the defaults of `f` as the positional tuple of a custom rule."""
    if not kwargs and not getattr(inspect.unwrap(f), "__defaults__", None):
        return args
    bound = inspect.signature(f).bind(*args, **kwargs)
    bound.apply_defaults()
    if keyword_only := [name for name in kwargs if name in bound.kwargs]:
        message = (
            f"{description} cannot give its rule the keyword-only argument `{keyword_only[0]}`."
        )
        raise make_error(TypeError, message, fix="Make it an argument that has a position.")
    return bound.args


def as_arrays(
    leaves: Sequence[Any],
    description: str,
    get_named_arguments: Callable[[], Iterable[tuple[str, PyTree]]],
    fix: str = "",
) -> list[Array]:
    """Convert `leaves` to arrays, or raise a TypeError that names the invalid leaf."""
    if all(map(isinstance, leaves, itertools.repeat(Array))):
        return list(leaves)
    for leaf in leaves:
        if not isinstance(leaf, Array) and not is_array_like(leaf):
            if isinstance(leaf, ShapeDtypeStruct) and (trace := shape_only_trace.get()):
                abstract_leaves = [
                    trace.new_input(x.aval) if isinstance(x, ShapeDtypeStruct) else x
                    for x in leaves
                ]
                return as_arrays(abstract_leaves, description, get_named_arguments, fix)
            name = next(
                (n for n, x in list_named_leaves(get_named_arguments()) if x is leaf), "an argument"
            )
            cls = type(leaf).__name__
            message = (
                f"{description} needs arrays or pytrees of them, but `{name}` is of type {cls}."
            )
            raise make_error(TypeError, message, fix=_suggest_conversion(leaf, fix).strip())
    return [leaf if isinstance(leaf, Array) else as_array(leaf) for leaf in leaves]


def _suggest_conversion(leaf: object, constant_fix: str) -> str:
    """Return the fix for a non-array `leaf`. `constant_fix` says how to pass a constant."""
    if isinstance(leaf, Indexable):
        return "Read its value with ref[...], or let the function close over the ref."
    if isinstance(leaf, zip):
        return "Pass the arrays as a tuple, (xs, ys), instead of zip(xs, ys)."
    if isinstance(leaf, range):
        bounds = (leaf.start, leaf.stop, leaf.step)[: 2 + (leaf.step != 1)]
        return f"Write jnp.arange{bounds}."
    if isinstance(leaf, Iterator | MappingView | set):
        return "Convert it with list(), or to one array with jnp.array(list(...))."
    if type(leaf).__module__ == "builtins" or inspect.isroutine(leaf) or isinstance(leaf, Enum):
        return constant_fix
    if hasattr(leaf, "__array__"):
        return "Convert it with jnp.asarray()."
    if isinstance(leaf, str | type | np.dtype | functools.partial):
        return constant_fix
    name = type(leaf).__name__
    return f"If {name} holds arrays, register it with register_pytree_node. {constant_fix}"


def suggest_stacking(name: str, value: PyTree) -> str:
    """Return the fix for a list that was meant as an array, or "" if `value` is not one."""
    if type(value) not in (list, tuple) or not all(map(is_array_like, tree.leaves(value))):
        return ""
    shapes = {get_aval(x).shape for x in tree.leaves(value)}
    if shapes == {()}:
        return f"A {type(value).__name__} is a pytree, not an axis. Pass jnp.array({name})."
    if type(value) is list and len(shapes) > 1 and all(map(is_array_like, value)):
        return (
            f"If the items of `{name}` are the examples, pad them to one shape, stack them, and "
            "pass a mask."
        )
    return ""


def check_leaks_if_enabled(f: Function) -> None:
    """Under `checking_leaks`, raise if `f` leaked a tracer in the trace that just ran."""
    if active.settings.check_tracer_leaks:
        from pullback.core.leaks import check_leaks  # Imported lazily, for start-up time.

        check_leaks(f)


class FlattenedFunction:
    """`f` as a function from flat arrays to a flat list of arrays. A call sets `out_tree`."""

    out_tree: PyTreeDef

    def __init__(self, f: Function, in_tree: PyTreeDef, description: str) -> None:
        """`in_tree` is the structure of the tuple of arguments."""
        self.f, self.in_tree, self.description = f, in_tree, description

    def call_unflattened(self, args: Sequence[PyTree]) -> PyTree:
        """Call `f`. Override this: a bound method as `f` would be a reference cycle."""
        return self.f(*args)

    def __call__(self, *leaves: Any) -> list[Array]:
        result = self.call_unflattened(self.in_tree.unflatten(leaves))
        check_leaks_if_enabled(self.f)
        if isinstance(result, Array):
            self.out_tree = _LEAF
            return [result]
        outs, self.out_tree = tree.flatten(result)
        return as_arrays(outs, self.description, lambda: [("its result", result)])


def broadcast_to_leaves(
    option: PyTree, treedef: PyTreeDef, description: str, name: str, fix: str = ""
) -> list[Any]:
    """Broadcast `option`, a prefix of `treedef`, to its leaves. None counts as a leaf."""
    is_none = lambda x: x is None
    leaf_values = tree.broadcast_prefix(option, treedef, is_none, match_loosely=True)
    if leaf_values is None:
        reason = tree.describe_difference(tree.structure(option, is_none), treedef, prefix=True)
        message = f"In {description}, {name}={option} does not fit the values: {reason}."
        raise make_error(ValueError, message, fix=fix)
    return leaf_values


def check_result_values[T](result: T, description: str) -> T:
    """Return `result`, after the `debug_nans` and `debug_infs` checks if no trace is active."""
    if active.settings.debug_nans and tracing.trace is EAGER and inherited.source is None:
        nan_payloads.unread_arrays.latest = ()
        values = [x.values for x in tree.leaves(result) if type(x) is Concrete]
        nan_payloads.check_nans(values, f"a result of {description}")
    if active.settings.debug_infs and tracing.trace is EAGER:
        check_infinities(result, description)
    return result


def describe_non_pair(result: Any) -> str:
    """Return a description of `result` for an error message, or "" if `result` is a pair."""
    if isinstance(result, (tuple, list)) and len(result) == 2:
        return ""
    return tree.structure(result).format_structure() if tree.is_node(result) else "one value"


def as_argnums(argnums: Any) -> int | tuple[int, ...]:
    """Normalize `argnums`, an integer or any iterable of them, to an int or a tuple."""
    if type(argnums) is int:
        return argnums
    is_scalar = hasattr(argnums, "__index__") and not getattr(argnums, "ndim", 0)
    return as_integer(argnums) if is_scalar else as_integers(argnums)


def as_positions(
    argnums: int | tuple[int, ...],
    arg_count: int,
    description: str,
    range_error_type: type[Exception] = TypeError,
) -> tuple[int, ...]:
    """Return `argnums` as non-negative indices, validated as distinct and within `arg_count`."""
    if type(argnums) is int and 0 <= argnums < arg_count:
        return (argnums,)
    indices = argnums if isinstance(argnums, tuple) else (argnums,)
    if any(not -arg_count <= i < arg_count for i in indices):
        message = (
            f"{description} has argnums={argnums}, but was given {arg_count} positional arguments."
        )
        raise make_error(
            range_error_type, message, fix="Pass those arguments by position, not by keyword."
        )
    positions = tuple(i % arg_count for i in indices)
    if len(set(positions)) < len(positions):
        raise make_error(
            ValueError, f"{description} has argnums={argnums}, which repeats an argument."
        )
    return positions
