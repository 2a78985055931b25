"""Warnings that are attributed to the user's line."""

import sys
import warnings

from pullback.core.settings import active
from pullback.core.source_info import is_user_frame
from pullback.core.tracing import tracing


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line."""
    tracing.trace.on_side_effect()
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and not is_user_frame(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_deprecated(usage: str, fix: str, category: type[Warning] = DeprecationWarning) -> None:
    """Under `import jax`, warn that JAX deprecates `usage`."""
    if active.settings.warn_deprecated:
        warn(f"JAX deprecates {usage}. {fix}", category)
