"""Quantiles, and covariances."""

import math
from collections.abc import Callable
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import as_axes
from pullback.numpy import reductions
from pullback.numpy.conventions import reject_out, set_public_name
from pullback.numpy.creation import asarray, ones
from pullback.numpy.elementwise import as_inexact_array, ceil, conj, floor, imag, real, sqrt
from pullback.numpy.joining import concatenate
from pullback.numpy.logic import clip, where
from pullback.numpy.matrices import diagonal
from pullback.numpy.reductions import Axes
from pullback.numpy.shapes import atleast_2d, ravel, squeeze
from pullback.numpy.validation import allow_implicit_promotion, require_choice
from pullback.primitives import shapes
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert, make_complex, widen_half
from pullback.primitives.promotion import promote, require_real
from pullback.primitives.sorting import Search, argsort, sort, take_along

__all__ = [
    "corrcoef", "cov", "median", "nanmedian", "nanpercentile", "nanquantile", "percentile",
    "quantile",
]  # fmt: skip

# Each method's quantile at the fraction `t` of the interval from `low` to `high`.
_INTERPOLATORS: dict[str, Callable[[Array, Array, Array], Any]] = {
    "linear": lambda low, high, t: where(t == 0, low, low * (1 - t) + high * t),
    "lower": lambda low, high, t: low,
    "higher": lambda low, high, t: high,
    "midpoint": lambda low, high, t: low / 2 + high / 2,
    "nearest": lambda low, high, t: where(t <= 0.5, low, high),
}


def _flatten_sample_axes(x: Array, axes: tuple[int, ...]) -> Array:
    """Merge `axes` of `x` into one last axis."""
    others = remove_items(range(x.ndim), axes)
    merged = (*take_items(x.shape, others), math.prod(take_items(x.shape, axes)))
    return shapes.reshape(shapes.transpose(x, others + axes), merged)


def _broadcast_weights(
    function_name: str, weights: ArrayLike | None, x: Array, axes: tuple[int, ...]
) -> Array:
    """Return one weight for each element of `x`."""
    if weights is None:
        return ones(x.shape, x.dtype)
    w = reductions.align_weights(convert(as_array(weights, function_name), x.dtype), x, axes)
    return shapes.broadcast_to(w, x.shape)


def _take_clipped(ordered: Array, indices: Array, count: Array) -> Array:
    last = where(count > 0, count - 1, 0)
    return take_along(ordered, clip(convert(indices, count.dtype), 0, last), ordered.ndim - 1)


def _interpolate_quantiles(x: Array, q: Array, count: Array, method: str) -> Array:
    ordered, virtual_index = sort(x, x.ndim - 1), q * convert(count - 1, q.dtype)
    low, high = (
        _take_clipped(ordered, round_index(virtual_index), count) for round_index in (floor, ceil)
    )
    result: Array = _INTERPOLATORS[method](low, high, virtual_index - floor(virtual_index))
    return result


def _invert_cdf(x: Array, q: Array, count: Array, weights: Array) -> Array:
    """Return the first element whose cumulative weight reaches the fraction `q` of the total."""
    last_axis = x.ndim - 1
    order = argsort([x], last_axis)
    cumulative_weights = reductions.cumsum(
        take_along(where(x == x, weights, 0), order, last_axis), last_axis
    )
    thresholds = q * cumulative_weights[..., -1:]
    # Skip elements of zero weight, even if the threshold is 0.
    indices = Search(right=False)(
        where(cumulative_weights == 0, -1, cumulative_weights), thresholds
    )
    return _take_clipped(take_along(x, order, last_axis), indices, count)


def _compute_quantiles(
    function_name: str, a: ArrayLike, q: Array, axis: Axes, method: str, keepdims: bool,
    skip_nan: bool, weights: ArrayLike | None = None,
) -> Array:  # fmt: skip
    array = as_inexact_array(function_name, a)
    if array.dtype.kind == "c":
        raise make_error(
            ValueError,
            f"{function_name} cannot order complex numbers.",
            describe_operand(a, "the array"),
        )
    require_choice(function_name, "method", method, [*_INTERPOLATORS, "inverted_cdf"])
    if weights is not None and method != "inverted_cdf":
        message = f"{function_name} cannot use weights with method={method!r}."
        raise make_error(NotImplementedError, message, fix="Pass method='inverted_cdf'.")
    axes = as_axes(axis, array.ndim)
    wide = convert(array, dtypes.get_compute_dtype(array.dtype))
    x, fractions = _flatten_sample_axes(wide, axes), ravel(convert(q, wide.dtype))
    fractions = shapes.expand_dims(fractions, range(x.ndim - 1))
    count = reductions.sum(x == x, -1, dtypes.int32, keepdims=True)
    if method == "inverted_cdf" and x.size:
        y = _invert_cdf(
            x,
            fractions,
            count,
            _flatten_sample_axes(_broadcast_weights(function_name, weights, wide, axes), axes),
        )
    else:
        y = _interpolate_quantiles(x, fractions, count, method if x.size else "lower")
    min_count = 1 if skip_nan else max(x.shape[-1], 1)
    y = shapes.move_axis(where(count < min_count, math.nan, y), y.ndim - 1, 0)
    reduced_shape = [
        1 if i in axes else n for i, n in enumerate(array.shape) if keepdims or i not in axes
    ]
    return convert(shapes.reshape(y, (*q.shape, *reduced_shape)), array.dtype)


