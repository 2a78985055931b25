"""Explicit requests for 64-bit dtypes while those are narrowed: `jax_explicit_x64_dtypes`."""

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType, DTypeLike
from pullback.core.errors import make_error
from pullback.core.settings import active
from pullback.core.user_warnings import warn

_FIX = "Enable 64-bit dtypes with JAX_ENABLE_X64=1, or with config.update('jax_enable_x64', True)."


def resolve_dtype(requested: DTypeLike) -> DType:
    """Canonicalize the `dtype=` argument `requested`. Warn or raise if it is narrowed."""
    dtype, settings = dtypes.canonicalize(requested), active.settings
    if settings.narrow_64 and not settings.enable_x64 and dtypes.is_narrowed(requested):
        message = f"The requested dtype {np.dtype(requested)} is not available"
        if settings.explicit_x64_dtypes == "error":
            raise make_error(
                ValueError, f"{message}: jax_explicit_x64_dtypes is 'error'.", fix=_FIX
            )
        warn(f"{message}, and is truncated to {dtype}. {_FIX}", UserWarning)
    return dtype
