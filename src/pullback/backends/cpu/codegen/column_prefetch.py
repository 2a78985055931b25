"""Software prefetch for a reduction that sums a block of rows, one strip of columns at a time.

The hardware prefetches such strided loads poorly. So each step also prefetches as many bytes of the
next block as it loads from this one, in address order.
"""

from collections.abc import Iterator, Sequence, Set

from pullback.backends.cpu import tuning
from pullback.compiler.stages.ir import Buffer, find_loads
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar
from pullback.loops.builder import Variable
from pullback.loops.target import Target


def find_prefetch_starts(
    bodies: Sequence[Expr],
    row_vars: Sequence[IterVar],
    column: IterVar,
    bound_vars: Set[IterVar],
    target: Target,
) -> Iterator[tuple[Buffer, AffineExpr]]:
    """Yield each buffer to prefetch, and the first offset that the strip at `column` prefetches."""
    row_count = index_ops.count_iterations(row_vars)
    row_strides = index_ops.compute_strides([*(c.extent for c in row_vars), column.extent])
    terms = set(zip((*row_vars, column), row_strides))
    for load in find_loads(bodies):
        buffer, offset = load.array, index_ops.dot(load.indices, load.array.strides)
        row_bytes = column.extent * buffer.dtype.itemsize
        start = offset - AffineExpr.from_terms(terms)
        if (
            start.free_vars
            and start.free_vars <= bound_vars - {column}
            and all(isinstance(term, IterVar) for term, _ in start.terms)
            and row_count >= tuning.MIN_PREFETCHED_BLOCK_ROWS
            and row_bytes >= tuning.MAX_HARDWARE_PREFETCH_STRIDE_BYTES
            and row_count * row_bytes <= tuning.MAX_PREFETCHED_BLOCK_L2_RATIO * target.l2_bytes
            and buffer.nbytes > tuning.MAIN_MEMORY_L2_RATIO * target.l2_bytes
        ):
            yield buffer, start + (column.index + column.extent) * row_count


def emit_prefetch_step(cursor: Variable, byte_count: int) -> None:
    b, address = cursor.builder, cursor.value
    for line_offset in range(0, byte_count, CACHE_LINE_BYTES):
        b.prefetch(address, line_offset)
    cursor.value = b.offset(address, byte_count)
