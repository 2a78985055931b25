"""Run-time guards, which make a reassociated sum of products meet the accuracy contract.

Reassociation keeps the componentwise error bound of the original order, with three exceptions:

- An intermediate overflows, or an operand is not finite. Then the result is not finite.
- An intermediate underflows, and later factors amplify its absolute error.
- The square of a sum is expanded into Gram matrices, which squares the sum's condition number.

The last two give a lower bound on the magnitude of an accurate result. If any element is below that
bound, or is not finite, the original order is evaluated for the slices that contain one.
"""

import functools
from dataclasses import replace

import numpy as np

from pullback.compiler import tuning
from pullback.compiler.rewrites.contraction_order import Einsum, Plan
from pullback.compiler.rewrites.product_trees import (
    Evaluator,
    Identity,
    Leaf,
    Mask,
    Product,
    Quotient,
    Sum,
    Tree,
    count_elements,
    get_operands,
    get_reduction_labels,
    has_sum,
    walk_tree,
)
from pullback.control.branches import Switch, trace_switch, update_if
from pullback.control.checkpoint import Barrier
from pullback.control.while_loop import ZERO, run_while
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.tuples import replace_item, take_items
from pullback.core.types import Shape
from pullback.primitives.contraction import Labels
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import broadcast_to, reshape, zeros

_MAX_CANCELLATION = 16
"""The largest accepted ratio of a Gram form's diagonal terms to its value. The error then exceeds
the bound of the original order by about the square root of this."""
_MAX_UNDERFLOW_RATIO = 8
"""The largest accepted ratio of the error bound from underflow to that of the original order."""


@frozen
class Guard(Switch):
    """A `Switch` whose second branch is rarely taken. Both are pure, and both terminate."""


def needs_guard(tree: Tree) -> bool:
    """Whether `tree` multiplies or divides an intermediate, and so forms terms of its own."""
    operations = [node for node in walk_tree(tree) if isinstance(node, Product | Quotient)]
    return not all(isinstance(x, Leaf | Identity) for op in operations for x in get_operands(op))


def estimate_guard_cost(tree: Tree, extents: Shape) -> int:
    """Return the cost, in multiply-adds, of reading the leaves and the result once more."""
    nodes = [tree, *(node for node in walk_tree(tree) if isinstance(node, Leaf))]
    element_count = sum(count_elements(extents, node.labels) for node in nodes)
    return tuning.GUARD_FIXED_COST_MACS + tuning.GUARD_COST_MACS_PER_ELEMENT * element_count


def guard_result(
    result: Array, plan: Plan, evaluator: Evaluator, original: Tree, out: Labels
) -> Array:
    """Return `result`, which `evaluator` computed by `plan`, or else the value of `original`."""
    extents, dtype = evaluator.extents, evaluator.dtype
    # As written, each term of the outer sum may underflow. The terms of inner sums barely count,
    # because later factors may shrink their errors.
    all_labels = {label for node in walk_tree(plan.tree) for label in get_reduction_labels(node)}
    outer_term_count = count_elements(extents, get_reduction_labels(original))
    tolerance = float(
        min(count_elements(extents, all_labels), _MAX_UNDERFLOW_RATIO * outer_term_count)
    )
    error = _bound_propagated_underflow(plan.tree, evaluator)
    tiny = float(np.finfo(dtype).tiny)
    minimum = (
        scalar_like(result, 0) if error is None else where(error <= tolerance, 0, error * tiny)
    )
    minimum = minimum * float(abs(plan.scale))
    if any(map(_is_gram_form, walk_tree(original))):
        diagonal = Einsum(
            _keep_diagonal_terms(original), extents, out, scalar_like(result, 1)
        ).make_plan()
        scale = abs(diagonal.scale) / _MAX_CANCELLATION
        minimum = minimum + evaluator.broadcast(diagonal.tree, out) * scale
    terms = original.operand if isinstance(original, Sum) else original
    is_square = _is_gram_form(terms)

    def evaluate_original() -> list[Array]:
        return [_evaluate_in_slices(original, extents, out, result, minimum, is_square)]

    switch, operands = trace_switch([lambda: [result], evaluate_original])
    has_failure = convert(_has_failure(result, minimum, is_square), dtypes.int32)
    return Guard(switch.branches).bind(has_failure, *operands)[0]


def _has_failure(result: Array, minimum: Array, is_square: bool) -> Array:
    """Whether any element of `result` is below `minimum` or not finite, or is a negative square."""
    magnitude = result if is_square else abs(result)
    return reduce("or", ~((magnitude >= minimum) & (magnitude < np.inf)), range(result.ndim))


def _bound_propagated_underflow(tree: Tree, evaluator: Evaluator) -> Array | None:
    """Bound the error of `tree` from underflows in its operands, in smallest subnormals."""
    operands, terms = get_operands(tree), []
    for index, operand in enumerate(operands):
        if (error := _bound_underflow(operand, evaluator)) is None:
            continue
        labels = set(get_reduction_labels(tree))
        if isinstance(tree, Quotient):
            error = error / _reduce_magnitudes("min", tree.rhs, evaluator)
        elif isinstance(tree, Product):
            other = operands[1 - index]
            axes = [axis for axis, label in enumerate(other.labels) if label in labels]
            sums = reduce("add", abs(evaluator.evaluate(other)), axes)
            error, labels = error * reduce("max", sums, range(sums.ndim)), labels - {*other.labels}
        terms.append(error * float(count_elements(evaluator.extents, labels)))
    return functools.reduce(Array.__add__, terms) if terms else None


