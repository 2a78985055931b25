"""Pytrees: nested containers of arrays, flattened and unflattened by optree.

Leaves always come in the order of sorted dict keys, so two dicts with the same keys match.
Whether a rebuilt dict has insertion order or sorted order depends on `sort_dicts`.
A dict whose keys `<` does not sort is always rebuilt in the order of `key_order`.
"""

import contextlib
import functools
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree

from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.key_order import is_strictly_sorted, sort_canonically
from pullback.core.locks import intern_lock
from pullback.core.settings import active
from pullback.core.static_args import Static

type PyTree = Any
type IsLeaf = Callable[[Any], bool] | None
KeyPath = tuple[Any, ...]

_LOOSELY_MATCHED_TYPES = dict, OrderedDict, defaultdict, deque
"""`flatten_up_to` does not distinguish these dict types, key order, or a deque's `maxlen`."""
_NAMESPACE, _ORDERED_NAMESPACE = "pullback", "pullback.ordered"
_permanent_contexts = contextlib.ExitStack()
_permanent_contexts.enter_context(optree.dict_insertion_ordered(True, namespace=_ORDERED_NAMESPACE))


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class DictKey:
    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class FlattenedIndexKey:
    key: int

    def __hash__(self) -> int:
        return hash((FlattenedIndexKey, self.key))  # It differs from that of a `SequenceKey`.

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


@frozen
class NodeType:
    """The functions that flatten a registered class to (children, auxiliary data), and back."""

    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Any, Any], Any]
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None
    get_shared_state: Callable[[Any], object] | None = None
    """Returns a mutable object that the node's copies share, and that its structure ignores."""


class _StatefulStatic(Static):
    """Node data that is equal only if `state` is the same object, for `flatten_exactly`."""

    __slots__ = ("state",)

    def __init__(self, value: Any, state: object) -> None:
        self.value, self.state = value, state

    def __eq__(self, other: object) -> bool:
        has_same_state = isinstance(other, _StatefulStatic) and self.state is other.state
        return has_same_state and super().__eq__(other)

    __hash__ = Static.__hash__


registry: dict[type, NodeType | None] = dict.fromkeys(
    [tuple, list, dict, OrderedDict, defaultdict, deque, type(None)]
)
"""Every class of node but named tuples. The built-in ones map to None."""


def register(cls: type, node: NodeType) -> None:
    """Make instances of `cls` nodes. If it has no `__repr__`, give it one that shows them."""
    if cls in registry:
        raise make_error(ValueError, f"{cls.__name__} is already registered as a pytree node.")

    def flatten_without_state(x: Any) -> tuple[Iterable[Any], Static]:
        children, data = node.flatten(x)
        return children, Static(data)

    def flatten_with_state(x: Any) -> tuple[Iterable[Any], Static]:
        children, data = node.flatten(x)
        state = node.get_shared_state(x) if node.get_shared_state else None
        return children, Static(data) if state is None else _StatefulStatic(data, state)

    def unflatten_node(data: Any, children: Any) -> Any:
        try:
            return node.unflatten(data.value, children)
        except (TypeError, ValueError):
            if (nested := _unflatten_with_subtrees(node, data.value, children)) is None:
                raise
            return nested

    for namespace, flatten_node in (
        (_NAMESPACE, flatten_without_state),
        (_ORDERED_NAMESPACE, flatten_with_state),
    ):
        # optree warns of a named tuple. Overlapping blocks would leave all warnings ignored.
        with intern_lock, warnings.catch_warnings(action="ignore"):
            optree.register_pytree_node(cls, flatten_node, unflatten_node, namespace=namespace)
    registry[cls] = node
    if cls.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        with contextlib.suppress(TypeError):  # A class written in C cannot be changed.
            cls.__repr__ = _format_node  # type: ignore[assignment,method-assign]


def _unflatten_with_subtrees(node: NodeType, data: Any, children: Sequence[Any]) -> Any:
    """Build a node whose `children` are subtrees, as in a Hessian, if its constructor rejects them.

    Construct it from one leaf of each subtree, and then replace the attributes that hold those
    leaves. Return None if the result does not flatten to `children`.
    """
    if not any(map(is_node, children)):
        return None
    with contextlib.suppress(Exception):  # The caller raises the constructor's original error.
        instance = node.unflatten(data, tuple((leaves(child) or [child])[0] for child in children))
        attributes = vars(instance)
        for placeholder, child in zip(list(node.flatten(instance)[0]), children):
            attributes[next(name for name, x in attributes.items() if x is placeholder)] = child
        if all(x is child for x, child in zip(node.flatten(instance)[0], children, strict=True)):
            return instance
    return None


