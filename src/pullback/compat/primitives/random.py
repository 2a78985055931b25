"""Primitives that generate random numbers."""

from typing import Any

import numpy as np

from pullback import lax, random
from pullback.compat.primitives.base import define_from_module, define_primitive
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import make_error
from pullback.core.types import Shape, ShapeDtypeStruct, broadcast_shapes
from pullback.lax.operands import as_same_dtype
from pullback.primitives.key_words import join_key_words, split_key_words
from pullback.primitives.shapes import broadcast_to
from pullback.primitives.threefry import Threefry
from pullback.transforms.arguments import Function
from pullback.transforms.callbacks import io_callback
from pullback.transforms.vmap import vmap


def _map_elements(f: Function, *args: Array) -> Any:
    """Apply `f`, a function of scalars, to each element of the broadcast `args`."""
    shape = broadcast_shapes(*[x.shape for x in args])
    assert shape is not None
    for _ in shape:
        f = vmap(f)
    return f(*[broadcast_to(x, shape) for x in args])


def _apply_random_bits(keys: Array, *, bit_width: int, shape: Shape, num_streams: int = 1) -> Any:
    if num_streams != 1:
        message = f"random_bits_p supports only num_streams=1, but got {num_streams}."
        raise make_error(NotImplementedError, message)
    return [_map_elements(lambda key: random.bits(key, shape, f"uint{bit_width}"), keys)]


def _apply_random_gamma(keys: Array, a: Array, *, log_space: bool) -> Any:
    sample = random.loggamma if log_space else random.gamma
    return _map_elements(lambda key, a: sample(key, a, dtype=a.dtype), keys, a)


def rng_uniform(a: ArrayLike, b: ArrayLike, shape: Shape) -> Array:
    """Sample [a, b) with a new, unpredictable key on each execution."""
    low, high = as_same_dtype("rng_uniform", a, b)
    draw_seed = lambda: np.random.default_rng().integers(2**32, size=2, dtype=np.uint32)
    key = random.wrap_key_data(io_callback(draw_seed, ShapeDtypeStruct((2,), np.uint32)))
    if dtypes.is_inexact(low.dtype):
        return random.uniform(key, shape, low.dtype, low, high)
    return random.randint(key, shape, low, high, low.dtype)


def _apply_threefry(first: Array, second: Array, high: Array, low: Array) -> Any:
    return split_key_words(Threefry(dtypes.key)(join_key_words([first, second]), high, low))


define_from_module(lax, "rng_bit_generator", multiple_results=True)
define_primitive("random_bits", _apply_random_bits, multiple_results=True)
define_primitive("random_fold_in", lambda keys, data: _map_elements(random.fold_in, keys, data))
define_primitive("random_gamma", _apply_random_gamma)
define_primitive(
    "random_seed", lambda seeds, *, impl: _map_elements(lambda x: random.key(x, impl=impl), seeds)
)
define_primitive(
    "random_split", lambda keys, *, shape: _map_elements(lambda x: random.split(x, shape), keys)
)
define_primitive("rng_uniform", rng_uniform)
define_primitive("threefry2x32", _apply_threefry, multiple_results=True)
