"""Updates an array in place inside a `Tiling`.

A last tile that is shifted inwards would read elements that its predecessor has overwritten. So it
works on a private copy of its window, from which only the part without overlap is copied back.
"""

from pullback.compiler.stages.ir import Block, Buffer, LoopKernel, Store, TileView, Tiling
from pullback.core.tuples import replace_item
from pullback.expr import index_ops


def alias_tile_views(stage: Tiling, old: TileView, new: TileView) -> tuple[Block, Block]:
    """Make `new` overwrite `old`. Return the stages that must precede and follow `stage`."""
    new.tile.alias_of, spec = old.tile, old.tile_spec
    assert spec is not None
    if not (remainder := spec.extent % spec.size):
        return [], []
    shape, dtype, strides = old.tile.shape, old.tile.dtype, old.tile.strides
    private = stage.last_tile_copies[old.tile] = Buffer(shape, dtype, strides)
    array = Buffer(replace_item(shape, spec.axis, spec.extent), dtype, strides)
    array.alias_of = old.array  # It may have any shape of the same size.

    def make_window_copy(size: int, is_to_private: bool) -> LoopKernel:
        iter_vars = index_ops.make_iter_vars(replace_item(shape, spec.axis, size))
        indices = index_ops.make_indices(iter_vars)
        private_indices, array_indices = (
            replace_item(indices, spec.axis, indices[spec.axis] + (end - size))
            for end in (spec.size, spec.extent)
        )
        if is_to_private:
            return LoopKernel((Store(private, private_indices, array[array_indices]),), iter_vars)
        return LoopKernel((Store(array, array_indices, private[private_indices]),), iter_vars)

    return [make_window_copy(spec.size, True)], [make_window_copy(remainder, False)]
