"""Finds the cold kernels: the cheapest ones, which together take a small share of the run.

They are often half of a program's code. Each is compiled for size: it is not unrolled, and LLVM
does not optimize it if it is scalar, or among the very cheapest, which are negligible. The
estimates depend on shapes alone, never on the thread count.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from pullback.backends.cpu import tuning
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Block, Branch, Kernel, Loop, LoopKernel, Tiling
from pullback.expr import index_ops
from pullback.expr.nodes import Apply, Load, Reduction, walk
from pullback.loops.costs import get_op_cycles
from pullback.loops.target import Target


class _Candidate(NamedTuple):
    """The kernel `block[index]`, with the estimated cycles of all of its executions."""

    cycles: float
    block: Block
    position: int


def mark_cold_kernels(block: Block, target: Target) -> None:
    """Set `is_cold` and `is_negligible` on the kernels of `block`."""
    _mark_region(block, target, core_count=tuning.NOMINAL_CORE_COUNT)


def _mark_region(block: Block, target: Target, core_count: int) -> tuple[float, list[_Candidate]]:
    """Mark the kernels that are cold whenever `block` runs. Return as `_estimate_block` does."""
    cycles, candidates = _estimate_block(block, target, core_count)
    cold_cycles = 0.0
    # Equal kernels are marked together, so that they still share a function.
    for kernel_cycles, group in itertools.groupby(
        sorted(candidates, key=lambda x: x.cycles), lambda x: x.cycles
    ):
        members = list(group)
        cold_cycles += kernel_cycles * len(members)
        if cold_cycles > tuning.MAX_COLD_CYCLES_RATIO * cycles:
            break
        is_negligible = cold_cycles <= tuning.MAX_NEGLIGIBLE_CYCLES_RATIO * cycles
        for _, parent, position in members:
            _mark_kernel(parent, position, is_negligible)
    return cycles, candidates


def _mark_kernel(block: Block, position: int, is_negligible: bool = False) -> None:
    if isinstance(stage := block[position], Kernel) and not stage.is_negligible:
        block[position] = replace(stage, is_cold=True, is_negligible=is_negligible)


def _mark_all_kernels(block: Block) -> None:
    for position, stage in enumerate(block):
        _mark_kernel(block, position)
        for inner in stage.get_blocks():
            _mark_all_kernels(inner)


def _estimate_block(
    block: Block, target: Target, core_count: int
) -> tuple[float, list[_Candidate]]:
    """Return the least cycles of `block`, and its kernels whose execution count has a bound."""
    total, candidates = 0.0, list[_Candidate]()
    for position, stage in enumerate(block):
        match stage:
            case Kernel():
                cycles = _estimate_kernel_cycles(stage, target, core_count)
                is_copy = isinstance(stage, LoopKernel) and stage.get_copy_source() is not None
                total += 0 if is_copy else cycles  # Aliasing may elide a copy.
                candidates.append(_Candidate(cycles, block, position))
            case Branch(_, branches):
                arms = [_mark_region(x, target, core_count) for x in branches]
                total += min(cycles for cycles, _ in arms)
                candidates += [x for _, inner in arms for x in inner]
                if stage.is_guard:
                    _mark_all_kernels(branches[1])
            case Loop(trip_count=None):
                total += sum(_mark_region(x, target, core_count)[0] for x in stage.get_blocks())
            case Loop() | Tiling():
                repeats: float = (
                    stage.tile_count if isinstance(stage, Tiling) else stage.trip_count or 0
                )
                inner_core_count = core_count
                if isinstance(stage, Tiling) and stage.parallel:
                    repeats, inner_core_count = math.ceil(repeats / core_count), 1
                for inner_block in stage.get_blocks():
                    cycles, inner = _estimate_block(inner_block, target, inner_core_count)
                    total += repeats * cycles
                    candidates += [x._replace(cycles=repeats * x.cycles) for x in inner]
    return total, candidates


def _estimate_kernel_cycles(kernel: Kernel, target: Target, core_count: int) -> float:
    """Return the elapsed cycles of `kernel`, roughly, without scheduling it."""
    width = target.get_vector_width(kernel.stores[0].value.dtype.itemsize)
    if isinstance(kernel, ir.Contraction):
        element_count = sum(x.span for x in (*kernel.reads, *kernel.writes))
        cycles = (
            kernel.contract.mac_count / tuning.PORT_COUNT
            + tuning.ROUGH_ACCESS_CYCLES * element_count
        ) / width
    else:
        cycles = 0.0
        for store in kernel.stores:
            iter_vars = frozenset().union(*[index.free_vars for index in store.indices])
            cycles += tuning.ROUGH_ACCESS_CYCLES * index_ops.count_iterations(iter_vars)
        for expr in walk(kernel.list_root_exprs()):
            if type(expr) is Apply:
                cycles += get_op_cycles(expr.op) * index_ops.count_iterations(expr.free_vars)
            elif type(expr) is Load:
                cycles += tuning.ROUGH_ACCESS_CYCLES * index_ops.count_iterations(expr.free_vars)
            elif type(expr) is Reduction:
                cycles += index_ops.count_iterations(expr.free_vars.union(expr.iter_vars))
        if isinstance(kernel, LoopKernel) and not kernel.serial_axes:
            cycles /= min(width, max(x.span for x in (*kernel.reads, *kernel.writes)))
        else:
            core_count = 1
    parallelism = min(core_count, max(1, cycles / tuning.MIN_TASK_CYCLES))
    return cycles / parallelism + tuning.ROUGH_LAUNCH_CYCLES
