"""Terminal tables, and formatting of quantities."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from pullback.tree_view import escape_unprintable

_NON_TTY_WIDTH = 130
"""The width of a table that goes to a file or a pipe."""


@dataclass(frozen=True)
class Table:
    """A table of text. A cell's first line is its value; further lines are dimmed annotations."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[str] = ()
    """The names of the text columns. The others are numeric, and are right-aligned."""
    notes: Sequence[str] = ()


def print_tables(tables: Sequence[Table], file: TextIO) -> None:
    import rich.box
    import rich.console
    import rich.table
    from rich.text import Text

    def format_cell(text: str) -> Text:  # `Text` is never parsed as markup, so user names are safe.
        value, *annotations = map(escape_unprintable, text.split("\n"))
        return Text.assemble(value, *[(f"\n{annotation}", "dim") for annotation in annotations])

    width = None if file.isatty() else _NON_TTY_WIDTH
    console = rich.console.Console(file=file, width=width, force_jupyter=False)
    for table in tables:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.columns:
            if name in table.text_columns:
                grid.add_column(name, overflow="fold")
            else:
                grid.add_column(name, justify="right", no_wrap=True)
        for row in table.rows:
            grid.add_row(*map(format_cell, row))
        notes = [Text(escape_unprintable(note)) for note in table.notes]
        with console.capture() as captured:
            for part in Text(escape_unprintable(table.title), "bold"), grid, *notes:
                console.print(part)
        text = "\n".join(line.rstrip() for line in captured.get().split("\n"))
        print(text.encode(console.encoding, "replace").decode(console.encoding), file=file)


def format_tables(tables: Sequence[Table]) -> str:
    print_tables(tables, file := io.StringIO())
    return file.getvalue().rstrip()


def format_count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def format_duration(seconds: float) -> str:
    return _format_with_unit(seconds * 1e9, ["ns", "µs", "ms", "s"])


def format_bytes(count: float) -> str:
    return _format_with_unit(count, ["B", "kB", "MB", "GB"]) if count >= 1000 else f"{count:.0f} B"


def format_rate(rate: float, unit: str) -> str:
    return f"{_format_three_digits(rate / 1e9)} G{unit}/s"


def _format_with_unit(amount: float, units: Sequence[str]) -> str:
    power = min(int(math.log10(max(amount, 1)) // 3), len(units) - 1)
    return f"{_format_three_digits(amount / 1000**power)} {units[power]}"


def _format_three_digits(x: float) -> str:
    return f"{x:,.0f}" if x >= 99.95 or not x else f"{x:.1f}" if x >= 9.995 else f"{x:.2f}"
