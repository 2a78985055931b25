"""`jax_debug_infs`: an infinity in a result of a library function or of a transform raises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core import dtypes, settings, tree
from pullback.core.array import Array, Concrete
from pullback.core.errors import make_error


def _has_infinity(x: Any) -> bool:
    is_numeric = isinstance(x, (Concrete, float, complex, np.ndarray, np.generic))
    values = np.asarray(x.values if isinstance(x, Concrete) else x if is_numeric else 0)
    return dtypes.is_inexact(values.dtype) and bool(np.isinf(values).any())


def check_infinities(result: Any, function_name: str) -> None:
    """Raise `FloatingPointError` if a concrete array in the pytree `result` holds an infinity."""
    for x in tree.leaves(result):
        if isinstance(x, Concrete) and _has_infinity(x):
            index = np.argwhere(np.isinf(x.values))[0].tolist()
            raise make_error(
                FloatingPointError,
                f"invalid value (inf) encountered in {function_name}.",
                [f"A result of type {x.aval} is infinite" + f" at index {index}" * bool(index)],
                fix="Within disable_jit(), the operation in a jitted function is reported.",
            )


def call_checking_infinities(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a library function and check its result. Its intermediate values may be infinite."""
    with settings.override(debug_infs=False):
        result = f(*args, **kwargs)
    leaves = tree.leaves((args, kwargs))
    is_constant = not any(isinstance(x, Array) for x in leaves) and any(map(_has_infinity, leaves))
    if not is_constant:  # Converting an infinite literal to an array computes nothing.
        check_infinities(result, "an operation" if "<" in f.__qualname__ else f.__name__)
    return result
