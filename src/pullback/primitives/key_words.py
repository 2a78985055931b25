"""Conversions between keys of up to four 32-bit words and those words."""

from collections.abc import Sequence

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values, make_scalar
from pullback.core.dtypes import DType, uint32, uint64
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType
from pullback.expr import scalar_ops
from pullback.expr.nodes import Expr
from pullback.primitives.elementwise import Bitcast, Pointwise, convert


@frozen
class JoinHalves(Pointwise):
    """The 128-bit key of `dtype` whose halves are the two uint64 operands."""

    dtype: DType
    is_always_exact = True

    def abstract_eval(self, low: ArrayType, high: ArrayType) -> ArrayType:
        return ArrayType(self.get_broadcast_shape([low, high]), self.dtype)

    def impl(self, low: Values, high: Values) -> Values:
        return np.stack(np.broadcast_arrays(low, high), -1).view(dtypes.uint64_pair)[..., 0]

    def lower_element(self, low: Expr, high: Expr) -> Expr:
        return scalar_ops.apply("complex", low, high, dtype=self.dtype)


@frozen
class GetHalf(Pointwise):
    """The half `index` of a 128-bit key, as a uint64."""

    index: int
    is_always_exact = True

    def abstract_eval(self, key: ArrayType) -> ArrayType:
        return key.with_dtype(uint64)

    def impl(self, key: Values) -> Values:
        return key[dtypes.PAIR_FIELDS[self.index]].copy()

    def lower_element(self, key: Expr) -> Expr:
        return scalar_ops.get_complex_part(dtypes.PAIR_FIELDS[self.index], key)


def split_key_words(key: Array) -> list[Array]:
    """Return the uint32 words of each element of `key`: two, or four if it has 128 bits."""
    is_wide = key.dtype.itemsize > 8
    halves = [GetHalf(0)(key), GetHalf(1)(key)] if is_wide else [Bitcast(uint64)(key)]
    return [word for x in halves for word in (convert(x, uint32), convert(x >> 32, uint32))]


def join_key_words(words: Sequence[Array], dtype: DType = dtypes.key) -> Array:
    """Return the keys of `dtype` with `words`, padded with zeros. It inverts `split_key_words`."""
    words = [*words, *[make_scalar(0, uint32)] * (dtype.itemsize // 4 - len(words))]
    pairs = zip(words[::2], words[1::2])
    halves = [convert(high, uint64) << 32 | convert(low, uint64) for low, high in pairs]
    return JoinHalves(dtype)(*halves) if dtype.itemsize > 8 else Bitcast(dtype)(*halves)
