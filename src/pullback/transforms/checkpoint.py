"""`checkpoint`: trading computation for memory in reverse mode."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback.control.checkpoint import Checkpoint, Named, Policy
from pullback.core import tree
from pullback.core.array import Array, as_array, is_array_like
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree
from pullback.transforms.arguments import Function, wraps_function
from pullback.transforms.specialization import Argnames, Argnums, Arguments, Traceable


def checkpoint(
    fun: Function | None = None, *, prevent_cse: bool | Sequence[bool] = True,
    policy: Policy | None = None, static_argnums: Argnums = None,
    static_argnames: Argnames = None,
) -> Any:  # fmt: skip
    """Wrap `fun` so that reverse mode recomputes its intermediate values instead of saving them.

    `policy`, one of `checkpoint_policies`, selects values to save anyway. Unless `prevent_cse`, the
    compiler may eliminate the recomputation. Unlike in JAX, effects are never repeated.

    >>> grad(checkpoint(lambda x: x**3))(2.0).item()
    12.0
    """
    if fun is None:
        return functools.partial(
            checkpoint, prevent_cse=prevent_cse, policy=policy, static_argnums=static_argnums,
            static_argnames=static_argnames,
        )  # fmt: skip
    function = Traceable("checkpoint", fun, static_argnums, static_argnames)
    should_prevent_cse = any(tree.leaves(prevent_cse))

    @wraps_function(fun)
    def call_checkpointed(*args: Any, **kwargs: Any) -> Any:
        call = Arguments(function, args, kwargs)
        if tracing.trace is EAGER:
            convert: Function = lambda key, x: x if key in call.static else _convert_array_likes(x)
            keywords = {name: convert(name, x) for name, x in kwargs.items()}
            return fun(*[convert(i, x) for i, x in enumerate(args)], **keywords)
        arrays = call.to_arrays()
        body = call.trace([x.aval for x in arrays])
        operands = [*body.captured, *arrays, *body.state.load()]
        outs = Checkpoint(body.graph, policy, should_prevent_cse).bind(*operands)
        return body.out_tree.unflatten(body.state.store(outs, call.dynamic))

    return call_checkpointed


def _convert_array_likes(argument: PyTree) -> PyTree:
    """Return `argument` with its Python scalars and NumPy arrays as arrays, as tracing does."""
    needs_conversion: Function = lambda x: not isinstance(x, Array) and is_array_like(x)
    if not any(map(needs_conversion, tree.leaves(argument))):
        return argument
    return tree.tree_map(lambda x: as_array(x) if needs_conversion(x) else x, argument)


def checkpoint_name(x: PyTree, name: str) -> PyTree:
    """Tag `x` with `name`, by which a checkpoint policy can select it for saving."""
    return tree.tree_map(lambda leaf: Named(name)(as_array(leaf, "checkpoint_name")), x)
