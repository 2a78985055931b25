"""Primitives that hold jaxprs: calls, loops, branches and rematerialization."""

import enum
from collections.abc import Sequence
from typing import Any

from pullback import lax
from pullback.compat import flattree
from pullback.compat.jaxprs import Jaxpr, convert_arguments, jaxpr_as_fun
from pullback.compat.primitives.base import (
    PRIMITIVES,
    JaxPrimitive,
    define_primitive,
    export_rule,
    get_subjaxpr,
)
from pullback.compiler.rewrites.guards import Guard
from pullback.compiler.rewrites.materialize import Materialize
from pullback.control.batch_masking import MaxTripCount
from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.checkpoint import Checkpoint
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.graph import Graph, filter_inputs, memoize_on_graph, prune_graph
from pullback.core.tracing import EAGER, tracing
from pullback.core.tuples import partition
from pullback.core.types import ArrayType
from pullback.interpreters.transposition import transpose
from pullback.transforms.checkpoint import checkpoint
from pullback.transforms.symbolic_zeros import UndefinedPrimal, is_zero


class Inline(enum.Enum):
    """When a nested `jit` is inlined. pullback's compiler inlines all of them."""

    JAX_EARLY = "jax_early"
    JAX_LATE = "jax_late"
    XLA_EARLY = "xla_early"
    XLA_LATE = "xla_late"
    AUTO = "auto"


def _apply_jit(*args: Array, jaxpr: Jaxpr, name: str = "", **compiler_hints: Any) -> Any:
    if tracing.trace is EAGER:
        return jaxpr_as_fun(jaxpr)(*args)
    graph, consts = jaxpr.stage_graph()
    operands = convert_arguments([*consts, *args], graph.in_types)
    return Call(graph, function_name=name).bind(*operands)


def _apply_call(*args: Array, call_jaxpr: Jaxpr, **params: Any) -> Any:
    return _apply_jit(*args, jaxpr=call_jaxpr)


def _apply_remat(
    *args: Array, jaxpr: Jaxpr, prevent_cse: Any = True, differentiated: bool = False,
    policy: Any = None,
) -> Any:  # fmt: skip
    return checkpoint(jaxpr_as_fun(jaxpr), prevent_cse=prevent_cse, policy=policy)(*args)


def _apply_cond(index: Array, *args: Array, branches: Sequence[Jaxpr]) -> Any:
    return lax.switch(index, list(map(jaxpr_as_fun, branches)), *args)


def _apply_while(
    *args: Array, cond_nconsts: int, cond_jaxpr: Jaxpr, body_nconsts: int, body_jaxpr: Jaxpr
) -> Any:
    const_count = cond_nconsts + body_nconsts
    return lax.while_loop(
        lambda carry: jaxpr_as_fun(cond_jaxpr)(*args[:cond_nconsts], *carry)[0],
        lambda carry: jaxpr_as_fun(body_jaxpr)(*args[cond_nconsts:const_count], *carry),
        list(args[const_count:]),
    )


def _apply_scan(
    *args: Array, jaxpr: Jaxpr, length: int, reverse: bool, ft_in: flattree.FlatTree,
    ft_out: Any = None, unroll: int = 1,
) -> Any:  # fmt: skip
    consts, initial_carry, xs = (group.vals for group in ft_in.update(args).unpack())

    def run_step(carry: list[Array], x: list[Array]) -> Any:
        outs = jaxpr_as_fun(jaxpr)(*consts, *carry, *x)
        return outs[: len(carry)], outs[len(carry) :]

    carry, ys = lax.scan(run_step, initial_carry, xs, length, reverse, unroll)
    return [*carry, *ys]


def _infer_scan_types(*_: Any, jaxpr: Jaxpr, length: int, ft_in: Any, **params: Any) -> Any:
    count, types = len(ft_in.unpack()[1]), jaxpr.out_avals
    return types[:count] + [row.with_shape((length, *row.shape)) for row in types[count:]]


def _define_higher_order(
    key: str, apply: Any, parameter: str, name: str | None = None
) -> JaxPrimitive:
    """Define a primitive whose results have the types of the (first) jaxpr in `parameter`."""

    def infer_types(*_: ArrayType, **params: Any) -> Any:
        value = params[parameter]
        return (value if isinstance(value, Jaxpr) else value[0]).out_avals

    return define_primitive(key, apply, name=name, multiple_results=True, infer_types=infer_types)


jit_p = _define_higher_order("jit", _apply_jit, "jaxpr")
remat_p = _define_higher_order("remat", _apply_remat, "jaxpr", "remat2")
cond_p = _define_higher_order("cond", _apply_cond, "branches")
while_p = _define_higher_order("while", _apply_while, "body_jaxpr")
PRIMITIVES["closed_call"] = _define_higher_order("call", _apply_call, "call_jaxpr", "eval_jaxpr")
scan_p = define_primitive("scan", _apply_scan, multiple_results=True, infer_types=_infer_scan_types)


