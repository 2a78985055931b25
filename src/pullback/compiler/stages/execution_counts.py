"""Annotates each kernel with the product of the trip counts of its enclosing loops."""

from dataclasses import replace

from pullback.compiler import tuning
from pullback.compiler.stages.ir import Block, Kernel, Loop, Tiling


def annotate_execution_counts(block: Block, execution_count: int = 1) -> None:
    for index, stage in enumerate(block):
        trip_count = 1
        match stage:
            case Kernel() if execution_count > 1:
                block[index] = replace(stage, execution_count=execution_count)
            case Loop():
                trip_count = (
                    tuning.DEFAULT_TRIP_COUNT if stage.trip_count is None else stage.trip_count
                )
            case Tiling():
                trip_count = stage.tile_count
        for inner in stage.get_blocks():
            annotate_execution_counts(inner, execution_count * trip_count)
