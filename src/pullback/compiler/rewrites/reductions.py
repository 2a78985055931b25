"""Rewrites of reductions. They change rounding, in ways that depend only on shapes."""

import itertools
import math

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.compiler.rewrites.driver import Rules, get_definition
from pullback.compiler.rewrites.materialize import Materialize
from pullback.compiler.rewrites.product_trees import align_to_labels
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.tuples import take_items
from pullback.expr import scalar_ops
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert, where
from pullback.primitives.reductions import COMBINERS, Cumulative, Reduce, reduce
from pullback.primitives.shapes import reshape
from pullback.primitives.slices import concatenate, take_range

rules = Rules()


@rules.register(Contract)
def decompose_contraction(op: Contract, lhs: Array, rhs: Array) -> Array | None:
    """Rewrite a contraction with little reuse as a product and a sum, which can be fused."""
    reduction_labels = [label for label in op.lhs if label not in op.out]
    sides = (op.lhs, op.rhs), (op.rhs, op.lhs)
    reused_count = sum(any(op.extents[label] > 1 for label in set(a) - set(b)) for a, b in sides)
    if op.window_constraints or (
        op.reduction_size > tuning.MAX_FUSED_REDUCTION_SIZES[reused_count]
        and op.mac_count > tuning.MAX_SMALL_CONTRACTION_MACS
    ):
        return None
    order = (*op.out, *reduction_labels)
    product = align_to_labels(lhs, op.lhs, order) * align_to_labels(rhs, op.rhs, order)
    return reduce("add", product, range(len(op.out), len(order)))


def _reads_memory(x: Array) -> bool:
    """Whether `x` is computed from a stored array of its size, unlike an outer sum or product."""
    pending, visited = [x], set[int]()
    while pending:
        definition = get_definition(pending.pop())
        if definition is None:
            return True
        primitive, args = definition
        if not (primitive.elementwise or isinstance(primitive, VIEW_PRIMITIVES)):
            return True
        pending += [y for y in args if y.size >= x.size and id(y) not in visited]
        visited.update(map(id, args))
    return False


@rules.register(Reduce)
def reduce_in_blocks(op: Reduce, x: Array) -> Array | None:
    """Split a long reduction into blocks, for accuracy and for parallelism."""
    row_size = math.prod(x.shape[max(op.axes) + 1 :])
    has_wide_rows = row_size >= tuning.MIN_WIDE_ROW_ELEMENTS
    is_large = has_wide_rows and x.size >= tuning.MIN_BLOCK_PARALLEL_ELEMENTS and _reads_memory(x)
    block_size = tuning.REDUCTION_BLOCK_ROWS if has_wide_rows else tuning.REDUCTION_BLOCK_ELEMENTS
    if is_large and row_size >= tuning.MIN_LONG_ROW_ELEMENTS:
        block_size = tuning.REDUCTION_BLOCK_LONG_ROWS
    if math.prod(take_items(x.shape, op.axes)) <= 4 * block_size:
        return None
    inner_axes = list(op.axes)
    while math.prod(take_items(x.shape, inner_axes[1:])) > block_size:
        inner_axes.pop(0)
    axis, size = inner_axes[0], x.shape[inner_axes[0]]
    target_size = min(size, block_size // math.prod(take_items(x.shape, inner_axes[1:])))
    block_extent = next(
        (n for n in range(2 * target_size, target_size // 4, -1) if size % n == 0), target_size
    )
    main_part = take_range(x, axis, range(size - size % block_extent))
    blocks = reshape(
        main_part, (*x.shape[:axis], size // block_extent, block_extent, *x.shape[axis + 1 :])
    )
    partial = reduce(op.op, blocks, [a + 1 for a in inner_axes])
    # Otherwise the output axes are parallelized. Over wide rows, each task then reads a narrow
    # strip of columns, which wastes memory bandwidth if `x` is large.
    if is_large or op.abstract_eval(x.aval).size < tuning.MIN_PARALLEL_OUTPUT_ELEMENTS:
        partial = Materialize()(partial)
    total = reduce(op.op, partial, [a for a in op.axes if a <= axis])
    if size % block_extent:
        return COMBINERS[op.op](total, op(take_range(x, axis, range(main_part.shape[axis], size))))
    return total


@rules.register(Reduce)
def reduce_flags_as_bytes(op: Reduce, x: Array) -> Array | None:
    """Reduce stored booleans as uint8, because converting an odd number of bytes to a mask is
    slow.
    """
    if (
        x.dtype != dtypes.bool_
        or get_definition(x) is not None
        or x.size < tuning.REDUCTION_BLOCK_ELEMENTS
    ):
        return None
    return op(convert(x, dtypes.uint8)) != 0


@rules.register(Cumulative)
def unroll_prefix_scan(op: Cumulative, x: Array) -> Array | None:
    """Unroll a prefix scan along a very short axis into operations that can be fused."""
    size = x.shape[op.axis]
    if not 0 < size <= tuning.MAX_UNROLLED_PREFIX_ELEMENTS or dtypes.is_half(x.dtype):
        return None
    order = -1 if op.reverse else 1
    terms = [take_range(x, op.axis, range(i, i + 1)) for i in range(size)]
    prefixes = list(itertools.accumulate(terms[::order], COMBINERS[op.op]))
    return concatenate(prefixes[::order], op.axis)


@rules.register(Check)
def reduce_check_to_scalar(
    op: Check, value: Array, failed: Array, invalid_value: Array
) -> Array | None:
    """Reduce `failed` and `invalid_value` to scalars, which compiled code branches on and
    reports.
    """
    if failed.size == 0 or invalid_value.size == 0:
        return value
    if not failed.ndim and not invalid_value.ndim:
        return None
    invalid_values = where(
        failed, invalid_value, scalar_ops.get_identity("max", invalid_value.dtype)
    )
    return op(
        value,
        reduce("or", failed, range(failed.ndim)),
        reduce("max", invalid_values, range(invalid_values.ndim)),
    )
