"""Functions with a user-defined batching rule for `vmap`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pullback import lax
from pullback.control.custom_batching import Batched, CustomBatching
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Axis
from pullback.core.staging import trace_graph
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    bind_positional_args,
    describe_transform,
    get_wrapped_rule_setter,
    list_named_arguments,
)
from pullback.transforms.closures import call_with_substitution

__all__ = ["custom_vmap", "sequential_vmap"]


class custom_vmap:
    """A function that `vmap` maps by the rule given to `def_vmap`.

    Unlike in JAX, reverse mode works. Under `vmap`, a derivative is that of the rule,
    which then gets every differentiated argument mapped.
    """

    vmap_rule: Function | None = None

    def __init__(self, fun: Function) -> None:
        self.description = describe_transform("custom_vmap", fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun

    __getattr__ = get_wrapped_rule_setter

    def def_vmap[F: Function](self, vmap_rule: F) -> F:
        """Set the rule `(axis_size, in_batched, *args) -> (result, out_batched)`.

        The two pytrees of booleans say which leaves have the examples, along their first axis.
        """
        self.vmap_rule = vmap_rule
        return vmap_rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.trace is EAGER:
            return self.fun(*args, **kwargs)
        args, description = (
            bind_positional_args(self.fun, args, kwargs, self.description),
            self.description,
        )
        leaves, in_tree = tree.flatten(args)
        arrays = as_arrays(leaves, description, lambda: list_named_arguments(self.fun, args, {}))
        flat = FlattenedFunction(self.fun, in_tree, description)
        graph, captured = trace_graph(flat, [x.aval for x in arrays], description)
        rule = _FlatBatchingRule(self, in_tree, flat.out_tree, graph.out_types, captured)
        return flat.out_tree.unflatten(CustomBatching(graph, rule).bind(*captured, *arrays))


@dataclass(frozen=True, eq=False)
class _FlatBatchingRule:
    """The user's rule for one call, on flat operands that start with the `captured` arrays."""

    custom: custom_vmap
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    out_types: Sequence[ArrayType]
    captured: Sequence[Array]

    def __call__(self, axis: Axis, operands: Sequence[Array], mapped: Sequence[bool]) -> Batched:
        rule, description, captured_count = (
            self.custom.vmap_rule,
            self.custom.description,
            len(self.captured),
        )
        if rule is None:
            message = f"No batching rule is defined for {description}."
            raise make_error(AttributeError, message, fix="Give it one with def_vmap.")
        if any(mapped[:captured_count]):
            message = f"{description} closes over a mapped array, which its rule cannot know."
            raise make_error(ValueError, message, fix="Pass that array as an argument.")
        out_mapped: list[bool] = []

        def run_rule() -> list[Array]:
            in_batched = list(self.in_tree.unflatten(mapped[captured_count:]))
            result, out_batched = rule(
                axis.size, in_batched, *self.in_tree.unflatten(operands[captured_count:])
            )
            out_mapped.extend(map(bool, tree.leaves(out_batched)))
            return self._validate_result(result, out_batched, axis.size)

        return call_with_substitution(self.captured, operands, run_rule, description), out_mapped

    def _validate_result(self, result: PyTree, out_batched: PyTree, size: int) -> list[Array]:
        """Return the leaves of the rule's `result`, validated for a batch of `size`."""
        description, (leaves, structure) = self.custom.description, tree.flatten(result)
        outs = as_arrays(leaves, description, lambda: [("its rule's result", result)])
        shapes = [
            (size,) * bool(m) + t.shape for m, t in zip(tree.leaves(out_batched), self.out_types)
        ]
        structures_match = structure == tree.structure(out_batched) == self.out_tree
        if not structures_match or shapes != [y.shape for y in outs]:
            raise make_error(
                ValueError,
                f"The rule of {description} disagrees with its function on {size} examples.",
                ("the function returns", self.out_tree.unflatten(self.out_types)),
                ("the rule returns", structure.unflatten(y.aval for y in outs)),
                ("its out_batched", out_batched),
            )
        return outs


def sequential_vmap(f: Function) -> custom_vmap:
    """Wrap `f` so that `vmap` maps it with a loop over the batch."""
    sequential = custom_vmap(f)

    @sequential.def_vmap
    def map_sequentially(
        axis_size: int, in_batched: PyTree, *args: PyTree
    ) -> tuple[PyTree, PyTree]:
        (leaves, in_tree), mapped = tree.flatten(args), tree.leaves(in_batched)
        unmapped_leaves, mapped_leaves = partition(mapped, leaves)
        result = lax.map(
            lambda xs: sequential(*in_tree.unflatten(merge(mapped, unmapped_leaves, xs))),
            mapped_leaves,
        )
        return result, tree.tree_map(lambda _: True, result)

    return sequential
