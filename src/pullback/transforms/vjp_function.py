"""The function that `vjp` returns, whose saved arguments the caller may drop and restore."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pullback.control.custom_derivatives import convert_to_aval
from pullback.core import tree
from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ArrayType
from pullback.transforms.linear_map import LinearMap
from pullback.transforms.refs import is_ref


@frozen
class NotNeeded:
    """Replaces an argument in `args_res` that the backward pass does not read."""


@frozen
class NotSaveable:
    """Replaces an argument in `args_res` that the caller must restore before the backward pass."""


@frozen
class GradValue:
    """Asks `with_refs` to return a cotangent."""


@frozen
class DontWant:
    """Asks `with_refs` to discard a cotangent."""


@frozen
class GradRef:
    """Replaces a cotangent that `with_refs` added to a ref."""


@frozen
class DidntWant:
    """Replaces a cotangent that `with_refs` discarded."""


@frozen
class _SavedArgument:
    """A residual that is the leaf `leaf_index` of the arguments."""

    leaf_index: int
    aval: ArrayType


class VJPFunction:
    """Maps the cotangent of a result to those of the arguments. It is a pytree of its residuals.

    `args_res` has the residuals that are arguments, and `opaque_residuals` has the others.
    """

    def __init__(
        self, linear: LinearMap, sources: tuple[_SavedArgument | None, ...],
        argument_leaves: list[Any], opaque_residuals: list[Array],
    ) -> None:  # fmt: skip
        self._linear, self._sources, self._argument_leaves = linear, sources, argument_leaves
        self.opaque_residuals = opaque_residuals

    @classmethod
    def from_residuals(
        cls, linear: LinearMap, primals: Sequence[Array], residuals: Sequence[Array],
        is_saveable: Sequence[bool],
    ) -> "VJPFunction":  # fmt: skip
        # If one array is passed twice, a position that may be saved takes precedence.
        leaf_indices = {id(x): i for i, x in enumerate(primals)}
        leaf_indices |= {id(x): i for i, x in enumerate(primals) if is_saveable[i]}
        leaves: list[Any] = [NotNeeded()] * len(primals)
        sources: list[_SavedArgument | None] = []
        opaque_residuals = []
        for x in residuals:
            if (i := leaf_indices.get(id(x))) is None:
                sources.append(None)
                opaque_residuals.append(x)
            else:
                sources.append(_SavedArgument(i, x.aval))
                leaves[i] = x if is_saveable[i] else NotSaveable()
        return cls(linear, tuple(sources), leaves, opaque_residuals)

    @cached_property
    def args_res(self) -> list[PyTree]:
        """The saved arguments, in built-in containers. Its items may be assigned to."""
        leaves, self._argument_leaves = self._argument_leaves, []
        return list(_unflatten_to_builtins(self._linear.in_tree, leaves))

    @property
    def out_nzs(self) -> PyTree:
        """Whether each result depends on the differentiated arguments."""
        return _unflatten_to_builtins(self._linear.out_tree, self._linear.nonzero)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if name == "args_res":  # Release the arguments that `value` replaces.
            self._argument_leaves = []

    def __call__(self, *cotangent: PyTree) -> PyTree:
        leaves = self._list_restored_leaves() if "args_res" in vars(self) else self._argument_leaves
        opaque_residuals = iter(self.opaque_residuals)
        residuals = [
            next(opaque_residuals) if source is None else self._read_argument(leaves, source)
            for source in self._sources
        ]
        return self._linear.apply_transpose(residuals, *cotangent)

    def with_refs(self, *targets: PyTree) -> Callable[[PyTree], PyTree]:
        """Return a VJP function that adds each cotangent to its ref in `targets`, if it has one.

        `targets` has the structure of the primals. A leaf that is not a ref is `DontWant()` to
        discard the cotangent, or `GradValue()` or None to return it.
        """

        def accumulate(target: Any, ct: PyTree) -> PyTree:
            if is_ref(target):
                if not ct.aval.matches(target.aval.inner_aval):
                    message = f"with_refs got a {target.aval} for a cotangent {ct.aval}."
                    raise make_error(ValueError, message)
                target.addupdate(ct)
                return GradRef()
            return DidntWant() if isinstance(target, DontWant) else ct

        is_none = lambda x: x is None
        return lambda ct: tree.tree_map(accumulate, targets, self(ct), is_leaf=is_none)

    def _list_restored_leaves(self) -> list[Any]:
        leaves = tree.leaves(self.args_res, lambda x: isinstance(x, NotNeeded | NotSaveable))
        if len(leaves) != (expected_count := self._linear.in_tree.num_leaves):
            message = (
                f"args_res has {len(leaves)} leaves, but the arguments of "
                f"{self._linear.description} have {expected_count}."
            )
            raise make_error(ValueError, message, fix="Restore each argument that was removed.")
        return leaves

    def _read_argument(self, leaves: Sequence[Any], source: _SavedArgument) -> Array:
        leaf = leaves[source.leaf_index]
        if isinstance(leaf, Array) and leaf.aval is source.aval:
            return leaf
        x = None if isinstance(leaf, NotNeeded | NotSaveable) else as_array(leaf, "args_res")
        if x is not None and x.aval.matches(source.aval):
            return as_array(convert_to_aval(x, source.aval))
        indices = _unflatten_to_builtins(self._linear.in_tree, range(len(leaves)))
        path = list(tree.iterate_with_paths(indices))[source.leaf_index][0]
        message = (
            f"The backward pass of {self._linear.description} needs {source.aval} in "
            f"args_res{tree.format_path(path)}, but got {leaf if x is None else x.aval}."
        )
        raise make_error(ValueError, message, fix="Assign the argument to it before the call.")


def _unflatten_to_builtins(treedef: PyTreeDef, leaves: Any) -> PyTree:
    """Unflatten with tuples for custom nodes, whose constructors may reject `leaves`."""

    def build_node(cls: type, data: Any, children: tuple[Any, ...]) -> Any:
        if cls is dict:
            return dict(zip(data, children))
        return None if cls is type(None) else list(children) if cls is list else children

    return treedef.spec.walk(leaves, build_node)


def broadcast_flags(flags: PyTree, treedef: PyTreeDef, parameter: str) -> list[bool]:
    """Return the boolean in `flags` above each leaf of `treedef`.

    Containers match if they have as many children and, if both are dicts, the same keys.
    """
    if type(flags) is bool:
        return [flags] * treedef.num_leaves
    if not tree.is_node(flags):
        raise make_error(ValueError, f"{parameter} needs booleans as leaves, but got {flags!r}.")
    children, subtrees = tree.flatten_one_level(flags)[0], treedef.children()
    has_other_keys = type(flags) is treedef.spec.type is dict and set(flags) != set(
        treedef.spec.entries()
    )
    if treedef.spec.is_leaf() or len(children) != len(subtrees) or has_other_keys:
        structure = treedef.format_structure()[:200]
        message = f"{parameter} has {flags!r} where the arguments have {structure}."
        raise make_error(ValueError, message, fix="It must be a prefix of the tuple of arguments.")
    return [
        flag
        for (_, child), subtree in zip(children, subtrees)
        for flag in broadcast_flags(child, subtree, parameter)
    ]


def _unflatten_vjp_function(data: Any, children: Sequence[Any]) -> VJPFunction:
    function = VJPFunction(data[0], data[1], [], children[1])
    function.args_res = children[0]
    return function


tree.register(
    VJPFunction,
    tree.NodeType(
        lambda f: ((f.args_res, f.opaque_residuals), (f._linear, f._sources)),
        _unflatten_vjp_function,
    ),
)
for _marker in NotNeeded, NotSaveable, GradRef, DidntWant:
    tree.register(_marker, tree.NodeType(lambda x: ((), x), lambda x, _: x))
