"""Stores the running sum of a shared weight's gradient, so that its terms die as they come.

Fusion would otherwise add all terms in one kernel, and keep the operands of each one until then.
"""

from pullback.compiler import tuning
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.compiler.rewrites.driver import (
    Rules,
    emit_unchanged,
    get_analysis_cache,
    get_definition,
)
from pullback.compiler.rewrites.materialize import Materialize
from pullback.core.array import Array
from pullback.core.graph import Var
from pullback.core.primitive import Primitive
from pullback.core.staging import StagedTracer
from pullback.primitives.elementwise import Pointwise, accumulate
from pullback.primitives.reductions import Reduce
from pullback.primitives.slices import Pad

rules = Rules()
_MAX_INLINED_DEPTH = 4
"""The nested operations of a term that are assumed to be inlined into the sum."""


def _find_loaded_values(x: Array, depth: int = 0) -> frozenset[Var]:
    """Estimate the computed values that a kernel loads if `x` is inlined into it."""
    if not isinstance(x, StagedTracer) or (definition := get_definition(x)) is None:
        return frozenset()
    if (known := get_analysis_cache().get((accumulate, x.variable))) is not None:
        return known  # type: ignore[no-any-return]
    is_view = isinstance(definition.primitive, VIEW_PRIMITIVES)
    is_inlined = (
        isinstance(definition.primitive, Pointwise | Reduce | Pad) and depth < _MAX_INLINED_DEPTH
    )
    if not is_view and not is_inlined:
        return frozenset([x.variable])
    return frozenset().union(*[_find_loaded_values(y, depth + is_inlined) for y in definition.args])


@rules.register(accumulate)
def materialize_partial_sum(op: Primitive, a: Array, b: Array) -> Array | None:
    """Store a sum whose terms keep much more memory alive than it takes."""
    (total,) = emit_unchanged(op, a, b)
    assert isinstance(total, StagedTracer)
    loaded = _find_loaded_values(a) | _find_loaded_values(b)
    get_analysis_cache()[accumulate, total.variable] = loaded
    max_bytes = max(tuning.MIN_PENDING_TERM_BYTES, tuning.MAX_PENDING_TERMS * total.aval.nbytes)
    is_chain = any((definition := get_definition(x)) and definition.primitive is op for x in (a, b))
    if is_chain and sum(x.aval.nbytes for x in loaded) > max_bytes:
        return Materialize()(total)
    return total
