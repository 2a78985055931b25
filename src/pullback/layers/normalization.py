"""Layers that standardise their input, and then scale it by `gamma` and shift it by `beta`."""

from collections.abc import Sequence
from typing import Any

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.types import as_axes, as_integer, as_integers
from pullback.layers.layer import InputShape, Layer
from pullback.layers.options import require_positive_int
from pullback.layers.registry import FunctionOrName
from pullback.transforms.arguments import Function
from pullback.transforms.variables import Variable

__all__ = ["BatchNormalization", "GroupNormalization", "LayerNormalization"]


class _Normalization(Layer):
    def __init__(
        self, axis: int | Sequence[int] = -1, epsilon: float = 1e-3, center: bool = True,
        scale: bool = True, beta_initializer: FunctionOrName = "zeros",
        gamma_initializer: FunctionOrName = "ones",
        beta_regularizer: FunctionOrName = None, gamma_regularizer: FunctionOrName = None,
        beta_constraint: Function | None = None, gamma_constraint: Function | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(**options)
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self._recipes = {
            "gamma": (gamma_initializer, gamma_regularizer, gamma_constraint),
            "beta": (beta_initializer, beta_regularizer, beta_constraint),
        }

    def build(self, input_shape: InputShape) -> None:
        self._sizes = tuple(input_shape[axis] for axis in self._resolve_axes(input_shape))
        self.gamma = self._create_builtin_weight("gamma", self._sizes) if self.scale else None
        self.beta = self._create_builtin_weight("beta", self._sizes) if self.center else None

    def _resolve_axes(self, shape: InputShape) -> list[int]:
        min_rank = max(a + 1 if a >= 0 else -a for a in as_integers(self.axis))
        self._check_rank(
            shape, min_rank, f"[...] that has axis {self.axis}", allow_higher_rank=True
        )
        return sorted(as_axes(self.axis, len(shape)))

    def _validate_input(self, x: Array) -> Array:
        """Validate the shape of `x`, and cast it to a dtype that is wide enough for its
        statistics.
        """
        self._check_rank(x, 1, "[..., features]", allow_higher_rank=True)
        for axis, size in zip(self._resolve_axes(x.shape), self._sizes):
            self._check_size(x, axis, size, "features")
        return jnp.astype(x, dtypes.get_compute_dtype(self.dtype))

    def _reshape_for_broadcast(self, values: Variable | Array, x: Array) -> Array:
        axes = self._resolve_axes(x.shape)
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        return values.reshape(shape).astype(x.dtype)  # type: ignore[no-any-return]

    def _normalize_input(self, x: Array, mean: Array, variance: Array) -> Array:
        factor = lax.rsqrt(variance + self.epsilon)
        y = (x - mean) * (
            factor if self.gamma is None else factor * self._reshape_for_broadcast(self.gamma, x)
        )
        return jnp.astype(
            y if self.beta is None else y + self._reshape_for_broadcast(self.beta, x), self.dtype
        )


class LayerNormalization(_Normalization):
    """Standardises each example over `axis`, which may be several axes."""

    def call(self, inputs: Array, /) -> Array:
        x = self._validate_input(inputs)
        axes = tuple(self._resolve_axes(x.shape))
        return self._normalize_input(x, x.mean(axes, keepdims=True), x.var(axes, keepdims=True))


class GroupNormalization(_Normalization):
    """Standardises each example over each of `groups` groups of channels, and over its positions.

    Unlike batch normalization, it keeps examples independent. `groups=-1` means one per channel.
    """

    def __init__(self, groups: int = 32, axis: int = -1, *args: Any, **options: Any) -> None:
        super().__init__(as_integer(axis), *args, **options)
        self.groups = (
            -1 if groups == -1 else require_positive_int(self._display_name, "groups", groups)
        )

    def build(self, input_shape: InputShape) -> None:
        self._check_rank(input_shape, 2, "[batch, ..., channels]", allow_higher_rank=True)
        (axis,) = self._resolve_axes(input_shape)
        if axis == 0:
            raise make_error(
                ValueError, f"{self._display_name} needs an axis other than the batch's."
            )
        if input_shape[axis] % self.groups:
            message = (
                f"{self._display_name} cannot divide {input_shape[axis]} channels into "
                f"{self.groups} groups."
            )
            raise make_error(ValueError, message, fix="Pass a divisor of the channels as `groups`.")
        super().build(input_shape)

    def call(self, inputs: Array, /) -> Array:
        x = self._validate_input(inputs)
        self._check_rank(x, 2, "[batch, ..., channels]", allow_higher_rank=True)
        (axis,) = self._resolve_axes(x.shape)
        group_size = 1 if self.groups == -1 else x.shape[axis] // self.groups
        groups = x.reshape(
            *x.shape[:axis], x.shape[axis] // group_size, group_size, *x.shape[axis + 1 :]
        )
        axes = tuple(a for a in range(1, groups.ndim) if a != axis)
        mean, variance = (
            statistic.squeeze(axis + 1).repeat(group_size, axis)
            for statistic in (groups.mean(axes, keepdims=True), groups.var(axes, keepdims=True))
        )
        return self._normalize_input(x, mean, variance)


class BatchNormalization(_Normalization):
    """Standardises each feature along `axis` over all the other axes.

    In training it uses the batch's statistics, and moves `moving_mean` and `moving_variance`
    towards them. Otherwise, or if it is not trainable, it uses those two.
    """

    def __init__(
        self, axis: int = -1, momentum: float = 0.99, epsilon: float = 1e-3, center: bool = True,
        scale: bool = True, beta_initializer: FunctionOrName = "zeros",
        gamma_initializer: FunctionOrName = "ones",
        moving_mean_initializer: FunctionOrName = "zeros",
        moving_variance_initializer: FunctionOrName = "ones",
        *args: Any, **options: Any,
    ) -> None:  # fmt: skip
        base_args = axis, epsilon, center, scale, beta_initializer, gamma_initializer
        super().__init__(*base_args, *args, **options)
        self.momentum = momentum
        self._recipes["moving_mean"] = moving_mean_initializer, None, None
        self._recipes["moving_variance"] = moving_variance_initializer, None, None

    def build(self, input_shape: InputShape) -> None:
        super().build(input_shape)
        self.moving_mean = self._create_builtin_weight("moving_mean", self._sizes, trainable=False)
        self.moving_variance = self._create_builtin_weight(
            "moving_variance", self._sizes, trainable=False
        )

    def call(self, inputs: Array, /, training: bool = False) -> Array:
        x, moving_statistics = (
            self._validate_input(inputs),
            (self.moving_mean, self.moving_variance),
        )
        if not training or self._is_frozen:
            # Stop gradients, so that an update along `grad(loss)(model)` does not change them.
            mean, variance = (
                lax.stop_gradient(self._reshape_for_broadcast(v, x)) for v in moving_statistics
            )
        else:
            reduction_axes = tuple(a for a in range(x.ndim) if a not in self._resolve_axes(x.shape))
            mean, variance = (
                x.mean(reduction_axes, keepdims=True),
                x.var(reduction_axes, keepdims=True),
            )
            for v, batch_statistic in zip(moving_statistics, (mean, variance)):
                v.assign(
                    v.value * self.momentum + batch_statistic.reshape(v.shape) * (1 - self.momentum)
                )
        return self._normalize_input(x, mean, variance)
