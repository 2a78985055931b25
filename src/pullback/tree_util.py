"""Pytrees: registering classes as nodes, and mapping, folding and transposing trees.

Leaves come in the order of sorted dict keys. Under `import pullback` a rebuilt dict keeps its own
order; under `import jax` it is sorted.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from pullback.core import tree as trees
from pullback.core.errors import make_error
from pullback.core.tree import (
    DictKey,
    FlattenedIndexKey,
    GetAttrKey,
    IsLeaf,
    NodeType,
    PyTree,
    PyTreeDef,
    SequenceKey,
    tree_map,
)
from pullback.transforms.partial import Partial

__all__ = [
    "DictKey", "FlattenedIndexKey", "GetAttrKey", "KeyEntry", "KeyPath", "Partial", "PyTreeDef",
    "SequenceKey", "all_leaves", "flatten_one_level", "flatten_one_level_with_keys",
    "is_tree_node", "keystr", "register_dataclass", "register_pytree_node",
    "register_pytree_node_class", "register_pytree_with_keys", "register_pytree_with_keys_class",
    "register_static", "tree_all", "tree_broadcast", "tree_flatten", "tree_flatten_with_path",
    "tree_leaves", "tree_leaves_with_path", "tree_map", "tree_map_with_path", "tree_reduce",
    "tree_reduce_associative", "tree_structure", "tree_transpose", "tree_unflatten",
    "treedef_children", "treedef_is_leaf", "treedef_tuple",
]  # fmt: skip

KeyEntry = TypeVar("KeyEntry", bound=Hashable)
KeyPath = tuple[KeyEntry, ...]
Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
Unflatten = Callable[[Any, Any], Any]
IsLeafWithPath = Callable[..., bool] | None
_MISSING: Any = object()

tree_flatten, tree_leaves, tree_structure = trees.flatten, trees.leaves, trees.structure
treedef_tuple = trees.make_tuple_treedef


def register_pytree_node(
    nodetype: type, flatten_func: Flatten, unflatten_func: Unflatten,
    flatten_with_keys_func: Flatten | None = None,
) -> None:  # fmt: skip
    """Make instances of `nodetype` nodes, so that transforms see the arrays inside them.

    `flatten_func(node)` gives (children, data), and `unflatten_func(data, children)` the node
    again. Unlike in JAX, the data may hold arrays, and a class with no `__repr__` gets one.
    """
    trees.register(nodetype, NodeType(flatten_func, unflatten_func, flatten_with_keys_func))


def register_pytree_with_keys(
    nodetype: type, flatten_with_keys: Flatten, unflatten_func: Unflatten,
    flatten_func: Flatten | None = None,
) -> None:  # fmt: skip
    """Like `register_pytree_node`, but `flatten_with_keys` returns (key, child) pairs."""

    def flatten_without_keys(node: Any) -> tuple[list[Any], Any]:
        pairs, data = flatten_with_keys(node)
        return [child for _, child in pairs], data

    register_pytree_node(
        nodetype, flatten_func or flatten_without_keys, unflatten_func, flatten_with_keys
    )


def _get_required_method(cls: type, name: str) -> Any:
    if not hasattr(cls, name):
        raise make_error(
            AttributeError, f"To be a pytree node, {cls.__name__} needs a method {name}."
        )
    return getattr(cls, name)


def register_pytree_node_class[Class: type](cls: Class) -> Class:
    """Register a class that has `tree_flatten` and the class method `tree_unflatten`."""
    register_pytree_node(
        cls, _get_required_method(cls, "tree_flatten"), _get_required_method(cls, "tree_unflatten")
    )
    return cls


def register_pytree_with_keys_class[Class: type](cls: Class) -> Class:
    """Register a class that has `tree_flatten_with_keys` and the class method `tree_unflatten`."""
    methods = (
        _get_required_method(cls, "tree_flatten_with_keys"),
        _get_required_method(cls, "tree_unflatten"),
    )
    register_pytree_with_keys(cls, *methods, getattr(cls, "tree_flatten", None))
    return cls


def register_static[Class: type](cls: Class) -> Class:
    """Register a class as a node with no leaves, so that `jit` takes its instances as constants."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def register_dataclass[Class: type](
    nodetype: Class, data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None, drop_fields: Sequence[str] = (),
) -> Class:  # fmt: skip
    """Register a class whose `data_fields` are children and whose `meta_fields` are constants.

    By default, the constants of a dataclass are its fields that are marked with `tree.static()`.
    """
    children, constants = _resolve_fields(nodetype, data_fields, meta_fields, drop_fields)
    trees.register(
        nodetype, make_fields_node_type(children, constants, lambda fields: nodetype(**fields))
    )
    return nodetype


