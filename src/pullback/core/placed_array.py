"""Arrays on the logical CPU devices of one process.

Logical devices share the process's memory and cores. An array on them is stored whole, and its
`Placement` is metadata that determines which part each device reports as its shard.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import field
from typing import Any

from pullback.core import hooks
from pullback.core.array import Array, Concrete
from pullback.core.frozen import frozen
from pullback.core.types import Shape

type Partition = tuple[Hashable, ...]
"""The names of the mesh axes that partition one axis of an array."""


@frozen
class Placement:
    """A `Mesh` or a single device, and the partition of each axis of an array over it."""

    target: Any
    partitions: tuple[Partition, ...]
    sharding: Any = field(default=None, repr=False)
    """The `Sharding` that the user specified, or None if the placement was inferred."""

    def count_shards(self, partition: Partition) -> int:
        return math.prod(self.target.shape[name] for name in partition)

    def with_partitions(self, partitions: Iterable[Partition], shape: Shape) -> "Placement":
        """Return a placement on the same target, without partitions that are invalid for `shape`.

        A partition is invalid if it does not divide its axis, or repeats an earlier mesh axis.
        """
        valid_partitions: list[Partition] = []
        for partition, size in zip(partitions, shape, strict=True):
            is_repeated = any(name in earlier for earlier in valid_partitions for name in partition)
            is_valid = not is_repeated and size % self.count_shards(partition) == 0
            valid_partitions.append(partition if is_valid else ())
        result = tuple(valid_partitions)
        # With explicit axes, the spec of a result has an entry for every axis.
        is_unchanged = result == self.partitions and not getattr(self.target, "explicit_axes", ())
        return self if is_unchanged else Placement(self.target, result)


class PlacedArray(Concrete):
    """A host array with a `Placement`. Operations on it infer the placement of their results."""

    __slots__ = ("placement",)
    is_committed = True

    def __init__(self, x: Concrete, placement: Placement) -> None:
        self.aval, self.values, self.placement = x.aval, x.values, placement

    @property
    def device(self) -> Any:
        """The array's device, or its sharding if it is on several."""
        target = self.placement.target
        return self.sharding if hasattr(target, "axis_names") else target

    @property
    def compute_device(self) -> Any:
        return hooks.logical_host


def find_placement(x: object) -> Placement | None:
    """Return the placement of the concrete or traced array `x`, or None if it has none."""
    if isinstance(x, PlacedArray):
        return x.placement
    infer = hooks.infer_tracer_placement
    return infer(x) if infer and isinstance(x, Array) else None
