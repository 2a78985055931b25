"""How the mask of a cotangent propagates through the transpose of a non-elementwise primitive.

An element of an operand's cotangent is masked if every element that contributes to it is masked.
"""

from collections.abc import Sequence

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.primitive import Primitive
from pullback.core.tuples import invert_permutation, partition, replace_item, take_items
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.interpreters.cotangents import (
    Condition,
    Cotangent,
    Mask,
    drop_local_conditions,
    evaluate_mask,
    list_projection_shapes,
    merge_conditions,
    project_mask,
)
from pullback.primitives.contraction import Contract, Labels
from pullback.primitives.indexing import Gather, Scatter, get_index_shape
from pullback.primitives.masks import ZeroUnused
from pullback.primitives.reductions import Cumulative, Reduce, reduce
from pullback.primitives.shapes import (
    Broadcast,
    Reshape,
    Transpose,
    broadcast_to,
    expand_dims,
    full,
    match_reshape_axes,
    reshape,
    transpose,
    zeros,
)
from pullback.primitives.slices import Concatenate, Pad, Slice, pad_to_ranges, take_ranges

type Operands = Sequence[Array | ArrayType]


def transpose_mask(primitive: Primitive, ct: Cotangent, operands: Operands, index: int) -> Mask:
    """Return the mask of the cotangent of `operands[index]`, given the result's cotangent `ct`."""
    mask, shape, ct_shape = drop_local_conditions(ct.mask), operands[index].shape, ct.value.shape
    if not mask or 0 in shape:
        return ()
    if 0 in ct_shape:
        return (Condition(zeros(ArrayType((), dtypes.bool_))),)
    arrays = [_pad_axes(condition.array, len(ct_shape)) for condition in mask]
    match primitive:
        case Reshape():
            arrays = [_reshape_condition(x, ct_shape, shape) for x in arrays]
        case Transpose(order):
            arrays = [transpose(x, invert_permutation(order)) for x in arrays]
        case Reduce(_, axes):
            arrays = [expand_dims(x, axes) for x in arrays]
        case Broadcast():
            return reduce_mask(ct, shape)
        case Cumulative(_, axis, reverse):
            running_any = Cumulative("max", axis, not reverse)
            constant, varying = partition([x.shape[axis] > 1 for x in arrays], arrays)
            joint = [evaluate_mask([Condition(x) for x in varying])] if varying else []
            arrays = [*constant, *map(running_any, joint)]
        case Slice(ranges):
            arrays = _expand_slice_conditions(arrays, ranges, shape)
        case Pad(ranges):
            arrays = [_slice_condition(x, ranges) for x in arrays]
        case Concatenate(axis):
            span = primitive.get_spans(x.shape for x in operands)[index]
            ranges = replace_item([range(size) for size in shape], axis, span)
            arrays = [_slice_condition(x, ranges) for x in arrays]
        case Gather():
            arrays = _scatter_conditions(primitive, mask, shape, _filter_arrays(operands[1:]))
        case Scatter(_, axes) if index == 1:
            starts, window = _filter_arrays(operands[2:]), shape[len(shape) - len(ct_shape) :]
            arrays = [_gather_condition(x, axes, window, starts) for x in arrays]
        case Scatter():
            return mask
        case _:
            return ()
    return merge_conditions(tuple(map(Condition, arrays)))


def reduce_mask(ct: Cotangent, shape: Shape) -> Mask:
    """Return the mask of `ct` summed to `shape`, which is the transpose of broadcasting."""
    mask, ndim = drop_local_conditions(ct.mask), ct.value.ndim
    if not mask or not ct.value.size:
        return ()
    extra = ndim - len(shape)
    padded_shape = (1,) * extra + shape
    constant = project_mask(mask, padded_shape)
    arrays = [_pad_axes(condition.array, ndim) for condition in constant]
    if varying := [condition for condition in mask if condition not in constant]:
        joint = _pad_axes(evaluate_mask(varying), ndim)
        axes = [axis for axis, size in enumerate(padded_shape) if size < joint.shape[axis]]
        arrays.append(expand_dims(reduce("max", joint, axes), axes))
    return merge_conditions(tuple(Condition(reshape(x, x.shape[extra:])) for x in arrays))


def transpose_product(op: Contract, ct: Cotangent, operands: Operands) -> list[Cotangent | None]:
    """Transpose `op`, propagating the mask of `ct` along the rows and columns of the product.

    A condition on the linear operand's axes masks its cotangent. One on the known operand's axes
    zeroes the slices of that operand that are multiplied only by masked elements.
    """
    known_index = int(isinstance(operands[1], Array))
    known, linear = operands[known_index], operands[1 - known_index]
    known_labels, linear_labels = take_items((op.lhs, op.rhs), (known_index, 1 - known_index))
    mask, is_zeroed = [], True
    windowed = {label for constraint in op.window_constraints for label in constraint.labels}
    for condition in _reduce_to_operands(op, ct):
        array = _pad_axes(condition.array, len(op.out))
        labels = tuple(label for label, size in zip(op.out, array.shape) if size != 1)
        if not isinstance(known, Array) or not windowed.isdisjoint(labels):
            continue
        if masks_linear := set(labels) <= set(linear_labels):
            mask.append(Condition(_align_condition(op, array, labels, linear_labels)))
        if set(labels) <= set(known_labels):
            if masks_linear and linear.size < known.size:  # Either suffices: zero the smaller.
                is_zeroed = False
            else:
                known = ZeroUnused()(known, _align_condition(op, array, labels, known_labels))
    cts = op.transpose(ct.apply_mask(), *replace_item(operands, known_index, known))
    return [None if x is None else Cotangent(x, tuple(mask), is_zeroed) for x in cts]


