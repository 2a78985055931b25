"""Forward and reverse derivatives: `jvp`, `linearize`, `vjp` and `grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes, tree
from pullback.core.array import Array, make_scalar
from pullback.core.devices import colocate_with
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Tangent
from pullback.core.tracing import tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ArrayType, format_shape
from pullback.interpreters import jvp as forward
from pullback.interpreters import partial_eval
from pullback.interpreters.transpose_cache import record_vjp
from pullback.primitives import varying_axes
from pullback.primitives.elementwise import stop_gradient
from pullback.primitives.shapes import instantiate_zeros
from pullback.transforms.abstract_eval import get_array_type
from pullback.transforms.ad_arguments import (
    ArgnumsFunction,
    DifferentiatedFunction,
    check_output,
    mark_derivative,
)
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_argnums,
    check_result_values,
    describe_transform,
    get_function_name,
    wraps_function,
)
from pullback.transforms.jit import jit
from pullback.transforms.linear_map import LinearMap, flatten_tangents, run_backward_pass
from pullback.transforms.partial import Partial
from pullback.transforms.vjp_function import VJPFunction, broadcast_flags


def _get_tangent_types(values: Sequence[Array]) -> tuple[ArrayType, ...]:
    return tuple([x.aval.to_tangent_aval() for x in values])


def jvp(
    fun: Function, primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> Any:
    """Return `fun(*primals)`, its derivative along `tangents`, and its aux if `has_aux`.

    >>> jvp(lambda x: x * x, (3.0,), (1.0,))[1].item()
    6.0
    """
    description = describe_transform("jvp", fun)
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        message = (
            f"{description} needs its primals and its tangents as tuples, an entry an argument."
        )
        raise make_error(TypeError, message, fix="Write jvp(f, (x,), (dx,)).")
    f = DifferentiatedFunction(fun, primals, description, has_aux)
    types = _get_tangent_types(f.primals)
    flat = flatten_tangents(tuple(tangents), f.in_tree, types, description, "tangent", TypeError)
    outs, out_tangents = check_result_values(push_forward(f, flat), description)
    pair = f.out_tree.unflatten(outs), f.out_tree.unflatten(out_tangents)
    return (*pair, f.aux) if has_aux else pair


def push_forward(
    f: DifferentiatedFunction, tangents: Sequence[Tangent]
) -> tuple[list[Array], list[Array]]:
    """Return the flat outputs of `f` and their tangents, with zeros instantiated."""
    outs, out_tangents = forward.jvp(f, f.primals, tangents, f.description)
    return outs, [instantiate_zeros(dy, y.aval) for y, dy in zip(outs, out_tangents)]


def linearize_flat(
    f: DifferentiatedFunction, reverse: bool
) -> tuple[list[Array], LinearMap, list[Array]]:
    """Return the flat outputs of `f`, its derivative as a `LinearMap`, and the residuals."""
    linearized_graph = partial_eval.linearize(f, f.primals, f.description)
    in_types, out_types = (
        _get_tangent_types(f.primals),
        _get_tangent_types(linearized_graph.outputs),
    )
    linear = LinearMap(
        f.description,
        linearized_graph.graph,
        f.in_tree,
        in_types,
        f.out_tree,
        out_types,
        tuple(linearized_graph.nonzero),
    )
    primal_values = (
        varying_axes.collect_references(f.primals, linearized_graph.outputs) if reverse else []
    )
    return (
        check_result_values(linearized_graph.outputs, f.description),
        linear,
        linearized_graph.residuals + primal_values,
    )


@frozen
class _LinearFunction:
    """A `LinearMap` or its transpose. Unlike a bound method, it compares by value."""

    linear: LinearMap
    reverse: bool

    def __call__(self, residuals: Sequence[Array], *args: PyTree) -> PyTree:
        return (self.linear.apply_transpose if self.reverse else self.linear.apply_forward)(
            residuals, *args
        )


def linearize(fun: Function, *primals: PyTree, has_aux: bool = False) -> Any:
    """Return `fun(*primals)`, and the linear function from input to output tangents."""
    f = DifferentiatedFunction(fun, primals, describe_transform("linearize", fun), has_aux)
    outs, linear, residuals = linearize_flat(f, reverse=False)
    pair = f.out_tree.unflatten(outs), Partial(_LinearFunction(linear, reverse=False), residuals)
    return (*pair, f.aux) if has_aux else pair


def vjp(
    fun: Function, *primals: PyTree, has_aux: bool = False, saveable_args: PyTree = True,
    in_nzs: PyTree = None,
) -> Any:  # fmt: skip
    """Return `fun(*primals)`, and a function from its cotangent to those of `primals`.

    `saveable_args` and `in_nzs` are prefixes of `primals`, with booleans as leaves. The function
    does not retain an argument whose `saveable_args` is False: assign it to the function's
    `args_res` before the call. An argument whose `in_nzs` is False has a zero cotangent.
    """
    description = describe_transform("vjp", fun)
    if in_nzs is not None:
        fun = _stop_argument_gradients(
            fun, broadcast_flags(in_nzs, tree.structure(primals), "in_nzs")
        )
    return _compute_vjp(
        DifferentiatedFunction(fun, primals, description, has_aux), has_aux, saveable_args
    )


def _stop_argument_gradients(fun: Function, is_differentiated: Sequence[bool]) -> Function:
    @wraps_function(fun)
    def call_with_constants(*args: PyTree) -> Any:
        leaves, structure = tree.flatten(args)
        pairs = zip(leaves, is_differentiated)
        return fun(*structure.unflatten(x if flag else stop_gradient(x) for x, flag in pairs))

    return call_with_constants


def _compute_vjp(f: DifferentiatedFunction, has_aux: bool, saveable_args: PyTree = True) -> Any:
    is_saveable = broadcast_flags(saveable_args, f.in_tree, "saveable_args")
    outs, linear, residuals = linearize_flat(f, reverse=True)
    f_vjp = VJPFunction.from_residuals(linear, f.primals, residuals, is_saveable)
    pair = f.out_tree.unflatten(outs), f_vjp
    return (*pair, f.aux) if has_aux else pair


def fwd_and_bwd(
    fun: Function, argnums: int | Sequence[int], has_aux: bool = False, jitted: bool = True
) -> tuple[Function, Function]:
    """Return the two passes of `vjp`, each compiled once if `jitted`.

    `fwd(*args)` returns what `vjp` does. `bwd(f_vjp, cotangent)` returns the cotangents of the
    arguments at `argnums`.
    """
    selected_argnums, description = as_argnums(argnums), describe_transform("fwd_and_bwd", fun)

    def run_forward(*args: Any, **kwargs: Any) -> Any:
        f = ArgnumsFunction(fun, selected_argnums, args, kwargs, description, has_aux)
        return _compute_vjp(f, has_aux)

    def run_backward(f_vjp: Function, cotangent: PyTree) -> PyTree:
        cotangents = f_vjp(cotangent)
        return cotangents if isinstance(selected_argnums, tuple) else cotangents[0]

    return (jit(run_forward), jit(run_backward)) if jitted else (run_forward, run_backward)


def linear_transpose(fun: Function, *primals: PyTree) -> Function:
    """Return the transpose of the linear `fun`. Only the types of `primals` are used."""
    description = describe_transform("linear_transpose", fun)
    leaves, in_tree = tree.flatten(primals)
    f, types = FlattenedFunction(fun, in_tree, description), tuple(map(get_array_type, leaves))
    # A call may have results that are not linear.
    with partial_eval.PartialTrace(description) as trace:
        graph, captured = trace.finish(f(*map(trace.new_input, types)))
    outs = tuple(graph.out_types)
    if any(dtypes.is_inexact(aval.dtype) for aval in types + outs):  # Otherwise, an integer map.
        if types and all(dtypes.get_kind(aval.dtype) in "iu" for aval in types):
            message = f"{description} cannot transpose a map from {list(types)} to {list(outs)}."
            raise make_error(TypeError, message, fix="Pass primals of a floating-point dtype.")
        types, outs = (tuple(aval.to_tangent_aval() for aval in avals) for avals in (types, outs))
    linear = LinearMap(description, graph, in_tree, types, f.out_tree, outs, (True,) * len(outs))
    return Partial(_LinearFunction(linear, reverse=True), captured)


def _check_scalar(
    outs: Sequence[Array], out_tree: PyTreeDef, description: str, fun: Function
) -> None:
    if out_tree.spec.is_leaf() and not outs[0].aval.shape:
        return
    name = get_function_name(fun)
    if not out_tree.spec.is_leaf():
        message = (
            f"{description} needs a scalar result, but {name} returns "
            f"{out_tree.format_structure()[:200]}."
        )
        is_pair = out_tree.spec.num_children == 2
        fix = (
            "If the second item is extra data, pass has_aux=True."
            if is_pair
            else "Return the loss."
        )
        raise make_error(TypeError, message, fix=fix)
    raise make_error(
        TypeError,
        f"{description} needs a scalar, but the output of {name} is {format_shape(outs[0].shape)}.",
        fix=f"For the gradient of its total, return {name}(...).sum(). For a weighted sum of\n"
        "its elements, use vjp. For the derivative of every element, use jacobian.",
    )


def _compute_flat_vjp(
    f: DifferentiatedFunction,
) -> tuple[list[Array], Callable[[Sequence[Tangent]], list[Array]]]:
    """Return the flat outputs of `f`, and the map from their cotangents to those of its inputs."""
    if not tracing.trace.is_eager:
        outs, linear, residuals = linearize_flat(f, reverse=True)
        return outs, functools.partial(linear.pull_back, residuals)
    outs, backward = record_vjp(f, f.primals, f.description)
    references = varying_axes.collect_references(f.primals, outs)
    return check_result_values(outs, f.description), functools.partial(
        run_backward_pass, backward, references, _get_tangent_types(f.primals), f.description
    )


def _make_value_and_grad(
    fun: Function, argnums: int | Sequence[int], has_aux: bool, holomorphic: bool, allow_int: bool,
    description: str,
) -> Function:  # fmt: skip
    selected_argnums = as_argnums(argnums)

    def compute_value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        f = ArgnumsFunction(fun, selected_argnums, args, kwargs, description, has_aux)
        f.check_inputs(holomorphic, allow_int)
        outs, pull_back = _compute_flat_vjp(f)
        _check_scalar(outs, f.out_tree, description, fun)
        (y,) = outs
        check_output(y.aval, description, holomorphic)
        gradients = pull_back([colocate_with(make_scalar(1, y.dtype, y.weak_type), y)])
        return (y, f.aux) if has_aux else y, f.unflatten_like_arguments(gradients)

    return compute_value_and_grad


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False, allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:  # fmt: skip
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    description = describe_transform("value_and_grad", fun)
    return wraps_function(fun)(
        _make_value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, description)
    )


def grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False, allow_int: bool = False,
) -> Function:  # fmt: skip
    """Return a function for the gradient of the scalar `fun` with respect to `argnums`.

    With `has_aux`, `fun` returns `(value, aux)`, and this function `(compute_gradient, aux)`.

    >>> grad(lambda x: x**3)(2.0).item()
    12.0
    """
    value_and_grad_fn = _make_value_and_grad(
        fun, argnums, has_aux, holomorphic, allow_int, describe_transform("grad", fun)
    )

    @wraps_function(fun)
    def compute_gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = value_and_grad_fn(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return mark_derivative(compute_gradient, grad, fun, argnums, has_aux, holomorphic)
