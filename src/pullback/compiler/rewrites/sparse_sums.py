"""Sums and norms of a scatter that never form it, as in clipping per-example embedding gradients.

The operand is a few rows that are added to zeros or, with tied weights, to a product of much
smaller factors. It is split into the distinct rows that are updated, which are computed as written,
and the rest of the product, which `reassociation` sums under its guard. No term is distributed over
a sum here, so this only reorders the outer sum, and skips zeros. The terms of a 16-bit gradient are
summed in float32, without their intermediate roundings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pullback.compiler import tuning
from pullback.compiler.rewrites import sparse_rows
from pullback.compiler.rewrites.driver import (
    Definition,
    Rules,
    get_definition,
    get_original_definition,
)
from pullback.compiler.rewrites.product_trees import (
    Evaluator,
    Identity,
    Leaf,
    MaskRows,
    Product,
    Quotient,
    Tree,
    align_to_labels,
    get_reduction_labels,
    merge_labels,
    walk_tree,
)
from pullback.compiler.rewrites.reassociation import match_square, parse_factors
from pullback.compiler.rewrites.simplify import get_splat_constant, is_literal
from pullback.compiler.rewrites.sparse_rows import DROPPED_INDEX, SparseRows, Update
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.tuples import remove_items, replace_item, take_items
from pullback.core.types import Shape
from pullback.primitives import arithmetic
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, accumulate, convert, scalar_like, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.reductions import Reduce, reduce
from pullback.primitives.shapes import (
    Reshape,
    Transpose,
    broadcast_to,
    iota,
    reshape,
    zeros,
)

rules = Rules()


@frozen
class _SparseSum:
    """`dense` plus `updates`, after `scalings`, viewed with its axes in `axis_groups`."""

    dtype: DType
    dense: Array | None
    updates: Sequence[Update]
    axis_groups: Sequence[tuple[int, ...]]
    """The axes of the sum that each axis of the view merges. Those of size 1 are omitted."""
    scalings: Sequence[tuple[Primitive, Array]] = ()
    """Each operation and its second operand, which is constant along the indexed axes."""

    @property
    def shape(self) -> Shape:
        return self.updates[0].shape

    @property
    def indexed_axes(self) -> tuple[int, ...]:
        return self.updates[0].indexed_axes

    def add_scaling(self, op: Primitive, factor: Array) -> "_SparseSum | None":
        """Return this after `op` with `factor`, which broadcasts to the view, or None."""
        groups = self.axis_groups[len(self.axis_groups) - factor.ndim :]
        axes = tuple(a for group, size in zip(groups, factor.shape) if size > 1 for a in group)
        if (
            factor.ndim > len(self.axis_groups)
            or math.prod(take_items(self.shape, axes)) != factor.size
        ):
            return None
        if not set(axes).isdisjoint(self.indexed_axes):
            return None
        factor = reshape(convert(factor, self.dtype), take_items(self.shape, axes))
        aligned = align_to_labels(factor, axes, tuple(range(len(self.shape))))
        return replace(self, scalings=[*self.scalings, (op, aligned)])

    def apply_scalings(self, x: Array) -> Array:
        for op, factor in self.scalings:
            x = op(x, factor)
        return x


# Matching


def _match_rounding(x: Array) -> Array | None:
    """Return the operand if `x` is a conversion between float32 and a 16-bit float."""
    match get_definition(x):
        case Definition(Convert(), [source]):
            pairs = (x.dtype, source.dtype), (source.dtype, x.dtype)
            if any(dtypes.is_half(narrow) and wide == dtypes.float32 for narrow, wide in pairs):
                return source
    return None


def _strip_roundings(x: Array) -> Array:
    """Return the source of the conversions that define `x`, but no decomposed scatter."""
    while _match_scatter(x) is None and (source := _match_rounding(x)) is not None:
        x = source
    return x


def _match_scatter(x: Array) -> Definition | None:
    """Return the scatter that `x` was traced as, which may have been rewritten since."""
    original = get_original_definition(x)
    is_scatter = original and isinstance(original.primitive, Scatter) and original.args[0] is not x
    return original if is_scatter else None


def _match_sparse_sum(x: Array, depth: int = 0) -> _SparseSum | None:
    if depth > tuning.MAX_PRODUCT_PARSE_DEPTH:
        return None
    x = _strip_roundings(x)
    match get_definition(x):
        case Definition(Transpose(order), [source]):
            view = _match_sparse_sum(source, depth + 1)
            return view and replace(view, axis_groups=take_items(view.axis_groups, order))
        case Definition(Reshape(), [source]) if view := _match_sparse_sum(source, depth + 1):
            groups = _merge_axis_groups(view.axis_groups, source.shape, x.shape)
            return None if groups is None else replace(view, axis_groups=groups)
        case Definition(arithmetic.mul | arithmetic.div as op, [a, b]):
            source, factor = (b, a) if op is arithmetic.mul and b.size > a.size else (a, b)
            is_scaling = source.shape == x.shape and factor.size < source.size
            view = _match_sparse_sum(source, depth + 1) if is_scaling else None
            return view and view.add_scaling(op, factor)
        case Definition(arithmetic.neg, [source]):
            view = _match_sparse_sum(source, depth + 1)
            return view and view.add_scaling(arithmetic.mul, scalar_like(x, -1))
    return _match_terms(x)


def _merge_axis_groups(
    groups: Sequence[tuple[int, ...]], old: Shape, new: Shape
) -> list[tuple[int, ...]] | None:
    """Return `groups` after a reshape from `old` to `new`, or None if that splits an axis."""
    remaining, merged = iter(zip(groups, old)), []
    for size in new:
        group, merged_size = tuple[int, ...](), 1
        while merged_size < size:
            axes, extent = next(remaining)
            group, merged_size = group + axes, merged_size * extent
        if merged_size != size:
            return None
        merged.append(group)
    return merged


def _match_terms(x: Array) -> _SparseSum | None:
    """Parse `x` as a sum of updates of the same axes, and at most one other term."""
    updates, dense_terms, pending = list[Update](), list[Array](), [x]
    for _ in range(tuning.MAX_SCATTER_SUM_TERMS):
        if not pending or len(dense_terms) > 1:
            break
        term = _strip_roundings(pending.pop())
        if (constant := get_splat_constant(term)) is not None and is_literal(constant, 0):
            continue
        definition = get_definition(term) if term.shape == x.shape else None
        definition = definition and (_match_scatter(term) or definition)
        if definition and definition.primitive in (accumulate, arithmetic.add):
            pending += definition.args
        elif definition and (update := sparse_rows.match_update(definition, x.shape)):
            updates.append(update)
            pending += definition.args[:1] if isinstance(definition.primitive, Scatter) else ()
        else:
            dense_terms.append(term)
    if pending or len(dense_terms) > 1 or len({update.indexed_axes for update in updates}) != 1:
        return None
    axis_groups = [(axis,) if size > 1 else () for axis, size in enumerate(x.shape)]
    dense = _widen_term(dense_terms[0]) if dense_terms else None
    dtype = dtypes.float32 if dtypes.is_half(x.dtype) else x.dtype
    return _SparseSum(dtype, dense, updates[::-1], axis_groups)


def _widen_term(x: Array) -> Array:
    """Return `x` as it was before it was rounded to 16 bits, which exposes its factors."""
    x = _strip_roundings(x)
    if not dtypes.is_half(x.dtype):
        return x
    match get_definition(x):
        case Definition(Transpose() | Reshape() as op, [source]):
            return op(_widen_term(source))
    return convert(x, dtypes.float32)


def _is_profitable(view: _SparseSum, summed_axes: set[int], is_square: bool) -> bool:
    """Whether to sum `view` over `summed_axes` in its sparse form."""
    size = math.prod(take_items(view.shape, view.indexed_axes))
    row_count = sum(update.row_count for update in view.updates)
    row_size = math.prod(view.shape[view.indexed_axes[-1] + 1 :])
    # Finding duplicates compares all pairs of indices, or fills a table.
    cost = row_count * row_size + min(row_count**2, size)
    if not row_count or tuning.MIN_SPARSE_SUM_RATIO * cost > size * row_size or size >> 31:
        return False
    if not summed_axes.issuperset(view.indexed_axes):
        return (
            not is_square
            and bool(summed_axes)
            and summed_axes.isdisjoint(view.indexed_axes)
            and _has_factors(view)
        )
    # With one result, this is the norm of an ordinary gradient, which is stored anyway.
    is_batched = math.prod(remove_items(view.shape, summed_axes)) > 1
    return view.dense is None or (is_batched and _has_factors(view))


def _has_factors(view: _SparseSum) -> bool:
    """Whether the dense term is absent, or its rows can be computed from much smaller arrays."""
    if view.dense is None:
        return True
    dense = broadcast_to(view.dense, view.shape)
    nodes = list(walk_tree(parse_factors(dense)[0]))
    return len(view.indexed_axes) == 1 and not any(
        isinstance(node, Identity) or (isinstance(node, Leaf) and node.array is dense)
        for node in nodes
    )


# Rewriting


def _compute_dense_rows(dense: Array, indices: Array, axis: int) -> Array:
    """Return the rows of `dense` at `indices`, by gathering those of its factors."""
    tree, extents = parse_factors(dense)
    labels = tuple(range(len(extents)))

    def gather_leaves(node: Tree) -> Tree:
        match node:
            case Leaf(array, leaf_labels) if axis in leaf_labels:
                array = reshape(array, take_items(extents, leaf_labels))
                varying = (a for a, size in enumerate(indices.shape) if size > 1)
                new_labels = tuple(dict.fromkeys([*varying, *leaf_labels]))
                index_labels = tuple(a for a in labels[: dense.ndim] if a in new_labels)
                squeezed = reshape(indices, take_items(indices.shape, index_labels))
                order = tuple(
                    sorted(
                        new_labels, key=lambda a: leaf_labels.index(a) if a in leaf_labels else -1
                    )
                )
                rows = sparse_rows.gather_rows(
                    align_to_labels(array, leaf_labels, order),
                    align_to_labels(squeezed, index_labels, order),
                    order.index(axis),
                )
                return Leaf(rows, order)
            case Product() | Quotient():
                lhs, rhs = gather_leaves(node.lhs), gather_leaves(node.rhs)
                new_labels = merge_labels(lhs, rhs, get_reduction_labels(node))
                return replace(node, lhs=lhs, rhs=rhs, labels=new_labels)  # type: ignore[arg-type]
        return node

    evaluator = Evaluator(replace_item(extents, axis, indices.shape[axis]), dense.dtype)
    return evaluator.broadcast(gather_leaves(tree), labels[: dense.ndim])


def _split_rows(view: _SparseSum) -> tuple[SparseRows, Array | None]:
    """Return the distinct updated rows of `view`, and the whole array with zeros in their place."""
    rows, indices, axis = sparse_rows.convert_to_rows(view.updates, view.dtype)
    size, row_count = math.prod(take_items(view.shape, view.indexed_axes)), rows.shape[axis]
    first_rows = sparse_rows.find_first_rows(indices, axis, size)
    is_first = first_rows == iota(row_count, axis, rows.ndim)
    if view.dense is None:
        initial, rest = zeros(rows.aval), None
    else:
        dense = broadcast_to(view.dense, view.shape)
        initial = where(is_first, _compute_dense_rows(dense, indices, axis), 0)
        is_kept = sparse_rows.tabulate_first_rows(indices, axis, size) == row_count
        rest = MaskRows()(is_kept, view.apply_scalings(dense), scalar_like(dense, 0))
    distinct = sparse_rows.scatter_rows("add", initial, SparseRows(rows, first_rows, axis))
    distinct_indices = where(is_first, indices, DROPPED_INDEX)
    return SparseRows(view.apply_scalings(distinct), distinct_indices, axis), rest


def _sum_sparsely(view: _SparseSum, summed_axes: set[int], is_square: bool) -> Array:
    """Return the sum of `view` or of its square, with size 1 along `summed_axes`."""

    def sum_terms(x: Array, axes: set[int]) -> Array:
        total = reduce("add", x * x if is_square else x, sorted(axes))
        return reshape(total, [1 if axis in axes else size for axis, size in enumerate(x.shape)])

    (rows, indices, axis), rest = _split_rows(view)
    if axis in summed_axes:
        total = sum_terms(rows, summed_axes)
        return total if rest is None else total + sum_terms(rest, summed_axes)
    shape = tuple(1 if a in summed_axes else size for a, size in enumerate(view.shape))
    total = zeros(rows.aval.with_shape(shape)) if rest is None else sum_terms(rest, summed_axes)
    size = math.prod(take_items(shape, view.indexed_axes))
    total = reshape(total, sparse_rows.merge_indexed_axes(shape, view.indexed_axes, size))
    rows = sum_terms(rows, {a for a in summed_axes if indices.shape[a] == 1})
    return reshape(sparse_rows.scatter_rows("add", total, SparseRows(rows, indices, axis)), shape)


def _try_sum(view: _SparseSum | None, kept_axes: Sequence[int], is_square: bool) -> Array | None:
    """Return the sum of `view` or of its square over all but `kept_axes`, in their order."""
    if view is None:
        return None
    groups = take_items(view.axis_groups, kept_axes)
    order = tuple(axis for group in groups for axis in group)
    summed_axes = {axis for group in view.axis_groups for axis in group}.difference(order)
    if not _is_profitable(view, summed_axes, is_square):
        return None
    total = reshape(
        _sum_sparsely(view, summed_axes, is_square), take_items(view.shape, sorted(order))
    )
    total = align_to_labels(total, tuple(sorted(order)), order)
    return reshape(total, [math.prod(take_items(view.shape, group)) for group in groups])


def _is_candidate(x: Array) -> bool:
    return x.size >= tuning.MIN_SPARSE_SUM_ELEMENTS and x.dtype in (dtypes.float32, dtypes.float64)


@rules.register(Reduce)
def sum_scatter_sparsely(op: Reduce, x: Array) -> Array | None:
    if op.op != "add" or not _is_candidate(x):
        return None
    base = match_square(_strip_roundings(x))
    view = _match_sparse_sum(x if base is None else base)
    return _try_sum(view, remove_items(range(x.ndim), op.axes), base is not None)


@rules.register(Contract)
def contract_scatter_sparsely(op: Contract, lhs: Array, rhs: Array) -> Array | None:
    """Rewrite a contraction of a scatter with itself, or with weights for some of its axes."""
    (other, other_labels), (x, labels) = sorted(
        [(lhs, op.lhs), (rhs, op.rhs)], key=lambda pair: pair[0].size
    )
    if op.window_constraints or not _is_candidate(x) or not {*op.out, *other_labels} <= {*labels}:
        return None
    if x.dtype != other.dtype or op.abstract_eval(lhs.aval, rhs.aval).dtype != x.dtype:
        return None
    view, is_square = _match_sparse_sum(x), x is other and labels == other_labels
    if view and not is_square:
        view = view.add_scaling(arithmetic.mul, align_to_labels(other, other_labels, labels))
    return _try_sum(view, list(map(labels.index, op.out)), is_square)
