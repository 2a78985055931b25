"""The argument and list utilities that libraries import from JAX's `api_util` and `util`."""

import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from pullback import tree_util
from pullback.compat.linear_util import WrappedFun, transformation2
from pullback.core.tree import PyTree, PyTreeDef, is_node
from pullback.transforms.arguments import Function, broadcast_to_leaves


def safe_zip(*iterables: Iterable[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*iterables, strict=True))


def safe_map(f: Function, *iterables: Iterable[Any]) -> list[Any]:
    return list(itertools.starmap(f, safe_zip(*iterables)))


def unzip2(pairs: Iterable[Sequence[Any]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(safe_zip(*pairs)) or ((), ())


def unzip3(triples: Iterable[Sequence[Any]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(safe_zip(*triples)) or ((), (), ())


def split_list(items: Sequence[Any], lengths: Sequence[int]) -> list[list[Any]]:
    """Split `items` into lists of `lengths`, followed by a list of the remaining items."""
    offsets = [0, *itertools.accumulate(lengths), len(items)]
    return [list(items[start:stop]) for start, stop in itertools.pairwise(offsets)]


def flatten_axes(
    name: str, treedef: PyTreeDef, axis_tree: PyTree, *, kws: bool = False,
    tupled_args: bool = False,
) -> list[Any]:  # fmt: skip
    """Broadcast `axis_tree`, a prefix of `treedef`, to one axis per leaf."""
    return broadcast_to_leaves(axis_tree, treedef, name, "axes")


@transformation2
def _substitute_arguments(
    f: Function, indices: tuple[int, ...], fixed_args: tuple[Any, ...], /, *args: Any, **kwargs: Any
) -> Any:
    substitutions = dict(zip(indices, args, strict=True))
    return f(*(substitutions.get(i, arg) for i, arg in enumerate(fixed_args)), **kwargs)


def argnums_partial(
    f: WrappedFun, dyn_argnums: int | Sequence[int], args: Sequence[Any],
    require_static_args_hashable: bool = True,
) -> tuple[WrappedFun, tuple[Any, ...]]:  # fmt: skip
    """Return `f` as a function of only the arguments at `dyn_argnums`, and those arguments."""
    argnums = [dyn_argnums] if isinstance(dyn_argnums, int) else dyn_argnums
    indices = tuple(range(len(args))[argnum] for argnum in argnums)
    fixed_args = tuple(None if i in indices else arg for i, arg in enumerate(args))
    if require_static_args_hashable:
        hash(fixed_args)
    return _substitute_arguments(f, indices, fixed_args), tuple(args[i] for i in indices)


def infer_argnums_and_argnames(
    sig: inspect.Signature, argnums: int | Iterable[int] | None,
    argnames: str | Iterable[str] | None,
) -> tuple[tuple[int, ...], tuple[str, ...]]:  # fmt: skip
    """Derive whichever of `argnums` and `argnames` is None from the other."""
    indices = (argnums,) if isinstance(argnums, int) else tuple(argnums or ())
    names = (argnames,) if isinstance(argnames, str) else tuple(argnames or ())
    candidates = [
        (index, parameter.name)
        for index, parameter in enumerate(sig.parameters.values())
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if argnums is None:
        return tuple(index for index, name in candidates if name in names), names
    if argnames is None:
        return indices, tuple(name for index, name in candidates if index in indices)
    return indices, names


def shard_map_positional(
    f: Function, mesh: Any, in_specs: Any, out_specs: Any, check_rep: bool = True
) -> Function:
    """`shard_map` with the signature that it has in `jax.experimental`."""
    from pullback.distributed.mapping import shard_map  # Lazy: few programs need it.

    return shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_rep)


class _PyTreeRegistry:
    """The pytree functions, as methods of `tree_util.default_registry`."""

    flatten = staticmethod(tree_util.tree_flatten)

    def flatten_one_level(self, node: PyTree) -> tuple[list[Any], Any] | None:
        """Return the children and auxiliary data of `node`, or None if it is a leaf."""
        return tree_util.flatten_one_level(node) if is_node(node) else None


default_registry = _PyTreeRegistry()
