"""Optimizers as three functions: `init(params)`, `update(step, grads, state)`, `params(state)`.

Each is written for one array, whose state is a tuple that starts with the array itself, and
`optimizer` extends it to pytrees. A step size is a number, or a function of the step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pullback.numpy as jnp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tree import leaves as leaves_of
from pullback.transforms.arguments import Function

__all__ = [
    "JoinPoint", "Optimizer", "OptimizerState", "Schedule", "adagrad", "adam", "adamax",
    "clip_grads", "constant", "exponential_decay", "inverse_time_decay", "l2_norm", "make_schedule",
    "momentum", "nesterov", "optimizer", "pack_optimizer_state", "piecewise_constant",
    "polynomial_decay", "rmsprop", "rmsprop_momentum", "sgd", "sm3", "unpack_optimizer_state",
]  # fmt: skip

Schedule = Callable[[Any], Any]
type _StepSize = float | Schedule
type _OptimizerFunctions = tuple[Function, Function, Function]


class OptimizerState(NamedTuple):
    """The flattened state of each parameter, and the treedefs that unflatten them."""

    packed_state: Sequence[Sequence[Any]]
    tree_def: PyTreeDef
    subtree_defs: tuple[PyTreeDef, ...]


tree.register(
    OptimizerState,
    tree.NodeType(lambda s: (s[:1], s[1:]), lambda defs, packed: OptimizerState(*packed, *defs)),
)


class Optimizer(NamedTuple):
    """The `init`, `update` and `get_params` functions of an optimizer over pytrees."""

    init_fn: Function
    update_fn: Function
    params_fn: Function


def _pack_states(structure: PyTreeDef, states: Sequence[PyTree]) -> OptimizerState:
    pairs = list(map(tree.flatten, states))
    return OptimizerState(tuple(x for x, _ in pairs), structure, tuple(t for _, t in pairs))


def _unpack_states(state: OptimizerState) -> list[PyTree]:
    return list(map(PyTreeDef.unflatten, state.subtree_defs, state.packed_state))


def optimizer(opt_maker: Callable[..., _OptimizerFunctions]) -> Callable[..., Optimizer]:
    """Extend `opt_maker`, which returns `(init, update, get_params)` for one array, to pytrees."""

    @functools.wraps(opt_maker)
    def make_optimizer(*args: Any, **kwargs: Any) -> Optimizer:
        init, update, get_params = opt_maker(*args, **kwargs)

        def init_tree(params: PyTree) -> OptimizerState:
            leaves, structure = tree.flatten(params)
            return _pack_states(structure, list(map(init, leaves)))

        def update_tree(step: Any, grads: PyTree, state: OptimizerState) -> OptimizerState:
            leaves, structure = tree.flatten(grads)
            if reason := tree.describe_difference(state.tree_def, structure):
                raise make_error(TypeError, f"The parameters and their gradients differ: {reason}.")
            new_state = _pack_states(
                structure, [update(step, *pair) for pair in zip(leaves, _unpack_states(state))]
            )
            if new_state.subtree_defs != state.subtree_defs:
                message = f"The update of {opt_maker.__name__} changed the structure of its state."
                raise make_error(TypeError, message)
            return new_state

        return Optimizer(
            init_tree,
            update_tree,
            lambda s: s.tree_def.unflatten(map(get_params, _unpack_states(s))),
        )

    return make_optimizer


def _make_descent_optimizer(
    step_size: _StepSize, moment_count: int, compute_direction: Function
) -> _OptimizerFunctions:
    """Return the functions of an optimizer whose update is `x - step_size * d`, where
    `compute_direction(step, gradient, *moments)` returns `d` and the new moments.
    """
    schedule = make_schedule(step_size)

    def update(step: Any, g: Array, state: Sequence[Any]) -> tuple[Any, ...]:
        d, *new_moments = compute_direction(step, g, *state[1:])
        return state[0] - schedule(step) * d, *new_moments

    return lambda x: (x, *[jnp.zeros_like(x)] * moment_count), update, lambda state: state[0]


def _update_moving_average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _divide_by_sqrt(g: Array, squares: Array) -> Any:
    return g * jnp.where(squares > 0, 1 / jnp.sqrt(squares), 0)


@optimizer
def sgd(step_size: _StepSize) -> _OptimizerFunctions:
    """Plain gradient descent."""
    schedule = make_schedule(step_size)
    return lambda x: x, lambda step, g, x: x - schedule(step) * g, lambda x: x


@optimizer
def momentum(step_size: _StepSize, mass: float) -> _OptimizerFunctions:
    """Gradient descent with Polyak (heavy-ball) momentum of coefficient `mass`."""
    return _make_descent_optimizer(step_size, 1, lambda _, g, velocity: [mass * velocity + g] * 2)


@optimizer
def nesterov(step_size: _StepSize, mass: float) -> _OptimizerFunctions:
    """Gradient descent with Nesterov momentum of coefficient `mass`."""

    def compute_direction(step: Any, g: Array, velocity: Array) -> Sequence[Array]:
        velocity = mass * velocity + g
        return mass * velocity + g, velocity

    return _make_descent_optimizer(step_size, 1, compute_direction)


@optimizer
def adagrad(step_size: _StepSize, momentum: float = 0.9) -> _OptimizerFunctions:
    """Adagrad: divide each gradient by the root of the accumulated squares, then apply
    `momentum`.
    """

    def compute_direction(step: Any, g: Array, squares: Array, mean: Array) -> Sequence[Array]:
        squares = squares + jnp.square(g)
        mean = _update_moving_average(mean, _divide_by_sqrt(g, squares), momentum)
        return mean, squares, mean

    return _make_descent_optimizer(step_size, 2, compute_direction)


@optimizer
def rmsprop(step_size: _StepSize, gamma: float = 0.9, eps: float = 1e-8) -> _OptimizerFunctions:
    """RMSProp: divide each gradient by its moving root mean square, with decay rate `gamma`."""

    def compute_direction(step: Any, g: Array, squares: Array) -> Sequence[Array]:
        squares = _update_moving_average(squares, jnp.square(g), gamma)
        return g / jnp.sqrt(squares + eps), squares

    return _make_descent_optimizer(step_size, 1, compute_direction)


@optimizer
def rmsprop_momentum(
    step_size: _StepSize, gamma: float = 0.9, eps: float = 1e-8, momentum: float = 0.9
) -> _OptimizerFunctions:
    """`rmsprop` with momentum. Each update is scaled by its step size before it enters the
    velocity.
    """
    schedule = make_schedule(step_size)

    def compute_direction(step: Any, g: Array, squares: Array, velocity: Array) -> Sequence[Array]:
        squares = _update_moving_average(squares, jnp.square(g), gamma)
        velocity = momentum * velocity + schedule(step) * g / jnp.sqrt(squares + eps)
        return velocity, squares, velocity

    return _make_descent_optimizer(1, 2, compute_direction)


@optimizer
def adam(
    step_size: _StepSize, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> _OptimizerFunctions:
    """Adam, of Kingma and Ba."""

    def compute_direction(step: Any, g: Array, m: Array, v: Array) -> Sequence[Array]:
        m, v = _update_moving_average(m, g, b1), _update_moving_average(v, jnp.square(g), b2)
        return _correct_bias(m, b1, step) / (jnp.sqrt(_correct_bias(v, b2, step)) + eps), m, v

    return _make_descent_optimizer(step_size, 2, compute_direction)


@optimizer
def adamax(
    step_size: _StepSize, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> _OptimizerFunctions:
    """Adam with a decaying infinity norm instead of the root mean square."""

    def compute_direction(step: Any, g: Array, m: Array, infinity_norm: Array) -> Sequence[Array]:
        m, infinity_norm = _update_moving_average(m, g, b1), jnp.maximum(b2 * infinity_norm, abs(g))
        return _correct_bias(m, b1, step) / (infinity_norm + eps), m, infinity_norm

    return _make_descent_optimizer(step_size, 2, compute_direction)


def _correct_bias(average: Array, decay: float, step: Any) -> Any:
    return average / (1 - jnp.asarray(decay, average.dtype) ** (step + 1))


@optimizer
def sm3(step_size: _StepSize, momentum: float = 0.9) -> _OptimizerFunctions:
    """`adagrad` that stores only the maximum accumulated square for each index of each axis."""

    def compute_direction(
        step: Any, g: Array, mean: Array, axis_maxima: Sequence[Array]
    ) -> Sequence[Any]:
        squares = functools.reduce(jnp.minimum, axis_maxima) + jnp.square(g)
        mean = _update_moving_average(mean, _divide_by_sqrt(g, squares), momentum)
        return mean, mean, _compute_axis_maxima(squares)

    def init(x: Array) -> tuple[Any, ...]:
        return x, jnp.zeros_like(x), _compute_axis_maxima(jnp.zeros_like(x))

    return init, *_make_descent_optimizer(step_size, 2, compute_direction)[1:]


def _compute_axis_maxima(x: Array) -> list[Array]:
    axes = range(x.ndim)
    return [jnp.max(x, tuple(j for j in axes if j != i), keepdims=True) for i in axes] or [x]


def constant(step_size: float) -> Schedule:
    """Return a schedule that is always `step_size`."""
    return lambda step: step_size


def exponential_decay(step_size: float, decay_steps: float, decay_rate: float) -> Schedule:
    """Return the schedule `step_size * decay_rate ** (step / decay_steps)`."""
    return lambda step: step_size * decay_rate ** (step / decay_steps)


def inverse_time_decay(
    step_size: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Schedule:
    """Return the schedule `step_size / (1 + decay_rate * step / decay_steps)`. With `staircase`,
    `step / decay_steps` is rounded down.
    """

    def get_step_size(step: Any) -> Any:
        periods = step / decay_steps
        return step_size / (1 + decay_rate * (jnp.floor(periods) if staircase else periods))

    return get_step_size


def polynomial_decay(
    step_size: float, decay_steps: float, final_step_size: float, power: float = 1.0
) -> Schedule:
    """Return a schedule that decays to `final_step_size` over `decay_steps`, as a `power` of the
    remaining fraction of steps, and is constant afterwards.
    """

    def get_step_size(step: Any) -> Any:
        remaining_fraction = 1 - jnp.minimum(step, decay_steps) / decay_steps
        return remaining_fraction**power * (step_size - final_step_size) + final_step_size

    return get_step_size


def piecewise_constant(boundaries: Any, values: Any) -> Schedule:
    """Return a schedule that advances through `values` after each step in `boundaries`."""
    boundaries, values = jnp.array(boundaries), jnp.array(values)
    if boundaries.ndim != 1 or values.shape != (boundaries.size + 1,):
        message = f"piecewise_constant got {boundaries.aval} boundaries and {values.aval} values."
        raise make_error(ValueError, message, fix="Give two sequences, with one more value.")
    return lambda step: values[jnp.sum(step > boundaries)]


def make_schedule(scalar_or_schedule: _StepSize) -> Schedule:
    """Return a callable unchanged, or convert a scalar to a constant schedule."""
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if jnp.ndim(scalar_or_schedule):
        raise make_error(TypeError, "A step size must be a scalar, or a function of the step.")
    return constant(scalar_or_schedule)


def l2_norm(tree: PyTree) -> Array:
    """The Euclidean norm of all the leaves together."""
    squares: list[Any] = [jnp.vdot(x, x) for x in leaves_of(tree)]
    return jnp.sqrt(sum(squares))


def clip_grads(grad_tree: PyTree, max_norm: float) -> PyTree:
    """`grad_tree`, scaled down if its `l2_norm` exceeds `max_norm`."""
    norm = l2_norm(grad_tree)
    return tree.tree_map(lambda g: jnp.where(norm < max_norm, g, g * (max_norm / norm)), grad_tree)


@dataclass
class JoinPoint:
    """A pytree leaf that wraps one parameter's optimizer state."""

    subtree: PyTree


def unpack_optimizer_state(opt_state: OptimizerState) -> PyTree:
    """Convert `opt_state` to a picklable pytree of `JoinPoint`s with the parameters' structure."""
    return opt_state.tree_def.unflatten(map(JoinPoint, _unpack_states(opt_state)))


def pack_optimizer_state(marked_pytree: PyTree) -> OptimizerState:
    """The inverse of `unpack_optimizer_state`."""
    points, structure = tree.flatten(marked_pytree)
    return _pack_states(structure, [point.subtree for point in points])
