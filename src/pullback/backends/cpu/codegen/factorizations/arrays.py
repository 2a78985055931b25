"""Strided views of scratch memory, whose elements are vectors with one lane per matrix."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pullback.loops.builder import Builder
from pullback.loops.ir import Operand, Type, Value


@dataclass(frozen=True)
class Vector:
    """`size` elements of `type`, `stride` bytes apart. Indexing emits a load or a store."""

    pointer: Value
    type: Type
    size: int
    stride: int

    @property
    def b(self) -> Builder:
        return self.pointer.builder

    def get_address(self, index: Operand) -> Value:
        return self.b.offset(self.pointer, self.b.as_value(index) * self.stride)

    def __getitem__(self, index: Operand) -> Value:
        return self.b.load(self.get_address(index), self.type)

    def __setitem__(self, index: Operand, x: Operand) -> None:
        self.b.store(self.get_address(index), self.b.as_value(x, self.type))

    def update(self, mask: Value, index: Operand, x: Operand) -> None:
        """Store `x` at `index` in the lanes of `mask`."""
        self[index] = self.b.select(mask, x, self[index])

    def reverse(self) -> "Vector":
        return replace(self, pointer=self.get_address(self.size - 1), stride=-self.stride)

    def splat_index(self, index: Operand) -> Value:
        """Return `index` as a float in every lane, so that all masks have one element width."""
        scalar = self.b.cast(self.b.as_value(index), self.type.with_lanes(1))
        return self.b.splat(scalar, self.type.lanes)

    def gather(self, indices: Value) -> Value:
        """Return each lane's element at its own index, or 0 if that is out of range."""
        result = self.b.variable(0, self.type)
        with self.b.loop(self.size) as i:
            result.value = self.b.select(indices.eq(self.splat_index(i)), self[i], result.value)
        return result.value


@dataclass(frozen=True)
class Matrix:
    """A matrix of elements of `type`, with `strides` in bytes."""

    pointer: Value
    type: Type
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def b(self) -> Builder:
        return self.pointer.builder

    def get_column(self, j: Operand) -> Vector:
        pointer = self.b.offset(self.pointer, self.b.as_value(j) * self.strides[1])
        return Vector(pointer, self.type, self.shape[0], self.strides[0])

    def __getitem__(self, index: tuple[Operand, Operand]) -> Value:
        return self.get_column(index[1])[index[0]]

    def __setitem__(self, index: tuple[Operand, Operand], x: Operand) -> None:
        self.get_column(index[1])[index[0]] = x

    def transpose(self) -> "Matrix":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def reverse_columns(self) -> "Matrix":
        pointer = self.get_column(self.shape[1] - 1).pointer
        return replace(self, pointer=pointer, strides=(self.strides[0], -self.strides[1]))

    def reverse_rows(self) -> "Matrix":
        return self.transpose().reverse_columns().transpose()

    def drop_first_row(self) -> "Matrix":
        pointer = self.b.offset(self.pointer, self.strides[0])
        return replace(self, pointer=pointer, shape=(self.shape[0] - 1, self.shape[1]))

    def crop(self, row_count: int, column_count: int) -> "Matrix":
        return replace(self, shape=(row_count, column_count))

    @contextmanager
    def loop_over_elements(self) -> Iterator[tuple[Value, Value]]:
        with self.b.loop(self.shape[0]) as i, self.b.loop(self.shape[1]) as j:
            yield i, j

    def clear_lower_triangle(self) -> None:
        """Zero the elements below the diagonal."""
        with self.b.loop(min(self.shape)) as j, self.b.loop(self.shape[0], j + 1) as i:
            self[i, j] = 0


def swap_elements(mask: Value, x: Vector, i: Operand, y: Vector, j: Operand) -> None:
    """Exchange `x[i]` and `y[j]` in the lanes of `mask`."""
    first, second = x[i], y[j]
    x[i], y[j] = x.b.select(mask, second, first), x.b.select(mask, first, second)


def swap_vectors(mask: Value, x: Vector, y: Vector) -> None:
    with x.b.loop(x.size) as i:
        swap_elements(mask, x, i, y, i)


class Scratch:
    """A bump allocator of arrays of `type`, in the memory at `pointer`."""

    def __init__(self, pointer: Value, type: Type) -> None:
        self.pointer, self.type, self.allocated_bytes = pointer, type, 0

    def allocate_matrix(self, *shape: int) -> Matrix:
        """Return an uninitialized row-major matrix."""
        (m, n), stride = shape, self.type.element_bytes * self.type.lanes
        pointer = self.pointer.builder.offset(self.pointer, self.allocated_bytes)
        self.allocated_bytes += math.prod(shape) * stride
        return Matrix(pointer, self.type, (m, n), (n * stride, stride))

    def allocate_identity(self, *shape: int) -> Matrix:
        matrix = self.allocate_matrix(*shape)
        with matrix.loop_over_elements() as index:
            matrix[index] = 0
        with matrix.b.loop(min(shape)) as i:
            matrix[i, i] = 1
        return matrix

    def allocate_vector(self, size: int) -> Vector:
        """Return an uninitialized vector, with a zero at each of the indices -1 and `size`."""
        padded = self.allocate_matrix(size + 2, 1)
        padded[0, 0] = padded[size + 1, 0] = 0
        return padded.drop_first_row().crop(size, 1).get_column(0)
