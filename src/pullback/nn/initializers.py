"""Weight initializers. An initializer is a function of (key, shape, dtype)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import pullback.numpy as jnp
from pullback import random
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.metadata import set_metadata
from pullback.core.types import Shape, as_axes, as_axis, as_shape, format_shape
from pullback.numpy.creation import resolve_dtype_or_default
from pullback.numpy.validation import require_choice
from pullback.random.sampler_base import as_dtype
from pullback.sharding import constrain_sharding

__all__ = [
    "Initializer", "constant", "delta_orthogonal", "glorot_normal", "glorot_uniform", "he_normal",
    "he_uniform", "kaiming_normal", "kaiming_uniform", "lecun_normal", "lecun_uniform", "normal",
    "ones", "orthogonal", "truncated_normal", "uniform", "variance_scaling", "xavier_normal",
    "xavier_uniform", "zeros",
]  # fmt: skip

Axes = int | Sequence[int]


@runtime_checkable
class Initializer(Protocol):
    def __call__(
        self, key: Array, shape: Shape, dtype: DTypeLike = None, out_sharding: Any = None
    ) -> Array: ...


def _make_initializer(
    sample_weights: Callable[[Array, Shape, DType], Array], default_dtype: DTypeLike
) -> Initializer:
    def init(
        key: Array, shape: Shape, dtype: DTypeLike = default_dtype, out_sharding: Any = None
    ) -> Array:
        weights = sample_weights(key, as_shape(shape), resolve_dtype_or_default(dtype))
        return constrain_sharding(weights, out_sharding)  # type: ignore[no-any-return]

    return init


def zeros(key: Array, shape: Shape, dtype: DTypeLike = None, out_sharding: Any = None) -> Array:
    """The initializer that gives zeros."""
    return jnp.zeros(shape, dtype, out_sharding=out_sharding)


def ones(key: Array, shape: Shape, dtype: DTypeLike = None, out_sharding: Any = None) -> Array:
    """The initializer that gives ones."""
    return jnp.ones(shape, dtype, out_sharding=out_sharding)


def constant(value: ArrayLike, dtype: DTypeLike = None) -> Initializer:
    """An initializer that gives `value`, broadcast."""
    return _make_initializer(lambda key, shape, dtype: jnp.full(shape, value, dtype), dtype)


def _make_scaled_initializer(
    sample: Callable[..., Array], scale: ArrayLike, dtype: DTypeLike
) -> Initializer:
    return _make_initializer(
        lambda key, *rest: sample(key, *rest) * as_dtype(scale, rest[1]), dtype
    )


def uniform(scale: ArrayLike = 0.01, dtype: DTypeLike = None) -> Initializer:
    """An initializer of uniform numbers in [0, scale)."""
    return _make_scaled_initializer(random.uniform, scale, dtype)


def normal(stddev: ArrayLike = 0.01, dtype: DTypeLike = None) -> Initializer:
    """An initializer of normal numbers of mean 0."""
    return _make_scaled_initializer(random.normal, stddev, dtype)


def truncated_normal(
    stddev: ArrayLike = 0.01, dtype: DTypeLike = None, lower: ArrayLike = -2.0,
    upper: ArrayLike = 2.0,
) -> Initializer:  # fmt: skip
    """An initializer of standard normal numbers between `lower` and `upper`, times `stddev`."""
    return _make_scaled_initializer(
        lambda k, *rest: random.truncated_normal(k, lower, upper, *rest), stddev, dtype
    )


def _sample_complex(
    key: Array, shape: Shape, dtype: DType, radius: Callable[[Array], Array]
) -> Array:
    """Sample complex numbers with uniform phase and magnitude `radius(u)`, for a uniform `u`."""
    u, phase = (random.uniform(k, shape, dtypes.to_real(dtype)) for k in random.split(key))
    return radius(u) * jnp.exp(2j * math.pi * phase)


def _sample_unit_uniform(key: Array, shape: Shape, dtype: DType) -> Array:
    if dtypes.get_kind(dtype) == "c":
        return _sample_complex(key, shape, dtype, lambda u: jnp.sqrt(2 * u))
    return (random.uniform(key, shape, dtype) * 2 - 1) * math.sqrt(3)


def _sample_unit_truncated_normal(key: Array, shape: Shape, dtype: DType) -> Array:
    """Sample a normal truncated at magnitude 2, rescaled to unit variance."""
    if dtypes.get_kind(dtype) == "c":
        x = _sample_complex(key, shape, dtype, lambda u: jnp.sqrt(-jnp.log1p(u * math.expm1(-4))))
        return x / 0.95311164380491208  # JAX's factor, which leaves a variance of 1.02.
    variance = 1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2))
    return random.truncated_normal(key, -2, 2, shape, dtype) / math.sqrt(variance)


_UNIT_VARIANCE_SAMPLERS: dict[str, Callable[[Array, Shape, DType], Array]] = {
    "truncated_normal": _sample_unit_truncated_normal,
    "normal": random.normal,
    "uniform": _sample_unit_uniform,
}
_FAN_MODES: dict[str, Callable[[float, float], float]] = {
    "fan_in": lambda inputs, outputs: inputs,
    "fan_out": lambda inputs, outputs: outputs,
    "fan_avg": lambda inputs, outputs: (inputs + outputs) / 2,
    "fan_geo_avg": lambda inputs, outputs: math.sqrt(inputs * outputs),
}


def _compute_fans(
    shape: Shape, in_axis: Axes, out_axis: Axes, batch_axis: Axes
) -> tuple[float, float]:
    """Return (fan_in, fan_out). The axes that no argument names are the receptive field."""
    if len(shape) < 2 and in_axis == -2:
        message = f"Weights of shape {format_shape(shape)} have no axes for inputs and outputs."
        raise make_error(ValueError, message, fix="For a bias, use zeros or normal().")
    inputs, outputs, batch_size = (
        math.prod(shape[i] for i in as_axes(axes, len(shape)))
        for axes in (in_axis, out_axis, batch_axis)
    )
    if not (size := math.prod(shape)):
        return 1, 1
    return size / outputs / batch_size, size / inputs / batch_size


def variance_scaling(
    scale: float | Array, mode: str, distribution: str, in_axis: Axes = -2, out_axis: Axes = -1,
    batch_axis: Axes = (), dtype: DTypeLike = None,
) -> Initializer:  # fmt: skip
    """An initializer whose variance is `scale` over the weights' number of connections.

    `mode` counts those as "fan_in", "fan_out", "fan_avg" or "fan_geo_avg". `distribution` is
    "truncated_normal", "normal" or "uniform".
    """
    require_choice("variance_scaling", "mode", mode, _FAN_MODES)
    require_choice("variance_scaling", "distribution", distribution, _UNIT_VARIANCE_SAMPLERS)

    def sample_weights(key: Array, shape: Shape, dtype: DType) -> Array:
        variance = as_dtype(
            scale / _FAN_MODES[mode](*_compute_fans(shape, in_axis, out_axis, batch_axis)), dtype
        )
        return _UNIT_VARIANCE_SAMPLERS[distribution](key, shape, dtype) * jnp.sqrt(variance)

    return _make_initializer(sample_weights, dtype)


def _define_preset(
    name: str, scale: float, mode: str, distribution: str
) -> Callable[..., Initializer]:
    def make_preset(
        in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: DTypeLike = None
    ) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    return set_metadata(
        make_preset, name, f"`variance_scaling({scale}, {mode!r}, {distribution!r})`."
    )


glorot_normal = xavier_normal = _define_preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
glorot_uniform = xavier_uniform = _define_preset("glorot_uniform", 1.0, "fan_avg", "uniform")
he_normal = kaiming_normal = _define_preset("he_normal", 2.0, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = _define_preset("he_uniform", 2.0, "fan_in", "uniform")
lecun_normal = _define_preset("lecun_normal", 1.0, "fan_in", "truncated_normal")
lecun_uniform = _define_preset("lecun_uniform", 1.0, "fan_in", "uniform")


def orthogonal(
    scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike = None
) -> Initializer:
    """An initializer of orthogonal matrices, whose rows are all the axes but `column_axis`."""

    def sample_weights(key: Array, shape: Shape, dtype: DType) -> Array:
        if len(shape) < 2:
            raise make_error(
                ValueError, f"Orthogonal weights need two axes, not {format_shape(shape)}."
            )
        axis = as_axis(column_axis, len(shape))
        rows = shape[:axis] + shape[axis + 1 :]
        matrix = random.orthogonal(key, math.prod(rows), (), dtype, shape[axis])
        return jnp.moveaxis(jnp.reshape(matrix, (*rows, shape[axis])), -1, axis)

    return _make_scaled_initializer(sample_weights, scale, dtype)


def delta_orthogonal(
    scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike = None
) -> Initializer:
    """An initializer of convolution kernels that are orthogonal at the centre, and 0 elsewhere."""

    def sample_weights(key: Array, shape: Shape, dtype: DType) -> Array:
        if not 3 <= len(shape) <= 5 or shape[-1] < shape[-2]:
            raise make_error(
                ValueError,
                f"delta_orthogonal cannot make a kernel of shape {format_shape(shape)}.",
                fix="It needs 1 to 3 axes of space, the inputs, then at least as many outputs.",
            )
        centre = tuple((size - 1) // 2 for size in shape[:-2])
        matrix = orthogonal(scale, column_axis)(key, shape[-2:], dtype)
        kernel: Array = jnp.zeros(shape, dtype).at[centre].set(matrix)
        return kernel

    return _make_initializer(sample_weights, dtype)
