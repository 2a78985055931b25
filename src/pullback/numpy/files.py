"""Printing, saving and loading arrays. NumPy does the work, and its options apply."""

from typing import Any

import numpy as np
from numpy import (
    array_str,
    get_printoptions,
    printoptions,
    save,
    savez,
    set_printoptions,
)

from pullback.core import dtypes
from pullback.core.array import ArrayLike, from_numpy

__all__ = [
    "array_repr", "array_str", "get_printoptions", "load", "printoptions", "save", "savez",
    "set_printoptions",
]  # fmt: skip


def array_repr(
    arr: ArrayLike, max_line_width: int | None = None, precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:  # fmt: skip
    """`repr(arr)`, with other printing options."""
    text = np.array_repr(np.asarray(arr), max_line_width, precision, suppress_small)
    return text if isinstance(arr, np.ndarray) else text.replace("array", "Array", 1)


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """The array in a .npy file. Anything else, such as an archive, is returned as by NumPy."""
    loaded = np.load(file, *args, **kwargs)
    if not isinstance(loaded, np.ndarray):
        return loaded
    if loaded.dtype == "V2":  # The format has no name for bfloat16.
        return from_numpy(loaded.view(dtypes.bfloat16()))
    return from_numpy(loaded) if loaded.dtype.kind in "biufc" else loaded
