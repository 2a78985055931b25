"""The batching rules of user-defined primitives."""

from collections.abc import Sequence
from typing import Any

from pullback.core.array import Array
from pullback.core.primitive import Axis, Dim
from pullback.interpreters.batching import BatchTracer
from pullback.primitives.shapes import move_batch_to_front
from pullback.transforms.arguments import Function

__all__ = [
    "BatchTracer", "axis_primitive_batchers", "bdim_at_front", "defvectorized", "not_mapped",
    "primitive_batchers",
]  # fmt: skip

not_mapped = None
primitive_batchers: dict[Any, Function] = {}
"""`rule(operands, their mapped axes, **params) -> (result, its mapped axis)`."""
axis_primitive_batchers: dict[Any, Function] = {}
"""Like `primitive_batchers`, but a rule first takes `(axis size, axis name, None)`."""


def bdim_at_front(x: Array, bdim: Dim, size: int) -> Array:
    """Move axis `bdim` of `x` to the front, or broadcast `x` to `size` if `bdim` is None."""
    return move_batch_to_front(Axis(size), x, bdim)


def defvectorized(primitive: Any) -> None:
    """Declare `primitive` elementwise, on operands of one shape."""

    def batch_elementwise(
        args: Sequence[Array], dims: Sequence[Dim], **params: Any
    ) -> tuple[Any, Any]:
        size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
        out = primitive.bind(*[bdim_at_front(x, dim, size) for x, dim in zip(args, dims)], **params)
        return out, [0] * len(out) if primitive.multiple_results else 0

    primitive_batchers[primitive] = batch_elementwise
