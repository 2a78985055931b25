"""Multilinear interpolation between the corners of a grid cell."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback.core.array import Array


def sum_weighted_corners(
    neighbors: Sequence[Sequence[tuple[Array, Any]]],
    get_value: Callable[[tuple[Array, ...]], Array],
    value_ndim: int = 0,
) -> Array:
    """Return the sum of `get_value(indices)` over the corners, each times its weights' product.

    `neighbors` has the (index, weight) pairs of each axis. A value has `value_ndim` trailing axes
    that the weights lack.
    """
    expand_index = (..., *[None] * value_ndim)
    terms = [
        get_value(tuple(index for index, _ in corner))
        * jnp.asarray(math.prod(weight for _, weight in corner))[expand_index]
        for corner in itertools.product(*neighbors)
    ]
    return functools.reduce(jnp.add, terms)
