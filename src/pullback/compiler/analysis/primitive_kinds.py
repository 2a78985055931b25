"""Classes of primitives, by how they are compiled."""

from collections.abc import Sequence

from pullback.core.graph import Node
from pullback.core.primitive import Primitive
from pullback.core.staging import Constant
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.fft_pass import Butterflies
from pullback.primitives.reductions import Cumulative
from pullback.primitives.shapes import Broadcast, Iota, Reshape, Transpose
from pullback.primitives.slices import Slice

VIEW_PRIMITIVES = (Reshape, Transpose, Broadcast, Slice, Iota, Check)
"""The primitives that only compute an index. They are always inlined."""
KERNEL_PRIMITIVES = (Contract, Cumulative, Butterflies)
"""The primitives that are never inlined, and that neither raise nor call Python."""


def is_native(primitive: Primitive) -> bool:
    """Whether the compiled code of `primitive` never calls Python and always terminates."""
    return primitive.has_lowering or isinstance(primitive, (*KERNEL_PRIMITIVES, Constant))


def count_macs(nodes: Sequence[Node]) -> int:
    """Return the multiply-adds of the contractions among `nodes`."""
    return sum(node.primitive.mac_count for node in nodes if isinstance(node.primitive, Contract))
