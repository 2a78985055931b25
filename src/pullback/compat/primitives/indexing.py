"""Primitives that read or update windows at computed indices."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback import lax
from pullback.compat.jaxprs import Jaxpr
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
    get_subjaxpr,
)
from pullback.compat.primitives.shapes import bind_broadcast, concatenate_p
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.errors import make_error
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import convert
from pullback.primitives.indexing import Gather, Scatter, get_index_shape
from pullback.primitives.reductions import COMBINERS


def _apply_scatter(
    name: str, *args: Array, update_jaxpr: Jaxpr | None = None, update_consts: Any = (),
    **params: Any,
) -> Any:  # fmt: skip
    if name == "scatter" and update_jaxpr is not None:
        message = "scatter_p does not support an update_jaxpr."
        raise make_error(NotImplementedError, message, fix="Use lax.scatter_apply.")
    return getattr(lax, name)(*args, **params)  # The other names determine their update_jaxpr.


def _apply_dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    return lax.dynamic_slice(x, starts, slice_sizes, allow_negative_indices=False)


def _apply_dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


define_from_module(lax, "gather")
define_primitive("dynamic_slice", _apply_dynamic_slice)
define_primitive("dynamic_update_slice", _apply_dynamic_update_slice)
for _suffix in "", "_add", "_max", "_min", "_mul", "_sub":
    _key = f"scatter{_suffix}"
    define_primitive(_key, functools.partial(_apply_scatter, _key), name=_key.replace("_", "-"))


def _unify_dtypes(starts: Sequence[Array]) -> Sequence[Array] | None:
    """Return `starts` in one dtype, or None if there are none or no dtype holds them all."""
    start_dtypes = {x.dtype for x in starts}
    if len(start_dtypes) == 1:
        return starts
    if not starts or dtypes.uint64 in start_dtypes:
        return None
    return [x if x.dtype == dtypes.int64 else convert(x, dtypes.int64) for x in starts]


def _stack_starts(starts: Sequence[Array]) -> Array:
    """Return `starts` broadcast together and stacked along a new last axis."""
    shape = get_index_shape(starts)
    columns = [
        bind_broadcast(x, (*shape, 1), range(len(shape) - x.ndim, len(shape))) for x in starts
    ]
    return concatenate_p.bind(*columns, dimension=len(shape)) if columns[1:] else columns[0]


@export_rule(Gather)
def _export_gather(op: Gather, x: Array, *args: Array) -> Any:
    if (starts := _unify_dtypes(args)) is None:
        return None
    index_ndim = len(get_index_shape(starts))
    if not index_ndim:
        starts_by_axis, zero = dict(zip(op.axes, starts)), make_scalar(0, starts[0].dtype)
        starts = [starts_by_axis.get(axis, zero) for axis in range(x.ndim)]
        return PRIMITIVES["dynamic_slice"].bind(x, *starts, slice_sizes=op.window)
    window_axes = tuple(range(index_ndim, index_ndim + x.ndim))
    return PRIMITIVES["gather"].bind(
        x, _stack_starts(starts),
        dimension_numbers=lax.GatherDimensionNumbers(window_axes, (), op.axes),
        slice_sizes=op.window, unique_indices=False, indices_are_sorted=False,
        mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS, fill_value=None, out_sharding=None,
    )  # fmt: skip


@functools.cache
def _get_update_jaxpr(op: str, scalar_type: ArrayType) -> Jaxpr:
    return get_subjaxpr(trace_closed(COMBINERS[op].bind, [scalar_type] * 2))


@export_rule(Scatter)
def _export_scatter(op: Scatter, x: Array, windows: Array, *args: Array) -> Any:
    primitive = PRIMITIVES.get("scatter" if op.op == "set" else f"scatter_{op.op}")
    if primitive is None or (starts := _unify_dtypes(args)) is None:
        return None
    window_axes = tuple(range(windows.ndim - x.ndim, windows.ndim))
    return primitive.bind(
        x, _stack_starts(starts), windows,
        update_jaxpr=None if op.op == "set" else _get_update_jaxpr(op.op, ArrayType((), x.dtype)),
        update_consts=(), dimension_numbers=lax.ScatterDimensionNumbers(window_axes, (), op.axes),
        indices_are_sorted=False, unique_indices=False, mode=lax.GatherScatterMode.FILL_OR_DROP,
        out_sharding=None,
    )  # fmt: skip
