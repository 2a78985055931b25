"""Device meshes, and the sharding of arrays over them."""

import enum
import functools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pullback import placement
from pullback.core import hooks, settings, tree
from pullback.core.array import Array, Concrete, get_aval
from pullback.core.deletion import copy_array
from pullback.core.devices import Device
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.locks import intern_lock
from pullback.core.placed_array import PlacedArray, Placement, find_placement
from pullback.core.settings import active
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree, tree_map
from pullback.core.types import ArrayType, Shape
from pullback.placement import RemoteDevice, device_put, local_devices
from pullback.primitives.placement import place_array
from pullback.runtime.mpi import launcher
from pullback.transforms.arguments import broadcast_to_leaves
from pullback.transforms.refs import Indexable

if TYPE_CHECKING:  # A program that runs in one process need not import these.
    from pullback.primitives.sharding import ProcessMesh, ShardingSpec

__all__ = [
    "AbstractMesh", "AxisType", "Mesh", "NamedSharding", "PartitionSpec", "Sharding",
    "SingleDeviceSharding", "get_abstract_mesh", "get_mesh", "reshard", "set_mesh",
    "use_abstract_mesh",
]  # fmt: skip

AxisType = enum.Enum("AxisType", ["Auto", "Explicit", "Manual"])


_Partition = enum.Enum("_Partition", ["UNCONSTRAINED"])


class PartitionSpec(Sequence[Any]):
    """For each axis of an array, the axes of a mesh that divide it, or None."""

    UNCONSTRAINED = _Partition.UNCONSTRAINED
    """An entry that leaves the choice to the compiler, which does not divide the axis."""

    reduced: frozenset[Hashable] = frozenset()
    unreduced: frozenset[Hashable] = frozenset()
    """The mesh axes over which a sum is pending. Both are empty, since no sum is deferred."""

    def __init__(
        self, *partitions: Any, unreduced: Iterable[Hashable] = (), reduced: Iterable[Hashable] = ()
    ) -> None:
        if axes := [*unreduced, *reduced]:
            message = f"PartitionSpec needs empty `reduced` and `unreduced`, but got {axes}."
            raise make_error(NotImplementedError, message)
        self.partitions = tuple(map(_normalize_spec_entry, partitions))

    def update(self, **changes: Any) -> "PartitionSpec":
        """Return a copy with other `partitions`, `reduced` or `unreduced`."""
        return PartitionSpec(*changes.pop("partitions", self.partitions), **changes)

    @property
    def mesh_axes(self) -> tuple[tuple[Hashable, ...], ...]:
        """The mesh axis names of each array axis, as a tuple."""
        entries = (
            () if entry in (None, self.UNCONSTRAINED) else entry for entry in self.partitions
        )
        return tuple(entry if isinstance(entry, tuple) else (entry,) for entry in entries)

    def bind_current_mesh(self) -> "NamedSharding":
        """Return the sharding of this spec over the mesh of `set_mesh`."""
        return NamedSharding(get_mesh(), self)

    def __add__(self, other: Iterable[Any]) -> "PartitionSpec":
        return PartitionSpec(*self, *other)

    def __radd__(self, other: Iterable[Any]) -> "PartitionSpec":
        return PartitionSpec(*other, *self)

    def __getitem__(self, index: Any) -> Any:
        return self.partitions[index]

    def __len__(self) -> int:
        return len(self.partitions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (PartitionSpec, tuple)) and self.partitions == tuple(other)

    def __hash__(self) -> int:
        return hash(self.partitions)

    def __repr__(self) -> str:
        return f"P{self.partitions}"


def _normalize_spec_entry(entry: Any) -> Any:
    """Normalize a `PartitionSpec` entry to None, one name, or a tuple of several."""
    if not isinstance(entry, (tuple, list)):
        return entry
    return tuple(entry) if len(entry) > 1 else next(iter(entry), None)


