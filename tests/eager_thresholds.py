"""Lower the thresholds at which repeated eager calls are cached and compiled."""

from contextlib import contextmanager
from unittest import mock

from pullback.core.admission_cache import AdmissionCache
from pullback.eager import tiering


@contextmanager
def force_eager_compilation():
    """Cache a function's trace on its first call, and compile its exact steps from the fourth."""
    thresholds = {
        "_CALLS_BEFORE_TIMING": 1,
        "_COMPILED_CALL_SECONDS": -1,
        "_COMPILE_BASE_SECONDS": 0,
    }
    with (
        mock.patch.object(AdmissionCache, "admission_threshold", 0),
        mock.patch.multiple(tiering, **thresholds),
    ):
        yield
