"""The logical CPU devices of one process, which share its memory and its cores."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback.backends.cpu.backend import BACKEND
from pullback.backends.cpu.device import CPU, Cpu
from pullback.compiler.spmd import propagation
from pullback.core import hooks
from pullback.core.array import Array, Concrete
from pullback.core.devices import Device, Executable, to_host
from pullback.core.graph import Graph
from pullback.core.placed_array import PlacedArray, Placement, find_placement
from pullback.core.primitive import Primitive
from pullback.core.settings import override


class LogicalHost(Device):
    """Runs the operations on placed arrays on the CPU, and infers the placements of the results."""

    platform = device_kind = "cpu"
    has_placements = True

    def put(self, x: Concrete) -> Concrete:
        return x if isinstance(x, PlacedArray) else to_host(x)

    def apply(self, primitive: Primitive, args: Sequence[Concrete]) -> Sequence[Array]:
        with override(default_device=None):
            results = CPU.apply(primitive, args)
        types, result_types = [x.aval for x in args], [y.aval for y in results]
        operands = list(map(find_placement, args))
        placements = propagation.infer_placements(primitive, types, operands, result_types)
        return propagation.attach_placements(results, placements)

    def compile(self, graph: Graph) -> Executable:
        return functools.partial(propagation.call_with_placements, BACKEND.compile(graph), graph)


class LogicalCpu(LogicalHost):
    """A CPU device other than the first, which is `CPU` itself."""

    __repr__, __str__ = Cpu.__repr__, Cpu.__str__

    def __init__(self, index: int) -> None:
        self.id = index

    def put(self, x: Concrete) -> Concrete:
        return PlacedArray(x, Placement(self, ((),) * x.ndim))

    def apply(self, primitive: Primitive, args: Sequence[Concrete]) -> Sequence[Array]:
        results: Sequence[Any] = super().apply(primitive, args)
        return list(map(self.put, results))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_logical_cpu, (self.id,)


@functools.cache
def get_logical_cpu(index: int) -> Device:
    """Return the CPU device whose `id` is `index`."""
    return LogicalCpu(index) if index else CPU


hooks.logical_host = LogicalHost()
propagation.enable_propagation()
