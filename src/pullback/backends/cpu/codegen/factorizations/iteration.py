"""The control flow that the implicit QR iterations on tridiagonal and bidiagonal matrices share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from pullback.backends.cpu.codegen.factorizations.arrays import (
    Matrix,
    Scratch,
    Vector,
    swap_elements,
    swap_vectors,
)
from pullback.backends.cpu.codegen.factorizations.orthogonal import (
    get_max_safe_exponent,
    get_smallest_normal,
    get_unit_roundoff,
    maximum,
)
from pullback.loops.ir import Value
from pullback.loops.vmath.floats import bitcast_to_int, get_format

_MAX_SWEEPS_PER_ROW = 30
"""LAPACK's limit. The usual count is 2 or 3."""


class Block(NamedTuple):
    """Each lane's range of rows, from `first` to `last` inclusive. Inactive if they are equal."""

    first: Value
    last: Value

    @property
    def is_active(self) -> Value:
        return cast(Value, self.first < self.last)

    def contains_pair(self, row: Value) -> Value:
        """Return whether `row` and `row + 1` are both in the block."""
        return cast(Value, (self.first <= row) & (row < self.last))


class QRIteration:
    """Diagonalizes the matrix with diagonal `d` and off-diagonal `e`.

    A sweep always chases the bulge downwards. A lane in which LAPACK would chase it upwards has its
    rows and columns reversed meanwhile.
    """

    def __init__(self, scratch: Scratch, size: int) -> None:
        self.d, self.e = scratch.allocate_vector(size), scratch.allocate_vector(size - 1)
        self.b, self.size, self.type = self.d.b, size, scratch.type

    def split(self) -> None:
        """Zero the elements of `e` that are negligible for either direction of sweeps."""
        raise NotImplementedError

    def should_reverse(self, first: Value, last: Value) -> Value:
        """Return whether to reverse a block whose end diagonal elements have these magnitudes."""
        raise NotImplementedError

    def reverse_vectors(self, mask: Value) -> None:
        raise NotImplementedError

    def deflate(self, block: Block) -> None:
        """Zero the elements of `e` in `block` that have converged."""
        raise NotImplementedError

    def sweep(self, block: Block) -> None:
        """Apply one QR step to the unreduced `block`."""
        raise NotImplementedError

    def diagonalize_pair(self, mask: Value, i: Value) -> None:
        """Diagonalize the 2 x 2 block at row `i` in the lanes of `mask`."""
        raise NotImplementedError

    def diagonalize(self) -> Value:
        """Emit the whole iteration. Return the mask of the lanes that converged."""
        b, d, n = self.b, self.d, self.size
        remaining_sweeps = b.variable(_MAX_SWEEPS_PER_ROW * n, self.type)

        def find_block(bounds: Block) -> Block:
            is_running = remaining_sweeps.value > 0
            block = self._find_block(Block(bounds.first, b.select(is_running, bounds.last, 0)))
            b.break_if(~b.any(block.is_active))
            return block

        self.split()
        if n > 2:
            with b.infinite_loop():
                outer = find_block(Block(d.splat_index(0), d.splat_index(n - 1)))
                ends = abs(d.gather(outer.first)), abs(d.gather(outer.last))
                is_reversed = outer.is_active & self.should_reverse(*ends)
                bounds = Block(
                    b.select(is_reversed, n - 1 - outer.last, outer.first),
                    b.select(is_reversed, n - 1 - outer.first, outer.last),
                )
                self._reverse(is_reversed)
                with b.infinite_loop():
                    self.deflate(bounds)
                    block = find_block(bounds)
                    self.sweep(block)
                    count = remaining_sweeps.value
                    remaining_sweeps.value = b.select(block.is_active, count - 1, count)
                    self._split_normwise(remaining_sweeps.value < _MAX_SWEEPS_PER_ROW * n // 2)
                self._reverse(is_reversed)
        with b.loop(n - 1) as i, b.if_then(b.any(is_pair := self.e[i].ne(0))):
            self.diagonalize_pair(is_pair, i)
        return cast(Value, remaining_sweeps.value > 0)

    @contextmanager
    def loop_over_pairs(self, block: Block) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each index of `e` in `block`, the lanes that include it, and those it begins."""
        with self.b.loop(self.size - 1) as i:
            row = self.d.splat_index(i)
            with self.b.if_then(self.b.any(mask := block.contains_pair(row))):
                yield i, mask, block.first.eq(row)

    def _find_block(self, bounds: Block) -> Block:
        """Return the last unreduced block within `bounds` that has at least 3 rows."""
        b = self.b
        start, first, last = (b.variable(0, self.type) for _ in range(3))
        with b.loop(self.size - 1) as i:
            row = self.d.splat_index(i)
            is_coupled = self.e[i].ne(0) & bounds.contains_pair(row)
            start.value = b.select(is_coupled, start.value, row + 1)
            is_long = start.value < row
            first.value = b.select(is_long, start.value, first.value)
            last.value = b.select(is_long, row + 1, last.value)
        return Block(first.value, last.value)

    def _split_normwise(self, mask: Value) -> None:
        """In the lanes of `mask`, zero the elements of `e` that are negligible beside the norm.

        Where the elements span most of the exponent range, the bulge can underflow before it
        reaches the last row, and then the relative tests never succeed.
        """
        with self.b.if_then(self.b.any(mask), is_unlikely=True), self.b.loop(self.size - 1) as i:
            x = abs(self.e[i])
            self.e.update(mask & (x < get_unit_roundoff(x) * 2.0 ** get_max_safe_exponent(x)), i, 0)

    def _reverse(self, mask: Value) -> None:
        with self.b.if_then(self.b.any(mask)):
            for x in (self.d, self.e):
                with self.b.loop(x.size // 2) as i:
                    swap_elements(mask, x, i, x.reverse(), i)
            self.reverse_vectors(mask)


def sort_ascending(values: Vector, matrices: Sequence[Matrix]) -> None:
    """Sort `values`, and the columns of `matrices` with them. Like LAPACK, use selection sort."""
    b = values.b
    with b.loop(values.size - 1) as i:
        smallest, source = b.variable(values[i]), b.variable(values.splat_index(i))
        with b.loop(values.size, i + 1) as j:
            is_smaller = values[j] < smallest.value
            smallest.value = b.select(is_smaller, values[j], smallest.value)
            source.value = b.select(is_smaller, values.splat_index(j), source.value)
        with b.loop(values.size, i + 1) as j:
            mask = source.value.eq(values.splat_index(j))
            with b.if_then(b.any(mask)):
                swap_elements(mask, values, i, values, j)
                for matrix in matrices:
                    swap_vectors(mask, matrix.get_column(i), matrix.get_column(j))


class Scaling(NamedTuple):
    """The two powers of two by which a matrix was multiplied, and whether it was finite."""

    factors: tuple[Value, Value]
    is_finite: Value

    def restore(self, values: Vector, matrices: Sequence[Matrix], has_converged: Value) -> None:
        """Unscale `values`. Set them and `matrices` to NaN in the lanes that have no result."""
        b = values.b
        # Adding 0 also turns -0 into 0. The sign of a zero depends on the number of identity
        # rotations that were applied to it, and so on the other lanes.
        offset = b.select(self.is_finite & has_converged, b.constant(0, values.type), math.nan)
        with b.loop(values.size) as i:
            values[i] = values[i] / self.factors[1] / self.factors[0] + offset
        for matrix in matrices:
            with matrix.loop_over_elements() as index:
                matrix[index] += offset


def normalize_matrix(a: Matrix) -> Scaling:
    """Scale `a` exactly, as far up as sums of squares allow. Zero it if it is not finite."""
    b = a.b
    largest, checksum = b.variable(0, a.type), b.variable(0, a.type)
    with a.loop_over_elements() as index:
        largest.value = maximum(abs(x := a[index]), largest.value)
        checksum.value += x - x
    is_finite, (fraction_bits, bias, *_) = checksum.value.eq(0), get_format(x)
    normal = maximum(largest.value, b.constant(get_smallest_normal(x), a.type))
    # The whole factor could overflow, so it is applied in halves.
    exponent = get_max_safe_exponent(x) + bias - (bitcast_to_int(normal) >> fraction_bits)
    first, second = (
        b.bitcast((half + bias) << fraction_bits, a.type)
        for half in (exponent >> 1, exponent - (exponent >> 1))
    )
    with a.loop_over_elements() as index:
        a[index] = b.select(is_finite, a[index] * first * second, 0)
    return Scaling((first, second), is_finite)
