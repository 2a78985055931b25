"""Taylor-mode differentiation: propagating truncated power series through a function."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback.control.call import Call
from pullback.control.checkpoint import Checkpoint
from pullback.core import dtypes, tree
from pullback.core.array import get_aval
from pullback.core.errors import make_error
from pullback.core.graph import Atom, Graph, Var
from pullback.core.primitive import Linear, Primitive, Tangent
from pullback.core.source_info import inherited
from pullback.core.staging import trace_closed, trace_graph
from pullback.core.tracing import source_info_scope
from pullback.core.tree import PyTree
from pullback.interpreters.jvp import jvp, jvp_graph
from pullback.primitives.arithmetic import add, div, maximum, minimum, mul, neg, sub
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Select, accumulate, convert
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import broadcast_to, instantiate_zeros
from pullback.primitives.slices import Concatenate
from pullback.primitives.transcendental import cos, sin
from pullback.transforms.arguments import FlattenedFunction, as_arrays, describe_transform

__all__ = ["jet"]

type Series = list[Any]
"""The coefficients of 1, t, t**2 and so on. Any but the first may be None, a symbolic zero."""


def jet(
    fun: Callable[..., PyTree],
    primals: Sequence[Any],
    series: Sequence[Sequence[Any]],
    factorial_scaled: bool = True,
) -> tuple[PyTree, PyTree]:
    """Return `fun(*primals)`, and for each of its leaves a list of derivatives of orders 1 to K.

    Argument i follows a curve through the array `primals[i]`, whose first K derivatives are
    `series[i]`. Unless `factorial_scaled`, both series hold Taylor coefficients instead.
    """
    description, orders = describe_transform("jet", fun), [len(terms) for terms in series]
    if len(primals) != len(series) or len(set(orders)) != 1:
        message = (
            f"{description} requires `series` to have one sequence for each of the "
            f"{len(primals)} `primals`, all of one length, but their lengths are {orders}."
        )
        raise make_error(ValueError, message)
    scales = [float(math.factorial(k + 1)) if factorial_scaled else 1.0 for k in range(orders[0])]
    inputs = [_make_series(x, terms, scales, description) for x, terms in zip(primals, series)]
    flat = FlattenedFunction(fun, tree.structure((0,) * len(inputs)), description)
    graph, captured = trace_graph(flat, [x[0].aval for x in inputs], description)
    constants = [[x, *[None] * len(scales)] for x in captured]
    outs = _propagate_graph(graph, [*constants, *inputs], len(scales))
    out_terms = [
        [instantiate_zeros(_scale(term, scale), y.aval) for term, scale in zip(terms, scales)]
        for y, *terms in outs
    ]
    return flat.out_tree.unflatten([y[0] for y in outs]), flat.out_tree.unflatten(out_terms)


def _make_series(
    primal: Any, terms: Sequence[Any], scales: Sequence[float], description: str
) -> Series:
    x, *arrays = as_arrays(
        [primal, *terms], description, lambda: [("primals", primal), ("series", terms)]
    )
    if not dtypes.is_inexact(x.dtype):
        if any(dtypes.is_inexact(term.dtype) for term in arrays):
            message = f"{description} cannot differentiate with respect to {get_aval(x)}."
            raise make_error(TypeError, message, fix="Convert that element of `primals` to float.")
        return [x, *[None] * len(terms)]
    arrays = [broadcast_to(convert(term, x.dtype), x.shape) for term in arrays]
    return [x, *[_scale(term, 1 / scale) for term, scale in zip(arrays, scales)]]


def _scale(term: Tangent, factor: float) -> Tangent:
    return term if term is None or factor == 1 else term * factor


def _sum_terms(terms: Iterable[Tangent]) -> Tangent:
    nonzero = [term for term in terms if term is not None]
    return functools.reduce(add, nonzero) if nonzero else None


def _convolve(product: Primitive, a: Series, b: Series, k: int) -> Tangent:
    """Return coefficient `k` of the bilinear `product`. Missing coefficients count as zero."""
    pairs = ((x, b[k - i]) for i, x in enumerate(a[: k + 1]) if k - i < len(b))
    return _sum_terms(product(x, y) for x, y in pairs if x is not None and y is not None)


def _differentiate(x: Series) -> Series:
    return [_scale(term, k) for k, term in enumerate(x[1:], 1)]


def _propagate_graph(graph: Graph, args: Sequence[Series], order: int) -> list[Series]:
    env: dict[Atom, Series] = dict(zip(graph.inputs, args, strict=True))
    read = lambda atom: env[atom] if type(atom) is Var else [atom.array, *[None] * order]
    with source_info_scope():
        for node in graph.nodes:
            inherited.source = node.source
            outs = _propagate_series(node.primitive, list(map(read, node.inputs)), order)
            env.update(zip(node.outputs, outs, strict=True))
    return list(map(read, graph.outputs))


def _propagate_series(op: Primitive, args: Sequence[Series], order: int) -> list[Series]:
    """Return the series of each result of `op`."""
    primals = [x[0] for x in args]
    if all(term is None for x in args for term in x[1:]):
        return [[y, *[None] * order] for y in op.bind(*primals)]
    if isinstance(op, Call) and type(op) in (Call, Checkpoint):
        return _propagate_graph(op.graph, args, order)
    if op is mul or isinstance(op, Contract):
        return [[_convolve(op, args[0], args[1], k) for k in range(order + 1)]]
    if op is div:
        return [_propagate_division(*args)]
    if op in (sin, cos):
        return [_propagate_sin_cos(args[0])[op is cos]]
    if _is_piecewise_linear(op):
        terms = [jvp(op.bind, primals, [x[k] for x in args])[1][0] for k in range(1, order + 1)]
        return [[op(*primals), *terms]]
    return _propagate_through_jvp(op, args, order)


def _is_piecewise_linear(op: Primitive) -> bool:
    if isinstance(op, Reduce | Cumulative):
        return op.op in ("add", "max", "min")
    is_arithmetic = op in (add, sub, neg, accumulate, maximum, minimum)
    return is_arithmetic or isinstance(op, Linear | Select | Convert | Concatenate)


def _propagate_division(a: Series, b: Series) -> Series:
    """Solve y * b = a for one coefficient of y at a time."""
    y = [div(a[0], b[0])]
    for k in range(1, len(a)):
        remainder = _sum_terms([a[k], _scale(_convolve(mul, y, b, k), -1)])
        y.append(remainder if remainder is None else div(remainder, b[0]))  # type: ignore[arg-type]
    return y


def _propagate_sin_cos(x: Series) -> tuple[Series, Series]:
    """Integrate s' = c x' and c' = -s x' together."""
    dx, s, c = _differentiate(x), list[Any]([sin(x[0])]), list[Any]([cos(x[0])])
    for k in range(1, len(x)):
        s.append(_scale(_convolve(mul, dx, c, k - 1), 1 / k))
        c.append(_scale(_convolve(mul, dx, s, k - 1), -1 / k))
    return s, c


def _propagate_through_jvp(op: Primitive, args: Sequence[Series], order: int) -> list[Series]:
    """Integrate y' = jvp(op)(x, x'), whose series is needed only to `order - 1`.

    The cost is polynomial in `order` if the JVP rule has one primitive without a Taylor rule, as
    for exp and tanh. Otherwise it is exponential, like that of nested `jvp`.
    """
    nonzero = tuple(any(term is not None for term in x[1:]) for x in args)
    graph, out_nonzero = jvp_graph(trace_closed(op.bind, [x[0].aval for x in args]), nonzero)
    tangents = [_differentiate(x) for x, is_nonzero in zip(args, nonzero) if is_nonzero]
    for dx, aval in zip(tangents, graph.in_types[len(args) :]):
        dx[0] = instantiate_zeros(dx[0], aval)
    outs = _propagate_graph(graph, [*[x[:-1] for x in args], *tangents], order - 1)
    out_tangents = iter(outs[len(out_nonzero) :])
    derivatives = [next(out_tangents) if flag else [None] * order for flag in out_nonzero]
    return [
        [y[0], *[_scale(term, 1 / k) for k, term in enumerate(dy, 1)]]
        for y, dy in zip(outs, derivatives)
    ]
