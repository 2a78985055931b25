"""Copies a block with other buffers, which is faster than lowering its graph again."""

from collections.abc import Iterable
from dataclasses import replace

from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import Block, Buffer, Kernel, NestedStage, Stage, TileView


def can_clone_block(block: Block) -> bool:
    """Whether `block` makes no external call."""
    return all(isinstance(stage, Kernel | NestedStage) for stage in ir.walk_stages(block))


def clone_block(block: Block, replacements: Iterable[tuple[Buffer, Buffer]]) -> Block:
    """Return a copy of `block`, in which no buffer may be aliased yet.

    `replacements` pairs old buffers with new ones. Each of the others gets a new buffer.
    """
    return list(map(_Cloner(replacements).clone_stage, block))


class _Cloner(dict[Buffer, Buffer]):
    def __missing__(self, old: Buffer) -> Buffer:
        self[old] = Buffer(old.shape, old.dtype, old.strides)
        return self[old]

    def clone_view(self, view: TileView) -> TileView:
        return TileView(self[view.tile], self[view.array], view.tile_spec)

    def clone_stage(self, stage: Stage) -> Stage:
        if isinstance(stage, Kernel):
            return stage.replace_buffers(self)
        blocks = [list(map(self.clone_stage, block)) for block in stage.get_blocks()]
        match stage:
            case ir.Loop():
                (condition, body), flag = blocks, self[stage.flag]
                carried = [(self[current], self[new]) for current, new in stage.carried]
                return replace(stage, condition=condition, flag=flag, body=body, carried=carried)
            case ir.Branch():
                results = [self[x] for x in stage.results]
                return replace(stage, index=self[stage.index], branches=blocks, results=results)
            case ir.Tiling():
                inputs = list(map(self.clone_view, stage.inputs))
                outputs = list(map(self.clone_view, stage.outputs))
                return ir.Tiling(blocks[0], stage.tile_count, stage.parallel, inputs, outputs)
        raise AssertionError(f"Cannot clone {stage}")
