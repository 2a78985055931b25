"""Derivatives inside a `shard_map`, where a replicated value counts as a single value.

Transposition treats each process's replica as a separate variable, so each replica gets an
*unreduced* (partial) cotangent. `grad` returns, and a custom rule receives, their *reduced* sum.
These primitives convert between the two at the boundaries of a backward pass.

Whether a value is replicated is known only when the map's batching rule runs, which inside a loop
is after differentiation. So the primitives take the primal as a *reference* operand, and their
batching rule decides.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence

from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Axis, Dim, Linear, Tangent
from pullback.core.tracing import Tracer, tracing
from pullback.core.types import ArrayType
from pullback.primitives.collectives import AllReduce, AxisIndex, Collective, DeviceAxis
from pullback.primitives.shapes import move_batch_to_front

type BackwardFunction = Callable[[Sequence[Tangent]], Sequence[Tangent]]


class MarkVarying(Collective, Linear):
    """Operands (x, *references). Returns `x`, marked as varying if any of `references` varies."""

    def abstract_eval(self, x: ArrayType, *references: ArrayType) -> ArrayType:
        return x

    def transpose(self, ct: Array, x: ArrayType, *references: Array) -> list[Tangent]:
        return [self(ct, *references), *[None] * len(references)]

    def batch_replicated(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return x, dim

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        if not self.uses_axis(axis.name):
            return self(*args), dims[0]
        if all(dim is None for dim in dims[1:]):
            return self.batch_replicated(axis, args[0], dims[0])
        return move_batch_to_front(axis, args[0], dims[0]), 0


class ReduceCotangent(MarkVarying):
    """Sums the unreduced cotangents of a replicated value over the processes."""

    def batch_replicated(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return AllReduce(self.axis).batch(axis, [x], [dim])


class UnreduceCotangent(MarkVarying):
    """Divides the reduced cotangent of a replicated value equally among the processes."""

    def batch_replicated(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return x / self.axis.size, dim


class CheckReplicatedCotangent(MarkVarying):
    """Raises if a replicated value has a varying cotangent, which may be reduced or unreduced."""

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        return self(*primals), tangents[0]

    def transpose(self, ct: Array, x: ArrayType, *references: Array) -> list[Tangent]:
        return [ct, *[None] * len(references)]

    def batch_replicated(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        if dim is not None and self.axis.size > 1:
            raise make_error(
                ValueError,
                f"A value that is replicated along {axis.name!r} has a cotangent that varies.",
                fix="In a custom_vjp's backward rule, psum it. Or make the value vary first, with\n"
                f"lax.pcast(x, {axis.name!r}, to='varying').",
            )
        return x, dim


def _list_checked_axes() -> list[Axis]:
    axes = {axis.name: axis for axis in tracing.trace.axes}.values()
    return [Axis(a.device_count, a.name) for a in axes if isinstance(a, DeviceAxis) and a.check_vma]


def _apply_on_checked_axes(
    op_types: Sequence[type[MarkVarying]], x: Array, *references: Array
) -> Array:
    for axis, op_type in itertools.product(_list_checked_axes(), op_types):
        x = op_type(axis)(x, *references)
    return x


def mark_varying(x: Array, names: Collection[Hashable]) -> Array:
    """Return `x`, marked as varying over the mesh axes `names`."""
    for axis in _list_checked_axes():
        if axis.name in names:
            x = MarkVarying(axis)(x, AxisIndex(axis)())
    return x


def collect_references(primals: Sequence[Array], outs: Sequence[Array]) -> list[Array]:
    """Return the reference operands that a backward pass needs: none outside a `shard_map`."""
    return [*primals, *outs] if tracing.trace.axes and _list_checked_axes() else []


def apply_to_reduced(
    backward: BackwardFunction, cts: Sequence[Tangent], references: Sequence[Array]
) -> Sequence[Tangent]:
    """Apply `backward`, which maps unreduced cotangents, to the reduced cotangents `cts`."""
    if not references:
        return backward(cts)
    return _reduce_cotangents(
        backward(_unreduce_cotangents(cts, references[len(references) - len(cts) :])), references
    )


def apply_to_unreduced(
    rule: BackwardFunction, cts: Sequence[Tangent], references: Sequence[Array]
) -> Sequence[Tangent]:
    """Apply the custom `rule`, which maps reduced cotangents, to the unreduced cotangents `cts`."""
    if not references:
        return rule(cts)
    return _unreduce_cotangents(
        rule(_reduce_cotangents(cts, references[len(references) - len(cts) :])), references
    )


def _reduce_cotangents(cts: Sequence[Tangent], values: Sequence[Array]) -> list[Tangent]:
    return [
        ct if ct is None else _apply_on_checked_axes([ReduceCotangent], ct, x)
        for ct, x in zip(cts, values)
    ]


def _unreduce_cotangents(cts: Sequence[Tangent], values: Sequence[Array]) -> list[Tangent]:
    return [
        ct
        if ct is None
        else _apply_on_checked_axes([CheckReplicatedCotangent, UnreduceCotangent], ct, x)
        for ct, x in zip(cts, values)
    ]


def mark_varying_like(x: Array, *references: object) -> Array:
    """Return `x`, marked as varying over each mesh axis that any of `references` varies over."""
    tracers = (
        [reference for reference in references if isinstance(reference, Tracer)]
        if tracing.trace.axes
        else []
    )
    return _apply_on_checked_axes([MarkVarying], x, *tracers) if tracers else x
