"""Reductions that ignore NaN."""

import math
from collections.abc import Callable

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.numpy import elementwise, reductions
from pullback.numpy.conventions import set_public_name
from pullback.numpy.reductions import Axes
from pullback.primitives.elementwise import scalar_like, select
from pullback.primitives.masks import masking_select

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod",
    "nanstd", "nansum", "nanvar",
]  # fmt: skip

Reduction = Callable[..., Array]


def _replace_nans(x: Array, identity: float) -> Array:
    return masking_select(x != x, scalar_like(x, identity), x) if dtypes.is_inexact(x.dtype) else x


def _get_valid_mask(x: Array, where: ArrayLike | None) -> Array:
    return x == x if where is None else (x == x) & as_array(where, "`where`")


def _name_nan_variant(
    base_function: Reduction, function: Reduction, doc_suffix: str = ""
) -> Reduction:
    doc = f"`{base_function.__name__}`, with NaN left out.{doc_suffix}"
    return set_public_name(f"nan{base_function.__name__}", function, doc)


def _define_nan_reduction(base_function: Reduction, identity: float) -> Reduction:
    def reduce_valid(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None,
        keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike | None = None,
    ) -> Array:  # fmt: skip
        x = as_array(a, reduce_valid.__name__)
        return base_function(_replace_nans(x, identity), axis, dtype, out, keepdims, initial, where)

    return _name_nan_variant(base_function, reduce_valid)


def _define_nan_cumulative(base_function: Reduction, identity: float) -> Reduction:
    def accumulate_valid(
        a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None
    ) -> Array:
        return base_function(
            _replace_nans(as_array(a, accumulate_valid.__name__), identity), axis, dtype, out
        )

    return _name_nan_variant(base_function, accumulate_valid)


def _define_nan_extremum(base_function: Reduction, identity: float) -> Reduction:
    def reduce_valid(
        a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False,
        initial: ArrayLike | None = None, where: ArrayLike | None = None,
    ) -> Array:  # fmt: skip
        x = as_array(a, reduce_valid.__name__)
        y = base_function(_replace_nans(x, identity), axis, out, keepdims, initial, where)
        if initial is not None or not dtypes.is_inexact(x.dtype):
            return y
        return select(reductions.any(x == x, axis, keepdims=keepdims), y, scalar_like(y, math.nan))

    return _name_nan_variant(base_function, reduce_valid)


def _define_nan_arg_extremum(base_function: Reduction, identity: float) -> Reduction:
    def find_index(
        a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
    ) -> Array:
        x = as_array(a, find_index.__name__)
        y = base_function(_replace_nans(x, identity), axis, out, keepdims)
        return select(reductions.any(x == x, axis, keepdims=bool(keepdims)), y, scalar_like(y, -1))

    return _name_nan_variant(
        base_function, find_index, " Where all are NaN it gives -1, and does not raise."
    )


def _define_nan_variance(base_function: Reduction) -> Reduction:
    def reduce_valid(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None, ddof: int = 0,
        keepdims: bool = False, where: ArrayLike | None = None, mean: ArrayLike | None = None, *,
        correction: float | None = None,
    ) -> Array:  # fmt: skip
        x = elementwise.as_inexact_array(reduce_valid.__name__, a)
        options = {"where": _get_valid_mask(x, where), "mean": mean, "correction": correction}
        return base_function(_replace_nans(x, 0), axis, dtype, out, ddof, keepdims, **options)

    return _name_nan_variant(base_function, reduce_valid)


nansum, nanprod = (
    _define_nan_reduction(reductions.sum, 0),
    _define_nan_reduction(reductions.prod, 1),
)
nancumsum, nancumprod = (
    _define_nan_cumulative(reductions.cumsum, 0),
    _define_nan_cumulative(reductions.cumprod, 1),
)
nanmax, nanmin = (
    _define_nan_extremum(reductions.max, -math.inf),
    _define_nan_extremum(reductions.min, math.inf),
)
nanargmax = _define_nan_arg_extremum(reductions.argmax, -math.inf)
nanargmin = _define_nan_arg_extremum(reductions.argmin, math.inf)
nanvar, nanstd = _define_nan_variance(reductions.var), _define_nan_variance(reductions.std)


def nanmean(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: None = None,
    keepdims: bool = False, where: ArrayLike | None = None,
) -> Array:  # fmt: skip
    """`mean`, with NaN left out."""
    x = as_array(a, "nanmean")
    return reductions.mean(x, axis, dtype, out, keepdims, where=_get_valid_mask(x, where))
