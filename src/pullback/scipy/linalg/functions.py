"""Functions of matrices: the exponential, the square root, and any other."""

import functools
import math
from collections.abc import Callable
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.primitives.arithmetic import ceil, div, maximum
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    diagonal,
    identity,
    make_diagonal_offsets,
    matmul,
    sum_columns,
    sum_tangents,
    to_double_precision,
)
from pullback.primitives.linalg.operands import as_square_matrices, make_shape_error
from pullback.primitives.linalg.solvers import Sylvester
from pullback.primitives.promotion import promote
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import full
from pullback.primitives.transcendental import log
from pullback.scipy.linalg.decompositions import schur
from pullback.scipy.linalg.systems import solve_triangular
from pullback.transforms.custom_derivatives import custom_jvp
from pullback.transforms.derivatives import jvp
from pullback.transforms.jit import jit

__all__ = ["expm", "expm_frechet", "funm", "sqrtm"]

_PADE_PARAMETERS = {dtypes.float32: (7, 3.925724783138660), dtypes.float64: (13, 5.371920351148152)}
"""The Padé degree for each dtype, and the 1-norm up to which it is exact to rounding (Higham,
2005).
"""
_MAX_PLAIN_SQUARINGS = {dtypes.float32: 8, dtypes.float64: 16}
"""Each squaring doubles the relative error, so more of them need `_exponentiate_stiff`."""
_TAYLOR_DEGREE = 14
"""The series of this degree is exact to float64's rounding up to a 1-norm of 1/2."""


def _compute_pade_approximant(a: Array, degree: int) -> tuple[Array, Array]:
    """Return the numerator and denominator of the Padé approximant to `expm(a)`, of odd
    `degree`.
    """
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [identity(a.aval), a @ a]
    while len(powers) <= degree // 2:
        powers.append(powers[-1] @ powers[1])
    even, odd = (
        sum_tangents([w * power for w, power in zip(weights[i::2], powers)]) for i in (0, 1)
    )
    odd_terms = a @ odd
    return even + odd_terms, even - odd_terms


def expm(
    A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int | None = None
) -> Array:
    """The matrix exponential, by scaling and squaring.

    It is NaN if that needs more than `max_squarings` steps. By default there is no limit.
    """
    a = as_square_matrices("expm", A)
    result: Array = _compute_expm(a, bool(upper_triangular), max_squarings) if a.size else a
    return result


@functools.partial(jit, static_argnums=(1, 2))  # Its loop would be compiled in any case.
def _compute_expm(a: Array, upper_triangular: bool, max_squarings: int | None) -> Array:
    degree, max_norm = _PADE_PARAMETERS[dtypes.to_real(a.dtype)]
    log2_norm_ratio = jnp.log2(_compute_norm(a) / max_norm)
    max_plain_squarings = _MAX_PLAIN_SQUARINGS[dtypes.to_real(a.dtype)]

    def exponentiate_moderate(a: Array) -> Array:
        squaring_count = jnp.clip(jnp.ceil(log2_norm_ratio), 0, max_plain_squarings)
        numerator, denominator = _compute_pade_approximant(a * 2**-squaring_count, degree)
        root = (solve_triangular if upper_triangular else jnp.linalg.solve)(denominator, numerator)

        def apply_squaring(x: Array, step: Array) -> tuple[Array, None]:
            is_active = step < squaring_count
            return lax.cond(is_active.any(), lambda: where(is_active, x @ x, x), lambda: x), None

        return as_array(
            lax.scan(
                apply_squaring, root, jnp.arange(max_plain_squarings, dtype=squaring_count.dtype)
            )[0]
        )

    result: Array = lax.cond(
        (log2_norm_ratio > max_plain_squarings).any(), _exponentiate_stiff, exponentiate_moderate, a
    )
    if max_squarings is None:
        return result
    # Multiplication, unlike `where`, propagates the NaN to the derivative too.
    return result * where(log2_norm_ratio < max_squarings + 1, scalar_like(result, 1), jnp.nan)


def _compute_norm(a: Array) -> Array:
    """Return the 1-norm of each matrix, with shape [..., 1, 1] and no derivative."""
    sums = sum_columns(abs(lax.stop_gradient(a)))
    return as_column(as_column(reduce("max", sums, [sums.ndim - 1])))


