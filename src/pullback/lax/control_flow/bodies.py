"""Tracing user functions into the subgraphs of loops and branches.

They are retraced on every call, so captured values are never stale. Compiled code is cached by
graph structure.
"""

import sys
from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes, hooks, tree
from pullback.core.array import PYTHON_SCALARS, Array, make_scalar
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Var
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import convert
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    list_named_arguments,
    list_named_leaves,
)
from pullback.transforms.refs import Ref, RefTrace

_CAPTURE_FIX = "If it is a constant, let the function capture it instead."

_FRAMES_PER_NESTING_LEVEL = 16
"""The most Python frames that a transform or a compiler pass takes to enter a subgraph."""


@frozen
class TracedFunction:
    """A traced function. The leading inputs of `graph` are the `captured` arrays."""

    graph: Graph
    captured: list[Array]
    out_tree: PyTreeDef
    reads: Sequence[Ref] = ()
    """The external refs whose initial values are the trailing inputs of `graph`."""
    writes: Sequence[Ref] = ()
    """The external refs whose final values are the trailing outputs of `graph`."""

    @property
    def out_types(self) -> list[ArrayType]:
        """The types of the function's own results."""
        return self.graph.out_types[: self.out_tree.num_leaves]

    def thread_refs(self, refs: Sequence[Ref], returns_refs: bool = True) -> "TracedFunction":
        """Return the function with the values of `refs` before its arguments and its results."""
        if not refs:
            return self
        inputs, outputs = self.graph.inputs, self.graph.outputs
        start, end = len(self.captured), len(inputs) - len(self.reads)
        result_count = self.out_tree.num_leaves
        loaded = dict(zip(self.reads, inputs[end:]))
        stored = dict(zip(self.writes, outputs[result_count:]))
        initial = [loaded.get(ref) or Var(ref.aval.inner_aval) for ref in refs]
        final = [stored.get(ref, var) for ref, var in zip(refs, initial)] * returns_refs
        graph = Graph(
            [*inputs[:start], *initial, *inputs[start:end]],
            self.graph.nodes,
            [*final, *outputs[:result_count]],
        )
        return TracedFunction(graph, self.captured, self.out_tree)

    @property
    def closure(self) -> tuple[Graph, list[Array]]:
        return self.graph, self.captured


def trace_body(
    f: Function, in_tree: PyTreeDef, types: Sequence[ArrayType], description: str
) -> TracedFunction:
    """Trace `f`. `in_tree` is the structure of the tuple of its arguments."""
    flat = FlattenedFunction(f, in_tree, description)
    with hooks.listener.trace_scope(description), RefTrace(description) as trace:
        results = flat(*map(trace.new_input, types))
        graph, captured = trace.finish(results + [y for _, y in trace.assigned.values()])
    _reserve_recursion_depth()
    reads, writes = ([ref for ref, _ in x.values()] for x in (trace.loaded, trace.assigned))
    return TracedFunction(graph, captured, flat.out_tree, reads, writes)


class ThreadedRefs:
    """The external refs of a loop or branch, which become its leading operands and results."""

    def __init__(self, functions: Sequence[TracedFunction]) -> None:
        self.writes = {ref for f in functions for ref in f.writes}
        self.refs = list(dict.fromkeys(ref for f in functions for ref in (*f.reads, *f.writes)))

    def load(self) -> list[Array]:
        return [ref.value for ref in self.refs]

    def store(self, outs: Sequence[Array]) -> Sequence[Array]:
        """Assign the leading `outs` to the refs that were written, and return the others."""
        for ref, value in zip(self.refs, outs):
            if ref in self.writes:
                ref.assign(value)
        return outs[len(self.refs) :]


def _reserve_recursion_depth() -> None:
    """Raise the recursion limit, if passes over a body that is nested this deeply could exceed it.

    It is called after tracing, so unbounded recursion in the user's code still raises.
    """
    depth, enclosing = 0, tracing.trace
    while enclosing is not EAGER:
        depth, enclosing = depth + 1, enclosing.parent
    if 2 * (frame_count := depth * _FRAMES_PER_NESTING_LEVEL) > sys.getrecursionlimit():
        sys.setrecursionlimit(2 * frame_count)


