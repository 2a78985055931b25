"""The CPU as a `Device`."""

from collections.abc import Sequence
from typing import Any

from pullback.backends.cpu.backend import BACKEND
from pullback.compiler.backend import trace_primitive
from pullback.core import hooks
from pullback.core.array import Array, Concrete, Values
from pullback.core.devices import CommittedArray, Device, Executable, to_host
from pullback.core.graph import Graph
from pullback.core.primitive import Primitive
from pullback.core.settings import active, override
from pullback.core.tracing import EAGER
from pullback.core.types import ArrayType
from pullback.primitives.collectives import has_process_collective
from pullback.primitives.placement import assigns_placements
from pullback.runtime.mpi import launcher


class Cpu(Device):
    """The CPU, with all of its cores."""

    platform = device_kind = "cpu"

    @property
    def process_index(self) -> int:  # type: ignore[override]
        return launcher.process_index()

    id = host_id = process_index

    def put(self, x: Concrete) -> Concrete:
        """Commit `x` to the CPU if a default device is set, since it would otherwise move there."""
        return (
            CommittedArray(x.aval, self, x.values) if active.settings.default_device else to_host(x)
        )

    def apply(self, primitive: Primitive, args: Sequence[Concrete]) -> Sequence[Array]:
        with override(default_device=None):
            results: Sequence[Any] = EAGER.process(primitive, list(map(to_host, args)))
        return list(map(self.put, results))

    def compile(self, graph: Graph) -> Executable:
        return self.compile_with_donation(graph, ())

    def compile_with_donation(self, graph: Graph, donated_inputs: tuple[int, ...]) -> Executable:
        if has_process_collective(graph):
            return self.compile_sharded(graph)
        if hooks.infer_tracer_placement and assigns_placements(graph):
            return _reject_placed_arguments(hooks.logical_host.compile(graph))
        return BACKEND.compile(graph, donated_inputs)

    def compile_sharded(self, graph: Graph) -> Executable:
        from pullback.compiler.spmd.executable import compile_spmd  # Rarely needed.

        return compile_spmd(graph, BACKEND.get_options())

    def compile_primitive(self, primitive: Primitive, types: Sequence[ArrayType]) -> Executable:
        return self.compile(trace_primitive(primitive, types))

    def read(self, x: CommittedArray) -> Values:
        return x.memory  # type: ignore[no-any-return]

    def __reduce__(self) -> str:
        return "CPU"

    def __repr__(self) -> str:
        return f"CpuDevice(id={self.id})"

    def __str__(self) -> str:
        return f"cpu:{self.id}"


def _reject_placed_arguments(executable: Executable) -> Executable:
    """Restrict `executable` to plain host arrays, for which its graph was traced."""
    return lambda *args: executable(*args) if {*map(type, args)} <= {Concrete} else NotImplemented


CPU = hooks.cpu = Cpu()
