"""Interpolation of an array at fractional coordinates."""

from collections.abc import Callable, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.eager import trace_cache
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.validation import allow_implicit_promotion
from pullback.scipy.multilinear import sum_weighted_corners

__all__ = ["map_coordinates"]


def _mirror_index(i: Array, n: int) -> Array:
    return abs((i + n - 1) % max(2 * n - 2, 1) - (n - 1))


# For each boundary mode, maps the index `i` into `range(n)`.
_MODES: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda i, n: jnp.clip(i, 0, n - 1),
    "nearest": lambda i, n: jnp.clip(i, 0, n - 1),
    "wrap": lambda i, n: i % n,
    "mirror": _mirror_index,
    "reflect": lambda i, n: _mirror_index(2 * i + 1, 2 * n + 1) // 2,
}


def _get_indices_and_weights(coordinate: Array, order: int) -> list[tuple[Array, Any]]:
    """Return the indices that contribute at `coordinate`, with their weights."""
    if order == 0:
        return [(lax.round(coordinate).astype(dtypes.int32), 1)]
    lower = jnp.floor(coordinate)
    lower_index, fraction = lower.astype(dtypes.int32), coordinate - lower
    return [(lower_index, 1 - fraction), (lower_index + 1, fraction)]


@allow_implicit_promotion
def map_coordinates(
    input: ArrayLike, coordinates: Array | Sequence[ArrayLike], order: int, mode: str = "constant",
    cval: ArrayLike = 0.0,
) -> Array:  # fmt: skip
    """Interpolate `input` at `coordinates`, one array per axis. `order` is 0 (nearest) or 1.

    As in JAX, "constant" and "wrap" are SciPy's "grid-constant" and "grid-wrap".
    """
    x = jnp.asarray(input)
    if not isinstance(coordinates, Sequence):
        coordinates = as_array(coordinates, "map_coordinates")
    if len(coordinates) != x.ndim:
        message = f"map_coordinates needs coordinates for {x.ndim} axes, not {len(coordinates)}."
        raise make_error(ValueError, message, describe_operand(x, "the input"))
    if order not in (0, 1) or mode not in _MODES:
        message = f"map_coordinates does not take order={order} with mode={mode!r}."
        fix = f"The order can be 0 or 1, and the mode {', '.join(map(repr, _MODES))}."
        raise make_error(NotImplementedError, message, fix=fix)
    neighbors = [
        _get_indices_and_weights(as_inexact_array("map_coordinates", jnp.asarray(c)), order)
        for c in coordinates
    ]

    def get_value(raw_indices: tuple[Array, ...]) -> Array:
        indices = tuple(map(_MODES[mode], raw_indices, x.shape))
        value: Array = x.at[indices].get(mode="clip")
        if mode == "constant":
            for raw_index, bounded_index in zip(raw_indices, indices):
                value = jnp.where(raw_index == bounded_index, value, jnp.asarray(cval, x.dtype))
        return value

    total = sum_weighted_corners(neighbors, get_value)
    if order and not dtypes.is_inexact(x.dtype):
        total = lax.round(total)
    return jnp.astype(total, x.dtype)


trace_cache.cache_module_traces(__name__)
