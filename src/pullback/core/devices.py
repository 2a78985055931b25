"""Devices, the arrays that are placed on them, and which device an operation runs on."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pullback.core import hooks
from pullback.core.array import Array, Concrete, Values
from pullback.core.settings import active
from pullback.core.types import ArrayType

if TYPE_CHECKING:
    from pullback.core.graph import Graph
    from pullback.core.primitive import Primitive


class Executable(Protocol):
    """A compiled graph. On the CPU it is a built-in function, so a call runs no Python."""

    def __call__(self, *args: Any) -> Any:
        """Return a tuple of arrays, or NotImplemented if `args` have other types or devices."""


class MemoryAnalysis(NamedTuple):
    """The memory of one call. `alias_size_in_bytes` counts results that reuse an argument's."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int
    generated_code_size_in_bytes: int


class Device:
    """The CPU with all of its cores, or one GPU."""

    platform: str
    device_kind: str
    id = process_index = host_id = 0
    has_placements = False
    """Whether it runs operations on `PlacedArray`s, whose traces depend on their placements."""

    def put(self, x: Concrete) -> Concrete:
        """Return `x` committed to this device."""
        raise NotImplementedError

    def apply(self, primitive: "Primitive", args: Sequence[Concrete]) -> Sequence[Array]:
        """Compute `primitive` on this device, transferring `args` if necessary."""
        raise NotImplementedError

    def compile(self, graph: "Graph") -> Executable:
        """Return `graph` as a function of arrays that are on this device."""
        raise NotImplementedError

    def compile_with_donation(self, graph: "Graph", donated_inputs: tuple[int, ...]) -> Executable:
        """Like `compile`, but a call may delete and overwrite the arguments at `donated_inputs`."""
        return self.compile(graph)

    def compile_sharded(self, graph: "Graph") -> Executable:
        """Return `graph` as a function of arrays that may be sharded across processes."""
        raise NotImplementedError

    def compile_primitive(self, primitive: "Primitive", types: Sequence[ArrayType]) -> Executable:
        """Return `primitive` as a function of arrays of `types` that are on this device."""
        raise NotImplementedError

    def read(self, x: "CommittedArray") -> Values:
        """Return the values of `x`, which is on this device, in host memory."""
        raise NotImplementedError

    def export_dlpack(self, x: Any) -> Any:
        """Return a copy of `x`, which is on this device, as an object that implements DLPack."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for all pending work on this device."""

    def memory_stats(self) -> dict[str, int] | None:
        """Return memory statistics in bytes, or None if the device has none."""
        return None


class CommittedArray(Concrete):
    """An array on a GPU, or one committed to the CPU while a GPU is the default device.

    A plain `Concrete` is in host memory, and is transferred to any device that uses it.
    """

    __slots__ = ("device", "memory")
    device: Device
    is_committed = True

    def __init__(self, aval: ArrayType, device: Device, memory: Any) -> None:
        self.aval, self.device, self.memory = aval, device, memory

    @property
    def values(self) -> Values:  # type: ignore[override]
        return self.device.read(self)

    def block_until_ready(self) -> Array:
        self.device.synchronize()
        return self


def select_device(args: Iterable[Array]) -> Device:
    """Return the device that `args` are committed to, preferring a GPU, or else the default."""
    device = active.settings.default_device or hooks.cpu
    for x in args:
        if x.is_committed and (device := x.compute_device) is not hooks.cpu:
            break
    return device


def move_to_device(arrays: Iterable[Array], device: Device) -> list[Array]:
    """Transfer concrete `arrays` to `device`. Tracers are unchanged: a program has one device."""
    return [device.put(x) if isinstance(x, Concrete) else x for x in arrays]


def to_host(x: Concrete) -> Concrete:
    return x if type(x) is Concrete else Concrete(x.aval, x.values)


def colocate_with(x: Concrete, like: object) -> Concrete:
    """Return `x` on the device of `like`, if `like` is a committed array."""
    return like.compute_device.put(x) if isinstance(like, Array) and like.is_committed else x
