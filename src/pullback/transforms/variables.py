"""`Variable`, a mutable array for a model's state, and its functionalization under tracing.

A graph is stateless. During tracing, each external variable that the function reads becomes an
extra input, and each that it assigns an extra output. Every call loads and stores them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes, tree
from pullback.core.array import PYTHON_SCALARS, Array, Values, as_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import get_display_name, make_error
from pullback.core.frozen import frozen
from pullback.core.narrowing import resolve_dtype
from pullback.core.staging import ClosedTrace
from pullback.core.tracing import EAGER, Trace, Tracer, tracing
from pullback.core.tree import GetAttrKey, NodeType, PyTree
from pullback.core.types import ArrayType, Shape, format_shape
from pullback.interpreters.batching import BatchTrace
from pullback.interpreters.jvp import JVPTrace, JVPTracer
from pullback.primitives.elementwise import convert, stop_gradient
from pullback.transforms.arguments import Function
from pullback.transforms.refs import Ref, RefTrace, get_base, is_ref, is_staged


class Incidental[T]:
    """Pytree auxiliary data that is passed to copies of a node, but ignored in comparisons."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Incidental)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "..."


class Variable:
    """An array that can be assigned, also under `jit`. Its shape and dtype never change.

    It stands for its current value wherever an array may. It is a pytree too, so `grad` and `vmap`
    give their function a copy. `regularizer` adds to a layer's `losses`, and an optimizer applies
    `constraint` after each step.

    >>> steps = Variable(0)
    >>> jit(lambda: steps.assign_add(2))().numpy().item()
    2
    """

    __array_priority__ = 100
    freeze_count = 0
    """How often it, or a layer that holds it, was frozen or unfrozen. Older traces are stale."""

    def __init__(
        self, initial_value: Any, trainable: bool = True, name: str | None = None,
        dtype: DTypeLike = None, *, regularizer: Function | None = None,
        constraint: Function | None = None,
    ) -> None:  # fmt: skip
        value = _as_value(initial_value() if callable(initial_value) else initial_value, dtype)
        self._value, self._home = stop_gradient(convert(value, value.dtype)), _find_owner_trace()
        self._trainable, self.regularizer, self.constraint = trainable, regularizer, constraint
        self.name = name
        self.lineage = object()
        """An identity token that pytree copies inherit, so that an optimizer can match them."""

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.freeze_count += value != self._trainable
        self._trainable = value

    @property
    def aval(self) -> ArrayType:
        return self._value.aval

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def value(self) -> Array:
        """The current value."""
        value = self._value
        if tracing.trace is EAGER or not isinstance(value, Array):
            return value
        for trace in self._iter_inner_traces():
            if isinstance(trace, StateTrace):
                value = trace.read(self, self.aval)
                break
            if isinstance(trace, ClosedTrace):
                message = (
                    f"A custom rule reads {self._display_name}, and would capture it as a constant."
                )
                fix = "Pass its .value to the function as an argument, instead of closing over it."
                raise make_error(ValueError, message, fix=fix)
        outer_tapes = value.owner.tapes if isinstance(value, Tracer) else ()
        for tape in tracing.trace.tapes[len(outer_tapes) :]:
            value = tape.record_read(self, value)
        return value

    def assign(self, value: Any) -> "Variable":
        """Set the value and return the variable. No derivative flows through an assignment."""
        new_value = self.convert_value(value)
        if tracing.trace is not EAGER:
            new_value = stop_gradient(new_value)
        if self._home is not None and self._home.has_ended:
            message = (
                f"{self._display_name} was made inside {self._home.description}, and is assigned "
                "after it."
            )
            raise make_error(ValueError, message, fix="Make it outside, or in a layer's build().")
        for trace in _iter_traces():
            if isinstance(trace, (JVPTrace, BatchTrace)):
                trace.assigned_variables += (self,)
        for trace in self._iter_inner_traces():
            if isinstance(trace, StateTrace):
                trace.assigned[id(self)] = self, new_value
                return self
            if is_staged(trace) or (isinstance(new_value, Tracer) and new_value.owner is trace):
                reason = (
                    "is traced only once" if is_staged(trace) else "has a value for each example"
                )
                fix = "Return or carry the new value, and assign it outside."
                if not is_staged(trace):
                    fix += "\nFor BatchNormalization, use GroupNormalization or training=False."
                raise make_error(
                    ValueError,
                    f"Cannot assign {self._display_name} inside {trace.description}, which "
                    f"{reason}.",
                    fix=fix,
                )
        self._value = new_value
        return self

    def assign_add(self, delta: Any) -> "Variable":
        return self.assign(self.value + delta)

    def assign_sub(self, delta: Any) -> "Variable":
        return self.assign(self.value - delta)

    def numpy(self) -> Values:
        """Return a copy of the value as a NumPy array."""
        return np.array(self.value)

    def convert_value(self, value: Any) -> Array:
        """Convert `value` to the variable's dtype. Raise if its shape or dtype is incompatible."""
        if isinstance(value, Array) and value.aval is self.aval:
            return value
        convert_directly = dtypes.is_inexact(self.dtype) and isinstance(value, (float, list, tuple))
        new_value = _as_value(value, self.dtype if convert_directly else None)
        kinds = dtypes.get_kind(new_value.dtype) + dtypes.get_kind(self.dtype)
        is_castable = kinds[0] == kinds[1] or kinds in _CASTABLE_KIND_PAIRS
        if new_value.shape != self.shape or not is_castable:
            message = (
                f"Cannot assign {new_value.aval} to {self._display_name}, which holds {self.aval}."
            )
            fix = f"Give it an array of shape {format_shape(self.shape)} and dtype {self.dtype}."
            raise make_error(ValueError if is_castable else TypeError, message, fix=fix)
        return convert(new_value, self.dtype, self.aval.weak_type)

    @property
    def _display_name(self) -> str:
        return f"the variable `{self.name}`" if self.name else get_display_name(self, "a variable")

    def _iter_inner_traces(self) -> Iterator[Trace]:
        """Yield the traces entered after the variable was created, innermost first."""
        return itertools.takewhile(lambda trace: trace is not self._home, _iter_traces())

    def __jax_array__(self) -> Array:
        return as_array(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Array, name):
            raise AttributeError(f"'Variable' object has no attribute {name!r}")
        return getattr(self.value, name)

    def __repr__(self) -> str:
        name = f", name={self.name!r}" if self.name else ""
        return f"Variable({self._value!r}{name}{'' if self.trainable else ', trainable=False'})"


