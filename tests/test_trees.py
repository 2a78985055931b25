"""Pytree functions match JAX, and registered classes work under every transform."""

import collections
import dataclasses
import operator
import pickle

import jax
import jax.flatten_util
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import tree, tree_util
from pullback.core import settings
from pullback.flatten_util import ravel_pytree

Pair = collections.namedtuple("Pair", "left right")


def make_container_strategy(children):
    dicts = st.dictionaries(st.sampled_from("zyab"), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3), st.tuples(children), st.builds(Pair, children, children),
        dicts, dicts.map(collections.OrderedDict),
        dicts.map(lambda d: collections.defaultdict(list, d)),
    )  # fmt: skip


TREES = st.recursive(st.none() | st.integers(0, 99), make_container_strategy, max_leaves=10)


@tree_util.register_pytree_node_class
class Affine:
    """The constructor converts its arguments, so it would fail on placeholder leaves."""

    def __init__(self, weight, bias):
        self.weight, self.bias = jnp.array(weight), jnp.array(bias)

    def __call__(self, x):
        return self.weight * x + self.bias

    def tree_flatten(self):
        return (self.weight, self.bias), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@tree_util.register_dataclass
@dataclasses.dataclass
class Table:
    values: object
    grid: object = tree.static(default=None)


def describe_tree_results(api, x):
    """Return the repr of the results of all tree functions of `api` on `x`."""
    t, util = api.tree, api.tree_util
    leaves, structure = t.flatten(x)
    at_depth_2 = lambda path, _: len(path) == 2
    pairs, shallow = t.flatten_with_path(x, at_depth_2, is_leaf_takes_path=True)
    return repr([
        leaves, structure.num_nodes, t.unflatten(structure, leaves), t.all(x),
        t.map(operator.add, x, x), t.leaves(x, lambda node: isinstance(node, list)),
        t.map_with_path(lambda path, a, b: util.keystr(path, simple=True, separator="/"), x, x),
        t.leaves_with_path(x), pairs, shallow.unflatten(range(len(pairs))),
        t.reduce(operator.sub, x, 5), t.reduce_associative(operator.sub, x, identity=5),
        t.broadcast([1, 2], [x, x]), t.transpose(t.structure([0, 0]), None, [x, x]),
        [child.num_leaves for child in util.treedef_children(structure)],
        util.treedef_is_leaf(structure), util.all_leaves([1, x]), util.is_tree_node(type(x)),
        util.treedef_tuple([structure] * 2) == t.structure((x, x)),
        structure.walk(lambda children, _: list(children), str, leaves),
        structure.from_iterable_tree(structure.walk(lambda children, _: children, int, leaves)),
        util.is_tree_node(type(x)) and list(util.flatten_one_level(x)[0]),
    ])  # fmt: skip


@given(TREES)
def test_tree_functions_match_jax_in_jax_dialect(x):
    with settings.override(**settings.JAX_DIALECT):
        assert describe_tree_results(pullback, x) == describe_tree_results(jax, x)


@given(TREES)
def test_treedef_is_picklable(x):
    leaves, structure = tree.flatten([x, Table(1, "grid")])
    restored = pickle.loads(pickle.dumps(structure))
    assert restored == structure and hash(restored) == hash(structure)
    assert restored.unflatten(leaves) == [x, Table(1, "grid")]


def test_treedef_repr_matches_jax():
    x = {"a": [1, None], "b": (2,)}
    assert repr(tree.structure(x)) == repr(jax.tree.structure(x))


def test_dicts_preserve_order_and_match_by_key():
    sizes = {"rows": 1.0, "columns": 2.0}
    assert list(tree.map(operator.sub, sizes, {"columns": 2, "rows": 1}).items()) == [
        ("rows", 0), ("columns", 0),
    ]  # fmt: skip
    first = lambda d: next(iter(d.values()))
    jitted = pullback.jit(first)
    assert [jitted(sizes), jitted(dict(reversed(sizes.items())))] == [1, 2]
    assert pullback.grad(first)(sizes) == {"rows": 1, "columns": 0}


def test_class_with_converting_constructor_supports_all_transforms():
    model = Affine([1.0, 2.0], [3.0, 4.0])
    loss = lambda m: (m(2.0) ** 2).sum()
    assert_array_equal(tree.map(lambda x: 2 * x, model).bias, [6, 8])
    assert_array_equal(pullback.vmap(lambda m: m(2.0))(model), [5, 8])
    assert_array_equal(pullback.jit(lambda m: m)(model).weight, [1, 2])
    assert_array_equal(pullback.grad(loss)(model).weight, [20, 32])
    blocks = tree.leaves(pullback.hessian(loss)(model))
    assert_allclose(blocks, [scale * np.eye(2) for scale in (8, 4, 4, 2)])
    for jacobian in pullback.jacfwd, pullback.jacrev:
        blocks = tree.leaves(jacobian(lambda m: Affine(m.bias, m.weight))(model))
        assert_allclose(blocks, [scale * np.eye(2) for scale in (0, 1, 1, 0)])


