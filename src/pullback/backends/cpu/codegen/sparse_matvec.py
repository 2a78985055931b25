"""Emit the product of a sparse matrix and a vector.

Compressed rows are summed by an unrolled scalar loop, which mispredicts one branch per row if their
lengths are irregular. For short irregular rows that would dominate, so a flat loop writes the
products of a block of entries to a buffer, and each row sums a masked window of it.
"""

import functools
import math
from collections.abc import Callable

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.parallel_tasks import choose_task_count
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter
from pullback.compiler.stages.ir import SparseMatvecKernel
from pullback.expr.nodes import Expr, IterVar
from pullback.loops.arithmetic import get_register_type, reduce_lanes
from pullback.loops.builder import Variable
from pullback.loops.ir import I64, Type, Value


def _as_unsigned(index: Value) -> Value:
    return index.builder.bitcast(index, Type("u", 64))


def _emit_index(scope: VectorEmitter, index: Expr) -> Value:
    return scope.b.cast(scope.emit_expr(index), I64)


def _emit_if_in_range(
    scope: VectorEmitter, iter_var: IterVar, index: Value, emit: Callable[[VectorEmitter], None]
) -> None:
    """Call `emit` with `iter_var` bound to `index`, which counts from the end if it is negative."""
    b = scope.b
    with b.if_then(_as_unsigned(index) < iter_var.extent):
        emit(scope.bind_iter_var(iter_var, index))
    with b.or_else(), b.if_then(_as_unsigned(index + iter_var.extent) < iter_var.extent):
        emit(scope.bind_iter_var(iter_var, index + iter_var.extent))


def _emit_term(scope: VectorEmitter, stage: SparseMatvecKernel, total: Variable) -> None:
    """Add the term of the entry that `scope` binds to `total`."""

    def add_product(inner: VectorEmitter) -> None:
        data, x = map(inner.emit_expr, stage.factors)
        total.value = scope.b.fma(data, x, total.value)

    _emit_if_in_range(scope, stage.iter_vars[2], _emit_index(scope, stage.column), add_product)


def _emit_unsigned_columns(
    scope: VectorEmitter, stage: SparseMatvecKernel, first: Value, width: int
) -> Value:
    """Return the columns of `width` entries from `first`. A negative one becomes too large."""
    columns = scope.bind_iter_var(stage.iter_vars[1], first, width).emit_expr(stage.column)
    return scope.b.bitcast(columns, Type("u", 8 * stage.column.dtype.itemsize, width))


def _emit_are_in_range(columns: Value, stage: SparseMatvecKernel) -> Value:
    limit = min(stage.iter_vars[2].extent, 2 ** (columns.type.bits - 1))
    return columns.builder.pack_mask(columns >= limit).eq(0)


