"""Arrays that are sharded across processes."""

import zlib
from collections.abc import Sequence
from typing import Any, NoReturn

from pullback.compiler.spmd.collective_combiner import summarize_types
from pullback.compiler.spmd.partitioner import Shardings
from pullback.core import hooks
from pullback.core.array import Array, Concrete
from pullback.core.devices import select_device, to_host
from pullback.core.errors import get_display_name, make_error
from pullback.core.primitive import Primitive
from pullback.core.staging import trace_closed
from pullback.core.tracing import Tracer, tracing
from pullback.primitives.collectives import make_cpu_only_error
from pullback.primitives.sharding import ShardingSpec, shard_array, unshard_array
from pullback.runtime.mpi import launcher
from pullback.runtime.mpi.communicator import ErrorSpec


class ShardedArray(Array):
    """A global array, of which this process holds one shard."""

    __slots__ = ("layout", "local_shard")

    def __init__(self, block: Concrete, layout: ShardingSpec) -> None:
        self.aval = block.aval.with_shape(layout.get_global_shape(block.shape))
        self.local_shard, self.layout = block, layout

    def apply(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        """Apply `primitive` to `args`, which include this array, collectively with the other
        processes.
        """
        if select_device(args) is not hooks.cpu:
            raise make_cpu_only_error()
        graph = trace_closed(primitive.bind, [x.aval for x in args])
        operands = [to_host(x) if isinstance(x, Concrete) else x for x in args]
        return hooks.cpu.compile_sharded(graph)(*operands)  # type: ignore[no-any-return]

    def concretize(self, error_type: type[Exception], action: str) -> NoReturn:
        raise make_error(
            RuntimeError,
            f"Cannot {action} {get_display_name(self, 'an array')}, {self.aval}: other processes "
            "hold parts.",
            fix="The local shard is .addressable_data(0). For the global array, have every "
            "process\n"
            "call experimental.multihost_utils.process_allgather(x, tiled=True).",
        )

    @property
    def values(self) -> NoReturn:
        self.concretize(TypeError, "read")

    def __reduce__(self) -> NoReturn:
        self.concretize(TypeError, "pickle")

    def __repr__(self) -> str:
        return (
            f"Array(shape={self.shape}, dtype={self.dtype}), in blocks of {self.local_shard.shape}"
        )


def wrap_local_shard(local_shard: Array, sharding: ShardingSpec) -> Array:
    """Return the global array whose shard in this process is `local_shard`."""
    if type(local_shard) is ShardedArray:
        message = f"{get_display_name(local_shard, 'The array')} is a global array already."
        raise make_error(TypeError, message, fix="Use device_put to reshard it.")
    if isinstance(local_shard, Tracer) or sharding.replica_groups.size == 1:
        return unshard_array(local_shard, sharding)
    assert isinstance(local_shard, Concrete)
    return ShardedArray(to_host(local_shard), sharding)


def reshard_array(x: Array, sharding: ShardingSpec) -> Array:
    """Return the global array `x` resharded to `sharding`."""
    if isinstance(x, Concrete) and tracing.trace.is_eager:
        check_replicated(
            [x], ValueError, "For a process's own part, use make_array_from_process_local_data."
        )
    return unshard_array(
        shard_array(x, sharding, sharding.mesh.names), sharding, sharding.mesh.names
    )


def check_replicated(arrays: Sequence[Array], error_type: type[Exception], fix: str) -> None:
    """Raise `error_type` unless `arrays` are bitwise equal in all processes."""
    if launcher.world:
        checksum = 0
        for x in arrays:
            checksum = zlib.crc32(x.values.tobytes(), checksum)
        error_spec = ErrorSpec(
            error_type, "The processes must have the same values here, but do not.", fix
        )
        launcher.world.check_consensus(
            f"{summarize_types(arrays)} with the checksum {checksum:08x}", error_spec
        )


def get_shardings(args: Sequence[Any]) -> Shardings:
    return tuple([x.layout if type(x) is ShardedArray else None for x in args])


def get_local_shards(args: Sequence[Any]) -> list[Any]:
    return [x.local_shard if type(x) is ShardedArray else x for x in args]


def wrap_local_shards(outs: Sequence[Any], shardings: Shardings) -> list[Array]:
    return [ShardedArray(y, layout) if layout else y for y, layout in zip(outs, shardings)]
