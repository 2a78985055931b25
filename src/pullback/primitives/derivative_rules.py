"""Elementwise functions with explicit derivative rules, which bypass autodiff of their formulas.

Differentiating a numerically stable formula term by term can cancel, overflow or give `0 * inf`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import Elementwise, Rule, convert, pass_through, stop_gradient


class DerivativeOverride(Elementwise):
    """A function of operand 0, in exact arithmetic. Only its derivatives read the other operands.

    The compiler expands it to its `formula`, so those operands cost nothing at run time.
    """

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return self.formula is pass_through or super().runs_on_numpy(types, results)

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        return self.formula is pass_through or types[0].dtype.kind == "f"

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        return pass_through if self.formula is pass_through else super().specialize_impl(*types)


def widen_halves(function: Rule) -> Rule:
    """Wrap `function` so that it computes 16-bit floats in float32, and rounds once."""

    def apply_widened(*operands: Array) -> Array:
        dtype = operands[0].dtype
        if not dtypes.is_half(dtype):
            return function(*operands)
        result = function(*[convert(x, dtypes.float32, x.weak_type) for x in operands])
        return convert(result, dtype, result.weak_type)

    return apply_widened


def define_function(name: str, formula: Rule, *derivatives: Rule | None) -> Rule:
    """Return `formula`, with one `derivative(*operands, result)` for each operand.

    None stands for an operand that is itself a function of the others, whose derivatives are then
    total. The operands have one dtype, and the result has their broadcast shape.
    """

    def compute_tangent(derivative: Rule, d: Array, y: Array, _: Array, *operands: Array) -> Array:
        return d * derivative(*operands, y)

    tangents = [rule and functools.partial(compute_tangent, rule) for rule in derivatives]
    primitive = DerivativeOverride(
        name, "fc", pass_through, [None, *tangents], formula=pass_through
    )
    return widen_halves(lambda *xs: primitive(formula(*map(stop_gradient, xs)), *xs))
