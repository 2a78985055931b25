"""CUDA-specific graph rewrites, applied in addition to the target-independent ones."""

from typing import Any

from pullback.backends.cuda import tuning
from pullback.compiler.rewrites import reductions
from pullback.compiler.rewrites.driver import Rules
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import PlatformSpecific, Primitive
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType
from pullback.expr import scalar_ops
from pullback.primitives import sorting
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.reductions import COMBINERS, Cumulative, shift_along_axis
from pullback.primitives.shapes import full, reshape
from pullback.primitives.slices import concatenate, take_range
from pullback.primitives.sorting import Argsort, Sort, take_along

early_rules = Rules()


@frozen
class Order(Primitive):
    """The stable argsort of signed integers along `axis`."""

    axis: int

    def abstract_eval(self, keys: ArrayType) -> ArrayType:
        return ArrayType(keys.shape, dtypes.int32)


@early_rules.register(PlatformSpecific)
def decompose_for_cuda(op: PlatformSpecific, *args: Array) -> Any:
    return op.expand_for("cuda", *args)


@early_rules.register(Argsort)
def decompose_argsort(op: Argsort, *keys: Array) -> Array | None:
    """Sort stably by each key in turn, least significant first. Bit-exact."""
    if sorting.uses_pairwise_sort(keys[0].shape[op.axis], len(keys)):
        return None
    order = None
    for key in reversed(keys):
        key = sorting.to_signed_keys(key if order is None else take_along(key, order, op.axis))
        permutation = Order(op.axis)(~key if op.descending else key)
        order = permutation if order is None else take_along(order, permutation, op.axis)
    assert order is not None
    return take_range(order, op.axis, range(op.count))


@early_rules.register(Sort)
def decompose_sort(op: Sort, x: Array) -> Array:
    return take_along(x, sorting.argsort([x], op.axis), op.axis)


@early_rules.register(Cumulative)
def split_prefix_scan(op: Cumulative, x: Array) -> Array | None:
    """Scan each chunk in one thread, then combine with a scan of chunk totals. Changes rounding."""
    axis, size = op.axis, x.shape[op.axis]
    if (
        size <= 4 * tuning.SCAN_CHUNK_ELEMENTS
        or not x.size
        or x.dtype.kind == "c"
        or dtypes.is_half(x.dtype)
    ):
        return None
    identity = scalar_ops.get_identity(op.op, x.dtype)
    padding = full(
        x.aval.with_shape(replace_item(x.shape, axis, -size % tuning.SCAN_CHUNK_ELEMENTS)), identity
    )
    padded = concatenate([x, padding], axis)
    chunks = reshape(
        padded,
        (
            *x.shape[:axis],
            -(-size // tuning.SCAN_CHUNK_ELEMENTS),
            tuning.SCAN_CHUNK_ELEMENTS,
            *x.shape[axis + 1 :],
        ),
    )
    chunk_scans = Cumulative(op.op, axis + 1, op.reverse)(chunks)
    totals = take_range(
        chunk_scans,
        axis + 1,
        range(1)
        if op.reverse
        else range(tuning.SCAN_CHUNK_ELEMENTS - 1, tuning.SCAN_CHUNK_ELEMENTS),
    )
    prefixes = shift_along_axis(op(totals), axis, 1, op.reverse, identity)
    return take_range(
        reshape(COMBINERS[op.op](prefixes, chunk_scans), padded.shape), axis, range(size)
    )


late_rules = Rules()
# `thread_binding` splits long sums.
late_rules.register(Contract)(reductions.decompose_contraction)
late_rules.register(Check)(reductions.reduce_check_to_scalar)
