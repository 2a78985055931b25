"""Special matrices. Those built from vectors accept leading batch axes."""

import math

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, from_numpy
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error, wrap_argument_errors
from pullback.core.types import as_integer
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import where
from pullback.primitives.indexing import Gather
from pullback.primitives.linalg.base import import_scipy_linalg
from pullback.primitives.linalg.matrices import as_column, as_row, conj
from pullback.primitives.linalg.operands import make_shape_error
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import iota

__all__ = [
    "block_diag", "circulant", "companion", "convolution_matrix", "dft", "fiedler",
    "fiedler_companion", "hadamard", "hankel", "helmert", "hilbert", "invhilbert", "invpascal",
    "leslie", "pascal", "toeplitz",
]  # fmt: skip


def _promote_vectors(function_name: str, *args: ArrayLike, inexact: bool = False) -> list[Array]:
    """Return `args` as vectors of one dtype, with their batch axes broadcast."""
    vectors = [x if x.ndim else x[None] for x in promote(function_name, *args, inexact=inexact)]
    batch = jnp.broadcast_shapes(*[x.shape[:-1] for x in vectors])
    return [jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in vectors]


def _stack_sliding_windows(v: Array, m: int, n: int) -> Array:
    """Return the [m,n] matrices whose element `i, j` is `v[..., i + j]`."""
    if m == 0 or n == 0:
        return jnp.zeros((*v.shape[:-1], m, n), v.dtype)
    if m > n:  # Few long windows vectorize better than many short ones.
        return jnp.matrix_transpose(_stack_sliding_windows(v, n, m))
    return jnp.moveaxis(Gather((v.ndim - 1,), (*v.shape[:-1], n))(v, iota(m)), 0, -2)


def block_diag(*arrs: ArrayLike) -> Array:
    """The matrix with `arrs` along its diagonal and zeros elsewhere. A vector is a row."""
    if not arrs:
        return jnp.zeros((1, 0))
    blocks = [jnp.atleast_2d(x) for x in promote("block_diag", *arrs)]
    if any(x.ndim > 2 for x in blocks):
        raise make_shape_error("block_diag", "blocks of at most two axes", *arrs)
    width, start, block_rows = sum(x.shape[1] for x in blocks), 0, []
    for x in blocks:
        block_rows.append(jnp.pad(x, ((0, 0), (start, width - start - x.shape[1]))))
        start += x.shape[1]
    return jnp.concatenate(block_rows)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant diagonals, from the first column `c` and row `r`, by default `c` conjugated."""
    column, row = _promote_vectors("toeplitz", c, conj(as_array(c, "toeplitz")) if r is None else r)
    m, n = column.shape[-1], row.shape[-1]
    elements = jnp.concatenate([column[..., ::-1], row[..., 1:]], -1)
    return _stack_sliding_windows(elements, m, n)[..., ::-1, :]


def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant antidiagonals, from the first column `c` and the last row `r`, by default zeros."""
    column, row = _promote_vectors(
        "hankel", c, jnp.zeros_like(as_array(c, "hankel")) if r is None else r
    )
    elements = jnp.concatenate([column, row[..., 1:]], -1)
    return _stack_sliding_windows(elements, column.shape[-1], row.shape[-1])


def circulant(c: ArrayLike) -> Array:
    """The matrix whose column `j` is `roll(c, j)`."""
    (column,) = _promote_vectors("circulant", c)
    return toeplitz(column, jnp.roll(column[..., ::-1], 1, -1))


def convolution_matrix(a: ArrayLike, n: int, mode: str = "full") -> Array:
    """The matrix that takes a vector `v` of `n` elements to `convolve(a, v, mode)`."""
    require_choice("convolution_matrix", "mode", mode, ["full", "same", "valid"])
    if not jnp.ndim(a):
        raise make_shape_error("convolution_matrix", "a vector of taps", a)
    (taps,) = _promote_vectors("convolution_matrix", a)
    min_length, max_length = sorted([taps.shape[-1], as_integer(n)])
    if min_length < 1:
        raise make_shape_error(
            "convolution_matrix", f"one tap or more and a positive n, but n is {n}", a
        )
    row_count = {
        "full": max_length + min_length - 1,
        "same": max_length,
        "valid": max_length - min_length + 1,
    }[mode]
    offset = (max_length + min_length - 1 - row_count) // 2
    padded = jnp.pad(taps, [(0, 0)] * (taps.ndim - 1) + [(n - 1, n - 1)])
    return _stack_sliding_windows(padded[..., offset:], row_count, n)[..., ::-1]


def leslie(f: ArrayLike, s: ArrayLike) -> Array:
    """The matrix with the fecundities `f` in its first row, and survival rates `s` below that."""
    first_row, subdiagonal = _promote_vectors("leslie", f, s)
    if first_row.shape[-1] < 2 or subdiagonal.shape[-1] != first_row.shape[-1] - 1:
        raise make_shape_error("leslie", "shapes [...,n] and [...,n-1], with n at least 2", f, s)
    return _make_leslie_matrix(first_row, subdiagonal)