def flatten_arrays(value: PyTree, name: str, description: str) -> tuple[list[Array], PyTreeDef]:
    """Flatten the argument `name` into arrays and a tree structure."""
    leaves, treedef = tree.flatten(value)
    return as_arrays(leaves, description, lambda: [(name, value)], _CAPTURE_FIX), treedef


def suggest_type_fix(first: ArrayType, second: ArrayType) -> str:
    """Return a suggested fix for a mismatch between the types `first` and `second`."""
    if first.shape != second.shape:
        return "jnp.broadcast_to, reshape or padding can make the shapes equal."
    return ".astype() can make the dtypes equal."


class Carry:
    """The loop-carried state, which the user's `step` takes and returns.

    If `has_index`, it is a pair (loop index, user value), which `step` takes as two arguments.
    """

    def __init__(
        self, init: PyTree, step: Function, description: str, has_index: bool = False
    ) -> None:
        self.init, self.step, self.description, self.has_index = init, step, description, has_index
        leaves, self.tree = tree.flatten(init)
        self.arrays = as_arrays(leaves, description, self._list_named_arguments, _CAPTURE_FIX)

    @property
    def types(self) -> list[ArrayType]:
        return [x.aval for x in self.arrays]

    def unify_types(self, next_tree: PyTreeDef, next_types: Sequence[ArrayType]) -> bool:
        """Return whether the body's output types, `next_types`, match the carry's types.

        If not, promote the weakly typed initial values; the caller must then retrace the body.
        Raise if promotion changes nothing.
        """
        if next_tree != self.tree:
            old, new = (t.children()[1] if self.has_index else t for t in (self.tree, next_tree))
            raise make_error(
                TypeError,
                f"In {self.description}, `{self._list_named_arguments()[-1][0]}` and the carry "
                "that is returned must "
                f"have one pytree structure: {tree.describe_difference(old, new)}.",
                fix="Return the same containers, with the same keys, as the initial value has.",
            )
        if all(map(ArrayType.matches, self.types, next_types)):
            return True
        previous_types = self.types
        self.arrays = list(
            map(_promote_weak_carry, tree.leaves(self.init), self.arrays, next_types)
        )
        if self.types == previous_types:
            raise self._make_type_change_error(next_types)
        return False

    def _list_named_arguments(self) -> list[tuple[str, PyTree]]:
        return list_named_arguments(self.step, self.init if self.has_index else [self.init], {})

    def _make_type_change_error(self, next_types: Sequence[ArrayType]) -> Exception:
        names = [name for name, _ in list_named_leaves(self._list_named_arguments())]
        changed = [(n, a, b) for n, a, b in zip(names, self.types, next_types) if not a.matches(b)]
        _, old, new = changed[0]
        fix = f"Start from a value like jnp.zeros({new.shape}, '{new.dtype}'), or return {old}: "
        return make_error(
            TypeError,
            f"{self.description} must return a carry of the type that it was given.",
            *[(f"`{n}`", f"comes in as {format_full_type(a)}",
            f"and goes out as {format_full_type(b)}")
              for n, a, b in changed],
            fix=fix + suggest_type_fix(old, new),
        )  # fmt: skip


def format_full_type(aval: ArrayType) -> str:
    """Format `aval` with the full dtype name, such as "float32[2,3]"."""
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


def _promote_weak_carry(initial_value: Any, x: Array, target_type: ArrayType) -> Array:
    if (
        not x.weak_type
        or x.dtype == target_type.dtype
        or dtypes.get_kind(target_type.dtype) in "k0"
    ):
        return x
    dtype, _ = dtypes.promote((x.dtype, True), (target_type.dtype, target_type.weak_type))
    if dtype == x.dtype:
        return x
    # Convert a Python scalar directly to `dtype`, to avoid double rounding.
    return (
        make_scalar(initial_value, dtype)
        if type(initial_value) in PYTHON_SCALARS
        else convert(x, dtype)
    )
