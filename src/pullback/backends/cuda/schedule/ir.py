"""Stage types that are specific to the CUDA backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.compiler.stages.ir import Block, Buffer, Kernel, Stage
from pullback.core.frozen import frozen
from pullback.expr import index_ops
from pullback.expr.nodes import Apply, Expr, IterVar


def get_max_vector_width(buffer: Buffer) -> int:
    return min(tuning.VECTOR_ELEMENTS, 16 // buffer.dtype.itemsize)


@frozen
class GridKernel(Kernel):
    """Runs `stores` at each point of `iter_vars`. Adjacent threads differ in the last variable."""

    iter_vars: tuple[IterVar, ...]
    reduction_threads: int = 1
    """Threads of a warp that cooperate on each point, striding over its reductions."""
    split_var: IterVar | None = None
    """The split-K variable among `iter_vars`. Each value reduces one chunk of the reduction."""
    is_atomic: bool = False
    """Whether several points may update the same element."""

    @property
    def point_count(self) -> int:
        return index_ops.count_iterations(self.iter_vars)


def dot(pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Return the sum of the products of `pairs`, accumulated by fused multiply-adds."""
    return Apply.make("dot", tuple(x for pair in pairs for x in pair), pairs[0][0].dtype)


class MatrixBatch(NamedTuple):
    """A batch of matrices in `buffer`. Strides are in elements; the row or column stride is 1."""

    buffer: Buffer
    offset: int
    batch_stride: int
    row_stride: int
    column_stride: int


@dataclass(eq=False)
class Gemm(Stage):
    """`out = lhs @ rhs` for `batch_size` pairs of matrices, by cuBLAS."""

    batch_size: int
    rows: int
    columns: int
    depth: int
    lhs: MatrixBatch
    rhs: MatrixBatch
    out: MatrixBatch

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.lhs.buffer, self.rhs.buffer]

    @property
    def writes(self) -> Sequence[Buffer]:
        return [self.out.buffer]


@dataclass(eq=False)
class PersistentKernel(Stage):
    """One kernel that runs all of `block`, control flow included.

    If `batch_var` is None, the `thread_count` threads of one thread block cooperate on each stage.
    Otherwise each thread runs `block` independently, for one value of `batch_var`.
    """

    block: Block
    thread_count: int
    batch_var: IterVar | None
    private_buffers: list[Buffer]
    """Buffers in shared memory if `batch_var` is None, and otherwise in registers."""
    read_buffers: list[Buffer] = field(repr=False)
    written_buffers: list[Buffer] = field(repr=False)

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.read_buffers

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.written_buffers
