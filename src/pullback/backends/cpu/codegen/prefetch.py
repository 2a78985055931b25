"""Software prefetch for gathered or scattered rows, which the hardware cannot predict."""

from collections.abc import Callable, Iterator, Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.interleaved_access import Access
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter
from pullback.compiler.stages.ir import Store, find_loads
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar, Reduction, walk
from pullback.loops.ir import I32, I64, Value


def emit_prefetching_loop(
    scope: VectorEmitter,
    iter_var: IterVar,
    start: Value,
    stop: Value,
    stores: Sequence[Store],
    condition: Expr,
) -> Iterator[VectorEmitter]:
    """Emit a prefetching loop over the iterations where `condition` holds, and yield its scope."""
    b, rows = scope.b, _find_prefetch_rows(scope, iter_var, stores)

    def emit_loop(
        first: Value, end: Value, get_index: Callable[[Value], Value]
    ) -> Iterator[VectorEmitter]:
        with b.loop(end, first) as iteration:
            for (buffer, offset), row_bytes in rows.items():
                future_scope = scope.bind_iter_var(
                    iter_var,
                    get_index(
                        b.op("min", iteration + tuning.PREFETCH_DISTANCE_ITERATIONS, end - 1)
                    ),
                )
                pointer, byte_offset = future_scope.emit_address(buffer, offset)
                for byte in sorted({*range(0, row_bytes, CACHE_LINE_BYTES), row_bytes - 1})[
                    : tuning.MAX_PREFETCH_CACHE_LINES
                ]:
                    b.prefetch(pointer, byte_offset + byte)
            yield scope.bind_iter_var(iter_var, get_index(iteration))

    if condition is scalar_ops.TRUE:
        yield from emit_loop(start, stop, lambda iteration: iteration)
        return
    # A data-dependent branch is often mispredicted, so compact the active indices without one.
    active_indices, width = (
        b.alloca(tuning.PREFETCH_BATCH_ITERATIONS * I64.element_bytes),
        min(scope.target.get_vector_width(4), iter_var.extent),
    )
    flags = b.offset(
        b.alloca((tuning.PREFETCH_BATCH_ITERATIONS + 2 * width) * I32.element_bytes),
        width * I32.element_bytes,
    )
    with b.loop(stop, start, tuning.PREFETCH_BATCH_ITERATIONS) as first:
        end, count = b.op("min", first + tuning.PREFETCH_BATCH_ITERATIONS, stop), b.variable(0)
        with b.loop(end, first, width) as iteration:
            iteration = b.op("min", iteration, iter_var.extent - width)
            active_mask = b.splat(
                scope.bind_iter_var(iter_var, iteration, width).emit_expr(condition), width
            )
            b.store(
                b.offset(flags, (iteration - first) * I32.element_bytes), b.cast(active_mask, I32)
            )
        with b.loop(end, first) as iteration:
            b.store(b.offset(active_indices, count.value * I64.element_bytes), iteration)
            count.value += b.cast(
                b.load(b.offset(flags, (iteration - first) * I32.element_bytes), I32), I64
            )
        yield from emit_loop(
            b.constant(0),
            count.value,
            lambda n: b.load(b.offset(active_indices, n * I64.element_bytes), I64),
        )


def _find_prefetch_rows(
    scope: VectorEmitter, iter_var: IterVar, stores: Sequence[Store]
) -> dict[Access, int]:
    """Map the start of each large-buffer row that `iter_var` selects to its size in bytes.

    Empty unless some row is indirectly addressed. In that case sequential rows also stall, and gain
    as much from prefetching.
    """
    bound_vars, row_bytes = {iter_var, *scope.iter_var_values}, dict[Access, int]()
    for load in find_loads(store.value for store in stores):
        buffer, offset = load.array, index_ops.dot(load.indices, load.array.strides)
        start = AffineExpr.from_terms(
            [term for term in offset.terms if term[0].free_vars <= bound_vars], offset.offset
        )
        is_cheap = not any(isinstance(x, Reduction) for x in walk([start]))
        if buffer.nbytes > scope.target.l2_bytes and iter_var in start.free_vars and is_cheap:
            row = offset - start
            row_bytes[buffer, start + row.low] = (row.high - row.low + 1) * buffer.dtype.itemsize
    index_loads = find_loads(start for _, start in row_bytes)
    return row_bytes if any(iter_var in load.free_vars for load in index_loads) else {}
