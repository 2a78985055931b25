"""`view`: a pytree as a table of its leaves, for the terminal and for notebooks."""

import html
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pullback.core import dtypes, tree
from pullback.core.array import Array, Values
from pullback.core.tracing import Tracer
from pullback.core.tree import PyTree
from pullback.core.types import ShapeDtypeStruct, format_shape
from pullback.transforms.variables import Variable

_MAX_REMARK_CHARS = 60


class Leaf(NamedTuple):
    """One line of a view."""

    path: str
    shape: str = ""
    dtype: str = ""
    norm: str = ""
    remark: str = ""


@dataclass(frozen=True, repr=False)
class View:
    """Prints as text, and shows in a notebook as a table."""

    leaves: tuple[Leaf, ...]
    summary: str

    def __repr__(self) -> str:
        lines = [Leaf("path", "shape", "dtype", "norm"), *self.leaves]
        widths = [max(map(len, column)) for column in zip(*lines)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*table, self.summary])

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: Leaf) -> str:
            opening = f'<{tag} style="text-align: left; font-family: monospace">'
            return "<tr>" + "".join(f"{opening}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        lines = [format_row("th", Leaf("path", "shape", "dtype", "norm"))]
        lines += [format_row("td", leaf) for leaf in self.leaves]
        caption = f'<caption style="caption-side: bottom">{html.escape(self.summary)}</caption>'
        # These classes keep a notebook from typesetting what stands between dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{"".join(lines)}</table>'


def view(pytree: PyTree) -> View:
    """Tabulate each leaf's path, shape, dtype, Euclidean norm, and NaN and infinity counts.

    >>> view({"w": pnp.array([3.0, 4.0, pnp.nan])})
    path   shape  dtype    norm
    ['w']  [3]    float32  5     1 NaN
    1 leaf, 3 elements, 12 bytes; 1 not finite
    """
    leaves, arrays, nonfinite_count = [], [], 0
    for path, x in tree.iterate_with_paths(pytree, lambda _, x: isinstance(x, Variable)):
        name = escape_unprintable(tree.format_path(path)) or "(root)"
        x = x.value if isinstance(x, Variable) else x
        x = np.asarray(x) if isinstance(x, (bool, int, float, complex, np.generic)) else x
        if not isinstance(x, (Array, np.ndarray, ShapeDtypeStruct)):
            leaves.append(
                Leaf(name, dtype=escape_unprintable(type(x).__name__), remark=_truncate_repr(x))
            )
            continue
        norm, nonfinite_text = (
            _summarize_values(np.asarray(x)) if _has_numeric_values(x) else ("", "")
        )
        remark = "traced" if isinstance(x, Tracer) else nonfinite_text
        leaves.append(
            Leaf(name, format_shape(x.shape), escape_unprintable(str(x.dtype)), norm, remark)
        )
        arrays.append(x)
        nonfinite_count += bool(nonfinite_text)
    count, size = sum(x.size for x in arrays), sum(x.size * x.dtype.itemsize for x in arrays)
    summary = f"{len(leaves):,} lea{'f' if len(leaves) == 1 else 'ves'}, "
    summary += f"{count:,} element{'s' * (count != 1)}, {size:,} bytes"
    return View(
        tuple(leaves), summary + (f"; {nonfinite_count} not finite" if nonfinite_count else "")
    )


def _has_numeric_values(x: Any) -> bool:
    if isinstance(x, (Tracer, ShapeDtypeStruct)):
        return False
    return x.dtype.kind in "biufc" or x.dtype.name == dtypes.bfloat16().name


def _summarize_values(values: Values) -> tuple[str, str]:
    """Return, as text, the norm of the finite `values` and the counts of NaNs and infinities."""
    with np.errstate(all="ignore"):
        magnitudes = np.abs(values.astype(complex if values.dtype.kind == "c" else float)).ravel()
        finite = magnitudes[np.isfinite(magnitudes)]
        scale = finite.max(initial=0) or 1  # Avoid overflow and underflow in the squares.
        norm = scale * np.sqrt(np.square(finite / scale).sum())
    counts = {"NaN": np.isnan(magnitudes).sum(), "inf": np.isinf(magnitudes).sum()}
    return f"{norm:.4g}", ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n)


def _truncate_repr(x: Any) -> str:
    text = escape_unprintable(repr(x))
    return text if len(text) <= _MAX_REMARK_CHARS else text[: _MAX_REMARK_CHARS - 3] + "..."


def escape_unprintable(text: str) -> str:
    """Escape the newlines and other non-printable characters in `text`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
