"""Run loops and branches of small operations inside one persistent kernel.

A launch costs microseconds, and reading a predicate on the host costs ten times that. So very small
bodies run on one thread per batch element, and medium ones on one thread block.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule import contractions, parallel_axis, scatters, thread_binding
from pullback.backends.cuda.schedule.ir import PersistentKernel
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import (
    Block,
    Branch,
    Buffer,
    Contraction,
    HostCall,
    Kernel,
    Loop,
    LoopKernel,
    PrefixScan,
    Stage,
)
from pullback.expr import index_ops
from pullback.expr.nodes import IterVar
from pullback.primitives.checks import Check


def count_buffer_uses(block: Block) -> tuple[Counter[Buffer], Counter[Buffer]]:
    """Return how many stages read, and how many write, each base buffer."""
    reads, writes = Counter[Buffer](), Counter[Buffer]()
    for stage in ir.walk_stages(block):
        if isinstance(stage, ir.NestedStage):
            reads.update(x.base for x in stage.get_direct_reads())
        else:
            reads.update(x.base for x in stage.reads)
            writes.update(x.base for x in stage.writes)
    return reads, writes


def build_persistent_kernel(
    stage: Loop | Branch, reads: Counter[Buffer], writes: Counter[Buffer]
) -> Block | None:
    """Return `stage` as a persistent kernel, or None if it is too large or needs the host.

    `reads` and `writes` are the use counts of the whole program.
    """
    inner = list(ir.walk_stages([stage]))
    calls = [x.primitive for x in inner if isinstance(x, HostCall)]
    stage_reads, stage_writes = count_buffer_uses([stage])
    if (
        not all(isinstance(op, Check) for op in calls)
        or len(stage_reads) > tuning.MAX_KERNEL_PARAMETERS
    ):
        return None
    block = _map_stages([stage], _lower_contraction, copy_carries=True)
    builder = _PersistentKernelBuilder(
        {x for x in stage_reads | stage_writes if writes[x] > stage_writes[x]},
        {x for x in stage_reads | stage_writes if reads[x] > stage_reads[x]},
    )
    if sum(_estimate_kernel_costs(block, True)) <= tuning.MAX_SERIAL_INSTRUCTIONS:
        return builder.build_per_thread_kernel(block, None)
    for axis in parallel_axis.find_parallel_axes(block, stage) if isinstance(stage, Loop) else ():
        if stages := builder.build_per_thread_kernel(block, axis):
            return stages
    return (
        builder.build_cooperative_kernel(block)
        if max(_estimate_kernel_costs(block, False)) <= tuning.MAX_BLOCK_STAGE_INSTRUCTIONS
        else None
    )


def _lower_contraction(stage: Stage) -> Iterable[Stage]:
    return contractions.lower_untiled(stage) if isinstance(stage, Contraction) else [stage]


def _map_stages(
    block: Block, transform: Callable[[Stage], Iterable[Stage]], copy_carries: bool = False,
    map_buffer: Callable[[Buffer], Buffer] = lambda buffer: buffer,
) -> Block:  # fmt: skip
    """Apply `transform` to each kernel. With `copy_carries`, loop bodies end by copying carries."""
    stages: Block = []
    for stage in block:
        inner = [
            _map_stages(child, transform, copy_carries, map_buffer) for child in stage.get_blocks()
        ]
        if isinstance(stage, Loop):
            body = inner[1] + [
                ir.make_copy_kernel(y, x) for x, y in stage.unaliased_carries if copy_carries
            ]
            stages.append(
                replace(stage, condition=inner[0], flag=map_buffer(stage.flag), body=body)
            )
        elif isinstance(stage, Branch):
            stages.append(replace(stage, index=map_buffer(stage.index), branches=inner))
        elif isinstance(stage, HostCall):
            stages.append(replace(stage, inputs=list(map(map_buffer, stage.inputs))))
        else:
            stages += transform(stage)
    return stages


def _estimate_kernel_costs(block: Block, include_failures: bool) -> list[int]:
    """Return each kernel's instruction count. `include_failures` counts failed-check branches
    too.
    """
    costs = [0]
    for stage in block:
        if isinstance(stage, LoopKernel | PrefixScan):
            costs.append(
                index_ops.count_iterations(stage.iter_vars)
                * thread_binding.estimate_instructions(stage)
            )
        for inner in stage.get_blocks():
            if include_failures or not (inner and isinstance(inner[-1], HostCall)):
                costs += _estimate_kernel_costs(inner, include_failures)
    return costs


class _PersistentKernelBuilder:
    def __init__(self, live_in: Collection[Buffer], live_out: Collection[Buffer]) -> None:
        self.live_in, self.live_out = live_in, live_out
        """The buffers that are written before the kernel runs, and those that are read after it."""

    def make_boundary_copies(self, private: dict[Buffer, Buffer]) -> tuple[Block, Block]:
        """Return the copies into the `private` buffers on entry, and out of them on exit."""
        copies_in = [
            ir.make_copy_kernel(x, local) for x, local in private.items() if x in self.live_in
        ]
        return [*copies_in], [
            ir.make_copy_kernel(local, x) for x, local in private.items() if x in self.live_out
        ]

    def build_cooperative_kernel(self, block: Block) -> Block:
        """Return a kernel in which one thread block cooperates on each stage of `block`."""

        def bind_stage(stage: Stage) -> Iterable[Stage]:
            if not isinstance(stage, LoopKernel):
                return [stage]
            schedule = (
                scatters.schedule_scatter if stage.serial_axes else thread_binding.bind_threads
            )
            return schedule(stage, tuning.COOPERATIVE_THREADS)

        private, free_bytes = {}, tuning.MAX_SHARED_BYTES
        is_loop = isinstance(block[0], Loop)
        for buffer in sorted(
            count_buffer_uses(block)[1] if is_loop else (), key=lambda x: (x.nbytes, x.id)
        ):
            if (free_bytes := free_bytes - buffer.nbytes - 16) >= 0:
                private[buffer] = Buffer(buffer.shape, buffer.dtype, buffer.strides)
        copies_in, copies_out = self.make_boundary_copies(private)
        body = _map_stages([*copies_in, *_replace_buffers(block, private), *copies_out], bind_stage)
        return [_make_persistent_kernel(body, tuning.COOPERATIVE_THREADS, None, private)]

    def build_per_thread_kernel(
        self, block: Block, parallel: parallel_axis.ParallelAxis | None
    ) -> Block | None:
        """Return a kernel with one thread per element of `parallel`, or a single thread if it is
        None.
        """
        axes, private = parallel.buffer_axes if parallel else {}, {}
        if parallel:
            block = _map_stages(block, lambda kernel: [parallel.slice_kernel(kernel)])  # type: ignore[arg-type]
            if sum(_estimate_kernel_costs(block, True)) > tuning.MAX_BATCH_ELEMENT_INSTRUCTIONS:
                return None
        read_buffers = {
            x.base
            for stage in ir.walk_stages(block)
            if isinstance(stage, Kernel)
            for x in stage.reads
        }
        for buffer in count_buffer_uses(block)[1]:
            local_shape = [
                1 if axis == axes.get(buffer) else n for axis, n in enumerate(buffer.shape)
            ]
            strides = [
                stride * (n > 1)
                for n, stride in zip(local_shape, index_ops.compute_strides(local_shape))
            ]
            if math.prod(local_shape) * buffer.dtype.itemsize <= tuning.MAX_REGISTER_BYTES:
                private[buffer] = Buffer(buffer.shape, buffer.dtype, strides)
            elif parallel and buffer not in axes and buffer in read_buffers:
                return None  # Threads would race on a buffer in global memory.
        snapshots: Block = []
        copies_in, copies_out = self.make_boundary_copies(private)
        for copies in (copies_in, copies_out) if parallel else ():
            for index, copy in enumerate(copies):
                assert isinstance(copy, LoopKernel) and parallel
                (source,), (destination,) = copy.reads, copy.writes
                axis = axes.get(source if copies is copies_in else destination)
                if axis is not None:
                    copies[index] = parallel.bind_batch_var(copy, copy.iter_vars[axis])
                elif copies is copies_in and source in self.live_out:
                    # One thread may finish and overwrite `source` before another has read it.
                    snapshots.append(
                        ir.make_copy_kernel(source, snapshot := Buffer(source.shape, source.dtype))
                    )
                    copies[index] = ir.make_copy_kernel(snapshot, destination)
        body = [*copies_in, *_replace_buffers(block, private), *copies_out]
        batch_var = parallel.batch_var if parallel else IterVar.make(-3, 0, 1)
        return [*snapshots, _make_persistent_kernel(body, batch_var.extent, batch_var, private)]


def _replace_buffers(block: Block, private: dict[Buffer, Buffer]) -> Block:
    def map_buffer(buffer: Buffer) -> Buffer:
        return private.get(buffer.base, buffer)

    def rename_buffers(kernel: Stage) -> list[Stage]:
        assert isinstance(kernel, Kernel)
        return [kernel.replace_buffers({x: map_buffer(x) for x in (*kernel.reads, *kernel.writes)})]

    return _map_stages(block, rename_buffers, map_buffer=map_buffer)


def _make_persistent_kernel(
    block: Block, thread_count: int, batch_var: IterVar | None, private: dict[Buffer, Buffer]
) -> PersistentKernel:
    reads, writes = set[Buffer](), set[Buffer]()
    for stage in ir.walk_stages(block):
        if isinstance(stage, ir.NestedStage):
            reads.add((stage.flag if isinstance(stage, Loop) else stage.get_direct_reads()[0]).base)
        else:
            reads.update(x.base for x in stage.reads)
            writes.update(x.base for x in stage.writes)
    external = [sorted(x.difference(private.values()), key=lambda x: x.id) for x in (reads, writes)]
    return PersistentKernel(block, thread_count, batch_var, list(private.values()), *external)
