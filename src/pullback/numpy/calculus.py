"""Differences, derivatives, integrals and interpolation of sampled functions."""

import math
from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import remove_items, replace_item
from pullback.core.types import as_axes, as_axis, as_integer
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.creation import asarray
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.indexing import gather_along_axis
from pullback.numpy.joining import concatenate
from pullback.numpy.logic import clip, where
from pullback.numpy.reductions import cumsum, sum
from pullback.numpy.shapes import moveaxis, ravel, require_min_ndim
from pullback.numpy.sorting import argsort, searchsorted
from pullback.numpy.validation import allow_implicit_promotion, require_choice, require_vectors
from pullback.primitives.arithmetic import replace_zero
from pullback.primitives.derivative_rules import define_function
from pullback.primitives.elementwise import apply_by_parts, convert, scalar_like
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import broadcast_to, expand_dims
from pullback.primitives.slices import take_range

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def _slice_axis(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return take_range(x, axis, range(x.shape[axis])[start:stop])


def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """Each element minus the one before it along `axis`, `n` times over."""
    if (n := as_integer(n)) < 0:
        raise make_error(ValueError, f"diff needs an order that is not negative, but got {n}.")
    if n == 0:
        return as_array(a, "diff")
    x = require_min_ndim("diff", a, 1)
    axis = as_axis(axis, x.ndim)
    parts = [as_array(part, "diff") for part in (prepend, x, append) if part is not None]
    slice_shape = replace_item(x.shape, axis, 1)
    x = concatenate(
        [part if part.ndim else broadcast_to(part, slice_shape) for part in parts], axis
    )
    for _ in range(n):
        after, before = _slice_axis(x, axis, 1, None), _slice_axis(x, axis, None, -1)
        x = after != before if x.dtype.kind == "b" else after - before
    return x


def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    """The differences of `ary.ravel()`, between `to_begin` and `to_end`."""
    steps = diff(ravel(as_array(ary, "ediff1d")))
    parts = [part for part in (to_begin, steps, to_end) if part is not None]
    return concatenate([ravel(asarray(part, steps.dtype)) for part in parts])


def _differentiate_samples(f: Array, spacing: Array, axis: int, edge_order: int) -> Array:
    """Return the derivative along `axis` of the parabola through each sample and its neighbours."""
    size = f.shape[axis]
    if size <= edge_order:
        message = f"gradient needs at least {edge_order + 1} samples along axis {axis}."
        raise make_error(ValueError, message, describe_operand(f, "the array"))
    if spacing.shape not in ((), (size,)):
        message = f"The spacing along axis {axis} must be a scalar, or {size} coordinates."
        raise make_error(
            ValueError,
            message,
            describe_operand(f, "the array"),
            describe_operand(spacing, "the spacing"),
        )
    steps = diff(spacing) if spacing.ndim else broadcast_to(spacing, (size - 1,))
    steps = expand_dims(steps, remove_items(range(f.ndim), [axis]))
    first_differences = diff(f, axis=axis) / steps
    before, after = _slice_axis(steps, axis, None, -1), _slice_axis(steps, axis, 1, None)
    second_differences = diff(first_differences, axis=axis) / (before + after)
    if spacing.ndim:
        interior = _slice_axis(first_differences, axis, None, -1) + second_differences * before
    else:
        interior = (_slice_axis(f, axis, 2, None) - _slice_axis(f, axis, None, -2)) / (2 * spacing)
    first, last = (
        _slice_axis(first_differences, axis, None, 1),
        _slice_axis(first_differences, axis, -1, None),
    )
    if edge_order == 2:
        first = first - _slice_axis(second_differences * before, axis, None, 1)
        last = last + _slice_axis(second_differences * after, axis, -1, None)
    return concatenate([first, interior, last], axis)


def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: int | Sequence[int] | None = None,
    edge_order: int | None = None,
) -> Array | list[Array]:  # fmt: skip
    """The derivative of the samples `f` along each axis, given its spacing or coordinates."""
    require_choice("gradient", "edge_order", edge_order, (None, 1, 2))
    f, *spacings = promote("gradient", f, *(varargs or [1]), inexact=True)
    if f.dtype.kind == "c":  # A real spacing scales each part, so an infinity stays in its own.
        is_complex = [as_array(h).dtype.kind == "c" for h in varargs or [1]]
        spacings = [h if flag else h.real for h, flag in zip(spacings, is_complex)]
    axes = as_axes(axis, f.ndim)
    spacings = spacings * len(axes) if len(spacings) == 1 else spacings
    if len(spacings) != len(axes):
        message = f"gradient needs one spacing, or one for each of {len(axes)} axes."
        raise make_error(TypeError, message, describe_operand(f, "the array"))
    derivatives = [
        _differentiate_samples(f, h, axis, edge_order or 1) for h, axis in zip(spacings, axes)
    ]
    return derivatives[0] if len(derivatives) == 1 else derivatives


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The trapezoidal integral of the samples `y`, which are at `x` or `dx` apart."""
    y, steps = promote(
        "trapezoid", as_inexact_array("trapezoid", y), dx if x is None else x, inexact=True
    )
    if x is not None:
        steps = diff(steps) if steps.ndim == 1 else moveaxis(diff(steps, axis=axis), axis, -1)
    elif steps.ndim:
        steps = moveaxis(expand_dims(steps, range(y.ndim - steps.ndim)), axis, -1)
    y = moveaxis(y, axis, -1)
    steps = expand_dims(steps, range(y.ndim - steps.ndim))
    return sum(steps * (y[..., 1:] + y[..., :-1]), -1) / 2


def _compute_weight(x: Array, x0: Array, x1: Array) -> Array:
    """Return the position of `x` in the interval from `x0`, which is 0, to `x1`, which is 1."""
    scale = where(abs(x1 - x0) == math.inf, scalar_like(x, 0.5), 1)  # The width may overflow.
    weight = (x * scale - x0 * scale) / replace_zero(x1 * scale - x0 * scale)
    weight = where(x0 == x1, 0, where(x0 == -math.inf, 1, weight))
    result: Array = where(x == x1, 1, where(x == x0, 0, where(x != x, x, weight)))
    return result


def _compute_segment_slope(x0: Array, x1: Array, y0: Array, y1: Array) -> Array:
    result: Array = where(x0 == x1, 0, (y1 - y0) / replace_zero(x1 - x0))
    return result


def _scale_slope(slope: Array, factor: Array) -> Array:
    """Return `slope * factor`, which is 0 for a zero `factor` even if `slope` overflowed."""
    result: Array = where((factor == 0) & (abs(slope) == math.inf), 0, slope) * factor
    return result


def _evaluate_segment(x: Array, x0: Array, x1: Array, y0: Array, y1: Array) -> Array:
    weight = _compute_weight(x, x0, x1)
    rise = y1 - y0
    y = where(abs(rise) < math.inf, y0 + weight * rise, (1 - weight) * y0 + weight * y1)
    result: Array = where(weight == 0, y0, where(weight == 1, y1, y))
    return result


def _differentiate_weight(x0: Array, x1: Array) -> Array:
    result: Array = where(x0 == x1, 0, 1 / replace_zero(x1 - x0))
    return result


_segment_weight = define_function(
    "segment_weight",
    _compute_weight,
    lambda x, x0, x1, weight: _differentiate_weight(x0, x1),
    lambda x, x0, x1, weight: (weight - 1) * _differentiate_weight(x0, x1),
    lambda x, x0, x1, weight: -weight * _differentiate_weight(x0, x1),
)
_interpolate_segment = define_function(  # The line through (x0, y0) and (x1, y1), at x.
    "interpolate_segment",
    _evaluate_segment,
    lambda x, x0, x1, y0, y1, _: _compute_segment_slope(x0, x1, y0, y1),
    lambda x, x0, x1, y0, y1, _: _scale_slope(
        _compute_segment_slope(x0, x1, y0, y1), _segment_weight(x, x0, x1) - 1
    ),
    lambda x, x0, x1, y0, y1, _: _scale_slope(
        _compute_segment_slope(x0, x1, y0, y1), -_segment_weight(x, x0, x1)
    ),
    lambda x, x0, x1, *_: 1 - _segment_weight(x, x0, x1),
    lambda x, x0, x1, *_: _segment_weight(x, x0, x1),
)


@cache_trace
def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: ArrayLike | str | None = None,
    right: ArrayLike | str | None = None, period: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """The piecewise linear interpolant of (xp, fp), evaluated at `x`. `xp` must be increasing.

    Outside `xp` the result is `left` or `right`: a number, "extrapolate", or by default the end
    value of `fp`.
    """
    (x, xp), fp = promote("interp", x, xp, inexact=True), as_inexact_array("interp", fp)
    require_vectors("interp", xp=xp, fp=fp)
    if xp.shape != fp.shape or not xp.size or x.dtype.kind == "c":
        message = "interp needs one value for each of one or more real coordinates."
        raise make_error(
            ValueError, message, describe_operand(xp, "xp"), describe_operand(fp, "fp")
        )
    if period is not None:
        period = abs(asarray(period, x.dtype))
        if period.ndim:
            message = "interp requires a scalar `period`."
            raise make_error(ValueError, message, describe_operand(period, "period"))
        x, order = x % period, argsort(xp % period)
        xp, fp = gather_along_axis(xp % period, 0, order), gather_along_axis(fp, 0, order)
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = concatenate([fp[-1:], fp, fp[:1]])
    high = clip(searchsorted(xp, x, "right"), 1, xp.size - 1)
    low = clip(high - 1, 0)
    knots = x, gather_along_axis(xp, 0, low), gather_along_axis(xp, 0, high)

    def interpolate_values(values: Array) -> Array:
        ends = gather_along_axis(values, 0, low), gather_along_axis(values, 0, high)
        return _interpolate_segment(*promote("interp", *knots, *ends))

    if fp.dtype.kind == "c":  # As in NumPy, a NaN coordinate gives nan+0j.
        y = where(x == x, apply_by_parts(interpolate_values)(fp), complex("nan"))
    else:
        y = interpolate_values(fp)
    for fill_value, is_outside, end_value in (left, x < xp[0], fp[0]), (right, x > xp[-1], fp[-1]):
        if isinstance(fill_value, str):
            require_choice("interp", "left or right", fill_value, ["extrapolate"])
        else:
            y = where(is_outside, end_value if fill_value is None else fill_value, y)
    result: Array = y
    return result


@allow_implicit_promotion
def unwrap(
    p: ArrayLike, discont: Any = None, axis: int = -1, period: ArrayLike = 2 * math.pi
) -> Array:
    """`p` with whole periods added, so that no step along `axis` is over half a period."""
    p, period = promote("unwrap", require_min_ndim("unwrap", p, 1), period)
    if p.dtype.kind == "c":
        raise make_error(
            ValueError,
            "unwrap needs real phases.",
            describe_operand(p, "p"),
            fix="Take angle() first.",
        )
    axis, steps = as_axis(axis, p.ndim), diff(p, axis=axis)
    half = period / 2 if dtypes.is_inexact(p.dtype) else period // 2
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (2 * half == period) & (steps > 0), half, wrapped)
    jumps = where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    unwrapped = _slice_axis(p, axis, 1, None) + cumsum(convert(jumps, p.dtype), axis)
    return concatenate([_slice_axis(p, axis, None, 1), unwrapped], axis)
