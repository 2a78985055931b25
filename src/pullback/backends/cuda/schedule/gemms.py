"""Lower dense contractions to cuBLAS calls, copying arrays whose layout cuBLAS cannot use."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule.ir import Gemm, MatrixBatch
from pullback.compiler.contraction.loop_nests import LoopNest
from pullback.compiler.contraction.nest_lowering import get_direct_store_offset
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Buffer, LoopKernel, Stage, Store
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, IterVar

AxisGroup = Sequence[IterVar]


class GemmPlan(NamedTuple):
    stages: list[Stage]
    cycles: float


def plan_gemm(
    nest: LoopNest, operands: Sequence[ContractionOperand], stores: tuple[Store, ...]
) -> GemmPlan | None:
    """Return the stages and estimated cycles of `nest` as a GEMM, or None if it is unsuitable."""
    (lhs, rhs), dtype = operands, operands[0].value.dtype
    batch = [c for c in nest.spatial_axes if c in lhs.iter_vars and c in rhs.iter_vars]
    rows, columns = ([c for c in nest.spatial_axes if c not in x.iter_vars] for x in (rhs, lhs))
    larger = max(operands, key=lambda x: math.prod(x.shape))
    depth = sorted(nest.reduction_axes, key=lambda c: -abs(larger.strides[c]))
    batch_size, m, n, k = sizes = [
        index_ops.count_iterations(group) for group in (batch, rows, columns, depth)
    ]
    if dtype.kind != "f" or min(m, n, k) < tuning.MIN_GEMM_SIDE_ELEMENTS or max(sizes) >= 2**31:
        return None

    input_copies, output_copies, inputs = [], [], []
    for operand, groups in (lhs, (batch, rows, depth)), (rhs, (batch, depth, columns)):
        matrices = operand.direct_access and _match_matrix_layout(*operand.direct_access, groups)
        if not matrices:
            first, second = (
                groups[:0:-1] if abs(operand.strides[groups[1][-1]]) == 1 else groups[1:]
            )
            copy, _ = ir.materialize_expr(
                operand.load_element(operand.indices), [*batch, *first, *second]
            )
            input_copies.append(copy)
            matrices = _match_matrix_layout(copy.writes[0], copy.stores[0].offset, groups)
        inputs.append(matrices)
    groups, offset = (batch, rows, columns), get_direct_store_offset(stores)
    if not (out := offset and _match_matrix_layout(stores[0].buffer, offset, groups)):
        order = (
            [*batch, *rows, *columns]
            if nest.spatial_axes[-1] in columns
            else [*batch, *columns, *rows]
        )
        buffer, indices = (
            Buffer(tuple(c.extent for c in order), dtype),
            index_ops.make_indices(order),
        )
        output_copies.append(
            LoopKernel(ir.substitute_accumulator(stores, buffer[indices]), nest.spatial_axes)
        )
        out = _match_matrix_layout(buffer, index_ops.dot(indices, buffer.strides), groups)
    assert inputs[0] and inputs[1] and out

    padded_macs = (
        batch_size
        * math.prod(
            -(-side // tuning.GEMM_TILE_SIDE_ELEMENTS) * tuning.GEMM_TILE_SIDE_ELEMENTS
            for side in (m, n)
        )
        * (k + tuning.GEMM_TILE_SIDE_ELEMENTS)
    )
    traffic_bytes = batch_size * (m * k + k * n + m * n) * dtype.itemsize
    cycles = math.hypot(
        padded_macs * dtype.itemsize / 4 / tuning.GEMM_MACS_PER_CYCLE,
        traffic_bytes / tuning.MEMORY_BYTES_PER_CYCLE,
    )
    if (
        batch_size * m * n < tuning.SM_COUNT * tuning.LARGE_GEMM_TILE_SIDE_ELEMENTS**2
        and k > tuning.LARGE_GEMM_TILE_SIDE_ELEMENTS**2 / 4
    ):
        cycles *= tuning.SPLIT_GEMM_SLOWDOWN_FACTOR
    cycles += 2 * tuning.LAUNCH_CYCLES
    for copy in input_copies + output_copies:
        cycles += (
            tuning.LAUNCH_CYCLES
            + sum(x.nbytes for x in (*copy.reads, *copy.writes)) / tuning.MEMORY_BYTES_PER_CYCLE
        )
    return GemmPlan(
        [*input_copies, Gemm(batch_size, m, n, k, inputs[0], inputs[1], out), *output_copies],
        cycles,
    )


def _match_matrix_layout(
    buffer: Buffer, offset: AffineExpr, groups: Sequence[AxisGroup]
) -> MatrixBatch | None:
    """Return `buffer` as a batch of matrices, or None if cuBLAS cannot address it.

    Each of `groups` (batch, rows, columns) must collapse to one stride, and rows must not overlap.
    """
    coefficients, strides = dict(offset.terms), []
    if not all(term.free_vars for term in coefficients):
        return None  # The origin is known only on the device.
    for group in groups:
        pairs = itertools.pairwise(group)
        if any(coefficients.get(a, 0) != coefficients.get(b, 0) * b.extent for a, b in pairs):
            return None
        strides.append(coefficients.get(group[-1], 0) if group else 0)
    batch_stride, row_stride, column_stride = strides
    is_dense = (column_stride == 1 and row_stride >= index_ops.count_iterations(groups[2])) or (
        row_stride == 1 and column_stride >= index_ops.count_iterations(groups[1])
    )
    is_supported = is_dense and batch_stride >= 0 and max(row_stride, column_stride) < 2**31
    return MatrixBatch(buffer, offset.offset, *strides) if is_supported else None
