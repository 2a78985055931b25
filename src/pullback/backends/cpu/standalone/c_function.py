"""A `Library` loaded into this process, as a function pointer for ctypes, numba and SciPy."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.cpu.backend import BACKEND
from pullback.backends.cpu.standalone.library import build_library
from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.types import ArrayType
from pullback.loops.builder import Builder, define_function
from pullback.loops.ir import F64, I32, I64, POINTER, Value
from pullback.loops.llvm_compile import compile_object
from pullback.primitives.linalg import lapack
from pullback.runtime import loader

_ENTRY, _INTEGRAND, _FILTER = "pullback_entry", "pullback_integrand", "pullback_filter"
_DOUBLES = ctypes.POINTER(ctypes.c_double)
_SCIPY_PROTOTYPES = {
    _INTEGRAND: ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, _DOUBLES, ctypes.c_void_p),
    _FILTER: ctypes.CFUNCTYPE(ctypes.c_int, _DOUBLES, ctypes.c_ssize_t, _DOUBLES, ctypes.c_void_p),
}


class CFunction:
    """`int function(const void *input0, ..., void *output0, ..., void *workspace)`.

    The code stays loaded while this object, its `ctypes` or a `LowLevelCallable` of it is alive.
    """

    address: int
    ctypes: Any
    """A ctypes function that takes an address for each parameter. numba can call it."""
    workspace_bytes: int

    def __init__(self, graph: Graph, captured: Sequence[Values]) -> None:
        options, in_types = BACKEND.get_options(), graph.in_types[len(captured) :]
        library = build_library(graph, captured, _ENTRY, options)
        self._types, module = (in_types, graph.out_types), library.module
        self._scipy_symbol = _choose_scipy_adapter(in_types, graph.out_types)
        if self._scipy_symbol == _INTEGRAND:
            emit = functools.partial(_emit_integrand, len(in_types))
            define_function(module, _INTEGRAND, emit, [I32, POINTER, POINTER], F64)
        elif self._scipy_symbol == _FILTER:
            emit = functools.partial(_emit_filter, in_types[0].size)
            define_function(module, _FILTER, emit, [POINTER, I64, POINTER, POINTER], I32)
        module.exported.update(module.functions.keys() & _SCIPY_PROTOTYPES.keys())
        constants = {name: np.ascontiguousarray(x) for name, x in library.constants.items()}
        imports = {name: x.ctypes.data for name, x in constants.items()} | {
            op.routine: lapack.get_routine_address(op.routine) for op in library.lapack_ops
        }
        symbols = loader.load([compile_object(module, options.target)], module.exported, imports)
        self.address, self.workspace_bytes = symbols[_ENTRY], library.workspace_bytes
        pointers = [ctypes.c_void_p] * (len(in_types) + len(graph.outputs) + 1)
        self.ctypes = ctypes.CFUNCTYPE(ctypes.c_int, *pointers)(self.address)
        self.ctypes.keep_alive = symbols, constants
        self._symbols, self._messages = symbols, dict(enumerate(library.messages))

    def get_error_message(self, status: int) -> str:
        return self._messages.get(status, "Unknown status.")

    def make_low_level_callable(self) -> Any:
        """Return a `scipy.LowLevelCallable` with its own workspace, for one thread at a time.

        A function of float64 scalars suits `integrate.quad` and `nquad`, and one of a float64
        vector suits `ndimage.generic_filter`. A failed check gives NaN, as does a call with another
        number of values.
        """
        from scipy import LowLevelCallable

        if self._scipy_symbol is None:
            raise make_error(
                TypeError,
                "A LowLevelCallable maps float64 scalars, or one float64 vector, to a float64 "
                f"scalar, but this function maps {self._types[0]} to {self._types[1]}.",
            )
        function: Any = _SCIPY_PROTOTYPES[self._scipy_symbol](self._symbols[self._scipy_symbol])
        workspace = ctypes.create_string_buffer(self.workspace_bytes)
        function.keep_alive = self, workspace
        return LowLevelCallable(function, ctypes.c_void_p(ctypes.addressof(workspace)))


def _choose_scipy_adapter(inputs: list[ArrayType], outputs: list[ArrayType]) -> str | None:
    if any(x.dtype != dtypes.float64 for x in inputs + outputs) or [y.ndim for y in outputs] != [0]:
        return None
    ranks = [x.ndim for x in inputs]
    return _FILTER if ranks == [1] else _INTEGRAND if set(ranks) == {0} else None


def _emit_call_or_nan(
    b: Builder, is_valid: Value, inputs: list[Value], output: Value, workspace: Value
) -> None:
    status = b.variable(1, I32)
    with b.if_then(is_valid):
        status.value = b.call(_ENTRY, I32, *inputs, output, workspace)
    with b.if_then(status.value.ne(0)):
        b.store(output, b.constant(math.nan, F64))


def _emit_integrand(
    input_count: int, b: Builder, count: Value, values: Value, workspace: Value
) -> None:
    inputs = [b.offset(values, i * F64.element_bytes) for i in range(input_count)]
    output = b.alloca(F64.element_bytes)
    _emit_call_or_nan(b, count.eq(input_count), inputs, output, workspace)
    b.emit_return(b.load(output, F64))


def _emit_filter(
    size: int, b: Builder, values: Value, count: Value, output: Value, workspace: Value
) -> None:
    _emit_call_or_nan(b, count.eq(size), [values], output, workspace)
    b.emit_return(1)  # SciPy's value for success.
