"""The primitive that assigns an array to logical devices."""

from collections.abc import Sequence

from pullback.core.array import Array, Concrete
from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.placed_array import PlacedArray, Placement
from pullback.core.primitive import Axis, Dim, Linear, Tangent
from pullback.core.tracing import EAGER, tracing
from pullback.core.tuples import insert_item
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.primitives.shapes import get_batch_dim


@frozen
class Place(Linear, EagerRules):
    """The identity, whose result has `placement`."""

    placement: Placement

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return False  # Only an executable attaches placements to its results.

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [self(ct)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        partitions = insert_item(self.placement.partitions, get_batch_dim(dims), ())
        return Place(Placement(self.placement.target, partitions))(*args), dims[0]

    def decompose(self, x: Array) -> Array:
        return x


def place_array(x: Array, placement: Placement) -> Array:
    """Return `x` with `placement`. A concrete array shares its storage with the result."""
    if tracing.trace is EAGER and isinstance(x, Concrete):
        return PlacedArray(x, placement)
    return Place(placement)(x)


def assigns_placements(graph: Graph) -> bool:
    """Whether `graph` or any of its subgraphs has a `Place` node."""
    return any(type(node.primitive) is Place for node in graph.list_all_nodes())
