"""The CUDA backend: from a graph to kernels that are loaded on one GPU."""

from pullback.backends.cuda import pipeline
from pullback.backends.cuda.runtime.driver import Driver
from pullback.backends.cuda.runtime.program import Program
from pullback.compiler.backend import Backend
from pullback.compiler.options import CompileOptions
from pullback.core.devices import Device, Executable
from pullback.core.graph import Graph


class CudaBackend(Backend):
    def __init__(self, device: Device, driver: Driver) -> None:
        self.device, self.driver = device, driver

    def get_options(self) -> CompileOptions:
        return CompileOptions(self.driver.target)

    def build_executable(self, graph: Graph, options: CompileOptions) -> tuple[Executable, int]:
        self.driver.make_current()
        return Program(pipeline.build_plan(graph, options), self.device, self.driver), 0
