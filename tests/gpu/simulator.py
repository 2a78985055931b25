"""A fake `Driver` that runs the GPU's kernels on the CPU.

Each thread of a block is a glibc coroutine, which yields at barriers and warp shuffles. Alternate
blocks run their threads in reverse order, which exposes a missing barrier. New memory is poisoned,
each allocation ends at a guard page, and a misaligned access aborts.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
from importlib import resources
from types import SimpleNamespace

import numpy as np
import scipy.linalg

from pullback.loops import llvm_compile, ptx
from pullback.loops.builder import Builder
from pullback.loops.host import get_host_target
from pullback.loops.ir import I32, I64, POINTER, Instruction, Module, Value
from pullback.loops.llvm_emitter import FunctionEmitter, format_type
from pullback.runtime import loader

THREADS, CONTEXT, STACK = 256, 576, (512 << 10) + 64
THREAD, BLOCK, CURRENT, ARGUMENTS, KERNEL, LIVE = range(0, 48, 8)
SLOTS, DONE, CONTEXTS = 64, 64 + 8 * THREADS, 64 + 16 * THREADS
STACK_START, STACK_SIZE = 16, 32  # In glibc's ucontext_t.
STACKS = CONTEXTS + (THREADS + 1) * CONTEXT
_state = mmap.mmap(-1, STACKS + THREADS * STACK)
_CAPABILITIES = itertools.cycle([ptx.MIN_CAPABILITY, ptx.MAX_CAPABILITY])
_libc = ctypes.CDLL(None)


def _get_address(block):
    return ctypes.addressof(ctypes.c_char.from_buffer(block))


class _HostPrinter(ptx.PtxFunctionEmitter):
    sync_scope = ""

    def emit_function(self, name, function, exported):
        self.function_name = name
        return FunctionEmitter.emit_function(self, name, function, name.startswith("launch"))

    def emit_instruction(self, instruction):
        match instruction:
            case Instruction("register", _, _, name):
                address = self.emit_temporary(
                    f"getelementptr i8, ptr @state, i64 {8 * (name != 'tid')}"
                )
                return f"load i32, ptr {address}"
            case Instruction("barrier"):
                return self.format_call("yield_thread", None, [])
            case Instruction("exchange", _, [x], lane_mask):
                return self.format_call(
                    "exchange", I32, [*self.format_arguments([x]), ("i64", str(lane_mask))]
                )
            case Instruction("shared", result, _, size):
                name = f"{self.function_name}_shared{result.number}"
                self.declarations[name] = f"@{name} = global [{size} x i8] undef, align 16"
                return f"getelementptr i8, ptr @{name}, i64 0"
            case Instruction("load", Value(type=type), [pointer, mask], offset):
                address = self.emit_address(pointer, offset)
                self.declarations["zeros"] = "@zeros = global [16 x i8] zeroinitializer, align 16"
                address = self.emit_temporary(
                    f"select {self.format_typed_values(mask)}, ptr {address}, ptr @zeros"
                )
                return (
                    f"load {format_type(type)}, ptr {self.emit_alignment_check(address, type)}, "
                    "align 1"
                )
            case Instruction("load" | "store", result, [pointer, *rest], offset):
                if (type := (rest[0] if rest else result).type).lanes > 1:
                    self.emit_alignment_check(self.emit_address(pointer, offset), type)
                return FunctionEmitter.emit_instruction(self, instruction)
        return super().emit_instruction(instruction)

    def emit_alignment_check(self, pointer, type):
        size = str(type.element_bytes * type.lanes)
        self.lines.append(
            self.format_call("require_aligned", None, [("ptr", pointer), ("i64", size)])
        )
        return pointer


def _build_harness():
    functions = {}

    @contextlib.contextmanager
    def define_function(name, *parameters, returns=None):
        b = Builder(parameters, returns)
        yield b, b.symbol("state"), *b.parameters
        functions[name] = b.function

    def get_context(b, state, thread_index):
        return b.offset(state, thread_index * CONTEXT + CONTEXTS)

    with define_function("require_aligned", POINTER, I64) as (b, state, pointer, size):  # noqa: SIM117
        with b.if_then((b.cast(pointer, I64) % size).ne(0)):
            b.call("abort", None)
    with define_function("switch", POINTER, POINTER) as (b, state, old, new):  # noqa: SIM117
        # Unlike swapcontext, this makes no system call.
        with b.if_then(b.call("_setjmp", I32, old).eq(0)):
            b.call("_longjmp", None, new, b.constant(1, I32))
    with define_function("yield_thread") as (b, state):
        current = get_context(b, state, b.load(state, I64, THREAD))
        b.call("switch", None, current, get_context(b, state, b.constant(THREADS)))
    with define_function("exchange", I32, I64, returns=I32) as (b, state, x, lane_mask):
        thread = b.load(state, I64, THREAD)
        b.store(b.offset(state, thread * 8), x, SLOTS)
        b.call("yield_thread", None)
        result = b.load(b.offset(state, (thread ^ lane_mask) * 8), I32, SLOTS)
        b.call("yield_thread", None)
        b.emit_return(result)
    with define_function("start") as (b, state):
        b.call(b.load(state, POINTER, KERNEL), None, b.load(state, POINTER, ARGUMENTS))
        b.store(b.offset(state, b.load(state, I64, THREAD) * 8), b.constant(1), DONE)
        b.store(state, b.load(state, I64, LIVE) - 1, LIVE)
    with define_function("serve") as (b, state), b.infinite_loop():
        b.call("yield_thread", None)
        b.call("start", None)
    with define_function("launch_thread", I64) as (b, state, thread):
        initial_context = b.alloca(8192)
        b.store(state, thread, THREAD)
        b.call("getcontext", I32, initial_context)
        b.store(initial_context, b.offset(state, thread * STACK + STACKS), STACK_START)
        b.store(initial_context, b.constant(STACK), STACK_SIZE)
        b.call("makecontext", None, initial_context, b.symbol("serve"), b.constant(0, I32))
        with b.if_then(b.call("_setjmp", I32, get_context(b, state, b.constant(THREADS))).eq(0)):
            b.call("setcontext", I32, initial_context)
    with define_function("launch", POINTER, POINTER, I64, I64) as (b, state, *launch_parameters):
        kernel, arguments, blocks, threads = launch_parameters
        b.store(state, kernel, KERNEL)
        b.store(state, arguments, ARGUMENTS)
        with b.loop(blocks) as block:
            b.store(state, blocks - 1 - block, BLOCK)
            b.store(state, threads, LIVE)
            b.call("memset", POINTER, b.offset(state, DONE), b.constant(0, I32), threads * 8)
            with b.infinite_loop():
                b.break_if(b.load(state, I64, LIVE).eq(0))
                with b.loop(threads) as iteration:
                    thread = b.select((block & 1).eq(0), threads - 1 - iteration, iteration)
                    b.store(state, thread, THREAD)
                    with b.if_then(b.load(b.offset(state, thread * 8), I64, DONE).eq(0)):
                        main = get_context(b, state, b.constant(THREADS))
                        b.call("switch", None, main, get_context(b, state, thread))
    return functions


def check_with_ptxas(module):
    """Assert that ptxas accepts the PTX of `module`, alternating the oldest and newest target."""
    target = ptx.make_target(next(_CAPABILITIES))
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        print(
            llvm_compile.compile_assembly(ptx.emit_nvptx_text(module, target), target),
            file=file,
            flush=True,
        )
        assembler = resources.files("nvidia.cuda_nvcc") / "bin" / "ptxas"
        options = ["-O0", f"-arch={target.cpu}", "-o", os.devnull]
        process = subprocess.run([assembler, *options, file.name], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


class GuardedAllocation:
    def __init__(self, size):
        size = -(-max(size, 1) // 16) * 16
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.block = mmap.mmap(-1, pages + mmap.PAGESIZE)
        end = _get_address(self.block) + pages
        _libc.mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0)
        self.ptr = end - size
        ctypes.memset(self.ptr, 0xFF, size)


@np.vectorize(signature="(n,n)->(n,n)")
def _cholesky(a):
    """Return the Cholesky factor. Like CuPy's, and unlike NumPy's, this does not raise."""
    return scipy.linalg.get_lapack_funcs("potrf", [a])(a, lower=True)[0]


class Simulator:
    target = ptx.make_target(ptx.MAX_CAPABILITY)
    name, scipy_linalg, limit = "a simulated GPU", scipy.linalg, 4 << 30
    numpy = SimpleNamespace(**vars(np) | {"fft": np.fft})
    numpy.linalg = SimpleNamespace(**vars(np.linalg) | {"cholesky": _cholesky})

    def __init__(self):
        exports = ["launch", "launch_thread", "yield_thread", "exchange", "require_aligned"]
        code = llvm_compile.compile_object(
            Module(_build_harness(), set(exports)), get_host_target()
        )
        self.harness = loader.load([code], exports, {"state": _get_address(_state)})
        self.symbols = {name: self.harness[name] for name in exports} | {
            "state": _get_address(_state)
        }
        for thread in range(THREADS):
            ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(self.symbols["launch_thread"])(thread)

    def make_current(self):
        pass

    synchronize = make_current
    use_default_stream = staticmethod(contextlib.nullcontext)

    def allocate(self, size):
        if size > self.limit:
            raise MemoryError
        return GuardedAllocation(size)

    def get_memory_stats(self):
        return {"bytes_in_use": 0, "bytes_limit": self.limit}

    def make_view(self, address, shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))

    def write(self, address, values):
        self.copy(address, values.ctypes.data, values.nbytes)

    def read(self, address, shape, dtype):
        return self.make_view(address, shape, dtype).copy()

    def copy(self, destination, source, size, stream=0):
        ctypes.memmove(destination, source, size)

    def fill_zeros(self, address, size):
        ctypes.memset(address, 0, size)

    def capture_graph(self, enqueue):
        return lambda: enqueue(0)

    def run_gemm(self, gemm, addresses, stream):
        def view_matrices(x, address, *shape):
            size, element_strides = (
                x.buffer.dtype.itemsize,
                (x.batch_stride, x.row_stride, x.column_stride),
            )
            flat = self.make_view(address, (x.buffer.span,), x.buffer.dtype)[x.offset :]
            strides = [size * stride for stride in element_strides]
            return np.lib.stride_tricks.as_strided(flat, (gemm.batch_size, *shape), strides)

        lhs = view_matrices(gemm.lhs, addresses[0], gemm.rows, gemm.depth)
        rhs = view_matrices(gemm.rhs, addresses[1], gemm.depth, gemm.columns)
        view_matrices(gemm.out, addresses[2], gemm.rows, gemm.columns)[...] = lhs @ rhs

    def load_module(self, module):
        check_with_ptxas(module)
        entries = {
            name: f for name, f in module.functions.items() if isinstance(f, ptx.KernelFunction)
        }
        functions = dict(module.functions)
        for name, entry in entries.items():
            b = Builder([POINTER])
            words = range(0, 8 * len(entry.parameters), 8)
            b.call(name, None, *[b.load(b.parameters[0], POINTER, offset) for offset in words])
            functions[f"launch_{name}"] = b.function
        text = ptx.emit_nvptx_text(Module(functions), get_host_target(), _HostPrinter)
        code = llvm_compile.compile_object(
            text + "\n@state = external global i8", get_host_target()
        )
        library = loader.load([code], [f"launch_{name}" for name in entries], self.symbols)
        launch = ctypes.PYFUNCTYPE(None, *[ctypes.c_size_t] * 4)(self.symbols["launch"])

        def make_launcher(name):
            def launch_kernel(blocks, threads, addresses, stream):
                assert 0 < blocks < 2**31 and threads == entries[name].threads <= THREADS
                words = (ctypes.c_size_t * len(addresses))(*addresses)
                launch(library[f"launch_{name}"], ctypes.addressof(words), blocks, threads)

            return launch_kernel

        return {name: make_launcher(name) for name in entries}
