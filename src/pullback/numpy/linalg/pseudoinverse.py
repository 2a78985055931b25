"""The pseudo-inverse and least squares, computed from an SVD but not differentiated through it.

Singular vectors have no derivative at a repeated singular value, where these functions are smooth.
The rules are Golub and Pereyra's (1973). In each function `u, s, vh` is the thin SVD of `a`, and
`rank_mask` marks the singular values above the cutoff.
"""

from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.primitives.elementwise import convert, stop_gradient, where
from pullback.primitives.linalg.matrices import adjoint, as_column, as_row, matmul, matrix_transpose
from pullback.primitives.reductions import reduce
from pullback.transforms.custom_derivatives import custom_jvp


def _divide_by_singular_values(x: Array, s: Array, rank_mask: Array) -> Array:
    return where(as_column(rank_mask), x / convert(as_column(where(rank_mask, s, 1)), x.dtype), 0)


@custom_jvp
def compute_pseudoinverse(a: Array, u: Array, s: Array, vh: Array, rank_mask: Array) -> Array:
    """Return the pseudo-inverse of `a`."""
    return matmul(adjoint(vh), _divide_by_singular_values(adjoint(u), s, rank_mask))


@custom_jvp
def solve_least_squares(
    b: Array, a: Array, u: Array, s: Array, vh: Array, rank_mask: Array
) -> Array:
    """Return the pseudo-inverse of `a` times `b`."""
    return matmul(adjoint(vh), _divide_by_singular_values(matmul(adjoint(u), b), s, rank_mask))


@compute_pseudoinverse.defjvp
def _differentiate_pseudoinverse(primals: Any, tangents: Any) -> tuple[Array, Array]:
    a, _, s, _, _ = primals
    p, da = compute_pseudoinverse(*primals), _truncate_tangent(tangents[0], *primals[1:])
    scale = _get_scale(a, s)
    if a.shape[-2] >= a.shape[-1]:
        return p, _differentiate_tall(a, p, da, scale)
    return p, adjoint(_differentiate_tall(adjoint(a), adjoint(p), adjoint(da), scale))


def _differentiate_tall(a: Array, p: Array, da: Array, scale: Array) -> Array:
    """Return the tangent of the pseudo-inverse `p` of a tall `a`. No product is larger than `a`."""
    p_da = matmul(p, da)
    left, right = matmul(p, adjoint(p * scale), adjoint(da / scale)), matmul(adjoint(p_da), p)
    return (left - matmul(left, a, p)) + (right - matmul(p, a, right)) - matmul(p_da, p)


@solve_least_squares.defjvp
def _differentiate_least_squares(primals: Any, tangents: Any) -> tuple[Array, Array]:
    b, a, _, s, _, _ = primals
    x, p = solve_least_squares(*primals), compute_pseudoinverse(*primals[1:])
    db, da = tangents[0], _truncate_tangent(tangents[1], *primals[2:])
    scale = _get_scale(a, s)
    scaled_p, scaled_da = adjoint(p * scale), adjoint(da / scale)
    residual_term = matmul(scaled_p, matmul(scaled_da, b - matmul(a, x)))
    null_term = matmul(scaled_da, matmul(scaled_p, x))
    null_term = null_term - matmul(p, matmul(a, null_term))
    return x, matmul(p, db - matmul(da, x) + residual_term) + null_term


def _get_scale(a: Array, s: Array) -> Array:
    """Return the norm of `a`, or 1 if that is 0. It keeps products of two inverses in range."""
    norm = reduce("add", stop_gradient(s)[..., :1], [s.ndim - 1])
    return convert(as_column(as_column(where(norm == 0, 1, norm))), a.dtype)


def _truncate_tangent(da: Array, u: Array, s: Array, vh: Array, rank_mask: Array) -> Array:
    """Return the tangent of `a` truncated to `rank_mask`, except in a block that is never used.

    Golub and Pereyra assume that the dropped singular values are 0. Otherwise they couple with the
    retained ones.
    """
    rounding_error = s[..., :1] * (float(dtypes.finfo(s.dtype).eps) * s.shape[-1])
    is_truncated = as_column(reduce("or", ~rank_mask & (s > rounding_error), [s.ndim - 1]))
    if type(is_truncated) is Concrete and not is_truncated.values.any():
        return da
    # Without truncation, higher derivatives must not depend on those of the singular vectors.
    s = where(is_truncated, s, stop_gradient(s))
    u, vh = (where(as_column(is_truncated), x, stop_gradient(x)) for x in (u, vh))
    ratio = where(
        as_column(rank_mask) & as_row(~rank_mask), as_row(s) / as_column(where(rank_mask, s, 1)), 0
    )
    ratio = convert(ratio + matrix_transpose(ratio), da.dtype)
    rotated_da = matmul(adjoint(u), da, adjoint(vh))
    coupling = (ratio * rotated_da + adjoint(rotated_da)) * (ratio / ((1 - ratio) * (1 + ratio)))
    return da + matmul(u, coupling, vh)
