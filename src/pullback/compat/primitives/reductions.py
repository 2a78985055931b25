"""Primitives that reduce, accumulate or sort along axes."""

from collections.abc import Sequence
from typing import Any

from pullback import lax
from pullback.compat.jaxprs import Jaxpr, eval_jaxpr
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
)
from pullback.compat.primitives.shapes import bind_rev, iota_p
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.slices import take_range
from pullback.primitives.sorting import Argsort, Sort
from pullback.transforms.arguments import Function

_SUFFIXES = {"add": "sum", "mul": "prod"}
_BOOLEAN_SUFFIXES = {"add": "or", "mul": "and"}


def split_reduction(
    args: Sequence[Array], jaxpr: Jaxpr, consts: Sequence[Any]
) -> tuple[Any, Any, Function]:
    """Return the operands, initial values and combiner of a variadic reduction."""
    count = len(args) // 2
    combine = lambda xs, ys: tuple(eval_jaxpr(jaxpr, consts, *xs, *ys))
    return tuple(args[:count]), tuple(args[count:]), combine


def _apply_reduce(*args: Array, jaxpr: Jaxpr, dimensions: Any, computation: Any = None) -> Any:
    return lax.reduce(*split_reduction(args, jaxpr, jaxpr.consts), dimensions)


def _apply_approx_top_k(x: Array, *, is_max_k: bool, **params: Any) -> Any:
    return (lax.approx_max_k if is_max_k else lax.approx_min_k)(x, **params)


define_from_module(lax, "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
define_from_module(lax, "reduce_xor cumlogsumexp cummax cummin cumprod cumsum")
define_from_module(lax, "top_k", multiple_results=True)
define_primitive("argmax", lambda x, *, axes, index_dtype: lax.argmax(x, axes[0], index_dtype))
define_primitive("argmin", lambda x, *, axes, index_dtype: lax.argmin(x, axes[0], index_dtype))
define_primitive("approx_top_k", _apply_approx_top_k, multiple_results=True)
define_primitive("reduce", _apply_reduce, multiple_results=True)
sort_p = define_primitive(
    "sort", lambda *xs, **params: lax.sort(xs, **params), multiple_results=True
)


@export_rule(Reduce)
def _export_reduce(op: Reduce, x: Array) -> Any:
    suffix = (_BOOLEAN_SUFFIXES if x.dtype == dtypes.bool_ else _SUFFIXES).get(op.op, op.op)
    hints = {"out_sharding": None} if suffix in ("sum", "max", "min") else {}
    return PRIMITIVES[f"reduce_{suffix}"].bind(x, axes=op.axes, **hints)


@export_rule(Cumulative)
def _export_cumulative(op: Cumulative, x: Array) -> Any:
    primitive = PRIMITIVES.get(f"cum{_SUFFIXES.get(op.op, op.op)}")
    if primitive is None or x.dtype == dtypes.bool_:
        return None
    return primitive.bind(x, axis=op.axis, reverse=op.reverse)


@export_rule(Sort)
def _export_sort(op: Sort, x: Array) -> Any:
    return sort_p.bind(x, dimension=op.axis, is_stable=True, num_keys=1)[0]


@export_rule(Argsort)
def _export_argsort(op: Argsort, *keys: Array) -> Any:
    dtype = op.abstract_eval(*[x.aval for x in keys]).dtype
    indices = iota_p.bind(dtype=dtype, shape=keys[0].shape, dimension=op.axis, sharding=None)
    # Reversing before and after an ascending sort keeps equal keys in their original order.
    axes = [op.axis] * op.descending
    operands = [bind_rev(x, axes) for x in (*keys, indices)]
    order = sort_p.bind(*operands, dimension=op.axis, is_stable=True, num_keys=len(keys))[-1]
    return take_range(bind_rev(order, axes), op.axis, range(op.count))
