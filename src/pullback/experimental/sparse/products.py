"""Contractions and elementwise products that have a BCOO operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.tracing import Tracer
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import Shape
from pullback.experimental.sparse.base import BatchedSparse, JAXSparse, replace_data
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.duplicates import (
    compute_sort_order,
    ensure_unique,
    mark_first_occurrences,
    merge_duplicates,
)
from pullback.experimental.sparse.entries import (
    Entries,
    gather_at,
    join_entries,
    mask_values,
    sum_at,
    widen_index,
)
from pullback.experimental.sparse.layout import lower_layout
from pullback.experimental.sparse.shapes import broadcast_bcoo
from pullback.primitives.elementwise import convert, where
from pullback.primitives.shapes import broadcast_to, iota, reshape, transpose
from pullback.primitives.sparse import SparseMatvec
from pullback.transforms.jit import jit
from pullback.typing import ArrayLike

type Labels = tuple[int, ...]


@dataclass(frozen=True)
class Contraction:
    """A label for each axis of both operands and of the result, as in einsum."""

    lhs: Labels
    rhs: Labels
    out: Labels

    @staticmethod
    def from_dimension_numbers(numbers: Any, lhs_shape: Shape, rhs_shape: Shape) -> "Contraction":
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
        lhs_axes, rhs_axes = (*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch)
        are_valid = len(lhs_summed) == len(rhs_summed) and all(
            len(axes) == len(set(axes).intersection(range(len(shape))))
            for axes, shape in ((lhs_axes, lhs_shape), (rhs_axes, rhs_shape))
        )
        if not are_valid or take_items(lhs_shape, lhs_axes) != take_items(rhs_shape, rhs_axes):
            raise make_error(
                TypeError,
                f"dimension_numbers={numbers} must pair distinct axes of equal size, but the "
                f"operands have shapes {lhs_shape} and {rhs_shape}.",
            )
        lhs, shared = tuple(range(len(lhs_shape))), dict(zip(rhs_axes, lhs_axes))
        rhs = tuple(shared.get(axis, len(lhs) + axis) for axis in range(len(rhs_shape)))
        out = (*lhs_batch, *remove_items(lhs, lhs_axes), *remove_items(rhs, rhs_axes))
        return Contraction(lhs, rhs, out)

    def get_sizes(self, lhs_shape: Shape, rhs_shape: Shape) -> dict[int, int]:
        return dict(zip(self.lhs + self.rhs, lhs_shape + rhs_shape))


def permute_axes(x: Array, labels: Sequence[int], new_labels: Sequence[int]) -> Array:
    return transpose(x, [labels.index(label) for label in new_labels])


def promote_values(lhs: Any, rhs: Any, preferred_element_type: DTypeLike = None) -> list[Any]:
    """Convert both operands, sparse or dense, to `preferred_element_type` or their common dtype."""
    operands = [x if isinstance(x, JAXSparse) else jnp.asarray(x) for x in (lhs, rhs)]
    values = [x.data if isinstance(x, JAXSparse) else x for x in operands]
    dtype = jnp.result_type(*values if preferred_element_type is None else [preferred_element_type])
    return [
        replace_data(x, convert(data, dtype)) if isinstance(x, JAXSparse) else convert(data, dtype)
        for x, data in zip(operands, values)
    ]


def _multiply_blocks(
    x: Array, x_labels: Labels, y: Array, y_labels: Labels, out_labels: Labels, entry_ndim: int
) -> Array:
    """Contract the labelled trailing axes of `x` and `y`, for each entry."""
    if not x_labels:  # Unlike a contraction, a product fuses with the gather and the scatter.
        y = transpose(
            y, [*range(entry_ndim), *(entry_ndim + y_labels.index(k) for k in out_labels)]
        )
        return reshape(x, x.shape + (1,) * len(out_labels)) * y
    return jnp.einsum(x, [..., *x_labels], y, [..., *y_labels], [..., *out_labels])


def has_matvec_kernel(mat: BatchedSparse, labels: Contraction) -> bool:
    """Whether `SparseMatvec` supports the contraction of `mat` with a dense operand."""
    is_matvec = len(labels.rhs) == len(labels.out) == 1 and labels.rhs != labels.out
    is_matrix = mat.ndim == mat.n_sparse == 2 and mat.nse > 0 and mat.size > 0
    return is_matvec and is_matrix and mat.dtype in (dtypes.float32, dtypes.float64)


def _gather_multiply_scatter(lhs: BCOO, rhs: Array, labels: Contraction) -> Array:
    """Gather `rhs` at each entry of `lhs`, multiply, and sum the products into the result."""
    if has_matvec_kernel(lhs, labels):
        axis = labels.lhs.index(labels.out[0])
        rows, columns = (widen_index(lhs.indices[:, i]) for i in (axis, 1 - axis))
        return SparseMatvec(lhs.shape[axis], is_compressed=False)(lhs.data, rows, columns, rhs)
    entries, sizes = Entries.from_bcoo(lhs), labels.get_sizes(lhs.shape, rhs.shape)
    coordinates = dict(zip(labels.lhs, entries.list_all_coordinates()))

    def split_labels(labels: Labels) -> tuple[Labels, Labels]:
        indexed = tuple(label for label in labels if label in coordinates)
        return indexed, tuple(label for label in labels if label not in coordinates)

    rhs_indexed, rhs_block = split_labels(labels.rhs)
    out_indexed, out_block = split_labels(labels.out)
    rhs = permute_axes(rhs, labels.rhs, rhs_indexed + rhs_block)
    blocks = gather_at(rhs, [coordinates[label] for label in rhs_indexed], entries.shape)
    products = _multiply_blocks(
        lhs.data, split_labels(labels.lhs)[1], blocks, rhs_block, out_block, len(entries.shape)
    )
    result = sum_at(
        mask_values(entries.is_stored, products),
        [coordinates[label] for label in out_indexed],
        tuple(sizes[label] for label in out_indexed + out_block),
    )
    return permute_axes(result, out_indexed + out_block, labels.out)


_contract_sparse_dense = jit(_gather_multiply_scatter, static_argnums=2)


def _select_axes(entries: Entries, axes: Sequence[int]) -> Entries:
    coordinates, sizes = (
        take_items(entries.coordinates, axes),
        take_items(entries.sparse_shape, axes),
    )
    return replace(entries, coordinates=coordinates, sparse_shape=sizes)


def _match_entries(lhs: Entries, rhs: Entries, max_count: int) -> tuple[Array, Array, Array]:
    """Return the indices of the pairs of entries with equal coordinates, and which pairs exist.

    This is a sort-merge join. It returns `max_count` pairs if the coordinates are traced.
    """
    both = join_entries([rhs, lhs])
    order = compute_sort_order(both)  # It is stable, so each run starts with the entries of `rhs`.
    both, is_rhs, positions = both.take(order), order < rhs.shape[0], iota(order.size)
    run_starts = lax.cummax(where(mark_first_occurrences(both), positions, 0))
    rhs_counts = jnp.cumsum(is_rhs, dtype=dtypes.int32) - convert(is_rhs, dtypes.int32)
    match_counts = where(both.is_stored & ~is_rhs, rhs_counts - rhs_counts[run_starts], 0)
    ends = jnp.cumsum(match_counts, dtype=dtypes.int32)
    if isinstance(ends, Tracer):
        count = max_count
    else:
        count = int(np.asarray(match_counts).sum(dtype=np.int64))
    if count >= 2**31:
        message = f"The product of two sparse arrays requires {count} entries, more than 2**31."
        raise make_error(OverflowError, message, fix="Compute it outside jit, or in blocks.")
    pairs = iota(count)
    sources = jnp.minimum(jnp.searchsorted(ends, pairs, side="right"), order.size - 1)
    partners = (run_starts + match_counts - ends)[sources] + pairs
    return order[sources] - rhs.shape[0], gather_at(order, [partners], (count,)), pairs < ends[-1]


def _contract_sparse_sparse(lhs: BCOO, rhs: BCOO, labels: Contraction) -> BCOO:
    sizes = labels.get_sizes(lhs.shape, rhs.shape)
    shape = tuple(sizes[label] for label in labels.out)
    x, y = (Entries.from_bcoo(ensure_unique(lower_layout(mat, 0, 0))) for mat in (lhs, rhs))
    x, y = (entries if entries.shape[0] else entries.compact(1) for entries in (x, y))
    shared = [label for label in labels.lhs if label in labels.rhs]
    x_axes, y_axes = ([side.index(label) for label in shared] for side in (labels.lhs, labels.rhs))
    # With unique indices, an entry has at most one match per index of the other's free axes.
    max_count = min(
        x.shape[0] * min(y.shape[0], math.prod(remove_items(rhs.shape, y_axes))),
        y.shape[0] * math.prod(remove_items(lhs.shape, x_axes)),
    )
    x_order, y_order, exists = _match_entries(
        _select_axes(x, x_axes), _select_axes(y, y_axes), max_count
    )
    x, y = x.take(x_order), y.take(y_order)
    coordinates = dict(zip(labels.lhs + labels.rhs, [*x.coordinates, *y.coordinates]))
    out_coordinates = [coordinates[label] for label in labels.out]
    products = Entries(x.data * y.data, out_coordinates, exists, shape, x.index_dtype)
    nse = min(max_count, math.prod(shape)) if isinstance(exists, Tracer) else None
    return merge_duplicates(products, nse).to_bcoo(True, True)


def contract_operands(lhs: Any, rhs: Any, labels: Contraction) -> Any:
    """Contract two operands of one dtype, of which at least one is a BCOO array."""
    if not isinstance(lhs, BCOO):
        return _contract_sparse_dense(rhs, lhs, Contraction(labels.rhs, labels.lhs, labels.out))
    if isinstance(rhs, BCOO):
        return _contract_sparse_sparse(lhs, rhs, labels)
    return _contract_sparse_dense(lhs, rhs, labels)


def bcoo_dot_general(
    lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any = None,
    preferred_element_type: DTypeLike = None, out_sharding: Any = None,
) -> Any:  # fmt: skip
    """The sparse counterpart of `lax.dot_general`. The result is BCOO if both operands are."""
    lhs, rhs = promote_values(lhs, rhs, preferred_element_type)
    if not isinstance(lhs, JAXSparse) and not isinstance(rhs, JAXSparse):
        return lax.dot_general(lhs, rhs, dimension_numbers, precision)
    lhs, rhs = (x.to_bcoo() if isinstance(x, JAXSparse) else x for x in (lhs, rhs))
    labels = Contraction.from_dimension_numbers(dimension_numbers, lhs.shape, rhs.shape)
    return contract_operands(lhs, rhs, labels)


def bcoo_dot_general_sampled(
    A: ArrayLike, B: ArrayLike, indices: ArrayLike, *, dimension_numbers: Any
) -> Array:
    """The elements of `lax.dot_general(A, B)` at the BCOO `indices`, without computing others."""
    (x, y), indices = promote_values(A, B), jnp.asarray(indices)
    labels = Contraction.from_dimension_numbers(dimension_numbers, x.shape, y.shape)
    sizes, indexed_count = labels.get_sizes(x.shape, y.shape), indices.ndim - 2 + indices.shape[-1]
    shape = tuple(sizes[label] for label in labels.out)
    data = jnp.zeros(indices.shape[:-1] + shape[indexed_count:], bool)
    entries = Entries.from_bcoo(BCOO((data, indices), shape=shape))
    coordinates = dict(zip(labels.out, entries.list_all_coordinates()))
    operands: list[Any] = []
    for operand, operand_labels in ((x, labels.lhs), (y, labels.rhs)):
        indexed = [label for label in operand_labels if label in coordinates]
        block = tuple(label for label in operand_labels if label not in coordinates)
        operand = permute_axes(operand, operand_labels, [*indexed, *block])
        operands += gather_at(operand, [coordinates[k] for k in indexed], entries.shape), block
    products = _multiply_blocks(*operands, labels.out[indexed_count:], len(entries.shape))  # type: ignore[call-arg]
    return mask_values(entries.is_stored, products)


def extract_broadcast(entries: Entries, x: Array) -> Array:
    """Return the elements of `x` at `entries`. `x` broadcasts to the shape of their array."""
    coordinates = entries.list_all_coordinates()
    count = len(coordinates)
    shape = (1,) * (count + len(entries.dense_shape) - x.ndim) + x.shape
    axes = [axis for axis in range(count) if shape[axis] != 1]
    x = reshape(x, take_items(shape, axes) + shape[count:])
    return broadcast_to(
        gather_at(x, take_items(coordinates, axes), entries.shape), entries.data.shape
    )


def bcoo_multiply_dense(sp_mat: BCOO, v: ArrayLike) -> Array:
    """The `data` of the elementwise product of `sp_mat` and the dense `v`, at `sp_mat.indices`."""
    x, entries = jnp.asarray(v), Entries.from_bcoo(sp_mat)
    if jnp.broadcast_shapes(sp_mat.shape, x.shape) != sp_mat.shape:
        raise make_error(ValueError, f"`v` of shape {x.shape} does not broadcast to {sp_mat}.")
    return mask_values(entries.is_stored, sp_mat.data * extract_broadcast(entries, x))


def bcoo_multiply_sparse(lhs: BCOO, rhs: BCOO) -> BCOO:
    """The elementwise product of two BCOO arrays, which broadcast by NumPy's rules."""
    shape = jnp.broadcast_shapes(lhs.shape, rhs.shape)
    axes = tuple(range(len(shape)))
    lhs, rhs = (broadcast_bcoo(x, shape) for x in promote_values(lhs, rhs))
    return _contract_sparse_sparse(lhs, rhs, Contraction(axes, axes, axes))
