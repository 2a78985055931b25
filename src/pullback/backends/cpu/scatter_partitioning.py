"""Partition a scatter among threads by destination, preserving each element's update order."""

import itertools
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.compiler.stages.ir import Block, LoopKernel, Tiling
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import IterVar


def partition_scatters(block: Block, thread_count: int) -> None:
    for index, stage in enumerate(block):
        if isinstance(stage, LoopKernel) and stage.serial_axes and thread_count > 1:
            block[index] = _partition_kernel(stage, thread_count)
        elif not (isinstance(stage, Tiling) and stage.parallel):
            for inner in stage.get_blocks():
                partition_scatters(inner, thread_count)


def _partition_kernel(kernel: LoopKernel, thread_count: int) -> LoopKernel:
    parallel_vars = itertools.takewhile(
        lambda c: c not in kernel.conflicting_axes, kernel.iter_vars
    )
    partition_count = min(
        -(-thread_count // index_ops.count_iterations(parallel_vars)), tuning.MAX_SCATTER_PARTITIONS
    )
    window_size = index_ops.count_iterations(set(kernel.iter_vars) - kernel.serial_axes)
    rows = [index for index in kernel.stores[0].indices if index.free_vars <= kernel.serial_axes]
    row = max(rows, key=lambda index: index.high, default=None)
    is_large = (
        index_ops.count_iterations(kernel.iter_vars) >= tuning.MIN_PARTITIONED_SCATTER_ELEMENTS
    )
    if (
        row is None
        or not 4 < 4 * partition_count <= row.high
        or window_size < tuning.MIN_PARTITIONED_WINDOW_ELEMENTS
        or not is_large
    ):
        return kernel
    partition_var, partition_size = (
        IterVar.make(0, len(kernel.iter_vars), partition_count),
        row.high // partition_count + 1,
    )
    in_partition = scalar_ops.make_bounds_check(
        row - partition_var.index * partition_size, partition_size
    )
    stores = [
        replace(s, condition=scalar_ops.make_conjunction([in_partition, s.condition]))
        for s in kernel.stores
    ]
    return replace(kernel, stores=tuple(stores), iter_vars=(partition_var, *kernel.iter_vars))
