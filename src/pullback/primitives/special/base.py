"""Base classes of special functions, which either have a formula or call back to Python."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.primitive import Primitive, Tangent
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.eager.rules import is_small
from pullback.primitives.elementwise import Elementwise, Rule, convert

_MIN_ELEMENTS_PER_THREAD = 2048
_MAX_SCIPY_ELEMENTS = 1024
"""SciPy is tens of times slower per element than compiled code, so compiling is soon profitable."""


class _SpecialFunction(Elementwise):
    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return self.numpy is not None and is_small(*results, max_elements=_MAX_SCIPY_ELEMENTS)

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        """Narrow the result in the returned function, where overflow warnings are off."""
        evaluate, dtype = (
            super().specialize_impl(*types),
            dtypes.get_storage_dtype(self.abstract_eval(*types).dtype),
        )
        return lambda *values: np.asarray(evaluate(*values), dtype)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        """Differentiate 16-bit floats in float32, so that the tangent is rounded once."""
        dtype = primals[0].dtype
        if not dtypes.is_half(dtype):
            return super().jvp(primals, tangents)
        y, dy = super().jvp(
            [convert(x, dtypes.float32, x.weak_type) for x in primals],
            [None if dx is None else convert(dx, dtypes.float32, dx.weak_type) for dx in tangents],
        )
        tangent = None if dy is None else convert(dy, dtype, dy.weak_type)
        return convert(y, dtype, y.weak_type), tangent


class FormulaFunction(_SpecialFunction):
    """A special function with a formula. 16-bit floats evaluate it in float32, and round once."""

    folds_by_formula = True

    def decompose(self, *args: Array) -> Array | None:
        dtype = args[0].dtype
        if not dtypes.is_half(dtype):
            return super().decompose(*args)
        result = super().decompose(*[convert(x, dtypes.float32) for x in args])
        return None if result is None else convert(result, dtype, all(x.weak_type for x in args))


class CallbackFunction(_SpecialFunction):
    """A special function without a general formula. NumPy evaluates it in double precision.

    Compiled code calls back to Python unless a rule in `backends/cpu/rewrites/special` expands it.
    """

    lower = Primitive.lower

    def get_min_rows_per_thread(self, *types: ArrayType) -> int | None:
        shapes = {x.shape for x in types if x.shape}
        return (
            1 + _MIN_ELEMENTS_PER_THREAD // math.prod(shapes.pop()[1:])
            if len(shapes) == 1
            else None
        )

    def impl(self, *values: Values) -> Any:
        assert self.numpy is not None
        return self.numpy(*[x.astype(complex if x.dtype.kind == "c" else float) for x in values])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FiniteDifference(CallbackFunction):
    """The finite-difference derivative of `function` with respect to operand `operand_index`."""

    function: CallbackFunction
    operand_index: int


def _make_tangent_rules(derivatives: Sequence[Rule | None]) -> list[Rule | None]:
    def make_rule(derivative: Rule) -> Rule:
        return lambda d, y, *xs: d * derivative(*xs, y)

    return [make_rule(derivative) if derivative else None for derivative in derivatives]


def define_special(
    op: str, numpy: Callable[..., Any] | None, formula: Rule, *derivatives: Rule | None,
    kinds: str = "f",
) -> Elementwise:  # fmt: skip
    """Define a special function by `formula`, with one `derivative(*operands, result)` per operand.

    If `numpy` is None, the function is compiled even outside `jit`.
    """
    return FormulaFunction(op, kinds, numpy, _make_tangent_rules(derivatives), formula=formula)


def define_callback(
    op: str, numpy: Callable[..., Any], *derivatives: Rule | None, kinds: str = "f"
) -> CallbackFunction:
    """Define a special function that has no formula. `derivatives` are as in `define_special`."""
    return CallbackFunction(op, kinds, numpy, _make_tangent_rules(derivatives))


def get_pole_distance(x: Values) -> Any:
    """Return the distance from `x` to the nearest non-positive integer."""
    return np.abs(x - np.minimum(np.rint(x.real), 0))


def get_infinite_distance(x: Values) -> float:
    """Return the distance to the nearest singularity for an operand that has none."""
    return math.inf


@functools.cache
def define_finite_difference(
    function: CallbackFunction,
    operand_index: int,
    singularity_distances: tuple[Callable[[Values], Any], ...],
) -> Elementwise:
    """Define the derivative of `function` in operand `operand_index`, which has no closed form.

    It is a float64 central difference of order 8, accurate to about 11 digits. For each operand,
    `singularity_distances` gives the distance to the nearest singularity, which bounds the step.
    """

    def evaluate(*values: Values) -> Any:
        x = values[operand_index]
        step = 2 ** np.floor(np.log2(np.minimum(singularity_distances[operand_index](x), 1)) - 7)
        total = 0
        for k, weight in enumerate([4 / 5, -1 / 5, 4 / 105, -1 / 280], 1):
            stencil_points = [
                replace_item(values, operand_index, np.asarray(x + h * step)) for h in (k, -k)
            ]
            total += weight * (
                function.impl(*stencil_points[0]) - function.impl(*stencil_points[1])
            )
        return total / step

    def make_derivative_rule(i: int) -> Rule:
        return lambda *args: define_finite_difference(derivative, i, singularity_distances)(
            *args[:-1]
        )

    op, tangents = (
        f"{function.op}_d{operand_index}",
        _make_tangent_rules([make_derivative_rule(i) for i in range(len(singularity_distances))]),
    )
    derivative = FiniteDifference(
        op, function.kinds, evaluate, tangents, function=function, operand_index=operand_index
    )
    return derivative
