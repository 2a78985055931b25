"""Compile a graph to a module whose entry points take one pointer per array.

The program is the one that `jit` compiles. This module defines the two runtime functions that it
imports: `pullback_parallel` uses the caller's parallel-for, and `pullback_call_back` sorts or sets
a status instead of calling Python. All state is on the stack or in the caller's workspace.
"""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from pullback.backends.cpu.pipeline import CpuPipeline
from pullback.backends.cpu.program_emitter import lower_program
from pullback.backends.cpu.rewrites.host_fallback import HostFallback
from pullback.backends.cpu.standalone import merge_sort
from pullback.compiler.options import CompileOptions
from pullback.compiler.passes import find_forwarded_inputs
from pullback.compiler.rewrites.driver import Rules
from pullback.compiler.stages import ir
from pullback.core.array import Values
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.locks import compile_lock
from pullback.loops.builder import Builder, define_function
from pullback.loops.ir import I32, I64, POINTER, Module, Type, Value
from pullback.primitives.checks import Check
from pullback.primitives.linalg.lapack import Lapack
from pullback.runtime.structs import WORD_BYTES, Context, StructView

_ALIGNMENT_BYTES = 64
_PROGRAM = "pullback_program"


class _CallState(IntEnum):
    """The words that follow those of `Context`."""

    STATUS = max(Context) + 1
    PARALLEL_FOR = STATUS + 1
    USER_DATA = STATUS + 2
    SIZE = STATUS + 3


class _Job(IntEnum):
    """One kernel launch, as the closure of a parallel-for."""

    KERNEL = 0
    POINTERS = 1
    TASK_COUNT = 2
    CHUNK_COUNT = 3
    CONTEXT = 4


@frozen
class Library:
    """A module that exports `name`, `{name}_parallel` and `{name}_error_message`."""

    module: Module
    shared_bytes: int
    scratch_bytes: int
    """The workspace holds `shared_bytes`, and `scratch_bytes` for each thread."""
    constants: dict[str, Values]
    """The arrays that the module imports, by symbol."""
    lapack_ops: Sequence[Lapack]
    messages: Sequence[str]
    """The message of each status. Status 0 is success."""

    @property
    def workspace_bytes(self) -> int:
        return self.shared_bytes + self.scratch_bytes


@functools.cache
def _get_pipeline() -> CpuPipeline:
    pipeline = CpuPipeline()
    pipeline.early_rules = Rules(pipeline.early_rules, merge_sort.rules)
    return pipeline


def build_library(
    graph: Graph, captured: Sequence[Values], name: str, options: CompileOptions
) -> Library:
    """Compile `graph`, whose leading inputs are the constants `captured`."""
    with compile_lock:
        program = _get_pipeline().build_stages(graph, options)
        stages = {
            id(x.callback): x for x in ir.walk_stages(program.block) if isinstance(x, ir.HostCall)
        }
        messages = {key: _get_failure_message(x) for key, x in stages.items()}
        lowered = lower_program(program, options.target)
    statuses = list(dict.fromkeys(["Success.", *filter(None, messages.values())]))
    host_calls = [
        statuses.index(message) if (message := messages[id(x)]) else stages[id(x)]
        for x in lowered.callbacks
    ]
    captured_symbols = {f"pullback_constant{i}": x for i, x in enumerate(captured)}
    texts = {
        f"pullback_message{i}": np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8)
        for i, text in enumerate([*statuses, "Unknown status."])
    }
    module = lowered.module
    module.functions[_PROGRAM] = module.functions.pop("main")
    module.exported = {name, f"{name}_parallel", f"{name}_error_message"}
    constants = lowered.constants | captured_symbols | texts
    if not module.exported.isdisjoint([*module.functions, *constants]):
        raise make_error(ValueError, f"The name {name!r} is that of an internal symbol.")
    library = Library(
        module, lowered.arena_bytes + _ALIGNMENT_BYTES, lowered.scratch_bytes, constants,
        lowered.lapack_ops, statuses,
    )  # fmt: skip

    pointers = [POINTER] * (len(graph.inputs) - len(captured) + len(graph.outputs) + 1)
    emit_entry = functools.partial(_emit_parallel_entry, library, graph, list(captured_symbols))
    definitions: list[tuple[str, Callable[..., None], list[Type], Type | None]] = [
        ("pullback_parallel", _emit_launch, [POINTER, POINTER, I64, I64, POINTER], None),
        ("pullback_chunk", _emit_chunk, [POINTER, I32], None),
        ("pullback_call_back", functools.partial(_emit_host_calls, host_calls),
         [POINTER, I64, POINTER], I32),
        (f"{name}_parallel", emit_entry, [*pointers, I32, POINTER, POINTER], I32),
        (name, functools.partial(_emit_serial_entry, f"{name}_parallel"), pointers, I32),
        (f"{name}_error_message", functools.partial(_emit_message_lookup, list(texts)), [I32],
         POINTER),
    ]  # fmt: skip
    for definition in definitions:
        define_function(module, *definition)
    return library


