"""The Winograd F(2, 3) transforms of an image patch `d`, a filter `g` and their products `m`.

    m0 = (d0 - d2) * g0      m1 = (d1 + d2) * (g0 + g1 + g2) / 2      y0 = m0 + m1 + m2
    m3 = (d1 - d3) * g2      m2 = (d2 - d1) * (g0 - g1 + g2) / 2      y1 = m1 - m2 - m3

Larger patches would save more products. But here each output reads only the inputs of its own
window, so a NaN or a huge number spreads no further than it must, and the one constant is exact.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from pullback.expr import scalar_ops
from pullback.expr.nodes import Expr

PatchIndex = tuple[int, ...]
Patch = dict[PatchIndex, Expr]
TAP_COUNT, POINT_COUNT, OUTPUT_COUNT = 3, 4, 2
_add, _sub, _mul = (functools.partial(scalar_ops.apply, op) for op in ("add", "sub", "mul"))


class Transform(NamedTuple):
    """A linear transform of `size` elements along one axis."""

    size: int
    transform_1d: Callable[..., list[Expr]]

    def apply_to_patch(self, axis_count: int, get_element: Callable[[PatchIndex], Expr]) -> Patch:
        """Apply the transform along each of the `axis_count` axes of a patch."""
        patch = {p: get_element(p) for p in itertools.product(range(self.size), repeat=axis_count)}
        for _ in range(axis_count):  # Each pass takes the last axis, and puts its results first.
            lines = dict.fromkeys(patch_index[:-1] for patch_index in patch)
            patch = {
                (n, *line): value
                for line in lines
                for n, value in enumerate(
                    self.transform_1d(*[patch[*line, i] for i in range(self.size)])
                )
            }
        return patch


def _transform_image(d0: Expr, d1: Expr, d2: Expr, d3: Expr) -> list[Expr]:
    return [_sub(d0, d2), _add(d1, d2), _sub(d2, d1), _sub(d1, d3)]


def _transform_filter(g0: Expr, g1: Expr, g2: Expr) -> list[Expr]:
    outer_sum, half = _add(g0, g2), scalar_ops.constant(0.5, g0.dtype)
    return [g0, _mul(_add(outer_sum, g1), half), _mul(_sub(outer_sum, g1), half), g2]


def _transform_output(m0: Expr, m1: Expr, m2: Expr, m3: Expr) -> list[Expr]:
    return [_add(_add(m0, m1), m2), _sub(_sub(m1, m2), m3)]


IMAGE_TRANSFORM, FILTER_TRANSFORM, OUTPUT_TRANSFORM = (
    Transform(POINT_COUNT, _transform_image),
    Transform(TAP_COUNT, _transform_filter),
    Transform(POINT_COUNT, _transform_output),
)
