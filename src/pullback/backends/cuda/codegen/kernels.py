"""Emit each scheduled stage as a kernel that takes its buffers. Identical kernels are merged."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.backends.cuda.codegen.thread_emitter import ThreadEmitter, get_index_type
from pullback.backends.cuda.schedule import thread_binding
from pullback.backends.cuda.schedule.ir import GridKernel, PersistentKernel
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import (
    Block,
    Branch,
    Buffer,
    HostCall,
    Loop,
    LoopKernel,
    PrefixScan,
    Stage,
)
from pullback.core import dtypes
from pullback.expr import index_ops
from pullback.expr.nodes import IterVar
from pullback.loops import arithmetic, ptx
from pullback.loops import ir as loops
from pullback.loops.builder import Builder
from pullback.loops.ir import I64, POINTER, Module, Value
from pullback.loops.ptx import WARP_SIZE
from pullback.loops.vmath import libm_fallback


class LaunchSpec(NamedTuple):
    """A kernel's name, launch dimensions and buffer arguments."""

    function: str
    blocks: int
    threads: int
    buffers: Sequence[Buffer]


class KernelModule:
    """The module that holds the kernels of one program."""

    def __init__(self, has_checks: bool) -> None:
        self.module, self.has_checks = Module(), has_checks
        self.names_by_fingerprint: dict[str, str] = {}
        self.status = Buffer((4,), dtypes.int64)
        """The number of threads that failed a check, then the first one's check index and value."""
        self.checks: list[HostCall] = []

    def add_kernel(self, stage: GridKernel | PrefixScan | PersistentKernel) -> LaunchSpec:
        written = [x.base for x in stage.writes] + [self.status] * isinstance(
            stage, PersistentKernel
        )
        buffers = list(dict.fromkeys([*(x.base for x in stage.reads), *written]))
        b = Builder([POINTER] * len(buffers))
        emitter = _KernelEmitter(
            self, b, dict(zip(buffers, b.parameters)), set(buffers).difference(written)
        )
        if isinstance(stage, PersistentKernel):
            blocks, threads = emitter.emit_persistent_kernel(stage)
        else:
            blocks, threads = emitter.emit_grid_kernel(stage)
        read_only = {n for n, x in enumerate(buffers) if x in emitter.read_only}
        # Measured about 20% faster.
        is_streaming = isinstance(stage, GridKernel) and stage.split_var is not None
        entry = ptx.KernelFunction(
            b.parameters, None, b.function.body, threads, read_only, is_streaming
        )
        name = f"{type(stage).__name__.lower()}{len(self.names_by_fingerprint)}"
        if (
            existing_name := self.names_by_fingerprint.setdefault(
                ptx.compute_fingerprint(entry), name
            )
        ) is name:
            self.module.functions[name] = entry
            for callee in set(_find_library_calls(entry.body)).difference(self.module.functions):
                self.module.functions[callee] = libm_fallback.build_libm_function(callee)
        return LaunchSpec(existing_name, blocks, threads, buffers)


def _find_library_calls(block: loops.Block) -> Iterator[str]:
    for statement in block:
        match statement:
            case loops.Instruction("library", _, _, name):
                yield name
            case loops.For(body=body) | loops.InfiniteLoop(body):
                yield from _find_library_calls(body)
            case loops.If(_, then, otherwise):
                yield from _find_library_calls(then + otherwise)


def _get_thread_domain(kernel: GridKernel | PrefixScan) -> tuple[Sequence[IterVar], int]:
    """Return the variables that are bound to threads, and the number of threads per point."""
    if isinstance(kernel, PrefixScan):
        return [c for c in kernel.iter_vars if c is not kernel.scan_axis and c.extent > 1], 1
    return kernel.iter_vars, kernel.reduction_threads


def _count_threads(kernel: GridKernel | PrefixScan) -> int:
    iter_vars, reduction_threads = _get_thread_domain(kernel)
    return index_ops.count_iterations(iter_vars) * reduction_threads