def create_call_primitive(name: str, inline_jax_late: bool = False) -> JaxPrimitive:
    """Return a new primitive that evaluates its parameter `call_jaxpr`."""
    return JaxPrimitive(name, _apply_call, multiple_results=True)


def register_call_primitive_rules(
    prim: Any, name: str, transpose_rule: Any = None, inline_jax_late: bool = False
) -> None:
    """Make `prim` evaluate its parameter `call_jaxpr`, under every transform."""
    if transpose_rule not in (None, eval_jaxpr_transpose):
        message = f"The call primitive {name} cannot have a custom transpose_rule."
        raise make_error(NotImplementedError, message)
    prim.multiple_results = True
    prim.bind = prim.impl = create_call_primitive(name).impl


def eval_jaxpr_transpose(prim: Any, ct: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    """Return the cotangents of the `UndefinedPrimal`s among `args`, and None for the others."""
    graph, consts = call_jaxpr.stage_graph()
    operands = [x.aval if type(x) is UndefinedPrimal else as_array(x) for x in (*consts, *args)]
    cts = [None if is_zero(x) else as_array(x) for x in ct]
    return transpose(graph, operands, cts)[len(consts) :]


jit_p.printed_params = "name", "jaxpr"


def bind_jit(name: str, jaxpr: Jaxpr, *args: Array) -> Any:
    """Bind a call of `jaxpr`, as the function `name`."""
    per_input, per_output = (None,) * len(args), (None,) * len(jaxpr.outvars)
    return jit_p.bind(
        *args, jaxpr=jaxpr, in_shardings=per_input, out_shardings=per_output, in_layouts=per_input,
        out_layouts=per_output, donated_invars=(False,) * len(args), ctx_mesh=None, name=name,
        keep_unused=False, inline=Inline.AUTO, compiler_options_kvs=(),
    )  # fmt: skip


@export_rule(Call)
def _export_call(op: Call, *args: Array) -> Any:
    return bind_jit(op.function_name, get_subjaxpr(op.graph), *args)


@export_rule(Checkpoint)
def _export_checkpoint(op: Checkpoint, *args: Array) -> Any:
    return remat_p.bind(
        *args, jaxpr=get_subjaxpr(op.graph), prevent_cse=op.prevent_cse,
        differentiated=op.repeats, policy=op.policy,
    )  # fmt: skip


@export_rule(Materialize, MaxTripCount)
def _export_identity(op: Materialize | MaxTripCount, x: Array) -> Array:
    return x


@export_rule(Switch, Guard)
def _export_switch(op: Switch, *args: Array) -> Any:
    return cond_p.bind(*args, branches=tuple(map(get_subjaxpr, op.branches)))


@export_rule(Scan)
def _export_scan(op: Scan, *args: Array) -> Any:
    in_counts = op.constant_count, op.carry_count, len(args) - op.constant_count - op.carry_count
    out_counts = op.carry_count, len(op.body.outputs) - op.carry_count
    ft_in, ft_out = (flattree.pack(map(flattree.nones, x)) for x in (in_counts, out_counts))
    return scan_p.bind(
        *args, reverse=op.reverse, length=op.length, jaxpr=get_subjaxpr(op.body), ft_in=ft_in,
        ft_out=ft_out, unroll=1,
    )  # fmt: skip


@memoize_on_graph
def _remove_unused_constants(graph: Graph, count: int) -> tuple[Jaxpr, list[bool]]:
    """Return `graph` without the unused ones of its first `count` inputs, and their used flags."""
    graph, is_used = prune_graph(graph, (True,) * len(graph.outputs))
    is_kept = is_used[:count] + [True] * (len(is_used) - count)
    return get_subjaxpr(filter_inputs(graph, is_kept)), is_used[:count]


@export_rule(While)
def _export_while(op: While, *args: Array) -> Any:
    count = op.constant_count
    if op.trip_count is not None and not op.is_batch_masked:  # Only a scan can be transposed.
        return _export_scan(Scan(op.body, op.trip_count, count, len(args) - count), *args)
    cond_jaxpr, cond_flags = _remove_unused_constants(op.condition, count)
    body_jaxpr, body_flags = _remove_unused_constants(op.body, count)
    return while_p.bind(
        *partition(cond_flags, args[:count])[1], *partition(body_flags, args[:count])[1],
        *args[count:], cond_nconsts=sum(cond_flags), cond_jaxpr=cond_jaxpr,
        body_nconsts=sum(body_flags), body_jaxpr=body_jaxpr,
    )  # fmt: skip
