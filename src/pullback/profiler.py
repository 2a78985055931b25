"""Timelines of tracing, compiling, running and user annotations, in Chrome's trace format."""

import functools
import gzip
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pullback.configuration import clear_dispatch_caches
from pullback.core import hooks
from pullback.core.errors import make_error
from pullback.reports.timeline import Timeline
from pullback.transforms.arguments import get_function_name

__all__ = [
    "StepTraceAnnotation", "TraceAnnotation", "annotate_function", "start_trace", "stop_trace",
    "trace",
]  # fmt: skip


class _Session(Timeline):
    """The listener between `start_trace` and `stop_trace`."""

    def __init__(self, output_directory: Path, prints_link: bool) -> None:
        super().__init__()
        self.output_directory, self.prints_link = output_directory, prints_link
        self.outer_listener = hooks.listener


def start_trace(
    log_dir: os.PathLike[str] | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: None = None,
) -> None:
    """Record events until `stop_trace`. Each `jit` function is traced again on its next call.

    The output is always a Perfetto trace, whatever `create_perfetto_trace` is. With
    `create_perfetto_link`, `stop_trace` prints how to open it.
    """
    if isinstance(hooks.listener, _Session):
        message = "start_trace was called while a trace is being recorded."
        raise make_error(RuntimeError, message, fix="Call stop_trace first.")
    if profiler_options is not None:
        raise make_error(NotImplementedError, "start_trace does not support `profiler_options`.")
    runs_directory = Path(log_dir).absolute() / "plugins" / "profile"
    runs_directory.mkdir(parents=True, exist_ok=True)
    output_directory = tempfile.mkdtemp(
        prefix=time.strftime("%Y_%m_%d_%H_%M_%S_"), dir=runs_directory
    )
    hooks.listener = _Session(Path(output_directory), create_perfetto_link)
    clear_dispatch_caches()  # Cached calls would bypass the listener.


def stop_trace() -> None:
    """Write the trace to `<log_dir>/plugins/profile/<time>/perfetto_trace.json.gz`."""
    session = hooks.listener
    if not isinstance(session, _Session):
        message = "stop_trace was called while no trace is being recorded."
        raise make_error(RuntimeError, message, fix="Call start_trace first.")
    hooks.listener = session.outer_listener
    clear_dispatch_caches()
    path = session.output_directory / "perfetto_trace.json.gz"
    with gzip.open(path, "wt") as file:
        json.dump({"traceEvents": session.list_events()}, file)
    if session.prints_link:
        print(f"Open {path} at https://ui.perfetto.dev", file=sys.stderr)


@contextmanager
def trace(
    log_dir: os.PathLike[str] | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: None = None,
) -> Iterator[None]:
    """Call `start_trace` before the `with` block, and `stop_trace` after it."""
    start_trace(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    try:
        yield
    finally:
        stop_trace()


class TraceAnnotation:
    """A context manager that adds an event to the current trace, with `kwargs` as its metadata."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name, self.metadata = name, kwargs

    def __enter__(self) -> Self:
        self.start_time = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        if isinstance(timeline := hooks.listener, Timeline):
            timeline.record_annotation(self.name, self.metadata, self.start_time)


class StepTraceAnnotation(TraceAnnotation):
    """A `TraceAnnotation` for one training step. Pass its index as `step_num`."""


def annotate_function[**P, T](
    func: Callable[P, T], name: str | None = None, **decorator_kwargs: Any
) -> Callable[P, T]:
    """Return `func`, with each call enclosed in a `TraceAnnotation`."""
    event_name = name or getattr(func, "__qualname__", None) or get_function_name(func)

    @functools.wraps(func)
    def call_annotated(*args: P.args, **kwargs: P.kwargs) -> T:
        with TraceAnnotation(event_name, **decorator_kwargs):
            return func(*args, **kwargs)

    return call_annotated
