"""Calling Python functions, on concrete values, from transformed code."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from pullback.control.callback import VMAP_METHODS, Callback
from pullback.core import dtypes, settings, tree
from pullback.core.array import Concrete, Values, as_array, is_array_like
from pullback.core.dtypes import DType
from pullback.core.errors import JaxRuntimeError, make_error
from pullback.core.frozen import frozen
from pullback.core.source_info import Source, get_current_source
from pullback.core.static_args import compute_hashable_key
from pullback.core.tracing import EAGER, tracing, use_trace
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType, ShapeDtypeStruct, format_shape
from pullback.primitives.collectives import AxisIndex, DeviceAxis, find_axis
from pullback.transforms.arguments import Function, describe_transform


@frozen
class _HostCallback:
    """A user callback, as a function of flat lists of NumPy arrays."""

    description: str
    call: Callable[[Sequence[Concrete]], PyTree] = field(compare=False)
    cache_key: Hashable
    """Identifies `call`, so that retracing the same callback does not cause recompilation."""
    dtypes: tuple[DType, ...]
    out_tree: PyTreeDef | None
    """None if the result is ignored."""
    source: Source | None

    def __call__(self, values: Sequence[Values], types: Sequence[ArrayType]) -> list[Values]:
        # Copy: the buffers are valid only during the call, and the callback may retain them.
        args = [
            Concrete(ArrayType(x.shape, dtype), np.array(x, order="C"))
            for x, dtype in zip(values, self.dtypes)
        ]
        try:
            with use_trace(EAGER), settings.override(default_device=None):
                result = self.call(args)
        except Exception as cause:
            message = f"{self.description} raised {type(cause).__name__}: {cause}"
            raise make_error(JaxRuntimeError, message, source=self.source) from cause
        return [] if self.out_tree is None else self._validate_results(tree.leaves(result), types)

    def _validate_results(self, leaves: Sequence[Any], types: Sequence[ArrayType]) -> list[Values]:
        outs = [x.values if type(x) is Concrete else np.asarray(x) for x in leaves]
        if len(outs) == len(types) and all(map(_matches_type, leaves, outs, types)):
            return [np.array(y, dtypes.get_storage_dtype(t.dtype)) for y, t in zip(outs, types)]
        raise make_error(
            JaxRuntimeError,
            f"{self.description} did not return what its result_shape_dtypes declares.",
            ("declared", ", ".join(t.dtype.name + format_shape(t.shape) for t in types)),
            ("returned", ", ".join(y.dtype.name + format_shape(y.shape) for y in outs)),
            fix="Correct the declaration, or convert the result with .reshape() or .astype().",
            source=self.source,
        )


def _matches_type(leaf: Any, y: Values, aval: ArrayType) -> bool:
    if y.shape != aval.shape or not is_array_like(leaf):
        return False
    if type(leaf) in (int, float, complex):
        return as_array(leaf).dtype.kind == aval.dtype.kind
    return dtypes.get_storage_dtype(aval.dtype) in (y.dtype, dtypes.canonicalize_implicit(y.dtype))


def _parse_result_types(
    description: str, result_shape_dtypes: PyTree
) -> tuple[tuple[ArrayType, ...], PyTreeDef]:
    leaves, structure = tree.flatten(result_shape_dtypes)
    for leaf in leaves:
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            message = (
                f"{description} needs shapes and dtypes in result_shape_dtypes, but got {leaf!r}."
            )
            raise make_error(ValueError, message, fix="Give it ShapeDtypeStruct(shape, dtype).")
    return tuple(ShapeDtypeStruct(x.shape, x.dtype).aval for x in leaves), structure


def _bind_callback(
    description: str, callback: Function, arguments: tuple[Sequence[Any], dict[str, Any]],
    result_spec: tuple[tuple[ArrayType, ...], PyTreeDef] | None, vmap_method: str | None,
    pure: bool,
) -> PyTree:  # fmt: skip
    """Bind a `Callback` primitive. Non-array leaves, such as strings, are passed through."""
    leaves, in_tree = tree.flatten(arguments)
    is_dynamic = list(map(is_array_like, leaves))
    static_leaves, dynamic_leaves = partition(is_dynamic, leaves)
    arrays = list(map(as_array, dynamic_leaves))

    if not pure:  # An unused operand that varies makes the effect run once on each device.
        axes = [axis for axis in tracing.trace.axes if type(axis) is DeviceAxis and axis.size > 1]
        arrays += [AxisIndex(find_axis(axis.name))() for axis in axes]

    def invoke_callback(values: Sequence[Concrete]) -> PyTree:
        args, kwargs = in_tree.unflatten(merge(is_dynamic, static_leaves, values))
        return callback(*args, **kwargs)

    results, out_tree = result_spec or ((), None)
    cache_key = in_tree, *is_dynamic, *map(compute_hashable_key, [callback, *static_leaves])
    host_callback = _HostCallback(
        description,
        invoke_callback,
        cache_key,
        tuple(x.dtype for x in arrays),
        out_tree,
        get_current_source(),
    )
    outs = Callback(description, host_callback, results, vmap_method, pure).bind(*arrays)
    return None if out_tree is None else out_tree.unflatten(outs)


def pure_callback(
    callback: Function, result_shape_dtypes: PyTree, *args: Any, sharding: Any = None,
    vmap_method: str | None = None, **kwargs: Any,
) -> PyTree:  # fmt: skip
    """Call `callback(*args, **kwargs)` on concrete arrays, unless its result is unused.

    Under `vmap`, the `vmap_method` "sequential" calls it for each example. "expand_dims" and
    "broadcast_all" call it once, and give a shared argument a first axis of 1 or of the full size.
    """
    description = describe_transform("pure_callback", callback)
    if vmap_method is not None and vmap_method not in VMAP_METHODS:
        message = f"{description} has the unknown vmap_method {vmap_method!r}."
        raise make_error(ValueError, message, fix=f"Choose from {', '.join(VMAP_METHODS)}.")
    result_spec = _parse_result_types(description, result_shape_dtypes)
    return _bind_callback(
        description, callback, (args, kwargs), result_spec, vmap_method, pure=True
    )


def io_callback(
    callback: Function, result_shape_dtypes: PyTree, *args: Any, sharding: Any = None,
    ordered: bool = False, **kwargs: Any,
) -> PyTree:  # fmt: skip
    """Call `callback(*args, **kwargs)` on concrete arrays, once per example under `vmap`.

    Effects always happen in the program's order, so `ordered` changes nothing.
    """
    description = describe_transform("io_callback", callback)
    result_spec = _parse_result_types(description, result_shape_dtypes)
    return _bind_callback(
        description, callback, (args, kwargs), result_spec, "sequential", pure=False
    )


def run_effect_callback(
    description: str, callback: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Call `callback` like `io_callback`, and discard its result."""
    if tracing.trace is EAGER:
        to_array = lambda x: as_array(x) if is_array_like(x) else x
        args, kwargs = tree.tree_map(to_array, (args, kwargs))
        callback(*args, **kwargs)
    else:
        _bind_callback(description, callback, (args, kwargs), None, "sequential", pure=False)


def effects_barrier() -> None:
    """Do nothing: a function's effects are complete when it returns."""
