"""`Layer`, the base of all layers, and `Sequential`."""

import contextvars
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import random
from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tracing import EAGER, use_trace
from pullback.core.types import ShapeDtypeStruct, as_shape
from pullback.layers.module import Module
from pullback.layers.registry import FunctionOrName, get_regularizer, run_initializer
from pullback.transforms.abstract_eval import eval_shape
from pullback.transforms.arguments import Function
from pullback.transforms.variables import Variable, is_variable

__all__ = ["Layer", "Sequential", "set_random_seed"]

type InputShape = Sequence[Any]
"""The shape of an input. The batch's size may be None."""
_BUILD_FIRST_FIX = "Call it once first, or call its build(input_shape)."
_VARIADIC_KEYWORDS = "**"
_training = contextvars.ContextVar("training", default=False)
_frozen = contextvars.ContextVar("frozen", default=False)
_seed_state = 0, itertools.count()
_keys = contextvars.ContextVar[Iterator[Array] | None]("keys", default=None)


def set_random_seed(seed: int) -> None:
    """Reset the global seed for weight initialization and dropout. The default seed is 0."""
    global _seed_state
    _seed_state = seed, itertools.count()


def generate_global_key() -> Array:
    seed, counter = _seed_state
    with use_trace(EAGER):
        return random.fold_in(random.key(seed), next(counter))


def take_inherited_key() -> Array | None:
    """Return a new key from the `key=` that a calling layer was given, or None if there is none."""
    keys = _keys.get()
    return None if keys is None else next(keys)


