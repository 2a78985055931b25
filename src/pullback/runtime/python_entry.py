"""The generated entry point from CPython into compiled code, and the callback into Python.

One entry point serves every program, as a CPython built-in whose `self` describes the program.
It checks the arguments' types, deletes the donated ones, makes the results and calls
`main(pointers, arena, context)`, which returns a `Status`.
"""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from pullback.core import allocator, deletion, source_info
from pullback.core.array import Concrete
from pullback.core.capsules import get_capsule_pointer
from pullback.loops.builder import Builder, Variable, define_function
from pullback.loops.ir import I32, I64, POINTER, Module, Value
from pullback.runtime import array_layout, thread_pool
from pullback.runtime.array_layout import CLASS_OFFSET, find_slot_offset, load_data_pointer
from pullback.runtime.structs import WORD_BYTES, Context, Status, StructView

EXPORTS = ["pullback_enter", "pullback_call_back"]
STACK_BYTES = 32 << 10
"""A call whose pointers and arena fit in this keeps them on the stack."""
_NEW_FROM_DESCR_INDEX = 94
"""The index of `PyArray_NewFromDescr` in NumPy's C API table, whose order is stable."""


class Program(IntEnum):
    """The description of a program. The arguments' types follow it, and then the results."""

    MAIN = 0
    ARGUMENT_COUNT = 1
    RESULT_COUNT = 2
    ARENA_BYTES = 3
    SCRATCH_BYTES = 4
    HOLDS_GIL = 5
    """Whether the program is too short for releasing the GIL to be profitable."""
    HOST_CALLBACK = 6
    ALLOCATE = 7
    """A Python function from a number of bytes to a NumPy array."""
    DONATION_COUNT = 8
    DONATIONS = 9
    """The address of a `Donation` for each donated argument."""
    SIZE = 10


class Donation(IntEnum):
    ARGUMENT = 0
    IS_OVERWRITTEN = 1
    SIZE = 2


class Result(IntEnum):
    TYPE = 0
    ARGUMENT = 1
    """The index of the argument whose memory holds it, or -1."""
    ALLOCATE = 2
    """For a large one, a Python function of no arguments that gives a NumPy array. Else null."""
    DTYPE = 3
    NDIM = 4
    SHAPE = 5
    SIZE = 6


def get_imports() -> dict[str, int]:
    table = get_capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API)
    return {
        "pullback_concrete": id(Concrete),
        "pullback_deleted": id(deletion.DeletedConcrete),
        "pullback_ndarray": id(np.ndarray),
        "pullback_block": id(allocator.Block),
        "pullback_copy_array": id(allocator.copy_array),
        "pullback_get_source": id(source_info.get_current_source),
        "pullback_new_array": ctypes.c_size_t.from_address(
            table + WORD_BYTES * _NEW_FROM_DESCR_INDEX
        ).value,
        "pullback_not_implemented": id(NotImplemented),
    }


def emit_entry_points(module: Module) -> None:
    array_layout.check_ndarray_layout()
    define_function(module, "pullback_enter", _emit_entry, [POINTER, POINTER, I64], POINTER)
    define_function(module, "pullback_call_back", _emit_callback, [POINTER, I64, POINTER], I32)
    module.exported.update(EXPORTS)


def _emit_entry(b: Builder, self: Value, arguments: Value, count: Value) -> None:
    _EntryEmitter(b, self, arguments, count).emit_body()