def make_fields_node_type(
    children: Sequence[str], constants: Sequence[str], build: Callable[[dict[str, Any]], Any]
) -> NodeType:
    """Return a `NodeType` over the attributes `children` and `constants`. `build` unflattens."""
    keys, names = list(map(GetAttrKey, children)), [*children, *constants]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        data = tuple(getattr(node, name) for name in constants)
        return [getattr(node, name) for name in children], data

    def flatten_with_keys(node: Any) -> tuple[Iterable[Any], tuple[Any, ...]]:
        values, data = flatten(node)
        return zip(keys, values), data

    def unflatten(data: Sequence[Any], values: Sequence[Any]) -> Any:
        return build(dict(zip(names, (*values, *data))))

    return NodeType(flatten, unflatten, flatten_with_keys)


def _resolve_fields(
    cls: type, data: Sequence[str] | None, meta: Sequence[str] | None, drop: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the names of the data fields and the meta fields, validated against `cls`."""
    description = f"register_dataclass({cls.__name__})"
    declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else None
    init_fields = [field for field in declared or () if field.init and field.name not in drop]
    if data is None and meta is None and declared is not None:
        if omitted := [
            field.name for field in declared if not field.init and field.name not in drop
        ]:
            message = f"{description} cannot restore {omitted}, which have init=False."
            fix = "If __init__ recomputes them, list them in drop_fields."
            raise make_error(ValueError, message, fix=fix)
        meta = [field.name for field in init_fields if field.metadata.get("static")]
        data = [field.name for field in init_fields if field.name not in meta]
    if data is None or meta is None:
        fix = "Only for a dataclass can both be left out."
        raise make_error(
            TypeError, f"{description} needs both data_fields and meta_fields.", fix=fix
        )
    if duplicates := set(data) & set(meta):
        raise make_error(
            ValueError,
            f"{description} has {sorted(duplicates)} in both data_fields and meta_fields.",
        )
    if declared is not None and (
        mismatched := {*data, *meta} ^ {field.name for field in init_fields}
    ):
        message = (
            f"{description} must list exactly the fields of __init__, but differs in "
            f"{sorted(mismatched)}."
        )
        raise make_error(ValueError, message)
    return list(data), list(meta)


def is_tree_node(typ: type) -> bool:
    """Whether instances of `typ` are nodes, not leaves."""
    return typ in trees.registry or (issubclass(typ, tuple) and hasattr(typ, "_fields"))


def all_leaves(iterable: Iterable[Any], is_leaf: IsLeaf = None) -> bool:
    """Whether none of the items is a node."""
    return all((is_leaf and is_leaf(x)) or not trees.is_node(x) for x in iterable)


def flatten_one_level_with_keys(tree: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
    """Return the (key, child) pairs of the node `tree`, and its auxiliary data."""
    if not trees.is_node(tree):
        raise make_error(ValueError, f"A {type(tree).__name__} is a leaf, so it has no children.")
    pairs, data = trees.flatten_one_level(tree)
    return pairs, tuple(data) if type(tree) is dict else data


def flatten_one_level(tree: PyTree) -> tuple[list[Any], Any]:
    """Return the children of the node `tree`, and its auxiliary data."""
    pairs, data = flatten_one_level_with_keys(tree)
    return [child for _, child in pairs], data


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """Return the structures of the root's children."""
    return treedef.children()


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether the root has no children. That holds of None and of () too."""
    return treedef.num_nodes == 1


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> PyTree:
    """Return the tree with structure `treedef` and the given `leaves`."""
    if not isinstance(treedef, PyTreeDef):
        message = f"unflatten takes a structure first, but got {type(treedef).__name__}."
        raise make_error(TypeError, message, fix="Write unflatten(structure, leaves).")
    leaves = list(leaves)
    if len(leaves) != treedef.num_leaves:
        message = f"unflatten got {len(leaves)} leaves for a structure of {treedef.num_leaves}."
        raise make_error(ValueError, message, [treedef.format_structure()[:300]])
    return treedef.unflatten(leaves)


def tree_leaves_with_path(
    tree: PyTree, is_leaf: IsLeafWithPath = None, is_leaf_takes_path: bool = False
) -> list[tuple[tuple[Any, ...], Any]]:
    """Return a (path, leaf) pair for each leaf. A path is a tuple of keys for `keystr`."""
    return tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def tree_flatten_with_path(
    tree: PyTree, is_leaf: IsLeafWithPath = None, is_leaf_takes_path: bool = False
) -> tuple[list[tuple[tuple[Any, ...], Any]], PyTreeDef]:
    """Return the (path, leaf) pairs of `tree`, and its structure."""
    if is_leaf is None:
        return list(trees.iterate_with_paths(tree)), tree_structure(tree)
    leaf_flags: list[bool] = []

    def record_is_leaf(path: tuple[Any, ...], x: Any) -> bool:
        leaf_flags.append(bool(is_leaf(path, x) if is_leaf_takes_path else is_leaf(x)))
        return leaf_flags[-1]

    pairs = list(trees.iterate_with_paths(tree, record_is_leaf))
    # `tree_structure` has no paths, but visits nodes in the same order.
    flag_iterator = iter(leaf_flags)
    return pairs, tree_structure(tree, lambda _: next(flag_iterator))


def tree_map_with_path(
    f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeafWithPath = None,
    is_leaf_takes_path: bool = False,
) -> PyTree:  # fmt: skip
    """Like `tree_map`, but `f` takes each leaf's path first."""
    pairs, structure = tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    others = [structure.flatten_up_to(other) for other in rest]
    return structure.unflatten(
        [f(*pair, *other_leaves) for pair, *other_leaves in zip(pairs, *others)]
    )


def keystr(keys: Iterable[Any], *, simple: bool = False, separator: str = "") -> str:
    """Format a path, such as "['layers'][0].w". `simple` omits brackets, quotes and dots."""

    def unwrap_key(key: Any) -> Any:
        match key:
            case SequenceKey(x) | DictKey(x) | GetAttrKey(x) | FlattenedIndexKey(x):
                return x
        return key

    return separator.join(str(unwrap_key(key) if simple else key) for key in keys)


def tree_all(tree: PyTree, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))


