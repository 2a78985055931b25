"""Reductions along axes (sums, means, extrema, variances), and cumulative reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import invert_permutation, remove_items, replace_item, take_items
from pullback.core.types import as_axes, as_pair, broadcast_shapes
from pullback.eager.trace_cache import cache_trace
from pullback.expr import scalar_ops
from pullback.lax.reductions import get_combiner_name
from pullback.numpy import logic
from pullback.numpy.conventions import reject_out, set_public_name
from pullback.numpy.creation import asarray
from pullback.numpy.elementwise import imag, real, sqrt, square
from pullback.numpy.shapes import broadcast_to, require_min_ndim, resolve_axis_or_ravel
from pullback.primitives import shapes, slices
from pullback.primitives.elementwise import convert, scalar_like, select, stop_gradient, widen_half
from pullback.primitives.promotion import as_mask, promote
from pullback.primitives.reductions import COMBINERS, Cumulative, find_extremum_index, reduce

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "average", "count_nonzero", "cumprod",
    "cumsum", "cumulative_prod", "cumulative_sum", "max", "mean", "min", "minmax", "prod", "ptp",
    "std", "sum", "var",
]  # fmt: skip

type Axes = int | Sequence[int] | None


def apply_reduction(
    function_name: str, op: str, x: Array, axis: Axes = None, out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None, where: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """Apply the primitive reduction `op` to `x`, with all of NumPy's options."""
    reject_out(function_name, out)
    op, axes = get_combiner_name(op, x.dtype), as_axes(axis, x.ndim)
    may_be_empty = where is not None or 0 in take_items(x.shape, axes)
    if op in ("max", "min") and initial is None and may_be_empty:
        message = (
            f"{function_name} has no identity, so a zero-size array or a `where` mask needs "
            "`initial`."
        )
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the array"),
            fix="Pass initial=, such as ±inf.",
        )
    if where is not None:
        # Unbroadcast, a mask of rows propagates through a product.
        mask = as_mask(function_name, where)
        mask = (
            mask
            if broadcast_shapes(mask.shape, x.shape) == x.shape
            else _broadcast_mask(function_name, mask, x)
        )
        x = logic.where(mask, x, scalar_like(x, scalar_ops.get_identity(op, x.dtype)))
    y = reduce(op, x, axes)
    if initial is not None:
        start = asarray(initial, x.dtype)
        if start.ndim:
            raise make_error(
                ValueError,
                f"{function_name} needs a scalar as `initial`.",
                describe_operand(start, "it"),
            )
        y = COMBINERS[op](start, y)
    return shapes.expand_dims(y, axes) if keepdims else y


def _broadcast_mask(function_name: str, where: ArrayLike, x: Array) -> Array:
    return broadcast_to(as_mask(function_name, where), x.shape)


def _get_sum_dtype(dtype: DType) -> DType:
    """Return the dtype that accumulates sums of `dtype`. Narrow integers would overflow."""
    default = dtypes.get_default_dtype(int)
    if dtype.kind not in "biu" or dtype.itemsize >= default.itemsize:
        return dtype
    return dtypes.canonicalize(f"u{default.name}") if dtype.kind == "u" else default


def _define_arithmetic_reduction(name: str, op: str, doc: str) -> Callable[..., Array]:
    def reduce_array(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None,
        keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike | None = None,
        promote_integers: bool = True, *, out_sharding: Any = None,
    ) -> Array:  # fmt: skip
        x = as_array(a, name)
        if dtype is None:
            dtype = _get_sum_dtype(x.dtype) if promote_integers or x.dtype.kind == "b" else x.dtype
        else:
            dtype = resolve_dtype(dtype)
        return apply_reduction(name, op, convert(x, dtype), axis, out, keepdims, initial, where)

    return cache_trace(set_public_name(name, reduce_array, doc))


def _define_extremum(name: str, doc: str) -> Callable[..., Array]:
    def reduce_array(
        a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False,
        initial: ArrayLike | None = None, where: ArrayLike | None = None, *,
        out_sharding: Any = None,
    ) -> Array:  # fmt: skip
        x = as_array(a, name)
        return apply_reduction(name, name, convert(x, x.dtype), axis, out, keepdims, initial, where)

    return cache_trace(set_public_name(name, reduce_array, doc))


