"""Assigns to each result the donated argument whose memory it may reuse."""

from collections import deque
from collections.abc import Iterator, Sequence

from pullback.compiler import tuning
from pullback.compiler.stages.ir import Block, Buffer, Program, Stage, Tiling, has_same_layout


def assign_donors(program: Program) -> dict[Buffer, Buffer]:
    """Map results of `program` to distinct donated arguments of the same shape and dtype.

    A result prefers the argument that it updates: the nearest one in its dataflow. Whether the two
    can share memory is for `aliasing` to decide.
    """
    results = set(program.results)
    donated = (program.arguments[index] for index in program.donated_inputs)
    available = {
        x: None for x in donated if x not in results and x.nbytes >= tuning.MIN_DONOR_BYTES
    }
    if not available:
        return {}
    dataflow, donors = _Dataflow(program.block), dict[Buffer, Buffer]()
    computed = [x for x in dataflow.sources if x in results]
    for list_candidates in dataflow.iterate_ancestors, lambda _: available:
        for result in (x for x in computed if x not in donors):
            for buffer in list_candidates(result):
                if buffer in available and has_same_layout(buffer, result):
                    donors[result] = buffer
                    del available[buffer]
                    break
    return donors


def _map_writes_to_sources(stage: Stage) -> dict[Buffer, Sequence[Buffer]]:
    """Return the buffers from which `stage` computes each one that it writes, nearest first."""
    if not isinstance(stage, Tiling):
        return dict.fromkeys(stage.writes, stage.reads)
    body, arrays = _Dataflow(stage.body), {view.tile: view.array for view in stage.inputs}
    return {
        view.array: [arrays[x] for x in body.iterate_ancestors(view.tile) if x in arrays]
        for view in stage.outputs
    }


class _Dataflow:
    """The dependencies between the buffers of a block that have the same layout."""

    def __init__(self, block: Block) -> None:
        self.sources: dict[Buffer, list[Buffer]] = {}
        """The buffers from which each one is initialized, in the order of those first writes."""
        self.last_read: dict[Buffer, int] = {}
        for index, stage in enumerate(block):
            self.last_read.update(dict.fromkeys(stage.reads, index))
            for buffer, sources in _map_writes_to_sources(stage).items():
                self.sources.setdefault(buffer, [x for x in sources if has_same_layout(x, buffer)])

    def iterate_ancestors(self, buffer: Buffer) -> Iterator[Buffer]:
        """Yield the sources of `buffer` breadth first, and among siblings, the shortest-lived."""
        visited, pending = {buffer}, deque([buffer])
        while pending:
            for source in sorted(
                self.sources.get(pending.popleft(), ()), key=self.last_read.__getitem__
            ):
                if source not in visited:
                    visited.add(source)
                    pending.append(source)
                    yield source
