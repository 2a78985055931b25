"""Greedy choice of the order in which to evaluate a sum of a product of any number of arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback.compiler import tuning
from pullback.compiler.rewrites.product_trees import (
    Identity,
    Leaf,
    Product,
    Quotient,
    Sum,
    Tree,
    count_elements,
    get_operands,
    get_reduction_labels,
    merge_labels,
    walk_tree,
)
from pullback.compiler.rewrites.simplify import is_literal
from pullback.core.array import Array
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import Shape
from pullback.primitives.contraction import Labels


class Plan(NamedTuple):
    """An einsum equals `scale` times the value of `tree`, broadcast to the output labels."""

    tree: Tree
    scale: int
    mac_count: int


class Einsum:
    """The factors and divisors of a tree. Every label that is not in `out` is summed."""

    def __init__(self, tree: Tree, extents: Shape, out: Labels, one: Array) -> None:
        self.extents, self.out, self.one = extents, out, Leaf(one, ())
        self.reduction_labels = {
            label for node in walk_tree(tree) for label in get_reduction_labels(node)
        }
        self.divisors = [node.rhs for node in walk_tree(tree) if isinstance(node, Quotient)]
        self.factors: list[Leaf | Identity] = []
        self.sign = 1
        for factor in _list_factors(tree):
            if isinstance(factor, Leaf) and is_literal(factor.array, -1):
                self.sign = -self.sign
            elif not (isinstance(factor, Leaf) and is_literal(factor.array, 1)):
                self.factors.append(factor)
        while self._eliminate_identity():
            pass

    def _eliminate_identity(self) -> bool:
        """Replace one sum against an identity matrix by renaming a label, if there is one."""
        for factor in self.factors:
            others = [x for x in self.factors if x is not factor]
            is_diagonal = any(set(factor.labels) <= set(x.labels) for x in others + self.divisors)
            if not isinstance(factor, Identity) or is_diagonal:
                continue
            for old, new in factor.labels, factor.labels[::-1]:
                if old in self.reduction_labels:
                    self.reduction_labels.remove(old)
                    self.factors = [_rename_label(x, old, new) for x in others]
                    self.divisors = [_rename_label(x, old, new) for x in self.divisors]
                    return True
        return False

    def make_plan(self) -> Plan:
        """Multiply, at each step, the pair of factors whose product is cheapest."""
        trees = self._apply_divisors() or [self.one]
        used = {label for tree in trees for label in tree.labels}
        scale = self.sign * count_elements(self.extents, self.reduction_labels - used)
        if len(trees) == 2:
            small, large = sorted(trees, key=self._count_elements)
            if set(small.labels) <= set(large.labels) and self._list_private_labels(large, [small]):
                # Summing `large` first would read as much, and would need a guard.
                trees = [Product(large, small, large.labels)]
        trees = [self._sum_private_labels(x, remove_items(trees, [i])) for i, x in enumerate(trees)]
        mac_count = 0
        while len(trees) > 1:
            pairs = itertools.combinations(range(len(trees)), 2)
            products = {pair: self._multiply_pair(trees, pair) for pair in pairs}
            pair = min(products, key=lambda pair: self._estimate_cost(products[pair]))
            trees = [*remove_items(trees, pair), products[pair]]
            mac_count += self._count_macs(products[pair])
        return Plan(trees[0], scale, mac_count)

    def _count_elements(self, tree: Tree) -> int:
        return count_elements(self.extents, tree.labels)

    def _count_macs(self, product: Product) -> int:
        return count_elements(self.extents, product.labels + product.reduction_labels)

    def _estimate_cost(self, product: Product) -> int:
        return self._count_macs(product) + tuning.STORE_COST_MACS * self._count_elements(product)

    def _apply_divisors(self) -> list[Tree]:
        """Divide the smallest factor that has all of a divisor's labels, or else 1."""
        trees: list[Tree] = list(self.factors)
        for divisor in self.divisors:
            candidates = [
                x
                for x in trees
                if not isinstance(x, Identity) and set(divisor.labels) <= set(x.labels)
            ]
            dividend = min(candidates, key=self._count_elements, default=self.one)
            quotient = Quotient(dividend, divisor, merge_labels(dividend, divisor))
            trees = [*(x for x in trees if x is not dividend), quotient]
        return trees

    def _list_private_labels(self, tree: Tree, others: Sequence[Tree]) -> Labels:
        """Return the summed labels of `tree` that none of `others` has."""
        shared = set(self.out).union(*[x.labels for x in others])
        return tuple(label for label in tree.labels if label not in shared)

    def _sum_private_labels(self, tree: Tree, others: Sequence[Tree]) -> Tree:
        reduction_labels = self._list_private_labels(tree, others)
        labels = tuple(label for label in tree.labels if label not in reduction_labels)
        return Sum(tree, labels, reduction_labels) if reduction_labels else tree

    def _multiply_pair(self, trees: Sequence[Tree], pair: Sequence[int]) -> Product:
        lhs, rhs = sorted(take_items(trees, pair), key=lambda x: -self._count_elements(x))
        product = Product(lhs, rhs, merge_labels(lhs, rhs))
        reduction_labels = self._list_private_labels(product, remove_items(trees, pair))
        labels = merge_labels(lhs, rhs, reduction_labels)
        if set(labels) <= set(self.out):
            labels = tuple(label for label in self.out if label in labels)
        return Product(lhs, rhs, labels, reduction_labels)


def _list_factors(tree: Tree) -> Iterator[Leaf | Identity]:
    if isinstance(tree, Leaf | Identity):
        yield tree
    for operand in [tree.lhs] if isinstance(tree, Quotient) else get_operands(tree):
        yield from _list_factors(operand)


def _rename_label[T: Leaf | Identity](factor: T, old: int, new: int) -> T:
    return replace(factor, labels=tuple(new if label == old else label for label in factor.labels))