class _EntryEmitter:
    """Emits the steps of one call. Its variables hold the references that the call owns."""

    def __init__(self, b: Builder, description: Value, arguments: Value, count: Value) -> None:
        self.b, self.arguments, self.count = b, StructView(arguments), count
        self.program = StructView(
            load_data_pointer(b, b.call("PyTuple_GetItem", POINTER, description, 0))
        )
        self.null = b.constant(0, POINTER)
        self.operands = b.variable(self.null)
        """A tuple of the arguments' NumPy arrays, so that no other thread frees or reuses one."""
        self.outputs, self.workspace, self.source = (b.variable(self.null) for _ in range(3))
        self.must_restore_donations = b.variable(0)

    def emit_body(self) -> None:
        b, program = self.b, self.program
        with b.if_then(program.read(Program.DONATION_COUNT).ne(0)):
            self.source.value = b.call(
                "PyObject_CallNoArgs", POINTER, b.symbol("pullback_get_source")
            )
            with b.if_then(self.source.value.eq(self.null)):
                b.emit_return(self.null)
        # No Python code runs from these checks until the donation ends, so the GIL stays held.
        self.emit_argument_checks()
        with b.infinite_loop():  # It runs once. A failure breaks out, to the cleanup below.
            self.emit_operand_references()
            self.emit_donations()
            self.emit_call()
            self.emit_release(self.operands, self.workspace, self.source)
            b.emit_return(self.outputs.value)
        with b.if_then(self.must_restore_donations.value.ne(0)):
            self.emit_for_each_donation(
                lambda index, _: self.emit_reassignment(
                    index, "pullback_concrete", self.get_operand(index)
                )
            )
        self.emit_release(self.outputs, self.operands, self.workspace, self.source)
        b.emit_return(self.null)

    def emit_release(self, *references: Variable) -> None:
        for reference in references:
            with self.b.if_then(reference.value.ne(self.null)):
                self.b.call("Py_DecRef", None, reference.value)

    def get_operand(self, index: Value) -> Value:
        return self.b.load(self.get_operand_address(index), POINTER)

    def get_operand_address(self, index: Value) -> Value:
        return self.b.offset(self.operands.value, index * WORD_BYTES + tuple.__basicsize__)

    def emit_argument_checks(self) -> None:
        """Emit a return of NotImplemented unless each argument has the expected class and type."""
        b, program = self.b, self.program
        self.emit_mismatch_return(self.count.ne(program.read(Program.ARGUMENT_COUNT)))
        with b.loop(self.count) as i:
            x = self.arguments.read(i, POINTER)
            self.emit_mismatch_return(_emit_is_not_concrete(b, x))
            self.emit_mismatch_return(
                b.load(x, I64, find_slot_offset("aval")).ne(program.read(i + int(Program.SIZE)))
            )

    def emit_mismatch_return(self, is_mismatch: Value) -> None:
        b = self.b
        with b.if_then(is_mismatch):
            self.emit_release(self.operands, self.source)
            b.call("Py_IncRef", None, b.symbol("pullback_not_implemented"))
            b.emit_return(b.symbol("pullback_not_implemented"))

    def emit_operand_references(self) -> None:
        b = self.b
        self.operands.value = b.call("PyTuple_New", POINTER, self.count)
        b.break_if(self.operands.value.eq(self.null))
        with b.loop(self.count) as i:
            x = self.arguments.read(i, POINTER)
            with _emit_array_lock(b):
                values = b.load(x, POINTER, find_slot_offset("values"))
                b.call("Py_IncRef", None, values)
                b.store(self.get_operand_address(i), values)
                is_deleted = _emit_is_not_concrete(b, x)
            if array_layout.IS_FREE_THREADED:  # Another thread may have deleted it since the check.
                self.emit_mismatch_return(is_deleted)

    def emit_for_each_donation(self, emit: Callable[[Value, Value], None]) -> None:
        """Emit a loop of `emit(argument_index, is_overwritten)`."""
        table = StructView(self.program.read(Program.DONATIONS, POINTER))
        with self.b.loop(self.program.read(Program.DONATION_COUNT)) as i:
            donation = StructView(table.get_address(i * int(Donation.SIZE)))
            emit(donation.read(Donation.ARGUMENT), donation.read(Donation.IS_OVERWRITTEN).ne(0))

    def emit_reassignment(self, index: Value, class_symbol: str, values: Value) -> None:
        """Emit the assignment of the class and the `values` slot of argument `index`."""
        b, x = self.b, self.arguments.read(index, POINTER)
        fields = {CLASS_OFFSET: b.symbol(class_symbol), find_slot_offset("values"): values}
        with array_layout.emit_critical_section(b, x), _emit_array_lock(b):
            replaced = [array_layout.exchange_reference(b, x, *field) for field in fields.items()]
        for reference in replaced:
            b.call("Py_DecRef", None, reference)

    def emit_donations(self) -> None:
        """Emit the deletion of each donated argument, and a copy if its memory is shared."""
        b, has_failed = self.b, self.b.variable(0)

        def emit_copy_if_shared(index: Value, is_overwritten: Value) -> None:
            values = self.get_operand(index)
            is_shared = ~array_layout.emit_is_exclusive(b, values)
            with b.if_then(is_overwritten & is_shared & has_failed.value.eq(0)):
                copy = b.call(
                    "PyObject_CallOneArg", POINTER, b.symbol("pullback_copy_array"), values
                )
                with b.if_then(copy.eq(self.null)):
                    has_failed.value = b.constant(1)
                with b.or_else():
                    b.store(self.get_operand_address(index), copy)
                    b.call("Py_DecRef", None, values)

        self.emit_for_each_donation(
            lambda index, _: self.emit_reassignment(index, "pullback_deleted", self.source.value)
        )
        self.must_restore_donations.value = b.constant(1)
        self.emit_for_each_donation(emit_copy_if_shared)
        b.break_if(has_failed.value.ne(0))

    def emit_call(self) -> None:
        b, program, count = self.b, self.program, self.count
        thread_count = thread_pool.get_pool(b).read(thread_pool.Pool.THREAD_COUNT)
        arena_bytes, scratch_bytes = map(program.read, (Program.ARENA_BYTES, Program.SCRATCH_BYTES))
        table_start = arena_bytes + thread_count * scratch_bytes
        arena = self.emit_workspace_allocation(
            table_start + (count + program.read(Program.RESULT_COUNT)) * WORD_BYTES
        )
        pointers = StructView(b.offset(arena, table_start))
        with b.loop(count) as i:
            pointers.write(i, load_data_pointer(b, self.get_operand(i)))
        self.emit_results(pointers)

        context = StructView(b.alloca(WORD_BYTES * len(Context)))
        context.write(Context.THREAD_COUNT, thread_count)
        context.write(Context.SCRATCH, b.offset(arena, arena_bytes))
        context.write(Context.SCRATCH_BYTES, scratch_bytes)
        context.write(Context.HOST_CALLBACK, program.read(Program.HOST_CALLBACK))
        releases_gil, state = program.read(Program.HOLDS_GIL).eq(0), b.variable(self.null)
        with b.if_then(releases_gil):
            state.value = b.call("PyEval_SaveThread", POINTER)
        status = b.call(
            program.read(Program.MAIN, POINTER), I32, pointers.pointer, arena, context.pointer
        )
        with b.if_then(releases_gil):
            b.call("PyEval_RestoreThread", None, state.value)
        self.must_restore_donations.value = b.cast(status.eq(int(Status.FAILED_BEFORE_UPDATE)), I64)
        b.break_if(status.ne(int(Status.SUCCESS)))

    def emit_workspace_allocation(self, byte_count: Value) -> Value:
        """Emit the allocation of `byte_count` bytes, and return their cache-aligned address."""
        b = self.b
        memory = b.variable(b.alloca(STACK_BYTES))
        with b.if_then(byte_count > STACK_BYTES):
            memory.value = self.null
            size = b.call("PyLong_FromSsize_t", POINTER, byte_count + 64)
            with b.if_then(size.ne(self.null)):
                allocate = self.program.read(Program.ALLOCATE, POINTER)
                self.workspace.value = b.call("PyObject_CallOneArg", POINTER, allocate, size)
                b.call("Py_DecRef", None, size)
            with b.if_then(self.workspace.value.ne(self.null)):
                address = b.cast(load_data_pointer(b, self.workspace.value), I64)
                memory.value = b.cast((address + 63) & -64, POINTER)
        b.break_if(memory.value.eq(self.null))
        return memory.value

    def emit_results(self, pointers: StructView) -> None:
        """Emit the allocation of the output tuple, and write its data addresses to `pointers`."""
        b, count, result_count = self.b, self.count, self.program.read(Program.RESULT_COUNT)
        self.outputs.value = b.call("PyTuple_New", POINTER, result_count)
        b.break_if(self.outputs.value.eq(self.null))
        values = b.variable(self.outputs.value)  # It is null after a failure.
        with b.loop(result_count) as i:
            result = StructView(
                self.program.get_address(count + i * int(Result.SIZE) + int(Program.SIZE))
            )
            values.value = self.null
            array = b.call("PyType_GenericAlloc", POINTER, b.symbol("pullback_concrete"), 0)
            b.break_if(array.eq(self.null))
            b.call("PyTuple_SetItem", I32, self.outputs.value, i, array)
            with b.if_then((argument := result.read(Result.ARGUMENT)) >= 0):
                values.value = self.get_operand(argument)
                b.call("Py_IncRef", None, values.value)
            with b.or_else():
                values.value = _emit_result_allocation(b, result)
            b.break_if(values.value.eq(self.null))
            b.call("Py_IncRef", None, result.read(Result.TYPE, POINTER))
            b.store(array, result.read(Result.TYPE, POINTER), find_slot_offset("aval"))
            b.store(array, values.value, find_slot_offset("values"))
            pointers.write(count + i, load_data_pointer(b, values.value))
        b.break_if(values.value.eq(self.null))


