"""Jaxprs: views of graphs as equations of JAX's primitives.

A jaxpr translates its graph only when `eqns` is read, and evaluates the graph itself unless the
equations were modified.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from pullback.compat import hooks
from pullback.compat.atoms import Atom, Literal
from pullback.compat.jaxpr_printing import JaxprPrinter, PrintableJaxpr
from pullback.compat.user_traces import InterceptingTrace
from pullback.control.custom_derivatives import convert_to_aval
from pullback.core import graph as graphs
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import make_error
from pullback.core.graph import Graph, Var, filter_inputs, prune_graph
from pullback.core.source_info import Source
from pullback.core.staging import trace_closed, trace_graph
from pullback.core.tracing import tracing
from pullback.core.types import ArrayType
from pullback.transforms import abstract_eval
from pullback.transforms.arguments import Function, wraps_function


class Effect:
    """The base class of side effects."""

    def __str__(self) -> str:
        return type(self).__name__


no_effects: frozenset[Effect] = frozenset()
HOST_EFFECTS = frozenset([Effect()])
"""The effects of any operation that must run even if its results are unused."""


class SourceInfo(NamedTuple):
    """The location in user code that an equation came from."""

    traceback: Source | None = None
    name_stack: Any = ""

    def replace(self, **changes: Any) -> Self:
        return self._replace(**changes)

    def format_location(self) -> str:
        source = self.traceback
        if source is None:
            return ""
        return f"{source.code.co_filename}:{source.line} ({source.code.co_qualname})"


@dataclasses.dataclass(eq=False)
class JaxprEqn:
    """One application of a primitive. `primitive.bind(*operands, **params)` applies it again."""

    invars: Sequence[Atom]
    outvars: Sequence[Var]
    primitive: Any
    params: dict[str, Any]
    effects: frozenset[Effect] = no_effects
    source_info: SourceInfo = SourceInfo()  # noqa: RUF009
    ctx: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return JaxprPrinter().format_equation(self)


class Jaxpr(PrintableJaxpr):
    """A function as a list of equations, with the values `consts` of its `constvars`, if known.

    `Jaxpr(jaxpr, consts)` attaches constants, which is how `ClosedJaxpr` is called.
    """

    _graph: Graph | None = None
    _exported_parts: list[Any] | None = None
    """The result of `_list_parts` when the equations were exported from `_graph`."""

    def __init__(
        self, constvars: Any, invars: Any = (), outvars: Iterable[Atom] = (),
        eqns: Iterable[JaxprEqn] = (), effects: Iterable[Effect] = no_effects,
        debug_info: Any = None, is_high: bool = False, consts: Iterable[Any] = (),
    ) -> None:  # fmt: skip
        if isinstance(constvars, Jaxpr):
            vars(self).update(vars(constvars), consts=list(invars or consts))
            return
        self.constvars: list[Var] = list(constvars)
        self.invars: list[Var] = list(invars)
        self.outvars, self.eqns, self.effects = list(outvars), list(eqns), frozenset(effects)
        self.debug_info, self.is_high, self.consts = debug_info, is_high, list(consts)

    @classmethod
    def from_graph(cls, graph: Graph, const_count: int = 0, consts: Sequence[Any] = ()) -> Self:
        """Return a view of `graph`, whose first `const_count` inputs are the `constvars`."""
        jaxpr = cls(
            graph.inputs[:const_count], graph.inputs[const_count:],
            map(convert_atom, graph.outputs), consts=consts,
            effects=HOST_EFFECTS if graph.effectful else no_effects,
        )  # fmt: skip
        del jaxpr.eqns
        jaxpr._graph, jaxpr._exported_parts = graph, jaxpr._list_parts()
        return jaxpr

    @functools.cached_property
    def eqns(self) -> list[JaxprEqn]:
        assert self._graph is not None and self._exported_parts is not None
        equations: list[JaxprEqn] = hooks.load_exporter().export_graph(self._graph)
        self._exported_parts = self._exported_parts + _list_equation_parts(equations)
        return equations

    def _list_parts(self) -> list[Any]:
        """Return every object that in-place modification of this jaxpr could replace."""
        return [*self.all_invars, *self.outvars, *_list_equation_parts(vars(self).get("eqns", ()))]

    def get_graph(self) -> Graph | None:
        """Return the graph that this jaxpr is a view of, or None if they may differ."""
        parts, exported_parts = self._list_parts(), self._exported_parts
        if exported_parts is None or len(parts) != len(exported_parts):
            return None
        is_unmodified = all(map(operator.is_, parts, exported_parts)) and all(
            jaxpr.get_graph() for part in parts for jaxpr in _list_jaxprs(part)
        )
        return self._graph if is_unmodified else None

    def stage_graph(self) -> tuple[Graph, list[Array]]:
        """Return an equivalent graph, and the constants that are its leading inputs."""
        if graph := self.get_graph():
            return graph, list(map(as_array, self.consts))
        return trace_graph(jaxpr_as_fun(self), self.in_avals)

    @property
    def jaxpr(self) -> Self:
        return self

    @property
    def literals(self) -> list[Any]:
        return self.consts

    @property
    def num_consts(self) -> int:
        return len(self.constvars)

    @property
    def all_invars(self) -> list[Var]:
        return [*self.constvars, *self.invars]

    @property
    def in_avals(self) -> list[ArrayType]:
        return [var.aval for var in self.invars]

    @property
    def out_avals(self) -> list[ArrayType]:
        return [atom.aval for atom in self.outvars]

    def with_consts(self, consts: Iterable[Any]) -> "Jaxpr":
        return Jaxpr(self, list(consts))

    def map_jaxpr(self, f: Function) -> "Jaxpr":
        return Jaxpr(f(self), self.consts)

    def replace(self, *, jaxpr: "Jaxpr | None" = None, **changes: Any) -> "Jaxpr":
        """Return a copy of `jaxpr` (by default, of this one) with `changes` to its attributes."""
        names = "constvars", "invars", "outvars", "eqns", "effects", "debug_info", "is_high"
        attributes: dict[str, Any] = {name: getattr(jaxpr or self, name) for name in names}
        attributes["consts"] = self.consts
        return Jaxpr(**attributes | changes)


def convert_atom(atom: graphs.Atom) -> Atom:
    """Return the jaxpr atom for the graph atom `atom`."""
    return atom if isinstance(atom, Var) else Literal(atom.array, atom.aval)


def _list_equation_parts(equations: Iterable[JaxprEqn]) -> list[Any]:
    return [
        part
        for equation in equations
        for part in (
            equation.primitive, *equation.invars, *equation.outvars, *equation.params.values()
        )
    ]  # fmt: skip


def _list_jaxprs(value: Any) -> list[Jaxpr]:
    return [x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, Jaxpr)]


def jaxprs_in_params(params: dict[str, Any]) -> Iterator[Jaxpr]:
    """Yield the jaxprs among the values of `params`."""
    for value in params.values():
        yield from _list_jaxprs(value)


def subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yield the jaxprs in the parameters of the equations of `jaxpr`, not recursively."""
    for equation in jaxpr.eqns:
        yield from jaxprs_in_params(equation.params)


