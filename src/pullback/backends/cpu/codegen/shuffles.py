"""Gather with wide loads and shuffles instead of one load per lane.

The indices must form a constant pattern, unless the buffer is a table that fits in registers.
"""

from collections.abc import Callable, Sequence

from pullback.backends.cpu import tuning
from pullback.compiler.stages.ir import Buffer
from pullback.expr import index_ops
from pullback.expr.nodes import (
    AffineExpr,
    Clamp,
    Expr,
    FloorDiv,
    FloorMod,
    IndexTerm,
    IterVar,
    walk,
)
from pullback.loops.ir import Value
from pullback.loops.target import Target


def find_shuffle_pattern(
    offset: AffineExpr, iter_var: IterVar, width: int
) -> tuple[AffineExpr, list[int]] | None:
    """Return a base offset and each lane's distance from it, if those are small constants.

    They are constant if `offset` has a constant stride, or if one vector covers all of `iter_var`.
    """
    if (stride := index_ops.get_stride(offset, iter_var)) is not None:
        base, lane_offsets = offset, [i * stride for i in range(width)]
    else:
        varying = AffineExpr.from_terms(
            [term for term in offset.terms if iter_var in term[0].free_vars]
        )
        if iter_var.extent != width or not is_function_of(varying, iter_var):
            return None
        base, lane_offsets = offset - varying, _enumerate_values(varying, width)
    low = min(lane_offsets)
    if max(lane_offsets) - low > tuning.MAX_SHUFFLE_STRIDE_ELEMENTS * (width - 1):
        return None
    return base + low, [lane_offset - low for lane_offset in lane_offsets]


def _enumerate_values(expr: Expr, extent: int) -> list[int]:
    """Return the values of `expr`, which depends on one iteration variable of `extent`."""
    match expr:
        case AffineExpr(terms, offset):
            columns = [[k * n for n in _enumerate_values(term, extent)] for term, k in terms]
            return list(map(sum, zip([offset] * extent, *columns)))
        case FloorDiv(index, divisor):
            return [n // divisor for n in _enumerate_values(index, extent)]
        case FloorMod(index, divisor):
            return [n % divisor for n in _enumerate_values(index, extent)]
        case Clamp(inner, low, high):
            return [min(max(n, low), high) for n in _enumerate_values(inner, extent)]
    return list(range(extent))


def emit_shuffled_load(load_vector: Callable[[int, int], Value], distances: Sequence[int]) -> Value:
    """Gather the elements at `distances`, using `load_vector(distance, lane_count)`.

    Every load has one power-of-two width and the last shifts inwards, because any other width would
    be split into successively smaller loads.
    """
    span = max(distances) + 1
    load_width = 1 << min(span, len(distances)).bit_length() - 1
    starts = [min(start, span - load_width) for start in range(0, span, load_width)]
    parts = [load_vector(start, load_width) for start in starts]
    row = parts[0].builder.concatenate(parts)
    shuffle_mask = [n - n % load_width + n - starts[n // load_width] for n in distances]
    return (
        row.builder.shuffle(row, row, shuffle_mask)
        if span > 1
        else row.builder.splat(row, len(shuffle_mask))
    )


def count_table_registers(target: Target, buffer: Buffer) -> int | None:
    """Return the register count of `buffer`, or None if an in-register lookup is unprofitable."""
    size = buffer.dtype.itemsize
    count = -(-buffer.span // target.get_vector_width(size))
    return (
        count if count <= tuning.MAX_TABLE_REGISTERS and target.has_variable_permute(size) else None
    )


def emit_table_lookup(parts: Sequence[Value], indices: Value, lane_count: int) -> Value:
    """Gather `indices` from a table held in `parts`, vectors of up to `lane_count` elements."""
    b, width, results = indices.builder, indices.type.lanes, []
    for start in range(0, width, lane_count):
        lane_indices = b.shuffle(
            indices, indices, [min(start + n, width - 1) for n in range(lane_count)]
        )
        value, *other_values = [
            b.permute(b.resize_vector(x, lane_count), lane_indices & lane_count - 1) for x in parts
        ]
        for part_index, other in enumerate(other_values, 1):
            value = b.select(lane_indices >= part_index * lane_count, other, value)
        results.append(value)
    return b.resize_vector(b.concatenate(results), width)


def is_function_of(expr: Expr, iter_var: IterVar) -> bool:
    """Whether `expr` is index arithmetic on `iter_var` alone."""
    return expr.free_vars == {iter_var} and all(
        isinstance(x, (AffineExpr, IndexTerm)) for x in walk([expr])
    )
