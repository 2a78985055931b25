"""Multi-operand sort and top-k."""

from collections.abc import Sequence
from typing import Any, overload

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import as_axis, as_integer
from pullback.primitives import sorting

__all__ = ["approx_max_k", "approx_min_k", "sort", "sort_key_val", "top_k"]


@overload
def sort(
    operand: Array, dimension: int = ..., is_stable: bool = ..., num_keys: int = ...
) -> Array: ...
@overload
def sort(
    operand: Sequence[ArrayLike], dimension: int = ..., is_stable: bool = ..., num_keys: int = ...
) -> tuple[Array, ...]: ...
def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """An array sorted, or several in the order of the first `num_keys`. It is always stable."""
    is_sequence = isinstance(operand, Sequence)
    arrays = [as_array(x, "sort") for x in (operand if is_sequence else [operand])]
    if len({x.shape for x in arrays}) != 1:
        rows = [describe_operand(x, f"operand {i + 1}") for i, x in enumerate(arrays)]
        raise make_error(TypeError, "sort needs one or more operands, all of one shape.", *rows)
    if not 1 <= as_integer(num_keys) <= len(arrays):
        message = (
            f"num_keys must be from 1 to {len(arrays)}, the number of operands, not {num_keys}."
        )
        raise make_error(ValueError, message)
    axis = as_axis(dimension, arrays[0].ndim)
    if len(arrays) == 1:
        result = sorting.sort(arrays[0], axis)
        return (result,) if is_sequence else result
    order = sorting.argsort(arrays[:num_keys], axis)
    return tuple(sorting.take_along(x, order, axis) for x in arrays)


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """`keys` sorted, and `values` in the same order."""
    sorted_keys, sorted_values = sort([keys, values], dimension)
    return sorted_keys, sorted_values


def select_top_k(
    function_name: str, operand: ArrayLike, k: int, axis: int, largest: bool
) -> tuple[Array, Array]:
    """Return the `k` largest elements along `axis`, or the smallest if not `largest`, and their
    indices.
    """
    x = as_array(operand, function_name)
    if x.dtype.kind == "c":
        message = f"{function_name} cannot order complex numbers."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the operand"),
            fix="Take abs() or .real first.",
        )
    axis, k = as_axis(axis, x.ndim), as_integer(k)
    if not 0 <= k <= x.shape[axis]:
        message = (
            f"{function_name} cannot take k={k} of the {x.shape[axis]} elements along axis {axis}."
        )
        raise make_error(ValueError, message, describe_operand(x, "the operand"))
    if x.shape[axis] > 2**31:
        message = (
            f"{function_name} cannot index the {x.shape[axis]} elements of axis {axis} in int32."
        )
        raise make_error(ValueError, message, fix="Reshape that axis into two, and select twice.")
    indices = sorting.argsort([x], axis, k, descending=largest)
    return sorting.take_along(x, indices, axis), indices


def top_k(
    operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """The `k` largest elements, in descending order, and their indices. NaN is the largest."""
    return select_top_k("top_k", operand, k, axis, largest=True)


def approx_max_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """`top_k`. It is exact, so the arguments that trade recall for speed have no effect."""
    return select_top_k("approx_max_k", operand, k, reduction_dimension, largest=True)


def approx_min_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """As `approx_max_k`, for the `k` smallest elements in ascending order."""
    return select_top_k("approx_min_k", operand, k, reduction_dimension, largest=False)
