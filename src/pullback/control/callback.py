"""Host callbacks: calls from a graph, compiled or not, to Python."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from pullback.control.batch_masking import replace_inactive_elements
from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.types import ArrayType
from pullback.interpreters.batching import move_batch_axes_to_front
from pullback.primitives.collectives import DeviceAxis
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import expand_dims, get_batch_dim, move_batch_to_front

VMAP_METHODS: dict[str, Callable[[Axis, Array], Array] | None] = {
    "sequential": None,
    "sequential_unrolled": None,
    "expand_dims": lambda axis, x: expand_dims(x, [0]),
    "broadcast_all": lambda axis, x: move_batch_to_front(axis, x, None),
    "legacy_vectorized": lambda axis, x: x,
}
"""How each `vmap_method` expands an unmapped operand. None means one call per batch element."""


@frozen
class Callback(Primitive):
    """Operands (*values), or (active_mask, *values) if `is_masked`. It returns zeros if
    inactive.
    """

    description: str
    host_function: Callable[[Sequence[Values], Sequence[ArrayType]], Sequence[Values]] = field(
        repr=False
    )
    """Maps (values, result types) to results of those types."""
    result_types: tuple[ArrayType, ...] = field(repr=False)
    vmap_method: str | None = field(repr=False)
    pure: bool = field(repr=False)
    is_masked: bool = field(default=False, repr=False)
    multiple_results = True

    @property
    def effectful(self) -> bool:
        return not self.pure

    def abstract_eval(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.result_types

    def impl(self, *values: Values) -> Sequence[Values]:
        if self.is_masked and not values[0]:
            return _make_zeros(self.result_types)
        return self.host_function(values[self.is_masked :], self.result_types)

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        if any(dtypes.is_inexact(aval.dtype) for aval in self.result_types):
            raise make_error(
                ValueError,
                f"{self.description} does not support JVP: its derivative is unknown.",
                fix="Call it within a custom_jvp or custom_vjp, or stop_gradient its arguments.",
            )
        return self.bind(*primals), [None] * len(self.result_types)

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        if any(ct is not None for ct in cts):
            raise make_error(
                ValueError, f"{self.description} cannot be transposed.", fix="Use custom_vjp."
            )
        return [None] * len(args)

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        if self.is_masked and self.pure and all(dim is None for dim in dims[1:]):
            # One call serves all active batch elements.
            active_mask = reduce("max", args[0], [get_batch_dim(dims)])
            return self.bind(active_mask, *args[1:]), [None] * len(self.result_types)
        method = "sequential" if isinstance(axis, DeviceAxis) else self.vmap_method
        if method is None:
            raise make_error(
                NotImplementedError,
                f"vmap of {self.description} requires a vmap_method.",
                fix="Pass vmap_method='sequential' to call it per element, or if it takes a "
                "batch,\n"
                "'expand_dims' or 'broadcast_all'.",
            )
        args, mapped = move_batch_axes_to_front(axis, args, dims)
        results = tuple(t.with_shape((axis.size, *t.shape)) for t in self.result_types)
        expand_unmapped = VMAP_METHODS[method]
        if expand_unmapped is None:
            sequential = _SequentialHostFunction(self, axis.size, mapped)
            outs = replace(
                self, host_function=sequential, result_types=results, is_masked=False
            ).bind(*args)
            return outs, [0] * len(outs)
        mask_operands, values, values_mapped = (
            args[: self.is_masked],
            args[self.is_masked :],
            mapped[self.is_masked :],
        )
        if self.is_masked and mapped[0]:
            any_active, values = replace_inactive_elements(axis, args[0], values, values_mapped)
            mask_operands = [any_active]
        if not any(values_mapped):
            return self.bind(*mask_operands, *values), [None] * len(results)
        values = [x if m else expand_unmapped(axis, x) for x, m in zip(values, values_mapped)]
        return replace(self, result_types=results).bind(*mask_operands, *values), [0] * len(results)

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        if self.is_masked:
            return self.bind(active_mask & args[0], *args[1:])
        return replace(self, is_masked=True).bind(active_mask, *args)


@frozen
class _SequentialHostFunction:
    """A host function that invokes `callback` once per batch element, in order."""

    callback: Callback
    size: int
    mapped: tuple[bool, ...]

    def __call__(self, values: Sequence[Values], types: Sequence[ArrayType]) -> list[Values]:
        stacked = _make_zeros(types)
        for i in range(self.size):
            element_args = [x[i, ...] if m else x for x, m in zip(values, self.mapped)]
            for output, y in zip(stacked, self.callback.impl(*element_args)):
                output[i] = y
        return stacked


def _make_zeros(types: Sequence[ArrayType]) -> list[Any]:
    return [np.zeros(aval.shape, dtypes.get_storage_dtype(aval.dtype)) for aval in types]
