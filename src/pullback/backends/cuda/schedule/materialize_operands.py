"""Materialize the contraction operands that are too expensive to recompute at each use.

The CPU computes an operand about once, while packing it. On a GPU, every tile that reads an element
recomputes it.
"""

import math
from collections import defaultdict
from dataclasses import replace

from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule import thread_binding
from pullback.compiler.analysis.materialization import (
    OperandThresholds,
    OperandUses,
    should_materialize_operand,
)
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Block, Buffer, Contraction
from pullback.core.types import Shape
from pullback.expr import index_ops
from pullback.expr.nodes import Expr, Load


def materialize_expensive_operands(block: Block) -> None:
    """Materialize the expensive contraction operands in `block`, in place.

    This runs before kernel fusion, which can make a new kernel the epilogue of its producer.
    """
    readers: dict[Buffer, set[object]] = defaultdict(set)
    for stage in block:
        for inner in stage.get_blocks():
            materialize_expensive_operands(inner)
        if isinstance(stage, Contraction):
            for operand in stage.operands:
                for load in ir.find_loads([operand]):
                    readers[load.array].add(operand)
        else:
            for buffer in stage.reads:
                readers[buffer].add(id(stage))
    contraction_outputs = {x.writes[0] for x in block if isinstance(x, Contraction)}
    thresholds = OperandThresholds(
        tuning.MATERIALIZATION_CYCLES, min_epilogue_recomputations=tuning.MIN_EPILOGUE_USES
    )

    def should_materialize(value: Expr, shape: Shape, mac_count: int) -> bool:
        reuse, iter_vars = mac_count / math.prod(shape), index_ops.make_iter_vars(shape)
        can_fuse_as_epilogue = any(
            x in contraction_outputs and len(readers[x]) == 1 and x.span == math.prod(shape)
            for x in (load.array for load in ir.find_loads([value]))
        )
        cycles = ContractionOperand(value, shape, index_ops.make_indices(iter_vars)).compute_cycles
        uses = OperandUses(cycles, reuse, mac_count, can_be_epilogue=can_fuse_as_epilogue)
        is_profitable = should_materialize_operand(uses, thresholds)
        return bool(is_profitable or thread_binding.find_outer_reductions([value]))

    materialized: dict[tuple[Expr, Shape], Expr] = {}
    stages: Block = []
    for stage in block:
        if isinstance(stage, Contraction):
            op = stage.contract
            keys = list(zip(stage.operands, map(op.get_shape, (op.lhs, op.rhs))))
            for value, shape in keys:
                is_new = (value, shape) not in materialized and not isinstance(value, Load)
                if is_new and should_materialize(value, shape, op.mac_count):
                    kernel, materialized[value, shape] = ir.materialize_expr(
                        value, index_ops.make_iter_vars(shape)
                    )
                    stages.append(kernel)
            lhs, rhs = (materialized.get(key, key[0]) for key in keys)
            stage = replace(stage, operands=(lhs, rhs))
        stages.append(stage)
    block[:] = stages
