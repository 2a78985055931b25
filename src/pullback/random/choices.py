"""Distributions with finite support: Bernoulli, integers, categories and permutations."""

import math
import operator
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array, make_scalar
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.strictness import allow_rank_promotion
from pullback.core.types import Shape, as_axis, as_shape
from pullback.eager.trace_cache import cache_trace
from pullback.lax.bits import get_unsigned_dtype
from pullback.numpy.validation import require_choice
from pullback.primitives.arithmetic import rem
from pullback.primitives.elementwise import convert, widen_half
from pullback.random.continuous import gumbel
from pullback.random.generators import generate_bits
from pullback.random.keys import as_single_key, resolve_sample_dtype, split
from pullback.random.sampler_base import (
    Sampler,
    get_mantissa_bits,
    infer_sample_dtype,
    prepare_sampler,
    resolve_sample_shape,
)

__all__ = ["bernoulli", "categorical", "choice", "permutation", "rademacher", "randint"]


@cache_trace
def bernoulli(
    key: ArrayLike, p: ArrayLike = 0.5, shape: Shape | None = None, mode: str = "low",
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """True with probability `p`. Mode "high" uses twice the bits, for a `p` below about 1e-5."""
    dtype = as_array(p, "random.bernoulli").dtype
    if dtypes.get_kind(dtype) != "f":
        fix = "The probability comes before the shape: bernoulli(key, 0.5, shape)."
        raise make_error(
            TypeError, "random.bernoulli needs a floating `p`.", describe_operand(p, "p"), fix=fix
        )
    dtype = infer_sample_dtype(p, "bernoulli")
    sampler, [p] = prepare_sampler("bernoulli", key, shape, dtype, p=p)
    require_choice("random.bernoulli", "mode", mode, ("low", "high"))
    if mode == "low":
        return sampler.sample_unit_interval() < p
    coarse, fine = sampler.with_shape(2, *sampler.shape).sample_unit_interval()
    return fine * 2.0 ** -get_mantissa_bits(dtype) < p - coarse


def rademacher(
    key: ArrayLike, shape: Shape = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """1 or -1, with equal probability. The default `dtype` is an integer."""
    dtype = resolve_sample_dtype("rademacher", dtype, int, "ifc")
    return Sampler(as_single_key("rademacher", key), as_shape(shape), dtype).sample_sign()


def _clamp_bound(bound: ArrayLike, dtype: DType) -> tuple[Array, Any]:
    """Return `bound` clamped to the range of `dtype`, and whether it exceeded the maximum."""
    min_value, max_value = int(dtypes.iinfo(dtype).min), int(dtypes.iinfo(dtype).max)
    if isinstance(bound, (int, np.integer)):
        return make_scalar(min(max(int(bound), min_value), max_value), dtype), bool(
            bound > max_value
        )
    x = as_array(bound, "random.randint")
    x = x if dtypes.get_kind(x.dtype) in "iu" else convert(x, dtypes.get_default_dtype(int))
    limits = dtypes.iinfo(x.dtype)
    min_value, max_value = max(min_value, limits.min), min(max_value, limits.max)
    return convert(jnp.clip(x, min_value, max_value), dtype), x > max_value


@allow_rank_promotion
def randint(
    key: ArrayLike, shape: Shape, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike = None,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Uniform integers in [minval, maxval), or `minval` if there are none.

    As in JAX, they have a small modulo bias if the range is close to that of `dtype`.
    """
    dtype = resolve_sample_dtype("randint", dtype, int, "iu")
    (low, _), (high, exceeds_max) = _clamp_bound(minval, dtype), _clamp_bound(maxval, dtype)
    shape = resolve_sample_shape("randint", shape, minval=low.shape, maxval=high.shape)
    word_dtype = get_unsigned_dtype(dtype) if dtype.itemsize == 8 else dtypes.uint32
    start = convert(low, word_dtype)
    # The whole range of a word wraps to a span of 0, and a remainder by 0 changes nothing.
    span = jnp.where(high > low, convert(high, word_dtype) - start + exceeds_max, 1)
    upper, lower = (
        generate_bits(k, shape, word_dtype) for k in split(as_single_key("randint", key))
    )
    half = rem(make_scalar(2 ** (4 * word_dtype.itemsize), word_dtype), span)
    weight = rem(half * half, span)  # The weight of the upper word, modulo `span`.
    return convert(start + rem(rem(upper, span) * weight + rem(lower, span), span), dtype)


@cache_trace
def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Shape | None = None,
    replace: bool = True, mode: str | None = None, *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """Indices along `axis`, with the probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`. Unless `replace`, the samples from one
    distribution all differ.
    """
    typed_key, scores = as_single_key("categorical", key), as_array(logits, "random.categorical")
    dtype, axis = infer_sample_dtype(scores, "categorical"), as_axis(axis, scores.ndim)
    scores = widen_half(scores)
    class_count, batch_shape = scores.shape[axis], scores.shape[:axis] + scores.shape[axis + 1 :]
    shape = resolve_sample_shape("categorical", shape, logits=batch_shape)
    sample_rank = len(shape) - len(batch_shape)
    if replace:  # The Gumbel-max trick.
        noise = gumbel(
            typed_key,
            (*shape[: sample_rank + axis], class_count, *shape[sample_rank + axis :]),
            dtype,
            mode,
        )
        return jnp.argmax(noise + jnp.broadcast_to(scores, noise.shape), sample_rank + axis)
    count = math.prod(shape[:sample_rank])
    _check_sample_count("categorical", count, class_count)
    noise = gumbel(
        typed_key,
        (*shape[sample_rank:][:axis], class_count, *shape[sample_rank + axis :]),
        dtype,
        mode,
    )
    top_indices = lax.top_k(jnp.moveaxis(noise + scores, axis, -1), count)[1]
    return jnp.reshape(jnp.moveaxis(top_indices, -1, 0), shape)


def _check_sample_count(function_name: str, count: int, population_size: int) -> None:
    if count > population_size:
        message = (
            f"random.{function_name} cannot take {count} different things from {population_size}."
        )
        raise make_error(ValueError, message, fix="Take fewer, or allow repeats with replace=True.")


def _shuffle_along_axis(key: Array, x: Array, axis: int) -> Array:
    """Sort `x` by random keys, for enough rounds that a collision in every round is unlikely."""
    for _ in range(math.ceil(3 * math.log(max(1, x.size)) / math.log(2**32 - 1))):
        key, subkey = split(key)
        x = lax.sort_key_val(generate_bits(subkey, x.shape, dtypes.uint32), x, axis)[1]
    return x


def _parse_population(function_name: str, x: Any, axis: int) -> tuple[Array | None, int]:
    """Return the array to sample from, or None if `x` is an integer, and the population size."""
    array = as_array(x, f"random.{function_name}")
    if array.ndim:
        return array, array.shape[as_axis(axis, array.ndim)]
    if dtypes.get_kind(array.dtype) not in "iu":
        raise make_error(
            TypeError,
            f"random.{function_name} needs an integer or an array.",
            describe_operand(x, "it"),
        )
    return None, max(0, operator.index(x))


def permutation(
    key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False,
    *, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """`x` in a random order along `axis`. An integer stands for `arange(x)`.

    If `independent`, each 1-D slice along `axis` is shuffled independently.
    """
    typed_key, (array, size) = (
        as_single_key("permutation", key),
        _parse_population("permutation", x, axis),
    )
    if array is not None and independent:
        return _shuffle_along_axis(typed_key, array, as_axis(axis, array.ndim))
    order = _shuffle_along_axis(
        typed_key, jnp.arange(size), as_axis(axis, 1) if array is None else 0
    )
    return order if array is None else jnp.take(array, order, axis, mode="clip")


def choice(
    key: ArrayLike, a: ArrayLike, shape: Shape = (), replace: bool = True,
    p: ArrayLike | None = None, axis: int = 0, mode: str | None = None,
) -> Array:  # fmt: skip
    """Entries of `a` along `axis`, in proportion to `p`. An integer stands for `arange(a)`."""
    typed_key, shape = as_single_key("choice", key), as_shape(shape)
    (array, size), count = _parse_population("choice", a, axis), math.prod(shape)
    if count and not size:
        raise make_error(
            ValueError, "random.choice has nothing to choose from.", describe_operand(a, "a")
        )
    if not replace:
        _check_sample_count("choice", count, size)
    if not count:
        indices = jnp.zeros(shape, int)
    elif p is not None:
        indices = convert(
            _sample_weighted_indices(typed_key, shape, replace, p, size, mode),
            dtypes.get_default_dtype(int),
        )
    else:
        indices = (
            randint(typed_key, shape, 0, size) if replace else permutation(typed_key, size)[:count]
        )
    indices = jnp.reshape(indices, shape)
    return indices if array is None else jnp.take(array, indices, axis, mode="clip")


def _sample_weighted_indices(
    key: Array, shape: Shape, replace: bool, p: ArrayLike, size: int, mode: str | None
) -> Array:
    weights = convert(as_array(p, "random.choice"), infer_sample_dtype(p, "choice"))
    if weights.shape != (size,):
        message = f"random.choice needs one probability for each of its {size} entries."
        raise make_error(ValueError, message, describe_operand(p, "p"))
    if not replace:
        return categorical(key, jnp.log(weights), shape=shape, replace=False, mode=mode)
    cumulative_weights = jnp.cumsum(weights)
    return jnp.searchsorted(
        cumulative_weights,
        cumulative_weights[-1] * (1 - Sampler(key, shape, weights.dtype).sample_unit_interval()),
    )
