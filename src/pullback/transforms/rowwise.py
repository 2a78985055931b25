"""Derivatives of each example in a batch: `per_example_grad` and `rowwise_jacobian`.

If no row of a function's result depends on another row of its argument, one cotangent can hold a
unit vector in every row at once.
"""

from collections.abc import Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.staging import FlatFunction, trace_graph
from pullback.core.types import ArrayType
from pullback.interpreters.partial_eval import linearize
from pullback.interpreters.transposition import transpose
from pullback.primitives.shapes import broadcast_to, instantiate_zeros, reshape
from pullback.transforms.ad_arguments import ArgnumsFunction, check_output
from pullback.transforms.arguments import (
    Function,
    as_argnums,
    as_positions,
    describe_transform,
    list_named_leaves,
    wraps_function,
)
from pullback.transforms.derivatives import grad
from pullback.transforms.jacobians import make_standard_basis
from pullback.transforms.row_independence import guard_row_independence
from pullback.transforms.vmap import vmap


def per_example_grad(
    loss: Function, has_aux: bool = False, argnums: int | Sequence[int] = 0
) -> Function:
    """Return the gradient of `loss(params, *example)` in `params`, for each example of a batch.

    The arguments at `argnums` are differentiated, and shared by all examples. The others are mapped
    over axis 0, so `loss` sees one example.

    >>> per_example_grad(lambda w, x: w * x)(1.0, pnp.array([2.0, 3.0])).tolist()
    [2.0, 3.0]
    """
    description, selected_argnums = (
        describe_transform("per_example_grad", loss),
        as_argnums(argnums),
    )
    grad_fn = grad(loss, selected_argnums, has_aux)

    @wraps_function(loss)
    def compute_gradients(*args: Any, **kwargs: Any) -> Any:
        shared = as_positions(selected_argnums, len(args), description)
        in_axes = tuple(None if index in shared else 0 for index in range(len(args)))
        if not tree.leaves(([x for x, axis in zip(args, in_axes) if axis == 0], kwargs)):
            fix = "Call it as f(params, inputs, targets), with the examples along axis 0."
            raise make_error(
                TypeError, f"{description} needs a batch besides the shared argument.", fix=fix
            )
        return vmap(grad_fn, in_axes)(*args, **kwargs)

    return compute_gradients


def rowwise_jacobian(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """For a batched `f` from [M, *N] to [M, *K], compute the [M, *K, *N] Jacobians of its rows.

    Pytrees nest as in `compute_jacobian`. If a row of the result depends on another row of a
    differentiated argument, the function raises ValueError.

    >>> rowwise_jacobian(lambda x: x**2)(pnp.array([[1.0], [2.0]])).tolist()
    [[[2.0]], [[4.0]]]
    """
    description, selected_argnums = describe_transform("rowwise_jacobian", f), as_argnums(argnums)

    @wraps_function(f)
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        flat = ArgnumsFunction(f, selected_argnums, args, kwargs, description)
        flat.check_inputs()
        xs, types = flat.primals, [x.aval for x in flat.primals]
        linearized = linearize(flat, xs, description)
        ys, out_tree = linearized.outputs, flat.out_tree
        named_values = [*flat.list_named_arguments(), ("result", out_tree.unflatten(ys))]
        check_row_counts(
            [name for name, _ in list_named_leaves(named_values)], [*xs, *ys], description
        )

        def compute_blocks(output_index: int) -> list[Array]:
            def apply_vjp(ct: Array) -> Sequence[Array]:
                cts = [
                    ct if i == output_index else None
                    for i, is_nonzero in enumerate(linearized.nonzero)
                    if is_nonzero
                ]
                in_cts = transpose(linearized.graph, [*linearized.residuals, *types], cts)
                return list(map(instantiate_zeros, in_cts[len(linearized.residuals) :], types))

            check_output(ys[output_index].aval, description, holomorphic=False)
            return compute_diagonal_blocks(apply_vjp, ys[output_index].aval, description)

        return out_tree.unflatten(
            flat.unflatten_like_arguments(compute_blocks(i)) for i in range(len(ys))
        )

    return compute_jacobian


def check_row_counts(names: Sequence[str], arrays: Sequence[Any], description: str) -> None:
    """Raise ValueError unless all `arrays` have the same size along axis 0."""
    if len({x.shape[:1] for x in arrays}) > 1 or not all(x.shape for x in arrays):
        raise make_error(
            ValueError,
            f"{description} needs one number of rows, along axis 0, in its arguments and results.",
            *[(f"`{name}`", x.aval) for name, x in zip(names, arrays)],
            fix="For an argument that all rows share, use jacobian or per_example_grad.",
        )


def compute_diagonal_blocks(backward: FlatFunction, y: ArrayType, description: str) -> list[Array]:
    """Return the diagonal blocks of a Jacobian, given its VJP `backward` and output type `y`."""
    graph, residuals = trace_graph(backward, [y], description)
    basis = make_standard_basis(y.with_shape(y.shape[1:]))
    basis = guard_row_independence(basis, graph, residuals, description)
    blocks = vmap(lambda row: graph(*residuals, broadcast_to(row, y.shape)), out_axes=1)(basis)
    return [reshape(block, y.shape + block.shape[2:]) for block in blocks]
