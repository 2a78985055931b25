"""Norms, condition numbers and matrix rank."""

import math
from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import make_error
from pullback.core.types import as_axes
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.linalg.decompositions import svd, svdvals
from pullback.numpy.linalg.systems import inv
from pullback.numpy.reductions import amax, amin, sum
from pullback.numpy.shapes import moveaxis
from pullback.numpy.validation import require_choice
from pullback.primitives.arithmetic import sqrt
from pullback.primitives.elementwise import convert, where
from pullback.primitives.linalg.matrices import conj, real
from pullback.primitives.linalg.operands import as_matrices, make_shape_error
from pullback.primitives.promotion import promote
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import expand_dims

__all__ = ["cond", "matrix_norm", "matrix_rank", "norm", "vector_norm"]

Order = int | float | str | None


def _compute_vector_norm(x: Array, order: Order, axes: Sequence[int]) -> Array:
    if order is None or order == 2:
        return sqrt(reduce("add", real(x * conj(x)), axes))
    if isinstance(order, str):
        message = f"The norm of a vector needs a number as its order, but got {order!r}."
        raise make_error(ValueError, message, fix="Use a number such as 1, 2 or jnp.inf.")
    if order == math.inf:
        return amax(abs(x), tuple(axes), initial=0)
    if order == -math.inf:
        return amin(abs(x), tuple(axes))
    if order == 0:
        return reduce("add", convert(x != 0, dtypes.to_real(x.dtype)), axes)
    if order == 1:
        return reduce("add", abs(x), axes)
    return reduce("add", abs(x) ** order, axes) ** (1 / order)


def _compute_matrix_norm(x: Array, order: Any, axes: Sequence[int]) -> Array:
    orders = None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf
    require_choice("norm", "a matrix's order", order, orders)
    if order in (None, "fro", "f"):
        return _compute_vector_norm(x, 2, axes)
    x = moveaxis(x, axes, (-2, -1))
    magnitudes = (
        svdvals(x) if order in ("nuc", 2, -2) else sum(abs(x), -2 if abs(order) == 1 else -1)
    )
    if order == "nuc":
        return sum(magnitudes, -1)
    return amax(magnitudes, -1, initial=0) if order > 0 else amin(magnitudes, -1)


def _finalize_norm(result: Array, axes: Sequence[int], keepdims: bool) -> Array:
    # A norm is not differentiable at the origin. Its minimum-norm subgradient, 0, is correct for
    # `norm(x) ** 2`.
    result = where(result == 0, 0, result)
    return expand_dims(result, axes) if keepdims else result


@cache_trace
def norm(x: ArrayLike, ord: Order = None, axis: Any = None, keepdims: bool = False) -> Array:
    """The norm of vectors along one axis, or of matrices along two. Its gradient at 0 is 0."""
    (a,) = promote("norm", x, inexact=True)
    axes = as_axes(axis, a.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _finalize_norm(_compute_vector_norm(a, ord, axes), axes, keepdims)
    if len(axes) != 2:
        fix = "Choose them with axis=, or call vector_norm, which takes any number."
        raise make_shape_error("norm", f"one axis or two, but got {len(axes)}", x, fix=fix)
    return _finalize_norm(_compute_matrix_norm(a, ord, axes), axes, keepdims)


def vector_norm(
    x: ArrayLike, /, *, axis: Any = None, keepdims: bool = False, ord: Order = 2
) -> Array:
    """The norm of the elements along any axes, taken as one vector. Its gradient at 0 is 0."""
    (a,) = promote("vector_norm", x, inexact=True)
    axes = as_axes(axis, a.ndim)
    return _finalize_norm(_compute_vector_norm(a, ord, axes), axes, keepdims)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    """The norm of each matrix in a batch. Its gradient at 0 is 0."""
    if as_array(x, "matrix_norm").ndim < 2:
        raise make_shape_error("matrix_norm", "a matrix, or a stack of them, of shape [...,m,n]", x)
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: ArrayLike, p: Order = None) -> Array:
    """The condition number in the norm of order `p`. It is infinite for a singular matrix."""
    a = as_matrices("cond", x)
    if 0 in a.shape[-2:]:
        raise make_shape_error("cond", "matrices that are not empty", x)
    if p in (None, 2, -2):
        s = svdvals(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        ratio = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
    return where((ratio != ratio) & (a == a).all((-2, -1)), math.inf, ratio)


def matrix_rank(
    M: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    hermitian: bool = False,
    tol: ArrayLike | None = None,
) -> Array:
    """The number of singular values above a threshold, by default the rounding error.

    As in JAX, but unlike in NumPy, `rtol` is that threshold itself, just as `tol` is.
    """
    if rtol is not None and tol is not None:
        raise make_error(ValueError, "matrix_rank takes rtol or tol, but got both.")
    a = as_array(M, "matrix_rank")
    if a.ndim < 2:
        return convert((a != 0).any(), dtypes.int32)
    s, threshold = svd(a, compute_uv=False, hermitian=hermitian), tol if rtol is None else rtol
    if threshold is None:
        default_rtol = float(dtypes.finfo(s.dtype).eps) * max(a.shape[-2:])
        threshold = amax(s, -1, initial=0) * default_rtol
    return sum(s > as_array(threshold, "matrix_rank")[..., None], -1)