class AbstractMesh:
    """The axis names, sizes and types of a mesh."""

    def __init__(
        self, axis_sizes: Sequence[int], axis_names: Sequence[Hashable], axis_types: Any = None
    ) -> None:
        self.axis_sizes = tuple(axis_sizes)
        self.axis_names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        axis_types = (axis_types,) if isinstance(axis_types, AxisType) else axis_types
        self.axis_types = tuple(axis_types or (AxisType.Auto,) * len(self.axis_names))
        self.shape = dict(zip(self.axis_names, self.axis_sizes))
        if not len(self.shape) == len(self.axis_names) == len(self.axis_sizes):
            message = f"A mesh of shape {self.axis_sizes} has the axis names {self.axis_names}."
            raise make_error(ValueError, message, fix="Give each axis one name, of its own.")
        if launcher.world:
            _check_size(self.axis_sizes)
        self.auto_axes, self.explicit_axes, self.manual_axes = (
            tuple(name for name, actual in zip(self.axis_names, self.axis_types) if actual is kind)
            for kind in AxisType
        )
        self.are_all_axes_auto = bool(self.axis_names) and self.auto_axes == self.axis_names
        self.are_all_axes_explicit = bool(self.axis_names) and self.explicit_axes == self.axis_names
        self.shape_tuple = tuple(self.shape.items())
        self.empty = not self.axis_names
        self.size = 0 if self.empty else math.prod(self.axis_sizes)

    @property
    def device_ids(self) -> tuple[int, ...]:
        """The device index at each mesh position, in row-major order."""
        return tuple(range(self.size)) if self.size > 1 else (launcher.process_index(),)

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return AbstractMesh(self.axis_sizes, self.axis_names, self.axis_types)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return type(self), self.axis_names, self.axis_sizes, self.axis_types, self.device_ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractMesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape})"


def _check_size(sizes: Shape) -> None:
    """Raise unless there are enough devices. A mesh over several processes must have them all."""
    if (size := math.prod(sizes)) == 1:
        return
    count = placement.device_count("cpu")
    if size > count or (launcher.world and size < count):
        raise make_error(
            ValueError,
            f"A mesh of shape {sizes} needs {size} devices, but device_count() is {count}.",
            fix="Take the shape from device_count(). For more devices, set jax_num_cpu_devices,\n"
            "or call distributed.initialize() under mpiexec.",
        )


