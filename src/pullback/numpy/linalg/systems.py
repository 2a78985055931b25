"""Linear systems and inverses, exact or in the sense of least squares."""

import math
from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import make_error
from pullback.core.types import as_axes
from pullback.numpy.linalg.decompositions import svd
from pullback.numpy.linalg.pseudoinverse import compute_pseudoinverse, solve_least_squares
from pullback.numpy.reductions import sum
from pullback.numpy.shapes import moveaxis, ravel, reshape
from pullback.primitives.elementwise import convert, where
from pullback.primitives.linalg.matrices import (
    as_column,
    conj,
    hermitian_part,
    identity,
    real,
)
from pullback.primitives.linalg.operands import (
    as_matrices,
    as_square_matrices,
    make_shape_error,
    solve_system,
)
from pullback.primitives.linalg.solvers import Solve
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import broadcast_to

__all__ = ["inv", "lstsq", "pinv", "solve", "tensorinv", "tensorsolve"]


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` with `a @ x = b`. Where `a` is singular, it is not finite."""
    return solve_system("solve", Solve(), a, b, is_vector=as_array(b, "solve").ndim == 1)


def inv(a: ArrayLike) -> Array:
    """The inverse of each matrix. Where `a` is singular, it is not finite."""
    x = as_square_matrices("inv", a)
    return Solve()(identity(x.aval), x)


def pinv(
    a: ArrayLike,
    rtol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rcond: ArrayLike | None = None,
) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    if rtol is not None and rcond is not None:
        raise make_error(ValueError, "pinv takes rtol or rcond, but got both.")
    x, rtol = as_matrices("pinv", a), rcond if rtol is None else rtol
    if rtol is None:
        rtol = 10 * max(x.shape[-2:]) * float(dtypes.finfo(x.dtype).eps)
    u, s, vh = svd(x, full_matrices=False, hermitian=hermitian)
    rank_mask = s > as_array(rtol, "pinv")[..., None] * s[..., :1]
    operands = hermitian_part(x) if hermitian else x, u, vh
    x, u, vh = (broadcast_to(m, rank_mask.shape[:-1] + m.shape[-2:]) for m in operands)
    result: Array = compute_pseudoinverse(x, u, broadcast_to(s, rank_mask.shape), vh, rank_mask)
    return result


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: Any = None, *, numpy_resid: bool = False
) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `|a @ x - b|`, squared residuals, rank and singular values.

    NumPy gives no residuals unless `a` is tall and has full rank. `numpy_resid` does as NumPy
    does, and so cannot be compiled.
    """
    matrix, targets = promote("lstsq", a, b, inexact=True)
    if matrix.ndim != 2 or targets.ndim not in (1, 2) or len(targets) != len(matrix):
        raise make_shape_error("lstsq", "shapes [m,n] and either [m] or [m,k]", a, b)
    rhs = as_column(targets) if targets.ndim == 1 else targets
    u, s, vh = svd(matrix, full_matrices=False)
    eps = float(dtypes.finfo(s.dtype).eps)
    cutoff = as_array(eps * max(matrix.shape) if rcond is None else rcond, "lstsq")
    rank_mask = (s > 0) & (s >= where(cutoff < 0, eps, cutoff * 1.0) * s[:1])
    x = solve_least_squares(convert(rhs, u.dtype), convert(matrix, u.dtype), u, s, vh, rank_mask)
    residual, rank = rhs - matrix @ x, sum(rank_mask)
    squared = sum(real(residual * conj(residual)), 0)
    if numpy_resid and (len(matrix) <= len(x) or rank < len(x)):
        squared = squared[:0]
    return x[:, 0] if targets.ndim == 1 else x, squared, rank, s


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse of `a` as a map between its first `ind` axes and the rest."""
    x = as_array(a, "tensorinv")
    size = math.prod(x.shape[:ind])
    if ind <= 0 or size != math.prod(x.shape[ind:]):
        requirement = (
            f"a positive ind, with as many elements in the first {ind} axes as in the rest"
        )
        raise make_shape_error("tensorinv", requirement, a)
    return reshape(inv(reshape(x, (size, size))), x.shape[ind:] + x.shape[:ind])


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The `x` with `tensordot(a, x, x.ndim) = b`, after moving the `axes` of `a` to the end."""
    x, rhs = promote("tensorsolve", a, b, inexact=True)
    if axes is not None:
        x = moveaxis(x, as_axes(axes, x.ndim), tuple(range(-len(axes), 0)))
    shape = x.shape[rhs.ndim :]
    if x.shape[: rhs.ndim] != rhs.shape or math.prod(shape) != rhs.size:
        requirement = "a first shape that is the second, followed by axes of as many elements"
        raise make_shape_error("tensorsolve", requirement, a, b)
    return reshape(solve(reshape(x, (rhs.size, rhs.size)), ravel(rhs)), shape)
