"""Device queries and array placement. A process has a GPU, and one or more CPU devices."""

import functools
import gc
import itertools
import os
import re
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pullback.backends.cpu.device import CPU, Cpu
from pullback.core import dtypes, hooks, settings, tree
from pullback.core.array import Array, Concrete
from pullback.core.deletion import copy_array, delete_donated
from pullback.core.devices import Device, move_to_device
from pullback.core.errors import ConcretizationTypeError, append_error_note, make_error
from pullback.core.options import get_option
from pullback.core.placed_array import Placement
from pullback.core.settings import active
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree
from pullback.core.user_warnings import warn
from pullback.primitives.placement import place_array
from pullback.runtime.mpi import launcher
from pullback.transforms.arguments import Function, as_arrays, broadcast_to_leaves

if TYPE_CHECKING:
    from pullback.backends.cuda.device import Gpu

DLPACK_CPU, DLPACK_CUDA = 1, 2
_BACKENDS = ("cpu", "gpu", "cuda")


class RemoteDevice(Device):
    """The CPU of another process of the job."""

    platform = device_kind = "cpu"
    __repr__, __str__ = Cpu.__repr__, Cpu.__str__

    def __init__(self, index: int) -> None:
        self.id = self.process_index = self.host_id = index


_get_peer = functools.cache(RemoteDevice)


def get_gpu() -> "Gpu":
    """Return the NVIDIA GPU. Raise RuntimeError if there is none, or CuPy is missing."""
    from pullback.backends.cuda import (
        device,  # Imported lazily, for start-up time.
    )

    return device.first()


def devices(backend: str | None = None) -> list[Device]:
    """Return the devices of all processes for `backend`, by default `default_backend()`."""
    local_device, *logical_devices = local_devices(backend=backend)
    if not launcher.world:
        return [local_device, *logical_devices]
    if local_device is not CPU:
        fix = "Use devices('cpu'). For work of its own, a process has local_devices(backend='gpu')."
        raise make_error(
            NotImplementedError, "The processes of a job cannot join their GPUs.", fix=fix
        )
    return [CPU if i == launcher.process_index() else _get_peer(i) for i in process_indices()]


def _list_local_cpus() -> list[Device]:
    """Return the CPU devices that `jax_num_cpu_devices`, or else XLA_FLAGS, requests.

    A program may set either after its imports, so both are read at every call.
    """
    if (count := get_option("jax_num_cpu_devices")) == -1:
        flags = os.environ.get("XLA_FLAGS", "")
        count = int([1, *re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)][-1])
    if count <= 1:
        return [CPU]
    if launcher.world:
        if count != launcher.process_count():
            message = f"{count} CPU devices are requested, but each process of a job has one."
            warn(message, UserWarning)
        return [CPU]
    from pullback.backends.cpu.logical_devices import get_logical_cpu  # Lazy, for start-up time.

    return list(map(get_logical_cpu, range(count)))


def select_platform(platforms: str) -> Device | None:
    """Return the default device for `platforms`, a comma-separated list in order of preference."""
    names = platforms.split(",")
    if unknown := [name for name in names if name not in _BACKENDS]:
        message = f"jax_platforms names the unknown backend {unknown[0]!r}."
        raise make_error(RuntimeError, message, fix="Use 'cpu' or 'cuda', or unset JAX_PLATFORMS.")
    try:
        return as_default_device(names[0])
    except RuntimeError as exception:
        if "cpu" in names:
            return None
        append_error_note(
            exception, f"jax_platforms is {platforms!r}. For the CPU, unset JAX_PLATFORMS."
        )
        raise


def _get_local_device(backend: str | None) -> Device:
    backend = backend or default_backend()
    if backend not in _BACKENDS:
        raise make_error(
            RuntimeError, f"Unknown backend {backend!r}: pullback has 'cpu' and 'gpu'."
        )
    return CPU if backend == "cpu" else get_gpu()


