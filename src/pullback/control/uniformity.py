"""Uniform control flow under a map over processes, all of which must send the same messages.

A loop or branch without collectives may diverge between processes. If it communicates along the
axis that its condition varies along, the condition must be uniform. Otherwise it is masked as under
`vmap`: it runs in every process if it runs in any.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pullback.core.array import Array
from pullback.core.errors import JaxRuntimeError
from pullback.core.graph import Graph
from pullback.core.primitive import Axis, Dim
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives.checks import check_value
from pullback.primitives.collectives import (
    AllGather,
    AxisIndex,
    Collective,
    Exchange,
    ProcessAxis,
    get_replica_groups,
    squeeze_mapped_axis,
)
from pullback.primitives.reductions import reduce


class CheckUniform(Collective):
    """The identity on a condition. It raises unless the condition is equal in every process."""

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        x = squeeze_mapped_axis(args[0], dims[0])
        if dims[0] is None or not (groups := get_replica_groups(axis)):
            return x, None
        message = f"The processes along {axis.name!r} disagree on a condition that they must share."
        fix = (
            "A loop or a branch that contains a collective needs one condition in all processes.\n"
            "Reduce its condition with pmax or pmin, or move the collective out of it."
        )
        differs = reduce("max", AllGather(groups)(x) != x, [0])
        return check_value(
            x, differs, x, error_type=JaxRuntimeError, message=message, fix=fix
        ), None


def _find_collectives(graphs: Sequence[Graph]) -> Iterator[Collective]:
    primitives = (node.primitive for graph in graphs for node in graph.list_all_nodes())
    return (op for op in primitives if isinstance(op, Collective) and not isinstance(op, AxisIndex))


def get_inner_axis(axis: Axis, graphs: Sequence[Graph]) -> Axis:
    """Return `axis` as seen inside a loop or branch whose subgraphs are `graphs`."""
    if isinstance(axis, ProcessAxis) and not any(_find_collectives(graphs)):
        return replace(axis, is_uniform=False)
    return axis


def needs_uniform_condition(axis: Axis, graphs: Sequence[Graph]) -> bool:
    return isinstance(axis, ProcessAxis) and any(
        isinstance(op, Exchange) and op.uses_axis(axis.name) for op in _find_collectives(graphs)
    )


def add_uniformity_check(axis: Axis, condition: Graph) -> Graph:
    """Return `condition` with a run-time check that its result is uniform along `axis`."""
    return trace_closed(lambda *xs: [CheckUniform(axis)(*condition(*xs))], condition.in_types)


def get_local_branch_index(axis: Axis, branches: Sequence[Graph], index: Array) -> Array | None:
    """Return this process's element of the mapped `index`, or None if it must run all
    `branches`.
    """
    if needs_uniform_condition(axis, branches):
        return CheckUniform(axis).batch(axis, [index], [0])[0]
    return (
        squeeze_mapped_axis(index, 0)
        if isinstance(axis, ProcessAxis) and not axis.is_uniform
        else None
    )


def reduce_max_over_batch(axis: Axis, x: Array, dim: int) -> Array:
    """Return the maximum of `x` over the batch axis `dim`, and over processes that run in
    lockstep.
    """
    maximum = reduce("max", x, [dim])
    if isinstance(axis, ProcessAxis) and axis.is_uniform and (groups := get_replica_groups(axis)):
        return reduce("max", AllGather(groups)(maximum), [0])
    return maximum
