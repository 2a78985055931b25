"""A `Library` as a self-contained object file."""

import functools

from pullback.backends.cpu.standalone.library import Library
from pullback.loops.builder import Builder, define_function
from pullback.loops.ir import POINTER, Module, Value
from pullback.loops.llvm_compile import compile_object
from pullback.loops.target import Target
from pullback.primitives.linalg.lapack import Lapack


def get_fortran_symbol(op: Lapack) -> str:
    return f"{op.routine}_"


def compile_library(library: Library, target: Target) -> bytes:
    """Return object code that holds its constants, and imports only libc, libm and LAPACK."""
    constants = {name: values.tobytes() for name, values in library.constants.items()}
    module = Module(dict(library.module.functions), library.module.exported, constants)
    for op in library.lapack_ops:
        emit_call = functools.partial(_emit_fortran_call, op)
        define_function(module, op.routine, emit_call, [POINTER] * len(op.arguments))
    return compile_object(module, target)


def _emit_fortran_call(op: Lapack, b: Builder, *pointers: Value) -> None:
    """Emit a call in Fortran's convention, which appends the length of each character argument."""
    lengths = [1 for x in op.arguments if isinstance(x, bytes) and len(x) == 1]
    b.call(get_fortran_symbol(op), None, *pointers, *lengths)
