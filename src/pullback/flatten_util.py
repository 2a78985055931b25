"""A pytree of arrays as one vector, for optimisers and samplers that want one."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pullback.numpy as jnp
from pullback.core import tree
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import convert
from pullback.primitives.slices import take_range
from pullback.transforms.arguments import as_arrays

__all__ = ["ravel_pytree"]


@dataclass(frozen=True)
class _Unravel:
    """The inverse of `ravel_pytree`. It compares by value, so `jit` can cache on it."""

    structure: PyTreeDef
    types: tuple[ArrayType, ...]
    vector_type: ArrayType

    def __call__(self, flat: ArrayLike) -> PyTree:
        vector = as_array(flat, "unravel")
        has_mixed_dtypes = any(aval.dtype != self.vector_type.dtype for aval in self.types)
        if vector.shape != self.vector_type.shape or (
            has_mixed_dtypes and vector.dtype != self.vector_type.dtype
        ):
            error_type = ValueError if vector.shape != self.vector_type.shape else TypeError
            message = (
                f"unravel needs a vector like the one that ravel_pytree gave, {self.vector_type}."
            )
            raise make_error(error_type, message, describe_operand(flat, "its argument"))
        offsets = [0, *itertools.accumulate(aval.size for aval in self.types)]
        parts = [take_range(vector, 0, span) for span in map(range, offsets, offsets[1:])]
        return self.structure.unflatten(
            jnp.reshape(convert(part, aval.dtype) if has_mixed_dtypes else part, aval.shape)
            for part, aval in zip(parts, self.types)
        )


def ravel_pytree(pytree: PyTree) -> tuple[Array, Callable[[ArrayLike], PyTree]]:
    """Return all elements of `pytree` as one vector, and the function that inverts this.

    Leaves are promoted to a common dtype, and the inverse restores their original dtypes.
    """
    leaves, structure = tree.flatten(pytree)
    arrays = as_arrays(leaves, "ravel_pytree", lambda: [("pytree", pytree)])
    parts = [jnp.ravel(convert(x, x.dtype)) for x in arrays]  # Drop weak types.
    flat = jnp.concatenate(parts) if parts else jnp.zeros(0, jnp.float32)
    return flat, _Unravel(structure, tuple(x.aval for x in arrays), flat.aval)
