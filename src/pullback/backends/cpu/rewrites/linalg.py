"""CPU rewrites for matrix factorizations and solvers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.cpu import tuning
from pullback.backends.cpu.rewrites import batched_elimination
from pullback.backends.cpu.rewrites.host_fallback import recompute_unsupported
from pullback.compiler.rewrites.driver import Rules
from pullback.control.branches import update_if
from pullback.core.array import Array
from pullback.primitives.elementwise import convert
from pullback.primitives.linalg import unrolled
from pullback.primitives.linalg.base import MAX_EAGER_MATRICES, MatrixPrimitive
from pullback.primitives.linalg.determinants import (
    MAX_LOGARITHM,
    Cofactors,
    Determinant,
    compute_signed_pivots,
    multiply_pivots,
)
from pullback.primitives.linalg.factorizations import QR
from pullback.primitives.linalg.lapack import VectorizedLapack
from pullback.primitives.linalg.matrices import as_column, identity, to_double_precision
from pullback.primitives.linalg.solvers import Solve
from pullback.primitives.linalg.spectral import SVD, Eigh
from pullback.primitives.reductions import reduce

rules = Rules(batched_elimination.rules)


@rules.register(MatrixPrimitive)
def unroll_or_call_lapack(op: MatrixPrimitive, *args: Array) -> Any:
    """Unroll `op` for tiny matrices, where vectorized code is faster. Otherwise call LAPACK."""
    return op.expand_for_cpu(*args) if (decomposed := op.decompose(*args)) is None else decomposed


@rules.register(QR, Eigh, SVD)
def vectorize_factorization(op: QR | Eigh | SVD, a: Array) -> Sequence[Array] | None:
    """Vectorize across a batch of small real matrices.

    A batch that eager execution may pass to LAPACK is excluded, so that `jit` changes no sign.
    """
    results, count = tuple(op.abstract_eval(a.aval)), math.prod(a.shape[:-2])
    if (
        a.dtype.kind != "f"
        or count <= MAX_EAGER_MATRICES
        or not 0 < min(a.shape[-2:]) <= tuning.MAX_VECTORIZED_LAPACK_RANK
        or max(x.size for x in (a.aval, *results)) > count * tuning.MAX_VECTORIZED_LAPACK_ELEMENTS
    ):
        return None
    match op:
        case QR(pivoting=False):
            return VectorizedLapack("qr", a.aval, results).bind(a)
        case Eigh(is_lower):
            return VectorizedLapack("eigh", a.aval, results, is_lower).bind(a)
        case SVD(driver="gesdd"):
            return VectorizedLapack("svd", a.aval, results).bind(a)
    return None


@rules.register(Determinant)
def guard_pivot_product(op: Determinant, a: Array) -> Array | None:
    """Skip the logarithms of `multiply_pivots` unless a partial product could be out of range."""
    if not a.size:
        return None
    pivots = to_double_precision(compute_signed_pivots(a))
    product = reduce("mul", pivots, [pivots.ndim - 1])
    limit = math.exp(MAX_LOGARITHM / a.shape[-1])
    if float(np.finfo(a.dtype).smallest_subnormal) * limit < 1:  # Else no pivot can be extreme.
        is_extreme = (abs(pivots) > limit) | (abs(pivots) < 1 / limit)
        needs_logarithms = reduce("or", is_extreme, range(pivots.ndim))
        (product,) = update_if(needs_logarithms, lambda _: [multiply_pivots(pivots)], [product])
    return convert(product, a.dtype)


@rules.register(Cofactors)
def compute_cofactors_from_inverse(op: Cofactors, a: Array, *directions: Array) -> Array | None:
    """Compute det(a) * inv(a).T. Both use the same LU, so a pivot that is only rounding error
    cancels.
    """
    if directions or not a.size or unrolled.can_unroll(a):
        return None
    determinant = as_column(as_column(Determinant()(a)))
    y = determinant * Solve(transposed=True)(identity(a.aval), a)
    finite = as_column(as_column(reduce("and", abs(y) < np.inf, [a.ndim - 2, a.ndim - 1])))
    return recompute_unsupported(
        finite & (abs(determinant) > float(np.finfo(a.dtype).tiny)), y, op, [a]
    )
