"""Running a graph outside `jit` as one Python function of NumPy calls, without `Array` wrappers.

The calls are those that the primitives make individually, so the results are bit-identical.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes, hooks
from pullback.core.array import Concrete
from pullback.core.graph import Atom, Graph, Literal, Node
from pullback.core.source_info import PACKAGE_DIRECTORY
from pullback.core.tracing import IGNORE_FP_ERRORS, GraphFunction, Runner
from pullback.eager.dispatch import get_runner
from pullback.eager.rules import get_eager_rules, runs_on_numpy

MAX_FOLDED_ELEMENTS = 1024
"""The size limit for constant folding."""
_FILENAME = PACKAGE_DIRECTORY + "<replay>"
"""Makes the generated function's frame count as internal in tracebacks."""
_GLOBALS = {"Concrete": Concrete, "asarray": np.asarray, "new": object.__new__}


def generate_numpy_function(graph: Graph) -> GraphFunction:
    """Return `graph` as a function of `Concrete` inputs. Call it in `IGNORE_FP_ERRORS`."""
    emitter = _Emitter(graph)
    for node, dead in zip(graph.nodes, graph.last_uses):
        if runs_on_numpy(node):
            emitter.emit_numpy_call(
                node, get_eager_rules(node.primitive).specialize_impl(*node.in_types)
            )
        else:
            emitter.emit_compiled_call(node, get_runner(node.primitive, *node.in_types))
        for x in dead:
            emitter.emit_delete(x)
    results = ", ".join([emitter.emit_array(atom) for atom in graph.outputs])
    exec(
        compile("\n ".join([*emitter.lines, f"return [{results}]"]), _FILENAME, "exec"),
        emitter.scope,
    )
    return hooks.listener.wrap_numpy_function(emitter.scope["replay"])


def _needs_no_conversion(impl: Callable[..., Any], node: Node) -> bool:
    """Whether `impl` always returns a row-major array of the result dtype."""
    if impl is np.asarray:
        return True
    if not node.outputs[0].aval.ndim:
        return False
    if not isinstance(impl, np.ufunc):
        return get_eager_rules(node.primitive).returns_contiguous_array
    *input_codes, output_code = (
        dtypes.get_storage_dtype(x.aval.dtype).char for x in (*node.inputs, *node.outputs)
    )
    return f"{''.join(input_codes)}->{output_code}" in impl.types


class _Emitter:
    """Emits Python source, and tracks each variable's name as an ndarray and as an `Array`."""

    def __init__(self, graph: Graph) -> None:
        self.scope: dict[str, Any] = dict(_GLOBALS)
        self.fresh_names = (f"v{index}" for index in itertools.count())
        self.array_names: dict[Atom, str] = dict(zip(graph.inputs, self.fresh_names))
        self.value_names: dict[Atom, str] = {}
        self.lines = ["def replay(args):", f"[{', '.join(self.array_names.values())}] = args"]

    def add_constant(self, value: object) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def format_values(self, x: Atom) -> str:
        if isinstance(x, Literal):
            return self.add_constant(x.array.values)
        return self.value_names.get(x) or f"{self.array_names[x]}.values"

    def emit_array(self, x: Atom) -> str:
        if isinstance(x, Literal):  # A new object per call: tapes track arrays by identity.
            return f"Concrete({self.add_constant(x.aval)}, {self.format_values(x)})"
        if x not in self.array_names:
            self.array_names[x] = name = next(self.fresh_names)
            slots = (
                f"{name}.aval = {self.add_constant(x.aval)}; {name}.values = {self.value_names[x]}"
            )
            self.lines.append(f"{name} = new(Concrete); {slots}")  # It saves a call of __init__.
        return self.array_names[x]

    def emit_operand(self, x: Atom) -> str:
        """Like `emit_array`, but constants are shared: compiled code ignores array identity."""
        if isinstance(x, Literal) or self.value_names.get(x) in self.scope:
            return self.add_constant(Concrete(x.aval, self.scope[self.format_values(x)]))
        return self.emit_array(x)

    def emit_delete(self, x: Atom) -> None:
        for name in self.value_names.get(x), self.array_names.get(x):
            if name and name not in self.scope:
                self.lines.append(f"del {name}")

    def emit_numpy_call(self, node: Node, impl: Callable[..., Any]) -> None:
        operands, first_type = list(map(self.format_values, node.inputs)), node.outputs[0].aval
        is_single, is_known = not node.primitive.multiple_results, self.scope.keys() >= {*operands}
        if is_single and is_known and first_type.size <= MAX_FOLDED_ELEMENTS:
            value = IGNORE_FP_ERRORS.copy().run(impl, *map(self.scope.get, operands))
            value = np.asarray(value, dtypes.get_storage_dtype(first_type.dtype), "C")
            self.value_names[node.outputs[0]] = self.add_constant(value)
            return
        call = f"{self.add_constant(impl)}({', '.join(operands)})"
        call = operands[0] if impl is np.asarray else call
        if is_single and _needs_no_conversion(impl, node):
            self.value_names[node.outputs[0]] = name = next(self.fresh_names)
            self.lines.append(f"{name} = {call}")
            return
        if not is_single:
            self.lines.append(f"found = {call}")
        for index, var in enumerate(node.outputs):
            name = self.value_names[var] = next(self.fresh_names)
            value, dtype = (
                call if is_single else f"found[{index}]",
                dtypes.get_storage_dtype(var.aval.dtype),
            )
            self.lines.append(f"{name} = asarray({value}, {self.add_constant(dtype)}, 'C')")

    def emit_compiled_call(self, node: Node, run: Runner) -> None:
        operands = ", ".join([self.emit_operand(x) for x in node.inputs])
        self.array_names |= zip(node.outputs, self.fresh_names)
        results = ", ".join(self.array_names[var] for var in node.outputs)
        self.lines.append(f"[{results}] = {self.add_constant(run)}({operands})")
