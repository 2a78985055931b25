"""The register-blocked microkernel, which emits the multiply-adds of a contraction.

A tile uses only affine addresses and no bounds checks: a tail tile is shifted inwards or smaller.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.vector_emitter import VectorEmitter, emit_window_start
from pullback.backends.cpu.contraction.lowering import TiledContraction
from pullback.backends.cpu.contraction.panels import MemoryPanel, Panel, TileOffset
from pullback.backends.cpu.contraction.prefetching import PrefetchQueue, StreamPrefetcher
from pullback.compiler.stages.memory_planning import round_up
from pullback.expr.nodes import IterVar
from pullback.loops.arithmetic import get_register_type, reduce_lanes
from pullback.loops.builder import Variable
from pullback.loops.ir import I32, Value

Accumulators = Sequence[tuple[TileOffset, Variable]]


class PartialSums(NamedTuple):
    """Accumulators saved between reduction blocks, stored in tile visiting order."""

    cursor: Variable
    is_first: Value
    is_last: Value


def count_partial_sum_bytes(stage: TiledContraction) -> int:
    schedule = stage.schedule
    counts = [
        round_up(schedule.blocks[c], schedule.get_tile_extent(c)) // schedule.get_step(c)
        for c in stage.nest.spatial_axes
    ]
    return math.prod(counts) * schedule.width * stage.operands[0].dtype.itemsize


class Microkernel:
    def __init__(
        self,
        scope: VectorEmitter,
        stage: TiledContraction,
        origins: Mapping[IterVar, Value],
        overlaps: Mapping[IterVar, Value],
        partial: PartialSums | None,
        prefetch_queue: PrefetchQueue | None,
    ) -> None:
        """Along each axis, the block starts at `origins`, and skips `overlaps` leading elements."""
        self.b, self.register_count, self.stage = scope.b, scope.target.registers, stage
        self.schedule, self.vector_axis = stage.schedule, stage.schedule.vector_axis
        self.block_origins, self.overlaps, self.partial_sums = origins, overlaps, partial
        self.tile_origins = dict(origins)
        """Where the tile that is being emitted starts, along each axis of a clipped window."""
        self.clipped_windows = {x.reduction_axis: x for x in self.schedule.clipped_windows}
        self.vector_type = get_register_type(stage.operands[0].dtype).with_lanes(
            self.schedule.width
        )
        larger = max(stage.factors, key=lambda operand: math.prod(operand.shape))
        self.reduction_axes = sorted(
            stage.nest.reduction_axes,
            key=lambda c: (c is self.vector_axis, -abs(larger.strides[c])),
        )
        self.prefetch_queue = prefetch_queue
        self.stream_prefetcher: StreamPrefetcher | None = None
        self.strip_sizes: dict[IterVar, int] = {}
        """If empty, each tile prefetches one batch."""
        if prefetch_queue:
            self.plan_prefetches(prefetch_queue)

    def plan_prefetches(self, queue: PrefetchQueue) -> None:
        """Choose the reduction loop to strip-mine, with a batch of prefetches before each strip."""
        schedule, inner_steps = self.schedule, 1
        batch_count = math.prod(
            -(-schedule.blocks[c] // schedule.get_tile_extent(c))
            for c in self.stage.nest.spatial_axes
        )
        for iter_var in reversed(self.reduction_axes):
            step_count = schedule.blocks[iter_var] // schedule.get_step(iter_var)
            if self.strip_sizes:
                batch_count *= step_count
            elif inner_steps * step_count >= 2 * tuning.PREFETCH_INTERVAL_STEPS:
                strip_count = min(
                    inner_steps * step_count // tuning.PREFETCH_INTERVAL_STEPS, step_count
                )
                strip_steps = -(-step_count // strip_count)
                self.strip_sizes[iter_var] = strip_steps * schedule.get_step(iter_var)
                batch_count *= -(-step_count // strip_steps)
            inner_steps *= step_count
        queue.divide_into_batches(batch_count)

    def emit_block(self, operands: Sequence[Panel], results: MemoryPanel) -> None:
        """Emit all tiles of a block."""
        if self.schedule.stream and self.schedule.stream.prefetch_distance_bytes:
            self.stream_prefetcher = StreamPrefetcher(self.schedule, operands)
        lhs, rhs = operand_vars = [operand.iter_vars for operand in self.stage.factors]
        resident_vars = operand_vars[self.schedule.resident_operand]
        # The taps of a window are inside the loop over micropanels, so that they share each one.
        micropanel_axes = {
            c for x in operands if isinstance(x, MemoryPanel) for c in x.micropanel_strides
        }
        order = sorted(
            self.stage.nest.spatial_axes,
            key=lambda c: (c not in lhs & rhs, c not in resident_vars, c not in micropanel_axes),
        )
        self.emit_spatial_loops(order, [*operands, results], {})

    def emit_spatial_loops(
        self,
        iter_vars: Sequence[IterVar],
        panels: Sequence[Panel],
        axis_offsets: dict[IterVar, list[int]],
    ) -> None:
        if not iter_vars:
            self.emit_tile(
                panels,
                [dict(zip(axis_offsets, x)) for x in itertools.product(*axis_offsets.values())],
            )
            return
        b, schedule, iter_var = self.b, self.schedule, iter_vars[0]
        size, unit = schedule.blocks[iter_var], schedule.get_step(iter_var)
        span = min(schedule.get_tile_extent(iter_var), size)
        full_tile_count, remainder = divmod(size, span)
        has_edge = schedule.has_edge_tiles and 0 < remainder <= span - unit

        def emit_inner_loops(index: Value, start: Value, length: int) -> None:
            """Emit tile `index`, which has `length` elements and ends at `start + span`."""
            if any(x.spatial_axis is iter_var for x in schedule.clipped_windows):
                self.tile_origins[iter_var] = self.block_origins[iter_var] + start
            advanced_panels = [panel.advance_tile(iter_var, index, start) for panel in panels]
            offsets = [span - length + min(n, length - unit) for n in range(0, length, unit)]
            self.emit_spatial_loops(
                iter_vars[1:], advanced_panels, axis_offsets | {iter_var: offsets}
            )

        count = full_tile_count if has_edge else -(-size // span)
        with b.loop(count, self.overlaps[iter_var] / span) as index:
            emit_inner_loops(
                index, index * span if has_edge else emit_window_start(b, index, span, size), span
            )
        if has_edge:
            emit_inner_loops(b.constant(full_tile_count), b.constant(size - span), remainder)

    def emit_tile(self, panels: Sequence[Panel], tile_offsets: Sequence[TileOffset]) -> None:
        b, (*operands, results) = self.b, panels
        assert isinstance(results, MemoryPanel)
        accumulators = [
            (tile_offset, b.variable(0, self.vector_type)) for tile_offset in tile_offsets
        ]
        if self.prefetch_queue and not self.strip_sizes:
            self.prefetch_queue.emit_batch()
        self.emit_reduction_loops(self.reduction_axes, operands, accumulators, None)
        with self.accumulate_partial_sums(accumulators):
            for tile_offset, accumulator in accumulators:
                is_split = self.vector_axis in self.reduction_axes
                value = reduce_lanes("add", accumulator.value) if is_split else accumulator.value
                b.store(results.pointer, value, results.compute_offset(tile_offset))

    def accumulate_partial_sums(self, accumulators: Accumulators) -> AbstractContextManager[None]:
        """Add the previous reduction blocks' sums. The `with` body runs for the last block."""
        if self.partial_sums is None:
            return nullcontext()
        b, (cursor, is_first, is_last) = self.b, self.partial_sums
        slot, size = cursor.value, self.vector_type.lanes * self.vector_type.element_bytes
        cursor.value = b.offset(slot, len(accumulators) * size)
        with b.if_then(~is_first):
            for index, (_, accumulator) in enumerate(accumulators):
                accumulator.value += b.load(slot, self.vector_type, index * size)
        with b.if_then(~is_last):
            for index, (_, accumulator) in enumerate(accumulators):
                b.store(slot, accumulator.value, index * size)
        return b.or_else()

    def emit_reduction_loops(
        self,
        iter_vars: Sequence[IterVar],
        panels: Sequence[Panel],
        accumulators: Accumulators,
        mask: Value | None,
    ) -> None:
        if not iter_vars:
            if self.stream_prefetcher:
                self.stream_prefetcher.emit_step(panels, [offset for offset, _ in accumulators])
            self.emit_multiply_add(panels, accumulators, mask)
            return
        schedule = self.schedule
        mac_count = len(accumulators) * math.prod(
            -(-c.extent // schedule.get_step(c)) for c in iter_vars
        )
        fits = mac_count <= (
            tuning.MAX_UNROLLED_MACS if schedule.has_edge_tiles else tuning.MAX_SMALL_UNROLLED_MACS
        )
        unrolled = fits and all(schedule.count_blocks(c) == 1 for c in iter_vars)
        for position, tail_mask in self.iterate_reduction_axis(iter_vars[0], unrolled):
            advanced_panels = [panel.advance_axis(iter_vars[0], position) for panel in panels]
            self.emit_reduction_loops(
                iter_vars[1:],
                advanced_panels,
                accumulators,
                mask if tail_mask is None else tail_mask,
            )

    def iterate_reduction_axis(
        self, iter_var: IterVar, unrolled: bool
    ) -> Iterator[tuple[Value | int, Value | None]]:
        """Yield each position along the reduction axis `iter_var`, and its lane mask or None."""
        b, unit, size = self.b, self.schedule.get_step(iter_var), self.schedule.blocks[iter_var]
        overlap, remainder = self.overlaps[iter_var], iter_var.extent % unit
        first, end = overlap, b.constant(size - unit + 1)
        if not unrolled and (window := self.clipped_windows.get(iter_var)):
            low, high = window.emit_bounds(self.tile_origins)
            first, end = b.op("max", first, low), b.op("min", end, high)
        if unrolled:
            yield from ((position, None) for position in range(0, size - unit + 1, unit))
        elif self.prefetch_queue and (strip_size := self.strip_sizes.get(iter_var)):
            with b.loop(end, first, strip_size) as start:
                self.prefetch_queue.emit_batch()
                with b.loop(b.op("min", start + strip_size, end), start, unit) as position:
                    yield position, None
        else:
            with b.loop(end, first, unit) as position:
                yield position, None
        if remainder:  # Only the last block, which is shifted inwards, ends in a partial vector.
            with b.if_then(overlap.ne(0)) if size < iter_var.extent else nullcontext():
                yield (
                    size - unit,
                    b.constant(tuple(range(unit)), I32.with_lanes(unit)) >= unit - remainder,
                )

    def emit_multiply_add(
        self, panels: Sequence[Panel], accumulators: Accumulators, mask: Value | None
    ) -> None:
        """Emit one FMA per accumulator. The operand with fewer values stays in registers."""
        b, loaded = self.b, dict[tuple[int, int], Value]()

        def load_operand(side: int, tile_offset: TileOffset) -> Value:
            key = side, panels[side].compute_offset(tile_offset)
            if key not in loaded:
                value = panels[side].emit_load(tile_offset, self.vector_axis, self.vector_type)
                loaded[key] = value if mask is None else b.select(mask, value, 0)
            return loaded[key]

        wider_panel = max(
            panels,
            key=lambda panel: len(
                {panel.compute_offset(tile_offset) for tile_offset, _ in accumulators}
            ),
        )
        for tile_offset, accumulator in sorted(
            accumulators, key=lambda pair: wider_panel.compute_offset(pair[0])
        ):
            accumulator.value = b.fma(
                load_operand(0, tile_offset), load_operand(1, tile_offset), accumulator.value
            )
        if len(accumulators) + len(loaded) > self.register_count:
            # Otherwise LLVM keeps loads live for the next step, and spills accumulators.
            b.emit_effectful("fence", None, [])
