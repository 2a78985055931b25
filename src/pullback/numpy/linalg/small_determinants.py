"""Determinants of 2 by 2 and 3 by 3 matrices, by formulas that are exact for small integers.

They are as accurate as an LU factorization, and their derivatives of any order are elementwise.
"""

import math
from typing import Any

from pullback.core.array import Array
from pullback.lax.control_flow import cond
from pullback.primitives.elementwise import convert, where
from pullback.primitives.linalg.determinants import Determinant
from pullback.primitives.linalg.matrices import sum_tangents, to_double_precision
from pullback.transforms.custom_derivatives import custom_jvp
from pullback.transforms.derivatives import jvp

_MAX_MAGNITUDE = 2.0**200
"""Products of four float64 elements between this and its reciprocal stay far inside the range."""
_MIN_NUMERATOR = 2.0**-1000
"""Beside a float64 of this magnitude, the absolute error of an underflow is negligible."""
type _Rows = list[list[Array]]


def compute_small_determinant(a: Array) -> Array:
    """Return the determinant of each matrix of `a`, of shape [..., 2, 2] or [..., 3, 3]."""
    wide = to_double_precision(a)
    if wide.dtype == a.dtype:
        result: Array = _compute_double_determinant(a)
        return result
    # Double precision absorbs both the cancellation and the range of the expansion.
    return convert(_expand_cofactors(_split_elements(wide)), a.dtype)


def _split_elements(a: Array) -> _Rows:
    return [[a[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-2])]


def _expand_cofactors(rows: _Rows) -> Array:
    """Apply Laplace's expansion. For 3 rows, the error can reach `condition_number**2 * eps`."""
    if len(rows) == 2:
        (a, b), (c, d) = rows
        return a * d - b * c
    (a, b, c), (d, e, f), (g, h, i) = rows
    return a * (e * i - f * h) + b * (f * g - d * i) + c * (d * h - e * g)


def _eliminate_fraction_free(rows: _Rows) -> tuple[Array, Array]:
    """Return the determinant of 3 `rows`, by Bareiss's elimination with partial pivoting.

    The second result is true only where no underflow can have affected the first.
    """
    for _ in range(2):  # A cyclic shift of 3 rows preserves the sign.
        sizes = [abs(row[0]) for row in rows]
        shift = (sizes[1] > sizes[0]) | (sizes[2] > sizes[0])
        pairs = zip(rows[1:] + rows[:1], rows)
        rows = [[where(shift, x, y) for x, y in zip(*pair)] for pair in pairs]
    (pivot, *top), *others = rows
    minors = [[pivot * x - first * y for x, y in zip(rest, top)] for first, *rest in others]
    numerator, size = (
        _expand_cofactors(minors),
        sum_tangents([abs(x) for row in minors for x in row]),
    )
    return numerator / where(pivot == 0, 1, pivot), abs(numerator) > (1 + size) * _MIN_NUMERATOR


@custom_jvp
def _compute_double_determinant(a: Array) -> Array:
    if a.shape[-1] == 2:
        y = _expand_cofactors(_split_elements(a))
        is_accurate = abs(y) < math.inf
    else:
        y, is_normal = _eliminate_fraction_free(_split_elements(a))
        is_accurate = is_normal & (abs(y) < math.inf)

    def factorize_out_of_range() -> Array:
        is_moderate = (abs(a) < _MAX_MAGNITUDE) & ((abs(a) > 1 / _MAX_MAGNITUDE) | (a == 0))
        return where(is_accurate | is_moderate.all((-2, -1)), y, Determinant()(a))

    result: Array = cond(is_accurate.all(), lambda: y, factorize_out_of_range)
    return result


@_compute_double_determinant.defjvp
def _differentiate_determinant(primals: Any, tangents: Any) -> tuple[Array, Array]:
    dy = jvp(lambda a: _expand_cofactors(_split_elements(a)), primals, tangents)[1]
    return _compute_double_determinant(*primals), dy
