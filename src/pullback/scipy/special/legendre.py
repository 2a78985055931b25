"""Tables of the associated Legendre functions, by the three-term recurrence in the degree."""

import numpy as np

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.core.types import as_integer
from pullback.scipy.special.arguments import promote_to_floats
from pullback.transforms.derivatives import jvp

__all__ = ["lpmn", "lpmn_values"]


def _parse_arguments(function_name: str, m: int, n: int, z: ArrayLike) -> tuple[int, int, Array]:
    max_order, max_degree = as_integer(m), as_integer(n)
    (points,) = promote_to_floats(function_name, z)
    if points.ndim != 1 or not 0 <= max_order <= max_degree:
        message = f"{function_name} needs 0 <= m <= n and a vector z, but got {m}, {n} and "
        raise make_error(ValueError, f"{message}{points.aval}.")
    return max_order, max_degree, points


def _compute_weights(max_order: int, z: Array) -> Array:
    """Return `(1 - z**2) ** (m / 2)` for each order `m`."""
    square = (1 - z) * (1 + z)
    return jnp.stack([square ** (m / 2 if m % 2 else m // 2) for m in range(max_order + 1)])


def _apply_recurrence(weights: Array, max_degree: int, z: Array, is_normalized: bool) -> Array:
    """Return the table [order, degree, point], with `weights` for those of `_compute_weights`."""
    orders = np.arange(len(weights))[:, None]
    diagonal = 1 / np.sqrt(4 * np.pi) if is_normalized else 1.0
    previous = current = jnp.zeros_like(weights)
    columns = []
    for degree in range(max_degree + 1):
        m = np.minimum(orders, degree - 1)  # The other orders are masked.
        if is_normalized:
            denominator = np.maximum(degree**2 - m**2, 1)
            a = np.sqrt(abs(4 * degree**2 - 1) / denominator)
            b = a * np.sqrt(((degree - 1) ** 2 - m**2) / abs(4 * (degree - 1) ** 2 - 1))
        else:
            a, b = (2 * degree - 1) / (degree - m), (degree + m - 1) / (degree - m)
        if degree:
            diagonal *= -np.sqrt(1 + 0.5 / degree) if is_normalized else 1 - 2 * degree
        column = a.astype(z.dtype) * z[None] * current - b.astype(z.dtype) * previous
        previous, current = current, jnp.where(orders == degree, float(diagonal) * weights, column)
        columns.append(current)
    return jnp.stack(columns, axis=1)


def lpmn_values(m: int, n: int, z: ArrayLike, is_normalized: bool) -> Array:
    """The associated Legendre functions at the vector `z`, indexed [order, degree, point].

    If `is_normalized`, they have the normalization of the spherical harmonics.
    """
    max_order, max_degree, points = _parse_arguments("lpmn_values", m, n, z)
    return _apply_recurrence(_compute_weights(max_order, points), max_degree, points, is_normalized)


def lpmn(m: int, n: int, z: ArrayLike) -> tuple[Array, Array]:
    """The unnormalized `lpmn_values`, and their derivatives with respect to `z`."""
    max_order, max_degree, points = _parse_arguments("lpmn", m, n, z)
    # At z = 1 a weight's derivative is infinite, so the recurrence runs on the polynomial factor.
    ones = jnp.ones_like(points)
    weights, d_weights = jvp(lambda z: _compute_weights(max_order, z)[:, None], [points], [ones])
    factors, d_factors = jvp(
        lambda z: _apply_recurrence(jnp.ones_like(weights[:, 0]), max_degree, z, False),
        [points],
        [ones],
    )
    is_nonzero = np.tri(max_degree + 1, max_order + 1, dtype=bool).T[..., None]
    return factors * weights, jnp.where(is_nonzero, d_factors * weights + factors * d_weights, 0)
