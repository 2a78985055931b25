"""Lowering of a Winograd plan to tiled loop kernels around a batched matrix product.

The image is first copied to a padded, channels-last layout, so that the transforms vectorize over
channels. The operand that all tiles share is transformed once. Each tile transforms its slice of
the other operand, multiplies, and applies the output transform, all within the cache.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.backends.cpu.contraction.packed_layout import make_padded_buffer
from pullback.backends.cpu.contraction.schedule import Sizes
from pullback.backends.cpu.contraction.winograd.formulas import (
    FILTER_TRANSFORM,
    IMAGE_TRANSFORM,
    OUTPUT_TRANSFORM,
    PatchIndex,
    Transform,
)
from pullback.backends.cpu.contraction.winograd.plans import IterVars, Plan, estimate_load_imbalance
from pullback.compiler.stages import ir
from pullback.compiler.stages.ir import (
    Block,
    Buffer,
    Contraction,
    LoopKernel,
    Store,
    TileView,
    Tiling,
)
from pullback.compiler.tiles import TileSpec
from pullback.core.tuples import replace_item
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, Indices, IterVar, Load
from pullback.primitives.contraction import Contract

Position = Mapping[IterVar, AffineExpr]
MatrixAxes = tuple[IterVars, IterVars, IterVars]
"""The iteration variables that form a matrix's group, row and column indices."""


class _IndexedBuffer(NamedTuple):
    """A buffer and its indices in terms of the loop nest's iteration variables."""

    buffer: Buffer
    indices: Indices

    def substitute_indices(self, position: Position) -> Indices:
        return tuple(scalar_ops.substitute(self.indices, position))

    def make_tile_view(
        self, iter_var: IterVar, size: int, extent: int
    ) -> tuple[TileView, "_IndexedBuffer"]:
        """Return a view that covers `size` of the `extent` values of `iter_var`."""
        buffer, shape, window = self.buffer, self.buffer.shape, None
        for axis, index in enumerate(self.indices):
            if step := index_ops.get_stride(index, iter_var):
                shape = replace_item(shape, axis, shape[axis] - step * (extent - size))
                window = TileSpec(axis, step * size, step * extent)
        tile_buffer = Buffer(shape, buffer.dtype, buffer.strides)
        return TileView(tile_buffer, buffer, window), _IndexedBuffer(tile_buffer, self.indices)


def build_stages(plan: Plan, stores: tuple[Store, ...], vector_width: int, parallel: bool) -> Block:
    """Return the stages that compute `stores`, which are indexed by `plan.spatial_axes`."""
    return _StageBuilder(plan, vector_width, parallel).build_block(stores)


