"""Buffer aliasing, which makes updates and loop carries happen in place."""

import math
from collections.abc import Mapping, Sequence

from pullback.compiler import tuning
from pullback.compiler.stages.ir import (
    Block,
    Branch,
    Buffer,
    Loop,
    LoopKernel,
    ProductKernel,
    Stage,
    TileView,
    Tiling,
    find_loads,
    has_same_layout,
)
from pullback.compiler.stages.tile_aliasing import alias_tile_views
from pullback.expr import index_ops


def alias_buffers(
    block: Block,
    outputs: Sequence[Buffer],
    carries: Mapping[Buffer, Buffer] | None = None,
    min_operand_bytes: float = math.inf,
) -> None:
    """Elide each copy whose source is dead, and alias `outputs` to the buffers that they replace.

    `carries` maps an output to that buffer: a loop's carry, or a donated argument. An elementwise
    kernel or a tiling also overwrites a dead operand of at least `min_operand_bytes`.
    """
    carries = carries or {}
    for stage in block:
        # Aliasing inside the branches determines what it may overwrite.
        if isinstance(stage, Branch):
            for inner in stage.branches:
                alias_buffers(inner, stage.results, None, min_operand_bytes)
    analysis = _AliasAnalysis(block, outputs, carries)
    elided = {index for index, stage in enumerate(block) if analysis.try_elide_copy(index, stage)}
    for next_value, current in carries.items():
        if analysis.can_update_in_place(current, new := analysis.find_base(next_value)):
            analysis.update_in_place(current, new)
    for index in range(len(block)):
        analysis.try_overwrite_operand(index, min_operand_bytes)
    block[:] = [
        x
        for index, stage in enumerate(block)
        if index not in elided
        for x in analysis.expansions.get(index, [stage])
    ]
    for stage in block:
        if isinstance(stage, Tiling):
            # Tiles may overlap, so only final values may be written to their outputs. The copies to
            # those outputs must not be elided.
            copies = [
                x
                for x in stage.body
                if _get_copy_source(x) and x.writes[0] in stage.get_block_outputs()[0]
            ]
            alias_buffers(
                stage.body, [*stage.get_block_outputs()[0], *(x.reads[0] for x in copies)]
            )
        elif isinstance(stage, Loop):
            alias_buffers(stage.condition, [stage.flag])
            alias_buffers(
                stage.body,
                stage.get_block_outputs()[1],
                {new: current for current, new in stage.carried},
                min_operand_bytes,
            )


