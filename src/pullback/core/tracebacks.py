"""Removing internal frames from the tracebacks that Python, IPython and pytest print.

The filter runs only when an exception is reported, so raising and catching have no overhead, and a
handler sees every frame.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from pullback.core.source_info import PACKAGE_DIRECTORY, is_package_path, is_user_frame

_ENVIRONMENT_VARIABLE = "PULLBACK_TRACEBACK_FILTERING"
_NOTE = f"(pullback's own frames are hidden. {_ENVIRONMENT_VARIABLE}=off shows them.)"
filtering = (
    os.environ.get(_ENVIRONMENT_VARIABLE) or os.environ.get("JAX_TRACEBACK_FILTERING") or "auto"
)
"""Anything but "off" hides the frames."""


def set_filtering(mode: str) -> None:
    global filtering
    filtering = mode


class _FilteringHook:
    """An excepthook that filters the traceback and then calls the previous hook, `report`."""

    def __init__(self, report: Callable[..., Any]) -> None:
        self.report = report

    def __call__(self, *args: Any) -> None:
        if len(args) == 3:
            error_type, exception, traceback = args
            traceback = (
                filter_traceback(exception.with_traceback(traceback)) if exception else traceback
            )
            self.report(error_type, exception, traceback)
        else:  # A thread's hook takes one record.
            error_type, exception, traceback, thread = args[0]
            traceback = filter_traceback(exception) if exception else traceback
            self.report(threading.ExceptHookArgs((error_type, exception, traceback, thread)))


class _FilteringShellHook(_FilteringHook):
    """The same for an IPython shell's `showtraceback`."""

    def __call__(self, exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        if exception := exc_tuple[1] if exc_tuple else sys.exception():
            exc_tuple = type(exception), exception, filter_traceback(exception)
        self.report(exc_tuple, *args, **options)


def install_hooks() -> None:
    """Wrap `sys.excepthook`, `threading.excepthook` and any IPython shell with the filter."""
    for module in sys, threading:
        if not isinstance(module.excepthook, _FilteringHook):
            vars(module)["excepthook"] = _FilteringHook(module.excepthook)
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell and not isinstance(shell.showtraceback, _FilteringHook):
        shell.showtraceback = _FilteringShellHook(shell.showtraceback)


def filter_traceback(exception: BaseException) -> TracebackType | None:
    """Remove internal frames from `exception` and its chained and grouped exceptions."""
    pending, seen, dropped = [exception] if filtering != "off" else [], set(), False
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            dropped |= _drop_frames(current)
            pending += filter(None, [current.__cause__, current.__context__])
            pending += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
    if dropped and isinstance(exception, Exception):
        exception.add_note(_NOTE)
    return exception.__traceback__


def _drop_frames(exception: BaseException) -> bool:
    """Remove internal frames from `exception`. Return whether any was below user code."""
    entries, entry = [], exception.__traceback__
    while entry:
        entries.append((entry, entry.tb_frame.f_code.co_filename))
        entry = entry.tb_next
    if not any(is_package_path(path) for _, path in entries):
        return False
    if isinstance(exception, AssertionError) and is_package_path(entries[-1][1]):
        return False  # An internal bug: a report needs the frames.
    # Omit the frames of `pullback run` itself, to match running under `python`.
    start = max(
        (i for i, (_, path) in enumerate(entries) if path == PACKAGE_DIRECTORY + "cli.py"),
        default=-1,
    )
    program = entries[start + 1 :]
    user_entries = [entry for entry, _ in program if is_user_frame(entry.tb_frame)]
    chain = None
    for entry in reversed(user_entries):
        chain = TracebackType(chain, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    exception.__traceback__ = chain
    return len(user_entries) < len(program)
