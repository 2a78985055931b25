"""Find a loop's parallel axis: a batch axis with no dependences, such as `vmap` creates."""

from collections.abc import Iterator
from dataclasses import replace

from pullback.backends.cuda import tuning
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Block, Buffer, Kernel, Loop, LoopKernel, PrefixScan
from pullback.expr import scalar_ops
from pullback.expr.nodes import Indices, IterVar, Reduction


class ParallelAxis:
    """A candidate parallel axis: an axis of each buffer that `block` writes, and a variable of each
    kernel.

    Read-only buffers may be indexed in any way. Every batch element redundantly computes the
    buffers that lack the axis.
    """

    def __init__(self, block: Block, seed: Buffer, axis: int) -> None:
        self.stages = list(ir.walk_stages(block))
        self.batch_var = IterVar.make(-3, 0, seed.shape[axis])
        self.buffer_axes = {seed.base: axis}
        self.kernel_vars: dict[int, IterVar] = {}
        """Each kernel's variable for the axis, keyed by the `id` of the kernel."""
        self.written_buffers = {buffer.base for stage in self.stages for buffer in stage.writes}
        self.condition_kernel_ids = {
            id(x.condition[-1]) for x in self.stages if isinstance(x, Loop) and x.is_batch_masked
        }

    def list_accesses(self, kernel: Kernel) -> list[tuple[Buffer, Indices]]:
        pairs = [(x.array, x.indices) for x in kernel.loads] + [
            (x.buffer, x.indices) for x in kernel.stores
        ]
        return [
            (buffer.base, indices)
            for buffer, indices in pairs
            if buffer.base in self.written_buffers
        ]

    def is_parallel(self) -> bool:
        """Whether batch elements are independent. Propagates the axis to a fixed point."""
        kernels = [
            x
            for x in self.stages
            if isinstance(x, Kernel) and id(x) not in self.condition_kernel_ids
        ]
        resolved_count = -1
        while resolved_count < (resolved_count := len(self.buffer_axes) + len(self.kernel_vars)):
            if not all(map(self.propagate_axis, kernels)):
                return False
        return all(
            self.can_exit_independently(x)
            for x in self.stages
            if isinstance(x, Loop) and x.is_batch_masked
        )

    def propagate_axis(self, kernel: Kernel) -> bool:
        """Propagate the axis to the buffers of `kernel`. Return False on a conflict."""
        assert isinstance(kernel, LoopKernel | PrefixScan)
        accesses, vars_by_index = self.list_accesses(kernel), {c.index: c for c in kernel.iter_vars}
        axis_indices = {
            indices[self.buffer_axes[buffer]]
            for buffer, indices in accesses
            if buffer in self.buffer_axes
        }
        if not axis_indices:
            return True
        iter_var = vars_by_index.get(index := axis_indices.pop())
        if axis_indices or iter_var is None or iter_var.extent != self.batch_var.extent:
            return False
        self.kernel_vars[id(kernel)] = iter_var
        for buffer, indices in accesses:
            if index in indices and buffer.shape[indices.index(index)] == iter_var.extent:
                self.buffer_axes.setdefault(buffer, indices.index(index))
        is_scan_axis = isinstance(kernel, PrefixScan) and kernel.scan_axis is iter_var
        return not is_scan_axis and all(x.base in self.buffer_axes for x in kernel.writes)

    def can_exit_independently(self, loop: Loop) -> bool:
        """Whether each batch element can exit `loop` on its own: every carry has the axis."""
        match loop.condition:
            case [LoopKernel([ir.Store(_, _, Reduction(_, [mask_var]))]) as condition_kernel]:
                loads = [
                    (self.buffer_axes.get(x.array.base), x.indices) for x in condition_kernel.loads
                ]
                carried = [x.base for pair in loop.carried for x in pair if x.nbytes]
                return loads == [(0, (mask_var.index,))] and all(
                    x in self.buffer_axes for x in carried
                )
        return False

    def slice_kernel(self, kernel: Kernel) -> Kernel:
        """Return the part of `kernel` that computes the batch element `batch_var`."""
        assert isinstance(kernel, LoopKernel | PrefixScan)
        if id(kernel) in self.condition_kernel_ids:
            (store,) = kernel.stores
            assert isinstance(store.value, Reduction)
            iter_var = store.value.iter_vars[0]
            kernel = replace(kernel, stores=(replace(store, value=store.value.body),))
        elif id(kernel) in self.kernel_vars:
            iter_var = self.kernel_vars[id(kernel)]
        else:
            return kernel
        return self.bind_batch_var(kernel, iter_var)

    def bind_batch_var(self, kernel: LoopKernel | PrefixScan, iter_var: IterVar) -> Kernel:
        kernel = replace(kernel, iter_vars=tuple(c for c in kernel.iter_vars if c is not iter_var))
        return kernel.map_exprs(
            lambda roots: scalar_ops.substitute(roots, {iter_var: self.batch_var.index})
        )


def find_parallel_axes(block: Block, loop: Loop) -> Iterator[ParallelAxis]:
    """Yield the parallel axes among the axes of the loop carries, longest first."""
    axes = [(x.shape[axis], x, axis) for x, _ in loop.carried for axis in range(len(x.shape))]
    visited: set[tuple[Buffer, int]] = set()
    for extent, seed, axis in sorted(axes, key=lambda entry: -entry[0]):
        if extent >= tuning.MIN_BATCH_ELEMENTS and (seed.base, axis) not in visited:
            candidate = ParallelAxis(block, seed, axis)
            if candidate.is_parallel():
                yield candidate
            visited.update(candidate.buffer_axes.items())
