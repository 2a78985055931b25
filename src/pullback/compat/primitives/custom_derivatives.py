"""Primitives for functions that have their own derivative rules.

An equation holds `call_jaxpr` and the rules. `bind` takes flat functions instead, as `subfuns`.
"""

import functools
from collections.abc import Sequence
from typing import Any

from pullback.compat.jaxprs import Jaxpr, jaxpr_as_fun
from pullback.compat.linear_util import wrap_init
from pullback.compat.primitives.base import (
    PRIMITIVES,
    JaxPrimitive,
    define_primitive,
    export_rule,
    get_subjaxpr,
)
from pullback.compat.user_traces import InterceptingTrace
from pullback.control.custom_derivatives import CustomDerivative, Pullback, convert_to_aval
from pullback.core import dtypes
from pullback.core.array import Array, as_array
from pullback.core.primitive import Primitive, Tangent
from pullback.core.staging import trace_closed
from pullback.core.tracing import rewrite_scope
from pullback.core.types import ArrayType
from pullback.primitives.shapes import broadcast_to, zeros
from pullback.transforms.arguments import Function, get_function_name
from pullback.transforms.custom_derivatives import custom_jvp, custom_vjp
from pullback.transforms.derivatives import vjp
from pullback.transforms.symbolic_zeros import SymbolicZero, is_zero

_PRINTED_FUNCTIONS = {"name": "fun", "jvp": "jvp", "fwd": "fwd", "bwd": "bwd"}
"""The attribute of a `custom_jvp` or `custom_vjp` for each label in the text of its equation."""


