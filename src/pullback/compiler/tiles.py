"""The compiler-internal primitive that applies a graph to one tile of its operands at a time."""

from typing import NamedTuple

from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.primitive import Primitive
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType


class TileSpec(NamedTuple):
    """Tile `t` covers `size` of the `extent` indices along `axis`, starting at `t * size`.

    The last tile is shifted inwards if it would exceed `extent`.
    """

    axis: int
    size: int
    extent: int

    def get_tile_type(self, full_type: ArrayType) -> ArrayType:
        return full_type.with_shape(replace_item(full_type.shape, self.axis, self.size))

    def get_full_type(self, tile_type: ArrayType) -> ArrayType:
        return tile_type.with_shape(replace_item(tile_type.shape, self.axis, self.extent))


@frozen
class Tiles(Primitive):
    """Applies `body` to `count` tiles. An operand or result may be any reshape of the array that
    its `TileSpec` describes.
    """

    body: Graph
    count: int
    operands: tuple[TileSpec | None, ...]
    """None for an untiled operand, which every tile receives in full."""
    results: tuple[TileSpec, ...]
    types: tuple[ArrayType, ...]
    parallel: bool
    """Whether each tile is a parallel task. Otherwise the kernels within each tile are
    parallelized.
    """
    multiple_results = True
    subgraph_fields = ("body",)

    def abstract_eval(self, *types: ArrayType) -> tuple[ArrayType, ...]:
        return self.types