class Mesh(AbstractMesh):
    """Devices, as a grid with named axes: those of all processes, or some of this process's."""

    def __init__(self, devices: Any, axis_names: Sequence[Hashable], axis_types: Any = None):
        self.devices = np.asarray(devices, object)
        super().__init__(self.devices.shape, axis_names, axis_types)
        device_list = list(self.devices.flat)
        if len(device_list) > 1 and any(device.platform != "cpu" for device in device_list):
            message, fix = "A mesh of several devices cannot hold a GPU.", "Use devices('cpu')."
            raise make_error(NotImplementedError, message, fix=fix)
        if (
            isinstance(device_list[0], RemoteDevice)
            if len(device_list) == 1
            else len({*device_list}) < len(device_list)
        ):
            message = f"A mesh cannot be made of the devices {device_list}."
            raise make_error(
                ValueError, message, fix="Use each of devices() once, or local_devices()."
            )

    @property
    def device_ids(self) -> tuple[int, ...]:
        return tuple(device.id for device in self.devices.flat)

    @property
    def local_devices(self) -> list[Device]:
        return [device for device in self.devices.flat if not isinstance(device, RemoteDevice)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def make_mesh(
    axis_shapes: Sequence[int], axis_names: Sequence[Hashable], axis_types: Any = None, *,
    devices: Any = None,
) -> Mesh:  # fmt: skip
    """Return a `Mesh` of `axis_shapes`, over the first `devices`, by default `devices()`."""
    _check_size(shape := tuple(axis_shapes))
    size = math.prod(shape)
    if devices is None:
        devices = local_devices() if size == 1 else placement.devices()
    return Mesh(np.array(devices, object).ravel()[:size].reshape(shape), axis_names, axis_types)


_EMPTY_MESH = Mesh(hooks.cpu, ())


class set_mesh:
    """Make `mesh` the current one. In a `with` statement, that lasts for the block."""

    def __init__(self, mesh: Mesh | None) -> None:
        self.previous_mesh = active.settings.mesh
        settings.update_thread(mesh=mesh)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        settings.update_thread(mesh=self.previous_mesh)


def get_mesh() -> Mesh:
    """Return the mesh set by `set_mesh`, or an empty mesh."""
    return active.settings.mesh or _EMPTY_MESH


def get_abstract_mesh() -> AbstractMesh:
    """Return the mesh set by `use_abstract_mesh`, or else `get_mesh()` without its devices."""
    return active.settings.abstract_mesh or get_mesh().abstract_mesh


def use_abstract_mesh(mesh: AbstractMesh) -> AbstractContextManager[None]:
    """Make `mesh` the result of `get_abstract_mesh` within the block."""
    return settings.override(abstract_mesh=mesh)


class Sharding:
    """The distribution of an array over devices. The defaults describe a single device."""

    is_fully_replicated = is_fully_addressable = True
    num_devices = 1
    memory_kind: str | None = "device"
    """The name of a device's memory. A device has one memory, whatever its name."""

    @property
    def device_set(self) -> frozenset[Device]:
        raise NotImplementedError

    @property
    def addressable_devices(self) -> frozenset[Device]:
        return frozenset(
            device for device in self.device_set if not isinstance(device, RemoteDevice)
        )

    def shard_shape(self, global_shape: Shape) -> Shape:
        return global_shape

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        """Return the index of each device's shard in an array of `global_shape`."""
        return dict.fromkeys(self.device_set, (slice(None),) * len(global_shape))

    def addressable_devices_indices_map(
        self, global_shape: Shape
    ) -> dict[Device, tuple[slice, ...]]:
        indices = self.devices_indices_map(global_shape)
        return {d: index for d, index in indices.items() if not isinstance(d, RemoteDevice)}

    def with_memory_kind(self, kind: str) -> "Sharding":
        return replace(self, memory_kind=kind)  # type: ignore[type-var]

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        return other.is_fully_replicated and self.device_set == other.device_set


@dataclass(frozen=True)
class SingleDeviceSharding(Sharding):
    """The sharding of an array that is stored entirely on one device."""

    device: Device
    memory_kind: str | None = field(default="device", kw_only=True, compare=False)

    @property
    def device_set(self) -> frozenset[Device]:
        return frozenset([self.device])

    # A result computed on a mesh of one device has this sharding, and programs read these of it.
    @property
    def spec(self) -> PartitionSpec:
        """The spec of a replicated array."""
        return PartitionSpec()

    @property
    def mesh(self) -> Mesh:
        """The current mesh if it has only `device`, or else a mesh of `device` with no axes."""
        mesh = get_mesh()
        return mesh if list(mesh.devices.flat) == [self.device] else Mesh(self.device, ())


@dataclass(frozen=True)
class NamedSharding(Sharding):
    """An array's axes, assigned to those of a mesh."""

    mesh: AbstractMesh
    spec: PartitionSpec
    memory_kind: str | None = field(default="device", kw_only=True, compare=False)

    def update(self, **fields: Any) -> "NamedSharding":
        return replace(self, **fields)

    @property
    def num_devices(self) -> int:  # type: ignore[override]
        return max(self.mesh.size, 1)

    @property
    def device_set(self) -> frozenset[Device]:
        if self.mesh.empty:
            return frozenset(local_devices()[:1])
        return frozenset(_to_concrete_mesh(self.mesh).devices.flat)

    @property
    def is_fully_addressable(self) -> bool:  # type: ignore[override]
        return self.num_devices == 1 or not launcher.world

    @property
    def is_fully_replicated(self) -> bool:  # type: ignore[override]
        return all(
            self.mesh.shape.get(name, 1) == 1
            for mesh_axes in self.spec.mesh_axes
            for name in mesh_axes
        )

    def make_sharding_spec(
        self, shape: Shape, name: str = "the array", is_global: bool = True
    ) -> "ShardingSpec":
        """Return the `ShardingSpec` for `shape`: a global shape if `is_global`, else a shard's."""
        from pullback.primitives.sharding import ShardingSpec

        partitions, mesh = self.spec.mesh_axes, self.mesh
        message = f"{self.spec} does not fit {name}, of shape {shape}, on {mesh}."
        names = [axis_name for mesh_axes in partitions for axis_name in mesh_axes]
        if len({*names} & {*mesh.axis_names}) < len(names):
            raise make_error(
                ValueError, message, fix="Name only the mesh's axes, each at most once."
            )
        if len(partitions) > len(shape):
            fix = f"Give it at most {len(shape)} entries. P() is for what every process shares."
            raise make_error(ValueError, message, fix=fix)
        layout = ShardingSpec(
            to_process_mesh(mesh), partitions + ((),) * (len(shape) - len(partitions))
        )
        for axis, (size, count) in enumerate(zip(shape, layout.shard_counts)):
            if is_global and size % count:
                fix = f"Pad or trim axis {axis} to a multiple of {count}."
                raise make_error(ValueError, message, fix=fix)
        return layout

    def shard_shape(self, global_shape: Shape) -> Shape:
        return self.make_sharding_spec(global_shape).get_shard_shape(global_shape)

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        layout = self.make_sharding_spec(global_shape)
        devices = {device.id: device for device in self.device_set}
        return {devices[i]: layout.get_shard_slices(i, global_shape) for i in layout.mesh.processes}

    def is_equivalent_to(self, other: Sharding, ndim: int) -> bool:
        if self.is_fully_replicated or not isinstance(other, NamedSharding):
            return self.is_fully_replicated and super().is_equivalent_to(other, ndim)
        return self.make_sharding_spec((0,) * ndim).is_equivalent(
            other.make_sharding_spec((0,) * ndim)
        )

    def make_placement(self, shape: Shape) -> Placement:
        """Return the placement of an array of `shape` on the logical devices of the mesh."""
        sharding = replace(self, mesh=_to_concrete_mesh(self.mesh))
        return Placement(sharding.mesh, self.make_sharding_spec(shape).partitions, sharding)

    def shard_array(self, x: Array) -> Array:
        """Shard `x`, which must be the same in every process, over the mesh."""
        if self.num_devices == 1:
            return _one_device_shardings.attach_sharding(x, self)
        if self.is_fully_addressable:
            return place_array(x, self.make_placement(x.shape))
        from pullback.compiler.spmd.sharded_array import reshard_array

        return reshard_array(x, self.make_sharding_spec(x.shape))


class _ShardingTable:
    """The sharding of each live array that was put on a mesh of one device.

    Such an array has no `Placement`, so that operations on it take the fastest paths.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Array], NamedSharding]] = {}
        self._max_entry_count = 0

    def attach_sharding(self, x: Array, sharding: NamedSharding) -> Array:
        """Return a copy of `x` that has `sharding`, or `x` under a transform."""
        if tracing.trace is not EAGER or sharding.mesh.empty:
            return x
        x = copy_array(x)
        with intern_lock:
            # No callback removes an entry, for the reason in `core.weak_table`.
            if len(self._entries) > self._max_entry_count:
                self._entries = {k: v for k, v in self._entries.items() if v[0]() is not None}
                self._max_entry_count = 2 * len(self._entries) + 64
            self._entries[id(x)] = weakref.ref(x), sharding
        return x

    def find_sharding(self, x: Array) -> NamedSharding | None:
        entry = self._entries.get(id(x))
        return entry[1] if entry and entry[0]() is x else None


_one_device_shardings = _ShardingTable()


def to_process_mesh(mesh: AbstractMesh) -> "ProcessMesh":
    from pullback.primitives.sharding import ProcessMesh

    return ProcessMesh(mesh.axis_names, mesh.axis_sizes, mesh.device_ids)


def _to_concrete_mesh(mesh: AbstractMesh) -> Mesh:
    """Return `mesh` with devices: its own, those of the current mesh, or else the first ones."""
    if isinstance(mesh, Mesh):
        return mesh
    if (current_mesh := get_mesh()).shape_tuple == mesh.shape_tuple:
        return current_mesh
    return make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)


def constrain_sharding(xs: PyTree, shardings: Any) -> PyTree:
    """Apply those of `shardings`, a prefix of `xs`, that are on logical devices."""
    shardings = tree_map(placement.resolve_sharding, shardings)
    if not any(map(is_on_logical_devices, tree.leaves(shardings))):
        return xs
    place = lambda sharding, x: device_put(x, sharding) if is_on_logical_devices(sharding) else x
    return tree_map(place, shardings, xs, is_leaf=lambda sharding: sharding is None)


def _shard_mapped_axes(results: PyTree, out_axes: Any, name: Hashable, devices: Any) -> PyTree:
    """Shard `results` along their `out_axes`, over as many of `devices` as each axis is long."""
    devices = local_devices() if devices is None else list(devices)
    if len(devices) == 1:
        return results

    def shard_result(axis: int | None, y: Array) -> Array:
        if axis is None or not 1 < (size := y.shape[axis]) <= len(devices):
            return y
        spec = PartitionSpec(*[None] * (axis % y.ndim), name)
        return NamedSharding(Mesh(devices[:size], (name,)), spec).shard_array(y)

    leaves, structure = tree.flatten(results)
    axes = broadcast_to_leaves(out_axes, structure, "pmap", "out_axes")
    return structure.unflatten(map(shard_result, axes, leaves))


def is_on_logical_devices(sharding: Any) -> bool:
    if not isinstance(sharding, Sharding) or not sharding.is_fully_addressable:
        return False
    return sharding.num_devices > 1 or any(x.has_placements for x in sharding.device_set)


def reshard(xs: PyTree, out_shardings: Any) -> PyTree:
    """Shard `xs` by `out_shardings`. A `PartitionSpec` refers to the current mesh."""
    return device_put(xs, out_shardings)


@frozen
class Shard:
    """The part of an array on one device, and its `index` in the global array."""

    device: Device
    index: tuple[slice, ...]
    data: Array | None
    """None if the device belongs to another process."""
    replica_id: int = 0
    """The number of preceding devices that have the same `index`."""


def _make_trimmed_spec(partitions: Sequence[Any]) -> PartitionSpec:
    """Return the spec of `partitions`, without their trailing unpartitioned axes."""
    length = max((axis + 1 for axis, names in enumerate(partitions) if names), default=0)
    return PartitionSpec(*partitions[:length])


def _get_sharding(x: Any) -> Sharding:
    if sharding := _one_device_shardings.find_sharding(x):
        return sharding
    if array_placement := find_placement(x):
        mesh, partitions = array_placement.target, array_placement.partitions
        if isinstance(mesh, Device):
            return SingleDeviceSharding(mesh)
        spec = PartitionSpec(*partitions) if mesh.explicit_axes else _make_trimmed_spec(partitions)
        return array_placement.sharding or NamedSharding(mesh, spec)
    if not (layout := getattr(x, "layout", None)):
        return SingleDeviceSharding(x.device)
    process_mesh, all_devices = layout.mesh, placement.devices("cpu")
    mesh = make_mesh(
        process_mesh.sizes,
        process_mesh.names,
        devices=[all_devices[i] for i in process_mesh.processes],
    )
    return NamedSharding(mesh, _make_trimmed_spec(layout.partitions))


def _get_shard_data(x: Any, device: Device, index: tuple[slice, ...]) -> Array | None:
    if isinstance(device, RemoteDevice):
        return None
    if isinstance(x, PlacedArray):
        values = np.asarray(x.values[index], order="C")
        return device.put(Concrete(x.aval.with_shape(values.shape), values))
    return x.local_shard if getattr(x, "layout", None) else x  # type: ignore[no-any-return]


def _list_global_shards(x: Any) -> list[Shard]:
    shards: list[Shard] = []
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        replica_id = sum(shard.index == index for shard in shards)
        shards.append(Shard(device, index, _get_shard_data(x, device, index), replica_id))
    return shards


def _list_addressable_shards(x: Any) -> list[Shard]:
    return [shard for shard in _list_global_shards(x) if shard.data is not None]


def _get_aval_sharding(aval: ArrayType) -> NamedSharding:
    return NamedSharding(get_abstract_mesh(), PartitionSpec(*[None] * aval.ndim))


class ShardedType(ArrayType):
    """An `ArrayType` with the sharding of an array. It equals the type without a sharding."""

    __slots__ = ("aval", "sharding")
    aval: ArrayType
    sharding: NamedSharding

    def __new__(cls, aval: ArrayType, sharding: NamedSharding) -> "ShardedType":
        self = object.__new__(cls)
        self.shape, self.dtype, self.weak_type = aval.shape, aval.dtype, aval.weak_type
        self.ndim, self.size, self.aval, self.sharding = aval.ndim, aval.size, aval, sharding
        return self

    def __eq__(self, other: object) -> bool:
        return self.aval is (other.aval if isinstance(other, ShardedType) else other)

    def __hash__(self) -> int:
        return hash(self.aval)

    def __repr__(self) -> str:
        axes = (
            f"{size}@{names[0] if len(names) == 1 else names}" if names else str(size)
            for size, names in zip(self.shape, self.sharding.spec.mesh_axes)
        )
        return f"{repr(self.aval).partition('[')[0]}[{','.join(axes)}]"


def typeof(x: Any) -> ArrayType:
    """Return the type of the array-like `x`. Its `sharding` names only explicit mesh axes."""
    if isinstance(x, Indexable):
        return x.aval  # type: ignore[return-value]
    aval, array_placement = get_aval(x), find_placement(x)
    if not array_placement or isinstance(mesh := array_placement.target, Device):
        return aval
    partitions = ([n for n in p if n in mesh.explicit_axes] for p in array_placement.partitions)
    return ShardedType(aval, NamedSharding(mesh.abstract_mesh, PartitionSpec(*partitions)))


_METHODS = {
    "sharding": property(_get_sharding),
    "devices": lambda x: set(x.sharding.device_set),
    "addressable_shards": property(_list_addressable_shards),
    "global_shards": property(_list_global_shards),
    "committed": property(lambda x: x.is_committed),
    "addressable_data": lambda x, index: _list_addressable_shards(x)[index].data,
    "is_fully_addressable": property(lambda x: x.sharding.is_fully_addressable),
    "is_fully_replicated": property(lambda x: x.sharding.is_fully_replicated),
}
hooks.constrain_sharding, hooks.shard_mapped_axes = constrain_sharding, _shard_mapped_axes
hooks.add_members(Array, _METHODS)
hooks.add_members(ArrayType, {"sharding": property(_get_aval_sharding)})
