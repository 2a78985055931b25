"""Primitives that create, rearrange, slice and join arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback import lax
from pullback.compat.primitives.base import (
    PRIMITIVES,
    define_from_module,
    define_primitive,
    export_rule,
)
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.dtypes import DType
from pullback.core.types import ArrayType, Shape
from pullback.placement import device_put
from pullback.primitives.shapes import Broadcast, Empty, Iota, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice


def as_dtype(dtype: Any) -> DType:
    """Return a `dtype` parameter as a dtype. An equation's is exact, so it is never narrowed."""
    return dtype if isinstance(dtype, np.dtype) else dtypes.canonicalize(dtype)


def _apply_iota(*, dtype: Any, shape: Shape, dimension: int) -> Array:
    return lax.broadcast_in_dim(Iota(shape[dimension], as_dtype(dtype))(), shape, (dimension,))


def _apply_device_put(*args: Array, devices: Any, srcs: Any = (), copy_semantics: Any = ()) -> Any:
    return [device_put(x, device) for x, device in zip(args, devices, strict=True)]


define_from_module(lax, "broadcast_in_dim pad reshape rev slice squeeze tile transpose")
define_from_module(lax, "after_all create_token")
define_from_module(lax, "split unstack", multiple_results=True)
define_primitive("copy", lambda x: x)
define_primitive("stage", lambda x: x)
define_primitive("sharding_constraint", lambda x, **layout_hints: x)
define_primitive("device_put", _apply_device_put, multiple_results=True)
define_primitive("stack", lambda *xs, axis: lax.stack(xs, axis))
define_primitive(
    "empty2", lambda *, dtype, memory_space=None: Empty(ArrayType((), as_dtype(dtype)))()
)
concatenate_p = define_primitive(
    "concatenate", lambda *xs, dimension: lax.concatenate(xs, dimension)
)
iota_p = define_primitive("iota", _apply_iota)


def bind_broadcast(x: Array, shape: Shape, axes: Sequence[int] | None = None) -> Array:
    """Broadcast `x` to `shape`, in which its axes become `axes` (by default, the last ones)."""
    if x.shape == shape:
        return x
    axes = tuple(range(len(shape) - x.ndim, len(shape)) if axes is None else axes)
    primitive = PRIMITIVES["broadcast_in_dim"]
    return primitive.bind(x, shape=shape, broadcast_dimensions=axes, sharding=None)  # type: ignore[no-any-return]


def bind_rev(x: Array, axes: Sequence[int]) -> Array:
    return PRIMITIVES["rev"].bind(x, dimensions=tuple(axes)) if axes else x


@export_rule(Broadcast)
def _export_broadcast(op: Broadcast, x: Array) -> Array:
    return bind_broadcast(x, op.shape)


@export_rule(Empty)
def _export_empty(op: Empty) -> Array:
    return bind_broadcast(make_scalar(0, op.aval.dtype, op.aval.weak_type), op.aval.shape)


@export_rule(Iota)
def _export_iota(op: Iota) -> Any:
    return iota_p.bind(dtype=op.dtype, shape=(op.size,), dimension=0, sharding=None)


def _find_unit_axes(short: Shape, long: Shape) -> tuple[int, ...] | None:
    """Return axes of size 1 whose removal from `long` gives `short`, or None."""
    removed: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(removed) :][:1] != (size,):
            removed.append(axis)
    is_match = len(long) - len(removed) == len(short) and all(long[i] == 1 for i in removed)
    return tuple(removed) if is_match else None


@export_rule(Reshape)
def _export_reshape(op: Reshape, x: Array) -> Any:
    if removed := _find_unit_axes(op.shape, x.shape):
        return PRIMITIVES["squeeze"].bind(x, dimensions=removed)
    if inserted := _find_unit_axes(x.shape, op.shape):
        return bind_broadcast(x, op.shape, [i for i in range(len(op.shape)) if i not in inserted])
    return PRIMITIVES["reshape"].bind(x, new_sizes=op.shape, dimensions=None, sharding=None)


@export_rule(Transpose)
def _export_transpose(op: Transpose, x: Array) -> Any:
    return PRIMITIVES["transpose"].bind(x, permutation=op.order)


@export_rule(Concatenate)
def _export_concatenate(op: Concatenate, *args: Array) -> Any:
    return concatenate_p.bind(*args, dimension=op.axis)


def _make_ascending(ranges: Sequence[range]) -> tuple[list[range], list[int]]:
    """Return `ranges` in ascending order with tight bounds, and the axes that were reversed."""
    ascending = [r if r.step > 0 else r[::-1] for r in ranges]
    tight = [
        range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else range(0) for r in ascending
    ]
    return tight, [axis for axis, r in enumerate(ranges) if r.step < 0]


@export_rule(Slice)
def _export_slice(op: Slice, x: Array) -> Array:
    ranges, reversed_axes = _make_ascending(op.ranges)
    if tuple(map(len, ranges)) != x.shape:
        starts, limits, strides = zip(*[(r.start, r.stop, r.step) for r in ranges])
        x = PRIMITIVES["slice"].bind(
            x, start_indices=starts, limit_indices=limits,
            strides=strides if max(strides) > 1 else None,
        )  # fmt: skip
    return bind_rev(x, reversed_axes)


@export_rule(Pad)
def _export_pad(op: Pad, x: Array) -> Any:
    ranges, reversed_axes = _make_ascending(op.ranges)
    config = tuple((r.start, size - r.stop, r.step - 1) for r, size in zip(ranges, op.shape))
    zero = make_scalar(0, x.dtype, x.weak_type)
    return PRIMITIVES["pad"].bind(bind_rev(x, reversed_axes), zero, padding_config=config)
