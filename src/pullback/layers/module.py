"""`Module`: an object that holds variables and is a pytree. Layers and optimizers are modules."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, NoneType
from typing import Any

from pullback.core import tree
from pullback.core.array import Values
from pullback.core.errors import make_error
from pullback.core.tracing import EAGER, tracing, use_trace
from pullback.core.tree import GetAttrKey, NodeType, PyTreeDef
from pullback.interpreters.jvp import JVPTrace
from pullback.transforms.variables import Incidental, Variable, is_variable, stop_variable_gradient
from pullback.tree_util import keystr
from pullback.tree_view import view

_instance_counters: dict[str, Iterator[int]] = {}
_SCALAR_TYPES = frozenset([bool, int, float, str, FunctionType, NoneType, Incidental])


class Module:
    """A pytree whose children are the variables and modules in its attributes, including those in
    lists and dicts.

    All other attributes are static data of the pytree.
    """

    __slots__ = ("__dict__", "__weakref__", "_unflatten_trace")

    def __init__(self, name: str | None = None, trainable: bool = True) -> None:
        if name is None:
            prefix = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\w)(?=[A-Z][a-z])", "_", type(self).__name__)
            index = next(_instance_counters.setdefault(prefix, itertools.count()))
            name = f"{prefix}_{index}".lower().removesuffix("_0")
        self._name, self.trainable = Incidental(name), trainable

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        unflatten = functools.partial(_unflatten_module, cls)
        tree.register(
            cls, NodeType(_flatten_module, unflatten, _flatten_with_keys, cls._get_rng_state)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable" and value != vars(self).get(name, value):
            for variable in self.variables:
                variable.freeze_count += 1
        super().__setattr__(name, value)

    @property
    def name(self) -> str:
        return self._name.value

    @property
    def variables(self) -> list[Variable]:
        """The distinct variables: this module's first, then those of its submodules."""
        return self._collect_variables(only_trainable=False)

    weights = variables

    @property
    def trainable_variables(self) -> list[Variable]:
        """The trainable variables that are not in a module whose `trainable` is false."""
        return self._collect_variables(only_trainable=True)

    trainable_weights = trainable_variables

    @property
    def non_trainable_variables(self) -> list[Variable]:
        trainable = set(map(id, self.trainable_variables))
        return [v for v in self.variables if id(v) not in trainable]

    non_trainable_weights = non_trainable_variables

    def _collect_variables(self, only_trainable: bool) -> list[Variable]:
        if only_trainable and not self.trainable:
            return []
        attributes = [x for x in vars(self).values() if type(x) not in _SCALAR_TYPES]
        variables, nested_variables = [], []
        for x in tree.leaves(attributes, _is_child):
            if isinstance(x, Module):
                nested_variables += x._collect_variables(only_trainable)
            elif isinstance(x, Variable) and (x.trainable or not only_trainable):
                variables.append(x)
        return list({id(v): v for v in variables + nested_variables}.values())

    def count_params(self) -> int:
        return sum(v.aval.size for v in self.variables)

    def get_weights(self) -> list[Values]:
        """Copies of the values of its `variables`."""
        return [v.numpy() for v in self.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assign `weights` to `variables`. If any has the wrong shape or dtype, assign none."""
        variables = self.variables
        if len(weights) != len(variables):
            message = (
                f"{self._display_name} has {len(variables)} variables, but got {len(weights)} "
                "arrays."
            )
            raise make_error(
                ValueError, message, fix="A layer has its variables after its first call."
            )
        for v, value in zip(variables, [v.convert_value(w) for v, w in zip(variables, weights)]):
            v.assign(value)

    @property
    def _display_name(self) -> str:
        return f"{type(self).__name__} `{self.name}`"

    def _enter_variable_scope(self, fix: str) -> use_trace:
        """Return a context that creates variables eagerly, so that they outlive an enclosing `jit`
        trace.
        """
        trace = getattr(self, "_unflatten_trace", EAGER)
        if trace is not EAGER and not trace.has_ended:
            message = (
                f"{self._display_name} has no variables yet, and {trace.description} was given "
                "only a copy."
            )
            raise make_error(ValueError, message, fix=fix)
        return use_trace(EAGER)

    def _get_rng_state(self) -> Variable | None:
        """Return the state of its random stream, which is not a leaf and which copies share."""
        return None

    def _set_rng_state(self, state: Variable) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}(name={self.name!r}"]
        for key, child in _flatten_with_keys(self)[0]:
            text = _summarize_variable(child) if isinstance(child, Variable) else repr(child)
            lines.append(f"{key.steps[1:]}={text}".replace("\n", "\n  "))
        return ",\n  ".join(lines) + (",\n)" if len(lines) > 1 else ")")


def _summarize_variable(variable: Variable) -> str:
    if not hasattr(variable.value, "shape"):  # In a Hessian, for example, it is a whole model.
        return repr(variable.value)
    (leaf,) = view(variable).leaves
    notes = ", ".join(filter(None, [leaf.norm and f"norm {leaf.norm}", leaf.remark]))
    return f"{leaf.dtype}{leaf.shape}" + (f" ({notes})" if notes else "")


def _is_child(x: Any) -> bool:
    return isinstance(x, (Variable, Module))


_AuxData = tuple[tuple[str, ...], PyTreeDef, tuple[Any, ...]]
"""The attribute names, their tree structure, and their leaves, with None for each child."""


def _flatten_module(module: Module) -> tuple[list[Any], _AuxData]:
    leaves, structure = tree.flatten(list(vars(module).values()), _is_child)
    constants = tuple(None if _is_child(x) else x for x in leaves)
    return list(filter(_is_child, leaves)), (tuple(vars(module)), structure, constants)


@dataclass(frozen=True)
class _PathKey(GetAttrKey):
    """A multi-step key path. It prints as ".layers[0]", and its `name` is "layers.0"."""

    steps: str

    def __str__(self) -> str:
        return self.steps


def _flatten_with_keys(module: Module) -> tuple[list[tuple[_PathKey, Any]], _AuxData]:
    pairs = [
        (_PathKey(keystr(steps, simple=True, separator="."), keystr(steps)), x)
        for name, value in vars(module).items()
        for path, x in tree.iterate_with_paths(value, lambda _, x: _is_child(x))
        if _is_child(x) and (steps := (GetAttrKey(name), *path))
    ]
    return pairs, _flatten_module(module)[1]


def _unflatten_module(cls: type[Module], aux_data: _AuxData, children: Sequence[Any]) -> Module:
    (names, structure, constants), child_iterator = aux_data, iter(children)
    module = object.__new__(cls)
    values = structure.unflatten([next(child_iterator) if x is None else x for x in constants])
    vars(module).update(zip(names, values))
    module._unflatten_trace = tracing.trace
    if isinstance(tracing.trace, JVPTrace):  # The gradient of what is not trainable is zero.
        is_frozen = not vars(module).get("trainable", True)
        for variable in module.variables if is_frozen else filter(is_variable, children):
            if is_frozen or not variable.trainable:
                stop_variable_gradient(variable)
    return module
