"""Collectives for use outside `shard_map` and `pmap`. Every process must make each call."""

from collections.abc import Callable
from typing import Any

from pullback import lax
from pullback import numpy as pnp
from pullback.compiler.spmd.sharded_array import ShardedArray, check_replicated
from pullback.core import tree
from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.distributed.arrays import make_array_from_process_local_data
from pullback.placement import device_get
from pullback.runtime.mpi import launcher
from pullback.sharding import Mesh, NamedSharding, PartitionSpec
from pullback.transforms.pmap import pmap

__all__ = [
    "assert_equal", "broadcast_one_to_all", "global_array_to_host_local_array",
    "host_local_array_to_global_array", "process_allgather", "reached_preemption_sync_point",
    "sync_global_devices",
]  # fmt: skip

_all_gather = pmap(lambda x: lax.all_gather(x, "processes"), "processes", out_axes=None)


def _gather_from_processes(x: Any) -> Array:
    return _all_gather(as_array(x)[None])  # type: ignore[no-any-return]


def sync_global_devices(name: str) -> None:
    """Wait until every process reaches the barrier `name`."""
    if launcher.world:
        launcher.world.check_consensus(f"the barrier {name!r}")


def assert_equal(in_tree: PyTree, fail_message: str = "") -> None:
    """Raise `AssertionError` unless every process has the same bits in `in_tree`."""
    check_replicated(list(map(as_array, tree.leaves(in_tree))), AssertionError, fail_message)


def process_allgather(in_tree: PyTree, tiled: bool = False) -> PyTree:
    """Gather each leaf into a NumPy array: a global array in full, or else the per-process values,
    stacked.

    With `tiled`, per-process values are concatenated instead. Unlike in JAX, they must then be
    NumPy arrays, because an unsharded `Array` is indistinguishable from a replicated global one.
    """

    def gather_leaf(x: Any) -> Array:
        if isinstance(x, ShardedArray):
            return x.sharding.update(spec=PartitionSpec()).shard_array(x)  # type: ignore[no-any-return]
        if not tiled:
            return _gather_from_processes(x)
        if isinstance(x, Array) and launcher.world:
            raise make_error(
                ValueError,
                f"process_allgather cannot tell whether this {x.aval} is a part or the whole.",
                fix="To concatenate each process's part, pass np.asarray(x). If every process has\n"
                "all of it, as after out_specs=P(), device_get(x) is enough.",
            )
        return pnp.concatenate(_gather_from_processes(pnp.atleast_1d(x)))

    return device_get(tree.tree_map(gather_leaf, in_tree))


def broadcast_one_to_all(in_tree: PyTree, is_source: bool | None = None) -> PyTree:
    """Return as NumPy arrays the `in_tree` of the process where `is_source` is true, by default
    process 0.
    """
    source_flags = _gather_from_processes(
        launcher.process_index() == 0 if is_source is None else is_source
    )
    if source_flags.sum() != 1:
        message = (
            f"broadcast_one_to_all needs one source, but {source_flags.sum()} processes set "
            "is_source."
        )
        raise make_error(ValueError, message)
    return device_get(
        tree.tree_map(lambda x: _gather_from_processes(x)[int(source_flags.argmax())], in_tree)
    )


def _map_with_shardings(
    f: Callable[[NamedSharding, Any], Array], xs: PyTree, mesh: Mesh, specs: Any
) -> PyTree:
    def map_subtree(spec: PartitionSpec | None, subtree: PyTree) -> PyTree:
        sharding = NamedSharding(mesh, spec or PartitionSpec())
        return tree.tree_map(lambda x: f(sharding, x), subtree)

    return tree.tree_map(map_subtree, specs, xs, is_leaf=lambda spec: spec is None)


def host_local_array_to_global_array(
    local_inputs: PyTree, global_mesh: Mesh, pspecs: Any
) -> PyTree:
    """Return the global arrays whose shards on this process are `local_inputs`."""
    return _map_with_shardings(
        make_array_from_process_local_data, local_inputs, global_mesh, pspecs
    )


def global_array_to_host_local_array(
    global_inputs: PyTree, global_mesh: Mesh, pspecs: Any
) -> PyTree:
    """Return this process's shards of `global_inputs`, partitioned by `pspecs`."""
    get_local_shard = lambda sharding, x: sharding.shard_array(as_array(x)).addressable_data(0)
    return _map_with_shardings(get_local_shard, global_inputs, global_mesh, pspecs)


def reached_preemption_sync_point(step_id: int) -> bool:
    """Whether the job should save a checkpoint before a preemption. MPI announces none."""
    return False