@contextlib.contextmanager
def _emit_array_lock(b: Builder) -> Iterator[None]:
    """Emit the block under a spin lock, if there is no GIL. The block must not wait.

    CPython's per-object lock is unsuitable for an argument that threads share: it can be handed to
    a waiting thread during `fork`, and then stays locked in the child.
    """
    if not array_layout.IS_FREE_THREADED:
        yield
        return
    lock, spins = thread_pool.get_pool(b).get_address(thread_pool.Pool.ARRAY_LOCK), b.variable(0)
    with b.infinite_loop():
        b.break_if(b.atomic("xchg", lock, 1).eq(0))
        spins.value = thread_pool.emit_spin(b, spins.value)
    yield
    b.atomic("xchg", lock, 0)


def _emit_is_not_concrete(b: Builder, x: Value) -> Value:
    return b.load(x, POINTER, CLASS_OFFSET).ne(b.symbol("pullback_concrete"))


def _emit_result_allocation(b: Builder, result: StructView) -> Value:
    """Emit the allocation of a NumPy array for `result`. The value is null on failure."""
    null, allocate = b.constant(0, POINTER), result.read(Result.ALLOCATE, POINTER)
    values = b.variable(null)
    with b.if_then(allocate.ne(null)):
        values.value = b.call("PyObject_CallNoArgs", POINTER, allocate)
    with b.or_else():
        dtype, shape = result.read(Result.DTYPE, POINTER), result.read(Result.SHAPE, POINTER)
        b.call("Py_IncRef", None, dtype)  # The array takes over this reference.
        values.value = b.call(
            "pullback_new_array", POINTER, b.symbol("pullback_ndarray"), dtype,
            b.cast(result.read(Result.NDIM), I32), shape, null, null, b.constant(0, I32), null,
        )  # fmt: skip
    return values.value  # type: ignore[no-any-return]


def _emit_callback(b: Builder, context: Value, callback_index: Value, pointers: Value) -> None:
    """Emit a call of `callback_index` on the arrays at `pointers`. It returns nonzero if it
    raised.
    """
    gil_state = b.call("PyGILState_Ensure", I32)
    args = StructView(b.alloca(2 * WORD_BYTES))
    for i, integer in enumerate([callback_index, b.cast(pointers, I64)]):
        args.write(i, b.call("PyLong_FromSsize_t", POINTER, integer))
    host, null = StructView(context).read(Context.HOST_CALLBACK, POINTER), b.constant(0, POINTER)
    result = b.call("PyObject_Vectorcall", POINTER, host, args.pointer, 2, null)
    for reference in result, args.read(0, POINTER), args.read(1, POINTER):
        b.call("Py_DecRef", None, reference)
    b.call("PyGILState_Release", None, gil_state)
    b.emit_return(b.cast(result.eq(null), I32))
