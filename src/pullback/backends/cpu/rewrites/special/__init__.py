"""Expansions of the special functions that need loops, or a SciPy fallback for some operands.

Each formula is a fast path: it returns NaN, or overflows, wherever it would be slow or inaccurate.
A host callback then recomputes only the non-finite elements.
"""

import functools
from collections.abc import Callable

import numpy as np

from pullback.backends.cpu.rewrites.host_fallback import is_finite, recompute_nonfinite
from pullback.backends.cpu.rewrites.special import (
    bessel,
    hypergeometric,
    incomplete,
    quantiles,
    recurrences,
    stirling,
)
from pullback.compiler.rewrites.driver import Rules
from pullback.core.array import Array
from pullback.core.primitive import Primitive
from pullback.interpreters.jvp import jvp
from pullback.primitives import special
from pullback.primitives.elementwise import convert, where, widen_half
from pullback.primitives.shapes import full, instantiate_zeros
from pullback.primitives.special.base import CallbackFunction, FiniteDifference

rules = Rules(bessel.rules, incomplete.rules, quantiles.rules, recurrences.rules)
FastPath = Callable[..., Array]


def _differentiate_fast_path(fast_path: FastPath, operand_index: int, *args: Array) -> Array:
    tangents = [full(x.aval, 1) if i == operand_index else None for i, x in enumerate(args)]
    (y,), (dy,) = jvp(lambda *xs: [fast_path(*xs)], args, tangents)
    return where(is_finite(y), instantiate_zeros(dy, y.aval), np.nan)


_FAST_PATHS: dict[Primitive, FastPath] = {
    special.zeta: stirling.zeta,
    special.polygamma: stirling.polygamma,
    special.complex_loggamma: stirling.loggamma,
    special.complex_digamma: functools.partial(_differentiate_fast_path, stirling.loggamma, 0),
    special.hyp1f1: hypergeometric.hyp1f1,
    special.hyp2f1: hypergeometric.hyp2f1,
}


def _find_fast_path(op: CallbackFunction) -> FastPath | None:
    """Return the compiled formula for `op`, or None if it has none.

    For a `FiniteDifference`, this is the exact derivative of its function's formula.
    """
    if isinstance(op, FiniteDifference) and (fast_path := _find_fast_path(op.function)):
        return functools.partial(_differentiate_fast_path, fast_path, op.operand_index)
    return _FAST_PATHS.get(op)


@rules.register(CallbackFunction)
def expand_with_host_fallback(op: CallbackFunction, *args: Array) -> Array | None:
    if (fast_path := _find_fast_path(op)) is None:
        return None
    dtype = args[0].dtype
    widened_args = [widen_half(x) for x in args]
    return convert(recompute_nonfinite(fast_path(*widened_args), op, widened_args), dtype)