_CASTABLE_KIND_PAIRS = {"bi", "bu", "bf", "bc", "iu", "ui", "if", "uf", "ic", "uc", "fc"}


def _as_value(data: Any, dtype: DTypeLike) -> Array:
    target_dtype = None if dtype is None else resolve_dtype(dtype)
    if isinstance(data, (list, tuple, *PYTHON_SCALARS)):
        scalar_types = set(map(type, tree.leaves(data))) or {float}
        if scalar_types.issubset(PYTHON_SCALARS):  # Convert directly, to avoid double rounding.
            widest = max(scalar_types, key=PYTHON_SCALARS.index)
            data = np.array(data, target_dtype or dtypes.get_default_dtype(widest))
    value = as_array(data, "A variable")
    return value if target_dtype is None else convert(value, target_dtype)


def _iter_traces() -> Iterator[Trace]:
    """Yield the active traces other than the eager one, innermost first."""
    trace = tracing.trace
    while trace is not EAGER:
        yield trace
        trace = trace.parent


def _find_owner_trace() -> Trace | None:
    """Return the innermost trace that a new variable must not outlive, or None."""
    trace = tracing.trace
    while trace is not EAGER and not is_staged(trace) and not isinstance(trace, BatchTrace):
        trace = trace.parent
    if isinstance(trace, StateTrace):
        trace.has_variables = True
    return None if trace is EAGER else trace


def _flatten_variable(v: Variable) -> tuple[list[Any], Any]:
    return [v.value], (v.trainable, v.regularizer, v.constraint, Incidental((v.name, v.lineage)))


def _flatten_variable_with_keys(v: Variable) -> tuple[list[Any], Any]:
    (value,), data = _flatten_variable(v)
    return [(GetAttrKey("value"), value)], data


def _unflatten_variable(data: Any, children: Sequence[Any]) -> Variable:
    v = object.__new__(Variable)
    v._trainable, v.regularizer, v.constraint, incidental = data
    (v.name, v.lineage), v._value, v._home = incidental.value, children[0], _find_owner_trace()
    return v


tree.register(
    Variable, NodeType(_flatten_variable, _unflatten_variable, _flatten_variable_with_keys)
)


def _make_forwarding_method(name: str) -> Function:
    return lambda v, *args, **kwargs: getattr(v.__jax_array__(), name)(*args, **kwargs)


def _raise_in_place_error(v: Variable, *_: Any) -> None:
    fix = "Write v.assign(new), v.assign_add(delta), or v.assign(v.at[i].set(x))."
    raise make_error(TypeError, f"An operator cannot change {v._display_name}.", fix=fix)


_ARITHMETIC_OPERATORS = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor",
    "lshift", "rshift",
)  # fmt: skip
_OTHER_SPECIAL_METHODS = (
    "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "divmod", "rdivmod", "round",
    "getitem", "len", "iter", "contains", "bool", "int", "index", "float", "complex", "array",
    "format",
)  # fmt: skip
for _name in (
    *_ARITHMETIC_OPERATORS,
    *(f"r{name}" for name in _ARITHMETIC_OPERATORS),
    *_OTHER_SPECIAL_METHODS,
):
    setattr(Variable, f"__{_name}__", _make_forwarding_method(f"__{_name}__"))
for _name in *(f"i{name}" for name in _ARITHMETIC_OPERATORS), "setitem":
    setattr(Variable, f"__{_name}__", _raise_in_place_error)


def is_variable(x: Any) -> bool:
    return isinstance(x, Variable)


def list_variables(pytree: PyTree) -> list[Variable]:
    return list(filter(is_variable, tree.leaves(pytree, is_variable)))


