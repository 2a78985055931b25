"""Primitives that create and apply the cotangent masks of the public `where`."""

from collections.abc import Sequence

import numpy as np

from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Tangent
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules, is_small
from pullback.primitives.elementwise import Select, select, where
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import align_batched, move_axis


@frozen
class MaskingSelect(Select):
    """A `select` whose cotangent mask also propagates through non-elementwise primitives.

    The mask of a plain `select`, as in `relu`, stops at the first one, and so costs nothing there.
    """

    @property
    def name(self) -> str:
        return select.name

    def decompose(self, *args: Array) -> Array:
        return select(*args)


masking_select = MaskingSelect()


@frozen
class ZeroUnused(Linear, EagerRules):
    """Operands (x, is_used). Zeroes the elements of `x` that are only multiplied by zeros.

    Under `vmap`, an unbatched `x` stays unbatched: it keeps the elements that any batch element
    uses.
    """

    is_always_exact = True

    def abstract_eval(self, x: ArrayType, is_used: ArrayType) -> ArrayType:
        return x

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return is_small(*types)

    def impl(self, x: Values, is_used: Values) -> Values:
        return np.where(is_used, x, x.dtype.type(0))

    def transpose(self, ct: Array, x: ArrayType, is_used: Array) -> list[Tangent]:
        return [self(ct, is_used), None]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        (x, is_used), (x_dim, mask_dim) = args, dims
        if x_dim is not None:
            return self(move_axis(x, x_dim, 0), align_batched(is_used, mask_dim, x.ndim - 1)), 0
        assert mask_dim is not None
        return self(x, reduce("max", is_used, [mask_dim])), None

    def decompose(self, x: Array, is_used: Array) -> Array:
        return where(is_used, x, 0)
