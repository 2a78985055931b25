"""Reductions and cumulative reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from pullback.core import tree
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.metadata import set_metadata
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import as_axis
from pullback.lax import elementwise
from pullback.lax.control_flow import associative_scan
from pullback.lax.operands import (
    as_same_dtype,
    describe_argument,
    parse_distinct_axes,
    require_dtype_kind,
    vectorize_scalar_function,
)
from pullback.lax.window_geometry import WindowDimension, combine_windows
from pullback.primitives import reductions
from pullback.primitives.arithmetic import rint
from pullback.primitives.elementwise import imag, make_complex, real, select, where
from pullback.primitives.reductions import COMBINERS, Cumulative
from pullback.primitives.shapes import broadcast_to, reshape, transpose
from pullback.primitives.transcendental import exp, log1p
from pullback.transforms.jit import jit

__all__ = [
    "argmax", "argmin", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "reduce",
    "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum",
    "reduce_xor",
]  # fmt: skip

_BUILTIN_COMBINERS = {
    "add": elementwise.add, "mul": elementwise.mul, "max": elementwise.max, "min": elementwise.min,
    "and": elementwise.bitwise_and, "or": elementwise.bitwise_or, "xor": elementwise.bitwise_xor,
}  # fmt: skip


def get_combiner_name(op: str, dtype: DType) -> str:
    """Return the combiner for `op` on `dtype`. For booleans, "add" is "or" and "mul" is "and"."""
    return {"add": "or", "mul": "and"}.get(op, op) if dtype.kind == "b" else op


@frozen
class UserReduction:
    """The flattened operands and initial values of a user-defined reduction, and its
    `computation`.
    """

    arrays: list[Array]
    initial: list[Array]
    structure: Any
    computation: Callable[[Any, Any], Any]

    @staticmethod
    def from_arguments(
        function_name: str, operands: Any, initial: Any, computation: Any
    ) -> "UserReduction":
        (leaves, structure), (values, initial_structure) = (
            tree.flatten(operands),
            tree.flatten(initial),
        )
        if structure != initial_structure or not leaves:
            message = (
                f"lax.{function_name} needs an initial value for each of {structure}, not "
                f"{initial_structure}."
            )
            raise make_error(ValueError, message)
        arrays, scalars = map(
            list, zip(*[as_same_dtype(function_name, *pair) for pair in zip(leaves, values)])
        )
        if len({x.shape for x in arrays}) > 1 or any(value.ndim for value in scalars):
            raise make_error(
                TypeError if any(value.ndim for value in scalars) else ValueError,
                f"lax.{function_name} needs operands of one shape, and scalars as initial values.",
                *[describe_argument(x, "an operand") for x in leaves],
                *[describe_argument(x, "an initial value") for x in values],
            )
        return UserReduction(arrays, scalars, structure, computation)

    @property
    def op(self) -> str | None:
        """The combiner's name if `computation` is a built-in `lax` function, regardless of
        `initial`.
        """
        return next(
            (op for op, known in _BUILTIN_COMBINERS.items() if known is self.computation), None
        )

    def combine_elements(self, first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
        """Apply `computation` elementwise to `first` and `second`, which have one shape."""
        f = vectorize_scalar_function(self.computation, first[0].ndim)
        leaves, structure = tree.flatten(f(*map(self.structure.unflatten, (first, second))))
        if structure.spec.is_leaf() != self.structure.spec.is_leaf():
            message = f"The computation must return {self.structure}, but returned {structure}."
            raise make_error(ValueError, message)
        results = [as_array(leaf) for leaf in leaves]
        if [(y.shape, y.dtype) for y in results] != [(x.shape, x.dtype) for x in first]:
            expected_types = [x.aval.with_shape(()) for x in first]
            actual_types = [y.aval.with_shape(y.shape[first[0].ndim :]) for y in results]
            raise make_error(
                TypeError,
                f"The computation must return {expected_types}, but returned {actual_types}.",
            )
        return results

    def finalize_result(self, totals: Sequence[Array]) -> Any:
        """Combine the initial values with `totals`, and unflatten the result."""
        initial = [broadcast_to(value, totals[0].shape) for value in self.initial]
        return self.structure.unflatten(self.combine_elements(initial, totals))


def reduce(
    operands: Any,
    init_values: Any,
    computation: Callable[[Any, Any], Any],
    dimensions: Sequence[int],
    out_sharding: Any = None,
) -> Any:
    """The elements along `dimensions`, and `init_values`, combined by `computation`.

    `operands` may be a pytree of arrays of one shape. `computation` takes two such pytrees of
    scalars, and must be associative. Unlike in JAX, any of them can be differentiated.
    """
    reduction = UserReduction.from_arguments("reduce", operands, init_values, computation)
    x = reduction.arrays[0]
    axes = sorted(parse_distinct_axes("reduce", "dimensions", dimensions, x.ndim, ValueError))
    if op := reduction.op:
        return COMBINERS[op](reduction.initial[0], reductions.reduce(op, x, axes))
    result_shape, reduction_size = remove_items(x.shape, axes), math.prod(take_items(x.shape, axes))
    if reduction_size == 0:
        return reduction.structure.unflatten(
            [broadcast_to(x, result_shape) for x in reduction.initial]
        )
    order = *axes, *remove_items(range(x.ndim), axes)
    flattened = [
        reshape(transpose(x, order), (reduction_size, *result_shape)) for x in reduction.arrays
    ]
    totals = combine_windows(
        reduction.combine_elements,
        flattened,
        0,
        WindowDimension(size=reduction_size, window_size=reduction_size),
    )
    return reduction.finalize_result([reshape(total, result_shape) for total in totals])


class Reducer(Protocol):
    def __call__(
        self, operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None
    ) -> Array: ...


class CumulativeFunction(Protocol):
    def __call__(self, operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array: ...


def _make_reducer(name: str, op: str, summary: str) -> Reducer:
    def reduce_axes(operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None) -> Array:
        x = as_array(operand, f"lax.{name}")
        return reductions.reduce(op, x, parse_distinct_axes(name, "axes", axes, x.ndim, ValueError))

    return set_metadata(reduce_axes, name, f"The {summary} over `axes`, in the dtype of `operand`.")


def _make_cumulative(name: str, op: str, summary: str) -> CumulativeFunction:
    def accumulate_axis(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
        x = as_array(operand, f"lax.{name}")
        return Cumulative(op, as_axis(axis, x.ndim), bool(reverse))(x)

    return set_metadata(
        accumulate_axis, name, f"The cumulative {summary} along `axis`, from its end if `reverse`."
    )


def _make_arg_reducer(op: str) -> Callable[[ArrayLike, int, DTypeLike], Array]:
    def find_extremum_index(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
        x, dtype = as_array(operand, f"lax.arg{op}"), resolve_dtype(index_dtype)
        axis = as_axis(axis, x.ndim)
        if x.shape[axis] == 0:
            message = f"lax.arg{op} needs at least one element along axis {axis}."
            raise make_error(ValueError, message, describe_argument(operand, "the operand"))
        if dtype.kind not in "iu" or x.shape[axis] - 1 > np.iinfo(dtype).max:
            message = f"{dtype} cannot hold the indices of an axis of size {x.shape[axis]}."
            raise make_error(TypeError, message, fix="Give a wide enough integer index_dtype.")
        return reductions.find_extremum_index(op, x, axis, dtype)

    return set_metadata(
        find_extremum_index,
        f"arg{op}",
        f"The first index of the {op}imum along `axis`, or of the first NaN.",
    )


reduce_sum = _make_reducer("reduce_sum", "add", "sum")
reduce_prod = _make_reducer("reduce_prod", "mul", "product")
reduce_max = _make_reducer("reduce_max", "max", "maximum")
reduce_min = _make_reducer("reduce_min", "min", "minimum")
reduce_and = _make_reducer("reduce_and", "and", "bitwise and")
reduce_or = _make_reducer("reduce_or", "or", "bitwise or")
reduce_xor = _make_reducer("reduce_xor", "xor", "bitwise exclusive or")
cumsum = _make_cumulative("cumsum", "add", "sum")
cumprod = _make_cumulative("cumprod", "mul", "product")
cummax = _make_cumulative("cummax", "max", "maximum")
cummin = _make_cumulative("cummin", "min", "minimum")
argmax = _make_arg_reducer("max")
argmin = _make_arg_reducer("min")


def _log_add_exp(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        is_a_larger = real(a) > real(b)
        high, low = select(is_a_larger, a, b), select(is_a_larger, b, a)
        total = high + log1p(exp(where(real(low) == -np.inf, -np.inf, low - high)))
        phase = imag(total)  # It is reduced to the principal value of the logarithm.
        return make_complex(real(total), phase - 2 * np.pi * rint(phase / (2 * np.pi)))
    # Both orders give the same smooth function, so unlike `max` this is differentiable at a == b.
    high, low = select(a > b, a, b), select(a > b, b, a)
    return high + log1p(exp(where((a == b) & (abs(a) == np.inf), -np.inf, low - high)))


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """`log(cumsum(exp(operand)))` along `axis`, without overflow."""
    x = require_dtype_kind("cumlogsumexp", operand, "fc", "floating or complex numbers")
    result: Array = _cumlogsumexp(x, bool(reverse), as_axis(axis, x.ndim))
    return result


@functools.partial(jit, static_argnums=(1, 2))  # Eagerly, each level takes a dozen NumPy calls.
def _cumlogsumexp(x: Array, reverse: bool, axis: int) -> Any:
    return associative_scan(_log_add_exp, x, reverse, axis)
