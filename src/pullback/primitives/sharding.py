"""Conversions between a global array and the shard of it that each process holds.

`Shard` enters a map over processes and `Unshard` leaves it. The compiler cancels adjacent pairs, so
an array that passes from one map to the next is never gathered.

The cotangent of a global array is reduced, and that of a shard is unreduced (see `varying_axes`).
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Tangent
from pullback.core.tuples import insert_item, invert_permutation
from pullback.core.types import ArrayType, Shape
from pullback.primitives.collectives import (
    AllGather,
    AllReduce,
    AxisIndex,
    Collective,
    ReplicaGroups,
    take_rows,
)
from pullback.primitives.shapes import get_batch_dim, reshape, transpose


@frozen
class ProcessMesh:
    """Processes, in row-major order along named axes."""

    names: tuple[Hashable, ...]
    sizes: tuple[int, ...]
    processes: tuple[int, ...]

    def count_processes(self, names: Sequence[Hashable]) -> int:
        return math.prod(self.sizes[self.names.index(name)] for name in names)

    def make_replica_groups(self, names: Sequence[Hashable]) -> ReplicaGroups:
        """Return the groups of processes that differ only along `names`, in row-major order."""
        axes, size = list(map(self.names.index, names)), self.count_processes(names)
        ranks = np.moveaxis(np.reshape(self.processes, self.sizes), axes, range(-len(axes), 0))
        return ReplicaGroups(size, tuple(map(tuple, ranks.reshape(-1, size).tolist())))


@frozen
class ShardingSpec:
    """For each axis of an array, the axes of `mesh` that partition it."""

    mesh: ProcessMesh
    partitions: tuple[tuple[Hashable, ...], ...]

    @property
    def shard_counts(self) -> Shape:
        """The number of shards along each axis."""
        return tuple(map(self.mesh.count_processes, self.partitions))

    @property
    def names(self) -> list[Hashable]:
        return [name for names in self.partitions for name in names]

    @property
    def replica_groups(self) -> ReplicaGroups:
        """The groups of processes that hold each shard exactly once, in row-major order."""
        return self.mesh.make_replica_groups(self.names)

    def is_equivalent(self, other: "ShardingSpec") -> bool:
        """Whether each process holds the same shard under `self` and `other`."""
        return (self.shard_counts, self.replica_groups) == (
            other.shard_counts,
            other.replica_groups,
        )

    def get_shard_shape(self, global_shape: Shape) -> Shape:
        return tuple(
            size // count for size, count in zip(global_shape, self.shard_counts, strict=True)
        )

    def get_global_shape(self, shard_shape: Shape) -> Shape:
        return tuple(
            size * count for size, count in zip(shard_shape, self.shard_counts, strict=True)
        )

    def get_shard_slices(self, process: int, global_shape: Shape) -> tuple[slice, ...]:
        """Return the slices of an array of `global_shape` that `process` holds."""
        coordinates = np.unravel_index(
            self.replica_groups.get_group(process).index(process), self.shard_counts
        )
        return tuple(
            slice(int(i) * size, int(i + 1) * size) if count > 1 else slice(None)
            for i, size, count in zip(
                coordinates, self.get_shard_shape(global_shape), self.shard_counts
            )
        )


@frozen
class ShardBoundary(Collective, Linear):
    """An entry to or exit from a map over processes. `axis` groups the replicas of each shard."""

    spec: ShardingSpec

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        layout = replace(
            self.spec, partitions=insert_item(self.spec.partitions, get_batch_dim(dims), ())
        )
        return replace(self, spec=layout)(*args), dims[0]


def _make_shard_permutation(ndim: int) -> list[int]:
    """Return the permutation of axes (count, size, count, size...) to (counts..., sizes...)."""
    return [*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2)]


class Shard(ShardBoundary):
    """The local shard of a replicated global array."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.spec.get_shard_shape(x.shape))

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [
            Unshard(self.axis, self.spec)(AllReduce(self.axis)(ct) if self.axis.size > 1 else ct)
        ]

    def decompose(self, x: Array) -> Array:
        groups, shard_shape = self.spec.replica_groups, self.spec.get_shard_shape(x.shape)
        if groups.size == 1:
            return x
        x = reshape(x, (n for pair in zip(self.spec.shard_counts, shard_shape) for n in pair))
        shards = reshape(
            transpose(x, _make_shard_permutation(len(shard_shape))), (groups.size, *shard_shape)
        )
        return take_rows(shards, AxisIndex(groups)())


class Unshard(ShardBoundary):
    """The global array that is assembled from the shards of all processes."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.spec.get_global_shape(x.shape))

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        shard = Shard(self.axis, self.spec)(ct)
        return [shard / self.axis.size if self.axis.size > 1 else shard]

    def decompose(self, x: Array) -> Array:
        if self.spec.replica_groups.size == 1:
            return x
        shards = reshape(
            AllGather(self.spec.replica_groups)(x), (*self.spec.shard_counts, *x.shape)
        )
        assembled = transpose(shards, invert_permutation(_make_shard_permutation(x.ndim)))
        return reshape(assembled, self.spec.get_global_shape(x.shape))


def _apply_boundary(
    boundary_type: type[ShardBoundary],
    x: Array,
    spec: ShardingSpec,
    mapped_axes: Sequence[Hashable],
) -> Array:
    if spec.mesh.count_processes(mapped_axes or spec.names) == 1:
        return x
    return boundary_type(
        spec.mesh.make_replica_groups([name for name in mapped_axes if name not in spec.names]),
        spec,
    )(x)


def shard_array(x: Array, spec: ShardingSpec, mapped_axes: Sequence[Hashable] = ()) -> Array:
    """Return the local shard of `x`, on entry to a map over `mapped_axes`."""
    return _apply_boundary(Shard, x, spec, mapped_axes)


def unshard_array(shard: Array, spec: ShardingSpec, mapped_axes: Sequence[Hashable] = ()) -> Array:
    """Return the global array of each process's `shard`, on exit from a map over `mapped_axes`."""
    return _apply_boundary(Unshard, shard, spec, mapped_axes)
