"""SGD and Adam for variables, with Keras's arguments and defaults. Optax has all the others."""

from collections.abc import Iterable, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tracing import EAGER, use_trace
from pullback.layers.module import Module
from pullback.transforms.arguments import Function
from pullback.transforms.variables import Incidental, Variable, list_variables

__all__ = ["SGD", "Adam", "Optimizer"]


class Optimizer(Module):
    """The base class of optimizers. A subclass sets the number of state `slots` and defines `step`.

    `learning_rate` is a number, which may be set later, or a function of the step count.
    `weight_decay` is decoupled from the gradients, as in AdamW. Gradients may be clipped by element
    (`clipvalue`), by each one's norm (`clipnorm`) or by their joint norm (`global_clipnorm`).
    """

    def __init__(
        self, learning_rate: float | Function, slots: int, *, weight_decay: float | None = None,
        clipnorm: float | None = None, clipvalue: float | None = None,
        global_clipnorm: float | None = None, name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(name)
        limits = [x for x in (clipnorm, clipvalue, global_clipnorm) if x is not None]
        if len(limits) > 1 or min(limits, default=1) <= 0:
            message = (
                f"{self._display_name} takes one positive clipnorm, clipvalue or global_clipnorm."
            )
            raise make_error(ValueError, message)
        self.clipnorm, self.clipvalue, self.global_clipnorm = clipnorm, clipvalue, global_clipnorm
        self.weight_decay, self._slots_each = weight_decay, slots
        with use_trace(EAGER):
            self.iterations = Variable(0, False, f"{self.name}/iterations")
            self.rate = learning_rate
            if not callable(learning_rate):  # A variable, so that compiled steps see it change.
                self.rate = Variable(float(learning_rate), False, f"{self.name}/rate")  # type: ignore[assignment]
        self.slots: list[list[Variable]] = []
        self._places = Incidental[dict[object, int]]({})
        """Maps each variable's `lineage` to its index in `slots`."""

    @property
    def learning_rate(self) -> Any:
        return self.rate(self.iterations.value) if callable(self.rate) else self.rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        if not isinstance(self.rate, Variable):
            raise make_error(
                TypeError, f"{self._display_name} takes its learning rate from a schedule."
            )
        self.rate.assign(value)

    def build(self, variables: Iterable[Variable]) -> None:
        """Make the state for `variables`. The first step does this by itself."""
        for v in variables:
            if self._slots_each and v.lineage not in self._places.value:
                with self._enter_variable_scope("Call optimizer.build(variables) first."):
                    # Half precision would round Adam's small squares to zero.
                    dtype = dtypes.get_compute_dtype(v.dtype)
                    zeros = jnp.zeros(v.shape, dtype)
                    new_slots = [Variable(zeros, trainable=False) for _ in range(self._slots_each)]
                self._places = Incidental(self._places.value | {v.lineage: len(self.slots)})
                self.slots = [*self.slots, new_slots]

    def step(self, gradient: Array, slots: Sequence[Variable]) -> Array:
        """Update the `slots`, and return what to subtract from their variable."""
        raise NotImplementedError

    def apply(
        self, gradients: Sequence[Any] | Module, variables: Sequence[Variable] | Module
    ) -> None:
        """Take one step. A variable whose gradient is None is left alone.

        `variables` may be a model, and `gradients` that model's gradient from `grad`.
        """
        if isinstance(variables, Module) and isinstance(gradients, Module):
            return self.apply_gradients(self._pair_model_gradients(gradients, variables))
        gradients, variables = (
            x.trainable_variables if isinstance(x, Module) else x for x in (gradients, variables)
        )
        if len(gradients) != len(variables):
            message = (
                f"{self._display_name} got {len(gradients)} gradients for {len(variables)} "
                "variables."
            )
            raise make_error(ValueError, message)
        return self.apply_gradients(zip(gradients, variables))

    def _pair_model_gradients(
        self, gradients: Module, model: Module
    ) -> list[tuple[Array, Variable]]:
        """Return each trainable variable of `model`, with the sum of its uses' gradients."""
        copies, variables = list_variables(gradients), list_variables(model)
        if type(gradients) is not type(model) or len(copies) != len(variables):
            message = f"{self._display_name} got the gradient of another model."
            raise make_error(
                ValueError, message, fix="Write optimizer.apply(grad(f)(model), model)."
            )
        totals: dict[int, Array] = {}
        for copy, v in zip(copies, variables):
            totals[id(v)] = totals[id(v)] + copy.value if id(v) in totals else copy.value
        return [(totals[id(v)], v) for v in model.trainable_variables]

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Take one step, like `apply`, from (gradient, variable) pairs."""
        pairs = list(pairs)
        self._check_gradients(pairs)
        self.build(v for _, v in pairs)
        gradients = self._clip_gradients([as_array(g) for g, _ in pairs if g is not None])
        for gradient, v in zip(gradients, [v for g, v in pairs if g is not None]):
            slots = self.slots[self._places.value[v.lineage]] if self._slots_each else []
            new_value = v.value
            if self.weight_decay:
                new_value = new_value - new_value * (self.weight_decay * self.learning_rate)
            if gradient.aval is not (aval := (slots or [v])[0].aval):
                gradient = gradient.astype(aval.dtype)
            new_value = new_value - self.step(gradient, slots)
            v.assign(v.constraint(new_value) if v.constraint else new_value)
        self.iterations.assign_add(1)

    def _check_gradients(self, pairs: Sequence[tuple[Any, Variable]]) -> None:
        for gradient, v in pairs:
            if not isinstance(v, Variable):
                message = (
                    f"{self._display_name} updates variables, but was given {type(v).__name__}."
                )
                fix = "Pass zip(gradients, variables). For a pytree of plain arrays, use Optax."
                raise make_error(TypeError, message, fix=fix)
            if gradient is not None and jnp.shape(gradient) != v.shape:
                details = (
                    describe_operand(gradient, "the gradient"),
                    (f"`{v.name or 'the variable'}`", v.aval),
                )
                message = f"{self._display_name} needs each gradient to have its variable's shape."
                raise make_error(ValueError, message, *details, fix="List both in the same order.")
        if all(gradient is None for gradient, _ in pairs):
            fix = "Compute the loss inside the tape's `with` block, from these variables."
            raise make_error(ValueError, f"{self._display_name} was given no gradients.", fix=fix)
        if len({v.lineage for _, v in pairs}) < len(pairs):
            message = f"{self._display_name} was given one variable twice, or two copies of one."
            raise make_error(
                ValueError, message, fix="List it once. copy.deepcopy makes a new one."
            )

    def _clip_gradients(self, gradients: list[Array]) -> list[Array]:
        if self.clipvalue:
            return [jnp.clip(g, -self.clipvalue, self.clipvalue) for g in gradients]
        if not (limit := self.clipnorm or self.global_clipnorm):
            return gradients
        squares = [jnp.sum(jnp.square(abs(g).astype(float))) for g in gradients]
        if self.global_clipnorm:
            squares = [jnp.sum(jnp.stack(squares))] * len(squares)
        return [g * (limit / jnp.maximum(jnp.sqrt(s), limit)) for g, s in zip(gradients, squares)]


def _check_unit_interval(function_name: str, name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise make_error(
            ValueError, f"{function_name} needs `{name}` from 0 to below 1, but got {value}."
        )
    return value


class SGD(Optimizer):
    """Gradient descent, with `momentum` if that is not zero."""

    def __init__(
        self, learning_rate: float | Function = 0.01, momentum: float = 0.0,
        nesterov: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(learning_rate, int(momentum != 0), **options)
        self.momentum, self.nesterov = (
            _check_unit_interval(self._display_name, "momentum", momentum),
            nesterov,
        )

    def step(self, gradient: Array, slots: Sequence[Variable]) -> Array:
        update: Array = gradient * self.learning_rate
        if not slots:
            return update
        velocity = slots[0].assign(slots[0].value * self.momentum + update).value
        return velocity * self.momentum + update if self.nesterov else velocity


class Adam(Optimizer):
    """Kingma and Ba's Adam. As in Keras, `epsilon` is added before the bias is corrected."""

    def __init__(
        self, learning_rate: float | Function = 0.001, beta_1: float = 0.9, beta_2: float = 0.999,
        epsilon: float = 1e-7, amsgrad: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(learning_rate, 3 if amsgrad else 2, **options)
        self.beta_1 = _check_unit_interval(self._display_name, "beta_1", beta_1)
        self.beta_2 = _check_unit_interval(self._display_name, "beta_2", beta_2)
        self.epsilon, self.amsgrad = epsilon, amsgrad

    def step(self, gradient: Array, slots: Sequence[Variable]) -> Array:
        square = jnp.real(gradient * jnp.conj(gradient))
        mean = slots[0].assign_add((gradient - slots[0].value) * (1 - self.beta_1)).value
        second_moment = slots[1].assign_add((square - slots[1].value) * (1 - self.beta_2)).value
        if self.amsgrad:
            second_moment = slots[2].assign(jnp.maximum(slots[2].value, second_moment)).value
        count = (self.iterations.value + 1).astype(square.dtype)
        rate = self.learning_rate * jnp.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return mean * jnp.astype(rate, square.dtype) / (jnp.sqrt(second_moment) + self.epsilon)
