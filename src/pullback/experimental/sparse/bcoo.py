"""The batched coordinate format, on which every other format's operations are built."""

from collections.abc import Sequence
from typing import Any, Self

import pullback.numpy as jnp
from pullback.core.array import Array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape, broadcast_shapes
from pullback.experimental.sparse.base import BatchedSparse
from pullback.primitives.shapes import broadcast_to
from pullback.tree_util import register_pytree_node_class


def conform_buffer(name: str, x: Array, batch_shape: Shape, entry_shape: Shape) -> Array:
    """Validate the constructor argument `x`, and broadcast its batch axes to `batch_shape`."""
    expected, n_batch = batch_shape + entry_shape, len(batch_shape)
    if (
        x.ndim != len(expected)
        or x.shape[n_batch:] != entry_shape
        or broadcast_shapes(x.shape, expected) != expected
    ):
        message = f"The sparse array's `{name}` must have shape {expected}, but has {x.shape}."
        raise make_error(ValueError, message)
    if name != "data" and x.dtype.kind not in "iu":
        message = f"The sparse array's `{name}` must have an integer dtype, but has {x.dtype}."
        raise make_error(TypeError, message)
    return broadcast_to(x, expected)


@register_pytree_node_class
class BCOO(BatchedSparse):
    """A sparse array of `(data, indices)`, where `indices` has shape `(*batch, nse, n_sparse)`.

    Entries with equal indices are summed. An entry with an out-of-range index is padding.
    """

    _array_fields = ("data", "indices")
    _unbatched_index_ndim = 2

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], indices_sorted: bool = False,
        unique_indices: bool = False,
    ) -> None:  # fmt: skip
        data, indices = map(jnp.asarray, args)
        shape, n_batch = tuple(map(int, shape)), indices.ndim - 2
        if n_batch < 0 or n_batch + indices.shape[-1] > len(shape):
            raise make_error(
                ValueError,
                f"`indices` must have shape (*batch, nse, n_sparse) for a BCOO of shape {shape}.",
                describe_operand(indices, "indices"),
            )
        nse, n_sparse = indices.shape[-2:]
        batch_shape, dense_shape = shape[:n_batch], shape[n_batch + n_sparse :]
        self.data = conform_buffer("data", data, batch_shape, (nse, *dense_shape))
        self.indices = conform_buffer("indices", indices, batch_shape, (nse, n_sparse))
        self._sparse_shape = shape[n_batch : n_batch + n_sparse]
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices

    def to_bcoo(self) -> "BCOO":
        return self

    @classmethod
    def from_bcoo(cls, arr: "BCOO") -> Self:
        children, static_values = arr.tree_flatten()
        return cls.tree_unflatten(static_values, children)

    @classmethod
    def _can_represent(cls, mat: "BCOO") -> bool:
        return True
