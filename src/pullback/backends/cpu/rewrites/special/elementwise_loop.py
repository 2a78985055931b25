"""Vectorization of a scalar function, which may contain loops, over array elements."""

import math
from collections.abc import Callable

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.primitive import Axis
from pullback.core.types import broadcast_shapes
from pullback.interpreters.batching import batch
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import broadcast_to, move_batch_to_front, reshape


def map_elements(f: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Apply `f`, a function of float64 scalars, to each element of the broadcast `args`."""
    shape = broadcast_shapes(*[x.shape for x in args])
    assert shape is not None
    axis = Axis(math.prod(shape))
    flat_args = [
        reshape(broadcast_to(convert(x, dtypes.float64), shape), [axis.size]) for x in args
    ]
    results, batch_dims = batch(f, axis, flat_args, [0] * len(flat_args))
    return [
        reshape(move_batch_to_front(axis, y, dim), shape) for y, dim in zip(results, batch_dims)
    ]
