"""PRNG key creation and derivation, and raw random bits.

A typed key is one element of a dtype such as `key<fry>`. A raw key, from `PRNGKey`, is its uint32
words. Every function takes either, and one that returns keys returns the kind that it was given.
"""

from typing import Any, NewType, overload

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, is_array_like, make_scalar
from pullback.core.dtypes import DType, DTypeLike, uint32, uint64
from pullback.core.errors import describe_operand, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.settings import active
from pullback.core.types import Shape, as_shape
from pullback.core.user_warnings import warn
from pullback.eager.trace_cache import cache_trace
from pullback.lax.bits import get_unsigned_dtype
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert
from pullback.random.generators import (
    PRNGImpl,
    fold_into_key,
    generate_bits,
    rbg_prng_impl,
    resolve_impl,
    split_key,
    threefry_prng_impl,
    unsafe_rbg_prng_impl,
)

__all__ = [
    "Key", "PRNGKey", "bits", "clone", "fold_in", "key", "key_data", "key_dtype", "key_impl",
    "split", "wrap_key_data",
]  # fmt: skip

Key = NewType("Key", Array)
"""For annotations: an array of keys."""


def key_dtype(impl_spec: Any = None) -> DType:
    """The dtype of the typed keys of a generator: "threefry2x32", "rbg" or "unsafe_rbg"."""
    return resolve_impl(impl_spec).dtype


def _select_impl(impl: Any, dtype: DTypeLike) -> PRNGImpl:
    if impl is not None and dtype is not None:
        message = f"Cannot specify both `impl` and `dtype`, but got {impl!r} and {dtype!r}."
        raise make_error(ValueError, message, fix="Leave out `impl`.")
    return resolve_impl(dtype if impl is None else impl)


def key_impl(keys: ArrayLike) -> str | PRNGImpl:
    """The generator that `keys` are for: its name, unless it is from `define_prng_impl`."""
    impl = resolve_impl(as_keys("key_impl", keys, checks_raw_keys=False).dtype)
    return impl.name if impl in (threefry_prng_impl, rbg_prng_impl, unsafe_rbg_prng_impl) else impl


def _as_integer_scalar(function_name: str, x: Any, role: str) -> Array:
    array = as_array(x, f"random.{function_name}")
    if array.ndim or dtypes.get_kind(array.dtype) not in "iu":
        fix = f"For many at once, use vmap(random.{function_name})." if array.ndim else ""
        raise make_error(
            TypeError,
            f"random.{function_name} needs one integer.",
            describe_operand(x, role),
            fix=fix,
        )
    return array


def _as_seed(function_name: str, seed: Any) -> Array:
    settings, offset = active.settings, active.settings.random_seed_offset
    if not isinstance(seed, (int, np.integer)):
        array = _as_integer_scalar(function_name, seed, "the seed")
        return array + offset if offset else array
    seed_value = int(seed) + offset
    is_signed = settings.narrow_64 and isinstance(seed, int)  # `import jax` reads it as int64.
    if not -(2**63) <= seed_value < (2**63 if is_signed else 2**64):
        range_name = "int64" if is_signed else "64 bits"
        raise make_error(OverflowError, f"The seed {seed_value} does not fit in {range_name}.")
    if not settings.enable_x64 and (settings.narrow_64 or -(2**31) <= seed_value < 0):
        return make_scalar(seed_value % 2**32, uint32)
    return make_scalar(seed_value % 2**64, uint64)


@cache_trace
def _make_typed_key(impl: PRNGImpl, seed: Array) -> Array:
    return impl.wrap(impl.seed(seed))


def key(seed: ArrayLike, *, impl: Any = None, dtype: DTypeLike = None) -> Array:
    """A typed key made from an integer. The same seed gives the same numbers as in JAX.

    Under `import pullback`, a seed of more than 32 bits keeps them all, as with `jax_enable_x64`.

    >>> key_data(key(7)).tolist()
    [0, 7]
    """
    return _make_typed_key(_select_impl(impl, dtype), _as_seed("key", seed))


def PRNGKey(seed: ArrayLike, *, impl: Any = None) -> Array:
    """A raw key made from an integer: `key_data(key(seed))`."""
    return resolve_impl(impl).seed(_as_seed("PRNGKey", seed))


def key_data(keys: ArrayLike) -> Array:
    """The uint32 words of each key, along a new last axis."""
    typed_keys = as_keys("key_data", keys, checks_raw_keys=False)
    return resolve_impl(typed_keys.dtype).unwrap(typed_keys)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: Any = None, dtype: DTypeLike = None) -> Array:
    """The typed keys whose words are `key_bits_array`: the inverse of `key_data`."""
    return as_keys("wrap_key_data", key_bits_array, _select_impl(impl, dtype), False)


