"""Reassociation of sums of products. It changes rounding, and may skip structural zeros.

The operands of a sum or a contraction are parsed into the products that define them. If those have
much smaller factors, the whole is an einsum over the factors, and is evaluated in the cheapest
order. So a sum over examples of outer products is one matmul, the squared norm of an outer product
is a product of norms, a per-example scale moves into a factor, and an identity matrix folds away.
`guards` keeps the result within the accuracy contract.
"""

import functools
import math
from collections.abc import Sequence

from pullback.compiler import tuning
from pullback.compiler.rewrites import guards
from pullback.compiler.rewrites.contraction_order import Einsum
from pullback.compiler.rewrites.driver import (
    Definition,
    Rules,
    get_analysis_cache,
    get_definition,
    is_guarded,
    mark_guarded,
)
from pullback.compiler.rewrites.product_trees import (
    Evaluator,
    Identity,
    Leaf,
    Mask,
    MaskRows,
    Product,
    Quotient,
    Sum,
    Tree,
    count_elements,
    has_sum,
    merge_labels,
    walk_tree,
)
from pullback.compiler.rewrites.slice_pushdown import find_iota_axis
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import StagedTracer
from pullback.core.tuples import invert_permutation, remove_items, replace_item, take_items
from pullback.core.types import Shape
from pullback.primitives import arithmetic
from pullback.primitives.contraction import Contract, Labels
from pullback.primitives.elementwise import Convert, convert, scalar_like
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose, reshape
from pullback.primitives.slices import Concatenate

rules = Rules()
Axes = Sequence[int | None]
"""The label of each axis of an array, or of one that it broadcasts to."""
type Operand = tuple[Array, Labels]
"""An array, and the labels of its axes whose extent exceeds 1."""


def _label_operand(x: Array, axes: Axes) -> Operand:
    pairs = zip(axes[len(axes) - x.ndim :], x.shape)
    return x, tuple(label for label, size in pairs if size != 1 and label is not None)


