"""Emit each distinct kernel as a function `(pointers, scratch, task, previous_task)`.

The emitters of specialized kernels are imported on first use, which shortens start-up.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import (
    loop_emitter,
    loop_scheduler,
)
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter
from pullback.compiler.stages.ir import (
    Buffer,
    ConstantBuffer,
    Kernel,
    LoopKernel,
    PrefixScan,
    SparseMatvecKernel,
    Stage,
    TopKKernel,
)
from pullback.expr import index_ops
from pullback.loops.builder import Builder
from pullback.loops.fission import split_dependency_chains
from pullback.loops.ir import I64, POINTER, Module
from pullback.loops.target import Target
from pullback.primitives.linalg.lapack import Lapack, VectorizedLapack
from pullback.runtime.structs import StructView


class Launch(NamedTuple):
    """A kernel function's name, with its task count, scratch size and estimated cycles."""

    function_name: str
    task_count: int
    scratch_bytes: int
    cycles: float


class Probe:
    """Instrumentation hooks called as each stage is emitted. This base class emits nothing."""

    def instrument_stage(self, b: Builder, stage: Stage) -> AbstractContextManager[None]:
        return nullcontext()

    def record_launch(self, launch: Launch) -> None:
        pass


class KernelFunctions:
    def __init__(
        self,
        module: Module,
        target: Target,
        probe: Probe,
        on_emitted: Callable[[Module, str], str],
    ) -> None:
        self.module, self.target, self.probe, self.on_emitted = module, target, probe, on_emitted
        self.parameters: dict[Hashable, Buffer] = {}
        self.launches: dict[tuple[Kernel, bool, bool], Launch] = {}
        self.lapack_launches: dict[Lapack | VectorizedLapack, Launch] = {}
        self.constant_symbols: dict[ConstantBuffer, str] = {}
        """The symbol under which the module imports each constant buffer."""

    def get_kernel_launch(self, kernel: Kernel) -> tuple[Launch, list[Buffer]]:
        """Return the launch of `kernel` and its argument buffers, emitting it on first use."""
        substitutions: dict[Buffer, Buffer] = {}
        parameter_by_base: dict[Buffer, Buffer] = {}
        for buffer in (*kernel.reads, *kernel.writes):
            if buffer.base not in parameter_by_base:
                layout = len(parameter_by_base), buffer.shape, buffer.strides, buffer.dtype
                if layout not in self.parameters:
                    self.parameters[layout] = Buffer(buffer.shape, buffer.dtype, buffer.strides)
                parameter_by_base[buffer.base] = self.parameters[layout]
            substitutions[buffer] = parameter_by_base[buffer.base]
        canonical_kernel = kernel.replace_buffers(substitutions)
        key = canonical_kernel, kernel.is_cold, kernel.is_negligible
        if (launch := self.launches.get(key)) is None:
            launch = self._emit_kernel(canonical_kernel, list(parameter_by_base.values()))
            self.launches[key] = launch
        return launch, list(parameter_by_base)

    def get_lapack_launch(self, op: Lapack | VectorizedLapack) -> Launch:
        from pullback.backends.cpu.codegen import lapack_call

        if op not in self.lapack_launches:
            b, name = Builder([POINTER, POINTER, I64, I64]), f"routine{len(self.module.functions)}"
            self.module.functions[name] = b.function
            if isinstance(op, Lapack):
                counts = lapack_call.emit_task(b, op, *b.parameters[:3])
                cycles = lapack_call.estimate_cycles(op)
            else:
                # Few programs need these modules, so they load on first use.
                from pullback.backends.cpu.codegen.factorizations import kernel

                counts = kernel.emit_task(b, op, self.target, *b.parameters[:3])
                cycles = kernel.estimate_cycles(op)
            self.lapack_launches[op] = Launch(self.on_emitted(self.module, name), *counts, cycles)
        return self.lapack_launches[op]

    def _emit_kernel(self, kernel: Kernel, buffers: list[Buffer]) -> Launch:
        b = Builder([POINTER, POINTER, I64, I64])
        b.function.is_cold, b.function.is_negligible = kernel.is_cold, kernel.is_negligible
        table, scratch, task, previous_task = b.parameters
        pointers = {buffer: StructView(table).read(i, POINTER) for i, buffer in enumerate(buffers)}
        scope = VectorEmitter(b, self.target, pointers, set(buffers).difference(kernel.writes))
        name, scratch_bytes = f"{type(kernel).__name__.lower()}{len(self.module.functions)}", 0
        self.module.functions[name] = b.function
        is_serial = isinstance(kernel, TopKKernel | SparseMatvecKernel) or (
            isinstance(kernel, LoopKernel) and kernel.serial_axes
        )
        if isinstance(kernel, LoopKernel):
            nests = loop_scheduler.schedule_kernel(kernel, self.target)
            loop_emitter.emit_nests(scope, nests, task)
            task_count, cycles = (
                loop_scheduler.count_tasks(nests),
                sum(nest.cycles for nest in nests),
            )
        elif isinstance(kernel, PrefixScan):
            from pullback.backends.cpu.codegen import prefix_scan

            task_count, cycles = prefix_scan.emit_task(scope, kernel, task), kernel.writes[0].span
        elif isinstance(kernel, SparseMatvecKernel):
            from pullback.backends.cpu.codegen import sparse_matvec

            task_count = sparse_matvec.emit_task(scope, kernel, task)
            cycles = sum(iter_var.extent for iter_var in kernel.iter_vars)
        elif isinstance(kernel, TopKKernel):
            from pullback.backends.cpu.codegen import top_k

            task_count = top_k.emit_task(scope, kernel, task)
            cycles = index_ops.count_iterations(kernel.iter_vars)
        else:
            from pullback.backends.cpu.contraction import lowering, macrokernel

            assert isinstance(kernel, lowering.TiledContraction)
            scratch_bytes = macrokernel.emit_task(scope, kernel, scratch, task, previous_task)
            task_count, cycles = kernel.schedule.task_count, kernel.schedule.cycles
        if cycles > tuning.MIN_FISSION_CYCLES and not (is_serial or kernel.is_cold):
            split_dependency_chains(b)
        b.finish()
        return Launch(self.on_emitted(self.module, name), task_count, scratch_bytes, cycles)