class _KernelEmitter:
    """Emits the body of one kernel."""

    def __init__(
        self,
        kernel_module: KernelModule,
        b: Builder,
        pointers: dict[Buffer, Value],
        read_only: set[Buffer],
    ) -> None:
        self.kernel_module, self.b, self.pointers, self.read_only = (
            kernel_module,
            b,
            pointers,
            read_only,
        )
        self.private: Sequence[Buffer] = ()
        self.batch_bindings: dict[IterVar, Value] = {}

    def make_scope(self) -> ThreadEmitter:
        scope = ThreadEmitter(self.b, self.pointers, self.read_only, self.private)
        scope.iter_var_values.update(self.batch_bindings)
        return scope

    def emit_thread_index(
        self, count: int, max_block_size: int = tuning.THREADS_PER_BLOCK
    ) -> tuple[Value, int, int]:
        """Return the global thread index, block count and block size of a grid of at least
        `count`.
        """
        b, type = self.b, get_index_type(count)
        threads = min(max_block_size, max(WARP_SIZE, 1 << (count // tuning.SM_COUNT).bit_length()))
        thread_index = b.cast(ptx.emit_block_index(b), type) * threads + b.cast(
            ptx.emit_thread_index(b), type
        )
        return thread_index, -(-count // threads), threads

    def emit_grid_kernel(self, kernel: GridKernel | PrefixScan) -> tuple[int, int]:
        thread_index, blocks, threads = self.emit_thread_index(_count_threads(kernel))
        self.emit_thread_body(kernel, thread_index, blocks * threads)
        return blocks, threads

    def emit_thread_body(
        self, kernel: GridKernel | PrefixScan, thread_index: Value, end: int
    ) -> None:
        """Emit the work of `thread_index`, which is below `end`. `end` may exceed the threads
        needed.
        """
        b, (iter_vars, reduction_threads), count = (
            self.b,
            _get_thread_domain(kernel),
            _count_threads(kernel),
        )
        with ExitStack() as stack:
            if reduction_threads == 1 and end > count:
                stack.enter_context(b.if_then(thread_index < count))
            if isinstance(kernel, PrefixScan):
                self.emit_prefix_scan(
                    self.make_scope().bind_iter_vars(iter_vars, thread_index), kernel
                )
                return
            # Every thread of a warp must join the shuffles, so excess threads repeat the last
            # point.
            point = (
                thread_index
                if reduction_threads == 1
                else b.op("min", thread_index, count - 1) >> reduction_threads.bit_length() - 1
            )
            scope = self.make_scope().bind_iter_vars(iter_vars, point)
            scope.split_var = kernel.split_var
            if reduction_threads > 1:
                scope.reduction_threads, scope.lane = (
                    reduction_threads,
                    thread_index & reduction_threads - 1,
                )
                scope.hoist_reductions(kernel.list_root_exprs())
                stack.enter_context(b.if_then(scope.lane.eq(0) & (thread_index < count)))
            scope.emit_stores(kernel.stores, kernel.is_atomic)

    def emit_prefix_scan(self, scope: ThreadEmitter, kernel: PrefixScan) -> None:
        b, (store,) = self.b, kernel.stores
        accumulator = b.variable(scope.emit_identity(kernel.op, store.value.dtype))
        with b.loop(kernel.scan_axis.extent) as iteration:
            scope = scope.bind_iter_vars(
                [kernel.scan_axis], b.cast(iteration, get_index_type(kernel.scan_axis.extent))
            )
            accumulator.value = arithmetic.emit_register_op(
                b, kernel.op, accumulator.value, scope.emit_expr(store.value)
            )
            scope.emit_scalar_store(store, accumulator.value)

    # Persistent kernels

    def emit_persistent_kernel(self, persistent: PersistentKernel) -> tuple[int, int]:
        b, self.private = self.b, persistent.private_buffers
        # After a failed check, values are invalid and a loop might not terminate.
        if self.kernel_module.has_checks:
            with b.if_then(b.load(self.pointers[self.kernel_module.status], I64).ne(0)):
                b.emit_return()
        if persistent.batch_var is None:
            self.pointers |= {
                x: ptx.allocate_shared(b, max(x.nbytes, 1)) for x in persistent.private_buffers
            }
            self.emit_block(
                persistent.block,
                lambda kernel: self.emit_cooperative_stage(kernel, persistent.thread_count),
                True,
            )
            return 1, persistent.thread_count
        self.pointers |= {x: b.alloca(x.nbytes) for x in persistent.private_buffers}
        thread_index, blocks, threads = self.emit_thread_index(persistent.thread_count)
        self.batch_bindings = {persistent.batch_var: thread_index}
        with b.if_then(thread_index < persistent.thread_count):
            self.emit_block(persistent.block, self.emit_serial_stage, False)
        return blocks, threads

    def emit_cooperative_stage(self, kernel: Stage, threads: int) -> None:
        assert isinstance(kernel, GridKernel | PrefixScan)
        b, end = self.b, -(-_count_threads(kernel) // threads) * threads
        with b.loop(end, 0, threads) as chunk_start:
            type = get_index_type(end)
            self.emit_thread_body(
                kernel, b.cast(chunk_start, type) + b.cast(ptx.emit_thread_index(b), type), end
            )
        ptx.emit_barrier(b)

    def emit_serial_stage(self, kernel: Stage) -> None:
        """Emit `kernel` fully unrolled. With constant indices, private buffers become registers."""
        scope = self.make_scope()
        if isinstance(kernel, PrefixScan):
            iter_vars, _ = _get_thread_domain(kernel)
            for point in range(_count_threads(kernel)):
                self.emit_prefix_scan(
                    scope.bind_iter_vars(iter_vars, self.b.constant(point)), kernel
                )
            return
        assert isinstance(kernel, LoopKernel)
        unrolled = thread_binding.unroll_reductions(kernel.stores, math.inf)
        iterations = [
            loop_transforms.substitute_in_stores(unrolled, iteration)
            for iteration in index_ops.iterate_domain(kernel.iter_vars)
        ]
        for stores in iterations if kernel.serial_axes else [tuple(itertools.chain(*iterations))]:
            self.make_scope().emit_stores(stores)

    def emit_block(
        self, block: Block, emit_kernel: Callable[[Stage], None], is_cooperative: bool
    ) -> None:
        b = self.b

        def load_predicate(buffer: Buffer) -> Value:
            value = self.make_scope().emit_expr(
                buffer[(index_ops.make_constant_index(0),) * len(buffer.shape)]
            )
            if is_cooperative:
                # Every thread must read the predicate before any overwrites it.
                ptx.emit_barrier(b)
            return value

        for stage in block:
            match stage:
                case Loop(condition, flag, body):
                    with b.infinite_loop():
                        self.emit_block(condition, emit_kernel, is_cooperative)
                        b.break_if(~load_predicate(flag))
                        self.emit_block(body, emit_kernel, is_cooperative)
                case Branch(index, branches):
                    selected = b.cast(load_predicate(index), I64)
                    selected = b.op("min", b.op("max", selected, 0), len(branches) - 1)
                    for branch_index, branch in enumerate(branches):
                        with b.if_then(selected.eq(branch_index)):
                            self.emit_block(branch, emit_kernel, is_cooperative)
                case HostCall():
                    self.emit_check_failure(stage)
                case _:
                    assert isinstance(stage, ir.Kernel)
                    emit_kernel(stage)

    def emit_check_failure(self, check: HostCall) -> None:
        b, status, (invalid_value,) = self.b, self.pointers[self.kernel_module.status], check.inputs
        with b.if_then(ptx.emit_atomic_rmw("add", status, b.constant(1)).eq(0)):
            b.store(status, b.constant(len(self.kernel_module.checks)), 8)
            word = arithmetic.get_memory_type(invalid_value.dtype)
            b.store(status, b.load(self.pointers[invalid_value.base], word), 16)
        self.kernel_module.checks.append(check)
        b.emit_return()