def test_registered_class_gets_default_repr():
    assert repr(Affine(1, 2)).startswith("Affine(weight=Array(1")
    assert repr(Table(1)) == "Table(values=1, grid=None)"


def test_static_array_fields_are_compared_by_value():
    traced_grids = []

    @pullback.jit
    def compute_total(table):
        traced_grids.append(table.grid)
        return table.values * np.sum(table.grid)

    grids = [np.ones(3), np.ones(3), np.arange(3.0) * 2, 1, 1.0]
    assert [compute_total(Table(2.0, grid)) for grid in grids] == [6, 6, 12, 2, 2]
    assert len(traced_grids) == 4


def test_register_with_keys_sets_key_paths():
    @tree_util.register_pytree_with_keys_class
    class Box:
        def __init__(self, item):
            self.item = item

        def tree_flatten_with_keys(self):
            return [(tree_util.GetAttrKey("item"), self.item)], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    named = tree.map_with_path(lambda path, _: tree_util.keystr(path), Box({"t": Table([0])}))
    assert named.item["t"].values == [".item['t'].values[0]"]


@pytest.mark.filterwarnings("error")
def test_namedtuple_can_be_registered_with_static_field():
    Tagged = collections.namedtuple("Tagged", "value tag")
    tree_util.register_pytree_node(Tagged, lambda t: ([t.value], t.tag), lambda t, v: Tagged(*v, t))
    assert pullback.jit(lambda t: t)(Tagged(1, "metres")) == (1, "metres")


def test_static_classes_and_partials_pass_through_jit():
    @tree_util.register_static
    class Mode(str):
        pass

    apply = pullback.jit(lambda f, mode: f(3) if mode == "on" else 0)
    double = tree_util.Partial(jnp.multiply, 2)
    assert [apply(double, Mode("on")), apply(double, Mode("off"))] == [6, 0]
    assert tree.leaves(double) == [2]


def test_ravel_pytree_matches_jax_and_round_trips():
    x = {"w": np.float32([[1, 2], [3, 4]]), "n": np.int32([5]), "none": np.zeros((0, 2), bool)}
    flat, unravel = ravel_pytree(x)
    assert_array_equal(flat, jax.flatten_util.ravel_pytree(x)[0], strict=True)
    for actual, expected in zip(
        tree.leaves(pullback.jit(unravel)(flat)), tree.leaves(x), strict=True
    ):
        assert_array_equal(actual, expected, strict=True)
    assert_array_equal(pullback.grad(lambda v: unravel(v)["w"][1, 0])(flat), [0, 0, 0, 1, 0])
    assert unravel == ravel_pytree(x)[1] and ravel_pytree([])[0].shape == (0,)
    with pytest.raises(ValueError, match=r"f32\[5\]"):
        unravel(flat[1:])


def make_cyclic_list():
    x = []
    x.append(x)
    return x


PAIR = tree.structure([0, 0])


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda: tree.map(max, {"a": [{"w": 1}]}, {"a": [{"v": 1}]}), ValueError, r"\['a'\]\[0\]"),
        (lambda: tree.map_with_path(max, [[1]], [(1,)]), ValueError, r"at \[0\]"),
        (lambda: tree.broadcast([1], [1, 2]), ValueError, "prefix"),
        (lambda: tree.unflatten(PAIR, [1]), ValueError, "1 leaves for a structure of 2"),
        (lambda: tree.unflatten([1, 2], PAIR), TypeError, "structure first"),
        (lambda: tree.transpose(PAIR, PAIR, [[1, 2], [3]]), TypeError, r"at \[1\]"),
        (lambda: tree.reduce(max, []), TypeError, "initializer"),
        (lambda: tree.leaves_with_path(make_cyclic_list()), ValueError, "contains itself"),
        (
            lambda: tree.leaves_with_path(make_cyclic_list(), lambda _: False),
            ValueError,
            "contains itself",
        ),
        (lambda: tree_util.register_static(Table), ValueError, "already registered"),
        (lambda: tree_util.register_pytree_node_class(Pair), AttributeError, "tree_flatten"),
        (lambda: tree_util.register_dataclass(Table, ["values"], []), ValueError, "grid"),
        (lambda: tree_util.register_dataclass(Table, ["values"]), TypeError, "both"),
    ],
)
def test_errors_include_source_line_and_cause(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern) as caught:
        invalid_call()
    assert "test_trees.py:" in str(caught.value)
