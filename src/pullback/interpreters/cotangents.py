"""Cotangents with masks, which keep the untaken branch of a `where` out of a gradient.

A cotangent of zero times an infinite or NaN derivative is NaN. A mask records which elements are
zero because of a `where`, so that they are zeroed again after each multiplication.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import record
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.primitives.elementwise import accumulate, convert, scalar_like, select
from pullback.primitives.masks import masking_select


@record
class Condition:
    """A boolean `array` that broadcasts to a cotangent, which is zero where it is false."""

    array: Array
    is_local: bool = False
    """Whether it propagates through elementwise primitives only."""
    negated: Array | None = None
    """The array of which `array` is the negation, if that is known."""


type Mask = tuple[Condition, ...]
"""A conjunction. Its conditions stay separate so that one on rows keeps its shape."""


class Cotangent(NamedTuple):
    """`value` where `mask` holds, and zero elsewhere."""

    value: Array
    mask: Mask = ()
    is_zeroed: bool = False
    """Whether `value` is already zero where `mask` does not hold."""

    def apply_mask(self) -> Array:
        if self.is_zeroed or not self.mask:
            return self.value
        primitive = masking_select if drop_local_conditions(self.mask) else select
        return primitive(evaluate_mask(self.mask), self.value, scalar_like(self.value, 0))

    def convert_to(self, aval: ArrayType) -> "Cotangent":
        """This cotangent in the dtype of `aval`."""
        return self._replace(value=match_dtype(self.value, aval))


def match_dtype(x: Array, aval: ArrayType) -> Array:
    """Return `x` in the dtype of `aval`. If it already has that dtype, it keeps its weak type."""
    return x if x.aval.dtype == aval.dtype else convert(x, aval.dtype, aval.weak_type)


def get_accumulator_type(aval: ArrayType) -> ArrayType:
    """Return the type in which cotangents of type `aval` are summed: float32 for 16-bit floats."""
    return aval.with_dtype(dtypes.float32) if dtypes.is_half(aval.dtype) else aval


def add_cotangents(a: Cotangent, b: Cotangent) -> Cotangent:
    """Return the sum of `a` and `b`, in their accumulator type."""
    if dtypes.is_half(b.value.aval.dtype):
        a, b = (ct.convert_to(get_accumulator_type(b.value.aval)) for ct in (a, b))
    if len(a.mask) == len(b.mask) and all(map(_is_same_condition, a.mask, b.mask)):
        return Cotangent(accumulate(a.value, b.value), a.mask, a.is_zeroed and b.is_zeroed)
    return Cotangent(accumulate(a.apply_mask(), b.apply_mask()), _unite_masks(a.mask, b.mask), True)


def round_cotangent(ct: Cotangent | None, aval: ArrayType) -> Cotangent | None:
    """Return the finished sum `ct` in the dtype of `aval`, if it was accumulated in a wider one."""
    if ct is None or ct.value.aval is aval or not dtypes.is_half(aval.dtype):
        return ct
    return ct.convert_to(aval)


def _is_same_condition(a: Condition, b: Condition) -> bool:
    return a.array is b.array and a.is_local == b.is_local


def evaluate_mask(mask: Sequence[Condition]) -> Array:
    return functools.reduce(operator.and_, [condition.array for condition in mask])


def drop_local_conditions(mask: Mask) -> Mask:
    return tuple(condition for condition in mask if not condition.is_local)


def merge_conditions(mask: Mask) -> Mask:
    """Return `mask` with one condition for each shape and locality, which bounds its length."""
    groups: dict[tuple[Shape, bool], list[Condition]] = {}
    for condition in mask:
        groups.setdefault((condition.array.shape, condition.is_local), []).append(condition)
    return tuple(
        group[0] if len(group) == 1 else Condition(evaluate_mask(group), is_local)
        for (_, is_local), group in groups.items()
    )


def list_projection_shapes(mask: Mask) -> list[Shape]:
    """Return the distinct shapes of the conditions of `mask`, and that of their conjunction."""
    shapes = [condition.array.shape for condition in mask]
    joint_shape = broadcast_shapes(*shapes)
    assert joint_shape is not None
    return list(dict.fromkeys([*shapes, joint_shape]))


def project_mask(mask: Mask, shape: Shape) -> Mask:
    """Return the conditions of `mask` that broadcast to `shape`."""
    return tuple(c for c in mask if broadcast_shapes(c.array.shape, shape) == shape)


def _unite_masks(a: Mask, b: Mask) -> Mask:
    """Return the disjunction of `a` and `b`. It is empty, so always true, for two branches of a
    select.
    """
    common = tuple(c for c in a if any(c.array is other.array for other in b))
    a, b = (tuple(c for c in m if all(c.array is not x.array for x in common)) for m in (a, b))
    if not a or not b:
        return common
    if len(a) == len(b) == 1 and (a[0].negated is b[0].array or b[0].negated is a[0].array):
        return common
    united = []
    if any(condition.is_local for condition in a + b):
        united.append(Condition(evaluate_mask(a) | evaluate_mask(b), is_local=True))
    a, b = drop_local_conditions(a), drop_local_conditions(b)
    for shape in list_projection_shapes(a + b) if a and b else ():
        if (left := project_mask(a, shape)) and (right := project_mask(b, shape)):
            united.append(Condition(evaluate_mask(left) | evaluate_mask(right)))
    return merge_conditions((*common, *united))
