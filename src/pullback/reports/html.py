"""Render a report as one self-contained HTML page, without scripts.

The page is built as an element tree, so all text is escaped.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pullback.reports import tables
from pullback.reports.roofline import Limits
from pullback.reports.tables import Table, format_duration
from pullback.tree_view import escape_unprintable

_WIDTH_PIXELS, _TRACK_PIXELS, _LABEL_PIXELS = 1000, 18, 330
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999"]
_STYLE = """
:root { color-scheme: light dark }
body { font: 14px/1.4 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1, td { overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse; width: 100% }
th, td { padding: 4px 8px; vertical-align: top; text-align: left; border-bottom: 1px solid #8884 }
td div { white-space: pre-wrap }
.number, .number div { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
td div + div { opacity: 0.7; font: 12px/1.4 ui-monospace, monospace }
svg { width: 100% }
svg text { fill: currentColor; font-size: 12px; white-space: pre }
.grid { stroke: #8883 }
.roof { stroke: currentColor; fill: none }
pre { overflow: auto; max-height: 40em; background: #8881; padding: 1em; font-size: 12px }
"""


class Span(NamedTuple):
    """A bar of the timeline."""

    track: str
    kind: str
    start: float
    end: float


class Point(NamedTuple):
    """A point of the roofline plot."""

    label: str
    description: str
    operations: float
    bytes: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.operations / self.seconds


def write_page(
    path: str | os.PathLike[str], report_tables: Sequence[Table], spans: Sequence[Span],
    points: Sequence[Point], limits: Limits, listings: Mapping[str, str],
) -> None:  # fmt: skip
    page = Element("html", lang="en")
    head, body = _add_element(page, "head"), _add_element(page, "body")
    _add_element(head, "meta", charset="utf-8")
    _add_element(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add_element(head, "title", report_tables[0].title)
    _add_element(head, "style").text = _STYLE
    _add_element(body, "h1", report_tables[0].title)
    for note in report_tables[0].notes:
        _add_element(body, "p", note)
    _add_element(body, "h2", "Timeline")
    _add_timeline(body, spans)
    _add_element(body, "h2", "Roofline")
    _add_roofline(body, [p for p in points if p.operations and p.bytes and p.seconds], limits)
    for table in report_tables:
        _add_element(body, "h2", "Times" if table is report_tables[0] else table.title)
        _add_table(body, table)
    for name, text in listings.items():
        _add_element(details := _add_element(body, "details"), "summary", name)
        _add_element(details, "pre").text = "\n".join(map(escape_unprintable, text.split("\n")))
    Path(path).write_text("<!doctype html>\n" + tostring(page, "unicode", method="html"), "utf-8")


def _add_element(parent: Element, tag: str, text: str = "", **attributes: str | float) -> Element:
    """Append and return a child of `parent`. `class_` becomes `class`, and `text_anchor`
    `text-anchor`.
    """
    html_attributes = {
        name.rstrip("_").replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, html_attributes)
    child.text = escape_unprintable(text)
    return child


def _add_table(body: Element, table: Table) -> None:
    grid = _add_element(body, "table")
    css_classes = ["words" if name in table.text_columns else "number" for name in table.columns]
    header = _add_element(grid, "tr")
    for name, css_class in zip(table.columns, css_classes):
        _add_element(header, "th", name, class_=css_class)
    for cells in table.rows:
        row = _add_element(grid, "tr")
        for text, css_class in zip(cells, css_classes):
            cell = _add_element(row, "td", class_=css_class)
            for line in text.split("\n"):
                _add_element(cell, "div", line)


def _add_chart(body: Element, name: str, height: float) -> Element:
    return _add_element(
        body, "svg", viewBox=f"0 0 {_WIDTH_PIXELS} {height}", role="img", aria_label=name
    )


def _add_timeline(body: Element, spans: Sequence[Span]) -> None:
    tracks = {track: n for n, track in enumerate(dict.fromkeys(span.track for span in spans))}
    colours = dict(zip(sorted({span.kind for span in spans}), _COLOURS))
    end, top = max((span.end for span in spans), default=0) or 1e-9, 26
    bottom = top + _TRACK_PIXELS * len(tracks)
    chart = _add_chart(body, "Timeline", bottom + 24)

    def to_x(seconds: float) -> float:
        return _LABEL_PIXELS + (_WIDTH_PIXELS - _LABEL_PIXELS - 40) * seconds / end

    for index, (kind, colour) in enumerate(colours.items()):
        _add_element(chart, "rect", x=to_x(0) + 130 * index, y=4, width=12, height=12, fill=colour)
        _add_element(chart, "text", kind, x=to_x(0) + 130 * index + 17, y=14)
    unit = 10.0 ** math.floor(math.log10(end / 8))
    step = next(unit * k for k in (1, 2, 5, 10) if end / (unit * k) <= 8)
    for tick in (step * n for n in range(int(end / step) + 1)):
        _add_element(chart, "line", x1=to_x(tick), x2=to_x(tick), y1=top, y2=bottom, class_="grid")
        label = format_duration(tick) if tick else "0"
        _add_element(chart, "text", label, x=to_x(tick), y=bottom + 16, text_anchor="middle")
    for track, index in tracks.items():
        truncated = track if len(track) <= 46 else track[:45] + "…"
        _add_element(
            _add_element(chart, "text", truncated, x=0, y=top + _TRACK_PIXELS * index + 13),
            "title",
            track,
        )
    for track, kind, start, stop in spans:
        bar = _add_element(
            chart, "rect", x=to_x(start), y=top + _TRACK_PIXELS * tracks[track] + 2,
            width=max(to_x(stop) - to_x(start), 0.8), height=_TRACK_PIXELS - 4, fill=colours[kind],
        )  # fmt: skip
        _add_element(bar, "title", f"{track}: {kind}, {format_duration(stop - start)}")


def _add_roofline(body: Element, points: Sequence[Point], limits: Limits) -> None:
    """Plot FLOP/s against arithmetic intensity, on logarithmic scales."""
    intensities, rates = [p.operations / p.bytes for p in points], [p.rate for p in points]
    x_decades = _get_decade_range([*intensities, 0.1, 100])
    y_decades = _get_decade_range([*rates, limits.peak / 10, limits.peak * 1.3])
    chart, left, right, top, bottom = (
        _add_chart(body, "Roofline", 430),
        70,
        _WIDTH_PIXELS - 30,
        10,
        385,
    )

    x, y = _make_log_scale(x_decades, left, right), _make_log_scale(y_decades, bottom, top)
    for tick in (10.0**power for power in x_decades):
        _add_element(chart, "line", x1=x(tick), x2=x(tick), y1=top, y2=bottom, class_="grid")
        _add_element(chart, "text", f"{tick:g}", x=x(tick), y=bottom + 16, text_anchor="middle")
    for tick in (10.0**power for power in y_decades):
        _add_element(chart, "line", x1=left, x2=right, y1=y(tick), y2=y(tick), class_="grid")
        _add_element(chart, "text", f"{tick / 1e9:g}", x=left - 6, y=y(tick) + 4, text_anchor="end")
    _add_element(
        chart, "text", "operations per byte", x=_WIDTH_PIXELS / 2, y=424, text_anchor="middle"
    )
    _add_element(
        chart, "text", "GFLOP/s", x=-200, y=14, transform="rotate(-90)", text_anchor="middle"
    )
    peak = f"float32 peak, {tables.format_rate(limits.peak, 'FLOP')}"
    legend_x, first_row = right - 240, bottom - 16 * len(limits.bandwidths)
    _add_element(chart, "text", peak, x=legend_x, y=first_row - 16)
    for index, (size, bandwidth) in enumerate(limits.bandwidths):
        min_intensity = max(10.0 ** x_decades[0], 10.0 ** y_decades[0] / bandwidth)
        ridge_point = max(min_intensity, limits.peak / bandwidth)
        corners = (
            (min_intensity, min(min_intensity * bandwidth, limits.peak)),
            (ridge_point, limits.peak),
        )
        line = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in corners)
        line += f" {right},{y(limits.peak):.1f}"
        dashes = "none" if size == limits.bandwidths[-1][0] else f"{2 + 4 * index} 4"
        _add_element(chart, "polyline", points=line, stroke_dasharray=dashes, class_="roof")
        height = first_row + 16 * index
        sample = f"{legend_x},{height - 4} {legend_x + 40},{height - 4}"
        _add_element(chart, "polyline", points=sample, stroke_dasharray=dashes, class_="roof")
        label = f"{tables.format_rate(bandwidth, 'B')} on {tables.format_bytes(size)}"
        _add_element(chart, "text", label, x=legend_x + 48, y=height)
    longest, labelled = max((p.seconds for p in points), default=1), list[tuple[float, float]]()
    for point in sorted(points, key=lambda point: -point.seconds):
        position = x(point.operations / point.bytes), y(point.rate)
        radius = 3 + 9 * math.sqrt(point.seconds / longest)
        dot = _add_element(
            chart, "circle", cx=position[0], cy=position[1], r=radius, fill=_COLOURS[0], opacity=0.6
        )
        _add_element(dot, "title", f"{point.description}: {tables.format_rate(point.rate, 'FLOP')}")
        if all(math.dist(position, other) > 22 for other in labelled):
            _add_element(chart, "text", point.label, x=position[0] + radius + 2, y=position[1] + 4)
            labelled.append(position)
    _add_element(
        body, "p", "A point has the number of its row in the table. Its size shows its time."
    )


def _make_log_scale(decades: range, start: float, stop: float) -> Callable[[float], float]:
    return lambda v: start + (stop - start) * (math.log10(v) - decades[0]) / (len(decades) - 1)


def _get_decade_range(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
