"""`jax.experimental.layout`. Every array is row-major, so a `Format` acts as its sharding."""

from dataclasses import dataclass
from typing import Any

from pullback.core.array import Array
from pullback.core.types import ShapeDtypeStruct


@dataclass(frozen=True)
class Layout:
    """The order of an array's axes in memory."""

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int, ...], ...] | None = None


@dataclass(frozen=True)
class Format:
    """A layout and a sharding."""

    layout: Layout | None = None
    sharding: Any = None

    def __getattr__(self, name: str) -> Any:
        if name not in ("device_set", "num_devices", "shard_array"):  # `device_put` reads these.
            raise AttributeError(f"'Format' object has no attribute {name!r}")
        return getattr(self.sharding, name)


JAX_PROPERTIES: dict[tuple[type, str], property] = {
    (Array, "format"): property(lambda x: Format(Layout(tuple(range(x.ndim)), ()), x.sharding)),
    (ShapeDtypeStruct, "format"): property(lambda struct: Format(None, struct.sharding)),
}
