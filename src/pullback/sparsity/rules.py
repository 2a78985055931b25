"""How each first-order primitive propagates dependencies. Every rule is conservative."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.control.checkpoint import Barrier, Named
from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.primitive import Primitive
from pullback.core.tuples import replace_item, take_items
from pullback.core.types import ArrayType, Shape
from pullback.primitives import arithmetic
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract, Labels
from pullback.primitives.elementwise import Convert, Select, accumulate
from pullback.primitives.fourier import Fourier
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.linalg.base import MatrixPrimitive
from pullback.primitives.masks import ZeroUnused
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Reshape, Transpose, match_reshape_axes
from pullback.primitives.slices import Concatenate, Pad, Slice
from pullback.primitives.varying_axes import MarkVarying
from pullback.sparsity import tuning
from pullback.sparsity.dependencies import (
    Columns,
    Dependencies,
    SetTable,
    check_term_count,
    scatter_union,
    share_table,
    unite_along,
    unite_dependencies,
)
from pullback.sparsity.primals import Primal, read_constant

type AbstractValue = Dependencies | Primal

_PRODUCTS = arithmetic.mul, arithmetic.mul_by_real
_SUMS = accumulate, arithmetic.add, arithmetic.sub, arithmetic.neg
_DATA_MOVEMENT = Broadcast, Concatenate, Convert, Pad, Reshape, Slice, Transpose
_SUPPORT_TABLE = SetTable(Columns(1))
"""A support is a pattern with one column, so the same rules propagate it."""


@dataclass(frozen=True)
class Application:
    """A primitive applied to abstract values, of which at least one has dependencies."""

    primitive: Primitive
    operands: Sequence[AbstractValue]
    types: Sequence[ArrayType]
    result: ArrayType
    uses_zero_factors: bool
    """Whether a product with a factor that is zero by structure has no dependencies."""

    @property
    def dependent_operands(self) -> list[Dependencies]:
        return [x for x in self.operands if isinstance(x, Dependencies)]

    def get_dependencies(self, index: int) -> Dependencies:
        """Return the dependencies of operand `index`, which are empty for a primal."""
        if isinstance(x := self.operands[index], Dependencies):
            return x
        return self.dependent_operands[0].replace_ids(np.zeros((1,) * x.aval.ndim, np.int32))

    def get_support(self, index: int) -> Values:
        """Return which elements of operand `index` may be non-zero."""
        if isinstance(x := self.operands[index], Primal) and self.uses_zero_factors:
            return _infer_support(x, tuning.MAX_SUPPORT_DEPTH)
        return np.ones((1,) * self.types[index].ndim, bool)


def propagate_dependencies(call: Application) -> Dependencies | None:
    """Return the dependencies of the result of `call`, or None if its primitive has no rule."""
    op, x = call.primitive, call.get_dependencies(0)
    if op.elementwise:
        return _expand_rank(_propagate_elementwise(call), call.result.ndim)
    match op:
        case Barrier() | Check() | MarkVarying() | Named() | ZeroUnused():
            return x
        case Broadcast():
            return _expand_rank(x, call.result.ndim)
        case Transpose(order):
            return x.replace_ids(x.ids.transpose(order))
        case Reshape(shape):
            return _propagate_reshape(x, call.types[0].shape, shape)
        case Slice(ranges):
            ranges = tuple(r if n > 1 else range(1) for r, n in zip(ranges, x.ids.shape))
            return x.replace_ids(Slice(ranges).impl(x.ids))
        case Pad(ranges, shape):
            is_uniform = [n == 1 and len(r) == m for n, r, m in zip(x.ids.shape, ranges, shape)]
            ranges = tuple(range(1) if flag else r for flag, r in zip(is_uniform, ranges))
            shape = tuple(1 if flag else size for flag, size in zip(is_uniform, shape))
            return x.replace_ids(Pad(ranges, shape).impl(x.ids))
        case Concatenate(axis):
            return _propagate_concatenate(call, axis)
        case Reduce(_, axes):
            return unite_along(x, axes, keepdims=False)
        case Cumulative():
            return _propagate_cumulative(op, x)
        case Fourier(_, axes):
            return unite_along(x, axes)
        case Contract():
            indices = [i for i, y in enumerate(call.operands) if isinstance(y, Dependencies)]
            return unite_dependencies([_propagate_contraction(op, call, i) for i in indices])
        case Gather() if not _has_dependent_starts(call, 1):
            return _propagate_gather(op, call)
        case Scatter() if not _has_dependent_starts(call, 2):
            return _propagate_scatter(op, call)
        case MatrixPrimitive():
            return propagate_densely(call, max(call.types[0].ndim - 2, 0))
    return None


def propagate_densely(call: Application, batch_ndim: int = 0) -> Dependencies:
    """Make the result depend on all operands, at the same index of `batch_ndim` leading axes."""
    parts = [unite_along(x, range(batch_ndim, x.ids.ndim), False) for x in call.dependent_operands]
    union = unite_dependencies(parts)
    return union.replace_ids(np.expand_dims(union.ids, tuple(range(batch_ndim, call.result.ndim))))


def _expand_rank(x: Dependencies, ndim: int) -> Dependencies:
    return x.replace_ids(x.ids.reshape((1,) * (ndim - x.ids.ndim) + x.ids.shape))


def _apply_mask(x: Dependencies, mask: Values) -> Dependencies:
    if mask.all():
        return x
    check_term_count(np.broadcast_shapes(x.ids.shape, mask.shape), x.table.columns)
    return x.replace_ids(x.ids * mask)


def _propagate_elementwise(call: Application) -> Dependencies:
    parts = call.dependent_operands
    if call.primitive in _PRODUCTS and len(parts) == 1:
        return _apply_mask(parts[0], call.get_support(int(parts[0] is call.operands[0])))
    if isinstance(call.primitive, Select) and (mask := read_constant(call.operands[0])) is not None:
        true, false = call.get_dependencies(1), call.get_dependencies(2)
        parts = [_apply_mask(true, mask), _apply_mask(false, ~mask)]
    return unite_dependencies(parts)


def _propagate_reshape(x: Dependencies, old: Shape, new: Shape) -> Dependencies:
    old_shape, new_shape = list(old), list(new)
    for old_axes, new_axes in match_reshape_axes(old, new):
        if math.prod(x.ids.shape[old_axes]) == 1:
            old_shape[old_axes] = [1] * len(old[old_axes])
            new_shape[new_axes] = [1] * len(new[new_axes])
    check_term_count(tuple(new_shape), x.table.columns)
    return x.replace_ids(np.broadcast_to(x.ids, old_shape).reshape(new_shape))


def _propagate_concatenate(call: Application, axis: int) -> Dependencies:
    ids, table = share_table([call.get_dependencies(i) for i in range(len(call.operands))])
    shape = np.broadcast_shapes(*[replace_item(x.shape, axis, 1) for x in ids])
    shapes = [replace_item(shape, axis, aval.shape[axis]) for aval in call.types]
    return Dependencies(np.concatenate(list(map(np.broadcast_to, ids, shapes)), axis), table)


def _propagate_cumulative(op: Cumulative, x: Dependencies) -> Dependencies:
    """Unite prefixes by doubling, as in a Hillis-Steele scan."""
    size, shift = x.ids.shape[op.axis], 1
    # A prefix has at least as many columns as its largest set, and often as all of its sets.
    if x.table.has_singletons and np.unique_values(x.ids).size > x.ids.size // 2:
        check_term_count((x.ids.size // 4, size), x.table.columns)
    while shift < size:
        ids = np.moveaxis(x.ids, op.axis, 0)[:: -1 if op.reverse else 1]
        shifted = np.concatenate([np.zeros_like(ids[:shift]), ids[:-shift]])
        x = unite_dependencies(
            [x, x.replace_ids(np.moveaxis(shifted[:: -1 if op.reverse else 1], 0, op.axis))]
        )
        shift *= 2
    return x


def _flatten_coordinates(coordinates: Sequence[Values | int], shape: Shape) -> Values:
    """Return the row-major offsets of `coordinates`, which are ignored along an axis of size 1."""
    offsets = np.zeros((), np.int64)
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size > 1:
            offsets = offsets * size + coordinate
    return offsets


def _propagate_contraction(op: Contract, call: Application, index: int) -> Dependencies:
    """Return the dependencies that operand `index` contributes to the result.

    It enumerates the terms whose other factor may be non-zero, along only the labels that matter.
    """
    x, support = call.get_dependencies(index), call.get_support(1 - index)
    labels, factor_labels = (op.rhs, op.lhs) if index else (op.lhs, op.rhs)

    def list_varying(labels: Labels, array: Values) -> list[int]:
        return [label for label, size in zip(labels, array.shape) if size > 1]

    factor_varying = list_varying(factor_labels, support)
    varying = {*list_varying(labels, x.ids), *factor_varying}
    constraints = [c for c in op.window_constraints if not varying.isdisjoint(c.labels)]
    needed = {*op.out, *factor_varying}.union(*[c.labels for c in constraints])
    x = unite_along(x, [axis for axis, label in enumerate(labels) if label not in needed])
    # Each label's index in every term. Terms lie along axis -1 and an axis per enumerated label.
    terms_shape: Shape = (int(support.sum()),)
    indices = dict(zip(factor_varying, np.nonzero(support.squeeze()) if factor_varying else ()))
    is_term = np.ones(terms_shape, bool)

    def enumerate_label(label: int) -> Values:
        nonlocal terms_shape
        if label not in indices:
            indices[label] = np.arange(op.extents[label]).reshape(-1, *[1] * len(terms_shape))
            terms_shape = op.extents[label], *terms_shape
            check_term_count(terms_shape, x.table.columns)
        return indices[label]

    for constraint in constraints:
        factors = dict(zip(constraint.labels, constraint.factors))
        solved = max(factors, key=lambda label: (label not in factor_labels, op.extents[label]))
        total = sum(factors[label] * enumerate_label(label) for label in factors if label != solved)
        solution, remainder = np.divmod(constraint.total - total, factors[solved])
        indices[solved] = np.clip(solution, 0, op.extents[solved] - 1)
        is_term = is_term & (remainder == 0) & (indices[solved] == solution)
    for label in list_varying(labels, x.ids):
        enumerate_label(label)
    shape = tuple(op.extents[label] if label in indices else 1 for label in op.out)
    sources = _flatten_coordinates([indices.get(label, 0) for label in labels], x.ids.shape)
    destinations = _flatten_coordinates([indices.get(label, 0) for label in op.out], shape)
    return scatter_union(shape, destinations, x.replace_ids(x.ids.ravel()[sources] * is_term))


def _has_dependent_starts(call: Application, first_start: int) -> bool:
    return any(isinstance(x, Dependencies) for x in call.operands[first_start:])


def _locate_windows(
    starts: dict[int, Values], window: Shape, shape: Shape, index_ndim: int
) -> Values:
    """Return the flat offset in `shape` of each element of the windows at `starts`, by axis."""
    coordinates = []
    for axis, size in enumerate(window):
        steps = np.arange(size).reshape(-1, *[1] * (len(window) - axis - 1))
        start = starts.get(axis, np.zeros((), np.int64))
        coordinates.append(start.reshape(start.shape + (1,) * len(window)) + steps)
    offsets = _flatten_coordinates(coordinates, shape)
    return offsets.reshape((1,) * (index_ndim + len(window) - offsets.ndim) + offsets.shape)


def _read_starts(axes: Sequence[int], operands: Sequence[AbstractValue]) -> dict[int, Values]:
    """Return the start indices that are constant, by axis."""
    starts = {axis: read_constant(x) for axis, x in zip(axes, operands)}
    return {
        axis: (np.minimum(x, 2**63 - 1) if x.dtype == dtypes.uint64 else x).astype(np.int64)
        for axis, x in starts.items()
        if x is not None
    }


def may_clamp_start(op: Gather, call: Application) -> bool:
    """Whether a window of the gather `call` is not known to lie within its operand."""
    for axis, start in zip(op.axes, call.operands[1:]):
        if not isinstance(start, Primal) or not start.is_constant:
            return True
        values = start.evaluate()
        if values.min() < 0 or int(values.max()) > call.types[0].shape[axis] - op.window[axis]:
            return True
    return False


def _propagate_gather(op: Gather, call: Application) -> Dependencies:
    x, shape = call.get_dependencies(0), call.types[0].shape
    varying = [i for i, axis in enumerate(op.axes) if x.ids.shape[axis] > 1]
    axes = take_items(op.axes, varying)
    starts = _read_starts(axes, take_items(call.operands[1:], varying))
    x = unite_along(x, [axis for axis in axes if axis not in starts])
    starts = {axis: np.clip(s, 0, shape[axis] - op.window[axis]) for axis, s in starts.items()}
    offsets = _locate_windows(starts, op.window, x.ids.shape, call.result.ndim - len(shape))
    return x.replace_ids(x.ids.ravel()[offsets])


def _propagate_scatter(op: Scatter, call: Application) -> Dependencies:
    x, updates = call.get_dependencies(0), call.get_dependencies(1)
    shape, index_ndim = call.result.shape, call.types[1].ndim - call.result.ndim
    window, starts = call.types[1].shape[index_ndim:], _read_starts(op.axes, call.operands[2:])
    if 0 in call.types[1].shape:
        return x
    # The result is uniform along an axis if an update may go anywhere, or goes everywhere.
    is_uniform = [
        axis not in starts
        and (axis in op.axes or updates.ids.shape[index_ndim + axis] < size == window[axis])
        for axis, size in enumerate(shape)
    ]
    compact_shape = tuple(1 if flag else size for flag, size in zip(is_uniform, shape))
    is_in_bounds = np.ones((), bool)
    for axis, start in starts.items():
        starts[axis] = np.clip(start, 0, shape[axis] - window[axis])
        is_in_bounds = is_in_bounds & (starts[axis] == start)
    is_in_bounds = np.reshape(is_in_bounds, np.shape(is_in_bounds) + (1,) * len(shape))
    offsets = _locate_windows(starts, window, compact_shape, index_ndim)
    if op.op == "set" and len(starts) == len(op.axes):
        is_kept = np.ones(compact_shape, bool)
        written, is_written = np.broadcast_arrays(offsets, is_in_bounds)
        is_kept.ravel()[written[is_written]] = False
        x = _apply_mask(x, is_kept)
    return unite_dependencies(
        [x, scatter_union(compact_shape, offsets, _apply_mask(updates, is_in_bounds))]
    )


def _infer_support(x: Primal, max_depth: int) -> Values:
    """Return which elements of `x` may be non-zero, with size 1 along uniform axes."""
    if x.support is None:
        support = x.evaluate() != 0 if x.is_constant else _propagate_support(x, max_depth)
        x.support = (
            np.ones((1,) * x.aval.ndim, bool)
            if support is None
            else _collapse_uniform_axes(support)
        )
    return x.support


def _collapse_uniform_axes(mask: Values) -> Values:
    """Return `mask` with size 1 along each axis on which it does not vary."""
    mask = np.asarray(mask)
    for axis, size in enumerate(mask.shape):
        if size > 1 and (mask == (first := mask.take([0], axis))).all():
            mask = first
    return mask


def _list_linear_operands(op: Primitive | None, operand_count: int) -> range:
    """Return the operands in which `op` is linear, jointly or as a product, or an empty range."""
    match op:
        case Select():
            return range(1, 3)
        case Gather() | Reduce("add") | arithmetic.div:
            return range(1)
        case Scatter("add" | "set"):
            return range(2)
    is_linear = op in _SUMS or op in _PRODUCTS or isinstance(op, _DATA_MOVEMENT)
    return range(operand_count if is_linear else 0)


def _propagate_support(x: Primal, max_depth: int) -> Values | None:
    op, types = x.primitive, [y.aval for y in x.operands]
    data = _list_linear_operands(op, len(types))
    if op is None or not data or not max_depth or not dtypes.is_inexact(x.aval.dtype):
        return None
    if not all(aval.size for aval in [x.aval, *types]):
        return None
    supports = {i: _infer_support(x.operands[i], max_depth - 1) for i in data}
    if op in _PRODUCTS:
        ids = functools.reduce(np.logical_and, supports.values())
        return np.reshape(ids, (1,) * (x.aval.ndim - ids.ndim) + ids.shape)
    # An index that varies between iterations counts as unknown, and does not force unrolling.
    operands: list[AbstractValue] = [
        Dependencies(supports[i].astype(np.int32), _SUPPORT_TABLE) if i in supports
        else y if y.is_constant else Primal(y.aval)
        for i, y in enumerate(x.operands)
    ]  # fmt: skip
    result = propagate_dependencies(Application(op, operands, types, x.aval, False))
    return None if result is None else result.ids > 0