def _bound_underflow(tree: Tree, evaluator: Evaluator) -> Array | None:
    """Add to the propagated error that of the terms which `tree` itself may round to subnormals."""
    propagated = _bound_propagated_underflow(tree, evaluator)
    if not isinstance(tree, Product | Quotient) or isinstance(tree.rhs, Mask):
        return propagated
    smallest = _reduce_magnitudes("min", tree.lhs, evaluator)
    if isinstance(tree, Quotient):
        smallest = smallest / _reduce_magnitudes("max", tree.rhs, evaluator)
    else:
        smallest = smallest * _reduce_magnitudes("min", tree.rhs, evaluator)
    may_underflow = convert(smallest < float(np.finfo(evaluator.dtype).tiny), evaluator.dtype)
    error = may_underflow * float(count_elements(evaluator.extents, get_reduction_labels(tree)))
    return error if propagated is None else error + propagated


def _reduce_magnitudes(op: str, tree: Tree, evaluator: Evaluator) -> Array:
    """Return the "max" magnitude of `tree`, or the "min" of those that are not zero."""
    magnitudes = abs(evaluator.evaluate(tree))
    if op == "min":
        magnitudes = where(magnitudes == 0, np.inf, magnitudes)
    return reduce(op, magnitudes, range(magnitudes.ndim))


def _is_gram_form(tree: Tree) -> bool:
    return isinstance(tree, Product) and tree.is_square and has_sum(tree.lhs)


def _keep_diagonal_terms(tree: Tree, is_squared: bool = False) -> Tree:
    """Replace each square of a sum by the sum of squares, and other leaves by their magnitudes."""
    match tree:
        case Leaf(array, labels):
            return Leaf(array * array if is_squared else abs(array), labels)
        case Product(lhs, _, labels, reduction_labels) if _is_gram_form(tree):
            return Sum(_keep_diagonal_terms(lhs, True), labels, reduction_labels)
        case Product(lhs, rhs) | Quotient(lhs, rhs):
            lhs, rhs = (_keep_diagonal_terms(x, is_squared) for x in (lhs, rhs))
            return replace(tree, lhs=lhs, rhs=rhs)  # type: ignore[arg-type]
        case Sum(operand):
            return replace(tree, operand=_keep_diagonal_terms(operand, is_squared))
    return tree


class _SliceEvaluator(Evaluator):
    """Evaluates trees as written, for `size` indices of `label` from `start`."""

    def __init__(self, extents: Shape, dtype: DType, label: int, size: int, start: Array) -> None:
        super().__init__(replace_item(extents, label, size), dtype)
        self.full_extents, self.label, self.start = extents, label, start

    def read_leaf(self, leaf: Leaf) -> Array:
        array = reshape(leaf.array, take_items(self.full_extents, leaf.labels))
        window = take_items(self.extents, leaf.labels)
        if window == array.shape:
            return array
        return Gather((leaf.labels.index(self.label),), window)(array, self.start)

    def make_indices(self, label: int, axis: int) -> Array:
        indices = super().make_indices(label, axis)
        return indices + self.start if label == self.label else indices

    def apply_sum(self, primitive: Primitive, *operands: Array) -> Array:
        return primitive(*map(Barrier(), operands))


def _choose_slices(tree: Tree, extents: Shape, out: Labels) -> tuple[int, int]:
    """Return a label to loop over, and a slice size that keeps the intermediates small.

    An output label is preferred, because slices that passed the check can then be skipped.
    """
    intermediates = [x for x in walk_tree(tree) if x is not tree and not isinstance(x, Leaf)]

    def count_peak_elements(label: int, size: int) -> int:
        sliced = replace_item(extents, label, size)
        return max((count_elements(sliced, x.labels) for x in intermediates), default=0)

    def rank_label(label: int) -> tuple[bool, int]:
        peak = count_peak_elements(label, 1)
        return label not in out or peak > tuning.MAX_FALLBACK_OUTPUT_SLICE_ELEMENTS, peak

    label = min(tree.labels + get_reduction_labels(tree), key=rank_label)
    extent, limit = (
        extents[label],
        max(tuning.MAX_FALLBACK_SLICE_ELEMENTS, count_peak_elements(label, 1)),
    )
    divisors = (size for size in range(extent, 0, -1) if extent % size == 0)
    return label, next(size for size in divisors if count_peak_elements(label, size) <= limit)


def _evaluate_in_slices(
    tree: Tree, extents: Shape, out: Labels, result: Array, minimum: Array, is_square: bool
) -> Array:
    """Return `result`, with each slice that has a failure replaced by `tree` as written."""
    label, size = _choose_slices(tree, extents, out)

    def evaluate_slice(start: Array) -> Array:
        return _SliceEvaluator(extents, result.dtype, label, size, start).broadcast(tree, out)

    def add_slice(start: Array, total: Array) -> list[Array]:
        return [start + size, total + evaluate_slice(start)]

    def replace_slice(start: Array, total: Array) -> list[Array]:
        axis = out.index(label)
        take_slice = Gather((axis,), replace_item(total.shape, axis, size))
        old, bound = (take_slice(broadcast_to(x, total.shape), start) for x in (total, minimum))
        has_failure = _has_failure(old, bound, is_square)
        (new,) = update_if(has_failure, lambda _: [evaluate_slice(start)], [old])
        return [start + size, Scatter("set", (axis,))(total, new, start)]

    if size == extents[label]:
        return evaluate_slice(ZERO)
    step, initial = (replace_slice, result) if label in out else (add_slice, zeros(result.aval))
    return run_while(lambda start, _: start < extents[label], step, [ZERO, initial])[1]
