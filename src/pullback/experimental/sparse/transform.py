"""`sparsify`, which traces a function on dense types and interprets its graph on sparse arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pullback import lax, tree_util
from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.custom_derivatives import CustomDerivative
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.graph import Atom, Graph, Literal, Node
from pullback.core.staging import trace_graph
from pullback.experimental.sparse.base import JAXSparse, is_sparse, replace_data
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.creation import empty
from pullback.experimental.sparse.layout import bcoo_update_layout
from pullback.experimental.sparse.rules import apply_first_order
from pullback.primitives.elementwise import Convert, Select
from pullback.primitives.shapes import Broadcast, Reshape
from pullback.transforms.custom_derivatives import custom_jvp


@custom_jvp
def _forbid_derivative(data: Array) -> Array:
    return data


@_forbid_derivative.defjvp
def _raise_derivative_error(primals: Any, tangents: Any) -> NoReturn:
    raise make_error(
        NotImplementedError,
        "sparsify cannot apply a custom derivative rule to a sparse operand.",
        fix="Apply the function to the array's .data, or convert the array with .todense().",
    )


def _find_zero_atoms(graph: Graph) -> set[Atom]:
    """Return the atoms of `graph` that are a literal 0, possibly broadcast or converted."""
    atoms = set[Atom]()
    for node in graph.nodes:
        atoms.update(x for x in node.inputs if isinstance(x, Literal) and not x.array.values)
        if isinstance(node.primitive, Broadcast | Convert | Reshape) and node.inputs[0] in atoms:
            atoms.update(node.outputs)
    return atoms


def _clear_flags(values: Sequence[Any]) -> list[Any]:
    """Reset the static flags, which must agree between branches and between loop iterations."""
    return [BCOO((x.data, x.indices), shape=x.shape) if is_sparse(x) else x for x in values]


def _apply_scan(scan: Scan, args: Sequence[Any]) -> list[Any]:
    constants, carry, xs = scan.loop_body.split_operands(args)

    def step(carry: Sequence[Any], slices: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs = _clear_flags(evaluate_graph(scan.body, [*constants, *carry, *slices]))
        return outputs[: scan.carry_count], outputs[scan.carry_count :]

    xs = [bcoo_update_layout(x, n_batch=max(x.n_batch, 1)) if is_sparse(x) else x for x in xs]
    carry, ys = lax.scan(step, _clear_flags(carry), xs, scan.length, scan.reverse)
    return [*carry, *ys]


def _apply_while(loop: While, args: Sequence[Any]) -> Sequence[Any]:
    constants, carry, _ = loop.loop_body.split_operands(args)
    results: Sequence[Any] = lax.while_loop(
        lambda carry: evaluate_graph(loop.condition, [*constants, *carry])[0],
        lambda carry: _clear_flags(evaluate_graph(loop.body, [*constants, *carry])),
        _clear_flags(carry),
    )
    return results


def _apply_switch(switch: Switch, args: Sequence[Any]) -> Sequence[Any]:
    def evaluate_branch(graph: Graph) -> list[Any]:
        return _clear_flags(evaluate_graph(graph, args[1:]))

    branches = [functools.partial(evaluate_branch, graph) for graph in switch.branches]
    results: Sequence[Any] = lax.switch(args[0], branches)
    return results


def evaluate_graph(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of `graph` for `inputs`, each of which is a dense or a BCOO array."""
    zero_atoms = _find_zero_atoms(graph)

    def apply_node(node: Node, args: list[Any]) -> Sequence[Any]:
        if not (mat := [x for x in args if is_sparse(x)]):
            return node.primitive.bind(*args)
        match node.primitive:
            case CustomDerivative(graph=body):
                args = [
                    replace_data(x, _forbid_derivative(x.data)) if is_sparse(x) else x for x in args
                ]
                return evaluate_graph(body, args)
            case Call(graph=body):
                return evaluate_graph(body, args)
            case Scan() as scan:
                return _apply_scan(scan, args)
            case While() as loop:
                return _apply_while(loop, args)
            case Switch() as switch:
                return _apply_switch(switch, args)
            case Select():
                layout = {"n_batch": mat[0].n_batch, "n_dense": mat[0].n_dense}
                args = [
                    empty(node.outputs[0].aval.shape, x.dtype, **layout)
                    if atom in zero_atoms
                    else x
                    for x, atom in zip(args, node.inputs)
                ]
        return [apply_first_order(node, args)]

    return graph.interpret(inputs, apply_node)


def sparsify(f: Callable[..., Any], use_tracer: bool = False) -> Callable[..., Any]:
    """Make `f`, a function of dense arrays, accept sparse arrays.

    Operations that preserve zeros give sparse results. These have the format of the sparse
    arguments if they share one that fits, and are otherwise BCOO. Both values of `use_tracer`,
    which selects between equivalent implementations in JAX, give the same results.
    """

    @functools.wraps(f)
    def call_sparse(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_util.tree_flatten((args, kwargs), is_sparse)
        operands: list[JAXSparse] = list(filter(is_sparse, leaves))
        results: list[Any] = []

        def call_dense(*tracers: Array) -> list[Array]:
            remaining = iter(tracers)
            args, kwargs = structure.unflatten(
                [next(remaining) if is_sparse(x) else x for x in leaves]
            )
            results.extend(tree_util.tree_flatten(f(*args, **kwargs)))
            return [y for y in results[0] if isinstance(y, Array)]

        types = [x.data.aval.with_shape(x.shape) for x in operands]
        description = f"sparsify({getattr(f, '__name__', 'function')})"
        graph, captured = trace_graph(call_dense, types, description)
        outputs = evaluate_graph(graph, [*captured, *(x.to_bcoo() for x in operands)])
        formats: set[type[JAXSparse]] = {type(x) for x in operands}
        if len(formats) == 1 and (cls := formats.pop()) is not BCOO:
            outputs = [
                cls.from_bcoo(y) if is_sparse(y) and cls._can_represent(y) else y for y in outputs
            ]
        (result_leaves, result_structure), remaining = results, iter(outputs)
        return result_structure.unflatten(
            [next(remaining) if isinstance(y, Array) else y for y in result_leaves]
        )

    return call_sparse


def bcoo_gather(
    operand: BCOO, start_indices: Array, dimension_numbers: Any, slice_sizes: Sequence[int], *,
    unique_indices: bool = False, indices_are_sorted: bool = False, mode: Any = None,
    fill_value: Any = None,
) -> BCOO:  # fmt: skip
    """The sparse counterpart of `lax.gather`. With `mode="fill"`, `fill_value` must be 0."""
    result = sparsify(lax.gather)(
        operand, start_indices, dimension_numbers, slice_sizes, unique_indices=unique_indices,
        indices_are_sorted=indices_are_sorted, mode=mode or "clip", fill_value=fill_value,
    )  # fmt: skip
    if not isinstance(result, BCOO):
        message = f"bcoo_gather with mode={mode!r} requires fill_value=0, but got {fill_value}."
        raise make_error(NotImplementedError, message)
    return result
