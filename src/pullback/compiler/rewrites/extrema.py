"""Moves a division out of a maximum or minimum, as in `softmax(x / temperature)`."""

import math

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.compiler.rewrites.driver import Rules, get_definition, is_used_once
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.primitives.arithmetic import div
from pullback.primitives.elementwise import where
from pullback.primitives.reductions import Reduce
from pullback.primitives.shapes import reshape

rules = Rules()
_CHEAP_OPS = {"add", "sub", "mul", "neg"}
_MAX_RECOMPUTED_DEPTH = 4


def _is_cheap_to_reread(x: Array, depth: int = 0) -> bool:
    """Whether `x` is a little arithmetic on stored or small arrays, so a new use stores nothing."""
    if x.size < tuning.MIN_DEFERRED_DIVISION_ELEMENTS or (definition := get_definition(x)) is None:
        return True
    if isinstance(definition.primitive, VIEW_PRIMITIVES) or definition.primitive.name in _CHEAP_OPS:
        return depth < _MAX_RECOMPUTED_DEPTH and all(
            _is_cheap_to_reread(y, depth + 1) for y in definition.args
        )
    return not is_used_once(x)


@rules.register(Reduce)
def divide_after_extremum(op: Reduce, quotient: Array) -> Array | None:
    """Rewrite `max(x / d)` as `max(x) / d`, for a scalar `d`. Exact, as rounding is monotonic.

    A quotient is too costly to compute twice, so with another use it would have been stored.
    """
    if (
        op.op not in ("max", "min")
        or quotient.size < tuning.MIN_DEFERRED_DIVISION_ELEMENTS
        or quotient.dtype not in (dtypes.float32, dtypes.float64)
        or (definition := get_definition(quotient)) is None
        or definition.primitive is not div
    ):
        return None
    x, divisor = definition.args
    if divisor.size != 1 or x.shape != quotient.shape or not _is_cheap_to_reread(x):
        return None
    if type(divisor) is Concrete and 0 < divisor.values.item() < math.inf:
        return div(op(x), divisor)
    # The factor has the sign of `divisor`. If that is 0 or not finite, it replaces the division.
    divisor = reshape(divisor, ())
    magnitude = where((divisor != 0) & (abs(divisor) < math.inf), abs(divisor), 1)
    return op(x * (magnitude / divisor)) / magnitude
