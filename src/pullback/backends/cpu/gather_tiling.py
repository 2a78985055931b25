"""Computes the source of a gather one tile at a time, as Halide's `compute_at` does.

It applies if bounds inference shows that each tile of the gather reads a short window of the
source. The source then stays in cache. Decompressing a banded Jacobian is such a gather.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.loop_scheduler import schedule_kernel
from pullback.compiler.options import CompileOptions
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import Block, Buffer, LoopKernel, Stage, Store, TileView
from pullback.compiler.stages.memory_planning import round_up
from pullback.compiler.tiles import TileSpec
from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.tuples import replace_item
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Apply, Clamp, Expr, Load
from pullback.loops.target import Target


def tile_gathers(block: Block, outputs: Collection[Buffer], options: CompileOptions) -> None:
    """Replace, in place, each profitable pair of a gather and its source's kernel by a `Tiling`."""
    for stage in block:
        if isinstance(stage, ir.Loop | ir.Branch):
            for inner, inner_outputs in zip(stage.get_blocks(), stage.get_block_outputs()):
                tile_gathers(inner, inner_outputs, options)
    min_bytes = tuning.MIN_TILED_GATHER_L2_RATIO * options.target.l2_bytes
    producers = [x for x in block if _is_dense_kernel(x) and x.writes[0].nbytes >= min_bytes]
    if not producers:
        return
    access_counts = Counter([*outputs, *(x for s in block for x in (*s.reads, *s.writes))])
    for producer in producers:
        (source,) = producer.writes
        consumer = next((stage for stage in block if source in stage.reads), None)
        if access_counts[source] != 2 or producer not in block or not _is_dense_kernel(consumer):
            continue
        if (gather := _match_gather(producer, consumer)) and (plan := gather.plan_tiles(options)):
            tiling = gather.build_tiling(plan)
            if gather.is_profitable(tiling, options.target):
                block[block.index(consumer)] = tiling
                block.remove(producer)


def _is_dense_kernel(stage: Stage | None) -> TypeGuard[LoopKernel]:
    """Whether `stage` is a loop kernel that fills one row-major buffer in order."""
    if not isinstance(stage, LoopKernel) or len(stage.stores) != 1:
        return False
    (store,), shape = stage.stores, tuple(c.extent for c in stage.iter_vars)
    return (
        ir.has_same_layout(store.buffer, Buffer(shape, store.buffer.dtype))
        and store.indices == index_ops.make_indices(stage.iter_vars)
        and store.condition is scalar_ops.TRUE
        and store.buffer not in stage.reads
    )


def _match_gather(producer: LoopKernel, consumer: LoopKernel) -> "_Gather | None":
    """Match a loop over a vector that loads `source[row, column]`, at a computed column."""
    (source,) = producer.writes
    loads = [load for load in consumer.loads if load.array is source]
    if len(loads) != 1 or len(consumer.iter_vars) != 1 or len(source.shape) < 2:
        return None
    (load,), column_count = loads, source.strides[0]
    match index_ops.dot(load.indices[1:], source.strides[1:]):
        case AffineExpr([(Clamp(column, 0, high), 1)], 0) if high == column_count - 1:
            return _Gather(producer, consumer, load, column)
    return None


def _infer_bounds(value: Expr) -> tuple[int, int]:
    """Return the lowest and the highest value that the integer `value` can have."""
    if (index := index_ops.as_index(value)) is not None:
        return index.low, index.high
    limits = np.iinfo(value.dtype)
    low, high = limits.min, limits.max
    match value:
        case Apply("convert", [x]) if x.dtype.kind in "iu":
            low, high = _infer_bounds(x)
        case Apply("add" | "min" as op, args):
            lows, highs = zip(*map(_infer_bounds, args))
            low, high = (sum(lows), sum(highs)) if op == "add" else (min(lows), min(highs))
    may_wrap = low < limits.min or high > limits.max
    return (limits.min, limits.max) if may_wrap else (low, high)


class _TilePlan(NamedTuple):
    size: int
    """The gather's iterations per tile."""
    window: int
    """The extent, along axis 1, of the part of the source that a tile computes."""
    step: int
    """A window starts at a multiple of this, so that the producer's index divisions cancel."""
    origins: Values
    """The first iteration of each tile."""
    starts: Values
    """The start of each tile's window, in steps."""