def tree_reduce(
    function: Callable[[Any, Any], Any], tree: PyTree, initializer: Any = _MISSING,
    is_leaf: IsLeaf = None,
) -> Any:  # fmt: skip
    """Reduce the leaves of `tree` with `function`, from left to right."""
    initial = [] if initializer is _MISSING else [initializer]
    if not (items := initial + tree_leaves(tree, is_leaf)):
        raise make_error(
            TypeError, "Cannot reduce a tree with no leaves.", fix="Give an initializer."
        )
    return functools.reduce(function, items)


def tree_reduce_associative(
    operation: Callable[[Any, Any], Any], tree: PyTree, *, identity: Any = _MISSING,
    is_leaf: IsLeaf = None,
) -> Any:  # fmt: skip
    """Reduce the leaves pairwise with `operation`. Return `identity` if there are none."""

    def reduce_pairwise(items: list[Any]) -> Any:
        half = len(items) // 2
        return (
            operation(reduce_pairwise(items[:half]), reduce_pairwise(items[half:]))
            if half
            else items[0]
        )

    leaves = tree_leaves(tree, is_leaf)
    if not leaves and identity is _MISSING:
        raise make_error(TypeError, "Cannot reduce a tree with no leaves.", fix="Give an identity.")
    return reduce_pairwise(leaves or [identity])


def tree_broadcast(prefix_tree: PyTree, full_tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """Return `full_tree` with each leaf replaced by its ancestor leaf in `prefix_tree`."""
    structure = tree_structure(full_tree, is_leaf)
    leaves = trees.broadcast_prefix(prefix_tree, structure, is_leaf)
    if leaves is None:
        reason = trees.describe_difference(
            tree_structure(prefix_tree, is_leaf), structure, prefix=True
        )
        raise make_error(ValueError, f"tree.broadcast needs a prefix of the full tree: {reason}.")
    return structure.unflatten(leaves)


def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: PyTree
) -> PyTree:
    """Turn a tree of trees inside out, as a list of dicts into a dict of lists.

    If `inner_treedef` is None, it is the structure of the first inner tree.
    """
    if inner_treedef is None:
        if not outer_treedef.num_leaves:
            message = "tree.transpose has no inner tree, because outer_treedef has no leaves."
            raise make_error(ValueError, message, fix="Pass inner_treedef.")
        inner_treedef = tree_structure(outer_treedef.flatten_up_to(pytree_to_transpose)[0])
    leaves, structure = tree_flatten(pytree_to_transpose)
    inner_count = inner_treedef.num_leaves
    if len(leaves) != outer_treedef.num_leaves * inner_count:
        reason = trees.describe_difference(outer_treedef.compose(inner_treedef), structure)
        message = f"tree.transpose was given structures that differ from the tree's: {reason}."
        raise make_error(TypeError, message)
    return inner_treedef.unflatten(
        outer_treedef.unflatten(leaves[i::inner_count]) for i in range(inner_count)
    )