def _get_failure_message(call: ir.HostCall) -> str | None:
    """Return the message of the status that replaces `call`, or None if it is compiled."""
    match call.primitive:
        case merge_sort.MergeSort():
            return None
        case Check():
            return call.primitive.located_message.replace("{}", "<value>")
        case HostFallback():
            name = call.primitive.name
            return f"An operand of {name} is outside the domain of its compiled formula."
    message = f"A C function cannot contain {call.primitive.name}, which is computed in Python."
    raise make_error(
        NotImplementedError, message, fix="Compute it outside the function, and pass the result.",
        source=call.source,
    )  # fmt: skip


def _emit_serial_entry(parallel_entry: str, b: Builder, *pointers: Value) -> None:
    null = b.constant(0, POINTER)
    b.emit_return(b.call(parallel_entry, I32, *pointers, b.constant(1, I32), null, null))


def _emit_parallel_entry(
    library: Library, graph: Graph, captured: list[str], b: Builder, *parameters: Value
) -> None:
    *arrays, workspace, thread_count, parallel_for, user_data = parameters
    arrays = [*map(b.symbol, captured), *arrays]
    table = StructView(b.alloca(WORD_BYTES * max(len(arrays), 1)))
    for index, pointer in enumerate(arrays):
        table.write(index, pointer)
    arena = b.offset(workspace, -b.cast(workspace, I64) & (_ALIGNMENT_BYTES - 1))
    context = StructView(b.alloca(WORD_BYTES * _CallState.SIZE))
    is_serial = b.cast(parallel_for, I64).eq(0) | (thread_count < 1)
    context.write(Context.THREAD_COUNT, b.select(is_serial, 1, b.cast(thread_count, I64)))
    context.write(Context.SCRATCH, b.offset(arena, library.shared_bytes - _ALIGNMENT_BYTES))
    context.write(Context.SCRATCH_BYTES, library.scratch_bytes)
    context.write(_CallState.STATUS, 0)
    context.write(_CallState.PARALLEL_FOR, parallel_for)
    context.write(_CallState.USER_DATA, user_data)
    b.call(_PROGRAM, I32, table.pointer, arena, context.pointer)
    outputs = arrays[len(graph.inputs) :]
    for output, aval, index in zip(outputs, graph.out_types, find_forwarded_inputs(graph)):
        if index >= 0 and aval.nbytes:
            b.call("memcpy", POINTER, output, arrays[index], aval.nbytes)
    b.emit_return(b.cast(context.read(_CallState.STATUS), I32))


def _emit_launch(
    b: Builder, kernel: Value, pointers: Value, task_count: Value, _schedule: Value, context: Value
) -> None:
    """Emit a launch that divides the tasks of `kernel` into one chunk per thread."""
    state, job = StructView(context), StructView(b.alloca(WORD_BYTES * len(_Job)))
    chunk_count = b.op("min", state.read(Context.THREAD_COUNT), task_count)
    for word, value in zip(_Job, [kernel, pointers, task_count, chunk_count, context], strict=True):
        job.write(word, value)
    with b.if_then(chunk_count > 1):
        b.call(
            state.read(_CallState.PARALLEL_FOR, POINTER), None,
            state.read(_CallState.USER_DATA, POINTER), b.cast(chunk_count, I32),
            b.symbol("pullback_chunk"), job.pointer,
        )  # fmt: skip
    with b.or_else():
        b.call("pullback_chunk", None, job.pointer, b.constant(0, I32))


def _emit_chunk(b: Builder, closure: Value, index: Value) -> None:
    """Emit the body of a parallel-for, which runs the tasks of chunk `index` in its own scratch."""
    job, index = StructView(closure), b.cast(index, I64)
    state = StructView(job.read(_Job.CONTEXT, POINTER))
    scratch = b.offset(
        state.read(Context.SCRATCH, POINTER), index * state.read(Context.SCRATCH_BYTES)
    )
    kernel, pointers = job.read(_Job.KERNEL, POINTER), job.read(_Job.POINTERS, POINTER)
    task_count, chunk_count = job.read(_Job.TASK_COUNT), job.read(_Job.CHUNK_COUNT)
    start, stop = task_count * index / chunk_count, task_count * (index + 1) / chunk_count
    with b.loop(stop, start) as task:
        b.call(kernel, None, pointers, scratch, task, b.select(task.eq(start), -1, task - 1))


def _emit_host_calls(
    calls: Sequence[int | ir.HostCall], b: Builder, context: Value, index: Value, table: Value
) -> None:
    """Emit each of `calls`: a status or a sort. Any other `index` is a signal poll, and a no-op."""
    for call_index, call in enumerate(calls):
        with b.if_then(index.eq(call_index)):
            if isinstance(call, int):
                StructView(context).write(_CallState.STATUS, call)
            else:
                keys = call.callback.inputs
                merge_sort.emit_merge_sort(b, table, keys[0], len(keys))
    b.emit_return(b.cast(StructView(context).read(_CallState.STATUS), I32))


def _emit_message_lookup(symbols: list[str], b: Builder, status: Value) -> None:
    """Emit `symbols[status]`. The last symbol is for a status that is out of range."""
    for index, symbol in enumerate(symbols[:-1]):
        with b.if_then(status.eq(index)):
            b.emit_return(b.symbol(symbol))
    b.emit_return(b.symbol(symbols[-1]))
