"""Orders the stages of each block to lower the peak of its live memory.

Tracing puts an optimizer's updates after the whole backward pass, so that every gradient is live
at once. A list scheduler hoists the stages that free memory, and may defer those that allocate
more than they read. Of the original order and the two variants, the lowest peak is kept.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence

from pullback.compiler import tuning
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Block, Buffer


def order_stages(
    block: Block, outputs: Collection[Buffer], carries: Mapping[Buffer, Buffer], tile_count: int = 1
) -> None:
    """Reorder `block` and its nested blocks. `carries` is as in `aliasing.alias_buffers`.

    If `block` is the body of a tiling, each of `carries` stands for `tile_count` tiles.
    """
    for stage in block:
        if isinstance(stage, ir.Loop):
            inner_carries = {new: current for current, new in stage.carried}
            order_stages(stage.body, inner_carries, inner_carries)
        elif isinstance(stage, ir.Branch):
            for branch in stage.branches:
                order_stages(branch, stage.results, {})
        elif isinstance(stage, ir.Tiling) and (inner_carries := _find_tile_carries(stage, carries)):
            order_stages(
                stage.body,
                stage.get_block_outputs()[0],
                inner_carries,
                tile_count * stage.tile_count,
            )
    written_bytes = tile_count * sum(x.nbytes for stage in block for x in stage.writes)
    if written_bytes < tuning.MIN_REORDERING_GAIN_BYTES:
        return
    graph = _DependencyGraph(block, outputs, carries, tile_count)
    best: Sequence[int] = range(len(block))
    best_peak = graph.estimate_peak_bytes(best)
    for defers in False, True:
        min_gain = max(
            tuning.MIN_REORDERING_GAIN_BYTES, best_peak * tuning.MIN_REORDERING_GAIN_FRACTION
        )
        if best_peak > min_gain:
            order = _ListScheduler(graph).schedule(defers)
            if (peak := graph.estimate_peak_bytes(order)) <= best_peak - min_gain:
                best, best_peak = order, peak
    block[:] = [block[index] for index in _hoist_small_readers(block, graph, best)]


def _hoist_small_readers(
    block: Block, graph: "_DependencyGraph", order: Sequence[int]
) -> list[int]:
    """Return `order`, with each tiling last to read any large temporary that it could overwrite.

    That moves only readers with small results, such as the gather of each label's logit.
    """
    order = list(order)
    for tiling in [index for index in order if isinstance(block[index], ir.Tiling)]:
        for buffer in graph.temporaries[tiling]:
            results = (x for x in block[tiling].writes if x is not buffer)
            if not any(ir.has_same_layout(buffer, x) for x in results):
                continue
            position = order.index(tiling)
            earlier = set(order[:position])
            readers = [x for x in graph.users[buffer] if x != tiling and x not in earlier]
            result_bytes = sum(x.nbytes for reader in readers for x in block[reader].writes)
            is_small = result_bytes <= tuning.MAX_HOISTED_READER_FRACTION * buffer.nbytes
            if is_small and all(graph.predecessors[x] <= earlier for x in readers):
                order[position:] = [*readers, *(x for x in order[position:] if x not in readers)]
    return order


def _find_tile_carries(stage: ir.Tiling, carries: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """Return the tiles of those `carries` that `stage` both reads and replaces."""
    tiles = {view.array: view.tile for view in stage.inputs}
    return {x.tile: tiles[carries[x.array]] for x in stage.outputs if carries.get(x.array) in tiles}


class _DependencyGraph:
    """The constraints on the order of a block's stages, which are identified by their indices."""

    def __init__(
        self,
        block: Block,
        outputs: Collection[Buffer],
        carries: Mapping[Buffer, Buffer],
        tile_count: int,
    ) -> None:
        self.predecessors = [set[int]() for _ in block]
        self.users: dict[Buffer, list[int]] = {}
        """The stages that read or write each buffer, in their original order."""
        last_writer, last_effect, written = dict[Buffer, int](), None, set[Buffer]()
        for index, stage in enumerate(block):
            reads, writes = stage.reads, stage.writes
            self.predecessors[index].update(last_writer[x] for x in reads if x in last_writer)
            self.predecessors[index].update(user for x in writes for user in self.users.get(x, ()))
            has_effect = any(isinstance(x, ir.HostCall) for x in ir.walk_stages([stage]))
            # An update follows the checks before it, so that a failure leaves its argument valid.
            if last_effect is not None and (has_effect or any(x in carries for x in writes)):
                self.predecessors[index].add(last_effect)
            last_effect = index if has_effect else last_effect
            last_writer.update(dict.fromkeys(writes, index))
            written.update(writes)
            for buffer in dict.fromkeys([*reads, *writes]):
                self.users.setdefault(buffer, []).append(index)
        self.temporaries = [list[Buffer]() for _ in block]
        """The buffers of each stage that are live only from their first use to their last."""
        for buffer in written.difference(outputs):
            for index in self.users[buffer] if len(self.users[buffer]) > 1 else ():
                self.temporaries[index].append(buffer)
        self.updates = [
            (self.users[new][0], self.users.get(old, []), tile_count * new.nbytes)
            for new, old in carries.items()
            if new in written
        ]
        """The stage that would overwrite each carry, with the carry's readers and its size."""
        self._has_backward_edges = False  # Until then, no earlier stage depends on a later one.
        for writer, readers, _ in self.updates:
            self._add_update_constraints(writer, readers)

    def _add_update_constraints(self, writer: int, readers: Sequence[int]) -> None:
        """Order `writer` after each of `readers` that does not depend on it."""
        required = set(readers) - {writer}
        if any(reader > writer for reader in required) or self._has_backward_edges:
            required = {x for x in required if not self._depends_on(x, writer)}
        self._has_backward_edges |= any(reader > writer for reader in required)
        self.predecessors[writer] |= required

    def _depends_on(self, stage: int, ancestor: int) -> bool:
        visited, pending = {stage}, [stage]
        while pending and ancestor not in visited:
            new = self.predecessors[pending.pop()] - visited
            visited |= new
            pending += new
        return ancestor in visited

    def estimate_peak_bytes(self, order: Sequence[int]) -> int:
        """Return the peak of the temporaries, plus the carries that cannot be updated in place."""
        position = {stage: n for n, stage in enumerate(order)}
        remaining_uses, live_bytes, peak_bytes = dict[Buffer, int](), 0, 0
        for stage in order:
            for buffer in self.temporaries[stage]:
                live_bytes += buffer.nbytes * (buffer not in remaining_uses)
                remaining_uses[buffer] = remaining_uses.get(buffer, len(self.users[buffer])) - 1
            peak_bytes = max(peak_bytes, live_bytes)
            live_bytes -= sum(x.nbytes for x in self.temporaries[stage] if not remaining_uses[x])
        return peak_bytes + sum(
            byte_count
            for writer, readers, byte_count in self.updates
            if any(position[reader] > position[writer] for reader in readers)
        )


