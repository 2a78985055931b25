"""Counting the elements that fall in each bin."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.tuples import remove_items
from pullback.core.types import Shape, as_integer
from pullback.numpy.creation import asarray, ones, zeros
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.filtering import get_concrete_values
from pullback.numpy.joining import stack
from pullback.numpy.logic import where
from pullback.numpy.ranges import linspace
from pullback.numpy.shapes import ravel
from pullback.numpy.sorting import searchsorted
from pullback.numpy.validation import require_vectors
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert, widen_half
from pullback.primitives.indexing import Scatter
from pullback.primitives.operators import promote_bool
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import expand_dims, reshape

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _prepare_weights(function_name: str, weights: ArrayLike | None, shape: Shape) -> Array:
    w = ones(shape, int) if weights is None else promote_bool(as_array(weights, function_name))
    if w.shape != shape:
        message = (
            f"{function_name} needs one weight for each sample, so their shape must be {shape}."
        )
        raise make_error(ValueError, message, describe_operand(w, "the weights"))
    return w


def _sum_into_bins(shape: Shape, bins: Sequence[Array], weights: Array) -> Array:
    """Return the total weight in each bin. `bins` has indices per axis; outliers are dropped."""
    windows = reshape(weights, weights.shape + (1,) * len(shape))
    return Scatter("add", tuple(range(len(shape))))(zeros(shape, weights.dtype), windows, *bins)


def bincount(
    x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0, *,
    length: int | None = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The number of occurrences of each non-negative integer in `x`.

    A traced `x` needs `length`, the number of bins. A negative integer raises; under `import jax`
    it counts as 0.
    """
    x = promote_bool(as_array(x, "bincount"))
    if x.dtype.kind not in "iu":
        raise make_error(
            TypeError,
            "bincount counts integers.",
            describe_operand(x, "the array"),
            fix="Use histogram.",
        )
    require_vectors("bincount", x=x)
    if length is None:
        values = get_concrete_values("bincount", x, "Pass length=, the number of bins.")
        length = max(as_integer(minlength), int(values.max(initial=0)) + bool(x.size))
    if active.settings.check_bounds:
        message = "bincount cannot count the negative number {}."
        x = check_value(
            x, x < 0, x, error_type=ValueError, message=message, fix="Subtract the smallest first."
        )
    return _sum_into_bins(
        (length,), [where(x < 0, 0, x)], _prepare_weights("bincount", weights, x.shape)
    )


_BIN_COUNT_RULES: dict[str, Callable[[int], float]] = {
    "sqrt": math.sqrt,
    "sturges": lambda sample_count: math.log2(sample_count) + 1,
    "rice": lambda sample_count: 2 * math.cbrt(sample_count),
}


def _compute_bin_count(rule: str, sample_count: int, range: Any, weights: Any) -> int:
    """Return the bin count by a `rule` that depends only on `sample_count`, not on the values."""
    if weights is not None:
        message = f"The rule bins={rule!r} does not support `weights`."
        raise make_error(TypeError, message, fix="Pass the bin count, or the edges.")
    if rule not in _BIN_COUNT_RULES or range is not None:
        message = f"With bins={rule!r} and range={range}, the bin count depends on the values."
        fix = f"Pass the bin count, the edges, or one of {list(_BIN_COUNT_RULES)} without `range`."
        raise make_error(NotImplementedError, message, fix=fix)
    return math.ceil(_BIN_COUNT_RULES[rule](sample_count)) if sample_count > 1 else 1


def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None
) -> Array:
    """The edges of `bins` equal bins over `range` (that of `a`), or `bins` if it is a vector."""
    x = as_inexact_array("histogram_bin_edges", a)
    if isinstance(bins, str):
        bins = _compute_bin_count(bins, x.size, range, weights)
    if np.ndim(bins) == 1:
        return asarray(bins, x.dtype)
    if range is None:
        range = (x.min(), x.max()) if x.size else (0, 1)
    if as_integer(bins) < 1 or len(range) != 2:
        message = (
            f"A histogram needs at least one bin and a range (low, high), not {bins} and {range}."
        )
        raise make_error(ValueError, message)
    low, high = asarray(range, x.dtype)
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    edges: Array = linspace(low, high, as_integer(bins) + 1, dtype=x.dtype)
    return edges


def _compute_histogram(
    columns: Sequence[Array], edges: Sequence[Array], weights: Array, density: bool | None
) -> Array:
    # Only the last bin includes its right edge.
    pairs = zip(columns, edges)
    bins = [where(x == e[-1], len(e) - 1, searchsorted(e, x, "right")) - 1 for x, e in pairs]
    shape = tuple(len(e) - 1 for e in edges)
    if not density:
        return _sum_into_bins(shape, bins, weights)
    dtype = weights.dtype if dtypes.is_inexact(weights.dtype) else edges[0].dtype
    counts, edges = _sum_into_bins(shape, bins, widen_half(weights)), list(map(widen_half, edges))
    counts = counts if dtypes.is_inexact(counts.dtype) else convert(counts, edges[0].dtype)
    densities: Array = counts / counts.sum()
    for axis, e in enumerate(edges):
        densities = densities / expand_dims(e[1:] - e[:-1], remove_items(range(len(edges)), [axis]))
    return convert(densities, dtype) if dtypes.is_half(dtype) else densities


def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None,
    density: bool | None = None, *, out_sharding: Any = None,
) -> tuple[Array, Array]:  # fmt: skip
    """The weight in each bin, and the bins' edges. Unlike in NumPy, the counts are floats."""
    x = as_array(a, "histogram")
    # Count in integers: adding 1 to a large float does not change it.
    w = _prepare_weights("histogram", weights, x.shape)
    if weights is None:
        x = as_inexact_array("histogram", x)
    else:
        x, w = promote("histogram", x, w, inexact=True)
    dtype = x.dtype
    if as_array(a).dtype.kind != "c":  # Complex weights do not make the coordinates complex.
        x = convert(x.real, dtypes.to_real(dtype))
    edges = histogram_bin_edges(x, bins, range, weights)
    return convert(_compute_histogram([ravel(x)], [edges], ravel(w), density), dtype), edges


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, list[Array]]:  # fmt: skip
    """The histogram of the points that are the rows of `sample`, and the edges along each axis."""
    x = as_inexact_array("histogramdd", sample)
    if x.ndim != 2:
        raise make_error(
            ValueError,
            "histogramdd needs one row for each point.",
            describe_operand(x, "the sample"),
        )
    w, columns = _prepare_weights("histogramdd", weights, x.shape[:1]), list(x.T)
    if weights is not None:
        w, *columns = promote("histogramdd", w, *columns)
    bins = bins if np.iterable(bins) else [bins] * len(columns)
    range = [None] * len(columns) if range is None else range
    if not len(bins) == len(range) == len(columns):
        message = f"histogramdd needs bins, and any range, for each of {len(columns)} coordinates."
        raise make_error(ValueError, message, describe_operand(x, "the sample"))
    edges = list(map(histogram_bin_edges, columns, bins, range))
    return _compute_histogram(columns, edges, w, density), edges


def histogram2d(
    x: ArrayLike, y: ArrayLike, bins: Any = 10, range: Any = None,
    weights: ArrayLike | None = None, density: bool | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The histogram of the points (x, y), and the edges along each axis."""
    bins = [bins, bins] if np.iterable(bins) and len(list(bins)) != 2 else bins
    counts, (x_edges, y_edges) = histogramdd(stack([x, y], 1), bins, range, weights, density)
    return counts, x_edges, y_edges
