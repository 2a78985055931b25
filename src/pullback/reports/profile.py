"""`pullback run --profile`: the report on a whole script, as text tables and as HTML."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pullback.backends.cpu import pipeline
from pullback.backends.cpu.backend import BACKEND
from pullback.compiler.spmd.executable import build_local_graph
from pullback.configuration import clear_caches
from pullback.core import hooks
from pullback.reports import cost_analysis, html, tables
from pullback.reports.event_recorder import (
    COMPILING,
    PHASES,
    RUNNING,
    TRACING,
    Profile,
    ProfileEntry,
)
from pullback.reports.roofline import measured_limits
from pullback.reports.tables import Table, format_count, format_duration
from pullback.runtime.mpi import launcher

_MAX_ROWS = 25
_MAX_POINTS = 8


@contextmanager
def profiling(name: str, html: str | None = None) -> Iterator[Profile]:
    """Profile the block. On any exit, report to standard error and to the file `html`."""
    clear_caches()  # Code that is already cached would not be instrumented.
    outer, process, stream = hooks.listener, os.getpid(), sys.stderr
    hooks.listener = profile = Profile()
    try:
        yield profile
    finally:
        hooks.listener, profile.seconds = outer, time.perf_counter() - profile.start_time
        clear_caches()
        if os.getpid() == process:  # A forked child gets here too.
            try:
                with suppress(ValueError, OSError):  # The script may have closed it.
                    sys.stdout.flush()
                tables.print_tables(_build_tables(profile, name, _MAX_ROWS), stream)
            finally:
                if html:
                    _write_html(profile, name, html)


def _build_tables(profile: Profile, name: str, max_rows: int) -> list[Table]:
    times = _build_time_table(profile, name, max_rows)
    return [times, _build_retrace_table(profile, max_rows)] if profile.retraces else [times]


def _build_time_table(profile: Profile, name: str, max_rows: int) -> Table:
    def format_row(number: str, label: str, entries: Sequence[ProfileEntry]) -> list[str]:
        cells = [number, label]
        for phase in PHASES:
            phase_stats = [entry.phase_stats[phase] for entry in entries]
            seconds, count = sum(t.seconds for t in phase_stats), sum(t.count for t in phase_stats)
            cells += [format_duration(seconds), f"{count:,}"] if seconds else ["", ""]
        return [*cells, f"{sum(entry.seconds for entry in entries) / profile.seconds:.0%}"]

    entries = profile.list_slowest_entries()
    rows = [
        format_row(str(n + 1), entry.name, [entry]) for n, entry in enumerate(entries[:max_rows])
    ]
    if rest := entries[max_rows:]:
        rows.append(format_row("", format_count(len(rest), "other"), rest))
    rows.append(format_row("", "total", entries))
    untracked_seconds = max(0.0, profile.seconds - sum(entry.seconds for entry in entries))
    notes = [
        f"The other {format_duration(untracked_seconds)} "
        f"({untracked_seconds / profile.seconds:.0%}) went "
        "to imports, the "
        "script's own Python, and the work of dispatching and transforming outside jit."
    ]
    columns = "#", "function", TRACING, "traces", COMPILING, "programs", RUNNING, "calls", "share"
    return Table(f"{name}: {format_duration(profile.seconds)}", columns, rows, ["function"], notes)


def _build_retrace_table(profile: Profile, max_rows: int) -> Table:
    rows = [
        [f"{function}\n{line}".strip(), str(count), reason]
        for (function, line, reason), count in profile.retraces.most_common(max_rows)
    ]
    omitted_count = len(profile.retraces) - len(rows)
    notes = [f"Not shown: {format_count(omitted_count, 'rarer reason')}."] if omitted_count else []
    columns, text_columns = ["function", "count", "reason"], ["function", "reason"]
    return Table("Traced or compiled again", columns, rows, text_columns, notes)


def _write_html(profile: Profile, name: str, path: str) -> None:
    entries = profile.list_slowest_entries()
    spans = [
        html.Span(f"{index + 1}  {entry.name}", phase, start, end)
        for index, entry in enumerate(entries[:_MAX_ROWS])
        for phase, stats in entry.phase_stats.items()
        for start, end in stats.spans
    ]
    points = []
    for index, entry in enumerate(entries[:_MAX_POINTS]):
        graph = entry.graph and (
            build_local_graph(entry.graph)[0] if launcher.world else entry.graph
        )
        program = graph and pipeline.build_stages(graph, BACKEND.get_options())
        if program and (work_per_call := cost_analysis.count_block_work(program.block)):
            runs = entry.phase_stats[RUNNING]
            total_work = work_per_call * runs.count
            point = (
                str(index + 1),
                entry.name,
                total_work.operations,
                total_work.bytes,
                runs.seconds,
            )
            points.append(html.Point(*point))
    report_tables = _build_tables(profile, name, max(len(entries), len(profile.retraces)))
    html.write_page(path, report_tables, spans, points, measured_limits(), {})