class _Gather(NamedTuple):
    """The kernels that write and read a source, which is viewed as a matrix."""

    producer: LoopKernel
    consumer: LoopKernel
    load: Load
    column: Expr
    """The column of `load`, before it is clamped."""

    def bound_columns(self, origin: int, size: int) -> tuple[int, int]:
        """Return the first and last column that `size` iterations from `origin` may read."""
        (iter_var,), (local,) = self.consumer.iter_vars, index_ops.make_iter_vars([size])
        (column,) = scalar_ops.substitute([self.column], {iter_var: local.index + origin})
        last_column = self.load.array.strides[0] - 1
        low, high = (min(max(bound, 0), last_column) for bound in _infer_bounds(column))
        return low, high

    def plan_tiles(self, options: CompileOptions) -> _TilePlan | None:
        """Return tiles whose windows fit in cache and overlap little, or None if there are none."""
        source, extent = self.load.array, self.consumer.iter_vars[0].extent
        stores, iter_var = self.producer.stores, self.producer.iter_vars[1]
        step = loop_transforms.find_division_period(stores, iter_var)
        step_columns, (low, high) = step * source.strides[1], self.bound_columns(extent // 2, 1)
        tile_count = min(
            source.strides[0] / (tuning.MIN_WINDOW_HALO_RATIO * (high - low + step_columns)),
            source.nbytes / (tuning.TILE_L2_FRACTION * options.target.l2_bytes),
            tuning.MAX_GATHER_TILES,
        )
        size = -(-extent // round_up(max(int(tile_count), 1), 2 * options.thread_count))
        origins = np.minimum(np.arange(0, extent, size), extent - size)
        bounds = np.array([self.bound_columns(int(x), size) for x in origins]) // step_columns
        window = step * (int(np.ptp(bounds, axis=1).max()) + 1)
        if iter_var.extent % step or window * tuning.MIN_GATHER_TILES > iter_var.extent:
            return None
        starts = np.minimum(bounds[:, 0], (iter_var.extent - window) // step)
        return _TilePlan(size, window, step, origins, starts)

    def build_tiling(self, plan: _TilePlan) -> ir.Tiling:
        """Return both kernels as a loop over tiles. Each reads its part of `plan` from a table."""
        source, result = self.load.array, self.consumer.writes[0]
        is_interior = (plan.starts > plan.starts.min()) & (plan.starts < plan.starts.max())
        table = np.stack([plan.origins, plan.starts, is_interior], axis=1)
        row, constant = Buffer((1, 3), dtypes.int64), Buffer(table.shape, dtypes.int64)
        constant.alias_of = ir.ConstantBuffer(constant, table.astype(np.int64))

        def read_table(field: int, values: Values) -> AffineExpr:
            value = row[index_ops.make_constant_index(0), index_ops.make_constant_index(field)]
            return index_ops.clamp(value, int(values.min()), int(values.max()))

        window = Buffer(replace_item(source.shape, 1, plan.window), source.dtype)
        tile, flag = Buffer((plan.size,), result.dtype), Buffer((), dtypes.int32)
        operands = [x for x in (*self.producer.reads, *self.consumer.reads) if x is not source]
        views = {x: Buffer(x.shape, x.dtype, x.strides) for x in operands}
        buffers = {x: x for x in (row, window, tile)} | views
        # The narrower range of an interior window's start decides the boundary conditions.
        starts = [
            read_table(1, x) * plan.step for x in (plan.starts, plan.starts[is_interior]) if x.size
        ]
        fills = [_restrict_kernel(self.producer, window, 1, start) for start in starts]
        origin = read_table(0, plan.origins)
        gather = _restrict_kernel(self.redirect_load(window, starts[0]), tile, 0, origin)
        case = scalar_ops.convert(read_table(2, is_interior), flag.dtype)
        body = [
            LoopKernel((Store(flag, (), case),), ()),
            ir.Branch(flag, [[fill.replace_buffers(buffers)] for fill in fills], [window]),
            gather.replace_buffers(buffers),
        ]
        inputs = [TileView(view, x, None) for x, view in views.items()]
        inputs.append(TileView(row, constant, TileSpec(0, 1, len(table))))
        output = TileView(tile, result, TileSpec(0, plan.size, result.shape[0]))
        return ir.Tiling(body, len(table), True, inputs, [output])

    def redirect_load(self, window: Buffer, start: AffineExpr) -> LoopKernel:
        """Return the consumer, reading `window`, which holds the source from `start` on axis 1."""
        first_column = scalar_ops.convert(start * window.strides[1], self.column.dtype)
        column = scalar_ops.apply("sub", self.column, first_column)
        index = index_ops.clamp(column, 0, window.strides[0] - 1)
        load = window[(self.load.indices[0], *index_ops.unflatten(index, window.shape[1:]))]
        return self.consumer.map_exprs(
            lambda roots: scalar_ops.rewrite(roots, lambda x: load if x is self.load else x)
        )

    def is_profitable(self, tiling: ir.Tiling, target: Target) -> bool:
        """Whether `tiling` adds less arithmetic than it saves in memory traffic."""
        old_cycles = _estimate_cycles([self.producer, self.consumer], target)
        saved_cycles: float = tuning.GATHER_SOURCE_CYCLES_PER_BYTE * self.load.array.nbytes
        return tiling.tile_count * _estimate_cycles(tiling.body, target) < old_cycles + saved_cycles


def _restrict_kernel(
    kernel: LoopKernel, buffer: Buffer, axis: int, start: AffineExpr
) -> LoopKernel:
    """Return a kernel that fills `buffer` with the result of `kernel` from `start` along `axis`."""
    iter_vars = index_ops.make_iter_vars(buffer.shape)
    indices = index_ops.make_indices(iter_vars)
    positions = dict(zip(kernel.iter_vars, replace_item(indices, axis, indices[axis] + start)))
    (value,) = scalar_ops.substitute([kernel.stores[0].value], positions)
    return replace(kernel, stores=(Store(buffer, indices, value),), iter_vars=iter_vars)


def _estimate_cycles(block: Block, target: Target) -> float:
    """Return the cycles of the loop kernels in `block`, if each branch takes its last case."""
    stages = [y for x in block for y in (x.get_blocks()[-1] if x.get_blocks() else [x])]
    kernels = [stage for stage in stages if isinstance(stage, LoopKernel)]
    return sum(nest.cycles for kernel in kernels for nest in schedule_kernel(kernel, target))
