"""The CPU pass pipeline, from a graph to machine code."""

from collections.abc import Callable
from typing import Any

from pullback.backends.cpu import tuning
from pullback.backends.cpu.cold_kernels import mark_cold_kernels
from pullback.backends.cpu.gather_tiling import tile_gathers
from pullback.backends.cpu.parallel_compile import ParallelCompiler
from pullback.backends.cpu.program_emitter import (
    LoweredProgram,
    lower_program,
    return_carries_by_copy,
)
from pullback.backends.cpu.rewrites import complex_contraction, scatter_privatization
from pullback.backends.cpu.rewrites.operand_duplication import duplicate_widened_operands
from pullback.backends.cpu.scatter_partitioning import partition_scatters
from pullback.backends.cpu.tiling import loops as tiled_loops
from pullback.backends.cpu.tiling.rewriting import tile_graph
from pullback.compiler import verifier
from pullback.compiler.options import CompileOptions
from pullback.compiler.passes import Pipeline
from pullback.compiler.rewrites import partial_sums, reductions
from pullback.compiler.rewrites.driver import Rules
from pullback.compiler.stages.constants import embed_constants
from pullback.compiler.stages.execution_counts import annotate_execution_counts
from pullback.compiler.stages.ir import Contraction, Program, walk_stages
from pullback.compiler.stages.layouts import transpose_reused_buffers
from pullback.compiler.stages.stage_ordering import order_stages
from pullback.core.graph import Graph
from pullback.loops.llvm_compile import compile_object
from pullback.loops.target import Target
from pullback.runtime import executable as runtime


class CpuPipeline(Pipeline):
    @property
    def min_overwritten_operand_bytes(self) -> float:
        return tuning.MIN_OVERWRITTEN_OPERAND_BYTES

    def __init__(self) -> None:
        super().__init__(
            Rules(tiled_loops.rules, complex_contraction.rules),
            Rules(reductions.rules, scatter_privatization.rules, partial_sums.rules),
        )
        self.early_rules.register_lazily("pullback.backends.cpu.rewrites.fft", "Fourier")
        self.early_rules.register_lazily("pullback.backends.cpu.rewrites.linalg", "MatrixPrimitive")
        self.early_rules.register_lazily(
            "pullback.backends.cpu.rewrites.special", "CallbackFunction", "BesselOrders"
        )

    def rewrite_graph(self, graph: Graph, options: CompileOptions) -> Graph:
        # The late rules share the operands again that were duplicated for tiling.
        return duplicate_widened_operands(super().rewrite_graph(graph, options), options.target)

    def tile_graph(self, graph: Graph, options: CompileOptions) -> Graph:
        return tile_graph(duplicate_widened_operands(graph, options.target), options.target)

    def prepare_kernel_fusion(self, program: Program) -> None:
        embed_constants(program.block, program.results)

    def order_stages(self, program: Program) -> None:
        order_stages(program.block, program.results, program.donors)

    def prepare_aliasing(self, program: Program, options: CompileOptions) -> None:
        tile_gathers(program.block, program.results, options)
        transpose_reused_buffers(program.block)
        mark_cold_kernels(program.block, options.target)
        if any(isinstance(stage, Contraction) for stage in walk_stages(program.block)):
            from pullback.backends.cpu.contraction import lowering  # It is slow to import.

            lowering.lower_contractions(program.block, options.target, options.thread_count)
        partition_scatters(program.block, options.thread_count)

    def finish_stages(self, program: Program) -> Program:
        return_carries_by_copy(program)
        annotate_execution_counts(program.block)
        return verifier.verify_stages(program)


_pipeline = CpuPipeline()
rewrite_graph, build_stages = _pipeline.rewrite_graph, _pipeline.build_stages


def lower_graph(graph: Graph, options: CompileOptions) -> LoweredProgram:
    return lower_program(build_stages(graph, options), options.target)


def build_interface(graph: Graph, lowered_program: LoweredProgram) -> runtime.Interface:
    return runtime.Interface(
        graph.in_types, graph.out_types, lowered_program.result_arguments,
        lowered_program.arena_bytes, lowered_program.scratch_bytes,
        lowered_program.cycles < tuning.MAX_GIL_HOLD_CYCLES, lowered_program.callbacks,
        lowered_program.constants,
        lowered_program.lapack_ops,
        graph.find_largest_type(), lowered_program.donations,
    )  # fmt: skip


def emit_program(
    graph: Graph, program: Program, target: Target, compiler: ParallelCompiler
) -> runtime.Interface:
    """Lower `program`, passing each function to `compiler`, and return its runtime interface."""
    lowered_program = lower_program(program, target, on_emitted=compiler.add_function)
    compiler.finish_module(lowered_program.module)
    return build_interface(graph, lowered_program)


def compile_and_load(
    graph: Graph, lowered_program: LoweredProgram, target: Target
) -> tuple[Callable[..., Any], int]:
    """Compile and load `graph` without caching. Return the callable and its code size in bytes."""
    code = compile_object(lowered_program.module, target)
    return runtime.load([code], build_interface(graph, lowered_program)), len(code)