class _ProductBuffer:
    """A stack buffer that holds the products of a block of consecutive entries."""

    def __init__(self, scope: VectorEmitter, stage: SparseMatvecKernel) -> None:
        self.scope, self.stage, self.b = scope, stage, scope.b
        type = get_register_type(stage.stores[0].value.dtype)
        self.type = type.with_lanes(scope.target.get_vector_width(type.element_bytes))
        self.pointer = self.b.alloca(tuning.SPARSE_BLOCK_ENTRIES * type.element_bytes)
        self.first_entry = self.b.variable(-tuning.SPARSE_BLOCK_ENTRIES)

    def get_address(self, entry: Value) -> Value:
        offset = (entry - self.first_entry.value) * self.type.element_bytes
        return self.b.offset(self.pointer, offset)

    def _emit_range_check(self, start: Value, stop: Value) -> Value:
        """Return whether all columns of the whole vectors from `start` to `stop` are in range."""
        b, width = self.b, self.type.lanes
        maximum = b.variable(0, Type("u", 8 * self.stage.column.dtype.itemsize, width))
        with b.loop(stop, start, width) as first:
            columns = _emit_unsigned_columns(self.scope, self.stage, first, width)
            maximum.value = b.op("max", maximum.value, columns)
        return _emit_are_in_range(maximum.value, self.stage)

    def emit_fill(self, start: Value) -> None:
        """Compute the block from the entry `start`. Checked scalar code is the fallback."""
        b, scope, stage, width = self.b, self.scope, self.stage, self.type.lanes
        (_, entry, column), self.first_entry.value = stage.iter_vars, start
        stop, scalar_start = b.op("min", start + tuning.SPARSE_BLOCK_ENTRIES, entry.extent), start
        if entry.extent >= width:
            vector_stop = start + ((stop - start) & -width)
            scalar_start = b.select(self._emit_range_check(start, vector_stop), vector_stop, start)
            with b.loop(scalar_start, start, width) as first:
                lanes = (scope.bind_iter_var(entry, first + lane) for lane in range(width))
                lanes = (x.bind_iter_var(column, _emit_index(x, stage.column)) for x in lanes)
                gathered = b.vector([x.emit_expr(stage.factors[1]) for x in lanes])
                data = scope.bind_iter_var(entry, first, width).emit_expr(stage.factors[0])
                b.store(self.get_address(first), data * gathered)
        with b.loop(stop, scalar_start) as index:
            product = b.variable(0, self.type.with_lanes(1))
            _emit_term(scope.bind_iter_var(entry, index), stage, product)
            b.store(self.get_address(index), product.value)

    def emit_window_sum(self, start: Value, count: Value, window: int) -> Value:
        """Return a vector whose lanes sum to the `min(count, window)` products from `start`."""
        b, width, index_type = self.b, self.type.lanes, Type("i", self.type.bits, self.type.lanes)
        terms = [
            b.select(
                b.constant(tuple(range(i, i + width)), index_type)
                < b.cast(count, index_type.with_lanes(1)),
                b.load(self.get_address(start), self.type, i * self.type.element_bytes),
                0,
            )
            for i in range(0, window, width)
        ]
        return sum(terms[1:], terms[0])