class _AliasAnalysis:
    """The live ranges of the buffers that a block may overwrite: those it writes, and its
    carries.
    """

    def __init__(
        self, block: Block, outputs: Sequence[Buffer], carries: Mapping[Buffer, Buffer]
    ) -> None:
        self.block, self.carries = block, set(carries.values())
        self.output_indices = {x: index for index, x in enumerate(outputs)}
        """The index of the output that a buffer must finally hold. Two outputs never alias."""
        self.output_indices |= {old: self.output_indices[new] for new, old in carries.items()}
        self.min_blocked_bytes = tuning.MIN_IN_PLACE_BLOCKED_BYTES
        self.aliases: dict[Buffer, Buffer] = {}
        self.expansions: dict[int, Block] = {}
        """The stages that replace the one at each index."""
        self.first_write = dict.fromkeys(carries.values(), -1)
        self.last_read: dict[Buffer, int] = {}
        for index, stage in enumerate(block):
            self.last_read.update(dict.fromkeys(stage.reads, index))
            for buffer in stage.writes:
                self.first_write.setdefault(buffer, index)
        self.last_read.update(dict.fromkeys(outputs, len(block)))

    def find_base(self, buffer: Buffer) -> Buffer:
        while buffer in self.aliases:
            buffer = self.aliases[buffer]
        return buffer

    def try_elide_copy(self, index: int, stage: Stage) -> bool:
        if isinstance(stage, Branch):
            self.alias_branch_results(index, stage)
        source = _get_copy_source(stage)
        if source is None or not self.can_alias(index, source, stage.writes[0]):
            return False
        self.merge_buffers(self.find_base(source), stage.writes[0])
        return True

    def can_alias(self, index: int, source: Buffer, new: Buffer) -> bool:
        """Whether stage `index` last reads `source` and first writes `new`, and no outputs
        conflict.
        """
        old = self.find_base(source)
        is_last_use = old in self.first_write and self.last_read[old] == index
        output_indices = {self.output_indices.get(x) for x in (old, new)} - {None}
        return is_last_use and self.first_write[new] == index and len(output_indices) <= 1

    def alias_branch_results(self, index: int, stage: Branch) -> None:
        """Alias a result of `stage` to an operand that a branch copies, if no branch reads it
        later.
        """
        aliased: set[Buffer] = set()
        for copy in [x for branch in stage.branches for x in branch]:
            if (source := _get_copy_source(copy)) is None:
                continue
            new = copy.writes[0].base
            if new not in stage.results or not aliased.isdisjoint([source, new]):
                continue
            is_operand = self.first_write.get(self.find_base(source), index) < index
            is_reusable = is_operand and all(
                _is_read_before_write(x, source, new) for x in stage.branches
            )
            if is_reusable and self.can_alias(index, source, new):
                aliased.update([source, new])
                for branch in stage.branches:
                    branch[:] = [x for x in branch if not _is_copy(x, source, new)]
                self.merge_buffers(self.find_base(source), new)

    def can_update_in_place(self, old: Buffer, new: Buffer) -> bool:
        """Whether no stage would read overwritten elements of `old` if `new` aliased it."""
        if old is new or new not in self.first_write or new in self.carries:
            return False
        index, last = self.first_write[new], self.last_read.get(old, -1)
        return last < index or (
            last == index and self.is_elementwise_update(self.block[index], old, new)
        )

    def update_in_place(self, old: Buffer, new: Buffer) -> None:
        stage = self.block[index := self.first_write[new]]
        if isinstance(stage, Tiling) and (views := self.find_tile_update(stage, old, new)):
            before, after = alias_tile_views(stage, *views)
            self.expansions[index] = [*before, *self.expansions.get(index, [stage]), *after]
        self.merge_buffers(old, new)

    def try_overwrite_operand(self, index: int, min_bytes: float) -> None:
        """Alias each large buffer that stage `index` defines to an operand that dies there."""
        stage = self.block[index]
        for new in stage.writes:
            if new.nbytes < min_bytes or new in self.aliases or not _is_streaming(stage):
                continue
            for source in stage.reads:
                old = self.find_base(source)
                is_temporary = old not in self.output_indices and has_same_layout(old, new)
                if (
                    is_temporary
                    and self.can_alias(index, old, new)
                    and self.first_write[old] < index
                    and self.is_elementwise_update(stage, old, new)
                ):
                    self.update_in_place(old, new)
                    break

    def is_elementwise_update(self, stage: Stage, old: Buffer, new: Buffer) -> bool:
        """Whether `stage` reads each element of `old` only to compute the same one of `new`."""
        if isinstance(stage, Tiling):
            return self.find_tile_update(stage, old, new) is not None
        if not isinstance(stage, LoopKernel | ProductKernel):
            return False
        access_indices = {load.indices for load in stage.loads if self.find_base(load.array) is old}
        access_indices |= {
            store.indices for store in stage.stores if self.find_base(store.buffer) is new
        }
        if isinstance(stage, LoopKernel):
            return access_indices == {index_ops.make_indices(stage.iter_vars)}
        return (
            stage.supports_in_place_epilogue
            and new.nbytes >= self.min_blocked_bytes
            and len(access_indices) == 1
            and all(self.find_base(load.array) is not old for load in find_loads(stage.operands))
        )

    def find_tile_update(
        self, stage: Tiling, old: Buffer, new: Buffer
    ) -> tuple[TileView, TileView] | None:
        """Return the views of `old` and `new`, if each tile can update its own window in place."""
        inputs = [x for x in stage.inputs if self.find_base(x.array) is old]
        outputs = [x for x in stage.outputs if self.find_base(x.array) is new]
        if len(inputs) != 1 or len(outputs) != 1 or new.nbytes < self.min_blocked_bytes:
            return None
        (read,), (written,) = inputs, outputs
        if read.tile_spec != written.tile_spec or not has_same_layout(read.tile, written.tile):
            return None
        body = _AliasAnalysis(stage.body, [written.tile], {written.tile: read.tile})
        body.min_blocked_bytes = 0  # The size of the whole array counts.
        return (read, written) if body.can_update_in_place(read.tile, written.tile) else None

    def merge_buffers(self, old: Buffer, new: Buffer) -> None:
        base, other = (
            (new, old) if new in self.output_indices and old not in self.carries else (old, new)
        )
        self.aliases[other] = other.alias_of = base
        self.first_write[base] = self.first_write[old]
        self.last_read[base] = self.last_read.get(new, -1)


def _is_streaming(stage: Stage) -> bool:
    """Whether `stage` is as fast in place: it is tiled, or has long rows and transposes nothing."""
    if not isinstance(stage, LoopKernel):
        return isinstance(stage, Tiling)
    row_var = stage.iter_vars[-1]
    return row_var.extent >= tuning.MIN_WIDE_ROW_ELEMENTS and not any(
        row_var in index.free_vars for load in stage.loads for index in load.indices[:-1]
    )


def _get_copy_source(stage: Stage) -> Buffer | None:
    return stage.get_copy_source() if isinstance(stage, LoopKernel) else None


def _is_copy(stage: Stage, old: Buffer, new: Buffer) -> bool:
    return _get_copy_source(stage) is old and stage.writes[0].base is new


def _is_read_before_write(branch: Block, old: Buffer, new: Buffer) -> bool:
    """Whether `branch` writes `new` only after its last read of `old`, or in a final copy of it."""
    is_written = False
    for stage in branch:
        writes = any(x.base is new for x in stage.writes)
        if old in stage.reads and (is_written or (writes and not _is_copy(stage, old, new))):
            return False
        is_written |= writes
    return True