def as_keys(
    function_name: str, argument: Any, impl: PRNGImpl | None = None, checks_raw_keys: bool = True
) -> Array:
    """Convert an array of typed keys, or of raw keys of `impl`, to typed keys.

    If `checks_raw_keys`, the setting `legacy_prng_key` applies.
    """
    impl = impl or resolve_impl()
    if is_array_like(argument) and not isinstance(argument, int):
        keys = as_array(argument)
        if dtypes.get_kind(keys.dtype) == "k":
            return keys
        if keys.dtype == uint32 and keys.shape[keys.ndim - len(impl.key_shape) :] == impl.key_shape:
            if checks_raw_keys and (policy := active.settings.legacy_prng_key) != "allow":
                message = (
                    f"random.{function_name} got a raw key, and jax_legacy_prng_key is {policy!r}."
                )
                if policy == "error":
                    raise make_error(ValueError, message, fix="Make keys with random.key(seed).")
                warn(message, UserWarning)
            return impl.wrap(keys)
    if isinstance(argument, (int, np.integer)):
        message = f"random.{function_name} needs a key, but got the integer {argument}."
        fix = f"Make a key from the seed: random.{function_name}(random.key({argument}), ...)."
        raise make_error(TypeError, message, fix=fix)
    fix = f"Make one with random.key(seed). A raw key is a uint32 array of shape {impl.key_shape}."
    raise make_error(
        TypeError,
        f"random.{function_name} needs a key first.",
        describe_operand(argument, "its argument"),
        fix=fix,
    )


def as_single_key(function_name: str, argument: Any) -> Array:
    """Convert a single typed or raw key to a typed key. Raise for a batch of keys."""
    typed_key = as_keys(function_name, argument)
    if typed_key.ndim:
        raise make_error(
            ValueError,
            f"random.{function_name} takes a single key, but got {typed_key.size}.",
            describe_operand(argument, "the keys"),
            fix="Pick one, as in `key, subkey = random.split(key)`, or map over them with vmap.",
        )
    return typed_key


def _match_key_format(original_key: Any, keys: Array) -> Array:
    """Return the typed `keys` in the format of `original_key`: typed or raw."""
    return keys if dtypes.get_kind(as_array(original_key).dtype) == "k" else key_data(keys)


@cache_trace
def split(key: ArrayLike, num: int | Shape = 2) -> Array:
    """`num` new keys, independent of each other. `num` may be a shape."""
    return _match_key_format(key, split_key(as_single_key("split", key), as_shape(num)))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key for each value of the 32-bit integer `data`, such as a step number."""
    typed_key = as_single_key("fold_in", key)
    if isinstance(data, (int, np.integer)):
        data_word: Array = make_scalar(data if isinstance(data, int) else int(data) % 2**32, uint32)
    else:  # As in JAX, a float is truncated.
        data_word = _as_integer_scalar(
            "fold_in", convert(as_array(data, "random.fold_in"), uint32), "data"
        )
    return _match_key_format(key, fold_into_key(typed_key, data_word))


def clone(key: ArrayLike) -> Array:
    """Return `key` unchanged, to mark its reuse as intentional."""
    as_keys("clone", key)
    return as_array(key)


def resolve_sample_dtype(
    function_name: str, dtype: DTypeLike, default: DTypeLike, kinds: str
) -> DType:
    """Resolve a sampler's `dtype` argument, or `default` if it is None. Its kind must be in
    `kinds`.
    """
    resolved = resolve_dtype(default if dtype is None else dtype)
    if dtypes.get_kind(resolved) not in kinds:
        expected = {"u": "an unsigned integer", "i": "an integer", "f": "a floating"}[kinds[0]]
        error_type = TypeError if function_name == "randint" else ValueError  # As in JAX.
        raise make_error(
            error_type, f"random.{function_name} needs {expected} dtype, but got {resolved}."
        )
    return resolved


def generate_bit_streams(key: Array, shape: Shape, dtype: DType, count: int) -> list[Array]:
    """Return `count` independent arrays of random bits. Up to 32 bits, each 64-bit hash supplies
    two.
    """
    if count == 1:
        return [generate_bits(key, shape, dtype)]
    if dtype == uint64:
        return [generate_bits(subkey, shape, dtype) for subkey in split_key(key, (count,))]
    hashes = generate_bit_streams(key, shape, uint64, count // 2)
    return [convert(word, dtype) for packed in hashes for word in (packed >> 32, packed)]


@overload
def bits(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, num_streams: None = None,
    out_sharding: Any = None, order: str | None = None,
) -> Array: ...  # fmt: skip
@overload
def bits(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, num_streams: int,
    out_sharding: Any = None, order: str | None = None,
) -> tuple[Array, ...]: ...  # fmt: skip
def bits(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, num_streams: int | None = None,
    out_sharding: Any = None, order: str | None = None,
) -> Array | tuple[Array, ...]:  # fmt: skip
    """Unsigned integers, all of whose bits are random.

    Given `num_streams`, a tuple of so many independent arrays. `order="unordered"` allows the bits
    to be made in any order, which changes nothing: each depends only on its position.
    """
    dtype = resolve_sample_dtype(
        "bits", dtype, get_unsigned_dtype(dtypes.get_default_dtype(int)), "u"
    )
    require_choice("random.bits", "num_streams", num_streams, (None, 1, 2, 4))
    require_choice("random.bits", "order", order, (None, "unordered"))
    streams = generate_bit_streams(
        as_single_key("bits", key), as_shape(shape), dtype, num_streams or 1
    )
    return streams[0] if num_streams is None else tuple(streams)
