"""The class of JAX's primitives, and the tables for both directions of translation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.compat import hooks
from pullback.compat.jaxprs import Effect, Jaxpr, no_effects
from pullback.compat.user_traces import InterceptingTrace
from pullback.core import primitive as core
from pullback.core.array import Array, as_array
from pullback.core.graph import Graph, memoize_on_graph
from pullback.core.staging import StagingTrace
from pullback.core.tracing import tracing, use_trace
from pullback.core.types import ArrayType
from pullback.extend.core import Primitive
from pullback.transforms.arguments import Function

PRIMITIVES: dict[str, "JaxPrimitive"] = {}
"""Each primitive, by the name of its attribute without the suffix `_p`."""
EXPORT_RULES: dict[type, Function] = {}
"""`rule(primitive, *operands)` binds equivalent JAX primitives, or returns None if it cannot."""

_HINTS = "accuracy", "sharding", "out_sharding"
"""Parameters that affect no value here: results are always accurate, and shardings are metadata."""


class JaxPrimitive(Primitive):
    """A primitive that `apply(*operands, **params)` implements, so every transform supports it."""

    printed_params: tuple[str, ...] = ()
    """The parameters that the text of a jaxpr shows, if it does not show all of them."""

    def __init__(
        self, name: str, apply: Function, multiple_results: bool = False,
        infer_types: Function | None = None,
    ) -> None:  # fmt: skip
        super().__init__(name)
        self.apply, self.multiple_results = apply, multiple_results
        self.infer_types = infer_types or self._trace_types
        """Returns the result's type, from the operand types and the parameters."""

    def bind(self, /, *args: Any, **params: Any) -> Any:
        arrays, trace = [as_array(x, self.name) for x in args], tracing.trace
        if isinstance(trace, InterceptingTrace):
            with use_trace(trace.parent):
                return self.dispatch(trace, arrays, params)
        return self.impl(*arrays, **params)

    def dispatch(self, trace: InterceptingTrace, args: Sequence[Array], params: Any) -> Any:
        return trace.process_primitive(self, args, params)

    def impl(self, /, *args: Any, **params: Any) -> Any:
        result = self.apply(*args, **{k: v for k, v in params.items() if k not in _HINTS})
        return list(result) if self.multiple_results else result

    def abstract_eval(self, /, *types: Any, **params: Any) -> tuple[Any, frozenset[Effect]]:
        return self.infer_types(*types, **params), no_effects

    def summarize_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return what the text of a jaxpr shows of `params`, in order."""
        return {name: params[name] for name in self.printed_params or params if name in params}

    def _trace_types(self, /, *types: ArrayType, **params: Any) -> Any:
        with StagingTrace(self.name) as trace:
            result = self.impl(*map(trace.new_input, types), **params)
        return [y.aval for y in result] if self.multiple_results else result.aval

    def __reduce__(self) -> Any:
        keys = [key for key, primitive in PRIMITIVES.items() if primitive is self]
        return (_get_primitive, (keys[0],)) if keys else super().__reduce__()


def _get_primitive(key: str) -> Any:
    hooks.load_exporter()  # It defines every primitive.
    return PRIMITIVES[key]


def define_primitive(
    key: str, apply: Function, *, name: str | None = None, multiple_results: bool = False,
    infer_types: Function | None = None,
) -> JaxPrimitive:  # fmt: skip
    """Define the attribute `<key>_p`, a primitive whose name is `name`, or else `key`."""
    PRIMITIVES[key] = JaxPrimitive(name or key, apply, multiple_results, infer_types)
    return PRIMITIVES[key]


def define_from_module(module: Any, names: str, multiple_results: bool = False) -> None:
    """Define primitives whose parameters are those of the functions `names` of `module`."""
    for name in names.split():
        define_primitive(name, getattr(module, name), multiple_results=multiple_results)


def export_rule[F: Function](*classes: type[core.Primitive]) -> Callable[[F], F]:
    """Return a decorator that registers a function as the export rule of `classes`."""

    def register_rule(rule: F) -> F:
        EXPORT_RULES.update(dict.fromkeys(classes, rule))
        return rule

    return register_rule


@memoize_on_graph
def get_subjaxpr(graph: Graph) -> Jaxpr:
    """Return the jaxpr of `graph`. It is cached, because libraries key their caches by its `id`."""
    return Jaxpr.from_graph(graph)


def bind_opaque(operation: core.Primitive, *args: Array) -> Any:
    """Bind `operation`, which JAX has no primitive for, as the parameter of a generic one."""
    primitive = get_opaque_primitive(operation.name, operation.multiple_results)
    return primitive.bind(*args, operation=operation)


@functools.cache
def get_opaque_primitive(name: str, multiple_results: bool) -> JaxPrimitive:
    def apply(*args: Array, operation: core.Primitive) -> Any:
        return operation.bind(*args) if multiple_results else operation(*args)

    infer_types = lambda *types, operation: operation.abstract_eval(*types)
    return JaxPrimitive(f"pullback_{name}", apply, multiple_results, infer_types)