def _format_node(node: Any) -> str:
    if type(node) not in registry:  # A subclass inherits the method, but is a leaf.
        return object.__repr__(node)
    names = {id(value): f"{name}=" for name, value in getattr(node, "__dict__", {}).items()}
    children, data = flatten_one_level(node)
    parts = [child for _, child in children] + ([] if data is None or data == () else [data])
    return f"{type(node).__name__}({', '.join(names.get(id(x), '') + repr(x) for x in parts)})"


class PyTreeDef:
    """The structure of a pytree, without its leaves."""

    __slots__ = ("spec",)

    def __init__(self, spec: optree.PyTreeSpec) -> None:
        self.spec = spec

    @property
    def num_leaves(self) -> int:
        return self.spec.num_leaves

    @property
    def num_nodes(self) -> int:
        return self.spec.num_nodes

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        return self.spec.unflatten(leaves)

    def flatten_up_to(self, tree: PyTree) -> list[Any]:
        """Return the subtrees of `tree` that stand where this structure has leaves."""
        try:
            return self.spec.flatten_up_to(tree)
        except ValueError:
            actual = structure(tree)
        raise make_error(
            ValueError, f"Two pytrees differ: {describe_difference(self, actual, prefix=True)}."
        )

    def children(self) -> list["PyTreeDef"]:
        return list(map(PyTreeDef, self.spec.children()))

    def compose(self, inner: "PyTreeDef") -> "PyTreeDef":
        return PyTreeDef(self.spec.compose(inner.spec))

    def walk(
        self, f_node: Callable[[Any, Any], Any], f_leaf: Callable[[Any], Any] | None,
        leaves: Iterable[Any],
    ) -> Any:  # fmt: skip
        """Reduce from the leaves up. `f_node` takes a node's reduced children and auxiliary
        data.
        """
        return self.spec.walk(
            leaves, lambda _, data, children: f_node(children, _unwrap_aux_data(data)), f_leaf
        )

    def from_iterable_tree(self, nested: Any) -> PyTree:
        """Return the tree of this structure, given one that has any iterable in place of each
        node.
        """

        def list_leaves(spec: optree.PyTreeSpec, x: Any) -> list[Any]:
            if spec.is_leaf():
                return [x]
            pairs = zip(spec.children(), x, strict=True)
            return [leaf for pair in pairs for leaf in list_leaves(*pair)]

        return self.unflatten(list_leaves(self.spec, nested))

    def node_data(self) -> tuple[type, Any] | None:
        """Return the root's class and auxiliary data, or None for a leaf."""
        if self.spec.is_leaf():
            return None
        root = self.spec.one_level()
        assert root is not None
        cls, data = root.walk([None] * root.num_leaves, lambda cls, data, _: (cls, data))
        return cls, _unwrap_aux_data(data)

    @staticmethod
    def from_node_data_and_children(
        registry: object, node_data: tuple[Any, Any] | None, children: Iterable["PyTreeDef"]
    ) -> "PyTreeDef":
        """Invert `node_data` and `children`. There is one registry, so `registry` is unused."""
        if node_data is None:
            return structure(0)
        subtrees = list(children)
        placeholders = [object() for _ in subtrees]
        leaf_values, root = flatten(_build_node(*node_data, placeholders))
        specs = {id(x): subtree.spec for x, subtree in zip(placeholders, subtrees)}
        ordered = (specs[id(x)] for x in leaf_values)
        return PyTreeDef(root.spec.transform(None, lambda _: next(ordered)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PyTreeDef, (self.spec,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyTreeDef) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return f"PyTreeDef({self.spec.walk(['*'] * self.num_leaves, _format_node_type)})"

    def format_structure(self) -> str:
        """Format the structure, with `*` for each leaf."""
        inside = repr(self.spec).removeprefix("PyTreeSpec(").removesuffix(")")
        return inside.split(", namespace='pullback")[0].replace("CustomTreeNode", "CustomNode")


def _format_node_type(cls: Any, data: Any, children: Sequence[str]) -> str:
    """Format a node of class `cls` as JAX documents it, given the text of its `children`."""
    items = ", ".join(children)
    if cls is type(None):
        return "None"
    if cls is tuple:
        return f"({items}{',' * (len(children) == 1)})"
    if cls is list:
        return f"[{items}]"
    if cls is dict:
        return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(data, children)) + "}"
    if cls not in registry and hasattr(cls, "_fields"):
        return f"CustomNode(namedtuple[{cls.__name__}], [{items}])"
    return f"CustomNode({cls.__name__}[{_unwrap_aux_data(data)}], [{items}])"


def _build_node(cls: Any, data: Any, children: list[Any]) -> Any:
    """Return the node of class `cls` with the auxiliary `data` that `node_data` reports."""
    if custom := registry.get(cls):
        return custom.unflatten(data, tuple(children))
    if cls is defaultdict:
        return defaultdict(data[0], zip(data[1], children, strict=True))
    if cls in (dict, OrderedDict):
        return cls(zip(data, children, strict=True))
    if cls is deque:
        return deque(children, data)
    if cls is type(None):
        return None
    if cls in (tuple, list):
        return cls(children)
    if not hasattr(cls, "_fields"):
        raise make_error(ValueError, f"{cls.__name__} is not registered as a pytree node.")
    return cls(*children)


def _unwrap_aux_data(data: Any) -> Any:
    return data.value if isinstance(data, Static) else data


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """Return the leaves of `tree`, and its structure."""
    leaf_values, spec = _flatten(tree, is_leaf, _NAMESPACE)
    return leaf_values, PyTreeDef(_sort_dicts(spec) if active.settings.sort_dicts else spec)


def flatten_exactly(tree: PyTree) -> tuple[list[Any], PyTreeDef]:
    """Like `flatten`, but structures are equal only if their dict orders also match."""
    if active.settings.sort_dicts:
        return flatten(tree)
    leaf_values, spec = _flatten(tree, None, _ORDERED_NAMESPACE)
    return leaf_values, PyTreeDef(spec)


def make_exact_flattener(treedef: PyTreeDef) -> Callable[[PyTree], list[Any]]:
    """Return a fast function that lists the leaves of a tree whose exact structure is `treedef`.

    For any other tree it raises ValueError, or returns a subtree in place of a leaf.
    """
    spec, namespace = treedef.spec, _NAMESPACE if active.settings.sort_dicts else _ORDERED_NAMESPACE
    if _collect_node_types(spec).isdisjoint(_LOOSELY_MATCHED_TYPES):
        return spec.flatten_up_to

    def flatten_if_matching(tree: PyTree) -> list[Any]:
        leaf_values, actual_spec = _flatten(tree, None, namespace)
        if actual_spec != spec:
            raise ValueError
        return leaf_values

    return flatten_if_matching


def _flatten(tree: PyTree, is_leaf: IsLeaf, namespace: str) -> tuple[list[Any], optree.PyTreeSpec]:
    try:
        flattened = optree.tree_flatten(tree, is_leaf, namespace=namespace)
    except RecursionError:
        raise _make_depth_error(tree) from None
    spec = flattened[1]
    if namespace is _NAMESPACE and spec.num_nodes > 2 and _summarize_dicts(spec).has_unsorted_keys:
        return _reorder_leaves(spec, iter(flattened[0]))
    return flattened


def _reorder_leaves(
    spec: optree.PyTreeSpec, leaf_iterator: Iterator[Any]
) -> tuple[list[Any], optree.PyTreeSpec]:
    """Return the leaves and `spec`, with each dict of unsortable keys in its canonical order."""
    if (node := spec.one_level()) is None:
        return [next(leaf_iterator)], spec
    children = [_reorder_leaves(child, leaf_iterator) for child in spec.children()]
    if _has_unsorted_keys(node):
        children_by_key = dict(zip(node.entries(), children))
        node = _rebuild_dict_node(node, sort_canonically(node.entries()))
        children = [children_by_key[key] for key in node.entries()]
    child_specs = (child_spec for _, child_spec in children)
    ordered_leaves = [leaf for child_leaves, _ in children for leaf in child_leaves]
    return ordered_leaves, node.transform(None, lambda _: next(child_specs))


def _has_unsorted_keys(node: optree.PyTreeSpec) -> bool:
    """Whether `node` is a dict whose order in optree depends on the order of insertion."""
    return node.type in (dict, defaultdict) and not is_strictly_sorted(node.entries())


def _make_depth_error(tree: PyTree) -> Exception:
    message = f"This {type(tree).__name__} contains itself, or is nested about 1,000 deep."
    return make_error(ValueError, message, fix="A pytree must be a tree, and a shallower one.")


def _sort_dicts(spec: optree.PyTreeSpec) -> optree.PyTreeSpec:
    """Return `spec` with every dict in sorted key order."""
    if not _summarize_dicts(spec).has_dict:
        return spec
    # Only the specs of registered classes name a namespace. Their data must not outlive them.
    return spec.transform(_sort_dict_node) if spec.namespace else _sort_builtin_dicts(spec)


@functools.lru_cache(512)
def _sort_builtin_dicts(spec: optree.PyTreeSpec) -> optree.PyTreeSpec:
    return spec.transform(_sort_dict_node)


def _sort_dict_node(node: optree.PyTreeSpec) -> optree.PyTreeSpec:
    if node.type not in (dict, defaultdict) or _has_unsorted_keys(node):
        return node
    return _rebuild_dict_node(node, node.entries())


def _rebuild_dict_node(node: optree.PyTreeSpec, keys: Sequence[Any]) -> optree.PyTreeSpec:
    """Return the one-level structure `node`, with `keys` as its order of insertion."""
    children = dict.fromkeys(keys, optree.treespec_leaf())
    if node.type is dict:
        return optree.treespec_dict(children)
    example: Any = node.unflatten(node.entries())
    return optree.treespec_defaultdict(example.default_factory, children)


class _DictSummary(NamedTuple):
    has_dict: bool
    has_unsorted_keys: bool


_dict_summaries: dict[int, _DictSummary] = {}


def _summarize_dicts(spec: optree.PyTreeSpec) -> _DictSummary:
    """Describe the dicts in `spec`. The result is cached by its hash, which covers their keys."""
    summary = _dict_summaries.get(spec_hash := hash(spec))
    if summary is None:
        if len(_dict_summaries) > 4096:
            _dict_summaries.clear()
        is_sorted: list[bool] = []

        def visit_node(cls: type, data: Any, _: Any) -> None:
            if cls in (dict, defaultdict):
                is_sorted.append(is_strictly_sorted(data if cls is dict else data[1]))

        spec.walk([None] * spec.num_leaves, visit_node)
        summary = _dict_summaries[spec_hash] = _DictSummary(bool(is_sorted), not all(is_sorted))
    return summary


def _collect_node_types(spec: optree.PyTreeSpec) -> set[type]:
    node_types: set[type] = set()
    spec.walk([None] * spec.num_leaves, lambda cls, _, __: node_types.add(cls))
    return node_types


def leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of `tree`."""
    return _flatten(tree, is_leaf, _NAMESPACE)[0]


def structure(tree: PyTree, is_leaf: IsLeaf = None) -> PyTreeDef:
    """Return the structure of `tree`."""
    return flatten(tree, is_leaf)[1]


def tree_map(f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """Apply `f` to each leaf of `tree`, with the matching subtrees of `rest` as more arguments."""
    leaf_values, treedef = flatten(tree, is_leaf)
    try:
        others = [treedef.spec.flatten_up_to(other) for other in rest]
    except (ValueError, RecursionError):  # optree's message prints the entire subtree.
        others = None
    if others is None:
        reasons = (_describe_tree_difference(tree, other, is_leaf) for other in rest)
        raise make_error(
            ValueError, f"tree.map needs trees of one structure: {next(filter(None, reasons))}."
        )
    return treedef.spec.unflatten(map(f, leaf_values, *others))


def make_tuple_treedef(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """Return the structure of a tuple of trees with the structures `treedefs`."""
    return PyTreeDef(optree.treespec_tuple([t.spec for t in treedefs], namespace=_NAMESPACE))


def is_node(x: Any) -> bool:
    return not optree.tree_is_leaf(x, namespace=_NAMESPACE)


def flatten_one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return the (key, child) pairs of `node`, and its auxiliary data."""
    if custom := registry.get(type(node)):
        if custom.flatten_with_keys:
            pairs, data = custom.flatten_with_keys(node)
            return list(pairs), data
        children, data = custom.flatten(node)
        return [(FlattenedIndexKey(i), child) for i, child in enumerate(children)], data
    children, data, entries = optree.tree_flatten_one_level(node, namespace=_NAMESPACE)[:3]
    if type(node) in (dict, defaultdict) and not is_strictly_sorted(entries):
        spec = _flatten(node, lambda x: x is not node, _NAMESPACE)[1]
        entries = tuple(spec.entries())
        children = [node[key] for key in entries]
    return list(zip(_make_path_keys(type(node), entries), children)), data


def _make_path_keys(cls: Any, entries: Sequence[Any]) -> list[Any]:
    if registry.get(cls):
        return list(map(FlattenedIndexKey, entries))
    if hasattr(cls, "_fields"):
        return list(map(GetAttrKey, cls._fields))
    return list(map(DictKey if issubclass(cls, dict) else SequenceKey, entries))


def iterate_with_paths(
    tree: PyTree, is_leaf: Callable[[KeyPath, Any], bool] | None = None
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield (path, leaf) for each leaf of `tree`, in the order of `flatten`."""
    pending: list[tuple[KeyPath, Any]] = [((), tree)]
    while pending:
        path, x = pending.pop()
        if (is_leaf and is_leaf(path, x)) or not is_node(x):
            yield path, x
        elif len(path) > optree.MAX_RECURSION_DEPTH:
            raise _make_depth_error(tree)
        else:
            pending += [((*path, key), child) for key, child in reversed(flatten_one_level(x)[0])]


def format_path(path: KeyPath) -> str:
    return "".join(map(str, path))


def broadcast_prefix(
    prefix: PyTree, treedef: PyTreeDef, is_leaf: IsLeaf = None, match_loosely: bool = False
) -> list[Any] | None:
    """Return the leaf of `prefix` above each leaf of `treedef`, or None if it is not a prefix.

    If `match_loosely`, nodes need only have corresponding children, as a list and a tuple do.
    """
    leaf_values, spec = _flatten(prefix, is_leaf, _NAMESPACE)
    if spec.is_leaf():
        return leaf_values * treedef.num_leaves
    is_prefix = spec.is_prefix(treedef.spec)
    if not is_prefix and not match_loosely:
        return None
    leaf_iterator, broadcast_leaves, pending = iter(leaf_values), [], [(spec, treedef.spec)]
    while pending:
        prefix_spec, full_spec = pending.pop()
        if prefix_spec.is_leaf():
            broadcast_leaves += [next(leaf_iterator)] * full_spec.num_leaves
        elif is_prefix or _have_corresponding_children(prefix_spec, full_spec):
            pending += reversed(list(zip(prefix_spec.children(), full_spec.children())))
        else:
            return None
    return broadcast_leaves


def _have_corresponding_children(a: optree.PyTreeSpec, b: optree.PyTreeSpec) -> bool:
    """Whether the roots have equal child keys, and are of one type or are both sequences."""
    if a.type is None or b.type is None or a.entries() != b.entries():
        return False
    return a.type is b.type or all(issubclass(cls, (tuple, list)) for cls in (a.type, b.type))


def _describe_tree_difference(first: PyTree, second: PyTree, is_leaf: IsLeaf) -> str:
    return describe_difference(structure(first, is_leaf), structure(second), prefix=True)


def describe_difference(first: PyTreeDef, second: PyTreeDef, prefix: bool = False) -> str:
    """Describe the first difference between two structures. Return "" if there is none."""
    pending: list[tuple[KeyPath, optree.PyTreeSpec, optree.PyTreeSpec]]
    pending = [((), first.spec, second.spec)]
    while pending:
        path, a, b = pending.pop()
        if a.is_leaf() and (prefix or b.is_leaf()):
            continue
        roots = [spec.one_level() or spec for spec in (a, b)]
        if roots[0] != roots[1]:
            first_text, second_text = (
                "a leaf" if r.is_leaf() else PyTreeDef(r).format_structure()[:300] for r in roots
            )
            return (
                f"at {format_path(path) or 'the root'}, the first has {first_text} and the other "
                f"{second_text}"
            )
        paths = [(*path, key) for key in _make_path_keys(a.type, a.entries())]
        pending += reversed(list(zip(paths, a.children(), b.children())))
    return ""
