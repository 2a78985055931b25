"""Closure conversion: finding and substituting the arrays that a function captures.

A custom rule may run after the traces of the tracers in its closure have ended. The call then has
their values as operands, and `call_with_substitution` substitutes them.
"""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback.core import dtypes, tree
from pullback.core.array import Array, get_aval
from pullback.core.errors import make_error
from pullback.core.staging import StagingTrace, trace_graph
from pullback.core.tracing import Tracer
from pullback.core.tree import PyTree
from pullback.core.tuples import merge, partition
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    describe_transform,
    list_named_arguments,
)


def find_captured_tracers(roots: Iterable[Any]) -> list[Array]:
    """Return the live tracers reachable from `roots` through closures, tuples and dicts."""
    tracers: list[Array] = []
    worklist, visited_ids = list(roots), set()
    while worklist:
        x = worklist.pop()
        if id(x) in visited_ids:
            continue
        visited_ids.add(id(x))
        if isinstance(x, Tracer):
            tracers += [] if x.owner.has_ended else [x]
        elif type(x) is types.FunctionType:
            worklist += [*map(_get_cell_contents, x.__closure__ or ()), *(x.__defaults__ or ())]
        elif isinstance(x, functools.partial):
            worklist += [x.func, x.args, x.keywords]
        elif isinstance(x, (tuple, dict)):  # Lists are skipped: a captured list is usually a log.
            worklist += x.values() if isinstance(x, dict) else x
    return tracers


def _get_cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def call_with_substitution(
    captured: Sequence[Array],
    values: Sequence[Array],
    compute: Callable[[], PyTree],
    description: str,
) -> PyTree:
    """Return `compute()`, with each array in `captured` replaced by its entry in `values`."""
    if all(x is value for x, value in zip(captured, values)):
        return compute()
    ended_traces = {x.owner for x in captured if isinstance(x, Tracer) and x.owner.has_ended}
    for trace in ended_traces:
        trace.has_ended = False
    try:
        with StagingTrace(description) as staging:
            leaves, structure = tree.flatten(compute())
            graph, new_captured = staging.finish(leaves)
    finally:
        for trace in ended_traces:
            trace.has_ended = True
    replacements = dict(zip(map(id, captured), values))
    return structure.unflatten(graph(*[replacements.get(id(x), x) for x in new_captured]))


def closure_convert(fun: Function, *example_args: PyTree) -> tuple[Function, list[Array]]:
    """Hoist the differentiable tracers that `fun` closes over into trailing arguments.

    Return the converted function and those tracers. Pass them to a function with a custom
    derivative, so that its rule can account for them.
    """
    description = describe_transform("closure_convert", fun)
    leaves, in_tree = tree.flatten(example_args)
    flat = FlattenedFunction(fun, in_tree, description)
    graph, captured = trace_graph(flat, list(map(get_aval, leaves)), description)
    is_hoisted = [isinstance(x, Tracer) and dtypes.is_inexact(x.dtype) for x in captured]
    constants, hoisted = partition(is_hoisted, captured)
    example_count, arg_count = len(example_args), len(example_args) + len(hoisted)

    def call_converted(*args: PyTree) -> PyTree:
        leaves, structure = tree.flatten(args[:example_count])
        arrays = as_arrays(
            leaves, description, lambda: list_named_arguments(fun, args[:example_count], {})
        )
        actual_types, expected_types = [x.aval for x in arrays], graph.in_types[len(captured) :]
        if len(args) != arg_count or structure != in_tree or not all(
            a.matches(b) for a, b in zip(actual_types, expected_types)
        ):  # fmt: skip
            raise make_error(
                TypeError,
                f"{description} was traced for {in_tree.unflatten(expected_types)} and "
                f"{arg_count - example_count} hoisted "
                f"values, but got {structure.unflatten(actual_types)} and "
                f"{len(args[example_count:])}.",
                fix="Pass arguments like the examples, and then the values that it returned.",
            )
        return flat.out_tree.unflatten(
            graph(*merge(is_hoisted, constants, args[example_count:]), *arrays)
        )

    return call_converted, hoisted
