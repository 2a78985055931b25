"""Layers as pairs of functions.

`init(key, input_shape)` gives the output's shape and the parameters, and `apply(params, inputs,
**kwargs)` the output. A size of -1 in a shape stands for a batch of any size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback import lax, random
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.core.types import Shape, ShapeDtypeStruct, UnknownSize
from pullback.nn import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    selu,
    sigmoid,
    softmax,
    softplus,
    standardize,
)
from pullback.nn.initializers import glorot_normal, normal, ones, zeros
from pullback.transforms.abstract_eval import eval_shape
from pullback.transforms.arguments import Function

type Layer = tuple[Function, Function]
glorot, randn, logsoftmax = glorot_normal, normal, log_softmax
_DEFAULT_WEIGHT_INIT, _DENSE_BIAS_INIT, _CONV_BIAS_INIT = glorot_normal(), normal(), normal(1e-6)


def _infer_output_shape(apply: Function, params: PyTree, shape: Shape) -> Shape:
    """Return the output shape of `apply` for inputs of `shape`. A size of -1 is unknown."""
    sizes: list[Any] = [UnknownSize("batch") if size == -1 else size for size in shape]
    output_shape = eval_shape(apply, params, ShapeDtypeStruct(sizes, float)).shape
    return tuple(size if isinstance(size, int) else -1 for size in output_shape)


def _make_parameterless_layer(infer_output_shape: Function, f: Function) -> Layer:
    return lambda rng, shape: (infer_output_shape(shape), ()), lambda params, inputs, **kwargs: f(
        inputs
    )


def Dense(
    out_dim: int, W_init: Function = _DEFAULT_WEIGHT_INIT, b_init: Function = _DENSE_BIAS_INIT
) -> Layer:
    """`inputs @ W + b`."""

    def init(rng: Array, input_shape: Shape) -> tuple[Shape, PyTree]:
        weight_key, bias_key = random.split(rng)
        params = W_init(weight_key, (input_shape[-1], out_dim)), b_init(bias_key, (out_dim,))
        return (*input_shape[:-1], out_dim), params

    return init, lambda params, inputs, **kwargs: jnp.dot(inputs, params[0]) + params[1]


def _make_convolution_layer(
    convolve: Function, dimension_numbers: tuple[str, str, str], out_chan: int,
    filter_shape: Sequence[int], strides: Sequence[int] | None = None, padding: Any = "VALID",
    W_init: Function | None = None, b_init: Function = _CONV_BIAS_INIT,
) -> Layer:  # fmt: skip
    """Return a convolution layer with a bias, in the layouts of `dimension_numbers`."""
    input_layout, kernel_layout, output_layout = dimension_numbers
    window_strides = strides or (1,) * len(filter_shape)
    kernel_init: Function = W_init or glorot_normal(
        kernel_layout.index("I"), kernel_layout.index("O")
    )

    def apply(params: PyTree, inputs: Array, **kwargs: Any) -> Any:
        W, b = params
        return convolve(inputs, W, window_strides, padding, dimension_numbers=dimension_numbers) + b

    def init(rng: Array, input_shape: Shape) -> tuple[Shape, PyTree]:
        sizes = dict(zip([axis for axis in kernel_layout if axis not in "IO"], filter_shape))
        sizes |= {"I": input_shape[input_layout.index("C")], "O": out_chan}
        bias_shape = (out_chan,) + (1,) * (len(output_layout) - 1 - output_layout.index("C"))
        weight_key, bias_key = random.split(rng)
        params = (
            kernel_init(weight_key, [sizes[axis] for axis in kernel_layout]),
            b_init(bias_key, bias_shape),
        )
        return _infer_output_shape(apply, params, input_shape), params

    return init, apply


GeneralConv = functools.partial(_make_convolution_layer, lax.conv_general_dilated)
GeneralConvTranspose = functools.partial(_make_convolution_layer, lax.conv_transpose)
Conv = functools.partial(GeneralConv, ("NHWC", "HWIO", "NHWC"))
Conv1DTranspose = functools.partial(GeneralConvTranspose, ("NHC", "HIO", "NHC"))
ConvTranspose = functools.partial(GeneralConvTranspose, ("NHWC", "HWIO", "NHWC"))


def BatchNorm(
    axis: int | Sequence[int] = (0, 1, 2), epsilon: float = 1e-5, center: bool = True,
    scale: bool = True, beta_init: Function = zeros, gamma_init: Function = ones,
) -> Layer:  # fmt: skip
    """Standardizes over `axis` by the batch's own statistics, then scales and shifts."""
    axes = (axis,) if isinstance(axis, int) else tuple(axis)

    def init(rng: Array, input_shape: Shape) -> tuple[Shape, PyTree]:
        shape = tuple(size for i, size in enumerate(input_shape) if i not in axes)
        beta_key, gamma_key = random.split(rng)
        beta = beta_init(beta_key, shape) if center else ()
        return input_shape, (beta, gamma_init(gamma_key, shape) if scale else ())

    def apply(params: PyTree, x: Array, **kwargs: Any) -> Array:
        z = standardize(x, axes, epsilon=epsilon)
        z = z * jnp.expand_dims(params[1], axes) if scale else z
        return z + jnp.expand_dims(params[0], axes) if center else z

    return init, apply


