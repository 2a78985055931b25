"""What every backend implements: compiling a graph to an `Executable`."""

from collections.abc import Sequence
from dataclasses import replace

from pullback.compiler.cache import estimate_memory_usage, programs
from pullback.compiler.interpreter_settings import tune_interpreter
from pullback.compiler.options import CompileOptions
from pullback.control.call import Call
from pullback.control.callback import Callback
from pullback.core.devices import Executable
from pullback.core.graph import Graph
from pullback.core.locks import compile_lock
from pullback.core.primitive import Primitive
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.expr.nodes import release_unused_exprs


class Backend:
    """A compiler for one kind of device. Executables are cached by the structure of their graph."""

    def get_options(self) -> CompileOptions:
        """Return the options that the hardware and the process's configuration select."""
        raise NotImplementedError

    def build_executable(self, graph: Graph, options: CompileOptions) -> tuple[Executable, int]:
        """Compile `graph`, and return the executable with the bytes that it keeps alive."""
        raise NotImplementedError

    def compile(self, graph: Graph, donated_inputs: tuple[int, ...] = ()) -> Executable:
        """Return the executable of `graph`. Its code stays loaded while the caller holds it."""
        options = replace(self.get_options(), donated_inputs=donated_inputs)
        if executable := programs.get((self, graph, options)):
            return executable
        if not any(isinstance(node.primitive, Callback) for node in graph.list_all_nodes()):
            return self._compile_cached(graph, options)
        from pullback.compiler import host_functions  # Most programs have no callback.

        graph, functions = host_functions.extract_host_functions(graph)
        return host_functions.bind_host_functions(self._compile_cached(graph, options), functions)

    def _compile_cached(self, graph: Graph, options: CompileOptions) -> Executable:
        key = self, graph, options
        with compile_lock, tune_interpreter():
            if not (executable := programs.get(key)):  # Another thread may have compiled it.
                executable, byte_count = self.build_executable(graph, options)
                release_unused_exprs()
                programs.put(key, executable, estimate_memory_usage(graph) + byte_count)
            return executable


def trace_primitive(primitive: Primitive, types: Sequence[ArrayType]) -> Graph:
    """Return the graph to compile for a primitive that is applied outside `jit`."""
    if isinstance(primitive, Call) and primitive.graph.in_types == list(types):
        return primitive.graph
    return trace_closed(primitive.bind, types)