def _define_logical_reduction(name: str, op: str, doc: str) -> Callable[..., Array]:
    def reduce_array(
        a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False, *,
        where: ArrayLike | None = None,
    ) -> Array:  # fmt: skip
        return apply_reduction(
            name, op, logic.as_bool_array(name, a), axis, out, keepdims, None, where
        )

    return cache_trace(set_public_name(name, reduce_array, doc))


def _define_arg_extremum(op: str, doc: str) -> Callable[..., Array]:
    name = f"arg{op}"

    def find_index(
        a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
    ) -> Array:
        reject_out(name, out)
        array = as_array(a, name)
        x, reduction_axis = resolve_axis_or_ravel(name, array, axis)
        if x.shape[reduction_axis] == 0:
            raise make_error(
                ValueError,
                f"Cannot take the {name} of an empty axis.",
                describe_operand(a, "the array"),
            )
        indices = find_extremum_index(
            op, stop_gradient(x), reduction_axis, dtypes.get_default_dtype(int)
        )
        return shapes.expand_dims(indices, as_axes(axis, array.ndim)) if keepdims else indices

    return cache_trace(set_public_name(name, find_index, doc))


sum = _define_arithmetic_reduction(
    "sum", "add", "The sum along `axis`. Narrow integers and booleans are widened."
)
prod = _define_arithmetic_reduction(
    "prod", "mul", "The product along `axis`. Narrow integers and booleans are widened."
)
max = amax = _define_extremum("max", "The largest element along `axis`, or NaN if there is one.")
min = amin = _define_extremum("min", "The smallest element along `axis`, or NaN if there is one.")
all = _define_logical_reduction("all", "and", "Whether no element along `axis` is zero.")
any = _define_logical_reduction("any", "or", "Whether some element along `axis` is not zero.")
argmax = _define_arg_extremum("max", "The first index of the largest element, or of NaN.")
argmin = _define_arg_extremum("min", "The first index of the smallest element, or of NaN.")