def elementwise(fun: Function, **fun_kwargs: Any) -> Layer:
    """A layer that applies `fun`, which must keep the shape."""
    return _make_parameterless_layer(lambda shape: shape, functools.partial(fun, **fun_kwargs))


Identity, Tanh, Exp = map(elementwise, (lambda x: x, jnp.tanh, jnp.exp))
Relu, Elu, LeakyRelu, Selu, Gelu = map(elementwise, (relu, elu, leaky_relu, selu, gelu))
Softmax, LogSoftmax, Softplus, Sigmoid = map(elementwise, (softmax, log_softmax, softplus, sigmoid))


def _make_pooling_layer(
    pool: Function, window_shape: Sequence[int], strides: Sequence[int] | None = None,
    padding: Any = "VALID", spec: str | None = None,
) -> Layer:  # fmt: skip
    """Return a layer that applies `pool` to inputs of layout `spec`, by default channels-last."""
    layout = spec or "N" + "X" * len(window_shape) + "C"

    def expand_to_all_axes(spatial: Sequence[int]) -> tuple[int, ...]:
        sizes = iter(spatial)
        return tuple(1 if axis in "NC" else next(sizes) for axis in layout)

    window, window_strides = (
        expand_to_all_axes(window_shape),
        expand_to_all_axes(strides or (1,) * len(window_shape)),
    )

    def apply(params: PyTree, inputs: Array, **kwargs: Any) -> Any:
        return pool(inputs, window, window_strides, padding)

    return lambda rng, shape: (_infer_output_shape(apply, (), shape), ()), apply


def _sum_windows(x: Array, *window: Any) -> Any:
    return lax.reduce_window(x, 0.0, lax.add, *window)


MaxPool = functools.partial(
    _make_pooling_layer, lambda x, *w: lax.reduce_window(x, -math.inf, lax.max, *w)
)
SumPool = functools.partial(_make_pooling_layer, _sum_windows)
AvgPool = functools.partial(
    _make_pooling_layer, lambda x, *w: _sum_windows(x, *w) / _sum_windows(jnp.ones_like(x), *w)
)
Flatten = _make_parameterless_layer(
    lambda shape: (shape[0], math.prod(shape[1:])), lambda x: jnp.reshape(x, (x.shape[0], -1))
)
FanInSum = _make_parameterless_layer(lambda shapes: shapes[0], sum)


def FanOut(num: int) -> Layer:
    """A layer that returns `num` copies of its input, for `parallel`."""
    return _make_parameterless_layer(lambda shape: [shape] * num, lambda x: [x] * num)


def FanInConcat(axis: int = -1) -> Layer:
    """A layer that concatenates the outputs of `parallel` along `axis`."""

    def infer_output_shape(shapes: Sequence[Shape]) -> Shape:
        sizes = list(shapes[0])
        sizes[axis] = sum(shape[axis] for shape in shapes)
        return tuple(sizes)

    return _make_parameterless_layer(infer_output_shape, lambda xs: jnp.concatenate(xs, axis))


def Dropout(rate: float, mode: str = "train") -> Layer:
    """In training, keeps each element with probability `rate`, and scales it to keep the mean."""

    def apply(params: PyTree, inputs: Array, rng: Array | None = None, **kwargs: Any) -> Any:
        if rng is None:
            raise make_error(
                ValueError, "Dropout needs a key.", fix="Call apply(params, x, rng=key)."
            )
        if mode != "train":
            return inputs
        return jnp.where(random.bernoulli(rng, rate, inputs.shape), inputs / rate, 0)

    return Identity[0], apply


def _split_optional_key(rng: Array | None, count: int) -> Any:
    return [None] * count if rng is None else random.split(rng, count)


def serial(*layers: Layer) -> Layer:
    """Compose `layers` sequentially."""

    def init(rng: Array, input_shape: Any) -> tuple[Any, PyTree]:
        params = []
        for init_layer, _ in layers:
            rng, key = random.split(rng)
            input_shape, layer_params = init_layer(key, input_shape)
            params.append(layer_params)
        return input_shape, params

    def apply(params: PyTree, inputs: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        for (_, f), layer_params, key in zip(layers, params, _split_optional_key(rng, len(layers))):
            inputs = f(layer_params, inputs, rng=key, **kwargs)
        return inputs

    return init, apply


def parallel(*layers: Layer) -> Layer:
    """Apply each of `layers` to the corresponding item of a sequence of inputs."""

    def init(rng: Array, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        layer_arguments = zip(layers, _split_optional_key(rng, len(layers)), input_shape)
        return tuple(zip(*[f(key, shape) for (f, _), key, shape in layer_arguments]))

    def apply(params: PyTree, inputs: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        layer_arguments = zip(layers, params, inputs, _split_optional_key(rng, len(layers)))
        return [
            f(layer_params, x, rng=key, **kwargs)
            for (_, f), layer_params, x, key in layer_arguments
        ]

    return init, apply


def shape_dependent(make_layer: Callable[[Shape], Layer]) -> Layer:
    """Defer constructing a layer until its input shape is known, as `make_layer(input_shape)`."""
    return (
        lambda rng, shape: make_layer(shape)[0](rng, shape),
        lambda params, inputs, **kwargs: make_layer(inputs.shape)[1](params, inputs, **kwargs),
    )
