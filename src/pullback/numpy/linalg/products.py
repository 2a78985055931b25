"""Matrix products, and the array API's stricter versions of NumPy functions."""

import functools
from collections.abc import Sequence
from typing import Any

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.types import as_axis, as_integer
from pullback.numpy import matrices, products
from pullback.numpy.linalg.systems import inv
from pullback.numpy.products import matmul, vecdot
from pullback.numpy.shapes import matrix_transpose
from pullback.primitives.linalg.matrices import identity
from pullback.primitives.linalg.operands import make_shape_error

__all__ = [
    "cross", "diagonal", "matmul", "matrix_power", "matrix_transpose", "multi_dot", "outer",
    "tensordot", "trace", "vecdot",
]  # fmt: skip


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements."""
    if any(x.shape[as_axis(axis, x.ndim)] != 3 for x in (as_array(x1), as_array(x2))):
        raise make_shape_error("cross", f"vectors of 3 elements along axis {axis}", x1, x2)
    return products.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two vectors."""
    if as_array(x1, "outer").ndim != 1 or as_array(x2, "outer").ndim != 1:
        raise make_shape_error(
            "outer", "two vectors", x1, x2, fix="jnp.outer flattens its operands."
        )
    return products.outer(x1, x2)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix in a batch."""
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Array:
    """The sum of a diagonal of each matrix in a batch."""
    return matrices.trace(x, offset, -2, -1, dtype)


def tensordot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axes: Any = 2,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """The sum of products over the last `axes` of `x1` and the first of `x2`, or those listed."""
    return products.tensordot(
        x1, x2, axes, precision=precision, preferred_element_type=preferred_element_type
    )


def matrix_power(a: ArrayLike, n: int) -> Array:
    """A square matrix to an integer power, by repeated squaring."""
    x, exponent = as_array(a, "matrix_power"), as_integer(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        requirement = "a square matrix, or a stack of them, of shape [...,n,n]"
        raise make_shape_error("matrix_power", requirement, a, error_type=TypeError)
    if exponent == 0:
        return identity(x.aval)
    result = x = inv(x) if exponent < 0 else x
    for bit in f"{abs(exponent):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Array:
    """The product of a chain of matrices, in the cheapest order. The two ends may be vectors."""
    chain = [as_array(x, "multi_dot") for x in arrays]
    valid_ends = [x.ndim in (1, 2) for x in chain[:1] + chain[-1:]]
    if len(chain) < 2 or not all(valid_ends) or any(x.ndim != 2 for x in chain[1:-1]):
        raise make_shape_error(
            "multi_dot", "two or more matrices; the ends may be vectors", *arrays
        )
    first, last = chain[0].shape[:-1] or (1,), chain[-1].shape[1:] or (1,)
    sizes = [*first, *[len(x) for x in chain[1:]], *last]

    @functools.cache
    def find_best_split(i: int, j: int) -> tuple[int, int]:
        """Return the minimum cost of multiplying `chain[i:j]`, and the best split index."""
        splits = [
            (
                find_best_split(i, k)[0]
                + find_best_split(k, j)[0]
                + sizes[i] * sizes[k] * sizes[j],
                k,
            )
            for k in range(i + 1, j)
        ]
        return min(splits, default=(0, i))

    def multiply_chain(i: int, j: int) -> Array:
        k = find_best_split(i, j)[1]
        return (
            chain[i]
            if j == i + 1
            else products.matmul(multiply_chain(i, k), multiply_chain(k, j), precision=precision)
        )

    return multiply_chain(0, len(chain))
