"""Buffer layouts: transposed copies (struct of arrays), and padded strides for FFTs."""

import math
from collections import Counter

from pullback.compiler import tuning
from pullback.compiler.stages.ir import Block, Buffer, LoopKernel, PrefixScan, Store, TopKKernel
from pullback.compiler.stages.memory_planning import CACHE_LINE_BYTES
from pullback.core.types import ArrayType
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Expr, Load

_IterationKernel = LoopKernel | PrefixScan | TopKKernel


def make_padded_fft_buffer(spectra: ArrayType) -> Buffer:
    """Return a buffer for an FFT pass, with strides padded to avoid cache conflict misses.

    Consumers of the last pass may index it arbitrarily, so only its real and imaginary planes are
    padded apart.
    """
    _, _, rest, radix, after = spectra.shape
    line_elements, conflict_stride = (
        size // spectra.dtype.itemsize for size in (CACHE_LINE_BYTES, tuning.CONFLICT_STRIDE_BYTES)
    )
    row_stride = after + line_elements * (rest > 1 and after % conflict_stride == 0)
    plane_stride = rest * radix * row_stride
    plane_stride += (
        tuning.PLANE_PADDING_LINES * line_elements * (plane_stride % conflict_stride == 0)
    )
    return Buffer(
        spectra.shape,
        spectra.dtype,
        (2 * plane_stride, plane_stride, radix * row_stride, row_stride, 1),
    )


def transpose_reused_buffers(block: Block) -> None:
    """Make kernels load transposed copies of reused arrays with short rows, so that they
    vectorize.
    """
    copies: dict[Buffer, Buffer] = {}
    stages: Block = []
    for stage in block:
        for inner in stage.get_blocks():
            transpose_reused_buffers(inner)
        if isinstance(stage, _IterationKernel) and (sources := _find_buffers_to_transpose(stage)):
            for source in sorted(sources - copies.keys(), key=lambda buffer: buffer.id):
                copies[source] = Buffer((source.shape[-1], *source.shape[:-1]), source.dtype)
                iter_vars = index_ops.make_iter_vars(source.shape)
                indices = index_ops.make_indices(iter_vars)
                stages.append(
                    LoopKernel(
                        (Store(copies[source], (indices[-1], *indices[:-1]), source[indices]),),
                        iter_vars,
                    )
                )
            stage = _redirect_loads(stage, {source: copies[source] for source in sources})
        for buffer in stage.writes:
            copies.pop(buffer, None)
        stages.append(stage)
    block[:] = stages


def _find_buffers_to_transpose(kernel: _IterationKernel) -> set[Buffer]:
    """Return the buffers that `kernel` reads faster from a transposed copy.

    Longer rows qualify if they are reduced, as in pairwise distances. Each vector lane then
    computes one reduction, and no horizontal reduction is needed.
    """
    read_counts = Counter[Buffer]()
    for load in filter(_is_column_access, kernel.loads):
        read_counts[load.array] += index_ops.count_iterations(
            load.free_vars.union(kernel.iter_vars)
        )
    reused = {
        x for x, count in read_counts.items() if count >= _get_min_reuse(x) * math.prod(x.shape)
    }
    reused.difference_update(kernel.writes)

    def is_row_reduction(load: Load) -> bool:
        rows, terms = (index.free_vars for index in load.indices[-2:])
        is_inside = all(term.depth > row.depth for term in terms for row in rows)
        related_loads = (x for x in kernel.loads if x.free_vars & rows and x.free_vars & terms)
        return bool(rows and terms) and is_inside and all(x.array in reused for x in related_loads)

    wide = (
        x
        for x in kernel.loads
        if x.array in reused and x.array.shape[-1] > tuning.MAX_NARROW_ROW_ELEMENTS
    )
    return reused - {load.array for load in wide if not is_row_reduction(load)}


def _get_min_reuse(array: Buffer) -> int:
    """Return the reads per element that justify transposing `array`. Long rows already
    vectorize.
    """
    return 8 if array.shape[-1] <= tuning.MAX_NARROW_ROW_ELEMENTS else 32


def _is_column_access(load: Load) -> bool:
    """Whether `load` would be a contiguous vector load from the transposed array."""
    shape = load.array.shape
    if (
        len(shape) < 2
        or not 1 < shape[-1] <= tuning.MAX_TRANSPOSED_ROW_ELEMENTS
        or shape[-2] < tuning.MIN_TRANSPOSED_ROWS
    ):
        return False
    return all(index_ops.get_stride(load.indices[-2], c) == 1 for c in load.indices[-2].free_vars)


def _redirect_loads(kernel: _IterationKernel, copies: dict[Buffer, Buffer]) -> _IterationKernel:
    def redirect_load(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.array in copies:
            return copies[expr.array][(expr.indices[-1], *expr.indices[:-1])]
        return expr

    return kernel.map_exprs(lambda roots: scalar_ops.rewrite(roots, redirect_load))
