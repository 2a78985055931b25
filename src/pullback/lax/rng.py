"""Raw random bits from an explicit state. Most programs want `pullback.random` instead.

Both generators are from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2,
3" (2011).
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, make_scalar
from pullback.core.dtypes import DTypeLike, uint32, uint64
from pullback.core.errors import make_error, wrap_argument_errors
from pullback.core.narrowing import resolve_dtype
from pullback.core.types import as_shape
from pullback.lax.bits import mulhi, pack_bits
from pullback.lax.operands import describe_argument
from pullback.lax.shapes import stack, unstack
from pullback.primitives.elementwise import Bitcast, convert
from pullback.primitives.shapes import broadcast_to, iota, reshape
from pullback.primitives.slices import take_range
from pullback.primitives.threefry import Threefry

__all__ = ["RandomAlgorithm", "rng_bit_generator"]


class RandomAlgorithm(enum.IntEnum):
    """A generator for `rng_bit_generator`. The default is Philox."""

    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2


def _generate_philox_words(k0: Array, k1: Array, low: Array, high: Array) -> list[Array]:
    """Return the four output words of Philox-4x32-10. The key is also the counter's upper half."""
    a, b, c, d = low, high, k0, k1
    multiplier0, multiplier1 = make_scalar(0xD2511F53, uint32), make_scalar(0xCD9E8D57, uint32)
    for _ in range(10):
        a, b, c, d = (
            mulhi(multiplier1, c) ^ b ^ k0,
            multiplier1 * c,
            mulhi(multiplier0, a) ^ d ^ k1,
            multiplier0 * a,
        )
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [broadcast_to(word, low.shape) for word in (a, b, c, d)]


def _generate_threefry_words(k0: Array, k1: Array, low: Array, high: Array) -> list[Array]:
    packed = Threefry(uint64)(Bitcast(dtypes.key)(pack_bits(stack([k0, k1]), uint64)), low, high)
    return [convert(packed >> 32, uint32), convert(packed, uint32)]


def rng_bit_generator(
    key: ArrayLike,
    shape: Sequence[int],
    dtype: DTypeLike = np.uint32,
    algorithm: RandomAlgorithm = RandomAlgorithm.RNG_DEFAULT,
    *,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """The next state, and random unsigned integers. `key` is a state of four uint32 words.

    The bits are those of JAX on a CPU. Only Threefry's, on several axes, come in another order.
    """
    state, dtype, shape = as_array(key), resolve_dtype(dtype), as_shape(shape)
    if (state.shape, state.dtype) != ((4,), uint32) or dtype.kind != "u":
        message = (
            f"lax.rng_bit_generator takes a u32[4] state to unsigned integers, not to {dtype}."
        )
        raise make_error(TypeError, message, describe_argument(key, "the state"))
    with wrap_argument_errors("lax.rng_bit_generator"):
        is_threefry = RandomAlgorithm(algorithm) == RandomAlgorithm.RNG_THREE_FRY
    generate, words_per_block = (
        (_generate_threefry_words, 2) if is_threefry else (_generate_philox_words, 4)
    )
    size, words_per_element = math.prod(shape), 2 if dtype == uint64 else 1
    block_count = -(-size * words_per_element // words_per_block)
    k0, k1, low, high = unstack(state)

    def advance_counter(increment: Array) -> tuple[Array, Array]:
        new_low = low + convert(increment, uint32)
        carry = convert(new_low < low, uint32)
        if increment.dtype == uint64:
            carry += convert(increment >> 32, uint32)
        return new_low, high + carry

    count_dtype = uint32 if block_count < 2**32 else uint64  # 64-bit vectors are slower.
    words = stack(generate(k0, k1, *advance_counter(iota(block_count, dtype=count_dtype))), axis=1)
    words = take_range(reshape(words, (words.size,)), 0, range(size * words_per_element))
    bits = (
        pack_bits(reshape(words, (size, 2)), uint64)
        if words_per_element == 2
        else convert(words, dtype)
    )
    next_counter = advance_counter(make_scalar(block_count, count_dtype))
    return stack([k0, k1, *next_counter]), reshape(bits, shape)
