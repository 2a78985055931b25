"""Trace a grid of independent tasks."""

import math
from collections.abc import Callable, Sequence

from pullback.compiler.tiles import Tiles, TileSpec
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.staging import trace_graph
from pullback.core.types import ArrayType
from pullback.primitives.arithmetic import div, rem
from pullback.primitives.elementwise import scalar_like
from pullback.primitives.shapes import iota, reshape


def map_tasks(
    run_task: Callable[..., Sequence[Array]], grid: Sequence[int], parallel: bool
) -> list[Array]:
    """Return the results of `run_task(*indices)`, stacked along the leading axes `grid`."""

    def run_flat_task(task: Array) -> list[Array]:
        results = run_task(*_unravel_index(reshape(task, ()), grid))
        return [reshape(x, (1, *x.shape)) for x in results]

    task_count = math.prod(grid)
    body, captured = trace_graph(run_flat_task, [ArrayType((1,), dtypes.int32)], "tiles")
    spec = TileSpec(0, 1, task_count)
    stacks = Tiles(
        body, task_count, (*[None] * len(captured), spec), (spec,) * len(body.outputs),
        tuple(map(spec.get_full_type, body.out_types)), parallel,
    ).bind(*captured, iota(task_count))  # fmt: skip
    return [reshape(x, (*grid, *x.shape[1:])) for x in stacks]


def _unravel_index(index: Array, shape: Sequence[int]) -> list[Array]:
    indices = []
    for extent in reversed(shape):
        indices.append(rem(index, scalar_like(index, extent)))
        index = div(index, scalar_like(index, extent))
    return indices[::-1]
