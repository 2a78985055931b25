"""Threefry-2x32, the keyed hash from which all random numbers come.

From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values, make_scalar
from pullback.core.dtypes import DType, uint32, uint64
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType, Shape
from pullback.primitives.elementwise import Bitcast, Pointwise, convert
from pullback.primitives.key_words import split_key_words
from pullback.primitives.shapes import iota, reshape

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_MAX_PYTHON_ELEMENTS = 8
"""Up to this size, Python integers are faster than the roughly 100 NumPy calls of a hash."""


def _apply_rounds(
    k0: Any, k1: Any, x0: Any, x1: Any, wrap: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """Apply the 20 rounds to any type of unsigned integer. `wrap` truncates a value to 32 bits."""
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    x0, x1 = wrap(x0 + k0), wrap(x1 + k1)
    for step in range(1, 6):
        for distance in _ROTATIONS[(step - 1) % 2]:
            x0 = wrap(x0 + x1)
            x1 = wrap(x1 << distance | x1 >> 32 - distance) ^ x0
        x0, x1 = wrap(x0 + schedule[step % 3]), wrap(x1 + (schedule[(step + 1) % 3] + step))
    return x0, x1


@frozen
class Threefry(Pointwise):
    """Operands (key, high, low): the hash of a counter's two uint32 words, as one `dtype`.

    The hash has two words. A key or a uint64 holds both, and a uint32 is their exclusive or.
    """

    dtype: DType
    is_always_exact = True

    def abstract_eval(self, key: ArrayType, high: ArrayType, low: ArrayType) -> ArrayType:
        assert key.dtype is dtypes.key and high.dtype == low.dtype == uint32
        return ArrayType(self.get_broadcast_shape([key, high, low]), self.dtype)

    def impl(self, key: Values, high: Values, low: Values) -> Any:
        broadcast = np.broadcast(key, high, low)
        if broadcast.size <= _MAX_PYTHON_ELEMENTS:
            wrap = (2**32 - 1).__and__
            counters = [map(int, element) for element in broadcast]
            hashes = [_apply_rounds(wrap(k), k >> 32, hi, lo, wrap) for k, hi, lo in counters]
            joined = [self._join_words(*words, int) for words in hashes]
            return np.array(joined, dtypes.get_storage_dtype(self.dtype)).reshape(broadcast.shape)
        words = _apply_rounds(
            key.astype(uint32), (key >> 32).astype(uint32), high, low, lambda x: x
        )
        return self._join_words(*words, lambda x: x.astype(uint64))

    def decompose(self, key: Array, high: Array, low: Array) -> Array:
        k0, k1 = split_key_words(key)
        words = _apply_rounds(k0, k1, high, low, lambda x: x)
        joined: Array = self._join_words(*words, lambda x: convert(x, uint64))
        return Bitcast(self.dtype)(joined) if self.dtype is dtypes.key else joined

    def _join_words(self, first: Any, second: Any, widen: Callable[[Any], Any]) -> Any:
        if self.dtype is dtypes.key:
            return widen(second) << 32 | widen(first)
        return first ^ second if self.dtype == uint32 else widen(first) << 32 | widen(second)


def hash_positions(key: Array, shape: Shape, dtype: DType) -> Array:
    """Return the hash under `key` of each element's row-major index in `shape`."""
    size = math.prod(shape)
    if size <= 2**32:  # The high word is constant, so compiled code needs no 64-bit vectors.
        high, low = make_scalar(0, uint32), reshape(iota(size, dtype=uint32), shape)
        return Threefry(dtype)(key, high, low)
    indices = reshape(iota(size, dtype=uint64), shape)
    return Threefry(dtype)(key, convert(indices >> 32, uint32), convert(indices, uint32))
