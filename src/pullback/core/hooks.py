"""Every hook through which a higher layer supplies behavior to `core`.

A higher layer assigns to this module's variables or calls `add_members`, and patches nothing else.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pullback.core.monitoring import EventListener

if TYPE_CHECKING:
    from pullback.core.array import Array
    from pullback.core.devices import Device
    from pullback.core.graph import Graph
    from pullback.core.placed_array import Placement
    from pullback.core.primitive import Primitive
    from pullback.core.tracing import GraphFunction, Runner
    from pullback.core.types import ArrayType

# Assigned by `backends.cpu.device`, at import.
cpu: "Device"
"""The host device. It holds every uncommitted array, and compiles large eager operations."""

# Assigned by `backends.cpu.logical_devices`, which is imported if there are several CPU devices.
logical_host: "Device"
"""The device that runs operations on placed arrays."""
infer_tracer_placement: "Callable[[Array], Placement | None] | None" = None
"""Return the placement of a traced array."""

# Assigned by `sharding`, at import.
constrain_sharding: "Callable[[Any, Any], Any]"
"""Return a pytree of arrays, placed by a prefix pytree of shardings."""
shard_mapped_axes: "Callable[[Any, Any, Any, Any], Any]"
"""Return the results of a `pmap`, sharded over logical devices."""

# Assigned by `eager`, at import.
get_runner: "Callable[..., Runner]"
"""Return a primitive as a function of host arrays, given the primitive and the operand types."""
is_host_scalar_operation: "Callable[[Primitive, Sequence[ArrayType]], bool]"
"""Whether a primitive on scalars of these types stays on the host, whatever the default device."""
make_graph_function: "Callable[[Graph], GraphFunction]"
"""Return the initial value of `Graph.eager_function`."""

# Assigned by `control.debug_nans`, at import.
process_tracking_nans: "Callable[[Primitive, Sequence[Array]], Sequence[Array]]"
"""Apply a primitive to host arrays under `debug_nans`."""

# Assigned by `reports.profile`, for the duration of a profile.
listener = EventListener()
"""The receiver of trace and compile events."""


def add_members(cls: type, members: Mapping[str, object]) -> None:
    """Add methods and properties to a class of a lower layer.

    Operators must be in the class itself, and a forwarding method would slow every call.
    `Array` gets its conversions from `core.concretization`, its deletion and copying from
    `core.deletion`, its errors for missing attributes from `core.foreign_names`, its operators from
    `primitives.operators`, its NumPy methods from `numpy.methods`, and its device methods from
    `placement` and `sharding`. `sharding` also extends `ArrayType`. `compat.importer` adds the
    attributes that only JAX programs read.
    """
    for name, member in members.items():
        setattr(cls, name, member)