class _RowSum:
    """The sum of the row that `scope` binds, in registers, up to the entry `position`."""

    def __init__(self, scope: VectorEmitter, stage: SparseMatvecKernel) -> None:
        self.scope, self.stage, self.b = scope, stage, scope.b
        (row, self.entry, _), dtype = stage.iter_vars, stage.stores[0].value.dtype
        start, self.stop = (_emit_index(scope, x) for x in stage.rows)
        self.position = self.b.variable(start)
        # Independent accumulators hide FMA latency.
        count = 2 + min(self.entry.extent // row.extent // tuning.SPARSE_ACCUMULATOR_ENTRIES, 2)
        self.totals = [self.b.variable(scope.emit_identity("add", dtype)) for _ in range(count)]

    def _emit_break_unless_in_range(self, first: Value, length: int) -> None:
        """Break unless `length` entries from `first` exist and have columns that are in range."""
        b, width = self.b, tuning.SPARSE_UNROLL_ENTRIES
        offsets = [max(min(i, length - width), 0) for i in range(0, length, width)]
        b.break_if(_as_unsigned(first) > self.entry.extent - max(length, width))
        columns = [
            _emit_unsigned_columns(self.scope, self.stage, first + i, width) for i in offsets
        ]
        maximum = functools.reduce(functools.partial(b.op, "max"), columns)
        b.break_if(~_emit_are_in_range(maximum, self.stage))

    def _emit_unchecked_term(self, first: Value, offset: int) -> None:
        inner = self.scope.bind_iter_var(self.entry, first + offset)
        inner = inner.bind_iter_var(self.stage.iter_vars[2], _emit_index(inner, self.stage.column))
        total = self.totals[offset % len(self.totals)]
        data, x = map(inner.emit_expr, self.stage.factors)
        total.value = self.b.fma(data, x, total.value)

    def emit_fixed_length(self, length: int) -> None:
        """Add the whole row with no branch between entries. Break unless it has `length`."""
        first = self.position.value
        self.b.break_if((self.stop - first).ne(length))
        self._emit_break_unless_in_range(first, length)
        for i in range(length):
            self._emit_unchecked_term(first, i)

    def emit_unrolled_loop(self) -> None:
        """Add the remaining entries, unless it nears an out-of-range column or the last entry."""
        with self.b.infinite_loop():
            first = self.position.value
            self.b.break_if(first >= self.stop)
            self._emit_break_unless_in_range(first, tuning.SPARSE_UNROLL_ENTRIES)
            self.position.value = self.stop
            for i in range(tuning.SPARSE_UNROLL_ENTRIES):
                self.b.break_if(self.stop - first <= i)
                self._emit_unchecked_term(first, i)
            self.position.value = first + tuning.SPARSE_UNROLL_ENTRIES

    def emit_checked_loop(self) -> None:
        """Add the remaining entries, with a check of each column."""
        b, first = self.b, self.position.value
        with b.if_then(first < self.stop):
            stop = b.op("min", self.stop, self.entry.extent)
            with b.loop(stop, b.op("max", first, 0)) as index:
                _emit_term(self.scope.bind_iter_var(self.entry, index), self.stage, self.totals[0])

    def emit_store(self) -> None:
        total = sum((x.value for x in self.totals[1:]), self.totals[0].value)
        self.scope.emit_store(self.stage.stores[0].buffer, self.stage.iter_vars[0].index, total)


def _emit_direct_rows(
    scope: VectorEmitter, stage: SparseMatvecKernel, first_row: Value, stop_row: Value,
    usual_length: int = 0,
) -> None:  # fmt: skip
    """Sum each row in registers. Runs of rows of `usual_length` take a much shorter loop."""
    b, (row, entry, _), next_row = scope.b, stage.iter_vars, scope.b.variable(first_row)
    is_unrolled = entry.extent >= tuning.SPARSE_UNROLL_ENTRIES

    def begin_row() -> _RowSum:
        b.break_if(next_row.value >= stop_row)
        return _RowSum(scope.bind_iter_var(row, next_row.value), stage)

    with b.infinite_loop():
        if is_unrolled and 0 < usual_length <= tuning.MAX_SPARSE_FIXED_ROW_ENTRIES:
            with b.infinite_loop():
                row_sum = begin_row()
                row_sum.emit_fixed_length(usual_length)
                row_sum.emit_store()
                next_row.value += 1
        row_sum = begin_row()
        if is_unrolled:
            row_sum.emit_unrolled_loop()
        row_sum.emit_checked_loop()
        row_sum.emit_store()
        next_row.value += 1


def _emit_buffered_rows(
    scope: VectorEmitter, stage: SparseMatvecKernel, first_row: Value, stop_row: Value
) -> None:
    b, (store,), (row, entry, _) = scope.b, stage.stores, stage.iter_vars
    products = _ProductBuffer(scope, stage)
    width = products.type.lanes
    window = math.ceil(tuning.SPARSE_WINDOW_RATIO * entry.extent / row.extent / width) * width
    max_window_offset = tuning.SPARSE_BLOCK_ENTRIES - window
    next_row, position = b.variable(first_row), b.variable(0)

    def store_row(inner: VectorEmitter, total: Value) -> None:
        inner.emit_store(store.buffer, row.index, reduce_lanes("add", total))
        next_row.value += 1

    with b.infinite_loop():
        b.break_if(next_row.value >= stop_row)
        # One row of any length, which refills the buffer as required.
        inner = scope.bind_iter_var(row, next_row.value)
        # As unsigned, a negative offset exceeds the entry count, so one bound suffices.
        position.value, stop = (
            b.bitcast(b.op("min", _as_unsigned(_emit_index(inner, x)), entry.extent), I64)
            for x in stage.rows
        )
        total = b.variable(0, products.type)
        with b.infinite_loop():
            first = position.value
            with b.if_then(_as_unsigned(first - products.first_entry.value) > max_window_offset):
                products.emit_fill(first)
            total.value += products.emit_window_sum(first, stop - first, window)
            position.value = b.op("min", first + window, b.op("max", stop, first))
            b.break_if(first + window >= stop)
        store_row(inner, total.value)
        # The following rows that fit in one window and are buffered take a much shorter loop.
        max_stop = b.op("min", products.first_entry.value + max_window_offset, entry.extent)
        with b.infinite_loop():
            b.break_if(next_row.value >= stop_row)
            inner, first = scope.bind_iter_var(row, next_row.value), position.value
            stop = _emit_index(inner, stage.rows[1])
            b.break_if(stop > max_stop)
            b.break_if(_as_unsigned(stop - first) > window)
            store_row(inner, products.emit_window_sum(first, stop - first, window))
            position.value = stop


def _emit_are_rows_irregular(scope: VectorEmitter, stage: SparseMatvecKernel) -> Value:
    """Return whether over a third of a sample of rows differ in length from the previous one.

    Each task samples the same rows, so that the result's bits do not depend on the thread count.
    """
    b, row = scope.b, stage.iter_vars[0]
    sample_size = min(tuning.SPARSE_SAMPLE_ROWS, row.extent)
    change_count, previous_length = b.variable(0), b.variable(0)
    with b.loop(sample_size) as index:
        inner = scope.bind_iter_var(row, index + (row.extent - sample_size) // 2)
        start, stop = (_emit_index(inner, x) for x in stage.rows)
        change_count.value += b.cast((stop - start).ne(previous_length.value), I64)
        previous_length.value = stop - start
    return b.op("lt", sample_size // 3, change_count.value)


def _emit_compressed_rows(scope: VectorEmitter, stage: SparseMatvecKernel, task: Value) -> int:
    b, (row, entry, _) = scope.b, stage.iter_vars
    # A task may compute products beyond its last row, so it must be much longer than a block.
    task_count = min(choose_task_count(entry.extent // 8), row.extent)
    rows = task * row.extent / task_count, (task + 1) * row.extent / task_count
    mean_length = entry.extent / row.extent
    with b.if_then(_emit_are_rows_irregular(scope, stage)):
        if mean_length * stage.stores[0].value.dtype.itemsize <= tuning.MAX_SPARSE_BUFFERED_BYTES:
            _emit_buffered_rows(scope, stage, *rows)
        else:
            _emit_direct_rows(scope, stage, *rows)
    with b.or_else():
        _emit_direct_rows(scope, stage, *rows, usual_length=math.ceil(mean_length))
    return task_count


def _emit_coordinate_rows(scope: VectorEmitter, stage: SparseMatvecKernel) -> None:
    """Sum each run of entries of one row in a register, and then add it to the result."""
    b, (store,), (row, entry, _) = scope.b, stage.stores, stage.iter_vars
    zero = scope.emit_identity("add", store.value.dtype)
    with b.loop(row.extent) as index:
        scope.bind_iter_var(row, index).emit_store(store.buffer, row.index, zero)
    current_row, total = b.variable(0), b.variable(zero)

    def add_to_result(inner: VectorEmitter) -> None:
        previous = inner.emit_expr(store.buffer[(row.index,)])
        inner.emit_store(store.buffer, row.index, previous + total.value)

    with b.loop(entry.extent) as index:
        inner = scope.bind_iter_var(entry, index)
        entry_row = _emit_index(inner, stage.rows[0])
        with b.if_then(entry_row.ne(current_row.value)):
            _emit_if_in_range(scope, row, current_row.value, add_to_result)
            current_row.value, total.value = entry_row, zero
        _emit_term(inner, stage, total)
    _emit_if_in_range(scope, row, current_row.value, add_to_result)


def emit_task(scope: VectorEmitter, stage: SparseMatvecKernel, task: Value) -> int:
    """Emit the body of one task, and return the task count."""
    if len(stage.rows) == 2:
        return _emit_compressed_rows(scope, stage, task)
    _emit_coordinate_rows(scope, stage)
    return 1
