"""`dot_general` and its special cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.strictness import allow_dtype_promotion
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import as_integers, as_pair, format_shape
from pullback.eager.trace_cache import cache_trace
from pullback.lax.operands import describe_argument, parse_distinct_axes
from pullback.lax.precision import PrecisionLike, apply_contraction
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert
from pullback.primitives.promotion import promote

__all__ = ["DotDimensionNumbers", "batch_matmul", "dot", "dot_general"]

AxisPairs = tuple[Sequence[int], Sequence[int]]
DotDimensionNumbers = tuple[AxisPairs, AxisPairs]
"""The operands' contracted axes, and then their batch axes."""


def widen_small_operands(
    function_name: str, operands: Sequence[Any]
) -> tuple[Sequence[Any], DType | None]:
    """Widen the small dtypes among `operands` if the dtypes differ, since those never promote.

    Also return the operand dtype of the largest range, or None if nothing was widened.
    """
    operand_dtypes = [x.dtype for x in operands if isinstance(x, Array | np.ndarray)]
    if len(set(operand_dtypes)) < 2 or not any(map(dtypes.is_small, operand_dtypes)):
        return operands, None
    arrays = [as_array(x, function_name) for x in operands]
    widest = max((x.dtype for x in arrays), key=_get_range_key)
    return [
        convert(x, dtypes.get_compute_dtype(x.dtype)) if dtypes.is_small(x.dtype) else x
        for x in arrays
    ], widest


def _get_range_key(dtype: DType) -> tuple[int, float]:
    """Return a sort key: the kind of `dtype`, from boolean to complex, and its largest value."""
    kind = dtypes.get_kind(dtype)
    if kind in "fc":
        return 2 + (kind == "c"), float(dtypes.finfo(dtype).max)
    return (0, 1) if kind == "b" else (1, dtypes.iinfo(dtype).max)


@cache_trace
@allow_dtype_promotion
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """The sum of products over paired axes.

    `dimension_numbers` is `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`. The result
    has the batch axes, then the other axes of `lhs`, then those of `rhs`.
    """
    operands, common_dtype = widen_small_operands("lax.dot_general", [lhs, rhs])
    x, y = promote("lax.dot_general", *operands)
    if preferred_element_type is None:
        preferred_element_type = common_dtype
    contracted, batch = (
        [as_integers(axes) for axes in as_pair(pair, "(axes of lhs, axes of rhs)")]
        for pair in as_pair(dimension_numbers, "(contracted axes, batch axes)")
    )
    x_paired, y_paired = (
        parse_distinct_axes("dot_general", f"the paired axes of {side}", (*b, *s), operand.ndim)
        for side, operand, b, s in zip(("lhs", "rhs"), (x, y), batch, contracted)
    )
    for role, (x_axes, y_axes) in ("batch", batch), ("contracted", contracted):
        if (x_sizes := take_items(x.shape, x_axes)) != (y_sizes := take_items(y.shape, y_axes)):
            raise make_error(
                TypeError,
                f"lax.dot_general needs {role} axes of equal sizes, but got "
                f"{format_shape(x_sizes)} and {format_shape(y_sizes)}.",
                describe_argument(lhs, "lhs", f"{role} axes {x_axes}"),
                describe_argument(rhs, "rhs", f"{role} axes {y_axes}"),
                fix="Transpose an operand, or pair other axes in dimension_numbers.",
            )
    # The labels of lhs are its axes. The unpaired axes of rhs take the labels after them.
    y_free = remove_items(range(y.ndim), y_paired)
    y_free_labels = range(x.ndim, x.ndim + len(y_free))
    y_labels = dict(zip((*y_paired, *y_free), (*x_paired, *y_free_labels)))
    contract = Contract(
        extents=x.shape + take_items(y.shape, y_free),
        lhs=tuple(range(x.ndim)),
        rhs=tuple(y_labels[axis] for axis in range(y.ndim)),
        out=(*batch[0], *remove_items(range(x.ndim), x_paired), *y_free_labels),
    )
    return apply_contraction(contract, x, y, precision, preferred_element_type)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """The product of vectors or matrices, or `dot_general` if `dimension_numbers` is given."""
    if dimension_numbers is None:
        ranks = [as_array(x, "lax.dot").ndim for x in (lhs, rhs)]
        if not set(ranks) <= {1, 2}:
            details = describe_argument(lhs, "lhs"), describe_argument(rhs, "rhs")
            fix = "Give dimension_numbers, or use jnp.matmul."
            raise make_error(ValueError, "lax.dot needs vectors or matrices.", *details, fix=fix)
        dimension_numbers = ((ranks[0] - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike = None) -> Array:
    """The products of two stacks of matrices. Unlike `matmul`, it does not broadcast."""
    ndim = as_array(lhs, "lax.batch_matmul").ndim
    if ndim < 2 or as_array(rhs, "lax.batch_matmul").ndim != ndim:
        message = "lax.batch_matmul needs operands with the same number of axes, at least 2."
        raise make_error(
            ValueError, message, describe_argument(lhs, "lhs"), describe_argument(rhs, "rhs")
        )
    batch = range(ndim - 2)
    return dot_general(lhs, rhs, (((ndim - 1,), (ndim - 2,)), (batch, batch)), precision)