def convert_arguments(args: Sequence[Any], expected_types: Sequence[ArrayType]) -> list[Array]:
    """Return `args` as arrays of `expected_types`. Only their weak types may differ."""
    arrays = [as_array(x, "eval_jaxpr") for x in args]
    if len(arrays) != len(expected_types) or not all(
        x.aval.matches(t) for x, t in zip(arrays, expected_types)
    ):
        raise make_error(
            TypeError,
            "eval_jaxpr needs constants and arguments like those that were traced.",
            ("traced", expected_types),
            ("given", [x.aval for x in arrays]),
        )
    if isinstance(tracing.trace, InterceptingTrace):  # It must not see additional operations.
        return arrays
    return list(map(convert_to_aval, arrays, expected_types))


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[ArrayLike], *args: ArrayLike) -> list[Array]:
    """Apply the equations of `jaxpr`, under whichever transforms are in progress."""
    jaxpr = jaxpr.jaxpr
    arrays = convert_arguments([*consts, *args], [var.aval for var in jaxpr.all_invars])
    if graph := jaxpr.get_graph():
        return graph(*arrays)
    values: dict[Atom, Array] = dict(zip(jaxpr.all_invars, arrays))
    read = lambda atom: as_array(atom.val) if isinstance(atom, Literal) else values[atom]
    for equation in jaxpr.eqns:
        primitive = equation.primitive
        params = primitive.get_bind_params(equation.params)
        outs = primitive.bind(*map(read, equation.invars), **params)
        values.update(zip(equation.outvars, outs if primitive.multiple_results else [outs]))
    return list(map(read, jaxpr.outvars))


