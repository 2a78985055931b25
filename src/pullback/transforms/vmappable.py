"""Types that are registered with their own rules for entering and leaving `vmap`.

`vmap` boxes each instance, so that the rest of it sees one opaque, unmapped leaf.
"""

from typing import Any, NamedTuple

from pullback.core import tree
from pullback.core.array import as_array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.tree import PyTree
from pullback.core.types import as_axis
from pullback.interpreters.batching import BatchTrace
from pullback.primitives.shapes import iota, move_axis, move_batch_to_front
from pullback.transforms.arguments import Function


class _Rules(NamedTuple):
    spec_type: type
    to_element: Function
    from_element: Function


_rules: dict[type, _Rules] = {}


def register_vmappable(
    data_type: type, spec_type: type, axis_size_type: type, to_elt: Function, from_elt: Function,
    make_iota: Function | None,
) -> None:  # fmt: skip
    """Have `vmap` map instances of `data_type`, whose axes are given as `spec_type`, by two rules.

    `to_elt(recurse, get_index, x, spec)` returns one example of the argument `x`, by calling
    `recurse(part, axis)` on its mapped parts. `from_elt(recurse, size, example, spec)` stacks a
    result, by calling `recurse(size, part, axis)`.
    """
    if axis_size_type is not int or make_iota is not None:
        message = (
            "register_vmappable supports only axis_size_type=int and make_iota=None, but got "
            f"{axis_size_type} and {make_iota}."
        )
        raise make_error(NotImplementedError, message)
    _rules[data_type] = _Rules(spec_type, to_elt, from_elt)


def unregister_vmappable(data_type: type) -> None:
    """Remove the rules of `data_type`."""
    del _rules[data_type]


def is_axis_spec(spec: object) -> bool:
    """Whether `spec` is an integer, or of a registered `spec_type`."""
    return type(spec) is int or any(type(spec) is rules.spec_type for rules in _rules.values())


@frozen
class Boxed:
    """An instance of a registered type, as a pytree leaf, and its entry of `in_axes`."""

    value: Any
    spec: Any = None

    def infer_axis_sizes(self) -> list[int]:
        """Return the size of the mapped axis, if the value has a `shape` that `spec` indexes."""
        has_size = type(self.spec) is int and hasattr(self.value, "shape")
        return [self.value.shape[self.spec]] if has_size else []


def box_registered_nodes(pytree: PyTree) -> PyTree:
    if not _rules:
        return pytree
    leaves, structure = tree.flatten(pytree, lambda x: type(x) in _rules)
    if not any(type(x) in _rules for x in leaves):
        return pytree
    return structure.unflatten(Boxed(x) if type(x) in _rules else x for x in leaves)


def convert_to_element(trace: BatchTrace, x: Any, spec: Any) -> Any:
    """Return one example of `x`, which `trace` maps as `spec` says."""
    if rules := _rules.get(type(x)):
        recurse = lambda part, axis: convert_to_element(trace, part, axis)
        return rules.to_element(recurse, lambda: trace.join(iota(trace.axis.size), 0), x, spec)
    if spec is None:
        return x
    x = as_array(x, "vmap")
    if x.shape[dim := as_axis(spec, x.ndim)] != trace.axis.size:
        message = (
            f"vmap needs mapped axes of size {trace.axis.size}, but got axis {dim} of {x.aval}."
        )
        raise make_error(ValueError, message)
    return trace.join(x, dim)


def stack_boxed_results(trace: BatchTrace, leaves: list[Any], specs: list[Any]) -> list[Any]:
    """Apply `from_elt` to each boxed leaf. `trace` is active, so the rule may compute on it."""
    if not _rules:
        return leaves
    return [
        Boxed(convert_from_element(trace, y.value, spec)) if type(y) is Boxed else y
        for y, spec in zip(leaves, specs)
    ]


def convert_from_element(trace: BatchTrace, example: Any, spec: Any) -> Any:
    """Return the examples of `trace` that `example` stands for, stacked as `spec` says."""
    if rules := _rules.get(type(example)):
        recurse = lambda _, part, axis: convert_from_element(trace, part, axis)
        return rules.from_element(recurse, trace.axis.size, example, spec)
    (y,), (dim,) = trace.split([example])
    if spec is not None:
        y = move_batch_to_front(trace.axis, as_array(y, "vmap"), dim)
        return move_axis(y, 0, as_axis(spec, y.ndim))
    if dim is not None:
        raise make_error(ValueError, f"vmap has out_axes None for a mapped {example.aval}.")
    return y
