"""Interpolation on a grid."""

import math
from collections.abc import Sequence
from typing import Any

import pullback.numpy as jnp
from pullback.core import tree
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.validation import allow_implicit_promotion, require_choice
from pullback.primitives.checks import check_value
from pullback.scipy.multilinear import sum_weighted_corners

__all__ = ["RegularGridInterpolator"]

_CLASS_NAME = "RegularGridInterpolator"


class RegularGridInterpolator:
    """Interpolates `values` on the grid whose ascending coordinates are `points`.

    Outside the grid it raises if `bounds_error`, or returns `fill_value`; None extrapolates.
    """

    def __init__(
        self, points: Sequence[ArrayLike], values: ArrayLike, method: str = "linear",
        bounds_error: bool = False, fill_value: ArrayLike | None = math.nan,
    ) -> None:  # fmt: skip
        require_choice(_CLASS_NAME, "method", method, ("linear", "nearest"))
        self.grid = tuple(as_inexact_array(_CLASS_NAME, p) for p in points)
        self.values, self.fill_value = as_inexact_array(_CLASS_NAME, values), fill_value
        self.method, self.bounds_error = method, bounds_error
        if [p.shape for p in self.grid] != [(n,) for n in self.values.shape[: len(self.grid)]]:
            details = [describe_operand(p, f"coordinates {i + 1}") for i, p in enumerate(self.grid)]
            message = "The first axes of the values must match the vectors of coordinates."
            raise make_error(
                ValueError, message, describe_operand(self.values, "the values"), *details
            )

    @allow_implicit_promotion
    def __call__(self, xi: Any, method: str | None = None) -> Array:
        """The values at points whose coordinates are the last axis of `xi`, or a tuple."""
        require_choice(
            _CLASS_NAME, "method", method := method or self.method, ("linear", "nearest")
        )
        coordinates = self._split_coordinates(xi)
        value_ndim = self.values.ndim - len(self.grid)
        neighbors = [_get_indices_and_weights(p, x, method) for p, x in zip(self.grid, coordinates)]
        y = sum_weighted_corners(
            neighbors, lambda i: self.values.at[i].get(mode="clip"), value_ndim
        )
        for axis, (p, x) in enumerate(zip(self.grid, coordinates)):
            is_outside = (x < p[0]) | (x > p[-1])
            if self.bounds_error:
                message = f"The coordinate {{}} is outside the grid along axis {axis}."
                fix = "Pass bounds_error=False to fill or extrapolate."
                y = check_value(y, is_outside, x, error_type=ValueError, message=message, fix=fix)
            elif self.fill_value is not None:
                y = jnp.where(is_outside[..., *[None] * value_ndim], self.fill_value, y)
        return y

    def _split_coordinates(self, xi: Any) -> Sequence[Array]:
        if isinstance(xi, tuple) and len(xi) > 1:
            xi = jnp.stack(jnp.broadcast_arrays(*xi), -1)
        x = jnp.asarray(xi[0] if isinstance(xi, tuple) else xi)
        if x.ndim == 1 and x.size % len(self.grid) == 0:
            x = x.reshape(-1, len(self.grid))
        if x.shape[-1:] != (len(self.grid),):
            message = f"Each point needs {len(self.grid)} coordinates, along the last axis."
            raise make_error(ValueError, message, describe_operand(x, "the points"))
        return jnp.unstack(x, axis=-1)


def _get_indices_and_weights(points: Array, x: Array, method: str) -> list[tuple[Array, Any]]:
    """Return the indices into `points` that contribute at `x`, with their weights."""
    lower_index = jnp.maximum(jnp.minimum(jnp.searchsorted(points, x), len(points) - 1) - 1, 0)
    if len(points) == 1:
        return [(lower_index, 1)]
    start, end = (points.at[i].get(mode="clip") for i in (lower_index, lower_index + 1))
    fraction = (x - start) / (end - start)
    if method == "nearest":
        return [(lower_index + (fraction > 0.5), 1)]
    return [(lower_index, 1 - fraction), (lower_index + 1, fraction)]


def _flatten_interpolator(f: RegularGridInterpolator) -> tuple[Any, Any]:
    return (f.grid, f.values, f.fill_value), (f.method, f.bounds_error)


def _unflatten_interpolator(options: Any, children: Any) -> RegularGridInterpolator:
    f = object.__new__(RegularGridInterpolator)  # The children need not be arrays.
    (f.grid, f.values, f.fill_value), (f.method, f.bounds_error) = children, options
    return f


tree.register(
    RegularGridInterpolator, tree.NodeType(_flatten_interpolator, _unflatten_interpolator)
)
