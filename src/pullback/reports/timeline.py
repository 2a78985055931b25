"""A `Profile` that also keeps each individual span, for export as Chrome trace events."""

import os
import threading
import time
from typing import Any, NamedTuple

from pullback.reports.event_recorder import PhaseStats, Profile


class _Span(NamedTuple):
    """An interval on one thread, in seconds since the start of the profile."""

    start: float
    end: float
    thread_id: int

    def to_event(self, name: str, category: str, metadata: dict[str, str]) -> dict[str, Any]:
        return {
            "name": name, "cat": category, "ph": "X", "args": metadata,
            "ts": self.start * 1e6, "dur": (self.end - self.start) * 1e6,
            "pid": os.getpid(), "tid": self.thread_id,
        }  # fmt: skip


class Timeline(Profile):
    """Records every phase of every function, and the user's annotations."""

    def __init__(self) -> None:
        super().__init__()
        self.phase_spans: list[tuple[PhaseStats, _Span]] = []
        self.annotations: list[dict[str, Any]] = []

    def end_span(self, start: float) -> _Span:
        return _Span(start, time.perf_counter() - self.start_time, threading.get_native_id())

    def exit_phase(
        self, stats: PhaseStats, phase: str | None, nested_seconds: float, start: float
    ) -> None:
        self.phase_spans.append((stats, self.end_span(start)))
        super().exit_phase(stats, phase, nested_seconds, start)

    def record_annotation(self, name: str, metadata: dict[str, Any], start_time: float) -> None:
        """Record an event from `start_time`, a value of `time.perf_counter`, until this call."""
        span = self.end_span(max(start_time - self.start_time, 0.0))
        texts = {key: str(value) for key, value in metadata.items()}
        self.annotations.append(span.to_event(name, "annotation", texts))

    def list_events(self) -> list[dict[str, Any]]:
        """Return all events in order of their start times."""
        phase_spans = list(self.phase_spans)  # Other threads may still be appending.
        labels = {
            id(stats): (f"{phase} {entry.name}", phase)
            for entry in list(self.entries.values())
            for phase, stats in entry.phase_stats.items()
        }
        events = [span.to_event(*labels[id(stats)], {}) for stats, span in phase_spans]
        return sorted([*self.annotations, *events], key=lambda event: event["ts"])
