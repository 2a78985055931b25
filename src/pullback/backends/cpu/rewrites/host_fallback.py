"""Fall back to Python for the rare operands outside the domain of a compiled formula."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.control.branches import update_if
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import imag, real, where
from pullback.primitives.reductions import reduce


@frozen
class HostFallback(Primitive):
    """A wrapper that hides `op` from the rewrite rules, so that Python evaluates it."""

    op: Primitive

    @property
    def name(self) -> str:
        return self.op.name

    def abstract_eval(self, *types: ArrayType) -> Any:
        return self.op.abstract_eval(*types)

    def get_min_rows_per_thread(self, *types: ArrayType) -> int | None:
        return self.op.get_min_rows_per_thread(*types)

    def impl(self, *values: Values) -> Any:
        return self.op.impl(*values)


@frozen
class _RecomputeNonfinite(HostFallback):
    """Recomputes the non-finite elements of `y` with the elementwise `op`. Operands: (y,
    *operands).
    """

    def abstract_eval(self, *types: ArrayType) -> ArrayType:
        return types[0]

    def impl(self, *values: Values) -> Values:
        y, *operands = values
        y, is_nonfinite = y.copy(), ~np.isfinite(y)
        y[is_nonfinite] = self.op.impl(
            *[np.broadcast_to(x, y.shape)[is_nonfinite] for x in operands]
        )
        return y


def is_finite(y: Array) -> Array:
    return is_finite(real(y)) & is_finite(imag(y)) if y.dtype.kind == "c" else abs(y) < np.inf


def recompute_nonfinite(y: Array, op: Primitive, args: Sequence[Array]) -> Array:
    """Return `y` with each non-finite element recomputed in Python as `op(*args)`."""
    return _update_unless_all(is_finite(y), lambda y: _RecomputeNonfinite(op)(y, *args), y)


def recompute_unsupported(
    is_supported: Array, y: Array, op: Primitive, args: Sequence[Array]
) -> Array:
    """Return `where(is_supported, y, op(*args))`, calling Python only if an element is
    unsupported.
    """
    return _update_unless_all(
        is_supported, lambda y: where(is_supported, y, HostFallback(op)(*args)), y
    )


def _update_unless_all(is_valid: Array, update: Callable[[Array], Array], y: Array) -> Array:
    return update_if(~reduce("and", is_valid, range(is_valid.ndim)), lambda y: [update(y)], [y])[0]
