"""`Dropout`, and the random stream that gives each call and each example its own mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback import random
from pullback.core import dtypes
from pullback.core.array import Array, Values, make_scalar
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tracing import EAGER, use_trace
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.layers.layer import Layer, generate_global_key, take_inherited_key
from pullback.primitives.elementwise import where
from pullback.primitives.shapes import iota
from pullback.transforms.variables import Incidental, Variable

__all__ = ["Dropout"]


@frozen
class ExampleIndex(Primitive):
    """The flat index of the current example, over the `vmap`s along which its operand varies."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return ArrayType((), dtypes.uint32)

    def impl(self, x: Values) -> Values:
        return np.zeros((), np.uint32)

    def decompose(self, x: Array) -> Array:
        return make_scalar(0, dtypes.uint32, False)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, None]:
        return self(*primals), None

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return self(*args) * axis.size + iota(axis.size, dtype=dtypes.uint32), 0


class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales the others up to match.

    Each call draws a new mask from a stream that the layer's copies share. Under `vmap` each
    example has its own. A `key` given to its call, or to an outer layer's, replaces the stream.
    """

    def __init__(
        self, rate: float, noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(**options)
        if not 0 <= rate < 1:
            raise make_error(
                ValueError, f"{self._display_name} needs a rate from 0 to below 1, but got {rate}."
            )
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed
        with use_trace(EAGER):
            key = generate_global_key() if seed is None else random.key(seed)
            # Not a pytree leaf, so `grad` of a model sees only floats and still advances it.
            self._stream = Incidental(Variable(random.key_data(key), False, f"{self.name}/seed"))

    def call(self, inputs: Array, /, training: bool = False, key: Array | None = None) -> Array:
        if not training or self.rate == 0:
            return inputs
        shape = inputs.shape if self.noise_shape is None else self._compute_mask_shape(inputs.shape)
        key = take_inherited_key() if key is None else key
        if key is None:
            stream = self._stream.value
            key, next_state = random.split(stream.value)
            stream.assign(next_state)
            index = ExampleIndex()(inputs)
            key = where(index == 0, key, random.fold_in(key, index))
        keep_mask = random.bernoulli(key, 1 - self.rate, shape)
        return where(keep_mask, inputs / (1 - self.rate), 0)

    def _get_rng_state(self) -> Variable | None:
        return self._stream.value

    def _set_rng_state(self, state: Variable) -> None:
        self._stream = Incidental(state)

    def _compute_mask_shape(self, input_shape: Shape) -> Shape:
        noise_shape = list(self.noise_shape or ())
        padded = [1] * (len(input_shape) - len(noise_shape)) + noise_shape
        sizes = tuple(
            input_size if size is None else size for size, input_size in zip(padded, input_shape)
        )
        if (
            len(noise_shape) > len(input_shape)
            or broadcast_shapes(sizes, input_shape) != input_shape
        ):
            message = (
                f"{self._display_name} cannot broadcast noise_shape={noise_shape} to "
                f"{list(input_shape)}."
            )
            raise make_error(ValueError, message)
        return sizes