class Layer(Module):
    """Subclass it: make variables in `build` with `add_weight`, and compute in `call`.

    `build` runs before the first call, with the input's shape. If `call` has a parameter
    `training`, it gets the value that this layer, or else the nearest one around it, was given.
    If `call` has no parameter `key`, a `key=` is divided among the `Dropout` layers within it.
    """

    built = True
    """Whether it has its variables. Only a class that defines `build` starts without them."""
    _recipes: dict[str, tuple[FunctionOrName, FunctionOrName, Function | None]]
    """For each variable of a built-in layer, its initializer, regularizer and constraint."""

    def __init__(
        self, *, name: str | None = None, trainable: bool = True, dtype: DTypeLike = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(name, trainable)
        self.dtype = (
            dtypes.get_default_dtype(float) if dtype is None else dtypes.canonicalize(dtype)
        )
        self._input_shape = None if input_shape is None else tuple(input_shape)
        self._has_weights = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "build" in vars(cls):
            cls.build, cls.built = _wrap_build(cls.build), False  # type: ignore[method-assign]

    def build(self, input_shape: InputShape) -> None:
        """Make the variables for inputs of this shape."""

    def call(self, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output."""
        raise make_error(
            NotImplementedError, f"{self._display_name} needs a method call(self, inputs)."
        )

    def add_weight(
        self, shape: Iterable[int] = (), initializer: FunctionOrName = None,
        dtype: DTypeLike = None,
        trainable: bool = True, regularizer: FunctionOrName = None,
        constraint: Function | None = None,
        name: str | None = None,
    ) -> Variable:  # fmt: skip
        """Create a variable. The layer tracks it only once it is stored in an attribute.

        `initializer` is a Keras initializer name, or a function of (key, shape, dtype).
        """
        dtype = self.dtype if dtype is None else dtypes.canonicalize(dtype)
        initializer = initializer or ("glorot_uniform" if dtypes.is_inexact(dtype) else "zeros")
        with self._enter_variable_scope(_BUILD_FIRST_FIX):
            value = run_initializer(
                self._display_name, initializer, generate_global_key(), as_shape(shape), dtype
            )
            self._has_weights = True
            return Variable(
                value, trainable, name and f"{self.name}/{name}", dtype,
                regularizer=get_regularizer(self._display_name, regularizer), constraint=constraint,
            )  # fmt: skip

    def _create_builtin_weight(
        self, name: str, shape: Iterable[int], trainable: bool = True
    ) -> Variable:
        initializer, regularizer, constraint = self._recipes[name]
        return self.add_weight(shape, initializer, None, trainable, regularizer, constraint, name)

    @property
    def losses(self) -> list[Array]:
        """The penalty of each trainable variable that has a regularizer."""
        return [v.regularizer(v.value) for v in self.trainable_variables if v.regularizer]

    def __call__(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if "_name" not in vars(self):
            message = f"{type(self).__name__} was not set up as a layer."
            raise make_error(RuntimeError, message, fix="Call super().__init__() in its __init__.")
        if not self.built:
            self.build(tree.tree_map(jnp.shape, inputs, is_leaf=is_variable))
        if not isinstance(inputs, Array) or inputs.dtype != self.dtype or inputs.weak_type:
            inputs = tree.tree_map(self._autocast_input, inputs, is_leaf=is_variable)
        training = _training.get() if training is None else training
        parameters, keys = _get_parameter_names(type(self).call), _keys.get()
        if "training" in parameters:
            kwargs["training"] = training
        if "key" in kwargs and parameters.isdisjoint(["key", _VARIADIC_KEYWORDS]):
            key = kwargs.pop("key")
            keys = (
                keys
                if key is None
                else map(functools.partial(random.fold_in, key), itertools.count())
            )
        tokens = _training.set(training), _frozen.set(self._is_frozen), _keys.set(keys)
        try:
            return self.call(inputs, *args, **kwargs)
        finally:
            _training.reset(tokens[0])
            _frozen.reset(tokens[1])
            _keys.reset(tokens[2])

    @property
    def _is_frozen(self) -> bool:
        """Whether it, or a layer that is calling it, is not trainable."""
        return _frozen.get() or not self.trainable

    def _autocast_input(self, x: Any) -> Any:
        """Cast a floating `x` to the weights' dtype, so that NumPy's float64 does not propagate."""
        if not isinstance(x, (Array, Variable, np.ndarray)):
            return x
        x = as_array(x)
        return x.astype(self.dtype) if self._has_weights and dtypes.get_kind(x.dtype) == "f" else x

    def _check_rank(self, x: Any, ndim: int, layout: str, allow_higher_rank: bool = False) -> None:
        """Raise unless `x`, an array or a shape, has rank `ndim`, or at least `ndim` if
        `allow_higher_rank`.
        """
        if isinstance(x, Array) and x.aval.ndim == ndim:
            return
        shape = x.shape if isinstance(x, Array) else x
        if not isinstance(shape, (tuple, list)) or not all(
            n is None or type(n) is int for n in shape
        ):
            message = f"{self._display_name} needs one array as its input."
            raise make_error(TypeError, message, fix="Convert a list with jnp.array().")
        if len(shape) < ndim or (len(shape) > ndim and not allow_higher_rank):
            fix = "For one example, add a batch axis with x[None]." * (len(shape) == ndim - 1)
            message = (
                f"{self._display_name} needs an input of shape {layout}, but got {list(shape)}."
            )
            raise make_error(ValueError, message, fix=fix)

    def _check_size(self, x: Array, axis: int, size: int, noun: str) -> None:
        if x.shape[axis] != size:
            message = f"{self._display_name} was built for {size} {noun}, but got {x.shape[axis]}."
            fix = "A layer keeps the sizes of its first input. For others, make another layer."
            raise make_error(
                ValueError, message, describe_operand(x, "the input", f"axis {axis}"), fix=fix
            )


def _wrap_build(build: Function) -> Function:
    @functools.wraps(build)
    def run_build(layer: Layer, *args: Any, **kwargs: Any) -> None:
        with layer._enter_variable_scope(_BUILD_FIRST_FIX):
            build(layer, *args, **kwargs)
        layer.built = True

    return run_build


@functools.cache
def _get_parameter_names(call: Function) -> frozenset[str]:
    parameters = inspect.signature(call).parameters.values()
    return frozenset(_VARIADIC_KEYWORDS if x.kind is x.VAR_KEYWORD else x.name for x in parameters)


class Sequential(Layer):
    """Applies each of `layers` in turn. A plain function may stand for a layer."""

    def __init__(self, layers: Iterable[Function] = (), **options: Any) -> None:
        super().__init__(**options)
        self.layers: list[Function] = []
        self.built = True  # Each layer builds itself when its input arrives.
        for layer in layers:
            self.add(layer)

    def add(self, layer: Function) -> None:
        if isinstance(layer, type) or not callable(layer):
            message = f"{self._display_name} needs layers or functions, but got {layer!r}."
            raise make_error(
                TypeError, message, fix="Pass instances, such as Flatten(), not classes."
            )
        self.layers.append(layer)
        if (shape := getattr(self.layers[0], "_input_shape", None)) is not None:
            self.build((None, *shape))

    def build(self, input_shape: InputShape) -> None:
        shape = [1 if size is None else size for size in input_shape]
        eval_shape(self.call, ShapeDtypeStruct(shape, self.dtype))

    def call(self, inputs: Any, /) -> Any:
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs
