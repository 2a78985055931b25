"""Ragged (grouped) and block-scaled matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import as_integers, format_shape
from pullback.eager.trace_cache import StaticArgument
from pullback.lax.operands import describe_argument, parse_distinct_axes, require_dtype_kind
from pullback.lax.precision import PrecisionLike
from pullback.lax.products import DotDimensionNumbers, dot_general
from pullback.lax.shapes import broadcast_in_dim
from pullback.primitives.arithmetic import div, maximum, minimum
from pullback.primitives.elementwise import convert, scalar_like, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import Cumulative, reduce
from pullback.primitives.shapes import expand_dims, iota, move_axis, reshape, zeros
from pullback.transforms.jit import jit

__all__ = ["RaggedDotDimensionNumbers", "ragged_dot", "ragged_dot_general", "scaled_dot"]


@dataclass(frozen=True)
class RaggedDotDimensionNumbers(StaticArgument):
    """The axes of a `dot_general`, the ragged axis of `lhs`, and the group axis of `rhs`."""

    dot_dimension_numbers: DotDimensionNumbers
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]

    def __post_init__(self) -> None:
        """Convert lists to tuples, so that the instance is hashable and can be a static
        argument.
        """
        pairs = tuple(tuple(map(as_integers, pair)) for pair in self.dot_dimension_numbers)
        fields = pairs, as_integers(self.lhs_ragged_dimensions), tuple(self.rhs_group_dimensions)
        vars(self).update(zip(vars(self), fields))


_RAGGED_DOT_DIM_NUMBERS = RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_MIN_TILED_GROUPS = 4


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    group_offset: None = None,
    out_sharding: Any = None,
) -> Array:
    """Multiply each group of consecutive rows of `lhs`, of `group_sizes`, by its matrix in `rhs`.

    It costs about 1.5 dense products, regardless of the number of groups.
    """
    return ragged_dot_general(
        lhs,
        rhs,
        group_sizes,
        _RAGGED_DOT_DIM_NUMBERS,
        precision,
        preferred_element_type,
        group_offset,
    )


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: RaggedDotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    group_offset: None = None,
    out_sharding: Any = None,
) -> Array:
    """`dot_general`, where one axis of `lhs` is partitioned into groups of `group_sizes`.

    If that axis is contracted, the result has a leading axis with each group's sum. If it is a free
    axis, each group is multiplied by its entry of `rhs`. Except with the dimension numbers of
    `ragged_dot`, it costs one dense product per group.
    """
    function_name, dim_numbers = "ragged_dot_general", ragged_dot_dimension_numbers
    x, sizes = (
        as_array(lhs, f"lax.{function_name}"),
        require_dtype_kind(function_name, group_sizes, "iu", "integer group_sizes"),
    )
    (contracted, rhs_contracted), (batch, rhs_batch) = dim_numbers.dot_dimension_numbers
    axes = parse_distinct_axes(
        function_name, "lhs_ragged_dimensions", dim_numbers.lhs_ragged_dimensions, x.ndim
    )
    if group_offset is not None:
        raise make_error(
            NotImplementedError, "group_offset is for groups that span several devices."
        )
    free_axes = remove_items(range(x.ndim), [*contracted, *batch])
    if len(axes) != 1 or len(dim_numbers.rhs_group_dimensions) != (axes[0] in free_axes):
        message = "needs one ragged axis, and a group axis in rhs only if that one is unpaired"
        raise make_error(TypeError, f"lax.{function_name} {message}, but got {dim_numbers}.")
    (ragged_axis,) = axes
    if ragged_axis in batch:
        return dot_general(
            x, rhs, dim_numbers.dot_dimension_numbers, precision, preferred_element_type
        )

    peer_axes = list(free_axes if ragged_axis in free_axes else contracted)
    outer_axes = [*batch, *peer_axes[: peer_axes.index(ragged_axis)]] if sizes.ndim > 1 else []
    if not sizes.ndim or sizes.shape[:-1] != take_items(x.shape, outer_axes):
        message = (
            f"lax.{function_name} needs a vector of group sizes, or one for each of the axes "
            f"{outer_axes}."
        )
        raise make_error(
            TypeError,
            message,
            describe_argument(lhs, "lhs"),
            describe_argument(group_sizes, "group_sizes"),
        )
    sizes, y = convert(sizes, dtypes.int32), as_array(rhs, f"lax.{function_name}")
    ends = Cumulative("add", sizes.ndim - 1)(sizes)
    is_ragged_dot = dim_numbers == _RAGGED_DOT_DIM_NUMBERS and (x.ndim, y.shape[:-1]) == (
        2,
        (*sizes.shape, x.shape[-1]),
    )
    if is_ragged_dot and len(y) >= _MIN_TILED_GROUPS and x.size and y.size:
        return _compute_tiled_ragged_dot(
            x, y, ends - sizes, ends, precision, preferred_element_type
        )
    # Add a trailing group axis to `lhs`, and zero the elements outside each group.
    shape = (*x.shape, sizes.shape[-1])
    starts, ends = (broadcast_in_dim(b, shape, [*outer_axes, x.ndim]) for b in (ends - sizes, ends))
    position = iota(x.shape[ragged_axis], ragged_axis, x.ndim + 1)
    masked_lhs = where((starts <= position) & (position < ends), reshape(x, (*x.shape, 1)), 0)
    if ragged_axis in free_axes:
        contracted, rhs_contracted = (
            [x.ndim, *contracted],
            [*dim_numbers.rhs_group_dimensions, *rhs_contracted],
        )
    pairs = (contracted, rhs_contracted), (batch, rhs_batch)
    result = dot_general(masked_lhs, rhs, pairs, precision, preferred_element_type)
    return result if ragged_axis in free_axes else move_axis(result, len(batch) + len(free_axes), 0)


def _compute_tiled_ragged_dot(
    x: Array, matrices: Array, starts: Array, ends: Array, *dot_options: Any
) -> Array:
    """Pad each group of rows of `x` to whole tiles, and multiply each tile by its group's
    matrix.
    """
    group, row_indices = _assign_rows_to_tiles(
        starts, minimum(ends, scalar_like(ends, len(x))), len(x)
    )
    rows = Gather((0,), (1, x.shape[1]))(x, row_indices)
    rows = where(
        expand_dims(row_indices, [2]) >= 0, reshape(rows, (*row_indices.shape, x.shape[1])), 0
    )
    tile_matrices = Gather((0,), (1, *matrices.shape[1:]))(matrices, group)
    products = dot_general(rows, tile_matrices, (([2], [2]), ([0], [0])), *dot_options)
    result = zeros(products.aval.with_shape((len(x), matrices.shape[2])))
    return Scatter("add", (0,))(result, products, row_indices)


def _assign_rows_to_tiles(starts: Array, ends: Array, row_count: int) -> tuple[Array, Array]:
    """Return the group index and the row indices of each tile. Padding rows have index -1."""
    tile_height = -(-row_count // (2 * len(starts)))
    tile_counts = div(
        maximum(ends - starts, scalar_like(ends, 0)) + (tile_height - 1),
        scalar_like(ends, tile_height),
    )
    tile_ends, gather = Cumulative("add", 0)(tile_counts), Gather((0,), (1,))
    tiles = iota(min(row_count, row_count // tile_height + len(starts)), 0, 2)
    group = reduce("add", convert(tiles >= tile_ends, dtypes.int32), [1])
    group = minimum(group, scalar_like(group, len(starts) - 1))
    first_row = (
        gather(starts, group) + (tiles - gather(tile_ends - tile_counts, group)) * tile_height
    )
    return group, where(
        first_row + iota(tile_height) < gather(ends, group), first_row + iota(tile_height), -1
    )


def _scale_operand(operand: ArrayLike, scale: ArrayLike | None) -> Array:
    x = convert(as_array(operand, "lax.scaled_dot"), dtypes.bfloat16())
    if scale is None:
        return x
    factors = convert(as_array(scale, "lax.scaled_dot"), x.dtype)
    if factors.ndim != x.ndim or any(not n or size % n for size, n in zip(x.shape, factors.shape)):
        message = f"lax.scaled_dot needs scales that cut {format_shape(x.shape)} into equal blocks."
        raise make_error(
            TypeError,
            message,
            describe_argument(operand, "an operand"),
            describe_argument(scale, "scales"),
        )
    scaled: Array = _multiply_by_block_scales(x, factors)
    return scaled


@jit  # NumPy is slow at 16-bit floats, and the product will be compiled in any case.
def _multiply_by_block_scales(x: Array, factors: Array) -> Array:
    blocks = [count for size, n in zip(x.shape, factors.shape) for count in (n, size // n)]
    factors = broadcast_in_dim(factors, blocks, range(0, len(blocks), 2))
    return x * reshape(factors, x.shape)


def scaled_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    lhs_scale: ArrayLike | None = None,
    rhs_scale: ArrayLike | None = None,
    dimension_numbers: DotDimensionNumbers | None = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`dot_general` in bfloat16, with each block of an operand multiplied by its scale first."""
    x, y = _scale_operand(lhs, lhs_scale), _scale_operand(rhs, rhs_scale)
    batch = range(x.ndim - 2)
    numbers = dimension_numbers or (([x.ndim - 1], [y.ndim - 2]), (batch, batch))
    return dot_general(x, y, numbers, None, preferred_element_type)
