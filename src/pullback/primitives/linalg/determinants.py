"""Determinants. They are polynomials, so every derivative exists, at singular matrices too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Tangent
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.primitives.arithmetic import absolute, sign
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.linalg import unrolled
from pullback.primitives.linalg.base import (
    MatrixPrimitive,
    PythonMatrixPrimitive,
    make_batched_type,
    make_real_type,
)
from pullback.primitives.linalg.factorizations import LU
from pullback.primitives.linalg.matrices import (
    as_column,
    diagonal,
    identity,
    inner_product,
    matmul,
    matrix_transpose,
    real,
    sum_tangents,
    to_double_precision,
)
from pullback.primitives.linalg.solvers import Solve, divide_right
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import iota
from pullback.primitives.transcendental import exp, log

MAX_LOGARITHM = 708
"""`exp(x)` is a normal float64 if `abs(x)` is less than this."""


def _compute_swap_signs(swaps: Array, a: Array) -> Array:
    """Return -1 for each step of an LU factorization that swapped two rows, and otherwise 1."""
    return where(swaps == iota(swaps.shape[-1], swaps.ndim - 1, swaps.ndim), scalar_like(a, 1), -1)


def compute_signed_pivots(a: Array) -> Array:
    """Return the LU pivots of `a` times their swap signs. Their product is the determinant."""
    lu, swaps, _ = LU().bind(a)
    return diagonal(lu) * _compute_swap_signs(swaps, a)


def multiply_pivots(pivots: Array) -> Array:
    """Return the product of double-precision `pivots`, even if partial ones are out of range."""
    axes, (phase, logarithm) = [pivots.ndim - 1], compute_signed_log_product(pivots)
    is_in_range = reduce("add", absolute(log(absolute(pivots))), axes) < MAX_LOGARITHM
    from_logarithm = phase * convert(exp(logarithm), phase.dtype)
    return where(is_in_range, reduce("mul", pivots, axes), from_logarithm)


@frozen
class Determinant(MatrixPrimitive):
    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return make_batched_type(a)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        return self(*primals), inner_product(Cofactors()(*primals), *tangents)

    def decompose(self, a: Array) -> Array:
        return convert(multiply_pivots(to_double_precision(compute_signed_pivots(a))), a.dtype)

    expand_for_cpu = decompose


@frozen
class LogDeterminant(MatrixPrimitive):
    """The determinant's sign or phase, and the logarithm of its magnitude."""

    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [make_batched_type(a), make_real_type(a)]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, list[Tangent]]:
        (a,), (da,) = primals, tangents
        phase, logarithm = self.bind(a)
        dlog = inner_product(Solve(transposed=True)(identity(a.aval), a), da)
        dphase = phase * (dlog - real(dlog)) if a.dtype.kind == "c" else None
        return [phase, logarithm], [dphase, real(dlog)]

    def decompose(self, a: Array) -> list[Array]:
        return compute_signed_log_product(compute_signed_pivots(a))

    expand_for_cpu = decompose


def compute_signed_log_product(x: Array) -> list[Array]:
    """Return the sign and the log magnitude of the product of `x` along its last axis."""
    return [reduce("mul", sign(x), [x.ndim - 1]), reduce("add", log(absolute(x)), [x.ndim - 1])]


@frozen
class Cofactors(PythonMatrixPrimitive):
    """Operands (a, *directions). The determinant's gradient, differentiated along each direction.

    Higher derivatives are symmetric tensors, so the transpose replaces a direction with the
    cotangent.
    """

    def abstract_eval(self, a: ArrayType, *directions: ArrayType) -> ArrayType:
        return a.strip_weak_type()

    def impl(self, *values: Values) -> Values:
        a, *directions = values
        if not directions:
            return _evaluate_cofactors(a)
        # The determinant is linear in each row, so its directional derivative is a sum of
        # determinants, each with one row taken from the direction.
        result = np.zeros_like(a)
        for row in np.eye(a.shape[-1], dtype=bool)[:, :, None]:
            others = [np.where(row, 0, direction) for direction in directions[1:]]
            result += np.where(row, 0, self.impl(np.where(row, directions[0], a), *others))
        return result

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        terms = [
            self(*(replace_item(primals, i, tangent) if i else (*primals, tangent)))
            for i, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return self(*primals), sum_tangents(terms)

    def transpose(self, ct: Array, *args: Any) -> list[Tangent]:
        is_linear = [isinstance(x, ArrayType) for x in args]
        if is_linear[0] or sum(is_linear) > 1:
            raise self._make_missing_rule_error("be transposed: it is not linear")
        cotangent = self(*replace_item(args, is_linear.index(True), ct))
        return [cotangent if flag else None for flag in is_linear]

    def decompose(self, a: Array, *directions: Array) -> Array | None:
        if directions or not unrolled.can_unroll(a):
            return None
        lu, swaps, order = LU().bind(a)
        lu = to_double_precision(lu)  # Partial products of pivots can exceed the range of float32.
        (adjugate,) = unrolled.apply_batched(unrolled.compute_triangular_adjugate, lu)
        permutation = convert(as_column(order) == iota(a.shape[-1], a.ndim - 1, a.ndim), a.dtype)
        parity = as_column(as_column(reduce("mul", _compute_swap_signs(swaps, a), [a.ndim - 2])))
        adjugate = convert(divide_right(adjugate, lu, lower=True, unit_diagonal=True), a.dtype)
        return parity * matrix_transpose(matmul(adjugate, permutation))


def _evaluate_cofactors(a: Values) -> Values:
    """Return the cofactor matrices of `a`: from the inverse if it exists, else from the SVD."""
    a64, eye = a.astype(np.result_type(a, np.float64)), np.eye(a.shape[-1], dtype=bool)
    determinant = np.linalg.det(a64)[..., None, None]
    # A pivot that is only rounding error cancels, because `det` and `inv` compute the same one.
    result: Values = determinant * np.linalg.inv(np.where(abs(determinant) > 0, a64, eye)).mT
    is_singular = (determinant == 0) | ~np.isfinite(result)
    if (needs_svd := is_singular.any((-2, -1)) & np.isfinite(a).all((-2, -1))).any():
        u, s, vh = np.linalg.svd(a64[needs_svd])
        exclusive_products = np.where(eye, 1, s[:, None]).prod(-1)
        result[needs_svd] = np.linalg.det(u @ vh)[:, None, None] * np.conj(
            u * exclusive_products[:, None] @ vh
        )
    return result.astype(a.dtype)