def jaxpr_as_fun(closed_jaxpr: Jaxpr) -> Function:
    """Return `closed_jaxpr` as a function of flat arguments."""
    return functools.partial(eval_jaxpr, closed_jaxpr, closed_jaxpr.consts)


def dce_jaxpr(jaxpr: Jaxpr, used_outputs: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Return `jaxpr` pruned to `used_outputs`, and a mask of the `invars` that remain."""
    if len(used_outputs) != len(jaxpr.outvars):
        raise make_error(
            ValueError,
            f"dce_jaxpr got {len(used_outputs)} used_outputs for {len(jaxpr.outvars)} outvars.",
            fix="Pass one for each. The last outvars are the new values of any written refs.",
        )
    count = len(jaxpr.constvars)
    evaluate = lambda *xs: eval_jaxpr(jaxpr, xs[:count], *xs[count:])
    graph = jaxpr.get_graph() or trace_closed(evaluate, [var.aval for var in jaxpr.all_invars])
    graph, used_inputs = prune_graph(graph, tuple(used_outputs))
    graph = filter_inputs(graph, [True] * count + used_inputs[count:])
    return Jaxpr.from_graph(graph, count, jaxpr.consts), used_inputs[count:]


@functools.wraps(abstract_eval.make_jaxpr, assigned=["__doc__"])
def make_jaxpr(fun: Function, *options: Any, **named_options: Any) -> Function:
    trace_to_graph = abstract_eval.make_jaxpr(fun, *options, **named_options)

    @wraps_function(fun)
    def trace_to_jaxpr(*args: Any, **kwargs: Any) -> Any:
        result = trace_to_graph(*args, **kwargs)
        if isinstance(result, tuple):
            return _get_jaxpr(result[0]), result[1]
        return _get_jaxpr(result)

    trace_to_jaxpr.__module__ = "jax"
    for attribute in "__name__", "__qualname__":
        setattr(trace_to_jaxpr, attribute, f"make_jaxpr({getattr(trace_to_jaxpr, attribute)})")
    return trace_to_jaxpr


def _get_jaxpr(closed: abstract_eval.ClosedGraph) -> Jaxpr:
    if "_jaxpr" not in vars(closed):
        vars(closed)["_jaxpr"] = Jaxpr.from_graph(closed.graph, len(closed.consts), closed.consts)
    return vars(closed)["_jaxpr"]  # type: ignore[no-any-return]


JAX_PROPERTIES: dict[tuple[type, str], Any] = {
    (abstract_eval.ClosedGraph, "jaxpr"): property(_get_jaxpr),
    **{
        (abstract_eval.ClosedGraph, name): property(operator.attrgetter(f"jaxpr.{name}"))
        for name in ("constvars", "effects", "eqns", "invars", "literals", "outvars")
    },
}
"""The attributes that the importer adds to pullback's classes to match JAX's."""