class _StageBuilder:
    def __init__(self, plan: Plan, vector_width: int, parallel: bool) -> None:
        self.plan, self.vector_width, self.dtype = plan, vector_width, plan.image.value.dtype
        self.image_axes: MatrixAxes = plan.groups, plan.rows, plan.depth
        self.filter_axes: MatrixAxes = plan.groups, plan.depth, plan.columns
        self.output_axes: MatrixAxes = plan.groups, plan.rows, plan.columns
        counts = {c: plan.count_tiles(c) for c in plan.extents if plan.count_tiles(c) > 1}
        self.tiled_axes = list(counts)
        self.parallel_axis = parallel and min(
            counts, key=lambda c: estimate_load_imbalance(counts[c])
        )

    def build_block(self, stores: tuple[Store, ...]) -> Block:
        plan, block = self.plan, Block()
        image, filter = self.materialize_image(block), self.materialize_filter(block)
        if plan.is_row_tiled:
            tiled_operand, shared = (
                image,
                self.transform_operand(FILTER_TRANSFORM, filter, plan.extents, block),
            )
        else:
            tiled_operand, shared = (
                filter,
                self.transform_operand(IMAGE_TRANSFORM, image, plan.extents, block),
            )
        result = self.make_patch_buffer(self.output_axes, overlap=0)
        block += self.build_tile_loops(
            self.tiled_axes, tiled_operand, _IndexedBuffer(shared, ()), result
        )
        total = result.buffer[index_ops.make_indices(_concatenate_axes(self.output_axes))]
        return [*block, LoopKernel(ir.substitute_accumulator(stores, total), plan.spatial_axes)]

    # The operands

    def make_patch_buffer(self, matrix_axes: MatrixAxes, overlap: int) -> _IndexedBuffer:
        """Return a buffer of complete patches at stride 2. Tap variables index within a patch."""
        sizes = {c: self.plan.extents[c] for c in _concatenate_axes(matrix_axes)}
        indices = {c: c.index for c in sizes}
        for output_var, tap, _ in self.plan.window_axes:
            sizes[output_var], indices[output_var] = (
                2 * sizes[output_var] + overlap,
                output_var.index * 2 + tap.index,
            )
        return _IndexedBuffer(
            make_padded_buffer(list(sizes.values()), self.dtype, self.vector_width),
            tuple(indices.values()),
        )

    def materialize_image(self, block: Block) -> _IndexedBuffer:
        array, image = self.make_patch_buffer(self.image_axes, overlap=2), self.plan.image
        iter_vars = index_ops.make_iter_vars(array.buffer.shape)
        position = dict(zip(_concatenate_axes(self.image_axes), index_ops.make_indices(iter_vars)))
        position |= self.make_tap_indices([0] * len(self.plan.window_axes), FILTER_TRANSFORM)
        value = image.load_element(tuple(scalar_ops.substitute(image.indices, position)))
        block.append(
            LoopKernel((Store(array.buffer, index_ops.make_indices(iter_vars), value),), iter_vars)
        )
        return array

    def materialize_filter(self, block: Block) -> _IndexedBuffer:
        """Return the filter's buffer if it supports tile views, or else a copy."""
        value = self.plan.filter.load_element(self.plan.filter.indices)
        if isinstance(value, Load):
            terms = [term for index in value.indices for term in index.terms]
            is_affine = all(isinstance(atom, IterVar) and k > 0 for atom, k in terms)
            if is_affine and len(terms) == len(dict(terms)):
                return _IndexedBuffer(value.array, value.indices)
        iter_vars = (
            *[window_axis.tap for window_axis in self.plan.window_axes],
            *_concatenate_axes(self.filter_axes),
        )
        array = _IndexedBuffer(
            Buffer(tuple(c.extent for c in iter_vars), self.dtype),
            index_ops.make_indices(iter_vars),
        )
        block.append(LoopKernel((Store(array.buffer, array.indices, value),), iter_vars))
        return array

    def make_tap_indices(
        self, patch_index: Sequence[int], transform: Transform
    ) -> dict[IterVar, AffineExpr]:
        """Return each tap variable's value at `patch_index`. Only the filter is ever reversed."""
        return {
            tap: index_ops.make_constant_index(
                2 - n if is_reversed and transform is FILTER_TRANSFORM else n
            )
            for (_, tap, is_reversed), n in zip(self.plan.window_axes, patch_index)
        }

    # The tiles

    def build_tile_loops(
        self,
        tiled_axes: Sequence[IterVar],
        tiled_operand: _IndexedBuffer,
        shared: _IndexedBuffer,
        result: _IndexedBuffer,
    ) -> Block:
        plan = self.plan
        if not tiled_axes:
            return self.build_tile_body(tiled_operand, shared.buffer, result)
        iter_var, arrays = tiled_axes[0], (tiled_operand, shared, result)
        size, extent = plan.tile[iter_var], plan.extents[iter_var]
        views, tile_arrays = zip(
            *[array.make_tile_view(iter_var, size, extent) for array in arrays]
        )
        body, parallel = (
            self.build_tile_loops(tiled_axes[1:], *tile_arrays),
            iter_var is self.parallel_axis,
        )
        return [
            Tiling(body, plan.count_tiles(iter_var), parallel, list(views[:2]), list(views[2:]))
        ]

    def build_tile_body(
        self, tiled_operand: _IndexedBuffer, shared: Buffer, result: _IndexedBuffer
    ) -> Block:
        plan, block = self.plan, Block()
        transformed = self.transform_operand(
            IMAGE_TRANSFORM if plan.is_row_tiled else FILTER_TRANSFORM,
            tiled_operand,
            plan.tile,
            block,
        )
        lhs, rhs = (transformed, shared) if plan.is_row_tiled else (shared, transformed)
        op = Contract(
            (plan.point_count, *plan.compute_matrix_sizes(plan.tile)),
            (0, 1, 2, 4),
            (0, 1, 4, 3),
            (0, 1, 2, 3),
        )
        products = make_padded_buffer(op.get_shape(op.out), self.dtype, self.vector_width)
        store = Store(products, _make_identity_indices(products), ir.make_accumulator(self.dtype))
        block.append(
            Contraction(
                (store,), (lhs[_make_identity_indices(lhs)], rhs[_make_identity_indices(rhs)]), op
            )
        )

        iter_vars, position, matrix_indices = _make_matrix_loops(self.output_axes, plan.tile)
        patch = OUTPUT_TRANSFORM.apply_to_patch(
            len(plan.window_axes),
            lambda patch_index: products[_flatten_patch_index(patch_index), *matrix_indices],
        )
        stores = [
            Store(
                result.buffer,
                result.substitute_indices(
                    position | self.make_tap_indices(patch_index, OUTPUT_TRANSFORM)
                ),
                value,
            )
            for patch_index, value in patch.items()
        ]
        return [*block, LoopKernel(tuple(stores), iter_vars)]

    def transform_operand(
        self, transform: Transform, array: _IndexedBuffer, sizes: Sizes, block: Block
    ) -> Buffer:
        """Transform `array` into one matrix per transform point and group."""
        matrix_axes = self.image_axes if transform is IMAGE_TRANSFORM else self.filter_axes
        iter_vars, position, matrix_indices = _make_matrix_loops(matrix_axes, sizes)

        def load_element(patch_index: PatchIndex) -> Expr:
            return array.buffer[
                array.substitute_indices(position | self.make_tap_indices(patch_index, transform))
            ]

        transformed = make_padded_buffer(
            [self.plan.point_count, *[i.high + 1 for i in matrix_indices]],
            self.dtype,
            self.vector_width,
        )
        patch = transform.apply_to_patch(len(self.plan.window_axes), load_element)
        stores = [
            Store(transformed, (_flatten_patch_index(patch_index), *matrix_indices), value)
            for patch_index, value in patch.items()
        ]
        block.append(LoopKernel(tuple(stores), iter_vars))
        return transformed


def _concatenate_axes(matrix_axes: MatrixAxes) -> IterVars:
    return tuple(itertools.chain(*matrix_axes))


def _make_matrix_loops(
    matrix_axes: MatrixAxes, sizes: Sizes
) -> tuple[IterVars, dict[IterVar, AffineExpr], Indices]:
    """Return new iteration variables, their substitution, and the (group, row, column) indices."""
    iter_vars = index_ops.make_iter_vars(sizes[c] for c in _concatenate_axes(matrix_axes))
    position = dict(zip(_concatenate_axes(matrix_axes), index_ops.make_indices(iter_vars)))
    matrix_indices = [
        index_ops.flatten(tuple(map(position.__getitem__, cs)), [sizes[c] for c in cs])
        for cs in matrix_axes
    ]
    return iter_vars, position, tuple(matrix_indices)


def _flatten_patch_index(patch_index: PatchIndex) -> AffineExpr:
    return index_ops.flatten(
        tuple(map(index_ops.make_constant_index, patch_index)),
        [OUTPUT_TRANSFORM.size] * len(patch_index),
    )


def _make_identity_indices(buffer: Buffer) -> Indices:
    return index_ops.make_indices(index_ops.make_iter_vars(buffer.shape))