def _make_leslie_matrix(first_row: Array, subdiagonal: Array) -> Array:
    """Return the matrix that is zero except for `first_row` and `subdiagonal`."""
    n = first_row.shape[-1]
    lower_rows = where(jnp.eye(n - 1, n, dtype=bool), as_column(subdiagonal), 0)
    return jnp.concatenate([as_row(first_row), lower_rows], -2)


def companion(a: ArrayLike) -> Array:
    """A matrix whose eigenvalues are the roots of the polynomial `a`, highest power first."""
    (coefficients,) = _promote_vectors("companion", a, inexact=True)
    if coefficients.shape[-1] < 2:
        raise make_shape_error("companion", "two coefficients or more", a)
    return _make_leslie_matrix(
        -coefficients[..., 1:] / coefficients[..., :1], jnp.ones_like(coefficients[..., 2:])
    )


def fiedler(a: ArrayLike) -> Array:
    """The matrix of the distances `abs(a[i] - a[j])`."""
    (points,) = _promote_vectors("fiedler", a)
    x, y = as_column(points), as_row(points)
    return jnp.maximum(x, y) - jnp.minimum(x, y) if x.dtype.kind == "u" else abs(x - y)


def fiedler_companion(a: ArrayLike) -> Array:
    """A pentadiagonal matrix whose eigenvalues are the roots of the polynomial `a`."""
    (coefficients,) = _promote_vectors("fiedler_companion", a, inexact=True)
    n = coefficients.shape[-1] - 1
    if n < 0:
        raise make_shape_error("fiedler_companion", "one coefficient or more", a)
    i, j = as_column(jnp.arange(n)), jnp.arange(n)
    # Even rows hold two coefficients and a one. Odd rows hold a one.
    is_even_row, left = i % 2 == 0, jnp.maximum(i - 1, 0)
    ones = jnp.where(is_even_row, j == i + 2, j == jnp.maximum(i - 2, 0)).astype(coefficients.dtype)
    scaled = -coefficients[..., 1:] / coefficients[..., :1]
    first = jnp.take(scaled, i + (j > i), -1, mode="clip")
    return where(is_even_row & ((j == left) | (j == i + 1)), first, ones)


def _make_scipy_matrix(name: str, *args: object, dtype: DTypeLike = float) -> Array:
    """Return `scipy.linalg.<name>(*args)`. It depends on no array, so it is computed at trace
    time.
    """
    if as_integer(args[0]) < 0:
        raise make_error(ValueError, f"{name} needs a size of at least 0, but got {args[0]}.")
    with wrap_argument_errors(name):
        return from_numpy(getattr(import_scipy_linalg(), name)(*args), dtypes.canonicalize(dtype))


def dft(n: int, scale: str | None = None, *, dtype: DTypeLike = None) -> Array:
    """The matrix of the discrete Fourier transform, divided by "sqrtn" or "n" if `scale` says."""
    require_choice("dft", "scale", scale, [None, "sqrtn", "n"])
    if dtype is not None and dtypes.canonicalize(dtype).kind != "c":
        raise make_error(ValueError, f"dft needs a complex dtype, but got {np.dtype(dtype)}.")
    return _make_scipy_matrix("dft", n, scale, dtype=dtype or complex)


def hadamard(n: int, dtype: DTypeLike = int) -> Array:
    """Sylvester's Hadamard matrix. `n` is a power of 2."""
    if n < 1 or n != 2 ** int(math.log2(n)):
        raise make_error(ValueError, f"hadamard needs n to be a power of 2, but got {n}.")
    if dtypes.canonicalize(dtype) == dtypes.bool_:
        raise make_error(TypeError, "hadamard cannot give 1 and -1 as booleans.")
    return _make_scipy_matrix("hadamard", n, np.int8, dtype=dtype)


def helmert(n: int, full: bool = False) -> Array:
    """The orthonormal contrasts of `n` levels; if `full`, under a constant first row."""
    if n == 0:
        raise make_error(ValueError, "helmert needs at least one level, but got n=0.")
    return _make_scipy_matrix("helmert", n, full)


def hilbert(n: int) -> Array:
    """The matrix of `1 / (i + j + 1)`."""
    return _make_scipy_matrix("hilbert", n)


def invhilbert(n: int) -> Array:
    """The inverse of `hilbert(n)`, from its closed form."""
    return _make_scipy_matrix("invhilbert", n)


def pascal(n: int, kind: str | None = None) -> Array:
    """The binomial coefficients as floats: "symmetric" by default, or "lower" or "upper"."""
    require_choice("pascal", "kind", kind, [None, "symmetric", "lower", "upper"])
    return _make_scipy_matrix("pascal", n, kind or "symmetric")


def invpascal(n: int, kind: str | None = None) -> Array:
    """The inverse of `pascal(n, kind)`, from its closed form."""
    require_choice("invpascal", "kind", kind, [None, "symmetric", "lower", "upper"])
    return _make_scipy_matrix("invpascal", n, kind or "symmetric")
