"""The strict promotion modes, which apply to the user's operands and not to library internals.

A library function may mix dtypes and ranks in its own intermediate values. So a promotion violates
a strict mode only if the conflicting dtypes or shapes are those of the arguments of the library
call that the user made. The stack is inspected only after a conflict, so other calls cost nothing.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import PYTHON_SCALARS, get_aval, is_array_like
from pullback.core.dtypes import DType
from pullback.core.errors import TypePromotionError, make_error
from pullback.core.settings import active, override
from pullback.core.source_info import get_api_arguments
from pullback.core.tracing import tracing
from pullback.core.types import Shape


def promote_dtypes(*operands: tuple[DType, bool]) -> tuple[DType, bool]:
    """Return `dtypes.promote(*operands)`, after checking `numpy_dtype_promotion`."""
    promoted = dtypes.promote(*operands)
    if active.settings.numpy_dtype_promotion == "strict" and not _is_strictly_promotable(operands):
        user_types = set(map(_find_dtype_and_weak_type, _list_user_operands()))
        user_operands = [operand for operand in operands if operand in user_types]
        if not _is_strictly_promotable(user_operands):
            dtype_names = " and ".join(sorted({str(dtype) for dtype, _ in user_operands}))
            raise make_error(
                TypePromotionError,
                f"{dtype_names} are not promoted while numpy_dtype_promotion is 'strict'.",
                fix="Convert one of them with .astype().",
            )
    return promoted


def violates_rank_promotion(shapes: Sequence[Shape]) -> bool:
    """Whether `numpy_rank_promotion` must report the broadcast of `shapes`."""
    if active.settings.numpy_rank_promotion == "allow" or not has_mixed_ranks(shapes):
        return False
    user_shapes = {get_aval(x).shape for x in _list_user_operands() if _is_array(x)}
    return has_mixed_ranks([shape for shape in shapes if shape in user_shapes])


def _call_with_setting[**P, R](f: Callable[P, R], name: str, value: str) -> Callable[P, R]:
    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if getattr(active.settings, name) == value:
            return f(*args, **kwargs)
        with override(**{name: value}):
            return f(*args, **kwargs)

    return call


def allow_rank_promotion[**P, R](f: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that, as in JAX, broadcasts its arguments across ranks in every mode."""
    return _call_with_setting(f, "numpy_rank_promotion", "allow")


def allow_dtype_promotion[**P, R](f: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that, as in JAX, accepts arguments of different dtypes in every mode."""
    return _call_with_setting(f, "numpy_dtype_promotion", "standard")


def has_mixed_ranks(shapes: Iterable[Shape]) -> bool:
    """Whether the non-scalar `shapes` differ in rank."""
    return len({len(shape) for shape in shapes if shape}) > 1


def _is_strictly_promotable(operands: Sequence[tuple[DType, bool]]) -> bool:
    """Whether each strong operand keeps its dtype, or becomes complex at the same precision."""
    strong_dtypes = {dtype for dtype, is_weak in operands if not is_weak}
    return not strong_dtypes or strong_dtypes <= {
        promoted := dtypes.promote(*operands)[0],
        dtypes.to_real(promoted),
    }


def _list_user_operands() -> list[Any]:
    """Return the leaves of the arguments of the user's library call, except for result dtypes."""
    # The verdict depends on the caller, which a trace cache key does not include.
    tracing.trace.on_side_effect()
    return list(_iterate_leaves(get_api_arguments()))


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [x for name, x in value.items() if not str(name).endswith("type")]
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _is_array(x: Any) -> bool:
    """Whether `x` is array-like, with a dtype that an `Array` can have."""
    if isinstance(x, (np.ndarray, np.generic)):
        return x.dtype.kind in "biufc" or x.dtype.name in dtypes.ML_DTYPE_NAMES
    return is_array_like(x) and not isinstance(x, (type, int, float, complex))


def _find_dtype_and_weak_type(x: Any) -> tuple[DType, bool] | None:
    """Return the (dtype, is weak) that `x` has or names, or None if it is no array or dtype."""
    if _is_array(x):
        return get_aval(x).dtype, get_aval(x).weak_type
    # A Python bool is usually a flag, such as `keepdims`.
    if type(x) is bool or not isinstance(x, (type, np.dtype, str, *PYTHON_SCALARS)):
        return None
    name = type(x) if isinstance(x, PYTHON_SCALARS) else x
    try:
        return dtypes.canonicalize(name), any(name is cls for cls in (int, float, complex))
    except TypeError:
        return None