def _reduce_to_operands(op: Contract, ct: Cotangent) -> Mask:
    """Return the conditions of `ct`, reduced to rows and to columns if one of them varies along
    both.

    They are not reduced for a convolution, or for a batch of products that share them as the heads
    of an attention do: that would add passes over the operands to common programs.
    """
    mask = drop_local_conditions(ct.mask) if ct.value.size else ()
    shapes = [
        tuple(op.extents[label] if label in labels else 1 for label in op.out)
        for labels in (op.lhs, op.rhs)
    ]
    separable = {condition for shape in shapes for condition in project_mask(mask, shape)}
    if op.window_constraints or separable.issuperset(mask):
        return mask
    joint_shape = broadcast_shapes((1,) * len(op.out), *[c.array.shape for c in mask])
    assert joint_shape is not None
    if any(size < min(batch_sizes) for size, *batch_sizes in zip(joint_shape, *shapes)):
        return mask
    return merge_conditions(tuple(c for shape in shapes for c in reduce_mask(ct, shape)))


def _align_condition(op: Contract, array: Array, labels: Labels, target: Labels) -> Array:
    """Return `array`, which varies along `labels`, made to broadcast to an operand labelled
    `target`.
    """
    order = [labels.index(label) for label in target if label in labels]
    moved = transpose(reshape(array, op.get_shape(labels)), order)
    return reshape(moved, [op.extents[label] if label in labels else 1 for label in target])


def _filter_arrays(operands: Operands) -> list[Array]:
    return [x for x in operands if isinstance(x, Array)]


def _pad_axes(array: Array, ndim: int) -> Array:
    return reshape(array, (1,) * (ndim - array.ndim) + array.shape)


def _reshape_condition(array: Array, old: Shape, new: Shape) -> Array:
    """Reshape `array` as if broadcast to `old`, keeping size 1 on axes where it is constant."""
    expanded: list[int] = []
    shape: list[int] = []
    for old_axes, new_axes in match_reshape_axes(old, new):
        is_constant = all(size == 1 for size in array.shape[old_axes])
        expanded += array.shape[old_axes] if is_constant else old[old_axes]
        shape += [1 if is_constant else size for size in new[new_axes]]
    return reshape(broadcast_to(array, expanded), shape)


def _slice_condition(array: Array, ranges: Sequence[range]) -> Array:
    return take_ranges(array, [range(1) if n == 1 else r for n, r in zip(array.shape, ranges)])


def _expand_slice_conditions(
    arrays: list[Array], ranges: Sequence[range], shape: Shape
) -> list[Array]:
    """Return the conditions for the operand of a slice, with one for each axis that `ranges`
    shortens.
    """
    results = []
    for array in arrays:
        condition_ranges = [range(1) if n == 1 else r for n, r in zip(array.shape, ranges)]
        condition_shape = tuple(1 if n == 1 else size for n, size in zip(array.shape, shape))
        results.append(pad_to_ranges(array, condition_ranges, condition_shape))
    for axis, indices in enumerate(ranges):
        if len(indices) < shape[axis]:
            inside = full(ArrayType((len(indices),), dtypes.bool_), True)
            indicator = pad_to_ranges(inside, [indices], (shape[axis],))
            results.append(reshape(indicator, replace_item((1,) * len(shape), axis, shape[axis])))
    return results


def _scatter_conditions(op: Gather, mask: Mask, shape: Shape, starts: list[Array]) -> list[Array]:
    """Return the conditions for the operand, of `shape`, of a gather whose result has `mask`."""
    index_shape, starts_by_axis, arrays = get_index_shape(starts), dict(zip(op.axes, starts)), []
    for projection in list_projection_shapes(mask):
        array = evaluate_mask(project_mask(mask, projection))
        array = _pad_axes(array, len(index_shape) + len(shape))
        window, target = op.window, shape
        for axis, size in enumerate(array.shape[len(index_shape) :]):
            if size == 1 and window[axis] == shape[axis] and axis not in op.axes:
                window, target = replace_item(window, axis, 1), replace_item(target, axis, 1)
        updates = broadcast_to(array, index_shape + window)
        arrays.append(_scatter_any(target, updates, starts_by_axis))
        if len(op.axes) > 1 and window[last := max(op.axes)] == 1:
            # As in `logits[rows, labels]`: a condition on whole rows can pass a product.
            row_starts = starts_by_axis | {last: zeros(ArrayType(index_shape, dtypes.int32))}
            arrays.append(_scatter_any(replace_item(target, last, 1), updates, row_starts))
    return arrays


def _scatter_any(shape: Shape, updates: Array, starts: dict[int, Array]) -> Array:
    initial = zeros(ArrayType(shape, dtypes.bool_))
    return Scatter("max", tuple(starts))(initial, updates, *starts.values())


def _gather_condition(
    array: Array, axes: Sequence[int], window: Shape, starts: list[Array]
) -> Array:
    """Return the condition for the updates of a scatter whose result has the condition `array`."""
    varying = {axis: start for axis, start in zip(axes, starts) if array.shape[axis] != 1}
    window = tuple(map(min, window, array.shape))
    if not varying:
        return take_ranges(array, map(range, window))
    return Gather(tuple(varying), window)(array, *varying.values())