class _Parser:
    """Parses arrays into product trees.

    `max_degree` limits how many inner sums may be multiplied together. Distributing one keeps the
    componentwise error bound. Two are allowed only as a square, for which there is a guard.
    """

    def __init__(self, extents: Shape, prefers_rhs: bool) -> None:
        self.extents, self.prefers_rhs = extents, prefers_rhs
        self.saved_macs: dict[Tree, int] = {}
        """The cost of each contraction that was parsed, and so need not be computed."""
        self.masked_size = math.inf
        """The size of a `MaskRows` result. It is too large to store, so any smaller factors do."""

    def parse(self, operand: Operand, max_degree: int, depth: int) -> Tree:
        """Return `operand` as a tree of much smaller arrays, or else as a leaf."""
        x, labels = operand
        if not isinstance(x, StagedTracer):
            return Leaf(x, labels)
        # Operands are shared, so without this memo a chain of squares takes exponential time.
        min_leaf_depths = get_analysis_cache()
        key = _Parser, x.variable, max_degree, self.prefers_rhs, self.masked_size
        if depth >= min_leaf_depths.get(key, tuning.MAX_PRODUCT_PARSE_DEPTH):
            return Leaf(x, labels)
        tree = self._parse_definition(operand, max_degree, depth + 1)
        if tree is not None and len(nodes := list(walk_tree(tree))) <= tuning.MAX_PRODUCT_NODES:
            sizes = [count_elements(self.extents, y.labels) for y in nodes if isinstance(y, Leaf)]
            max_size = x.size - 1 if x.size == self.masked_size else x.size // 2
            if any(isinstance(y, Identity) for y in nodes) or max(sizes) <= max_size:
                return tree
        min_leaf_depths[key] = depth
        return Leaf(x, labels)

    def parse_product(
        self, lhs: Operand, rhs: Operand, reduction_labels: Labels, max_degree: int, depth: int
    ) -> Product:
        is_square = lhs[0] is rhs[0] and lhs[1] == rhs[1]
        if is_square:
            a, b = (self.parse(x, max_degree // 2, depth) for x in (lhs, rhs))
        elif self.prefers_rhs:
            b = self.parse(rhs, max_degree, depth)
            a = self.parse(lhs, 0 if has_sum(b) else max_degree, depth)
        else:
            a = self.parse(lhs, max_degree, depth)
            b = self.parse(rhs, 0 if has_sum(a) else max_degree, depth)
        return Product(a, b, merge_labels(a, b, reduction_labels), reduction_labels, is_square)

    def _parse_definition(self, operand: Operand, max_degree: int, depth: int) -> Tree | None:
        x, labels = operand
        remaining = iter(labels)
        axes = [None if size == 1 else next(remaining) for size in x.shape]

        def parse_operand(source: Array, axes: Axes = axes) -> Tree:
            return self.parse(_label_operand(source, axes), max_degree, depth)

        match get_definition(x):
            case Definition(Reshape(), [source]) if _squeeze_shape(source) == _squeeze_shape(x):
                return self.parse((source, labels), max_degree, depth)
            case Definition(Transpose(order), [source]):
                return parse_operand(source, take_items(axes, invert_permutation(order)))
            case Definition(Broadcast(), [source]):
                return parse_operand(source)
            case Definition(arithmetic.mul, [a, b]):
                lhs, rhs = _label_operand(a, axes), _label_operand(b, axes)
                return self.parse_product(lhs, rhs, (), max_degree, depth)
            case Definition(arithmetic.neg, [a]):
                tree = parse_operand(a)
                return Product(tree, Leaf(scalar_like(a, -1), ()), tree.labels)
            case Definition(arithmetic.div, [a, b]):
                tree, divisor = parse_operand(a), Leaf(*_label_operand(b, axes))
                return Quotient(tree, divisor, merge_labels(tree, divisor))
            case Definition(MaskRows(), [flags, a, _]):
                self.masked_size = x.size
                tree, mask = parse_operand(a), Mask(*_label_operand(convert(flags, x.dtype), axes))
                return Product(tree, mask, merge_labels(tree, mask))
            case Definition(Convert(), [flags]) if len(labels) == 2 and _is_identity(flags):
                return Identity(labels)
            case Definition(Contract(extents, lhs_labels, rhs_labels, out, ()) as op, [a, b]):
                inner = [label for label in lhs_labels if label not in out and extents[label] != 1]
                if inner and not max_degree:
                    return None
                reduction_labels = tuple(range(len(self.extents), len(self.extents) + len(inner)))
                self.extents += take_items(extents, inner)
                renamed = dict(zip((*out, *inner), (*axes, *reduction_labels)))
                lhs = _label_operand(a, list(map(renamed.get, lhs_labels)))
                rhs = _label_operand(b, list(map(renamed.get, rhs_labels)))
                product = self.parse_product(
                    lhs, rhs, reduction_labels, 1 if inner else max_degree, depth
                )
                self.saved_macs[product] = op.mac_count if inner and not is_guarded(x) else 0
                return product
        return None


def parse_factors(x: Array) -> tuple[Tree, Shape]:
    """Parse an operand of `MaskRows`, with its axes as labels. Also return each label's extent."""
    parser = _Parser(x.shape, prefers_rhs=False)
    parser.masked_size = x.size
    return parser.parse(_label_operand(x, range(x.ndim)), 1, 0), parser.extents


def _squeeze_shape(x: Array) -> list[int]:
    return [size for size in x.shape if size != 1]


def _is_identity(flags: Array) -> bool:
    match get_definition(flags):
        case Definition(arithmetic.eq, [a, b]) if a.size == b.size and flags.size == a.size**2:
            return find_iota_axis(a) is not None and find_iota_axis(b) is not None
    return False


def _reassociate_products(
    operands: Sequence[tuple[Array, Labels]], extents: Shape, out: Labels
) -> tuple[Array, bool] | None:
    """Return the sum of the product of `operands` in a cheaper order, and whether it is guarded."""
    dtype, mac_count = operands[0][0].dtype, math.prod(extents)
    if dtype not in (dtypes.float32, dtypes.float64) or mac_count < tuning.MIN_REASSOCIATED_TERMS:
        return None
    # An operand with little reuse costs several multiply-adds per element to compute. Otherwise the
    # original order is as fast as one with nearly as many multiply-adds.
    largest, one = max(x.size for x, _ in operands), scalar_like(operands[0][0], 1)
    best, min_cost = None, mac_count + 4 * largest if mac_count < 4 * largest else 0.75 * mac_count
    reduction_labels = tuple(
        label for label, size in enumerate(extents) if label not in out and size != 1
    )
    labelled = [_label_operand(x, labels) for x, labels in operands]
    for max_degree, prefers_rhs in (0, False), (2, False), (2, True):
        parser = _Parser(extents, prefers_rhs)
        tree: Tree
        if len(labelled) == 2:
            tree = parser.parse_product(labelled[0], labelled[1], reduction_labels, max_degree, 0)
        else:
            terms = parser.parse(labelled[0], max_degree, 0)
            tree = Sum(
                terms, tuple(x for x in terms.labels if x not in reduction_labels), reduction_labels
            )
        _, *nodes = walk_tree(tree)
        arrays = [node.array if isinstance(node, Leaf) else None for node in nodes]
        if len(nodes) == len(operands) and all(x is y for x, (y, _) in zip(arrays, operands)):
            continue
        einsum = Einsum(tree, parser.extents, out, one)
        if len(einsum.factors) + len(einsum.divisors) > tuning.MAX_PRODUCT_FACTORS:
            continue
        plan = einsum.make_plan()
        saved_macs = sum(parser.saved_macs.get(node, 0) for node in nodes)
        is_masked = any(isinstance(node, Mask) for node in nodes)  # Its memory outweighs overheads.
        cost = plan.mac_count - (1 if is_masked else 0.99) * saved_macs
        if guards.needs_guard(plan.tree) and not is_masked:
            cost += guards.estimate_guard_cost(plan.tree, parser.extents)
        if cost < min_cost:
            min_cost, best = cost, (tree, plan, Evaluator(parser.extents, dtype))
    if best is None:
        return None
    tree, plan, evaluator = best
    result = evaluator.broadcast(plan.tree, out) * float(plan.scale)
    if not guards.needs_guard(plan.tree):
        return result, False
    return guards.guard_result(result, plan, evaluator, tree, out), True


@rules.register(Reduce)
def reassociate_sum(op: Reduce, x: Array) -> Array | None:
    if op.op != "add":
        return None
    labels = tuple(range(x.ndim))
    return _finish_rewrite(
        _reassociate_products([(x, labels)], x.shape, remove_items(labels, op.axes)), op, x
    )


def _finish_rewrite(
    rewrite: tuple[Array, bool] | None, op: Reduce | Contract, *args: Array
) -> Array | None:
    if rewrite is None:
        return None
    result, has_guard = rewrite
    if has_guard:
        mark_guarded(result, Definition(op, args))
    return result


def match_square(x: Array) -> Array | None:
    """Return `a` if `x` is defined as `a * a`, or else None."""
    match get_definition(x):
        case Definition(arithmetic.mul, [a, b]) if a is b:
            return a
    return None


@rules.register(Contract)
def reassociate_contraction(op: Contract, lhs: Array, rhs: Array) -> Array | None:
    if op.window_constraints:
        return None
    rewrite = _reassociate_products([(lhs, op.lhs), (rhs, op.rhs)], op.extents, op.out)
    return _finish_rewrite(rewrite, op, lhs, rhs)


@rules.register(Reduce)
def sum_before_reshape(op: Reduce, x: Array) -> Array | None:
    """Reduce the source of a flattened array, or its square, to expose its definition to the
    rules.
    """
    base, first = match_square(x), min(op.axes, default=x.ndim)
    source = _match_flatten(x if base is None else base, first)
    if source is None or not op.axes or op.axes != tuple(range(first, x.ndim)):
        return None
    terms = source if base is None else source * source
    return Reduce(op.op, tuple(range(first, source.ndim)))(terms)


@rules.register(Reduce)
def sum_before_concatenation(op: Reduce, x: Array) -> Array | None:
    """Distribute a sum, or a sum of squares, over a concatenation, as in a global gradient norm."""
    base = match_square(x)
    match get_definition(x if base is None else base):
        case Definition(Concatenate(axis), parts) if axis in op.axes and op.op == "add":
            if x.size >= tuning.MIN_REASSOCIATED_TERMS * len(parts) and dtypes.is_inexact(x.dtype):
                return functools.reduce(
                    arithmetic.add, [op(y if base is None else y * y) for y in parts]
                )
    return None


@rules.register(Contract)
def contract_before_reshape(op: Contract, lhs: Array, rhs: Array) -> Array | None:
    """Reassociate a contraction through a reshape that flattened a spatial axis of an operand."""
    for side, x, labels, others in (0, lhs, op.lhs, op.rhs), (1, rhs, op.rhs, op.lhs):
        source = _match_flatten(x, x.ndim - 1) if labels and not op.window_constraints else None
        if source is None or labels[-1] in others:
            continue
        sizes = source.shape[x.ndim - 1 :]
        new = tuple(range(len(op.extents), len(op.extents) + len(sizes)))
        out = tuple(a for label in op.out for a in (new if label == labels[-1] else [label]))
        operands = replace_item([(lhs, op.lhs), (rhs, op.rhs)], side, (source, labels[:-1] + new))
        rewrite = _reassociate_products(
            operands, replace_item(op.extents, labels[-1], 1) + sizes, out
        )
        if rewrite is not None:
            return reshape(rewrite[0], op.get_shape(op.out))
    return None


def _match_flatten(x: Array, leading_ndim: int) -> Array | None:
    """Return the computed array that `x` flattens after its first `leading_ndim` axes, or None."""
    match get_definition(x):
        case Definition(Reshape(), [source]) if (
            source.ndim > x.ndim and get_definition(source) is not None
        ):
            return source if source.shape[:leading_ndim] == x.shape[:leading_ndim] else None
    return None
