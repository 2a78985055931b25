"""Types for annotating functions of arrays. `isinstance(x, ArrayLike)` works too."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from pullback.core.array import Array

__all__ = ["ArrayLike", "DTypeLike"]


@runtime_checkable
class SupportsDType(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...


# `isinstance` rejects a parameterized class, so these have no type parameters.
ArrayLike = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
DTypeLike = str | type | np.dtype | SupportsDType
