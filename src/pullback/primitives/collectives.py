"""Collectives over the batch elements of a named `vmap`, or over the processes of a job.

The `vmap` with the matching axis name eliminates a collective. Other transforms treat it as an
ordinary primitive.

A map over processes is a `vmap` of size 1, whose batch element is the local shard. It rebinds a
collective over `ReplicaGroups`, which the compiler lowers to communication.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, from_numpy
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node
from pullback.core.primitive import Axis, Dim, Linear, Primitive, Tangent
from pullback.core.tracing import tracing
from pullback.core.tuples import remove_items
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.primitives.elementwise import where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import (
    align_batched,
    expand_dims,
    get_batch_dim,
    iota,
    move_axis,
    move_batch_to_front,
    reshape,
)


class ReplicaGroups(Axis):
    """An axis over processes. Its `name` holds the process ranks of each replica group.

    All groups communicate concurrently, each within itself, so this value is the same in every
    process.
    """

    name: tuple[tuple[int, ...], ...]

    def get_group(self, process: int) -> tuple[int, ...]:
        return next(row for row in self.name if process in row)


@dataclass(frozen=True, kw_only=True)
class DeviceAxis(Axis):
    """The axis of a map over devices. Unless it is a `ProcessAxis`, they are in this process."""

    check_vma: bool
    """Whether derivatives count a replicated value only once (see `varying_axes`)."""

    @property
    def device_count(self) -> int:
        return self.size


@dataclass(frozen=True, kw_only=True)
class ProcessAxis(DeviceAxis):
    """The axis of a map over processes, of size 1. An unmapped value is replicated across them."""

    replica_groups: ReplicaGroups
    is_uniform: bool = True
    """Whether control flow must be uniform across the processes (see `control.uniformity`)."""

    @property
    def device_count(self) -> int:
        return self.replica_groups.size


def find_axis(name: Hashable) -> Axis:
    """Return the axis, with its global size, of the innermost enclosing map called `name`."""
    for axis in reversed(tracing.trace.axes):
        if axis.name == name:
            return Axis(axis.device_count, name) if isinstance(axis, DeviceAxis) else axis
    raise _make_unbound_axis_error(name)


def _make_unbound_axis_error(name: Hashable) -> Exception:
    bound_names = ", ".join(repr(axis.name) for axis in tracing.trace.axes)
    return make_error(
        NameError,
        f"Found an unbound axis name: {name!r}."
        + f" The bound axis names are: {bound_names}." * bool(bound_names),
        fix=f"Call this within vmap(f, axis_name={name!r}).",
    )


def make_cpu_only_error() -> Exception:
    fix = "Keep its arrays on the CPU, with device_put and default_device."
    return make_error(
        NotImplementedError, "Multi-process collectives are unsupported on a GPU.", fix=fix
    )


def get_replica_groups(axis: Axis) -> ReplicaGroups | None:
    """Return the replica groups of `axis`, or None unless it spans several processes."""
    return (
        axis.replica_groups
        if isinstance(axis, ProcessAxis) and axis.replica_groups.size > 1
        else None
    )


@frozen
class Collective(Primitive, EagerRules):
    axis: Axis

    def uses_axis(self, name: Hashable) -> bool:
        return name == self.axis.name

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return not isinstance(self.axis, ReplicaGroups)

    def impl(self, *values: Any) -> Any:
        raise _make_unbound_axis_error(self.axis.name)

    def decompose(self, *args: Any) -> Any:
        # The CPU pipeline lowers collectives over processes before it decomposes primitives.
        raise (
            make_cpu_only_error()
            if isinstance(self.axis, ReplicaGroups)
            else _make_unbound_axis_error(self.axis.name)
        )


class AxisIndex(Collective):
    """The index of the batch element or process along `axis`."""

    def abstract_eval(self) -> ArrayType:
        return ArrayType((), dtypes.int32)

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        groups = get_replica_groups(axis)
        return reshape(AxisIndex(groups)(), [1]) if groups else iota(axis.size), 0


class Exchange(Collective, Linear):
    """A collective that moves data, which may have one chunk per participant along axis 0."""

    has_chunked_operand = has_chunked_result = False
    is_replicated = False
    """Whether all participants get the same result."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(
            (self.axis.size,) * self.has_chunked_result + x.shape[self.has_chunked_operand :]
        )

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        """Apply `batch` without communication, where `x` holds every participant."""
        raise NotImplementedError

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        (x,), (dim,) = args, dims
        if not self.uses_axis(axis.name):
            if self.has_chunked_operand and dim == 0:
                x, dim = move_axis(x, 0, 1), 1
            return self(x), get_batch_dim(
                [dim]
            ) + self.has_chunked_result - self.has_chunked_operand
        if not (groups := get_replica_groups(axis)):
            return self.batch_locally(axis, x, dim)
        y = replace(self, axis=groups)(squeeze_mapped_axis(x, dim))
        return (y, None) if self.is_replicated else (expand_dims(y, [0]), 0)


class AllReduce(Exchange):
    """The sum over all participants."""

    is_replicated = True

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [self(ct)]

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return x * axis.size if dim is None else reduce("add", x, [dim]), None


class AllGather(Exchange):
    """The operands of all participants, stacked along a new first axis."""

    has_chunked_result = is_replicated = True

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [ReduceScatter(self.axis)(ct)]

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return move_batch_to_front(axis, x, dim), None


class ReduceScatter(Exchange):
    """Participant `i` gets the sum of every participant's chunk `i`."""

    has_chunked_operand = True

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [AllGather(self.axis)(ct)]

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return AllReduce(axis).batch_locally(axis, x, dim)[0], 0


class AllToAll(Exchange):
    """Participant `i` gets every participant's chunk `i`."""

    has_chunked_operand = has_chunked_result = True

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [self(ct)]

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        return move_batch_to_front(axis, x, dim), 1


@frozen
class Permute(Exchange):
    """Participant `i` gets the operand of participant `sources[i]`, or zeros if that is -1."""

    sources: tuple[int, ...]

    @property
    def destinations(self) -> tuple[int, ...]:
        destination_by_source = {source: i for i, source in enumerate(self.sources)}
        return tuple(destination_by_source.get(i, -1) for i in range(len(self.sources)))

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [Permute(self.axis, self.destinations)(ct)]

    def batch_locally(self, axis: Axis, x: Array, dim: Dim) -> tuple[Array, Dim]:
        sources = from_numpy(np.array(self.sources, np.int32))
        y = take_rows(move_batch_to_front(axis, x, dim), sources)
        return where(
            align_batched(sources >= 0, 0, y.ndim - 1), y, 0
        ) if -1 in self.sources else y, 0


def take_rows(x: Array, index: Array) -> Array:
    """Return `x[index]`, for an `index` that is in bounds."""
    return reshape(Gather((0,), (1, *x.shape[1:]))(x, index), index.shape + x.shape[1:])


def squeeze_mapped_axis(x: Array, dim: Dim) -> Array:
    """Return `x` without its mapped axis `dim`, which has size 1."""
    return x if dim is None else reshape(x, remove_items(x.shape, [dim]))


def has_process_collective(graph: Graph) -> bool:
    """Whether `graph` or any of its subgraphs has a collective over processes."""
    ops = (node.primitive for node in graph.list_all_nodes())
    return any(isinstance(op, Collective) and isinstance(op.axis, ReplicaGroups) for op in ops)


def uses_process_collective(primitive: Primitive) -> bool:
    """Whether `primitive` is a collective over processes, or has one in a subgraph."""
    return has_process_collective(Graph((), [Node(primitive, (), ())], ()))
