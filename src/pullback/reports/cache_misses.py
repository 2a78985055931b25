"""Explain a retrace or recompilation by comparing the call with the most similar earlier one."""

import dataclasses
import reprlib
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from pullback.core import tree
from pullback.core.primitive import Primitive
from pullback.core.settings import active
from pullback.core.tree import PyTreeDef
from pullback.core.types import ArrayType
from pullback.transforms.arguments import list_named_leaves
from pullback.transforms.specialization import Arguments, Traceable

_MAX_DIFFERENCES = 3


@dataclass(frozen=True)
class Signature:
    """A textual description of a trace's cache key. It keeps no arrays alive."""

    properties: Mapping[str, str]
    structures: Mapping[str, PyTreeDef]
    statics: Sequence[str] = ()
    function: weakref.ref[Traceable] | None = None
    is_internal: bool = False
    """Whether pullback's own library code applied `jit`, rather than the user."""
    subgraph_hashes: Hashable = None
    is_backward: bool = False

    @staticmethod
    def from_call(call: Arguments, types: Sequence[ArrayType]) -> "Signature":
        named_arguments, type_of = (
            call.list_named_arguments(),
            {id(leaf): t for leaf, t in zip(call.leaves, types)},
        )
        facts = {
            f"`{name}`": _format_type(type_of[id(leaf)])
            for name, leaf in list_named_leaves(named_arguments)
            if id(leaf) in type_of
        }
        statics = {
            f"the static argument `{call.get_argument_name(position)}`": value
            for position, value in call.static.items()
        }
        facts |= {name: reprlib.repr(value) for name, value in statics.items()}
        structures = {name: tree.flatten_exactly(value)[1] for name, value in named_arguments}
        is_internal = (getattr(call.function.fun, "__module__", None) or "").startswith("pullback.")
        is_internal &= "<locals>" in getattr(call.function.fun, "__qualname__", "")
        facts |= _describe_settings()
        return Signature(facts, structures, list(statics), weakref.ref(call.function), is_internal)

    @staticmethod
    def from_primitive(
        primitive: Primitive, types: Sequence[ArrayType], backward: bool
    ) -> "Signature":
        facts = {f"operand {n}": _format_type(t) for n, t in enumerate(types)}
        facts |= {f"its {name}": reprlib.repr(x) for name, x in primitive.parameters().items()}
        bodies = tuple(map(hash, primitive.subgraphs()))
        return Signature(facts, {}, subgraph_hashes=bodies, is_backward=backward)


def _format_type(aval: ArrayType) -> str:
    weak = " (weakly typed, like a Python number)" if aval.weak_type else ""
    return f"{ArrayType(aval.shape, aval.dtype)}{weak}"


def _describe_settings() -> dict[str, str]:
    return {f"the setting {k}": repr(v) for k, v in dataclasses.asdict(active.settings).items()}


def explain_cache_miss(current: Signature, earlier: Sequence[Signature]) -> str:
    """Return why `current` matches none of the `earlier` traces of the same function."""
    same_function = [previous for previous in earlier if previous.function is current.function]
    nearest = min(
        (_list_differences(previous, current) for previous in reversed(same_function or earlier)),
        key=len,
    )
    if len(nearest) > _MAX_DIFFERENCES:
        nearest[_MAX_DIFFERENCES:] = [f"and {len(nearest) - _MAX_DIFFERENCES} more differences"]
    if nearest:
        return "\n".join(nearest)
    if not same_function and current.is_internal:
        return "this solver traces its function at every call\nCall it under jit."
    if not same_function:
        return (
            "it is a new jit function, with traces of its own\nApply jit once, and keep the result."
        )
    if current.subgraph_hashes:
        return (
            "its body changed, perhaps in a scalar that it captures\n"
            "Put it under jit, with that scalar as an argument."
        )
    if current.statics:
        return (
            f"{' or '.join(current.statics)} prints as before, but is not equal\n"
            "Pass the same object, or give its class __eq__ and __hash__."
        )
    return "its trace was not kept: it captures a traced array, or the caches were cleared"


def _list_differences(previous: Signature, current: Signature) -> list[str]:
    if list(previous.structures) != list(current.structures):
        return [
            f"it was given ({', '.join(previous.structures)}), now "
            f"({', '.join(current.structures)})"
        ]
    structure_changes = [
        f"`{name}` has another structure: "
        + (
            tree.describe_difference(previous.structures[name], structure)
            or "its keys are in another order"
        )
        for name, structure in current.structures.items()
        if structure != previous.structures[name]
    ]
    return structure_changes or [
        f"{name} was {previous.properties.get(name, 'absent')}, now "
        f"{current.properties.get(name, 'absent')}"
        for name in {**previous.properties, **current.properties}
        if previous.properties.get(name) != current.properties.get(name)
    ]