def as_device(device_like: Any, function_name: str) -> Device:
    """Convert `device_like` (a sharding, a backend name or a device) to a local device."""
    if isinstance(device_like, str):
        return _get_local_device(device_like)
    device, *others = getattr(device_like, "device_set", [device_like])
    if others or not isinstance(device, Device) or isinstance(device, RemoteDevice):
        fix = "Pass one of local_devices(), or leave it out."
        raise make_error(
            ValueError, f"{function_name} needs a device, but got {device_like!r}.", fix=fix
        )
    return device


def as_default_device(device_like: Any) -> Device | None:
    """Convert `device_like` to a value of the `default_device` setting, where None is the CPU."""
    device = None if device_like is None else as_device(device_like, "default_device")
    return None if device is CPU else device


def default_device_scope(device: Any) -> AbstractContextManager[None]:
    """Return a context manager that makes `device` the default device."""
    return settings.override(default_device=as_default_device(device))


def local_devices(
    process_index: int | None = None, backend: str | None = None, host_id: int | None = None
) -> list[Device]:
    """Return the devices of process `process_index`, by default this process."""
    index = host_id if process_index is None else process_index
    if index in (None, launcher.process_index()):
        device = _get_local_device(backend)
        return _list_local_cpus() if device is CPU else [device]
    if index not in process_indices():
        raise make_error(ValueError, f"There is no process {index} among {process_count()}.")
    return [device for device in devices(backend) if device.process_index == index]


def device_count(backend: str | None = None) -> int:
    """Return the number of devices in all processes."""
    return len(devices(backend))


def local_device_count(backend: str | None = None) -> int:
    """Return the number of devices in this process."""
    return len(local_devices(backend=backend))


def process_count(backend: str | None = None) -> int:
    """Return the number of processes, which is 1 before `distributed.initialize()`."""
    return launcher.process_count()


def process_index(backend: str | None = None) -> int:
    """Return the index of this process."""
    return launcher.process_index()


def process_indices(backend: str | None = None) -> list[int]:
    """Return the indices of all processes."""
    return list(range(launcher.process_count()))


