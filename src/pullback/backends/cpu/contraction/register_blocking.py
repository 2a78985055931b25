"""Selection of the register tile for a given vector axis."""

import functools
import itertools
import math
from collections.abc import Iterator

from pullback.backends.cpu import tuning
from pullback.backends.cpu.contraction.padded_windows import PaddedWindow, select_shared_windows
from pullback.backends.cpu.contraction.schedule import Problem
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.expr.nodes import IterVar

Tile = tuple[tuple[IterVar, int], ...]
"""The unroll factors of up to two spatial axes."""


@functools.cache
def _find_max_tile_size(other_size: int, register_count: int) -> int:
    """Registers hold the accumulators, one operand's values and one of the other's."""
    sizes = range(1, register_count)
    return max(n for n in sizes if other_size * n + min(other_size, n) + 1 <= register_count)


class RegisterBlocking:
    def __init__(self, problem: Problem, vector_axis: IterVar) -> None:
        self.problem, self.vector_axis = problem, vector_axis
        self.width = min(problem.vector_width, vector_axis.extent)
        self.layouts = [operand.list_packed_dimensions(vector_axis) for operand in problem.operands]
        self.reduction_steps = math.prod(map(self.count_steps, problem.reduction_axes))
        self.output_vector_count = math.prod(map(self.count_steps, problem.spatial_axes))
        smaller, larger = sorted(math.prod(x.shape) for x in problem.operands)
        self.is_large_dot = (
            vector_axis in problem.reduction_axes
            and smaller * problem.itemsize > problem.target.l2_bytes
            and problem.peak_cycles * problem.vector_width
            > tuning.MIN_ALWAYS_PACKED_CYCLES_PER_VECTOR * larger
        )
        """Whether both operands are large, and reused enough for another vector axis to pay."""
        self.load_costs = list(map(self.estimate_load_cost, (0, 1)))
        self.step_cycle_cache: dict[Tile, float] = {}
        self.tile = self.choose_tile()

    def choose_tile(self) -> Tile:
        """Return the first of the cheapest tiles. Their lower bounds prune most of them."""
        tiles, best = list(dict.fromkeys(self.generate_tiles())), (math.inf, 0)
        for bound, index in sorted(zip(map(self.compute_lower_bound, tiles), itertools.count())):
            if bound > best[0]:
                break
            best = min(best, (self.estimate_cycles_with_packing(tiles[index]), index))
        return tiles[best[1]]

    def compute_lower_bound(self, tile: Tile) -> float:
        """Return the cycles of the reduction steps if all tiles were full and had no overhead."""
        tile_count: float = self.output_vector_count
        for _, n in tile:
            tile_count /= n
        return tile_count * self.estimate_step_count(tile) * self.estimate_step_cycles(tile)

    def list_clipped_windows(self, tile: Tile) -> tuple[PaddedWindow, ...]:
        windows = self.problem.padded_windows
        return select_shared_windows(windows, (self.vector_axis, *dict(tile))) if windows else ()

    def estimate_step_count(self, tile: Tile) -> float:
        """Return the mean reduction steps of one tile, without those in the padding."""
        step_count: float = self.reduction_steps
        for window in self.list_clipped_windows(tile):
            step_count *= 1 - self.problem.padded_windows[window]
        return step_count

    def count_steps(self, iter_var: IterVar) -> int:
        return (
            -(-iter_var.extent // self.width) if iter_var is self.vector_axis else iter_var.extent
        )

    def generate_tiles(self) -> Iterator[Tile]:
        step_counts = {c: n for c in self.problem.spatial_axes if (n := self.count_steps(c)) > 1}
        register_budget = (
            self.problem.target.registers
            if self.problem.peak_cycles > tuning.TINY_PROBLEM_CYCLES and not self.problem.is_cold
            else tuning.TINY_PROBLEM_REGISTERS
        )
        yield ()
        for iter_var, n in step_counts.items():
            yield from (((iter_var, min(n, count)),) for count in (4, 8, register_budget - 4))
        for first, second in itertools.permutations(step_counts, 2):
            if second is self.vector_axis or (
                first is not self.vector_axis and self.vector_axis in step_counts
            ):
                continue
            for a in range(2, min(step_counts[first], 5 if register_budget > 16 else 4) + 1):
                max_count = _find_max_tile_size(a, register_budget)
                balanced_count = -(-step_counts[second] // -(-step_counts[second] // max_count))
                for count in dict.fromkeys([balanced_count, min(max_count, step_counts[second])]):
                    yield (first, a), (second, count)

    def estimate_load_cost(self, side: int) -> float:
        """Return the cost of loading one value of operand `side`, in aligned loads."""
        if self.vector_axis not in self.problem.operands[side].iter_vars:
            return 1.0
        is_window = len(self.layouts[side][-1].terms) > 1  # Its vectors straddle cache lines.
        return self.width.bit_count() + is_window * self.width * self.problem.itemsize / 64

    def estimate_step_cycles(self, tile: Tile) -> float:
        """Return the cycles per reduction step, bound by FMA ports, loads or FMA latency."""
        if tile not in self.step_cycle_cache:
            accumulator_count, loads, vectors = 1, 0.0, 1
            for c, n in tile:
                accumulator_count, vectors = (
                    accumulator_count * n,
                    n if c is self.vector_axis else vectors,
                )
            for operand, load_cost in zip(self.problem.operands, self.load_costs):
                load_count = 1
                for c, n in tile:
                    load_count *= n if c in operand.iter_vars else 1
                loads += load_cost * load_count
            self.step_cycle_cache[tile] = (
                max(
                    accumulator_count / tuning.PORT_COUNT,
                    loads / tuning.PORT_COUNT,
                    tuning.FMA_LATENCY_CYCLES,
                )
                + tuning.STEP_CYCLES_PER_LOAD * loads
                + (
                    tuning.LONG_STEP_VECTOR_CYCLES
                    if self.reduction_steps > tuning.LONG_MICROKERNEL_STEPS
                    else tuning.SHORT_STEP_VECTOR_CYCLES
                )
                * vectors
                / self.problem.target.registers
                + tuning.STEP_OVERHEAD_CYCLES
            )
            if self.is_large_dot and len(tile) > 1:
                self.step_cycle_cache[tile] *= tuning.LARGE_DOT_STEP_COST_RATIO
        return self.step_cycle_cache[tile]

    def estimate_cycles(self, tile: Tile, is_unblocked: tuple[bool, ...] = (True, True)) -> float:
        """Return the cycles of all tiles. Only axes with `is_unblocked` set have edge tiles."""
        total, step_count = 0.0, self.estimate_step_count(tile)
        for tile_sizes in itertools.product(
            *[self.list_tile_sizes(c, n, w) for (c, n), w in zip(tile, is_unblocked)]
        ):
            shape = tuple((c, n) for (c, _), (_, n) in zip(tile, tile_sizes))
            overhead_cycles = tuning.REGISTER_TILE_OVERHEAD_CYCLES + math.prod(
                n for _, n in shape
            ) * (
                1
                if self.vector_axis in self.problem.spatial_axes
                else tuning.ACCUMULATOR_REDUCTION_CYCLES
            )
            total += math.prod(tile_count for tile_count, _ in tile_sizes) * (
                step_count * self.estimate_step_cycles(shape) + overhead_cycles
            )
        # Rows that are near each other in memory share cache lines.
        stride_penalty = sum(
            min(abs(f.strides[c]), tuning.MAX_PENALIZED_STRIDE_ELEMENTS)
            for c, _ in tile
            for f in self.problem.operands
            if c in f.iter_vars
        )
        return (
            total
            * (1 + tuning.COST_RATIO_PER_STRIDE_ELEMENT * stride_penalty)
            * self.output_vector_count
            / math.prod(self.count_steps(c) for c, _ in tile)
        )

    def has_conflict_misses(self, operand: ContractionOperand, tile: Tile) -> bool:
        """Whether the rows that `tile` reads from the unpacked `operand` evict each other."""
        problem = self.problem
        return any(
            problem.target.has_conflict_misses(count, operand.strides[c] * problem.itemsize)
            for c, count in tile
            if c in operand.iter_vars and c is not self.vector_axis
        )

    def estimate_cycles_with_packing(self, tile: Tile) -> float:
        conflicting = [
            x
            for x in self.problem.operands
            if x.direct_access and self.has_conflict_misses(x, tile)
        ]
        packed = sum(math.prod(x.shape) for x in conflicting) / self.problem.vector_width
        return (
            self.estimate_cycles(tile)
            * (1 + tuning.CONFLICTING_OPERAND_COST_RATIO * len(conflicting))
            + tuning.PACK_ESTIMATE_CYCLES_PER_VECTOR * packed
        )

    def list_tile_sizes(
        self, iter_var: IterVar, count: int, is_unblocked: bool
    ) -> list[tuple[int, int]]:
        """Return (tile count, tile size) pairs for the full and edge tiles along `iter_var`."""
        units = self.count_steps(iter_var)
        if self.problem.is_large and is_unblocked and units % count:
            return [(units // count, count), (1, units % count)]
        return [(-(-units // count), count)]
