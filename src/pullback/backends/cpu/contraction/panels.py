"""The microkernel's views of a block: in memory, or as an expression evaluated in registers."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from pullback.backends.cpu.codegen.vector_emitter import VectorAxis, VectorEmitter
from pullback.backends.cpu.contraction.streaming import get_lane_alignment
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.core.frozen import frozen
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar
from pullback.loops.ir import Type, Value

TileOffset = Mapping[IterVar, int]
"""A position within a tile."""
_POSITION_DEPTH, _LANE_DEPTH = -3, -4
"""The depths that are reserved for the iteration variables of a `StreamedPanel`."""


@frozen
class MemoryPanel:
    """A block of an array in memory: its address and its byte stride along each axis."""

    pointer: Value
    byte_strides: Mapping[IterVar, int]
    offset: int = 0
    micropanel_strides: Mapping[IterVar, int] = MappingProxyType({})
    """The bytes between micropanels, for the axis along which each tile has its own."""

    def advance_pointer(self, count: Value | int, step: int) -> "MemoryPanel":
        constant_count = count if isinstance(count, int) else count.constant
        if constant_count is not None or not step:
            return replace(self, offset=self.offset + (constant_count or 0) * step)
        return replace(self, pointer=self.pointer.builder.offset(self.pointer, count * step))

    def advance_axis(self, iter_var: IterVar, count: Value | int) -> "MemoryPanel":
        return self.advance_pointer(count, self.byte_strides.get(iter_var, 0))

    def advance_tile(self, iter_var: IterVar, index: Value, start: Value) -> "MemoryPanel":
        """Advance along `iter_var` to tile `index`, which begins at `start`."""
        if iter_var in self.micropanel_strides:
            return self.advance_pointer(index, self.micropanel_strides[iter_var])
        return self.advance_axis(iter_var, start)

    def compute_offset(self, tile_offset: TileOffset) -> int:
        """Return the byte offset of `tile_offset` from `pointer`."""
        return self.offset + sum(
            self.byte_strides.get(iter_var, 0) * n for iter_var, n in tile_offset.items()
        )

    def emit_load(self, tile_offset: TileOffset, vector_axis: IterVar, type: Type) -> Value:
        """Load a vector of `type`, or a scalar if the panel is constant along `vector_axis`."""
        lanes = type.lanes if self.byte_strides.get(vector_axis) else 1
        return self.pointer.builder.load(
            self.pointer, type.with_lanes(lanes), self.compute_offset(tile_offset)
        )


@frozen
class StreamedPanel:
    """A block of an operand that is not packed. Each load evaluates the operand's expression."""

    scope: VectorEmitter
    operand: ContractionOperand
    vector_axis: VectorAxis
    positions: Mapping[IterVar, tuple[Value, int]]
    """The index along each axis of the operand, as a run-time term and a constant term."""

    def advance_axis(self, iter_var: IterVar, count: Value | int) -> "StreamedPanel":
        if iter_var not in self.positions:
            return self
        (variable, constant), count = self.positions[iter_var], self.scope.b.as_value(count)
        if count.constant is None:
            return replace(
                self, positions={**self.positions, iter_var: (variable + count, constant)}
            )
        position = variable, constant + count.constant
        return replace(self, positions={**self.positions, iter_var: position})

    def advance_tile(self, iter_var: IterVar, index: Value, start: Value) -> "StreamedPanel":
        return self.advance_axis(iter_var, start)

    def compute_offset(self, tile_offset: TileOffset) -> int:
        """Return the row-major offset of `tile_offset` in the operand's iteration space."""
        offset = 0
        for iter_var in self.positions:
            offset = offset * iter_var.extent + tile_offset.get(iter_var, 0)
        return offset

    def emit_load(self, tile_offset: TileOffset, vector_axis: IterVar, type: Type) -> Value:
        scope, element = self._bind_position(self.operand.element, tile_offset, type.lanes)
        return scope.emit_expr(element)

    def emit_address(self, tile_offset: TileOffset) -> Value:
        """Return the address of `tile_offset` in the operand's largest buffer."""
        load = self.operand.largest_load
        assert load
        scope, offset = self._bind_position(
            index_ops.dot(load.indices, load.array.strides), tile_offset, 1
        )
        return scope.b.offset(*scope.emit_address(load.array, offset))

    def _bind_position[E: Expr](
        self, expr: E, tile_offset: TileOffset, lane_count: int
    ) -> tuple[VectorEmitter, E]:
        """Return `expr` at `tile_offset`, and a scope that binds its iteration variables.

        Their ranges are exact, which proves each load to be in bounds.
        """
        scope, indices = self.scope, dict[IterVar, AffineExpr]()
        for iter_var, (variable, constant) in self.positions.items():
            constant += tile_offset.get(iter_var, 0)
            is_vector_axis = iter_var is self.vector_axis.iter_var
            span = lane_count if is_vector_axis else 1
            alignment = get_lane_alignment(self.operand, *self.vector_axis) if is_vector_axis else 1
            position = IterVar.make(
                _POSITION_DEPTH,
                iter_var.ordinal,
                (iter_var.extent - constant - span) // alignment + 1,
            )
            scope = scope.bind_iter_var(position, variable / alignment)
            indices[iter_var] = position.index * alignment + constant
        lane = IterVar.make(_LANE_DEPTH, 0, lane_count)
        indices[self.vector_axis.iter_var] += lane.index
        (bound_expr,) = scalar_ops.substitute([expr], indices)
        return scope.bind_iter_var(lane, scope.b.constant(0), lane_count), bound_expr


type Panel = MemoryPanel | StreamedPanel