def add_device_keyword[F: Function](f: F) -> F:
    """Add a `device` keyword to `f`, which selects the device on which its result is created."""

    @functools.wraps(f)
    def call_on_device(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return f(*args, **kwargs)
        tracing.trace.on_side_effect()
        is_distributed = getattr(device, "num_devices", 1) > 1
        with default_device_scope(None if is_distributed else device):
            result = f(*args, **kwargs)
        return device_put(result, device)

    return cast(F, call_on_device)


def default_backend() -> str:
    """Return the platform of the default device: "cpu", unless `default_device` is a GPU."""
    return (active.settings.default_device or CPU).platform


def device_put(
    x: PyTree, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None
) -> PyTree:
    """Return `x` with each leaf as an `Array` on `device`, where computations on it then run.

    `device` may be a pytree that is a prefix of `x`. NumPy's arrays are always copied. A traced
    array does not move, since a compiled function runs whole on one device. A sharding over several
    processes divides `x`, which must be the same in all of them. `donate`, a prefix of `x` too,
    says which arrays to delete, outside transforms, once the results hold their values.
    """
    if may_alias is True and donate is True:
        message = "device_put got donate=True, which releases the array that may_alias=True shares."
        raise make_error(ValueError, message, fix="Pass only one of them.")
    if donate is not False and tracing.trace is EAGER:
        leaves, structure = tree.flatten(x)
        flags = broadcast_to_leaves(donate, structure, "device_put", "donate")
        result = device_put(x, device, may_alias=False if any(flags) else may_alias)
        for leaf in itertools.compress(leaves, flags):
            if isinstance(leaf, Array):
                delete_donated(leaf)
        return result
    if may_alias is False:
        x = tree.tree_map(lambda leaf: copy_array(leaf) if isinstance(leaf, Array) else leaf, x)
    if device is not None and not tree.structure(device).spec.is_leaf():
        return tree.tree_map(
            lambda target, subtree: device_put(subtree, target), device, x, is_leaf=_is_none
        )
    if getattr(device := resolve_sharding(device), "num_devices", 1) > 1:
        return tree.tree_map(device.shard_array, device_put(x))
    leaves, structure = tree.flatten(x)
    target = None if device is None else as_device(device, "device_put")
    with default_device_scope(target or active.settings.default_device):
        arrays = as_arrays(leaves, "device_put", lambda: [("x", x)])
    if target and tracing.trace.is_eager:
        arrays = move_to_device(arrays, target)
    if target and target.has_placements:
        arrays = [place_array(y, Placement(target, ((),) * y.ndim)) for y in arrays]
    if hasattr(device, "shard_array"):  # A mesh of one device.
        arrays = list(map(device.shard_array, arrays))
    return structure.unflatten(arrays)


def resolve_sharding(sharding: Any) -> Any:
    """Bind a `PartitionSpec` to the current mesh. Any other `sharding` is unchanged."""
    return sharding.bind_current_mesh() if hasattr(sharding, "bind_current_mesh") else sharding


def _is_none(x: object) -> bool:
    return x is None


def device_get(x: PyTree) -> PyTree:
    """Convert each `Array` in `x` to a read-only NumPy array. Random keys are unchanged."""

    def to_numpy(leaf: Any) -> Any:
        is_key = isinstance(leaf, Concrete) and dtypes.get_kind(leaf.dtype) == "k"
        return np.asarray(leaf) if isinstance(leaf, Array) and not is_key else leaf

    return tree.tree_map(to_numpy, x)


def block_until_ready(x: PyTree) -> PyTree:
    """Wait until the arrays in `x` are computed, and return `x`. Only a GPU is asynchronous."""
    for device in {leaf.compute_device for leaf in tree.leaves(x) if isinstance(leaf, Array)}:
        device.synchronize()
    return x


def live_arrays(platform: str | None = None) -> list[Array]:
    """Return every array that exists on `platform`, including those in pullback's caches."""
    device = _get_local_device(platform)
    arrays = (x for x in gc.get_objects() if issubclass(type(x), Concrete))
    return [
        x for x in arrays if not x.is_deleted() and x.compute_device.platform == device.platform
    ]


def copy_to_host_async(x: PyTree) -> PyTree:
    """Call `copy_to_host_async` on each leaf that has it, and return `x`."""
    for leaf in tree.leaves(x):
        if hasattr(leaf, "copy_to_host_async"):
            leaf.copy_to_host_async()
    return x


def _get_buffer_address(x: Array) -> int:
    """The address of the elements on the host. Other arrays may share it, so never write to it."""
    if x.compute_device.platform != "cpu":
        message = "unsafe_buffer_pointer needs an array on the CPU."
        raise make_error(NotImplementedError, message, fix="Use __dlpack__.")
    if isinstance(x, Concrete):  # Unlike `concretize`, this accepts random keys.
        return x.values.ctypes.data
    return x.concretize(ConcretizationTypeError, "take the address of").ctypes.data


def _copy_to_host_async(x: Array) -> None:
    """Raise if the array is deleted. Otherwise the copy happens when the values are read."""
    if x.is_deleted():
        x.concretize(ConcretizationTypeError, "copy")


_METHODS = {
    "to_device": lambda x, device, *, stream=None: device_put(x, device),
    "copy_to_host_async": _copy_to_host_async,
    "is_ready": lambda x: x.block_until_ready() is x,
    "on_device_size_in_bytes": lambda x: x.aval.nbytes,
    "unsafe_buffer_pointer": _get_buffer_address,
    "_committed": property(lambda x: x.is_committed),
    "platform": lambda x: x.compute_device.platform,
}
hooks.add_members(Array, _METHODS)
