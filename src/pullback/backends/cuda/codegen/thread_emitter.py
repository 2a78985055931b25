"""Emit element expressions for one GPU thread."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from pullback.backends.cuda.schedule.ir import get_max_vector_width
from pullback.backends.cuda.schedule.thread_binding import get_reduction_size
from pullback.compiler.expr_emitter import ExprEmitter
from pullback.compiler.stages.ir import Buffer, Store
from pullback.core import dtypes
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Clamp,
    Expr,
    IndexTerm,
    IterVar,
    Load,
    Reduction,
    walk,
)
from pullback.loops import arithmetic, ptx
from pullback.loops.arithmetic import get_memory_type
from pullback.loops.builder import Builder
from pullback.loops.ir import I32, I64, Type, Value


def get_index_type(size: int) -> Type:
    """Return the index type for `size`. A 64-bit operation takes several GPU instructions."""
    return I32 if size < 2**30 else I64


def _list_vector_elements(
    buffer: Buffer, offset: AffineExpr, width: int
) -> list[tuple[Buffer, AffineExpr]]:
    return [(buffer, offset - offset.offset % width + n) for n in range(width)]


class ThreadEmitter(ExprEmitter):
    """The expression emitter for one GPU thread."""

    def __init__(
        self, b: Builder, pointers: Mapping[Buffer, Value], fixed: set[Buffer],
        private: Collection[Buffer] = (),
    ) -> None:  # fmt: skip
        super().__init__(b, pointers, fixed)
        self.private = private
        self.reduction_threads, self.lane = 1, b.constant(0, I32)
        """The number of threads that cooperate on a reduction, and this thread's index among
        them.
        """
        self.split_var: IterVar | None = None
        self.vector_loads: dict[tuple[Buffer, AffineExpr], Value] = {}

    def make_child_scope(self) -> Self:
        scope = super().make_child_scope()
        scope.vector_loads = dict(self.vector_loads)
        return scope

    def bind_iter_vars(self, iter_vars: Sequence[IterVar], flat_index: Value) -> Self:
        """Return a nested scope that binds `iter_vars` to the row-major digits of `flat_index`."""
        b, scope = self.b, self.make_child_scope()
        scope.iter_var_values = dict(self.iter_var_values)
        quotient = b.bitcast(flat_index, Type("u", flat_index.type.bits))
        for iter_var in iter_vars[:0:-1]:
            scope.iter_var_values[iter_var] = b.bitcast(quotient % iter_var.extent, flat_index.type)
            quotient = quotient / iter_var.extent
        scope.iter_var_values.update(
            dict.fromkeys(iter_vars[:1], b.bitcast(quotient, flat_index.type))
        )
        return scope

    def _emit_uncached_expr(self, expr: Expr) -> Value:
        match expr:
            case AffineExpr():
                return self.b.cast(self.emit_index(expr), I64)
            case Apply("dot", [lhs, rhs, *rest]):
                total = self.value_cache[lhs] * self.value_cache[rhs]
                for x, y in zip(rest[::2], rest[1::2]):
                    total = self.b.fma(self.value_cache[x], self.value_cache[y], total)
                return total  # type: ignore[no-any-return]
            case Apply("select", [condition, Load() as load, zero]) if scalar_ops.is_zero(zero):
                if self._get_bounds_mask(load) is condition and self._is_predicated(load.array):
                    return self.value_cache[load]
        return super()._emit_uncached_expr(expr)

    # Indices

    def _emit_uncached_index_term(self, atom: IndexTerm) -> Value:
        match atom:
            case Clamp(AffineExpr() as index, low, high):  # Avoids widening to 64 bits.
                return self.b.op("min", self.b.op("max", self.emit_index(index), low), high)
        return super()._emit_uncached_index_term(atom)

    def _emit_iter_var(self, counter: IterVar) -> Value:
        return self.iter_var_values[counter]

    def emit_index(self, index: AffineExpr) -> Value:
        b, type = self.b, get_index_type(max(-index.low, index.high))
        values = [(b.cast(self._emit_index_term(atom), type), k) for atom, k in index.terms]
        # Outer terms come first, so that their sum can be hoisted.
        values.sort(key=lambda pair: pair[0].depth)
        parts = [value if k == 1 else value * k for value, k in values]
        total = sum(parts[1:], parts[0]) if parts else b.constant(0, type)
        return total + index.offset if index.offset else total

    def emit_address(self, buffer: Buffer, offset: AffineExpr) -> tuple[Value, int]:
        """Return a base pointer that many accesses can share, and a constant byte offset from
        it.
        """
        size, pointer = buffer.dtype.itemsize, self.pointers[buffer.base]
        constant = offset.offset if abs(offset.offset) * size < 2**23 or not offset.terms else 0
        if offset.terms:
            pointer = self.b.offset(
                pointer, self.b.cast(self.emit_index(offset - constant), I64) * size
            )
        if abs(constant) * size >= 2**31:
            return self.b.offset(pointer, constant * size), 0
        return pointer, constant * size

    # Memory

    def _get_vector_width(self, buffer: Buffer, offset: AffineExpr) -> int:
        """Return the widest aligned vector in which the element at `offset` has a constant lane."""
        if buffer.base in self.private or buffer.span == 1:
            return 1
        return math.gcd(get_max_vector_width(buffer), *[k for _, k in offset.terms])

    def _get_bounds_mask(self, load: Load) -> Expr:
        return scalar_ops.make_conjunction(
            map(scalar_ops.make_bounds_check, load.indices, load.array.shape)
        )

    def _is_predicated(self, buffer: Buffer) -> bool:
        return buffer.base in self.read_only_buffers and buffer.dtype.itemsize >= 4

    def _emit_load(self, load: Load) -> Value:
        buffer, indices, type = load.array, load.indices, get_memory_type(load.dtype)
        if not self._is_predicated(buffer):
            indices = tuple(index_ops.clamp(i, 0, n - 1) for i, n in zip(indices, buffer.shape))
        offset = index_ops.dot(indices, buffer.strides)
        width, in_bounds = (
            self._get_vector_width(buffer, offset),
            list(map(scalar_ops.make_bounds_check, indices, buffer.shape)),
        )
        if any(condition is not scalar_ops.TRUE for condition in in_bounds):
            # A vector must be entirely in bounds or entirely out of bounds.
            rows = [*buffer.strides[:-1], buffer.shape[-1], *(k for _, k in indices[-1].terms)]
            width = math.gcd(width, *rows) if buffer.strides[-1] == 1 else 1
            in_bounds[-1] = scalar_ops.make_bounds_check(
                indices[-1] - offset.offset % width, buffer.shape[-1]
            )
        lane = offset.offset % width
        mask, vector_start = scalar_ops.make_conjunction(in_bounds), offset - lane
        if mask is scalar_ops.FALSE:
            return self.b.constant(0, type)

        def emit_load() -> Value:
            pointer, byte_offset = self.emit_address(buffer, vector_start)
            guard = None if mask is scalar_ops.TRUE else self.emit_expr(mask)
            return self.b.load(
                pointer,
                type.with_lanes(width),
                byte_offset,
                guard,
                buffer.base in self.read_only_buffers,
            )

        # The builder deduplicates read-only loads.
        if width == 1 or buffer.base in self.read_only_buffers:
            return self.b.extract_lane(emit_load(), lane)
        if (buffer.base, vector_start) not in self.vector_loads:
            self.vector_loads[buffer.base, vector_start] = emit_load()
        return self.b.extract_lane(self.vector_loads[buffer.base, vector_start], lane)

    def emit_stores(self, stores: Sequence[Store], atomic: bool = False) -> None:
        """Emit `stores`. All their loads come first, unless they are `atomic` updates."""
        self.hoist_reductions([store.value for store in stores])
        for store in () if atomic else stores:
            self.emit_expr(store.value)
        for condition in dict.fromkeys(store.condition for store in stores):
            group = [store for store in stores if store.condition is condition]
            with ExitStack() as stack:
                if condition is not scalar_ops.TRUE:
                    stack.enter_context(self.b.if_then(self.emit_expr(condition)))
                if atomic:
                    for store in group:
                        self.make_child_scope()._emit_atomic_update(store)
                else:
                    self.make_child_scope()._emit_vector_stores(group)

    def _emit_vector_stores(self, stores: Sequence[Store]) -> None:
        values = {(s.buffer, s.offset): self.emit_expr(s.value) for s in stores}
        for buffer, offset in list(values):
            if (buffer, offset) in values:
                width = self._get_vector_width(buffer, offset)
                while not all(
                    element in values for element in _list_vector_elements(buffer, offset, width)
                ):
                    width //= 2
                elements = _list_vector_elements(buffer, offset, width)
                words = [
                    arithmetic.to_memory(values.pop(element), buffer.dtype) for element in elements
                ]
                pointer, byte_offset = self.emit_address(*elements[0])
                self.b.store(pointer, self.b.vector(words), byte_offset)

    def emit_scalar_store(self, store: Store, value: Value) -> None:
        pointer, byte_offset = self.emit_address(store.buffer, store.offset)
        self.b.store(pointer, arithmetic.to_memory(value, store.buffer.dtype), byte_offset)

    def _emit_atomic_update(self, store: Store) -> None:
        """Emit `store` as an atomic instruction if one exists, or else as a compare-and-swap
        loop.
        """
        b, dtype, old = self.b, store.buffer.dtype, store.buffer[store.indices]
        pointer = b.offset(*self.emit_address(store.buffer, store.offset))
        match store.value:
            case Apply("add" | "min" | "max" as op, [first, x]) if first is old:
                if dtype.itemsize >= 4 and (op == "add" or not dtypes.is_inexact(dtype)):
                    ptx.emit_atomic_rmw(op, pointer, self.emit_expr(x))
                    return
        for expr in walk([store.value], lambda x: x is store.value):
            if expr not in (old, store.value):
                self.emit_expr(expr)
        bits = Type("u", 8 * dtype.itemsize)
        current = b.variable(b.load(pointer, bits))
        with b.infinite_loop():
            scope, expected = self.make_child_scope(), current.value
            scope.value_cache[old] = arithmetic.from_memory(
                b.bitcast(expected, get_memory_type(dtype)), dtype
            )
            new = b.bitcast(arithmetic.to_memory(scope.emit_expr(store.value), dtype), bits)
            current.value = actual = ptx.compare_and_swap(pointer, expected, new)
            b.break_if(actual.eq(expected))

    # Reductions

    def _emit_reductions(self, reductions: Sequence[Reduction]) -> None:
        b, iter_vars, count = self.b, reductions[0].iter_vars, get_reduction_size(reductions[0])
        accumulators = [
            b.variable(self.emit_identity(reduction.op, reduction.dtype))
            for reduction in reductions
        ]
        with ExitStack() as stack:
            scope = self
            if self.reduction_threads == 1 and self.split_var is None:
                for iter_var in iter_vars:
                    iteration = stack.enter_context(b.loop(iter_var.extent))
                    scope = scope.bind_iter_vars(
                        [iter_var], b.cast(iteration, get_index_type(iter_var.extent))
                    )
            else:
                start, stop = b.cast(self.lane, I64), b.constant(count)
                if self.split_var:
                    chunk = (
                        -(-count // (self.split_var.extent * self.reduction_threads))
                        * self.reduction_threads
                    )
                    chunk_start = b.cast(self.iter_var_values[self.split_var], I64) * chunk
                    start, stop = chunk_start + start, b.op("min", chunk_start + chunk, count)
                iteration = stack.enter_context(b.loop(stop, start, self.reduction_threads))
                scope = self.bind_iter_vars(iter_vars, b.cast(iteration, get_index_type(count)))
            for accumulator, value in zip(
                accumulators, scope._accumulate_terms(reductions, [x.value for x in accumulators])
            ):
                accumulator.value = value
        for reduction, accumulator in zip(reductions, accumulators):
            value = accumulator.value
            for bit in range(self.reduction_threads.bit_length() - 1):
                value = arithmetic.emit_register_op(
                    b, reduction.op, value, ptx.shuffle_xor(value, 1 << bit)
                )
            self.value_cache[reduction] = value

    def _accumulate_terms(
        self, reductions: Sequence[Reduction], accumulators: list[Value]
    ) -> list[Value]:
        """Add one iteration to `accumulators`. FMAs are ordered by term, to keep few loads live."""
        products: list[tuple[int, int, Expr, Expr]] = []
        for index, reduction in enumerate(reductions):
            match reduction:
                case Reduction("add", _, Apply("dot", args)):
                    products += [(n, index, args[n], args[n + 1]) for n in range(0, len(args), 2)]
                case _:
                    term = self.emit_expr(reduction.body)
                    accumulators[index] = arithmetic.emit_register_op(
                        self.b, reduction.op, accumulators[index], term
                    )
        for _, index, x, y in sorted(products, key=lambda product: product[:2]):
            accumulators[index] = self.b.fma(
                self.emit_expr(x), self.emit_expr(y), accumulators[index]
            )
        return accumulators
