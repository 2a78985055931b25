"""The generators behind keys: Threefry, which is the default, the two `rbg`s, and a user's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.dtypes import DType, ExtendedDType, uint32, uint64
from pullback.core.errors import make_error
from pullback.core.settings import active
from pullback.core.types import Shape, as_shape
from pullback.eager.trace_cache import StaticArgument, cache_trace
from pullback.lax.rng import rng_bit_generator
from pullback.primitives.elementwise import convert
from pullback.primitives.key_words import join_key_words, split_key_words
from pullback.primitives.shapes import reshape
from pullback.primitives.slices import concatenate, take_range
from pullback.primitives.threefry import Threefry, hash_positions

_MAX_KEY_WORDS = 4


@dataclass(frozen=True, eq=False)
class PRNGImpl(StaticArgument):
    """A generator, as functions of raw keys: uint32 arrays of `key_shape`."""

    key_shape: Shape
    seed: Callable[[Array], Array]
    split: Callable[[Array, Shape], Array]
    random_bits: Callable[[Array, int, Shape], Array]
    fold_in: Callable[[Array, Array], Array]
    name: str
    dtype: DType = field(repr=False)

    def wrap(self, data: Array) -> Array:
        """Return the typed keys whose raw keys are the trailing axes of `data`."""
        shape, count = data.shape[: data.ndim - len(self.key_shape)], math.prod(self.key_shape)
        data = reshape(data, (*shape, count))
        words = [take_range(data, len(shape), range(i, i + 1)) for i in range(count)]
        return reshape(join_key_words(words, self.dtype), shape)

    def unwrap(self, keys: Array) -> Array:
        """Return the raw keys of the typed `keys`."""
        words = split_key_words(keys)[: math.prod(self.key_shape)]
        return reshape(stack_words(words), keys.shape + self.key_shape)

    def __repr__(self) -> str:
        return f"PRNGSpec({self.name!r})"


class _KeyDType(ExtendedDType):
    """The dtype of the typed keys of `impl`."""

    impl: PRNGImpl

    def __reduce__(self) -> Any:
        return _find_key_dtype, (self.impl.name,)


_impls_by_name: dict[str, PRNGImpl] = {}


def stack_words(words: list[Array]) -> Array:
    return concatenate([reshape(word, (*word.shape, 1)) for word in words], words[0].ndim)


def define_prng_impl(
    *, key_shape: Shape, seed: Callable[[Array], Array], split: Callable[[Array, Shape], Array],
    random_bits: Callable[[Array, int, Shape], Array], fold_in: Callable[[Array, Array], Array],
    name: str = "<unnamed>", tag: str = "?",
) -> PRNGImpl:  # fmt: skip
    """Return a generator for the `impl` of `random.key`. Its keys have at most four words."""
    if not 0 < (word_count := math.prod(key_shape := as_shape(key_shape))) <= _MAX_KEY_WORDS:
        message = f"key_shape must have 1 to {_MAX_KEY_WORDS} elements, but is {key_shape}."
        raise make_error(NotImplementedError, message)
    storage = uint64 if word_count <= 2 else dtypes.uint64_pair
    dtype = _KeyDType(f"key<{tag}>", dtypes.prng_key, storage, "k", key_shape)
    dtype.impl = PRNGImpl(key_shape, seed, split, random_bits, fold_in, name, cast(DType, dtype))
    _impls_by_name.setdefault(name, dtype.impl)
    return dtype.impl


def resolve_impl(spec: Any = None) -> PRNGImpl:
    """Return the generator that `spec` is, names or is the key dtype of. None is the default."""
    if isinstance(spec, PRNGImpl):
        return spec
    if isinstance(spec, ExtendedDType):
        return spec.impl if isinstance(spec, _KeyDType) else threefry_prng_impl
    name = active.settings.default_prng_impl if spec is None else spec
    if not isinstance(name, str) or name not in _impls_by_name:
        message = f"pullback has no random generator {spec!r}."
        fix = f"Choose from {', '.join(_impls_by_name)}."
        raise make_error(ValueError if isinstance(name, str) else TypeError, message, fix=fix)
    return _impls_by_name[name]


def _find_key_dtype(name: str) -> DType:
    return resolve_impl(name).dtype


def split_key(key: Array, shape: Shape) -> Array:
    """Return independent typed keys of `shape`, from the typed `key`."""
    if (impl := resolve_impl(key.dtype)) is threefry_prng_impl:
        return hash_positions(key, shape, dtypes.key)
    return impl.wrap(impl.split(impl.unwrap(key), shape))


def fold_into_key(key: Array, word: Array) -> Array:
    """Return the typed key that is derived from the typed `key` and the uint32 `word`."""
    if (impl := resolve_impl(key.dtype)) is threefry_prng_impl:
        return Threefry(dtypes.key)(key, make_scalar(0, uint32), word)
    return impl.wrap(impl.fold_in(impl.unwrap(key), word))


def generate_bits(key: Array, shape: Shape, dtype: DType) -> Array:
    """Return random unsigned integers of `shape` and `dtype`, from the typed `key`."""
    if (impl := resolve_impl(key.dtype)) is threefry_prng_impl:
        return convert(hash_positions(key, shape, uint64 if dtype == uint64 else uint32), dtype)
    return convert(impl.random_bits(impl.unwrap(key), 8 * dtype.itemsize, shape), dtype)


@cache_trace
def _seed_threefry(seed: Array) -> Array:
    high = convert(seed >> 32, uint32) if seed.dtype.itemsize == 8 else make_scalar(0, uint32)
    return stack_words([high, convert(seed, uint32)])


def _adapt_to_raw_keys(derive: Callable[[Array, Any], Array]) -> Callable[[Array, Any], Array]:
    """Convert `derive`, from a typed Threefry key to such keys, to a function of raw keys."""
    return lambda key, x: threefry_prng_impl.unwrap(derive(threefry_prng_impl.wrap(key), x))


def _generate_threefry_bits(key: Array, bit_width: int, shape: Shape) -> Array:
    dtype = dtypes.parse_dtype(f"uint{bit_width}")
    return generate_bits(threefry_prng_impl.wrap(key), shape, dtype)


threefry_prng_impl: PRNGImpl = PRNGImpl(
    (2,), _seed_threefry, _adapt_to_raw_keys(split_key), _generate_threefry_bits,
    _adapt_to_raw_keys(fold_into_key), "threefry2x32", dtypes.key,
)  # fmt: skip
_impls_by_name[threefry_prng_impl.name] = threefry_prng_impl


def _seed_rbg(seed: Array) -> Array:
    return concatenate([_seed_threefry(seed)] * 2, 0)


def _generate_rbg_bits(key: Array, bit_width: int, shape: Shape) -> Array:
    return rng_bit_generator(key, shape, f"uint{bit_width}")[1]


def _apply_to_halves(derive: Callable[[Array, Any], Array]) -> Callable[[Array, Any], Array]:
    """Derive each half of a raw `rbg` key from that half alone, as a raw Threefry key."""

    def derive_keys(key: Array, x: Any) -> Array:
        first, second = derive(key[:2], x), derive(key[2:], x)
        return concatenate([first, second], first.ndim - 1)

    return derive_keys


_UNSAFE_RBG_STRIDE = 10
"""`unsafe_rbg` takes one of every so many blocks of the generator's output as a key."""


def _split_unsafe_rbg(key: Array, shape: Shape) -> Array:
    blocks = _generate_rbg_bits(key, 32, (_UNSAFE_RBG_STRIDE * math.prod(shape), 4))
    return reshape(blocks[::_UNSAFE_RBG_STRIDE], (*shape, 4))


def _fold_into_unsafe_rbg(key: Array, word: Array) -> Array:
    return key ^ _generate_rbg_bits(_seed_rbg(word), 32, (_UNSAFE_RBG_STRIDE, 4))[-1]


rbg_prng_impl = define_prng_impl(
    key_shape=(4,), seed=_seed_rbg, split=_apply_to_halves(threefry_prng_impl.split),
    random_bits=_generate_rbg_bits, fold_in=_apply_to_halves(threefry_prng_impl.fold_in),
    name="rbg", tag="rbg",
)  # fmt: skip
unsafe_rbg_prng_impl = define_prng_impl(
    key_shape=(4,), seed=_seed_rbg, split=_split_unsafe_rbg, random_bits=_generate_rbg_bits,
    fold_in=_fold_into_unsafe_rbg, name="unsafe_rbg", tag="urbg",
)  # fmt: skip
