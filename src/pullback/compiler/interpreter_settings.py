"""Process-wide interpreter settings that make compiling faster."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from pullback.compiler import tuning


def _is_only_thread() -> bool:
    return len(sys._current_frames()) == 1


@contextlib.contextmanager
def defer_collections() -> Iterator[None]:
    """Make garbage collections rare within the block, if no other thread runs Python code.

    Tracing allocates many objects that stay alive, and collections took up to 25% of its time.
    The collector stays enabled, because the user's code runs too.
    """
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < tuning.TRACING_GC_THRESHOLD_OBJECTS or not _is_only_thread():
        yield
        return
    try:
        gc.set_threshold(tuning.TRACING_GC_THRESHOLD_OBJECTS)
        yield
    finally:
        if gc.get_threshold()[0] == tuning.TRACING_GC_THRESHOLD_OBJECTS:  # Else the user set it.
            gc.set_threshold(thresholds[0])


@contextlib.contextmanager
def tune_interpreter() -> Iterator[None]:
    """Disable the garbage collector and shorten the GIL's switch interval, within the block.

    Both settings are process-wide, so they are left alone if any other thread runs Python code.
    Collections take up to 25% of compile time and free almost nothing.
    """
    if not _is_only_thread():
        yield
        return
    was_enabled, switch_interval = gc.isenabled(), sys.getswitchinterval()
    try:
        gc.disable()
        sys.setswitchinterval(min(switch_interval, tuning.GIL_SWITCH_INTERVAL_SECONDS))
        yield
    finally:
        # CPython truncates to microseconds, so the reported value alone would not round-trip.
        sys.setswitchinterval(switch_interval + 1e-7)
        if was_enabled:
            gc.enable()
