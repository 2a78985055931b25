"""`associative_scan`: a parallel prefix scan of pytrees with a user-defined operator."""

from typing import Any

from pullback.core import tree
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.core.types import as_axis
from pullback.lax.control_flow.bodies import flatten_arrays
from pullback.primitives.associative_scan import Leaves, compute_prefix_scan
from pullback.transforms.arguments import Function, describe_transform, list_named_leaves


def associative_scan(fn: Function, elems: PyTree, reverse: bool = False, axis: int = 0) -> Any:
    """Each element of `elems` combined by `fn` with all those before it along `axis`.

    `fn` must be associative. It is given whole arrays, and combines them elementwise along `axis`.

    >>> associative_scan(lambda a, b: a + b, pnp.arange(1, 5)).tolist()
    [1, 3, 6, 10]
    """
    description = describe_transform("associative_scan", fn)
    arrays, treedef = flatten_arrays(elems, "elems", description)
    if not arrays:
        return elems
    axis = as_axis(axis, arrays[0].ndim)
    if len({x.shape[axis : axis + 1] for x in arrays}) > 1:
        details = [
            (f"`{n}`", x.aval) for (n, _), x in zip(list_named_leaves([("elems", elems)]), arrays)
        ]
        raise make_error(
            ValueError, f"{description} needs arrays of one length along axis {axis}.", *details
        )

    def combine_leaves(earlier: Leaves, later: Leaves) -> Leaves:
        result = fn(treedef.unflatten(earlier), treedef.unflatten(later))
        outs, out_tree = flatten_arrays(result, "its result", description)
        if [(y.shape, y.dtype) for y in outs] != [(x.shape, x.dtype) for x in later]:
            expected, actual = (tree.tree_map(lambda x: x.aval, t) for t in (
                treedef.unflatten(later), out_tree.unflatten(outs)))  # fmt: skip
            message = f"{description} must return the types that it is given."
            fix = f"It gets many elements at once, and must combine them elementwise along {axis=}."
            raise make_error(
                TypeError, message, ("given two of", expected), ("returned", actual), fix=fix
            )
        return outs

    return treedef.unflatten(compute_prefix_scan(combine_leaves, arrays, axis, reverse))
