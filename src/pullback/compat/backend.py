"""`jax.extend.backend`: the platforms and the process, as the objects that libraries query."""

import functools
from dataclasses import dataclass
from typing import Any

from pullback import configuration, placement
from pullback.core.devices import Device

_registered_caches: list[Any] = []


@dataclass(frozen=True)
class Client:
    """The devices of one platform."""

    platform: str
    platform_version = runtime_type = "pullback"

    def devices(self) -> list[Device]:
        return placement.devices(self.platform)

    def local_devices(self) -> list[Device]:
        return placement.local_devices(backend=self.platform)

    def device_count(self) -> int:
        return len(self.devices())

    def local_device_count(self) -> int:
        return len(self.local_devices())

    def process_index(self) -> int:
        return placement.process_index()


_get_client = functools.cache(Client)


fixed_backends: dict[str, Client] = {}
"""The backends whose device count can no longer be set. pullback reads that count at every call."""


def get_backend(platform: str | Client | None = None) -> Client:
    """Return the client of `platform`, by default that of the default device."""
    if isinstance(platform, Client):
        return platform
    return _get_client(placement.local_devices(backend=platform)[0].platform)


def backends() -> dict[str, Client]:
    """Return the clients of the CPU and of the default device, by name."""
    clients = get_backend("cpu"), get_backend()
    return {"cuda" if client.platform == "gpu" else "cpu": client for client in clients}


def get_default_device() -> Device:
    return placement.local_devices()[0]


def register_backend_cache(cache: Any, for_what: str) -> None:
    """Have `clear_backends` call `cache.cache_clear()`."""
    _registered_caches.append(cache)


def clear_backends() -> None:
    """Discard all compiled code, and clear the registered caches."""
    configuration.clear_caches()
    for cache in _registered_caches:
        cache.cache_clear()


@dataclass(frozen=True)
class Memory:
    """The single memory of a device."""

    device: Device
    kind = "device"


class _DistributedState:
    """The state of the multi-process job. It has no coordination client, since it uses MPI."""

    client = None
    process_id = property(lambda self: placement.process_index())
    num_processes = property(lambda self: placement.process_count())


global_state = _DistributedState()

JAX_PROPERTIES: dict[tuple[type, str], property] = {
    (Device, "client"): property(lambda device: _get_client(device.platform)),
    (Device, "default_memory"): property(lambda device: lambda: Memory(device)),
    (Device, "addressable_memories"): property(lambda device: lambda: [Memory(device)]),
}
