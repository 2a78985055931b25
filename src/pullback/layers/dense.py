"""Layers without spatial structure: dense, embedding, reshaping and activation."""

import math
from collections.abc import Sequence
from typing import Any

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.eager.trace_cache import cache_trace
from pullback.layers.layer import InputShape, Layer
from pullback.layers.options import get_channel_axis, require_positive_int
from pullback.layers.registry import FunctionOrName, get_activation
from pullback.primitives.checks import check_value
from pullback.transforms.arguments import Function

__all__ = ["Activation", "Dense", "Embedding", "Flatten", "Reshape"]


@cache_trace
def _add_along_axis(x: Array, vector: Array, axis: int) -> Array:
    return x + jnp.reshape(vector, [n if a == axis % x.ndim else 1 for a, n in enumerate(x.shape)])


class Affine(Layer):
    """The base of `Dense` and the convolutions: a linear map, then a bias, then an activation."""

    def __init__(
        self, activation: FunctionOrName = None, use_bias: bool = True,
        kernel_initializer: FunctionOrName = "glorot_uniform",
        bias_initializer: FunctionOrName = "zeros",
        kernel_regularizer: FunctionOrName = None, bias_regularizer: FunctionOrName = None, *,
        kernel_constraint: Function | None = None, bias_constraint: Function | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(**options)
        self.activation, self.use_bias = get_activation(self._display_name, activation), use_bias
        self._recipes = {
            "kernel": (kernel_initializer, kernel_regularizer, kernel_constraint),
            "bias": (bias_initializer, bias_regularizer, bias_constraint),
        }

    def _add_bias(self, size: int) -> None:
        self.bias = self._create_builtin_weight("bias", (size,)) if self.use_bias else None

    def _apply_bias_and_activation(self, y: Array, axis: int = -1) -> Array:
        if self.bias is not None:
            y = _add_along_axis(y, self.bias.value, axis)
        return self.activation(y)  # type: ignore[no-any-return]


class Dense(Affine):
    """`activation(inputs @ kernel + bias)`, with a `kernel` of shape [inputs, units]."""

    def __init__(self, units: int, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.units = require_positive_int(self._display_name, "units", units)

    def build(self, input_shape: InputShape) -> None:
        self._check_rank(input_shape, 1, "[..., features]", allow_higher_rank=True)
        self.kernel = self._create_builtin_weight("kernel", (input_shape[-1], self.units))
        self._add_bias(self.units)

    def call(self, inputs: Array, /) -> Array:
        self._check_rank(inputs, 1, "[..., features]", allow_higher_rank=True)
        self._check_size(inputs, -1, self.kernel.shape[0], "features")
        return self._apply_bias_and_activation(inputs @ self.kernel.value)


class Embedding(Layer):
    """Maps each integer index below `input_dim` to a row of `embeddings`, of size `output_dim`."""

    def __init__(
        self, input_dim: int, output_dim: int, embeddings_initializer: FunctionOrName = "uniform",
        embeddings_regularizer: FunctionOrName = None,
        embeddings_constraint: Function | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(**options)
        self.input_dim = require_positive_int(self._display_name, "input_dim", input_dim)
        self.output_dim = require_positive_int(self._display_name, "output_dim", output_dim)
        weight_spec = embeddings_initializer, embeddings_regularizer, embeddings_constraint
        self._recipes = {"embeddings": weight_spec}

    def build(self, input_shape: InputShape = ()) -> None:
        self.embeddings = self._create_builtin_weight(
            "embeddings", (self.input_dim, self.output_dim)
        )

    def _autocast_input(self, x: Any) -> Any:
        return x  # Indices must not be rounded to the weights' dtype.

    def call(self, inputs: Array, /) -> Array:
        ids = jnp.asarray(inputs)
        ids = ids if dtypes.get_kind(ids.dtype) in "iu" and ids.itemsize >= 4 else ids.astype(int)
        message = (
            f"{self._display_name} has input_dim={self.input_dim}, but was given the index {{}}."
        )
        out_of_bounds = (ids < 0) | (ids >= self.input_dim)
        fix = "Indices start at 0, so input_dim must be more than the largest."
        ids = check_value(ids, out_of_bounds, ids, error_type=IndexError, message=message, fix=fix)
        return jnp.take(self.embeddings.value, ids, axis=0, mode="clip")


class Flatten(Layer):
    """Flattens each example to a vector, with channels varying fastest for either `data_format`."""

    def __init__(self, data_format: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.channel_axis = get_channel_axis(self._display_name, data_format)

    def call(self, inputs: Array, /) -> Array:
        self._check_rank(inputs, 1, "[batch, ...]", allow_higher_rank=True)
        x = jnp.moveaxis(inputs, self.channel_axis, -1) if inputs.ndim > 1 else inputs
        return jnp.reshape(x, (len(x), math.prod(x.shape[1:])))


class Reshape(Layer):
    """Reshapes each example to `target_shape`, in which one size may be -1."""

    def __init__(self, target_shape: Sequence[int], **options: Any) -> None:
        super().__init__(**options)
        self.target_shape = tuple(target_shape)

    def call(self, inputs: Array, /) -> Array:
        self._check_rank(inputs, 1, "[batch, ...]", allow_higher_rank=True)
        size, known_size = math.prod(inputs.shape[1:]), abs(math.prod(self.target_shape))
        shape = [size // max(known_size, 1) if n == -1 else n for n in self.target_shape]
        if math.prod(shape) != size or self.target_shape.count(-1) > 1:
            message = (
                f"{self._display_name} cannot reshape each of {inputs.aval} to {self.target_shape}."
            )
            raise make_error(ValueError, message)
        return jnp.reshape(inputs, (len(inputs), *shape))


class Activation(Layer):
    """Applies `activation`, which is a function or the name of one."""

    def __init__(self, activation: FunctionOrName, **options: Any) -> None:
        super().__init__(**options)
        self.activation = get_activation(self._display_name, activation)

    def call(self, inputs: Array, /) -> Any:
        return self.activation(inputs)