def stop_variable_gradient(variable: Variable) -> None:
    """Make `variable`, a copy of an argument of a derivative, a constant to that derivative."""
    if type(variable._value) is JVPTracer:
        variable._value = stop_gradient(variable._value)


def store_assigned_copies(
    trace: Trace, arguments: PyTree, copies: PyTree, kept: PyTree = None
) -> None:
    """Give each variable of `arguments` the value that its copy was assigned under `trace`.

    A copy that is mapped, or that is among the variables of `kept`, is left out.
    """
    assigned_ids = set(map(id, trace.assigned_variables))
    kept_ids, stored_ids = set(map(id, list_variables(kept))), set[int]()
    for variable, copy in zip(list_variables(arguments), list_variables(copies)):
        is_left_out = copy is variable or copy.shape != variable.shape or id(copy) in kept_ids
        if id(copy) in assigned_ids and not is_left_out:
            if id(variable) in stored_ids or id(variable) in assigned_ids:
                raise _make_aliasing_error(trace.description, variable._display_name)
            stored_ids.add(id(variable))
            variable.assign(copy._value)


def _make_aliasing_error(description: str, name: str) -> Exception:
    message = f"{description} assigns {name}, which reaches it in two ways."
    fix = "Pass it only once, or let the function close over it and do not pass it."
    return make_error(ValueError, message, fix=fix)


def list_state(pytree: PyTree) -> list[Any]:
    """Return the variables and the refs in `pytree`."""
    return [x for x in tree.leaves(pytree, is_variable) if is_variable(x) or is_ref(x)]


def _sum_freeze_counts(states: Sequence[Any]) -> int:
    return sum(state.freeze_count for state in states if is_variable(state))


def _get_local_value(state: Any) -> Any:
    return state._value if is_variable(state) else state.local_value


@frozen
class State:
    """The variables and refs that correspond to the trailing inputs and outputs of a graph."""

    description: str
    reads: Sequence[Variable]
    writes: Sequence[Variable | int]
    """An integer is an index into the variables in the arguments."""
    takes_variables: bool
    freeze_count: int = 0
    """The total `freeze_count` of `reads` when they were traced."""

    @property
    def is_stale(self) -> bool:
        """Whether one of `reads` was frozen or unfrozen after it was traced."""
        return bool(self.reads) and _sum_freeze_counts(self.reads) != self.freeze_count

    def __bool__(self) -> bool:
        return bool(self.reads or self.writes)

    def load(self) -> list[Array]:
        return [variable.value for variable in self.reads]

    def store(self, outs: Sequence[Array], arguments: PyTree) -> Sequence[Array]:
        """Assign the trailing `outs` to their variables, and return the remaining results."""
        if not self.writes:
            return outs
        argument_variables = list_state(arguments) if self.takes_variables else []
        targets = [argument_variables[w] if isinstance(w, int) else w for w in self.writes]
        if argument_variables:
            self._check_distinct(targets, argument_variables)
        result_count = len(outs) - len(targets)
        for variable, value in zip(targets, outs[result_count:]):
            variable.assign(value)
        return outs[:result_count]

    def _check_distinct(
        self, targets: Sequence[Variable], argument_variables: Sequence[Variable]
    ) -> None:
        """Raise if an assigned variable is aliased: arguments are copies, which miss the write."""
        captured_ids = {id(v) for v in (*self.reads, *self.writes) if not isinstance(v, int)}
        argument_ids = [id(get_base(v)) for v in argument_variables]
        reference_counts = Counter([*captured_ids, *argument_ids])
        for variable in targets:
            if reference_counts[id(get_base(variable))] > 1:
                name = variable._display_name if is_variable(variable) else "a ref"
                raise _make_aliasing_error(self.description, name)


class StateTrace(RefTrace):
    """Stages a function that may read and assign variables and refs."""

    def __init__(self, description: str, names: Callable[[], Sequence[str]]) -> None:
        super().__init__(description, names)
        self.has_variables = False
        self._arguments: list[tuple[Any, Array | None]] = []

    def new_argument(self, aval: ArrayType, is_ref: bool) -> Array | Ref:
        """Return a new input, as a ref if `is_ref`."""
        self.has_variables |= is_ref
        return Ref(self.new_input(aval), is_argument=True) if is_ref else self.new_input(aval)

    def record_arguments(self, arguments: PyTree) -> None:
        if self.has_variables:
            self._arguments = [(v, _get_local_value(v)) for v in list_state(arguments)]

    def collect_state(self) -> tuple[State, list[Array]]:
        """Return the variables that the function read and wrote, and the written values."""
        writes: list[tuple[Variable | int, Array]] = [*self.assigned.values()]
        for i, (argument, initial_value) in enumerate(self._arguments):
            if (value := _get_local_value(argument)) is not initial_value:
                writes.append((i, value))
        reads = [variable for variable, _ in self.loaded.values()]
        state = State(
            self.description,
            reads,
            [w for w, _ in writes],
            bool(self._arguments),
            _sum_freeze_counts(reads),
        )
        return state, [value for _, value in writes]
