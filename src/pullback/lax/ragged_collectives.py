"""A collective that exchanges slices of different lengths."""

from collections.abc import Hashable

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import int32
from pullback.core.errors import make_error
from pullback.lax.collectives import Groups, all_gather, all_to_all
from pullback.primitives.elementwise import convert, where
from pullback.primitives.indexing import Gather
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import iota, reshape

__all__ = ["ragged_all_to_all"]


def ragged_all_to_all(
    operand: ArrayLike, output: ArrayLike, input_offsets: ArrayLike, send_sizes: ArrayLike,
    output_offsets: ArrayLike, recv_sizes: ArrayLike, *, axis_name: Hashable,
    axis_index_groups: Groups = None,
) -> Array:  # fmt: skip
    """Send slices of the rows of `operand`, and return `output` with the received slices written.

    Slice `i` has `send_sizes[i]` rows from `input_offsets[i]`, and is written at
    `output_offsets[i]` in its receiver. The slices are divided evenly among the receivers, in
    order. Each participant receives all of every `operand`, and selects its own slices.
    """
    operand, output = as_array(operand), as_array(output)
    vectors = list(map(as_array, (input_offsets, send_sizes, output_offsets, recv_sizes)))
    if any(v.ndim != 1 or v.shape != vectors[0].shape or v.dtype.kind not in "iu" for v in vectors):
        message = "ragged_all_to_all needs offsets and sizes that are integer vectors of one length"
        raise make_error(ValueError, f"{message}, but got {[v.aval for v in vectors]}.")
    source_offsets, sizes, target_offsets = (
        reshape(
            all_to_all(
                convert(v, int32), axis_name, 0, 0, tiled=True, axis_index_groups=axis_index_groups
            ),
            (v.size, 1),
        )
        for v in vectors[:3]
    )
    all_rows = all_gather(operand, axis_name, tiled=True, axis_index_groups=axis_index_groups)
    slices_per_sender = len(sizes) * len(operand) // len(all_rows)
    sender_offsets = iota(len(sizes), 0, 2) // slices_per_sender * len(operand)
    offsets_in_slice = iota(len(output), 1, 2) - target_offsets
    is_in_slice = (offsets_in_slice >= 0) & (offsets_in_slice < sizes)
    candidates = where(is_in_slice, sender_offsets + source_offsets + offsets_in_slice, -1)
    row_indices = reduce("max", candidates, (0,))
    rows = Gather((0,), (1, *output.shape[1:]))(all_rows, where(row_indices < 0, 0, row_indices))
    is_received = reshape(row_indices >= 0, (len(output),) + (1,) * (output.ndim - 1))
    return where(is_received, reshape(rows, output.shape), output)
