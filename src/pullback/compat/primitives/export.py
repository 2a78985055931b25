"""Translating pullback's primitives and graphs to JAX's primitives and equations."""

import functools
import importlib
from collections.abc import Hashable, Sequence
from typing import Any

from pullback.compat.atoms import Atom, Literal
from pullback.compat.jaxprs import HOST_EFFECTS, JaxprEqn, SourceInfo, jaxprs_in_params
from pullback.compat.primitives import FAMILIES
from pullback.compat.primitives.base import EXPORT_RULES, PRIMITIVES, JaxPrimitive, bind_opaque
from pullback.compat.primitives.custom_derivatives import bind_decomposition
from pullback.compat.primitives.powers import fold_integer_powers
from pullback.compat.user_traces import InterceptingTrace
from pullback.core.array import Array, Concrete
from pullback.core.graph import Graph, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.settings import active, override
from pullback.core.tracing import EAGER, Tracer, tracing, use_trace
from pullback.extend.core import UserPrimitiveCall
from pullback.nn.normalization import Softmax

EXPORT_RULES[Softmax] = bind_decomposition  # Here, so that binding does not import `nn`.
for _family in FAMILIES:
    importlib.import_module(f"pullback.compat.primitives.{_family}")


def export_operation(primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    """Apply `primitive` as JAX primitives, in the current trace, which must intercept them."""
    if isinstance(primitive, UserPrimitiveCall):
        trace = tracing.trace
        assert isinstance(trace, InterceptingTrace)
        with use_trace(trace.parent):
            result = trace.process_primitive(primitive.user_primitive, args, dict(primitive.params))
    else:
        rule = EXPORT_RULES.get(type(primitive))
        if rule is None and primitive.elementwise:
            rule = next(filter(None, map(EXPORT_RULES.get, type(primitive).__mro__)), None)
        if rule is None or (result := rule(primitive, *args)) is None:
            result = bind_opaque(primitive, *args)
    return primitive.wrap_results(result)


class _EquationTracer(Tracer):
    __slots__ = ("variable",)

    def __init__(self, trace: InterceptingTrace, variable: Var) -> None:
        self.owner, self.variable, self.aval = trace, variable, variable.aval


class _EquationTrace(InterceptingTrace):
    """Records the equations of one node."""

    def __init__(self, node: Node) -> None:
        super().__init__("a jaxpr")
        self.node = node
        self.equations: list[JaxprEqn] = []

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Any) -> Any:
        if isinstance(primitive, JaxPrimitive):
            types = _infer_types(primitive, tuple(x.aval for x in tracers), params)
        else:
            types = [var.aval for var in self.node.outputs]
        equation = JaxprEqn(
            list(map(_get_atom, tracers)), list(map(Var, types)), primitive, params,
            source_info=SourceInfo(self.node.source),
        )  # fmt: skip
        if self.node.primitive.effectful:
            equation.effects = HOST_EFFECTS
        self.equations.append(equation)
        results = [_EquationTracer(self, var) for var in equation.outvars]
        return results if primitive.multiple_results else results[0]

    process_custom_call = process_primitive

    def export_node(self) -> list[JaxprEqn]:
        """Return equations that define the node's output variables."""
        node = self.node
        args = [_EquationTracer(self, x) if isinstance(x, Var) else x.array for x in node.inputs]
        renamed: dict[Atom, Var] = {}
        for result, output in zip(self.process(node.primitive, args), node.outputs, strict=True):
            assert result.aval.matches(output.aval), (node.primitive, result.aval, output.aval)
            atom = _get_atom(result)
            if isinstance(atom, Literal) or atom in renamed or atom in node.inputs:
                atom = self.process_primitive(PRIMITIVES["copy"], [result], {}).variable
            renamed[atom] = output
        for equation in self.equations:
            equation.invars = [renamed.get(x, x) for x in equation.invars]
            equation.outvars = [renamed.get(x, x) for x in equation.outvars]
        return self.equations


def _get_atom(x: Array) -> Atom:
    if isinstance(x, _EquationTracer):
        return x.variable
    assert isinstance(x, Concrete) and not x.shape
    return Literal(x, x.aval)


def _infer_types(primitive: JaxPrimitive, types: tuple[Any, ...], params: Any) -> Sequence[Any]:
    holds_graphs = "operation" in params or any(jaxprs_in_params(params))
    infer = _infer_types_cached.__wrapped__ if holds_graphs else _infer_types_cached
    return infer(primitive, types, tuple(params.items()), active.settings)


@functools.lru_cache(4096)
def _infer_types_cached(
    primitive: JaxPrimitive, types: tuple[Any, ...], params: Any, settings: Hashable
) -> Sequence[Any]:
    result = primitive.infer_types(*types, **dict(params))
    return result if primitive.multiple_results else [result]


def export_graph(graph: Graph) -> list[JaxprEqn]:
    """Return the equations for the nodes of `graph`, which define the same variables."""
    # The graph may have been traced under other settings than the current ones.
    with use_trace(EAGER), override(narrow_64=False, numpy_dtype_promotion="standard"):
        equations = [x for node in graph.nodes for x in _EquationTrace(node).export_node()]
    return fold_integer_powers(_remove_dead_equations(equations, graph.outputs), graph.outputs)


def _remove_dead_equations(equations: list[JaxprEqn], outputs: Sequence[object]) -> list[JaxprEqn]:
    """Return the live `equations`. An export rule need not read every operand of its node."""
    live_atoms, live_equations = set(outputs), []
    for equation in reversed(equations):
        if equation.effects or not live_atoms.isdisjoint(equation.outvars):
            live_equations.append(equation)
            live_atoms.update(equation.invars)
    return live_equations[::-1]
