"""Schedule contractions as register-tiled kernels, with a tile of accumulators in each thread.

The reduction loop is unrolled too. Operand elements that several products use, such as those under
a sliding window, then become one expression and are loaded once.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule import gemms, thread_binding, tile_search
from pullback.backends.cuda.schedule.ir import GridKernel, dot
from pullback.backends.cuda.schedule.tile_search import ContractionPart, Tiling
from pullback.compiler.contraction.loop_nests import LoopNest, build_loop_nests
from pullback.compiler.contraction.nest_lowering import (
    build_naive_kernel,
    make_nest_operands,
    make_nest_stores,
)
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import Contraction, LoopKernel, Stage, Store
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar


def lower_untiled(stage: Contraction) -> Iterator[LoopKernel]:
    """Yield an untiled loop kernel for each loop nest, with one reduction per output element."""
    return (_lower_nest(stage, nest) for nest in build_loop_nests(stage.contract))


def schedule_contraction(stage: Contraction) -> Iterator[Stage]:
    for scheduled in (
        lower_untiled(stage)
        if stage.contract.mac_count < tuning.MIN_TILED_MACS
        else _schedule_large_contraction(stage)
    ):
        yield from (
            thread_binding.bind_threads(scheduled, tuning.GRID_THREADS)
            if isinstance(scheduled, LoopKernel)
            else [scheduled]
        )


def _schedule_large_contraction(stage: Contraction) -> Iterator[Stage]:
    loop_nests = list(build_loop_nests(stage.contract))
    stage, transposes = _transpose_reused_operands(stage, loop_nests[0])
    yield from transposes
    parts: dict[tuple[IterVar, ...], list[ContractionPart]] = {}
    for nest in loop_nests:
        if nest.operands and nest.reduction_axes and nest.spatial_axes:
            part = ContractionPart(
                nest, make_nest_operands(stage, nest), make_nest_stores(stage, nest)
            )
            parts.setdefault(nest.spatial_axes, []).append(part)
        else:
            yield _lower_nest(stage, nest)
    for group in itertools.chain(*map(_group_phases, parts.values())):
        tiling = tile_search.choose_tiling(group)
        gemm = None if stage.contract.window_constraints else gemms.plan_gemm(*group[0])
        yield from (
            gemm.stages
            if gemm and gemm.cycles < tiling.cycles
            else _build_tiled_stages(group, tiling)
        )


def _group_phases(parts: list[ContractionPart]) -> list[list[ContractionPart]]:
    """Group the phases of a strided contraction into one kernel, if they fit. In separate kernels,
    each phase would write a few words of every sector of the result.
    """
    fits = (
        len(parts) <= tuning.MAX_FUSED_PHASES
        and tile_search.TileSearchSpace(parts).tap_count <= tuning.MAX_FUSED_TAPS
    )
    return [parts] if fits else [[part] for part in parts]


def _lower_nest(stage: Contraction, nest: LoopNest) -> LoopKernel:
    return build_naive_kernel(stage, nest, lambda lhs, rhs: dot([(lhs, rhs)]))


def _transpose_reused_operands(
    stage: Contraction, nest: LoopNest
) -> tuple[Contraction, list[LoopKernel]]:
    """Transpose each heavily reused operand whose loads would not be coalesced."""
    values, transposes = list(stage.operands), []
    for side, operand in enumerate(
        make_nest_operands(stage, nest) if nest.operands and nest.spatial_axes else ()
    ):
        thread_axis, reuse = (
            nest.spatial_axes[-1],
            stage.contract.mac_count / math.prod(operand.shape),
        )
        dependent_indices = [index for index in operand.indices if thread_axis in index.free_vars]
        if (
            reuse > tuning.MIN_TRANSPOSE_USES
            and dependent_indices == [thread_axis.index]
            and abs(operand.strides[thread_axis]) > 1
        ):
            iter_vars = index_ops.make_iter_vars(operand.shape)
            order = sorted(iter_vars, key=lambda c: operand.indices[c.ordinal] is thread_axis.index)
            kernel, values[side] = ir.materialize_expr(operand.value, order)
            transposes.append(kernel)
    return replace(stage, operands=(values[0], values[1])), transposes


def _build_tiled_stages(parts: Sequence[ContractionPart], tiling: Tiling) -> Iterator[Stage]:
    """Yield the tiled kernel. With split-K, a second kernel sums the partial results."""
    if tiling.split_count == 1:
        yield _build_tiled_kernel(parts, tiling)
        return
    split_var, accumulator = (
        thread_binding.make_split_var(tiling.split_count),
        ir.make_accumulator(parts[0].operands[0].value.dtype),
    )
    stores, totals = zip(
        *[ir.split_reduction("add", accumulator, split_var, tiling.spatial_axes) for _ in parts]
    )
    kernel = _build_tiled_kernel(
        [part._replace(stores=(x,)) for part, x in zip(parts, stores)], tiling
    )
    yield replace(kernel, iter_vars=(split_var, *kernel.iter_vars), split_var=split_var)
    for part, total in zip(parts, totals):
        yield LoopKernel(ir.substitute_accumulator(part.stores, total), tiling.spatial_axes)


def _build_tiled_kernel(parts: Sequence[ContractionPart], tiling: Tiling) -> GridKernel:
    sizes = dict(tiling.sizes)
    outer = {c: IterVar.make(0, c.ordinal, -(-c.extent // sizes[c])) for c in tiling.spatial_axes}
    outer |= {
        c: IterVar.make(1, n, c.extent // sizes[c]) for n, c in enumerate(tiling.reduction_axes)
    }
    origin = {c: _compute_tile_origin(c, outer[c], size) for c, size in sizes.items()}

    def list_tile_offsets(iter_vars: Sequence[IterVar]) -> list[dict[IterVar, int]]:
        ranges = [range(sizes.get(c, c.extent)) for c in iter_vars]
        return [dict(zip(iter_vars, offsets)) for offsets in itertools.product(*ranges)]

    tile: list[Store] = []
    for nest, operands, stores in parts:
        unrolled_axes = [c for c in nest.reduction_axes if c not in sizes]
        part_origin, reduction_offsets = (
            origin | dict.fromkeys(unrolled_axes, index_ops.make_constant_index(0)),
            list_tile_offsets([*tiling.reduction_axes, *unrolled_axes]),
        )
        lhs, rhs = (_OperandTile(operand, part_origin) for operand in operands)
        for spatial_offset in list_tile_offsets(tiling.spatial_axes):
            products = dot(
                [
                    (
                        lhs.get_element(spatial_offset | reduction_offset),
                        rhs.get_element(spatial_offset | reduction_offset),
                    )
                    for reduction_offset in reduction_offsets
                ]
            )
            total = scalar_ops.make_reduction(
                "add", [outer[c] for c in tiling.reduction_axes], products
            )
            shifted_stores = loop_transforms.substitute_in_stores(
                stores, {c: origin[c] + n for c, n in spatial_offset.items()}
            )
            tile += ir.substitute_accumulator(shifted_stores, total)
    iter_vars = tuple(outer[c] for c in tiling.spatial_axes if outer[c].extent > 1)
    return GridKernel(tuple(tile), iter_vars, tiling.reduction_threads)


def _compute_tile_origin(axis: IterVar, tile: IterVar, size: int) -> AffineExpr:
    """Return the first index of `tile` along `axis`. A partial last tile is shifted inwards.

    The alignment is factored out of the index, so that accesses can be vectorized.
    """
    alignment = math.gcd(size, axis.extent)
    return (
        index_ops.clamp(tile.index * (size // alignment), 0, (axis.extent - size) // alignment)
        * alignment
    )


class _OperandTile:
    """The element expressions of an operand within one tile, memoized by offset."""

    def __init__(self, operand: ContractionOperand, origin: dict[IterVar, AffineExpr]) -> None:
        origin_indices = scalar_ops.substitute(operand.indices, origin)
        self.coefficients: list[dict[Any, int]] = [dict(index.terms) for index in operand.indices]
        self.get_shifted_element = functools.cache(
            lambda shifts: operand.load_element(
                tuple(x + n for x, n in zip(origin_indices, shifts))
            )
        )

    def get_element(self, offsets: dict[IterVar, int]) -> Expr:
        return self.get_shifted_element(
            tuple(sum(k * offsets[c] for c, k in x.items()) for x in self.coefficients)
        )