def minmax(
    a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False, initial: Any = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """`min` and `max`. They share `initial`, unless it is a pair."""
    low, high = as_pair(initial, "(minimum, maximum)") if type(initial) is tuple else [initial] * 2
    return min(a, axis, out, keepdims, low, where), max(a, axis, out, keepdims, high, where)


def ptp(a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element along `axis` minus the smallest."""
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


def count_nonzero(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements along `axis` are not zero."""
    return sum(logic.as_bool_array("count_nonzero", a), axis, keepdims=keepdims)


def _get_mean_dtype(dtype: DType) -> DType:
    """Return the dtype to average in. A 16-bit float could hold neither the sum nor the count."""
    return dtypes.get_compute_dtype(dtypes.to_inexact(dtype))


def _count_reduced_elements(x: Array, axis: Axes, keepdims: bool, where: ArrayLike | None) -> Any:
    """Return the number of elements reduced into each result: a float, or an array if masked."""
    if where is None:
        return float(math.prod(take_items(x.shape, as_axes(axis, x.ndim))))
    ones = convert(
        _broadcast_mask("mean", where, x), dtypes.int32 if x.size < 2**31 else dtypes.int64
    )
    return convert(apply_reduction("mean", "add", ones, axis, None, keepdims), x.dtype)


@cache_trace
def mean(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None,
    keepdims: bool = False, *, where: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """The arithmetic mean along `axis`."""
    x = as_array(a, "mean")
    dtype = dtypes.to_inexact(x.dtype) if dtype is None else resolve_dtype(dtype)
    x = convert(x, _get_mean_dtype(dtype))
    total = apply_reduction("mean", "add", x, axis, out, keepdims, None, where)
    return convert(total / _count_reduced_elements(x, axis, keepdims, where), dtype)


_mean = mean  # `var` has an argument of that name.


def _define_variance(
    name: str, finalize: Callable[[Array], Array], doc: str
) -> Callable[..., Array]:
    def reduce_array(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None,
        ddof: Any = 0, keepdims: bool = False, *, where: ArrayLike | None = None,
        mean: ArrayLike | None = None, correction: Any = None,
    ) -> Array:  # fmt: skip
        x = as_array(a, name)
        ddof = 0 if ddof is None else ddof
        if correction is not None and not (isinstance(ddof, int) and ddof == 0):
            raise make_error(
                ValueError, f"{name} takes ddof or correction, which mean the same, not both."
            )
        input_dtype = dtypes.to_inexact(x.dtype)
        dtype = dtypes.to_real(input_dtype) if dtype is None else resolve_dtype(dtype)
        x = convert(x, np.promote_types(_get_mean_dtype(input_dtype), _get_mean_dtype(dtype)))
        centre = _mean(x, axis, keepdims=True, where=where) if mean is None else mean
        x = x - as_array(centre, name)
        squares = square(real(x)) + square(imag(x)) if x.dtype.kind == "c" else square(x)
        total = apply_reduction(name, "add", squares, axis, out, keepdims, None, where)
        ddof = ddof if correction is None else correction
        dof = _count_reduced_elements(squares, axis, keepdims, where) - ddof
        if not (isinstance(dof, float) and dof > 0):
            dof = logic.where(dof > 0, dof, math.nan)
        return convert(finalize(total / dof), dtype)

    return cache_trace(set_public_name(name, reduce_array, doc))


var = _define_variance(
    "var", lambda x: x, "The variance along `axis`, with `ddof` fewer degrees of freedom."
)
std = _define_variance(
    "std",
    lambda x: select(x == 0, scalar_like(x, 0), sqrt(x)),
    "The square root of `var`. Where that is 0 its derivative is 0 instead of NaN.",
)


def align_weights(w: Array, x: Array, axes: Sequence[int]) -> Array:
    """Make `w`, which has the shape of `x` or of its `axes`, broadcastable against `x`."""
    if w.shape == x.shape:
        return w
    if w.shape != take_items(x.shape, axes):
        message = f"Weights need the shape of the array, or of its axes {axes}."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the array"),
            describe_operand(w, "the weights"),
        )
    return shapes.expand_dims(
        shapes.transpose(w, invert_permutation(axes)), remove_items(range(x.ndim), axes)
    )


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike | None = None, returned: bool = False,
    keepdims: bool = False,
) -> Any:  # fmt: skip
    """The weighted mean along `axis`, and with `returned` the sum of the weights too."""
    if weights is None:
        x = as_array(a, "average")
        result = mean(x, axis, keepdims=keepdims)
        total = scalar_like(result, _count_reduced_elements(x, axis, keepdims, None))
    else:
        x, w = promote("average", a, weights, inexact=True)
        dtype, w = x.dtype, align_weights(w, x, as_axes(axis, x.ndim))
        x, w = widen_half(x), widen_half(w)
        total = sum(w, axis, keepdims=keepdims)
        result = convert(sum(x * w, axis, keepdims=keepdims) / total, dtype)
    return (
        (result, broadcast_to(convert(total, result.dtype), result.shape)) if returned else result
    )


def apply_cumulative(
    function_name: str, op: str, a: ArrayLike, axis: int | None, dtype: DTypeLike = None
) -> Array:
    """Apply the prefix scan `op` along `axis`, in `dtype` if that is not None."""
    x, axis = resolve_axis_or_ravel(function_name, a, axis)
    x = asarray(x, x.dtype if dtype is None else dtype)
    return Cumulative(get_combiner_name(op, x.dtype), axis)(x)


def _define_cumulative(
    op: str, name: str, array_api_name: str, description: str
) -> tuple[Callable[..., Array], ...]:
    def accumulate_numpy(
        a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None
    ) -> Array:
        reject_out(name, out)
        x = as_array(a, name)
        return apply_cumulative(
            name, op, x, axis, int if dtype is None and x.dtype.kind == "b" else dtype
        )

    def accumulate_array_api(
        x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None,
        include_initial: bool = False,
    ) -> Array:  # fmt: skip
        x = require_min_ndim(array_api_name, x, 1)
        if axis is None and x.ndim > 1:
            raise make_error(
                ValueError, f"{array_api_name} needs an axis.", describe_operand(x, "the array")
            )
        y = accumulate_numpy(x, axis, _get_sum_dtype(x.dtype) if dtype is None else dtype)
        if not include_initial:
            return y
        axis = (axis or 0) % x.ndim
        initial_type = y.aval.with_shape(replace_item(y.shape, axis, 1))
        return slices.concatenate(
            [shapes.full(initial_type, scalar_ops.get_identity(op, y.dtype)), y], axis
        )

    doc = f"The cumulative {description}"
    return (
        cache_trace(
            set_public_name(
                name, accumulate_numpy, f"{doc} along `axis`, or of all elements in order."
            )
        ),
        set_public_name(
            array_api_name, accumulate_array_api, f"{doc}, optionally starting with the identity."
        ),
    )


cumsum, cumulative_sum = _define_cumulative("add", "cumsum", "cumulative_sum", "sum")
cumprod, cumulative_prod = _define_cumulative("mul", "cumprod", "cumulative_prod", "product")
