"""Greedy coloring of the columns of a sparse pattern, as a compiled loop.

Each row keeps a bit mask of the colors that its columns may not take, so a sweep over the
non-zeros assigns 64 colors. Visiting each pair of columns in a row would instead be quadratic.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from pullback.core.array import Values
from pullback.core.locks import compile_lock
from pullback.loops.builder import Builder, define_function
from pullback.loops.host import get_host_target
from pullback.loops.ir import I64, POINTER, Module, Value
from pullback.loops.llvm_compile import compile_object
from pullback.runtime import disk_cache, loader
from pullback.runtime.structs import StructView
from pullback.sparsity.dependencies import Matrix

UNCOLORED = -1
_COLORS_PER_SWEEP = 64
_SYMBOL = "pullback_color_columns"


def _emit_sweep(
    b: Builder, column_count: Value, first_color: Value, is_star: Value, *pointers: Value
) -> None:
    """Give each column in `order` the lowest of 64 colors that none of its rows forbids.

    A color that a row's column takes is forbidden to its other columns if it is in `exclusive`.
    """
    order, offsets, rows, forbidden, exclusive, colors = map(StructView, pointers)
    with b.loop(column_count) as index:
        column, used = order.read(index), b.variable(0)
        start, stop = offsets.read(column), offsets.read(column + 1)
        with b.loop(stop, start) as entry:
            used.value |= forbidden.read(rows.read(entry))
        bit = ~used.value & (used.value + 1)
        with b.if_then(bit.ne(0)):
            colors.write(column, first_color + b.op("popcount", bit - 1))
            with b.loop(stop, start) as entry:
                row = rows.read(entry)
                forbidden.write(row, forbidden.read(row) | (bit & exclusive.read(row)))
            with b.if_then(is_star.ne(0)):
                exclusive.write(column, bit - 1)
                forbidden.write(column, (forbidden.read(column) & (bit - 1)) | bit)


def _compile_sweep() -> bytes:
    module = Module(exported={_SYMBOL})
    define_function(module, _SYMBOL, _emit_sweep, [I64] * 3 + [POINTER] * 6)
    return compile_object(module, get_host_target())


@functools.cache
def _load_sweep() -> tuple[Callable[..., None], loader.Library]:
    """Return the compiled sweep, and the library that keeps its code loaded."""
    code = disk_cache.Entry("coloring", get_host_target()).read_or_build(_compile_sweep)
    library = loader.load([code], [_SYMBOL], {})
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 6)
    return signature(library[_SYMBOL]), library


def _color_in_order(pattern: Matrix, order: Values, is_star: bool) -> Values:
    with compile_lock:
        sweep, _ = _load_sweep()
    by_column, (row_count, column_count) = pattern.tocsc(), pattern.shape
    offsets, rows = by_column.indptr.astype(np.int64), by_column.indices.astype(np.int64)
    colors, first_color = np.full(column_count, UNCOLORED, np.int64), 0
    while order.size:
        forbidden, exclusive = np.zeros(row_count, np.int64), np.full(row_count, -1, np.int64)
        if is_star:
            exclusive[colors != UNCOLORED] = 0
        arrays = order.astype(np.int64), offsets, rows, forbidden, exclusive, colors
        sweep(order.size, first_color, is_star, *[x.ctypes.data for x in arrays])
        order, first_color = order[colors[order] == UNCOLORED], first_color + _COLORS_PER_SWEEP
    return colors.astype(np.int32)


def color_columns(pattern: Matrix) -> Values:
    """Return a color for each non-empty column, so that no two columns of a row share one."""
    is_used = np.bincount(pattern.indices, minlength=pattern.shape[1]) > 0
    return _color_in_order(pattern, np.flatnonzero(is_used), is_star=False)


def color_stars(pattern: Matrix) -> Values:
    """Return a star coloring of the symmetric `pattern`.

    Neighbors have different colors, and two neighbors of a vertex share a color only if the
    vertex has a lower one. So each entry is alone in the lower of its two colors. This is the
    restricted star coloring of Gebremedhin, Manne and Pothen (2005).
    """
    degrees = np.diff(pattern.indptr)
    # A hub goes first, which lets its neighbors share colors. The rest keep their regular order.
    is_hub = degrees > 2 * pattern.nnz / max(degrees.size, 1)
    order = np.argsort(-np.where(is_hub, degrees, 0), kind="stable")
    return _color_in_order(pattern, order[degrees[order] > 0], is_star=True)