class _ListScheduler:
    """Runs stages in their original order, and after each, any small group that frees memory."""

    def __init__(self, graph: _DependencyGraph) -> None:
        self.graph = graph
        self.order: dict[int, None] = {}
        self.candidates: list[tuple[int, int, Buffer]] = []
        """A heap of the recently accessed buffers, largest first."""

    def schedule(self, defers: bool) -> list[int]:
        """Return an order. If `defers`, a stage that increases memory waits for its first use."""
        stages = range(len(self.graph.predecessors))
        for stage in stages:
            if stage not in self.order and not (defers and self._increases_memory(stage)):
                self._run_and_free(self._find_group([stage]))
        self._run_and_free(self._find_group(stages))
        return list(self.order)

    def _increases_memory(self, stage: int) -> bool:
        """Whether `stage` allocates more than all of the temporaries that it reads."""
        sizes = (
            x.nbytes * (1 if self.graph.users[x][0] == stage else -1)
            for x in self.graph.temporaries[stage]
        )
        return sum(sizes) > 0

    def _run_and_free(self, group: Collection[int]) -> None:
        """Run `group`, and after each stage, those that free accessed buffers, largest first."""
        for stage in self._sort_topologically(group):
            if stage not in self.order:
                self._run_stage(stage)
            while self.candidates:
                # A group's first stage may allocate a larger buffer, which then takes priority.
                if freeing_group := self._find_freeing_group(self.candidates[0][-1]):
                    self._run_stage(self._sort_topologically(freeing_group)[0])
                else:
                    failed = self.candidates[0]
                    while self.candidates and self.candidates[0] == failed:  # One per access.
                        heapq.heappop(self.candidates)

    def _run_stage(self, stage: int) -> None:
        self.order[stage] = None
        for x in self.graph.temporaries[stage]:
            if x.nbytes >= tuning.MIN_FREED_BYTES:
                heapq.heappush(self.candidates, (-x.nbytes, x.id, x))

    def _find_group(self, stages: Iterable[int], max_size: float = float("inf")) -> set[int]:
        """Return the unscheduled `stages` and their ancestors, or no stages if above `max_size`."""
        group = {x for x in stages if x not in self.order}
        pending = list(group)
        while pending and len(group) <= max_size:
            new = [
                x
                for x in self.graph.predecessors[pending.pop()]
                if x not in self.order and x not in group
            ]
            group.update(new)
            pending += new
        return group if len(group) <= max_size else set()

    def _find_freeing_group(self, buffer: Buffer) -> set[int]:
        """Return a small group that frees `buffer` and lowers the live bytes, or no stages."""
        users, roots = self.graph.users, set(self.graph.users[buffer])
        while group := self._find_group(roots, tuning.MAX_HOISTED_STAGES):
            allocated, freed_bytes = [], 0
            for x in {x for stage in group for x in self.graph.temporaries[stage]}:
                is_new = users[x][0] not in self.order
                is_freed = all(user in group or user in self.order for user in users[x])
                if is_new and not is_freed:
                    allocated.append(x)
                freed_bytes += x.nbytes * (is_freed and not is_new)
            if sum(x.nbytes for x in allocated) < freed_bytes:
                return group
            if not allocated:
                break
            roots.update(users[max(allocated, key=lambda x: (x.nbytes, x.id))])
        return set()

    def _sort_topologically(self, group: Collection[int]) -> list[int]:
        """Return `group` in its original order, as far as the constraints allow."""
        waiting = {x: self.graph.predecessors[x].intersection(group) for x in group}
        successors: dict[int, list[int]] = {}
        for stage, predecessors in waiting.items():
            for predecessor in predecessors:
                successors.setdefault(predecessor, []).append(stage)
        ready, order = sorted(x for x in group if not waiting[x]), []
        while ready:
            order.append(stage := heapq.heappop(ready))
            for successor in successors.get(stage, ()):
                waiting[successor].remove(stage)
                if not waiting[successor]:
                    heapq.heappush(ready, successor)
        return order
