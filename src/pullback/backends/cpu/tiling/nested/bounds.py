"""Upper bounds of pairwise values over many columns, from their operands' bounds.

A bound is the operation as written, applied to bounds, so it holds after rounding too. It is NaN
wherever the value might be NaN or +inf.
"""

import math
from collections.abc import Callable, Sequence

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.graph import Node
from pullback.core.primitive import Primitive
from pullback.primitives.arithmetic import maximum
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Select, where
from pullback.primitives.shapes import Broadcast, Reshape, Transpose

_INCREASING_OPS = "add", "max", "min", "tanh"
_SCALING_OPS = "mul", "div"
_PRODUCT_ROUNDING_FACTOR = 2


def list_bounded_operands(node: Node, is_uniform: Sequence[bool]) -> Sequence[int] | None:
    """Return the operands whose upper bounds give that of `node`, or None if it has no bound.

    `is_uniform` tells which operands are known exactly.
    """
    op, indices = node.primitive, range(len(node.inputs))
    if isinstance(op, Select):
        indices = indices[1:]
    if any(dtypes.get_kind(node.inputs[i].aval.dtype) != "f" for i in indices) or (
        dtypes.get_kind(node.outputs[0].aval.dtype) != "f"
    ):
        return None
    has_bound = (
        op.name in _INCREASING_OPS
        or isinstance(op, Select | Convert | Reshape | Transpose | Broadcast)
        or (op.name in ("sub", *_SCALING_OPS) and is_uniform[1])
        or (op.name == "mul" and is_uniform[0])
    )
    return [index for index in indices if not is_uniform[index]] if has_bound else None


def compute_upper_bound(
    op: Primitive, args: Sequence[Array], is_bound: Sequence[bool], apply: Callable[..., Array]
) -> Array:
    """Return the bound of `op`, which `apply` applies to one column.

    `is_bound` tells which of `args` are upper bounds. A contraction's are bounds of magnitudes.
    """
    if isinstance(op, Contract):
        return _PRODUCT_ROUNDING_FACTOR * apply(*map(abs, args))
    args = [where(x < math.inf, x, math.nan) if flag else x for x, flag in zip(args, is_bound)]
    if isinstance(op, Select):
        return maximum(*args[1:])
    if op.name in _SCALING_OPS:
        args = [
            x if flag else where((x > 0) & (x < math.inf), x, math.nan)
            for x, flag in zip(args, is_bound)
        ]
    return apply(*args)
