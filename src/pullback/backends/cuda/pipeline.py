"""The CUDA pass pipeline: from a graph to kernels and the thunks that launch them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pullback.backends.cuda import tuning
from pullback.backends.cuda.codegen.kernels import KernelModule, LaunchSpec
from pullback.backends.cuda.runtime import library_calls, thunks
from pullback.backends.cuda.runtime.program import STATUS_BYTES, ExecutionPlan
from pullback.backends.cuda.runtime.thunks import BufferSlice, Thunk
from pullback.backends.cuda.schedule import (
    contractions,
    materialize_operands,
    persistent_kernels,
    rewrites,
    scatters,
    thread_binding,
)
from pullback.backends.cuda.schedule.ir import Gemm, GridKernel, PersistentKernel
from pullback.compiler.options import CompileOptions
from pullback.compiler.passes import Pipeline, find_forwarded_inputs
from pullback.compiler.stages import ir, memory_planning
from pullback.compiler.stages.ir import Block, Branch, Buffer, HostCall, Loop, PrefixScan, Stage
from pullback.control.callback import Callback
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.staging import Constant
from pullback.primitives.checks import Check


class CudaPipeline(Pipeline):
    def prepare_kernel_fusion(self, program: ir.Program) -> None:
        materialize_operands.materialize_expensive_operands(program.block)

    def finish_stages(self, program: ir.Program) -> ir.Program:
        return _schedule_stages(program)


build_stages = CudaPipeline(rewrites.early_rules, rewrites.late_rules).build_stages


def _schedule_stages(program: ir.Program) -> ir.Program:
    reads, writes = persistent_kernels.count_buffer_uses(program.block)
    reads.update(x.base for x in program.results)

    def schedule_block(block: Block) -> Iterator[Stage]:
        for stage in block:
            match stage:
                case Loop() | Branch() if persistent := persistent_kernels.build_persistent_kernel(
                    stage, reads, writes
                ):
                    for part in persistent:
                        yield from (
                            [part] if isinstance(part, PersistentKernel) else schedule_block([part])
                        )
                case Loop(condition, _, body):
                    yield replace(
                        stage, condition=[*schedule_block(condition)], body=[*schedule_block(body)]
                    )
                case Branch(_, branches):
                    yield replace(
                        stage, branches=[list(schedule_block(branch)) for branch in branches]
                    )
                case ir.Contraction():
                    yield from contractions.schedule_contraction(stage)
                case ir.LoopKernel():
                    schedule = (
                        scatters.schedule_scatter
                        if stage.serial_axes
                        else thread_binding.bind_threads
                    )
                    yield from schedule(stage, tuning.GRID_THREADS)
                case _:
                    yield _check_supported(stage)

    return replace(program, block=list(schedule_block(program.block)))


def _check_supported(stage: Stage) -> Stage:
    """Return `stage`. Raise if it would copy operands to the host, unless it is a callback or
    check.
    """
    if isinstance(stage, HostCall) and not library_calls.has_routine(op := stage.primitive):
        is_host_op = isinstance(op, Callback | Check | Constant)
        if not is_host_op and stage.outputs and any(x.nbytes for x in stage.inputs):
            raise make_error(
                NotImplementedError,
                f"{op.name} cannot run on a GPU, for {', '.join(map(str, stage.callback.inputs))}.",
                fix="Compute it on the CPU: move its operands there with device_put, or within\n"
                "jit call it through pure_callback.",
                source=stage.source,
            )
    return stage


def build_plan(graph: Graph, options: CompileOptions) -> ExecutionPlan:
    program, forwarded_arguments = build_stages(graph, options), find_forwarded_inputs(graph)
    external_buffers = [
        *program.arguments,
        *(x.base for x, n in zip(program.results, forwarded_arguments) if n < 0),
    ]
    offsets, arena_bytes = memory_planning.plan_memory(program.block, set(external_buffers))
    persistent_stages = [
        x
        for stage in ir.walk_stages(program.block)
        if isinstance(stage, PersistentKernel)
        for x in stage.block
    ]
    emitter = _ThunkEmitter(
        KernelModule(any(isinstance(x, HostCall) for x in ir.walk_stages(persistent_stages)))
    )
    slices = {buffer: BufferSlice(0, STATUS_BYTES + offset) for buffer, offset in offsets.items()}
    slices |= {buffer: BufferSlice(1 + index, 0) for index, buffer in enumerate(external_buffers)}
    sequence = emitter.emit_block(
        program.block, slices | {emitter.kernel_module.status: BufferSlice(0, 0)}
    )
    return ExecutionPlan(
        emitter.kernel_module.module, thunks.group_into_graphs(sequence), graph.in_types,
        graph.out_types,
        forwarded_arguments,
        STATUS_BYTES + arena_bytes, emitter.kernel_module.checks,
        graph.find_largest_type(),
    )  # fmt: skip


class _ThunkEmitter:
    def __init__(self, kernel_module: KernelModule) -> None:
        self.kernel_module = kernel_module
        self.launch_specs: dict[int, LaunchSpec] = {}

    def emit_block(self, block: Block, slices: Mapping[Buffer, BufferSlice]) -> list[Thunk]:
        return [self.emit_stage(stage, slices) for stage in block]

    def emit_stage(self, stage: Stage, slices: Mapping[Buffer, BufferSlice]) -> Thunk:
        match stage:
            case Loop():
                return self.emit_loop(stage, slices)
            case Branch(index, branches):
                branch_thunks = [self.emit_block(branch, slices) for branch in branches]
                return thunks.ConditionalThunk(slices[index.base], index.dtype, branch_thunks)
            case Gemm() | HostCall():
                operand_slices = [slices[buffer.base] for buffer in (*stage.reads, *stage.writes)]
                return (
                    thunks.GemmThunk(stage, operand_slices)
                    if isinstance(stage, Gemm)
                    else thunks.CustomCallThunk(stage, operand_slices)
                )
        assert isinstance(stage, GridKernel | PrefixScan | PersistentKernel)
        if id(stage) not in self.launch_specs:
            self.launch_specs[id(stage)] = self.kernel_module.add_kernel(stage)
        *launch, buffers = self.launch_specs[id(stage)]
        return thunks.KernelThunk(*launch, [slices[buffer] for buffer in buffers])  # type: ignore[arg-type, call-arg]

    def emit_loop(self, loop: Loop, slices: Mapping[Buffer, BufferSlice]) -> Thunk:
        """Return the thunk for `loop`. Carries that cannot be updated in place are
        double-buffered.
        """
        double_buffered = loop.unaliased_carries
        pairs = itertools.chain(double_buffered, [(y, x) for x, y in double_buffered])
        swapped = {**slices, **{x: slices[y] for x, y in pairs}}
        copies_back = [thunks.CopyThunk(slices[x], slices[y], x.nbytes) for x, y in double_buffered]
        phases = [
            thunks.LoopPhase(
                self.emit_block(loop.condition, phase_slices) if loop.trip_count is None else [],
                phase_slices[loop.flag.base], self.emit_block(loop.body, phase_slices), on_exit,
            )
            for phase_slices,
            on_exit in [(slices, []), (swapped, copies_back)][: 1 + bool(double_buffered)]
        ]  # fmt: skip
        return thunks.WhileThunk(phases, loop.trip_count)
