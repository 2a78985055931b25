"""The activations, initializers and regularizers that Keras has names for."""

import functools
from collections.abc import Mapping

import pullback.numpy as jnp
from pullback import nn, random
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.types import Shape, format_shape
from pullback.nn import initializers
from pullback.transforms.arguments import Function

type FunctionOrName = str | Function | None
"""A function, or its name."""

_NN_ACTIVATION_NAMES = [
    "celu", "elu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "log_sigmoid",
    "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus",
    "sparse_plus", "sparse_sigmoid", "squareplus", "swish", "tanh",
]  # fmt: skip
_ACTIVATIONS: dict[str, Function] = {name: getattr(nn, name) for name in _NN_ACTIVATION_NAMES} | {
    "linear": nn.identity,
    "exponential": jnp.exp,
    "softsign": nn.soft_sign,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "leaky_relu": functools.partial(nn.leaky_relu, negative_slope=0.2),
}
_VARIANCE_SCALING_NAMES = [
    f"{a}_{b}" for a in ("glorot", "he", "lecun") for b in ("normal", "uniform")
]
_uniform: Function = lambda key, shape, dtype: random.uniform(key, shape, dtype, -0.05, 0.05)
_INITIALIZERS: dict[str, Function] = {
    name: getattr(initializers, name)() for name in _VARIANCE_SCALING_NAMES
} | {
    "zeros": initializers.zeros,
    "ones": initializers.ones,
    "uniform": _uniform,
    "random_uniform": _uniform,
    "normal": initializers.normal(0.05),
    "random_normal": initializers.normal(0.05),
    "truncated_normal": initializers.truncated_normal(0.05),
    "orthogonal": initializers.orthogonal(),
}
_REGULARIZERS: dict[str, Function] = {
    "l1": lambda w: 0.01 * abs(w).sum(),
    "l2": lambda w: 0.01 * (w * w).sum(),
}


def _resolve_function(
    layer_name: str, kind: str, identifier: str | Function, table: Mapping[str, Function]
) -> Function:
    if callable(identifier):
        return identifier
    if not isinstance(identifier, str) or identifier not in table:
        fix = f"Give a function, or one of: {', '.join(sorted(table))}."
        raise make_error(
            ValueError, f"{layer_name} has the unknown {kind} {identifier!r}.", fix=fix
        )
    return table[identifier]


def get_activation(layer_name: str, identifier: FunctionOrName) -> Function:
    return _resolve_function(
        layer_name, "activation", "linear" if identifier is None else identifier, _ACTIVATIONS
    )


def get_regularizer(layer_name: str, identifier: FunctionOrName) -> Function | None:
    return (
        None
        if identifier is None
        else _resolve_function(layer_name, "regularizer", identifier, _REGULARIZERS)
    )


def run_initializer(
    layer_name: str, identifier: str | Function, key: Array, shape: Shape, dtype: DType
) -> Array:
    if len(shape) < 2 and isinstance(identifier, str) and identifier in _VARIANCE_SCALING_NAMES:
        # For a vector, fan-in equals fan-out, so Glorot's scale equals LeCun's.
        column_shape = (shape or (1,))[0], 1
        initializer = _INITIALIZERS[identifier.replace("glorot", "lecun")]
        return jnp.reshape(initializer(key, column_shape, dtype), shape)
    value = jnp.asarray(
        _resolve_function(layer_name, "initializer", identifier, _INITIALIZERS)(key, shape, dtype)
    )
    if value.shape != shape:
        message = (
            f"An initializer of {layer_name} gave {value.aval} for the shape {format_shape(shape)}."
        )
        raise make_error(ValueError, message)
    return value