def _define_quantile(
    name: str, max_q: int, doc: str, skip_nan: bool = False
) -> Callable[..., Array]:
    def compute_quantile(
        a: ArrayLike, q: ArrayLike, axis: Axes = None, out: None = None,
        overwrite_input: bool = False, method: str = "linear", keepdims: bool = False, *,
        weights: ArrayLike | None = None, out_sharding: Any = None,
    ) -> Array:  # fmt: skip
        reject_out(name, out)
        if type(q) in (int, float) and as_array(a, name).dtype == dtypes.float64:
            q = asarray(q, dtypes.float64)  # By itself, a Python number is rounded to 32 bits.
        require_real(
            name, q := as_inexact_array(name, q), as_array(0 if weights is None else weights, name)
        )
        if active.settings.check_bounds:
            message = f"{name} needs q from 0 to {max_q}, but got {{}}."
            fix = "Quantiles go up to 1, and percentiles to 100."
            q = check_value(
                q, (q < 0) | (q > max_q), q, error_type=ValueError, message=message, fix=fix
            )
        return _compute_quantiles(name, a, q / max_q, axis, method, keepdims, skip_nan, weights)

    return set_public_name(name, compute_quantile, doc)


def _define_median(name: str, doc: str, skip_nan: bool = False) -> Callable[..., Array]:
    def compute_median(
        a: ArrayLike, axis: Axes = None, out: None = None, overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:  # fmt: skip
        reject_out(name, out)
        return _compute_quantiles(name, a, as_array(0.5), axis, "midpoint", keepdims, skip_nan)

    return set_public_name(name, compute_median, doc)


quantile = _define_quantile(
    "quantile", 1, "The value that the fraction `q` of the elements lie below."
)
percentile = _define_quantile("percentile", 100, "`quantile`, with `q` in percent.")
median = _define_median("median", "The middle element along `axis`, or the mean of the middle two.")
nanquantile = _define_quantile("nanquantile", 1, "`quantile`, with NaN left out.", skip_nan=True)
nanpercentile = _define_quantile(
    "nanpercentile", 100, "`percentile`, with NaN left out.", skip_nan=True
)
nanmedian = _define_median("nanmedian", "`median`, with NaN left out.", skip_nan=True)


def _as_variable_rows(m: Array, rowvar: bool) -> Array:
    """Return `m` as a matrix with one row for each variable."""
    if m.ndim > 2:
        raise make_error(
            ValueError, "cov takes vectors and matrices.", describe_operand(m, "the array")
        )
    rows: Array = atleast_2d(m if rowvar else m.T)
    return rows


def _prepare_observation_weights(weights: ArrayLike, x: Array) -> Array:
    require_real("cov", array := as_array(weights, "cov"))
    w = abs(convert(array, dtypes.to_real(x.dtype)))
    if w.shape != x.shape[1:]:
        message = f"cov needs one weight for each of the {x.shape[1]} observations."
        raise make_error(RuntimeError, message, describe_operand(w, "the weights"))
    return w


@allow_implicit_promotion
def cov(
    m: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, bias: bool = False,
    ddof: int | None = None, fweights: ArrayLike | None = None, aweights: ArrayLike | None = None,
    dtype: DTypeLike = None,
) -> Array:  # fmt: skip
    """The covariance of each pair of variables, which are rows, or columns if not `rowvar`."""
    x = _stack_variables(m, y, rowvar, dtype)
    return _round_like(_compute_covariance(x, bias, ddof, fweights, aweights), x)


def _round_like(result: Array, x: Array) -> Array:
    return convert(result, x.dtype) if dtypes.is_half(x.dtype) else result


def _stack_variables(m: ArrayLike, y: ArrayLike | None, rowvar: bool, dtype: DTypeLike) -> Array:
    arrays = promote("cov", *([m] if y is None else [m, y]), inexact=True)
    x = asarray(concatenate([_as_variable_rows(part, rowvar) for part in arrays]), dtype)
    if not dtypes.is_inexact(x.dtype):
        raise make_error(ValueError, f"A covariance needs a float or complex dtype, not {x.dtype}.")
    return x


def _compute_covariance(
    x: Array, bias: bool = False, ddof: int | None = None, fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """Return the covariance of the rows of `x`, in float32 if they are 16-bit floats."""
    x = widen_half(x)
    unit_weights = ones(x.shape[1], dtypes.to_real(x.dtype))
    frequency, importance = (
        unit_weights if weights is None else _prepare_observation_weights(weights, x)
        for weights in (fweights, aweights)
    )
    w = frequency * importance
    total = w.sum()
    dof = total - (int(not bias) if ddof is None else ddof) * (w * importance).sum() / total
    x = x - (x * w[None]).sum(1, keepdims=True) / total
    return squeeze(x @ conj(x * w[None]).T / dof)


@allow_implicit_promotion
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: DTypeLike = None
) -> Array:
    """Pearson's correlation of each pair of variables, which are given as to `cov`."""
    variables = _stack_variables(x, y, rowvar, dtype)
    c = _compute_covariance(variables)
    if not c.ndim:
        return _round_like(c / c, variables)
    deviation = sqrt(real(diagonal(c)))
    c = c / deviation[:, None] / deviation[None, :]
    if c.dtype.kind == "c":
        return make_complex(clip(real(c), -1, 1), clip(imag(c), -1, 1))
    return _round_like(clip(c, -1, 1), variables)  # Rounding can take a correlation just past 1.
