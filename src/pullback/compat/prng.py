"""`jax.extend.random`: the Threefry hash, and keys from an explicit generator."""

from typing import Any

import pullback.numpy as jnp
from pullback import random
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import uint32, uint64
from pullback.core.errors import make_error
from pullback.primitives.elementwise import convert
from pullback.primitives.key_words import join_key_words
from pullback.primitives.threefry import Threefry
from pullback.random.generators import (
    define_prng_impl,
    rbg_prng_impl,
    threefry_prng_impl,
    unsafe_rbg_prng_impl,
)
from pullback.transforms.vmap import vmap

__all__ = [
    "define_prng_impl", "random_seed", "rbg_prng_impl", "seed_with_impl", "threefry_2x32",
    "threefry_prng_impl", "unsafe_rbg_prng_impl",
]  # fmt: skip


def seed_with_impl(impl: Any, seed: ArrayLike) -> Array:
    """Return a key of the generator `impl` for each element of `seed`."""
    if not jnp.ndim(seed):
        return random.key(seed, impl=impl)
    keys: Array = vmap(lambda item: seed_with_impl(impl, item))(seed)
    return keys


def random_seed(seeds: ArrayLike, impl: Any) -> Array:
    return seed_with_impl(impl, seeds)


def threefry_2x32(keypair: Any, count: ArrayLike) -> Array:
    """Hash the words of `count` in pairs: one from its first half, and one from its second."""
    first, second, counters = map(jnp.asarray, (*keypair, count))
    if not first.dtype == second.dtype == counters.dtype == uint32:
        message = f"threefry_2x32 needs uint32, but got {first.dtype} and {counters.dtype}."
        raise make_error(TypeError, message)
    high, low = jnp.pad(counters.ravel(), (0, counters.size % 2)).reshape(2, -1)
    hashes = Threefry(uint64)(join_key_words([first, second]), high, low)
    words = jnp.concatenate([convert(hashes >> 32, uint32), convert(hashes, uint32)])
    return jnp.reshape(words[: counters.size], counters.shape)
