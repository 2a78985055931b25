"""Count the operations and memory traffic of a stage from its expressions."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pullback.backends.cpu.contraction.lowering import TiledContraction
from pullback.compiler.stages import ir
from pullback.expr import index_ops
from pullback.expr.nodes import Apply, Indices, IterVar, Reduction, walk
from pullback.reports.roofline import Limits


@dataclass(frozen=True)
class Work:
    operations: float = 0
    """Each scalar operation counts as one, even `exp`. A multiply-add counts as two."""
    bytes: float = 0
    """Read plus written. An element that one kernel reads many times counts once."""
    weighted_operations: float = 0
    """Operations weighted by element size, because float64 has half the peak rate of float32."""

    def __add__(self, other: "Work") -> "Work":
        return Work(*[x + y for x, y in zip(vars(self).values(), vars(other).values())])

    def __mul__(self, count: float) -> "Work":
        return Work(*[x * count for x in vars(self).values()])

    def compute_min_seconds(self, limits: Limits, working_set: float) -> dict[str, float]:
        """Return the lower bound on the time that each of the `limits` imposes."""
        return {
            "peak": self.weighted_operations / 4 / limits.peak,
            "bandwidth": self.bytes / limits.bandwidth(working_set),
        }


def count_stage_work(stage: ir.Stage) -> Work:
    """Return the work of one execution of `stage`, excluding nested stages."""
    if isinstance(stage, ir.HostCall | ir.LapackCall):
        return Work(bytes=compute_stage_footprint(stage))
    if not isinstance(stage, ir.Kernel):
        return Work()
    work = Work(bytes=sum(sum(sizes.values()) for sizes in _count_accessed_bytes(stage)))
    # A contraction's accumulator is an Apply with no arguments, and is not an operation.
    for expr in walk(stage.list_root_exprs()):
        if isinstance(expr, Apply) and expr.args:
            work += _count_operations(expr.free_vars, expr.dtype.itemsize)
        elif isinstance(expr, Reduction):
            work += _count_operations({*expr.free_vars, *expr.iter_vars}, expr.dtype.itemsize)
    if isinstance(stage, TiledContraction):
        loops = stage.nest.spatial_axes + stage.nest.reduction_axes
        work += _count_operations(loops, stage.operands[0].dtype.itemsize) * 2
    elif isinstance(stage, ir.PrefixScan):
        work += _count_operations(stage.iter_vars, stage.writes[0].dtype.itemsize)
    return work


def count_block_work(block: ir.Block) -> Work | None:
    """Return the work of `block`, or None if it has a loop, whose trip count is dynamic."""
    total = Work()
    for stage in block:
        inner = [work for work in map(count_block_work, stage.get_blocks()) if work is not None]
        if isinstance(stage, ir.Loop) or len(inner) < len(stage.get_blocks()):
            return None
        cheapest = min(inner, key=lambda work: work.operations, default=count_stage_work(stage))
        total += cheapest * (stage.tile_count if isinstance(stage, ir.Tiling) else 1)
    return total


def compute_stage_footprint(stage: ir.Stage) -> int:
    """Return the bytes of memory that `stage` accesses."""
    if isinstance(stage, ir.Kernel):
        read, written = _count_accessed_bytes(stage)
        return sum(max(read[base], written[base]) for base in {*read, *written})
    return sum({x.base: _get_dense_bytes(x) for x in (*stage.reads, *stage.writes)}.values())


def _get_dense_bytes(buffer: ir.Buffer) -> int:
    """Return the bytes of the elements of `buffer`. Unlike `nbytes`, this excludes stride gaps."""
    return math.prod(buffer.shape) * buffer.dtype.itemsize


def _count_operations(iter_vars: Iterable[IterVar], itemsize: int) -> Work:
    count = index_ops.count_iterations(iter_vars)
    return Work(operations=count, weighted_operations=count * max(itemsize, 4))


def _count_accessed_bytes(kernel: ir.Kernel) -> list[dict[ir.Buffer, int]]:
    """Return the bytes of each buffer that `kernel` reads, and the bytes that it writes."""

    def sum_bytes_by_buffer(accesses: Iterable[tuple[ir.Buffer, Indices]]) -> dict[ir.Buffer, int]:
        byte_counts = defaultdict[ir.Buffer, int](int)
        for buffer, indices in accesses:
            touched = (
                index_ops.count_iterations({c for index in indices for c in index.free_vars})
                * buffer.dtype.itemsize
            )
            byte_counts[buffer.base] = min(
                byte_counts[buffer.base] + touched, _get_dense_bytes(buffer)
            )
        return byte_counts

    return [
        sum_bytes_by_buffer((load.array, load.indices) for load in kernel.loads),
        sum_bytes_by_buffer((store.buffer, store.indices) for store in kernel.stores),
    ]
