"""Expression trees of products, quotients and sums over arrays whose axes have einsum labels.

A tree fixes an order of evaluation. `reassociation` parses the program's order, `contraction_order`
builds a cheaper one, and `guards` chooses between them at run time.
"""

import math
from collections.abc import Iterator

from pullback.compiler.rewrites.driver import emit_unchanged
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen, record
from pullback.core.primitive import Primitive
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import Shape
from pullback.primitives.contraction import Contract, Labels
from pullback.primitives.elementwise import Select, convert, where
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import broadcast_to, iota, reshape, transpose


@record
class Leaf:
    """An array, with a label for each axis whose extent exceeds 1."""

    array: Array
    labels: Labels


@frozen
class MaskRows(Select):
    """A select whose last operand is 0, and which may be reassociated as a product with a `Mask`.

    The program's own selects are not: they often hide NaNs, which would always fail the guard.
    """


class Mask(Leaf):
    """An array of 0 and 1. A product with its 0 is 0, even if the other factor is not finite."""


@record
class Identity:
    """An identity matrix."""

    labels: Labels


@record
class Product:
    """`lhs * rhs`, summed over `reduction_labels`."""

    lhs: "Tree"
    rhs: "Tree"
    labels: Labels
    reduction_labels: Labels = ()
    is_square: bool = False
    """Whether `lhs` and `rhs` are the same value. Their inner sums have distinct labels."""


@record
class Quotient:
    lhs: "Tree"
    rhs: Leaf
    labels: Labels


@record
class Sum:
    operand: "Tree"
    labels: Labels
    reduction_labels: Labels


type Tree = Leaf | Identity | Product | Quotient | Sum


def merge_labels(lhs: Tree, rhs: Tree, reduction_labels: Labels = ()) -> Labels:
    """Return the distinct labels of `lhs` and then `rhs`, except `reduction_labels`."""
    return tuple(
        label for label in dict.fromkeys(lhs.labels + rhs.labels) if label not in reduction_labels
    )


def get_operands(tree: Tree) -> tuple[Tree, ...]:
    match tree:
        case Product(lhs, rhs) | Quotient(lhs, rhs):
            return lhs, rhs
        case Sum(operand):
            return (operand,)
    return ()


def get_reduction_labels(tree: Tree) -> Labels:
    return tree.reduction_labels if isinstance(tree, Product | Sum) else ()


def walk_tree(tree: Tree) -> Iterator[Tree]:
    yield tree
    for operand in get_operands(tree):
        yield from walk_tree(operand)


def has_sum(tree: Tree) -> bool:
    return any(map(get_reduction_labels, walk_tree(tree)))


def count_elements(extents: Shape, labels: Labels | set[int]) -> int:
    return math.prod(take_items(extents, labels))


def align_to_labels(x: Array, labels: Labels, order: Labels) -> Array:
    """Return `x`, whose axes have `labels`, with one axis for each label of `order`."""
    sizes = dict(zip(labels, x.shape))
    transposed = transpose(x, [labels.index(label) for label in order if label in sizes])
    return reshape(transposed, [sizes.get(label, 1) for label in order])


class Evaluator:
    """Emits the operations of trees into the rewriting trace, each subtree once."""

    def __init__(self, extents: Shape, dtype: DType) -> None:
        self.extents, self.dtype = extents, dtype
        self._values: dict[Tree, Array] = {}

    def evaluate(self, tree: Tree) -> Array:
        """Return the value of `tree`, with one axis for each of its labels."""
        if tree not in self._values:
            self._values[tree] = self._emit_tree(tree)
        return self._values[tree]

    def broadcast(self, tree: Tree, labels: Labels) -> Array:
        """Return the value of `tree`, broadcast to `labels`."""
        return broadcast_to(self._align_tree(tree, labels), take_items(self.extents, labels))

    def read_leaf(self, leaf: Leaf) -> Array:
        return reshape(leaf.array, take_items(self.extents, leaf.labels))

    def make_indices(self, label: int, axis: int) -> Array:
        """Return the indices of `label`, along `axis` of a matrix."""
        return iota(self.extents[label], axis, 2)

    def apply_sum(self, primitive: Primitive, *operands: Array) -> Array:
        """Apply a reduction or a contraction, so that no rule reassociates it."""
        return emit_unchanged(primitive, *operands)[0]

    def _align_tree(self, tree: Tree, labels: Labels) -> Array:
        return align_to_labels(self.evaluate(tree), tree.labels, labels)

    def _emit_tree(self, tree: Tree) -> Array:
        match tree:
            case Leaf():
                return self.read_leaf(tree)
            case Identity((row, column)):
                is_diagonal = self.make_indices(row, 0) == self.make_indices(column, 1)
                return convert(is_diagonal, self.dtype)
            case Quotient(lhs, rhs, labels):
                return self._align_tree(lhs, labels) / self._align_tree(rhs, labels)
            case Product(lhs, Mask() as mask, labels, ()):
                return where(self._align_tree(mask, labels) != 0, self._align_tree(lhs, labels), 0)
            case Product(lhs, rhs, labels, ()):
                return self._align_tree(lhs, labels) * self._align_tree(rhs, labels)
            case Product(lhs, rhs, labels, reduction_labels):
                lhs_labels, rhs_labels = (
                    tuple(dict.fromkeys(x.labels + reduction_labels)) for x in (lhs, rhs)
                )
                used = tuple(dict.fromkeys(lhs_labels + rhs_labels))
                a, b, c = (tuple(map(used.index, x)) for x in (lhs_labels, rhs_labels, labels))
                operands = self.broadcast(lhs, lhs_labels), self.broadcast(rhs, rhs_labels)
                return self.apply_sum(Contract(take_items(self.extents, used), a, b, c), *operands)
            case Sum(operand, labels, reduction_labels):
                used = tuple(dict.fromkeys(operand.labels + reduction_labels))
                axes = tuple(sorted(map(used.index, reduction_labels)))
                total = self.broadcast(operand, used)
                if axes:  # Axes of extent 1 have no label.
                    total = self.apply_sum(Reduce("add", axes), total)
                return align_to_labels(total, remove_items(used, axes), labels)
        raise AssertionError(f"Malformed product tree: {tree}")