class _CustomCallPrimitive(JaxPrimitive):
    def __init__(self, name: str, apply: Function, *rule_names: str) -> None:
        super().__init__(name, apply, True, lambda *_, call_jaxpr, **params: call_jaxpr.out_avals)
        self.rule_names = rule_names
        PRIMITIVES[name] = self

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        params = dict(params)
        if "subfuns" not in params:
            fun = wrap_init(jaxpr_as_fun(params.pop("call_jaxpr")))
            params["subfuns"] = fun, *map(params.pop, self.rule_names)
            del params["num_consts"]
        return params

    def summarize_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Show the names of the function and its rules, in place of their wrappers."""
        names = getattr(params.get(self.rule_names[0]), "debug_info", None)
        names = dict(names) if isinstance(names, dict) else {}
        shown = {key: params.get(key) for key in ("call_jaxpr", "symbolic_zeros")}
        return {"name": names.pop("name", None)} | dict(sorted((shown | names).items()))

    def dispatch(self, trace: InterceptingTrace, args: Sequence[Array], params: Any) -> Any:
        return trace.process_custom_call(self, args, params)

    def impl(self, /, *args: Any, **params: Any) -> Any:
        return super().impl(*args, **self.get_bind_params(params))


def _apply_custom_jvp(*args: Array, subfuns: Any, symbolic_zeros: bool) -> Any:
    """Call `fun`, with the rule `jvp(*primals, *tangents) -> (*outs, *out_tangents)`."""
    fun, jvp = subfuns

    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        results = list(jvp.call_wrapped(*primals, *tangents))
        return results[: len(results) // 2], results[len(results) // 2 :]

    function = custom_jvp(lambda *xs: list(fun.call_wrapped(*xs)))
    function.defjvp(compute_jvp, symbolic_zeros=symbolic_zeros)
    return function(*args)


def _apply_custom_vjp(*args: Array, subfuns: Any, out_trees: Any, symbolic_zeros: bool) -> Any:
    """Call `fun`, with the rules `fwd(*args) -> (outs, residuals)` and `bwd(*residuals, *cts)`."""
    fun, fwd, bwd = subfuns
    function = custom_vjp(lambda *xs: list(fun.call_wrapped(*xs)))
    compute_backward = lambda residuals, cts: tuple(bwd.call_wrapped(*residuals, *cts))
    function.defvjp(fwd.call_wrapped, compute_backward, symbolic_zeros=symbolic_zeros)
    return function(*args)


def _apply_custom_lin(*args: Array, num_res: int, bwd: Any, out_avals: Any, **params: Any) -> Any:
    def compute_backward(residuals: Sequence[Array], cts: Sequence[Tangent]) -> list[Tangent]:
        arrays = [zeros(aval) if ct is None else ct for ct, aval in zip(cts, out_avals)]
        return list(map(_as_tangent, bwd.call_wrapped(*residuals, *arrays)))

    return Pullback("custom_lin", compute_backward, num_res, tuple(out_avals)).bind(*args)


custom_jvp_call_p = _CustomCallPrimitive("custom_jvp_call", _apply_custom_jvp, "jvp_jaxpr_fun")
custom_vjp_call_p = _CustomCallPrimitive(
    "custom_vjp_call", _apply_custom_vjp, "fwd_jaxpr_thunk", "bwd"
)
define_primitive("custom_lin", _apply_custom_lin, multiple_results=True)


def _as_tangent(dx: Any) -> Tangent:
    return None if is_zero(dx) or as_array(dx).dtype == dtypes.float0 else as_array(dx)


def _bind_custom_jvp(
    op: Primitive, jaxpr: Jaxpr, args: Sequence[Array], names: dict[str, str]
) -> Any:
    """Bind a call of `jaxpr` that has the derivative of `op`, and is printed with `names`."""

    def compute_jvp(*operands: Any) -> list[Any]:
        count = len(operands) // 2
        primals, tangents = operands[:count], list(map(_as_tangent, operands[count:]))
        out_tangents: Sequence[Tangent]
        if all(dx is None for dx in tangents):
            outs, out_tangents = op.bind(*primals), [None] * len(jaxpr.outvars)
        else:
            outs, out_tangents = map(op.wrap_results, op.jvp(primals, tangents))
        return [
            *outs,
            *[
                SymbolicZero(y.aval.to_tangent_aval()) if dy is None else dy
                for y, dy in zip(outs, out_tangents)
            ],
        ]

    return custom_jvp_call_p.bind(
        *args, call_jaxpr=jaxpr, jvp_jaxpr_fun=wrap_init(compute_jvp, debug_info=names),
        num_consts=0, symbolic_zeros=True,
    )  # fmt: skip


@export_rule(CustomDerivative)
def _export_custom_derivative(op: CustomDerivative, *args: Array) -> Any:
    jaxpr, count = get_subjaxpr(op.graph), len(args)
    custom = getattr(getattr(op.rule, "__self__", None), "custom", None)
    names = {
        label: get_function_name(function)
        for label, attribute in _PRINTED_FUNCTIONS.items()
        if (function := getattr(custom, attribute, None)) is not None
    }
    if not isinstance(custom, custom_vjp):  # A transformed custom_vjp is a JVP rule too.
        return _bind_custom_jvp(op, jaxpr, args, names)

    def compute_backward(*operands: Array) -> Any:
        return vjp(lambda *xs: list(op.bind(*xs)), *operands[:count])[1](list(operands[count:]))

    forward = wrap_init(lambda *xs: (list(op.bind(*xs)), xs), debug_info=names)
    return custom_vjp_call_p.bind(
        *args, call_jaxpr=jaxpr, fwd_jaxpr_thunk=forward, num_consts=0,
        bwd=wrap_init(compute_backward), out_trees=None, symbolic_zeros=False,
    )  # fmt: skip


@functools.lru_cache(1024)
def _trace_decomposition(op: Primitive, *types: ArrayType) -> Jaxpr | None:
    def decompose(*args: Array) -> list[Array]:
        result = op.decompose(*args)
        if result is None:
            return []
        aval = op.abstract_eval(*types)
        return [convert_to_aval(broadcast_to(result, aval.shape), aval)]

    with rewrite_scope():
        graph = trace_closed(decompose, types)
    is_recursive = any(
        node.primitive == op and node.in_types == list(types) for node in graph.nodes
    )
    return get_subjaxpr(graph) if graph.outputs and not is_recursive else None


def bind_decomposition(op: Primitive, *args: Array) -> Any:
    """Bind the decomposition of `op` with the derivative of `op`, or return None if it has none."""
    jaxpr = _trace_decomposition(op, *[x.aval for x in args])
    return jaxpr and _bind_custom_jvp(op, jaxpr, args, {"name": op.name})[0]
