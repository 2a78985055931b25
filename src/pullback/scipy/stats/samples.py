"""Statistics of samples: the mode, ranks, and the standard error."""

from typing import NamedTuple

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import Array, ArrayLike, as_array
from pullback.numpy.validation import require_choice
from pullback.primitives.checks import check_value
from pullback.primitives.shapes import iota


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _apply_nan_policy(function_name: str, a: ArrayLike, nan_policy: str) -> Array:
    x = as_array(a, function_name)
    require_choice(function_name, "nan_policy", nan_policy, ("propagate", "omit", "raise"))
    if nan_policy != "raise":
        return x
    message, fix = f"{function_name} was given a NaN.", "nan_policy='omit' ignores them."
    return check_value(x, x != x, x, error_type=ValueError, message=message, fix=fix)


def _compute_run_offsets(rows: Array) -> Array:
    """Return each element's offset within its run of equal elements, along the last axis of
    `rows`.
    """
    previous, indices = jnp.roll(rows, 1, -1), iota(rows.shape[-1], rows.ndim - 1, rows.ndim)
    equals_previous = (rows == previous) | (jnp.isnan(rows) & jnp.isnan(previous))
    return indices - lax.cummax(jnp.where(equals_previous, 0, indices), rows.ndim - 1)


def mode(
    a: ArrayLike, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False
) -> ModeResult:
    """The most frequent value along `axis`, and its count. Ties go to the smallest value."""
    x = jnp.atleast_1d(_apply_nan_policy("mode", a, nan_policy))
    rows = jnp.sort(x.ravel() if axis is None else jnp.moveaxis(x, axis, -1))
    if rows.shape[-1] == 0:
        value, count = (jnp.full(rows.shape[:-1], fill) for fill in (np.nan, 0.0))
    else:
        counts = _compute_run_offsets(rows).astype(int) + 1
        if nan_policy == "omit":
            counts = jnp.where(jnp.isnan(rows), 0, counts)
        mode_index = jnp.argmax(counts, -1, keepdims=True)
        value, count = jnp.take_along_axis(rows, mode_index, -1)[..., 0], jnp.max(counts, -1)
    if not keepdims:
        return ModeResult(value, count)
    axes = tuple(range(x.ndim)) if axis is None else axis
    return ModeResult(jnp.expand_dims(value, axes), jnp.expand_dims(count, axes))


def rankdata(
    a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate"
) -> Array:
    """The rank of each element, from 1, as a float. `method` says what tied elements get."""
    require_choice("rankdata", "method", method, ("average", "min", "max", "dense", "ordinal"))
    x = _apply_nan_policy("rankdata", a, nan_policy)
    rows = x.ravel() if axis is None else jnp.moveaxis(x, axis, -1)
    order = jnp.argsort(rows)
    ordered = jnp.take_along_axis(rows, order, -1)
    ranks = iota(rows.shape[-1], rows.ndim - 1, rows.ndim) + 1
    ties_before = _compute_run_offsets(ordered)
    ties_after = _compute_run_offsets(ordered[..., ::-1])[..., ::-1]
    match method:
        case "average":
            ranks = ranks + (ties_after - ties_before).astype(float) / 2
        case "min":
            ranks = ranks - ties_before
        case "max":
            ranks = ranks + ties_after
        case "dense":
            ranks = jnp.cumsum(ties_before == 0, -1)
        case "ordinal":
            ranks = jnp.broadcast_to(ranks, rows.shape)
    ranks = jnp.put_along_axis(
        jnp.zeros_like(ranks, float), order, ranks.astype(float), -1, inplace=False, mode="clip"
    )
    is_nan = jnp.isnan(rows)
    is_nan_rank = is_nan if nan_policy == "omit" else jnp.any(is_nan, -1, keepdims=True)
    ranks = jnp.where(is_nan_rank, np.nan, ranks)
    return ranks if axis is None else jnp.moveaxis(ranks, -1, axis)


def sem(
    a: ArrayLike, axis: int | None = 0, ddof: int = 1, nan_policy: str = "propagate", *,
    keepdims: bool = False,
) -> Array:  # fmt: skip
    """The standard error of the mean along `axis`."""
    x = _apply_nan_policy("sem", a, nan_policy)
    is_present = ~jnp.isnan(x) if nan_policy == "omit" else None
    deviation = jnp.std(x, axis, ddof=ddof, keepdims=keepdims, where=is_present)
    count = jnp.sum(jnp.ones_like(x, int), axis, keepdims=keepdims, where=is_present)
    return deviation / jnp.sqrt(count.astype(deviation.dtype))
