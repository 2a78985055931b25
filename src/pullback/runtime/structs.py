"""Structs of 64-bit words, shared by Python and machine code."""

from enum import IntEnum

from pullback.loops.ir import I64, Operand, Type, Value

WORD_BYTES = 8


class StructView:
    """The words at `pointer`, named by the members of an `IntEnum`."""

    def __init__(self, pointer: Value) -> None:
        self.pointer, self.builder = pointer, pointer.builder

    def get_address(self, word: Operand) -> Value:
        return self.builder.offset(self.pointer, word * WORD_BYTES)

    def read(self, word: Operand, type: Type = I64) -> Value:
        return self.builder.load(self.get_address(word), type)

    def write(self, word: Operand, value: Operand) -> None:
        self.builder.store(self.get_address(word), self.builder.as_value(value))


class Status(IntEnum):
    """The return value of a program. After a failure, a Python exception is set."""

    SUCCESS = 0
    FAILED = 1
    FAILED_BEFORE_UPDATE = 2
    """No donated argument has been overwritten, so all of them stay valid."""


class Context(IntEnum):
    """The per-call state of a program."""

    THREAD_COUNT = 0
    SCRATCH = 1
    """Each thread has SCRATCH_BYTES of this memory to itself."""
    SCRATCH_BYTES = 2
    HOST_CALLBACK = 3
    """The Python function that runs the program's callbacks."""
