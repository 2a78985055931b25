"""Convolution matching, tile selection and the cost model for Winograd's algorithm.

The choice changes rounding, so it depends only on shapes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.schedule import Problem, Sizes
from pullback.backends.cpu.contraction.winograd.formulas import OUTPUT_COUNT, POINT_COUNT, TAP_COUNT
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages.memory_planning import round_up
from pullback.core.frozen import frozen
from pullback.expr.nodes import IterVar

IterVars = tuple[IterVar, ...]


class WindowAxis(NamedTuple):
    """An image axis indexed by `output_var + tap` (`- tap` if `is_reversed`) plus a constant."""

    output_var: IterVar
    tap: IterVar
    is_reversed: bool


@frozen
class Plan:
    """One [rows, depth] by [depth, columns] matrix product per transform point and group."""

    image: ContractionOperand
    filter: ContractionOperand
    window_axes: tuple[WindowAxis, ...]
    spatial_axes: IterVars
    groups: IterVars
    rows: IterVars
    columns: IterVars
    depth: IterVars
    extents: Sizes
    """The extent of each axis. The output variables of window axes are counted in patches."""
    tile: Sizes
    """The tile size of each axis. Either row axes or column axes are tiled, never both."""

    @property
    def point_count(self) -> int:
        return math.prod(POINT_COUNT for _ in self.window_axes)

    @property
    def is_row_tiled(self) -> bool:
        return any(self.count_tiles(c) > 1 for c in self.rows)

    def count_tiles(self, iter_var: IterVar) -> int:
        return -(-self.extents[iter_var] // self.tile[iter_var])

    def compute_matrix_sizes(self, sizes: Sizes) -> list[int]:
        """Return the group count, row count, column count and depth for the axis `sizes`."""
        axis_groups = self.groups, self.rows, self.columns, self.depth
        return [math.prod(sizes[c] for c in iter_vars) for iter_vars in axis_groups]


def choose_plan(problem: Problem, estimate_direct_cycles: Callable[[], float]) -> Plan | None:
    """Return the best plan, or None if direct convolution is preferable. `estimate_direct_cycles`
    is slow, so it is called only if necessary.
    """
    plan = (
        _match_convolution(problem)
        if problem.peak_cycles >= tuning.MIN_WINOGRAD_PEAK_CYCLES
        else None
    )
    if plan is None:
        return None
    rows = _generate_tiles(plan.extents, plan.rows, range(1, 257))
    columns = _generate_tiles(
        plan.extents, plan.columns, [n * problem.vector_width for n in (1, 2, 3, 4)]
    )
    plans = [replace(plan, tile=tile) for tile in (*rows, *columns)]
    if not plans:
        return None
    best = min(plans, key=lambda plan: _estimate_cycles(plan, problem))
    break_even_cycles = _estimate_cycles(best, problem) / tuning.MAX_WINOGRAD_COST_RATIO
    return (
        best
        if break_even_cycles < problem.peak_cycles or break_even_cycles < estimate_direct_cycles()
        else None
    )


def _match_convolution(problem: Problem) -> Plan | None:
    for image, other in problem.operands, problem.operands[::-1]:
        window_axes = tuple(
            x for x in _find_window_axes(image, other) if x.tap in problem.reduction_axes
        )[-tuning.MAX_WINOGRAD_WINDOW_AXES :]
        if window_axes and image.value.dtype.kind == "f":
            output_vars, taps, _ = zip(*window_axes)
            extents = {c: c.extent for c in problem.spatial_axes + problem.reduction_axes}
            extents |= {
                output_var: -(-output_var.extent // OUTPUT_COUNT) for output_var in output_vars
            }
            groups = tuple(
                c for c in problem.spatial_axes if c in image.iter_vars & other.iter_vars
            )
            rows = tuple(c for c in problem.spatial_axes if c not in other.iter_vars)
            columns = tuple(c for c in problem.spatial_axes if c not in image.iter_vars)
            depth = tuple(c for c in problem.reduction_axes if c not in taps)
            return Plan(
                image,
                other,
                window_axes,
                problem.spatial_axes,
                groups,
                rows,
                columns,
                depth,
                extents,
                extents,
            )
    return None


def _find_window_axes(
    image: ContractionOperand, filter: ContractionOperand
) -> Iterator[WindowAxis]:
    for index in image.indices:
        match sorted(index.terms, key=lambda term: term[0] in filter.iter_vars):
            case [(IterVar() as output_var, 1), (IterVar(extent=taps) as tap, 1 | -1 as sign)]:
                if (
                    taps == TAP_COUNT
                    and tap in filter.iter_vars
                    and output_var not in filter.iter_vars
                ):
                    yield WindowAxis(output_var, tap, sign < 0)


def _generate_tiles(
    extents: Sizes, iter_vars: IterVars, max_sizes: Sequence[int]
) -> Iterator[Sizes]:
    """Yield tiles within each of `max_sizes`. One axis is split, and outer axes have size 1."""
    for index, iter_var in enumerate(iter_vars):
        inner = math.prod(extents[c] for c in iter_vars[index + 1 :])
        for size in sorted({n // inner for n in max_sizes}):
            if 0 < size < extents[iter_var]:
                yield {**extents, **dict.fromkeys(iter_vars[:index], 1), iter_var: size}


def estimate_load_imbalance(tile_count: int) -> float:
    """Return the slowdown from idle cores, weighted 0.9 for 2 cores and 0.1 for 16."""
    return (0.9 * round_up(tile_count, 2) + 0.1 * round_up(tile_count, 16)) / tile_count


def _estimate_cycles(plan: Plan, problem: Problem) -> float:
    """Return the estimated cycles of `plan`. Sizes are in vectors; the constants are measured."""
    l2_vectors = problem.target.l2_bytes / problem.target.vector_bytes

    def count_vectors(sizes: Sizes) -> tuple[int, int, int]:
        """Return the sizes of the transformed image, the transformed filter and their product."""
        groups, rows, columns, depth = plan.compute_matrix_sizes(sizes)
        column_vectors, depth_vectors = (
            plan.point_count * groups * -(-n // problem.vector_width) for n in (columns, depth)
        )
        return rows * depth_vectors, depth * column_vectors, rows * column_vectors

    _, rows, columns, depth = plan.compute_matrix_sizes(plan.tile)
    image, filter, product = count_vectors(plan.tile)
    tiled_vectors, shared_vectors, reuse = (
        (image, filter, rows) if plan.is_row_tiled else (filter, image, columns)
    )
    load_overhead = (
        1 + tuning.WINOGRAD_L2_MISS_OVERHEAD_RATIO * (shared_vectors > l2_vectors)
    ) / reuse
    small_size_overhead = (
        tuning.WINOGRAD_OVERHEAD_STEPS / depth
        + tuning.WINOGRAD_OVERHEAD_ROWS / rows
        + tuning.WINOGRAD_SINGLE_VECTOR_OVERHEAD_RATIO * (columns <= problem.vector_width)
    )
    multiply_cycles = (
        product
        * depth
        / 2
        * (tuning.WINOGRAD_MULTIPLY_COST_RATIO + load_overhead + small_size_overhead)
    )
    transform_cycles = (
        tuning.WINOGRAD_TRANSFORM_CYCLES_PER_VECTOR
        * (tiled_vectors + product)
        * (1 + min(1, (tiled_vectors + product) / l2_vectors))
    )
    tile_count = math.prod(map(plan.count_tiles, plan.extents))

    image, _, product = count_vectors(plan.extents)
    layout_vectors = (image + product) / math.prod(OUTPUT_COUNT for _ in plan.window_axes)
    layout_cycles = (
        layout_vectors
        * (
            tuning.WINOGRAD_CACHED_LAYOUT_CYCLES_PER_VECTOR
            if layout_vectors < tuning.L3_L2_RATIO * l2_vectors
            else tuning.WINOGRAD_LAYOUT_CYCLES_PER_VECTOR
        )
        + tuning.WINOGRAD_SHARED_CYCLES_PER_VECTOR * shared_vectors
    )
    return (
        tile_count
        * estimate_load_imbalance(tile_count)
        * (multiply_cycles + transform_cycles + tuning.WINOGRAD_TILE_OVERHEAD_CYCLES)
        + layout_cycles
    )
