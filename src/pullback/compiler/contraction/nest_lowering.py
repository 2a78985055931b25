"""The operands, stores and unscheduled kernel of one loop nest of a `Contraction` stage."""

from collections.abc import Callable

from pullback.compiler.contraction.loop_nests import LoopNest
from pullback.compiler.contraction.operands import ContractionOperand
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import (
    Contraction,
    LoopKernel,
    Store,
)
from pullback.core.types import Shape
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, Indices


def get_operand_shapes(stage: Contraction) -> tuple[Shape, Shape]:
    return stage.contract.get_shape(stage.contract.lhs), stage.contract.get_shape(
        stage.contract.rhs
    )


def make_operands(
    operands: tuple[Expr, Expr], shapes: tuple[Shape, Shape], nest: LoopNest
) -> tuple[ContractionOperand, ContractionOperand]:
    assert nest.operands
    lhs, rhs = map(ContractionOperand, operands, shapes, nest.operands)
    return lhs, rhs


def make_nest_operands(
    stage: Contraction, nest: LoopNest
) -> tuple[ContractionOperand, ContractionOperand]:
    return make_operands(stage.operands, get_operand_shapes(stage), nest)


def make_nest_stores(stage: Contraction, nest: LoopNest) -> tuple[Store, ...]:
    """Return the stores of `stage`, indexed by `nest.spatial_axes`."""
    iter_vars = index_ops.make_iter_vars(stage.contract.get_shape(stage.contract.out))
    return loop_transforms.substitute_in_stores(stage.stores, dict(zip(iter_vars, nest.out)))


def get_direct_store_offset(stores: tuple[Store, ...]) -> AffineExpr | None:
    """Return the output offset if `stores` is an affine store with no epilogue, else None."""
    match stores:
        case [Store(buffer, indices, value)] if value is ir.make_accumulator(value.dtype):
            offset = index_ops.dot(indices, buffer.strides)
            if index_ops.has_constant_strides(offset):
                return offset
    return None


def build_naive_kernel(
    stage: Contraction, nest: LoopNest, multiply: Callable[[Expr, Expr], Expr]
) -> LoopKernel:
    """Return `nest` as an unscheduled kernel with one reduction per output element."""

    def build_term(position: Indices) -> Expr:
        values, factors = dict(zip(nest.reduction_axes, position)), make_nest_operands(stage, nest)
        return multiply(
            *[x.load_element(tuple(scalar_ops.substitute(x.indices, values))) for x in factors]
        )

    total = scalar_ops.constant(0, stage.operands[0].dtype)
    if nest.operands:
        extents = [iter_var.extent for iter_var in nest.reduction_axes]
        total = scalar_ops.build_reduction(
            "add", extents, index_ops.make_indices(nest.spatial_axes), build_term
        )
    return LoopKernel(
        ir.substitute_accumulator(make_nest_stores(stage, nest), total), nest.spatial_axes
    )
