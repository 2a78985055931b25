"""`linear_call`: a linear function with a user-defined transpose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, as_array, get_aval
from pullback.core.errors import make_error
from pullback.core.primitive import Dim
from pullback.core.staging import trace_graph
from pullback.core.tree import PyTree
from pullback.core.types import ArrayType
from pullback.extend import ad, batching, lowering
from pullback.extend.core import Primitive
from pullback.transforms.arguments import FlattenedFunction, Function
from pullback.transforms.derivatives import jvp
from pullback.transforms.vmap import vmap

type FlatFunction = Callable[[list[Array], list[Array]], list[Array]]


@dataclass(frozen=True)
class _LinearPair:
    """A function of (residuals, linear operands), and its transpose in the linear operands."""

    forward: FlatFunction
    transposed: FlatFunction
    residual_count: int

    def split_operands(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(operands[: self.residual_count]), list(operands[self.residual_count :])


def linear_call(
    fun: Function, fun_transpose: Function, residual_args: PyTree, linear_args: PyTree
) -> PyTree:
    """Return `fun(residual_args, linear_args)`. Its transpose is a call of `fun_transpose`."""
    (residuals, residual_tree), (xs, in_tree) = map(tree.flatten, (residual_args, linear_args))
    residual_types, in_types = list(map(get_aval, residuals)), list(map(get_aval, xs))

    def trace_function(f: Function, linear_tree: Any, linear_types: list[ArrayType]) -> Any:
        arguments_tree = tree.make_tuple_treedef([residual_tree, linear_tree])
        flat_function = FlattenedFunction(f, arguments_tree, "linear_call")
        graph, captured = trace_graph(flat_function, [*residual_types, *linear_types])
        return graph, captured, flat_function.out_tree

    graph, captured, out_tree = trace_function(fun, in_tree, in_types)
    transposed_graph, transposed_captured, transposed_tree = trace_function(
        fun_transpose, out_tree, graph.out_types
    )
    if transposed_tree != in_tree:
        message = f"fun_transpose returns {transposed_tree}, but linear_args is {in_tree}."
        raise make_error(TypeError, message)
    # The residual operands are `captured`, `transposed_captured` and `residuals`, in that order.
    middle, end = len(captured), len(captured) + len(transposed_captured)
    pair = _LinearPair(
        lambda values, xs: list(graph(*values[:middle], *values[end:], *xs)),
        lambda values, cts: list(transposed_graph(*values[middle:], *cts)),
        end + len(residuals),
    )
    operands = [*captured, *transposed_captured, *residuals, *xs]
    return out_tree.unflatten(_linear_call_p.bind(*operands, pair=pair))


def _evaluate(*operands: Array, pair: _LinearPair) -> list[Array]:
    return pair.forward(*pair.split_operands(operands))


def _compute_types(*types: ArrayType, pair: _LinearPair) -> list[ArrayType]:
    return trace_graph(lambda *operands: _evaluate(*operands, pair=pair), types)[0].out_types


def _compute_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, pair: _LinearPair) -> Any:
    (residuals, xs), (d_residuals, dxs) = map(pair.split_operands, (primals, tangents))
    terms = []
    if any(type(dx) is not ad.Zero for dx in dxs):
        terms.append(_linear_call_p.bind(*residuals, *map(ad.instantiate_zeros, dxs), pair=pair))
    if any(type(dx) is not ad.Zero for dx in d_residuals):
        d_residuals = list(map(ad.instantiate_zeros, d_residuals))
        terms.append(jvp(lambda values: pair.forward(values, xs), [residuals], [d_residuals])[1])
    out_tangents = [sum(others, first) for first, *others in zip(*terms)]
    return _linear_call_p.bind(*primals, pair=pair), out_tangents


def _transpose(cts: Sequence[Any], *operands: Any, pair: _LinearPair) -> list[Any]:
    transposed_pair = _LinearPair(pair.transposed, pair.forward, pair.residual_count)
    residuals, cts = operands[: pair.residual_count], list(map(ad.instantiate_zeros, cts))
    in_cts = _linear_call_p.bind(*residuals, *cts, pair=transposed_pair)
    return [*[None] * len(residuals), *in_cts]


def _batch(operands: Sequence[Array], dims: Sequence[Dim], *, pair: _LinearPair) -> Any:
    size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
    (residuals, xs), (residual_dims, x_dims) = map(pair.split_operands, (operands, dims))
    xs = [batching.bdim_at_front(as_array(x), dim, size) for x, dim in zip(xs, x_dims)]
    forward, transposed = (vmap(f, (residual_dims, 0)) for f in (pair.forward, pair.transposed))
    batched_pair = _LinearPair(forward, transposed, pair.residual_count)
    outs = _linear_call_p.bind(*residuals, *xs, pair=batched_pair)
    return outs, [0] * len(outs)


_linear_call_p = Primitive("linear_call")
_linear_call_p.multiple_results = True
_linear_call_p.def_impl(_evaluate)
_linear_call_p.def_abstract_eval(_compute_types)
lowering.register_lowering(_linear_call_p, lowering.lower_fun(_evaluate))
ad.primitive_jvps[_linear_call_p] = _compute_jvp
ad.primitive_transposes[_linear_call_p] = _transpose
batching.primitive_batchers[_linear_call_p] = _batch
