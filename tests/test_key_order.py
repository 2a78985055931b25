"""Equal dicts flatten in one order, whatever their keys and their order of insertion."""

import enum
import itertools
from collections import defaultdict
from dataclasses import dataclass

import pytest

import pullback as pb
from pullback.core import settings

Color = enum.Enum("Color", "RED GREEN BLUE")


@dataclass(frozen=True)
class Label:
    text: str


@pb.dataclass
class Box:
    contents: object


KEY_SETS = {
    "enums": list(Color),
    "complex": [1j, 2j, 3 + 0j],
    "frozensets": [frozenset({1}), frozenset({2}), frozenset({1, 2}), frozenset({3})],
    "tuples": [(1, "a"), (1, 2), (0, None), (2, 0)],
    "dataclasses": [Label("a"), Label("b"), Label("c")],
    "objects": [object(), object(), object()],
    "classes": [int, float, str],
    "mixed": [2, 1, "a", Color.RED, Color.BLUE],
}


@pytest.mark.parametrize("sort_dicts", [False, True])
@pytest.mark.parametrize("keys", KEY_SETS.values(), ids=KEY_SETS)
def test_leaf_order_is_independent_of_insertion_order(keys, sort_dicts):
    items = [(key, (i, {"x": -i})) for i, key in enumerate(keys)]
    trees = [[dict(p), None, Box(defaultdict(list, p))] for p in itertools.permutations(items)]
    with settings.override(sort_dicts=sort_dicts):
        expected_leaves, expected_structure = pb.tree.flatten(trees[0])
        for tree in trees:
            assert pb.tree.flatten(tree) == (expected_leaves, expected_structure)
            assert pb.tree.leaves(tree) == expected_leaves
            assert [x for _, x in pb.tree.leaves_with_path(tree)] == expected_leaves
            assert pb.tree.unflatten(pb.tree.structure(tree), expected_leaves) == tree


@pytest.mark.parametrize("sort_dicts", [False, True])
def test_transforms_match_values_by_key(sort_dicts):
    first, second = {Color.RED: 1.0, Color.BLUE: 2.0}, {Color.BLUE: 20.0, Color.RED: 10.0}
    subtract = pb.jit(lambda x: x[Color.RED] - x[Color.BLUE])
    with settings.override(sort_dicts=sort_dicts):
        assert [subtract(x) for x in (first, second, first)] == [-1, -10, -1]
        assert pb.jvp(subtract, (first,), (second,)) == (-1, -10)
        assert pb.grad(subtract)(second) == {Color.RED: 1, Color.BLUE: -1}


def test_indistinguishable_keys_raise():
    class Opaque:
        def __hash__(self):
            return 0

    with pytest.raises(ValueError, match="cannot be ordered"):
        pb.tree.leaves({Opaque(): 1, Opaque(): 2})
