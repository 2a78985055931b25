"""Emit a program's entry function, which contains its control flow and launches its kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import loop_scheduler
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter, emit_window_start
from pullback.backends.cpu.kernel_emitter import KernelFunctions, Launch, Probe
from pullback.compiler.stages import ir, memory_planning
from pullback.compiler.stages.ir import (
    Block,
    Branch,
    Buffer,
    HostCall,
    Kernel,
    Loop,
    LoopKernel,
    Program,
    Tiling,
)
from pullback.core.array import Values
from pullback.expr import index_ops
from pullback.loops.builder import Builder, Variable
from pullback.loops.ir import BOOL, I32, I64, POINTER, Module, Value
from pullback.loops.target import Target
from pullback.primitives.linalg.lapack import Lapack
from pullback.runtime.callback import Callback
from pullback.runtime.structs import WORD_BYTES, Context, Status, StructView
from pullback.runtime.thread_pool import TaskSchedule


def _find_small_carries(block: Block) -> set[Buffer]:
    loops = (x for x in ir.walk_stages(block, include_parallel=False) if isinstance(x, Loop))
    carries = (x.base for loop in loops for pair in loop.carried for x in pair)
    return {x for x in carries if 0 < x.nbytes <= tuning.MAX_REGISTER_BUFFER_BYTES}


def return_carries_by_copy(program: Program) -> None:
    """Return small loop carries through a copy, because a result buffer cannot live in
    registers.
    """
    carried = _find_small_carries(program.block)
    for index, result in enumerate(program.results):
        if result.base in carried:
            program.results[index] = result_copy = Buffer(result.shape, result.dtype)
            program.block.append(ir.make_copy_kernel(result, result_copy))


class LoweredProgram(NamedTuple):
    module: Module
    arena_bytes: int
    scratch_bytes: int
    cycles: float
    callbacks: list[Callback]
    constants: dict[str, Values]
    lapack_ops: list[Lapack]
    result_arguments: list[int]
    """For each result, the index of the argument whose memory holds it, or -1."""
    donations: list[tuple[int, bool]]
    """See `Interface.donations`."""


def lower_program(
    program: Program, target: Target, probe: Probe | None = None,
    on_emitted: Callable[[Module, str], str] = lambda module, name: name,
) -> LoweredProgram:  # fmt: skip
    """Lower `program` to a module.

    `on_emitted` is called as each kernel function is completed, and returns its symbol.
    """
    functions = KernelFunctions(Module(exported={"main"}), target, probe or Probe(), on_emitted)
    b = Builder([POINTER] * 3, I32)
    table, arena, context = b.parameters
    emitter = _FunctionEmitter(
        functions, b, program.block, [*program.arguments, *program.results], table, arena, context
    )
    argument_indices = {x: index for index, x in enumerate(program.arguments)}
    overwritten, cycles = set[int](), 0.0
    for stage in program.block:
        overwritten.update(
            argument_indices[x.base] for x in stage.writes if x.base in argument_indices
        )
        emitter.failure_status = Status.FAILED if overwritten else Status.FAILED_BEFORE_UPDATE
        cycles += emitter.emit_block([stage], is_in_loop=False)
    b.emit_return(int(Status.SUCCESS))
    functions.module.functions["main"] = b.function
    b.finish()
    return LoweredProgram(
        functions.module,
        emitter.arena_bytes,
        memory_planning.round_up(emitter.scratch_bytes),
        cycles,
        emitter.callbacks,
        {name: table.values for table, name in functions.constant_symbols.items()},
        [op for op in functions.lapack_launches if isinstance(op, Lapack)],
        [argument_indices.get(x.base, -1) for x in program.results],
        [(index, index in overwritten) for index in program.donated_inputs],
    )


class _BufferPointers(dict[Buffer, Value]):
    """Maps each buffer to its address. Arena addresses are rematerialized at each use."""

    def __init__(self, b: Builder, table: Value, arena: Value) -> None:
        self.b, self.table, self.arena = b, StructView(table), arena
        self.argument_indices: dict[Buffer, int] = {}
        self.offsets: dict[Buffer, int] = {}
        self.double_buffered: dict[Buffer, Variable] = {}

    def __missing__(self, buffer: Buffer) -> Value:
        if buffer in self.double_buffered:
            return self.double_buffered[buffer].value
        if buffer in self.argument_indices:
            return self.b.load(
                self.table.pointer, POINTER, WORD_BYTES * self.argument_indices[buffer]
            )
        operands = [self.arena, self.b.constant(self.offsets[buffer])]
        return self.b.emit_effectful("offset", POINTER, operands)  # type: ignore[no-any-return]


class _FunctionEmitter:
    """Emits a function that runs `emit_block`. If `context` is None, it is a single-threaded
    task.
    """

    def __init__(
        self, functions: KernelFunctions, b: Builder, block: Block, arguments: Sequence[Buffer],
        table: Value, arena: Value, context: Value | None, views: Sequence[ir.TileView] = (),
    ) -> None:  # fmt: skip
        self.functions, self.target, self.b, self.context = functions, functions.target, b, context
        b.function.is_cold = True  # Optimization gains nothing unless a hot kernel is inlined.
        self.pointers = _BufferPointers(b, table, arena)
        self.pointers.argument_indices = {
            x.base: index for index, x in reversed(list(enumerate(arguments)))
        }
        allocated = {*self.pointers.argument_indices, *(view.tile for view in views)}
        for stage in ir.walk_stages(block, include_parallel=False):
            for base in (buffer.base for buffer in stage.reads):
                if isinstance(base, ir.ConstantBuffer) and base not in allocated:
                    name = functions.constant_symbols.setdefault(
                        base, f"table{len(functions.constant_symbols)}"
                    )
                    self.pointers[base] = b.symbol(name)
                    allocated.add(base)
        self.carries = _find_small_carries(block)
        self.spilled_carries = (
            self.carries if len(self.carries) > tuning.MAX_REGISTER_CARRIES else set()
        )
        for stage in ir.walk_stages(block, include_parallel=False):
            for buffer in (*stage.reads, *stage.writes) if isinstance(stage, Loop) else ():
                if (
                    buffer.base.nbytes <= tuning.MAX_REGISTER_BUFFER_BYTES
                    and buffer.base not in allocated
                    and buffer.base not in self.spilled_carries
                ):
                    self.pointers[buffer.base] = b.alloca(buffer.base.nbytes)
                    allocated.add(buffer.base)
        self.pointers.offsets, self.arena_bytes = memory_planning.plan_memory(block, allocated)
        self.scratch = (
            b.offset(arena, self.arena_bytes)
            if context is None
            else StructView(context).read(Context.SCRATCH, POINTER)
        )
        self.cycles_until_poll = b.variable(tuning.POLL_INTERVAL_CYCLES)
        self.scalarized_buffers: set[Buffer] = set()
        """The short vectors that inlined code writes one element at a time."""
        self.pointer_tables: dict[int, Value] = {}
        self.scratch_bytes = self.inlined_node_count = self.launch_count = 0
        self.callbacks: list[Callback] = []
        self.failure_status = Status.FAILED

    def make_scope(self) -> VectorEmitter:
        return VectorEmitter(self.b, self.target, self.pointers, set())

    def emit_pointer_table(self, buffers: Sequence[Buffer]) -> Value:
        size = WORD_BYTES << len(buffers).bit_length()
        if size not in self.pointer_tables:
            self.pointer_tables[size] = self.b.alloca(size)
        for index, buffer in enumerate(buffers):
            self.b.store(self.pointer_tables[size], self.pointers[buffer.base], index * WORD_BYTES)
        return self.pointer_tables[size]

    def instrument_stages(self, block: Block) -> Iterator[ir.Stage]:
        for stage in block:
            with self.functions.probe.instrument_stage(self.b, stage):
                yield stage

    def emit_block(self, block: Block, is_in_loop: bool) -> float:
        """Emit the stages of `block`, and return their estimated cycles, which may be infinite."""
        cycles = 0.0
        for stage in self.instrument_stages(block):
            match stage:
                case Kernel():
                    cycles += self.emit_kernel(stage, is_in_loop)
                case HostCall(callback, inputs, outputs):
                    cycles += self.emit_host_call(
                        callback, self.emit_pointer_table([*inputs, *outputs])
                    )
                case ir.LapackCall(op, buffers):
                    cycles += self.emit_launch(self.functions.get_lapack_launch(op), buffers)
                case Branch():
                    cycles += self.emit_branch(stage, is_in_loop)
                case Tiling():
                    cycles += self.emit_tiling(stage)
                case Loop():
                    self.emit_loop(stage)
                    cycles = math.inf
        return cycles

    def emit_kernel(self, kernel: Kernel, is_in_loop: bool) -> float:
        """Launch `kernel`, or inline a tiny one in a loop so that its buffers stay in registers.

        A tiny kernel outside a loop is also inlined if it accesses a carry, because a buffer whose
        address escapes to a call stays in memory.
        """
        if self.spilled_carries and (cycles := self.try_emit_memcpy(kernel)):
            return cycles
        accesses_carry = any(x.base in self.carries for x in (*kernel.reads, *kernel.writes))
        benefits_from_inlining = is_in_loop or accesses_carry
        may_inline = (
            benefits_from_inlining and self.inlined_node_count < tuning.MAX_TOTAL_INLINED_NODES
        )
        max_nodes = (
            tuning.MAX_INLINED_COLD_KERNEL_NODES
            if kernel.is_cold and not accesses_carry
            else tuning.MAX_INLINED_KERNEL_NODES
        )
        reads_scalar_stores = any(x.base in self.scalarized_buffers for x in kernel.reads)
        iterations = (
            may_inline
            and isinstance(kernel, LoopKernel)
            and loop_scheduler.unroll_kernel(kernel, max_nodes, reads_scalar_stores)
        )
        if not iterations:
            return self.try_emit_memcpy(kernel) or self.emit_launch(
                *self.functions.get_kernel_launch(kernel)
            )
        scope = self.make_scope()
        self.b.function.is_cold &= kernel.is_cold
        for stores in iterations:
            if isinstance(kernel, LoopKernel) and kernel.serial_axes:
                scope = self.make_scope()  # The previous iteration may invalidate cached loads.
            scope.emit_stores(stores)
        self.inlined_node_count += len(scope.value_cache)
        self.scalarized_buffers.update(
            x.base
            for x in kernel.writes
            if tuning.MAX_INLINED_KERNEL_ITERATIONS < x.span <= tuning.MAX_FOLDED_KERNEL_ITERATIONS
        )
        return len(scope.value_cache)

    def try_emit_memcpy(self, kernel: Kernel) -> float:
        """Emit `kernel` if it is a short contiguous copy. Return its cycles, or else 0."""
        source = kernel.get_copy_source() if isinstance(kernel, LoopKernel) else None
        if (
            source is None
            or source.nbytes > tuning.MAX_MEMCPY_BYTES
            or source.span != math.prod(source.shape)
        ):
            return 0
        pointers = self.pointers[kernel.writes[0].base], self.pointers[source.base]
        is_volatile = self.b.constant(0, BOOL)
        self.b.call("llvm.memcpy.p0.p0.i64", None, *pointers, source.nbytes, is_volatile)
        self.count_launch()
        return 1 + source.nbytes / self.target.vector_bytes

    def emit_launch(self, launch: Launch, buffers: Sequence[Buffer]) -> float:
        b, table = self.b, self.emit_pointer_table(buffers)
        self.functions.probe.record_launch(launch)
        self.scratch_bytes = max(self.scratch_bytes, launch.scratch_bytes)
        if launch.task_count > 1 and self.context is not None:
            schedule = (
                TaskSchedule.STATIC
                if launch.cycles < tuning.MIN_WORK_STEALING_CYCLES
                else TaskSchedule.WORK_STEALING
            )
            call_arguments = b.symbol(launch.function_name), table, launch.task_count, int(schedule)
            b.call("pullback_parallel", None, *call_arguments, self.context)
        else:
            with b.loop(launch.task_count) as task:
                b.call(launch.function_name, None, table, self.scratch, task, task - 1)
        self.count_launch()
        return launch.cycles

    def count_launch(self) -> None:
        """End long basic blocks with a branch that is never taken: LLVM is quadratic in them."""
        self.launch_count += 1
        if self.launch_count % tuning.MAX_LAUNCHES_PER_BLOCK == 0 and self.context is not None:
            with self.b.if_then(StructView(self.context).read(Context.THREAD_COUNT).eq(0)):
                self.b.emit_return(int(Status.FAILED))

    def emit_tiling(self, stage: Tiling) -> float:
        if not stage.parallel or self.context is None:
            with self.b.loop(stage.tile_count) as tile_index:
                return stage.tile_count * self.emit_tile(stage, tile_index)
        b, arguments = Builder([POINTER, POINTER, I64, I64]), [*stage.reads, *stage.writes]
        table, scratch, tile_index, _ = b.parameters
        task_emitter = _FunctionEmitter(
            self.functions,
            b,
            stage.body,
            arguments,
            table,
            scratch,
            None,
            stage.inputs + stage.outputs,
        )
        cycles, functions = (
            stage.tile_count * task_emitter.emit_tile(stage, tile_index),
            self.functions.module.functions,
        )
        functions[name := f"tile{len(functions)}"] = b.function
        b.finish()
        return self.emit_launch(
            Launch(
                self.functions.on_emitted(self.functions.module, name),
                stage.tile_count,
                task_emitter.arena_bytes + task_emitter.scratch_bytes,
                cycles,
            ),
            arguments,
        )

    def emit_tile(self, stage: Tiling, tile_index: Value) -> float:
        for tile_buffer, full_buffer, tile_spec in (*stage.inputs, *stage.outputs):
            self.pointers[tile_buffer] = pointer = self.pointers[full_buffer.base]
            if tile_spec:
                start = emit_window_start(self.b, tile_index, tile_spec.size, tile_spec.extent)
                self.pointers[tile_buffer] = self.b.offset(
                    pointer,
                    start * (tile_buffer.strides[tile_spec.axis] * tile_buffer.dtype.itemsize),
                )
        for tile_buffer, copy in stage.last_tile_copies.items():
            self.pointers[tile_buffer] = self.b.select(
                tile_index.eq(stage.tile_count - 1), self.pointers[copy], self.pointers[tile_buffer]
            )
        return self.emit_block(stage.body, is_in_loop=False)

    def emit_host_call(self, callback: Callback, table: Value) -> float:
        callback_index = len(self.callbacks)
        self.callbacks.append(callback)
        if not callback.message:
            self.emit_callback(callback_index, table)
            return 0
        assert self.context is not None
        from pullback.runtime.mpi import collectives  # Few programs need it.

        collectives.emit_collective(
            self.b, self.functions.module, callback.message, callback_index, table, self.context
        )
        return math.inf  # A collective blocks on other processes, so release the GIL.

    def emit_callback(self, callback_index: int, table: Value) -> None:
        assert self.context is not None
        with self.b.if_then(
            self.b.call("pullback_call_back", I32, self.context, callback_index, table).ne(0)
        ):
            self.b.emit_return(int(self.failure_status))

    def load_scalar(self, buffer: Buffer) -> Value:
        return self.make_scope().emit_expr(
            buffer[(index_ops.make_constant_index(0),) * len(buffer.shape)]
        )

    def emit_branch(self, stage: Branch, is_in_loop: bool) -> float:
        index = self.b.cast(self.load_scalar(stage.index), I64)

        def emit_binary_search(start: int, end: int) -> float:
            if end - start == 1:
                return self.emit_block(stage.branches[start], is_in_loop)
            middle = (start + end) // 2
            with self.b.if_then(index < middle):
                cycles = emit_binary_search(start, middle)
            with self.b.or_else():
                return max(cycles, emit_binary_search(middle, end))

        return emit_binary_search(0, len(stage.branches))

    def emit_loop(self, stage: Loop) -> None:
        b, pointers = self.b, self.pointers
        unaliased_carries = stage.unaliased_carries
        # A buffer already in `pointers` is in registers or is a tile view, and cannot be swapped.
        large_carries = [
            pair
            for pair in unaliased_carries
            if pair[0].nbytes > tuning.MAX_REGISTER_BUFFER_BYTES and pair[0] not in pointers
        ]
        initial_pointers = {x: pointers[x] for pair in large_carries for x in pair}
        outer_variables, pointers.double_buffered = (
            pointers.double_buffered,
            pointers.double_buffered
            | {x: b.variable(pointer) for x, pointer in initial_pointers.items()},
        )
        is_cold = all(x.is_cold for x in ir.walk_stages(stage.body) if isinstance(x, Kernel))
        with b.infinite_loop():
            cycles = self.emit_block(stage.condition, is_in_loop=True)
            b.break_if(~self.load_scalar(stage.flag))
            cycles += self.emit_block(stage.body, is_in_loop=True)
            for current, next_carry in unaliased_carries:
                if (current, next_carry) in large_carries:
                    first, second = (
                        pointers.double_buffered[current],
                        pointers.double_buffered[next_carry],
                    )
                    first.value, second.value = second.value, first.value
                else:
                    copy = replace(ir.make_copy_kernel(next_carry, current), is_cold=is_cold)
                    self.emit_kernel(copy, is_in_loop=True)
            self.emit_signal_poll(cycles)
        for current, _ in large_carries:
            with b.if_then(pointers[current].ne(initial_pointers[current])):
                b.call(
                    "memcpy", POINTER, initial_pointers[current], pointers[current], current.nbytes
                )
        pointers.double_buffered = outer_variables

    def emit_signal_poll(self, cycles: float) -> None:
        """Emit a periodic call to Python's signal handlers, so that Ctrl-C can interrupt a loop."""
        if self.context is None:  # A task's loops are short.
            return
        self.cycles_until_poll.value -= (
            int(min(cycles, tuning.POLL_INTERVAL_CYCLES)) + 1
            if math.isfinite(cycles)
            else tuning.UNKNOWN_COST_CYCLES
        )
        with self.b.if_then(self.cycles_until_poll.value < 0):
            self.cycles_until_poll.value = self.b.constant(tuning.POLL_INTERVAL_CYCLES)
            self.emit_callback(-1, self.scratch)
