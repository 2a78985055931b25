"""Building a global array from each process's part of it."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback.compiler.spmd.sharded_array import wrap_local_shard
from pullback.core import tree
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.core.types import Shape, as_shape
from pullback.numpy import asarray, zeros
from pullback.placement import device_put
from pullback.primitives.sharding import ShardingSpec
from pullback.sharding import (
    NamedSharding,
    PartitionSpec,
    Sharding,
    is_on_logical_devices,
    make_mesh,
)


def make_array_from_process_local_data(
    sharding: Any, local_data: PyTree, global_shape: Any = None
) -> PyTree:
    """Return the global array whose local block is `local_data`, without communication.

    Along an axis where `global_shape` equals the data's shape, the data spans the full axis, and
    the block is sliced from it. The arguments may be pytrees; one sharding or shape may apply to
    all leaves.
    """

    def make_global_array(sharding: Sharding, data: Any, shape: Shape | None) -> Array:
        x = asarray(data)
        if is_on_logical_devices(sharding) and shape in (None, x.shape):
            return device_put(x, sharding)  # type: ignore[no-any-return]
        if shape is None:
            return wrap_local_shard(x, _get_sharding_spec(sharding, x.shape, is_global=False))

        def slice_block(index: tuple[slice, ...]) -> Array:
            dimensions = zip(index, x.shape, shape)
            return x[
                tuple(
                    span if local_size == size else slice(None)
                    for span, local_size, size in dimensions
                )
            ]

        return make_array_from_callback(shape, sharding, slice_block)

    leaves, structure = tree.flatten(local_data)
    shardings = tree.broadcast_prefix(sharding, structure)
    shapes = tree.broadcast_prefix(global_shape, structure, _is_shape)
    if shardings is None or shapes is None:
        name = "sharding" if shardings is None else "global_shape"
        message = f"make_array_from_process_local_data needs one {name}, or one for each array."
        raise make_error(ValueError, message)
    return structure.unflatten(map(make_global_array, shardings, leaves, shapes))


def _is_shape(x: Any) -> bool:
    return x is None or (isinstance(x, (tuple, list)) and all(hasattr(n, "__index__") for n in x))


def make_array_from_callback(
    shape: Shape, sharding: Sharding, data_callback: Callable[[tuple[slice, ...]], ArrayLike],
    dtype: DTypeLike = None,
) -> Array:  # fmt: skip
    """Return the global array of `shape` whose block at each index is `data_callback(index)`."""
    shape = as_shape(shape)
    _get_sharding_spec(sharding, shape)
    blocks = list(map(data_callback, sharding.addressable_devices_indices_map(shape).values()))
    if is_on_logical_devices(sharding):  # The blocks' own devices, if any, are arbitrary.
        blocks = list(map(device_put, blocks, sharding.addressable_devices_indices_map(shape)))
    return make_array_from_single_device_arrays(shape, sharding, blocks, dtype=dtype)


def make_array_from_single_device_arrays(
    shape: Shape, sharding: Sharding, arrays: Sequence[ArrayLike], *, dtype: DTypeLike = None
) -> Array:
    """Return the global array of `shape`. `arrays` holds the block of each local device."""
    layout = _get_sharding_spec(sharding, shape := as_shape(shape))
    blocks, expected_shape = [asarray(x, dtype) for x in arrays], layout.get_shard_shape(shape)
    indices = sharding.addressable_devices_indices_map(shape)
    if (actual_shapes := [x.shape for x in blocks]) != [expected_shape] * len(indices):
        message = (
            f"An array of shape {shape} has one block here for each device, of "
            f"{expected_shape}, but got {actual_shapes}."
        )
        raise make_error(
            ValueError, message, fix="sharding.shard_shape(shape) gives a block's shape."
        )
    if not is_on_logical_devices(sharding):
        return wrap_local_shard(blocks[0], layout)
    devices = [x.device for x in blocks]
    result = zeros(shape, blocks[0].dtype)
    for device, block in zip(devices if {*devices} == {*indices} else indices, blocks):
        result = result.at[indices[device]].set(block)
    return device_put(result, sharding)  # type: ignore[no-any-return]


def _get_sharding_spec(sharding: Sharding, shape: Shape, is_global: bool = True) -> ShardingSpec:
    if not isinstance(sharding, Sharding):
        message = f"A global array needs a Sharding, but got {sharding!r}."
        raise make_error(TypeError, message, fix="Pass NamedSharding(mesh, P(...)).")
    if not isinstance(sharding, NamedSharding):
        sharding = NamedSharding(make_mesh((), ()), PartitionSpec())
    return sharding.make_sharding_spec(
        shape, "the array" if is_global else "this process's part", is_global
    )
