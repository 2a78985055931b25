"""Lower element expressions to scalars, or to vectors along one iteration variable."""

import functools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen import column_prefetch, cost_model, shuffles
from pullback.compiler.expr_emitter import ExprEmitter
from pullback.compiler.stages.ir import Buffer, Store
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IndexTerm, IterVar, Load, Reduction
from pullback.loops import arithmetic
from pullback.loops.arithmetic import get_memory_type
from pullback.loops.builder import Builder
from pullback.loops.ir import I32, I64, Value
from pullback.loops.target import Target

_IDEMPOTENT_OPS = {"max", "min", "and", "or"}


class VectorAxis(NamedTuple):
    """Values that depend on `iter_var` are vectors over `width` consecutive iterations."""

    iter_var: IterVar
    width: int


def emit_window_start(b: Builder, window_index: Value, step: int, extent: int) -> Value:
    """Return the start of window `window_index` of size `step`, shifted inwards to fit `extent`.

    Recomputing a few elements is cheaper than masking, and needs no separate tail code.
    """
    return b.op("min", window_index * step, extent - step) if extent % step else window_index * step


class VectorEmitter(ExprEmitter):
    """An `ExprEmitter` for a CPU."""

    def __init__(
        self,
        b: Builder,
        target: Target,
        pointers: Mapping[Buffer, Value],
        read_only_buffers: set[Buffer],
    ) -> None:
        super().__init__(b, pointers, read_only_buffers)
        self.target, self.has_float16_conversion = target, target.has_float16_conversion
        self.vector_axis: VectorAxis | None = None
        self.addresses: dict[Hashable, tuple[Value, int]] = {}
        """Accesses at constant distances from each other share an address."""

    def make_child_scope(self) -> Self:
        scope = super().make_child_scope()
        scope.addresses = {}
        return scope

    def bind_iter_var(self, iter_var: IterVar, value: Value, width: int = 1) -> "VectorEmitter":
        """Return a child scope that binds `iter_var` to `value`, vectorized if `width` exceeds
        1.
        """
        scope = self.make_child_scope()
        scope.iter_var_values = self.iter_var_values | {iter_var: value}
        if width > 1:
            scope.vector_axis = VectorAxis(iter_var, width)
        return scope

    def is_vectorized(self, expr: Expr) -> bool:
        return self.vector_axis is not None and self.vector_axis.iter_var in expr.free_vars

    # Indices

    def emit_index(self, index: AffineExpr) -> Value:
        """Emit `index`. If vectorized, it has 32-bit lanes where its range allows."""
        if not self.is_vectorized(index):
            return self.emit_scalar_index(index)
        b, varying = self.b, [term for term in index.terms if self.is_vectorized(term[0])]
        type = I32 if max(-index.low, index.high) < 2**31 else I64
        total = b.cast(self.emit_scalar_index(index - AffineExpr.from_terms(varying)), type)
        for index_term, factor in varying:
            value = b.cast(self._emit_index_term(index_term), type)
            total = total + (value if factor == 1 else value * factor)
        return total

    def emit_scalar_index(self, index: AffineExpr) -> Value:
        """Emit lane 0 of `index`, whose only vectorized term may be the vector axis itself."""
        values = [(self._emit_scalar_term(index_term), k) for index_term, k in index.terms]
        total = self.b.constant(index.offset)
        for value, factor in sorted(values, key=lambda pair: pair[0].depth):  # Outer terms hoist.
            total = total + value * factor
        return total

    def _emit_scalar_term(self, index_term: IndexTerm) -> Value:
        return (
            self.iter_var_values[index_term]
            if isinstance(index_term, IterVar)
            else self.b.cast(self._emit_index_term(index_term), I64)
        )

    def _emit_iter_var(self, iter_var: IterVar) -> Value:
        assert self.vector_axis
        type = I32 if iter_var.extent < 2**31 else I64
        lane_indices = self.b.constant(
            tuple(range(self.vector_axis.width)), type.with_lanes(self.vector_axis.width)
        )
        return self.b.cast(self.iter_var_values[iter_var], type) + lane_indices  # type: ignore[no-any-return]

    # Memory

    def emit_address(self, buffer: Buffer, offset: AffineExpr) -> tuple[Value, int]:
        """Return the address of lane 0, as a pointer and a constant byte offset."""
        size, pointer = buffer.dtype.itemsize, self.pointers[buffer.base]
        key = self.b.current_scope, pointer, size, offset.terms
        if key not in self.addresses:
            byte_offset = 0
            for value, factor in sorted(
                [(self._emit_scalar_term(index_term), k) for index_term, k in offset.terms],
                key=lambda pair: pair[0].depth,
            ):
                if value.constant is None:
                    pointer = self.b.offset(pointer, value * (factor * size))
                else:
                    byte_offset += value.constant * factor * size
            self.addresses[key] = pointer, byte_offset
        pointer, byte_offset = self.addresses[key]
        return pointer, byte_offset + offset.offset * size

    def _clamp_offset(self, buffer: Buffer, indices: Sequence[AffineExpr]) -> AffineExpr:
        """Return the flat offset of `indices`. Only scalar indices are clamped, to keep
        contiguity.
        """
        offset = index_ops.dot(tuple(indices), buffer.strides)
        if offset.low >= 0 and offset.high < buffer.span:
            return offset
        indices = [
            i if self.is_vectorized(i) else index_ops.clamp(i, 0, n - 1)
            for i, n in zip(indices, buffer.shape)
        ]
        return index_ops.dot(tuple(indices), buffer.strides)

    def _emit_load(self, load: Load) -> Value:
        b, buffer = self.b, load.array
        type, is_invariant = get_memory_type(buffer.dtype), buffer.base in self.read_only_buffers
        offset = self._clamp_offset(buffer, load.indices)

        def load_unchecked(start_offset: AffineExpr, lane_count: int) -> Value:
            pointer, byte_offset = self.emit_address(buffer, start_offset)
            return b.load(
                pointer, type.with_lanes(lane_count), byte_offset, is_invariant=is_invariant
            )

        def load_contiguous(start_offset: AffineExpr, lane_count: int) -> Value:
            return (
                load_unchecked(start_offset, lane_count)
                if is_in_bounds
                else self._emit_masked_load(buffer, offset, start_offset, lane_count)
            )

        if not self.vector_axis or not self.is_vectorized(offset):
            return load_unchecked(index_ops.clamp(offset, 0, buffer.span - 1), 1)
        width, stride = (
            self.vector_axis.width,
            index_ops.get_stride(offset, self.vector_axis.iter_var),
        )
        is_in_bounds = offset.low >= 0 and offset.high < buffer.span
        if stride == 1:
            return load_contiguous(offset, width)
        if pattern := shuffles.find_shuffle_pattern(offset, *self.vector_axis):
            start, distances = pattern
            return shuffles.emit_shuffled_load(
                lambda n, lane_count: load_contiguous(start + n, lane_count), distances
            )
        if stride is None or not is_in_bounds:
            lane_offsets = self.emit_index(index_ops.clamp(offset, 0, buffer.span - 1))
            if shuffles.count_table_registers(self.target, buffer):
                lane_count, span = self.target.get_vector_width(type.element_bytes), buffer.span
                parts = [
                    load_unchecked(index_ops.make_constant_index(n), min(lane_count, span - n))
                    for n in range(0, span, lane_count)
                ]
                return shuffles.emit_table_lookup(parts, b.splat(lane_offsets, width), lane_count)
            pointers = [
                b.offset(
                    self.pointers[buffer.base],
                    b.cast(b.extract_lane(lane_offsets, i), I64) * type.element_bytes,
                )
                for i in range(width)
            ]
            return b.vector(
                [b.load(pointer, type, is_invariant=is_invariant) for pointer in pointers]
            )
        return b.vector([load_unchecked(offset + i * stride, 1) for i in range(width)])

    def _emit_masked_load(
        self, buffer: Buffer, offset_range: AffineExpr, start: AffineExpr, width: int
    ) -> Value:
        """Load `width` elements at `start`, where `offset_range` may exceed the bounds of
        `buffer`.
        """
        b, type, first_offset = self.b, get_memory_type(buffer.dtype), self.emit_scalar_index(start)
        if type.element_bytes < self.target.min_masked_load_bytes or width == 1:
            return self._emulate_masked_load(buffer, start, width)
        pointer, byte_offset = self.emit_address(buffer, start)
        if (
            max(-offset_range.low, offset_range.high - buffer.span) * type.element_bytes
            > tuning.MAX_OUT_OF_BOUNDS_BYTES
        ):
            safe_offset = b.select(
                (first_offset > -width) & (first_offset < buffer.span), first_offset, 0
            )
            pointer, byte_offset = (
                b.offset(self.pointers[buffer.base], safe_offset * type.element_bytes),
                0,
            )
        is_wide = max(-offset_range.low, offset_range.high, buffer.span) >= 2**31
        lane_indices = b.constant(tuple(range(width)), (I64 if is_wide else I32).with_lanes(width))
        lane_offsets = b.cast(first_offset, lane_indices.type) + lane_indices
        is_below, is_beyond = offset_range.low < 0, offset_range.high >= buffer.span
        bounds_checks = [lane_offsets >= 0] * is_below + [lane_offsets < buffer.span] * is_beyond
        mask = functools.reduce(operator.and_, bounds_checks)
        return b.load(
            pointer,
            type.with_lanes(width),
            byte_offset,
            mask,
            buffer.base in self.read_only_buffers,
        )

    def _emulate_masked_load(self, buffer: Buffer, offset: AffineExpr, width: int) -> Value:
        """Load a vector without a mask, through a stack copy if it is partly out of bounds."""
        b, type, last_offset = self.b, get_memory_type(buffer.dtype), buffer.span - 1
        start, first_offset, copy = (
            self.pointers[buffer.base],
            self.emit_scalar_index(offset),
            b.alloca(width * type.element_bytes),
        )
        is_out_of_bounds = (first_offset < 0) | (first_offset > buffer.span - width)
        with b.if_then(is_out_of_bounds), b.loop(width) as lane:
            clamped_offset = b.op("min", b.op("max", first_offset + lane, 0), last_offset)
            element = b.load(b.offset(start, clamped_offset * type.element_bytes), type)
            b.store(b.offset(copy, lane * type.element_bytes), element)
        return b.load(
            b.select(is_out_of_bounds, copy, b.offset(start, first_offset * type.element_bytes)),
            type.with_lanes(width),
        )

    def emit_stores(self, stores: Sequence[Store]) -> None:
        """Emit `stores` to flat buffers. All loads precede the first store."""
        values = [self.emit_expr(store.value) for store in stores]
        for store, value in zip(stores, values):
            if store.condition is scalar_ops.TRUE:
                self.emit_store(store.buffer, store.indices[0], value)
            else:
                self._emit_conditional_store(
                    self.emit_expr(store.condition), store.buffer, store.indices[0], value
                )

    def _emit_conditional_store(
        self, condition: Value, buffer: Buffer, offset: AffineExpr, value: Value
    ) -> None:
        """Store a scalar, to a dummy stack slot unless `condition`: a branch would be
        mispredicted.
        """
        assert not self.vector_axis
        b, (pointer, byte_offset) = self.b, self.emit_address(buffer, offset)
        destination = b.select(
            condition, b.offset(pointer, byte_offset), b.alloca(buffer.dtype.itemsize)
        )
        b.store(destination, arithmetic.to_memory(value, buffer.dtype))

    def emit_store(self, buffer: Buffer, offset: AffineExpr, value: Value) -> None:
        b, value = self.b, arithmetic.to_memory(value, buffer.dtype, self.has_float16_conversion)
        width = self.vector_axis.width if self.vector_axis else 1
        stride = index_ops.get_stride(offset, self.vector_axis.iter_var) if self.vector_axis else 1
        assert stride, "`offset` must have a nonzero constant stride along the vector axis"
        (pointer, byte_offset), size = self.emit_address(buffer, offset), buffer.dtype.itemsize
        value = b.splat(value, width)
        if stride == 1:
            b.store(pointer, value, byte_offset)
        elif stride == -1:
            b.store(
                pointer,
                b.shuffle(value, value, range(width)[::-1]),
                byte_offset - (width - 1) * size,
            )
        else:
            for lane in range(width):
                b.store(pointer, b.extract_lane(value, lane), byte_offset + lane * stride * size)

    # Reductions

    def _emit_reductions(self, reductions: Sequence[Reduction]) -> None:
        b, loops, bodies = (
            self.b,
            reductions[0].iter_vars,
            [reduction.body for reduction in reductions],
        )
        if self.is_vectorized(reductions[0]):
            assert self.vector_axis
            vector_axis, width, cycles = None, self.vector_axis.width, 0.0
        else:
            # Unrolling changes the order of a sum, which must not depend on `is_cold`.
            is_exact = all(reduction.op in _IDEMPOTENT_OPS for reduction in reductions)
            vector_axis, width, cycles = cost_model.choose_vectorization(
                self.target,
                loops,
                bodies,
                is_reduction=True,
                may_unroll=not (is_exact and b.function.is_cold),
            )
        identities = [self.emit_identity(reduction.op, reduction.dtype) for reduction in reductions]
        accumulators = [b.variable(b.splat(identity, width)) for identity in identities]
        scope, cursors = self, []
        if self.vector_axis and self.is_vectorized(reductions[0]):
            starts = column_prefetch.find_prefetch_starts(
                bodies, loops, self.vector_axis.iter_var, self.iter_var_values.keys(), self.target
            )
            cursors = [
                (
                    b.variable(b.offset(*self.emit_address(buffer, start))),
                    width * buffer.dtype.itemsize,
                )
                for buffer, start in starts
            ]
        with ExitStack() as stack:
            for iter_var in loops:
                if iter_var is not vector_axis:
                    scope = scope.bind_iter_var(
                        iter_var, stack.enter_context(b.loop(iter_var.extent))
                    )
                    scope.hoist_reductions(bodies)
            for inner, active_mask in (
                scope._emit_reduction_loop(vector_axis, width, cycles)
                if vector_axis
                else [(scope, None)]
            ):
                for cursor, byte_count in cursors:
                    column_prefetch.emit_prefetch_step(cursor, byte_count)
                inner.hoist_reductions(bodies)
                for reduction, accumulator, identity in zip(reductions, accumulators, identities):
                    term = inner.emit_expr(reduction.body)
                    if active_mask is not None and reduction.op not in _IDEMPOTENT_OPS:
                        term = b.select(active_mask, term, identity)
                    accumulator.value = arithmetic.emit_register_op(
                        b, reduction.op, accumulator.value, b.splat(term, width)
                    )
        for reduction, accumulator in zip(reductions, accumulators):
            self.value_cache[reduction] = (
                arithmetic.reduce_lanes(reduction.op, accumulator.value)
                if vector_axis
                else accumulator.value
            )

    def _emit_reduction_loop(
        self, vector_axis: IterVar, width: int, cycles: float
    ) -> Iterator[tuple["VectorEmitter", Value | None]]:
        """Emit the vector loop, yielding each scope and its mask of non-repeated lanes, or None."""
        b, (vector_count, remainder) = self.b, divmod(vector_axis.extent, width)

        def bind_shifted_window(iteration: Value) -> tuple[VectorEmitter, Value | None]:
            scope = self.bind_iter_var(
                vector_axis, emit_window_start(b, iteration, width, vector_axis.extent), width
            )
            if not remainder:
                return scope, None
            positions = scope.emit_index(vector_axis.index)
            return scope, positions >= b.cast(iteration * width, positions.type)

        if (
            not remainder
            or vector_count < tuning.MIN_PEEL_TRIP_COUNT
            or cycles > tuning.MAX_PEEL_ITERATION_CYCLES * vector_count
        ):
            with b.loop(vector_count + bool(remainder)) as iteration:
                yield bind_shifted_window(iteration)
            return
        with b.loop(vector_count) as iteration:  # Masking would dominate a cheap loop body.
            yield self.bind_iter_var(vector_axis, iteration * width, width), None
        yield bind_shifted_window(b.constant(vector_count))
