"""Embeds constant arrays in the program, so that it needs no host call to obtain them."""

from collections.abc import Collection

from pullback.compiler.stages.ir import (
    Block,
    Buffer,
    ConstantBuffer,
    HostCall,
    NestedStage,
    make_copy_kernel,
)
from pullback.core.staging import Constant


def embed_constants(block: Block, outputs: Collection[Buffer]) -> None:
    """Alias each constant in `block` to its data, or copy the data if it is one of `outputs`."""
    stages = Block()
    for stage in block:
        if isinstance(stage, NestedStage):
            for inner, inner_outputs in zip(stage.get_blocks(), stage.get_block_outputs()):
                embed_constants(inner, inner_outputs)
        if isinstance(stage, HostCall) and isinstance(stage.primitive, Constant):
            (buffer,) = stage.outputs
            constant = ConstantBuffer(buffer, stage.primitive.impl())
            if buffer in outputs:
                stages.append(make_copy_kernel(constant, buffer))
            else:
                buffer.alias_of = constant
        else:
            stages.append(stage)
    block[:] = stages
