"""Checks that a linear map does not mix rows: by static analysis, or else at run time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.array import Array, from_numpy
from pullback.core.graph import Graph
from pullback.core.source_info import Source, get_current_source
from pullback.core.staging import FlatFunction
from pullback.core.types import ArrayType
from pullback.primitives.checks import Check
from pullback.primitives.elementwise import convert, stop_gradient, where
from pullback.primitives.shapes import iota, reshape
from pullback.sparsity import tuning
from pullback.sparsity.analysis import Analysis
from pullback.sparsity.dependencies import AnalysisLimitError, Columns, Dependencies, make_seeds
from pullback.sparsity.primals import Primal
from pullback.transforms.vmap import vmap


def guard_row_independence(
    x: Array, graph: Graph, residuals: Sequence[Array], description: str
) -> Array:
    """Return `x`, guarded by a check that `graph(*residuals, ct)` does not mix the rows of `ct`."""
    y = graph.in_types[-1]
    if y.shape[0] <= 1 or not y.size or not (mixing := _find_possible_mixing(graph)):
        return x
    message = (
        f"{description} needs independent rows, but rows interact: "
        "another row of the result depends on row {} of the argument."
    )
    fix = "Use jacobian for the whole matrix, or stop_gradient on what the rows share."
    is_mixed = _detect_mixed_rows(functools.partial(graph, *residuals), y)
    return Check(ValueError, message, fix, mixing.source)(x, is_mixed, iota(y.shape[0]))


class _PossibleMixing(NamedTuple):
    source: Source | None


def _find_possible_mixing(graph: Graph) -> _PossibleMixing | None:
    """Return the first location at which the rows of the last input may mix, or None.

    This is sparsity detection with one column per row, in which no element may have two columns.
    """
    *residual_types, y = graph.in_types
    columns = Columns(y.shape[0], max_row_size=1)
    (rows,) = make_seeds([(y.shape[0], *[1] * (y.ndim - 1))], columns)
    analysis = Analysis(columns, False, tuning.MAX_ROW_PROOF_STEPS)
    try:
        results = analysis.interpret(graph, [*map(Primal, residual_types), rows])
    except AnalysisLimitError as error:
        return _PossibleMixing(error.source)
    for x in results:
        if isinstance(x, Dependencies) and ((rows.ids.ravel() != x.ids.T) & (x.ids.T > 0)).any():
            return _PossibleMixing(get_current_source())
    return None


def _detect_mixed_rows(pull_back: FlatFunction, y: ArrayType) -> Array:
    """Return a mask of the argument rows that receive a cotangent from another row.

    Any two row indices differ in some bit. So for each bit and bit value, only the matching rows
    get a cotangent, and the other rows must be exactly zero, which needs no tolerance. The
    cotangent is random because a constant one could cancel, as it does through a softmax.
    """
    row_count = y.shape[0]
    noise = from_numpy(np.random.default_rng(0).uniform(1, 2, y.shape), y.dtype)

    def probe_rows(probe: Array) -> Array:
        is_probed = (iota(row_count) >> (probe // 2)) & 1 == probe % 2
        ct = where(reshape(is_probed, (row_count, *[1] * (y.ndim - 1))), noise, 0)
        reached = is_probed & False
        for dx in pull_back(convert(ct, y.dtype, y.weak_type)):
            # Ignore NaN: it may be zero times an infinite derivative, and the result shows it too.
            reached |= (abs(stop_gradient(dx)) > 0).any(tuple(range(1, dx.ndim)))
        return reached & ~is_probed

    is_mixed: Array = vmap(probe_rows)(iota(2 * (row_count - 1).bit_length())).any(0)
    return is_mixed
