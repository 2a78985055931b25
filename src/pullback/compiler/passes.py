"""The passes from a graph to stages that every backend runs, and where a backend adds its own."""

import math

from pullback.compiler import tuning, verifier
from pullback.compiler.analysis.primitive_kinds import count_macs
from pullback.compiler.options import CompileOptions
from pullback.compiler.rewrites import (
    control_flow,
    extrema,
    masked_updates,
    powers,
    reassociation,
    scan_distribution,
    scans,
    scatter_simplify,
    simplify,
    slice_pushdown,
    sparse_sums,
)
from pullback.compiler.rewrites.driver import Rules
from pullback.compiler.stages.aliasing import alias_buffers
from pullback.compiler.stages.donation import assign_donors
from pullback.compiler.stages.graph_lowering import lower_to_stages
from pullback.compiler.stages.ir import Program
from pullback.compiler.stages.kernel_fusion import fuse_kernels
from pullback.core.graph import Atom, Graph
from pullback.core.tracing import rewrite_scope


def find_forwarded_inputs(graph: Graph) -> list[int]:
    """Return for each output of `graph` the index of the input that it is, or -1."""
    input_indices: dict[Atom, int] = {var: index for index, var in enumerate(graph.inputs)}
    return [input_indices.get(atom, -1) for atom in graph.outputs]


def _push_sums_if_costly(graph: Graph) -> Graph:
    if count_macs(graph.list_all_nodes()) < tuning.MIN_EARLY_SUM_MACS:
        return graph
    from pullback.compiler.rewrites.sum_pushdown import push_sums  # Small programs start sooner.

    return push_sums(graph)


class Pipeline:
    """The target-independent pass order. A backend supplies rules and overrides the hooks."""

    @property
    def min_overwritten_operand_bytes(self) -> float:
        """The size from which an elementwise kernel's result reuses a dead operand's buffer."""
        return math.inf

    def __init__(self, early_rules: Rules, late_rules: Rules) -> None:
        """`early_rules` run before tiling. `late_rules` run after it, and may split reductions."""
        shared = (
            simplify.rules,
            powers.rules,
            extrema.rules,
            masked_updates.rules,
            scatter_simplify.rules,
            slice_pushdown.rules,
            sparse_sums.rules,
            reassociation.rules,
            scans.rules,
            scan_distribution.rules,
        )
        self.early_rules = Rules(*shared, early_rules, control_flow.rules)
        self.late_rules = Rules(simplify.rules, late_rules, control_flow.rules)

    def rewrite_graph(self, graph: Graph, options: CompileOptions) -> Graph:
        with rewrite_scope():
            graph = verifier.verify_graph(
                self.early_rules.apply(_push_sums_if_costly(verifier.verify_graph(graph)), options)
            )
            graph = verifier.verify_graph(self.tile_graph(graph, options))
            return verifier.verify_graph(self.late_rules.apply(graph, options))

    def build_stages(self, graph: Graph, options: CompileOptions) -> Program:
        program = verifier.verify_stages(
            lower_to_stages(self.rewrite_graph(graph, options), find_forwarded_inputs(graph))
        )
        self.prepare_kernel_fusion(program)
        program.block = fuse_kernels(program.block, program.results)
        program.donated_inputs = options.donated_inputs
        program.donors = assign_donors(program)
        self.order_stages(program)
        self.prepare_aliasing(program, options)
        alias_buffers(
            program.block, program.results, program.donors, self.min_overwritten_operand_bytes
        )
        return self.finish_stages(verifier.verify_stages(program))

    def tile_graph(self, graph: Graph, options: CompileOptions) -> Graph:
        return graph

    def prepare_kernel_fusion(self, program: Program) -> None:
        """Modify `program` before kernels are fused with each other."""

    def order_stages(self, program: Program) -> None:
        """Reorder the stages of `program`, after kernel fusion."""

    def prepare_aliasing(self, program: Program, options: CompileOptions) -> None:
        """Modify `program` before buffers are aliased. New buffers must be added by then."""

    def finish_stages(self, program: Program) -> Program:
        """Return `program` as the backend's code generator takes it."""
        return program
