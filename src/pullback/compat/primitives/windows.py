"""Primitives that reduce sliding windows. pullback has none, so they are never exported."""

import functools
from typing import Any

from pullback import lax
from pullback.compat.jaxprs import Jaxpr, eval_jaxpr
from pullback.compat.primitives.base import define_primitive
from pullback.compat.primitives.reductions import split_reduction
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.expr.scalar_ops import get_identity
from pullback.primitives.elementwise import where
from pullback.transforms.arguments import Function


def _reduce_windows(op: str, x: Array, **window: Any) -> Any:
    identity = make_scalar(get_identity(op, x.dtype), x.dtype)
    return lax.reduce_window(x, identity, getattr(lax, op), **window)


def _apply_reduce_window(*args: Array, jaxpr: Jaxpr, consts: Any = (), **window: Any) -> Any:
    return lax.reduce_window(*split_reduction(args, jaxpr, consts), **window)


def _select_indices(x: Array, keeps_first: Function, **window: Any) -> Any:
    """Return the flat index of the element of `x` that each window selects, or -1 for padding."""

    def select_pair(first: Any, second: Any) -> Any:
        is_first = (second[1] < 0) | (first[1] >= 0) & keeps_first(first[0], second[0])
        return tuple(where(is_first, a, b) for a, b in zip(first, second))

    indices = lax.iota(dtypes.int32, x.size).reshape(x.shape)
    initial_values = make_scalar(0, x.dtype), make_scalar(-1, dtypes.int32)
    return lax.reduce_window(
        (lax.stop_gradient(x), indices), initial_values, select_pair, **window
    )[1]


def _apply_select_and_gather_add(
    tangent: Array, x: Array, *, select_prim: Any, **window: Any
) -> Any:
    indices = _select_indices(x, select_prim.bind, **window)
    return tangent.ravel().at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _apply_select_and_scatter_add(
    source: Array, x: Array, *, select_prim: Any, **window: Any
) -> Any:
    targets = lax.full((x.size,), 0, source.dtype).at[
        _select_indices(x, select_prim.bind, **window)
    ]
    return targets.add(source, mode="drop", wrap_negative_indices=False).reshape(x.shape)


def _apply_select_and_scatter(
    x: Array, source: Array, init_value: Array, *, select_jaxpr: Jaxpr, select_consts: Any,
    scatter_jaxpr: Jaxpr, scatter_consts: Any, **window: Any,
) -> Any:  # fmt: skip
    def scatter_element(result: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        index, value = item
        combined = eval_jaxpr(scatter_jaxpr, scatter_consts, result[index], value)[0]
        return result.at[index].set(combined, mode="drop", wrap_negative_indices=False), None

    keeps_first = lambda a, b: eval_jaxpr(select_jaxpr, select_consts, a, b)[0]
    items = _select_indices(x, keeps_first, **window).ravel(), source.ravel()
    return lax.scan(scatter_element, lax.broadcast(init_value, (x.size,)), items)[0].reshape(
        x.shape
    )


for _suffix, _op in ("max", "max"), ("min", "min"), ("sum", "add"):
    define_primitive(f"reduce_window_{_suffix}", functools.partial(_reduce_windows, _op))
define_primitive("reduce_window", _apply_reduce_window, multiple_results=True)
define_primitive("select_and_gather_add", _apply_select_and_gather_add)
define_primitive("select_and_scatter_add", _apply_select_and_scatter_add)
define_primitive("select_and_scatter", _apply_select_and_scatter)
