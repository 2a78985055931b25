"""Argument validation and uniform sampling, shared by all distributions."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array, make_scalar
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.settings import active
from pullback.core.tuples import replace_item
from pullback.core.types import Shape, as_shape, broadcast_shapes, format_shape
from pullback.lax.bits import get_unsigned_dtype
from pullback.numpy.validation import require_choice
from pullback.primitives.arithmetic import maximum
from pullback.primitives.elementwise import Bitcast, convert, stop_gradient, where
from pullback.primitives.promotion import require_real
from pullback.primitives.transcendental import erf_inv, log1p
from pullback.random.generators import generate_bits, split_key
from pullback.random.keys import (
    as_single_key,
    generate_bit_streams,
    resolve_sample_dtype,
)


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Emulate a float64 FMA: `a * b + c` plus both rounding errors (Dekker's product, Knuth's
    sum).
    """

    def split_mantissa(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        head = scaled - (scaled - x)
        return head, x - head

    (a1, a2), (b1, b2), product = split_mantissa(a), split_mantissa(b), a * b
    total = product + c
    part = total - product
    rounding_error = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    rounding_error = stop_gradient(rounding_error + ((product - (total - part)) + (c - part)))
    # NaN if a split overflowed.
    return total + where(rounding_error == rounding_error, rounding_error, 0)


@dataclass(frozen=True)
class Sampler:
    """A typed key, with the shape and dtype (float32 or float64) of the samples to generate."""

    key: Array
    shape: Shape
    dtype: DType

    def split(self, count: int = 2) -> list["Sampler"]:
        """Return `count` independent samplers with the same shape and dtype."""
        keys = split_key(self.key, (count,))
        return [Sampler(key, self.shape, self.dtype) for key in keys]

    def with_shape(self, *shape: int) -> "Sampler":
        return Sampler(self.key, shape, self.dtype)

    def sample_unit_interval(self) -> Array:
        """Sample uniformly in [0, 1), by subtracting 1 from a float in [1, 2) with a random
        mantissa.
        """
        mantissa_bits, word_dtype = get_mantissa_bits(self.dtype), get_unsigned_dtype(self.dtype)
        words = generate_bits(self.key, self.shape, word_dtype)
        unused_bits = 8 * word_dtype.itemsize - mantissa_bits
        if not active.settings.legacy_random_uniform:  # The implicit leading bit is random too.
            return convert(words >> unused_bits - 1, self.dtype) * 2.0 ** -(mantissa_bits + 1)
        fraction = words >> unused_bits
        one = int(np.ones((), self.dtype).view(word_dtype))
        return Bitcast(self.dtype)(fraction | one) - 1

    def sample_uniform(self, low: Any, high: Any) -> Array:
        """Sample uniformly in [low, high)."""
        low, high = as_dtype(low, self.dtype), as_dtype(high, self.dtype)
        # JAX rounds the multiply and the add together. A float32 product is exact in float64.
        if self.dtype == dtypes.float64:
            return maximum(low, _multiply_add(self.sample_unit_interval(), high - low, low))
        wide = dtypes.float64
        scaled = convert(self.sample_unit_interval(), wide) * convert(high - low, wide) + convert(
            low, wide
        )
        return maximum(low, convert(scaled, self.dtype))

    def sample_open_unit_interval(self) -> Array:
        """Sample uniformly in (0, 1)."""
        return maximum(
            self.sample_unit_interval(), make_scalar(get_smallest_normal(self.dtype), self.dtype)
        )

    def sample_signed_uniform(self) -> Array:
        """Sample uniformly in (-1, 1)."""
        return self.sample_unit_interval() * 2 + (2.0 ** -(get_mantissa_bits(self.dtype) + 1) - 1)

    def sample_high_resolution(self, width_multiple: int = 1) -> tuple[Array, Array, Array]:
        """Return a random boolean, and uniform `u` and `1/2 - u` in (0, 1/2), each accurate near 0.

        They use `width_multiple` times as many random bits as the dtype has.
        """
        count = width_multiple * self.dtype.itemsize // 4
        first, *others = generate_bit_streams(self.key, self.shape, dtypes.uint32, count)

        def convert_to_fraction(first: Array, *others: Array) -> Array:
            # Half of the last bit, so that it is never 0.
            total: Array = make_scalar(0.5, self.dtype)
            for word in reversed([first & 2**31 - 1, *others]):
                total = (convert(word, self.dtype) + total) * 2.0**-32
            return total

        return (
            first >= 2**31,
            convert_to_fraction(first, *others),
            convert_to_fraction(~first, *[~x for x in others]),
        )

    def sample_normal(self) -> Array:
        return erf_inv(self.sample_signed_uniform()) * math.sqrt(2)

    def sample_exponential(self) -> Array:
        return -log1p(-self.sample_unit_interval())

    def sample_sign(self) -> Array:
        """Sample 1 or -1. The signs do not depend on the dtype."""
        is_positive = (
            Sampler(self.key, self.shape, dtypes.get_default_dtype(float)).sample_unit_interval()
            < 0.5
        )
        return convert(is_positive, self.dtype) * 2 - 1


tree.register(
    Sampler,
    tree.NodeType(
        lambda sampler: ([sampler.key], (sampler.shape, sampler.dtype)),
        lambda rest, key: Sampler(key[0], *rest),
    ),
)


def is_half_dtype(dtype: DTypeLike) -> bool:
    """Whether a sampler's `dtype` argument names a 16-bit float."""
    return dtype is not None and dtypes.is_half(dtypes.canonicalize(dtype))


def sample_in_float32[**P](sampler: Callable[P, Array]) -> Callable[P, Array]:
    """Make `sampler` compute in float32 and round once, if its `dtype` is a 16-bit float.

    A 16-bit uniform number has 128 or 1024 values, which would bias every distribution.
    """
    index = sampler.__code__.co_varnames.index("dtype")

    @functools.wraps(sampler)
    def call_sampler(*args: Any, **kwargs: Any) -> Array:
        dtype = args[index] if index < len(args) else kwargs.get("dtype")
        if not is_half_dtype(dtype):
            return sampler(*args, **kwargs)
        if index < len(args):
            args = replace_item(args, index, dtypes.float32)
        else:
            kwargs["dtype"] = dtypes.float32
        return convert(sampler(*args, **kwargs), dtypes.canonicalize(dtype))

    return call_sampler


def is_approximate(function_name: str, method: str) -> bool:
    require_choice(f"random.{function_name}", "method", method, ("exact", "approximate"))
    return method == "approximate"


def get_mantissa_bits(dtype: DType) -> int:
    """Return the number of mantissa bits of `dtype`."""
    return int(np.finfo(dtype).nmant)


def get_smallest_normal(dtype: DType) -> float:
    """Return the smallest positive normal number of `dtype`."""
    return float(np.finfo(dtype).tiny)


def as_dtype(x: Any, dtype: DType, function_name: str = "This sampler") -> Array:
    if type(x) in (bool, int, float):
        return make_scalar(x, dtype)
    require_real(function_name, x := as_array(x, function_name))
    return convert(x, dtype)


def resolve_sample_shape(function_name: str, shape: Any, **parameters: Shape) -> Shape:
    """Return `shape`, to which `parameters` must broadcast, or their common shape if it is None."""
    requested_shape = None if shape is None else as_shape(shape)
    common = broadcast_shapes(requested_shape or (), *parameters.values())
    if common is None or requested_shape not in (None, common):
        target = "one shape" if requested_shape is None else f"shape={requested_shape}"
        raise make_error(
            ValueError,
            f"random.{function_name} needs parameters that broadcast to {target}.",
            *[
                (f"`{name}`", format_shape(parameter_shape))
                for name, parameter_shape in parameters.items()
            ],
            fix=""
            if requested_shape is None
            else "`shape` is the full result shape, so it must end with the parameters' shape.",
        )
    return common


def prepare_sampler(
    function_name: str, key: Any, shape: Any, dtype: DTypeLike, **parameters: Any
) -> tuple[Sampler, list[Array]]:
    """Validate a distribution's arguments. Return a `Sampler`, and `parameters` in its dtype."""
    typed_key, dtype = (
        as_single_key(function_name, key),
        resolve_sample_dtype(function_name, dtype, float, "f"),
    )
    arrays = {name: as_dtype(x, dtype, f"random.{function_name}") for name, x in parameters.items()}
    shape = resolve_sample_shape(
        function_name, shape, **{name: x.shape for name, x in arrays.items()}
    )
    return Sampler(typed_key, shape, dtype), list(arrays.values())


def infer_sample_dtype(x: Any, function_name: str) -> DType:
    """Return the floating dtype in which to sample values that are compared with the parameter
    `x`.
    """
    require_real(f"random.{function_name}", x := as_array(x, f"random.{function_name}"))
    return dtypes.get_compute_dtype(dtypes.to_inexact(x.dtype))
