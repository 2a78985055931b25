"""The SPMD partitioner, which keeps shards local until an operation needs the global array."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.control.call import Call
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.graph import Atom, Graph
from pullback.core.primitive import Primitive
from pullback.core.staging import StagingTrace
from pullback.primitives.collectives import (
    AxisIndex,
    ReplicaGroups,
    has_process_collective,
)
from pullback.primitives.shapes import Reshape, broadcast_to
from pullback.primitives.sharding import Shard, ShardingSpec, Unshard, shard_array, unshard_array
from pullback.runtime.mpi import launcher

Shardings = Sequence[ShardingSpec | None]
"""The sharding of each array, or None if it is replicated."""


class _ShardInfo(NamedTuple):
    sharding: ShardingSpec
    local_shard: Array


def partition_graph(graph: Graph, shardings: Shardings) -> tuple[Graph, Shardings]:
    """Return `graph` on the local shards of inputs with `shardings`, and its outputs' shardings."""
    with _PartitioningTrace() as trace:
        args = [
            unshard_array(
                trace.new_input(aval.with_shape(sharding.get_shard_shape(aval.shape))), sharding
            )
            if sharding
            else trace.new_input(aval)
            for aval, sharding in zip(graph.in_types, shardings)
        ]
        outs = graph(*args)
        shard_infos = list(map(trace.get_shard_info, outs))
        local_graph, _ = trace.finish(
            [
                shard_info.local_shard if shard_info else y
                for y, shard_info in zip(outs, shard_infos)
            ]
        )
    return local_graph, [shard_info and shard_info.sharding for shard_info in shard_infos]


def map_collective_subgraphs(primitive: Primitive, f: Callable[[Graph], Graph]) -> Primitive:
    """Return `primitive` with `f` applied to each subgraph that involves other processes."""
    graphs = [
        f(graph) if has_process_collective(graph) else graph for graph in primitive.subgraphs()
    ]
    return primitive.with_subgraphs(graphs)


def _partition_replicated_graph(graph: Graph) -> Graph:
    with _PartitioningTrace() as trace:
        return trace.finish(graph(*map(trace.new_input, graph.in_types)))[0]


class _PartitioningTrace(StagingTrace):
    """All-gathers every global array, and records its local shard. Unused gathers are dead code."""

    def __init__(self) -> None:
        super().__init__("the compiler")
        self.shards: dict[Atom, _ShardInfo] = {}

    def get_shard_info(self, x: Array) -> _ShardInfo | None:
        return self.shards.get(self.to_atom(x))

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        match primitive:
            case Call():
                return primitive.decompose(*args)
            case AxisIndex(ReplicaGroups() as groups):
                index = launcher.process_index()
                return [make_scalar(groups.get_group(index).index(index), dtypes.int32)]
            case Unshard(_, sharding):
                global_array = primitive.decompose(*args)
                if sharding.replica_groups.size > 1:
                    self.shards[self.to_atom(global_array)] = _ShardInfo(sharding, *args)
                return [global_array]
            case Shard(_, sharding):
                shard_info = self.get_shard_info(*args)
                if shard_info and shard_info.sharding.is_equivalent(sharding):
                    return [shard_info.local_shard]
                # Inside the map the value is process-local, even if the shard is the full array.
                local_shard = primitive.decompose(*args)
                return self.record(Reshape(local_shard.shape), [local_shard])
        if primitive.elementwise and (result := self.partition_elementwise(primitive, args)):
            return result
        return self.record(map_collective_subgraphs(primitive, _partition_replicated_graph), args)

    def partition_elementwise(self, primitive: Primitive, args: Sequence[Array]) -> list[Array]:
        """Apply `primitive` shard by shard if a full-size operand is sharded. Otherwise return
        [].
        """
        shape = primitive.abstract_eval(*[x.aval for x in args]).shape
        shard_info = next(
            (b for x in args if x.shape == shape and (b := self.get_shard_info(x))), None
        )
        if not shard_info:
            return []
        sharding = shard_info.sharding
        operands = [shard_array(broadcast_to(x, shape), sharding) if x.shape else x for x in args]
        return [unshard_array(primitive(*operands), sharding)]