def _exponentiate_stiff(a: Array) -> Array:
    """Return the exponential of a matrix of large norm, in double precision.

    A diagonal element near 1 is stored as its difference from 1, so that the slow modes survive
    scaling: the iterate is `y + diag(shift)`, where each element of `shift` is 1 or 0.
    """
    wide = to_double_precision(a)
    norm, is_diagonal = _compute_norm(wide), make_diagonal_offsets(a.shape) == 0
    exponent = where(norm < math.inf, ceil(log(norm) / math.log(2)) + 1, 0)
    squaring_count = convert(maximum(exponent, scalar_like(exponent, 0)), dtypes.int32)
    scale = 2.0 ** -convert(squaring_count, norm.dtype)
    scaled = wide * convert(where(norm < math.inf, scale, math.nan), wide.dtype)

    def add_term(k: Array, y: Array) -> Array:
        return div(scaled + matmul(scaled, y), convert(_TAYLOR_DEGREE - k, y.dtype))

    def apply_squaring(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        y, shift = state
        y = where(step < squaring_count, matmul(y, y) + (as_row(shift) + as_column(shift)) * y, y)
        removed = where(abs(diagonal(y)) > 0.5, shift, 0)
        return y + where(is_diagonal, as_row(removed), 0), shift - removed

    y = lax.fori_loop(0, _TAYLOR_DEGREE, add_term, full(scaled.aval, 0))
    y, shift = lax.fori_loop(
        0, squaring_count.max(), apply_squaring, (y, full(diagonal(y).aval, 1))
    )
    return convert(y + where(is_diagonal, as_row(shift), 0), a.dtype)


def expm_frechet(
    A: ArrayLike, E: ArrayLike, *, method: str | None = None, compute_expm: bool = True
) -> Any:
    """`expm(A)` and its derivative along `E`; or without `compute_expm`, only the derivative."""
    a, direction = (as_square_matrices("expm_frechet", x) for x in promote("expm_frechet", A, E))
    if a.shape != direction.shape:
        raise make_shape_error("expm_frechet", "matrices of one shape", A, E)
    value, tangent = jvp(expm, (a,), (direction,))
    return (value, tangent) if compute_expm else tangent


def sqrtm(A: ArrayLike, blocksize: int = 1) -> Array:
    """The principal square root, which is always complex. Unlike JAX's, it has a derivative."""
    a = as_square_matrices("sqrtm", A)
    root: Array = _compute_sqrtm(a.astype(dtypes.to_complex(a.dtype)))
    return root


@custom_jvp
def _compute_schur_sqrtm(a: Array) -> Array:
    """Return the square root of `a` by Björck and Hammarling's method, one diagonal of the Schur
    form's triangular root at a time.
    """
    t, z = schur(a)
    roots, diagonal_offset = jnp.sqrt(diagonal(t)), make_diagonal_offsets(t.shape)
    sums = as_row(roots) + as_column(roots)

    def compute_next_diagonal(k: Array, u: Array) -> Array:
        residual = t - as_column(_compute_product_diagonal(u, u, k))
        return where((diagonal_offset == k) & (residual != 0), residual / sums, u)

    u = lax.fori_loop(
        1, t.shape[-1], compute_next_diagonal, where(diagonal_offset == 0, as_row(roots), 0)
    )
    return z @ as_array(u) @ adjoint(z)


_compute_sqrtm = jit(_compute_schur_sqrtm)  # Its loop would be compiled in any case.


@_compute_schur_sqrtm.defjvp
def _compute_sqrtm_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    root = _compute_schur_sqrtm(*primals)
    return root, Sylvester()(*tangents, root, root)


def _compute_product_diagonal(a: Array, b: Array, k: Array) -> Array:
    """Return the elements `i, (i + k) % n` of `a @ b`, in quadratic time."""
    return jnp.sum(a * jnp.roll(b.mT, -k, -2), -1)


def funm(A: ArrayLike, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """The elementwise `func` as a function of a matrix; without `disp`, also an error estimate.

    This is Parlett's recurrence, which is inaccurate where a defective matrix has eigenvalues
    close together. The estimate is then near 1.
    """
    t, z = schur(as_square_matrices("funm", A), "complex")
    result = _run_parlett_recurrence(t, z, func(diagonal(t)))
    return result if disp else (result, _estimate_parlett_error(t))


@jit  # Its loop would be compiled in any case.
def _run_parlett_recurrence(t: Array, z: Array, values: Array) -> Array:
    """Return `f(z @ t @ z.H)`, where `values` is `f` at the diagonal of the triangular `t`."""
    gaps, diagonal_offset = _compute_eigenvalue_gaps(t), make_diagonal_offsets(t.shape)

    def compute_next_diagonal(k: Array, f: Array) -> Array:
        """Compute diagonal `k` of `f` from the lower ones, using `f @ t == t @ f`."""
        commutator = as_column(
            _compute_product_diagonal(t, f, k) - _compute_product_diagonal(f, t, k)
        )
        return where(diagonal_offset == k, commutator / jnp.where(gaps == 0, 1, gaps), f)

    f = identity(t.aval) * as_row(values)
    return z @ as_array(lax.fori_loop(1, t.shape[-1], compute_next_diagonal, f)) @ adjoint(z)


def _compute_eigenvalue_gaps(t: Array) -> Array:
    return as_row(diagonal(t)) - as_column(diagonal(t))


@jit  # Eager execution would dispatch about twenty operations.
def _estimate_parlett_error(t: Array) -> Array:
    eps, gaps = float(dtypes.finfo(t.dtype).eps), abs(_compute_eigenvalue_gaps(t))
    min_gap = jnp.min(
        jnp.where(make_diagonal_offsets(t.shape) > 0, gaps, jnp.inf), (-2, -1), initial=jnp.inf
    )
    coupling = jnp.linalg.matrix_norm(jnp.triu(t, 1), ord=1)
    return jnp.clip(eps / jnp.where(min_gap == 0, eps, min_gap) * coupling, eps, 1)
