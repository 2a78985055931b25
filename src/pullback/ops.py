"""Reductions over segments: the rows of an array that share an identifier."""

from collections.abc import Callable
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import ConcretizationTypeError, describe_operand, make_error
from pullback.core.metadata import set_metadata
from pullback.core.settings import active
from pullback.core.tracing import Tracer
from pullback.core.types import ArrayType, as_integer, broadcast_shapes
from pullback.eager import trace_cache
from pullback.expr import scalar_ops
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Scatter
from pullback.primitives.shapes import broadcast_to, full, reshape

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]

_MODES = ("clip", "drop", "fill", "fill_or_drop", "promise_in_bounds", "one_hot")


def _get_segment_count(name: str, ids: Array, num_segments: Any) -> int:
    """Return the number of segments. It determines the result's shape, so it must be static."""
    if isinstance(source := ids if num_segments is None else num_segments, Tracer):
        message = f"{name} needs to know the number of segments while tracing."
        fix = "Pass a Python integer as num_segments."
        raise make_error(
            ConcretizationTypeError, message, describe_operand(source, "the array"), fix=fix
        )
    if num_segments is None:
        values = ids.concretize(ConcretizationTypeError, "count")
        return max(int(values.max()) + 1, 0) if ids.size else 0
    if (count := as_integer(num_segments)) < 0:
        raise make_error(ValueError, f"num_segments cannot be negative, but got {count}.")
    return count


def _apply_bounds_mode(ids: Array, count: int, mode: Any) -> Array:
    """Clip or check out-of-range `ids` according to `mode`. The scatter drops any that remain."""
    ids = convert(ids, dtypes.int32) if ids.dtype.itemsize < 4 else ids
    if mode is None:
        if not active.settings.check_bounds:
            return ids
        message = f"Segment {{}} is out of range for {count} segments."
        fix = "Raise num_segments, or pass mode='drop' to leave such rows out."
        return check_value(
            ids, (ids < 0) | (ids >= count), ids, error_type=IndexError, message=message, fix=fix
        )
    if (mode_name := str(getattr(mode, "name", mode)).lower()) not in _MODES:
        raise make_error(ValueError, f"Unknown mode {mode!r}.", fix="Use 'drop' or 'clip'.")
    if mode_name == "clip" and count:
        return where(ids < 0, 0, where(ids >= count, count - 1, ids))
    return ids


def _make_segment_reduction(name: str, op: str, reduction_name: str) -> Callable[..., Array]:
    def reduce_segments(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        x, ids = as_array(data, name), as_array(segment_ids, name)
        operands = [(data, "the data"), (segment_ids, "the identifiers")]
        if dtypes.get_kind(ids.dtype) not in "iu":
            message = f"{name} needs integer identifiers."
            raise make_error(
                TypeError,
                message,
                describe_operand(*operands[1]),
                fix="Convert them with .astype(int).",
            )
        if x.dtype == dtypes.bool_ and op in ("add", "mul"):
            fix = "Convert it with .astype(int), or use segment_max for `any`."
            raise make_error(
                TypeError, f"{name} needs numbers.", describe_operand(x, "the data"), fix=fix
            )
        row_shape = x.shape[1:]
        if broadcast_shapes(x.shape, ids.shape + row_shape) != ids.shape + row_shape:
            message = f"{name} needs one identifier for each row of the data."
            raise make_error(
                ValueError, message, *[describe_operand(as_array(a), role) for a, role in operands]
            )
        count = _get_segment_count(name, ids, num_segments)
        initial = full(
            ArrayType((count, *row_shape), x.dtype), scalar_ops.get_identity(op, x.dtype)
        )
        windows = reshape(broadcast_to(x, ids.shape + row_shape), (*ids.shape, 1, *row_shape))
        return Scatter(op, (0,))(initial, windows, _apply_bounds_mode(ids, count, mode))

    doc = f"""Return the {reduction_name} of each segment of `data`.

    `segment_ids` gives the segment of each row.

    With no `mode`, an identifier out of range raises; under `import jax` its row is dropped.
    """
    return set_metadata(reduce_segments, name, doc)


segment_sum = _make_segment_reduction("segment_sum", "add", "sum")
segment_prod = _make_segment_reduction("segment_prod", "mul", "product")
segment_max = _make_segment_reduction("segment_max", "max", "maximum")
segment_min = _make_segment_reduction("segment_min", "min", "minimum")

trace_cache.cache_module_traces(__name__)
