"""Schedule scatters, in which several iterations may write the same element."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pullback.backends.cuda.schedule import thread_binding
from pullback.backends.cuda.schedule.ir import GridKernel
from pullback.compiler.stages.ir import Buffer, LoopKernel, Store
from pullback.core import dtypes
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import IterVar


def schedule_scatter(loop_kernel: LoopKernel, thread_count: int) -> Iterator[GridKernel]:
    producers, loop_kernel = thread_binding.extract_reductions(loop_kernel, extract_all=True)
    for producer in producers:
        yield from thread_binding.bind_threads(producer, thread_count)
    iter_vars, first_store = (
        tuple(c for c in loop_kernel.iter_vars if c.extent > 1),
        loop_kernel.stores[0],
    )
    kernel = GridKernel(loop_kernel.stores, iter_vars, sources=loop_kernel.sources)
    if all(axis.index in first_store.indices for axis in loop_kernel.serial_axes):
        yield kernel  # Each iteration writes a distinct element.
    elif first_store.buffer in loop_kernel.reads:
        yield replace(kernel, is_atomic=True)
    else:
        yield from _resolve_write_conflicts(
            kernel, [c for c in iter_vars if c in loop_kernel.serial_axes]
        )


def _resolve_write_conflicts(
    kernel: GridKernel, serial_axes: list[IterVar]
) -> Iterator[GridKernel]:
    """Yield kernels in which only the last iteration to write an element stores, by an atomic
    max.
    """
    first_store, extents = kernel.stores[0], [axis.extent for axis in serial_axes]
    dtype = dtypes.int32 if math.prod(extents) < 2**31 else dtypes.int64
    iteration = scalar_ops.convert(
        index_ops.flatten(index_ops.make_indices(serial_axes), extents), dtype
    )
    last_writers = Buffer(first_store.buffer.shape, dtype)
    initial_store = Store(
        last_writers, first_store.indices, scalar_ops.constant(0, dtype), first_store.condition
    )
    yield replace(kernel, stores=(initial_store,))
    latest = scalar_ops.apply("max", last_writers[first_store.indices], iteration)
    yield replace(kernel, stores=(replace(initial_store, value=latest),), is_atomic=True)
    is_last_writer = scalar_ops.apply(
        "eq", last_writers[first_store.indices], iteration, dtype=dtypes.bool_
    )
    stores = [
        replace(s, condition=scalar_ops.make_conjunction([s.condition, is_last_writer]))
        for s in kernel.stores
    ]
    yield replace(kernel, stores=tuple(stores))
