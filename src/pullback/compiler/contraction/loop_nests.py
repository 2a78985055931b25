"""Lowers a contraction to loop nests with affine indices into both operands and the result.

A window constraint relates three indices. The result's is a spatial axis, one operand's is a
reduction axis, and the other operand's is solved from those. With strides, only some pairs have an
integer solution. The result is then split into phases (polyphase decomposition), each with a subset
of the filter taps, so that no product with an inserted zero is computed.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pullback.core.frozen import frozen
from pullback.expr import index_ops
from pullback.expr.nodes import AffineExpr, Indices, IterVar
from pullback.primitives.contraction import Contract, WindowConstraint


@frozen
class LoopNest:
    """At each point of `spatial_axes`, `out[...]` sums `lhs[...] * rhs[...]` over `reduction_axes`.

    A term is zero if an operand's index is out of range.
    """

    spatial_axes: tuple[IterVar, ...]
    reduction_axes: tuple[IterVar, ...]
    operands: tuple[Indices, Indices] | None
    """None if there are no terms."""
    out: Indices


class _PartialNest(NamedTuple):
    """A subset of a nest's loops, and the indices that they define, by label."""

    spatial_axes: tuple[IterVar, ...]
    reduction_axes: tuple[IterVar, ...]
    indices: dict[int, AffineExpr]


class _Phase(NamedTuple):
    output_count: int
    tap_count: int
    start_indices: tuple[int, int, int]
    """The first index of the result, of the reduced operand and of the dependent operand."""


def build_loop_nests(op: Contract) -> Iterator[LoopNest]:
    constrained_labels = {
        label for constraint in op.window_constraints for label in constraint.labels
    }
    unconstrained_vars = {
        label: IterVar.make(0, 3 * label, n)
        for label, n in enumerate(op.extents)
        if label not in constrained_labels
    }
    base = _PartialNest(
        tuple(c for label, c in unconstrained_vars.items() if label in op.out),
        tuple(
            c for label, c in unconstrained_vars.items() if label not in op.out and label in op.lhs
        ),
        {label: iter_var.index for label, iter_var in unconstrained_vars.items()},
    )
    for parts in itertools.product(
        [base], *[_split_window_constraint(op, constraint) for constraint in op.window_constraints]
    ):
        indices = {label: index for part in parts for label, index in part.indices.items()}
        lhs, rhs, out = (
            tuple(indices[label] for label in labels) for labels in (op.lhs, op.rhs, op.out)
        )
        spatial_axes = [c for part in parts for c in part.spatial_axes if c.extent > 1]
        spatial_axes.sort(
            key=lambda c: (
                -abs(index_ops.get_stride(index_ops.flatten(out, op.get_shape(op.out)), c) or 0)
            )
        )
        reduction_axes = [c for part in parts for c in part.reduction_axes]
        is_empty = any(c.extent == 0 for c in reduction_axes)
        yield LoopNest(
            tuple(spatial_axes),
            tuple(c for c in reduction_axes if c.extent > 1),
            None if is_empty else (lhs, rhs),
            out,
        )


def _split_window_constraint(op: Contract, constraint: WindowConstraint) -> Iterator[_PartialNest]:
    coefficients = dict(zip(constraint.labels, constraint.factors))
    (out,) = (label for label in constraint.labels if label in op.out)
    one, other = (label for label in constraint.labels if label != out)

    def estimate_cost(reduced: int, dependent: int) -> float:
        """Return the terms per output element, with a penalty for splitting into phases.

        The `dependent` operand is padded with zeros. That should be the convolution's input, as
        written: a zero elsewhere makes NaN of an infinite input that the window does not cover.
        """
        step = abs(coefficients[dependent]) // math.gcd(
            coefficients[dependent], coefficients[reduced]
        )
        cost = op.extents[reduced] / step * (1 if abs(coefficients[dependent]) == 1 else 1.5)
        return cost / 2 if dependent == constraint.labels[0] and step == 1 else cost

    reduced, dependent = min((one, other), (other, one), key=lambda pair: estimate_cost(*pair))
    p, j, i = coefficients[out], coefficients[reduced], coefficients[dependent]
    period, tap_step = abs(i) // math.gcd(i, p), abs(i) // math.gcd(i, j)

    def make_phase(first: int) -> _Phase:
        output_count, remainder = (
            len(range(first, op.extents[out], period)),
            constraint.total - p * first,
        )
        for tap in range(min(tap_step, op.extents[reduced])):
            if (remainder - j * tap) % i == 0:
                return _Phase(
                    output_count,
                    len(range(tap, op.extents[reduced], tap_step)),
                    (first, tap, (remainder - j * tap) // i),
                )
        return _Phase(output_count, 0, (first, 0, 0))

    for group, step in _group_phases(list(map(make_phase, range(min(period, op.extents[out]))))):
        (output_count, tap_count, start_indices), base_ordinal = group[0], 3 * out
        q, r, t = (
            IterVar.make(0, base_ordinal, output_count),
            IterVar.make(0, base_ordinal + 1, len(group)),
            IterVar.make(0, base_ordinal + 2, tap_count),
        )
        tap = t.index if tap_count else index_ops.make_constant_index(0)
        offsets = (
            q.index * period,
            tap * tap_step,
            q.index * (-p * period // i) + tap * (-j * tap_step // i),
        )
        indices = [
            offset + r.index * k + first for offset, k, first in zip(offsets, step, start_indices)
        ]
        yield _PartialNest((q, r), (t,), dict(zip((out, reduced, dependent), indices)))


def _group_phases(phases: list[_Phase]) -> Iterator[tuple[list[_Phase], list[int]]]:
    """Yield each group of evenly spaced `phases`, which one loop can cover, and its stride."""
    while phases:
        end, step = 1, [0, 0, 0]
        for before, after in itertools.pairwise(phases):
            difference = [b - a for a, b in zip(before.start_indices, after.start_indices)]
            if before[:2] != after[:2] or (end > 1 and difference != step):
                break
            end, step = end + 1, difference
        yield phases[:end], step
        phases = phases[end:]
