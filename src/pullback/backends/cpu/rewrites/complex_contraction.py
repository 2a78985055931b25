"""Rewrite a complex contraction as one real contraction, instead of the default four."""

import math
from dataclasses import replace

from pullback.backends.cpu import tuning
from pullback.compiler.rewrites.driver import Rules
from pullback.core.array import Array
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import imag, make_complex, real
from pullback.primitives.shapes import expand_dims, reshape
from pullback.primitives.slices import concatenate, take_range

rules = Rules()


@rules.register(Contract)
def convert_to_real_contraction(op: Contract, lhs: Array, rhs: Array) -> Array | None:
    """Add a real/imaginary axis to each array, and two to the smallest. Reorders the summation."""
    if (
        lhs.dtype.kind != "c"
        or op.reduction_size <= 2
        or op.mac_count <= tuning.MIN_COMPLEX_CONTRACTION_MACS * op.batch_size
    ):
        return None
    if lhs.size < rhs.size:
        op, lhs, rhs = replace(op, lhs=op.rhs, rhs=op.lhs), rhs, lhs
    r, s, c, d = len(op.extents), len(op.extents) + 1, real(rhs), imag(rhs)
    extended, lhs_parts = (
        replace(op, extents=(*op.extents, 2, 2)),
        _stack_pair(real(lhs), imag(lhs)),
    )
    if math.prod(op.get_shape(op.out)) <= rhs.size:
        outer_product_op = replace(
            extended, lhs=(r, *op.lhs), rhs=(s, *op.rhs), out=(r, s, *op.out)
        )
        (ac, ad), (bc, bd) = map(
            _unstack_pair, _unstack_pair(outer_product_op(lhs_parts, _stack_pair(c, d)))
        )
        return make_complex(ac - bd, ad + bc)
    rotation_op = replace(extended, lhs=(r, *op.lhs), rhs=(r, s, *op.rhs), out=(s, *op.out))
    return make_complex(
        *_unstack_pair(rotation_op(lhs_parts, _stack_pair(_stack_pair(c, d), _stack_pair(-d, c))))
    )


def _stack_pair(first: Array, second: Array) -> Array:
    return concatenate([expand_dims(x, [0]) for x in (first, second)], 0)


def _unstack_pair(pair: Array) -> list[Array]:
    return [reshape(take_range(pair, 0, range(i, i + 1)), pair.shape[1:]) for i in (0, 1)]
